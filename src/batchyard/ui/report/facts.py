"""What a report says of a batch's last run, read from its journal. It knows no HTML."""

import time
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from batchyard.core.report import OTHER_GROUPS, UNSETTLED, Group, Report
from batchyard.core.states import State
from batchyard.driver.inherited import bring_up_to_date
from batchyard.journal.history import History, PastAttempt
from batchyard.journal.layout import Layout
from batchyard.journal.lock import live_owner
from batchyard.journal.rows import Ending

_MOST_GROUPS = 40
UNMEASURED = Ending(None, None, None, None, None, None)


class JobFacts(Struct, gc=False):
    number: int
    """Its place among `Facts.jobs`."""
    group: str
    report: Report
    parents: Sequence[int] = ()
    attempt: PastAttempt | None = None
    """The one behind its state. For a reused job, that is from an earlier run."""
    depth: int = 0
    arguments: str = ""

    @property
    def ending(self) -> Ending:
        return (self.attempt and self.attempt.ending) or UNMEASURED


def queue_seconds(attempt: PastAttempt | None) -> float | None:
    """The two times may come from different clocks."""
    if attempt is None or attempt.ending is None or attempt.ending.started is None:
        return None
    return max(attempt.ending.started - attempt.submitted, 0.0)


class Facts:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        with History(layout) as history, history.snapshot():
            run = history.last_run()
            assert run
            owner = live_owner(layout.lock)
            self.run = run
            self.has_driver = bool(owner and owner.token == run.token and not run.ended)
            reports, parents = history.reports(run.id), history.parents(run.id)
            attempts = [a for a in history.every_attempt() if a.job in reports]
            calls = history.shown_calls(run.id, reports)
            self.starts = history.run_starts()
            left = [] if run.ended else history.open_attempts()
            news = bring_up_to_date(history, reports, left, self.has_driver) if left else {}
        for attempt in attempts if news else ():
            if "status" in (outcome := news.get(attempt.key, {})):
                attempt.status = outcome["status"]
                attempt.ending = Ending(*map(outcome.get, Ending.__struct_fields__))
        self.now = time.time()
        self.by_id = {
            id: JobFacts(number, group, report, arguments=str(calls.get(id, "")))
            for number, (id, (group, report)) in enumerate(sorted(reports.items()))
        }
        self.jobs = list(self.by_id.values())
        for id, ids in parents.items():
            if job := self.by_id.get(id):
                job.parents = [self.by_id[parent].number for parent in ids if parent in self.by_id]
        self.attempts = self._take(attempts)
        """Of this run, and of the runs that its jobs were reused from."""
        self.critical_path = self._walk()
        self.groups = self._groups()
        """In the order of the graph."""

    def _take(self, attempts: Sequence[PastAttempt]) -> list[PastAttempt]:
        attempts = [a for a in attempts if a.status not in ("unstarted", "withdrawn")]
        for attempt in attempts:
            job = self.by_id[attempt.job]
            is_under_way = attempt.status is None and job.report.state in UNSETTLED
            if attempt.key == job.report.key or is_under_way:
                job.attempt = attempt
        runs = {job.attempt.run for job in self.jobs if job.attempt} | {self.run.id}
        return [attempt for attempt in attempts if attempt.run in runs]

    def _walk(self) -> list[JobFacts]:
        """Sets the depths, and returns the chain with the longest run time."""
        jobs = self.jobs
        children: list[list[int]] = [[] for _ in jobs]
        for job in jobs:
            for parent in job.parents:
                children[parent].append(job.number)
        waits = [len(job.parents) for job in jobs]
        order = [job for job in jobs if not job.parents]
        lengths = [0.0] * len(jobs)
        for job in order:
            lengths[job.number] = job.ending.seconds or 0.0
            if job.parents:
                lengths[job.number] += max(map(lengths.__getitem__, job.parents))
                job.depth = 1 + max(jobs[parent].depth for parent in job.parents)
            for child in children[job.number]:
                waits[child] -= 1
                if not waits[child]:
                    order.append(jobs[child])
        path, choices = [], [job.number for job in reversed(order) if job.attempt]
        while choices:
            path.append(jobs[max(choices, key=lengths.__getitem__)])
            choices = list(path[-1].parents)
        return [job for job in reversed(path) if job.ending.seconds is not None]

    def _groups(self) -> dict[str, Group]:
        """Too many are cut down to those that failed or took longest."""
        weights: dict[str, tuple[bool, float]] = {}
        for job in self.jobs:
            failed, seconds = weights.get(job.group, (False, 0.0))
            failed |= job.report.state is State.FAILED
            weights[job.group] = failed, seconds + (job.ending.seconds or 0.0)
        kept = set(sorted(weights, key=weights.__getitem__, reverse=True)[:_MOST_GROUPS])
        groups: dict[str, Group] = {}
        for job in sorted(self.jobs, key=lambda job: job.depth):
            if job.group not in kept:
                job.group = OTHER_GROUPS
            group = groups.get(job.group) or groups.setdefault(job.group, Group())
            group.counts[job.report.state] = group.counts.get(job.report.state, 0) + 1
            if (took := job.ending.seconds) is not None:
                group.seconds, group.timed = group.seconds + took, group.timed + 1
        return groups

    def total(self) -> Group:
        counts = Counter(job.report.state for job in self.jobs)
        return Group(dict(counts), sum(group.seconds for group in self.groups.values()))

    def edges(self) -> set[tuple[str, str]]:
        """Between different groups."""
        jobs = self.jobs
        pairs = {(jobs[parent].group, job.group) for job in jobs for parent in job.parents}
        return {(one, other) for one, other in pairs if one != other}
