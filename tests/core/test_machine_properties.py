"""Drives the pure core through random graphs, failures, late events, restarts and cleaning."""

import os
import random
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from batchyard.core.graph import Graph
from batchyard.core.machine import Machine
from batchyard.core.nodes import Attempt, Decision, JobNode, Phase
from batchyard.core.options import Options
from batchyard.core.pool import Capacity, Demand
from batchyard.core.spec import FileSpec, JobSpec, Variable
from batchyard.core.states import DONE, State

pytestmark = pytest.mark.slow

CAPACITY = Capacity(cpu=4000, memory=8, jobs=3, gpus=("a", "b"))
ENDINGS = ["ok"] * 6 + ["exit", "timeout", "memory", "lost", "preempted", "void"]
REMAKES = int(os.environ.get("BATCHYARD_TEST_SEEDS", "600"))
PICK = st.integers(0, 1000)


@st.composite
def specs(draw):
    jobs = []
    for job in range(draw(st.integers(4, 9))):
        earlier = st.lists(st.integers(0, job - 1), max_size=2, unique=True) if job else st.just([])
        if draw(st.booleans()):
            earlier = st.just([])
        inputs = tuple(
            Variable(f"v{p}", (FileSpec(f"out{p}"),), draw(st.sampled_from(["one", "list"])))
            for p in draw(earlier)
        )
        options = Options(
            cpu=draw(st.sampled_from([500, 1000, 1000, 3000, 4000])),
            memory=draw(st.sampled_from([0, 1, 5])),
            gpus=draw(st.sampled_from([0, 0, 500, 1000, 2000])),
            limit=draw(st.sampled_from([(), (("site", 1),)])),
            retries=draw(st.integers(0, 2)),
            allow_failure=draw(st.sampled_from([False, False, True])),
            always_run=draw(st.sampled_from([False, False, False, True])),
        )
        outputs = (Variable("out", (FileSpec(f"out{job}"),)),)
        after = tuple(draw(earlier))
        jobs.append(JobSpec(f"j{job}", "g", options, "x", None, inputs, outputs, (), after))
    return jobs


@dataclass
class Real:
    """An attempt as it is in the world, whatever any driver knows."""

    job: int
    demand: Demand
    devices: tuple
    version: tuple
    status: str | None = None
    is_cancelled: bool = False


class World(RuleBasedStateMachine):
    @initialize(jobs=specs(), fail_fast=st.booleans())
    def begin(self, jobs, fail_fast):
        self.graph = Graph(lambda path: "/" + path)
        assert self.graph.extend(jobs) == []
        self.fail_fast = fail_fast
        self.edits, self.contents = Counter(), Counter()
        self.published, self.removed = {}, set()
        self.open, self.history = {}, {}
        self.runs = self.now = 0
        self.restart(edit=None, split=0)

    def node(self, job):
        options = self.graph.jobs[job].options
        demand = Demand(options.cpu, options.memory, options.gpus, options.limit)
        node = JobNode("t", demand, priority=job % 3)
        for key, real in self.open.items():
            if real.job == job:
                node.attempt = Attempt(key, "t", real.demand, real.devices)
        return node

    def version(self, job):
        """Its fingerprint: its own text, and what it reads."""
        read = [p for p in sorted(self.graph.feeders(job)) if self.states.get(p) in DONE]
        return self.edits[job], [(parent, self.contents[parent]) for parent in read]

    @precondition(lambda self: not self.open)
    @rule(spared=st.sets(st.integers(0, 8), max_size=2), edit=PICK, other=PICK)
    def clean_and_edit(self, spared, edit, other):
        self.removed |= self.published.keys() - spared
        self.edits[other % len(self.graph.jobs)] += 1
        self.restart(edit, split=0)

    @rule()
    def succeed_all(self):
        for _ in self.graph.jobs:
            self.check_all()
            for _ in self.running():
                self.end(0, "ok", is_heard=True)
            while self.publishing:
                self.publish(0)

    @rule(edit=st.none() | PICK, split=PICK)
    def restart(self, edit, split):
        """The driver dies. Attempts go on, and a job may be edited before the next one starts."""
        count = len(self.graph.jobs)
        if edit is not None:
            self.edits[edit % count] += 1
        self.runs += 1
        # Some rules repeat an event, or send one too late. It must then have no effect.
        self.machine = Machine(self.graph, f"run{self.runs}", self.fail_fast, on_unexpected=len)
        self.machine.set_target("t", CAPACITY)
        self.checking, self.publishing, self.states = [], [], {}
        self.tries, self.wanted, self.succeeded = Counter(), set(), set()
        self.unwanted = set()
        # Jobs may join while it runs, as long as they bring no attempt.
        first = max([count - split % count, *(real.job + 1 for real in self.open.values())])
        self.late = range(first, count)
        self.machine.add({job: self.node(job) for job in range(first)})
        self.obey()

    def obey(self):
        while instructions := self.machine.instructions(self.now):
            for order in instructions:
                getattr(self, "on_" + type(order).__name__.lower())(order)

    def on_checkreuse(self, order):
        self.checking.append(order.job)

    def on_submit(self, order):
        job, spec = order.job, self.graph.jobs[order.job]
        for parent in self.graph.parents[job]:
            if self.states[parent] not in DONE and not spec.options.always_run:
                assert self.machine.nodes[parent].tolerated
                assert parent not in self.graph.feeders(job, required=True)
        assert not self.machine.cancelled and job not in self.unwanted
        assert order.key not in self.history
        assert all(real.job != job for real in self.open.values()), "two attempts at once"
        is_remade = job in self.wanted and job in self.removed
        assert self.published.get(job) != self.version(job) or is_remade, "done work is run again"
        assert not self.needed(job), "an input is not there"
        self.tries[job] += 1
        assert self.tries[job] <= 1 + spec.options.retries + 5 + 1 + len(self.wanted)
        real = Real(job, order.demand, order.devices, self.version(job))
        self.open[order.key] = self.history[order.key] = real

    def on_cancel(self, order):
        self.history[order.key].is_cancelled = True

    def on_publish(self, order):
        real = self.open[order.key]
        assert (real.status, real.version) == ("ok", self.version(order.job))
        self.publishing.append(order)

    def on_close(self, order):
        assert self.open.pop(order.key).status, "closed while it still runs"

    def on_settled(self, order):
        assert order.job not in self.states, "settled twice"
        assert all(real.job != order.job for real in self.open.values())
        if order.state in DONE:
            assert self.published[order.job] == self.version(order.job)
            assert (order.state is State.SUCCEEDED) == (order.job in self.succeeded)
        self.states[order.job] = order.state

    def on_reopened(self, order):
        assert self.states.pop(order.job, State.SUCCEEDED) in DONE

    def needed(self, job):
        return [parent for parent, _ in self.version(job)[1] if parent in self.removed]

    def running(self):
        return [key for key, real in self.open.items() if real.status is None]

    @precondition(lambda self: self.late)
    @rule()
    def add_jobs(self):
        self.machine.add({job: self.node(job) for job in self.late})
        self.late = ()
        self.obey()

    @precondition(lambda self: self.checking)
    @rule(pick=PICK)
    def check(self, pick):
        job = self.checking.pop(pick % len(self.checking))
        version = self.version(job)
        if self.machine.nodes[job].phase is not Phase.CHECKING:
            self.machine.decided(job, Decision.RUN)  # Too late, so it must have no effect.
            self.obey()
            return
        assert all(parent in self.states for parent in self.graph.parents[job])
        attempt = self.machine.nodes[job].attempt
        if self.published.get(job) == version and job not in self.wanted & self.removed:
            decision = Decision.REUSE
        elif attempt and not attempt.given_up and self.open[attempt.key].version == version:
            decision = Decision.ADOPT
        elif makers := self.needed(job):
            self.wanted.update(makers)
            self.machine.remake(makers)
            self.obey()
            return
        else:
            decision = Decision.RUN
        self.machine.decided(job, decision)
        self.obey()

    @rule()
    def check_all(self):
        if self.late:
            self.add_jobs()
        while self.checking:
            self.check(0)

    @precondition(lambda self: self.running())
    @rule(pick=PICK, status=st.sampled_from(ENDINGS), is_heard=st.booleans())
    def end(self, pick, status, is_heard):
        running = self.running()
        key = running[pick % len(running)]
        real = self.open[key]
        real.status = "cancelled" if real.is_cancelled and pick % 2 else status
        if is_heard:
            self.hear(key)

    def hear(self, key):
        real = self.history[key]
        if real.job in self.machine.nodes:
            self.machine.ended(real.job, key, real.status, peak_memory=1)
            self.obey()

    @precondition(lambda self: any(real.status for real in self.history.values()))
    @rule(pick=PICK)
    def hear_late_or_again(self, pick):
        ended = [key for key, real in self.history.items() if real.status]
        self.hear(ended[pick % len(ended)])

    @precondition(lambda self: self.publishing)
    @rule(pick=PICK)
    def publish(self, pick):
        order = self.publishing.pop(pick % len(self.publishing))
        job, version = order.job, self.open.pop(order.key).version
        assert self.published.get(job) != version or job in self.removed, "succeeded twice"
        self.published[job] = version
        self.removed.discard(job)
        self.succeeded.add(job)
        # Every other job makes different bytes each time.
        self.contents[job] += job % 2
        for _ in range(2):
            self.machine.published(order.job, order.key)
        self.obey()

    @precondition(lambda self: self.publishing)
    @rule(pick=PICK)
    def lose_outputs(self, pick):
        order = self.publishing.pop(pick % len(self.publishing))
        self.open[order.key].status = "lost"
        self.machine.published(order.job, order.key, "lost")
        self.obey()

    @rule()
    def let_time_pass(self):
        self.now += 100
        self.obey()

    @precondition(lambda self: self.now > 200)
    @rule()
    def cancel(self):
        self.machine.cancel()
        self.obey()

    @rule(pick=PICK)
    def cancel_job(self, pick):
        job = pick % len(self.machine.nodes)
        if self.machine.cancel_job(job):
            self.unwanted.add(job)
        self.obey()

    @invariant()
    def capacity_is_never_exceeded(self):
        running = [self.open[key] for key in self.running()]
        assert len(running) <= CAPACITY.jobs
        assert sum(real.demand.cpu for real in running) <= CAPACITY.cpu
        assert sum(real.demand.memory for real in running) <= CAPACITY.memory
        assert sum(bool(real.demand.labels) for real in running) <= 1
        for device in CAPACITY.gpus:
            assert sum(min(r.demand.gpus, 1000) for r in running if device in r.devices) <= 1000
        assert all(len(real.devices) == -(-real.demand.gpus // 1000) for real in running)

    def teardown(self):
        """Every run ends, even if all that is left fails."""
        if not hasattr(self, "machine"):
            return
        self.check_all()
        for turn in range(500):
            if not self.machine.unsettled:
                break
            self.let_time_pass()
            self.check_all()
            self.capacity_is_never_exceeded()
            if self.running():
                self.end(1, ENDINGS[(turn + self.runs) % len(ENDINGS)], is_heard=False)
            for key in [key for key, real in self.open.items() if real.status]:
                self.hear(key)
            while self.publishing:
                self.publish(0)
            self.capacity_is_never_exceeded()
        assert len(self.states) == len(self.graph.jobs)
        assert not self.open
        for job, state in self.states.items():
            if state in DONE:
                assert self.published[job] == self.version(job), "it stands on bytes that are gone"
        if not (self.machine.cancelled or self.fail_fast or self.unwanted):
            assert State.CANCELLED not in self.states.values()


TestWorld = World.TestCase
TestWorld.settings = settings(
    max_examples=100,
    stateful_step_count=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def dense_specs(chance):
    jobs = []
    for job in range(9):
        read = chance.sample(range(job), min(job, chance.randint(0, 2)))
        inputs = tuple(Variable(f"v{p}", (FileSpec(f"out{p}"),), "list") for p in read)
        rare = {name: chance.random() < 0.15 for name in ("allow_failure", "always_run")}
        options = Options(cpu=chance.choice([1000, 3000]), retries=1, **rare)
        outputs = (Variable("out", (FileSpec(f"out{job}"),)),)
        jobs.append(JobSpec(f"j{job}", "g", options, "x", None, inputs, outputs))
    return jobs


def test_a_revival_may_come_whatever_the_jobs_below_it_are_doing(monkeypatch):
    """Few of the histories above get that far, so these begin with a finished, cleaned batch."""
    met, block = set(), Machine._block

    def noting(machine, job, node):
        met.add(node.phase)
        block(machine, job, node)

    monkeypatch.setattr(Machine, "_block", noting)
    for seed in range(REMAKES):
        chance, world = random.Random(seed), World()
        world.begin(dense_specs(chance), fail_fast=seed % 7 == 0)
        world.succeed_all()
        world.removed = set(chance.sample(range(9), 4))
        world.edits.update(chance.sample(range(2, 9), 4))
        if seed % 2:
            # A driver leaves attempts, which edits then put out of date.
            removed, world.removed = world.removed, set()
            world.restart(None, 0)
            world.check_all()
            world.removed = removed
            world.edits.update(real.job for real in world.open.values())
        world.restart(None, 0)
        for _ in range(80):
            pick, luck = chance.randrange(1000), chance.random()
            if luck < 0.35 and world.checking:
                # The earliest often stays behind, as one that must hash a large file does.
                world.check(-1 if pick % 4 else pick)
            elif 0.35 < luck < 0.7 and world.running():
                world.end(pick, chance.choice(ENDINGS), is_heard=True)
            elif 0.7 < luck < 0.87 and world.publishing:
                world.publish(pick) if pick % 5 else world.lose_outputs(pick)
            elif 0.87 < luck < 0.9:
                world.let_time_pass()
            elif 0.9 < luck < 0.92:
                world.cancel_job(pick)
            elif 0.94 < luck < 0.99:
                running = [real.job for real in world.open.values()]
                world.restart(chance.choice([None, pick, *running * 2]), 0)
            elif luck > 0.997:
                world.cancel()
            world.capacity_is_never_exceeded()
        world.teardown()
    assert met == set(Phase)
