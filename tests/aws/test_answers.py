"""What Batch's words about a job and its queue are taken to mean."""

import pytest

from batchyard.backends.aws_batch import checks
from batchyard.backends.aws_batch.answers import end_of
from batchyard.backends.aws_batch.diagnosis import Need, Queue, diagnose
from batchyard.backends.aws_batch.settings import AwsBatchSettings

EXITED = "Essential container in task exited"
OOM = {"exitCode": 137, "reason": "OutOfMemoryError: Container killed due to memory usage"}


def failed(reason, stager=None, job=None, **more):
    """As DescribeJobs has it, with the containers' ends only under its attempts."""
    needs = [{"type": "MEMORY", "value": "100"}]
    ends = {"stager": stager or {}, "job": job or {}}
    asked = [{"name": name, "image": name, "resourceRequirements": needs} for name in ends]
    told = [{"name": name} | end for name, end in ends.items()]
    return more | {
        "status": "FAILED",
        "statusReason": reason,
        "ecsProperties": {"taskProperties": [{"containers": asked}]},
        "attempts": [{"taskProperties": [{"containers": told}]}],
    }


def unable(cause):
    return failed("Task failed to start", job={"reason": cause})


@pytest.mark.parametrize(
    ("job", "status", "words"),
    [
        (failed(EXITED, {"exitCode": 80}, {"exitCode": 0}), None, "stager ended with exit code 80"),
        (failed(EXITED, {"exitCode": 80}, OOM), "memory", "over 100 MiB"),
        (failed(EXITED, OOM, {"exitCode": 0}), "lost", "its stager was killed"),
        (failed("Job attempt duration exceeded timeout", isTerminated=True), "timeout", "timeout"),
        (failed("Host EC2 (instance i-0abc) terminated."), "preempted", "i-0abc"),
        (failed("Your Spot Task was interrupted.") | {"status": "SUCCEEDED"}, "preempted", "Spot"),
        (unable("CannotPullContainerError: toomanyrequests"), "lost", "use a copy in ECR"),
        (unable("CannotPullContainerError: toomanyrequests: Rate exceeded"), "lost", "Rate"),
        (unable("CannotPullContainerError: dial tcp: i/o timeout"), "lost", "set public_ip"),
        (unable("DockerTimeoutError: Could not transition"), "lost", "machine failed"),
        (failed("ResourceInitializationError: AccessDeniedException"), "setup", "its secrets"),
        (failed("ResourceInitializationError: unable to pull secrets"), "lost", "its secrets"),
        (failed("CgroupError: Agent could not create task's platform resources"), "lost", "Cgroup"),
        (unable("CannotPullContainerError: context canceled"), "lost", "cannot be pulled"),
        (unable("CannotPullContainerError: sha256:403e: 429 Too Many Requests"), "lost", "429"),
        (unable("CannotPullContainerError: manifest unknown"), "setup", "cannot be pulled"),
        (unable("CannotPullContainerError: pull access denied"), "setup", "cannot be pulled"),
        (unable("SomeNewError: it broke"), "lost", "SomeNewError"),
        (failed("ECS was unable to assume the role"), "setup", "unable to assume"),
        (failed("Canceled by JobStateTimeLimit action", isCancelled=True), "setup", "gave up"),
        (failed("too dear", isTerminated=True), "killed", "too dear"),
        (failed("Cancelled by batchyard", isCancelled=True), "cancelled", "stopped"),
        (failed("Something new", {"exitCode": 143}, startedAt=1), None, "Something new"),
    ],
)
def test_each_end_is_told_apart(job, status, words):
    reported = end_of(job, job)
    assert (reported.phase, reported.status) == ("ended", status)
    assert words in reported.message


def test_a_child_counts_as_cancelled_when_only_its_parent_says_so():
    assert end_of(failed("too dear"), {"isTerminated": True}).status == "killed"


def environment(**changes):
    resources = {"maxvCpus": 64, "desiredvCpus": 0, "instanceTypes": ["c6i"]}
    usual = {"computeEnvironmentName": "e", "state": "ENABLED", "status": "VALID"}
    return usual | changes | {"computeResources": resources | changes}


@pytest.mark.parametrize(
    ("environments", "gpus", "reason", "is_hopeless", "words"),
    [
        ([environment(status="INVALID", statusReason="no such subnet")], 0, "", True, "subnet"),
        ([environment(state="DISABLED")], 0, "", True, '"e" is disabled'),
        ([environment(maxvCpus=4)], 0, "", True, "allows 4 vCPUs, and the job needs 5 vCPUs"),
        ([environment(instanceTypes=["m5.xlarge"])], 0, "", True, "has only m5.xlarge"),
        ([environment(instanceTypes=["c5.2xlarge", "r5.xlarge"])], 0, "", True, "less memory"),
        ([environment(instanceTypes=["c5n.2xlarge"])], 0, "", False, "has not asked"),
        ([environment()], 1, "", True, "no instance type with GPUs"),
        ([environment()], 0, "MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT - x", True, "less memory"),
        ([environment()], 0, "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY - x", False, "quota"),
        ([environment(), environment(instanceTypes=["g5"])], 1, "", False, "has not asked"),
        ([environment(desiredvCpus=8)], 0, "", False, "cannot reach ECS"),
    ],
)
def test_a_wait_is_explained_from_the_queue(environments, gpus, reason, is_hopeless, words):
    found = diagnose(Queue({"jobQueueName": "q"}, environments), Need(5, 16384, gpus), reason)
    assert found.is_hopeless == is_hopeless
    assert words in found.message


@pytest.mark.parametrize(("words", "lasts"), [("HTTP Error 403", True), ("timed out", False)])
def test_a_stager_that_cannot_reach_its_workdir_is_tried_again_unless_it_was_refused(words, lasts):
    job = failed(EXITED, {"exitCode": 82}, {"exitCode": 0})
    assert end_of(job, job, words).is_lasting == lasts


@pytest.mark.parametrize(
    ("queue", "changes"),
    [({"jobQueueType": "ECS_MANAGED_INSTANCES"}, {}), ({}, {"containerOrchestrationType": "EKS"})],
)
def test_a_queue_that_takes_other_definitions_is_refused(queue, changes):
    found = Queue({"jobQueueName": "q", "state": "ENABLED"} | queue, [environment(**changes)])
    settings = AwsBatchSettings(queue="q", workdir="s3://b/w")
    assert "takes other job definitions" in checks._misfit(found, settings)
