"""The order in which the machine starts jobs, and how it deals with large graphs."""

from batchyard.backends.local import resources
from batchyard.core.graph import Graph
from batchyard.core.instructions import CheckReuse, Publish, Settled, Submit
from batchyard.core.machine import Machine
from batchyard.core.nodes import Decision, JobNode
from batchyard.core.options import Options
from batchyard.core.pool import Capacity, Demand
from batchyard.core.priorities import priorities
from batchyard.core.spec import FileSpec, JobSpec, Variable
from batchyard.core.states import State


def job(name, after=(), **options):
    return JobSpec(str(name), "g", Options(**options), after=tuple(after))


def simulate(specs, capacity, ending=lambda order: "ok", seconds=None):
    """Attempts end in the order in which they began. Returns them, and the jobs' last states."""
    graph = Graph(lambda path: "/" + path)
    assert graph.extend(specs) == []
    ranks = priorities(
        graph, graph.order, seconds or dict.fromkeys(graph.order, 1.0), capacity.jobs
    )
    machine = Machine(graph, "t")
    machine.set_target("t", capacity)
    demands = {
        j: Demand(s.options.cpu, s.options.memory, s.options.gpus) for j, s in enumerate(specs)
    }
    machine.add({j: JobNode("t", demands[j], ranks[j]) for j in graph.order})
    submitted, states, ended, now = [], {}, 0, 0
    while machine.unsettled or len(states) < len(specs):
        now += 100
        while instructions := machine.instructions(now):
            for order in instructions:
                if isinstance(order, CheckReuse):
                    machine.decided(order.job, Decision.RUN)
                elif isinstance(order, Submit):
                    submitted.append((order, len(submitted) - ended))
                elif isinstance(order, Publish):
                    machine.published(order.job, order.key)
                elif isinstance(order, Settled):
                    states[order.job] = order.state
        if ended < len(submitted):
            order = submitted[ended][0]
            machine.ended(order.job, order.key, ending(order), peak_memory=100)
            ended += 1
    return submitted, states


def order_of(submitted):
    return [order.job for order, _ in submitted]


def test_the_longest_path_starts_first():
    specs = [job(0), job(1), job(2, after=[1]), job(3)]
    assert order_of(simulate(specs, Capacity(jobs=1))[0])[0] == 1
    seconds = {0: 1, 1: 1, 2: 1, 3: 50}
    assert order_of(simulate(specs, Capacity(jobs=1), seconds=seconds)[0])[0] == 3


def test_tiny_jobs_go_ahead_of_long_ones_that_have_time_to_spare():
    seconds = {0: 30, 1: 5, 2: 5, 3: 5, 4: 0.01}
    submitted, _ = simulate([job(n) for n in seconds], Capacity(jobs=2), seconds=seconds)
    assert order_of(submitted) == [0, 4, 1, 2, 3]


def test_a_large_job_is_not_starved_by_more_urgent_small_ones():
    small = [job(n) for n in range(100)]
    submitted, _ = simulate(
        [*small, job("gather", range(100)), job("large", cpu=4000)], Capacity(cpu=4000)
    )
    assert order_of(submitted).index(101) < 15


def test_a_job_that_waits_for_a_gpu_does_not_hold_up_the_others():
    specs = [job(0, gpus=1000), job(1, gpus=1000), job(2), job(3)]
    submitted, _ = simulate(specs, Capacity(cpu=4000, gpus=("0",)))
    assert [(order.job, beside) for order, beside in submitted[:3]] == [(0, 0), (2, 1), (3, 2)]


def test_memory_doubles_after_each_memory_kill_up_to_the_ceiling():
    submitted, states = simulate(
        [job(0, memory=100, retries=3)], Capacity(most_memory=300), lambda _: "memory"
    )
    assert [order.demand.memory for order, _ in submitted] == [100, 200, 300, 300]
    assert states == {0: State.FAILED}


def test_a_list_of_memory_replaces_doubling_and_a_free_retry_does_not_advance_it():
    endings = iter(["preempted", "exit", "lost", "memory", "memory", "memory"])
    specs = [job(0, memory=100, later_memory=(150, 900), retries=3)]
    submitted, _ = simulate(specs, Capacity(memory=800), lambda _: next(endings))
    asked = [(order.retry, order.demand.memory) for order, _ in submitted]
    assert asked == [(0, 100), (0, 100), (1, 150), (1, 150), (2, 800), (3, 800)]


def test_preemption_does_not_use_up_the_jobs_own_retries():
    endings = iter(["preempted", "lost", "exit", "preempted", "ok"])
    assert simulate([job(0, retries=1)], Capacity(), lambda _: next(endings))[1] == {
        0: State.SUCCEEDED
    }
    assert len(simulate([job(0)], Capacity(), lambda _: "preempted")[0]) == 6


def test_a_failure_above_50_layers_of_diamonds_skips_them_all():
    specs = [job(0), job(1, [0]), job(2, [0])]
    specs += [job(n, [(n - 1) // 2 * 2 - 1, (n - 1) // 2 * 2]) for n in range(3, 103)]
    _, states = simulate(specs, Capacity(), lambda _: "exit")
    assert list(states.values()) == [State.FAILED] + [State.SKIPPED] * 102


def test_a_chain_10_000_deep_needs_no_recursion_even_when_written_backwards():
    def link(n):
        inputs = (Variable("x", (FileSpec(f"f{n + 1}"),)),)
        return JobSpec(
            str(n), "g", Options(), inputs=inputs, outputs=(Variable("o", (FileSpec(f"f{n}"),)),)
        )

    specs = [link(n) for n in range(10_000)]
    assert order_of(simulate(specs, Capacity())[0]) == list(range(9_999, -1, -1))
    assert len(simulate(specs, Capacity(), lambda _: "exit")[1]) == 10_000


def test_limits_of_either_kind_of_cgroup_count(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    for system, entries in {
        "v2": {
            "proc/self/cgroup": "0::/a/b\n",
            "sys/fs/cgroup/a/cpu.max": "250000 100000",
            "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            "sys/fs/cgroup/a/b/memory.max": "5000000",
        },
        "v1": {
            "proc/self/cgroup": "4:memory:/host/only\n2:cpu,cpuacct:/\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000000",
        },
    }.items():
        root = tmp_path / system
        for name, text in entries.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        assert (resources.usable_cpu(str(root)), resources.usable_memory(str(root))) == (
            2500,
            5_000_000,
        )
    assert resources.usable_cpu(str(tmp_path / "none")) == 16_000


def test_a_revival_goes_up_a_chain_of_10_000_without_recursion():
    graph, depth = Graph(str), 10_000
    graph.extend([JobSpec(str(n), "g", Options(), after=(n - 1,)[:n]) for n in range(depth)])
    machine, ran, wanted = Machine(graph, "t"), [], {depth - 1}
    machine.set_target("t", Capacity())
    machine.add({n: JobNode("t", Demand(), 0) for n in range(depth)})
    while orders := machine.instructions(0):
        for order in orders:
            if type(order) is CheckReuse and order.job not in wanted:
                machine.decided(order.job, Decision.REUSE)
            elif type(order) is CheckReuse and order.job > len(ran):
                wanted.add(order.job - 1)
                machine.remake([order.job - 1])
            elif type(order) is CheckReuse:
                machine.decided(order.job, Decision.RUN)
            elif type(order) is Submit:
                ran.append(order.job)
                machine.ended(order.job, order.key, "ok")
                machine.published(order.job, order.key)
    assert (ran, machine.unsettled) == (list(range(depth)), 0)
