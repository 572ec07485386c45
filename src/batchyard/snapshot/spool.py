"""Keeps the pickles of large values in temporary files, so the driver holds no copy in memory."""

import hashlib
import os
import weakref
from collections.abc import Iterator
from pickle import PickleBuffer

from batchyard.core.call import Blob

_MOST_IN_MEMORY = 256 << 10
_CHUNK = 1 << 20
_FULL = 256 << 20
"""Values share a file up to this size, as a process may not open one for each."""


class _File:
    """It has no name, so it goes with its last pickle, or with the process."""

    def __init__(self) -> None:
        import tempfile

        with tempfile.TemporaryFile(prefix="batchyard-") as file:
            self.descriptor = os.dup(file.fileno())
        self.size, self.pid = 0, os.getpid()
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def append(self, data: memoryview) -> int:
        """Returns where it begins."""
        start = self.size
        while rest := data[self.size - start :]:
            self.size += os.pwrite(self.descriptor, rest, self.size)
        return start


class Spool:
    """Hands out the file that takes the next pickle."""

    def __init__(self) -> None:
        self._current: weakref.ref[_File] | None = None

    def file(self) -> _File:
        file = self._current and self._current()
        # A fork of the script must not write where its parent does.
        if not file or file.size > _FULL or file.pid != os.getpid():
            file = _File()
            self._current = weakref.ref(file)
        return file


class Digesting:
    """A file for a pickler, which keeps only the SHA-256 of what it is given."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()

    def write(self, data: bytes) -> None:
        self.digest.update(PickleBuffer(data).raw())


class Spooled(Digesting):
    """A file for a pickler, and then the data of a blob. Only its start stays in memory."""

    def __init__(self, spool: Spool) -> None:
        super().__init__()
        self._spool, self._size = spool, 0
        self._file: _File | None = None
        self._pieces: list[bytes | range] = []
        self._found: dict[bytes, bool] = {}

    def write(self, data: bytes) -> None:
        super().write(data)
        view = PickleBuffer(data).raw()
        self._size += len(view)
        self._pieces.append(self._spooled(view) or bytes(view))

    def _spooled(self, view: memoryview) -> range | None:
        if self._size <= _MOST_IN_MEMORY:
            return None
        try:
            self._file = self._file or self._spool.file()
            start = self._file.append(view)
        except OSError:
            return None  # A full temporary folder costs memory, and not the job.
        return range(start, start + len(view))

    def blob(self) -> Blob:
        return Blob(self.digest.hexdigest(), self if self._file else b"".join(self))

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[bytes]:
        for piece in self._pieces:
            if isinstance(piece, bytes):
                yield piece
                continue
            assert self._file
            for start in piece[::_CHUNK]:
                yield os.pread(self._file.descriptor, min(_CHUNK, piece.stop - start), start)

    def __contains__(self, text: bytes) -> bool:
        if text not in self._found:
            window = b""
            self._found[text] = any(text in (window := window[-len(text) :] + c) for c in self)
        return self._found[text]
