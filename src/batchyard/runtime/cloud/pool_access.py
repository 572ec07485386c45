"""How a pulling worker reaches a pool whose folder is in a bucket, and keeps its disk from filling."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from typing import TYPE_CHECKING

from ..base import files
from ..pool.access import Access
from ..transfer.downloads import folder_of

if TYPE_CHECKING:
    from ..protocol.records import Attempt, Outcome
    from .site import Site

_MOST_SPARE_BYTES, _MOST_SPARE_FILES = 1 << 30, 1000
"""Of downloads that are kept in case another job reads them. The last job's are, in any case."""


def _downloads_of(attempt: Attempt) -> set[str]:
    staging = attempt["staging"]
    places = [file[0] for file in (*attempt.get("reads", ()), *attempt.get("files", ()))]
    return {folder_of(staging["cache"], staging["sources"].get(p, p)) for p in places}


def _size_of(folder: str) -> int:
    with contextlib.suppress(OSError):
        return sum(status.st_size for _, status in files.walk(folder))
    return 0


class BucketAccess(Access):
    gap = 0.5

    def __init__(self, site: Site, own: Attempt) -> None:
        self._site, self._pool = site, own["pull"]["pool"]
        self._readers: Counter[str] = Counter()
        self._spare: dict[str, int] = {}
        """The sizes of the downloads that no attempt here reads, the oldest first."""
        self._lock = threading.Lock()

    def read(self, name: str) -> bytes | None:
        return self._site.objects.read(f"{self._pool}/{name}")

    def write(self, name: str, data: bytes) -> None:
        self._site.objects.write(f"{self._pool}/{name}", data)

    def claim(self, name: str, data: bytes) -> bool:
        return self._site.objects.claim(f"{self._pool}/{name}", data)

    def prepare(self, attempt: Attempt) -> Attempt:
        attempt = self._site.localise(attempt)
        with self._lock:
            for folder in _downloads_of(attempt):
                self._readers[folder] += 1
                self._spare.pop(folder, None)
        return attempt

    def conclude(self, attempt: Attempt, outcome: Outcome) -> None:
        self._site.finished(outcome)
        latest, spare = _downloads_of(attempt), self._spare
        with self._lock:
            self._readers -= Counter(latest)
            spare |= {folder: _size_of(folder) for folder in latest - self._readers.keys()}
            size = sum(spare.values())
            for folder in [folder for folder in spare if folder not in latest]:
                if size <= _MOST_SPARE_BYTES and len(spare) <= _MOST_SPARE_FILES:
                    break
                size -= spare.pop(folder)
                with contextlib.suppress(OSError):
                    files.remove(folder)
