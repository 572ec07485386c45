"""What each release stored in a bucket workdir opens in this version, and its work is reused."""

import contextlib
import json
import subprocess
from base64 import b64decode
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def each_release(scheme):
    archives = sorted((Path(__file__).with_name("stored_cloud") / scheme).iterdir())
    return pytest.mark.parametrize("archive", archives, ids=lambda path: path.name)


@contextlib.contextmanager
def unpacked(archive, project, bucket):
    subprocess.run(["tar", "-xzf", archive, "--no-same-owner"], check=True)
    for key, data in json.loads(project.read("objects.json")).items():
        bucket.put(key, b64decode(data))
    try:
        yield bucket
    finally:
        bucket.remove()


def check(project, bucket, count_submissions):
    assert project.cli("logs", "loud", "--batch=finished").stdout == "said in an earlier release\n"
    assert project.states("run", "finished.yaml") == {"loud": "reused", "copy": "reused"}
    assert project.states("run", "left.yaml") == {"late": "succeeded"}
    assert (project.read("late.txt"), count_submissions()) == ("late\n", 0)
    bucket.delete("there.txt")
    assert project.states("run", "finished.yaml") == {"loud": "reused", "copy": "succeeded"}
    assert bucket.read("there.txt") == "ONE TWO\n"


@each_release("s3")
@pytest.mark.xdist_group("aws")
def test_on_aws_its_work_is_reused_or_collected_and_its_temp_is_read(archive, aws, s3, project):
    with unpacked(archive, project, s3.another("stored")) as bucket:
        check(project, bucket, lambda: aws.count("SubmitJob"))


@each_release("gs")
@pytest.mark.xdist_group("gcp")
def test_so_it_is_on_google(archive, gcp, gcs, project):
    with unpacked(archive, project, gcs.another("stored")) as bucket:
        check(project, bucket, lambda: len(gcp.jobs))
