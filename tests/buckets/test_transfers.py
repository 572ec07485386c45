"""Transfers against real servers, with a relay in between that breaks things."""

import json
import os
import random
import sys

import pytest

from batchyard.runtime.base import files
from batchyard.runtime.base.errors import AskForAccess, CallFailed, RetryLater
from batchyard.runtime.filesystems import FileSystems, base, flow, gcs_rest
from batchyard.runtime.filesystems import gcs as gcs_store
from batchyard.runtime.filesystems import s3 as s3_store
from batchyard.runtime.filesystems.base import Changed, Stopped
from batchyard.runtime.transfer import transfers
from testbeds.buckets import SECRET, Answer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]

DATA = random.Random(1).randbytes(11 << 20)
ALWAYS = {}
ODD = ["a b+c%20.txt", "größe/ü?#&.txt", "q\"uo'te;$(id)"]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(flow, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(transfers, "_PART", 4 << 20)
    monkeypatch.setattr(s3_store, "_PART", 5 << 20)
    monkeypatch.setattr(s3_store, "_COPIED_PART", 5 << 20)
    monkeypatch.setattr(s3_store, "_MOST_COPIED_WHOLE", 5 << 20)
    monkeypatch.setattr(gcs_store, "CHUNK", 4 << 20)
    monkeypatch.setattr(gcs_rest, "CHUNK", 4 << 20)


@pytest.fixture
def gcs_without_sdk(gcs, monkeypatch):
    """As on a job's machine."""
    monkeypatch.setitem(ALWAYS, "rest", True)
    return gcs


@pytest.fixture(params=["s3", "gcs", "gcs_without_sdk"])
def bucket(request):
    return request.getfixturevalue(request.param)


def mover(**settings):
    kinds = ["s3://", "gs://", "https://"]
    return transfers.Transfers(FileSystems(dict.fromkeys(kinds, ALWAYS | settings)))


def copy(source, target, **settings):
    if "://" in str(source) and "://" in str(target):
        settings["rest"] = False  # Only a driver has the service copy.
    moving = mover(**settings)
    return moving.copy_all(moving.listing(str(source)), str(target))


def flipped(data):
    at = len(data) * 2 // 3
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_a_directory_comes_back_the_same(bucket, tmp_path):
    for name in [*ODD, "bin/run"]:
        (tmp_path / "a" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "a" / name).write_text(name)
    (tmp_path / "a/bin/run").chmod(0o755)
    (tmp_path / "a/nothing").touch()
    (tmp_path / "a/empty/deep").mkdir(parents=True)
    copy(f"{tmp_path}/a/", bucket / "one/")
    copy(bucket / "one/", bucket / "two/")
    copy(bucket / "two/", f"{tmp_path}/b/")
    assert files.digest_path(f"{tmp_path}/b") == files.digest_path(f"{tmp_path}/a")
    assert os.access(tmp_path / "b/bin/run", os.X_OK)
    assert not os.access(tmp_path / "b/nothing", os.X_OK)


def test_a_large_file_moves_in_parts_and_is_copied_by_the_service(bucket, tmp_path):
    (tmp_path / "big").write_bytes(DATA)
    copy(tmp_path / "big", bucket / "big")
    uploads = bucket.relay.count("upload")
    other = bucket.another()
    copy(bucket / "big", other / "big")
    assert uploads > 3
    assert bucket.relay.count("copy")
    assert not bucket.relay.count("download")
    copy(other / "big", tmp_path / "back")
    assert bucket.relay.count("download") == 3
    assert (tmp_path / "back").read_bytes() == DATA


def test_a_copy_between_services_passes_through(s3, gcs):
    s3.put("a", "text")
    copy(s3 / "a", gcs / "a")
    assert gcs.read("a") == "text"


@pytest.fixture(params=["s3", "gcs", "gcs_without_sdk", "web"])
def source(request):
    return request.getfixturevalue(request.param)


def test_a_download_survives_errors_and_goes_on_where_it_broke(source, tmp_path):
    source.put("a", DATA[: 3 << 20])
    relay = source.relay
    relay.fail("stat", times=2)
    relay.fail("download", times=1)
    relay.on("download", lambda _: None, times=1)
    relay.on("download", lambda r: relay.serve(r)._replace(cut_at=(2 << 20) + 9), times=1)
    copy(source / "a", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == DATA[: 3 << 20]
    downloads = [request for request in relay.requests if request.kind == "download"]
    assert downloads[-1].headers["range"].startswith("bytes=20971")


def test_a_service_that_stays_down_is_given_up(source, tmp_path):
    source.relay.fail("any")
    with pytest.raises(RetryLater, match="in 3 tries"):
        copy(source / "a", tmp_path / "a", retries=2)
    source.relay.reset()
    source.relay.on("any", lambda _: None)
    with pytest.raises(
        RetryLater, match=rf"the connection to {source.relay.url} failed \(Remote end"
    ):
        copy(source / "a", tmp_path / "a", retries=0)


def test_an_object_that_changes_is_not_mixed_with_its_old_self(source, tmp_path):
    source.put("a", "one")
    moving = mover()
    seen = moving.listing(source / "a")
    source.put("a", "two")
    with pytest.raises(Changed):
        moving.copy_all(seen, f"{tmp_path}/a")


@pytest.mark.parametrize("size", [100, len(DATA)])
def test_a_damaged_download_is_noticed(bucket, tmp_path, size):
    def damage(request):
        answer = bucket.relay.serve(request)
        return answer._replace(body=flipped(answer.body))

    (tmp_path / "a").write_bytes(DATA[:size])
    copy(tmp_path / "a", bucket / "a")
    bucket.relay.on("download", damage, times=1)
    copy(bucket / "a", tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == DATA[:size]
    bucket.relay.on("download", damage)
    with pytest.raises(CallFailed, match="does not match its checksum"):
        copy(bucket / "a", tmp_path / "c")


def test_parts_of_unequal_size_pass_the_check(s3, tmp_path):
    place = {"Bucket": s3.name, "Key": "a"}
    place["UploadId"] = s3.client.create_multipart_upload(**place)["UploadId"]
    bodies = [DATA[: 5 << 20], DATA[5 << 20 :]]
    parts = [
        {"PartNumber": n, "ETag": s3.client.upload_part(**place, PartNumber=n, Body=body)["ETag"]}
        for n, body in enumerate(bodies, 1)
    ]
    s3.client.complete_multipart_upload(**place, MultipartUpload={"Parts": parts})
    copy(s3 / "a", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == DATA


def test_a_damaged_upload_is_refused_and_sent_again(bucket, tmp_path):
    (tmp_path / "a").write_bytes(DATA[:9000])
    relay = bucket.relay
    relay.on("upload", lambda r: relay.serve(r._replace(body=flipped(r.body))), times=1)
    copy(tmp_path / "a", bucket / "a")
    assert (bucket.get("a"), relay.count("upload")) == (DATA[:9000], 2)


def test_an_upload_whose_answer_was_lost_succeeds(bucket, tmp_path):
    (tmp_path / "a").write_text("text")
    bucket.relay.on("upload", lambda r: bucket.relay.serve(r) and None, times=1)
    assert copy(tmp_path / "a", bucket / "a") == mover().listing(bucket / "a")


def test_an_upload_replaces_only_what_it_was_told_of(bucket, tmp_path):
    (tmp_path / "a").write_text("ours")
    bucket.put("a", "old")
    moving = mover()
    ours, old = moving.stat(f"{tmp_path}/a"), moving.stat(bucket / "a")
    bucket.put("a", "theirs")
    for over in (None, old):
        with pytest.raises(Changed):
            moving.copy(ours, bucket / "a", over)
    assert bucket.read("a") == "theirs"


def test_a_stopped_upload_leaves_no_parts(s3, tmp_path):
    (tmp_path / "big").write_bytes(DATA)
    moving = mover()
    s3.relay.on("upload", lambda r: moving.flow.stopped.set() or s3.relay.serve(r), "partNumber")
    with pytest.raises(Stopped):
        moving.copy_all(moving.listing(f"{tmp_path}/big"), s3 / "big")
    assert not s3.keys()
    assert "Uploads" not in s3.client.list_multipart_uploads(Bucket=s3.name, Prefix="big")


def test_a_survey_agrees_with_asking_one_by_one(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "PAGE", 19)
    names = [f"s{n:03}/{file}" for n in range(12) for file in ("a", "a.i", "b/c", "b-")]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    every = copy(f"{tmp_path}/", bucket / "d/")
    assert mover().listing(bucket / "d/").keys() == every.keys()
    asked = [f"s{n:03}/{file}" for n in range(15) for file in ("a", "b/", "b", "")]
    bucket.relay.reset()
    found = mover().survey([bucket / f"d/{name}" for name in asked])
    assert len(bucket.relay.requests) <= 6
    for name in asked:
        is_directory = name.endswith("/")
        expected = {n[len(name) :] for n in names if n == name or is_directory * n.startswith(name)}
        assert found[bucket / f"d/{name}"].keys() == expected


def test_a_bucket_that_refuses_everything_is_not_asked_about_every_url(s3):
    s3.relay.on("any", s3.denial)
    found = mover().survey([s3 / f"{n}" for n in range(1000)])
    assert {type(error) for error in found.values()} == {AskForAccess}
    assert s3.relay.count("stat") < 100


def test_an_object_name_cannot_lead_out_of_the_folder(gcs, tmp_path):
    def rename(request):
        answer = gcs.relay.serve(request)
        return answer._replace(body=answer.body.replace(b"d/name", b"d/../../escaped"))

    gcs.put("d/name", "x")
    gcs.relay.on("list", rename)
    with pytest.raises(CallFailed, match="no file in a folder can have"):
        copy(gcs / "d/", f"{tmp_path}/a/b/")
    assert not os.listdir(tmp_path)


def test_the_requester_pays_when_told_to(bucket, tmp_path):
    bucket.put("d/a", "text")
    bucket.make_requester_pay()
    with pytest.raises(AskForAccess, match="set requester_pays"):
        copy(bucket / "d/a", tmp_path / "a")
    paying = {"requester_pays": True, "project": "payer"}
    copy(bucket / "d/", f"{tmp_path}/d/", **paying)
    copy(tmp_path / "d/a", bucket / "b", **paying)
    copy(bucket / "b", bucket / "c", **paying)
    mover(**paying).remove(bucket / "b")
    assert bucket.contents() == {"c": "text", "d/a": "text"}


def test_a_public_bucket_needs_no_credentials_and_no_listing(s3, tmp_path, monkeypatch):
    for n in range(12):
        s3.put(f"{n}", "text")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(AskForAccess, match="no credentials were found, and it is not public"):
        copy(s3 / "0", tmp_path / "a")
    s3.make_public()
    copy(s3 / "0", tmp_path / "a")
    found = mover().survey([s3 / f"{n}" for n in range(12)])
    assert [listing[""].size for listing in found.values()] == [4] * 12


def test_without_google_credentials_only_a_public_bucket_is_read(gcs, tmp_path, monkeypatch):
    gcs.put("a", "text")
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    copy(gcs / "a", tmp_path / "a", endpoint=gcs.relay.url)
    gcs.relay.on("any", gcs.denial)
    with pytest.raises(AskForAccess, match=r"no credentials were found.*gcloud auth"):
        copy(gcs / "a", tmp_path / "a", endpoint=gcs.relay.url)


def test_without_the_sdk_the_token_is_the_machine_s_and_is_kept(gcs, monkeypatch):
    token = Answer(200, {}, b'{"access_token": "minted", "expires_in": 3600}')
    gcs.put("a", "text")
    gcs.relay.on("any", lambda r: token if "metadata-flavor" in r.headers else None, "/token")
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("GCE_METADATA_HOST", gcs.relay.url.removeprefix("http://"))
    moving = mover(rest=True, endpoint=gcs.relay.url)
    assert moving.stat(gcs / "a") and not moving.stat(gcs / "b")
    given = [request.headers.get("authorization") for request in gcs.relay.requests]
    assert given == [None, "Bearer minted", "Bearer minted"]
    gcs.relay.fail("stat", 401, times=1)
    assert moving.stat(gcs / "a")
    assert sum("/token" in request.path for request in gcs.relay.requests) == 2


def test_wrong_keys_are_told_from_a_missing_permission(s3, tmp_path, monkeypatch):
    s3.put("a", "text")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(CallFailed, match=r"credentials were not accepted \(SignatureDoesNotMatch"):
        copy(s3 / "a", tmp_path / "a")
    keys = tmp_path / "keys"
    keys.write_text(f"[default]\naws_access_key_id=testing\naws_secret_access_key={SECRET}")
    copy(s3 / "a", tmp_path / "a", credentials_file=str(keys))
    with pytest.raises(CallFailed, match=r"profile \(absent\) could not be found"):
        copy(s3 / "a", tmp_path / "a", profile="absent")


@pytest.mark.parametrize(
    ("url", "module", "extra"),
    [("s3://b/a", "botocore", "aws"), ("gs://b/a", "google.cloud.storage", "google")],
)
def test_a_missing_extra_is_named(monkeypatch, url, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"batchyard[{extra}]" in str(mover().survey([url])[url])


def test_a_web_server_may_refuse_head_and_redirect(web, tmp_path):
    web.put("größe 1", DATA)
    web.relay.fail("stat", 403)
    web.relay.on("any", lambda _: Answer(302, {"location": "/gr%C3%B6%C3%9Fe%201"}), "latest")
    copy(web / "latest?signature=a%2Fb", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == DATA


def test_https_is_not_given_up_for_a_redirect_or_a_strange_certificate(web, monkeypatch):
    web.relay.on("any", lambda _: Answer(302, {"location": "http://127.0.0.1:9/a"}))
    with pytest.raises(CallFailed, match="not HTTPS"):
        mover().stat(web / "a")
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(CallFailed, match="certificate is not trusted"):
        mover().stat(web / "a")


@pytest.mark.parametrize("rest", [False, True])
def test_an_object_under_a_customers_key_has_one_stamp_however_it_is_seen(gcs, rest):
    def encrypt(request):
        body = json.loads(gcs.relay.serve(request).body)
        for item in body.get("items", [body]):
            item["kmsKeyName"] = "a-key"
            if request.kind == "list":
                del item["md5Hash"], item["crc32c"]
        return Answer(200, {"content-type": "application/json"}, json.dumps(body).encode())

    gcs.put("folder/a", "text")
    gcs.relay.on("any", encrypt, naming="folder")
    moving = mover(rest=rest)
    assert moving.listing(gcs / "folder/")["a"].stamp == moving.stat(gcs / "folder/a").stamp
