"""Writes a worker's reports, many attempts to one. Each of them renews the worker's lease."""

from __future__ import annotations

import json
import time
from functools import partial

from .. import protocol
from ..protocol.pools import ORDERS, reports_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..base.loop import Loop
    from ..base.workdir import Workdir
    from ..protocol.pools import Report
    from ..protocol.records import Attempt, Outcome, Start
    from .host import Host

_RENEWALS_PER_LEASE = 6


class Reporter:
    """The part of a worker that collects its news, and writes them as numbered reports."""

    def __init__(self, loop: Loop, host: Host, pool: Workdir, worker: str, lease: float) -> None:
        self.number = 0
        """The number of the first report that is not yet written."""
        self.renewed = time.monotonic()
        """When the last successful write of a report began."""
        self.error = ""
        self.next: Report = protocol.versioned(took=[], news=[])
        self._loop, self._host, self._pool, self._worker = loop, host, pool, worker
        self._beat = lease / _RENEWALS_PER_LEASE
        self._unconcluded: list[tuple[Attempt, Outcome]] = []
        self._unwritten: tuple[Report, list[tuple[Attempt, Outcome]]] | None = None
        self.is_writing, self._is_due = False, True
        self._tried = float("-inf")
        self._has_worked = False

    def took(self, ticket: str) -> None:
        self.next["took"].append(ticket)
        self._has_worked = True

    def add(self, news: Start | Outcome, prepared: Attempt | None = None) -> None:
        self.next["news"].append(news)
        if prepared:
            self._unconcluded.append((prepared, news))  # type: ignore[arg-type]

    def leaving(self) -> None:
        self.next["is_leaving"] = True
        self._is_due = True

    @property
    def is_behind(self) -> bool:
        return bool(self._unwritten or self._is_due or self.next["news"] or self.next["took"])

    @property
    def due(self) -> float:
        """When the next report can be written."""
        pause = self._pool.gap * (10 if self.error else 1)
        pause = pause if self.is_behind else self._beat
        return float("inf") if self.is_writing else self._tried + pause

    def step(self, now: float) -> None:
        if now < self.due:
            return
        # A report whose write failed may have arrived, so it is written again just as it was.
        if not self._unwritten:
            self._unwritten, self._unconcluded = (self.next, self._unconcluded), []
            self.next, self._is_due = self.next | {"took": [], "news": []}, False
        self.is_writing, self._tried = True, now
        self._loop.offload(partial(self._write, *self._unwritten), self._written, urgent=True)

    def _write(self, report: Report, unconcluded: list[tuple[Attempt, Outcome]]) -> bool:
        """Returns whether it was worth writing."""
        is_bare = not (report["news"] or report["took"])
        if is_bare and report.get("is_leaving") and self._pool_is_closed():
            return False
        while unconcluded:
            self._host.conclude(*unconcluded[-1])
            unconcluded.pop()
        # A file name that is not UTF-8 has no form in JSON.
        text = json.dumps(report, ensure_ascii=False, check_circular=False)
        name = f"{reports_folder(self._worker, self.number)}/{self.number}"
        self._pool.write(name, text.encode(errors="replace"))
        # A worker may start just as the run ends, and its first report come after the removal.
        if is_bare and not self._has_worked and self._pool_is_closed():
            self._pool.discard(self._worker)
        return True

    def _pool_is_closed(self) -> bool:
        """A closed pool is being removed, and a report that is written now would outlast it."""
        orders = self._pool.read(ORDERS)
        return orders is None or bool(json.loads(orders)["is_closed"])

    def _written(self, result: bool | OSError) -> None:
        error = result if isinstance(result, OSError) else None
        self.is_writing, self.error = False, str(error or "")
        if not error:
            self._unwritten, self.renewed = None, self._tried
            self.number += bool(result)
