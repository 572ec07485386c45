"""Publishes what a job printed at its `log` path, whether it succeeded or not."""

import contextlib
import os
import shutil
from functools import partial
from typing import Any

from batchyard.backends.logs import STREAMS
from batchyard.core.errors import explained
from batchyard.core.states import State
from batchyard.journal.sharing import group_of
from batchyard.runtime.base import files
from batchyard.storage.moving import Mover, Partials
from batchyard.storage.publishing import Move, Publisher

from ..stage import Stage


class LogFiles(Stage):
    def __init__(self, *shared: Any) -> None:
        super().__init__(*shared)
        self.writing: set[int] = set()
        """The run waits for these jobs' logs."""
        self._again: set[int] = set()
        layout, contents = self._layout, self._planning.contents
        mover = Mover(Partials(layout.partials), group_of(layout.state))
        self._publisher = Publisher(layout.absolute, contents, mover, self._tell_of_move)

    def settled(self, job: int) -> None:
        """A reused job gets its log too, since `log` may be new or the file deleted."""
        report = self._reports[job]
        if not report.key or not (report.attempts or report.state is State.REUSED):
            return
        if job in self.writing:
            self._again.add(job)  # It was revived, and has ended a second time.
            return
        self.writing.add(job)
        work = partial(self._write, self._specs[job].log, report.key, is_new=report.attempts > 0)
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
    """Whether a reused job's log can stay. Without `parts` there is nothing to make it of."""
    if not parts or not os.path.exists(log):
        return not parts
    is_newer = os.path.getmtime(log) >= max(map(os.path.getmtime, parts))
    return is_newer and os.path.getsize(log) == sum(map(os.path.getsize, parts))
