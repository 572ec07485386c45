"""The steps of an attempt that needs an image, software, mounts or secrets.

A supervisor process gathers those and starts the job. This is the worker's end of it.
"""

from __future__ import annotations

import json
import os
import sys
import time
from _signal import SIGTERM  # type: ignore[import-not-found]
from _socket import socketpair

from ..base.loop import Channel, take_lines
from ..process import script
from ..python.interpreter import CHANNEL
from ..setup.redaction import RedactedLogs
from ..setup.undo import Undo
from .execution import Step
from .run import Run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from resource import struct_rusage
    from typing import Any

    from ..process.child import Child
    from ..process.trees import Table
    from ..protocol.records import Status
    from .execution import Execution

_BOOT = (
    f"import sys; sys.path.append(sys.argv[1]); from {__package__}.supervisor import main; main()"
)
_ENGINE_PATIENCE = 20.0
"""Seconds, beyond the grace period, that a supervisor gets to remove its container."""


class SupervisedRun(Run):
    """Runs the supervisor in place of the job's own process, and takes in its news."""

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        echo = "placed" in self.attempt["provisions"]
        self.logs = execution.logs = RedactedLogs(self.attempt["folder"], echo)
        self._channel: Channel | None = None
        self._news: dict[str, Any] = {}
        self._patient_until = 0.0

    def _launch(self) -> Child:
        runner, attempt = self.execution.runner, self.attempt
        references = attempt["provisions"].get("secrets", {}).values()
        needs_sdk = any(reference.startswith(("aws:", "gcp:")) for reference in references)
        flags = ["-P"] if needs_sdk and "placed" not in attempt["provisions"] else ["-I", "-S"]
        command = [sys.executable, *flags, "-c", _BOOT, script.package_home()]
        ours, theirs = socketpair()
        try:
            child = runner.launcher.spawn(self, command, {CHANNEL: theirs.fileno()})
            self._channel = Channel(runner.loop, ours.detach(), self._receive, lambda: None)
        finally:
            ours.close()
            theirs.close()
        # What to redact is sent before the job starts, and must be known before its output is.
        child.before_copy = self._listen
        order = {
            "attempt": attempt,
            "base": runner.folders.base,
            "slot": self.slot,
            "private": self.private,
            "grace": runner.grace,
        }
        self._channel.send(json.dumps(order).encode() + b"\n")
        return child

    def _listen(self) -> None:
        while self._channel and self._channel.is_open and self._channel.pump():
            pass

    def _receive(self, buffer: bytearray) -> None:
        for line in take_lines(buffer):
            news = json.loads(line)
            self.logs.hide(map(os.fsencode, news.pop("secrets", ())))
            if "running" in news and self._tree is None:
                self._start_clock()
            if news and "verbose" in self.attempt:
                self.execution.log(f"its supervisor says: {', '.join(news)}")
            self._news |= news

    def note_stop(self, status: Status, message: str, force: bool) -> None:
        self._listen()
        execution = self.execution
        if "contained" in self._news and execution.child and not self._has_exited:
            if not self._patient_until:
                self._patient_until = time.monotonic() + execution.grace + _ENGINE_PATIENCE
                os.kill(execution.child.pid, SIGTERM)
            if force and self._channel:
                self._channel.close()
        if "seconds" not in execution.outcome:
            super().note_stop(status, message, force)

    def poll(self, table: Table) -> None:
        # Killing an engine's client does not end its container, so the supervisor goes first.
        if self._has_exited or time.monotonic() >= self._patient_until:
            super().poll(table)

    def exited(self, wait_status: int, usage: struct_rusage) -> None:
        execution, news = self.execution, self._news
        assert execution.child and self._channel
        self._listen()
        self._channel.close()
        execution.child.drain()
        if "installed" in news:
            execution.outcome["installed"] = news["installed"]
        if "granted" in news:
            execution.outcome["granted"] = news["granted"]
        if news.get("provisional") and execution.is_ok:
            execution.outcome["provisional"] = True
        if "failure" in news:
            status, message = news["failure"]
            execution.fail(status, message)
            if status == "memory":
                execution.outcome["exit_code"] = 137
                execution.runner.memory_kills.claim()
        elif "running" not in news:
            execution.fail("setup", "its supervisor ended before the job could start")
        elif "call" in self.attempt:
            self._read_reply()
        if "warning" in news:
            execution.warn(news["warning"])
        super().exited(wait_status, usage)

    def _is_first_to_wait(self) -> bool:
        return "contained" not in self._news

    def _read_reply(self) -> None:
        try:
            with open(f"{self.slot}/box/reply", "rb") as file:
                reply = json.load(file)
        except (OSError, ValueError):
            return
        self._take_reply(reply)

    def _explain_exit(self, code: int) -> None:
        if self.attempt["provisions"].get("image"):
            from ..containers.diagnosis import explain

            self.logs.flush()
            if cause := explain(self.attempt, f"{self.slot}/box", code, self.logs.excerpt()):
                self.execution.fail(*cause)
        elif script.failed_in_setup(f"{self.slot}/box"):
            self.execution.fail("setup", f"its setup lines ended with exit code {code}")
        super()._explain_exit(code)

    def _conclude(self) -> None:
        outcome = self.execution.outcome
        if self._news.get("apart"):
            # The job was no descendant of its supervisor, whose figures would pass for the job's.
            outcome.pop("cpu_seconds", None)
            outcome.pop("peak_memory", None)
        outcome.update(self._news.get("usage", {}))
        self.execution.proceed_after(self._take_down)

    def _take_down(self) -> None:
        """Before the outputs are digested, so that no container can still write to them."""
        Undo(self.execution.runner.folders.base, self.attempt["key"]).carry_out()
        self.logs.redact_result(self.attempt, self.execution.outcome)


class Redact(Step):
    """Masks secrets in the outcome, and in the files that a failed attempt has left."""

    runs_after_failure = True

    def __init__(self, execution: Execution, logs: RedactedLogs) -> None:
        super().__init__(execution)
        self._logs = logs

    def start(self) -> None:
        attempt, outcome = self.execution.attempt, self.execution.outcome
        self.execution.proceed_after(lambda: self._logs.redact_remains(attempt, outcome))
