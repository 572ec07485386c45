"""The Jobs that we would create, and what is refused beforehand. No cluster is needed."""

import json
import re
from pathlib import Path

import pytest

from batchyard import Batch, InvalidInput
from batchyard.backends.abilities import DEFAULT_IMAGE
from batchyard.backends.kubernetes.backend import PERMISSIONS, KubernetesBackend
from batchyard.backends.kubernetes.client import Client
from support import REPOSITORY

TARGET = 'default = "k8s"\n[targets.k8s]\nbackend = "kubernetes"\nworkdir = "s3://b/work"\n'
EVERYTHING = """
bucket_secret = "bucket"
service_account = "pipelines"
node_selector = { "example.org/fast" = true }
tolerations = [{ key = "batch", operator = "Exists" }]
priority_class = "low"
image_pull_secrets = ["registry"]
labels = { team = "genomics" }
annotations = { "example.org/note" = "any text" }
queue = "team"
spot_pod = { nodeSelector = { spot = "true" } }
pod = { containers = [{ name = "stager", resources = { limits = { memory = "1Gi" } } }] }
"""
PROGRAM = """
import batchyard
batch = batchyard.Batch("x")
for n in range(2):
    batch.shell(
        "true", name=f"align/{n}", image="busybox:1", cpu=2, memory="1GiB", disk="2GiB", gpus=1,
        time="1h", spot=True, mounts=["pvc://data/a:/a:ro", "pvc://data:/b"],
        secrets={"A": "k8s:mine/a", "/etc/a.key": "k8s:mine/a"},
    )
batch.python(print, memory="1GiB", settings={"queue": "", "pod": {"securityContext": {"runAsUser": 0}}})
batch.run()
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")


@pytest.mark.slow
def test_a_dry_run_shows_the_reviewed_jobs_without_a_kubeconfig(project):
    project.write("batchyard.toml", TARGET + EVERYTHING)
    project.write("x.py", PROGRAM)
    said = project.cli("run", "x.py", "--dry-run", "--show-requests", "--json").stdout
    text = json.dumps([request["body"] for request in json.loads(said)["requests"]])
    # What changes with our runtime's code, or with Python's version.
    text = re.sub(r'"import hashlib.*?[^\\]"', '"BOOT"', text).replace(DEFAULT_IMAGE, "PYTHON")
    text = re.sub(r'("BATCHYARD_ORDERS", "value": )".*?[^\\]"', r'\1"ORDERS"', text)
    assert json.loads(text) == json.loads(Path(__file__).with_name("reviewed.json").read_text())


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ({"workdir": ""}, 'workdir = "s3://my-bucket/work"'),
        ({"workdir": "/scratch"}, "workdir: must be like"),
        ({"namespace": "a/../b"}, "namespace: 'a/../b' is not a name"),
        ({"workdir": "gs://b", "bucket_secret": "s"}, "needs workload identity"),
        ({"labels": {"team": "a b"}}, "labels: 'a b' must be"),
        ({"annotations": {"a b": "c"}}, "annotations: 'a b' is no key"),
        ({"lifetime": "0s"}, "lifetime: must be"),
        ({"tolerations": "[{"}, "tolerations: "),
        ({"tolerations": [{"kee": "a"}]}, 'has no "tolerations.kee"'),
        ({"pod": {"hostNetwork": "perhaps"}}, "pod: Expected `bool"),
        ({"spot_pod": {"restartPolicy": "Always"}}, "restartPolicy cannot be given"),
    ],
)
@pytest.mark.slow
def test_a_bad_setting_is_named(written, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        KubernetesBackend.parse_settings({"workdir": "s3://b/work"} | written)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"secrets": {"A": "k8s:mine"}}, "must be k8s:NAME/KEY"),
        ({"mounts": ["pvc://data/../up:/a"]}, "must lie inside its claim"),
        ({"mounts": ["pvc://data:/batchyard/a"]}, "choose another path"),
        ({"mounts": ["pvc://data:/a"], "on": "local"}, "no job can mount a claim"),
        ({}, 'there is no kubeconfig at "/nonexistent"'),
    ],
)
def test_what_cannot_run_is_refused_before_the_start(project, s3, options, words):
    project.write("batchyard.toml", TARGET.replace("s3://b", s3.url))
    batch = Batch("refused")
    batch.shell("true", **options)
    with pytest.raises(InvalidInput, match=words):
        batch.run()


@pytest.mark.slow
def test_several_kubeconfigs_are_merged_as_kubectl_does(project, monkeypatch):
    project.write("first", "current-context: b\nusers: [{name: u, user: {tokenFile: token}}]")
    second = """
        current-context: a
        contexts: [{name: b, context: {cluster: c, user: u, namespace: mine}}]
        clusters: [{name: c, cluster: {server: "https://127.0.0.1:9"}}]
        users: [{name: u, user: {token: hidden}}]
    """
    project.write("other/second", second)
    monkeypatch.setenv("KUBECONFIG", "first:absent:other/second")
    http = (client := Client("", "")).connect()
    assert (client.namespace, http.auth._token_file) == ("mine", str(project / "token"))
    with pytest.raises(InvalidInput, match='there is no context "prod"'):
        Client("prod", "").connect()
    project.write("first", "users: [{token: hunter2")
    with pytest.raises(InvalidInput, match="cannot use the kubeconfig") as caught:
        Client("", "").connect()
    assert "hunter2" not in str(caught.value)


def test_doctor_checks_the_role_that_the_docs_give():
    page = (REPOSITORY / "docs/targets/kubernetes.md").read_text()
    rules = re.findall(r'apiGroups: \["*(\w*)"*\], resources: \[(\w+)\], verbs: \[(.*)\]', page)
    assert {(group, kind): tuple(verbs.split(", ")) for group, kind, verbs in rules} == PERMISSIONS
