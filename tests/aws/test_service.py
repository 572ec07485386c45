"""The provider's calls on their own, and that the fake refuses what the service does."""

import pytest

from batchyard.backends.aws_batch.backend import AwsBatchBackend, AwsBatchProvider
from batchyard.backends.aws_batch.client import Client
from batchyard.backends.base import Context
from batchyard.backends.remote.provider import SentArray
from batchyard.journal.layout import Layout
from batchyard.runtime.base.errors import DoNotRetry

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("aws")]


def definition(vcpus="1", **more):
    needs = [{"type": "VCPU", "value": vcpus}, {"type": "MEMORY", "value": "64"}]
    container = {"image": "busybox", "resourceRequirements": needs} | more
    return {"jobDefinitionName": "d", "type": "container", "containerProperties": container}


@pytest.fixture
def call(aws):
    aws.batch.is_paused = True
    client = Client("", "", aws.batch.region)
    client.call("batch", "RegisterJobDefinition", **definition())
    return lambda operation, **body: client.call("batch", operation, **body)


def job(**more):
    return {"jobName": "j", "jobQueue": "main", "jobDefinition": "d"} | more


def test_the_fake_refuses_what_the_service_does(call):
    for operation, body, words in [
        ("RegisterJobDefinition", definition("0.5"), "VCPU in resourceRequirement"),
        ("RegisterJobDefinition", definition(command=[""]), "empty strings"),
        (
            "RegisterJobDefinition",
            definition() | {"platformCapabilities": ["FARGATE"]},
            "not valid",
        ),
        ("RegisterJobDefinition", definition() | {"type": "box"}, "not one of"),
        ("SubmitJob", job(arrayProperties={"size": 1}), "Array size"),
        ("SubmitJob", job(timeout={"attemptDurationSeconds": 59}), "at least 60"),
        ("SubmitJob", job(shareIdentifier="a"), "fair-share"),
        ("SubmitJob", job(parameters={"a": "b" * 31_000}), "30 KiB"),
        ("DescribeJobs", {"jobs": ["a"] * 101}, "100 jobs"),
    ]:
        with pytest.raises(DoNotRetry, match=words):
            call(operation, **body)


def test_a_part_of_an_array_is_cancelled_in_bulk_and_seen_so(aws, call, project):
    least = {"region": aws.batch.region, "queue": "main", "workdir": aws.bucket / "work"}
    settings = AwsBatchBackend.parse_settings(least)
    provider = AwsBatchProvider(settings, Context(Layout(str(project.folder), "x"), None))
    id = call("SubmitJob", **job(arrayProperties={"size": 1200}))["jobId"]
    provider.cancel([SentArray("a", id, 1200, range(51), is_all=False)])
    assert (aws.count("TerminateJobs"), aws.count("TerminateJob")) == (1, 1)
    aws.batch.jobs[f"{id}:1199"].said["statusReason"] = "MISCONFIGURATION:SERVICE_ROLE_PERMISSIONS"
    seen = provider.poll(
        [SentArray("a", id, 1200, range(1200)), SentArray("b", "forgotten", 1, [0])]
    )
    assert list(seen) == ["a"]
    assert [each.status for each in seen["a"].values()] == ["cancelled"] * 51 + [None] * 1149
    assert "SERVICE_ROLE_PERMISSIONS" in seen["a"][51].message
    assert aws.count("ListJobs") == 3
