"""The state of a run, which all its phases share."""

import os
import time
from array import array
from collections.abc import Collection, Mapping, Sequence
from hashlib import sha256
from itertools import islice, repeat
from typing import TYPE_CHECKING

from msgspec import Raw, Struct, json

from batchyard.core.call import DOCSTRINGS, NO_PARTS
from batchyard.core.machine import Machine
from batchyard.core.nodes import Decision, JobNode
from batchyard.core.priorities import priorities
from batchyard.core.report import Failure, Tally
from batchyard.core.spec import JobSpec, files_of
from batchyard.core.states import REASONS, State
from batchyard.journal.rows import Cause, GraphPart, Origin, Record, Request
from batchyard.journal.writer import Journal
from batchyard.storage.contents import Seen

from . import folders, origins
from .plan.destinations import Destination
from .plan.plan import Plan

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Outcome


class Check(Struct, gc=False):
    """The result of a job's reuse check: the decision, and the inputs as the check saw them."""

    decision: Decision
    why: str = ""
    fingerprint: bytes = b""
    seen: Mapping[str, Seen | None] = {}
    dropped: Collection[str] = ()
    """Inputs whose makers did not succeed. What an earlier run left there is not to be used."""
    record: Record | None = None
    failure: Failure | None = None
    causes: Sequence[Cause] = ()
    via: str = ""
    """A `Via`, if `record` is to be reused and is not yet the job's own."""
    previous: Record | None = None
    """The job's last record, if the next one takes something over from it."""
    origin: Origin | None = None
    """Who made `record`, if it was restored."""
    store_key: str = ""
    """Where in the store its result belongs, if it does."""
    old_name: str = ""
    """If it was renamed."""
    may_be_reused: bool = False
    """In a dry run: whether it runs only if what it reads turns out different."""

    @property
    def digest(self) -> str:
        """Empty with no fingerprint, as when the job's attempt is only to hash what is in `seen`."""
        return _digest_of(self.fingerprint) if self.fingerprint else ""


encode_fingerprint = json.Encoder(order="sorted").encode


def _digest_of(fingerprint: bytes) -> str:
    return sha256(fingerprint).hexdigest()[:32]


class LiveAttempt(Struct, gc=False):
    """An attempt that is open in the journal."""

    job: int
    id: int
    destination: Destination
    request: Request
    check: Check | None = None
    """An inherited attempt has none unless it is adopted."""
    inherited: bool = False
    is_foreign: bool = False
    """Whether it is another user's, so that it cannot be cancelled."""
    has_reported: bool = False
    """Whether its back end has said that it waits or runs."""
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


class RunState:
    """A run's jobs and open attempts. Its methods keep the reports, tally and journal in step."""

    def __init__(self, journal: Journal, plan: Plan, machine: Machine) -> None:
        self.journal, self.layout, self.machine = journal, journal.layout, machine
        self.specs, self.reports, self._plan = plan.graph.jobs, plan.reports, plan
        self.tally = Tally()
        self._user = os.geteuid()
        self.ids = array("q")
        """Each job's id in the journal, by its index."""
        self.checks: dict[int, tuple[Check, float]] = {}
        """The check of each job that waits for room, and when it was made."""
        self.live: dict[str, LiveAttempt] = {}
        self.staging: dict[str, tuple[int, int]] = {}
        """By attempt: how many bytes it has staged, and of how many."""
        self.committed = 0.0
        """When the last commit was, on the monotonic clock."""
        self._spent: list[str] = []
        """The output folders of attempts that the next commit closes."""

    def enter(self, jobs: Sequence[int]) -> dict[int, JobNode]:
        """Record new jobs, and make their nodes, with priorities from earlier runs' times."""
        plan, journal, tally = self._plan, self.journal, self.tally
        nodes, seconds = {}, {}
        self.ids.extend(repeat(0, len(self.specs) - len(self.ids)))
        for job in jobs:
            name, spec = self.specs.names[job], self.specs.kinds[job]
            number = self.ids[job] = plan.stored.id_of(name) or journal.new_job()
            tally.move(spec.group, None, State.WAITING)
            if not spec.expand:
                journal.put_job(number, spec.group, self.reports[job])
            if record := journal.record(plan.record_of(name)):
                seconds[job] = record.seconds
                tally.time(spec.group, record.seconds)
            destination, demand = plan.place(spec, record)
            nodes[job] = JobNode(destination.name, demand, 0.0)
        usual = sum(seconds.values()) / len(seconds) if seconds else 1.0
        for job in jobs:
            if job not in seconds:
                group = tally.group(self.specs.kinds[job].group)
                seconds[job] = group.seconds / group.timed if group.timed else usual
        rooms = (destination.capacity for destination in plan.destinations)
        slots = sum(min(room.jobs, room.cpu // 1000) for room in rooms)
        for job, priority in priorities(plan.graph, jobs, seconds, slots).items():
            nodes[job].priority = priority
        if journal.durable and jobs:
            journal.put_graph(self._graph_part(jobs))
        return nodes

    def _graph_part(self, jobs: Sequence[int]) -> GraphPart:
        placements, specs = self._plan.placements, self.specs
        placed = []
        numbers = dict.fromkeys(islice(placements, 1), 0)
        if len(placements) > 1:
            placed = [numbers.setdefault(specs.kinds[job].options, len(numbers)) for job in jobs]
        shown = []
        if any(specs.kinds[job].shown for job in jobs):
            shown = [Raw(json.encode(specs[job].shown)) for job in jobs]
        return GraphPart(
            jobs,
            list(map(self.ids.__getitem__, jobs)),
            list(map(self._plan.graph.parents.__getitem__, jobs)),
            [
                (destination.name, demand)
                for destination, demand in map(placements.__getitem__, numbers)
            ],
            placed,
            shown,
        )

    def move(self, job: int, state: State, write: bool = True) -> None:
        report, group = self.reports[job], self.specs.kinds[job].group
        self.tally.move(group, report.state, state)
        report.state = state
        if write:
            self.journal.put_job(self.ids[job], group, report)

    def withdraw(self, job: int) -> None:
        """Take a placeholder out of the reports, once its jobs have been added."""
        self.tally.move(self.specs[job].group, self.reports.pop(job).state, None)

    def succeed(self, live: LiveAttempt, spec: JobSpec) -> Record:
        """Record the success of an attempt whose outputs are published."""
        outcome, check, report = live.outcome, live.check, self.reports[live.job]
        assert outcome and check
        result = report.result = outcome.get("result")
        report.exit_code, report.failure = 0, None
        seconds = report.seconds = outcome.get("seconds", 0.0)
        record = Record(Raw(check.fingerprint), outcome["key"], seconds, result=result)
        if "outputs" in outcome:
            record.outputs = [made[1] if made else None for made in outcome["outputs"]]
            if (layout := self.layout).elsewhere:
                record.temps = layout.elsewhere.get(layout.temp(spec.name), "")
        record.packages = outcome.get("packages")
        origin = self.origin_of(live)
        self.note_software(spec, outcome, record, origin)
        if "strays" in outcome:
            from batchyard.snapshot.source.syntax import with_syntax

            relative, untracked = self.layout.relative, outcome["strays"]
            reads_docs = bool(spec.call and DOCSTRINGS in (spec.call.extra or ()))
            record.untracked_imports = {
                relative(path): with_syntax(path, digest, reads_docs)
                for path, digest in untracked.items()
            }
        if live.request.demand.memory > spec.options.memory_bytes and not spec.options.later_memory:
            record.memory = (spec.options.memory_bytes, live.request.demand.memory)
        self.tally.time(spec.group, seconds)
        self.inherit_stand_ins(check, record)
        self.put_record(live.job, record, check, origin)
        self.close(live, "ok")
        # At once, so that no commit can close the attempt without the record.
        self.move(live.job, State.SUCCEEDED)
        return record

    def note_software(
        self, spec: JobSpec, outcome: "Outcome", record: Record, origin: Origin
    ) -> None:
        if self._plan.software and (need := self._plan.software.need_of(spec)):
            if listing := need.succeeded(outcome, record):
                self.journal.put_function(*listing)
                origin.environment = listing[0]

    def origin_of(self, live: LiveAttempt) -> Origin:
        assert live.outcome
        user = self.layout.owner_of(live.outcome["key"]) if live.inherited else self._user
        return origins.of_attempt(live.outcome, user, live.request.provider_id)

    def put_record(self, job: int, record: Record, check: Check, origin: Origin | None) -> None:
        """Make `record` the job's own. One that is new comes with who made it, where and when."""
        spec, journal, number = self.specs[job], self.journal, self.ids[job]
        if not journal.durable:
            return
        if origin:
            record.shown = spec.shown
            if spec.call and spec.call.parts is not NO_PARTS:
                from batchyard.snapshot.arguments import parts_of

                record.arguments = parts_of(spec.call, self.layout.root)
            origins.add_definition(origin, self._plan.graph, self.reports, job, check.seen)
            if record.outputs:
                record.declared = {variable.name: variable.paths() for variable in spec.outputs}
                paths = (path for _, _, path in files_of(spec.outputs))
                origin.outputs = list(zip(paths, record.outputs, strict=True))
            if record.packages:
                origin.packages = record.packages
            record.origin = journal.put_origin(number, origin, spec.script)
        if check.previous and not spec.outputs:
            self._set_result_aside(job, check.previous, record)
        self.reports[job].origin = record.origin
        journal.put_record(number, record)

    @staticmethod
    def inherit_stand_ins(check: Check, record: Record) -> None:
        """They hold for the Temps that an accepted job makes at last, and for the same bytes again."""
        if last := check.previous:
            is_first = last.accepted and bytes(last.fingerprint) == check.fingerprint
            if is_first or last.outputs == record.outputs:
                record.stand_ins = last.stand_ins

    def release_after_commit(self, folder: str) -> None:
        self._spent.append(folder)

    def _set_result_aside(self, job: int, previous: Record, record: Record) -> None:
        spec, old = self.specs[job], bytes(previous.fingerprint)
        if not spec.options.cache:
            self.journal.drop_earlier_results(self.ids[job])
        elif old != bytes(record.fingerprint):
            self.journal.put_earlier_result(self.ids[job], _digest_of(old), previous)

    def close(self, live: LiveAttempt, status: str) -> None:
        assert live.outcome
        self.journal.close_attempt(live.id, status, live.outcome)
        if live.outcome["status"] == "ok" and "private" in live.outcome:
            self._spent.append(self.layout.rebased(live.outcome["private"]))

    def commit(self) -> None:
        self.journal.commit(files := self._plan.contents.take_changes())
        self._plan.known_files.committed(files)
        self.committed = time.monotonic()
        # Only after the commit: an open attempt's folder must not become another attempt's.
        while self._spent:
            folders.release(self._spent.pop())
