"""What holds for every queue, on the driver's side and on a worker's."""

import io
import json
import string
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchyard.backends.remote.shipping import bundle
from batchyard.runtime.pool.queues import MOST_AT_ONCE, connect
from support import REPOSITORY, wait_for

pytestmark = pytest.mark.slow

SHORTEST_LEASE, LONGEST_LEASE = 10, 600


def take(consumer, count):
    """Receipts by message. An empty answer is no proof of an empty queue, so it asks again."""
    taken = {}

    def has_all():
        most = min(count - len(taken), MOST_AT_ONCE)
        deliveries = consumer.take(most, 1)
        assert len(deliveries) <= most
        taken.update(deliveries)
        return len(taken) == count

    wait_for(has_all)
    return taken


def test_messages_arrive_intact_and_about_in_order(named):
    queue = named()
    consumer = connect(json.loads(json.dumps(queue.create(LONGEST_LEASE))))
    odd = (string.punctuation + " x") * 29
    queue.put([odd])
    queue.put([])
    queue.put([str(number) for number in range(120)])
    order = list(take(consumer, 121))
    assert set(order) == {odd, *map(str, range(120))}
    assert sum(message == odd or int(message) < 60 for message in order[:40]) >= 35


def test_workers_hold_messages_side_by_side_and_none_twice(named):
    queue = named()
    address = queue.create(LONGEST_LEASE)
    queue.put([str(number) for number in range(60)])
    with ThreadPoolExecutor(4) as threads:
        shares = list(threads.map(lambda _: take(connect(address), 15), range(4)))
    assert sorted(int(message) for share in shares for message in share) == list(range(60))


def test_a_released_message_goes_to_another(named):
    queue = named()
    address = queue.create(LONGEST_LEASE)
    first, second = connect(address), connect(address)
    queue.put(["kept", "released"])
    first.release([take(first, 2)["released"]])
    assert list(take(second, 1)) == ["released"]
    assert second.take(MOST_AT_ONCE, 0) == []


def test_only_a_message_that_is_not_done_returns_after_its_lease(named):
    queue = named()
    address = queue.create(SHORTEST_LEASE)
    first, second = connect(address), connect(address)
    queue.put(["done", "dropped"])
    began = time.monotonic()
    receipts = take(first, 2)
    first.done([receipts["done"]])
    again = take(second, 1)
    assert list(again) == ["dropped"]
    assert time.monotonic() - began > SHORTEST_LEASE - 1
    assert second.take(MOST_AT_ONCE, 1) == []
    second.done([again["dropped"]])
    first.release([receipts["dropped"]])
    first.done([receipts["dropped"]])


def test_a_later_driver_finds_the_queue_by_its_name(named):
    first = named()
    address = first.create(LONGEST_LEASE)
    first.put(["first"])
    named().put(["second"])
    assert named().create(LONGEST_LEASE) == address
    assert set(take(connect(address), 2)) == {"first", "second"}


def test_a_removed_queue_is_an_error_to_both_sides(named):
    queue = named()
    queue.remove()
    consumer = connect(queue.create(LONGEST_LEASE))
    queue.put(["left"])
    named().remove()
    with pytest.raises(OSError):
        consumer.take(1, 0)
    with pytest.raises(OSError):
        queue.put(["late"])


def test_a_worker_needs_only_the_standard_library_and_what_is_shipped(named, tmp_path):
    queue = named()
    address = queue.create(LONGEST_LEASE)
    queue.put(["plain"])
    if address["kind"] in ("sqs", "bucket"):
        zipfile.ZipFile(io.BytesIO(bundle.packed("s3"))).extractall(tmp_path)
    program = (
        "import json, sys; sys.path += sys.argv[2:]; from batchyard.runtime.pool import queues\n"
        "consumer = queues.connect(json.loads(sys.argv[1]))\n"
        "while not (taken := consumer.take(1, 1)): pass\n"
        "consumer.done([taken[0][1]]); print(taken[0][0])"
    )
    paths = [REPOSITORY / "src", tmp_path / "sdk"]
    command = [sys.executable, "-I", "-S", "-c", program, json.dumps(address), *paths]
    assert subprocess.check_output(command, text=True, timeout=120) == "plain\n"
