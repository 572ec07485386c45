"""Small objects as bytes: the records that a driver and its jobs leave each other in a bucket."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator

from ..filesystems.base import Changed, FileInfo
from .transfers import Transfers

_MOST_RACES = 5


class Objects:
    """Calls block, try again by themselves, and raise `FileSystemError`. Any thread may make them."""

    def __init__(self, transfers: Transfers) -> None:
        self.transfers = transfers

    def read(self, url: str, listed: FileInfo | None = None) -> bytes | None:
        """`listed` saves a request, if it is still true."""
        transfers, filesystem = self.transfers, self.transfers.filesystems.of(url)

        def read() -> bytes:
            assert entry
            chunks: list[bytes] = []
            filesystem.read(entry, 0, entry.size, chunks.append)
            return b"".join(chunks)

        for _ in range(_MOST_RACES):
            entry, listed = listed or transfers.stat(url), None
            if not entry:
                return None
            with contextlib.suppress(Changed):
                return transfers.flow.tried(filesystem, read) if entry.size else b""
        raise Changed(f'"{url}" keeps changing')

    @contextlib.contextmanager
    def _file_of(self, data: bytes) -> Iterator[FileInfo]:
        with tempfile.NamedTemporaryFile(prefix="batchyard-") as file:
            file.write(data)
            file.flush()
            yield FileInfo(os.path.abspath(file.name), len(data), "")

    def write(self, url: str, data: bytes) -> None:
        with self._file_of(data) as file:
            self.replace(file, url)

    def replace(self, file: FileInfo, url: str, over: FileInfo | None = None) -> FileInfo:
        """Upload a file, whatever is there. `over` is what probably is."""
        for _ in range(_MOST_RACES):
            with contextlib.suppress(Changed):
                return self.transfers.copy(file, url, over)
            over = self.transfers.stat(url)
        raise Changed(f'"{url}" keeps changing')

    def claim(self, url: str, data: bytes = b"") -> bool:
        """Create it. False if another has. `data` must differ from any other claimant's."""
        # By its contents, a write whose answer was lost knows the object for its own.
        with self._file_of(data or os.urandom(16).hex().encode()) as file:
            try:
                self.transfers.copy(file, url)
            except Changed:
                return False
        return True
