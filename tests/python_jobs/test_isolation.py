"""Each Python job of a batch has a process of its own, which is forked where that is safe."""

import os
import signal
import sys
import time

import pytest

from batchyard import Batch
from support import is_alive, wait_for

pytestmark = pytest.mark.usefixtures("project")
forks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has fork servers")


def script(project, source):
    """Runs a script that has a `batch`, and returns the lines that it printed."""
    project.write("x.py", source)
    project.write(
        "x.py", "from batchyard import Batch\nbatch = Batch('x')\n" + project.read("x.py")
    )
    return project.python("x.py").stdout.splitlines()


def test_no_state_of_a_process_reaches_the_next_job():
    def meddle():
        import decimal
        import logging
        import random

        found = (
            os.umask(0o77),
            signal.signal(signal.SIGUSR1, signal.SIG_IGN),
            signal.alarm(1000),
            signal.getsignal(signal.SIGCHLD),
            decimal.getcontext().prec,
            logging.getLogger().level,
        )
        drawn = random.random()
        random.seed(0)
        decimal.getcontext().prec = 3
        logging.getLogger().setLevel(1)
        return found, drawn, os.getpid()

    batch = Batch("meddling")
    jobs = [batch.python(meddle) for _ in range(6)]
    batch.run(parallel=1)
    found, drawn, pids = zip(*[job.result() for job in jobs], strict=True)
    assert [len(set(each)) for each in (found, drawn, pids)] == [1, 6, 6]


def test_a_module_that_seeds_at_import_gives_every_job_the_same_numbers(project):
    project.write("lab.py", "import random\nrandom.seed(0)\ndef draw(): return random.random()")
    source = """
        import lab
        jobs = [batch.python(lab.draw) for _ in range(4)]
        batch.run(parallel=1)
        print({job.result() for job in jobs} == {lab.draw()})
    """
    assert script(project, source) == ["True"]


def test_jobs_that_are_not_isolated_share_an_interpreter():
    batch = Batch("warm", isolate=False)
    jobs = [batch.python(os.getpid) for _ in range(4)]
    batch.run(parallel=1)
    assert len({job.result() for job in jobs}) == 1


@forks
def test_each_env_has_a_server_and_each_job_its_own_variables():
    def look():
        names = ("WORD", "BATCHYARD_MEMORY_MIB", "BATCHYARD_JOB")
        return os.getppid(), [os.environ.get(name) for name in names]

    batch, jobs = Batch("kinds"), {}
    for word in "ab":
        for n, memory in enumerate([{"memory": "64MiB"}, {"memory": "32MiB"}, {}]):
            jobs[word, n] = batch.python(look, name=f"{word}{n}", env={"WORD": word}, **memory)
    batch.run(parallel=1)
    for (word, n), job in jobs.items():
        assert job.result()[1] == [word, ["64", "32", None][n], job.name]
    # The first of each kind is the worker's own child.
    assert len({job.result()[0] for job in jobs.values()}) == 3


def test_a_job_ends_as_a_script_does(project):
    def leave(n, out):
        import atexit
        import threading

        def note(word):
            with open(os.environ["LEDGER"], "a") as ledger:
                print(word, file=ledger)

        atexit.register(note, "atexit")
        threading.Timer(0.02, note, ["thread"]).start()
        if n % 2:
            sys.unclosed = open(out, "w")  # noqa: SIM115
            sys.unclosed.write("kept")
        else:
            out.write_text("kept")

    batch = Batch("ends")
    for n in range(4):
        batch.python(leave, n, outputs={"out": f"{n}.txt"})
    batch.run(parallel=1)
    assert project.ledger() == ["thread", "atexit"] * 4
    assert [project.read(f"{n}.txt") for n in range(4)] == ["kept"] * 4


@forks
def test_a_forked_jobs_daemon_is_ended_and_its_time_is_limited():
    def start_daemon():
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.setsid()
            if not os.fork():
                os.write(writer, b"%d" % os.getpid())
                time.sleep(600)
            os._exit(0)
        os.waitpid(child, 0)
        with open(os.environ["LEDGER"], "wb") as ledger:
            ledger.write(os.read(reader, 99))
        time.sleep(600)

    batch = Batch("daemon")
    job = batch.python(start_daemon, time=0.5, after=[batch.python(abs, 1)])
    batch.run(check=False)
    assert job.reason == "timeout"
    with open(os.environ["LEDGER"]) as ledger:
        assert not is_alive(int(ledger.read()))


@forks
def test_a_job_whose_server_is_killed_is_ended_and_tried_again(project):
    def work():
        is_first = not os.path.exists(os.environ["LEDGER"])
        with open(os.environ["LEDGER"], "a") as ledger:
            print(os.getpid(), file=ledger)
        if is_first:
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)

    batch = Batch("orphan")
    job = batch.python(work, after=[batch.python(abs, 1)])
    batch.run()
    assert job.attempts == 2
    wait_for(lambda: not project.processes())


@forks
@pytest.mark.slow
def test_heavy_packages_are_imported_once_and_replicates_still_differ(project):
    source = """
        import sys

        def draw():
            imported = []
            sys.addaudithook(lambda event, args: event == "exec" and imported.append(args[0]))
            import random, uuid
            import numpy, pandas, polars, scipy.stats, sklearn.utils
            heavy = ("/numpy/", "/pandas/", "/scipy/", "/sklearn/")
            is_forked = not any(name in code.co_filename for code in imported for name in heavy)
            return is_forked, (
                random.random(),
                uuid.uuid4(),
                numpy.random.rand(),
                numpy.random.default_rng().random(),
                scipy.stats.norm.rvs(),
                tuple(pandas.Series(range(99)).sample(9)),
                tuple(polars.Series(range(99)).sample(9)),
                tuple(sklearn.utils.shuffle(list(range(99)))),
            )

        jobs = [batch.python(draw) for _ in range(4)]
        plain = batch.python(lambda: {"numpy", "pandas"} & set(sys.modules), after=jobs)
        batch.run(parallel=1)
        forked, drawn = zip(*[job.result() for job in jobs])
        print(sum(forked), {len(set(column)) for column in zip(*drawn)}, plain.result())
    """
    assert script(project, source) == ["3 {4} set()"]


@forks
@pytest.mark.slow
def test_a_variable_that_a_job_sets_before_it_imports_numpy_takes_effect(project):
    source = """
        import os

        def plain():
            import numpy

        def hugepages(wanted):
            os.environ["NUMPY_MADVISE_HUGEPAGE"] = wanted
            import numpy
            return numpy._core.multiarray._get_madvise_hugepage()

        first = [batch.python(plain) for _ in range(2)]
        jobs = [batch.python(hugepages, wanted, after=first) for wanted in "0101"]
        batch.run(parallel=1)
        print([job.result() for job in jobs], sum(job.attempts for job in jobs))
    """
    assert script(project, source) == ["[False, True, False, True] 5"]


@pytest.mark.slow
def test_the_scripts_settings_for_libraries_reach_forked_jobs(project):
    source = """
        import decimal, numpy, pandas

        def look():
            import pandas
            import decimal, numpy
            option = pandas.get_option("compute.use_numexpr")
            return option, numpy.geterr()["divide"], decimal.getcontext().prec

        pandas.set_option("compute.use_numexpr", False)
        numpy.seterr(divide="raise")
        decimal.getcontext().prec = 5
        jobs = [batch.python(look) for _ in range(3)]
        batch.run(parallel=1)
        print({job.result() for job in jobs})
    """
    assert script(project, source) == ["{(False, 'raise', 5)}"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
@pytest.mark.parametrize("isolate", [True, False])
def test_a_process_pool_in_a_job_can_use_what_the_script_defines(project, method, isolate):
    project.write("lab.py", "def triple(x): return 3 * x")
    source = f"""
        import dataclasses, functools, multiprocessing, os
        from concurrent.futures import ProcessPoolExecutor
        import lab

        OFFSET = 0

        @dataclasses.dataclass
        class Point:
            x: int

        def prepare(offset):
            global OFFSET
            OFFSET = offset

        def shift(point):
            return Point(lab.triple(point.x) + OFFSET)

        def negate(x):
            return -x

        def spread(offset):
            with multiprocessing.get_context("{method}").Pool(1, prepare, [offset]) as pool:
                return pool.map(shift, [Point(1), Point(2)])

        def apply(x, function):
            with ProcessPoolExecutor(1, multiprocessing.get_context("{method}")) as pool:
                return pool.submit(function, x).result()

        options = dict(time="1m", isolate={isolate})
        jobs = [batch.python(spread, offset, **options) for offset in (10, 20)]
        jobs += [batch.python(functools.partial(apply, x), negate, **options) for x in (1, 2)]
        os.remove("lab.py")
        batch.run(parallel=1)
        print([job.result() for job in jobs])
    """
    expected = "[[Point(x=13), Point(x=16)], [Point(x=23), Point(x=26)], -1, -2]"
    assert script(project, source) == [expected]


@forks
@pytest.mark.slow
def test_more_kinds_of_job_than_servers_do_not_take_turns_with_them():
    batch = Batch("kinds")
    jobs = [batch.python(os.getppid, env={"KIND": str(n % 10)}) for n in range(40)]
    batch.run(parallel=1)
    assert len({job.result() for job in jobs}) == 9  # Eight servers, and the worker itself.
