"""Locked packages are part of a job's key in the store."""

import json

import pytest

from testbeds.conda import write_wheel

pytestmark = pytest.mark.slow


def write_projects(project, options, script):
    job = {"store": True, "outputs": {"o": "out"}, "run": f'{script} > "$o"', **options}
    for name in "abc":
        project.write(f"{name}/batchyard.toml", 'store = "../store"')
        project.write(f"{name}/b.yaml", json.dumps({"jobs": {"job": job}}))


def test_only_a_project_with_the_same_conda_packages_takes_a_result(project, channels):
    write_projects(project, {"conda": ["tool"]}, "tool")
    channels.add("tool", "1")
    assert project.states("run", "a/b.yaml") == {"job": "succeeded"}
    channels.add("tool", "2")
    project.write("b/batchyard.lock", project.read("a/batchyard.lock"))
    assert project.states("run", "b/b.yaml") == {"job": "reused"}
    assert project.states("run", "c/b.yaml") == {"job": "succeeded"}
    assert (project.read("b/out"), project.read("c/out")) == ("tool 1\n", "tool 2\n")


def test_requirements_count_by_their_locked_versions(project):
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(project / "wheels")}
    write_projects(project, {"requirements": ["greeter"]}, "greet")
    write_wheel(project / "wheels", 1)
    assert "not locked yet" in project.cli("run", "a/b.yaml", env=env).stderr
    project.cli("run", "a/b.yaml", "--force", "job", env=env)
    project.write("b/batchyard.lock", project.read("a/batchyard.lock"))
    assert project.states("run", "b/b.yaml", env=env) == {"job": "reused"}
    write_wheel(project / "wheels", 2)
    project.cli("lock", "c/b.yaml", env=env)
    assert project.states("run", "c/b.yaml", env=env) == {"job": "succeeded"}
    assert project.read("a/out") == project.read("b/out") != project.read("c/out")
