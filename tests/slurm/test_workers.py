"""Workers that pull jobs from a folder, on a real Slurm."""

import contextlib
import itertools
import json
import os
import signal
import sqlite3

import pytest

from batchyard import Batch
from batchyard.backends.remote.pools.queues.folder import FolderQueue
from support import Project, is_alive, ran, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm-workers")]

WHERE = 'echo "$SLURM_JOB_ID $SLURM_JOB_NAME" > "$out"'
GATED = ["map", f'echo "$index" >> "$LEDGER"; {Project.WAIT}; {WHERE}', "--output", "out=o/{index}"]


def add(batch, name, script="true", **options):
    return batch.shell(f"{script}; {WHERE}", name=name, outputs={"out": f"o/{name}"}, **options)


def allocations(project, pattern="*"):
    """Of the jobs with such names: Slurm's id and name for where each ran."""
    return {tuple(path.read_text().split()) for path in (project / "o").glob(pattern)}


def leftovers(project):
    return list(project.folder.glob(".batchyard/*/work/slurm/pools/*"))


def test_many_jobs_take_few_allocations_and_keep_their_own_outcomes(site, project):
    def build():
        batch = Batch("many")
        for n in range(300):
            add(batch, f"short-{n}", f"echo said {n}")
        flaky = add(batch, "flaky", 'mkdir "$GATES/once" && exit 1', retries=1)
        failing = add(batch, "failing", "exit 3", allow_failure=True)
        return batch, flaky, failing, [batch.python(pow, n, 2) for n in range(100)]

    batch, flaky, failing, squares = build()
    batch.run(workers=3)
    assert {name for _, name in allocations(project)} == {"worker"}
    assert len(allocations(project)) <= 3
    assert len(site.calls("sbatch")) == 1
    assert (flaky.attempts, failing.reason, failing.exit_code) == (2, "exit", 3)
    assert [job.result() for job in squares] == [n * n for n in range(100)]
    assert project.cli("logs", "short-77").stdout == "said 77\n"
    wait_for(lambda: not site.queue())
    assert not leftovers(project)
    assert ran(build()[0].run(workers=3)) == {"failing"}
    assert "--array" not in site.calls("sbatch")[1]


@pytest.mark.parametrize(("options", "at_once"), [({"cpu": 1.5}, 2), ({"memory": "300MiB"}, 3)])
def test_a_worker_runs_as_many_as_its_cores_and_memory_allow(site, project, options, at_once):
    site.configure("workers = 1", "worker_cpu = 4", 'worker_memory = "1000MiB"')
    full = f'until [ "$(grep -c + "$LEDGER")" -ge {at_once} ]; do sleep 0.02; done'
    batch = Batch("packed", **options)
    for n in range(9):
        add(batch, f"j{n}", f'echo +1 >> "$LEDGER"; {full}; sleep 0.1; echo -1 >> "$LEDGER"')
    batch.run()
    assert max(itertools.accumulate(map(int, project.ledger()))) == at_once
    assert len(allocations(project)) == 1


def test_what_no_worker_can_hold_goes_out_directly(site, project):
    site.configure("workers = 2", "worker_cpu = 2", 'worker_memory = "500MiB"')
    batch = Batch("mixed")
    add(batch, "fits")
    add(batch, "gpu", '[ -n "$CUDA_VISIBLE_DEVICES" ]', gpus=1)
    add(batch, "wide", cpu=3)
    add(batch, "large", memory="600MiB")
    add(batch, "alone", settings={"workers": 0})
    batch.run()
    assert {name for _, name in allocations(project, "[fg]*")} == {"worker"}
    assert len(allocations(project, "[fg]*")) == 2
    assert "worker" not in {name for _, name in allocations(project, "[wla]*")}


def test_pools_of_two_sizes_take_turns_with_the_one_worker_allowed(site, project):
    batch = Batch("turns")
    count = 'squeue -ht R,PD | wc -l >> "$LEDGER"'
    for n, cpu in itertools.product(range(3), (1, 2)):
        add(batch, f"cpu{cpu}-{n}", f'[ "$SLURM_CPUS_PER_TASK" = {cpu} ]; {count}', cpu=cpu)
    batch.run(workers=1)
    assert len(allocations(project)) == 2
    assert max(map(int, project.ledger())) == 1


def test_a_worker_takes_no_job_that_would_outlast_it(site, project):
    site.configure("workers = 1", 'worker_time = "10s"')
    batch = Batch("timed", time="8s")
    first = add(batch, "first", "sleep 2")
    second = add(batch, "second", after=[first])
    batch.run()
    assert len(allocations(project)) == 2
    assert (first.attempts, second.attempts) == (1, 1)


def test_a_job_that_needs_all_of_the_partitions_time_goes_out_directly(site, project):
    site.configure("workers = 1", 'partition = "brief"')
    batch = Batch("brief")
    add(batch, "short", time="1m")
    long = add(batch, "long", time="5m")
    batch.run()
    assert {name for _, name in allocations(project)} == {"worker", "long"}
    assert long.attempts == 1


def test_messages_that_are_lost_or_come_twice_change_nothing(site, project, monkeypatch):
    put, calls = FolderQueue.put, itertools.count()

    def unreliable(queue, messages):
        put(queue, ["not one of ours", *messages, *messages] if next(calls) else messages[1:])

    monkeypatch.setattr(FolderQueue, "put", unreliable)
    site.configure("workers = 2", 'worker_idle = "1s"')
    batch = Batch("unreliable")
    for n in range(40):
        add(batch, f"j{n}", f'echo {n} >> "$LEDGER"')
    batch.run()
    assert project.counts() == dict.fromkeys(map(str, range(40)), 1)


def test_a_lease_is_renewed_and_a_silent_workers_late_result_is_ignored(site, project):
    site.configure("workers = 1", 'worker_lease = "5s"', "file_wait = 0")
    site.wrap("scancel", "exit 0")
    script = (
        'echo $PPID >> "$LEDGER"; '
        f'if mkdir "$GATES/first"; then {Project.WAIT}; echo late; else sleep 7; echo kept; fi > "$o"'
    )
    driver = project.start("map", script, "--count", "1", "--output", "o=o", "--json")
    project.wait_for_ledger(1)
    silent = int(project.ledger()[0])
    os.kill(silent, signal.SIGSTOP)
    project.wait_for_ledger(2)
    project.open_gate()
    os.kill(silent, signal.SIGCONT)
    done = project.finish(driver)
    assert "nothing was heard of it" in done.stderr
    assert json.loads(done.stdout)["jobs"][0]["attempts"] == 2
    assert project.read("o") == "kept\n"
    wait_for(lambda: not is_alive(silent))


def test_a_job_that_keeps_killing_its_worker_fails_alone(site, project):
    site.configure("workers = 1", "worker_cpu = 4", 'poll_interval = "1s"')
    batch = Batch("killer", machine_retries=2)
    killer = batch.shell('echo x >> "$LEDGER"; kill -9 $PPID', name="killer")
    beside = 'until [ "$(wc -l < "$LEDGER")" -ge 3 ]; do sleep 0.05; done'
    others = [add(batch, f"beside/{n}", beside) for n in range(3)]
    others += [add(batch, f"later/{n}") for n in range(10)]
    batch.run(check=False)
    assert (killer.state, killer.reason) == ("failed", "lost")
    assert {job.state for job in others} == {"succeeded"}
    assert max(job.attempts for job in others) > 1
    assert sum("--job-name=worker" in call for call in site.calls("sbatch")) <= 3


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ('partition = "absent"', "Slurm refused it"),
        ('setup = "echo no such module; false"', "the target's setup lines failed"),
    ],
)
def test_jobs_fail_with_the_reason_why_no_worker_can_start(site, project, setting, cause):
    site.configure("workers = 2", setting)
    done = project.cli("map", "true", "--count", "50", "--json", status=1)
    assert {job["reason"] for job in json.loads(done.stdout)["jobs"]} == {"setup"}
    assert f"no worker of 1 core could start for it: {cause}" in done.stderr
    assert ("no such module" in done.stderr) == ("module" in setting)
    assert len(site.calls("sbatch")) == 1


def test_a_restarted_driver_goes_on_with_the_same_workers(site, project):
    command = [*GATED, "--count", "30", "--workers", "2"]
    first = project.start(*command)
    project.wait_for_ledger(2)
    first.kill()
    first.wait()
    wait_for(lambda: list(project.states("status").values()).count("running") == 2)
    assert "it waits for a worker" in project.cli("status").stdout
    second = project.start(*command)
    wait_for(lambda: f"process {second.pid}" in project.cli("status").stdout)
    project.open_gate()
    project.finish(second)
    assert project.counts() == dict.fromkeys(map(str, range(30)), 1)
    assert len(site.calls("sbatch")) == 1
    wait_for(lambda: not site.queue())
    assert not leftovers(project)


def test_workers_empty_the_queue_and_leave_when_the_driver_is_gone_for_good(site, project):
    site.configure("workers = 2", 'worker_idle = "1s"')
    driver = project.start(*GATED, "--count", "6")
    project.wait_for_ledger(2)
    driver.kill()
    driver.wait()
    project.open_gate()
    wait_for(lambda: not site.queue())
    assert set(project.states("status").values()) == {"succeeded"}
    project.cli(*GATED, "--count", "6")
    assert project.counts() == dict.fromkeys(map(str, range(6)), 1)
    assert not leftovers(project)


def test_cancel_without_a_driver_ends_waiting_workers_and_clean_removes_the_pool(site, project):
    site.configure("workers = 2", 'partition = "closed"')
    driver = project.start(*GATED, "--count", "6")
    wait_for(lambda: "its workers wait: PartitionDown" in project.cli("status", status=None).stdout)
    driver.kill()
    driver.wait()
    project.cli("cancel")
    assert set(project.states("status").values()) == {"cancelled"}
    assert not site.queue()
    assert leftovers(project)
    project.cli("clean", "--yes")
    assert not leftovers(project)


def test_ctrl_c_cancels_workers_that_are_just_being_submitted(site, project):
    site.configure("workers = 2", 'partition = "closed"')
    site.wrap("sbatch", f'echo x >> "$LEDGER"; {Project.WAIT}; exec "$real" "$@"')
    driver = project.start("map", "true", "--count", "6")
    project.wait_for_ledger(1)
    driver.send_signal(signal.SIGINT)
    wait_for(lambda: set(project.states("status").values()) == {"cancelled"})
    project.open_gate()
    project.finish(driver, status=130)
    assert site.calls("scancel")
    assert not site.queue()


def test_doctor_sends_its_probe_through_a_worker(site, project):
    site.configure("workers = 2")
    assert "a probe job ran" in project.cli("doctor").stdout
    assert "--job-name=worker" in site.calls("sbatch")[-1]
    wait_for(lambda: not site.queue())
    assert not list(project.folder.glob(".batchyard/doctor-*"))


def test_killing_half_of_the_workers_and_the_driver_loses_no_job_and_publishes_none_twice(
    site, project
):
    site.configure("workers = 4", "worker_cpu = 2", 'poll_interval = "1s"')
    held = f'touch "$GATES/held-$index-$PPID"; {Project.WAIT}'
    script = (
        f'echo "$index" >> "$LEDGER"; if [ "$(wc -l < "$LEDGER")" -gt 150 ]; then {held}; fi; '
        'echo "$BATCHYARD_ATTEMPT" > "$out"'
    )
    command = ["map", script, "--count", "500", "--output", "out=o/{index}"]

    def published():
        return {p.name: (p.read_text(), p.stat().st_ino) for p in (project / "o").glob("[!.]*")}

    def workers():
        return sorted({int(path.name.split("-")[2]) for path in project.gates.glob("held-*")})

    driver = project.start(*command)
    wait_for(lambda: len(workers()) == 4 and published(), 120)
    for pid in (*workers()[:2], driver.pid):
        os.kill(pid, signal.SIGKILL)
    driver.wait()
    before = published()
    project.open_gate()

    assert set(project.states(*command).values()) <= {"succeeded", "reused"}
    after = published()
    assert len(after) == 500 and before.items() <= after.items()
    assert {project.counts()[index] for index in before} == {1}
    [journal] = project.folder.glob(".batchyard/*/journal.sqlite")
    with contextlib.closing(sqlite3.connect(journal)) as database:
        counted = database.execute("SELECT key FROM attempts WHERE status = 'ok'").fetchall()
    assert sorted(key for (key,) in counted) == sorted(text.strip() for text, _ in after.values())
    assert max(project.counts().values()) == 2
    wait_for(lambda: not site.queue())
    assert not leftovers(project)


def test_one_worker_serves_a_whole_started_batch(site, project):
    batch = Batch("started")
    with batch.start(workers=1):
        for n in range(3):
            add(batch, f"turn-{n}").result()
    assert len(allocations(project)) == 1
