"""Takes one attempt through its steps, and holds what they share. It knows no single step."""

from __future__ import annotations

import os
import time

from .. import protocol
from ..base.errors import FailAttempt, WouldBlock
from ..process.child import Logs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..process.child import Child
    from ..protocol.records import Attempt, Status
    from .runner import Runner


class Step:
    """One part of an attempt. It calls `execution.proceed` when it is done."""

    runs_after_failure = False

    def __init__(self, execution: Execution) -> None:
        self.execution = execution

    def start(self) -> None:
        raise NotImplementedError

    def note_stop(self, status: Status, message: str, force: bool) -> None:
        """The attempt is being stopped. Every step that is not yet done hears of that."""


class FileStep(Step):
    """A step that works on files: on the loop if that is quick, and otherwise on a thread."""

    def work(self, may_block: bool) -> None:
        """Without `may_block`, `WouldBlock`, `FailAttempt` or OSError gets a second call on a thread."""
        raise NotImplementedError

    def start(self) -> None:
        try:
            self.work(may_block=False)
        except (WouldBlock, FailAttempt, OSError):
            self.execution.proceed_after(lambda: self.work(may_block=True))
        else:
            self.execution.proceed()


class Execution:
    """The state of an attempt that is under way on this machine."""

    def __init__(self, runner: Runner, attempt: Attempt) -> None:
        self.runner = runner
        self.spec = attempt
        """The attempt as the driver wrote it."""
        self.attempt = attempt
        """The same, with the paths at which the job finds its inputs here."""
        self.outcome = protocol.outcome(attempt["key"])
        self.outcome["started"] = round(time.time(), 3)
        self.outcome["machine"] = protocol.machine()
        self.began = time.monotonic()
        self.inputs_ready = 0
        """When its inputs were in place, in nanoseconds on the wall clock."""
        self.unhashed: set[str] = set()
        """The inputs whose late digests could not be had."""
        self.is_only_hashing = False
        """Whether its job has ended, and it waits for late digests."""
        self.deadline: float | None = None
        self.grace = runner.grace
        self.logs = Logs(attempt["folder"])
        self.child: Child | None = None
        self.slot = ""
        """The attempt's own folder on this machine, which holds `scratch`."""
        self.private = ""
        """The folder that it writes its outputs to, if it has any."""
        self._steps: list[Step] = []
        """Those that are not done. The first is under way."""

    @property
    def is_ok(self) -> bool:
        return self.outcome["status"] == "ok"

    def start(self, steps: list[Step]) -> None:
        self._steps = steps
        if "verbose" in self.attempt:
            self.log(f"on {os.uname().nodename}, in process {os.getpid()}")
        self._start_next()

    def proceed(self) -> None:
        """The current step is done."""
        del self._steps[0]
        self._start_next()

    def _start_next(self) -> None:
        steps = self._steps
        while steps and not (self.is_ok or steps[0].runs_after_failure):
            del steps[0]
        if "verbose" in self.attempt:
            self.log(type(steps[0]).__name__ if steps else "done")
        if steps:
            steps[0].start()
            return
        if not self.is_ok:
            self.outcome.pop("outputs", None)
            self.outcome.pop("result", None)
        self.runner.finished(self)

    def proceed_after(self, work: Callable[[], object]) -> None:
        """End the current step with `work` on a thread."""

        def guarded() -> None:
            try:
                work()
            except Exception as error:  # noqa: BLE001 (a job's files must not kill its worker)
                self.fail_by(error)

        self.runner.loop.offload(guarded, lambda _: self.proceed())

    def fail(self, status: Status, message: str) -> None:
        """The first cause stands."""
        if self.is_ok:
            self.outcome["status"], self.outcome["message"] = status, message

    def fail_by(self, error: Exception) -> None:
        if isinstance(error, FailAttempt):
            self.fail(error.status, error.message)
        else:
            self.fail("setup", str(error).encode(errors="replace").decode() or repr(error))

    def log(self, text: str) -> None:
        """Add to the log of a verbose attempt. Messages stay out, as they may quote a secret."""
        line = f"{time.monotonic() - self.began:8.3f}s {self.outcome['status']}: {text}"
        self.outcome.setdefault("steps", []).append(line)
        folder = self.attempt["folder"]
        try:
            os.makedirs(folder, exist_ok=True)
            with open(f"{folder}/steps", "a", errors="replace") as file:
                file.write(line + "\n")
        except OSError:
            return

    def warn(self, message: str) -> None:
        self.outcome.setdefault("warnings", []).append(message)

    def stop(self, status: Status, message: str, force: bool = False) -> None:
        """End the attempt. The work of a job that has already ended well is not thrown away."""
        self.deadline = None
        if "verbose" in self.attempt and self.is_ok:
            self.log(f"it is to stop, as {status}")
        if force:
            self.grace = 0
        for step in self._steps:
            step.note_stop(status, message, force)
