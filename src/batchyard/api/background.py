"""The driver behind `Batch.start`, on a thread of its own, and the ways to wait for it."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from batchyard.core.errors import BatchyardError, Interrupted
from batchyard.core.report import UNSETTLED, Report
from batchyard.runtime.base.loop import Loop
from batchyard.ui.display import Display

from .exits import without_traceback

if TYPE_CHECKING:
    from .running import Running

_T = TypeVar("_T")


class Background(Display):
    """Only `settled` and `_drive` run on the driver's thread."""

    def __init__(self, batch: str, quiet: bool) -> None:
        super().__init__(batch, quiet)
        self.is_terminal = False  # A table that is redrawn would wipe out what the program prints.
        self.settled_jobs: list[int] = []
        """In the order in which they first settled."""
        self.has_ended = False
        self.error: BaseException | None = None
        """What broke the driver."""
        self._seen: set[int] = set()
        self._callbacks: dict[int, list[Callable[[], object]]] = {}
        self._changed = threading.Condition()

    def start(self, running: "Running") -> None:
        """Raises what refuses the run."""
        self.running = running
        with contextlib.ExitStack() as stack:
            self._loop = stack.enter_context(contextlib.closing(Loop()))
            self.driver = stack.enter_context(running.driver(self._loop))
            self.driver.plan.destinations.named("")
            running.announce(self.driver)
            self.driver.expects_more = True
            drive = partial(self._drive, stack.pop_all())
        threading.Thread(target=drive, name="batchyard driver", daemon=True).start()

    def _drive(self, resources: contextlib.ExitStack) -> None:
        try:
            with resources, self.running.explaining():
                self.driver.run()
        except BaseException as error:  # noqa: BLE001 (it is raised where the program waits)
            self.error = error
        with self._changed:
            self.has_ended = True
            self._changed.notify_all()
            for job in list(self._callbacks):
                self._call_back(job)

    def settled(self, job: int, report: Report) -> None:
        super().settled(job, report)
        with self._changed:
            if job not in self._seen:
                self._seen.add(job)
                self.settled_jobs.append(job)
            self._changed.notify_all()
            self._call_back(job)

    def _call_back(self, job: int) -> None:
        for callback in self._callbacks.pop(job, ()):
            callback()

    def is_over(self, job: int) -> bool:
        """Whether this run will do nothing more for a job, unless its `Temp` is needed again."""
        report = self.driver.plan.reports.get(job)
        return self.has_ended or not report or (job in self._seen and report.state not in UNSETTLED)

    def when_over(self, job: int, callback: Callable[[], object]) -> None:
        """`callback` may be called on the driver's thread, so it must be quick."""
        with self._changed:
            self._callbacks.setdefault(job, []).append(callback)
            if self.is_over(job):
                self._call_back(job)

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Also returns when the driver has ended. False if the time ran out."""
        with self._changed:
            return bool(self._changed.wait_for(lambda: condition() or self.has_ended, timeout))

    def post(self, action: Callable[[], object]) -> None:
        self._loop.post(action)

    def ask(self, action: Callable[[], _T]) -> _T | None:
        """Have the driver's thread do this, and wait for it. None if the driver ended first."""
        answers: list[_T | BatchyardError] = []

        def answer() -> None:
            try:
                answers.append(action())
            except BatchyardError as error:
                answers.append(error)
            with self._changed:
                self._changed.notify_all()

        self._loop.post(answer)
        self.wait_until(lambda: answers)
        found = answers[0] if answers else None
        if isinstance(found, BatchyardError):
            raise found
        return found

    def raise_if_stopped(self) -> None:
        """Raise why the run stopped, unless the program itself has cancelled it."""
        if error := self.error or self.driver.fault:
            raise without_traceback(error) if isinstance(error, BatchyardError) else error
        if self.driver.machine.cancelled and not self.running.is_cancelled_by_program:
            raise without_traceback(Interrupted(f'batch "{self._batch}" was cancelled'))
