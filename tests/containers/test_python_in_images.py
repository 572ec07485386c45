"""Python jobs and `requirements`, in real containers and outside them."""

import os
import sys

import pytest

from batchyard import Batch, Executor
from support import ran
from terminal import Terminal
from testbeds.conda import write_wheel

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]


def version_getter():
    """A function that travels without this module, which imports pytest."""
    return lambda: __import__("greeter").VERSION


@pytest.mark.parametrize("engine", ["docker", "apptainer"])
def test_a_python_job_needs_only_python(bed, project, engine):
    project.write("helpers.py", "class Tally:\n    def __init__(self, n):\n        self.n = n\n")
    project.write("words", "a b c")
    project.write(
        "x.py",
        f"""
        import importlib.util, os
        import helpers
        from batchyard import Batch

        def count(large, words, out):
            assert not os.path.exists("/bin/sh") and not importlib.util.find_spec("msgspec")
            out.write_text(os.environ["IMAGE"])
            return helpers.Tally(len(words.read_text().split())), lambda: 7, large + b"!"

        batch = Batch("py", settings={bed.settings(engine)!r})
        large = batch.python(os.urandom, 100_000)
        job = batch.python(
            count, large, inputs={{"words": "words"}}, outputs={{"out": "out"}},
            image={bed.image("python")!r},
        )
        print(batch.run().counts)
        tally, function, data = job.result()
        print(type(tally) is helpers.Tally, tally.n, function(), data == large.result() + b"!")
        """,
    )
    assert project.python("x.py").stdout == "{'succeeded': 2}\nTrue 3 7 True\n"
    assert project.read("out") == "python"
    assert project.python("x.py").stdout == "{'reused': 2}\nTrue 3 7 True\n"


def test_each_failure_of_a_function_in_a_container_has_its_reason(batch_in):
    def explode():
        raise KeyError("no such sample")

    batch = batch_in("podman", "python")
    raised = batch.python(explode)
    left = batch.python(lambda: os._exit(0))
    hog = batch.python(lambda: len(b"x" * (500 << 20)), memory="64MiB")
    slow = batch.python(lambda: __import__("time").sleep(600), time="1s")
    batch.python(lambda: __import__("msgspec"))
    assert "add the package to requirements" in batch.run(check=False)._reports[4].failure.message
    assert [job.reason for job in (raised, left, hog, slow)] == [
        "exit",
        "exit",
        "memory",
        "timeout",
    ]
    with pytest.raises(KeyError, match="no such sample") as caught:
        raised.result()
    assert "in explode" in str(caught.value.__cause__)


def test_another_version_of_python_is_a_clear_error(batch_in, monkeypatch):
    monkeypatch.setattr("batchyard.driver.submit.attempts._VERSION", "3.99")
    batch = batch_in("podman", "python")
    job = batch.python(lambda: 1)
    message = batch.run(check=False)._reports[0].failure.message
    assert job.reason == "setup"
    assert "has Python {}.{}".format(*sys.version_info) in message
    assert "python:3.99-slim" in message


def test_a_container_only_target_uses_the_official_python(bed, project):
    project.write("batchyard.toml", '[targets.local]\nengine = "podman"\ncontainers_only = true\n')
    with Executor() as executor:
        assert executor.submit(os.getenv, "IMAGE").result() == "python"
    assert bed.registry.asked["python:{}.{}-slim".format(*sys.version_info)]


def test_requirements_are_installed_once_in_an_image(batch_in, project):
    write_wheel(project / "wheels", 1)
    batch = batch_in(
        "podman",
        "full",
        requirements=["greeter==1"],
        mounts=["wheels:/wheels:ro"],
        env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels"},
    )
    first = batch.python(version_getter(), setup="export A=1")
    batch.run()
    (project / "wheels/greeter-1-py3-none-any.whl").unlink()
    batch.shell('greet > "$out"', outputs={"out": "out"})
    missing = batch.shell("true", requirements=["greeter==2"])
    run = batch.run(check=False)
    assert (first.result(), project.read("out"), missing.reason) == (1, "hello 1\n", "setup")
    assert "No matching distribution found for greeter==2" in run._reports[2].failure.message
    # Installing again, and going on once it can, is what `debug` is for.
    write_wheel(project / "wheels", 2)
    with Terminal("debug", missing.name) as terminal:
        terminal.expect("(debug) $ ")
        assert terminal.ask("greet") == "hello 2\n"
        assert terminal.finish("exit") == 0


def test_requirements_need_no_image_and_count_in_the_fingerprint(project):
    def run(version):
        write_wheel(project / "wheels", version)
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(project / "wheels")}
        batch = Batch("packages", env=offline)
        job = batch.python(version_getter(), name="job", requirements=f"greeter=={version}")
        return ran(batch.run()), job.result()

    assert [run(1), run(1), run(2)] == [({"job"}, 1), (set(), 1), ({"job"}, 2)]
    with pytest.raises(ImportError):
        version_getter()()


def test_a_package_s_data_a_nested_file_and_our_names_reach_an_image(bed, project):
    project.write("pkg/__init__.py", "")
    project.write("pkg/data/word.txt", "packaged")
    project.write("given.txt", "given")
    project.write(
        "pkg/reading.py",
        """
        import pathlib
        import batchyard
        DATA = pathlib.Path(__file__).parent / "data"
        def read(name):
            try:
                return (DATA / name).read_text()
            except batchyard.InvalidInput:
                return None
        """,
    )
    project.write(
        "x.py",
        f"""
        from batchyard import Batch, File, JobFailed
        from pkg import reading

        def job(config):
            assert not isinstance(config["file"], File | JobFailed)
            return reading.read("word.txt"), config["file"].read_text()

        batch = Batch("x", settings={bed.settings("docker")!r})
        made = batch.python(job, {{"file": File("given.txt")}}, image={bed.image("python")!r})
        batch.run()
        print(*made.result())
        """,
    )
    assert project.python("x.py").stdout == "packaged given\n"
