"""Remembers the names in each directory output, which tell its own files from later additions."""

import contextlib
import os
import stat
from collections.abc import Collection
from hashlib import sha256

from msgspec import DecodeError, Struct, msgpack

from batchyard.runtime.base import files

from .permissions import below

_FORMAT = 1


class _Listing(Struct):
    format: int
    digest: str
    names: list[bytes]
    own: str
    """A stamp of what the directory itself holds, without what its links lead to."""
    stamps: list[str] = []
    """One for each name."""


def _own_stamp(where: str) -> str:
    stamp = sha256()
    for path in below(where):
        status = os.lstat(path)
        part = "/" if stat.S_ISDIR(status.st_mode) else files.stamp_of(status)
        stamp.update(os.fsencode(f"{path[len(where) :]}\0{part}\0"))
    return stamp.hexdigest()[:32]


class Listings:
    """One file for each output. Without it, an addition counts as any other change does."""

    def __init__(self, folder: str = "", read_only: bool = True) -> None:
        self._folder, self._read_only = folder, read_only

    def _file(self, path: str) -> str:
        digest = sha256(os.fsencode(path)).hexdigest()
        return f"{self._folder}/{digest[:2]}/{digest[2:18]}"

    def _load(self, path: str) -> _Listing | None:
        with contextlib.suppress(OSError, DecodeError), open(self._file(path), "rb") as file:
            listing = msgpack.decode(file.read(), type=_Listing)
            return listing if listing.format == _FORMAT else None
        return None

    def read(self, path: str, digest: str) -> Collection[str] | None:
        """The names that the directory at `path` had when its digest was `digest`, if known."""
        listing = self._load(path)
        return (
            set(map(os.fsdecode, listing.names)) if listing and listing.digest == digest else None
        )

    def stamps(self, path: str, digest: str) -> dict[str, str]:
        """By name, the stamps that the directory's members had when its digest was `digest`."""
        if not (listing := self._load(path)) or listing.digest != digest:
            return {}
        return dict(zip(map(os.fsdecode, listing.names), listing.stamps, strict=False))

    def is_untouched(self, path: str, where: str) -> bool:
        """Whether the directory is as it was published, whatever its links lead to by now."""
        listing = self._load(path)
        with contextlib.suppress(PermissionError):
            return listing is not None and listing.own == _own_stamp(where)
        return False

    def lacks(self, path: str) -> bool:
        return not self._read_only and not os.path.exists(self._file(path))

    def write(self, path: str, digest: str, where: str) -> None:
        if not self._read_only:
            with contextlib.suppress(OSError):
                members = list(files.walk(where))
                names = [os.fsencode(name) for name, _ in members]
                stamps = [files.stamp_of(status) for _, status in members]
                own = _own_stamp(os.path.realpath(where))
                data = msgpack.encode(_Listing(_FORMAT, digest, names, own, stamps))
                files.write_whole(self._file(path), data)
