"""Private S3, GCS and HTTPS servers on loopback, behind a relay that records and sabotages.

    def test_x(s3):                     # or gcs, web, or bucket for both kinds
        s3.put("a.txt", "text")         # in a new bucket, whose URL is s3.url
        s3.relay.fail("download", times=2)

S3 is MinIO, which checks signatures, checksums and preconditions. GCS is gcp-storage-emulator, to
which the relay adds paging and preconditions. The fixtures point the SDKs' variables at the relays.
"""

import contextlib
import hashlib
import http.client
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest

from support import wait_for

MINIO = shutil.which("minio") or shutil.which("/opt/minio/bin/minio")
KEY, SECRET = "testing", "testing-secret"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))

    @property
    def kind(self):
        """list, stat, download, upload, copy or delete, whichever the service."""
        path, query = urlsplit(self.path).path, self.query
        if "x-amz-copy-source" in self.headers or "/rewriteTo/" in path:
            return "copy"
        if self.method not in ("GET", "HEAD"):
            return "delete" if self.method == "DELETE" else "upload"
        if "list-type" in query or path.endswith("/o"):
            return "list"
        return "stat" if self.method == "HEAD" or path.startswith("/storage/") else "download"


class Answer(NamedTuple):
    status: int
    headers: dict = {}  # noqa: RUF012
    body: bytes = b""
    cut_at: int | None = None
    """The connection breaks after this many bytes of the body."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        size = int(self.headers.get("Content-Length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(size))
        answer = self.server.answer(request) if len(request.body) == size else None
        self.close_connection = answer is None or answer.cut_at is not None
        if answer:
            self.send_response_only(answer.status)
            for name, value in ({"content-length": len(answer.body)} | answer.headers).items():
                if name not in ("transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else answer.body[: answer.cut_at])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve


class Relay(ThreadingHTTPServer):
    """`serve` gives the true answer to a request."""

    request_queue_size = 256

    def __init__(self, serve, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.serve, self.requests, self._rules = serve, [], []
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # Clients are killed, and hang up.
            super().handle_error(request, address)

    def reset(self):
        self.requests.clear()
        self._rules.clear()

    def count(self, kind, naming=""):
        return sum(r.kind == kind and naming in unquote(r.path) for r in self.requests)

    def on(self, kind, act, naming="", times=None):
        """Have `act(request)` answer such requests. None for an answer hangs up."""
        self._rules.append([kind, naming, act, float("inf") if times is None else times])

    def fail(self, kind, status=503, **rule):
        self.on(kind, lambda _: Answer(status), **rule)

    def hold(self, kind, answered=False, **rule):
        """Keep requests waiting, before or after they take effect. Returns two events."""
        arrived, released = threading.Event(), threading.Event()

        def wait(request):
            answer = self.serve(request) if answered else None
            arrived.set()
            released.wait(120)
            return answer

        self.on(kind, wait, **rule)
        return arrived, released

    def answer(self, request):
        act, named = self.serve, unquote(request.path) + repr(request.body[:400])
        with self._lock:
            self.requests.append(request._replace(body=b""))
            for rule in self._rules:
                if rule[0] in (request.kind, "any") and rule[1] in named and rule[3]:
                    act, rule[3] = rule[2], rule[3] - 1
                    break
        return act(request)


def _ask(port, request):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        headers = {name: value for name, value in request.headers.items() if name != "expect"}
        connection.request(request.method, request.path, request.body, headers)
        answer = connection.getresponse()
        headers = {name.lower(): value for name, value in answer.getheaders()}
        return Answer(answer.status, headers, answer.read())


def _answers(port, path):
    try:
        return _ask(port, Request("GET", path, {}, b"")).status == 200
    except OSError:
        return False


@contextlib.contextmanager
def _running(command, health, **variables):
    """Yields the server's port. `command` is given that, and a folder."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Not a project's marker, by which a test ends all that it started.
    environment = {name: value for name, value in os.environ.items() if name != "LEDGER"}
    with tempfile.TemporaryDirectory(prefix="batchyard-testbed-") as folder:
        process = subprocess.Popen(
            command(port, folder),
            cwd=folder,
            env=environment | variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            wait_for(lambda: process.poll() is not None or _answers(port, health))
            assert process.poll() is None, f"{process.args} did not start"
            yield port
        finally:
            process.kill()
            process.wait()


def minio():
    return _running(
        lambda port, folder: [MINIO, "server", "--address", f"127.0.0.1:{port}", folder],
        "/minio/health/cluster",
        MINIO_ROOT_USER=KEY,
        MINIO_ROOT_PASSWORD=SECRET,
        MINIO_BROWSER="off",
        MINIO_UPDATE="off",
        MINIO_CALLHOME_ENABLE="off",
    )


def gcs_emulator():
    start = [sys.executable, "-m", "gcp_storage_emulator", "start", "-qM", "-H", "127.0.0.1"]
    return _running(lambda port, _: [*start, "--port", str(port)], "/")


def s3_client(endpoint):
    import boto3

    return boto3.Session(KEY, SECRET, region_name="us-east-1").client("s3", endpoint_url=endpoint)


class _Gcs:
    """What the real service does and the emulator does not."""

    def __init__(self, port):
        self._port, self._lock = port, threading.Lock()

    def _generation(self, bucket, name):
        path = f"/storage/v1/b/{bucket}/o/{quote(name, safe='')}"
        answer = _ask(self._port, Request("GET", path, {}, b""))
        return json.loads(answer.body)["generation"] if answer.status == 200 else "0"

    def _is_met(self, request):
        found = re.findall(r"/b/([^/]+)/o/?([^/]*)", urlsplit(request.path).path)
        named = [(bucket, unquote(name)) for bucket, name in found]
        if request.kind == "upload":
            text = request.body[request.body.index(b"{") :].decode("latin-1")
            named = [(named[0][0], json.JSONDecoder().raw_decode(text)[0]["name"])]
        return all(
            request.query[condition] == self._generation(*named[index])
            for condition, index in (("ifGenerationMatch", -1), ("ifSourceGenerationMatch", 0))
            if condition in request.query
        )

    def __call__(self, request):
        with self._lock:
            if "GenerationMatch" in request.path and "upload_id" not in request.query:
                if not self._is_met(request):
                    return gcs_error(412, "At least one of the pre-conditions did not hold.")
            answer = _ask(self._port, request)
        if request.kind != "list" or answer.status != 200:
            return answer
        start = request.query.get("pageToken") or request.query.get("startOffset", "")
        items = sorted(json.loads(answer.body).get("items", ()), key=lambda item: item["name"])
        items = [item for item in items if item["name"] >= start]
        size = int(request.query.get("maxResults", 1000))
        page = {"items": items[:size]}
        if len(items) > size:
            page["nextPageToken"] = items[size]["name"]
        return Answer(200, {"content-type": "application/json"}, json.dumps(page).encode())


def gcs_error(status, message):
    error = {"code": status, "message": message, "errors": [{"message": message}]}
    return Answer(
        status, {"content-type": "application/json"}, json.dumps({"error": error}).encode()
    )


def s3_error(status, code):
    body = f"<Error><Code>{code}</Code><Message>It was refused.</Message></Error>"
    return Answer(status, {"content-type": "application/xml"}, body.encode())


def _bytes(data):
    return data.encode() if isinstance(data, str) else data


class Bucket:
    """A new bucket. Its methods go around the relay, so they are neither counted nor sabotaged."""

    def __init__(self, server, name=None):
        self.relay, self.client = self._server = server
        self.name = name or f"b-{uuid.uuid4().hex[:12]}"
        self.url = f"{self.SCHEME}://{self.name}"
        self._create()

    def another(self, name=None):
        return type(self)(self._server, name)

    def __truediv__(self, key):
        return f"{self.url}/{key}"

    def read(self, key):
        return self.get(key).decode()

    def remove(self):
        for key in self.keys():
            self.delete(key)
        self._remove()

    def contents(self, prefix=""):
        return {key: self.read(key) for key in self.keys(prefix)}


class S3Bucket(Bucket):
    SCHEME = "s3"

    def _create(self):
        self.client.create_bucket(Bucket=self.name)

    def _remove(self):
        self.client.delete_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=_bytes(data))

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def make_public(self):
        """Anybody may read its objects, and nobody may list them."""
        resource = f"arn:aws:s3:::{self.name}/*"
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": resource}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        self.client.put_bucket_policy(Bucket=self.name, Policy=policy)

    def denial(self, request):
        return s3_error(403, "AccessDenied")

    def make_requester_pay(self):
        def check(request):
            pays = request.headers.get("x-amz-request-payer") == "requester"
            return (self.relay.serve if pays else self.denial)(request)

        self.relay.on("any", check, self.name)


class GcsBucket(Bucket):
    SCHEME = "gs"

    def _create(self):
        self._bucket = self.client.create_bucket(self.name)

    def _remove(self):
        self._bucket.delete()

    def put(self, key, data):
        self._bucket.blob(key).upload_from_string(_bytes(data))

    def get(self, key):
        return self._bucket.blob(key).download_as_bytes()

    def delete(self, key):
        self._bucket.blob(key).delete()

    def keys(self, prefix=""):
        return sorted(blob.name for blob in self._bucket.list_blobs(prefix=prefix))

    def denial(self, request):
        return gcs_error(403, "It was refused.")

    def make_requester_pay(self):
        def check(request):
            if request.query.get("userProject") == "payer":
                return self.relay.serve(request)
            return gcs_error(400, "Bucket is a requester pays bucket but no user project provided.")

        self.relay.on("any", check, self.name)


class Site:
    """A web server for `files`. Without `validators` it sends no ETag, and takes no ranges."""

    def __init__(self, tls):
        self.files, self.validators = {}, True
        self.relay = Relay(self._serve, tls)

    def __truediv__(self, name):
        return f"{self.relay.url}/{name}"

    def put(self, name, data):
        self.files[name] = _bytes(data)

    def _serve(self, request):
        data = self.files.get(unquote(urlsplit(request.path).path[1:]))
        if data is None or not self.validators:
            return Answer(404) if data is None else Answer(200, {}, data)
        headers = {"etag": f'"{hashlib.sha1(data).hexdigest()}"', "accept-ranges": "bytes"}
        if "range" not in request.headers:
            return Answer(200, headers, data)
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        headers["content-range"] = f"bytes {first}-{last}/{len(data)}"
        return Answer(206, headers, data[first : last + 1])


@pytest.fixture(scope="session")
def s3_server():
    if not MINIO:
        pytest.skip("not installed: minio")
    with minio() as port, Relay(lambda request: _ask(port, request)) as relay:
        yield relay, s3_client(f"http://127.0.0.1:{port}")


@pytest.fixture(scope="session")
def gcs_server():
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.storage import Client

    with gcs_emulator() as port, Relay(_Gcs(port)) as relay:
        options = {"api_endpoint": f"http://127.0.0.1:{port}"}
        yield relay, Client("none", AnonymousCredentials(), client_options=options)


@pytest.fixture
def s3(s3_server, monkeypatch):
    s3_server[0].reset()
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3_server[0].url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return S3Bucket(s3_server)


@pytest.fixture
def gcs(gcs_server, monkeypatch):
    gcs_server[0].reset()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_server[0].url)
    return GcsBucket(gcs_server)


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A certificate for 127.0.0.1, with its key."""
    path = tmp_path_factory.mktemp("tls") / "loopback.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=loopback -days 2"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key -out certificate"
    subprocess.run(command.split(), cwd=path.parent, check=True, capture_output=True)
    path.write_text("".join((path.parent / name).read_text() for name in ("key", "certificate")))
    return path


@pytest.fixture
def web(certificate, monkeypatch):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    site = Site(tls)
    with site.relay:
        yield site
