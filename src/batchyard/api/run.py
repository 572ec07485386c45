"""What `Batch.run` and `Batch.target` return or raise."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from batchyard.core.errors import BatchyardError
from batchyard.core.report import Report
from batchyard.core.states import State

from .exits import no_tracebacks
from .job import Job, result_of

if TYPE_CHECKING:
    from .batch import Batch


class TargetInfo(Struct, frozen=True, kw_only=True):
    """A target, with the most cores and bytes of memory that a job can ask of it, if known.

    >>> batch.target()  # doctest: +SKIP
    TargetInfo(name='local', backend='local', cpu=8.0, memory=17179869184, settings=(...))
    """

    name: str
    backend: str
    cpu: float | None
    memory: int | None
    settings: tuple[str, ...]
    """The names of those that its back end has."""


class Run:
    """What became of a batch's jobs in one call of `Batch.run`.

    >>> run = batch.run(check=False)  # doctest: +SKIP
    >>> run.ok, run.counts  # doctest: +SKIP
    (False, {'succeeded': 2, 'failed': 1})
    """

    def __init__(
        self, batch: "Batch", reports: Mapping[int, Report], faulty: Collection[int]
    ) -> None:
        self._batch = batch
        self._reports = reports
        self._faulty = faulty
        self._matched_only = False

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {state}" for state, count in self.counts.items())
        return f'<run of "{self._batch.name}": {counts or "no jobs"}>'

    def _repr_html_(self) -> str:
        from batchyard.ui.notebook import table_of_jobs

        return table_of_jobs(list(self._reports.values()))

    @property
    def ok(self) -> bool:
        """False if a job did not succeed, unless that is allowed or an earlier call told of it."""
        return not self._faulty

    @property
    def jobs(self) -> list[Job]:
        """In the order in which they were added."""
        return [Job(self._batch, job) for job in sorted(self._reports)]

    @property
    def failed(self) -> list[Job]:
        failed = (
            job for job, report in list(self._reports.items()) if report.state is State.FAILED
        )
        return [Job(self._batch, job) for job in sorted(failed)]

    @property
    def counts(self) -> dict[str, int]:
        """How many jobs ended in each state."""
        counts = Counter(report.state for report in list(self._reports.values()))
        return {state.value: counts[state] for state in State if state in counts}

    def table(self, pattern: str | None = None) -> list[dict[str, Any]]:
        """A row for each job that matches: name, state, arguments, result and time in seconds.

        Each argument also has a column of its own, such as `arguments.lr`.
        """
        from batchyard.inspecting.results import Entry, matching, table_of

        specs, reports = self._batch._drafter.specs, self._reports
        entries = [Entry(reports[job], specs[job].shown) for job in sorted(reports)]
        with no_tracebacks():
            entries = matching(entries, [] if pattern is None else [pattern])
        return table_of(entries, partial(result_of, self._batch._layout))


class BatchFailed(BatchyardError):
    """A job failed. `run` tells which, and a Python job's own exception is the `__cause__`.

    >>> try:  # doctest: +SKIP
    ...     batch.run()
    ... except BatchFailed as error:
    ...     print([job.name for job in error.run.failed])
    ['align/b']
    """

    run: Run
