"""What `Batch.start` returns: a run that goes on beside the program."""

import atexit
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from msgspec import structs

from batchyard.core.errors import BatchyardError, Interrupted, InvalidInput
from batchyard.core.report import UNSETTLED
from batchyard.core.states import DONE

from .background import Background
from .exits import no_tracebacks, on_interrupt
from .job import Job
from .run import Run
from .running import run_batch, with_accepted_jobs
from .session import Session

if TYPE_CHECKING:
    from .batch import Batch


class StartedRun(Run):
    """A run that is under way. The jobs that are added to its batch join it.

    >>> with batch.start() as run:  # doctest: +SKIP
    ...     for job in run.as_completed():
    ...         print(job.arguments, job.result())
    """

    def __init__(self, batch: "Batch", session: Session, check: bool) -> None:
        super().__init__(batch, {}, ())
        self._session, self._check = session, check
        self._is_over = self._is_cancelled = False
        self._cleanup = contextlib.ExitStack()
        self._begin()
        atexit.register(self._at_exit)
        self._cleanup.callback(atexit.unregister, self._at_exit)
        if session.on_exit:
            session.on_exit.push(self)

    def _begin(self) -> None:
        batch = self._batch
        background = self._background = Background(batch.name, self._session.quiet)
        with_accepted_jobs(batch, self._session, background.start, background)
        self._reports = batch._running = background.running.settings.reports
        batch._started = self
        self._cleanup.enter_context(batch._drafter.one_at_a_time())
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._cleanup.callback(_restore_sigterm)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:
            self.wait()
        elif issubclass(kind, KeyboardInterrupt):
            self._interrupt()
            self.wait()
        elif not self._is_over:
            self.cancel()
            with contextlib.suppress(BatchyardError, Interrupted):  # The program's own error wins.
                self.wait()

    def _at_exit(self) -> None:
        with contextlib.suppress(BatchyardError, Interrupted):  # The run has said it.
            self.__exit__(getattr(sys, "last_type", None))

    @property
    def ok(self) -> bool:
        """False if a job has failed, unless that is allowed or an earlier run told of it."""
        if self._is_over:
            return super().ok
        return not self._background.running.faulty(dict(self._reports), only_failed=True)

    def as_completed(self, timeout: float | None = None) -> Iterator[Job]:
        """Every job as it ends, in any state, until none is left or `cancel()` is called.

        Raises `TimeoutError` if that takes more than `timeout` seconds in all.
        """
        background, count = self._background, 0
        settled = background.settled_jobs
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._is_cancelled and count < len(self._reports):
            left = None if deadline is None else deadline - time.monotonic()
            if not background.wait_until(lambda: count < len(settled), left):  # noqa: B023
                unfinished = len(self._reports) - len(settled)
                raise TimeoutError(f"{unfinished:,} of {len(self._reports):,} jobs have not ended")
            background.raise_if_stopped()
            if self._is_cancelled or count == len(settled):
                return
            count += 1
            yield Job(self._batch, settled[count - 1])

    def cancel(self) -> None:
        """End every job that has not finished. It does not wait, and is no failure of the run."""
        if not self._is_cancelled:
            self._is_cancelled = True
            if not self._background.driver.machine.cancelled:
                self._background.running.is_cancelled_by_program = True
                self._interrupt()

    def _interrupt(self) -> None:
        driver = self._background.driver

        def interrupt() -> None:
            if not driver.machine.cancelled:
                driver.interrupt(by_hand=not self._is_cancelled)

        self._background.post(interrupt)

    def wait(self) -> None:
        """Wait for all jobs, and raise as `Batch.run` does. Leaving the `with` block calls this."""
        if self._is_over:
            return
        background, running = self._background, self._background.running
        driver = background.driver

        def on_signal() -> None:
            running.is_cancelled_by_program = False
            background.post(driver.interrupt)

        with on_interrupt(on_signal):
            background.post(lambda: setattr(driver, "expects_more", False))
            background.wait_until(lambda: False)
        with self._batch._adding, self._cleanup, background, no_tracebacks():
            if self._is_over:  # Another thread has waited too.
                return
            try:
                self._faulty = running.faulty(self._reports)
                if background.error:
                    raise background.error
                running.conclude(driver, self._check)
            finally:
                self._is_over, self._batch._started, self._batch._running = True, None, {}

    # For the batch and its jobs

    def _join(self, job: int) -> None:
        """Hand over a job that was just drafted. One that is refused is taken out of the batch."""
        background, drafter = self._background, self._batch._drafter
        driver = background.driver
        jobs = driver.plan.graph.jobs
        try:
            if drafter.faults_since_start:
                raise InvalidInput(*drafter.faults_since_start)
            # A Ctrl-C that the program caught may have kept an earlier one from the driver.
            background.ask(lambda: driver.offer(drafter.specs[len(jobs) : job + 1]))
        except BatchyardError:
            drafter.retract(len(jobs) if not background.has_ended else job)
            raise
        background.raise_if_stopped()

    def _wait_for(self, job: int, timeout: float | None) -> None:
        background = self._background
        if not background.wait_until(lambda: background.is_over(job), timeout):
            name = self._reports[job].name
            raise TimeoutError(f'job "{name}" has not ended after {timeout:g} seconds')
        if job not in self._reports or self._reports[job].state not in DONE:
            background.raise_if_stopped()

    def _cancel_job(self, job: int) -> bool:
        report = self._reports.get(job)
        if not report or report.state not in UNSETTLED:
            return False
        self._background.running.has_cancelled_jobs = True
        return bool(self._background.ask(lambda: self._background.driver.machine.cancel_job(job)))


def _restore_sigterm() -> None:
    with contextlib.suppress(ValueError):  # Only the main thread may.
        if signal.getsignal(signal.SIGTERM) is signal.default_int_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class StartedDryRun(StartedRun):
    """Yields the jobs that would be reused, and says at its end what would run."""

    def _begin(self) -> None:
        self._foresee(structs.replace(self._session, quiet=True, requests=None))

    def _foresee(self, session: Session) -> None:
        self._reports = run_batch(self._batch, session, self._check, will_grow=True)._reports

    @property
    def ok(self) -> bool:
        return True

    def as_completed(self, timeout: float | None = None) -> Iterator[Job]:
        known = 0
        while not self._is_cancelled and known < len(self._batch._drafter.specs):
            first, known = known, len(self._batch._drafter.specs)
            self._begin()
            for job in self.jobs:
                if job._index >= first and job._report.state in DONE and not self._is_cancelled:
                    yield job

    def cancel(self) -> None:
        self._is_cancelled = True

    def _interrupt(self) -> None:
        self._is_over = True

    def wait(self) -> None:
        with self._cleanup, no_tracebacks():
            if not self._is_over:
                self._is_over = True
                self._foresee(self._session)


def start_batch(batch: "Batch", session: Session, check: bool) -> StartedRun:
    return (StartedDryRun if session.dry_run else StartedRun)(batch, session, check)
