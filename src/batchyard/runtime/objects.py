"""Small objects as bytes: the records that a driver and its jobs leave each other in a bucket."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator

from .stores.base import Changed, Entry
from .transfers import Transfers

_MOST_RACES = 5


class Objects:
    """Calls block, try again by themselves, and raise `StoreError`. Any thread may make them."""

    def __init__(self, transfers: Transfers) -> None:
        self.transfers = transfers

    def read(self, url: str, listed: Entry | None = None) -> bytes | None:
        """`listed` saves a request, if it is still true."""
        transfers, store = self.transfers, self.transfers.stores.of(url)

        def read() -> bytes:
            assert entry
            chunks: list[bytes] = []
            store.read(entry, 0, entry.size, chunks.append)
            return b"".join(chunks)

        for _ in range(_MOST_RACES):
            entry, listed = listed or transfers.stat(url), None
            if not entry:
                return None
            with contextlib.suppress(Changed):
                return transfers.flow.tried(store, read) if entry.size else b""
        raise Changed(f'"{url}" keeps changing')

    @contextlib.contextmanager
    def _file_of(self, data: bytes) -> Iterator[Entry]:
        with tempfile.NamedTemporaryFile(prefix="batchyard-") as file:
            file.write(data)
            file.flush()
            yield Entry(os.path.abspath(file.name), len(data), "")

    def write(self, url: str, data: bytes) -> None:
        with self._file_of(data) as file:
            self.replace(file, url)

    def replace(self, file: Entry, url: str, over: Entry | None = None) -> Entry:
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
