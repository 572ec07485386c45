"""Python jobs in real environments from conda-forge, and the locking of `requirements`."""

import json
import shutil
import sys

import pytest

from batchyard import Batch, InvalidInput
from testbeds.conda import write_wheel

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("conda-forge")]


def offline(project):
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(project / "wheels")}


def test_a_python_job_runs_in_its_environments_python_with_nothing_of_ours(project, conda_forge):
    write_wheel(project / "wheels", 1, requires=["six", "helper"])
    write_wheel(project / "wheels", 5, "helper")
    project.write("mine.py", "from batchyard import Batch\nNAME = 'mine'")
    project.write(
        "environment.yml",
        """
        channels: [conda-forge]
        dependencies:
          - six=1.17
          - pip:
            - --no-index
            - --find-links wheels
            - greeter
        """,
    )
    project.write(
        "x.py",
        """
        import importlib.util, os, sys
        import mine
        from batchyard import Batch, Executor

        OPTIONS = [{"isolate": False}, {"setup": "true"}, {"secrets": {"KEY": "env:GATES"}}]

        def look():
            import greeter, helper, six
            assert sys.prefix == os.environ["CONDA_PREFIX"] and six.__file__.startswith(sys.prefix)
            assert not any(map(importlib.util.find_spec, ["msgspec", "pytest"]))
            return sys.version_info[:2], mine.NAME, helper.VERSION, os.popen("greet").read()

        batch = Batch("b", conda="environment.yml")
        job = batch.python(look)
        more = [batch.python(look, **options) for options in [{}] * 4 + OPTIONS]
        outside = batch.python(lambda: sys.prefix, conda=[], isolate=False)
        batch.run(parallel=1)
        assert {each.result() for each in more} == {job.result()} and outside.result() == sys.prefix
        with Executor(conda="environment.yml") as executor:
            assert executor.submit(look).result() == job.result()
        print(job.result())
        """,
    )
    assert (
        project.python("x.py").stdout
        == f"{(sys.version_info[:2], 'mine', 5, 'hello 1' + chr(10))}\n"
    )
    (entry,) = json.loads(project.read("batchyard.lock"))["conda"].values()
    (solution,) = entry["platforms"].values()
    assert {n: len(wheel["hashes"]) for n, wheel in solution["pip"].items()} == {
        "greeter": 1,
        "helper": 1,
    }


def test_a_python_job_is_refused_another_minor_version(project, channels):
    channels.add("python", "3.8.1")
    channels.add("python", "{}.{}.0".format(*sys.version_info))
    channels.configure(channels=["conda-forge"])
    batch = Batch("b", conda="python=3.8")
    batch.python(abs, 1)
    with pytest.raises(InvalidInput, match="that its Python jobs need"):
        batch.run()


def write_batch(project, requirements):
    job = {"requirements": requirements, "outputs": {"out": "out"}, "run": 'greet > "$out"'}
    project.write(
        "b.yaml",
        json.dumps({"jobs": {"job": job | {"env": offline(project)}, "plain": {"run": "true"}}}),
    )


@pytest.mark.parametrize("requirements", ["greeter", "requirements.txt"])
def test_requirements_are_locked_until_they_are_updated(project, requirements):
    project.write("requirements.txt", "# tools\n-r more.txt\n")
    project.write("more.txt", "greeter \\\n  >=1  # says hello\n")
    write_wheel(project / "wheels", 1)
    write_batch(project, requirements)
    project.cli("run", "b.yaml", "--locked", status=2)
    project.cli(*(["lock"] if requirements == "greeter" else ["run"]), "b.yaml")
    write_wheel(project / "wheels", 2)
    shutil.rmtree(project / ".batchyard")
    project.cli("run", "b.yaml", "--locked")
    assert project.read("out") == "hello 1\n"
    assert "greeter 1 -> 2" in project.cli("lock", "b.yaml", "--update").stderr
    shutil.rmtree(project / "wheels")
    jobs = project.jobs("run", "b.yaml")
    assert (jobs["job"]["why"], jobs["plain"]["state"]) == ("greeter 1 -> 2", "reused")
    assert project.read("out") == "hello 2\n"


def test_the_first_lock_is_what_is_installed_and_another_lock_reruns(project):
    write_wheel(project / "wheels", 1)
    write_batch(project, "greeter")
    project.cli("run", "b.yaml")
    lock = project.read("batchyard.lock")
    (project / "batchyard.lock").unlink()
    write_wheel(project / "wheels", 2)
    assert project.states("run", "b.yaml")["job"] == "reused"
    assert project.read("batchyard.lock") == lock
    project.edit("batchyard.lock", '"greeter": "1"', '"greeter": "2"')
    assert project.jobs("run", "b.yaml")["job"]["why"] == "greeter 1 -> 2"
    assert project.read("out") == "hello 2\n"


def test_a_path_goes_on_working_unlocked_with_a_warning(project):
    write_wheel(project / "wheels", 1)
    write_batch(project, "./wheels/greeter-1-py3-none-any.whl")
    assert "so it is not locked" in project.cli("run", "b.yaml", "--locked").stderr
    assert project.read("out") == "hello 1\n" and not (project / "batchyard.lock").exists()
