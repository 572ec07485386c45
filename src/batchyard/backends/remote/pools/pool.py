"""Follows each attempt of one pool: held back, in the queue, claimed, and over. It does no I/O.

Only a few attempts are in the queue, so that an urgent one that comes late can pass the others.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from heapq import heappop, heappush
from itertools import count, islice
from typing import Any

from msgspec import Struct, field

from batchyard.backends.base import Submission
from batchyard.core.spec import group_of
from batchyard.core.units import counted, format_size
from batchyard.runtime import protocol
from batchyard.runtime.protocol.pools import Claim, Orders, Ticket, was_idle
from batchyard.runtime.protocol.records import Attempt, Outcome, Start, Status, Wait

from .records import News, StoredPool, sent_name
from .sizing import Size, places
from .workers import NEVER, WorkerSet, WorkerState

MOST_LOSSES = 2
"""A job that was lost with so many workers may be what ends them, and goes out directly."""
_ROUNDS_QUEUED, _SECONDS_QUEUED = 4, 30.0
"""The queue holds so many jobs for each that can run, or else so much work, whichever is more."""
_MOST_IN_TICKET, _MOST_IN_FILE = 32, 256
_MOST_HELD_BY_ONE = 20


class SentTicket(Struct, gc=False):
    """A ticket that has gone out, with its attempts that are not over."""

    name: str
    jobs: dict[str, str]
    """The jobs' names by their attempts' keys."""
    share: float
    """The part of a worker that each attempt takes."""
    message: str = ""
    holder: str = ""
    unclear: float = NEVER
    """When its claim was first found to name no worker."""


class SharedState(Struct):
    """What the pools of one back end have in common."""

    reports: list[Start | Wait | Outcome] = []
    owners: "dict[str, Pool]" = {}
    """The pool of each attempt and of each worker, by key."""
    losses: Counter[str] = field(default_factory=Counter)
    """For each job, how often it was lost with its worker."""


class Pool:
    """The workers of one kind, and the attempts that wait for them or run in them."""

    def __init__(
        self, name: str, likeness: str, size: Size, shared: SharedState, file_wait: float
    ) -> None:
        self._size = size
        self.name, self.likeness, self.worker_set = name, likeness, WorkerSet()
        self.template: Submission | None = None
        """The model of its workers. An inherited pool has none until a new attempt comes."""
        self.address: dict[str, Any] | None = None
        self.written: Orders | None = None
        self.is_closed = False
        self.held: dict[str, tuple[Submission, float]] = {}
        self.sent: dict[str, SentTicket] = {}
        """The ticket of each attempt that has left `held`, by key."""
        self.queued: dict[str, SentTicket] = {}
        """The tickets that nobody is known to have claimed, by name."""
        self.to_put: list[str] = []
        """The messages that are to go to the queue."""
        self.to_inspect: set[str] = set()
        self.to_withdraw: set[str] = set()
        self.hidden: dict[str, tuple[Outcome, float]] = {}
        """The outcomes whose files cannot be seen yet, each with the time it was read."""
        self.cancelling: dict[str, bool] = {}
        """The attempts that workers are to end, and whether at once."""
        self._held_load = self._queued_load = self._claimed_load = 0.0
        self._queued_count = 0
        self._shared, self._file_wait = shared, file_wait
        self._heap: list[tuple[float, int, str]] = []
        self._arrivals = count()
        self._claimed: dict[str, SentTicket] = {}
        self._seconds: dict[str, float] = {}
        """For each group of jobs, about the duration of its longest recent attempt."""
        self._ends: deque[float] = deque()
        self._inherited: set[str] = set()
        self._waits = ""

    @property
    def waiting(self) -> int:
        """How many workers the attempts that are not claimed would fill."""
        return math.ceil(round(self._held_load + self._queued_load, 4))

    @property
    def load(self) -> int:
        """How many workers all of its attempts would fill."""
        return math.ceil(round(self._held_load + self._queued_load + self._claimed_load, 4))

    def orders(self) -> Orders:
        workers = self.worker_set.workers
        return Orders(
            format=protocol.FORMAT,
            likeness=self.likeness,
            size=self._size,
            workers=list(workers),
            leave=[key for key, w in workers.items() if w.is_leaving or w.ended != NEVER],
            cancel=dict(self.cancelling),
            is_closed=self.is_closed,
        )

    # On the way to the queue

    def hold(self, submission: Submission) -> None:
        attempt = submission.attempt
        share = 1 / places(*self._size, attempt["cpu"], attempt.get("memory", 0))
        self.held[attempt["key"]] = (submission, share)
        self._shared.owners[attempt["key"]] = self
        heappush(self._heap, (-submission.priority, next(self._arrivals), attempt["key"]))
        self._held_load += share

    def pack(self, workers: int, gap: float, now: float) -> tuple[str, list[list[Attempt]]] | None:
        """The next file of tickets, if the queue is short. A ticket fills a worker for `gap`."""
        while self._ends and self._ends[0] < now - _SECONDS_QUEUED:
            self._ends.popleft()
        queued, load = self._queued_count, self._queued_load
        # The queue is filled up only when half empty, or each job would get a file of its own.
        if 2 * load > _ROUNDS_QUEUED * workers and 2 * queued > len(self._ends):
            return None
        most = min((queued + len(self.held)) // (4 * workers), _MOST_IN_TICKET)
        tickets: list[tuple[tuple[int, int, float], float, list[Attempt]]] = []
        room, keys = 0.0, list[str]()
        while self._heap and len(keys) < _MOST_IN_FILE:
            if load >= _ROUNDS_QUEUED * workers and queued + len(keys) >= len(self._ends):
                break
            if not (entry := self.held.pop(key := heappop(self._heap)[2], None)):
                continue
            attempt, share = entry[0].attempt, entry[1]
            self._held_load -= share
            needs = (attempt["cpu"], attempt.get("memory", 0), attempt.get("time", 0))
            seconds = self._seconds.get(group_of(attempt["job"]), NEVER)
            is_short = seconds < gap and attempt["job"] not in self._shared.losses
            seconds = seconds * share if is_short else NEVER
            if seconds >= room or tickets[-1][0] != needs or len(tickets[-1][2]) >= most:
                tickets.append((needs, share, []))
                room = gap
            tickets[-1][2].append(attempt)
            room, load = room - seconds, load + share
            keys.append(key)
        if not keys:
            return None
        file = sent_name(keys)
        for line, (needs, share, attempts) in enumerate(tickets):
            ticket = Ticket(f"{file}/{line}", len(attempts), *needs)
            jobs = {attempt["key"]: attempt["job"] for attempt in attempts}
            self._add(SentTicket(ticket.name, jobs, share, ticket.encode()))
        return file, [attempts for _, _, attempts in tickets]

    def _add(self, sent: SentTicket) -> None:
        self.queued[sent.name] = sent
        self.sent.update(dict.fromkeys(sent.jobs, sent))
        self._count(sent, len(sent.jobs))

    def _count(self, sent: SentTicket, more: int) -> None:
        if sent.holder:
            self._claimed_load += more * sent.share
        else:
            self._queued_load += more * sent.share
            self._queued_count += more

    def announce(self, file: str, lines: int) -> None:
        """The file is written, so its tickets can go to the queue."""
        tickets = (self.queued.get(f"{file}/{line}") for line in range(lines))
        self.to_put += [sent.message for sent in tickets if sent]

    def inherit(self, stored: StoredPool, withdraw: bool) -> None:
        """Take over a stored pool. Unclaimed tickets are withdrawn, as they may not be queued."""
        self.is_closed |= stored.orders["is_closed"]
        for key, latest in stored.latest.items():
            if key not in self.worker_set.workers:
                worker = self.worker_set.add(key)
                worker.next, worker.is_leaving = latest, key in stored.orders["leave"]
                worker.old = latest
                self._shared.owners[key] = self
        for name, attempts in stored.tickets.items():
            jobs = {attempt.key: attempt.job for attempt in attempts}
            # Others of the same ticket may have been sought before.
            if earlier := self._claimed.pop(name, None) or self.queued.get(name):
                self._count(earlier, -len(earlier.jobs))
                jobs |= earlier.jobs
            share = 1 / places(*self._size, attempts[0].cpu, attempts[0].memory)
            self._add(SentTicket(name, jobs, share))
            self._shared.owners.update(dict.fromkeys(jobs, self))
            self._inherited.update(jobs)
            self.cancelling |= {key: False for key in jobs if key in stored.orders["cancel"]}
            (self.to_withdraw if withdraw else self.to_inspect).add(name)

    def cancel(self, key: str, force: bool) -> None:
        if key in self.sent and key not in self.hidden:
            self.cancelling[key] = force
        self.withdraw(key)

    def withdraw(self, key: str) -> None:
        """Take back an attempt and the others of its ticket, unless a worker has claimed them."""
        if key in self.held:
            self._end_all([key], "unstarted")
        elif not (sent := self.sent[key]).holder:
            self.to_withdraw.add(sent.name)

    # On the way back

    def _claim(self, name: str, worker: WorkerState) -> None:
        if sent := self.queued.pop(name, None):
            self._count(sent, -len(sent.jobs))
            sent.holder, self._claimed[name] = worker.key, sent
            self._count(sent, len(sent.jobs))

    def holds(self, worker: WorkerState) -> int:
        return sum(sent.holder == worker.key for sent in self._claimed.values())

    def inspected(self, claims: Mapping[str, Claim | None], lease: float, now: float) -> None:
        for name, claim in claims.items():
            if not (sent := self.queued.get(name) or self._claimed.get(name)):
                continue
            if claim is None:
                sent.unclear = min(sent.unclear, now)
                if now < sent.unclear + lease:
                    self.to_inspect.add(name)
                elif not sent.holder:
                    self._end_all(sent.jobs, "lost", "its worker ended as it took it")
            elif not claim.worker:
                self._give_up(sent.jobs)
            else:
                if not (worker := self.worker_set.workers.get(claim.worker)):
                    worker = WorkerState(
                        claim.worker, next=claim.report, old=NEVER, ended=now, is_gone=True
                    )
                    self.worker_set.workers[worker.key] = worker
                if not self._inherited.isdisjoint(sent.jobs):
                    worker.next, worker.heard = min(worker.next, claim.report), now
                self.worker_set.worked(worker)
                self._claim(name, worker)

    def heard(self, worker: WorkerState, first: int, news: News, began: float, now: float) -> None:
        """Record a worker's reports from number `first` on. Their read began at `began`."""
        item: Any
        for number, report in enumerate(news.reports, first):
            self.worker_set.reported(worker, report, now)
            for name in report["took"]:
                self._claim(name, worker)
            for item in report["news"]:
                if (key := item["key"]) not in self.sent:
                    continue
                if worker.provider_id:
                    item["provider_id"] = worker.provider_id
                if "status" not in item:
                    self._shared.reports.append(item)
                # An earlier driver may have moved the outputs away.
                elif key in news.hidden and number > worker.old:
                    self.hidden.setdefault(key, (item, now))
                else:
                    self._settle(item, now)
        if worker.next == first:
            worker.next += len(news.reports)
            if worker.ended <= began and news.is_all:
                self._reap(worker)

    def shown(self, keys: Iterable[str], still: set[str], began: float) -> None:
        for key in self.hidden.keys() & keys:
            outcome, since = self.hidden[key]
            if key not in still or began >= since + self._file_wait:
                self._settle(outcome, began)

    def gone(self, worker: WorkerState, outcome: Outcome, now: float) -> None:
        """Record the outcome of a worker."""
        self.worker_set.gone(worker, outcome, now)
        if outcome["status"] != "ok":
            self.recheck_queue(_MOST_HELD_BY_ONE)
        elif was_idle(outcome):
            self.recheck_queue(None)

    def recheck_queue(self, most: int | None) -> None:
        """Check the claims of all queued tickets, and put the oldest `most` in the queue again.

        A worker that ended may have claimed some without a report, or may still hide them.
        """
        self.to_inspect.update(self.queued)
        if self.address:
            self.to_put += [p.message for p in islice(self.queued.values(), most) if p.message]

    def _reap(self, worker: WorkerState) -> None:
        """End the attempts of a worker that has ended, once all its reports are read."""
        cause, message = self.worker_set.end_of(worker.key)
        status: Status = "preempted" if cause in ("preempted", "timeout") else "lost"
        losses = {"preempted": 0, "timeout": MOST_LOSSES}.get(cause, 1)
        for sent in [p for p in self._claimed.values() if p.holder == worker.key]:
            for key, job in list(sent.jobs.items()):
                if key in self.hidden:
                    continue
                if losses and key not in self.cancelling:
                    self._shared.losses[job] += losses
                why = f"its worker ended{message and ': ' + message}"
                self._end_all([key], "cancelled" if key in self.cancelling else status, why)
        if worker.is_gone:
            del self.worker_set.workers[worker.key]
            self._shared.owners.pop(worker.key, None)

    def tell_waits(self, always: str = "") -> None:
        """Pass on to the attempts in the queue why no worker has come for them."""
        reason = self.worker_set.waits and f"its workers wait: {self.worker_set.waits}"
        if reason != self._waits or always:
            self._waits = reason
            keys = (key for sent in self.queued.values() for key in sent.jobs)
            self._shared.reports += [Wait(key=key, reason=reason or always) for key in keys]

    def fail_attempts(self) -> None:
        """Fail the pool's attempts, because no worker can start."""
        self._give_up(self.held)
        self.to_withdraw.update(self.queued)

    def _give_up(self, keys: Iterable[str]) -> None:
        if not (failure := self.worker_set.failure):
            self._end_all(keys, "unstarted")
            return
        (cpu, memory), cause = self._size, failure.get("message") or failure["status"]
        size = counted(cpu / 1000, "core") + f" and {format_size(memory)}" * bool(memory)
        message = f"no worker of {size} could start for it: {cause}"
        self._end_all(keys, "setup", message, stderr=failure.get("stderr", ""))

    def _end_all(
        self, keys: Iterable[str], status: Status, message: str = "", stderr: str | None = None
    ) -> None:
        for key in list(keys):
            outcome = protocol.outcome(key, status, message)
            if stderr is not None:
                outcome["stderr"] = stderr
            self._settle(outcome, 0.0)

    def _settle(self, outcome: Outcome, now: float) -> None:
        key = outcome["key"]
        if sent := self.sent.pop(key, None):
            job = sent.jobs.pop(key)
            if "needs_own_job" in outcome:
                self._shared.losses[job] += MOST_LOSSES
            self._count(sent, -1)
            if not sent.jobs:
                del (self._claimed if sent.holder else self.queued)[sent.name]
            if "seconds" in outcome:
                group = group_of(job)
                self._seconds[group] = max(outcome["seconds"], 0.9 * self._seconds.get(group, 0))
                self._ends.append(now)
            self.cancelling.pop(key, None)
            self.hidden.pop(key, None)
            self._inherited.discard(key)
        else:
            self._held_load -= self.held.pop(key)[1]
        del self._shared.owners[key]
        self._shared.reports.append(outcome)
