"""The life of one attempt on this machine, from its folders to its outcome."""

from __future__ import annotations

import os
import time

from . import FORMAT, script, staging
from .child import Logs
from .interpreter import RSS_UNIT
from .processes import Tree, has_open, ticks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from resource import struct_rusage
    from typing import Any

    from .child import Child
    from .formats import Attempt, Outcome, Status
    from .processes import Table
    from .runner import Runner

LINGER = 1.0
"""Seconds that processes get after the script's end, such as the reader in `tee >(wc > "$n")`."""
LINGER_WRITING = 60.0
"""The same, for one that has an output open."""
LEFT_WRITING = "it left a process writing to an output; end it with `wait`"


class Execution:
    told: Attempt | None = None
    """The attempt as it came, where staging has changed it since."""

    def __init__(self, runner: Runner, attempt: Attempt) -> None:
        self.attempt = attempt
        self.child: Child | None = None
        self.logs = Logs(attempt["folder"])
        self.began = time.monotonic()
        self.deadline = self.began + attempt["time"] if "time" in attempt else None
        self.slot = self.private = ""
        self._runner = runner
        self._outcome: Outcome = {"format": FORMAT, "key": attempt["key"], "status": "ok"}
        self._outcome["started"] = round(time.time(), 3)
        self._ticks = ticks()
        self._tree: Tree | None = None
        self._exited_at: float | None = None
        self._replied = self._finishing = False
        self._grace = runner.grace

    @property
    def started(self) -> float:
        return self._outcome["started"]

    def _fail(self, status: Status, message: str) -> None:
        """The first cause stands."""
        if self._outcome["status"] == "ok":
            self._outcome["status"], self._outcome["message"] = status, message

    def _fail_by(self, error: Exception) -> None:
        if isinstance(error, staging.Refusal):
            self._fail(error.status, error.message)
        else:
            self._fail("setup", str(error).encode(errors="replace").decode())

    def start(self) -> None:
        folders, attempt = self._runner.folders, self.attempt
        try:
            self.slot = folders.take_slot()
            if "makes" in attempt:
                self.private = folders.take_private()
            staging.make_folders(attempt, self.private)
        except (OSError, staging.Refusal) as error:
            self._launch(error)
            return
        if "files" in attempt:
            self._runner.loop.offload(self._copy_project_files, self._launch)
        else:
            self._launch(None)

    def _copy_project_files(self) -> Exception | None:
        try:
            staging.copy_project_files(self.attempt, f"{self.slot}/scratch")
        except staging.Refusal as refusal:
            return refusal
        return None

    def _launch(self, error: Exception | None) -> None:
        if error:
            self._fail_by(error)
        if self._outcome["status"] == "ok":
            try:
                self.child = self._runner.launcher.launch(self)
                self.child.logs = self.logs
                return
            except (OSError, ValueError) as failure:
                self._fail_by(failure)
        self._finish()

    def stop(self, status: Status, message: str, force: bool = False) -> None:
        """End its whole process tree. Work that is already done is not thrown away."""
        self.deadline = None
        if force:
            self._grace = 0
        if not self._finishing:
            self._fail(status, message)
            if self.child:
                self._watch_tree(self.child)

    def _watch_tree(self, child: Child) -> None:
        if self._tree is None:
            marker = f"BATCHYARD_ATTEMPT={self.attempt['key']}"
            self._tree = Tree(marker, {child.pid}, self._ticks - 1)
            self._runner.ending.add(self)

    def advance(self, reply: dict[str, Any], follower: Attempt) -> None:
        """A call of a convoy has ended well, and `follower` has begun in its place."""
        assert self.child
        outcome: Outcome = {"format": FORMAT, "key": self.attempt["key"], "status": "ok"}
        outcome["started"] = self.started
        outcome.update(reply)  # type: ignore[typeddict-item]
        self.logs.close()
        if self.logs.used:
            outcome["logged"] = True
        self.attempt = follower
        self.child.logs = self.logs = Logs(follower["folder"])
        self.began += reply["seconds"]
        self._outcome["key"] = follower["key"]
        self._outcome["started"] = round(self.started + reply["seconds"], 4)
        self._runner.handed_on(self, outcome)

    def replied(self, reply: dict[str, Any]) -> bool:
        """A warm process has done the job. Returns whether it is free for another."""
        assert self.child
        self._replied = True
        leaving = reply.pop("leaving", False)
        if self._outcome["status"] == "ok":
            self._outcome.update(reply)  # type: ignore[typeddict-item]
        if leaving or self._tree:
            return False
        self.child.drain()
        self.child.logs = None
        self.child = None
        self._finish()
        return True

    def exited(self, wait_status: int, usage: struct_rusage) -> None:
        assert self.child
        self._exited_at = time.monotonic()
        outcome = self._outcome
        outcome.setdefault("cpu_seconds", round(usage.ru_utime + usage.ru_stime, 3))
        outcome["peak_memory"] = usage.ru_maxrss * RSS_UNIT
        code = os.waitstatus_to_exitcode(wait_status)
        if outcome["status"] == "ok" and (code or ("call" in self.attempt and not self._replied)):
            self._explain_exit(code if code >= 0 else 128 - code)
        self.child.drain()
        if self.child.may_have_survivors():
            self._watch_tree(self.child)
        if self._tree is None:
            self._finish()

    def _explain_exit(self, code: int) -> None:
        self._outcome["exit_code"] = code
        if code == 137 and self._runner.memory_kills.claim():
            self._fail("memory", "the kernel killed it for lack of memory")
        elif "setup" in self.attempt and script.failed_in_setup(self.slot):
            self._fail("setup", f"its setup lines ended with exit code {code}")
        elif "call" in self.attempt:
            self._fail("exit", "its Python process ended before the function returned")
        else:
            self._fail("exit", "")

    def check_tree(self, table: Table) -> None:
        """Called again and again while its processes are ending, or being waited for."""
        tree = self._tree
        assert tree
        if self._outcome["status"] == "ok" and self._exited_at and not tree.is_ending:
            waited, survivors = time.monotonic() - self._exited_at, tree.members(table)
            writing = self.private and any(has_open(pid, self.private) for pid in survivors)
            if survivors and waited < (LINGER_WRITING if writing else LINGER):
                return
            if writing:
                self._fail("exit", LEFT_WRITING)
        if tree.end(table, self._grace) and self._exited_at:
            self._runner.ending.discard(self)
            self._finish()

    def _finish(self) -> None:
        self._finishing, self.deadline = True, None
        if self.child:
            self.child.drain()
            self.child.close()
        self.logs.close()
        if self.logs.used:
            self._outcome["logged"] = True
        self._outcome["seconds"] = round(time.monotonic() - self.began, 4)
        if self._outcome["status"] == "ok":
            try:
                self._collect(patient=False)
            except (staging.Slow, staging.Refusal, OSError):
                pass
            else:
                self._report(None)
                return
        self._runner.loop.offload(self._finish_slowly, self._report)

    def _collect(self, patient: bool) -> None:
        if outputs := staging.collect(self.attempt, self.slot, self.private, patient):
            self._outcome["outputs"] = outputs

    def _finish_slowly(self) -> None:
        if self._outcome["status"] == "ok":
            try:
                self._collect(patient=True)
                return
            except (staging.Refusal, OSError) as error:
                self._fail_by(error)
        self._outcome.pop("result", None)
        self._outcome["stderr"] = self.logs.tail.decode(errors="replace")
        if self.slot:
            self._keep()

    def _keep(self) -> None:
        staging.keep(self.told or self.attempt, self.slot, self.private)

    def _report(self, _: OSError | None) -> None:
        # If its files could not be kept, the failure that came first is still the one to report.
        if self._outcome["status"] == "ok":
            self._runner.folders.give_back(self.slot, self.private)
        self._runner.finished(self, self._outcome)
