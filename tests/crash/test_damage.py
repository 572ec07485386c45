"""Full disks, lost power, deleted folders and shared file systems."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import time
from pathlib import Path

import pytest

from batchyard import Batch, BatchBusy, BatchyardError, Temp
from batchyard.journal import lock
from batchyard.runtime.base import files
from support import Project, ran, wait_for


def writing(text, destination="out", **options):
    batch = Batch("b")
    batch.shell(
        'echo ran >> "$LEDGER"; printf %s "$text" > "$out"',
        name="job",
        params={"text": text},
        outputs={"out": destination},
        **options,
    )
    return batch


def journal(project):
    return contextlib.closing(
        sqlite3.connect(project / ".batchyard/b/journal.sqlite", isolation_level=None)
    )


@pytest.fixture
def disk(project):
    """A file system of 1 MB at `disk/` in the project."""
    folder = project / "disk"
    folder.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def remount(disk, options):
    subprocess.run(["mount", "-o", f"remount,{options}", disk], check=True)


def test_outputs_cross_file_systems_whole(project, disk):
    for text in ("first", "second"):
        batch = writing(text, "disk/file")
        batch.shell('touch "$d/$text"', params={"text": text}, outputs={"d": "disk/tree/"})
        batch.run()
    assert sorted(str(p.relative_to(disk)) for p in disk.rglob("*")) == [
        "file",
        "tree",
        "tree/second",
    ]
    assert project.read("disk/file") == "second"


def test_a_full_destination_keeps_the_old_output_and_the_new_work(project, disk, capsys):
    writing("old", "disk/file").run()
    assert not writing("x" * 2_000_000, "disk/file").run(check=False).ok
    assert "no space left on device" in capsys.readouterr().err
    assert (os.listdir(disk), project.read("disk/file")) == (["file"], "old")
    remount(disk, "size=8m")
    writing("x" * 2_000_000, "disk/file").run()
    assert (len(project.read("disk/file")), len(project.ledger())) == (2_000_000, 2)


def test_a_read_only_destination_is_found_before_the_work(project, disk, capsys):
    writing("old", "disk/file").run()
    remount(disk, "ro")
    assert writing("old", "disk/file").run().counts == {"reused": 1}
    assert not writing("new", "disk/file").run(check=False).ok
    assert "is read-only" in capsys.readouterr().err
    assert (project.read("disk/file"), len(project.ledger())) == ("old", 1)


def test_a_full_project_disk_says_so_and_loses_nothing(project, disk, monkeypatch, capsys):
    monkeypatch.chdir(disk)
    writing("old").run()
    batch = Batch("b")
    batch.shell('head -c 5000000 /dev/zero > "$out"', outputs={"out": "out"})
    with pytest.raises(BatchyardError, match="disk is full"):
        batch.run()
    with contextlib.suppress(OSError):
        Path("filler").write_bytes(bytes(2_000_000))
    with pytest.raises(BatchyardError, match=r"disk is full|no space left"):
        writing("new").run()
    assert Path("out").read_text() == "old"
    remount(disk, "size=8m")
    assert not ran(writing("old").run())
    monkeypatch.undo()


@pytest.mark.parametrize("damage", ["garbage", "cut short"])
def test_a_damaged_journal_is_explained_and_moving_it_away_loses_nothing(project, damage):
    writing("old").run()
    path = project / ".batchyard/b/journal.sqlite"
    path.write_bytes(b"garbage" * 999 if damage == "garbage" else path.read_bytes()[:5000])
    with pytest.raises(BatchyardError, match=r"journal .* is damaged"):
        writing("new").run()
    path.unlink()
    writing("new").run()
    assert (project.read("out"), project.read("out.kept-1")) == ("new", "old")


def test_a_journal_of_a_newer_format_is_refused(project):
    writing("old").run()
    with journal(project) as database:
        database.execute("PRAGMA user_version = 99")
    for dry_run in (True, False):
        with pytest.raises(BatchyardError, match=r"format 99.*upgrade batchyard"):
            writing("old").run(dry_run=dry_run)


def test_a_deleted_workdir_costs_only_what_lay_in_it(project):
    def run():
        batch = writing("text")
        batch.shell('touch "$o"', name="temporary", outputs={"o": Temp("t")})
        batch.python(bytes, 1_000_000, name="large")
        return {job.name: job.why for job in batch.run().jobs if job.attempts}

    run()
    shutil.rmtree(project / ".batchyard/b/work")
    assert run() == {"temporary": 'output "t" is missing', "large": "its stored result is missing"}


GATED = f"""
from batchyard import Batch
batch = Batch("b")
batch.shell('''echo ran >> "$LEDGER"; {Project.WAIT}; echo whole > "$o"''', outputs={{"o": "out"}})
batch.run()
"""


@pytest.mark.slow
@pytest.mark.parametrize("folder", [".batchyard", ".batchyard/b/work"])
def test_deleting_the_state_during_a_run_is_explained(project, folder):
    project.write("x.py", GATED)
    driver = project.start("run", "x.py")
    project.wait_for_ledger(1)
    shutil.rmtree(project / folder)
    stderr = project.finish(driver, status=1).stderr
    assert "was deleted or moved during the run" in stderr
    assert "Traceback" not in stderr
    assert not project.processes()
    project.open_gate()
    project.cli("run", "x.py")
    assert project.read("out") == "whole\n"


@pytest.mark.slow
def test_an_unpublished_output_cut_short_by_a_power_loss_is_made_again(project):
    project.write("x.py", GATED)
    driver = project.start("run", "x.py")
    project.wait_for_ledger(1)
    driver.kill()
    project.open_gate()
    wait_for(lambda: not project.processes())
    [private] = project.folder.glob(".batchyard/b/work/jobs/*/out")
    private.write_text("\0" * 6)
    project.cli("run", "x.py")
    assert (project.read("out"), len(project.ledger())) == ("whole\n", 2)


def test_a_published_output_that_lost_its_bytes_but_kept_its_stamp_is_noticed_after_a_reboot(
    project,
):
    text = "x" * 2 * files.SMALL
    writing(text).run()
    project.write("out", "\0" * len(text))
    with journal(project) as database:
        database.execute("UPDATE files SET stamp = ?", [files.stamp_of(os.stat("out"))])
    assert not ran(writing(text).run())
    with journal(project) as database:
        database.execute("UPDATE runs SET boot = 'an earlier boot'")
    assert ran(writing(text).run()) == {"job"}
    assert project.read("out") == text


def test_a_checkpoint_outlives_a_run_but_not_an_edit(project):
    def run(version, code):
        Path("code").write_text(str(code))
        batch = Batch("b")
        batch.shell(
            'cd "$BATCHYARD_CHECKPOINT"; ls | wc -l >> "$LEDGER"; mktemp XXXX; exit "$(cat "$root/code")"',
            name="job",
            params={"version": version, "root": project.folder},
            checkpoint=True,
            cache=False,
        )
        batch.run(check=False)

    for version, code in [(1, 1), (1, 1), (2, 1), (2, 0), (2, 0)]:
        run(version, code)
    assert [int(line) for line in project.ledger()] == [0, 1, 0, 1, 0]


@pytest.fixture
def small_cgroup():
    """The file that puts a process in a control group with 60 MB, made below our own."""
    for line in (
        Path("/proc/self/cgroup").read_text().splitlines() if os.path.exists("/proc/self") else ()
    ):
        _, controllers, path = line.split(":", 2)
        limit = {"memory": "memory.limit_in_bytes", "": "memory.max"}.get(controllers)
        folder = Path(f"/sys/fs/cgroup/{controllers}{path}/test-{os.getpid()}")
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if limit:
                folder.mkdir()
                stack.callback(folder.rmdir)
                (folder / limit).write_text("60000000")
                cleanup = stack.pop_all()
                break
    else:
        pytest.skip("cannot make a memory cgroup")
    with cleanup:
        yield folder / "cgroup.procs"


@pytest.mark.slow
def test_after_a_memory_kill_the_retry_gets_twice_as_much_and_later_runs_start_there(
    project, small_cgroup
):
    def run():
        batch = Batch("b")
        job = batch.shell(
            'echo "$BATCHYARD_MEMORY_MIB" >> "$LEDGER"; [ "$BATCHYARD_MEMORY_MIB" -lt 200 ] || exit 0; '
            'echo $$ > "$group"; head -c 900000000 /dev/zero | tail',
            params={"group": small_cgroup},
            memory="100MiB",
            retries=1,
            cache=False,
        )
        batch.run()
        return job.attempts

    assert [run(), run()] == [2, 1]
    assert project.ledger() == ["100", "200", "200"]


def test_on_a_shared_file_system_the_journal_has_no_write_ahead_log(project, monkeypatch):
    writing("text").run()
    monkeypatch.setenv("BATCHYARD_SHARED_FOLDER", "1")
    assert not ran(writing("text").run())
    assert ran(writing("more").run())
    with journal(project) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() != ("wal",)


@pytest.fixture
def foreign_lease(project, monkeypatch):
    """The lock file as a driver on another machine keeps it, where file locks do not reach."""
    monkeypatch.setenv("BATCHYARD_SHARED_FOLDER", "1")
    monkeypatch.setattr(lock, "LEASE", 0.3)
    owner = {
        "host": "login2",
        "boot": "b",
        "space": "",
        "pid": 42,
        "token": "t",
        "locked": True,
        "spans": False,
    }
    return project.write(".batchyard/b/lock", json.dumps(owner))


def test_a_lease_that_is_renewed_keeps_other_machines_out(foreign_lease, monkeypatch):
    beats = iter(range(10**9))
    monkeypatch.setattr(
        time, "sleep", lambda _: os.utime(foreign_lease, (0, time.time() + next(beats)))
    )
    with pytest.raises(BatchBusy, match="process 42 on login2"):
        writing("text").run()


def test_a_silent_lease_is_taken_over(foreign_lease):
    assert ran(writing("text").run()) == {"job"}


def test_a_driver_that_lost_its_lease_publishes_nothing(project, foreign_lease):
    batch = Batch("b")
    batch.shell(
        'echo "$owner" > "$lock"; sleep 0.2; touch "$out"',
        params={"owner": foreign_lease.read_text(), "lock": foreign_lease},
        outputs={"out": "out"},
    )
    with pytest.raises(BatchyardError, match="taken over by another driver"):
        batch.run()
    assert not (project / "out").exists()


@pytest.mark.slow
def test_a_copy_of_a_running_project_leaves_the_original_alone(project):
    project.write("x.py", GATED)
    original = project.start("run", "x.py")
    project.wait_for_ledger(1)
    wait_for(lambda: project.states("status") == {"out": "running"})
    here, project.folder = project.folder, shutil.copytree(project.folder, project.gates / "copy")
    copy = project.start("run", "x.py")
    project.wait_for_ledger(2)
    project.open_gate()
    project.finish(original)
    project.finish(copy)
    assert (here / "out").read_text() == project.read("out") == "whole\n"
    assert len(project.ledger()) == 2


@pytest.mark.slow
def test_work_that_finished_without_a_driver_is_collected_in_a_copy_and_after_a_move(project):
    project.write("x.py", GATED)
    driver = project.start("run", "x.py")
    project.wait_for_ledger(1)
    driver.kill()
    project.open_gate()
    wait_for(lambda: not project.processes())
    original, project.folder = (
        project.folder,
        shutil.copytree(project.folder, project.gates / "copy"),
    )
    project.cli("run", "x.py")
    assert project.read("out") == "whole\n"
    project.folder = original.rename(original.with_name("moved"))
    project.cli("run", "x.py")
    assert (project.read("out"), len(project.ledger())) == ("whole\n", 1)


@pytest.mark.slow
def test_clean_frees_a_full_disk_and_nothing_reruns(project, disk):
    project.write(
        "disk/b.yaml",
        """
        jobs:
          a: {outputs: {t: {temp: t}}, run: 'head -c 500000 /dev/zero > "$t"'}
          b: {inputs: {t: {from: a.t}}, outputs: {o: o}, run: 'wc -c < "$t" > "$o"'}
        """,
    )
    project.folder = disk
    project.cli("run", "b.yaml")
    project.cli("-c", "cat /dev/zero > filler", command=["sh"], status=1)
    assert "freed 488" in project.cli("clean", "--yes").stderr
    assert set(project.states("run", "b.yaml").values()) == {"reused"}
