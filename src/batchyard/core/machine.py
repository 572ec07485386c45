"""The state machine of a run: events go in as method calls, and instructions come out.

It does no I/O and reads no clock. The driver carries the instructions out, and reports back.
"""

from collections.abc import Callable, Iterable, Mapping
from heapq import heappop, heappush

from msgspec import structs

from batchyard.runtime.protocol import key_of

from .graph import Graph
from .instructions import Cancel, CheckReuse, Close, Instruction, Publish, Reopened, Settled, Submit
from .nodes import Attempt, Decision, JobNode, Phase
from .pool import Capacity, Labels, Pool
from .retries import Budget, doubled
from .states import DONE, State

_BACKLOG_SECONDS = 0.1
"""How much work may wait in a target's own queue, where a more urgent job cannot pass it."""


def _raise(event: str) -> None:
    raise AssertionError(f"unexpected event: {event}")


class Machine:
    """Decides what happens next to each job of one run."""

    def __init__(
        self,
        graph: Graph,
        token: str,
        fail_fast: int = 0,
        log: Callable[[str], object] | None = None,
        on_unexpected: Callable[[str], object] = _raise,
    ) -> None:
        """`log` gets each transition. `on_unexpected` gets an event that fits no job's phase."""
        self._log, self._on_unexpected = log, on_unexpected
        self._cause = ""
        """For the log: the event that is being dealt with."""
        self.nodes: dict[int, JobNode] = {}
        self.unsettled = 0
        self.cancelled = False
        self._graph, self._kinds = graph, graph.jobs.kinds
        self._token = token
        self._fail_fast = fail_fast
        """So many failures end the run, unless it is 0."""
        self._failures = 0
        self._failing = False
        self._labels = Labels()
        self._pools: dict[str, Pool] = {}
        self._children: dict[int, tuple[int] | list[int]] = {}
        """By job: those that wait for it. The parents that a job has to itself share one tuple."""
        self._paused: list[tuple[float, int]] = []
        self._rounds: dict[str, int] = {}
        """By group: how many of its jobs fit in `_BACKLOG_SECONDS`, one after another."""
        self._undecided: set[int] = set()
        """Jobs with an inherited attempt that is neither adopted nor given up yet."""
        self._outdated: set[int] = set()
        self._recalled: set[int] = set()
        """Jobs that were ready and wait again, but are still in their pool's queue."""
        self._overtaken: set[int] = set()
        """Jobs that were being published when an ancestor was reopened."""
        self._unwanted: set[int] = set()
        """Jobs that were cancelled one by one."""
        self._submitted = 0
        self._now = 0.0
        self._out: list[Instruction] = []

    # Events

    def set_target(self, target: str, capacity: Capacity) -> None:
        if target in self._pools:
            self._pools[target].learn_gpus(capacity.gpus)
        else:
            self._pools[target] = Pool(capacity, self._labels)

    def add(self, nodes: Mapping[int, JobNode]) -> None:
        """Take on jobs, parents first. One may bring the attempt that an earlier driver left."""
        self._cause = "it joined the run"
        for job, node in nodes.items():
            self.nodes[job] = node
            self.unsettled += 1
            if node.demand.labels:
                self._labels.declare(node.demand)
            if attempt := node.attempt:
                self._pools[attempt.target].hold(attempt.demand, attempt.devices)
                self._pools[attempt.target].forgo_backlog()
                self._undecided.add(job)
            alone = (job,)
            for parent in self._graph.parents[job]:
                other = self.nodes[parent]
                if other.phase is not Phase.SETTLED:
                    node.unsettled_parents += 1
                    self._add_child(parent, alone)
                elif other.state not in DONE:
                    node.parent_failed = True
            if self._is_halted(job):
                self._conclude(job, node, State.CANCELLED)
            elif not node.unsettled_parents and (state := self._unblock(job, node)):
                self._conclude(job, node, state)

    def decided(self, job: int, decision: Decision) -> None:
        node = self.nodes[job]
        if node.phase is not Phase.CHECKING:
            # A cancellation or a remake may have overtaken the check.
            if node.phase not in (Phase.SETTLED, Phase.CLEARING, Phase.BLOCKED):
                self._on_unexpected(f"a reuse check ended, and {self._describe(job)}")
            return
        if self._log:
            self._cause = (
                f'the check of "{self._graph.jobs.names[job]}" said {decision.name.lower()}'
            )
        attempt = node.attempt
        if decision is Decision.REUSE:
            has_run = node.state is State.SUCCEEDED
            self._conclude(job, node, node.state if has_run else State.REUSED)
        elif decision is Decision.FAIL:
            self._conclude(job, node, State.FAILED)
        elif decision is Decision.ADOPT and attempt and not attempt.given_up:
            self._undecided.discard(job)
            self._enter(job, node, Phase.SUBMITTED)
            if attempt.status:
                self._take_outcome(job, node, attempt)
        else:
            if decision is Decision.RUN and self._undecided:
                self._outdate_descendants(job)
            self._conclude(job, node, None)

    def ended(
        self,
        job: int,
        key: str,
        status: str,
        seconds: float = 1.0,
        peak_memory: int = 0,
        exit_code: int | None = None,
    ) -> None:
        """An attempt is over, and nothing of it is left running."""
        node = self.nodes[job]
        attempt = node.attempt
        if attempt is None or attempt.key != key or attempt.status:
            self._on_unexpected(f"attempt {key} ended, and {self._describe(job)}")
            return
        if self._log:
            self._cause = f"attempt {key} ended as {status}"
        attempt.status, attempt.peak_memory, attempt.exit_code = status, peak_memory, exit_code
        self._pools[attempt.target].release(attempt.demand, attempt.devices)
        may_backlog = status == "ok" and not self._fail_fast
        rounds = int(_BACKLOG_SECONDS / max(seconds, 1e-4)) if may_backlog else 0
        self._rounds[self._kinds[job].group] = rounds
        if node.phase is Phase.SUBMITTED:
            self._take_outcome(job, node, attempt)
        elif node.phase is Phase.CLEARING:
            self._conclude(job, node, node.then)

    def published(self, job: int, key: str, status: str = "ok") -> None:
        """Publishing is over: "ok", "lost" (outputs not whole), "void" (inputs changed) or a failure."""
        node = self.nodes[job]
        attempt = node.attempt
        if node.phase is not Phase.PUBLISHING or attempt is None or attempt.key != key:
            self._on_unexpected(f"attempt {key} was published, and {self._describe(job)}")
            return
        if self._log:
            self._cause = f"publishing attempt {key} ended as {status}"
        if status in ("lost", "void"):
            attempt.status = status
            self._take_outcome(job, node, attempt)
        else:
            node.attempt = None
            if status != "ok" or job not in self._overtaken:
                self._settle(job, node, State.SUCCEEDED if status == "ok" else State.FAILED)
                return
            node.state = State.SUCCEEDED
            self._out.append(Reopened(job))
        if job in self._overtaken and node.phase in (Phase.PUBLISHING, Phase.PAUSED):
            self._overtaken.remove(job)
            self._enter(job, node, Phase.BLOCKED)
            if not node.unsettled_parents and (state := self._unblock(job, node)):
                self._conclude(job, node, state)

    def remake(self, jobs: Iterable[int]) -> None:
        """Reopen these done jobs, because a job that is being checked needs their removed Temps.

        They may make other bytes than before, so all their descendants wait and are checked again.
        A descendant's running attempt goes on, and may then be adopted.
        """
        stack, self._cause = [], "a removed Temp is needed again"
        for job in jobs:
            if (node := self.nodes[job]).phase is Phase.SETTLED:
                self._reopen(job, node)
                self._check(job, node)
                stack.append(job)
        while stack:
            parent = stack.pop()
            for child in self._graph.children(parent):
                if (other := self.nodes.get(child)) and self._can_wait(child, other):
                    other.unsettled_parents += 1
                    self._add_child(parent, (child,))
                    if other.phase is Phase.SETTLED:
                        self._reopen(child, other)
                        stack.append(child)
                    self._block(child, other)

    def cancel(self) -> None:
        self.cancelled, self._cause = True, "the run was cancelled"
        self._halt()

    def cancel_job(self, job: int) -> bool:
        """End one job, so that what needs it is skipped. False if it is too late for that."""
        node = self.nodes[job]
        if node.phase in (Phase.PUBLISHING, Phase.SETTLED):
            return False
        if not self._is_halted(job) or node.phase is Phase.BLOCKED:
            self._unwanted.add(job)
            self._cause = "it was cancelled"
            if node.phase is Phase.SUBMITTED and node.attempt:
                self._out.append(Cancel(job, node.attempt.key))
            elif node.phase is not Phase.CLEARING:
                if node.phase is Phase.READY:
                    self._recalled.add(job)
                self._conclude(job, node, State.CANCELLED)
        return True

    def instructions(self, now: float) -> list[Instruction]:
        """The instructions that are due. Room is granted last, so that the most urgent jobs win."""
        self._now = now
        if self._recalled:
            self._withdraw_recalled()
        if self._fail_fast and self._failing:
            self._fail_fast, self._cause = 0, "a job failed, and the run has fail_fast"
            self._halt()
        while self._paused and self._paused[0][0] <= now:
            job = heappop(self._paused)[1]
            if (node := self.nodes.get(job)) and node.phase is Phase.PAUSED:
                self._cause = "its pause is over"
                self._check(job, node)
        if not self._out:
            for pool in self._pools.values():
                for job, devices in pool.grants(self._rounds_for):
                    self._submit(job, devices)
        out, self._out = self._out, []
        return out

    def next_due(self) -> float | None:
        """When `instructions` will have something without another event."""
        return self._paused[0][0] if self._paused else None

    # Transitions

    def _describe(self, job: int) -> str:
        return f'job "{self._graph.jobs.names[job]}" is {self.nodes[job].phase.name.lower()}'

    def _enter(self, job: int, node: JobNode, phase: Phase) -> None:
        if self._log:
            new = node.state if phase is Phase.SETTLED else phase.name.lower()
            name = self._graph.jobs.names[job]
            self._log(f'job "{name}": {node.phase.name.lower()} -> {new}, as {self._cause}')
        node.phase = phase

    def _add_child(self, parent: int, child: tuple[int]) -> None:
        children = self._children.get(parent)
        if isinstance(children, list):
            children += child
        else:
            self._children[parent] = [*children, *child] if children else child

    def _rounds_for(self, job: int) -> int:
        return self._rounds.get(self._kinds[job].group, 0)

    def _is_halted(self, job: int) -> bool:
        if self.cancelled or job in self._unwanted:
            return True
        return self._failing and not self._kinds[job].options.always_run

    def _check(self, job: int, node: JobNode) -> None:
        self._enter(job, node, Phase.CHECKING)
        self._out.append(CheckReuse(job))

    def _reopen(self, job: int, node: JobNode) -> None:
        self.unsettled += 1
        self._out.append(Reopened(job))

    def _can_wait(self, job: int, node: JobNode) -> bool:
        """Whether a job can be checked again. A failed job and an expanded placeholder cannot."""
        if node.phase is Phase.SETTLED:
            return node.state in DONE and not self._kinds[job].expand
        return node.phase is not Phase.CLEARING or node.then is None or node.then in DONE

    def _block(self, job: int, node: JobNode) -> None:
        if node.phase is Phase.PUBLISHING:
            self._overtaken.add(job)
            return
        if node.phase is Phase.READY:
            self._recalled.add(job)
        self._enter(job, node, Phase.BLOCKED)

    def _withdraw_recalled(self) -> None:
        for pool in self._pools.values():
            pool.withdraw(self._recalled)
        self._recalled.clear()

    def _unblock(self, job: int, node: JobNode) -> State | None:
        """Its parents have settled. Returns the state to end in, if it needs no check."""
        if node.parent_failed and not self._kinds[job].options.always_run:
            failed = [p for p in self._graph.parents[job] if self.nodes[p].state not in DONE]
            if not all(self.nodes[parent].tolerated for parent in failed):
                return State.SKIPPED
            if not self._graph.feeders(job, required=True).isdisjoint(failed):
                node.tolerated = True
                return State.SKIPPED
        if self._is_halted(job):
            return State.CANCELLED
        self._check(job, node)
        return None

    def _submit(self, job: int, devices: tuple[str, ...]) -> None:
        node = self.nodes[job]
        self._submitted += 1
        key = key_of(self._token, self._submitted)
        if self._log:
            self._cause = f'target "{node.target}" has room for attempt {key}'
        node.attempt = Attempt(key, node.target, node.demand, devices)
        self._enter(job, node, Phase.SUBMITTED)
        self._out.append(
            Submit(job, key, node.demand, devices, node.budget.own if node.budget else 0)
        )

    def _take_outcome(self, job: int, node: JobNode, attempt: Attempt) -> None:
        status = attempt.status or "lost"
        if status == "ok" and not attempt.given_up:
            self._enter(job, node, Phase.PUBLISHING)
            self._out.append(Publish(job, attempt.key))
            return
        node.attempt = None
        self._out.append(Close(job, attempt.key))
        if status == "withdrawn":
            self._settle(job, node, State.CANCELLED)
            return
        node.budget = node.budget or Budget()
        options = self._kinds[job].options
        pause = node.budget.spend(status, options, attempt.exit_code)
        if pause is None or self._is_halted(job):
            self._settle(job, node, State.FAILED if pause is None else State.CANCELLED)
            return
        capacity = self._pools[node.target].capacity
        if options.later_memory:
            memory = min(options.for_retry(node.budget.own).memory_bytes, capacity.memory)
            node.demand = structs.replace(node.demand, memory=memory)
        elif status == "memory":
            ceiling = min(capacity.most_memory, capacity.memory)
            asked = max(node.demand.memory, min(attempt.demand.memory, ceiling))
            memory = doubled(asked, attempt.peak_memory, ceiling)
            node.demand = structs.replace(node.demand, memory=memory)
        self._enter(job, node, Phase.PAUSED)
        heappush(self._paused, (self._now + pause, job))

    def _give_up(self, job: int, attempt: Attempt) -> None:
        self._undecided.discard(job)
        if not attempt.given_up and not attempt.status:
            self._out.append(Cancel(job, attempt.key))
        attempt.given_up = True

    def _clear(self, job: int, node: JobNode, then: State | None) -> bool:
        """Give up the job's attempt. False if it still runs, in which case `ended` continues."""
        if attempt := node.attempt:
            self._give_up(job, attempt)
            if not attempt.status:
                node.then = then
                self._enter(job, node, Phase.CLEARING)
                return False
            node.attempt = None
            self._out.append(Close(job, attempt.key))
        return True

    def _conclude(self, job: int, node: JobNode, then: State | None) -> None:
        """Once the job has no attempt, settle it in `then`, or queue it if that is None."""
        if not self._clear(job, node, then):
            return
        if then is None and not self._is_halted(job):
            self._enter(job, node, Phase.READY)
            self._pools[node.target].offer(job, node.demand, node.priority)
        else:
            self._settle(job, node, then or State.CANCELLED)

    def _settle(self, job: int, node: JobNode, state: State) -> None:
        stack = [(job, node, state)]
        while stack:
            job, node, state = stack.pop()
            node.state = state
            self._enter(job, node, Phase.SETTLED)
            self.unsettled -= 1
            self._out.append(Settled(job, state))
            if state is State.FAILED:
                node.tolerated = self._kinds[job].options.allow_failure
                self._failures += not node.tolerated
                self._failing |= 0 < self._fail_fast <= self._failures
            parent_failed = state not in DONE
            for child in self._children.pop(job, ()):
                other = self.nodes[child]
                other.unsettled_parents -= 1
                other.parent_failed |= parent_failed
                if other.unsettled_parents or other.phase is not Phase.BLOCKED:
                    continue
                then = self._unblock(child, other)
                if then is State.SKIPPED and self.cancelled:
                    then = State.CANCELLED
                if then and self._clear(child, other, then):
                    stack.append((child, other, then))

    def _outdate_descendants(self, job: int) -> None:
        """End inherited attempts that read what `job` will replace: they would hold its room."""
        stack = [job]
        while stack:
            parent = stack.pop()
            for child in self._children.get(parent, ()):
                if child not in self._outdated and parent in self._graph.feeders(child):
                    self._outdated.add(child)
                    stack.append(child)
                    attempt = self.nodes[child].attempt
                    if attempt and not attempt.status:
                        self._give_up(child, attempt)

    def _halt(self) -> None:
        self._withdraw_recalled()
        for pool in self._pools.values():
            for job in pool.withdraw_all():
                self._conclude(job, self.nodes[job], None)
        for job, node in self.nodes.items():
            if not self._is_halted(job):
                continue
            attempt = node.attempt
            if node.phase is Phase.SUBMITTED and attempt:
                # It is not given up: if it has just succeeded, its work is kept.
                self._out.append(Cancel(job, attempt.key))
            elif node.phase in (Phase.CHECKING, Phase.PAUSED):
                self._conclude(job, node, State.CANCELLED)
            elif node.phase is Phase.BLOCKED and attempt:
                self._give_up(job, attempt)
