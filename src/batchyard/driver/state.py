"""Keeps the reports, the tally and the journal in step with what happens to jobs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Raw, Struct

from batchyard.core.call import DOCSTRINGS, NO_PARTS
from batchyard.core.machine import JobNode
from batchyard.core.priorities import priorities
from batchyard.core.report import Failure, Tally
from batchyard.core.spec import JobSpec
from batchyard.core.states import REASONS, State
from batchyard.journal.rows import GraphPart, Record, Request
from batchyard.journal.writer import Journal

from . import folders
from .plan.destinations import Destination
from .plan.plan import Planning
from .reuse.checker import Plan

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Outcome


class Live(Struct, gc=False):
    """An attempt that is open in the journal."""

    job: int
    id: int
    destination: Destination
    request: Request
    plan: Plan | None = None
    """An inherited attempt has none unless it is adopted."""
    inherited: bool = False
    is_foreign: bool = False
    """Whether it is another user's, so that it cannot be cancelled."""
    is_heard_of: bool = False
    outcome: "Outcome | None" = None
    retry: int = 0


def failure_of(outcome: "Outcome", fingerprint: str) -> Failure:
    status = outcome["status"]
    reason = status if status in REASONS else "setup" if status == "void" else "lost"
    return Failure(
        reason,
        outcome.get("message") or f"exit code {outcome.get('exit_code')}",
        outcome.get("stderr", ""),
        outcome.get("exception", ""),
        outcome.get("traceback", ""),
        fingerprint,
    )


class Ledger:
    def __init__(self, journal: Journal, planning: Planning) -> None:
        self.tally = Tally()
        self.ids: dict[int, int] = {}
        """Each job's id in the journal."""
        self.plans: dict[int, tuple[Plan, float]] = {}
        """For each job that waits for room, with the time when it was judged."""
        self.live: dict[str, Live] = {}
        self._spent: list[str] = []
        """The output folders of attempts that the next commit closes."""
        self._journal = journal
        self._planning = planning
        self._specs = planning.graph.jobs
        self._reports = planning.reports

    def enter(self, jobs: Sequence[int]) -> dict[int, JobNode]:
        """Book new jobs, and make their nodes from what earlier runs measured."""
        planning, journal, tally = self._planning, self._journal, self.tally
        nodes, seconds = {}, {}
        for job in jobs:
            spec = self._specs[job]
            number, stored = planning.stored.get(spec.name) or (journal.new_job(), None)
            self.ids[job] = number
            tally.move(spec.group, None, State.WAITING)
            if not spec.expand:
                journal.put_job(number, spec.group, self._reports[job])
            if record := journal.record(stored):
                seconds[job] = record.seconds
                tally.time(spec.group, record.seconds)
            destination, demand = planning.place(spec, record)
            nodes[job] = JobNode(destination.name, demand, 0.0)
        usual = sum(seconds.values()) / len(seconds) if seconds else 1.0
        for job in jobs:
            if job not in seconds:
                group = tally.group(self._specs[job].group)
                seconds[job] = group.seconds / group.timed if group.timed else usual
        rooms = (destination.capacity for destination in planning.destinations)
        slots = sum(min(room.jobs, room.cpu // 1000) for room in rooms)
        for job, priority in priorities(planning.graph, jobs, seconds, slots).items():
            nodes[job].priority = priority
        if journal.durable and jobs:
            journal.put_graph(self._graph_part(jobs))
        return nodes

    def _graph_part(self, jobs: Sequence[int]) -> GraphPart:
        placements, specs = self._planning.admission.placements, self._specs
        placed = []
        if len(placements) > 1:
            numbers = {options: number for number, options in enumerate(placements)}
            placed = [numbers[specs[job].options] for job in jobs]
        return GraphPart(
            jobs,
            list(map(self.ids.__getitem__, jobs)),
            list(map(self._planning.graph.parents.__getitem__, jobs)),
            [(destination.name, demand) for destination, demand in placements.values()],
            placed,
        )

    def move(self, job: int, state: State, write: bool = True) -> None:
        report, group = self._reports[job], self._specs[job].group
        self.tally.move(group, report.state, state)
        report.state = state
        if write:
            self._journal.put_job(self.ids[job], group, report)

    def withdraw(self, job: int) -> None:
        """A placeholder has given way to its jobs."""
        self.tally.move(self._specs[job].group, self._reports.pop(job).state, None)

    def succeed(self, live: Live, spec: JobSpec) -> None:
        """The attempt's outputs are in place."""
        outcome, plan, report = live.outcome, live.plan, self._reports[live.job]
        assert outcome and plan
        report.result, report.exit_code, report.failure = outcome.get("result"), 0, None
        seconds = outcome.get("seconds", 0.0)
        record = Record(Raw(plan.fingerprint), outcome["key"], seconds, result=report.result)
        if "outputs" in outcome:
            record.outputs = [made[1] if made else None for made in outcome["outputs"]]
            self._planning.judge.alterations.expect(spec, record.outputs)
            if (layout := self._journal.layout).elsewhere:
                record.temps = layout.elsewhere.get(layout.temp(spec.name), "")
        if spec.call and spec.call.parts is not NO_PARTS and self._journal.durable:
            from batchyard.snapshot.arguments import parts_of

            record.arguments = parts_of(spec.call, self._journal.layout.root)
        record.packages = outcome.get("packages")
        if "strays" in outcome:
            from batchyard.snapshot.syntax import with_syntax

            relative, strays = self._journal.layout.relative, outcome["strays"]
            reads_docs = bool(spec.call and DOCSTRINGS in (spec.call.extra or ()))
            record.strays = {
                relative(path): with_syntax(path, digest, reads_docs)
                for path, digest in strays.items()
            }
        if live.request.demand.memory > spec.options.memory_bytes and not spec.options.later_memory:
            record.memory = (spec.options.memory_bytes, live.request.demand.memory)
        self.tally.time(spec.group, seconds)
        self._journal.put_record(self.ids[live.job], record)
        self.close(live, "ok")
        # At once, so that no commit can close the attempt without the record.
        self.move(live.job, State.SUCCEEDED)

    def close(self, live: Live, status: str) -> None:
        assert live.outcome
        self._journal.close_attempt(live.id, status, live.outcome)
        if live.outcome["status"] == "ok" and "private" in live.outcome:
            self._spent.append(self._journal.layout.rebased(live.outcome["private"]))

    def commit(self) -> None:
        self._journal.commit(self._planning.contents.take_changes())
        # Only now: an open attempt's folder must not become another attempt's.
        while self._spent:
            folders.release(self._spent.pop())
