"""What is particular to Pub/Sub: identities, refusals and lost answers."""

import json

import pytest

from batchyard.core.errors import BatchyardError
from batchyard.runtime.pool.queues import connect
from testbeds.buckets import Answer, Relay

pytestmark = pytest.mark.slow


@pytest.fixture
def queue(pubsub_queues, pubsub):
    pubsub.empty_pulls = 0
    return pubsub_queues("batchyard-test")


def test_a_worker_shows_its_machines_token(queue, pubsub, monkeypatch):
    address = queue.create(10)
    queue.put(["a"])
    pubsub.token = "of-the-vm"
    with pytest.raises(OSError, match="invalid authentication"):
        connect(address).take(1, 0)
    token = json.dumps({"access_token": pubsub.token, "expires_in": 3599}).encode()
    with Relay(lambda request: Answer(200, {}, token)) as metadata:
        monkeypatch.setenv("GCE_METADATA_HOST", metadata.url.removeprefix("http://"))
        assert connect(address | {"anonymous": False}).take(1, 0)[0][0] == "a"


def test_a_pull_that_times_out_is_empty_and_a_denied_one_names_the_role(queue, pubsub):
    consumer = connect(queue.create(10))
    pubsub.fail("Pull", "DEADLINE_EXCEEDED")
    pubsub.fail("Pull", "PERMISSION_DENIED")
    assert consumer.take(1, 0) == []
    with pytest.raises(OSError, match=r"roles/pubsub\.subscriber"):
        consumer.take(1, 0)


@pytest.mark.parametrize("method", ["CreateTopic", "CreateSubscription"])
def test_making_it_can_be_repeated_after_a_lost_answer(queue, pubsub, method):
    pubsub.fail(method, late=True)
    with pytest.raises(OSError):
        queue.create(10)
    address = queue.create(10)
    queue.put([str(number) for number in range(2001)])
    assert len(pubsub.backlog(address["subscription"])) == 2001
    queue.remove()
    assert not (pubsub.topics or pubsub.subscriptions)


def test_a_missing_permission_is_for_the_user_to_mend(queue, pubsub):
    pubsub.fail("CreateTopic", "PERMISSION_DENIED")
    with pytest.raises(BatchyardError, match=r"roles/pubsub\.editor"):
        queue.create(10)
