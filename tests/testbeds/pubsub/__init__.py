"""The fixture for the fake Pub/Sub in `service`, which is slow to import."""

import os

import pytest

# The tests start thousands of processes while the server's threads are at work.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


@pytest.fixture
def pubsub(monkeypatch):
    from .service import PubSub

    with PubSub() as service:
        monkeypatch.setenv("PUBSUB_EMULATOR_HOST", service.address)
        yield service
