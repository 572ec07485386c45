"""Decides which attempts go to which pool, and starts, replaces and dismisses the workers."""

import contextlib
import os
import time
from collections.abc import Collection, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

from msgspec import structs

from batchyard import __version__
from batchyard.backends.base import Request, Submission
from batchyard.core.errors import BatchyardError
from batchyard.core.options import Options
from batchyard.core.units import format_duration, parse_duration
from batchyard.journal.sharing import group_of
from batchyard.runtime import protocol
from batchyard.runtime.protocol import key_of, token_of
from batchyard.runtime.protocol.pools import USABLE
from batchyard.runtime.protocol.records import Outcome, Start, Wait

from ..layer import Layer
from .io import PoolIO
from .pool import MOST_LOSSES, Pool, SharedState
from .records import StoredPool
from .sizing import Size, allot, size_of, worker_for, worker_options
from .sweeper import PoolSweeper
from .workers import NEVER, WorkerState

_SCALING_GAP = 0.05
_PATIENCE_TO_CLOSE = 5.0


class PoolBackend(PoolSweeper):
    """Runs attempts in pools of workers, and submits the workers to the back end that it wraps.

    An attempt that fits in no worker goes to that back end as it is.
    """

    def __init__(self, inner: Layer, runs_images: bool) -> None:
        super().__init__(inner)
        self._most: int = self.settings.workers
        self._file_wait = parse_duration(self.settings.file_wait)
        self._runs_images = runs_images
        self._shared = SharedState()
        self._io = PoolIO(self.provider, self.callers, self._queue, self._shared.owners)
        self._pools: list[Pool] = []
        self._templates: dict[object, tuple[str, Submission] | None] = {}
        self._sizes: set[Size] = set()
        self._unsubmitted: dict[str, Submission] = {}
        """Workers that their pool's orders do not name yet."""
        self._to_find: dict[str, bool] = {}
        """The inherited keys whose pools are not yet known, and whether to cancel each."""
        self._early: dict[str, Submission] = {}
        """Attempts that wait until the inherited pools are known, as they may belong in one."""
        self._token = ""
        self._scaled = 0.0
        self._has_polled = False

    # Attempts

    def refusal(self, options: Options, settings: Any) -> str | None:
        if cause := self.inner.refusal(options, settings):
            return cause
        worker = worker_options(options, settings, options.cpu, options.memory_bytes)
        cause = self.provider.refusal(worker, settings) if worker else None
        return cause and f"its worker cannot run (see worker_cpu and worker_memory): {cause}"

    def _template(self, job: Submission) -> tuple[str, Submission] | None:
        """The worker that suits an attempt, after a digest that is equal for like workers."""
        attempt = job.attempt
        image = attempt.get("provisions", {}).get("image")
        kind = (job.options, id(job.settings), attempt["cpu"], attempt.get("memory"), image)
        if kind not in self._templates:
            self._templates[kind] = None
            if worker := worker_for(job, self._runs_images, self._sizes):
                self._sizes.add(size_of(worker))
                # A worker of another version would ignore the parts of an attempt that are new.
                shape = self.provider.shape(worker)
                traits: tuple[object, ...] = (shape, worker.attempt, __version__)
                if group_of(self.context.layout.state) is not None:
                    traits += (os.geteuid(),)  # A colleague's workers would run the job as them.
                self._templates[kind] = (sha256(repr(traits).encode()).hexdigest()[:16], worker)
        return self._templates[kind]

    def _pool_for(self, job: Submission) -> Pool | None:
        if self._shared.losses[job.attempt["job"]] >= MOST_LOSSES:
            return None
        if not (found := self._template(job)):
            return None
        likeness, template = found
        for pool in self._pools:
            if pool.likeness == likeness and not pool.is_closed:
                break
        else:
            pool = self._add_pool(f"batchyard-{os.urandom(8).hex()}", likeness, size_of(template))
        if not pool.template:
            pool.template, self._token = template, token_of(job.attempt["key"])
        return pool if job.options.time <= USABLE * pool.worker_set.life else None

    def _add_pool(self, name: str, likeness: str, size: Size) -> Pool:
        self._sizes.add(size)
        self._pools.append(Pool(name, likeness, size, self._shared, self._file_wait))
        return self._pools[-1]

    def submit(self, submissions: Sequence[Submission]) -> None:
        self.inner.submit(self._assign(submissions))

    def _assign(self, submissions: Sequence[Submission]) -> list[Submission]:
        """Hand attempts to their pools. Returns those that go out directly."""
        others = []
        # The largest come first, as smaller ones can share their pool.
        for submission in sorted(submissions, key=lambda s: -s.attempt.get("memory", 0)):
            if self._to_find:
                self._early[submission.attempt["key"]] = submission
            elif pool := self._pool_for(submission):
                pool.hold(submission)
            else:
                others.append(submission)
        return others

    def requests(self, submissions: Sequence[Submission]) -> list[Request]:
        """The requests for the workers that these would start, and for those that fit in none."""
        others = self._assign(submissions)
        self._grow(self._pools)
        others += self._unsubmitted.values()
        self._unsubmitted.clear()
        for pool in self._pools:
            for key in list(pool.held):
                pool.cancel(key, force=False)
        return self.inner.requests(others)

    def cancel(self, keys: Collection[str], force: bool = False) -> None:
        others = []
        for key in keys:
            pool = self._shared.owners.get(key)
            if key in self._to_find:
                self._to_find[key] = True
            elif self._early.pop(key, None):
                self._shared.reports.append(protocol.outcome(key, "unstarted"))
            elif pool and key not in pool.worker_set.workers:
                pool.cancel(key, force)
            else:
                others.append(key)
        self.inner.cancel(others, force)

    def withdraw(self, keys: Collection[str]) -> None:
        others = [key for key in keys if key not in self._shared.owners]
        for key in self._shared.owners.keys() & keys:
            self._shared.owners[key].withdraw(key)
        self.inner.withdraw(others)

    def find(self, keys: Collection[str]) -> None:
        self._to_find.update(dict.fromkeys(keys, False))
        self._step(time.monotonic())

    def _inherit(self, keys: list[str], stored: list[StoredPool], began: float) -> None:
        sought, owners = {key: self._to_find.pop(key) for key in keys}, self._shared.owners
        workers = [key for found in stored for key in found.latest if key not in owners]
        for found in stored:
            pool = next((pool for pool in self._pools if pool.name == found.name), None)
            cpu, memory = found.orders["size"]
            pool = pool or self._add_pool(found.name, found.orders["likeness"], (cpu, memory))
            pool.inherit(found, withdraw=not self.context.read_only)
        self.inner.find(workers + [key for key in keys if key not in owners])
        if cancelling := [key for key, must_cancel in sought.items() if must_cancel]:
            self.cancel(cancelling)
        if self._early and not self._to_find:
            early, self._early = list(self._early.values()), {}
            self.submit(early)

    def poll(self) -> list[Start | Wait | Outcome]:
        reports = self.inner.poll()
        now, shared = time.monotonic(), self._shared
        for report in reports:
            if pool := shared.owners.get(report["key"]):
                self._on_worker_report(pool, pool.worker_set.workers[report["key"]], report, now)
            else:
                shared.reports.append(report)
        self._step(now)
        news, shared.reports = shared.reports, []
        return news

    def _step(self, now: float) -> None:
        io, pools = self._io, self._pools
        if self._to_find and io.reading.is_free(now):
            keys = list(self._to_find)
            work = lambda: list(self._records.stored(keys))  # noqa: E731
            io.reading.call(work, partial(self._inherit, keys))
        if self.context.read_only:
            self._poll_once()
            return
        if not pools:
            return
        if now >= self._scaled + _SCALING_GAP:
            self._scaled = now
            self._scale(now)
            io.write_orders(pools, now)
        for pool in pools:
            io.inspect(pool, now)
            io.feed(pool, self._most, now)
        io.read(pools, now)

    def _poll_once(self) -> None:
        """For `status`: ask about the workers and read the claims, then read the reports, each once."""
        if self.context.loop.busy or self._has_polled or self._to_find:
            return
        if pool := next((pool for pool in self._pools if pool.to_inspect), None):
            self._io.inspect_now(pool, again=False)
            return
        self._has_polled = True
        for pool in self._pools:
            pool.tell_waits(always="it waits for a worker")
        self._io.read_now(self._pools)

    # Workers

    def _on_worker_report(self, pool: Pool, worker: WorkerState, report: Any, now: float) -> None:
        worker.provider_id = report.get("provider_id", worker.provider_id)
        if "status" in report:
            if report["status"] not in ("ok", "cancelled", "unstarted") and worker.ended == NEVER:
                self._tell_of_loss(report.get("message") or report["status"])
            pool.gone(worker, report, now)
        elif "reason" in report:
            worker.waits = report["reason"]
        else:
            worker.heard = min(worker.heard, now)
        self._io.expect_news()

    def _tell_of_loss(self, cause: str) -> None:
        if not self.context.read_only:
            self.callers.tell(f"a worker was lost: {cause}", "a worker was lost")

    def _scale(self, now: float) -> None:
        # A worker gives up its jobs when its lease is over, and the workdir may show it late.
        expired = self._io.looked - self._io.lease - self._file_wait
        for pool in self._pools:
            for worker in pool.worker_set.alive:
                if worker.heard < expired:
                    cause = f"nothing was heard of it for {format_duration(now - worker.heard)}"
                    pool.worker_set.end(worker, "lost", cause, now)
                    pool.recheck_queue(None)
                    self._tell_of_loss(cause)
                    self.inner.cancel([worker.key])
            if pool.worker_set.failure:
                pool.fail_attempts()
            pool.tell_waits()
        self._grow([pool for pool in self._pools if pool.template and pool.worker_set.may_grow])
        ready = [
            self._addressed(self._unsubmitted.pop(key), pool)
            for pool in self._pools
            if self._unsubmitted and pool.written and pool.address
            for key in pool.written["workers"]
            if key in self._unsubmitted
        ]
        if ready:
            self.inner.submit(ready)

    def _addressed(self, worker: Submission, pool: Pool) -> Submission:
        assert pool.address
        place: Any = {"pool": self._records.location(pool.name), "queue": pool.address}
        worker.attempt["pull"] = worker.attempt["pull"] | place
        return worker

    def _grow(self, pools: list[Pool]) -> None:
        if not (pools := [pool for pool in pools if pool.load]):
            return
        # Where there are too few for all pools, those that have a worker keep it.
        pools.sort(key=lambda pool: not pool.worker_set.staying)
        due = dict(zip(pools, allot(self._most, [p.load for p in pools]), strict=True))
        alive = [worker for pool in self._pools for worker in pool.worker_set.alive]
        free, coming_free = self._most - len(alive), sum(worker.is_leaving for worker in alive)
        for pool in reversed(pools):
            has = len(pool.worker_set.staying)
            for number in range(min(due[pool] - has, pool.waiting)):
                if free > 0:
                    free -= 1
                    self._add_worker(pool)
                elif coming_free:
                    coming_free -= 1
                elif not self._make_room(due, is_first=not has + number):
                    break

    def _add_worker(self, pool: Pool) -> None:
        assert pool.template
        # The leading zero keeps it apart from the keys of jobs.
        key = key_of(self._token, f"0{int.from_bytes(os.urandom(5))}")
        named: Any = {"key": key, "folder": self.context.layout.attempt(key)}
        attempt = pool.template.attempt | named
        self._unsubmitted[key] = structs.replace(pool.template, attempt=attempt)
        self._shared.owners[key] = pool
        pool.worker_set.add(key)

    def _make_room(self, due: dict[Pool, int], is_first: bool) -> bool:
        """Dismiss a spare worker. A pool loses its last one only to a pool that has none."""
        for pool in self._pools:
            spare = [w for w in pool.worker_set.staying if w.key not in self._unsubmitted]
            if len(spare) > max(due.get(pool, 0), not is_first):
                worker = min(spare, key=lambda w: (w.heard != NEVER, pool.holds(w)))
                worker.is_leaving = True
                if worker.heard == NEVER:
                    self.inner.cancel([worker.key])
                return True
        return False

    # The end

    def close(self, open_keys: Collection[str] | None) -> None:
        """Dismiss the workers. After a driver's fault, those that have work stay for the next one."""
        if not self.context.read_only:
            self._await_calls()
            for pool in self._pools:
                if not self.context.durable or len(pool.cancelling) == len(pool.sent):
                    self._dismiss(pool)
        super().close(open_keys)

    def _await_calls(self) -> None:
        """Wait for pending writes, as one that came after a pool's removal would be left behind."""
        deadline = time.monotonic() + _PATIENCE_TO_CLOSE
        while self._io.is_busy and time.monotonic() < deadline:
            with contextlib.suppress(BatchyardError):
                self.context.loop.turn(0.05)

    def _dismiss(self, pool: Pool) -> None:
        """Close a pool. Idle workers then leave by themselves, so the provider books a success."""
        alive, pool.is_closed = pool.worker_set.workers.values(), True
        with contextlib.suppress(OSError):
            if self._records.orders(pool.name):
                self._records.write_orders(pool.name, pool.orders())
        # This comes after the orders, so that a worker that is stopped finds its pool closed.
        self.inner.abandon([w.key for w in alive if pool.sent or w.heard == NEVER])
        self._remove_queue(pool.name)
