"""The few things that a driver does with a workdir that it shares with other machines."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from batchyard.runtime.base import files, shared_folder
from batchyard.runtime.protocol import is_url
from batchyard.runtime.protocol.records import Attempt, Outcome

_T = TypeVar("_T")
_R = TypeVar("_R")


class Workdir(Protocol):
    """A folder or a bucket prefix. Names are relative to it. Calls block, and raise OSError."""

    look_gap: float
    """The least time between two looks for news, in seconds."""

    @property
    def location(self) -> str: ...

    def each(self, work: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        """`map`, side by side where a call takes long."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, data: bytes) -> None:
        """Others see it whole or not at all."""

    def claim(self, name: str, data: bytes = b"") -> bool:
        """Create it. False if it was there."""

    def names(self, folder: str) -> list[str]:
        """What lies directly in `folder`, which need not exist."""

    def remove(self, folder: str) -> None: ...

    def shows(self, location: str) -> bool:
        """Whether an output that another machine has written can be seen from here yet."""

    def weight(self, attempt: Attempt) -> float | None:
        """About how many bytes `ship` would move. None if it is not needed. This does not block."""

    def ship(self, attempt: Attempt) -> Attempt:
        """Put what it needs where its machine can get it, and say where. May raise `FailAttempt`."""

    def receive(self, outcome: Outcome) -> None:
        """Bring its logs and its result to where they would be, had it run here."""

    def stop(self) -> None:
        """Give up what is being moved, for good."""

    def erase(self) -> None:
        """Remove all that the batch has outside its own folder."""


class Folder:
    look_gap = 0.1

    def __init__(self, location: str) -> None:
        self.location = location

    def each(self, work: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        return list(map(work, items))

    def read(self, name: str) -> bytes | None:
        try:
            with open(f"{self.location}/{name}", "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        files.write_whole(f"{self.location}/{name}", data)

    def claim(self, name: str, data: bytes = b"") -> bool:
        return shared_folder.claim(f"{self.location}/{name}", data)

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(f"{self.location}/{folder}")
        except (FileNotFoundError, NotADirectoryError):
            return []

    def remove(self, folder: str) -> None:
        # A node may still have its log open. The next run removes what is left.
        with contextlib.suppress(OSError):
            files.remove(f"{self.location}/{folder}")

    def shows(self, location: str) -> bool:
        return is_url(location) or shared_folder.shows(location)

    def weight(self, attempt: Attempt) -> float | None:
        return None

    def ship(self, attempt: Attempt) -> Attempt:
        return attempt

    def receive(self, outcome: Outcome) -> None:
        return

    def stop(self) -> None:
        return

    def erase(self) -> None:
        return
