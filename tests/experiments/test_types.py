"""mypy and pyright catch each planted mistake, and pass the correct programs."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from batchyard import JobOptions
from batchyard.core.options import OPTIONS

TYPED = Path(__file__).parent / "typed"
LINES = (TYPED / "mistakes.py").read_text().splitlines()
PLANTED = {("mistakes.py", n) for n, line in enumerate(LINES, 1) if line.endswith("# wrong")}


def test_every_option_has_a_type():
    assert set(JobOptions.__annotations__) == set(OPTIONS)


@pytest.mark.slow
def test_mypy_catches_the_mistakes_and_nothing_else(project):
    shutil.copytree(TYPED, project.folder, dirs_exist_ok=True)
    said = project.python("-m", "mypy", "--strict", "correct.py", "mistakes.py", status=1).stdout
    found = {(file, int(line)) for file, line in re.findall(r"(?m)^(\S+):(\d+): error", said)}
    assert found == PLANTED, said


@pytest.mark.slow
def test_pyright_catches_the_mistakes_and_nothing_else(project):
    shutil.copytree(TYPED, project.folder, dirs_exist_ok=True)
    project.write("pyrightconfig.json", '{"typeCheckingMode": "standard"}')
    flags = ["--outputjson", "--pythonpath", sys.executable]
    said = json.loads(project.python("-m", "basedpyright", *flags, status=1).stdout)
    errors = [each for each in said["generalDiagnostics"] if each["severity"] == "error"]
    found = {(Path(each["file"]).name, each["range"]["start"]["line"] + 1) for each in errors}
    assert found == PLANTED, errors
