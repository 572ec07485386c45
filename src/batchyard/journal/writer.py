"""Writes a journal. Changes are gathered, and one commit makes them all durable."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import json

from batchyard.core.errors import BatchyardError, explained
from batchyard.core.report import Report, Tally
from batchyard.core.targets import Target
from batchyard.runtime.base.files import write_whole

from . import workdir
from .database import explaining, in_memory, open_to_write
from .layout import Layout, make_state_folder
from .lock import Lock, boot_id
from .reader import JournalReader
from .rows import Ending, GraphPart, Origin, Record, Request
from .sharing import creating_for_group, group_of

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Outcome

_encode = json.Encoder().encode
_PUT_JOB = """
INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
    run = excluded.run, grp = excluded.grp, state = excluded.state, attempts = excluded.attempts,
    why = excluded.why, exit_code = excluded.exit_code, key = excluded.key,
    reason = excluded.reason, message = excluded.message,
    record = coalesce(excluded.record, record)
"""


class Journal(JournalReader):
    """Making one takes the batch's lock. A journal that is not `durable` is kept in memory."""

    def __init__(
        self, layout: Layout, batch: str, durable: bool = True, lock: Lock | None = None
    ) -> None:
        """A caller that gives its own `lock` also releases that."""
        self.token = os.urandom(4).hex()
        self.run = 0
        self.durable = durable
        self._batch = batch
        self._transaction = threading.Lock()
        """Held to begin or end one, as other threads look up files."""
        self._last_job = self._last_attempt = 0
        with contextlib.ExitStack() as stack:
            try:
                make_state_folder(layout.state)
                stack.enter_context(creating_for_group(layout.state))
                workdir.make(layout)
                self.lock = lock or Lock(layout.lock, f'batch "{batch}"', self.token)
                if not lock:
                    stack.callback(self.lock.release)
                with explaining(layout.journal):
                    sharing = self.lock.sharing
                    database = open_to_write(layout.journal, sharing) if durable else in_memory()
            except OSError as error:
                raise BatchyardError(f"cannot keep a journal: {explained(error)}") from None
            super().__init__(layout, database)
            self._last_job, self._last_attempt = self._rows(
                "SELECT (SELECT coalesce(max(id), 0) FROM jobs), coalesce(max(id), 0) FROM attempts"
            )[0]
            self._last_origin: int = self._rows("SELECT coalesce(max(id), 0) FROM origins")[0][0]
            self._held = stack.pop_all()
        self._jobs: dict[int, tuple[str, Report]] = {}
        self._records: dict[int, bytes] = {}
        self._opened: list[tuple[Any, ...]] = []
        self._closed: list[tuple[str, bytes, int]] = []
        self._statements: list[tuple[str, tuple[Any, ...]]] = []
        self._origins: list[tuple[int, int, bytes]] = []
        self._renamed: dict[int, int] = {}
        self._functions: set[str] = set()
        self._scripts: set[str] = set()
        self._targets: dict[str, Target] = {}

    def __exit__(self, *exception: object) -> None:
        with self._held:
            self._database.close()

    def prepare_lookups(self, table: str) -> None:
        """Nobody else writes, so no copy is needed."""

    def _lookup(self, query: str, *values: object) -> Any:
        with self._transaction:
            # It lasts until the next commit. On a shared file system, each costs calls for locks.
            if not self._database.in_transaction:
                self._rows("BEGIN")
            return super()._lookup(query, *values)

    def begin_run(self, is_whole: bool = True) -> None:
        """A run of only some jobs keeps the graphs back to the last whole run."""
        now, last = time.time(), self.last_run()
        self.run = last.id + 1 if last else 1
        if group_of(self.layout.state) is not None:
            write_whole(f"{self.layout.owners}/{self.token}", b"")
        if (doubtful := self.doubtful_since(boot_id())) < float("inf"):
            self._statements.append(("UPDATE files SET stamp = '' WHERE seen >= ?", (doubtful,)))
        row = (self.run, self._batch, self.token, os.uname().nodename, boot_id(), os.getpid())
        insert = "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, ?, ?)"
        self._statements.append((insert, (*row, now, now, _encode(Tally()), b"{}")))
        if is_whole:
            self._statements.append(("DELETE FROM graphs", ()))

    def put_graph(self, part: GraphPart) -> None:
        self._statements.append(("INSERT INTO graphs VALUES (?, ?)", (self.run, _encode(part))))

    def put_tally(self, tally: Tally, ended: bool = False, active: float | None = None) -> None:
        now = time.time()
        update = "UPDATE runs SET active = ?, ended = ?, tally = ? WHERE id = ?"
        self._statements.append(
            (update, (active or now, now if ended else None, _encode(tally), self.run))
        )

    def put_target(self, name: str, target: Target) -> None:
        if name not in self._targets:
            self._targets[name] = target
            update = "UPDATE runs SET targets = ? WHERE id = ?"
            self._statements.append((update, (_encode(self._targets), self.run)))

    def put_function(self, digest: str, parts: Mapping[str, str]) -> None:
        if digest not in self._functions and self.durable:
            self._functions.add(digest)
            insert = "INSERT OR IGNORE INTO functions VALUES (?, ?)"
            self._statements.append((insert, (digest, _encode(parts))))

    def put_origin(self, job: int, origin: Origin, script: str) -> int:
        """Returns its id. `script` is the text of `origin.script`."""
        if script and origin.script not in self._scripts:
            self._scripts.add(origin.script)
            insert = "INSERT OR IGNORE INTO scripts VALUES (?, ?)"
            self._statements.append((insert, (origin.script, script)))
        self._last_origin += 1
        self._origins.append((self._last_origin, job, _encode(origin)))
        return self._last_origin

    def put_earlier_result(self, job: int, fingerprint: str, record: Record) -> None:
        insert = "INSERT OR REPLACE INTO results VALUES (?, ?, ?)"
        self._statements.append((insert, (job, fingerprint, _encode(record))))

    def drop_earlier_results(self, job: int | None = None) -> None:
        """Those of one job, or of all."""
        which = ("", ()) if job is None else (" WHERE job = ?", (job,))
        self._statements.append((f"DELETE FROM results{which[0]}", which[1]))

    def put_replicate(self, key: str, job: int, number: int) -> None:
        insert = "INSERT OR REPLACE INTO replicates VALUES (?, ?, ?)"
        self._statements.append((insert, (key, job, number)))

    def put_glob(self, pattern: str, paths: Sequence[str]) -> None:
        insert = "INSERT OR REPLACE INTO globs VALUES (?, ?)"
        self._statements.append((insert, (pattern, _encode(paths))))

    def hand_over(self, old: int, new: int) -> None:
        """Give all the history of a job to the one that it was renamed to, and forget the old."""
        self._renamed[old] = new
        self._statements.append(("DELETE FROM jobs WHERE id = ?", (old,)))

    def new_job(self) -> int:
        self._last_job += 1
        return self._last_job

    def put_job(self, job: int, group: str, report: Report) -> None:
        """The report is written as it stands at the next commit."""
        if self.durable:
            self._jobs[job] = (group, report)

    def put_record(self, job: int, record: Record) -> None:
        """It is written with the job's report, which must be put too."""
        if self.durable:
            self._records[job] = _encode(record)

    def stored_record(self, job: int) -> bytes | None:
        """The job's record as it stands now, committed or not."""
        if job in self._records:
            return self._records[job]
        return next((r for (r,) in self._rows("SELECT record FROM jobs WHERE id = ?", job)), None)

    def replace_record(self, job: int, record: Record) -> None:
        """For a job that is not being written. Its record must have been committed."""
        self._statements.append(("UPDATE jobs SET record = ? WHERE id = ?", (_encode(record), job)))

    def open_attempt(self, job: int, key: str, request: Request) -> int:
        self._last_attempt += 1
        if self.durable:
            row = (self._last_attempt, job, self.run, key, time.time(), _encode(request))
            self._opened.append(row)
        return self._last_attempt

    def replace_request(self, attempt: int, request: Request) -> None:
        """The attempt must have been committed."""
        if self.durable:
            update = "UPDATE attempts SET request = ? WHERE id = ?"
            self._statements.append((update, (_encode(request), attempt)))

    def close_attempt(self, attempt: int, status: str, outcome: "Outcome") -> None:
        if self.durable:
            ending = Ending(
                outcome.get("started"),
                outcome.get("seconds"),
                outcome.get("cpu_seconds"),
                outcome.get("peak_memory"),
                outcome.get("exit_code"),
                outcome.get("message", "").encode(errors="backslashreplace").decode() or None,
            )
            self._closed.append((status, _encode(ending), attempt))

    @property
    def is_behind(self) -> bool:
        return bool(self._jobs or self._closed or self._statements)

    def _job_rows(self) -> Iterable[tuple[Any, ...]]:
        run, record = self.run, self._records.pop
        for job, (group, r) in self._jobs.items():
            reason, message = (r.failure.reason, r.failure.message) if r.failure else (None, None)
            if r.waits:
                reason, message = None, r.waits
            yield (job, r.name, run, group, r.state._value_, r.attempts, r.why, r.exit_code, r.key, reason, message, record(job, None))  # fmt: skip # noqa: E501

    def _write_renames(self) -> None:
        """In one pass over each table, as they have no index by job."""
        self._database.create_function("renamed", 1, self._renamed.get)
        for table in ("attempts", "origins", "results", "replicates"):
            update = f"UPDATE OR REPLACE {table} SET job = renamed(job) WHERE renamed(job) NOT NULL"
            self._database.execute(update)

    def commit(self, files: Iterable[tuple[str, str, str, str, float]] = ()) -> None:
        """Write all that was put, and what is newly known of `files`."""
        self.lock.check()
        with self._transaction:
            self._write(files)
        self._statements, self._jobs, self._opened, self._closed = [], {}, [], []
        self._origins, self._renamed = [], {}

    def _write(self, files: Iterable[tuple[str, str, str, str, float]]) -> None:
        database = self._database
        try:
            if database.in_transaction:
                # A transaction that began as a read would not wait for the right to write.
                database.execute("COMMIT")
            database.execute("BEGIN")
            for statement, values in self._statements:
                database.execute(statement, values)
            if self._renamed:
                self._write_renames()
            if self._jobs:
                database.executemany(_PUT_JOB, self._job_rows())
            if self._origins:
                database.executemany("INSERT INTO origins VALUES (?, ?, ?)", self._origins)
            if self._opened:
                insert = "INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, NULL, NULL)"
                database.executemany(insert, self._opened)
            if self._closed:
                update = "UPDATE attempts SET status = ?, ending = ? WHERE id = ?"
                database.executemany(update, self._closed)
            if files:
                database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?)", files)
            database.execute("COMMIT")
        except Exception:
            with explaining(self.layout.journal):
                raise
