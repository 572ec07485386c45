"""The one interface to the records that a driver and its machines leave each other."""

from __future__ import annotations

import contextlib
import os
import stat
from abc import ABC, abstractmethod

from . import files, shared_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import TypeVar

    _T = TypeVar("_T")
    _R = TypeVar("_R")


class Workdir(ABC):
    """A workdir, or a folder in one, on a file system or in a bucket.

    Names are relative to `location`. Calls block, come from any thread, and raise OSError.
    """

    location: str
    gap: float
    """The least time between two checks for news, in seconds. Reports are paced by it too."""

    def each(self, work: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        """Like `map`, but concurrent where each call is a request."""
        return list(map(work, items))

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """The contents of a file, or None if there is none."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Create or replace a file. Others see it whole or not at all."""

    @abstractmethod
    def claim(self, name: str, data: bytes = b"") -> bool:
        """Create a file, or return False if it exists. `data` is empty or the claimant's own."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The names directly in `folder`, which need not exist."""

    def names_in(self, folders: list[str]) -> list[list[str]]:
        """`names` for each of many folders, which hold only files."""
        return list(map(self.names, folders))

    @abstractmethod
    def sizes(self, folder: str, depth: int) -> dict[str, int]:
        """The bytes at or below each name that lies `depth` levels down in `folder`."""

    @abstractmethod
    def remove(self, *names: str) -> None:
        """Remove folders, which need not exist, or files that `sizes` has named."""

    def discard(self, folder: str) -> None:
        """Remove a folder if possible. A node may have a log open, and the next run tries again."""
        with contextlib.suppress(OSError):
            self.remove(folder)


def files_below(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """The files at or below `path`. Links are not followed, and unreadable files are skipped."""
    paths = [path]
    while paths:
        with contextlib.suppress(OSError):
            if stat.S_ISDIR((status := os.lstat(each := paths.pop())).st_mode):
                paths += [f"{each}/{name}" for name in os.listdir(each)]
            else:
                yield each, status


class FolderWorkdir(Workdir):
    """A workdir on a file system, which other machines may share."""

    gap = 0.1

    def __init__(self, location: str, may_create: bool = True) -> None:
        """Without `may_create`, a write fails once the folder at `location` has been removed."""
        self.location, self._may_create = location, may_create

    def read(self, name: str) -> bytes | None:
        path = f"{self.location}/{name}"
        # Opening a folder makes NFS check whether its files were replaced.
        with contextlib.suppress(FileNotFoundError):
            os.close(os.open(os.path.dirname(path), os.O_RDONLY))
        for _ in range(2):
            with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
                return file.read()
            if not shared_folder.shows(path):
                break
        return None

    def write(self, name: str, data: bytes) -> None:
        path, parts = f"{self.location}/{name}", name.split("/")
        if not (self._may_create or os.path.isdir(os.path.dirname(path))):
            for depth in range(1, len(parts)):
                with contextlib.suppress(FileExistsError):
                    os.mkdir("/".join([self.location, *parts[:depth]]))
        files.write_whole(path, data, make_folder=self._may_create)

    def claim(self, name: str, data: bytes = b"") -> bool:
        return shared_folder.claim(f"{self.location}/{name}", data)

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(f"{self.location}/{folder}")
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self, folder: str, depth: int) -> dict[str, int]:
        names = [folder] if os.path.exists(f"{self.location}/{folder}") else []
        for _ in range(depth):
            names = [f"{name}/{entry}" for name in names for entry in self.names(name)]
        below = ((name, files_below(f"{self.location}/{name}")) for name in names)
        return {name: sum(status.st_size for _, status in found) for name, found in below}

    def remove(self, *names: str) -> None:
        for name in names:
            files.remove(f"{self.location}/{name}")
        # Folders that are now empty go too, except those at the top.
        for folder in {os.path.dirname(name) for name in names}:
            with contextlib.suppress(OSError):
                while "/" in folder:
                    os.rmdir(f"{self.location}/{folder}")
                    folder = os.path.dirname(folder)
