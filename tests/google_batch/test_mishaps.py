"""What goes wrong at Google Batch, and what a run makes of it."""

import signal

import pytest

from batchyard import Batch
from batchyard.backends.google_batch.client import Client
from support import Project, wait_for
from testbeds.google_batch.service import QUOTA

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gcp")]


def write_gated(project, count=2, **options):
    project.write(
        "x.py",
        f"""
        from batchyard import Batch
        batch = Batch("gated", **{options!r})
        for n in range({count}):
            script = '''echo "$n" >> "$LEDGER"; {Project.WAIT}; echo "$n" > "$out"'''
            batch.shell(script, name=f"j{{n}}", params={{"n": n}}, outputs={{"out": f"out/{{n}}"}})
        batch.run()
        """,
    )


def test_a_driver_killed_before_it_hears_of_its_job_repeats_nothing(aim, gcp, project):
    write_gated(project)
    arrived, _ = gcp.hold("CreateJob")
    first = project.start("run", "x.py")
    wait_for(arrived.is_set)
    first.kill()
    first.wait()
    gcp.mend()
    project.wait_for_ledger(2)
    second = project.start("run", "x.py")
    wait_for(lambda: gcp.requests("ListTasks"))
    project.open_gate()
    project.finish(second)
    assert (project.counts(), project.read("out/1")) == ({"0": 1, "1": 1}, "1\n")
    assert len(gcp.requests("CreateJob")) == 1
    assert not gcp.requests("DeleteJob")


def test_throttling_lost_answers_and_an_outage_cost_no_job(aim, gcp, project):
    write_gated(project, 1)
    gcp.fail("CreateJob", "RESOURCE_EXHAUSTED", "Quota exceeded for mutations.", times=1)
    gcp.fail("CreateJob", "UNAVAILABLE", times=1)
    gcp.fail("CreateJob", "DEADLINE_EXCEEDED", times=1, late=True)
    driver = project.start("run", "x.py")
    project.wait_for_ledger(1)
    wait_for(lambda: gcp.requests("ListTasks"))
    asked = len(gcp.requests("GetJob"))
    for code in ("UNAVAILABLE", "INTERNAL", "RESOURCE_EXHAUSTED"):
        gcp.fail("GetJob", code, times=1)
    wait_for(lambda: len(gcp.requests("GetJob")) > asked + 4)
    project.open_gate()
    assert "Quota exceeded for mutations" in project.finish(driver).stderr
    assert (project.counts(), len(gcp.jobs)) == ({"0": 1}, 1)


def test_a_job_whose_start_the_service_has_not_heard_of_goes_on(aim, gcp, project):
    write_gated(project, 1)
    gcp.fail("ListTasks", "NOT_FOUND")
    driver = project.start("run", "x.py")
    project.wait_for_ledger(1)
    looked = gcp.bucket.relay.count("list")
    wait_for(lambda: gcp.bucket.relay.count("list") >= looked + 3)
    asked = len(gcp.requests("GetJob"))
    wait_for(lambda: len(gcp.requests("GetJob")) >= asked + 3)
    assert not gcp.requests("CancelJob")
    project.open_gate()
    project.finish(driver)
    assert project.counts() == {"0": 1}


def test_lost_permission_stops_the_driver_and_leaves_the_job(aim, gcp, project):
    write_gated(project, 1)
    driver = project.start("run", "x.py")
    project.wait_for_ledger(1)
    gcp.lacking = {"batch.jobs.get"}
    assert "roles/batch.jobsEditor" in project.finish(driver, 1).stderr
    gcp.lacking = set()
    project.open_gate()
    project.cli("run", "x.py")
    assert project.counts() == {"0": 1}


def test_a_preempted_job_runs_again_and_its_sibling_goes_on(aim, gcp, project):
    aim(spot_attempts=1)
    gcp.failure_stops_siblings = True
    write_gated(project, spot=True)
    driver = project.start("run", "x.py")
    project.wait_for_ledger(2)
    [first] = gcp.jobs.values()
    first.tasks[0].halt = 50001
    project.wait_for_ledger(3)
    project.open_gate()
    project.finish(driver)
    assert project.counts() == {"0": 2, "1": 1}
    assert first.wait() == "SUCCEEDED"
    kinds = [str(job.message.allocation_policy.instances) for job in gcp.jobs.values()]
    assert ["SPOT" in kind for kind in kinds] == [True, False]


def test_a_task_that_lost_its_vm_before_it_began_runs_only_once(aim, gcp, project):
    aim(parallelism=1)
    write_gated(project)
    gcp.before_task = lambda task: 50002 * (len(gcp.jobs) == 1 and task.index == task.retries == 0)
    driver = project.start("run", "x.py")
    project.wait_for_ledger(2)
    project.open_gate()
    project.finish(driver)
    assert [job.wait() for job in gcp.jobs.values()] == ["SUCCEEDED"] * 2
    assert project.counts() == {"0": 1, "1": 1}


@pytest.mark.parametrize("stops_siblings", [False, True])
def test_a_failed_task_costs_its_siblings_no_retry(aim, gcp, project, stops_siblings):
    aim(parallelism=1)
    gcp.failure_stops_siblings = stops_siblings
    gcp.before_task = lambda task: 50005 * (len(gcp.jobs) == 1 and task.index == 0)
    batch = Batch("siblings", image="python")
    jobs = [batch.shell("true", params={"n": n}, settings={"self_staging": True}) for n in range(2)]
    batch.run(check=False)
    assert [(job.state, job.reason) for job in jobs] == [("failed", "timeout"), ("succeeded", None)]
    assert len(gcp.jobs) == 1 + stops_siblings


def test_one_task_is_cancelled_by_a_marker_and_the_last_by_the_service(aim, gcp, project):
    write_gated(project)
    first = project.start("run", "x.py")
    project.wait_for_ledger(2)
    first.kill()
    first.wait()
    [job] = gcp.jobs.values()
    project.edit("x.py", "batch.shell(script,", "batch.shell(script if n else 'touch $out',")
    second = project.start("run", "x.py")
    wait_for((project / "out/0").exists)
    assert [task.state for task in job.tasks] == ["SUCCEEDED", "RUNNING"]
    assert not gcp.requests("CancelJob")
    second.send_signal(signal.SIGINT)
    project.finish(second, 130)
    assert (job.state, project.counts()) == ("CANCELLED", {"0": 1, "1": 1})


def test_a_job_that_somebody_else_cancels_is_not_run_again(aim, gcp, project):
    write_gated(project, 1, retries=2)
    driver = project.start("run", "x.py")
    project.wait_for_ledger(1)
    Client("my-project", "us-central1").cancel(*gcp.jobs)
    assert "somebody cancelled its Batch job" in project.finish(driver, 1).stderr
    assert len(gcp.jobs) == 1


def test_a_wait_for_quota_is_shown(aim, gcp, project):
    write_gated(project, 1)
    gcp.shortage = QUOTA
    driver = project.start("run", "x.py")
    wait_for(lambda: len(gcp.requests("GetJob")) > 2)
    wait_for(lambda: "the quota CPUS of 24 is used up" in project.cli("status").stdout)
    gcp.shortage = ""
    project.open_gate()
    project.finish(driver)


def test_what_cannot_start_is_tried_again_unless_it_was_refused_and_says_why(
    aim, gcp, project, capsys
):
    batch = Batch("unfit", machine_retries=1)
    jobs = [
        batch.shell("true", image="no-such-image"),
        batch.shell("true", mounts=["A=nfs://10.0.0.9/none"]),
        batch.shell("true", secrets={"A": "gcp:absent"}),
        batch.shell("true", settings={"job_json": {"priority": 100}}),
    ]
    batch.run(check=False)
    assert [(job.reason, job.attempts) for job in jobs] == [("lost", 2)] * 3 + [("setup", 1)]
    said = capsys.readouterr().err
    assert 'the image "no-such-image" could not be pulled; ' in said
    for words in ("secrets/absent", "10.0.0.9:/none", "job_uid", "priority is out of range"):
        assert words in said


def test_a_round_of_polling_many_jobs_takes_a_few_listings(aim, gcp, project):
    gcp.shortage = QUOTA
    lines = "for n in range(30): batch.shell('true', name=f'j{n}', cpu=n + 1)"
    project.write(
        "x.py", f"import batchyard\nbatch = batchyard.Batch('many')\n{lines}\nbatch.run()"
    )
    driver = project.start("run", "x.py")

    def counts():
        calls = (len(gcp.requests(name)) for name in ("ListJobs", "GetJob"))
        return (*calls, gcp.bucket.relay.count("list"))

    def after_rounds(count):
        start = counts()[0]
        wait_for(lambda: counts()[0] >= start + 3 * count)
        return counts()

    wait_for(lambda: len(gcp.jobs) == 30)
    before, after = after_rounds(2), after_rounds(2)
    assert after[1] == before[1] and after[2] - before[2] < 30
    driver.send_signal(signal.SIGINT)
    project.finish(driver, 130)


def test_without_credentials_nothing_is_uploaded(aim, gcp, project, tmp_path):
    aim(endpoint="https://127.0.0.1:9")
    write_gated(project, 1)
    env = {"CLOUDSDK_CONFIG": str(tmp_path), "GOOGLE_APPLICATION_CREDENTIALS": ""}
    said = project.cli("run", "x.py", env=env, status=2).stderr
    assert "credentials for Google Cloud were not found; run `gcloud auth" in said
    assert gcp.bucket.keys() == []
