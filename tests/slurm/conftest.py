import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

from support import wait_for
from testbeds.slurm import Slurm

COMMANDS = ("sbatch", "squeue", "scancel", "scontrol", "sacct")


class Site:
    """A project on a cluster. Slurm's commands count their calls, and can be made to misbehave."""

    def __init__(self, slurm, project, monkeypatch):
        self.slurm, self.project = slurm, project
        self.bin = project.folder.parent / "bin"
        self.bin.mkdir()
        self._real = {command: shutil.which(command) for command in COMMANDS}
        for command in COMMANDS:
            self.wrap(command, 'exec "$real" "$@"')
        monkeypatch.setenv("PATH", f"{self.bin}:{os.environ['PATH']}")
        monkeypatch.setenv("SLURM_CONF", str(slurm.conf))
        self.configure()

    def configure(self, *lines):
        text = ['default = "cluster"', "[targets.cluster]", 'backend = "slurm"', *lines, ""]
        self.project.write("batchyard.toml", "\n".join(text))

    def wrap(self, command, script):
        """The script has the real command in `$real`, and the number of this call in `$call`."""
        calls = self.bin / f"{command}.calls"
        calls.touch()
        head = f"""\
            #!/bin/bash
            real={self._real[command]}
            echo "$*" | head -1 >> {calls}
            call=$(wc -l < {calls})
        """
        Path(new := self.bin / "new").write_text(textwrap.dedent(head) + textwrap.dedent(script))
        new.chmod(0o755)
        new.replace(self.bin / command)

    def calls(self, command):
        return (self.bin / f"{command}.calls").read_text().splitlines()

    def queue(self, fields="%i"):
        return self.slurm.run("squeue", "-hro", fields).splitlines()


def _site(slurm, project, monkeypatch):
    site = Site(slurm, project, monkeypatch)
    # An earlier test's jobs may still be ending, or its driver may have sent one more.
    slurm.run("scancel", "--me")
    wait_for(lambda: not site.queue())
    yield site
    print(slurm.run("squeue", "--states=all"), slurm.run("sinfo"), slurm.logs(), sep="\n")
    subprocess.run(["scancel", "--me"], env=slurm.env, check=False)


@pytest.fixture(scope="module")
def plain_cluster():
    lines = [
        "PartitionName=brief Nodes=n1 MaxTime=5",
        "PartitionName=briefer Nodes=n2 MaxTime=2",
        "PartitionName=closed Nodes=n1 State=DOWN",
        "PartitionName=urgent Nodes=n1 PriorityTier=9",
        "PartitionName=gentle Nodes=n1 PreemptMode=CANCEL GraceTime=60",
        "PartitionName=spare Nodes=n1 PreemptMode=CANCEL",
    ]
    settings = {
        "MaxArraySize": 401,
        "GresTypes": "gpu",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
    }
    slurm = Slurm(cpus=16, settings=settings, lines=lines)
    # Slurm only needs a device file for each GPU.
    slurm.lines[0] += " Gres=gpu:small:1,gpu:big:1"
    devices = {"small": "/dev/null", "big": "/dev/zero"}
    gpus = [f"NodeName=n1 Name=gpu Type={kind} File={file}\n" for kind, file in devices.items()]
    (slurm.folder / "gres.conf").write_text("".join(gpus))
    with slurm:
        yield slurm


@pytest.fixture(scope="module")
def accounted_cluster():
    settings = {"AccountingStorageEnforce": "limits"}
    with Slurm(nodes=1, accounting=True, cgroups=True, settings=settings) as slurm:
        yield slurm


@pytest.fixture
def site(plain_cluster, project, monkeypatch):
    yield from _site(plain_cluster, project, monkeypatch)


@pytest.fixture
def doomed(project, monkeypatch):
    """On a cluster of its own, for a test that breaks it."""
    with Slurm(settings={"MessageTimeout": 2}) as slurm:
        yield from _site(slurm, project, monkeypatch)


@pytest.fixture
def accounted(accounted_cluster, project, monkeypatch):
    yield from _site(accounted_cluster, project, monkeypatch)
