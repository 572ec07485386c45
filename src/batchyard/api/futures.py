"""The driver behind an `Executor`, on a thread of its own, and the futures that it settles."""

import concurrent.futures
import contextlib
import enum
import logging
import os
import signal
import sys
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from batchyard.core.report import Failure, Report
from batchyard.core.spec import STATE_FOLDER, JobSpec
from batchyard.core.states import State
from batchyard.driver.driver import Driver
from batchyard.driver.observer import Observer, RunSettings
from batchyard.driver.results import load_result
from batchyard.journal import workdir
from batchyard.journal.layout import Layout, make_state_folder
from batchyard.journal.writer import Journal
from batchyard.runtime.base import files
from batchyard.runtime.base.loop import Loop

from .job import error_of

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Outcome, Start

_PATIENCE_TO_CANCEL = 60.0
"""Seconds to wait for a back end to say whether a call has started. After that, it may have."""


class _Stage(enum.Enum):
    HERE = enum.auto()
    """No back end has it, so it can be cancelled at once."""
    SENT = enum.auto()
    """Only its back end knows whether it has started."""
    RECALLED = enum.auto()
    """Its back end has been asked to give it back."""
    WITHDRAWN = enum.auto()
    """It will never run, and its future is about to be cancelled."""
    CANCELLED = enum.auto()
    STARTED = enum.auto()


class CallFuture(concurrent.futures.Future[Any]):
    """It is `running` only once its call has started, and can be cancelled until then."""

    def __init__(self, calls: "Calls", call_time: float = 0.0) -> None:
        """`call_time` is the limit for each call of a chunk."""
        super().__init__()
        self._calls, self._call_time = calls, call_time
        self._stage = _Stage.HERE
        self._job = -1

    def cancel(self) -> bool:
        self._calls.cancel([self])
        return self._stage is _Stage.CANCELLED


class Calls(Observer):
    """Results are loaded and callbacks run on a second thread, so they cannot stop the driver."""

    def __init__(
        self,
        root: str,
        settings: RunSettings,
        template: JobSpec,
        release: Callable[[JobSpec], None],
    ) -> None:
        """`release` is given each call that is over."""
        shared = None
        if settings.find_target("").backend != "local":
            # Other machines cannot see this one's temporary folder.
            make_state_folder(shared := os.path.join(root, STATE_FOLDER))
        self._folder = tempfile.mkdtemp(prefix="batchyard-", dir=shared)
        self._layout = Layout(root, "executor", state=self._folder)
        self._template, self._release = template, release
        self._arrivals: deque[tuple[JobSpec, CallFuture]] = deque()
        self._is_woken = False
        self._futures: dict[int, CallFuture] = {}
        self._stages = threading.Condition(threading.Lock())
        self._deliveries: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._broken: BaseException | None = None
        self._has_told_of_files = False
        with contextlib.ExitStack() as stack:
            stack.callback(files.remove, self._folder)
            stack.callback(workdir.remove, self._layout)
            self._loop = stack.enter_context(contextlib.closing(Loop()))
            journal = stack.enter_context(Journal(self._layout, "executor", durable=False))
            self._driver = Driver(journal, self._loop, settings, self)
            plan = self._driver.plan
            plan.admit([template])
            destination, demand = plan.placements[template.options]
            self.width = min(destination.capacity.jobs, destination.capacity.cpu // demand.cpu)
            """How many calls can be under way at once."""
            self._driver.expects_more = True
            self._resources = stack.pop_all()
        self._has_ended = threading.Event()
        self._delivering = threading.Thread(target=self._deliver, name="batchyard", daemon=True)
        self._delivering.start()
        threading.Thread(target=self._drive, name="batchyard driver", daemon=True).start()

    # For the program's threads

    def hand_over(self, spec: JobSpec, future: CallFuture) -> None:
        self._arrivals.append((spec, future))
        if self._broken:
            self._fail_all(self._broken)
        elif not self._is_woken:
            self._is_woken = True
            self._loop.post(self._take_arrivals)

    def pending(self) -> list[CallFuture]:
        return [future for _, future in self._arrivals.copy()] + list(self._futures.copy().values())

    def cancel(self, futures: Sequence[CallFuture]) -> None:
        """Cancel those whose calls have not started. It waits for the back end to say which."""
        with self._stages:
            for future in futures:
                if future._stage is _Stage.HERE:
                    future._stage = _Stage.WITHDRAWN
                elif future._stage is _Stage.SENT:
                    future._stage = _Stage.RECALLED
            if asked := [future for future in futures if future._stage is _Stage.RECALLED]:
                self._loop.post(partial(self._driver.withdraw, [future._job for future in asked]))
            try:
                while asked:
                    if asked[-1]._stage is not _Stage.RECALLED:
                        asked.pop()
                    elif not self._stages.wait(_PATIENCE_TO_CANCEL):
                        break
            finally:
                for future in asked:
                    if future._stage is _Stage.RECALLED:
                        future._stage = _Stage.SENT
            withdrawn = [future for future in futures if future._stage is _Stage.WITHDRAWN]
            for future in withdrawn:
                future._stage = _Stage.CANCELLED
        for future in withdrawn:
            concurrent.futures.Future.cancel(future)
            future.set_running_or_notify_cancel()

    def wind_down(self, cancel: bool) -> None:
        def stop() -> None:
            self._take_arrivals()
            self._driver.expects_more = False
            if cancel:
                self._driver.interrupt()

        self._loop.post(stop)

    def wait(self) -> bool:
        """Wait until all is over. False in a future's callback, which would wait for itself."""
        # Not `join`, after which an interrupted thread counts as ended.
        return threading.current_thread() is not self._delivering and self._has_ended.wait()

    # The driver's thread

    def _take_arrivals(self) -> None:
        self._is_woken = False
        first, specs = len(self._driver.plan.graph.jobs), []
        for job in range(first, first + len(self._arrivals)):
            self._futures[job] = future = self._arrivals[0][1]
            future._job = job
            specs.append(self._arrivals.popleft()[0])
        if specs:
            self._driver.add(specs)

    def _drive(self) -> None:
        broken = concurrent.futures.BrokenExecutor("the executor has stopped")
        try:
            with self._resources:
                try:
                    self._driver.run()
                finally:
                    for future in self.pending():
                        self._start(future)  # A callback may be waiting to cancel it.
                    self._deliveries.put(None)
                    self._delivering.join()
        except BaseException as error:  # noqa: BLE001 (it goes to the futures)
            broken = concurrent.futures.BrokenExecutor(f"the executor has stopped: {error}")
            broken.__cause__ = error
        self._broken = broken
        try:
            self._fail_all(broken)
        finally:
            self._has_ended.set()

    def _fail_all(self, error: BaseException) -> None:
        for future in self.pending():
            if self._start(future):
                with contextlib.suppress(concurrent.futures.InvalidStateError):
                    future.set_exception(error)

    def _start(self, future: CallFuture) -> bool:
        """It is too late to cancel it from now on. False if it has been."""
        with self._stages:
            if future._stage in (_Stage.WITHDRAWN, _Stage.CANCELLED):
                return False
            if future._stage is _Stage.RECALLED:
                self._stages.notify_all()
            if future._stage is not _Stage.STARTED:
                future._stage = _Stage.STARTED
                future.set_running_or_notify_cancel()
            return True

    def _take_back(self, future: CallFuture) -> None:
        with self._stages:
            if future._stage is _Stage.SENT:
                future._stage = _Stage.HERE
            elif future._stage is _Stage.RECALLED:
                future._stage = _Stage.WITHDRAWN
                self._stages.notify_all()

    def may_submit(self, job: int) -> bool:
        future = self._futures[job]
        with self._stages:
            if future._stage is _Stage.HERE:
                future._stage = _Stage.SENT
            return future._stage not in (_Stage.WITHDRAWN, _Stage.CANCELLED)

    def heard(self, job: int, news: "Start | Outcome") -> None:
        if news.get("status") in ("unstarted", "withdrawn"):
            self._take_back(self._futures[job])
        else:
            self._start(self._futures[job])
        if (name := news.get("left")) and not self._has_told_of_files:
            self._has_told_of_files = True
            self.tell(
                f'a call left "{name}" in its scratch folder, where it is deleted; '
                "to keep a file, write it to an absolute path, or give the Executor a cwd",
                "warning",
            )

    def tell(self, message: str, kind: str = "") -> None:
        if kind == "warning":
            self._deliveries.put(partial(warnings.warn, message.removeprefix("warning: ")))

    def settled(self, job: int, report: Report) -> None:
        future, spec = self._futures.pop(job), self._driver.plan.graph.jobs[job]
        self._driver.forget(job, self._template)
        if report.state is not State.CANCELLED:
            self._start(future)
        else:
            self._take_back(future)
        self._deliveries.put(partial(self._settle, spec, future, report))

    # The delivering thread

    def _deliver(self) -> None:
        while delivery := self._deliveries.get():
            try:
                delivery()
            except BaseException:
                # As the standard library does with what a callback raises.
                logging.getLogger("concurrent.futures").exception("exception in an Executor")
            del delivery

    def _settle(self, spec: JobSpec, future: CallFuture, report: Report) -> None:
        self._release(spec)
        if report.logged:
            self._relay_output(report.key)
        if future._stage is not _Stage.STARTED:
            future.cancel()
            return
        if future._call_time and report.exit_code == 128 + signal.SIGALRM:
            message = f"a call of it ran past its time limit of {future._call_time:g}s"
            report.failure, report.exit_code = Failure("timeout", message), None
        try:
            if report.state is not State.SUCCEEDED or not report.result:
                raise error_of(report)
            value = load_result(self._layout, report.result)
        except BaseException as error:  # noqa: BLE001 (it goes to the future)
            future.set_exception(error.with_traceback(None) if report.failure else error)
        else:
            future.set_result(value)

    def _relay_output(self, key: str) -> None:
        folder = self._layout.attempt(key)
        for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                with open(
                    f"{folder}/{name}", encoding="utf-8", errors="replace", newline=""
                ) as log:
                    codec = getattr(stream, "encoding", None) or "utf-8"
                    while text := log.read(1 << 20):
                        stream.write(text.encode(codec, "backslashreplace").decode(codec))
                stream.flush()
        files.remove(folder)
