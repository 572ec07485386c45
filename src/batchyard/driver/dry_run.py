"""Says what a run would do, and changes nothing."""

from collections import deque
from collections.abc import Sequence

from msgspec import structs

from batchyard.backends.base import Context, Request, Submission
from batchyard.core.errors import InvalidInput, explained
from batchyard.core.instructions import Submit
from batchyard.core.machine import Verdict
from batchyard.core.spec import JobSpec
from batchyard.core.states import State
from batchyard.journal.reader import JournalReader
from batchyard.runtime.base.errors import WouldBlock

from .observer import RunSettings
from .plan.destinations import Destination
from .plan.plan import Planning
from .reuse.checker import NEW, Plan
from .submit.attempts import AttemptWriter


def dry_run(
    journal: JournalReader,
    settings: RunSettings,
    context: Context,
    specs: Sequence[JobSpec],
    faults: Sequence[str],
) -> Planning:
    """A job that would run is left `waiting` in the reports, with the reason."""
    planning = Planning(journal, settings, context)
    graph, reports = planning.graph, planning.reports
    pending: set[int] = set()
    jobs = deque(planning.take(specs, faults))
    while jobs:
        job = jobs.popleft()
        spec, report = graph.jobs[job], reports[job]
        if spec.expand:
            if removed := planning.judge.removed:
                for maker, why in removed.makers_for(job, spec.sheets).items():
                    reports[maker].state, reports[maker].why = State.WAITING, why
                    pending.add(maker)
            if pending.isdisjoint(spec.after):
                del reports[job]
                jobs += planning.take(spec.expand())
                continue
            first = next(graph.jobs[parent].name for parent in spec.after if parent in pending)
            report.why = f'its jobs are known when "{first}" has run'
        elif spec.refusal:
            report.why = spec.refusal
        elif spec.name not in planning.stored:
            report.why = NEW
        else:
            plan = _foresee(planning, job, pending)
            if plan.verdict is Verdict.REUSE and plan.record:
                report.state, report.result = State.REUSED, plan.record.result
                continue
            report.why = plan.failure.message if plan.failure else plan.why
            if spec.name in planning.left:
                report.why += "; an attempt that an earlier run left may serve"
        pending.add(job)
    if removed := planning.judge.removed:
        for job, why in removed.revived_for(pending):
            reports[job].state, reports[job].why = State.WAITING, why
    return planning


def requests_of(planning: Planning, journal: JournalReader) -> list[Request]:
    """After `dry_run`: what would be submitted, if the jobs of each depth were ready together."""
    graph, writer = planning.graph, AttemptWriter(journal.layout, planning.reports)
    depths: dict[int, int] = {}
    waves: dict[int, dict[Destination, list[Submission]]] = {}
    for job, report in planning.reports.items():
        if report.state is not State.WAITING:
            continue
        depths[job] = 1 + max((depths.get(parent, 0) for parent in graph.parents[job]), default=0)
        if not (spec := graph.jobs[job]).expand:
            destination, demand = planning.place(
                spec, journal.record(planning.record_of(spec.name))
            )
            # Inputs and params travel through the workdir, and may not exist yet.
            bare = structs.replace(spec, inputs=(), params=())
            order = Submit(job, f"run-{len(depths)}", demand, ())
            attempt = writer.write(order, bare, Plan(Verdict.RUN))
            if provisioner := destination.provisioners.get(spec.options):
                provisioner.provide(attempt, spec)
            submission = Submission(attempt, destination.settings_for(spec.options), spec.options)
            waves.setdefault(depths[job], {}).setdefault(destination, []).append(submission)
    return [
        request
        for depth in sorted(waves)
        for destination, submissions in waves[depth].items()
        for request in destination.backend.requests(submissions)
    ]


def _foresee(planning: Planning, job: int, pending: set[int]) -> Plan:
    spec = planning.graph.jobs[job]
    try:
        while True:
            try:
                return planning.judge.foresee(job, planning.record_of(spec.name), pending)
            except WouldBlock as slow:
                for study in planning.studies(job, slow.args).values():
                    study()
    except OSError as error:
        raise InvalidInput(spec.fault(f"cannot read {explained(error)}")) from None
