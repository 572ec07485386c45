"""Copies what an attempt leaves for people to read to its place in a bucket workdir."""

from __future__ import annotations

import contextlib
import os
import stat
import zipfile

from ..filesystems.base import FileInfo
from ..protocol import LOGS, SPEC
from .transfers import Transfers

KEPT = "kept.zip"
"""The files of a failed attempt whose machine is about to go."""
_MOST_KEPT = 64 << 20
_MOST_KEPT_FILES = 2000
FOLLOWED = "followed"
"""An object beside the copies, which a reader of the logs rewrites every `FOLLOW_GAP` seconds."""
FOLLOW_GAP = 60.0
_GAP, _LONGEST_GAP = 10.0, 300.0
_GAP_PER_SECOND = 0.1
_LOOK_GAP = 30.0
_GAP_PER_BYTE = 1e-6


class LogUploads:
    """The copies of one attempt's logs. Calls block, and a failed upload never fails the job."""

    def __init__(self, folder: str, url: str) -> None:
        self._folder, self._url = folder, url
        self.copies: dict[str, FileInfo] = {}
        self._copied = self._looked = 0.0
        self._followed = -float("inf")
        self._marker: FileInfo | None = None

    @property
    def gap(self) -> float:
        """Seconds until the next `refresh` while it runs. An object can only be sent whole."""
        return _GAP + _GAP_PER_BYTE * sum(copy.size for copy in self.copies.values())

    def refresh(self, transfers: Transfers, age: float) -> None:
        """Copy the logs if that is due. Each copy is billed, so an old job's are rare unless read."""
        with contextlib.suppress(OSError):
            sizes = {name: copy.size for name, copy in self.copies.items()}
            files = {name: transfers.stat(f"{self._folder}/{name}") for name in LOGS}
            if all(not file or file.size == sizes.get(name) for name, file in files.items()):
                return
            is_due = age >= self._copied + min(_GAP_PER_SECOND * age, _LONGEST_GAP)
            if not is_due and age >= self._looked + _LOOK_GAP:
                self._looked, marker = age, transfers.stat(f"{self._url}/{FOLLOWED}")
                if marker != self._marker:
                    self._marker, self._followed = marker, age
            if is_due or age < self._followed + 2 * FOLLOW_GAP:
                self._copied = age
                self.copy(transfers)

    def copy(self, transfers: Transfers, names: tuple[str, ...] = LOGS) -> None:
        with contextlib.suppress(OSError):
            for name in names:
                file, before = transfers.stat(f"{self._folder}/{name}"), self.copies.get(name)
                if file and not (before and before.size == file.size):
                    url = f"{self._url}/{name}"
                    self.copies[name] = transfers.replace(file, url, before)

    def keep(self, transfers: Transfers) -> None:
        """Upload the smallest files of a failed attempt as one archive, as many as fit."""
        self.copy(transfers, (SPEC,))
        if pack_kept(self._folder):
            self.copy(transfers, (KEPT,))


def pack_kept(attempt: str) -> bool:
    """Put the smallest files of a failed attempt's folder in `KEPT`. Returns whether it has any."""
    with contextlib.suppress(OSError, ValueError):
        found = [
            (status.st_size, path)
            for top in ("outputs", "scratch")
            for folder, _, names in os.walk(f"{attempt}/{top}")
            for path in (f"{folder}/{name}" for name in names)
            if stat.S_ISREG((status := os.lstat(path)).st_mode)
        ]
        room = _MOST_KEPT
        with zipfile.ZipFile(f"{attempt}/{KEPT}", "w", strict_timestamps=False) as archive:
            for size, path in sorted(found)[:_MOST_KEPT_FILES]:
                if (room := room - size) >= 0:
                    archive.write(path, os.path.relpath(path, attempt))
        return bool(found)
    return False
