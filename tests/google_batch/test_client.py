"""The client against the fake service, with jobs written by hand."""

import json

import pytest

from batchyard.backends.google_batch.client import Client
from batchyard.core.errors import BatchyardError
from batchyard.runtime.base.errors import CheckIfArrived, DoNotRetry, RetryLater
from support import wait_for
from testbeds.buckets import Answer, Relay
from testbeds.google_batch.server import Server
from testbeds.google_batch.service import FakeBatch

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gcp")]

# A user's login as a file would be refreshed at Google's own address, whatever the file says.
LOGGED_IN = """
import sys
import google.auth
from google.oauth2.credentials import Credentials
from batchyard.backends.google_batch.client import Client

login = Credentials(None, "refresh", token_uri=sys.argv[2], client_id="a", client_secret="b")
google.auth.default = lambda scopes: (login, None)
client = Client("my-project", "us-central1", sys.argv[1])
for _ in range(3):
    try:
        print(client.get("absent"))
    except Exception as error:
        print(type(error).__name__, error)
"""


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
    with pytest.raises(CheckIfArrived):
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
        ("UNAVAILABLE", "Down.", CheckIfArrived, RetryLater, "Down"),
        ("INTERNAL", "Oops.", CheckIfArrived, RetryLater, "Oops"),
        ("RESOURCE_EXHAUSTED", "Quota exceeded.", RetryLater, RetryLater, "Quota"),
        ("INVALID_ARGUMENT", "Bad field.", DoNotRetry, DoNotRetry, "Bad field"),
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


def test_a_login_is_refreshed_and_sent_over_tls(google_containers, certificate, project):
    tokens = [
        Answer(400, {}, json.dumps({"error": "invalid_grant"}).encode()),
        None,
        Answer(200, {}, json.dumps({"access_token": "fresh", "expires_in": 3600}).encode()),
    ]
    roots = {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(certificate)}
    with (
        Server(certificate) as server,
        FakeBatch(server, google_containers),
        Relay(lambda request: tokens.pop(0)) as logins,
    ):
        said = project.python("-c", LOGGED_IN, server.url, logins.url, env=roots).stdout
    expired, unreachable, answered = said.splitlines()
    assert expired.startswith("BatchyardError") and "application-default login" in expired
    assert unreachable.startswith("RetryLater")
    assert (answered, server.authorizations) == ("None", ["Bearer fresh"])
