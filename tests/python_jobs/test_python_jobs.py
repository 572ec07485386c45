"""Python jobs, through real interpreters."""

import asyncio
import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from batchyard import Batch, BatchFailed, JobFailed
from support import is_alive

pytestmark = pytest.mark.usefixtures("project")


def test_closures_coroutines_and_local_classes_come_back():
    async def later(x):
        await asyncio.sleep(0)
        return x

    def make():
        class Local:
            size = 3

        return Local()

    batch = Batch("kinds")
    closures = [batch.python(lambda: n * n) for n in range(3)]  # noqa: B023
    awaited, instance = batch.python(later, "x"), batch.python(make)
    large = batch.python(lambda: b"x" * 1_000_000)
    length = batch.python(len, large)
    batch.run()
    assert [job.result() for job in closures] == [0, 1, 4]
    assert (awaited.result(), instance.result().size, length.result()) == ("x", 3, 1_000_000)


def test_a_failure_carries_the_original_exception():
    batch = Batch("raises")
    batch.python(lambda: int("seven"))
    with pytest.raises(BatchFailed, match="seven") as caught:
        batch.run()
    assert isinstance(caught.value.__cause__, ValueError)
    assert 'int("seven")' in str(caught.value.__cause__.__cause__)


def test_a_value_that_cannot_come_back_is_named():
    batch = Batch("lock")
    job = batch.python(lambda: {"guard": threading.Lock()})
    batch.run(check=False)
    with pytest.raises(TypeError, match="lock"):
        job.result()


def test_an_abrupt_end_fails_that_job_alone_among_many_quick_ones():
    def maybe(n):
        if n == 150:
            os._exit(0)
        if n == 250:
            ctypes.string_at(0)
        with open(os.environ["LEDGER"], "a") as ledger:
            print(n, file=ledger)

    batch = Batch("abrupt", isolate=False)
    jobs = [batch.python(maybe, n) for n in range(400)]
    run = batch.run(check=False)
    assert run.failed == [jobs[150], jobs[250]]
    assert sorted(map(int, Path(os.environ["LEDGER"]).read_text().split())) == [
        n for n in range(400) if n not in (150, 250)
    ]
    with pytest.raises(JobFailed, match="segmentation fault"):
        jobs[250].result()


def test_each_quick_call_keeps_its_own_output_and_an_empty_folder(project):
    def sometimes(n):
        found = os.listdir()
        if n % 37 == 0:
            print(f"from {n}")
        if n % 41 == 0:
            Path("litter").touch()
        return found, os.environ["BATCHYARD_JOB"]

    batch = Batch("quick", isolate=False)
    jobs = [batch.python(sometimes, n, name=f"call/{n}") for n in range(600)]
    batch.run()
    assert [job.result() for job in jobs] == [([], job.name) for job in jobs]
    for n, job in enumerate(jobs):
        log = Path(batch._layout.attempt(job._report.key), "stdout")
        assert (log.read_text() if log.exists() else "") == (f"from {n}\n" if n % 37 == 0 else "")


def test_quick_calls_do_not_wait_behind_a_slow_one(project):
    def step(n):
        gate = Path(os.environ["GATES"], "open")
        if n == 299:
            gate.touch()
        while n == 200 and not gate.exists():
            time.sleep(0.01)
        with open(os.environ["LEDGER"], "a") as ledger:
            print(n, file=ledger)
        while n == 200 and len(Path(os.environ["LEDGER"]).read_text().split()) < 300:
            time.sleep(0.01)

    batch = Batch("overtaken", isolate=False)
    for n in range(300):
        batch.python(step, n)
    batch.run(parallel=2)
    assert sorted(map(int, project.ledger())) == list(range(300))


def test_output_printed_by_c_code_is_captured(project):
    batch = Batch("c")
    batch.python(lambda: ctypes.CDLL(None).printf(b"from C"), name="c")
    batch.run()
    assert project.cli("logs", "c").stdout == "from C"


@pytest.mark.slow
def test_a_call_leaves_nothing_to_the_next(project):
    def meddle():
        os.environ["LEFT"] = "over"
        os.chdir("/")
        sys.stdout = None

    def spawn():
        return subprocess.Popen(["sleep", "600"]).pid

    batch = Batch("clean", isolate=False)
    first = batch.python(meddle)
    second = batch.python(lambda: (os.environ.get("LEFT"), os.getcwd(), print()), after=[first])
    child = batch.python(spawn, after=[second])
    batch.run(parallel=1)
    assert second.result()[0] is None
    assert second.result()[1].endswith("/scratch")
    assert not is_alive(child.result())


def test_setup_prepares_a_function_too_and_time_limits_it():
    batch = Batch("setup")
    prepared = batch.python(lambda: os.environ["READY"], setup="export READY=yes")
    endless = batch.python(time.sleep, 600, time=0.2)
    batch.run(check=False)
    assert (prepared.result(), endless.reason) == ("yes", "timeout")


@pytest.mark.slow
def test_a_script_without_a_guard_gets_its_own_classes_back_also_when_reused(project):
    project.write(
        "x.py",
        """
        from dataclasses import dataclass
        from batchyard import Batch

        @dataclass
        class Point:
            x: int

        batch = Batch("main")
        job = batch.python(lambda: Point(1))
        batch.run()
        print(job.state, job.result() == Point(1))
    """,
    )
    assert [project.python("x.py").stdout for _ in range(2)] == [
        "succeeded True\n",
        "reused True\n",
    ]


@pytest.mark.slow
def test_functions_of_a_notebook_run_and_rerun_when_their_cell_is_edited(project):
    project.write(
        "notebook.py",
        """
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        go = "b = Batch('nb'); j = b.python(f, 2); b.run(); print(j.state, j.result())"
        for cell in ["from batchyard import Batch", "def f(x): return x + 1", go, go,
                     "def f(x): return x + 2", go]:
            shell.run_cell(cell, store_history=True).raise_error()
    """,
    )
    printed = project.python("notebook.py", env={"IPYTHONDIR": str(project / "ipython")}).stdout
    assert printed == "succeeded 3\nreused 3\nsucceeded 4\n"


@pytest.mark.parametrize(
    "table", [list(range(200_000)), bytes(range(200)) * 5000], ids=["list", "bytes"]
)
def test_a_large_shared_value_is_stored_once(project, table):
    batch = Batch("shared")
    jobs = [batch.python(lambda t, n: t[n], table, n) for n in range(6)]
    batch.run()
    assert [job.result() for job in jobs] == list(range(6))
    stored = [p.stat().st_size for p in (project / ".batchyard").rglob("*") if p.is_file()]
    assert sum(size > 500_000 for size in stored) == 1


@pytest.mark.slow
def test_a_job_can_give_its_scripts_helpers_to_forked_processes(project):
    project.write(
        "x.py",
        """
        import multiprocessing
        from batchyard import Batch

        def double(x):
            return 2 * x

        def spread():
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return pool.map(double, [1, 2])

        batch = Batch("forks")
        job = batch.python(spread)
        batch.run()
        print(job.result())
    """,
    )
    assert project.python("x.py").stdout == "[2, 4]\n"


def test_annotations_may_name_what_was_never_imported(project):
    lazily = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    source = f"""
        {lazily}
        import dataclasses
        from batchyard import Batch

        @dataclasses.dataclass
        class Point:
            x: int
            y: Absent | None = None

        def helper(point: Absent) -> Absent:
            return point.x

        def add(point: Absent) -> Absent:
            return helper(point) + Point(2).x

        batch = Batch("lazy")
        job = batch.python(add, Point(1))
        batch.run()
        print(job.result(), job.state)
    """
    project.write("x.py", source)
    assert [project.python("x.py").stdout for _ in "12"] == ["3 succeeded\n", "3 reused\n"]
