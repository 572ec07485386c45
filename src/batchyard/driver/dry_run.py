"""Says what a run would do, and changes nothing."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from msgspec import structs

from batchyard.backends.base import Context, Request, Submission
from batchyard.core.errors import InvalidInput, explained
from batchyard.core.instructions import Submit
from batchyard.core.nodes import Decision
from batchyard.core.report import Report, Via
from batchyard.core.spec import JobSpec, files_of, is_temp
from batchyard.core.states import State
from batchyard.journal.layout import Layout
from batchyard.journal.reader import JournalReader
from batchyard.runtime.base.errors import WouldBlock
from batchyard.runtime.protocol import is_url

from .observer import RunSettings
from .plan.destinations import Destination
from .plan.plan import Plan
from .reuse.checker import ReuseChecker
from .state import Check
from .submit.attempts import AttemptWriter
from .temps.removed import RemovedTemps

if TYPE_CHECKING:
    from .storing.forecast import Forecast


class _Pending:
    """The jobs that would run, as far as they have been checked. Parents are checked first."""

    def __init__(self, reports: Mapping[int, Report]) -> None:
        self._reports = reports

    def __contains__(self, job: object) -> bool:
        report = self._reports.get(cast(int, job))
        return report is not None and report.state is State.WAITING

    def __iter__(self) -> Iterator[int]:
        return filter(self.__contains__, self._reports)


def dry_run(
    journal: JournalReader,
    settings: RunSettings,
    context: Context,
    specs: Sequence[JobSpec],
    faults: Sequence[str],
) -> Plan:
    """Check every job. One that would run is left `waiting` in the reports, with the reason."""
    plan = Plan(journal, settings, context)
    graph, reports = plan.graph, plan.reports
    removed = RemovedTemps(graph, journal.layout, plan.contents)
    checker = ReuseChecker(plan, journal, settings, removed)
    pending = _Pending(reports)
    forecast = None
    jobs = deque(plan.take(specs, faults))
    while jobs:
        job = jobs.popleft()
        kind, name = graph.jobs.kinds[job], graph.jobs.names[job]
        if not (kind.expand or kind.refusal or kind.options.store or plan.stored.id_of(name)):
            if not checker.may_substitute:
                continue  # It is simply new.
        spec = graph.jobs[job]
        report = reports[job] = Report(name)
        if spec.expand:
            for maker, why in removed.makers_for(job, spec.sheets).items():
                reports[maker].state, reports[maker].why = State.WAITING, why
            unmade = (
                p
                for p in spec.after
                if p in pending or (p in reports and reports[p].via == Via.RESTORED)
            )
            if (first := next(unmade, None)) is None:
                del reports[job]
                jobs += plan.take(spec.expand())
                continue
            report.why = f'its jobs are known when "{graph.jobs[first].name}" has run'
        elif spec.refusal:
            report.why = spec.refusal
        else:
            if spec.options.store and not forecast:
                from .storing.forecast import Forecast

                forecast = Forecast(plan, journal, checker, removed, context.tell)
            check = _predict(plan, checker, forecast, job, pending)
            if check.decision is Decision.REUSE and check.record:
                report.state, report.result = State.REUSED, check.record.result
                report.via, report.is_accepted = check.via, check.record.accepted
                old = check.old_name and journal.layout.temp(check.old_name)
                if old and os.path.isdir(journal.layout.absolute(old)):
                    removed.unmoved[journal.layout.temp(spec.name)] = old
                continue
            checker.require_inputs(check)
            report.may_be_reused = check.may_be_reused
            report.why = check.failure.message if check.failure else check.why
            if spec.name in plan.left:
                report.why += "; an earlier run's attempt may be adopted"
    for job, why in removed.remade_for(pending, forecast.has_temps_of if forecast else None):
        reports[job].state, reports[job].why = State.WAITING, why
    return plan


def moved_aside(plan: Plan, layout: Layout) -> list[str]:
    """After `dry_run`: the outputs of jobs that would run whose places hold the user's files."""
    contents, found = plan.contents, []
    writers = {
        job
        for folder, jobs in plan.graph.output_folders.items()
        if is_url(folder) or os.access(folder, os.F_OK)
        for job in jobs
    }
    for job in sorted(writers.intersection(plan.reports)):
        report = plan.reports[job]
        is_written = report.state is State.WAITING or report.via == Via.RESTORED
        for _, file, path in files_of(plan.graph.jobs[job].outputs) if is_written else ():
            if is_temp(path) or report.name in plan.left:
                continue
            with contextlib.suppress(OSError, WouldBlock):
                if is_url(path):
                    seen, remote = contents.look(path), contents.remote
                    if seen and remote and not remote.is_ours(path + "/" * file.directory, seen[0]):
                        found.append(path)
                elif made := contents.made(path):
                    if (seen := contents.study(path)) and seen[1] != made:
                        found.append(path)
                elif os.path.isfile(where := layout.absolute(path)) or os.listdir(where):
                    found.append(path)
    return found


def requests_of(plan: Plan, journal: JournalReader) -> list[Request]:
    """After `dry_run`: what would be submitted, if the jobs of each depth were ready together."""
    graph, writer = plan.graph, AttemptWriter(journal.layout, plan.reports)
    depths: dict[int, int] = {}
    waves: dict[int, dict[Destination, list[Submission]]] = {}
    for job, report in plan.reports.items():
        if report.state is not State.WAITING:
            continue
        depths[job] = 1 + max((depths.get(parent, 0) for parent in graph.parents[job]), default=0)
        if not (spec := graph.jobs[job]).expand:
            destination, demand = plan.place(spec, journal.record(plan.record_of(spec.name)))
            # Inputs and params travel through the workdir, and may not exist yet.
            bare = structs.replace(spec, inputs=(), params=())
            order = Submit(job, f"run-{len(depths)}", demand, ())
            attempt = writer.write(order, bare, Check(Decision.RUN))
            if provisioner := destination.provisioners.get(spec.options):
                provisioner.provide(attempt, spec)
                if plan.software:
                    plan.software.provide(attempt, spec)
            submission = Submission(attempt, destination.settings_for(spec.options), spec.options)
            waves.setdefault(depths[job], {}).setdefault(destination, []).append(submission)
    return [
        request
        for depth in sorted(waves)
        for destination, submissions in waves[depth].items()
        for request in destination.backend.requests(submissions)
    ]


def _predict(
    plan: Plan, checker: ReuseChecker, forecast: "Forecast | None", job: int, pending: _Pending
) -> Check:
    spec = plan.graph.jobs[job]
    try:
        while True:
            try:
                check = checker.predict(job, plan.record_of(spec.name), pending)
                if forecast and spec.options.store:
                    forecast.amend(job, check)
                return check
            except WouldBlock as blocked:
                for study in plan.studies(job, blocked.args).values():
                    study()
    except OSError as error:
        raise InvalidInput(spec.fault(f"cannot read {explained(error)}")) from None
