"""Batches on a real Slurm where something goes wrong."""

import os
import signal
import subprocess

import pytest

from batchyard import Batch
from support import PAIR_OF_HOGS, Project, peak_mebibytes, wait_for
from testbeds.slurm import Slurm

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm-mishaps")]

NOTE = 'echo "$index" >> "$LEDGER"'
ALSO_IN_A_WORKER = pytest.mark.parametrize("workers", [0, 1], ids=["direct", "in a worker"])
STALL_ONCE = f'{NOTE}; if mkdir "$GATES/once"; then sleep 600; fi'
TIMED_OUT = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv' >&2"


def only_job(project, driver, status=0):
    errors = project.finish(driver, status).stderr
    [job] = project.jobs("status").values()
    return job, errors


def test_the_id_is_found_among_a_sites_notices(site, project):
    site.wrap("sbatch", 'printf "Down for\\n12\\nhours\\n"; echo "$("$real" "$@");test"; echo Bye')
    script = 'scancel "$SLURM_JOB_ID"; sleep 600'
    job, _ = only_job(project, project.start("map", script, "--count", "1"), status=1)
    assert "cancelled from outside" in job["message"]


def test_a_wrapper_that_prints_no_id_is_judged_by_the_queue(site, project):
    site.wrap("sbatch", '[ "$call" = 1 ] && "$real" "$@" > /dev/null || echo "Renew your account"')
    project.cli("map", "true", "--count", "1")
    [job] = project.jobs("map", "echo", "--count", "1", status=1).values()
    assert (job["reason"], len(site.calls("sbatch"))) == ("setup", 2)
    assert "Renew your account" in job["message"]


def test_a_submission_whose_answer_is_lost_is_not_repeated(site, project):
    site.wrap("sbatch", f'"$real" "$@" > /dev/null; {TIMED_OUT}; exit 1')
    driver = project.start("map", f"{NOTE}; {Project.WAIT}", "--count", "2")
    wait_for(lambda: list(project.folder.glob(".batchyard/*/work/slurm/*/*/id")))
    project.open_gate()
    project.finish(driver)
    assert (project.counts(), len(site.calls("sbatch"))) == ({"0": 1, "1": 1}, 1)


def test_a_submission_that_arrives_after_it_was_given_up_does_nothing(site, project):
    script = f"""
        [ "$call" = 1 ] && {{ cat > script; printf '%s\\0' "$@" > arguments; {TIMED_OUT}; exit 1; }}
        xargs -0 -a arguments sh -c '"$0" --wait "$@" script' "$real" >&2
        exec "$real" "$@"
    """
    site.wrap("sbatch", script)
    jobs = project.jobs("map", NOTE, "--count", "2")
    assert project.counts() == {"0": 1, "1": 1}
    assert [(job["state"], job["attempts"]) for job in jobs.values()] == [("succeeded", 1)] * 2


def test_a_controller_that_is_down_fails_nothing(doomed, project):
    project.write(
        "b.yaml",
        f"""
        name: b
        jobs:
          first: {{run: 'echo first >> "$LEDGER"; {Project.WAIT}'}}
          second: {{run: 'echo second >> "$LEDGER"', after: [first]}}
        """,
    )
    driver = project.start("run", "b.yaml")
    project.wait_for_ledger(1)
    doomed.slurm.stop_daemon("slurmctld", signal.SIGTERM)
    project.open_gate()
    wait_for(lambda: len(doomed.calls("sbatch")) >= 3)
    assert project.states("status") == {"first": "succeeded", "second": "queued"}
    doomed.slurm.start_daemon("slurmctld")
    assert "Slurm cannot be reached" in project.finish(driver).stderr
    assert project.ledger() == ["first", "second"]


def test_a_driver_that_is_killed_again_and_again_repeats_nothing(site, project):
    site.configure("max_queued = 4")
    arguments = ["map", f'{NOTE}; echo "$index" > "$out"', "--output", "out=o/{index}"]
    arguments += ["--count", "16"]
    # The first dies while sbatch runs, and the others when a job has started.
    site.wrap("sbatch", '[ "$call" != 1 ] || kill -9 $PPID; exec "$real" "$@"')
    project.cli(*arguments, status=-9)
    for count in (5, 9, 13):
        driver = project.start(*arguments)
        project.wait_for_ledger(count)
        driver.kill()
        driver.wait()
    project.cli(*arguments)
    assert project.counts() == dict.fromkeys(map(str, range(16)), 1)
    assert [project.read(f"o/{n}") for n in range(16)] == [f"{n}\n" for n in range(16)]


@ALSO_IN_A_WORKER
def test_a_requeued_job_is_a_new_attempt(site, project, workers):
    site.configure(f"workers = {workers}")
    driver = project.start("map", STALL_ONCE, "--count", "1")
    project.wait_for_ledger(1)
    site.slurm.run("scontrol", "requeue", *site.queue("%A"))
    job, errors = only_job(project, driver)
    assert (job["attempts"], "requeued" in errors) == (2, True)
    wait_for(lambda: not site.queue())


def test_a_job_that_slurm_starts_again_without_a_driver_does_not_run_again(site, project):
    driver = project.start("map", STALL_ONCE, "--count", "1")
    project.wait_for_ledger(1)
    driver.kill()
    driver.wait()
    [id] = site.queue("%A")
    site.slurm.run("scontrol", "requeue", id)
    wait_for(lambda: site.queue("%T") == ["PENDING"])
    # A node refuses a job that starts in the second in which it was killed.
    site.slurm.run("scontrol", "update", f"job={id}", "starttime=now+3")
    wait_for(lambda: not site.queue())
    assert len(project.ledger()) == 1
    job, errors = only_job(project, project.start("map", STALL_ONCE, "--count", "1"))
    assert (job["attempts"], "requeued" in errors, len(project.ledger())) == (2, True, 2)


@ALSO_IN_A_WORKER
def test_a_preempted_job_is_not_believed_and_is_tried_again(site, project, workers):
    site.configure('partition = "spare"', f"workers = {workers}")
    script = f'trap "exit 0" TERM; echo half > "$out"; {STALL_ONCE}; echo whole > "$out"'
    driver = project.start("map", script, "--count", "1", "--output", "out=o")
    project.wait_for_ledger(1)
    site.slurm.run("sbatch", "-purgent", "-c16", "-o/dev/null", "--wrap", "true")
    job, errors = only_job(project, driver)
    assert (job["attempts"], "preempted" in errors, project.read("o")) == (2, True, "whole\n")


def test_the_job_of_a_failed_node_is_tried_on_another(doomed, project):
    doomed.configure('sbatch = "--no-requeue"')
    driver = project.start("map", STALL_ONCE, "--count", "1")
    project.wait_for_ledger(1)
    [node] = doomed.queue("%N")
    doomed.slurm.stop_daemon(node)
    # A late message from the dead daemon can return the node to service. Drained, it gets no job.
    for state in ("drain", "down"):
        doomed.slurm.run("scontrol", "update", f"node={node}", f"state={state}", "reason=power")
    job, errors = only_job(project, driver)
    assert (job["attempts"], "its node failed" in errors) == (2, True)


def test_a_job_that_slurm_has_forgotten_is_lost_in_bounded_time(site, project):
    site.configure('file_wait = "1s"')
    site.wrap("squeue", '"$real" "$@" | grep -v FAILED; exit 0')
    script = f'{NOTE}; if mkdir "$GATES/once"; then kill -9 $PPID; fi'
    job, errors = only_job(project, project.start("map", script, "--count", "1"))
    assert (job["attempts"], "Slurm no longer knows it" in errors) == (2, True)


def test_a_workdir_that_the_nodes_cannot_see_is_named(site, project):
    site.wrap("sbatch", f'sed "s|{project.folder}|/nonexistent|g" | "$real" "$@"')
    job, _ = only_job(project, project.start("map", "true", "--count", "1"), status=1)
    assert job["reason"] == "setup"
    assert f'cannot see the workdir in "{project.folder}"' in job["message"]
    assert "cannot see the workdir" in project.cli("doctor", status=1).stdout


def test_without_slurm_nothing_starts(project):
    arguments = ["map", "true", "--count", "1", "--on", "slurm"]
    errors = project.cli(*arguments, env={"PATH": "/nonexistent"}, status=2).stderr
    assert "not on PATH (sbatch" in errors


@ALSO_IN_A_WORKER
def test_a_job_killed_for_memory_succeeds_on_its_larger_retry(accounted, workers):
    batch = Batch("hungry", memory="100MiB", retries=1)
    hog = "head -c 130M /dev/zero | tail > /dev/null"
    jobs = [
        batch.shell(hog),
        batch.shell(f"{hog} || exit 1"),
        batch.python(lambda: len(b"x" * 130_000_000)),
    ]
    starved = batch.shell(hog, retries=0)
    batch.run(check=False, workers=workers)
    assert [(job.state, job.attempts) for job in jobs] == [("succeeded", 2)] * 3
    assert starved.reason == "memory"
    assert "--mem=200M" in accounted.calls("sbatch")[-1]


def test_the_peak_comes_from_the_control_group_without_its_cached_files(accounted):
    assert 300 < peak_mebibytes(PAIR_OF_HOGS, memory="600MiB") < 420
    # The pages of this file belong to no process, so only the control group knows of them.
    in_memory = (
        'head -c 200M /dev/zero > "/dev/shm/$BATCHYARD_ATTEMPT"; rm "/dev/shm/$BATCHYARD_ATTEMPT"'
    )
    assert peak_mebibytes(in_memory, memory="600MiB") > 190
    cached = 'head -c 200M /dev/zero > "$out"'
    assert peak_mebibytes(cached, outputs={"out": "zeros"}, memory="600MiB") < 100


def test_accounts_explain_what_the_controller_has_forgotten(accounted, project):
    # The accounts lag, and they also hold the cancelled jobs of other tests.
    is_accounted = f"sacct -nXPo state,workdir | grep -q '^CANCELLED.*|{project.folder}/'"
    accounted.wrap("squeue", f"until {is_accounted}; do sleep 0.2; done")
    script = 'scancel "${SLURM_ARRAY_JOB_ID}_1"; sleep 600'
    jobs = project.jobs("map", f'[ "$index" = 1 ] || exit 0; {script}', "--count", "2", status=1)
    assert [job["state"] for job in jobs.values()] == ["succeeded", "failed"]
    assert f"from outside, by user {os.getuid()}" in list(jobs.values())[1]["message"]


def test_a_sites_submit_limit_makes_us_wait(accounted, project):
    def limit(jobs):
        accounted.slurm.run(
            "sacctmgr", "-i", "modify", "qos", "normal", "set", f"MaxSubmitJobsPerUser={jobs}"
        )

    def is_enforced():
        return subprocess.run(["sbatch", "--test-only", "--array=0-4", "--wrap=:"]).returncode

    limit(4)
    try:
        wait_for(is_enforced)
        done = project.cli("map", NOTE, "--count", "9")
    finally:
        limit(-1)
    assert "takes no more jobs for now" in done.stderr
    assert project.counts() == dict.fromkeys(map(str, range(9)), 1)


STARVED_CHILD = '(head -c 200M /dev/zero | tail > /dev/null) & wait; echo half > "$out"'


@ALSO_IN_A_WORKER
def test_a_script_that_exits_0_after_a_memory_kill_is_not_published(accounted, project, workers):
    batch = Batch("starved", memory="100MiB")
    job = batch.shell(STARVED_CHILD, outputs={"out": "o"})
    batch.run(check=False, workers=workers)
    assert (job.reason, job.attempts, (project / "o").exists()) == ("memory", 1, False)


def test_jobs_that_shared_a_worker_during_a_memory_kill_are_judged_apart(accounted, project):
    batch = Batch("shared", memory="60MiB")
    meet = 'until [ -e "$GATES/began" ]; do sleep 0.02; done'
    guilty = batch.shell(f'{meet}; {STARVED_CHILD}; touch "$GATES/open"', outputs={"out": "o"})
    innocent = batch.shell(f'touch "$GATES/began"; {Project.WAIT}')
    accounted.configure("workers = 1", "worker_cpu = 2")
    batch.run(check=False)
    assert (guilty.reason, innocent.state) == ("memory", "succeeded")
    assert not (project / "o").exists()


@ALSO_IN_A_WORKER
def test_a_memory_kill_under_srun_fails_the_job_whatever_the_script_does(
    accounted, project, workers
):
    accounted.configure(f"workers = {workers}")
    project.write("launch", "srun sh -c 'head -c 200M /dev/zero | tail > /dev/null'")
    launch = f"sh {project.folder}/launch"
    # A step that fails afterwards hides the kill from squeue.
    scripts = [launch, f"{launch} 2> /dev/null || true", f"{launch} || srun false || true"]
    batch = Batch("steps", memory="100MiB")
    jobs = [
        batch.shell(f'{script}; echo half > "$out"', outputs={"out": f"o{n}"})
        for n, script in enumerate(scripts)
    ]
    innocent = batch.shell("srun false || true")
    batch.run(check=False)
    assert [job.reason for job in jobs] == ["memory"] * 3
    assert (innocent.state, list(project.folder.glob("o?"))) == ("succeeded", [])


@ALSO_IN_A_WORKER
def test_a_step_that_exits_0_in_a_preemptions_grace_time_is_not_believed(site, project, workers):
    site.configure('partition = "gentle"', f"workers = {workers}")
    step = f'trap "exit 0" TERM; echo half > "$out"; {STALL_ONCE} & wait; echo whole > "$out"'
    # The job's own script does not show that it has a step.
    launch = project.write("launch", f"srun bash -c '{step}'")
    driver = project.start("map", f"sh {launch}", "--count", "1", "--output", "out=o")
    wait_for((project.gates / "once").exists)
    site.slurm.run("sbatch", "-purgent", "-c16", "-o/dev/null", "--wrap", "true")
    job, errors = only_job(project, driver)
    assert (job["attempts"], "preempted" in errors, project.read("o")) == (2, True, "whole\n")


@ALSO_IN_A_WORKER
def test_slurms_job_id_is_shown(site, project, workers):
    site.configure(f"workers = {workers}")
    own = '"${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"'
    script = f'echo {own} > "$GATES/$index"; {NOTE}; {Project.WAIT}; [ "$index" = 1 ]'
    driver = project.start("map", script, "--count", "2")
    wait_for(lambda: (project.gates / "0").exists() and (project.gates / "0").read_text())
    id = (project.gates / "0").read_text().strip()
    wait_for(lambda: f"(job id {id})" in project.cli("status").stdout)
    project.open_gate()
    assert f"job id: {id}\n" in project.finish(driver, 1).stderr
    name, job = next(iter(project.jobs("status").items()))
    assert job["provider_id"] == id
    assert f"as job {id}, failed" in project.cli("why", name).stdout
    project.cli("report", "-o", "report.html")
    assert f'"{id}"' in project.read("report.html")


def test_a_job_held_after_a_failed_prolog_is_tried_on_another_node(project, monkeypatch):
    prolog = project.write("prolog", f'#!/bin/sh\n! mkdir "{project.gates}/once"\n')
    prolog.chmod(0o755)
    with Slurm(settings={"Prolog": prolog}) as slurm:
        monkeypatch.setenv("SLURM_CONF", str(slurm.conf))
        driver = project.start("map", NOTE, "--count", "1", "--on", "slurm")
        job, errors = only_job(project, driver)
    assert (job["attempts"], "prolog" in errors, project.ledger()) == (2, True, ["0"])


def test_a_job_that_none_of_its_partitions_can_run_fails_and_others_wait(site, project):
    batch = Batch("partitions", time="1h")
    long = batch.shell("true", settings={"partition": "brief,briefer"})
    wide = batch.shell("true", nodes=2, time="1m", settings={"partition": "brief"})
    batch.run(check=False)
    assert (long.reason, wide.reason) == ("setup", "setup")
    message = project.jobs("status")[long.name]["message"]
    assert "brief allows a time of 5:00" in message and "briefer allows a time of 2:00" in message

    blocker = ["--parsable", "-N2", "--exclusive", "-o/dev/null", "--wrap", "sleep 600"]
    id = site.slurm.run("sbatch", *blocker)
    site.configure('partition = "main,brief"', 'poll_interval = "1s"')
    before = len(site.calls("squeue"))
    driver = project.start("map", "true", "--count", "1", "--time", "1h")
    wait_for(lambda: len(site.calls("squeue")) >= before + 4 or driver.poll() is not None)
    site.slurm.run("scancel", id)
    project.finish(driver)
