"""Runs attempts on this machine within its cores and memory, in the order given.

It enforces their time limits and reports their outcomes. It has never heard of the graph.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time
from collections import deque

from .. import protocol
from ..base.loop import Loop
from ..process.memory import Meter
from ..process.trees import MemoryKills, Table, ticks
from ..process.ulimits import make_room
from ..protocol import SLURM_JOB, SPOOL, SQUEUE, STAGING_PREFIX
from .execution import Execution
from .launcher import Launcher
from .steps import steps_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from ..protocol.records import Attempt, Outcome, Start, Status
    from .folders import Folders
    from .run import Run

_ANNOUNCE_AFTER = 0.02
_TREE_INTERVAL = 0.03
_GRACE_FOR_REPLY = 2.0


def inheritable() -> dict[str, str]:
    """What jobs get of this process's environment."""
    return {
        name: text
        for name, text in os.environ.items()
        if name not in ("BATCHYARD_ATTEMPT", "BATCHYARD_CHECKPOINT", "BATCHYARD_MEMORY_MIB")
        and name not in (SQUEUE, SPOOL, SLURM_JOB)
        and not name.startswith(STAGING_PREFIX)
    }


class Runner:
    """It must be made on the main thread of a process that has no other children."""

    def __init__(
        self,
        folders: Folders,
        cpu: int,
        memory: int,
        jobs: int,
        grace: float,
        marker: dict[str, str],
    ) -> None:
        self.loop = Loop()
        self.folders = folders
        jobs = make_room(jobs)
        self.queue: deque[Attempt] = deque()
        self.launcher = Launcher(self.loop, self.queue, inheritable() | marker)
        self.memory_kills = MemoryKills()
        self.meter = Meter()
        self.grace = grace
        self.running: dict[str, Execution] = {}
        self.polled: set[Run] = set()
        """Those that wait for room to start, or for their processes to end."""
        self.giving_way: list[Execution] = []
        """Those whose processes have ended, and which go on at the next `start_what_fits`."""
        self.reports: list[Start | Outcome] = []
        """For the caller to take away after each `turn`."""
        self._cpu, self._memory, self._jobs = cpu, memory, jobs
        self._unannounced: dict[str, Execution] = {}
        self._timed: set[Execution] = set()
        self._trees_due = self._aged = 0.0
        self._child_exited = False
        _signal.signal(_signal.SIGCHLD, self._note_exit)
        _signal.set_wakeup_fd(self.loop.waker, warn_on_full_buffer=False)

    def _note_exit(self, signal: int, frame: object) -> None:
        self._child_exited = True

    def drop(self, keys: Collection[str] | None = None, status: Status = "unstarted") -> None:
        """Give back attempts that have not started: those with `keys`, or all."""
        for interpreter in self.launcher.with_batches():
            interpreter.recall()
            # One that it has claimed counts as running, once its predecessor's reply is in.
            deadline = time.monotonic() + _GRACE_FOR_REPLY
            while interpreter.batch.followers and time.monotonic() < deadline:
                time.sleep(0.001)
                interpreter.catch_up()
        waiting = list(self.queue)
        self.queue.clear()
        for attempt in waiting:
            if keys is None or attempt["key"] in keys:
                self.reports.append(protocol.outcome(attempt["key"], status))
            else:
                self.queue.append(attempt)

    def cancel(self, keys: Collection[str], force: bool, status: Status = "cancelled") -> None:
        self.drop(set(keys))
        for key in keys:
            if key in self.running:
                self.running[key].stop(status, "it was stopped", force)

    def handed_on(self, execution: Execution, outcome: Outcome) -> None:
        """The execution has gone on to another attempt, and keeps its room."""
        del self.running[outcome["key"]]
        self._unannounced.pop(outcome["key"], None)
        key = execution.attempt["key"]
        self.running[key] = self._unannounced[key] = execution
        self.reports.append(outcome)

    def launched(self, run: Run) -> None:
        """Its start is to be reported with its process, even if it has been without."""
        self._unannounced[run.attempt["key"]] = run.execution

    def limit_time(self, execution: Execution, seconds: float) -> None:
        execution.deadline = time.monotonic() + seconds
        self._timed.add(execution)

    def finished(self, execution: Execution) -> None:
        attempt = execution.attempt
        del self.running[attempt["key"]]
        self._unannounced.pop(attempt["key"], None)
        self._timed.discard(execution)
        self._hold(attempt, -1)
        self.reports.append(execution.outcome)

    def _hold(self, attempt: Attempt, sign: int = 1) -> None:
        self._cpu -= sign * attempt["cpu"]
        self._memory -= sign * attempt.get("memory", 0)
        self._jobs -= sign

    def start_what_fits(self) -> None:
        """An attempt that is `giving_way` lends its room, and then goes on to its next step."""
        lenders, self.giving_way = self.giving_way, []
        for execution in lenders:
            self._hold(execution.attempt, -1)
        self._start_queued()
        for execution in lenders:
            self._hold(execution.attempt)
            execution.proceed()

    def _start_queued(self) -> None:
        while self.queue:
            attempt = self.queue[0]
            cpu, memory = attempt["cpu"], attempt.get("memory", 0)
            if self.running and (cpu > self._cpu or memory > self._memory or not self._jobs):
                return
            if not self.launcher.is_ready_for(attempt):
                return
            self.queue.popleft()
            self._hold(attempt)
            execution = Execution(self, attempt)
            self.running[attempt["key"]] = self._unannounced[attempt["key"]] = execution
            execution.start(steps_of(execution))

    def turn(self, timeout: float) -> None:
        """Wait at most `timeout` seconds for something to happen, and deal with it."""
        now = time.monotonic()
        if self._unannounced or self.launcher.with_batches():
            timeout = min(timeout, _ANNOUNCE_AFTER)
        if self.polled:
            timeout = min(timeout, self._trees_due - now)
        if self.meter.due:
            timeout = min(timeout, self.meter.due - now)
        for execution in self._timed:
            if execution.deadline:
                timeout = min(timeout, execution.deadline - now)
        self.loop.turn(timeout)
        if self._child_exited:
            self._child_exited = False
            self.launcher.reap()
        self._attend(time.monotonic())

    def _poll(self) -> None:
        try:
            table = Table()
        except OSError:
            return  # No descriptor is free for now.
        for run in list(self.polled):
            run.poll(table)

    def _attend(self, now: float) -> None:
        for interpreter in self.launcher.with_batches():
            interpreter.catch_up()
            if interpreter.run and now - interpreter.run.began > _ANNOUNCE_AFTER:
                interpreter.recall()
        for execution in self._timed:
            if execution.deadline and execution.deadline <= now:
                limit = execution.attempt["time"]
                execution.stop("timeout", f"it ran past its time limit of {limit:g}s")
        if self.meter.due and now >= self.meter.due:
            self.meter.sample()
        if self.polled and now >= self._trees_due:
            self._poll()
            # On a crowded machine, reading the table must not become all that we do.
            self._trees_due = now + max(_TREE_INTERVAL, 4 * (time.monotonic() - now))
        for key, execution in list(self._unannounced.items()):
            if now - execution.began < _ANNOUNCE_AFTER:
                continue
            del self._unannounced[key]
            start: Start = {"key": key, "started": execution.outcome["started"]}
            if execution.child:
                start["pid"], start["ticks"] = execution.child.pid, ticks()
            self.reports.append(start)
        if now - self._aged > 10:
            self._aged = now
            self.memory_kills.age()
