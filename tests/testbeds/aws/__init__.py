"""A fake AWS behind the real boto3: Batch, which runs its jobs in podman, and what goes with it.

    def test_x(aws):
        aws.configure(spot_queue="spot")    # writes batchyard.toml, with "aws" as the default
        aws.batch.is_paused = True          # jobs stay RUNNABLE
        aws.throttle("SubmitJob", times=2)
        aws.count("SubmitJob")

| Module | |
|---|---|
| `endpoint` | HTTP, botocore's model, permissions and mishaps; Logs, STS and IAM; what a task asks |
| `batch` | Queues, definitions, jobs and their states |
| `rules` | What the service refuses that its model does not |
| `tasks` | The containers of one job |
| `sqs` | The workers' queues, as a fixture of its own |

S3 is the MinIO of `testbeds.buckets`. Containers share this machine's network, to reach loopback,
and none of its files but the project's ledger and gates. `aws.batch.variables` is added to their
environment: give the endpoint of any further service there.
"""

import pytest

from testbeds.containers import Containers

from .endpoint import FakeAws
from .sqs import FakeSqs


@pytest.fixture(scope="session")
def stock_containers():
    with Containers(["podman"], stock=True) as bed:
        yield bed


@pytest.fixture
def aws(stock_containers, s3, project, monkeypatch):
    with FakeAws(stock_containers, s3, project) as fake:
        for name, value in fake.endpoints.items():
            monkeypatch.setenv(name, value)
        fake.configure()
        yield fake


@pytest.fixture
def sqs(request, monkeypatch):
    with FakeSqs() as fake:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SQS", fake.relay.url)
        if "aws" in request.fixturenames:
            request.getfixturevalue("aws").batch.variables["AWS_ENDPOINT_URL_SQS"] = fake.relay.url
        yield fake
