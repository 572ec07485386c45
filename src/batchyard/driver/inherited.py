"""Asks the targets about attempts that an earlier driver left open."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from batchyard.backends.base import Backend, Context
from batchyard.core.errors import BatchyardError
from batchyard.core.report import UNPUBLISHED, Report, Tally
from batchyard.core.states import State
from batchyard.core.targets import Target
from batchyard.core.text import printable
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import OpenAttempt
from batchyard.runtime.base.loop import Loop

from .plan.destinations import Destinations
from .state import failure_of

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Outcome


def _tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


@contextlib.contextmanager
def found_on_targets(
    journal: JournalReader, attempts: Sequence[OpenAttempt], loop: Loop, read_only: bool
) -> Iterator[dict[Backend, list[str]]]:
    """The back ends of `attempts`, each already looking for its keys."""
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


def news_of(journal: JournalReader, attempts: Sequence[OpenAttempt]) -> dict[str, Any]:
    """By key, the latest report that a back end has of each attempt."""
    loop = Loop()
    with found_on_targets(journal, attempts, loop, read_only=True) as found:
        reports = [report for backend in found for report in backend.poll()]
        while loop.busy:
            loop.turn(1)
            reports += [report for backend in found for report in backend.poll()]
    news: dict[str, Any] = {report["key"]: report for report in reports}
    for attempt in attempts:
        if not attempt.request.fingerprint and "status" in news.get(attempt.key, ()):
            news[attempt.key]["status"] = "unstarted"  # It only hashed files.
    return news


def finished_work(journal: JournalReader, attempts: Sequence[OpenAttempt]) -> "list[Outcome]":
    """The outcomes of those `attempts` that have succeeded, and wait for a run to publish them."""
    try:
        news = news_of(journal, attempts)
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
    news = {} if has_driver else news_of(journal, attempts)
    for attempt in attempts:
        report = reports[attempt.job][1]
        if report.state is State.WAITING:
            report.state = State.QUEUED
            report.attempts += 1
            report.why = attempt.request.why
        request = attempt.request
        request.provider_id = news.get(attempt.key, {}).get("provider_id", request.provider_id)
        report.provider_id = request.provider_id
        if report.state in (State.QUEUED, State.RUNNING) and attempt.key in news:
            if "reason" in news[attempt.key]:
                report.state, report.waits = State.QUEUED, news[attempt.key]["reason"]
            else:
                report.key = attempt.key
                _apply(report, news[attempt.key])
    return news


def _apply(report: Report, news: "Outcome") -> None:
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
