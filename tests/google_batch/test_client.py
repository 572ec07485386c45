"""The client against the fake service, with jobs written by hand."""

import pytest

from batchyard.backends.google_batch.client import Client
from batchyard.backends.remote.provider import Refused, Unanswered, Unavailable
from batchyard.core.errors import BatchyardError
from support import wait_for

pytestmark = pytest.mark.slow


def job_of(*runnables, count=1, **spec):
    runnables = [{"script": {"text": r}} if isinstance(r, str) else r for r in runnables]
    return {"taskGroups": [{"taskCount": count, "taskSpec": {"runnables": runnables, **spec}}]}


@pytest.fixture
def client(google_batch):
    return Client("my-project", "us-central1")


def test_scripts_and_containers_run_and_share_the_disk(google_batch, client):
    reader = {
        "imageUri": "busybox",
        "commands": ["sh", "-c", "cat /data/$BATCH_TASK_INDEX"],
        "volumes": ["/mnt/disks/x:/data"],
    }
    writer = 'mkdir /mnt/disks/x; echo "of $BATCH_TASK_COUNT" > /mnt/disks/x/$BATCH_TASK_INDEX'
    client.create("hello", job_of(writer, {"container": reader}, count=2))
    job = google_batch.jobs["hello"]
    assert job.wait() == "SUCCEEDED"
    assert [task.log for task in job.tasks] == ["of 2\n"] * 2
    google_batch.page_size = 1
    assert [task.status.state.name for task in client.tasks("hello")] == ["SUCCEEDED"] * 2


def test_creating_a_job_again_makes_no_second_one(google_batch, client):
    google_batch.fail("CreateJob", "DEADLINE_EXCEEDED", times=1, late=True)
    with pytest.raises(Unanswered):
        client.create("once", job_of("echo ran"))
    assert client.create("once", job_of("echo ran")).endswith("/jobs/once")
    google_batch.fail("CreateJob", "ALREADY_EXISTS")  # As after the hour that request ids last.
    assert client.create("once", job_of("echo ran")).endswith("/jobs/once")
    assert google_batch.jobs["once"].wait() == "SUCCEEDED"
    assert google_batch.jobs["once"].tasks[0].log == "ran\n"
    assert len({request.request_id for request in google_batch.requests("CreateJob")}) == 1


def test_a_cancelled_job_stays_and_a_deleted_one_goes(google_batch, client):
    for id in ("a", "b"):
        client.create(id, job_of("sleep 600"))
    assert client.cancel("a") and client.delete("b") and not client.delete("c")
    wait_for(lambda: client.get("b") is None)
    assert google_batch.jobs["a"].wait() == "CANCELLED"
    assert [job.status.state.name for job in client.jobs()] == ["CANCELLED"]


@pytest.mark.parametrize(
    ("code", "words", "creating", "asking", "advice"),
    [
        ("UNAVAILABLE", "Down.", Unanswered, Unavailable, "Down"),
        ("INTERNAL", "Oops.", Unanswered, Unavailable, "Oops"),
        ("RESOURCE_EXHAUSTED", "Quota exceeded.", Unavailable, Unavailable, "Quota"),
        ("INVALID_ARGUMENT", "Bad field.", Refused, Refused, "Bad field"),
        ("UNAUTHENTICATED", "Expired.", BatchyardError, BatchyardError, "login"),
        ("PERMISSION_DENIED", "No.", BatchyardError, BatchyardError, "roles/batch.jobsEditor"),
        ("PERMISSION_DENIED", "It is disabled.", BatchyardError, BatchyardError, "services enable"),
    ],
)
def test_no_error_is_taken_for_an_absent_job(
    google_batch, client, code, words, creating, asking, advice
):
    google_batch.fail("any", code, words)
    with pytest.raises(creating, match=advice):
        client.create("a", job_of("true"))
    with pytest.raises(asking, match=advice):
        client.get("a")
