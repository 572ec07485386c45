"""Every queue runs the same suite. It joins by a line in `QUEUES` and a fixture of that name.

The fixture gives a function from a name to the driver's `Queue`, and starts what that needs. A
consumer is made in this process, so the fixture also sets the variables that a worker would have.
"""

import os

import pytest

from batchyard.backends.aws_batch.client import Client, Sqs
from batchyard.backends.remote.pools.queues.bucket import BucketQueue
from batchyard.backends.remote.pools.queues.folder import FolderQueue
from batchyard.backends.remote.pools.queues.pubsub import PubSub, PubSubQueue
from batchyard.backends.remote.pools.queues.sqs import SqsQueue
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.transfer.bucket_workdir import BucketWorkdir
from batchyard.runtime.transfer.transfers import Transfers

QUEUES = [
    pytest.param("bucket_queues", id="bucket"),
    pytest.param("folder_queues", id="folder"),
    pytest.param("pubsub_queues", id="pubsub"),
    pytest.param("sqs_queues", id="sqs"),
]


@pytest.fixture
def bucket_queues(s3):
    return lambda name: BucketQueue(BucketWorkdir(s3.url, Transfers(FileSystems({}))), name, {})


@pytest.fixture
def folder_queues(tmp_path):
    return lambda name: FolderQueue(f"{tmp_path}/{name}")


@pytest.fixture
def pubsub_queues(pubsub):
    pubsub.empty_pulls, pubsub.most_pulled = 2, 7
    return lambda name: PubSubQueue(PubSub("lab-project", credentials=None), name)


@pytest.fixture
def sqs_queues(sqs):
    sqs.empty_replies = 2
    service = Sqs(Client("", "", "eu-west-1"))
    return lambda name: SqsQueue(service, name)


@pytest.fixture(params=QUEUES)
def named(request):
    """Makes the driver's side of one and the same queue, anew at each call."""
    make, name = request.getfixturevalue(request.param), f"batchyard-{os.urandom(6).hex()}"
    yield lambda: make(name)
    make(name).remove()
