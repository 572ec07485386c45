"""Carries out one `Batch.run`: a driver or a dry run, and what the user is told of it."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from msgspec import structs

from batchyard.backends.base import Context
from batchyard.core.errors import (
    BatchBusy,
    BatchyardError,
    Interrupted,
    InvalidInput,
    explained,
    nearest,
)
from batchyard.core.report import ForeseenReports, Report
from batchyard.core.spec import files_of, matcher
from batchyard.core.specs import Specs
from batchyard.core.states import DONE, State
from batchyard.core.text import printable
from batchyard.core.units import counted
from batchyard.driver.observer import RunSettings
from batchyard.journal.layout import layouts_in
from batchyard.journal.outputs import makers_of, spellings
from batchyard.journal.reader import JournalReader
from batchyard.readers.settings import from_flags
from batchyard.runtime.base.loop import Loop
from batchyard.ui import summaries
from batchyard.ui.display import Display

from .exits import briefly, on_interrupt
from .job import error_of, has_other_files
from .run import BatchFailed, Run
from .session import Session
from .targets import open_state_folder, target_finder

if TYPE_CHECKING:
    from batchyard.driver.driver import Driver

    from .batch import Batch

_T = TypeVar("_T")


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Plan makes millions of objects and no cycles, so the collector would only cost time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _matches_any(pattern: str, names: Sequence[str]) -> bool:
    stems = (name.rstrip("./") + "/" for name in names if name.endswith("/..."))
    return any(map(matcher([pattern]), names)) or pattern.startswith(tuple(stems))


def _by_name(patterns: Sequence[str], batch: "Batch", specs: Specs) -> Sequence[str]:
    """`patterns`, with its maker's name for each that matches no job and is an output's path."""
    layout, names = batch._layout, specs.names[:]
    found = []
    for pattern in patterns:
        makers: list[str] = []
        if not _matches_any(pattern, names):
            paths = spellings(pattern, layout)
            makers = [s.name for s in specs if any(p in paths for _, _, p in files_of(s.outputs))]
            # A job that comes up during the run is known only from earlier runs.
            makers = makers or makers_of(pattern, layout)
        found.append(makers[0] if makers else pattern)
    return found


def _overridden(session: Session) -> list[str]:
    """The patterns in `--set jobs.PATTERN.OPTION=...`. A site's file may name other batches' jobs."""
    return [key[1] for key in from_flags(session.settings) if key[0] == "jobs" and len(key) > 2]


def _unmatched(batch: "Batch", session: Session, specs: Specs) -> tuple[list[str], bool]:
    """Faults for patterns that match no job, and whether --only has nothing in this `run()`.

    A script may make the jobs in a later `run()`, so names from earlier runs count too.
    """
    names = specs.names[:]
    patterns = [("force", p) for p in session.force] + [("only", p) for p in session.only]
    patterns += [("accept", pattern) for pattern in session.accept]
    patterns += [("set", pattern) for pattern in _overridden(session)]
    absent = [(flag, pattern) for flag, pattern in patterns if not _matches_any(pattern, names)]
    is_for_later = sum(flag == "only" for flag, _ in absent) == len(session.only)
    if absent and session.runs:
        names += [report.name for run in session.runs for report in run._reports.values()]
    for layout in layouts_in(batch._layout.root) if absent else ():
        with JournalReader(layout) as journal:
            names += journal.names()
    known = [*names[:2000], *(name.partition("/")[0] for name in names[:2000])]
    faults = [
        f'--{flag} "{pattern}" matches no job{nearest(pattern, known)}'
        for flag, pattern in absent
        if not _matches_any(pattern, names)
    ]
    has_matched = any(run._matched_only for run in session.runs or ())
    return faults, is_for_later and not has_matched


def _check_types(session: Session) -> None:
    if not isinstance(session.on, str | None):
        raise InvalidInput(f"on must be a target's name, not {session.on!r}")
    if session.workers is not None and (type(session.workers) is not int or session.workers < 0):
        raise InvalidInput(f"workers must be a whole number from 0, not {session.workers!r}")
    if not isinstance(session.fail_fast, int) or session.fail_fast < 0:
        raise InvalidInput(f"fail_fast must be True, False or a count, not {session.fail_fast!r}")
    for name in ("force", "only", "accept"):
        patterns = getattr(session, name)
        if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
            raise InvalidInput(f"{name} must be a pattern or a list of them, not {patterns!r}")


def _is_news(report: Report, before: Report | None) -> bool:
    """Whether the job did not succeed, and no earlier call has said so."""
    if report.state in DONE:
        return False
    return not before or before.state is not report.state or report.attempts > 0


def run_batch(batch: "Batch", session: Session, check: bool, will_grow: bool = False) -> Run:
    def carry_out(running: Running) -> Run:
        batch._running = running.settings.reports
        with contextlib.closing(Loop()) as loop, running.display:
            try:
                return running.foresee(loop) if session.dry_run else running.drive(loop, check)
            finally:
                batch._running = {}

    display = Display(batch.name, session.quiet)
    return with_accepted_jobs(batch, session, carry_out, display, will_grow)


def with_accepted_jobs(
    batch: "Batch",
    session: Session,
    action: Callable[["Running"], _T],
    display: Display,
    will_grow: bool = True,
) -> _T:
    """Try `action`, and again without the jobs that an earlier run has refused already."""
    if batch._started:
        raise BatchBusy(f'batch "{batch.name}" is started already; jobs that you add join that run')
    _check_types(session)
    revisions = batch._drafter.revisions
    left_out = revisions.superseded
    while True:
        left_out = revisions.with_dependents(left_out, batch._layout.absolute)
        running = Running(batch, session, left_out, display, will_grow)
        try:
            with running.explaining():
                return action(running)
        except InvalidInput as error:
            refused = revisions.raised_before(error.faults) - left_out
            if running.settings.reports or not refused:
                revisions.note_raised(error.faults)
                raise
        left_out = left_out | refused


class Running:
    """What a real run and a dry one both start from."""

    def __init__(
        self,
        batch: "Batch",
        session: Session,
        left_out: set[int],
        display: Display,
        will_grow: bool,
    ) -> None:
        """A run that `will_grow` may get the jobs that its patterns name later."""
        self._batch, self._session, self.display = batch, session, display
        self._began, self._will_grow = time.monotonic(), will_grow
        self.is_cancelled_by_program = self.has_cancelled_jobs = False
        batch._drafter.finish()
        self._specs, self._faults = batch._drafter.revisions.without(left_out)
        if session.force or session.only:
            force, only = (_by_name(p, batch, self._specs) for p in (session.force, session.only))
            session = structs.replace(session, force=force, only=only)
        parallel, only = session.parallel, session.only
        if parallel is not None and (not isinstance(parallel, int) or parallel < 1):
            self._faults.append(f"parallel must be a whole number from 1, not {parallel!r}")
            parallel = None
        if not will_grow and (session.force or only or session.accept or _overridden(session)):
            unmatched, is_for_later = _unmatched(batch, session, self._specs)
            self._faults += unmatched
            only = () if is_for_later else only
        earlier = {job: r for job, r in batch._reports.items() if r.state is not State.WAITING}
        find_target = target_finder(batch._layout.root, session.on, session.workers)
        choices = (find_target, parallel, session.fail_fast, session.force, only, earlier)
        self.settings = RunSettings(
            *choices,
            reports=ForeseenReports(batch._drafter.specs.names) if session.dry_run else {},
            has_other_files=partial(has_other_files, batch),
            left_out=left_out,
            locked=session.locked,
            to_lock=session.to_lock,
            accept=session.accept,
        )

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BatchyardError(f"{explained(error)}; nothing published is lost") from None

    def _accepted(self) -> None:
        revisions = self._batch._drafter.revisions
        revisions.note_accepted(self.settings.reports)
        if names := revisions.newly_left_out(set(self.settings.left_out)):
            shown = ", ".join(f'"{name}"' for name in names[:3]) + ", ..." * (len(names) > 3)
            self.display.tell(
                f"warning: leaving out {counted(len(names), 'job')} that an earlier run() "
                f"refused, with those that need them: {shown}",
                "warning",
            )

    def _compare_matches(self, journal: JournalReader) -> dict[str, list[str]]:
        """Warn of each glob that has lost files. Returns the matches of those that have changed."""
        changed = {}
        for pattern, rows in self._batch._matches.items():
            before, now = journal.glob_matches(printable(pattern)), [printable(r[0]) for r in rows]
            if lost := sorted(set(before).difference(now)):
                self.display.tell(summaries.of_lost_matches(pattern, lost), "warning")
            if now != before:
                changed[printable(pattern)] = now
        return changed

    def foresee(self, loop: Loop) -> Run:
        from batchyard.driver.dry_run import dry_run, moved_aside, requests_of

        batch, session = self._batch, self._session
        context = Context(
            batch._layout,
            loop,
            parallel=self.settings.parallel,
            read_only=True,
            tell=self.display.tell,
        )
        with without_collection():
            with JournalReader(batch._layout) as journal:
                plan = dry_run(journal, self.settings, context, self._specs, self._faults)
                self._accepted()
                if session.requests is not None:
                    session.requests += requests_of(plan, journal)
                self._compare_matches(journal)
                aside = moved_aside(plan, batch._layout)
            if software := plan.software:
                due = (job for job, r in plan.reports.items() if r.state is State.WAITING)
                self.display.say(software.foreseen([plan.graph.jobs.kinds[job] for job in due]))
            assert isinstance(plan.reports, ForeseenReports)
            notes = summaries.of_reuse(plan.reports.own(), list(plan.gone), is_dry=True)
            lines = summaries.of_dry_run(batch.name, plan.reports, plan.graph.jobs, notes, aside)
            self.display.say(lines)
            return self._noted(Run(batch, plan.reports, ()))

    @contextlib.contextmanager
    def driver(self, loop: Loop) -> Iterator["Driver"]:
        """A driver that has the batch's lock, and has accepted its jobs."""
        from batchyard.driver.driver import Driver
        from batchyard.journal.writer import Journal

        batch = self._batch
        open_state_folder(batch._layout.root)
        with Journal(batch._layout, batch.name) as journal:
            with without_collection():
                driver = Driver(journal, loop, self.settings, self.display)
                driver.add(self._specs, self._faults)
            self._accepted()
            for pattern, paths in self._compare_matches(journal).items():
                journal.put_glob(pattern, paths)
            self.display.specs = driver.plan.graph.jobs
            self.display.old_failures = {
                r.name for r in self.settings.earlier.values() if r.failure
            }
            yield driver

    def announce(self, driver: "Driver") -> None:
        if self._will_grow or self._session.on_start:
            driver.save()
        if on_start := self._session.on_start:
            on_start(self._batch._layout)

    def drive(self, loop: Loop, check: bool) -> Run:
        with self.driver(loop) as driver, on_interrupt(lambda: loop.post(driver.interrupt)):
            self.announce(driver)
            driver.run()
        return self.conclude(driver, check)

    def faulty(self, reports: Mapping[int, Report], only_failed: bool = False) -> list[int]:
        """The jobs that spoil the run. What the program has cancelled does not."""
        only_failed |= self.is_cancelled_by_program or self.has_cancelled_jobs
        return [
            job
            for job, report in reports.items()
            if _is_news(report, self.settings.earlier.get(job)) and not report.tolerated
            if report.state is State.FAILED or not only_failed
        ]

    def conclude(self, driver: "Driver", check: bool) -> Run:
        """Say how the run went, and raise what `Batch.run` promises."""
        session, seconds = self._session, time.monotonic() - self._began
        batch, was_shown = self._batch, not session.quiet
        reports, jobs = driver.plan.reports, driver.plan.graph.jobs
        if self._will_grow:
            for fault in _unmatched(batch, session, jobs)[0]:
                self.display.tell(f"warning: {fault}", "warning")
        news = [job for job, r in reports.items() if _is_news(r, self.settings.earlier.get(job))]
        run = self._noted(Run(batch, reports, self.faulty({job: reports[job] for job in news})))
        failed = [(jobs[job], reports[job]) for job in news if reports[job].state is State.FAILED]
        summary = summaries.of_run(batch.name, driver.state.tally, seconds)
        details = []
        if failed:
            from batchyard.ui.failures import describe_failures

            details = describe_failures([p for p in failed if not p[0].expand], batch._layout)
        notes = summaries.of_reuse(reports.values(), list(driver.plan.gone), is_dry=False)
        self.display.say([*details, *notes, summary])
        if driver.fault:
            raise driver.fault
        if driver.machine.cancelled and not self.is_cancelled_by_program:
            raise briefly(Interrupted(summary), was_shown=was_shown)
        if check and not run.ok:
            error = BatchFailed("\n".join([summary, *details]))
            error.run = run
            raised = (report for _, report in failed if report.failure and report.failure.traceback)
            cause = next((error_of(report) for report in raised if not report.tolerated), None)
            raise briefly(error, was_shown=was_shown) from cause
        return run

    def _noted(self, run: Run) -> Run:
        run._matched_only = bool(self.settings.only)
        if reports := self._batch._reports:
            reports.update(run._reports)
        else:
            reports = self._batch._reports = self.settings.reports.copy()
        for job, before in self.settings.earlier.items():
            report = run._reports.get(job, before)
            # What this program ran a moment ago is not "reused", and a failure keeps its attempts.
            was_run = report.state is State.REUSED and before.state is State.SUCCEEDED
            if was_run or (report.failure and report.failure is before.failure):
                reports[job] = before
        if self._session.runs is not None:
            self._session.runs.append(run)
        return run
