"""One job as it stands now, with all of its attempts."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from msgspec import Struct

from batchyard.backends.base import Backend
from batchyard.core.errors import InvalidInput
from batchyard.core.report import UNPUBLISHED, UNSETTLED, Report
from batchyard.core.states import DONE, State
from batchyard.core.targets import Target
from batchyard.core.units import counted
from batchyard.journal.layout import Layout
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import AttemptRow, Ending, Record, RunRow

from .present import driver_token, is_driven


class Story(Struct):
    layout: Layout
    job: int
    report: Report
    run: RunRow
    """The last that it was in."""
    has_driver: bool
    record: Record | None
    attempts: list[AttemptRow]
    """Oldest first. One that ended with no driver to see it has its status, and is still open."""
    open_key: str

    @property
    def is_under_way(self) -> bool:
        state = self.report.state
        return state in UNSETTLED and (self.has_driver or state is not State.WAITING)

    def stands_on(self, origin: int) -> bool:
        """Whether that origin is of the job's result in its last run, and not of an earlier one."""
        is_recorded = self.report.state in DONE and self.report.why != UNPUBLISHED
        return is_recorded and self.record is not None and self.record.origin == origin

    def number_of(self, attempt: AttemptRow) -> int:
        return 1 + [each.id for each in self.attempts].index(attempt.id)

    def numbered(self, number: int) -> AttemptRow:
        if number > len(self.attempts):
            raise InvalidInput(
                f'job "{self.report.name}" has had {counted(len(self.attempts), "attempt")}, '
                f"so there is no attempt {number}"
            )
        return self.attempts[number - 1]

    def target_of(self, attempt: AttemptRow) -> Target:
        with JournalReader(self.layout) as journal:
            return journal.target_of(attempt)

    @contextmanager
    def backend_of(self, attempt: AttemptRow) -> Iterator[Backend]:
        """For looking only."""
        from batchyard.backends.base import Context
        from batchyard.driver.plan.destinations import Destination
        from batchyard.runtime.base.loop import Loop

        target = self.target_of(attempt)
        with closing(Loop()) as loop:
            context = Context(self.layout, loop, read_only=True)
            yield Destination(target.name, target, context).backend


def story_of(layout: Layout, job: int) -> Story:
    token = driver_token(layout)
    with JournalReader(layout) as journal:
        with journal.snapshot():
            number, report, record = journal.job(job)
            run, attempts = journal.run_by_id(number), journal.attempts_of(job)
        named = (each.request.provider_id for each in attempts if each.key == report.key)
        report.provider_id = next(named, "")
        story = Story(layout, job, report, run, is_driven(run, token), record, attempts, "")
        if attempts and (last := attempts[-1]).status is None:
            from batchyard.driver.inherited import bring_up_to_date

            story.open_key = last.key
            news = bring_up_to_date(journal, {job: ("", report)}, [last], story.has_driver)
            outcome = news.get(last.key, {})
            if outcome.get("status") == "unstarted":
                attempts.pop()
            elif "status" in outcome:
                last.status = outcome["status"]
                last.ending = Ending(*map(outcome.get, Ending.__struct_fields__))
    return story
