"""What each release stored opens in this version, in another folder, and its work is reused."""

import sqlite3
import subprocess
from pathlib import Path

import pytest

from testbeds.slurm import Slurm

pytestmark = pytest.mark.slow
ARCHIVES = sorted(Path(__file__).with_name("stored").iterdir())


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, project):
    subprocess.run(["tar", "-xzf", request.param, "--no-same-owner"], check=True)
    return project


def test_its_runs_and_logs_can_be_read(stored):
    states = stored.states("status", "--batch=finished")
    assert (states.pop("broken"), set(states.values())) == ("failed", {"succeeded"})
    assert stored.cli("logs", "loud", "--batch=finished").stdout == "said in an earlier release\n"
    assert "broken" in stored.cli("logs", "broken", "--batch=finished", "--stderr").stdout
    assert "cleaned" in stored.cli("list").stdout
    assert "loud" in stored.cli("why", "loud", "--batch=finished").stdout
    stored.cli("report", "--batch=finished", "-o", "report.html")
    assert "loud" in stored.read("report.html")


def test_its_finished_jobs_are_reused_with_their_results(stored):
    states = stored.states("run", "finished.py")
    assert (states.pop("broken"), set(states.values())) == ("failed", {"reused"})
    assert stored.python("finished.py").stdout == "42 100000\n"


def test_what_it_cleaned_is_made_again_only_when_needed(stored):
    assert set(stored.states("run", "cleaned.yaml").values()) == {"reused"}
    (stored / "results/sum.txt").unlink()
    assert set(stored.states("run", "cleaned.yaml").values()) == {"succeeded"}
    assert stored.read("results/sum.txt") == "1\n2\n"


def _collect(stored, batch, *flags):
    stored.open_gate(batch)
    stored.cli("run", "left.py", *flags, "--", batch)
    assert [stored.read(f"{batch}/{n}.txt") for n in range(2)] == ["0\n", "1\n"]
    assert stored.ledger() == []


def test_attempts_that_outlived_their_driver_are_collected(stored):
    _collect(stored, "local")


def test_so_are_those_of_slurm_and_of_its_workers(stored, monkeypatch):
    slurm = Slurm(nodes=1)
    del slurm.env["LEDGER"]
    with slurm:
        monkeypatch.setenv("SLURM_CONF", str(slurm.conf))
        _collect(stored, "slurm", "--on=slurm")
        _collect(stored, "pulled", "--on=slurm", "--workers=1")


def test_a_newer_journal_is_refused(stored):
    with sqlite3.connect(stored / ".batchyard/finished/journal.sqlite") as journal:
        journal.execute("PRAGMA user_version = 1000")
    journal.close()
    assert "newer" in stored.cli("run", "finished.py", status=2).stderr
