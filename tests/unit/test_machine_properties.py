"""Drives the pure core through random graphs, failures, repeated and late events, and restarts."""

from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from batchyard.core.graph import Graph
from batchyard.core.machine import Attempt, Machine, Node, Verdict
from batchyard.core.options import Options
from batchyard.core.pool import Capacity, Demand
from batchyard.core.spec import FileSpec, JobSpec, Variable
from batchyard.core.states import DONE, State

pytestmark = pytest.mark.slow

CAPACITY = Capacity(cpu=4000, memory=8, jobs=3, gpus=("a", "b"))
ENDINGS = ["ok"] * 6 + ["exit", "timeout", "memory", "lost", "preempted", "void"]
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
    version: int
    status: str | None = None
    is_cancelled: bool = False


class World(RuleBasedStateMachine):
    @initialize(jobs=specs(), fail_fast=st.booleans())
    def begin(self, jobs, fail_fast):
        self.graph = Graph(lambda path: "/" + path)
        assert self.graph.extend(jobs) == []
        self.fail_fast = fail_fast
        self.versions = Counter()
        self.published = set()
        self.open, self.history = {}, {}
        self.runs = self.now = 0
        self.restart(edit=None, split=0)

    def node(self, job):
        options = self.graph.jobs[job].options
        demand = Demand(options.cpu, options.memory, options.gpus, options.limit)
        node = Node("t", demand, priority=job % 3)
        for key, real in self.open.items():
            if real.job == job:
                node.attempt = Attempt(key, "t", real.demand, real.devices)
        return node

    @rule(edit=st.none() | PICK, split=PICK)
    def restart(self, edit, split):
        """The driver dies. Attempts go on, and a job may be edited before the next one starts."""
        count = len(self.graph.jobs)
        if edit is not None:
            self.versions[edit % count] += 1
        self.runs += 1
        self.machine = Machine(self.graph, f"run{self.runs}", self.fail_fast)
        self.machine.set_target("t", CAPACITY)
        self.judging, self.publishing, self.states = [], [], {}
        self.tries = Counter()
        # Jobs may join while it runs, as long as they bring no attempt.
        first = max([count - split % count, *(real.job + 1 for real in self.open.values())])
        self.late = range(first, count)
        self.machine.add({job: self.node(job) for job in range(first)})
        self.obey()

    def obey(self):
        while instructions := self.machine.instructions(self.now):
            for order in instructions:
                getattr(self, "on_" + type(order).__name__.lower())(order)

    def on_judge(self, order):
        self.judging.append(order.job)

    def on_submit(self, order):
        job, spec = order.job, self.graph.jobs[order.job]
        for parent in self.graph.parents[job]:
            if self.states[parent] not in DONE and not spec.options.always_run:
                assert self.machine.nodes[parent].tolerated
                assert parent not in self.graph.feeders(job, required=True)
        assert not self.machine.cancelled
        assert order.key not in self.history
        assert all(real.job != job for real in self.open.values()), "two attempts at once"
        assert (job, self.versions[job]) not in self.published, "finished work is run again"
        self.tries[job] += 1
        assert self.tries[job] <= 1 + spec.options.retries + 5 + 1
        real = Real(job, order.demand, order.devices, self.versions[job])
        self.open[order.key] = self.history[order.key] = real

    def on_cancel(self, order):
        self.history[order.key].is_cancelled = True

    def on_publish(self, order):
        real = self.open[order.key]
        assert (real.status, real.version) == ("ok", self.versions[order.job])
        self.publishing.append(order)

    def on_close(self, order):
        assert self.open.pop(order.key).status, "closed while it still runs"

    def on_settled(self, order):
        assert order.job not in self.states, "settled twice"
        assert all(real.job != order.job for real in self.open.values())
        if order.state in DONE:
            assert (order.job, self.versions[order.job]) in self.published
        self.states[order.job] = order.state

    def running(self):
        return [key for key, real in self.open.items() if real.status is None]

    @precondition(lambda self: self.late)
    @rule()
    def add_jobs(self):
        self.machine.add({job: self.node(job) for job in self.late})
        self.late = ()
        self.obey()

    @precondition(lambda self: self.judging)
    @rule(pick=PICK)
    def judge(self, pick):
        job = self.judging.pop(pick % len(self.judging))
        version = self.versions[job]
        if (job, version) in self.published:
            verdict = Verdict.REUSE
        elif any((real.job, real.version) == (job, version) for real in self.open.values()):
            verdict = Verdict.ADOPT
        else:
            verdict = Verdict.RUN
        self.machine.judged(job, verdict)
        self.obey()

    @rule()
    def judge_all(self):
        if self.late:
            self.add_jobs()
        while self.judging:
            self.judge(0)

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
        done = (order.job, self.open.pop(order.key).version)
        assert done not in self.published, "succeeded twice"
        self.published.add(done)
        for _ in range(2):
            self.machine.published(order.job, order.key)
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
        self.judge_all()
        for turn in range(500):
            if not self.machine.unsettled:
                break
            self.let_time_pass()
            self.judge_all()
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
        if not self.machine.cancelled and not self.fail_fast:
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
