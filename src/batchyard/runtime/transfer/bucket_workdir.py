"""The `Workdir` interface on a prefix in a bucket."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ..base.workdir import Workdir
from ..filesystems import FileSystems
from ..filesystems.base import Changed, FileInfo, split
from .transfers import Transfers

_T = TypeVar("_T")
_R = TypeVar("_R")

WHOLE = "whole"
"""The object that marks its folder as complete. It is written last, and removed first."""


@contextlib.contextmanager
def _file_of(data: bytes) -> Iterator[FileInfo]:
    with tempfile.NamedTemporaryFile(prefix="batchyard-") as file:
        file.write(data)
        file.flush()
        yield FileInfo(os.path.abspath(file.name), len(data), "")


class BucketWorkdir(Workdir):
    """A workdir in a bucket. Each request is retried, and the errors are `CallFailed`."""

    gap = 0.5

    def __init__(self, location: str, transfers: Transfers) -> None:
        self.location, self._transfers = location, transfers
        self.measured: dict[str, list[FileInfo]] = {}
        """The objects under each name that `sizes` has given. `remove` deletes only these."""
        self._listed: dict[str, FileInfo] = {}
        """The objects that `names` last saw, each of which saves `read` a request."""

    @classmethod
    def reached(cls, location: str, settings: dict[str, Any]) -> BucketWorkdir:
        """For a process beside a job, which has only its bucket's settings."""
        buckets = {"gs://": {"rest": True}, split(location)[0]: settings}
        return cls(location, Transfers(FileSystems(buckets, of_a_job=True)))

    def _url(self, name: str) -> str:
        return f"{self.location}/{name}".rstrip("/")

    def each(self, work: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        return self._transfers.flow.each(work, items)

    def read(self, name: str) -> bytes | None:
        url = self._url(name)
        return self._transfers.read(url, listed=self._listed.pop(url, None))

    def write(self, name: str, data: bytes) -> None:
        with _file_of(data) as file:
            self._transfers.replace(file, self._url(name))

    def claim(self, name: str, data: bytes = b"") -> bool:
        # If a write's answer is lost, the retry recognises the object by its unique contents.
        with _file_of(data or os.urandom(16).hex().encode()) as file:
            try:
                self._transfers.copy(file, self._url(name))
            except Changed:
                return False
        return True

    def names(self, folder: str) -> list[str]:
        prefix = self._url(folder) + "/"
        names: dict[str, None] = {}
        listed, start, has_more = {}, "", True
        while has_more:
            entries, has_more = self._transfers.page(prefix, start)
            for entry in entries:
                name, slash, _ = entry.location[len(prefix) :].partition("/")
                names[name], listed[entry.location] = None, entry
                # The next page begins after all that lies under this name.
                start = prefix + name + ("0" if slash else "\x01")
        self._listed = listed
        return list(names)

    def first_page(self) -> list[str]:
        """The names of the first objects at any depth, in order, for one request."""
        self._listed = {e.location: e for e in self._transfers.page(self.location + "/")[0]}
        return [url[len(self.location) + 1 :] for url in self._listed]

    def names_in(self, folders: list[str]) -> list[list[str]]:
        if len(folders) < 2:
            return super().names_in(folders)
        urls = [self._url(folder) + "/" for folder in folders]
        surveyed, names = self._transfers.survey(urls), []
        listed: dict[str, FileInfo] = {}
        for url in urls:
            if isinstance(listing := surveyed[url], OSError):
                raise listing
            names.append(list(listing))
            listed |= {entry.location: entry for entry in listing.values()}
        self._listed = listed
        return names

    def sizes(self, folder: str, depth: int) -> dict[str, int]:
        found: dict[str, list[FileInfo]] = {}
        levels = folder.count("/") + 1 + depth
        for entry in self._transfers.entries(self._url(folder) + "/"):
            parts = entry.location[len(self.location) + 1 :].split("/")
            if len(parts) >= levels:
                found.setdefault("/".join(parts[:levels]), []).append(entry)
        self.measured |= found
        return {name: sum(entry.size for entry in entries) for name, entries in found.items()}

    def remove(self, *names: str) -> None:
        entries: list[FileInfo] = []
        for name in names:
            entries += self.measured.get(name) or self._transfers.entries(self._url(name) + "/")
        for is_marker in (True, False):
            some = [each for each in entries if each.location.endswith(f"/{WHOLE}") == is_marker]
            self._transfers.discard_listed(some)
