"""Questions to a journal, with or without a live driver."""

import sqlite3
from typing import Any, Self

from msgspec import json

from batchyard.core.pool import Demand
from batchyard.core.report import Failure, Report, Tally
from batchyard.core.states import State
from batchyard.core.targets import Target

from .database import explaining, open_to_read
from .layout import Layout
from .rows import GraphPart, OpenAttempt, Record, Request, RunRow

_AT_RISK = 600.0
"""Seconds for which a file may be in memory only, after it was written."""
_decode_record = json.Decoder(Record).decode


class JournalReader:
    def __init__(self, layout: Layout, database: sqlite3.Connection | None = None) -> None:
        self.layout = layout
        with explaining(layout.journal):
            self._database = database or open_to_read(layout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._database.close()

    def _rows(self, query: str, *values: object) -> list[Any]:
        with explaining(self.layout.journal):
            return self._database.execute(query, values).fetchall()

    def last_run(self) -> RunRow | None:
        query = (
            "SELECT id, batch, token, host, boot, pid, started, active, ended, tally "
            "FROM runs ORDER BY id DESC LIMIT 1"
        )
        with explaining(self.layout.journal):
            for *row, tally in self._rows(query):
                return RunRow(*row, json.decode(tally, type=Tally))  # type: ignore[call-arg]
        return None

    def jobs(self) -> dict[str, tuple[int, bytes | None]]:
        """Every job that was ever in a run, with its id and its record."""
        with explaining(self.layout.journal):
            rows = self._database.execute("SELECT name, id, record FROM jobs")
            return {name: (number, record) for name, number, record in rows}

    def record(self, stored: bytes | None) -> Record | None:
        try:
            return _decode_record(stored) if stored else None
        except (ValueError, TypeError):
            with explaining(self.layout.journal):
                raise

    def names(self) -> dict[str, int]:
        return dict(self._rows("SELECT name, id FROM jobs"))

    def files(self, boot: str) -> dict[str, tuple[str, str, str]]:
        """Each known file's stamp, its digest, and the digest that we published there."""
        doubtful = self._doubtful_since(boot)
        query = "SELECT path, CASE WHEN seen < ? THEN stamp ELSE '' END, digest, made FROM files"
        with explaining(self.layout.journal):
            rows = self._database.execute(query, (doubtful,))
            return {path: (stamp, digest, made) for path, stamp, digest, made in rows}

    def _doubtful_since(self, boot: str) -> float:
        """After a restart, the stamps of the last minutes may vouch for bytes that were lost."""
        run = self.last_run()
        return run.active - _AT_RISK if run and run.boot != boot else float("inf")

    def function_parts(self, digest: str) -> dict[str, str]:
        rows = self._rows("SELECT parts FROM functions WHERE digest = ?", digest)
        with explaining(self.layout.journal):
            return json.decode(rows[0][0], type=dict[str, str]) if rows else {}

    def open_attempts(self) -> list[OpenAttempt]:
        rows = self._rows("SELECT id, job, run, key, request FROM attempts WHERE status IS NULL")
        with explaining(self.layout.journal):
            return [
                OpenAttempt(number, job, run, key, json.decode(request, type=Request))
                for number, job, run, key, request in rows
            ]

    def target_of(self, attempt: OpenAttempt) -> Target:
        """The attempt's target as it was set then."""
        [(targets,)] = self._rows("SELECT targets FROM runs WHERE id = ?", attempt.run)
        with explaining(self.layout.journal):
            return json.decode(targets, type=dict[str, Target])[attempt.request.target]

    def reports(self, run: int, *, most_failed: int | None = None) -> dict[int, tuple[str, Report]]:
        """The jobs of a run by id, each with its group; or, quickly, only a few that failed."""
        query = (
            "SELECT id, grp, name, state, attempts, why, exit_code, key, reason, message "
            "FROM jobs WHERE run = ?"
        ) + (f" AND state = 'failed' LIMIT {most_failed}" if most_failed else "")
        reports = {}
        for number, group, name, state, *rest, reason, message in self._rows(query, run):
            report = Report(name, State(state), *rest)
            report.failure = Failure(reason, message) if reason else None
            report.waits = "" if reason else message or ""
            reports[number] = (group, report)
        return reports

    def _graph(self, run: int) -> list[GraphPart]:
        rows = self._rows("SELECT part FROM graphs WHERE run = ?", run)
        with explaining(self.layout.journal):
            return [json.decode(part, type=GraphPart) for (part,) in rows]

    def parents(self, run: int) -> dict[int, list[int]]:
        """By id, for the jobs that have any. Only the last run's are kept.

        A placeholder among them has no report.
        """
        parts = self._graph(run)
        ids = {i: id for part in parts for i, id in zip(part.indexes, part.ids, strict=True)}
        return {
            id: [ids[parent] for parent in parents]
            for part in parts
            for id, parents in zip(part.ids, part.parents, strict=True)
            if parents
        }

    def places(self, run: int) -> dict[int, tuple[str, Demand]]:
        """By id, each job's target and what it asks for. Only the last run's are kept."""
        places: dict[int, tuple[str, Demand]] = {}
        for part in self._graph(run):
            placed = part.placed or [0] * len(part.ids)
            places.update(zip(part.ids, map(part.places.__getitem__, placed), strict=True))
        return places

    def last_attempt(self, job: int) -> str | None:
        """The key of the job's latest attempt that got as far as starting."""
        query = (
            "SELECT key FROM attempts WHERE job = ? AND status IS NOT 'unstarted' "
            "ORDER BY id DESC LIMIT 1"
        )
        return next((key for (key,) in self._rows(query, job)), None)
