"""The jobs that a journal holds, with their arguments and results, and the table of them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from batchyard.core.arguments import ShownCall
from batchyard.core.errors import InvalidInput, nearest
from batchyard.core.report import UNPUBLISHED, Report
from batchyard.core.spec import matcher
from batchyard.core.states import DONE
from batchyard.journal.layout import Layout
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import Record

from .present import driver_token, is_driven

Row = dict[str, Any]
COLUMNS = ("name", "state", "arguments", "result", "time")
_MOST_FIELDS = 200
"""An argument whose fields have more names than this among all jobs is data, and not a config."""


class Entry(Struct, gc=False):
    """One job, as its last run left it."""

    report: Report
    shown: ShownCall | None
    record: Record | None = None
    """Only if it is the job's present success."""
    is_current: bool = True
    """Whether it was in the last run of the whole batch, or in a run with `only` since."""


def entries_of(layout: Layout) -> list[Entry]:
    """Earlier runs' jobs, then the current ones in the order in which they were added."""
    token = driver_token(layout)
    with JournalReader(layout) as journal:
        with journal.snapshot():
            last, attempts = journal.last_run(), journal.open_attempts()
            jobs, listed = journal.every_report(), journal.listed_jobs()
        news: Mapping[str, Any] = {}
        if last and attempts:
            from batchyard.driver.inherited import bring_up_to_date

            reports = {job: ("", report) for job, (report, _) in jobs.items()}
            news = bring_up_to_date(journal, reports, attempts, is_driven(last, token))
    entries = []
    for job in sorted(jobs, key=lambda job: (listed[job][0] if job in listed else -1, job)):
        report, record = jobs[job]
        if report.why == UNPUBLISHED:  # It ended with no driver, so its record is an older one.
            outcome, record = news.get(report.key, {}), None
            report.result, report.seconds = outcome.get("result"), outcome.get("seconds")
        elif report.state not in DONE:
            record = None
        elif record:
            report.result, report.seconds = record.result, record.seconds
            report.is_accepted = record.accepted
        shown = listed[job][1] if job in listed else record and record.shown
        entries.append(Entry(report, shown or None, record, job in listed or not listed))
    return entries


def matching(entries: Sequence[Entry], patterns: Sequence[str]) -> list[Entry]:
    """All of them, if there is no pattern. One that matches nothing is refused."""
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InvalidInput(f"a pattern must be text, not {pattern!r:.60}")
        names = [entry.report.name for entry in entries]
        if not any(map(matcher([pattern]), names)):
            known = [*names[:2000], *(name.partition("/")[0] for name in names[:2000])]
            raise InvalidInput(f'"{pattern}" matches no job{nearest(pattern, known)}')
    is_match = matcher(patterns)
    return [entry for entry in entries if not patterns or is_match(entry.report.name)]


def table_of(entries: Iterable[Entry], result_of: Callable[[Report], object]) -> list[Row]:
    """A row for each job: `COLUMNS`, then `arguments.NAME` for each argument and each field."""
    rows = []
    for entry in entries:
        report, shown = entry.report, entry.shown
        state = report.state
        is_done = state in DONE
        result = result_of(report) if is_done and report.result else None
        cells = (
            report.name,
            state.value,
            str(shown or ""),
            result,
            report.seconds if is_done else None,
        )
        row: Row = dict(zip(COLUMNS, cells, strict=True))
        for name, cell in shown.arguments.items() if shown else ():
            row[f"arguments.{name}"] = cell[0] if isinstance(cell, tuple) else cell
        rows.append(row)
    return _without_fields_of_data(rows)


def _without_fields_of_data(rows: list[Row]) -> list[Row]:
    """Dicts whose keys differ from job to job would make a table as wide as it is long."""
    fields: dict[str, list[str]] = {}
    for column in set().union(*rows):
        if column.count(".") > 1:
            fields.setdefault(column.split(".")[1], []).append(column)
    data = {column for some in fields.values() if len(some) > _MOST_FIELDS for column in some}
    return [{k: v for k, v in row.items() if k not in data} for row in rows] if data else rows


def log_of(layout: Layout, report: Report, stream: str) -> str:
    """What a job's last attempt printed."""
    try:
        path = f"{layout.attempt(report.key)}/{stream}" if report.key else os.devnull
        with open(path, encoding="utf-8", errors="replace", newline="") as log:
            return log.read()
    except FileNotFoundError:
        return ""
