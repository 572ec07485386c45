"""Python jobs that a release finished are reused, wherever our own modules have moved since."""

import ast
import json
import re
import shutil
import subprocess
from importlib.util import resolve_name
from pathlib import Path

import pytest

import batchyard

pytestmark = pytest.mark.slow
ARCHIVES = sorted(Path(__file__).with_name("stored_python").iterdir())


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, project):
    subprocess.run(["tar", "-xzf", request.param, "--no-same-owner"], check=True)
    project.wrong = ["faulty"] if request.param.name == "0.1.0.tar.gz" else []
    return project


def run(project, **env):
    return json.loads(project.python("main.py", env=env).stdout)


def renaming_imports(file, package, moved):
    """The text of `file`, which is in `package`, with `_moved` after each of those modules."""
    tree = ast.parse(file.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            if module in moved:
                node.module += "_moved"
            for alias in node.names:
                if f"{module}.{alias.name}" in moved:
                    alias.name, alias.asname = f"{alias.name}_moved", alias.asname or alias.name
        elif isinstance(node, ast.Constant) and (file.name, package) == (
            "__init__.py",
            "batchyard",
        ):
            if f"batchyard.{node.value}" in moved:
                node.value += "_moved"
    return ast.unparse(tree)


def moved_package(folder):
    """A copy of the package in which the modules that pickles could name have other names."""
    leftovers = shutil.ignore_patterns("__pycache__")
    shutil.copytree(batchyard.__path__[0], folder / "batchyard", ignore=leftovers)
    files = {".".join(f.relative_to(folder).with_suffix("").parts): f for f in folder.rglob("*.py")}
    public = [batchyard.read_sheet, batchyard.InvalidInput, batchyard.File, batchyard.JobFailed]
    pickling = r"(?m)^(import|from) (cloud)?pickle|^def reduce_reference"
    moved = {name for name, file in files.items() if re.search(pickling, file.read_text())}
    assert any(".runtime." in name for name in moved)
    moved |= {each.__module__ for each in public}
    for name, file in files.items():
        file.write_text(renaming_imports(file, name.rpartition(".")[0], moved))
        if name in moved:
            file.rename(file.with_stem(f"{file.stem}_moved"))
    return {"PYTHONPATH": str(folder)}


def test_only_what_the_release_got_wrong_runs_again(stored):
    released = json.loads(stored.read("printed.json"))
    assert released["rate"] == (1 if stored.wrong else 5)
    assert run(stored) == {"ran": stored.wrong, "rate": 5, "results": released["results"]}


def test_moving_our_modules_reruns_nothing_and_breaks_no_result(stored, tmp_path):
    moved = moved_package(tmp_path / "moved")
    where = stored.python("-c", "from batchyard import File; print(File.__module__)", env=moved)
    assert where.stdout.endswith("_moved\n")
    assert run(stored, **moved)["ran"] == stored.wrong

    shutil.rmtree(stored / ".batchyard")
    before = run(stored)
    assert run(stored, **moved) == before | {"ran": []}
    # Calls that are stored already, and wait in a queue, must load too.
    for blob in stored.folder.glob(".batchyard/*/work/blobs/*/*"):
        assert not re.search(rb"batchyard\.(api|core|runtime|snapshot)", blob.read_bytes())
    shutil.rmtree(stored / ".batchyard")
    assert run(stored, **moved) == before
    assert run(stored) == before | {"ran": []}
