"""The Slurm testbed does what other tests count on."""

import psutil
import pytest

from testbeds.slurm import Slurm, wait_for

pytestmark = pytest.mark.slow


def test_two_clusters_run_side_by_side_and_only_one_keeps_accounts(tmp_path):
    with Slurm(nodes=1) as plain, Slurm(nodes=1, accounting=True, cgroups=True) as accounted:
        plain.run("sbatch", "--wrap", "touch plain", cwd=tmp_path)
        hog = "head -c 300M /dev/zero | tail"
        job = accounted.run("sbatch", "--parsable", "--mem=20", "--wrap", hog, cwd=tmp_path)

        wait_for((tmp_path / "plain").exists, "the job")
        wait_for(lambda: "OUT_OF_MEMORY" in accounted.run("sacct", "-Pj", job), "the account")
        assert "accounting_storage/none" in plain.run("scontrol", "show", "config")


def test_a_stopped_node_takes_its_jobs_with_it(tmp_path):
    with Slurm(nodes=1) as slurm:
        slurm.run("sbatch", "--wrap", "echo $$ >new; mv new pid; exec sleep 600", cwd=tmp_path)
        wait_for((tmp_path / "pid").exists, "the job")
        job = psutil.Process(int((tmp_path / "pid").read_text()))

        slurm.stop_daemon("n1")

        wait_for(lambda: not job.is_running(), "the job to die", 10)
    assert not slurm.folder.exists()
