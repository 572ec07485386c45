"""Publishes what a job printed at its `log` path, whether it succeeded or not."""

import contextlib
import os
import shutil
from functools import cached_property, partial

from batchyard.backends.logs import STREAMS
from batchyard.core.errors import explained
from batchyard.core.states import State
from batchyard.runtime.base import files
from batchyard.runtime.base.loop import Loop
from batchyard.storage.publishing import Move, Publisher

from ..observer import Observer
from ..state import RunState


class LogFiles:
    """Joins a settled job's stdout and stderr into one file, on a thread, and publishes that."""

    def __init__(
        self, state: RunState, publisher: Publisher, loop: Loop, observer: Observer
    ) -> None:
        self._specs, self._reports, self._layout = state.specs, state.reports, state.layout
        self._publisher, self._loop, self._observer = publisher, loop, observer
        self._journal, self._ids = state.journal, state.ids
        self.writing: set[int] = set()
        """The run waits for these jobs' logs."""
        self._again: set[int] = set()

    @cached_property
    def _last_keys(self) -> dict[int, str]:
        return self._journal.last_keys()

    def settled(self, job: int) -> None:
        """Write the job's log. A reused job gets one too, as `log` may be new or the file gone."""
        report = self._reports[job]
        if not report.key or not (report.attempts or report.state is State.REUSED):
            return
        if job in self.writing:
            self._again.add(job)  # It was reopened, and has ended a second time.
            return
        self.writing.add(job)
        key = report.key
        # The log of a reused job may be that of a later attempt, which failed.
        is_new = report.attempts > 0 or self._last_keys.get(self._ids[job], key) != key
        work = partial(self._write, self._specs[job].log, key, is_new)
        self._loop.offload(work, partial(self._written, job))

    def _write(self, path: str, key: str, is_new: bool) -> None:
        folder, where = self._layout.attempt(key), self._layout.absolute(path)
        parts = [part for stream in STREAMS if os.path.exists(part := f"{folder}/{stream}")]
        if not is_new and _is_current(where, parts):
            return
        os.makedirs(folder, exist_ok=True)
        joined = f"{folder}/log"
        try:
            with open(joined, "wb") as log:
                for part in parts:
                    with open(part, "rb") as stream:
                        shutil.copyfileobj(stream, log)
            self._publisher.publish([Move(path, (joined, files.digest_path(joined)))], verify=False)
        finally:
            files.remove(joined)
            with contextlib.suppress(OSError):
                os.rmdir(folder)  # A quiet job leaves no folder.

    def _written(self, job: int, error: OSError | None) -> None:
        self.writing.remove(job)
        if error:
            cause = f"its log could not be written: {explained(error)}"
            self._observer.tell(f'warning: job "{self._specs[job].name}": {cause}', "warning")
        if job in self._again:
            self._again.remove(job)
            self.settled(job)


def _is_current(log: str, parts: list[str]) -> bool:
    """Whether a reused job's log can stay. It does if there are no `parts` to rebuild it from."""
    if not parts or not os.path.exists(log):
        return not parts
    is_newer = os.path.getmtime(log) >= max(map(os.path.getmtime, parts))
    return is_newer and os.path.getsize(log) == sum(map(os.path.getsize, parts))
