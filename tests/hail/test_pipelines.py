"""Whole pipelines write the files that they should: here, on Slurm, and under Hail itself."""

import os
import re
import shutil
from pathlib import Path

import pytest

from hail import pipelines
from hail.pipelines import PIPELINES, written

pytestmark = pytest.mark.slow
HAIL_PYTHON = os.environ.get("BATCHYARD_TEST_HAIL_PYTHON")


@pytest.fixture(params=PIPELINES)
def name(request, tmp_path, monkeypatch):
    if request.param == "plink":
        if not (plink := shutil.which("plink1.9")):
            pytest.skip("not installed: plink1.9")
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/plink").symlink_to(plink)
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return request.param


def test_a_pipeline_writes_its_files_and_a_rerun_reuses_every_job(project, name, capsys):
    pipelines.main("batchyard.hail", name)
    assert written(project.folder) == PIPELINES[name][1]
    capsys.readouterr()
    pipelines.main("batchyard.hail", name)
    assert written(project.folder) == PIPELINES[name][1]
    assert not re.search(r"\d succeeded", capsys.readouterr().err) or name == "order_and_failure"


@pytest.mark.parametrize("name", ["groups", "quotes"])
def test_the_folder_may_have_spaces_and_quotes_in_its_name(project, name, monkeypatch):
    folder = project / 'it\'s "my" $work *'
    folder.mkdir()
    monkeypatch.chdir(folder)
    pipelines.main("batchyard.hail", name)
    assert written(folder) == PIPELINES[name][1]
    links = Path(f"/tmp/batchyard-links-{os.geteuid()}").iterdir()
    (link,) = (link for link in links if link.resolve() == folder.resolve())
    link.unlink()


@pytest.mark.live
@pytest.mark.skipif(not HAIL_PYTHON, reason="BATCHYARD_TEST_HAIL_PYTHON names no Python with Hail")
def test_hail_itself_writes_the_same_files(project, name):
    # Hail runs Python jobs with the python3 that it finds.
    path = f"{Path(HAIL_PYTHON).parent}:{os.environ['PATH']}"
    project.cli(
        pipelines.__file__, "hailtop.batch", name, command=[HAIL_PYTHON], env={"PATH": path}
    )
    assert written(project.folder) == PIPELINES[name][1]
