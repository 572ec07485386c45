"""A few small jobs on a real account, if BATCHYARD_TEST_AWS names a file with a target "aws"."""

import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

BATCH = """
from batchyard import Batch, Temp
batch = Batch("live", image="public.ecr.aws/docker/library/busybox:latest", memory="64MiB")
parts = [
    batch.shell('grep "$x" "$words" > "$out"', inputs={"words": "words"}, params={"x": x},
                outputs={"out": Temp("part")})
    for x in "ab"
]
def join(parts, out):
    out.write_text("".join(part.read_text() for part in parts))
batch.python(join, inputs={"parts": [part["out"] for part in parts]}, outputs={"out": "joined"},
             image="", memory="256MiB", settings={"image": ""})
batch.shell("exit 3", name="exit")
batch.shell("sleep 600", name="timeout", time="2s")
batch.shell("true", name="setup", image="public.ecr.aws/docker/library/absent:latest")
batch.run(check=False)
"""


def try_out(project):
    project.write("words", "b\na\n")
    project.write("x.py", BATCH)
    driver = project.start("run", "x.py", "--on", "aws")
    try:
        told = driver.communicate(timeout=1800)[1]
    finally:
        project.cli("cancel", status=None)
    jobs = project.jobs("status", status=None)
    for reason in ("exit", "timeout", "setup"):
        assert jobs[reason]["reason"] == reason, told
    assert project.read("joined") == "a\nb\n"


@pytest.mark.xdist_group("aws")
def test_the_trial_passes_on_the_fake(aws, project):
    try_out(project)


@pytest.mark.live
@pytest.mark.timeout(2400)
@pytest.mark.skipif(not os.environ.get("BATCHYARD_TEST_AWS"), reason="it needs an AWS account")
def test_the_trial_passes_on_aws(project, monkeypatch):
    project.write("batchyard.toml", Path(os.environ["BATCHYARD_TEST_AWS"]).read_text())
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "CONFIG_FILE", "SHARED_CREDENTIALS_FILE"):
        monkeypatch.delenv(f"AWS_{name}")
    try_out(project)
