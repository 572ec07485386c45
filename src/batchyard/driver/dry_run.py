"""Says what a run would do, and changes nothing."""

from collections import deque
from collections.abc import Sequence

from batchyard.backends.base import Context
from batchyard.core.errors import InvalidInput, explained
from batchyard.core.machine import Verdict
from batchyard.core.spec import JobSpec
from batchyard.core.states import State
from batchyard.journal.reader import JournalReader
from batchyard.runtime.staging import Slow

from .judge import NEW, Plan
from .observer import RunSettings
from .planning import Planning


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
            if pending.isdisjoint(spec.after):
                del reports[job]
                jobs += planning.take(spec.expand())
                continue
            first = next(graph.jobs[parent].name for parent in spec.after if parent in pending)
            report.why = f'its jobs are known when "{first}" has run'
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
    return planning


def _foresee(planning: Planning, job: int, pending: set[int]) -> Plan:
    spec = planning.graph.jobs[job]
    try:
        while True:
            try:
                return planning.judge.foresee(job, planning.record_of(spec.name), pending)
            except Slow as slow:
                for study in planning.studies(job, slow.args).values():
                    study()
    except OSError as error:
        raise InvalidInput(spec.fault(f"cannot read {explained(error)}")) from None
