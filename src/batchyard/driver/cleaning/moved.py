"""Tells which failed attempts may hold the only copy of an input, because the job moved it."""

import os
from collections.abc import Mapping
from functools import cached_property

from batchyard.core.spec import STATE_FOLDER
from batchyard.journal.history import PastAttempt
from batchyard.journal.layout import Layout
from batchyard.runtime import files

from .shelves import files_below


class MovedInputs:
    """It errs on the side of keeping."""

    def __init__(self, layout: Layout, known: Mapping[str, tuple[str, str, str]]) -> None:
        self._layout, self._known = layout, known

    @cached_property
    def _lost(self) -> tuple[str, ...]:
        """The base names of the user's inputs that are gone, or are directories that changed."""
        lost = set()
        for path, (stamp, digest, made) in self._known.items():
            where = self._layout.absolute(path)
            if made or where[0] != "/" or path.startswith(STATE_FOLDER + "/"):
                continue
            try:
                os.stat(where)
                if not digest.startswith(files.DIRECTORY) or files.stamp_tree(where)[0] == stamp:
                    continue
            except OSError:
                pass
            lost.add(os.path.basename(where))
        return tuple(lost)

    def may_be_in(self, attempt: PastAttempt) -> bool:
        """A moved file is older than the attempt. One worked on since mostly keeps its name."""
        folder = self._layout.attempt(attempt.key)
        held = [
            found for part in ("scratch", "outputs") for found in files_below(f"{folder}/{part}")
        ]
        if not held or not self._lost:
            return False
        message = attempt.ending.message if attempt.ending else None
        return "was moved or deleted" in (message or "") or any(
            status.st_mtime < attempt.submitted or os.path.basename(path).startswith(self._lost)
            for path, status in held
        )
