"""`Executor`, used as the standard library's executors are."""

import asyncio
import concurrent.futures
import functools
import gc
import os
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest

from batchyard import Executor, InvalidInput, JobFailed
from support import wait_for

pytestmark = pytest.mark.usefixtures("project")


def test_an_executor_works_with_the_standard_helpers():
    async def from_asyncio(executor):
        return await asyncio.get_running_loop().run_in_executor(executor, pow, 2, 5)

    with Executor(parallel=2) as executor:
        futures = [executor.submit(pow, n, 2) for n in range(5)]
        assert {f.result() for f in concurrent.futures.as_completed(futures)} == {0, 1, 4, 9, 16}
        assert not concurrent.futures.wait(futures).not_done
        assert list(executor.map(abs, [-1, -2])) == [1, 2]
        assert asyncio.run(from_asyncio(executor)) == 32
        assert executor.submit(dict, name="a keyword").result() == {"name": "a keyword"}
        assert isinstance(executor.submit(id, threading.Lock()).exception(), InvalidInput)
        assert executor.submit(os._exit, 3).exception().exit_code == 3
        assert executor.submit(os.urandom, 8).result() != executor.submit(os.urandom, 8).result()
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    assert os.listdir() == []


def test_an_executor_takes_calls_while_others_run_and_lets_waiting_ones_be_cancelled(project):
    def gated():
        while not Path(os.environ["GATES"], "open").exists():
            time.sleep(0.01)

    with Executor(parallel=2) as executor:
        first = executor.submit(gated)
        assert executor.submit(abs, -1).result() == 1
        second = executor.submit(gated)
        wait_for(second.running)
        third = executor.submit(lambda: Path(os.environ["LEDGER"]).touch())
        assert third.cancel()
        assert not first.cancel()
        project.open_gate()
    assert not concurrent.futures.wait([first, second, third], timeout=0).not_done
    assert not project.ledger_file.exists()


def test_an_executor_refuses_bad_options_at_once():
    with pytest.raises(InvalidInput, match='did you mean "memory"'):
        Executor(memroy="1G")
    with pytest.raises(InvalidInput, match="max_workers must be a whole number from 1, not 0"):
        Executor(0)
    with pytest.raises(InvalidInput, match=r"initializer: .* go in initargs"):
        Executor(initializer=lambda model: None)
    with pytest.raises(InvalidInput, match="give only one"):
        Executor(2, parallel=3)
    with Executor() as executor, pytest.raises(InvalidInput, match="chunksize must be"):
        executor.map(abs, [1], chunksize=0)
    with pytest.raises(InvalidInput, match="never fit"):
        Executor(cpu=100_000)


@pytest.mark.slow
def test_an_executors_calls_end_with_the_program_that_was_killed(project):
    project.write(
        "x.py",
        """
        import os, time
        from batchyard import Executor

        def work():
            open(os.environ["LEDGER"], "a").write("started\\n")
            time.sleep(600)

        Executor().submit(work).result()
    """,
    )
    program = project.start("x.py", command=[sys.executable], env={"TMPDIR": str(project.gates)})
    project.wait_for_ledger(1)
    program.kill()
    wait_for(lambda: not project.processes())


def test_calls_share_a_warm_interpreter_unless_they_are_isolated():
    for options, count in (({}, 1), ({"isolate": True}, 3)):
        with Executor(1, **options) as executor:
            assert len({executor.submit(os.getpid).result() for _ in range(3)}) == count


def test_a_chunk_is_one_job_and_its_results_come_in_order():
    async def add(x, y):
        return x + y, os.environ["BATCHYARD_JOB"]

    with Executor(2) as executor:
        sums, jobs = zip(*executor.map(add, range(10), range(99), chunksize=4), strict=True)
        with pytest.raises(ZeroDivisionError):
            list(executor.map(divmod, [1, 1], [1, 0], chunksize=2))
    assert sums == tuple(range(0, 20, 2))
    assert jobs == ("add/1",) * 4 + ("add/2",) * 4 + ("add/3",) * 2


@pytest.mark.slow
def test_time_limits_each_call_of_a_chunk():
    with Executor(2, time=1) as executor:
        within = executor.map(time.sleep, [0.3] * 5, chunksize=5)
        beyond = executor.map(time.sleep, [0] * 19 + [5], chunksize=20)
        assert list(within) == [None] * 5
        with pytest.raises(JobFailed, match="time limit of 1s") as caught:
            list(beyond)
    assert caught.value.reason == "timeout"


@pytest.mark.slow
def test_dask_keeps_as_many_calls_under_way_as_the_executor_allows(project):
    import dask

    width = os.cpu_count() + 2

    def meet(n):
        Path(os.environ["GATES"], str(n)).touch()
        while len(os.listdir(os.environ["GATES"])) < width:
            time.sleep(0.01)
        return n

    with Executor(width, time="1m") as executor:
        tasks = [dask.delayed(meet)(n) for n in range(width)]
        assert dask.compute(*tasks, scheduler=executor) == tuple(range(width))


class Model:
    def __call__(self, *ignored):
        return 1

    def predict(self):
        return 1


@pytest.mark.parametrize(
    "submit",
    [
        lambda executor, model: executor.submit(model),
        lambda executor, model: executor.submit(model.predict),
        lambda executor, model: executor.submit(lambda: model()),
        lambda executor, model: executor.submit(functools.partial(Model.predict, model)),
        lambda executor, model: executor.submit(Model(), lambda: model()),
        lambda executor, model: executor.submit(Model(), model),
    ],
    ids=["instance", "method", "closure", "partial", "closure as an argument", "argument"],
)
def test_a_callable_is_let_go_when_its_call_is_over(submit):
    with Executor(1) as executor:
        model = Model()
        reference = weakref.ref(model)
        assert submit(executor, model).result() == 1
        del model
        gc.collect()
        assert reference() is None


def test_an_exit_in_loading_a_result_or_in_a_callback_spoils_no_other_call():
    class Exits:
        def __reduce__(self):
            return sys.exit, ("only on a node",)

    with Executor(1) as executor:
        assert isinstance(executor.submit(lambda: Exits()).exception(), SystemExit)
        executor.submit(time.sleep, 0.05).add_done_callback(sys.exit)
        assert executor.submit(abs, -1).result() == 1


def test_calls_that_are_lined_up_behind_a_slow_one_can_be_cancelled(project):
    def step(n):
        if n >= 50:
            with open(os.environ["LEDGER"], "a") as ledger:
                print(n, file=ledger)
            while not Path(os.environ["GATES"], "open").exists():
                time.sleep(0.01)

    with Executor(1) as executor:
        futures = [executor.submit(step, n) for n in range(100)]
        project.wait_for_ledger(1)
        assert [future.cancel() for future in futures[50:60]] == [False] + [True] * 9
        executor.shutdown(wait=False, cancel_futures=True)
        project.open_gate()
    assert project.ledger() == ["50"]
    assert all(future.cancelled() for future in futures[51:])


def test_files_left_in_the_scratch_folder_are_warned_of_once(project):
    project.write("given.txt", "")
    with pytest.warns(UserWarning) as caught, Executor(1, files=["given.txt"]) as executor:
        executor.submit(abs, 1).result()
        list(executor.map(lambda n: Path(f"plot{n}.png").touch(), range(3)))
    [warning] = caught
    assert 'left "plot0.png" in its scratch folder' in str(warning.message)


@pytest.mark.slow
@pytest.mark.parametrize("isolate", [False, True])
def test_every_call_finds_what_the_initializer_has_set_up(project, isolate):
    project.write("other.py", "from lab import CACHE\ndef size(): return len(CACHE)")
    project.write(
        "lab.py",
        """
        import types
        MODEL, CACHE, SCALE, CONFIG = None, {}, 1, types.SimpleNamespace(rate=0)

        def load(name):
            global MODEL
            MODEL, CACHE["a"], CONFIG.rate = name, 1, 3

        def look():
            return MODEL, CACHE, SCALE, CONFIG.rate
    """,
    )
    project.write(
        "x.py",
        f"""
        import enum, logging, os, threading
        import lab, other
        from batchyard import Executor

        class Mode(enum.Enum):
            FAST = 1

        TABLE, SEEN = None, []

        def prepare(table, mode):
            global TABLE, LOCK, MODE
            TABLE, LOCK, MODE = table, threading.Lock(), mode
            SEEN.append("prepared")
            lab.load("model")
            os.environ["READY"] = "yes"
            logging.getLogger().setLevel(7)
            print("initialized", flush=True)

        def pick(n):
            with LOCK:
                return TABLE[n], SEEN, MODE is Mode.FAST, os.environ["READY"], logging.getLogger().level

        logging.getLogger().setLevel(logging.INFO)
        arguments = (list(range(0, 200_000, 2)), Mode.FAST)
        with Executor(1, initializer=prepare, initargs=arguments, isolate={isolate}) as executor:
            lab.SCALE = 2
            results = [executor.submit(pick, 1).result(), executor.submit(lab.look).result()]
            results += [executor.submit(other.size).result(), *executor.map(pick, [2], chunksize=2)]
            results.append(executor.submit(lambda: (len(TABLE), lab.look())).result())
        print(*results, sep="\\n")
    """,
    )
    assert project.python("x.py").stdout.splitlines() == ["initialized"] * (5 if isolate else 1) + [
        "(2, ['prepared'], True, 'yes', 7)",
        "('model', {'a': 1}, 2, 3)",
        "1",
        "(4, ['prepared'], True, 'yes', 7)",
        "(100000, ('model', {'a': 1}, 2, 3))",
    ]


def test_a_call_fails_with_its_initializers_exception():
    with Executor(1, initializer=int, initargs=["seven"]) as executor:
        for _ in range(2):
            with pytest.raises(ValueError, match="seven"):
                executor.submit(abs, 1).result()
