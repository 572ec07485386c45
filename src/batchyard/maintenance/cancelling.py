"""Ends all that a batch has running, by way of its driver or without one."""

import contextlib
import os
import time
from typing import Any

from batchyard.core.errors import BatchBusy, BatchyardError
from batchyard.core.report import UNPUBLISHED, UNSETTLED
from batchyard.core.states import State
from batchyard.driver.inherited import found_on_targets, news_of, tally_of
from batchyard.journal.layout import Layout
from batchyard.journal.lock import live_owner
from batchyard.journal.sharing import user_name
from batchyard.journal.writer import Journal
from batchyard.runtime.base.files import write_whole
from batchyard.runtime.base.loop import Loop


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
    news = news_of(journal, foreign)
    going_on = [attempt for attempt in foreign if "status" not in news.get(attempt.key, {})]
    outcomes: dict[str, Any] = {}
    loop = Loop()
    with found_on_targets(journal, attempts, loop, read_only=False) as found:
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
