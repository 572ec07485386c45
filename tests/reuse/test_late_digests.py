"""Jobs start before their large inputs are read, and are reused by content all the same."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import sqlite3
import sys
import threading
from pathlib import Path

import pytest

from batchyard import Batch
from batchyard.driver.reuse.late import LateDigests
from batchyard.runtime.base import files, hashing, threads
from batchyard.storage.remembered import Remembered
from support import ENDLESS, Project, ran, sparse, wait_for

pytestmark = pytest.mark.slow

COPY = 'head -c 3 "$i" > "$o"; echo "$BATCHYARD_JOB" >> "$LEDGER"'
BOTH = pytest.mark.parametrize("read", ["in/x", "in/"])


def build(read="in/x", script=COPY, name="copy", batch=None, **options):
    batch = batch or Batch("late")
    script = f'[ -f "$i" ] || i="$i/x"; {script}'
    batch.shell(script, name=name, inputs={"i": read}, outputs={"o": "o"}, **options)
    return batch


def write_file(project, read, gate=""):
    script = f'[ -f "$i" ] || i="$i/x"; {COPY}; {gate}'
    job = {"inputs": {"i": read}, "outputs": {"o": "o"}, "run": script}
    project.write("b.yaml", json.dumps({"jobs": {"copy": job}}))


def overwrite(path, text):
    """As a careless tool would: the size and the modification time stay."""
    before = os.stat(path)
    with open(path, "r+") as file:
        file.write(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def kill(driver):
    driver.kill()
    driver.wait()


@BOTH
def test_the_driver_reads_no_input_of_a_job_that_must_run(project, driver_reads, read):
    sparse("in/x", "one")
    assert (ran(build(read).run()), ran(build(read).run())) == ({"copy"}, set())
    sparse("in/x", "two")
    assert ran(build(read, COPY + "; true").run()) == {"copy"}
    sparse("in/x", "six")
    assert ran(build(read, COPY + "; true").run(force="copy")) == {"copy"}
    assert (project.read("o"), driver_reads) == ("six", [])


@BOTH
def test_a_late_digest_is_of_the_contents(project, driver_reads, read):
    sparse("in/x", "one")
    build(read).run()
    os.utime("in/x")
    assert (ran(build(read).run()), driver_reads) == (set(), ["x"])
    overwrite("in/x", "two")
    assert (ran(build(read).run()), project.read("o")) == ({"copy"}, "two")


@BOTH
def test_a_job_that_joins_a_run_sees_its_input_as_it_is_then(project, read):
    def run(text):
        sparse("in/x", "one")
        batch, script = Batch("late"), f'[ -f "$i" ] || i="$i/x"; {COPY}'
        with batch.start():
            batch.shell(script, inputs={"i": read}, outputs={"o": "first"}).result()
            overwrite("in/x", text)
            batch.shell(script, inputs={"i": read}, outputs={"o": "second"})
        return project.read("second")

    assert (run("one"), run("two")) == ("one", "two")


def test_a_file_of_another_size_needs_no_comparing(project, driver_reads):
    sparse("in/x", "one")
    build().run()
    sparse("in/x", "two", files.LARGE + 1)
    [job] = build().run().jobs
    assert (job._report.why, project.read("o"), driver_reads) == ('input "in/x" changed', "two", [])


def test_only_the_new_member_of_a_directory_is_read(project):
    sparse("in/x", "one")
    sparse("in/known", "", ENDLESS)
    status = os.stat("in/known")
    Remembered("").keep(os.path.abspath("in/known"), files.stamp_of(status), "0" * 64, 0)
    assert (ran(build("in/").run()), ran(build("in/").run())) == ({"copy"}, set())


def test_a_job_that_a_digest_might_spare_waits_for_it(project):
    project.write("batchyard.toml", 'store = "../store"')
    sparse("in/x", "one")
    plain = 'head -c 3 "$i" > "$o"'
    build(script=plain).run()
    os.utime("in/x")
    assert not ran(build(script=plain, name="renamed").run())
    os.utime("in/x")
    assert not ran(build(script=plain + ";", name="renamed").run(accept="renamed"))
    assert not ran(build(script=plain + ";", name="renamed").run())
    assert ran(build(script=plain, name="renamed", store=True).run()) == {"renamed"}
    shutil.rmtree(".batchyard")
    os.unlink("o")
    os.utime("in/x")
    assert not ran(build(script=plain, name="renamed", store=True).run())
    assert project.read("o") == "one"


def test_an_earlier_result_and_a_checkpoint_are_found_by_content(project):
    def call(number):
        batch = Batch("earlier")
        job = batch.python(lambda n, i: n, number, name="call", inputs={"i": "in/x"})
        return ran(batch.run()), job.result()

    sparse("in/x", "one")
    assert (call(1), call(2)) == (({"call"}, 1), ({"call"}, 2))
    os.utime("in/x")
    assert call(1) == (set(), 1)
    resume = f'mkdir "$BATCHYARD_CHECKPOINT/a" && exit 1; {COPY}'
    os.utime("in/x")
    assert not build(script=resume, checkpoint=True).run(check=False).ok
    os.utime("in/x")
    assert build(script=resume, checkpoint=True).run().ok


@BOTH
def test_an_input_that_changes_before_its_job_starts(project, read):
    sparse("in/x", "one")
    batch = Batch("late")
    # It is first in line, so the input changes while the other job waits for room.
    edit = batch.shell("sleep 0.2; printf two | dd of=in/x conv=notrunc; sleep 0.05", cwd=".")
    batch.shell("true", after=[edit])
    build(read, batch=batch)
    batch.run(parallel=1)
    assert project.read("o") == "two"
    assert not ran(build(read).run())


def test_an_input_that_changes_under_its_job_keeps_no_result(project):
    sparse("in/x", "one")
    write_file(project, "in/x", Project.WAIT)
    driver = project.start("run", "b.yaml")
    project.wait_for_ledger(1)
    overwrite("in/x", "two")
    project.open_gate()
    project.finish(driver)
    assert (project.read("o"), project.counts()) == ("two", {"copy": 2})
    assert project.states("run", "b.yaml") == {"copy": "reused"}


@BOTH
def test_an_input_that_changes_after_its_job_and_during_the_hashing(project, read):
    sparse("in/x", "one", ENDLESS)
    job = {"inputs": {"i": read}, "outputs": {"o": "o"}, "time": "2s"}
    job["run"] = f'[ -f "$i" ] || i="$i/x"; {COPY}'
    project.write("b.yaml", json.dumps({"jobs": {"copy": job}}))
    driver = project.start("run", "b.yaml")
    project.wait_for_ledger(1)
    threading.Event().wait(2.2)  # Its time limit passes, and the hashing does not count.
    assert not Path("o").exists()
    # The file is empty while its cached pages are dropped, and the retry must not start then.
    driver.send_signal(signal.SIGSTOP)
    sparse("in/x", "two")
    driver.send_signal(signal.SIGCONT)
    project.finish(driver)
    assert (project.read("o"), project.counts()) == ("two", {"copy": 2})


def test_a_job_that_links_to_its_input_passes_in_the_end(project):
    sparse("in/x", "one")
    assert build(script=f'ln "$i" own; {COPY}').run().ok
    assert not ran(build(script=f'ln "$i" own; {COPY}').run())


def test_a_job_may_touch_an_input_whose_digest_was_known(project):
    sparse("in/x", "one")
    build().run()
    assert ran(build(script=f'touch "$i"; {COPY}').run()) == {"copy"}


def test_an_input_that_changes_as_the_driver_finishes_the_hashing(project, monkeypatch):
    sparse("in/x", "one")
    learn, digest_file, edits = LateDigests.learn, files.digest_file, ["two"]

    def without_digests(self, live, outcome):
        outcome["digests"] = {}  # As when an allocation ends after the job.
        shutil.rmtree(".batchyard/late/work/digests")
        learn(self, live, outcome)

    def edited(path, *rest):
        if path.endswith("in/x") and edits:
            overwrite(path, edits.pop())
        return digest_file(path, *rest)

    monkeypatch.setattr(LateDigests, "learn", without_digests)
    monkeypatch.setattr(files, "digest_file", edited)
    build().run()
    assert (edits, project.read("o"), ran(build().run())) == ([], "two", set())


@BOTH
@pytest.mark.parametrize("is_changed", [False, True])
def test_adoption_compares_stamps(project, read, is_changed):
    sparse("in/x", "one")
    write_file(project, read, Project.WAIT)
    driver = project.start("run", "b.yaml")
    project.wait_for_ledger(1)
    kill(driver)
    project.open_gate()
    wait_for(lambda: not project.processes())
    if is_changed:
        threading.Event().wait(0.1)  # A later clock tick than the job's end.
        overwrite("in/x", "two")
    project.cli("run", "b.yaml")
    expected = ("two", {"copy": 2}) if is_changed else ("one", {"copy": 1})
    assert (project.read("o"), project.counts()) == expected
    os.utime("in/x")
    assert project.states("run", "b.yaml") == {"copy": "reused"}


@pytest.mark.parametrize("is_lost", [False, True])
def test_after_a_restart_an_adopted_attempt_s_digests_are_checked(project, monkeypatch, is_lost):
    sparse("in/x", "one")
    script = f"{COPY}; {Project.WAIT}"
    paths = {"inputs": {"i": "in/x"}, "outputs": {"o": "o"}}
    program = f"import batchyard; b = batchyard.Batch('b'); b.shell({script!r}, **{paths}); b.run()"
    driver = project.start("-c", program, command=[sys.executable])
    project.wait_for_ledger(1)
    kill(driver)
    project.open_gate()
    wait_for(lambda: not project.processes())
    with contextlib.closing(sqlite3.connect(".batchyard/b/journal.sqlite")) as journal, journal:
        journal.execute("UPDATE runs SET boot = 'an earlier boot'")
    shutil.rmtree(".batchyard/b/work/digests")
    if is_lost:  # Other bytes under the same stamp.
        monkeypatch.setattr(files, "digest_file", lambda *arguments: "0" * 64)
    (batch := Batch("b")).shell(script, **paths)
    batch.run()
    assert len(project.ledger()) == 1 + is_lost


def test_a_large_member_may_have_any_name(project):
    sparse("in/x", "one")
    sparse(os.fsdecode(b"in/caf\xe9"), "")
    assert ran(build("in/").run()) == {"copy"}
    os.utime("in/x")
    assert not ran(build("in/").run())


def test_an_adopted_attempt_whose_input_changes_is_void(project):
    sparse("in/x", "one", ENDLESS)
    write_file(project, "in/x", Project.WAIT)
    first = project.start("run", "b.yaml")
    project.wait_for_ledger(1)
    kill(first)
    second = project.start("run", "b.yaml", "--verbose")
    assert any("said adopt" in line for line in second.stderr)
    sparse("in/x", "two")
    project.open_gate()
    project.finish(second)
    assert (project.read("o"), project.counts()) == ("two", {"copy": 2})


def test_ctrl_c_ends_the_hashing_and_keeps_a_job_that_had_ended(project):
    sparse("in/x", "one", ENDLESS)
    write_file(project, "in/x")
    driver = project.start("run", "b.yaml", "--verbose")
    steps = Path(".batchyard").rglob
    wait_for(lambda: any("AwaitDigests" in path.read_text() for path in steps("steps")))
    driver.send_signal(signal.SIGINT)
    project.finish(driver, 130)
    wait_for(lambda: not project.processes())
    assert not Path("o").exists()
    stamp = files.stamp_of(os.stat("in/x"))
    Remembered("").keep(os.path.abspath("in/x"), stamp, "0" * 64, 0)
    project.cli("run", "b.yaml")
    assert (project.read("o"), project.counts()) == ("one", {"copy": 1})


def test_a_digest_is_remembered_across_dry_runs_and_projects(project, driver_reads, monkeypatch):
    data = sparse(project / "in/x", "one")
    build(data).run()
    os.utime(data)
    build(data).run(dry_run=True)
    build(data).run(dry_run=True)
    assert (ran(build(data).run()), driver_reads) == (set(), ["x"])
    (other := project.folder.parent / "other").mkdir()
    monkeypatch.chdir(other)
    Path("link").symlink_to(data)
    assert (ran(build("link", checkpoint=True).run()), driver_reads) == ({"copy"}, ["x"])
    overwrite(data, "two")
    build("link", checkpoint=True).run()
    assert Path("o").read_text() == "two"


def test_a_remembered_digest_is_dropped_in_doubt(project, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = str(sparse(project / "x", ""))
    Remembered("boot").keep(path, "stamp", "new", os.stat(path).st_ctime_ns)
    assert Remembered("boot").recall(path, "stamp") == "new"
    assert (
        Remembered("boot").recall(path, "other") == Remembered("next").recall(path, "stamp") == ""
    )
    Remembered("boot").keep(path, "stamp", "old", 0)
    assert Remembered("next").recall(path, "stamp") == "old"
    [entry] = (tmp_path / "cache").glob("batchyard/digests/v1/*/*")
    entry.parents[2].chmod(0o777)
    assert Remembered("boot").recall(path, "stamp") == ""
    entry.parents[2].chmod(0o700)
    entry.write_bytes(b"\xff{")
    assert Remembered("boot").recall(path, "stamp") == ""


def test_a_shared_file_is_read_once_and_a_dead_claim_is_taken_over(project, driver_reads):
    path = str(sparse(project / "x", "one"))
    stamp, folder = files.stamp_of(os.stat(path)), str(project / "shared")
    gone = project.start(command=["true"])
    gone.wait()
    os.makedirs(entry := hashing.Hasher(folder)._entry(path, stamp))
    Path(entry, "claim").write_text(f"{os.uname().nodename} {gone.pid}")
    digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()
    # Alone, as two that take over a claim at the same moment may both read.
    assert hashing.Hasher(folder).file(path, stamp) == digest
    other = str(project / "other")
    found = threads.in_parallel(lambda _: hashing.Hasher(other).file(path, stamp), range(20), 8)
    assert set(found) == {digest}
    assert driver_reads == ["x", "x"]


def test_outputs_are_hashed_side_by_side(project, monkeypatch):
    paths = [str(sparse("a", "one")), str(sparse("d/s/b", "two").parent.parent)]
    project.write("d/small", "x")
    expected = {path: files.digest_path(path) for path in paths}
    both, digest_file = threading.Barrier(2), files.digest_file

    def meet(path, status):
        if status.st_size > files.SMALL:
            both.wait(60)
        return digest_file(path, status)

    monkeypatch.setattr(files, "digest_file", meet)
    assert {path: found[0] for path, found in hashing.digest_paths(paths).items()} == expected
