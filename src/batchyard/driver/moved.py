"""Tells which failed or lost attempts may hold the only copy of an input, because the job moved it."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from stat import S_ISDIR

from batchyard.core.spec import STATE_FOLDER
from batchyard.journal.history import History, PastAttempt
from batchyard.journal.layout import Layout
from batchyard.journal.lock import boot_id
from batchyard.runtime.base import files
from batchyard.runtime.base.workdir import files_below
from batchyard.runtime.protocol import is_url

_CLOCK_SLACK = 60.0
"""Seconds by which a file server's clock may be behind ours."""


class MovedInputs:
    """Tells whether an attempt's folder may hold a moved input. In doubt, the answer is yes."""

    def __init__(self, layout: Layout, known: Mapping[str, tuple[str, str, str]]) -> None:
        self._layout, self._known = layout, known

    @cached_property
    def _changed(self) -> dict[str, float]:
        """By the base name of a user's input: when it may last have lost a file."""
        changed: dict[str, float] = {}
        for path, (_, digest, made) in self._known.items():
            where = self._layout.absolute(path)
            if made or is_url(where) or path.startswith(STATE_FOLDER + "/"):
                continue
            try:
                when = os.stat(where).st_mtime
                if not digest.startswith(files.DIRECTORY):
                    continue
                # The journal's stamp cannot tell: a retry has looked at the directory again.
                for _, status in files.walk(where):
                    when = max(when, status.st_mtime if S_ISDIR(status.st_mode) else 0)
            except OSError:
                when = float("inf")
            name = os.path.basename(where)
            changed[name] = max(when, changed.get(name, 0))
        return changed

    def may_be_in(self, attempt: PastAttempt, *folders: str) -> bool:
        """A moved input is older than the attempt or, if the job changed it, has a like name."""
        held = [found for folder in folders for found in files_below(folder)]
        if not held:
            return False
        since = attempt.submitted - _CLOCK_SLACK
        if not (lost := tuple(name for name, when in self._changed.items() if when >= since)):
            return False
        message = attempt.ending.message if attempt.ending else None
        if attempt.status == "void" or "was moved or deleted" in (message or ""):
            return True
        return any(
            status.st_mtime < attempt.submitted or os.path.basename(path).startswith(lost)
            for path, status in held
        )


def holding_inputs(layout: Layout, folders: Sequence[str], is_locked: bool) -> dict[str, str]:
    """Those of lost attempts' `folders` that may hold a moved input, each with its job's name."""
    with History(layout, is_locked=is_locked) as history:
        moved, names = MovedInputs(layout, history.files(boot_id())), dict[str, str]()
        failed = [attempt for attempt in history.every_attempt() if attempt.status != "ok"]
        jobs = history.names_of({attempt.job for attempt in failed})
    homes: dict[str, list[PastAttempt]] = {}
    for attempt in failed:
        homes.setdefault(layout.home(jobs[attempt.job]), []).append(attempt)
    for folder in folders:
        # After a job is renamed or the project moved, no job has that folder's name.
        for attempt in homes.get(folder[: len(layout.home(""))], failed):
            if moved.may_be_in(attempt, folder):
                names[folder] = jobs[attempt.job]
                break
    return names
