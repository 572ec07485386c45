"""Two members of a group in one project, on a real Slurm."""

import pytest

from support import Project
from testbeds.slurm import Slurm

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]

BATCH = f"""
jobs:
  a:
    outputs: {{out: out}}
    run: |
      echo start >> "$LEDGER"; {Project.WAIT}; echo made > "$out"
"""


def test_a_member_sees_and_adopts_a_colleagues_job(open_project, grace, lab, monkeypatch):
    project = open_project
    project.write(
        "batchyard.toml", f'group = {lab}\ndefault = "slurm"\n[targets.slurm]\nfile_wait = "0.1s"'
    )
    project.write("b.yaml", BATCH)
    with Slurm() as slurm:
        slurm.folder.chmod(0o755)
        slurm.conf.chmod(0o644)
        monkeypatch.setenv("SLURM_CONF", str(slurm.conf))
        driver = project.start("run", "b.yaml")
        project.wait_for_ledger(1)
        driver.kill()
        driver.wait()
        assert "1 running" in grace.cli("status").stdout
        assert "only root can cancel" in grace.cli("cancel", status=1).stderr
        second = grace.start("run", "b.yaml")
        assert "1 job" in second.stderr.readline()
        project.open_gate()
        project.finish(second)
    assert (project.ledger(), project.read("out")) == (["start"], "made\n")
