"""Looks at, copies and removes files and directories in any file system, in one way for all.

A location that ends in / is a directory. Everything here blocks, so it belongs on a thread.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from bisect import bisect_left
from collections.abc import Collection, Iterator
from functools import partial
from hashlib import sha256
from itertools import takewhile

from ..base.errors import AskForAccess, CallFailed, RetryLater
from ..filesystems import FileSystems
from ..filesystems.base import PAGE, Changed, FileInfo, FileSystem, Listing, split
from ..filesystems.flow import Flow, parts_of
from ..protocol import is_url

_PART = 32 << 20
_PARTS_AT_ONCE = 8
_FEW = 8
"""So many locations are asked about one by one: a page of a listing costs as much."""
_MOST_REFUSALS = 40
_MOST_RACES = 5
"""How often a call is repeated when another writer replaces its object."""
_DOWNLOADS = 3
"""How often a file that arrives damaged is fetched."""


def _after(location: str) -> str:
    """The first name that sorts after all that is at `location`."""
    return location[:-1] + "0" if location.endswith("/") else location + "\x01"


class Transfers:
    """Lists, reads, copies and deletes by location, with retries, within one `Flow`."""

    def __init__(self, filesystems: FileSystems, spare: str | None = None) -> None:
        """`spare` is a folder for what passes through on its way between two services."""
        self.filesystems = filesystems
        self.flow = Flow()
        self._spare = spare

    # Looking

    def listing(self, location: str) -> Listing:
        if location.endswith("/"):
            return {entry.location[len(location) :]: entry for entry in self.entries(location)}
        found = self.stat(location)
        return {"": found} if found else {}

    def stat(self, location: str) -> FileInfo | None:
        filesystem = self.filesystems.of(location)
        return self.flow.tried(filesystem, partial(filesystem.stat, location))

    def page(self, prefix: str, start: str = "") -> tuple[list[FileInfo], bool]:
        filesystem = self.filesystems.of(prefix)
        return self.flow.tried(filesystem, partial(filesystem.page, prefix, start))

    def entries(self, prefix: str) -> Iterator[FileInfo]:
        """All that begins with `prefix`."""
        start, has_more = "", True
        while has_more:
            entries, has_more = self.page(prefix, start)
            yield from entries
            start = entries[-1].location + "\x01" if entries else start

    def survey(self, urls: Collection[str]) -> dict[str, Listing | CallFailed]:
        """What is at each of many URLs, in as few requests as can be, or why that is not known."""
        by_root: dict[str, list[str]] = {}
        for url in sorted(set(urls)):
            by_root.setdefault(split(url)[0], []).append(url)
        found: dict[str, Listing | CallFailed] = {}
        for part in self.flow.each(self._survey_bucket, by_root.values()):
            found |= part
        return found

    def _survey_bucket(self, urls: list[str]) -> dict[str, Listing | CallFailed]:
        found: dict[str, Listing | CallFailed] = {}
        common: list[CallFailed] = []
        refused: list[str] = []

        def ask(url: str) -> None:
            try:
                found[url] = common[0] if common else self.listing(url)
            except CallFailed as error:
                found[url] = error
                refused.append(url)
                if isinstance(error, RetryLater) or _MOST_REFUSALS < len(refused) >= len(found):
                    common.append(error)  # The others are spared the wait for the same answer.

        try:
            filesystem = self.filesystems.of(urls[0])
            listed = self.flow.tried(filesystem, partial(filesystem.listings, urls))
            found |= listed or {}
            # Reading may be allowed where listing is not.
            with contextlib.suppress(AskForAccess):
                if listed is None:
                    self._scan(urls, found)
            was_listed = bool(found)
            self.flow.each(ask, [url for url in urls if url not in found])
            if not was_listed and not any(found.values()):
                self._require_bucket(urls[0])
        except CallFailed as error:
            return dict.fromkeys(urls, error)
        return found

    def _require_bucket(self, url: str) -> None:
        """A missing bucket looks like a missing object, except to a listing."""
        try:
            self.page(url)
        except AskForAccess:
            return

    def _scan(self, urls: list[str], found: dict[str, Listing | CallFailed]) -> None:
        """Answer from pages of a listing, skipping the gaps, for as long as that pays."""
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(urls[0], urls[-1], strict=False))
        prefix, done, poor_pages = urls[0][: len(list(shared))], 0, 0
        while len(urls) - done > _FEW and poor_pages < 3:
            entries, has_more = self.page(prefix, urls[done])
            names, before = [entry.location for entry in entries], done
            while done < len(urls) and not (has_more and urls[done] > names[-1]):
                url, done = urls[done], done + 1
                first, end = bisect_left(names, url), bisect_left(names, _after(url))
                # A directory that runs on into the next page is listed by itself.
                if not (has_more and end == len(names) and url.endswith("/")):
                    found[url] = {e.location[len(url) :]: e for e in entries[first:end]}
            poor_pages = poor_pages + 1 if done - before < _FEW else 0

    def read(
        self, url: str, start: int = 0, most: int = sys.maxsize, listed: FileInfo | None = None
    ) -> bytes | None:
        """An object's bytes from `start`, or None if it is absent. `listed` saves a request."""
        filesystem = self.filesystems.of(url)

        def read(entry: FileInfo) -> bytes:
            chunks: list[bytes] = []
            filesystem.read(entry, start, min(entry.size, start + most), chunks.append)
            return b"".join(chunks)

        for _ in range(_MOST_RACES):
            entry, listed = listed or self.stat(url), None
            if not entry or entry.size <= start:
                return b"" if entry else None
            with contextlib.suppress(Changed):
                return self.flow.tried(filesystem, partial(read, entry))
        raise Changed(f'"{url}" keeps changing')

    def digest(self, entry: FileInfo) -> str:
        """The SHA-256 of a file, which is read for it."""
        filesystem = self.filesystems.of(entry.location)
        if filesystem.hashes_in_place:
            return self.digest_in_place(entry.location)[0]

        def read() -> str:
            digest = sha256()

            def update(chunk: bytes) -> None:
                self.flow.check()
                digest.update(chunk)

            filesystem.read(entry, 0, entry.size, update)
            return digest.hexdigest()

        return self.flow.tried(filesystem, read)

    def digest_in_place(self, location: str) -> tuple[str, bool]:
        """See `FileSystem.digest`."""
        filesystem = self.filesystems.of(location)
        return self.flow.tried(filesystem, partial(filesystem.digest, location))

    def are_alike(self, one: FileInfo, other: FileInfo) -> bool:
        """Whether two files hold the same. They are read only if nothing else tells."""
        if one.size != other.size:
            return False
        return one.stamp == other.stamp or self.digest(one) == self.digest(other)

    # Moving

    def copy_all(self, listing: Listing, target: str) -> Listing:
        """Copy what was listed to a place where nothing is yet."""
        if not is_url(target):
            for name, entry in listing.items():
                require_safe_name(name, entry.location)
        self.flow.expect(sum(entry.size for entry in listing.values()))
        copies = self.flow.each(lambda name: self.copy(listing[name], target + name), listing)
        return dict(zip(listing, copies, strict=True))

    def copy(self, source: FileInfo, target: str, over: FileInfo | None = None) -> FileInfo:
        """Copy one file, in the place of `over`. The caller tells the flow what to expect."""
        if not is_url(target):
            return self._download(source, target)
        if target.encode(errors="replace") != target.encode(errors="surrogateescape"):
            raise CallFailed(f"{target!a} is not UTF-8, which an object's name must be")
        try:
            return self._put(source, target, over)
        except Changed:
            # A write whose answer was lost finds itself in the way when it is tried again.
            there = self.stat(target)
            if there and there != over and self.are_alike(source, there):
                return there
            raise

    def replace(self, file: FileInfo, url: str, over: FileInfo | None = None) -> FileInfo:
        """Upload a file in place of whatever is there. `over` is a guess at what that is."""
        for _ in range(_MOST_RACES):
            with contextlib.suppress(Changed):
                return self.copy(file, url, over)
            over = self.stat(url)
        raise Changed(f'"{url}" keeps changing')

    def download_whole(self, url: str, path: str) -> None:
        """Others see the file whole or not at all."""
        if not (entry := self.stat(url)):
            raise Changed(f'"{url}" was deleted meanwhile')
        self.flow.expect(entry.size)
        partial = f"{path}.{os.urandom(4).hex()}"
        try:
            self._download(entry, partial)
            os.replace(partial, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)

    def _put(self, source: FileInfo, url: str, over: FileInfo | None) -> FileInfo:
        origin, filesystem = self.filesystems.of(source.location), self.filesystems.of(url)
        if not is_url(source.location) or (url.endswith("/") and not source.size):
            return filesystem.write(source, url, over, self.flow)
        if _same_service(origin, filesystem):
            try:
                return filesystem.copy(source, url, over, self.flow)
            except AskForAccess:
                # The two buckets may be open to different credentials.
                if origin.settings == filesystem.settings and not origin.settings.get(
                    "may_be_public"
                ):
                    raise
        self.flow.expect(source.size)
        with tempfile.TemporaryDirectory(dir=self._spare) as folder:
            return filesystem.write(self._download(source, f"{folder}/file"), url, over, self.flow)

    def _download(self, source: FileInfo, path: str) -> FileInfo:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if path.endswith("/"):
            if source.size:
                raise CallFailed(f'"{source.location}" ends in a slash, yet it holds data')
            return FileInfo(path, 0, "folder")
        filesystem, left = self.filesystems.of(source.location), _DOWNLOADS
        is_split = source.size > _PART and filesystem.has_ranges(source)
        parts = parts_of(source.size, _PART) if is_split else [(0, source.size)]
        while True:
            with open(path, "wb", buffering=0) as file:
                fetch = partial(self._fetch, filesystem, source, file.fileno())
                entry = self.flow.each(fetch, parts, _PARTS_AT_ONCE)[0]
            try:
                if filesystem.settings.get("checksums", True):
                    filesystem.verify(entry, path, self.flow)
                break
            except RetryLater:
                if not (left := left - 1):
                    raise
                self.flow.expect(source.size)
        if entry.executable:
            mode = os.stat(path).st_mode
            os.chmod(path, mode | (mode & 0o444) >> 2)
        return FileInfo(path, os.path.getsize(path), entry.stamp, executable=entry.executable)

    def _fetch(
        self, filesystem: FileSystem, source: FileInfo, descriptor: int, part: tuple[int, int]
    ) -> FileInfo:
        start, end = part
        at = start

        def write(chunk: bytes) -> None:
            nonlocal at
            while chunk:
                count = os.pwrite(descriptor, chunk, at)
                at, chunk = at + count, chunk[count:]
                self.flow.advance(count)

        def read() -> FileInfo:
            nonlocal at
            if at > start and (at == end or not filesystem.has_ranges(source)):
                self.flow.expect(at - start)
                at = start
                if end < 0:
                    os.ftruncate(descriptor, 0)
            entry = filesystem.read(source, at, end, write)
            if at < end:
                raise RetryLater(f'"{source.location}": the connection ended early')
            return entry

        return self.flow.tried(filesystem, read)

    def delete(self, entry: FileInfo) -> None:
        filesystem = self.filesystems.of(entry.location)
        self.flow.tried(filesystem, partial(filesystem.delete, entry))

    def remove(self, location: str) -> None:
        """Delete a file, or all in a directory. It need not exist."""
        self.flow.each(self.delete, self.listing(location).values())

    def discard_listed(self, entries: list[FileInfo]) -> None:
        """Delete objects of one bucket in bulk, unchecked. None of them may be the user's."""
        for first in range(0, len(entries), PAGE):
            filesystem = self.filesystems.of(entries[first].location)
            rest = self.flow.tried(
                filesystem, partial(filesystem.discard, entries[first : first + PAGE])
            )
            self.flow.each(self.delete, rest)


def _same_service(one: FileSystem, other: FileSystem) -> bool:
    return type(one) is type(other) and (
        one.settings.get("endpoint") == other.settings.get("endpoint")
    )


def require_safe_name(name: str, url: str) -> None:
    """Object names are free text, and must not lead out of the folder that they are put in."""
    if name and not {"", ".", ".."}.isdisjoint(name.removesuffix("/").split("/")):
        raise CallFailed(f'"{url}" has a name that no file in a folder can have')
