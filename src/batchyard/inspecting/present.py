"""How a run and its jobs stand now. With no driver to keep the journal, the targets are asked."""

from collections import Counter
from collections.abc import Container, Iterable
from functools import cached_property

from batchyard.core.pool import Demand
from batchyard.core.report import UNSETTLED, Report, Tally
from batchyard.core.states import State
from batchyard.core.units import counted, format_size
from batchyard.journal.layout import Layout
from batchyard.journal.lock import live_owner
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import OpenAttempt, RunRow

_MOST_NAMED = 3


def driver_token(layout: Layout) -> str:
    """Ask before reading the journal: a driver that ends in between has not died."""
    owner = live_owner(layout.lock)
    return owner.token if owner else ""


def is_driven(run: RunRow, token: str) -> bool:
    return run.token == token and not run.ended


class Present:
    """The jobs of a run that are in no later one."""

    def __init__(self, journal: JournalReader, run: RunRow, token: str) -> None:
        self._journal = journal
        self._open: list[OpenAttempt] = []
        self.run = run
        self.has_driver = is_driven(self.run, token)
        self.jobs: dict[int, tuple[str, Report]] = {}

    def load(self, *, most_failed: int | None = None) -> None:
        journal = self._journal
        with journal.snapshot():
            self.jobs = journal.reports(self.run.id, most_failed=most_failed)
            for job, id in journal.provider_ids(self.run.id).items():
                if job in self.jobs:
                    self.jobs[job][1].provider_id = id
            self._open = [] if self.run.ended else journal.open_attempts()
        if self._open:
            from batchyard.driver.inherited import bring_up_to_date

            bring_up_to_date(journal, self.jobs, self._open, self.has_driver)

    @cached_property
    def tally(self) -> Tally:
        if self.run.ended:
            return self.run.tally
        tally = Tally(transfers=self.run.tally.transfers)
        # In the driver's order, so that the same groups count as the others.
        for name, saved in self.run.tally.groups.items():
            group = tally.group(name)
            group.seconds, group.timed = saved.seconds, saved.timed
        counts = Counter((group, report.state) for group, report in self.jobs.values())
        for (name, state), count in counts.items():
            totals = tally.group(name).counts
            totals[state] = totals.get(state, 0) + count
        return tally

    @property
    def is_under_way(self) -> bool:
        return self.has_driver or bool(self.tally.count(State.QUEUED, State.RUNNING))

    @cached_property
    def parents(self) -> dict[int, list[int]]:
        return self._journal.parents(self.run.id)

    def arguments(self, jobs: Container[int]) -> dict[int, str]:
        """The calls of the Python jobs among `jobs`, as text."""
        calls = self._journal.shown_calls(self.run.id, jobs) if jobs else {}
        return {job: str(call) for job, call in calls.items()}

    @cached_property
    def _places(self) -> dict[int, tuple[str, Demand]]:
        return self._journal.places(self.run.id)

    @cached_property
    def _labels_in_use(self) -> Counter[str]:
        return Counter(label for each in self._open for label, _ in each.request.demand.labels)

    @cached_property
    def _reading(self) -> set[int]:
        return set(self.run.tally.reading)

    @cached_property
    def _building(self) -> set[int]:
        return set(self.run.tally.building)

    @cached_property
    def _rooms(self) -> dict[tuple[str, Demand], str]:
        return {place: self._room(*place) for place in set(self._places.values())}

    def _room(self, target: str, demand: Demand) -> str:
        for label, _ in demand.labels:
            demands = (other for _, other in self._places.values())
            most = min(n for other in set(demands) for name, n in other.labels if name == label)
            if self._labels_in_use[label] >= most:
                return f'its turn under the limit "{label}", which allows {most:,} at once'
        needs = [counted(demand.cpu / 1000, "core")]
        needs += [format_size(demand.memory)] if demand.memory else []
        needs += [counted(demand.gpus / 1000, "GPU")] if demand.gpus else []
        return f'room on "{target}" for {" and ".join(needs)}'

    def _reports_of(self, jobs: Iterable[int]) -> list[Report]:
        return [self.jobs[job][1] for job in jobs if job in self.jobs]

    def awaited(self, job: int) -> tuple[str, list[str]]:
        """What a waiting job waits for, in words; and the jobs, if it is those."""
        parents = self._reports_of(self.parents.get(job, ()))
        if names := [parent.name for parent in parents if parent.state in UNSETTLED]:
            return f"waits for {some_of(names)}", names
        if not self.has_driver:
            what = "a driver"
        elif job in self._reading:
            what = "its files to be read, to see whether they changed"
        elif job in self._building:
            what = "its software to be built"
        else:
            what = self._rooms.get(self._places.get(job), "the driver")  # type: ignore[arg-type]
            if self.jobs[job][1].failure:
                what = f"the pause before a retry, then {what}"
        return f"waits for {what}", []

    def failures_above(self, job: int) -> list[Report]:
        """The jobs that kept a skipped one from running."""
        above, seen = [job], {job}
        for each in above:
            if each in self.jobs and self.jobs[each][1].state is State.SKIPPED:
                new = [parent for parent in self.parents.get(each, ()) if parent not in seen]
                seen.update(new)
                above += new
        bad = (State.FAILED, State.CANCELLED)
        return [report for report in self._reports_of(above) if report.state in bad]


def some_of(names: list[str]) -> str:
    """
    >>> some_of(["a"]), some_of(list("abcde"))
    ('"a"', '"a", "b", "c" and 2 more')
    """
    words = [f'"{name}"' for name in names[:_MOST_NAMED]]
    words += [f"{len(names) - _MOST_NAMED:,} more"] * (len(names) > _MOST_NAMED)
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
