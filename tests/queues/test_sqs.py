"""What is particular to SQS: failed entries, a queue that is slow to appear, and refusals."""

import pytest

from batchyard.core.errors import BatchyardError
from batchyard.runtime.pool.queues import connect
from testbeds.aws.sqs import NO_QUEUE, refusal

pytestmark = pytest.mark.slow

NAME = "batchyard-test"


@pytest.fixture
def queue(sqs_queues, sqs):
    sqs.empty_replies = 0
    return sqs_queues(NAME)


def test_entries_that_fail_inside_a_200_are_an_error_and_only_they_are_sent_again(queue, sqs):
    queue.create(10)
    messages = [str(number) for number in range(35)]
    sqs.fail_entries("SendMessageBatch", every=4, times=2)
    with pytest.raises(OSError, match="6 of 35 messages"):
        queue.put(messages)
    queue.put([*messages, "new"])
    assert sqs.queues() == {NAME: 36}
    queue.put(["0"])
    assert sqs.queues() == {NAME: 37}


def test_a_receipt_that_sqs_fails_on_is_an_error_and_a_stale_one_is_not(queue, sqs):
    consumer = connect(queue.create(600))
    queue.put(["a"])
    [(_, receipt)] = consumer.take(1, 30)
    sqs.fail_entries("DeleteMessageBatch", every=1)
    with pytest.raises(OSError, match="InternalError"):
        consumer.done([receipt])
    consumer.done(["stale", receipt])
    consumer.release([])
    assert sqs.queues() == {NAME: 0}


def test_a_queue_that_is_slow_to_appear_is_waited_for(queue, sqs, monkeypatch):
    monkeypatch.setattr("batchyard.backends.remote.pools.queues.sqs._TIME_TO_APPEAR", 4.0)
    queue.create(10)
    sqs.fail("DeleteQueue", NO_QUEUE)
    queue.remove()
    assert sqs.queues() == {}


def test_making_it_can_be_repeated_after_a_lost_answer_and_with_another_lease(queue, sqs):
    sqs.on("CreateQueue", lambda serve, body: serve(body) and None)
    with pytest.raises(OSError):
        queue.create(10)
    assert queue.create(10)["url"] == queue.create(600)["url"]
    assert sqs.queues() == {NAME: 0}


def test_throttling_passes_though_its_status_is_that_of_a_denial(queue, sqs):
    sqs.fail("CreateQueue", refusal("RequestThrottled", 403))
    with pytest.raises(OSError, match="throttled"):
        queue.create(10)


def test_a_missing_permission_is_named_on_both_sides(queue, sqs_queues, sqs):
    consumer = connect(sqs_queues("batchyard-other").create(10))
    sqs.denied = {"sqs:CreateQueue", "sqs:GetQueueUrl", "sqs:DeleteQueue", "sqs:ReceiveMessage"}
    with pytest.raises(BatchyardError, match="denied sqs:CreateQueue"):
        queue.create(10)
    queue.remove()  # It has left nothing.
    with pytest.raises(OSError, match="the job role needs sqs:ReceiveMessage"):
        consumer.take(1, 0)
