"""What a job's machine meets in buckets: another identity, expired uploads, and a bill for logs."""

import json
import os

import pytest

from batchyard.backends import logs
from batchyard.journal.layout import Layout
from batchyard.runtime.base.errors import AskForAccess, RetryLater
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.filesystems.gcs import MOST_AT_ONCE
from batchyard.runtime.transfer.log_uploads import LogUploads
from batchyard.runtime.transfer.transfers import Transfers
from testbeds.buckets import KEY, SECRET, Answer, Relay, gcs_error

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]

ROLE = {"identity": ["the job role", "allow it"]}


def transfers(bucket, **settings):
    return Transfers(FileSystems({bucket.url: settings}))


def test_a_role_reads_a_public_bucket_and_is_named_where_it_cannot(s3):
    def refuse_the_role(request):
        return (s3.denial if "authorization" in request.headers else s3.relay.serve)(request)

    s3.put("a", "text")
    s3.relay.on("any", refuse_the_role)
    with pytest.raises(AskForAccess, match=r"the job role may not read it .*; allow it"):
        transfers(s3, may_be_public=True, **ROLE).read(s3 / "a")
    s3.make_public()
    assert transfers(s3, may_be_public=True, **ROLE).read(s3 / "a") == b"text"
    with pytest.raises(AskForAccess):
        transfers(s3, may_be_public=False, **ROLE).read(s3 / "a")


def test_a_machine_without_credentials_sends_nothing_unsigned(s3, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with pytest.raises(RetryLater, match="role gave no credentials"):
        transfers(s3, **ROLE).stat(s3 / "a")
    assert not s3.relay.requests


@pytest.fixture
def role_service(s3, monkeypatch):
    """A stand-in on loopback for the service that has a machine's credentials."""
    keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": ""}
    answers = {
        "token": "t",
        "": "role",
        "role": json.dumps(keys | {"Expiration": "2999-01-01T00:00Z"}),
    }
    refusals = []

    def serve(request):
        name = request.path.rpartition("/")[2]
        if name == "role" and refusals:
            return Answer(refusals.pop())
        return Answer(200, {}, answers[name].encode())

    s3.put("a", "text")
    with Relay(serve) as service:
        service.refusals = refusals
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", service.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        yield service


def test_a_swamped_service_is_asked_again_for_the_roles_credentials(s3, role_service):
    role_service.refusals += [429] * 9
    assert transfers(s3, retries=0, **ROLE).read(s3 / "a") == b"text"
    assert not role_service.refusals


@pytest.mark.parametrize("rest", [False, True])
def test_an_expired_upload_starts_again(gcs, tmp_path, rest):
    (tmp_path / "long").write_bytes(data := os.urandom(MOST_AT_ONCE + 1))
    gcs.relay.on("upload", lambda _: gcs_error(410, "Gone"), naming="upload_id", times=1)
    mover = transfers(gcs, rest=rest)
    mover.copy(mover.stat(str(tmp_path / "long")), gcs / "long")
    assert gcs.get("long") == data and gcs.relay.count("upload", "uploadType=resumable") >= 2


def test_an_old_jobs_logs_are_copied_rarely_unless_somebody_reads_them(s3, project, tmp_path):
    layout, key = Layout(str(project.folder), "b"), "0a1b2c3d-1"
    url = layout.in_workdir(layout.attempt(key), layout.prefix_in(s3 / "w"))
    uploads, mover = LogUploads(str(tmp_path), url), transfers(s3)

    def copies(start, seconds):
        before = s3.relay.count("upload", "stdout")
        for age in range(start, start + seconds, 10):
            with open(tmp_path / "stdout", "a") as file:
                file.write("more")
            uploads.refresh(mover, age)
        return s3.relay.count("upload", "stdout") - before

    assert (copies(10, 60), copies(36_000, 600)) == (6, 2)
    assert logs.read_files(layout, s3 / "w", key, None).pieces
    assert copies(36_600, 60) == 6
    copies(36_660, 120)
    assert copies(36_780, 300) == 1
