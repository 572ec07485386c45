"""The step that runs an attempt's process, until nothing that the process started is left."""

from __future__ import annotations

import errno
import os
import time

from .. import protocol
from ..base.errors import FailAttempt
from ..process import script
from ..process.child import Logs
from ..process.leftovers import Leftovers
from ..process.trees import Tree, has_open, name_of, ticks
from ..python.interpreter import RSS_UNIT
from .execution import Step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from resource import struct_rusage
    from typing import Any

    from ..process.child import Child
    from ..process.memory import Peak
    from ..process.trees import Table
    from ..protocol.records import Attempt, Status
    from .execution import Execution

_SHORTAGES = (errno.EAGAIN, errno.EMFILE, errno.ENFILE)
_PATIENCE_FOR_ROOM = 60.0
"""Seconds to wait for a process or a descriptor, while no job of ours is there to free one."""


class Run(Step):
    """The launcher tells it when its process has replied or exited."""

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self._ticks = ticks()
        self._tree: Tree | None = None
        self._leftovers: Leftovers | None = None
        self._has_exited = self._has_replied = self._awaits_leftovers = False
        self._short_since = 0.0
        self._peak: Peak | None = None

    @property
    def attempt(self) -> Attempt:
        return self.execution.attempt

    @property
    def slot(self) -> str:
        return self.execution.slot

    @property
    def private(self) -> str:
        return self.execution.private

    @property
    def began(self) -> float:
        return self.execution.began

    def stop(self, status: Status, message: str, force: bool = False) -> None:
        self.execution.stop(status, message, force)

    def start(self) -> None:
        execution, runner = self.execution, self.execution.runner
        try:
            if execution.is_ok:
                execution.child = self._launch()
                execution.child.logs = execution.logs
                self._peak = runner.meter.watch(execution.child.pid)
                runner.launched(self)
                return
        except (OSError, ValueError) as error:
            if getattr(error, "errno", 0) in _SHORTAGES and self._may_wait():
                runner.polled.add(self)
                return
            execution.fail_by(error)
        self._finish()

    def _launch(self) -> Child:
        child = self.execution.runner.launcher.launch(self)
        self._start_clock()
        return child

    def _may_wait(self) -> bool:
        now = time.monotonic()
        if not self._short_since or any(e.child for e in self.execution.runner.running.values()):
            self._short_since = now
        return now < self._short_since + _PATIENCE_FOR_ROOM

    def _start_clock(self) -> None:
        """The time limit counts from here: waiting, downloads and pulls are not the job's doing."""
        if "time" in self.attempt:
            self.execution.runner.limit_time(self.execution, self.attempt["time"])

    def note_stop(self, status: Status, message: str, force: bool) -> None:
        self.execution.fail(status, message)
        if self.execution.child:
            self._watch_tree(self.execution.child)

    def _watch_tree(self, child: Child) -> None:
        if self._tree is None:
            marker = f"BATCHYARD_ATTEMPT={self.attempt['key']}"
            self._tree = Tree(marker, {child.pid}, self._ticks - 1)
            self.execution.runner.polled.add(self)

    def advance(self, reply: dict[str, Any], follower: Attempt) -> None:
        """A call of a call batch has ended well, and `follower` has begun in its place."""
        execution = self.execution
        assert execution.child
        outcome = protocol.outcome(self.attempt["key"])
        outcome["started"] = execution.outcome["started"]
        outcome["machine"] = execution.outcome["machine"]
        outcome.update(reply)  # type: ignore[typeddict-item]
        execution.logs.close()
        if execution.logs.used:
            outcome["logged"] = True
        execution.attempt = execution.spec = follower
        execution.child.logs = execution.logs = Logs(follower["folder"])
        execution.began += reply["seconds"]
        execution.outcome["key"] = follower["key"]
        execution.outcome["started"] = round(outcome["started"] + reply["seconds"], 4)
        execution.runner.handed_on(execution, outcome)

    def replied(self, reply: dict[str, Any]) -> bool:
        """An interpreter has done the job. Returns whether it is free for another."""
        execution = self.execution
        assert execution.child
        leaving = reply.pop("leaving", False)
        self._take_reply(reply)
        if leaving or self._tree:
            return False
        execution.child.drain()
        execution.child.logs = None
        execution.child = None
        self._finish()
        return True

    def _take_reply(self, reply: dict[str, Any]) -> None:
        self._has_replied = True
        if self.execution.is_ok:
            self.execution.outcome.update(reply)  # type: ignore[typeddict-item]

    def exited(self, wait_status: int, usage: struct_rusage) -> None:
        child, outcome = self.execution.child, self.execution.outcome
        assert child
        self._has_exited = True
        outcome.setdefault("cpu_seconds", round(usage.ru_utime + usage.ru_stime, 3))
        outcome["peak_memory"] = usage.ru_maxrss * RSS_UNIT
        code = os.waitstatus_to_exitcode(wait_status)
        if self.execution.is_ok and (code or ("call" in self.attempt and not self._has_replied)):
            self._explain_exit(code if code >= 0 else 128 - code)
        child.drain()
        if child.may_have_survivors():
            self._awaits_leftovers = self._is_first_to_wait()
            self._watch_tree(child)
        if self._tree is None:
            self._finish()

    def _is_first_to_wait(self) -> bool:
        """Whether nobody has yet given its leftover processes their time."""
        return True

    def _explain_exit(self, code: int) -> None:
        execution = self.execution
        execution.outcome["exit_code"] = code
        if code == 137 and execution.runner.memory_kills.claim():
            execution.fail("memory", "the kernel killed it for lack of memory")
        elif "setup" in self.attempt and script.failed_in_setup(self.slot):
            execution.fail("setup", f"its setup lines ended with exit code {code}")
        elif "call" in self.attempt:
            execution.fail("exit", "its Python process ended before the function returned")
        else:
            execution.fail("exit", "")

    def poll(self, table: Table) -> None:
        """Called again and again while it waits for room to start, or for its processes to end."""
        execution, tree = self.execution, self._tree
        if tree is None:
            execution.runner.polled.discard(self)
            self.start()
            return
        if execution.is_ok and self._awaits_leftovers and self._keeps_waiting(tree.members(table)):
            return
        self._awaits_leftovers = False
        if tree.end(table, execution.grace) and self._has_exited:
            execution.runner.polled.discard(self)
            self._finish()

    def _keeps_waiting(self, pids: set[int]) -> bool:
        if not pids:
            return False
        self._leftovers = self._leftovers or Leftovers(self.private)
        is_open = bool(self.private) and any(has_open(pid, self.private) for pid in pids)
        try:
            if not (warning := self._leftovers.decide(filter(None, map(name_of, pids)), is_open)):
                return True
            self.execution.warn(warning)
        except FailAttempt as refusal:
            self.execution.fail_by(refusal)
        return False

    def _finish(self) -> None:
        execution = self.execution
        execution.deadline = None
        if execution.child:
            execution.child.drain()
            execution.child.close()
        execution.logs.close()
        if execution.logs.used:
            execution.outcome["logged"] = True
        execution.outcome["seconds"] = round(time.monotonic() - execution.began, 4)
        if self._peak and (together := execution.runner.meter.finish(self._peak)):
            execution.outcome["peak_memory"] = max(
                execution.outcome.get("peak_memory", 0), together
            )
        self._conclude()

    def _conclude(self) -> None:
        self.execution.proceed()
