"""The worker's end of an attempt that has a keeper."""

from __future__ import annotations

import json
import os
import sys
import time
from _signal import SIGTERM  # type: ignore[import-not-found]
from _socket import socketpair

from .. import files, script
from ..execution import Execution
from ..interpreter import CHANNEL
from ..loop import Channel, take_lines
from ..staging import Slow
from .redaction import RedactedLogs
from .undo import Undo

TYPE_CHECKING = False
if TYPE_CHECKING:
    from resource import struct_rusage
    from typing import Any

    from ..formats import Attempt, Status
    from ..processes import Table
    from ..runner import Runner

_BOOT = f"import sys; sys.path.append(sys.argv[1]); from {__package__}.main import main; main()"
_ENGINE_PATIENCE = 20.0
"""Seconds, beyond the grace period, that a keeper gets to remove its container."""


class KeptExecution(Execution):
    logs: RedactedLogs

    def __init__(self, runner: Runner, attempt: Attempt) -> None:
        super().__init__(runner, attempt)
        self.logs = RedactedLogs(attempt["folder"], echo="placed" in attempt["provisions"])
        self._channel: Channel | None = None
        self._news: dict[str, Any] = {}
        self._patient_until = 0.0

    def start(self) -> None:
        # A pull is not the job's doing, so its time counts from the keeper's word.
        self.deadline = None
        super().start()

    def _launch(self, error: Exception | None) -> None:
        if not error and self._outcome["status"] == "ok":
            try:
                self._start_keeper()
                return
            except OSError as failure:
                error = failure
        super()._launch(error)

    def _start_keeper(self) -> None:
        runner, attempt = self._runner, self.attempt
        references = attempt["provisions"].get("secrets", {}).values()
        needs_sdk = any(reference.startswith(("aws:", "gcp:")) for reference in references)
        flags = ["-P"] if needs_sdk and "placed" not in attempt["provisions"] else ["-I", "-S"]
        command = [sys.executable, *flags, "-c", _BOOT, script.package_home()]
        ours, theirs = socketpair()
        try:
            self.child = runner.launcher.spawn(self, command, {CHANNEL: theirs.fileno()})
            self._channel = Channel(runner.loop, ours.detach(), self._receive, lambda: None)
        finally:
            ours.close()
            theirs.close()
        # What to redact is sent before the job starts, and must be known before its output is.
        self.child.logs, self.child.before_copy = self.logs, self._listen
        order = {
            "attempt": attempt,
            "base": runner.folders.base,
            "slot": self.slot,
            "private": self.private,
            "grace": runner.grace,
        }
        self._channel.send(json.dumps(order).encode() + b"\n")

    def _listen(self) -> None:
        while self._channel and self._channel.is_open and self._channel.pump():
            pass

    def _receive(self, buffer: bytearray) -> None:
        for line in take_lines(buffer):
            news = json.loads(line)
            self.logs.hide(map(os.fsencode, news.pop("secrets", ())))
            if "running" in news and "time" in self.attempt and self._tree is None:
                self.deadline = time.monotonic() + self.attempt["time"]
            self._news |= news

    def stop(self, status: Status, message: str, force: bool = False) -> None:
        self._listen()
        if "contained" in self._news and self.child and not self._exited_at:
            if not self._patient_until:
                self._patient_until = time.monotonic() + self._grace + _ENGINE_PATIENCE
                os.kill(self.child.pid, SIGTERM)
            if force and self._channel:
                self._channel.close()
        super().stop(status, message, force)

    def check_tree(self, table: Table) -> None:
        # Killing an engine's client does not end its container, so the keeper goes first.
        if self._exited_at or time.monotonic() >= self._patient_until:
            super().check_tree(table)

    def exited(self, wait_status: int, usage: struct_rusage) -> None:
        assert self.child and self._channel
        self._listen()
        self._channel.close()
        self.child.drain()
        news, outcome = self._news, self._outcome
        if "granted" in news:
            outcome["granted"] = news["granted"]
        if news.get("provisional") and outcome["status"] == "ok":
            outcome["provisional"] = True
        if "failure" in news:
            status, message = news["failure"]
            self._fail(status, message)
            if status == "memory":
                outcome["exit_code"] = 137
                self._runner.memory_kills.claim()
        elif "running" not in news:
            self._fail("setup", "its keeper ended before the job could start")
        elif "call" in self.attempt:
            self._take_reply()
        super().exited(wait_status, usage)

    def _take_reply(self) -> None:
        try:
            with open(f"{self.slot}/box/reply", "rb") as file:
                reply = json.load(file)
        except (OSError, ValueError):
            return
        self._replied = True
        if self._outcome["status"] == "ok":
            self._outcome.update(reply)

    def _explain_exit(self, code: int) -> None:
        if self.attempt["provisions"].get("image"):
            from .diagnosis import explain

            self.logs.flush()
            stderr = self.logs.tail.decode(errors="replace")
            if cause := explain(self.attempt, f"{self.slot}/box", code, stderr):
                self._fail(*cause)
        elif script.failed_in_setup(f"{self.slot}/box"):
            self._fail("setup", f"its setup lines ended with exit code {code}")
        super()._explain_exit(code)

    def _collect(self, patient: bool) -> None:
        if not patient:
            raise Slow
        super()._collect(patient)

    def _keep(self) -> None:
        try:
            super()._keep()
        finally:
            self.logs.redact_attempt(self.attempt, self._outcome)

    def _finish_slowly(self) -> None:
        if self._news.get("apart"):
            # The job was no descendant of its keeper, whose figures would pass for the job's.
            self._outcome.pop("cpu_seconds", None)
            self._outcome.pop("peak_memory", None)
        self._outcome.update(self._news.get("usage", {}))
        # First, so that no container can still write to what is about to be digested.
        Undo(self._runner.folders.base, self.attempt["key"]).carry_out()
        try:
            super()._finish_slowly()
        finally:
            self.logs.redact_attempt(self.attempt, self._outcome)
        if self.slot:
            files.remove(f"{self.slot}/box")
