"""Questions to a journal, with or without a live driver."""

import sqlite3
from array import array
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any, Literal, Self, cast

from msgspec import json

from batchyard.core.arguments import ShownCall
from batchyard.core.pool import Demand
from batchyard.core.report import Failure, Report, Tally
from batchyard.core.states import State
from batchyard.core.targets import Target
from batchyard.storage.remembered import AT_RISK

from .database import explaining, open_to_read
from .layout import Layout
from .rows import AttemptRow, Ending, GraphPart, OpenAttempt, Origin, Record, Request, RunRow

_decode_record = json.Decoder(Record).decode
_decode_targets = json.Decoder(dict[str, Target]).decode
_decode_shown = json.Decoder(ShownCall | None).decode
_REPORT = "name, state, attempts, why, exit_code, key, reason, message"
_FILE = "CASE WHEN seen < ? THEN stamp ELSE '' END, digest, made"
_STARTED = "coalesce(status, '') NOT IN ('unstarted', 'withdrawn')"
_STATES = {state.value: state for state in State}


def _report(
    name: str,
    state: str,
    attempts: int,
    why: str,
    exit_code: int | None,
    key: str,
    reason: str | None,
    message: str | None,
) -> Report:
    report = Report(name, _STATES[state], attempts, why, exit_code, key)
    if reason:
        report.failure = Failure(reason, message or "")
    elif message:
        report.waits = message
    return report


class JournalReader:
    def __init__(
        self, layout: Layout, database: sqlite3.Connection | None = None, is_locked: bool = False
    ) -> None:
        self.layout = layout
        self._copies: dict[str, str] = {}
        with explaining(layout.journal):
            self._database = database or open_to_read(layout, is_locked)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._database.close()

    def _rows(self, query: str, *values: object) -> list[Any]:
        with explaining(self.layout.journal):
            return self._database.execute(query, values).fetchall()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Answers within it agree. On a shared file system it holds up the driver, so be quick."""
        self._rows("BEGIN")
        try:
            yield
        finally:
            self._database.rollback()

    def _runs(self, which: str, *values: object) -> list[RunRow]:
        query = "SELECT id, batch, token, host, boot, pid, started, active, ended, tally FROM runs "
        with explaining(self.layout.journal):
            return [
                RunRow(*row, json.decode(tally, type=Tally))  # type: ignore[call-arg]
                for *row, tally in self._rows(query + which, *values)
            ]

    def runs(self) -> list[RunRow]:
        return self._runs("ORDER BY id")

    def last_run(self) -> RunRow | None:
        return next(iter(self._runs("ORDER BY id DESC LIMIT 1")), None)

    def run_by_id(self, run: int) -> RunRow:
        return self._runs("WHERE id = ?", run)[0]

    def target_names(self) -> dict[int, list[str]]:
        """By run."""
        with explaining(self.layout.journal):
            return {
                run: sorted({each.name for each in _decode_targets(targets).values()})
                for run, targets in self._rows("SELECT id, targets FROM runs")
            }

    def prepare_lookups(self, table: Literal["jobs", "files"]) -> None:
        """Before `encoded_record` or `file`, which may be called for as long as a dry run takes.

        A reader has no lock, and a driver may start meanwhile. So it looks in a copy, which SQLite
        moves to a temporary file once it is large.
        """
        columns, key = ("id, record", "id") if table == "jobs" else ("*", "path")
        if table not in self._copies:
            self._rows(f"CREATE TEMP TABLE copied_{table} AS SELECT {columns} FROM {table}")
            self._rows(f"CREATE INDEX temp.index_of_{table} ON copied_{table} ({key})")
            self._copies[table] = f"copied_{table}"

    def _lookup(self, query: str, *values: object) -> Any:
        """One row or None."""
        try:
            return self._database.execute(query, values).fetchone()
        except sqlite3.DatabaseError:
            with explaining(self.layout.journal):
                raise

    def each_name(self) -> Iterator[tuple[str, int]]:
        """Every job that was ever in a run, with its id."""
        with explaining(self.layout.journal):
            yield from self._database.execute("SELECT name, id FROM jobs")

    def names_of(self, jobs: Iterable[int]) -> dict[int, str]:
        query = "SELECT name FROM jobs WHERE id = ?"
        with self.snapshot():
            return {job: name for job in jobs for (name,) in self._rows(query, job)}

    def encoded_record(self, job: int) -> bytes | None:
        table = self._copies.get("jobs", "jobs")
        row = self._lookup(f"SELECT record FROM {table} WHERE id = ?", job)
        return row[0] if row else None

    def origins_of_records(self) -> "array[int]":
        """By job id. 0 where there is none."""
        origins = array("q")
        with explaining(self.layout.journal):
            for job, stored in self._database.execute("SELECT id, record FROM jobs ORDER BY id"):
                origins.extend(repeat(0, job - len(origins)))
                origins.append(_decode_record(stored).origin if stored else 0)
        return origins

    def record(self, stored: bytes | None) -> Record | None:
        try:
            return _decode_record(stored) if stored else None
        except (ValueError, TypeError):
            with explaining(self.layout.journal):
                raise

    def latest_records(self, group: str, most: int) -> dict[str, Record]:
        """Those of a group's newest jobs that have succeeded, by name."""
        query = "SELECT name, record FROM jobs WHERE grp = ? AND record NOT NULL ORDER BY id DESC"
        rows = self._rows(f"{query} LIMIT ?", group, most)
        return {name: record for name, stored in rows if (record := self.record(stored))}

    def names(self) -> dict[str, int]:
        return dict(self.each_name())

    def files(self, boot: str, most: int = -1) -> dict[str, tuple[str, str, str]]:
        """Each known file's stamp, its digest, and the digest that we published there."""
        query = f"SELECT path, {_FILE} FROM files LIMIT ?"
        with explaining(self.layout.journal):
            rows = self._database.execute(query, (self.doubtful_since(boot), most))
            return {path: (stamp, digest, made) for path, stamp, digest, made in rows}

    def file(self, path: str, doubtful: float) -> tuple[str, str, str] | None:
        """One of `files`, given the time from `doubtful_since`."""
        query = f"SELECT {_FILE} FROM {self._copies.get('files', 'files')} WHERE path = ?"
        try:
            return cast("tuple[str, str, str] | None", self._lookup(query, doubtful, path))
        except UnicodeEncodeError:
            return None  # SQLite cannot hold such a path.

    def doubtful_since(self, boot: str) -> float:
        """After a restart, the stamps of the last minutes may vouch for bytes that were lost."""
        run = self.last_run()
        return run.active - AT_RISK if run and run.boot != boot else float("inf")

    def function_parts(self, digest: str) -> dict[str, str]:
        rows = self._rows("SELECT parts FROM functions WHERE digest = ?", digest)
        with explaining(self.layout.journal):
            return json.decode(rows[0][0], type=dict[str, str]) if rows else {}

    def origins(self) -> dict[int, tuple[int, Origin]]:
        """All, by id, each with the id of its job. The earliest is first."""
        decode = json.Decoder(Origin).decode
        with explaining(self.layout.journal):
            rows = self._rows("SELECT id, job, origin FROM origins ORDER BY id")
            return {number: (job, decode(origin)) for number, job, origin in rows}

    def origin(self, number: int) -> tuple[int, Origin]:
        """The id of its job, and the origin."""
        [(job, origin)] = self._rows("SELECT job, origin FROM origins WHERE id = ?", number)
        with explaining(self.layout.journal):
            return job, json.decode(origin, type=Origin)

    def script(self, digest: str) -> str:
        rows = self._rows("SELECT script FROM scripts WHERE digest = ?", digest)
        return rows[0][0] if rows else ""

    def last_runs(self) -> dict[int, int]:
        """By job id: the last run that the job was in."""
        return dict(self._rows("SELECT id, run FROM jobs"))

    def earlier_result(self, job: int, fingerprint: str) -> Record | None:
        query = "SELECT record FROM results WHERE job = ? AND fingerprint = ?"
        rows = self._rows(query, job, fingerprint)
        return self.record(rows[0][0]) if rows else None

    def has_earlier_results(self) -> bool:
        return bool(self._rows("SELECT 1 FROM results LIMIT 1"))

    def earlier_results(self, job: int) -> list[Record]:
        rows = self._rows("SELECT record FROM results WHERE job = ?", job)
        return [record for (stored,) in rows if (record := self.record(stored))]

    def replicates(self, key: str) -> dict[int, int]:
        """By job id: its number among the batch's jobs that have had this key in the store."""
        return dict(self._rows("SELECT job, number FROM replicates WHERE key = ?", key))

    def glob_matches(self, pattern: str) -> list[str]:
        """What a batch file's glob matched when it was last run."""
        rows = self._rows("SELECT paths FROM globs WHERE pattern = ?", pattern)
        with explaining(self.layout.journal):
            return json.decode(rows[0][0], type=list[str]) if rows else []

    def open_attempts(self) -> list[OpenAttempt]:
        rows = self._rows("SELECT id, job, run, key, request FROM attempts WHERE status IS NULL")
        with explaining(self.layout.journal):
            return [
                OpenAttempt(number, job, run, key, json.decode(request, type=Request))
                for number, job, run, key, request in rows
            ]

    def provider_ids(self, run: int) -> dict[int, str]:
        """By job, the provider's id for the attempt that its report in this run names."""
        [(targets,)] = self._rows("SELECT targets FROM runs WHERE id = ?", run)
        query = (
            "SELECT job, request FROM attempts JOIN jobs ON jobs.id = job "
            "WHERE jobs.run = ? AND attempts.key = jobs.key"
        )
        with explaining(self.layout.journal):
            if all(target.backend == "local" for target in _decode_targets(targets).values()):
                return {}
            decode = json.Decoder(Request).decode
            return {job: decode(request).provider_id for job, request in self._rows(query, run)}

    def target_of(self, attempt: OpenAttempt) -> Target:
        """The attempt's target as it was set then."""
        [(targets,)] = self._rows("SELECT targets FROM runs WHERE id = ?", attempt.run)
        with explaining(self.layout.journal):
            return _decode_targets(targets)[attempt.request.target]

    def reports(self, run: int, *, most_failed: int | None = None) -> dict[int, tuple[str, Report]]:
        """The jobs of a run by id, each with its group; or, quickly, only a few that failed."""
        only = f" AND state = 'failed' LIMIT {most_failed}" if most_failed else ""
        rows = self._rows(f"SELECT id, grp, {_REPORT} FROM jobs WHERE run = ?{only}", run)
        return {row[0]: (row[1], _report(*row[2:])) for row in rows}

    def job(self, job: int) -> tuple[int, Report, Record | None]:
        """The last run that it was in, what became of it there, and its last success."""
        query = f"SELECT run, record, {_REPORT} FROM jobs WHERE id = ?"
        [(run, record, *report)] = self._rows(query, job)
        return run, _report(*report), self.record(record)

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

    def every_report(self) -> dict[int, tuple[Report, Record | None]]:
        """By id: what became of each job in its last run, and its last success."""
        rows = self._rows(f"SELECT id, record, {_REPORT} FROM jobs")
        return {id: (_report(*report), self.record(stored)) for id, stored, *report in rows}

    def listed_jobs(self) -> dict[int, tuple[int, ShownCall | None]]:
        """By id, the index and the arguments of each job since the last whole run began."""
        listed: dict[int, tuple[int, ShownCall | None]] = {}
        with explaining(self.layout.journal):
            for (stored,) in self._rows("SELECT part FROM graphs ORDER BY run"):
                part = json.decode(stored, type=GraphPart)
                calls = map(_decode_shown, part.shown) if part.shown else [None] * len(part.ids)
                listed.update(zip(part.ids, zip(part.indexes, calls, strict=True), strict=True))
        return listed

    def shown_calls(self, run: int, jobs: Container[int]) -> dict[int, ShownCall]:
        """By id, the arguments of the Python jobs among `jobs`, if the run's graph is kept."""
        with explaining(self.layout.journal):
            return {
                id: call
                for part in self._graph(run)
                for id, shown in zip(part.ids, part.shown, strict=False)
                if id in jobs and (call := _decode_shown(shown))
            }

    def last_keys(self) -> dict[int, str]:
        """By job id: the key of the last of its `attempts_of`."""
        return dict(self._rows(f"SELECT job, key FROM attempts WHERE {_STARTED} ORDER BY id"))

    def attempts_of(self, job: int) -> list[AttemptRow]:
        """Oldest first, without those that were given back before they could start."""
        query = (
            "SELECT id, run, key, request, submitted, status, ending FROM attempts WHERE job = ? "
            f"AND {_STARTED} ORDER BY id"
        )
        attempts = []
        with explaining(self.layout.journal):
            for id, run, key, request, submitted, status, ending in self._rows(query, job):
                asked = json.decode(request, type=Request)
                ended = json.decode(ending, type=Ending) if ending else None
                attempts.append(AttemptRow(id, job, run, key, asked, submitted, status, ended))
        return attempts
