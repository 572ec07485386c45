"""`gbatch` against the fake Google Batch and Pub/Sub, behind the real SDKs."""

import json

import pytest

from support import wait_for

pytestmark = pytest.mark.slow

# What python-batch's workers do, without the SDK: take one id from sub-$TOPIC_ID, and confirm it.
TAKE_ONE = """#!/usr/bin/env python3
import base64, json, os, urllib.request as web
url = "http://{PUBSUB_EMULATOR_HOST}/v1/projects/lab-project/subscriptions/sub-{TOPIC_ID}:"
def post(verb, **body):
    return json.load(web.urlopen(url.format(**os.environ) + verb, json.dumps(body).encode()))
[taken] = post("pull", maxMessages=1)["receivedMessages"]
post("acknowledge", ackIds=[taken["ackId"]])
print(base64.b64decode(taken["message"]["data"]).decode(), file=open(os.environ["LEDGER"], "a"))
"""


@pytest.fixture(autouse=True)
def services(project, pubsub, google_batch, monkeypatch):
    monkeypatch.setattr("batchyard.gbatch.service._PAUSES", (0, 0))


def id_of(result):
    return result.job["name"].rpartition("/")[2]


def test_a_job_is_created_listed_and_deleted(project, config, gbatch, google_batch):
    config("greeting")
    refusal = gbatch("--create_job", status=1).stderr
    assert "try memory_mib: 4096" in refusal and "cannot satisfy compute_resource" in refusal
    project.edit("c.yaml", "102400", "4096")
    ids = [id_of(gbatch("--create_job")) for _ in range(2)]
    assert [google_batch.jobs[id].wait() for id in ids] == ["SUCCEEDED"] * 2
    assert project.counts() == {f"task {n} of 3": 2 for n in range(3)}

    google_batch.page_size = 1
    listed = [line.rpartition("/")[2] for line in gbatch("--list_jobs").stdout.splitlines()]
    assert listed == [f"{id}\tSUCCEEDED" for id in ids]
    gbatch("--delete_job", ids[0])
    wait_for(lambda: list(google_batch.jobs) == ids[1:])
    assert "there is no job" in gbatch("--delete_job", ids[0], status=2).stderr


def test_a_container_sees_nfs_beside_a_bucket(project, config, gbatch, google_batch, gcs):
    project.write("export/note", "from nfs\n")
    google_batch.exports["10.0.0.2:/nfshare"] = project / "export"
    container = {
        "image_uri": google_batch.containers.image("busybox"),
        "entry_point": "cp",
        "commands": ["/mnt/disks/nfs/note", "/mnt/disks/b/copy"],
    }
    config(container=json.dumps(container), nfs_server="10.0.0.2", nfs_path="/mnt/disks/nfs")
    job = gbatch("--create_job", "--volumes", f"{gcs.url}:/mnt/disks/b")
    assert google_batch.jobs[id_of(job)].wait() == "SUCCEEDED"
    assert gcs.read("copy") == "from nfs\n"


def test_a_lost_answer_makes_no_second_job(gbatch, google_batch):
    google_batch.fail("CreateJob", times=2, late=True)
    assert [id_of(gbatch("--create_job"))] == list(google_batch.jobs)


def test_the_queue_is_the_one_that_python_batchs_workers_expect(
    config, gbatch, google_batch, pubsub
):
    google_batch.is_paused = True
    config(task_count=2500)
    id = id_of(gbatch("--create_job", "--pubsub"))
    [(name, subscription)] = pubsub.subscriptions.items()
    assert name == f"projects/lab-project/subscriptions/sub-{id}"
    settings = subscription.settings
    assert settings.topic == f"projects/lab-project/topics/{id}"
    assert settings.enable_message_ordering and settings.enable_exactly_once_delivery
    assert pubsub.backlog(name) == [b"%d" % number for number in range(2500)]
    assert {message.ordering_key for _, message in pubsub.published} == {"fifo"}
    assert pubsub.calls["Publish"] == 3


def test_restarts_go_on_with_what_is_left(project, config, gbatch, google_batch, pubsub):
    config(script_text=json.dumps(TAKE_ONE), task_count=3)
    previous = []
    for done in (["0"], ["0", "1"], ["0", "1", "2"]):
        google_batch.before_task = lambda task: 50001 if task.index else None
        id = id_of(gbatch("--create_job", "--pubsub", *previous))
        assert google_batch.jobs[id].wait() == "FAILED"
        assert project.ledger() == done
        previous = ["--previous_job_id", id]
    assert (len(pubsub.topics), len(pubsub.subscriptions), len(pubsub.published)) == (1, 1, 3)


def test_a_queue_outlives_its_deleted_job(gbatch, google_batch):
    id = id_of(gbatch("--create_job", "--pubsub"))
    gbatch("--delete_job", id)
    wait_for(lambda: not google_batch.jobs)
    assert f'"TOPIC_ID": "{id}"' in gbatch("--create_job", "--previous_job_id", id).stdout


@pytest.mark.parametrize("previous", ["try-00000000", "no such/Job!"])
def test_a_restart_without_a_queue_creates_nothing(gbatch, google_batch, previous):
    result = gbatch("--create_job", "--pubsub", "--previous_job_id", previous, status=2)
    assert "there is no subscription" in result.stderr
    assert not google_batch.jobs


def test_neither_a_preview_nor_debug_makes_a_queue(gbatch, google_batch, pubsub):
    gbatch("--pubsub")
    assert not google_batch.jobs
    assert "--debug makes no queue" in gbatch("--pubsub", "--debug", "--create_job").stderr
    assert google_batch.jobs and not pubsub.calls


@pytest.mark.parametrize(
    ("method", "code", "words"),
    [
        ("CreateJob", "INVALID_ARGUMENT", "refuses to create job"),
        ("CreateJob", "RESOURCE_EXHAUSTED", "try again later"),
        ("CreateSubscription", "PERMISSION_DENIED", "roles/pubsub.editor"),
        ("Publish", "UNAVAILABLE", "no job was created"),
    ],
)
def test_a_failure_leaves_no_queue(gbatch, google_batch, pubsub, method, code, words):
    (google_batch if method == "CreateJob" else pubsub).fail(method, code)
    assert words in gbatch("--create_job", "--pubsub", status=1).stderr
    assert pubsub.calls["CreateTopic"] == 1
    assert not (google_batch.jobs or pubsub.topics or pubsub.subscriptions)


def test_a_job_that_may_exist_keeps_its_queue(gbatch, google_batch, pubsub):
    google_batch.fail("CreateJob", late=True)
    assert "look with --list_jobs" in gbatch("--create_job", "--pubsub", status=1).stderr
    assert google_batch.jobs and pubsub.subscriptions
