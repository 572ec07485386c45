"""What goes wrong on AWS Batch is told apart, and repeats nothing."""

import re

import pytest
from msgspec import structs

from batchyard import Batch
from batchyard.backends.abilities import DEFAULT_IMAGE
from batchyard.backends.aws_batch.backend import AwsBatchProvider
from support import Project, wait_for
from testbeds.aws.rules import Fault
from testbeds.buckets import s3_error

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("aws")]

HOST_GONE = "Host EC2 (instance i-0123) terminated."
NOTED = 'echo "$BATCHYARD_JOB" >> "$LEDGER"'


def gated(project, names, **options):
    script = f"echo begun; {NOTED}; {Project.WAIT}"
    project.write(
        "x.py",
        f"""
        from batchyard import Batch
        batch = Batch("gated", **{options})
        for name in {names}:
            batch.shell({script!r}, name=name)
        batch.run()
        """,
    )
    return project.start("run", "x.py")


def messages(run):
    return {job.name: run._reports[job._index].failure.message for job in run.jobs}


def test_a_job_that_needs_more_memory_says_so_and_gets_it(aws):
    batch = Batch("memory", memory="40MiB")
    greedy = "dd if=/dev/zero of=/dev/null bs=60M count=1"
    failed, retried = batch.shell(greedy), batch.shell(greedy, retries=1)
    function = batch.python(lambda: len(b"x" * 2**30))  # The target's image has no Python.
    batch.run(check=False)
    assert (failed.reason, function.reason) == ("memory", "memory")
    assert function.attempts == 2
    assert (retried.state, retried.attempts) == ("succeeded", 2)


def test_what_keeps_a_job_from_starting_is_named(aws):
    batch = Batch("unfit")
    expected = {
        "absent": 'its image cannot be pulled ("absent"): CannotPullContainerError',
        "busybox:tool": 'ends in exec "$@"',
        "python:tool": 'exit code 2 and the words "usage: tool COMMAND"',
        "bash": "the image needs sh, and python3",
        "secret": "failed to fetch secret",
        "role": "cannot stage: the job's identity cannot read s3://",
    }
    batch.shell("true", name="absent", image="absent")
    batch.shell("true", name="busybox:tool", image="busybox:tool")
    batch.python(print, name="python:tool", image="python:tool")
    batch.python(print, name="bash", image="bash")
    batch.shell("true", name="secret", secrets={"A": "aws:absent"})
    aws.batch.machine_credentials["AWS_SECRET_ACCESS_KEY"] = "that of another role"
    batch.python(print, name="role", image=DEFAULT_IMAGE, settings={"job_role": ""})
    run = batch.run(check=False)
    assert {(job.reason, job.attempts) for job in run.jobs} == {("setup", 1)}
    for name, message in messages(run).items():
        assert expected[name] in message


def test_an_array_outlasts_a_failed_start_and_gets_its_log_group(aws, project):
    aws.configure(log_group="/new/group")
    faults = ["CgroupError: Agent could not create task's platform resources"] * 2
    aws.batch.fate = lambda job: faults and faults.pop()
    batch = Batch("flaky")
    jobs = [batch.shell(NOTED, name=name) for name in "ab"]
    batch.run()
    assert ([job.attempts for job in jobs], project.counts()) == ([2, 2], {"a": 1, "b": 1})
    assert aws.batch.streams["/new/group"] and aws.count("CreateLogGroup") == 1


@pytest.mark.parametrize("size", [2, 150])
def test_children_that_were_never_made_take_their_parents_end(aws, size):
    aws.configure(gather="5s")
    aws.batch.spawns_children = False
    aws.batch.fate = lambda job: "Canceled by JobStateTimeLimit action"
    batch = Batch("childless")
    for number in range(size):
        batch.shell("true", params={"n": number})
    assert {job.reason for job in batch.run(check=False).jobs} == {"setup"}
    assert any("arrayProperties" in each for each in aws.sent("SubmitJob"))


def test_a_job_leaves_spot_after_two_preemptions(aws, project):
    aws.configure(spot_queue="spot")
    driver = gated(project, ["a"], spot=True)
    project.wait_for_ledger(1)
    aws.batch.fate = lambda job: job.queue["jobQueueName"] == "spot" and HOST_GONE
    wait_for(lambda: aws.batch.with_status("RUNNING"))[0].task.stop(HOST_GONE, abruptly=True)
    project.wait_for_ledger(2)
    project.open_gate()
    assert "leaves Spot" in project.finish(driver).stderr
    assert [each["jobQueue"] for each in aws.sent("SubmitJob")] == ["spot", "spot", "main"]


def test_batchs_timeout_and_a_cancel_from_outside_are_told_apart(aws, project):
    driver = gated(project, ["late", "unwanted"], time="1h")
    project.wait_for_ledger(2)
    late, unwanted = aws.batch.with_status("STARTING", "RUNNING")
    late.said["startedAt"] = 0
    aws.batch.TerminateJob({"jobId": unwanted.id, "reason": "too dear"})
    assert "too dear" in project.finish(driver, status=1).stderr
    jobs = project.jobs("status", status=None)
    assert (jobs["late"]["reason"], jobs["unwanted"]["reason"]) == ("timeout", "lost")
    assert aws.count("SubmitJob") == 1
    assert project.cli("logs", "late").stdout.startswith("begun\n")


def test_throttling_and_lost_answers_delay_a_job_and_never_repeat_it(aws, project, monkeypatch):
    limits = structs.replace(AwsBatchProvider.limits, lag=0.0)
    monkeypatch.setattr(AwsBatchProvider, "limits", limits)
    for operation in ("GetCallerIdentity", "RegisterJobDefinition", "SubmitJob", "DescribeJobs"):
        aws.throttle(operation)
    aws.fail("SubmitJob", Fault("It never arrived", "ServerException", 500))
    aws.on("SubmitJob", lambda serve: serve() and None)
    batch = Batch("unanswered")
    batch.shell(NOTED, name="a", settings={"queue": "spot"})
    batch.run()
    assert project.ledger() == ["a"]
    assert (aws.count("SubmitJob"), len(aws.batch.jobs)) == (3, 1)


def test_a_driver_killed_inside_its_submission_or_logged_out_repeats_nothing(aws, project):
    def kill(serve):
        serve()
        first.kill()

    aws.on("SubmitJob", kill)
    first = gated(project, ["a", "b"])
    project.wait_for_ledger(2)
    second = project.start("run", "x.py")
    wait_for(lambda: aws.count("DescribeJobs"))
    aws.is_expired = True
    told = project.finish(second, status=1).stderr
    assert "credentials have expired" in told and "Traceback" not in told
    assert len(aws.batch.with_status("RUNNING")) == 2
    aws.is_expired = False
    project.open_gate()
    assert set(project.states("run", "x.py").values()) == {"succeeded"}
    assert (project.counts(), aws.count("SubmitJob")) == ({"a": 1, "b": 1}, 1)


def test_a_login_that_expires_before_an_upload_fails_no_job(aws, project):
    project.write("x.yaml", "jobs: {a: {run: 'true'}}")

    def expire(request):
        aws.bucket.relay.on("any", lambda _: s3_error(400, "ExpiredToken"))
        return s3_error(400, "ExpiredToken")

    aws.bucket.relay.on("upload", expire, times=1)
    assert "credentials were not accepted" in project.cli("run", "x.yaml", status=1).stderr
    assert project.states("status", status=None)["a"] != "failed"


def test_a_job_that_stays_runnable_is_diagnosed_and_given_up(aws):
    aws.batch.is_paused = True
    aws.batch.add_queue("small", maxvCpus=2)
    aws.batch.add_queue("unjoined", desiredvCpus=4)
    aws.configure(queue_wait="0.5s")
    batch = Batch("stuck")
    batch.shell("true", name="large", cpu=2, settings={"queue": "small"})
    batch.shell("true", name="any", settings={"queue": "unjoined"})
    run = batch.run(check=False)
    assert {job.reason for job in run.jobs} == {"setup"}
    assert '"small" allows 2 vCPUs, and the job needs 3 vCPUs' in messages(run)["large"]
    assert re.search(
        "not start in time: queue_wait .* is over.* cannot reach ECS", messages(run)["any"]
    )
    assert not aws.batch.with_status("RUNNABLE")


def test_a_job_that_waits_its_turn_is_not_given_up(aws):
    aws.batch.slots = 1
    aws.configure(queue_wait="1s")
    batch = Batch("in line")
    batch.shell("sleep 2")
    batch.shell("true")
    assert batch.run().counts == {"succeeded": 2}


def test_a_later_job_that_fits_no_machine_is_warned_of_at_the_start(aws, capsys):
    aws.batch.add_queue("compute", instanceTypes=["c5.large"])
    aws.configure(queue="compute")
    aws.batch.fate = lambda job: "Canceled by JobStateTimeLimit action"
    batch = Batch("misfit")
    batch.shell("true", after=[batch.shell("true")], cpu=2)
    batch.run(check=False)
    said = capsys.readouterr().err
    assert 'a job fits no machine of queue "compute"' in said and "4,096 MiB" in said
    assert aws.count("SubmitJob") == 1


def test_an_image_whose_user_is_not_root_can_write_to_its_scratch_mount(aws, project):
    batch = Batch("io", image="busybox:user", settings={"scratch_mount": "/io"})
    batch.shell('id -u > /io/user; cp /io/user "$out"', outputs={"out": "o"})
    batch.run()
    assert project.read("o") == "4242\n"
