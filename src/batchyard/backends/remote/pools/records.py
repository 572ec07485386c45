"""The driver's side of a pool's folder, which `runtime.protocol.pools` describes. Calls block."""

from bisect import bisect_left
from collections.abc import Collection, Container, Iterator, Sequence
from typing import Any

from msgspec import Struct, json

from batchyard.runtime.protocol import number_of, token_of
from batchyard.runtime.protocol.pools import (
    CLAIMS,
    ORDERS,
    POOLS,
    REPORTS_PER_FOLDER,
    SENT,
    Claim,
    Orders,
    Report,
    claim_name,
    reports_folder,
)
from batchyard.runtime.protocol.records import Attempt, Outcome

from ..records import Records

_MOST_REPORTS = 1000
"""Reports in one read of one worker's. A driver that has been away for hours catches up in several."""


class AttemptSummary(Struct, gc=False):
    """As much of an attempt as a later driver needs."""

    key: str
    job: str
    cpu: int
    memory: int = 0


class StoredPool(Struct):
    """A pool that an earlier driver left, with attempts that this driver looks for."""

    name: str
    orders: Orders
    tickets: dict[str, list[AttemptSummary]]
    """The attempts that were looked for, by the name of their ticket."""
    latest: dict[str, int]
    """The number of each worker's last report."""


class News(Struct):
    """What one read of a worker's reports found."""

    reports: list[Report]
    is_all: bool
    hidden: set[str]
    """The keys of outcomes whose files do not show yet."""


def sent_name(keys: Collection[str]) -> str:
    """
    >>> sent_name(["run-12", "run-9"])
    'run-9-12'
    """
    numbers = [number_of(key) for key in keys]
    return f"{token_of(next(iter(keys)))}-{min(numbers)}-{max(numbers)}"


def _may_hold(names: Sequence[str], keys: Collection[str]) -> Iterator[str]:
    ordered = sorted((token_of(key), number_of(key)) for key in keys)
    for name in names:
        token, low, high = ["", "", *name.rsplit("-", 2)][-3:]
        if low.isdecimal() and high.isdecimal():
            index = bisect_left(ordered, (token, int(low)))
            if index < len(ordered) and ordered[index] <= (token, int(high)):
                yield name


class PoolRecords(Records):
    """Writes the orders and attempts of pools, and reads their workers' claims and reports."""

    def names(self) -> list[str]:
        return self._workdir.names(POOLS)

    def location(self, pool: str) -> str:
        return f"{self._workdir.location}/{POOLS}/{pool}"

    def write_orders(self, pool: str, orders: Orders, is_new: bool = False) -> None:
        if is_new:  # A claim makes its own folder, but not the one above.
            self._workdir.write(f"{POOLS}/{pool}/{CLAIMS}/here", b"")
        self._workdir.write(f"{POOLS}/{pool}/{ORDERS}", json.encode(orders))

    def orders(self, pool: str) -> Orders | None:
        orders: Orders | None = self._parse(f"{POOLS}/{pool}/{ORDERS}")
        return orders

    def write_sent(self, pool: str, name: str, tickets: Sequence[Sequence[Attempt]]) -> None:
        self._workdir.write(f"{POOLS}/{pool}/{SENT}/{name}", json.Encoder().encode_lines(tickets))

    def remove(self, pool: str) -> None:
        self._workdir.discard(f"{POOLS}/{pool}")

    def _numbers(self, folder: str) -> list[int]:
        return [int(name) for name in self._workdir.names(folder) if name.isdecimal()]

    def tickets(self, pool: str, keys: Collection[str]) -> dict[str, list[AttemptSummary]]:
        """The tickets that hold any of `keys`, each with just those attempts."""
        workdir, folder, sought = self._workdir, f"{POOLS}/{pool}/{SENT}", set(keys)
        names = list(_may_hold(workdir.names(folder), keys)) if keys else []

        def read(name: str) -> list[list[AttemptSummary]]:
            try:
                return json.Decoder(list[AttemptSummary]).decode_lines(
                    workdir.read(f"{folder}/{name}") or b""
                )
            except ValueError:
                return []  # Torn by a power loss, so no worker could read it either.

        return {
            f"{name}/{line}": ours
            for name, lines in zip(names, workdir.each(read, names), strict=True)
            for line, attempts in enumerate(lines)
            if (ours := [attempt for attempt in attempts if attempt.key in sought])
        }

    def stored(self, keys: Collection[str]) -> Iterator[StoredPool]:
        for pool in self.names():
            if (orders := self.orders(pool)) and (tickets := self.tickets(pool, keys)):
                folders = [f"{POOLS}/{pool}/{worker}" for worker in orders["workers"]]
                latest = self._workdir.each(self._latest, folders)
                yield StoredPool(
                    pool, orders, tickets, dict(zip(orders["workers"], latest, strict=True))
                )

    def _latest(self, folder: str) -> int:
        last = max(self._numbers(folder), default=0)
        return max(self._numbers(f"{folder}/{last}"), default=last * REPORTS_PER_FOLDER)

    def claims(
        self, pool: str, tickets: Collection[str], withdraw: Container[str]
    ) -> dict[str, Claim | None]:
        """Claim the tickets in `withdraw`, and return the claims that `tickets` have."""
        workdir, top = self._workdir, f"{POOLS}/{pool}"
        files = list({ticket.partition("/")[0] for ticket in tickets})
        listings = workdir.each(lambda file: workdir.names(f"{top}/{claim_name(file)}"), files)
        there = {f"{f}/{line}" for f, lines in zip(files, listings, strict=True) for line in lines}

        def claim_of(ticket: str) -> Claim | None:
            name = f"{top}/{claim_name(ticket)}"
            if ticket not in there and workdir.claim(name, Claim("").encode()):
                return Claim("")
            return Claim.decode(workdir.read(name) or b"")

        asked = [ticket for ticket in tickets if ticket in there or ticket in withdraw]
        return dict(zip(asked, workdir.each(claim_of, asked), strict=True))

    def news(self, pool: str, worker: str, first: int, wanted: Container[str]) -> News:
        """A worker's reports from number `first` on. The logs of `wanted` are fetched too."""
        reports: list[Report] = []
        while len(reports) < _MOST_REPORTS:
            number = first + len(reports)
            folder = f"{POOLS}/{pool}/{reports_folder(worker, number)}"
            names = [f"{folder}/{n}" for n in range(number, max([-1, *self._numbers(folder)]) + 1)]
            read = self._workdir.each(self._parse, names)
            reports += read[: read.index(None)] if None in read else read
            if first + len(reports) == number or (first + len(reports)) % REPORTS_PER_FOLDER:
                break
        items: Iterator[Any] = (item for report in reports for item in report["news"])
        outcomes = [item for item in items if "status" in item and item["key"] in wanted]
        self._workdir.each(self._shipper.receive, outcomes)
        return News(reports, len(reports) < _MOST_REPORTS, self.hidden(outcomes))

    def hidden(self, outcomes: Collection[Outcome]) -> set[str]:
        return {outcome["key"] for outcome in outcomes if not self._shipper.has_arrived(outcome)}
