"""Python jobs that a release finished are reused, wherever our own modules have moved since."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import batchyard

pytestmark = pytest.mark.slow
ARCHIVES = sorted(Path(__file__).with_name("stored_python").iterdir())


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, project):
    subprocess.run(["tar", "-xzf", request.param, "--no-same-owner"], check=True)
    return project


def run(project, **env):
    return json.loads(project.python("main.py", env=env).stdout)


def moved_package(folder):
    """A copy of the package in which the modules that pickles could name have other names."""
    package = folder / "batchyard"
    shutil.copytree(batchyard.__path__[0], package, ignore=shutil.ignore_patterns("__pycache__"))
    public = [batchyard.read_sheet, batchyard.InvalidInput, batchyard.File, batchyard.JobFailed]
    names = {each.__module__.removeprefix("batchyard.") for each in public}
    for file in package.glob("runtime/**/*.py"):
        if re.search(r"(?m)^(import|from) (cloud)?pickle|^def reduce_reference", file.read_text()):
            names.add(".".join(file.relative_to(package).with_suffix("").parts))
    assert len(names) > len(public)
    for name in names:
        old = package / f"{name.replace('.', '/')}.py"
        old.rename(old.with_stem(f"{old.stem}_moved"))
        for file in package.rglob("*.py"):
            text = file.read_text()
            if file.name != "references.py" and "_RELEASED" not in text:
                text = re.sub(rf'(?<=[."]){name}\b', f"{name}_moved", text)
            if old.parent in file.parents:
                dots = re.escape("." * len(file.relative_to(old.parent).parts))
                text = re.sub(rf"(from {dots}{old.stem})\b", r"\1_moved", text)
                alias = rf"\1{old.stem}_moved as {old.stem}"
                text = re.sub(rf"(from {dots} import (?:\w+, )*){old.stem}\b(?!_)", alias, text)
            file.write_text(text)
    return {"PYTHONPATH": str(folder)}


def test_only_the_job_that_the_release_got_wrong_runs_again(stored):
    released = json.loads(stored.read("printed.json"))
    assert released["rate"] == 1
    assert run(stored) == {"ran": ["faulty"], "rate": 5, "results": released["results"]}


def test_moving_our_modules_reruns_nothing_and_breaks_no_result(stored, tmp_path):
    moved = moved_package(tmp_path / "moved")
    where = stored.python("-c", "from batchyard import File; print(File.__module__)", env=moved)
    assert where.stdout.endswith("_moved\n")
    assert run(stored, **moved)["ran"] == ["faulty"]

    shutil.rmtree(stored / ".batchyard")
    before = run(stored)
    assert run(stored, **moved) == before | {"ran": []}
    # Calls that are stored already, and wait in a queue, must load too.
    for blob in stored.folder.glob(".batchyard/*/work/blobs/*/*"):
        assert not re.search(rb"batchyard\.(api|core|runtime|snapshot)", blob.read_bytes())
    shutil.rmtree(stored / ".batchyard")
    assert run(stored, **moved) == before
    assert run(stored) == before | {"ran": []}
