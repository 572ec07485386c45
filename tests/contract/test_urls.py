"""Inputs and outputs in a bucket work on every back end."""

import pytest

from batchyard import Batch
from support import ran

pytestmark = pytest.mark.slow


def test_a_shared_object_is_moved_once_and_the_jobs_are_then_reused(site, s3):
    bucket = site.bucket or s3
    bucket.put("shared", "text\n")

    def build():
        batch = Batch("urls")
        for n in range(2):
            outputs = {"o": bucket / f"out/{n}"}
            batch.shell('cp "$a" "$o"', inputs={"a": bucket / "shared"}, outputs=outputs)
        return batch

    assert len(ran(build().run())) == 2
    assert bucket.contents("out/") == {"out/0": "text\n", "out/1": "text\n"}
    assert not ran(build().run())
    machines = 2 if site.equipped or site.bucket else 1  # On a cloud, each job has its own.
    # A worker may take both jobs, or leave one to the other worker.
    expected = (1, 2) if site.cloud_workers else (machines,)
    assert bucket.relay.count("download", "shared") in expected
