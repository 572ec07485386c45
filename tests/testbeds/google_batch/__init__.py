"""A fake Google Batch: a gRPC server on the real proto types, which really runs the runnables.

    def test_x(google_batch):           # CLOUDSDK_API_ENDPOINT_OVERRIDES_BATCH points at it
        google_batch.fail("CreateJob", "RESOURCE_EXHAUSTED", times=2)
        ...
        [job] = google_batch.jobs.values()
        assert job.wait() == "SUCCEEDED" and job.tasks[0].log == "hello\\n"

`server` takes any gRPC service, `rules` has what CreateJob refuses, `service` the jobs and the
mishaps to inject, and `machines` the VMs: scripts run in a mount namespace, containers in podman.
"""

import json
import os
import shutil
import subprocess

import pytest

from testbeds.containers import Containers

# The tests start thousands of processes while the server's threads are at work.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


@pytest.fixture(scope="session")
def google_containers():
    from .machines import UNSHARE

    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("unshare cannot make namespaces here")
    with Containers(["podman"], stock=True) as bed:
        yield bed


@pytest.fixture
def google_batch(google_containers, monkeypatch):
    """Tasks get STORAGE_EMULATOR_HOST and PUBSUB_EMULATOR_HOST as they are when a job is made."""
    from .server import Server
    from .service import FakeBatch

    with Server() as server, FakeBatch(server, google_containers) as fake:
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_BATCH", server.url)
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDRESOURCEMANAGER", fake.web.url)
        monkeypatch.delenv("GOOGLE_CLOUD_PROJECT", raising=False)
        yield fake


@pytest.fixture
def gcp(google_batch, gcs):
    """The fake, with a `bucket` for the workdir. `target(**settings)` is the text of a target."""

    def target(**settings):
        settings = {
            "backend": "google-batch",
            "project": "my-project",
            "region": "us-central1",
            "workdir": gcs / "work",
            "poll_interval": "0.3s",
            "gather": "0.2s",
        } | settings
        return "\n".join(f"{name} = {json.dumps(value)}" for name, value in settings.items())

    google_batch.bucket, google_batch.target = gcs, target
    return google_batch
