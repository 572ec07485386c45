"""Fetches inputs into a cache folder, each once however many attempts and processes want it."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple

from ..base import files
from ..base.errors import CallFailed
from ..base.walks import local_stamp
from ..filesystems.base import Changed, Listing, split, stamp_of
from ..process.script import mapped
from ..protocol import LISTED, is_web
from .transfers import Transfers

if TYPE_CHECKING:
    from ..protocol.records import Value


class Wanted(NamedTuple):
    """An input to download, as the driver saw it."""

    url: str
    stamp: str
    """Empty if only the digest is known."""
    digest: str
    name: str = ""
    """The name of the copy, if not that of the URL."""

    @property
    def location(self) -> str:
        return self.url + "/" * self.digest.startswith(files.DIRECTORY)


Fetched = tuple[str, str, str]
"""A local path, its stamp and its digest."""


def folder_of(cache: str, url: str) -> str:
    """Where all versions of `url` are kept."""
    digest = sha256(url.encode()).hexdigest()
    return f"{cache}/{digest[:2]}/{digest[2:32]}"


def folder_and_name(url: str) -> tuple[str, str]:
    """
    >>> folder_and_name("https://example.org/a/b%20c.txt?sign=x/y"), folder_and_name("gs://bucket")
    (('https://example.org/a', 'b c.txt'), ('gs:/', 'bucket'))
    """
    if not is_web(url):
        return url.rpartition("/")[::2]
    from urllib.parse import unquote

    folder, _, name = url.partition("#")[0].partition("?")[0].rpartition("/")
    name = unquote(name).replace("/", "_").replace("\0", "_")
    return folder, name if name.strip(".") else split(url)[0].partition("://")[2]


class Links:
    """Where a job sees the inputs that were downloaded."""

    def __init__(self, folder: str, is_far: Callable[[str], bool]) -> None:
        self.made: dict[str, str] = {}
        """For each link, the location that it stands for."""
        self._folder, self._is_far = folder, is_far
        self._folders: dict[str, str] = {}

    def _path_of(self, url: str) -> str:
        """A link's path. Objects of one folder stay side by side, so that a tool finds an index."""
        folder, name = folder_and_name(url)
        if is_web(url):
            folder += url[len(url.partition("?")[0]) :]
        return f"{self._folders.setdefault(folder, f'{self._folder}/{len(self._folders)}')}/{name}"

    def make(self, location: str, download: str) -> str:
        link = self._path_of(location)
        if link not in self.made:
            self.made[link] = location
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(download, link)
        return link

    def localised(self, value: Value) -> Value:
        return mapped(value, lambda item: self._path_of(item) if self._is_far(item) else item)


class Downloads:
    """A cache folder of downloaded inputs, which attempts and processes share."""

    def __init__(self, transfers: Transfers, cache: str) -> None:
        self._transfers = transfers
        self._cache = cache

    def fetch(self, wanted: Sequence[Wanted]) -> list[Fetched]:
        """Raises `Changed` if one is no longer what the driver saw."""
        cached = {each: self._cached(each) for each in wanted}
        missing = [each for each, found in cached.items() if not found]
        listings = self._transfers.survey([each.location for each in missing])
        fetched = self._transfers.flow.each(
            lambda each: self._fetch(each, listings[each.location]), missing
        )
        found = dict(zip(missing, fetched, strict=True))
        return [cached[each] or found[each] for each in wanted]

    def _place(self, wanted: Wanted) -> tuple[str, str]:
        """The copy, and the note that vouches for it."""
        version = sha256(os.fsencode(wanted.digest + wanted.name)).hexdigest()[:16]
        folder = f"{folder_of(self._cache, wanted.url)}/{version}"
        return f"{folder}/{wanted.name or folder_and_name(wanted.url)[1]}", f"{folder}.note"

    def _cached(self, wanted: Wanted) -> Fetched | None:
        path, note = self._place(wanted)
        try:
            with open(note) as file:
                stamp, _, digest = file.read().partition(" ")
            # A job may have written to it.
            return (path, stamp, digest) if digest and stamp == local_stamp(path) else None
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def _alone(self, folder: str) -> Iterator[None]:
        flow = self._transfers.flow
        os.makedirs(folder, exist_ok=True)
        with open(f"{folder}.lock", "wb") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    flow.stopped.wait(0.05)
                    flow.check()
                except OSError:
                    break  # Where there are no locks, a file may be fetched twice.
            yield

    def _fetch(self, wanted: Wanted, listing: Listing | CallFailed) -> Fetched:
        if isinstance(listing, CallFailed):
            raise listing
        location = wanted.location
        changed = Changed(f'its input "{wanted.url}" was changed or deleted after it was looked at')
        if not listing or wanted.stamp not in ("", stamp_of(location, listing)):
            raise changed
        path, note = self._place(wanted)
        with self._alone(os.path.dirname(path)):
            if found := self._cached(wanted):
                return found
            partial = f"{note}.{os.urandom(4).hex()}"
            try:
                self._transfers.copy_all(listing, partial + location[len(wanted.url) :])
                digest = files.digest_path(partial)
                if LISTED not in wanted.digest and digest != wanted.digest:
                    raise changed
                if found := self._cached(wanted):
                    return found
                files.remove(path)
                os.rename(partial, path)
            finally:
                files.remove(partial)
            stamp = local_stamp(path)
            files.write_whole(note, f"{stamp} {digest}".encode())
        return path, stamp, digest
