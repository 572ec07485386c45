"""Runs on the real Google Batch, which costs money. docs/targets/google.md says how to opt in."""

import os
import signal

import pytest

from batchyard import Batch, Temp
from support import wait_for

TARGET = os.environ.get("BATCHYARD_TEST_GOOGLE")

pytestmark = [
    pytest.mark.live,
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(not TARGET, reason="set BATCHYARD_TEST_GOOGLE to the settings of a target"),
]


@pytest.fixture
def live(project):
    project.write("batchyard.toml", f'default = "live"\ntargets.live = {{ {TARGET} }}')
    project.edit("batchyard.toml", "{", '{ backend = "google-batch",')
    yield project
    project.start("cancel").communicate(timeout=900)


def test_scripts_and_functions_run_and_are_then_reused(live):
    def build():
        batch = Batch("live", time="10m")
        on_vm = [
            batch.shell('echo $n > "$out"', params={"n": n}, outputs={"out": Temp("n")})
            for n in (1, 2)
        ]
        joined = batch.shell(
            'printf "#!/bin/sh\\nxargs cat\\n" > join; chmod +x join; ./join < "$ns_file" > "$out"',
            inputs={"ns": [job["out"] for job in on_vm]},
            outputs={"out": "joined"},
            image="busybox",
            memory="1GiB",
        )
        total = batch.python(lambda f: sum(map(int, f.open())), inputs={"f": joined["out"]})
        return batch, total

    batch, total = build()
    batch.run()
    assert total.result() == 3
    assert build()[0].run().counts == {"reused": 4}


def test_a_running_job_is_cancelled(live):
    driver = live.start("map", "sleep 1800", "--count", "2")

    def is_running():
        assert driver.poll() is None, driver.stderr.read()
        return "running" in live.cli("status", status=None).stdout

    wait_for(is_running, 1200)
    driver.send_signal(signal.SIGINT)
    driver.communicate(timeout=900)
    assert set(live.states("status").values()) == {"cancelled"}
