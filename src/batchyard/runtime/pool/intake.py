"""Takes tickets from the queue while a worker has room and time for them, and claims them."""

from __future__ import annotations

import contextlib
import json
import time
from collections import deque
from functools import lru_cache, partial

from .. import protocol
from ..base.errors import FailAttempt
from ..protocol.pools import SENT, USABLE, Claim, Ticket, claim_name
from .queues import MOST_AT_ONCE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt, Outcome
    from .host import Host
    from .queues import Consumer
    from .worker import PoolWorker

_LONGEST_WAIT = 10.0
_HOLD = 2.0
"""Seconds that a ticket may wait here for room, unclaimed, while another worker may have some."""
_PAUSE = 5.0
"""Seconds that a worker takes nothing after releasing a ticket, unless one of its jobs ends."""
_FIRST_PATIENCE = 10.0
"""Seconds to retry a queue that has never answered, which suggests a missing permission."""


class Intake:
    """The part of a worker that takes tickets from the queue, and claims their attempts."""

    def __init__(self, worker: PoolWorker, host: Host, queue: Consumer, own: Attempt) -> None:
        """`own` is the worker's attempt."""
        pull = own["pull"]
        self.has_answered = False
        self.claiming = 0
        """How many attempts are on their way in."""
        self._worker, self._host, self._queue, self._pull = worker, host, queue, pull
        self._loop, self._pool = worker.runner.loop, worker.pool
        self._cpu, self._memory = own["cpu"], own.get("memory") or float("inf")
        """The free cores and memory. Attempts that are lined up count as if they ran."""
        self._count = 0
        self._held: deque[tuple[Ticket, str, float]] = deque()
        self._last = Ticket("", 1, own["cpu"], 0, 0)
        self._ends: deque[float] = deque()
        self._most_at_once = 0
        self._longest = 0.0
        self._is_taking = False
        self._paused_until = 0.0
        self._worked = self._answered = time.monotonic()
        self._lines = lru_cache(4)(self._read_lines)

    def ended(self, attempt: Attempt, seconds: float | None, now: float) -> None:
        self._hold_room(attempt["cpu"], attempt.get("memory", 0), -1)
        self._worked = now
        if seconds is not None:
            self._ends.append(now)
            self._longest, self._paused_until = max(self._longest, seconds), 0.0

    def _hold_room(self, cpu: int, memory: int, count: int) -> None:
        self._cpu -= count * cpu
        self._memory -= count * memory
        self._count += count

    def _places_in_line(self, now: float) -> int:
        """Short jobs are lined up, or they would wait for the queue longer than they run."""
        while self._ends and self._ends[0] < now - 4 * self._pool.gap:
            self._ends.popleft()
        running = len(self._worker.runner.running)
        self._most_at_once = max(self._most_at_once, running)
        return len(self._ends) - self._most_at_once - (self._count - running)

    def step(self, now: float) -> None:
        worker = self._worker
        while self._held and not worker.is_leaving:
            ticket, receipt, since = self._held[0]
            fits = ticket.cpu <= self._cpu and ticket.memory <= self._memory
            if not self._has_time_for(ticket, now):
                worker.leave("its time was nearly over")
            elif fits or not self._count or self._places_in_line(now) > 0:
                self._held.popleft()
                self._accept(ticket, receipt)
            elif now < since + _HOLD:
                return
            else:
                self._paused_until = now + _PAUSE
                break
        if self._held:
            receipts = [receipt for _, receipt, _ in self._held]
            self._held.clear()
            self._loop.offload(partial(self._queue.release, receipts), lambda _: None, urgent=True)
        elif not (self._is_taking or worker.is_leaving or now < self._paused_until):
            self._take(now)

    def _has_time_for(self, ticket: Ticket, now: float) -> bool:
        life = self._worker.life
        if not life or ticket.time > USABLE * life:
            return True  # No worker ever will, so it is claimed and handed back to the driver.
        expected = ticket.time or min(2 * self._longest, life / 2)
        return now - self._worker.began + expected <= life * (1 + USABLE) / 2

    def _take(self, now: float) -> None:
        has_room = self._cpu > 0 and self._memory > 0
        wanted = max(self._cpu // self._last.cpu, 1) if has_room else 0
        wanted += max(self._places_in_line(now), 0)
        if wanted:
            most = min(-(-wanted // self._last.size), MOST_AT_ONCE)
            wait = min(self._pull["idle"], _LONGEST_WAIT) if self.has_answered else 0
            self._is_taking = True
            work = partial(self._queue.take, most, wait)
            self._loop.offload(work, partial(self._taken, now), urgent=True)

    def _taken(self, began: float, deliveries: list[tuple[str, str]] | OSError) -> None:
        now, self._is_taking = time.monotonic(), False
        if isinstance(deliveries, OSError):
            patience = self._pull["lease"] if self.has_answered else _FIRST_PATIENCE
            self._paused_until = now + 10 * self._pool.gap
            if began > max(self._answered, self._worked) + patience:
                self._worker.leave(f"it cannot take from its queue: {deliveries}", "setup")
            return
        self.has_answered, self._answered = True, now
        for message, receipt in deliveries:
            with contextlib.suppress(ValueError, TypeError):  # Somebody else's is left alone.
                self._held.append((Ticket.decode(message), receipt, now))
        if not (self._held or self._count) and now >= self._worked + self._pull["idle"]:
            self._worker.leave_idle()

    def _accept(self, ticket: Ticket, receipt: str) -> None:
        self._last = ticket
        self._hold_room(ticket.cpu, ticket.memory, ticket.size)
        self.claiming += ticket.size
        mark = Claim(self._worker.key, self._worker.reporter.number).encode()
        work = partial(self._claim, ticket, receipt, mark)
        self._loop.offload(work, partial(self._claim_ended, ticket), urgent=True)

    def _read_lines(self, file: str) -> list[bytes]:
        if (data := self._pool.read(f"{SENT}/{file}")) is None:
            raise FileNotFoundError(f'"{SENT}/{file}" is not in its pool\'s folder')
        return data.split(b"\n")

    def _claim(self, ticket: Ticket, receipt: str, mark: bytes) -> None:
        file, _, line = ticket.name.partition("/")
        name, deadline = claim_name(ticket.name), time.monotonic() + self._pull["lease"]
        while True:
            try:
                text = self._lines(file)[int(line)]
                # Our own claim may have arrived at an earlier try, whose answer was lost.
                is_ours = self._pool.claim(name, mark) or self._pool.read(name) == mark
                break
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(10 * self._pool.gap)
        arrivals = list(map(self._prepare, json.loads(text))) if is_ours else []
        self._loop.post(partial(self._claimed, ticket, arrivals))
        with contextlib.suppress(OSError):
            self._queue.done([receipt])

    def _prepare(self, attempt: Attempt) -> Attempt | Outcome:
        outcome = protocol.outcome(attempt["key"], "unstarted")
        life = self._worker.life
        # The driver then sends it out directly, or to a worker of its own version.
        if (life and attempt.get("time", 0) > USABLE * life) or protocol.is_newer(attempt):
            return outcome
        try:
            return self._host.prepare(attempt)
        except FailAttempt as failure:
            outcome["status"], outcome["message"] = failure.status, failure.message
        except OSError as error:
            outcome["status"], outcome["message"] = "setup", str(error)
        return outcome

    def _claimed(self, ticket: Ticket, arrivals: list[Attempt | Outcome]) -> None:
        self.claiming -= ticket.size
        attempts: list[Attempt] = [a for a in arrivals if "status" not in a]
        self._hold_room(ticket.cpu, ticket.memory, len(attempts) - ticket.size)
        if arrivals:
            self._worked = time.monotonic()
            self._worker.reporter.took(ticket.name)
        for arrival in arrivals:
            if "status" in arrival:
                self._worker.reporter.add(arrival)  # type: ignore[arg-type]
        self._worker.line_up(attempts)

    def _claim_ended(self, ticket: Ticket, error: OSError | None) -> None:
        if error:
            self._claimed(ticket, [])
            self._worker.leave(f"it cannot claim jobs in the workdir: {error}", "setup")
