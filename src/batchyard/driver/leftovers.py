"""Looks at, or ends, the attempts of a batch that has no driver."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from batchyard.backends.base import Backend, Context
from batchyard.core.errors import BatchBusy, BatchyardError
from batchyard.core.report import UNPUBLISHED, UNSETTLED, Report, Tally
from batchyard.core.states import State
from batchyard.core.targets import Target
from batchyard.core.text import printable
from batchyard.journal.layout import Layout
from batchyard.journal.lock import live_owner
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import OpenAttempt
from batchyard.journal.sharing import user_name
from batchyard.journal.writer import Journal
from batchyard.runtime.files import write_whole
from batchyard.runtime.loop import Loop

from .destinations import Destinations
from .ledger import failure_of

if TYPE_CHECKING:
    from batchyard.runtime.formats import Outcome


def _tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


@contextlib.contextmanager
def _found(
    journal: JournalReader, attempts: Sequence[OpenAttempt], loop: Loop, read_only: bool
) -> Iterator[dict[Backend, list[str]]]:
    context = Context(journal.layout, loop, read_only=read_only, tell=_tell)
    destinations = Destinations(lambda name: Target(name, name), context)
    found: dict[Backend, list[str]] = {}
    try:
        for attempt in attempts:
            backend = destinations.of(journal.target_of(attempt)).backend
            found.setdefault(backend, []).append(attempt.key)
        for backend, keys in found.items():
            backend.find(keys)
        yield found
    finally:
        for backend in found:
            backend.close(None)
        loop.close()


def _news(journal: JournalReader, attempts: Sequence[OpenAttempt]) -> dict[str, Any]:
    loop = Loop()
    with _found(journal, attempts, loop, read_only=True) as found:
        reports = [report for backend in found for report in backend.poll()]
        while loop.busy:
            loop.turn(1)
            reports += [report for backend in found for report in backend.poll()]
    return {report["key"]: report for report in reports}


def finished_work(journal: JournalReader, attempts: Sequence[OpenAttempt]) -> "list[Outcome]":
    """Of those that are known to have succeeded. They stay open until a run publishes them."""
    try:
        news = _news(journal, attempts)
    except (BatchyardError, OSError):
        return []
    found = (news.get(attempt.key, {}) for attempt in attempts)
    return [outcome for outcome in found if outcome.get("status") == "ok"]


def bring_up_to_date(
    journal: JournalReader,
    reports: Mapping[int, tuple[str, Report]],
    attempts: Sequence[OpenAttempt],
    has_driver: bool,
) -> dict[str, Any]:
    """Let `reports` show the open `attempts`. Returns what their targets said, by key."""
    attempts = [attempt for attempt in attempts if attempt.job in reports]
    news = {} if has_driver else _news(journal, attempts)
    for attempt in attempts:
        report = reports[attempt.job][1]
        if report.state is State.WAITING:
            report.state = State.QUEUED
            report.attempts += 1
            report.why = attempt.request.why
        if report.state in (State.QUEUED, State.RUNNING) and attempt.key in news:
            if "reason" in news[attempt.key]:
                report.state, report.waits = State.QUEUED, news[attempt.key]["reason"]
            else:
                report.key = attempt.key
                _hear(report, news[attempt.key])
    return news


def _hear(report: Report, news: "Outcome") -> None:
    status = news.get("status")
    if status is None:
        report.state = State.RUNNING
    elif status == "unstarted":
        report.state, report.attempts = State.WAITING, report.attempts - 1
    elif status == "ok":
        report.state, report.exit_code, report.failure = State.SUCCEEDED, 0, None
        report.why = UNPUBLISHED
    else:
        report.state, report.exit_code = State.FAILED, news.get("exit_code")
        report.failure = failure_of(news, "")


def tally_of(reports: Sequence[tuple[str, Report]]) -> Tally:
    tally = Tally()
    for group, report in reports:
        tally.move(group, None, report.state)
    return tally


def cancel_batch(layout: Layout, batch: str) -> tuple[bool, int]:
    """End all that a batch has running, and wait until it is gone.

    Returns whether it had a driver, and how many attempts were ended without one.
    """
    had_driver = False
    while True:
        while owner := live_owner(layout.lock):
            _require_own(layout, batch, owner.token)
            had_driver = True
            write_whole(layout.cancel_request, owner.token.encode())
            time.sleep(0.05)
        with contextlib.suppress(BatchBusy), Journal(layout, batch) as journal:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(layout.cancel_request)
            return had_driver, _cancel_leftovers(journal)


def _require_own(layout: Layout, batch: str, key: str) -> None:
    if not layout.may_cancel(key):
        owner = user_name(layout.owner_of(key))
        raise BatchyardError(
            f'batch "{batch}" has jobs of {owner}, and only {owner} can cancel those'
        )


def _cancel_leftovers(journal: Journal) -> int:
    run, attempts = journal.last_run(), journal.open_attempts()
    if run is None or (run.ended and not attempts):
        return 0
    layout, left = journal.layout, attempts
    attempts = [attempt for attempt in left if layout.may_cancel(attempt.key)]
    foreign = [attempt for attempt in left if not layout.may_cancel(attempt.key)]
    news = _news(journal, foreign)
    going_on = [attempt for attempt in foreign if "status" not in news.get(attempt.key, {})]
    outcomes: dict[str, Any] = {}
    loop = Loop()
    with _found(journal, attempts, loop, read_only=False) as found:
        for backend, keys in found.items():
            backend.cancel(keys)
        while len(outcomes) < len(attempts):
            loop.turn(0.02)
            outcomes |= {r["key"]: r for backend in found for r in backend.poll() if "status" in r}
    if going_on:
        _require_own(layout, run.batch, going_on[0].key)
    attempts, outcomes = left, news | outcomes
    # Finished work stays open, for the next run to collect.
    ended = [attempt for attempt in attempts if outcomes[attempt.key]["status"] != "ok"]
    for attempt in ended:
        journal.close_attempt(attempt.id, outcomes[attempt.key]["status"], outcomes[attempt.key])
    finished = {attempt.job for attempt in attempts} - {attempt.job for attempt in ended}
    journal.run = run.id
    reports = journal.reports(run.id)
    for job, (group, report) in reports.items():
        if report.state in UNSETTLED:
            report.state = State.SUCCEEDED if job in finished else State.CANCELLED
            if job in finished:
                report.why = UNPUBLISHED
            journal.put_job(job, group, report)
    journal.put_tally(tally_of(list(reports.values())), ended=True, active=run.active)
    journal.commit()
    return sum(outcomes[attempt.key]["status"] == "cancelled" for attempt in ended)
