"""`batch.start()`: jobs join a run that is under way, and are taken as they end."""

import asyncio
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchyard import Batch, BatchBusy, BatchFailed, InvalidInput, JobFailed, Temp
from support import wait_for

pytestmark = pytest.mark.slow

HOLD = 'echo held >> "$LEDGER"; until [ -e "$GATES/open" ]; do sleep 0.02; done'


def sweep():
    batch = Batch("b", isolate=False)
    double = batch.task(lambda x: (2 * x, os.getpid()))
    double(1)
    jobs = []
    with batch.start(parallel=1, quiet=True) as run:
        for job in run.as_completed():
            jobs.append(job)
            if job.result()[0] < 8:
                double(job.result()[0])
    assert run.ok and run.jobs == jobs
    return jobs


def test_added_jobs_are_yielded_share_a_warm_process_and_are_reused(project):
    jobs = sweep()
    assert [job.result()[0] for job in jobs] == [2, 4, 8]
    assert len({job.result()[1] for job in jobs}) == 1
    assert [job.state for job in sweep()] == ["reused"] * 3


def test_a_cancelled_job_skips_what_needs_it_and_is_no_failure(project):
    batch = Batch("b")
    with batch.start(parallel=1, quiet=True) as run:
        running, ready = batch.shell(HOLD), batch.shell("echo ready")
        blocked, below = (batch.shell(f"echo {n}", after=[running]) for n in range(2))
        other = batch.shell("true")
        project.wait_for_ledger(1)
        with pytest.raises(TimeoutError, match="has not ended"):
            running.result(timeout=0.01)
        with pytest.raises(TimeoutError, match="5 of 5"):
            next(run.as_completed(timeout=0.01))
        assert blocked.cancel() and ready.cancel() and running.cancel()
        with pytest.raises(JobFailed, match="was cancelled"):
            running.result()
    states = [job.state for job in (running, ready, blocked, below, other)]
    assert states == ["cancelled", "cancelled", "cancelled", "skipped", "succeeded"]
    assert run.ok and not other.cancel()


def test_cancelling_the_run_ends_the_loop_and_raises_nothing(project):
    batch = Batch("b")
    first, held = batch.shell("true"), batch.shell(HOLD, cpu=0.5)
    with batch.start(parallel=2, quiet=True) as run:
        for job in run.as_completed():
            assert job == first
            run.cancel()
    assert held.state == "cancelled" and run.ok


def test_leaving_the_block_raises_as_run_does_and_an_exception_cancels(project):
    batch = Batch("b")
    with pytest.raises(BatchFailed) as failed, batch.start(quiet=True) as run:
        batch.python(int, "x")
        with pytest.raises(BatchBusy, match="started already"):
            batch.run()
    assert isinstance(failed.value.__cause__, ValueError) and not run.ok
    with pytest.raises(KeyError), batch.start(quiet=True):
        held = batch.shell(HOLD)
        project.wait_for_ledger(1)
        raise KeyError
    assert held.state == "cancelled"
    wait_for(lambda: not project.processes())


def test_a_refused_job_raises_where_it_is_added_and_leaves_no_trace(project):
    project.write("raw/in.txt", "1")
    batch, write = Batch("b"), 'echo 1 > "$o"'
    with pytest.raises(InvalidInput, match="nowhere"):
        batch.start(on="nowhere")
    with batch.start(quiet=True, parallel=1) as run:
        batch.shell(write, name="a", inputs={"i": "raw/"}, outputs={"o": "out/a"}, log="a.log")
        for words, options in {
            "no option": {"cpus": 1},
            "never fit": {"cpu": 999},
            "has this name": {"name": "a"},
            "does not exist": {"inputs": {"i": "absent"}},
            "also an output": {"outputs": {"o": "out/a"}},
            "lies in an output": {"outputs": {"o": "out/"}},
            "add the writer first": {"outputs": {"o": "raw/new"}},
            "its log": {"outputs": {"o": "a.log"}},
        }.items():
            with pytest.raises(InvalidInput, match=words):
                batch.shell(write, **{"outputs": {"o": "out/b"}} | options)
        batch.shell(f"sleep 0.2; {write}", outputs={"o": "out/b"})
        last = batch.shell('ls "$i"', name="last", inputs={"i": "out"})
    assert [job.name for job in run.jobs] == ["a", "out/b", "last"]
    assert last.log() == "a\nb\n"
    assert batch.run(quiet=True).counts == {"reused": 3}


def test_a_removed_temp_is_made_again_for_a_reader_that_comes_later(project):
    batch = Batch("b", keep_temps=False)
    with batch.start(quiet=True) as run:
        made = batch.shell('echo made >> "$LEDGER"; echo a > "$t"', outputs={"t": Temp("t")})
        batch.shell('cat "$t"', inputs={"t": made["t"]}).result()
        wait_for(lambda: not os.path.exists(made["t"]))
        late = batch.shell('sort "$t"', inputs={"t": made["t"]})
        assert len(list(run.as_completed())) == 3
        assert late.log() == "a\n"
    assert project.ledger() == ["made"] * 2


def test_a_large_value_may_change_between_jobs(project):
    batch, weights = Batch("b", isolate=False), bytearray(1 << 20)
    first = batch.task(lambda data: data[0])
    held = batch.task(lambda: weights[0])
    with batch.start(quiet=True):
        for step in range(3):
            weights[0] = step
            assert (first(weights).result(), held().result()) == (step, step)


def test_a_variable_that_was_changed_after_the_start_is_refused(project):
    script = """
        import os
        from batchyard import Batch
        batch = Batch("b")
        with batch.start():
            os.environ["MODE"] = "late"
            batch.task(lambda: os.environ.get("MODE"))()
    """
    project.write("main.py", script)
    assert "MODE, which the script changed" in project.python("main.py", status=2).stderr


def test_jobs_are_awaited_and_added_from_several_threads(project):
    batch = Batch("b", isolate=False)
    negate = batch.task(lambda x: -x)

    async def main():
        held = asyncio.ensure_future(batch.shell(HOLD, cpu=0.5))
        assert await asyncio.gather(negate(1), negate(2)) == [-1, -2]
        project.open_gate()
        await held

    with batch.start(parallel=2, quiet=True), ThreadPoolExecutor(4) as threads:
        asyncio.run(main())
        assert list(threads.map(lambda x: negate(-x).result(), range(20))) == list(range(20))


LOOP = f"""
    from batchyard import Batch
    batch = Batch("b")
    with batch.start(parallel=2) as run:
        batch.shell('echo first >> "$LEDGER"', name="first").result()
        batch.shell({HOLD!r}, name="held")
        for job in run.as_completed():
            print(job.name, job.state)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, "cancel"])
def test_an_interrupt_cancels_the_jobs(project, how):
    project.write("main.py", LOOP)
    process = project.start("main.py", command=[sys.executable])
    project.wait_for_ledger(2)
    project.cli("cancel") if how == "cancel" else process.send_signal(how)
    assert "Traceback" not in project.finish(process, 130).stderr
    assert project.states("status") == {"first": "succeeded", "held": "cancelled"}


def test_after_a_kill_added_jobs_are_reused_and_adopted(project):
    project.write("main.py", LOOP)
    process = project.start("main.py", command=[sys.executable])
    project.wait_for_ledger(2)
    process.kill()
    process.wait()
    process = project.start("-u", "main.py", command=[sys.executable])
    assert process.stdout.readline() == "first reused\n"
    project.open_gate()
    assert project.finish(process).stdout == "held succeeded\n"
    assert project.ledger() == ["first", "held"]
    assert "would run first" in project.cli("run", "main.py", "-n", "--force", "first").stderr
    assert project.states("run", "main.py", "--only", "first")["first"] == "reused"


def test_adding_a_job_does_no_work_for_each_earlier_one(project):
    batch, calls = Batch("b"), [0]

    def count(frame, event, argument):
        calls[0] += 1

    def add(n):
        files = {"inputs": {"i": f"in/{n}"}, "outputs": {"o": f"out/{n}/o"}, "log": f"logs/{n}"}
        project.write(f"in/{n}", "")
        batch.shell("true", after=[held], env={"N": n}, **files)

    def cost(numbers):
        run._background.ask(lambda: sys.setprofile(count))
        before = calls[0]
        for n in numbers:
            add(n)
        run._background.ask(lambda: sys.setprofile(None))
        return calls[0] - before

    with batch.start(quiet=True) as run:
        held = batch.shell(HOLD)
        project.wait_for_ledger(1)
        early = cost(range(20))
        for n in range(20, 600):
            add(n)
        assert cost(range(600, 620)) < 2 * early
        run.cancel()
