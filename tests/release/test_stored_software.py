"""The store and the lock file that each release wrote serve this version."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from testbeds.conda import HERE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        (HERE, sys.version_info[:2]) != ("linux-64", (3, 11)),
        reason="they were made for linux-64 and Python 3.11",
    ),
]
ARCHIVES = sorted(Path(__file__).with_name("stored_software").iterdir())


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, project, channels):
    subprocess.run(["tar", "-xzf", request.param, "--no-same-owner"], check=True)
    return project


def remove(project, *folders):
    for folder in folders:
        shutil.rmtree(project / folder)
    (project / "greeting.txt").unlink()


def made(project):
    return [project.read(name) for name in ("index/made-by", "index/words.txt", "greeting.txt")]


def test_its_jobs_are_reused_and_then_restored_without_a_journal(stored):
    assert set(stored.states("run", "b.yaml", "--locked").values()) == {"reused"}
    remove(stored, ".batchyard", "index")
    stored.cli("store", "verify")
    assert set(stored.states("run", "b.yaml", "--locked").values()) == {"reused"}
    assert made(stored) == ["tool 1.0\n", "one two\n", "hello 1\n"]
    assert stored.cli("logs", "index").stdout == "said in an earlier release\n"


def test_its_lock_file_gives_the_same_versions(stored):
    remove(stored, ".batchyard", "index", "store")
    assert set(stored.states("run", "b.yaml", "--locked").values()) == {"succeeded"}
    assert made(stored) == ["tool 1.0\n", "one two\n", "hello 1\n"]
