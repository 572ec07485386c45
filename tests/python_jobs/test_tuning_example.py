"""The tuning example gives the same scores wherever it runs, and reruns only what an edit reaches."""

import shutil

import pytest

from support import REPOSITORY
from testbeds.slurm import Slurm

pytestmark = pytest.mark.slow


@pytest.fixture
def tuning(project):
    leftovers = shutil.ignore_patterns(".batchyard", "__pycache__")
    shutil.copytree(REPOSITORY / "examples/tuning", ".", ignore=leftovers, dirs_exist_ok=True)
    return project


def test_an_edit_to_one_model_reruns_only_its_jobs(tuning):
    before = tuning.python("tune.py", "--direct").stdout
    assert [line.split()[-1] for line in before.splitlines()[2:]] == ["4"] * 7
    assert tuning.python("tune.py").stdout == before
    tuning.edit("src/tuning/models.py", "n_estimators=30", "n_estimators=5")
    ran = {name for name, state in tuning.states("run", "tune.py").items() if state != "reused"}
    assert ran == {"forest/depth=1", "forest/depth=4", "ranking"}
    assert tuning.python("tune.py").stdout == tuning.python("tune.py", "--direct").stdout != before


@pytest.mark.xdist_group("slurm")
def test_slurm_gives_the_scores_of_the_direct_calls(tuning, monkeypatch):
    slurm = Slurm(nodes=1)
    del slurm.env["LEDGER"]
    with slurm:
        monkeypatch.setenv("SLURM_CONF", str(slurm.conf))
        done = tuning.cli("run", "tune.py", "--on=slurm")
    assert "9 succeeded" in done.stderr
    assert done.stdout == tuning.python("tune.py", "--direct").stdout
