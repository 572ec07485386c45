"""`Executor`: the standard library's interface to the driver, for calls that are never reused."""

import atexit
import concurrent.futures
import contextlib
import os
import shutil
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from msgspec import structs

from batchyard.core.errors import InvalidInput
from batchyard.core.report import Report
from batchyard.core.spec import STATE_FOLDER, JobSpec
from batchyard.core.states import State
from batchyard.driver.driver import Driver
from batchyard.driver.observer import Observer, RunSettings
from batchyard.driver.results import load_result
from batchyard.journal.layout import Layout, make_state_folder
from batchyard.journal.writer import Journal
from batchyard.runtime import files
from batchyard.runtime.loop import Loop
from batchyard.snapshot.freezer import Freezer

from . import session
from .batch import Batch
from .exits import no_tracebacks, without_traceback
from .job import error_of
from .targets import target_finder

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Calls(Observer):
    """The driver's side of an executor, on a thread of its own."""

    def __init__(self, root: str, settings: RunSettings, template: JobSpec) -> None:
        shared = None
        if settings.find_target("").backend != "local":
            # Other machines cannot see this one's temporary folder.
            make_state_folder(shared := os.path.join(root, STATE_FOLDER))
        self._folder = tempfile.mkdtemp(prefix="batchyard-", dir=shared)
        self._layout = Layout(root, "executor", state=self._folder)
        self._template = template
        self._arrivals: deque[tuple[JobSpec, Future[Any]]] = deque()
        self._is_woken = False
        self._futures: dict[int, Future[Any]] = {}
        self._broken: BaseException | None = None
        with contextlib.ExitStack() as stack:
            stack.callback(files.remove, self._folder)
            self._loop = stack.enter_context(contextlib.closing(Loop()))
            journal = stack.enter_context(Journal(self._layout, "executor", durable=False))
            self._driver = Driver(journal, self._loop, settings, self)
            self._driver.planning.admission.admit([template])
            self._driver.expects_more = True
            self._resources = stack.pop_all()
        self._has_ended = threading.Event()
        self.thread = threading.Thread(target=self._drive, name="batchyard", daemon=True)
        self.thread.start()

    def hand_over(self, spec: JobSpec, future: Future[Any]) -> None:
        self._arrivals.append((spec, future))
        if self._broken:
            self._fail_all(self._broken)
        elif not self._is_woken:
            self._is_woken = True
            self._loop.post(self._take_arrivals)

    def pending(self) -> list[Future[Any]]:
        return [future for _, future in self._arrivals.copy()] + list(self._futures.copy().values())

    def wind_down(self, cancel: bool) -> None:
        def stop() -> None:
            self._take_arrivals()
            self._driver.expects_more = False
            if cancel:
                self._driver.interrupt()

        self._loop.post(stop)

    def _take_arrivals(self) -> None:
        self._is_woken = False
        first, specs = len(self._driver.planning.graph.jobs), []
        for job in range(first, first + len(self._arrivals)):
            self._futures[job] = self._arrivals[0][1]
            specs.append(self._arrivals.popleft()[0])
        if specs:
            self._driver.add(specs)

    def _drive(self) -> None:
        try:
            with self._resources:
                self._driver.run()
            self._broken = concurrent.futures.BrokenExecutor("the executor has stopped")
        except Exception as error:  # noqa: BLE001 (it goes to the futures)
            self._broken = concurrent.futures.BrokenExecutor(f"the executor has stopped: {error}")
            self._broken.__cause__ = error
        self._fail_all(self._broken)
        self._has_ended.set()

    def wait(self) -> None:
        # Not `join`, after which an interrupted thread counts as ended.
        self._has_ended.wait()

    def _fail_all(self, error: BaseException) -> None:
        for future in self.pending():
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                future.set_exception(error)

    def may_submit(self, job: int) -> bool:
        future = self._futures[job]
        if future.running() or future.set_running_or_notify_cancel():
            return True
        del self._futures[job]
        return False

    def settled(self, job: int, report: Report) -> None:
        future = self._futures.pop(job, None)
        self._driver.forget(job, self._template)
        if report.logged:
            self._relay_output(report.key)
        if future is None:
            return
        if report.state is State.SUCCEEDED and report.result:
            try:
                value = load_result(self._layout, report.result)
            except Exception as error:  # noqa: BLE001 (it goes to the future)
                future.set_exception(error)
            else:
                future.set_result(value)
        elif report.state is State.CANCELLED and future.cancel():
            future.set_running_or_notify_cancel()
        elif future.running() or future.set_running_or_notify_cancel():
            future.set_exception(error_of(report))

    def _relay_output(self, key: str) -> None:
        folder = self._layout.attempt(key)
        for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            with contextlib.suppress(OSError, ValueError):
                with open(f"{folder}/{name}", errors="replace", newline="") as log:
                    shutil.copyfileobj(log, stream)
                stream.flush()
        files.remove(folder)


class Executor(concurrent.futures.Executor):
    """Runs calls as jobs on a target. The options apply to every call, and none is ever reused.

    What a call prints is copied to this process's output when the call ends.

    >>> with Executor(parallel=2) as executor:
    ...     list(executor.map(lambda x: x * x, range(4)))
    [0, 1, 4, 9]
    """

    def __init__(
        self, *, on: str | None = None, parallel: int | None = None, **options: Any
    ) -> None:
        root = os.getcwd()
        drafter = Batch("executor")._drafter
        parsed, faults = drafter.standalone_options({"isolate": False} | options)
        parallel = session.current.parallel if parallel is None else parallel
        if parallel is not None and (not isinstance(parallel, int) or parallel < 1):
            faults.append(f"parallel must be a whole number from 1, not {parallel!r}")
        if faults:
            raise without_traceback(InvalidInput(*(f"Executor: {fault}" for fault in faults)))
        self._template = JobSpec("each call", "calls", parsed)
        self._freezer = Freezer(root, lambda handle: None, (), hashing=False)
        self._lock = threading.Lock()
        self._submitted = 0
        self._is_shut = False
        settings = RunSettings(target_finder(root, on or session.current.on), parallel)
        with no_tracebacks():
            self._calls = _Calls(root, settings, self._template)
        atexit.register(self._at_exit)

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        future: Future[_T] = Future()
        with self._lock:
            if self._is_shut:
                raise RuntimeError("cannot schedule new futures after shutdown")
            try:
                call = self._freezer.freeze(fn, args, kwargs)
            except ValueError as error:
                future.set_exception(InvalidInput(str(error)))
                return future
            self._submitted += 1
            label = call.function.label
            spec = structs.replace(
                self._template, name=f"{label}/{self._submitted}", group=label, call=call
            )
            self._calls.hand_over(spec, future)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._stop(wait, cancel_futures, kill=False)

    def _stop(self, wait: bool, cancel_futures: bool, kill: bool) -> None:
        with self._lock:
            self._is_shut = True
        if cancel_futures:
            for future in self._calls.pending():
                future.cancel()
        self._calls.wind_down(kill)
        if wait and threading.current_thread() is not self._calls.thread:
            try:
                self._calls.wait()
            except KeyboardInterrupt:
                self._calls.wind_down(cancel=True)
                self._calls.wait()
                raise
            atexit.unregister(self._at_exit)

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self._stop(wait=True, cancel_futures=False, kill=kind is KeyboardInterrupt)

    def _at_exit(self) -> None:
        self.__exit__(getattr(sys, "last_type", None))
