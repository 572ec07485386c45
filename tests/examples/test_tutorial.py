"""The tutorial's commands work in their order, and print what the page says that they do."""

import os
import re
import sys

import pytest

from support import REPOSITORY
from testbeds.slurm import Slurm

pytestmark = pytest.mark.slow

PAGE = (REPOSITORY / "docs/tutorial.md").read_text(encoding="utf-8")


def follow(project, text, env=None):
    env = (env or {}) | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    for how, name, code in re.findall(r"(?s)(?:<!-- (\w+): (\S+) -->\n)?```\w+\n(.*?)```", text):
        if name:
            with open(project / name, {"file": "w", "append": "a"}[how]) as file:
                file.write(code)
            continue
        for step in re.split(r"(?m)^\$ ", code)[1:]:
            command, *shown = step.splitlines()
            fails = "debug" in command or "failed" in step
            line = f"exec 2>&1; {command}"
            printed = project.cli("-c", line, command=["bash"], env=env, status=int(fails)).stdout
            for expected in shown:
                pattern = ".*".join(map(re.escape, expected.split("...")))
                assert re.search(f"(?m)^{pattern}$", printed), f"{command}\n{printed}"


def test_the_steps_that_need_only_this_machine(project):
    follow(project, PAGE[: PAGE.index("## 6. An environment")])
    assert project.read("table.txt") == "cat 3\ndog 3\nbird 0\n"


def test_the_whole_tutorial_with_conda_forge_and_slurm(project, conda_forge):
    with Slurm(nodes=1) as slurm:
        follow(project, PAGE, {"SLURM_CONF": str(slurm.conf)})
        assert slurm.run("squeue", "--states=all", "-hro", "%j").split().count("count") == 3
