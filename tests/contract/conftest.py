"""Every back end runs the same suite. It joins by a line in `BACKENDS` and a fixture of that name.

The fixture gives the text of its target in `batchyard.toml`, and starts what the target needs.
"""

import pytest

from batchyard.backends.abilities import DEFAULT_IMAGE
from testbeds.slurm import Slurm

BACKENDS = [
    pytest.param("local_target", id="local"),
    pytest.param("slurm_target", id="slurm", marks=pytest.mark.xdist_group("slurm")),
    pytest.param(
        "accounted_slurm_target",
        id="slurm-accounts",
        marks=pytest.mark.xdist_group("slurm-accounts"),
    ),
    pytest.param(
        "slurm_workers_target", id="slurm-workers", marks=pytest.mark.xdist_group("slurm")
    ),
    pytest.param("ssh_target", id="ssh", marks=pytest.mark.xdist_group("ssh")),
    pytest.param("aws_target", id="aws", marks=pytest.mark.xdist_group("aws")),
    pytest.param("aws_workers_target", id="aws-workers", marks=pytest.mark.xdist_group("aws")),
    pytest.param("gcp_target", id="gcp", marks=pytest.mark.xdist_group("gcp")),
    pytest.param("gcp_workers_target", id="gcp-workers", marks=pytest.mark.xdist_group("gcp")),
    pytest.param("kubernetes_target", id="kubernetes", marks=pytest.mark.xdist_group("kubernetes")),
]


@pytest.fixture
def local_target():
    return ""


@pytest.fixture
def slurm_target(plain_cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(plain_cluster.conf))
    return 'backend = "slurm"'


@pytest.fixture
def slurm_workers_target(slurm_target):
    return f"{slurm_target}\nworkers = 2\nworker_cpu = 2"


@pytest.fixture
def accounted_slurm_target(accounted_cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(accounted_cluster.conf))
    return 'backend = "slurm"'


@pytest.fixture
def ssh_target(ssh_cluster, project):
    return ssh_cluster.target(project.variables)


@pytest.fixture
def aws_target(aws, project):
    project.equipped = {"image": DEFAULT_IMAGE}
    return aws.target(image="busybox")


@pytest.fixture
def gcp_target(gcp, project):
    """Scripts run on the VM, and functions in the stock image."""
    project.bucket = gcp.bucket
    return gcp.target()


@pytest.fixture
def aws_workers_target(aws, sqs, project):
    """A worker runs in its jobs' image, which therefore has Python."""
    project.cloud_workers = True
    return aws.target(image=DEFAULT_IMAGE, workers=2)


@pytest.fixture
def gcp_workers_target(gcp, pubsub, project):
    project.bucket, project.cloud_workers = gcp.bucket, True
    return gcp.target(workers=2)


@pytest.fixture
def kubernetes_target(kube, project):
    project.equipped = {"image": DEFAULT_IMAGE}
    return kube.target()


def _apart(slurm):
    """It outlives the project that first needs it, and a project ends all that bears its mark."""
    slurm.env.pop("LEDGER", None)
    return slurm


@pytest.fixture(scope="session")
def plain_cluster():
    with _apart(Slurm()) as slurm:
        yield slurm


@pytest.fixture(scope="session")
def accounted_cluster():
    with _apart(Slurm(accounting=True, cgroups=True)) as slurm:
        yield slurm


@pytest.fixture(params=BACKENDS)
def site(request, project):
    """A project whose default target is the back end under test."""
    if settings := request.getfixturevalue(request.param):
        project.write("batchyard.toml", f'default = "tested"\n[targets.tested]\n{settings}\n')
    return project
