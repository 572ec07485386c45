"""What each release stored in a bucket workdir opens in this version, and its work is reused."""

import json
import subprocess
from base64 import b64decode
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("aws")]
ARCHIVES = sorted(Path(__file__).with_name("stored_cloud").iterdir())


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def bucket(request, aws, s3, project):
    subprocess.run(["tar", "-xzf", request.param, "--no-same-owner"], check=True)
    bucket = s3.another("stored")
    for key, data in json.loads(project.read("objects.json")).items():
        bucket.put(key, b64decode(data))
    yield bucket
    for key in bucket.keys(""):
        bucket.delete(key)
    bucket.client.delete_bucket(Bucket=bucket.name)


def test_its_work_is_reused_or_collected_and_its_temp_is_read(bucket, aws, project):
    assert project.cli("logs", "loud", "--batch=finished").stdout == "said in an earlier release\n"
    assert project.states("run", "finished.yaml") == {"loud": "reused", "copy": "reused"}
    assert project.states("run", "left.yaml") == {"late": "succeeded"}
    assert (project.read("late.txt"), aws.count("SubmitJob")) == ("late\n", 0)
    bucket.delete("there.txt")
    assert project.states("run", "finished.yaml") == {"loud": "reused", "copy": "succeeded"}
    assert bucket.read("there.txt") == "ONE TWO\n"
