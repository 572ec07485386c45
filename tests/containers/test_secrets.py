"""A secret reaches its job, and nothing else."""

import base64
import contextlib
import glob
import hashlib
import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from batchyard import Batch
from support import Project, ran, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]

TOKEN = 'it\'s $a "tok\\en" 5f3a9c1e\nsecond-line-77d0'
KEY = b"\0binary key 91b7e2d4\n"
TRACES = [b"5f3a9c1e", b"second-line-77d0", b"91b7e2d4"]


@pytest.fixture
def secrets(project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    (project.folder.parent / "key").write_bytes(KEY)
    return {"TOKEN": "env:MY_TOKEN", "keys/key.bin": "file:../key"}


def holders(*folders):
    """The files below `folders` that hold a trace of a secret."""
    found = []
    for path in (path for folder in folders for path in Path(folder).rglob("*")):
        with contextlib.suppress(OSError):
            if path.is_file() and not path.is_symlink() and has_trace(path.read_bytes()):
                found.append(path)
    return found


def has_trace(data):
    return any(trace in data for trace in TRACES)


def secret_folders():
    return set(glob.glob("/dev/shm/batchyard-secrets-*"))


@pytest.mark.parametrize("where", ["no image", "podman", "apptainer"])
def test_the_value_reaches_the_job_and_is_nowhere_else(bed, project, secrets, where):
    options = {"secrets": secrets, "mounts": [f"GATES={project.gates}"]}
    if where != "no image":
        options |= {"image": bed.image("busybox"), "settings": bed.settings(where)}
        secrets["/etc/key"] = "file:../key"
    script = f"""
        printf %s "$TOKEN" | cat - keys/key.bin {"/etc/key" * ("image" in options)} | sha256sum
        touch "$GATES/running"; {Project.WAIT}
        echo "token $TOKEN" >&2; echo "$TOKEN" > netrc; cp keys/key.bin "$out"; cat keys/key.bin
    """
    project.write(
        "x.py",
        f"""
        from batchyard import Batch
        batch = Batch("secret", **{options!r})
        batch.shell({script!r}, name="job", outputs={{"out": "out", "never": "never"}})
        batch.run()
        """,
    )
    before = secret_folders()
    said = [project.cli("run", "x.py", "--dry-run", "--json")]
    first = project.start("run", "x.py")
    wait_for((project.gates / "running").exists)
    first.kill()
    for line in glob.glob("/proc/[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            assert not has_trace(Path(line).read_bytes())
    assert holders(project.folder) == []
    if where == "podman":
        assert not has_trace(bed.podman("inspect", *bed.containers()).encode())
    second = project.start("run", "x.py", "--json")
    wait_for(lambda: f"process {second.pid}" in project.cli("status").stdout)
    project.open_gate()
    said += [project.finish(second, status=1), project.cli("logs", "job")]
    digest = hashlib.sha256(TOKEN.encode() + KEY * (len(secrets) - 1)).hexdigest()
    assert digest in said[-1].stdout and "token ***" in said[-1].stdout
    assert not has_trace("".join(each.stdout + each.stderr for each in said).encode())
    assert holders(project.folder) == []
    assert len(list(project.folder.rglob("netrc"))) == 1
    assert secret_folders() <= before


def test_a_function_cannot_put_a_secret_in_the_journal(batch_in, project, secrets):
    def complain():
        raise ValueError(f"bad token {os.environ['TOKEN']}")

    batch = batch_in("podman", "python", secrets=secrets)
    raised = [batch.python(complain), batch.python(complain, image="")]
    returned = batch.python(lambda: (os.environ["TOKEN"], Path("keys/key.bin").read_bytes()))
    batch.run(check=False)
    assert returned.result() == (TOKEN, KEY)
    for job in raised:
        with pytest.raises(Exception, match=r"bad token \*\*\*") as caught:
            job.result()
        assert not has_trace(f"{caught.value} {caught.value.__cause__}".encode())
    assert {path.parent.parent.name for path in holders(project.folder)} == {"blobs"}


def test_rotating_a_secret_reruns_nothing(project, monkeypatch):
    def run(reference, **options):
        batch = Batch("rotated", secrets={"TOKEN": reference}, **options)
        batch.shell('echo "[$TOKEN]" > "$out"', name="job", outputs={"out": "out"})
        return ran(batch.run())

    project.write("token", "first\n")
    assert run("file:token") == {"job"}
    project.write("token", "second\n")
    monkeypatch.setenv("MY_TOKEN", "third")
    assert run("file:token") == run("env:MY_TOKEN") == set()
    assert project.read("out") == "[first]\n"


def test_a_killed_workers_secret_files_are_removed(project, secrets):
    project.write(
        "x.py",
        f"""
        from batchyard import Batch
        batch = Batch("secret", secrets={secrets!r})
        batch.shell('readlink keys/key.bin >> "$LEDGER"; sleep 600')
        batch.run()
        """,
    )
    driver = project.start("run", "x.py")
    project.wait_for_ledger(1)
    file = Path(project.ledger()[0])
    assert file.parent.stat().st_mode & 0o777 == 0o700
    driver.kill()
    os.kill(*project.workers(), signal.SIGKILL)
    project.cli("cancel")
    assert not file.parent.exists()


def fetch(project, **references):
    """Each secret's value as a job sees it, or its failure's message."""
    batch = Batch("cloud")
    for name, reference in references.items():
        batch.shell('printf %s "$S" > "$o"', outputs={"o": name}, secrets={"S": reference})
    failures = {r.name: r.failure for r in batch.run(check=False)._reports.values()}
    return {n: failures[n].message if failures[n] else project.read(n) for n in references}


def test_aws_references_are_read_where_the_job_runs(project, monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        monkeypatch.setenv("AWS_REGION", "eu-west-1")
        session = boto3.Session(region_name="eu-west-1")
        session.client("secretsmanager").create_secret(Name="team/token", SecretString="one")
        session.client("ssm").put_parameter(Name="/p", Value="two", Type="SecureString")
        arn = session.client("ssm").get_parameter(Name="/p")["Parameter"]["ARN"]
        got = fetch(project, named="aws:team/token", stored=f"aws:{arn}", absent="aws:nothing")
    finally:
        server.stop()
    assert (got["named"], got["stored"]) == ("one", "two")
    assert 'secret "S" (aws:nothing)' in got["absent"] and "ResourceNotFound" in got["absent"]


class SecretManager(BaseHTTPRequestHandler):
    """And the place that trades a service account's key for a token."""

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200, {"access_token": "granted", "expires_in": 3600})

    def do_GET(self):
        if self.headers["Authorization"] != "Bearer granted":
            self.answer(401, {"error": {"message": "Request had invalid credentials."}})
        elif self.path == "/v1/projects/lab/secrets/token/versions/latest:access":
            self.answer(200, {"payload": {"data": base64.b64encode(b"one").decode()}})
        else:
            self.answer(404, {"error": {"message": "Secret not found or has no versions."}})

    def log_message(self, *_):
        pass


def test_gcp_references_are_read_where_the_job_runs(project, monkeypatch):
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    with HTTPServer(("127.0.0.1", 0), SecretManager) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        pem = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.PKCS8, form.NoEncryption())
        account = {"type": "service_account", "project_id": "lab", "client_email": "job@lab.test"}
        account |= {"private_key": pem.decode(), "token_uri": url}
        path = project.write("account.json", json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_SECRETMANAGER", url)
        monkeypatch.delenv("GOOGLE_CLOUD_PROJECT", raising=False)
        got = fetch(project, named="gcp:token", absent="gcp:projects/lab/secrets/token/versions/9")
        server.shutdown()
    assert got["named"] == "one"
    assert "Secret not found" in got["absent"]
