"""The few things that a driver does with a workdir that it shares with other machines."""

import contextlib
import os
from typing import Protocol

from batchyard.runtime import files, node


class Workdir(Protocol):
    """A folder or a bucket prefix. Names are relative to it. Calls block, and raise OSError."""

    location: str
    look_gap: float
    """The least time between two looks for news, in seconds."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, data: bytes) -> None:
        """Others see it whole or not at all."""

    def claim(self, name: str) -> bool:
        """Create it, empty. False if it was there."""

    def names(self, folder: str) -> list[str]:
        """What lies directly in `folder`, which need not exist."""

    def remove(self, folder: str) -> None: ...

    def shows(self, location: str) -> bool:
        """Whether an output that another machine has written can be seen from here yet."""


class Folder:
    look_gap = 0.1

    def __init__(self, location: str) -> None:
        self.location = location

    def read(self, name: str) -> bytes | None:
        try:
            with open(f"{self.location}/{name}", "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        files.write_whole(f"{self.location}/{name}", data)

    def claim(self, name: str) -> bool:
        return node.claim(f"{self.location}/{name}")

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
        return not location.startswith("/") or node.shows(location)
