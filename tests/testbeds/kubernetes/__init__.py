"""A real Kubernetes node, with MinIO as its bucket. Its tests are in the xdist group "kubernetes".

    def test_x(kube):
        kube.configure(start_wait="2s")     # writes batchyard.toml, with "k8s" as the default
        kube.create("Secret", "token", stringData={"a": "b"})
        kube.items("pods")

Each test has a namespace of its own, and the driver has only the Role that the docs give. Pods see
none of this machine's files but the project's ledger and gates.
"""

import contextlib
import json
import os
import re

import pytest
import yaml

from support import REPOSITORY, wait_for
from testbeds.buckets import KEY, SECRET

from .node import Node

_APIS = {
    "jobs": "apis/batch/v1",
    "roles": "apis/rbac.authorization.k8s.io/v1",
    "rolebindings": "apis/rbac.authorization.k8s.io/v1",
}
_OF_THE_CLUSTER = ("namespaces", "nodes", "persistentvolumes")


def toml(value):
    """On one line."""
    return json.dumps(value, separators=(", ", " = "))


class Namespace:
    """A new namespace, and a kubeconfig for a driver in it."""

    def __init__(self, node, port, folder):
        """`port` is where S3 is served."""
        self.node, self.name = node, f"test-{os.urandom(4).hex()}"
        self.kubeconfig, self.bridge = folder / "kubeconfig", node.bridge()
        node.expose(port)
        self.create("Namespace", self.name)
        page = (REPOSITORY / "docs/targets/kubernetes.md").read_text()
        rules = yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", page)[1])["rules"]
        self.create("Role", "batchyard", rules=rules)
        self.create("ServiceAccount", "driver")
        subjects = [{"kind": "ServiceAccount", "name": "driver"}]
        role = {"kind": "Role", "name": "batchyard"}
        self.create("RoleBinding", "driver", subjects=subjects, roleRef=role)
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        keys["AWS_ENDPOINT_URL_S3"] = f"http://127.0.0.1:{port}"
        self.create("Secret", "bucket", stringData=keys)
        self.log_in({"token": self.token()})
        wait_for(lambda: len(self.items("serviceaccounts")) == 2)

    def call(self, method, path, body=None, **query):
        """As the administrator."""
        kind = path.partition("/")[0]
        place = "" if kind in _OF_THE_CLUSTER else f"namespaces/{self.name}/"
        url = f"/{_APIS.get(kind, 'api/v1')}/{place}{path}"
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        answer = self.node.admin.request(method, url, json=body, params=query, headers=headers)
        assert answer.is_success, answer.text
        return answer.json()

    def create(self, kind, name, **body):
        return self.call("POST", f"{kind.lower()}s", {"metadata": {"name": name}} | body)

    def items(self, kind):
        return self.call("GET", kind)["items"]

    def token(self):
        return self.call("POST", "serviceaccounts/driver/token", {"spec": {}})["status"]["token"]

    def log_in(self, user):
        server = f"https://127.0.0.1:{self.bridge.port}"
        cluster = {"server": server, "certificate-authority": str(self.node.certificate)}
        context = {"cluster": "c", "user": "u", "namespace": self.name}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": context}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
        }
        (new := self.kubeconfig.with_suffix(".new")).write_text(json.dumps(config))
        new.replace(self.kubeconfig)

    def clear(self):
        self.call("DELETE", "jobs", propagationPolicy="Background")
        self.call("DELETE", "pods", gracePeriodSeconds=1)


class Kube(Namespace):
    """A namespace whose pods share a project's ledger and gates."""

    def __init__(self, node, bucket, project):
        super().__init__(node, bucket.relay.server_port, project.folder.parent)
        self.project, self.bucket = project, bucket
        project.ledger_file.touch()
        project.ledger_file.chmod(0o666)
        self.env = {"AWS_EC2_METADATA_DISABLED": "true"}
        """For both containers."""

    def target(self, **settings):
        paths = {name.lower(): path for name, path in self.project.variables.items()}
        mounts = [{"name": name, "mountPath": path} for name, path in paths.items()]
        job, stager = (
            [{"name": name, "value": text} for name, text in variables.items()]
            for variables in (self.env | self.project.variables, self.env)
        )
        pod = {
            "hostNetwork": True,
            "volumes": [{"name": name, "hostPath": {"path": path}} for name, path in paths.items()],
            "containers": [
                {"name": "job", "env": job, "volumeMounts": mounts},
                {"name": "stager", "env": stager},
            ],
        }
        usual = {"backend": "kubernetes", "workdir": self.bucket / "work", "image": "busybox:1"}
        usual |= {"bucket_secret": "bucket", "pod": pod, "poll_interval": "1s", "gather": "0.2s"}
        return "\n".join(f"{name} = {toml(value)}" for name, value in (usual | settings).items())

    def configure(self, **settings):
        text = f'default = "k8s"\n[targets.k8s]\n{self.target(**settings)}\n'
        self.project.write("batchyard.toml", text)


_running = contextlib.ExitStack()


@pytest.fixture(scope="session")
def kubernetes_node():
    with _running:
        yield _running.enter_context(Node(cores=16))


def _is_in_group(item):
    return item and any("kubernetes" in mark.args for mark in item.iter_markers("xdist_group"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Even an idle node costs CPU, so it ends with its xdist group, whose tests run in a row."""
    try:
        return (yield)
    finally:
        if item.config.getoption("loadgroup", False) and not _is_in_group(nextitem):
            _running.close()


@pytest.fixture
def kube(kubernetes_node, s3, project, monkeypatch):
    bed = Kube(kubernetes_node, s3, project)
    monkeypatch.setenv("KUBECONFIG", str(bed.kubeconfig))
    bed.configure()
    yield bed
    bed.clear()
