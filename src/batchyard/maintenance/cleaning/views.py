"""A batch's workdir as `clean` sees it, the same for a folder and for a prefix in a bucket."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Protocol

from batchyard.runtime.base import files
from batchyard.runtime.transfer.transfers import Transfers
from batchyard.storage.contents import Contents
from batchyard.storage.remote import Remote
from batchyard.storage.temps import Stock, bucket_stock, local_stock


class Shelf(Protocol):
    """Names are relative to it. Calls block, and raise OSError."""

    location: str
    contents: Contents

    def sizes(self, folder: str, depth: int) -> dict[str, int]:
        """The bytes at or below each name that lies so many levels down in `folder`."""

    def folders(self) -> set[str]:
        """Those at its top."""

    def stock(self, name: str, folder: str) -> Stock:
        """Of the `Temp` folder `name`, which specs spell as `folder`."""

    def remove(self, names: Sequence[str]) -> None: ...


def files_below(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """No link is followed, and what vanishes or cannot be read is passed over."""
    if os.path.islink(path) or not os.path.isdir(path):
        paths = iter([path])
    else:
        paths = (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)
    for each in paths:
        with contextlib.suppress(OSError):
            yield each, os.lstat(each)


class FolderShelf:
    def __init__(self, location: str, contents: Contents) -> None:
        self.location, self.contents = location, contents

    def sizes(self, folder: str, depth: int) -> dict[str, int]:
        names = [folder] if os.path.exists(f"{self.location}/{folder}") else []
        for _ in range(depth):
            names = [f"{name}/{entry}" for name in names for entry in self._entries(name)]
        below = ((name, files_below(f"{self.location}/{name}")) for name in names)
        return {name: sum(status.st_size for _, status in found) for name, found in below}

    def _entries(self, name: str) -> list[str]:
        try:
            return os.listdir(f"{self.location}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            return []

    def folders(self) -> set[str]:
        return set(self._entries(""))

    def stock(self, name: str, folder: str) -> Stock:
        return local_stock(folder, f"{self.location}/{name}", self.contents)

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            files.remove(f"{self.location}/{name}")
        for folder in {os.path.dirname(name) for name in names}:
            with contextlib.suppress(OSError):
                while folder.count("/"):
                    os.rmdir(f"{self.location}/{folder}")
                    folder = os.path.dirname(folder)


class BucketShelf:
    """It is listed once, when it is made."""

    def __init__(self, location: str, transfers: Transfers, local: Contents) -> None:
        self.location = location
        self.contents = Contents(str, local.records[0])
        self.contents.remote = Remote(transfers, *self.contents.records, {})
        self._transfers = transfers
        self._objects = transfers.listing(location + "/")
        self._members: dict[str, list[str]] = {}
        """The objects of each name that `sizes` has given."""

    def sizes(self, folder: str, depth: int) -> dict[str, int]:
        found: dict[str, list[str]] = {}
        levels = folder.count("/") + 1 + depth
        for name in self._objects:
            parts = name.split("/")
            if (name + "/").startswith(folder + "/") and len(parts) >= levels:
                found.setdefault("/".join(parts[:levels]), []).append(name)
        self._members |= found
        return {name: sum(self._objects[n].size for n in names) for name, names in found.items()}

    def folders(self) -> set[str]:
        return {name.partition("/")[0] for name in self._objects}

    def stock(self, name: str, folder: str) -> Stock:
        objects = {each[len(name) + 1 :]: self._objects[each] for each in self._members[name]}
        return bucket_stock(folder, f"{self.location}/{name}", objects, self.contents)

    def remove(self, names: Sequence[str]) -> None:
        entries = [self._objects[member] for name in names for member in self._members[name]]
        # What says that an upload is whole goes first, as we may be interrupted.
        for is_mark in (True, False):
            lot = [entry for entry in entries if entry.location.endswith("/whole") == is_mark]
            self._transfers.discard_listed(lot)
