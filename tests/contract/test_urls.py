"""Inputs and outputs in a bucket work on every back end."""

import pytest

from batchyard import Batch
from support import ran

pytestmark = pytest.mark.slow


def test_a_shared_object_is_moved_once_and_the_jobs_are_then_reused(site, s3):
    s3.put("shared", "text\n")

    def build():
        batch = Batch("urls")
        for n in range(2):
            batch.shell('cp "$a" "$o"', inputs={"a": s3 / "shared"}, outputs={"o": s3 / f"out/{n}"})
        return batch

    assert len(ran(build().run())) == 2
    assert s3.contents("out/") == {"out/0": "text\n", "out/1": "text\n"}
    assert not ran(build().run())
    machines = 2 if site.equipped else 1  # On a cloud, each job has its own.
    assert s3.relay.count("download", "shared") == machines
