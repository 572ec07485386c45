"""Real processes are killed, and nothing is lost or repeated."""

import itertools
import os
import signal
import subprocess
from pathlib import Path

import pytest
from crash.storm import Round, storm

from batchyard.runtime.process import trees
from support import Project, is_alive, needs, wait_for

pytestmark = pytest.mark.slow


def write_batch(project, script, options=""):
    project.write(
        "x.py",
        f"""
        from batchyard import Batch
        batch = Batch("b")
        batch.shell('''{script}''', name="job", outputs={{"out": "out"}}, {options})
        batch.run()
    """,
    )


@pytest.mark.parametrize("share", range(3))
def test_the_driver_may_die_at_every_step(tmp_path, share):
    for step in itertools.count(1 + share, 3):
        (tmp_path / str(step)).mkdir()
        batch = Round(tmp_path / str(step), width=1)
        status = batch.start(Path(__file__).with_name("die_at.py"), str(step)).wait()
        if status == 0:
            break
        assert status == -signal.SIGKILL
        batch.look_for_partial_outputs()
        assert batch.start().wait() == 0
        assert batch.audit().total() == 0, (step, batch.faults)
    assert step > 30


@pytest.mark.parametrize("seed", [1, 2])
def test_kills_at_random_times(seed):
    done, faults = storm(kills=18, seed=seed)
    assert done.total() == 18
    assert faults.total() == 0, faults


def test_the_audit_sees_a_repeat_a_loss_and_a_partial_output(tmp_path):
    batch = Round(tmp_path, width=1)
    batch.start().wait()
    batch.ledger.write_text("total another-key\n" + batch.ledger.read_text())
    (tmp_path / "out/0.a").unlink()
    (tmp_path / "out/0.b").write_text("begin\n")
    assert +batch.audit() == {"repeated": 1, "lost": 1, "partial outputs": 1}


def test_a_closed_terminal_cancels_nothing(project):
    write_batch(project, f'echo ran >> "$LEDGER"; {Project.WAIT}; echo more; echo ok > "$out"')
    driver = project.start("run", "x.py")
    project.wait_for_ledger(1)
    os.killpg(driver.pid, signal.SIGHUP)
    project.finish(driver, status=-signal.SIGHUP)
    project.open_gate()
    project.cli("run", "x.py")
    assert (project.ledger(), project.read("out")) == (["ran"], "ok\n")


@pytest.mark.parametrize("with_driver", [True, False])
def test_the_orphan_of_a_dead_worker_is_ended_and_cannot_touch_the_new_output(project, with_driver):
    write_batch(
        project,
        'echo $$ >> "$LEDGER"; if [ "$(wc -l < "$LEDGER")" -gt 1 ]; then echo new > "$out"; '
        'else while true; do echo orphan >> "$out"; sleep 0.01; done; fi',
    )
    driver = project.start("run", "x.py")
    project.wait_for_ledger(1)
    [worker] = project.workers()
    if with_driver:
        driver.kill()
    os.kill(worker, signal.SIGKILL)
    project.finish(project.start("run", "x.py") if with_driver and driver.wait() else driver)
    assert not is_alive(int(project.ledger()[0]))
    assert project.read("out") == "new\n"


def test_a_job_that_keeps_killing_its_worker_fails_as_lost(project, monkeypatch):
    from batchyard import Batch

    monkeypatch.setattr("batchyard.core.retries._FIRST_PAUSE", 0)
    batch = Batch("killer")
    job = batch.shell("kill -9 $PPID")
    batch.run(check=False)
    assert (job.reason, job.attempts) == ("lost", 6)


def test_a_reused_process_id_is_not_mistaken_for_ours(project):
    write_batch(project, f'echo $$ >> "$LEDGER"; {Project.WAIT}; touch "$out"')
    driver = project.start("run", "x.py")
    log = wait_for(lambda: next(project.folder.glob(".batchyard/b/work/local/*/*/reports"), None))
    wait_for(lambda: '"pid"' in log.read_text() and project.ledger())
    [job], [worker] = project.ledger(), project.workers()
    for pid in (driver.pid, worker, int(job)):
        os.kill(pid, signal.SIGKILL)
    then = trees.ticks()
    wait_for(lambda: trees.ticks() > then)
    with subprocess.Popen(
        ["cat"], stdin=subprocess.PIPE, env={}, start_new_session=True
    ) as stranger:
        log.write_text(log.read_text().replace(f'"pid":{job}', f'"pid":{stranger.pid}'))
        project.open_gate()
        project.cli("run", "x.py")
        assert stranger.poll() is None


STUBBORN = (
    '(trap "" TERM; echo $BASHPID >> "$LEDGER"; while true; do sleep 0.05; done) & '
    '(setsid env -i sleep 600 & echo $! >> "$LEDGER"; wait) & '
    '(setsid sleep 600 & echo $! >> "$LEDGER"); '
    'trap "touch $GATES/term" TERM; echo half > "$out"; echo $$ >> "$LEDGER"; wait'
)


@needs("setsid")
@pytest.mark.parametrize("how", ["ctrl-c", "ctrl-c twice", "time", "time without a driver"])
def test_a_whole_tree_gets_term_and_then_kill(project, how):
    grace = "10m" if how == "ctrl-c twice" else "0.3s"
    project.write("batchyard.toml", f'[targets.local]\nbackend = "local"\ngrace = "{grace}"\n')
    write_batch(project, STUBBORN, 'time="3s"' if "time" in how else "")
    driver = project.start("run", "x.py")
    project.wait_for_ledger(4)
    if how == "time without a driver":
        driver.kill()
        wait_for(lambda: not project.processes())
    elif how.startswith("ctrl-c"):
        os.killpg(driver.pid, signal.SIGINT)
    wait_for((project.gates / "term").exists)
    if how == "ctrl-c twice":
        assert any(is_alive(int(pid)) for pid in project.ledger())
        os.killpg(driver.pid, signal.SIGINT)
    project.finish(driver, status={"time": 1, "time without a driver": -9}.get(how, 130))
    assert [pid for pid in project.ledger() if is_alive(int(pid))] == []
    assert not (project / "out").exists()


def test_a_process_is_found_in_the_middle_of_an_exec(project):
    project.write("again", 'exec sh "$0"\n')
    child = project.start("again", command=["sh"])
    try:
        marker = f"LEDGER={project.ledger_file}"
        assert all(child.pid in trees.Table().marked(marker) for _ in range(100))
    finally:
        child.kill()
        child.wait()


def test_ps_and_proc_show_the_same_tree(project, monkeypatch):
    child = project.start("-c", 'sleep 600 & echo $! >> "$LEDGER"; wait', command=["sh"])
    project.wait_for_ledger(1)
    from_proc = project.processes()
    monkeypatch.setattr(trees, "_HAS_PROC", False)
    table = trees.Table()
    assert table.with_descendants({child.pid}) == {child.pid, int(project.ledger()[0])} == from_proc
    assert table.marked(f"LEDGER={project.ledger_file}") >= from_proc
    monkeypatch.undo()
