"""Tells which failed or lost attempts may hold the only copy of an input, because the job moved it."""

import os
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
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
        self._lost_at = cache(self._look)

    def _look(self, path: str) -> float:
        """When a user's input may last have lost a file. 0 if it has not, or is not the user's."""
        where, entry = self._layout.absolute(path), self._known.get(path)
        if (entry and entry[2]) or is_url(where) or path.startswith(STATE_FOLDER + "/"):
            return 0
        try:
            if not S_ISDIR((top := os.stat(where)).st_mode):
                return 0
            # The journal's stamp cannot tell: a retry has looked at the directory again.
            statuses = (top, *(status for _, status in files.walk(where)))
            return max(status.st_mtime for status in statuses if S_ISDIR(status.st_mode))
        except OSError:
            return float("inf")

    @cached_property
    def _changed(self) -> list[str]:
        return list(filter(self._lost_at, self._known))

    def may_be_in(self, attempt: PastAttempt, *folders: str) -> bool:
        held = {path: s.st_mtime for folder in folders for path, s in files_below(folder)}
        if not held:
            return False
        since = attempt.submitted - _CLOCK_SLACK
        # An input whose digest was to come late may never have reached the journal's files.
        paths = (*self._changed, *attempt.request.late)
        return may_hold(attempt, held, [path for path in paths if self._lost_at(path) >= since])


def may_hold(attempt: PastAttempt, held: Mapping[str, float], lost: Sequence[str]) -> bool:
    """Whether an attempt's files, given with their modification times, may be from a `lost` input.

    A moved input is older than the attempt or, if the job changed it, has a like name.
    """
    if not (held and lost):
        return False
    message = attempt.ending.message if attempt.ending else None
    if attempt.status == "void" or "was moved or deleted" in (message or ""):
        return True
    names = tuple(os.path.basename(path.rstrip("/")) for path in lost)
    return any(
        modified < attempt.submitted or os.path.basename(path).startswith(names)
        for path, modified in held.items()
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
