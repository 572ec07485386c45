"""Remembers the names in each directory output, which tell its own files from later additions."""

import contextlib
import os
from collections.abc import Collection
from hashlib import sha256

from msgspec import DecodeError, Struct, msgpack

from batchyard.runtime.base import files

_FORMAT = 1


class _Listing(Struct):
    format: int
    digest: str
    names: list[bytes]


class Listings:
    """One file for each output. Without it, an addition counts as any other change does."""

    def __init__(self, folder: str = "", read_only: bool = True) -> None:
        self._folder, self._read_only = folder, read_only

    def _file(self, path: str) -> str:
        digest = sha256(os.fsencode(path)).hexdigest()
        return f"{self._folder}/{digest[:2]}/{digest[2:18]}"

    def read(self, path: str, digest: str) -> Collection[str] | None:
        """The names that the directory at `path` had when its digest was `digest`, if known."""
        with contextlib.suppress(OSError, DecodeError), open(self._file(path), "rb") as file:
            listing = msgpack.decode(file.read(), type=_Listing)
            if (listing.format, listing.digest) == (_FORMAT, digest):
                return set(map(os.fsdecode, listing.names))
        return None

    def lacks(self, path: str) -> bool:
        return not self._read_only and not os.path.exists(self._file(path))

    def write(self, path: str, digest: str, where: str) -> None:
        if not self._read_only:
            with contextlib.suppress(OSError):
                names = [os.fsencode(name) for name, _ in files.walk(where)]
                data = msgpack.encode(_Listing(_FORMAT, digest, names))
                files.write_whole(self._file(path), data)
