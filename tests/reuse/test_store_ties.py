"""A job whose result may depend on more than its key skips the store."""

import os

import pytest

from batchyard import Batch
from support import needs

pytestmark = pytest.mark.slow


def named():
    return os.environ["BATCHYARD_JOB"]


def test_a_job_that_may_depend_on_its_project_skips_the_store(project, capsys):
    data = project.write("ref.fa", "ACGT")
    project.write("tool.sh", "echo $BATCHYARD_JOB")
    ties = [
        ("the option cwd", lambda batch: batch.shell("true", cwd=".")),
        ("BATCHYARD_JOB", lambda batch: batch.python(named)),
        ("BATCHYARD_JOB", lambda batch: batch.shell("sh tool.sh", files=["tool.sh"])),
        (f'path "{data}"', lambda batch: batch.shell('cat "$p"', params={"p": str(data)})),
        ("names the path", lambda batch: batch.python(os.path.getsize, str(data))),
        ("names the path", lambda batch: batch.shell(f"cat {data}")),
    ]
    for cause, add in ties:
        add(batch := Batch("b", store=True))
        batch.run()
        assert cause in capsys.readouterr().err.partition("skips the store: ")[2]
    assert not (project / ".batchyard/.store").exists()


@needs("podman")
def test_so_does_one_whose_image_is_not_pinned(project, capsys):
    (batch := Batch("b", store=True)).shell("true", image="debian:12")
    batch.run(dry_run=True)
    assert "pin it" in capsys.readouterr().err.partition("skips the store: ")[2]
