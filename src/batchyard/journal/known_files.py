"""The journal's stamps and digests of files, of which only so many are held in memory."""

import threading
from collections.abc import Iterable

from batchyard.runtime.base.files import is_text

from .reader import JournalReader

_Entry = tuple[str, str, str]
_MOST_HELD = 20_000


class KnownFiles:
    """By path: a stamp, its digest, and the digest that we published there. Any thread may use it.

    What is set here reaches the journal by way of `Contents.take_changes`.
    """

    def __init__(self, journal: JournalReader, boot: str) -> None:
        self._journal, self._doubtful = journal, journal.doubtful_since(boot)
        self._held = journal.files(boot, _MOST_HELD)
        self._has_all = len(self._held) < _MOST_HELD
        if not self._has_all:
            journal.prepare_lookups("files")
        self._stamps: dict[str, str] = {}
        """The stamps that hold for this run, and that the journal does not have."""
        self._lock = threading.Lock()

    def get(self, path: str) -> _Entry | None:
        if (entry := self._held.get(path)) or self._has_all or not is_text(path):
            return entry
        with self._lock:
            entry = self._held.get(path) or self._journal.file(path, self._doubtful)
            if entry and not entry[0] and path in self._stamps:
                return self._stamps[path], entry[1], entry[2]
            return entry

    def __setitem__(self, path: str, entry: _Entry) -> None:
        with self._lock:
            self._held[path] = entry
            self._stamps.pop(path, None)

    def committed(self, rows: Iterable[tuple[str, str, str, str, float]]) -> None:
        """The journal has these now, so they need not be held. It has no doubtful stamp left."""
        with self._lock:
            self._doubtful = float("inf")
            if len(self._held) <= _MOST_HELD:
                return
            self._has_all = False
            for path, stamp, digest, made, _ in {row[0]: row for row in rows}.values():
                held = self._held.get(path)
                # Otherwise another thread has set it since, and its row is still to come.
                if held and held[1:] == (digest, made) and stamp in ("", held[0]):
                    if not stamp:
                        self._stamps[path] = held[0]
                    del self._held[path]
