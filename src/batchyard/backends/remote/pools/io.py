"""Does the I/O of pools, off the loop: with the workdir, and with their queues."""

import time
from collections.abc import Callable, Collection, Container
from functools import partial
from typing import Any

from batchyard.core.units import parse_duration
from batchyard.runtime.protocol.pools import Claim, Orders
from batchyard.runtime.protocol.records import Attempt

from ..calls import LONGEST_READ_GAP, Callers, grown
from ..provider import Provider, Queue
from .pool import Pool
from .records import News, PoolRecords
from .workers import NEVER, WorkerState


class PoolIO:
    """Writes the pools' orders, fills their queues, and reads their claims and reports.

    Each of these has its own caller, so that a queue that is down does not hold up a cancellation.
    """

    def __init__(
        self,
        provider: Provider,
        callers: Callers,
        queue: Callable[[str], Queue],
        wanted: Container[str],
    ) -> None:
        """`queue` gives a pool's queue by its name. `wanted` are the keys of the open attempts."""
        self.lease = parse_duration(provider.settings.worker_lease)
        self.reading = callers.new("the workdir cannot be read")
        self.looked = -NEVER
        """When the last successful read of the workers' reports began."""
        self._ordering = callers.new("the workdir cannot be written to")
        self._inspecting = callers.new("the workdir cannot be written to")
        self._feeding = callers.new("the workers' queue cannot be reached")
        self._provider, self._queue, self._wanted = provider, queue, wanted
        self._records = PoolRecords(provider)
        self._unwritten: dict[Pool, tuple[str, list[list[Attempt]]]] = {}
        self._last_activity = time.monotonic()

    @property
    def _gap(self) -> float:
        return self._provider.workdir.gap

    @property
    def is_busy(self) -> bool:
        return any(caller.is_busy for caller in (self._ordering, self._inspecting, self._feeding))

    def write_orders(self, pools: Collection[Pool], now: float) -> None:
        # GCS takes one write a second for each name.
        if self._ordering.is_free(now, 2 * self._gap):
            changes = [(p, orders) for p in pools if (orders := p.orders()) != p.written]
            if changes:
                self._ordering.call(partial(self._write, changes), partial(self._ordered, changes))

    def _write(self, changes: list[tuple[Pool, Orders]]) -> None:
        for pool, orders in changes:
            self._records.write_orders(pool.name, orders, is_new=not pool.written)

    def _ordered(self, changes: list[tuple[Pool, Orders]], nothing: object, began: float) -> None:
        self._last_activity = began
        for pool, orders in changes:
            pool.written = orders

    def feed(self, pool: Pool, workers: int, now: float) -> None:
        """Make or fill a pool's queue. Its orders go first, so that a later driver finds it."""
        if not (pool.written and pool.template and self._feeding.is_free(now)):
            return
        queue = self._queue(pool.name)
        if not pool.address:
            lease = min(max(int(self.lease / 4), 10), 600)
            self._feeding.call(partial(queue.create, lease), partial(self._created, pool))
        elif pool.to_put:
            messages = pool.to_put[:]
            self._feeding.call(partial(queue.put, messages), partial(self._put, pool, messages))
        elif pool in self._unwritten or (pool.held and self._pack(pool, workers, now)):
            work = partial(self._records.write_sent, pool.name, *self._unwritten[pool])
            self._feeding.call(work, partial(self._written, pool))

    def _pack(self, pool: Pool, workers: int, now: float) -> bool:
        if packed := pool.pack(workers, 2 * self._gap, now):
            self._unwritten[pool] = packed
        return bool(packed)

    def _created(self, pool: Pool, address: dict[str, Any], began: float) -> None:
        pool.address = address

    def _written(self, pool: Pool, nothing: None, began: float) -> None:
        file, tickets = self._unwritten.pop(pool)
        pool.announce(file, len(tickets))

    def _put(self, pool: Pool, messages: list[str], nothing: None, began: float) -> None:
        del pool.to_put[: len(messages)]
        self._last_activity = time.monotonic()

    def inspect(self, pool: Pool, now: float) -> None:
        if (pool.to_inspect or pool.to_withdraw) and self._inspecting.is_free(now, self._gap):
            self.inspect_now(pool)

    def inspect_now(self, pool: Pool, again: bool = True) -> None:
        """Read the claims of tickets. With `again`, those that stay unclear are read again later."""
        withdraw = pool.to_withdraw & pool.queued.keys()
        names = withdraw | (pool.to_inspect & pool.queued.keys())
        pool.to_inspect, pool.to_withdraw = set(), set()

        def done(claims: dict[str, Claim | None], began: float) -> None:
            self._last_activity = time.monotonic()
            pool.inspected(claims, self.lease, self._last_activity)
            if not again:
                pool.to_inspect.clear()

        def failed(error: Exception) -> None:
            if again:
                pool.to_inspect |= names
                pool.to_withdraw |= withdraw

        self._inspecting.call(
            partial(self._records.claims, pool.name, names, withdraw), done, failed
        )

    def expect_news(self) -> None:
        self._last_activity = time.monotonic()

    def read(self, pools: Collection[Pool], now: float) -> None:
        gap = grown((now - self._last_activity) / 2, self._gap / 2, LONGEST_READ_GAP)
        # On a slow file system, reads take at most half of the time.
        if self.reading.is_free(now, max(gap, self.reading.took)):
            self.read_now(pools)

    def read_now(self, pools: Collection[Pool]) -> None:
        asked = [
            (pool, worker, worker.next)
            for pool in pools
            for worker in pool.worker_set.workers.values()
            if min(worker.heard, worker.ended) != NEVER
        ]
        hidden = [(p, [outcome for outcome, _ in p.hidden.values()]) for p in pools if p.hidden]

        def news_of(question: tuple[Pool, WorkerState, int]) -> News:
            pool, worker, first = question
            return self._records.news(pool.name, worker.key, first, self._wanted)

        def work() -> tuple[list[News], list[set[str]]]:
            news = self._provider.workdir.each(news_of, asked)
            return news, [self._records.hidden(outcomes) for _, outcomes in hidden]

        def done(found: tuple[list[News], list[set[str]]], began: float) -> None:
            now, self.looked = time.monotonic(), began
            for (pool, outcomes), still in zip(hidden, found[1], strict=True):
                pool.shown([outcome["key"] for outcome in outcomes], still, began)
            for (pool, worker, first), news in zip(asked, found[0], strict=True):
                pool.heard(worker, first, news, began, now)
                if any(report["news"] for report in news.reports):
                    self._last_activity = now

        if asked or hidden:
            self.reading.call(work, done)
