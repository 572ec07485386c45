"""A worker's main loop: it runs the attempts that it claims, follows its orders, and leaves."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from heapq import heappop, heappush

from .. import protocol
from ..attempt import on_node
from ..attempt.runner import Runner
from ..process.memory import memory_kills
from ..protocol import SQUEUE
from ..protocol.pools import IDLE, ORDERS, TIME_LEFT, Dismissed, mark_idle, seconds_in
from . import queues
from .intake import Intake
from .reporter import Reporter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..attempt.folders import Folders
    from ..protocol.pools import Orders
    from ..protocol.records import Attempt, Outcome, Status
    from .host import Host

_LONGEST_IN_LINE = 5.0
"""Seconds after which an attempt that has not started goes back to the driver, for another worker."""
_TICK, _LEAST_TICK = 0.25, 0.02


class PoolWorker:
    """A worker of a pool, which runs attempts until it is idle, dismissed or out of time.

    It must be made on the main thread of a process that has no other children.
    """

    def __init__(
        self,
        attempt: Attempt,
        host: Host,
        folders: Folders,
        grace: float,
        is_terminated: Callable[[], bool],
    ) -> None:
        """`attempt` is the worker's own, as its provider ran it."""
        pull = self._pull = attempt["pull"]
        self.key, self.began = attempt["key"], time.monotonic()
        limits = (seconds_in(os.environ.pop(TIME_LEFT, "")), attempt.get("time", 0))
        self.life = min(filter(None, limits), default=0)
        cpu, memory = attempt["cpu"], attempt.get("memory") or sys.maxsize
        self.runner = Runner(folders, cpu, memory, max(cpu // 10, 1), grace, {})
        self.pool = host.workdir(pull["pool"])
        self.reporter = Reporter(self.runner.loop, host, self.pool, self.key, pull["lease"])
        if self.life:
            self.reporter.next["life"] = self.life
        self.is_leaving = False
        self._is_terminated = is_terminated
        self._devices, self._is_unmasked = attempt.get("devices"), "unmasked" in attempt
        self._intake = Intake(self, host, queues.connect(pull["queue"]), attempt)
        self._outcome = protocol.outcome(self.key)
        self._attempts: dict[str, tuple[Attempt, float]] = {}
        """The runner's attempts, each with its arrival time."""
        self._kills = memory_kills()
        self._suspects: dict[str, bool] = {}
        """The attempts that ran during a memory kill, and whether each was the only one."""
        self._held_back: list[tuple[float, str, Outcome, Attempt]] = []
        """A heap of outcomes that are held back, in case a signal to this worker caused them."""
        self._cancelled: dict[str, bool] = {}
        self._orders_due: float | None = 0.0
        self._is_stopped = self._pool_is_gone = False

    def leave(self, why: str, status: Status = "ok") -> None:
        """Take no more tickets, and end once the claimed attempts are finished."""
        if self._outcome["status"] == "ok" and not (self.is_leaving and status == "ok"):
            self._outcome["status"], self._outcome["message"] = status, why
        if not self.is_leaving:
            self.is_leaving = True
            self.reporter.leaving()

    def leave_idle(self) -> None:
        if not self.is_leaving:
            mark_idle(self._outcome)
            self.leave(IDLE)

    def _stop(self, why: str) -> None:
        self._is_stopped = True
        self._held_back.clear()
        self.leave(why, "lost")
        self.runner.drop()
        self.runner.cancel(list(self.runner.running), force=False, status="lost")

    def line_up(self, attempts: list[Attempt]) -> None:
        now = time.monotonic()
        for attempt in attempts:
            self._attempts[attempt["key"]] = (attempt, now)
            if self._devices:
                attempt["devices"] = self._devices
            if self._is_unmasked:
                attempt["unmasked"] = True
        self.runner.queue += attempts
        if self._is_stopped:
            self.runner.drop()
        elif self._cancelled:
            self.runner.drop(self._cancelled)

    def _obey(self, data: bytes | OSError | None) -> None:
        self._orders_due = time.monotonic() + 4 * self.pool.gap
        if data is None:
            self._pool_is_gone = True
        elif isinstance(data, bytes):
            orders: Orders = json.loads(data)
            if orders["is_closed"] or self.key in orders["leave"] or protocol.is_newer(orders):
                self.leave("it was no longer needed")
            for force in (False, True):
                news = orders["cancel"].items() - self._cancelled.items()
                if keys := [key for key, at_once in news if at_once is force]:
                    self.runner.cancel(keys, force)
            self._cancelled = orders["cancel"]

    def _note_memory_kills(self) -> None:
        """Jobs share a control group, so a kill is held against all that ran at the time."""
        if (kills := memory_kills()) > self._kills:
            self._kills = kills
            suspects = {*self.runner.running, *(report["key"] for report in self.runner.reports)}
            for key in suspects:
                self._suspects[key] = self._suspects.get(key, False) or len(suspects) == 1

    def _ask_slurm(self, attempt: Attempt, outcome: Outcome) -> None:
        """Only after steps, which are signalled and killed apart from the worker: a call is dear."""
        from ..attempt import slurm_job

        if not slurm_job.may_have_run_steps(attempt, outcome):
            return
        ending, is_starved = slurm_job.ask()
        is_guilty = slurm_job.logs_memory_kill(attempt)
        if is_starved or is_guilty:
            # Slurm remembers the kill for the worker's life, but not whose step it was.
            for key in (outcome["key"], *self.runner.running):
                self._suspects.setdefault(key, False)
            self._suspects[outcome["key"]] |= is_guilty
            self.leave("a process under srun was killed for lack of memory")
            self.runner.drop()
        if ending:
            is_preempted = ending == "preempted"
            self._stop("Slurm preempted it" if is_preempted else "its node was told to stop it")

    def _judge(self, outcome: Outcome) -> None:
        was_alone = self._suspects.pop(outcome["key"], None)
        if was_alone is None or not on_node.is_own_word(outcome):
            return
        if was_alone or outcome.get("exit_code") == 137:
            on_node.blame_memory(outcome)
        else:
            cause = "the kernel killed a process of its worker for lack of memory, perhaps its own"
            on_node.overrule(outcome, "lost", cause)
            outcome["needs_own_job"] = True

    def _pass_on(self, now: float) -> None:
        self._note_memory_kills()
        for report in self.runner.reports:
            if "status" not in report:
                report.pop("pid", None)
                self.reporter.add(report)
                continue
            outcome: Outcome = report  # type: ignore[assignment]
            attempt, _ = self._attempts.pop(outcome["key"])
            if os.environ.get(SQUEUE) and on_node.is_own_word(outcome):
                self._ask_slurm(attempt, outcome)
            self._judge(outcome)
            self._intake.ended(attempt, outcome.get("seconds"), now)
            lag = on_node.signal_lag(attempt, outcome)
            # The driver explains the others, once the provider has said why the worker ended.
            is_doubtful = lag or outcome["status"] in ("lost", "missing-output")
            if not (self._is_stopped and is_doubtful):
                heappush(self._held_back, (now + lag, outcome["key"], outcome, attempt))
        self.runner.reports.clear()
        while self._held_back and self._held_back[0][0] <= now:
            self.reporter.add(*heappop(self._held_back)[2:])

    def _step(self, now: float) -> None:
        runner, reporter = self.runner, self.reporter
        has_lease = now < reporter.renewed + self._pull["lease"]
        if not self._is_stopped and (self._is_terminated() or self._pool_is_gone or not has_lease):
            cause = f"it could not renew its lease{reporter.error and ': ' + reporter.error}"
            self._stop("its node was told to stop it" if has_lease else cause)
        if runner.queue and now > self._attempts[runner.queue[0]["key"]][1] + _LONGEST_IN_LINE:
            runner.drop()
        self._pass_on(now)
        runner.start_what_fits()
        self._intake.step(now)
        # Its first report tells the driver that it has all that it needs.
        if self._intake.has_answered and not self._pool_is_gone:
            reporter.step(now)
        elif not self._is_stopped:
            reporter.renewed = now
        if self._orders_due is not None and now >= self._orders_due:
            self._orders_due = None
            runner.loop.offload(lambda: self.pool.read(ORDERS), self._obey, urgent=True)

    def _is_over(self, now: float) -> bool:
        if not self.is_leaving or self._attempts or self._held_back:
            return False
        if now > self.reporter.renewed + self._pull["lease"]:
            return True
        if self._pool_is_gone:
            return not self.reporter.is_writing
        if self._intake.claiming and not self._is_stopped:
            return False
        return not (self._intake.has_answered and self.reporter.is_behind)

    def run(self) -> Outcome:
        """Raises `Dismissed` if its pool was removed, or is about to be."""
        runner, now = self.runner, time.monotonic()
        while True:
            self._step(now)
            if self._is_over(now):
                break
            due = min(self.reporter.due, self._held_back[0][0] if self._held_back else now + _TICK)
            runner.turn(0 if runner.reports else min(max(due - now, _LEAST_TICK), _TICK))
            now = time.monotonic()
        runner.launcher.close()
        with contextlib.suppress(OSError):
            data = None if self._pool_is_gone else self.pool.read(ORDERS)
            if data is None or (self._is_stopped and json.loads(data)["is_closed"]):
                raise Dismissed
        return self._outcome
