"""Takes messages from a folder of a shared file system, by renaming alone: no lock and no port.

A message is a file in `ready/`, and names sort in the order of putting. While it is held, it is in
`taken/`, with a suffix that is new each time.
"""

from __future__ import annotations

import contextlib
import os
import time

from ...base import files
from . import Consumer, PollingConsumer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

READY, TAKEN = "ready", "taken"


def create(folder: str) -> None:
    for part in (READY, TAKEN):
        os.makedirs(f"{folder}/{part}", exist_ok=True)


def put(folder: str, messages: dict[str, str]) -> None:
    """`messages` are by their names."""
    partial = f"{folder}/{os.urandom(4).hex()}"
    for name, message in messages.items():
        with open(partial, "wb", buffering=0) as file:
            file.write(message.encode())
        os.rename(partial, f"{folder}/{READY}/{name}")


OPERATIONS: dict[str, Any] = {"make queue": create, "put": put, "remove queue": files.remove}
"""The driver's side of a queue, for whichever process sees the folder."""


class FolderConsumer(PollingConsumer):
    """Takes messages from a folder, and returns those that another worker has held too long."""

    def __init__(self, folder: str, lease: float) -> None:
        super().__init__(0.01, 1.0)
        self._ready, self._taken = f"{folder}/{READY}", f"{folder}/{TAKEN}"
        self._lease = lease
        self._held_since: dict[str, float] = {}
        self._inspected = float("-inf")

    def _take_first(self, most: int) -> list[tuple[str, str]]:
        self._end_old_leases()
        taken: list[tuple[str, str]] = []
        suffix = os.urandom(4).hex()
        for name in sorted(os.listdir(self._ready)):
            receipt = f"{name}.{suffix}"
            # Another was quicker. If NFS only says so, the message returns when its lease is over.
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{self._ready}/{name}", f"{self._taken}/{receipt}")
                with open(f"{self._taken}/{receipt}", "rb", buffering=0) as file:
                    taken.append((file.read().decode(errors="replace"), receipt))
            if len(taken) == most:
                break
        return taken

    def _end_old_leases(self) -> None:
        """Release the messages that we have seen held for a whole lease. Clocks need not agree."""
        now = time.monotonic()
        if now >= self._inspected + self._lease / 10:
            self._inspected = now
            held = {name: self._held_since.get(name, now) for name in os.listdir(self._taken)}
            self._held_since = held
            self.release([name for name, since in held.items() if now >= since + self._lease])

    def done(self, receipts: Sequence[str]) -> None:
        for receipt in receipts:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._taken}/{receipt}")

    def release(self, receipts: Sequence[str]) -> None:
        for receipt in receipts:
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{self._taken}/{receipt}", f"{self._ready}/{receipt.partition('.')[0]}")


def connect(address: dict[str, Any]) -> Consumer:
    return FolderConsumer(address["folder"], address["lease"])
