"""`list`, `status` and `logs`, while a batch runs and after."""

import json
import os
import signal

import pytest
from click.testing import CliRunner

from batchyard import Batch
from batchyard.cli import main
from inspecting.commands import printed
from support import BATCHYARD, Project, wait_for
from terminal import Terminal

ALL = os.cpu_count() + 2
BLOCKED = f"""
from batchyard import Batch
batch = Batch("b")
wait = '''echo "$BATCHYARD_JOB" >> "$LEDGER"; echo begun; {Project.WAIT}; echo ended'''
first = batch.shell(wait, name="first", limit={{"ncbi": 1}})
quick = batch.shell("true", name="quick")
batch.shell("true", name="limited", limit={{"ncbi": 1}}, after=[quick])
batch.shell("true", name="large", cpu={ALL}, memory="1MiB", after=[quick])
child = batch.shell("echo child", name="child", after=[first])
batch.shell("true", name="grandchild", after=[child])
batch.run(parallel={ALL})
"""


def jobs(*arguments):
    return {job["name"]: job for job in json.loads(printed(*arguments, "--json"))["jobs"]}


@pytest.fixture
def driver(project):
    project.write("x.py", BLOCKED)
    process = project.start("run", "x.py")
    project.wait_for_ledger(1)
    wait_for(lambda: set(jobs("status", "-s", "running", "-s", "succeeded")) == {"first", "quick"})
    wait_for(lambda: jobs("status")["quick"]["state"] == "succeeded")
    return process


def mixed():
    batch = Batch("b")
    parts = [batch.shell('[ "$n" != 7 ]', name=f"part/{n}", params={"n": n}) for n in range(40)]
    batch.shell("true", name="last", after=parts)
    batch.run(quiet=True, check=False)


def test_filters_choose_jobs_by_name_and_state(project):
    mixed()
    assert list(jobs("status", "--state", "failed", "--state", "skipped")) == ["part/7", "last"]
    assert len(jobs("status", "part", "-s", "succeeded")) == 39
    assert list(jobs("status", "part/3[89]", "last")) == ["part/38", "part/39", "last"]
    assert len(printed("status", "part").splitlines()) == 41
    assert len(printed("status").splitlines()) == 5
    assert 'did you mean "last"' in printed("status", "lsat", status=2)
    assert "failed" in printed("status", "--state", "broken", status=2)


def test_list_shows_each_batch_with_its_latest_runs(project):
    for name in ["one"] * 11 + ["[red]two"]:
        batch = Batch(name)
        batch.shell("true")
        batch.run(quiet=True)
    lines = printed("list").splitlines()
    assert (lines[0], lines[11]) == ("one: 11 runs; --all lists them all", "[red]two: 1 run")
    assert lines[12].endswith("local  1 succeeded")
    assert len(printed("list", "--all", "--batch", "one").splitlines()) == 12
    runs = json.loads(printed("list", "--json"))["batches"][0]["runs"]
    assert [run["counts"] for run in runs] == [{"succeeded": 1}] + [{"reused": 1}] * 10


@pytest.mark.slow
def test_a_waiting_job_says_what_it_waits_for_with_or_without_a_driver(project, driver):
    waiting = jobs("status", "--state", "waiting")
    assert {name: job["message"] for name, job in waiting.items()} == {
        "limited": 'waits for its turn under the limit "ncbi", which allows 1 at once',
        "large": f'waits for room on "local" for {ALL} cores and 1MiB',
        "child": 'waits for "first"',
        "grandchild": 'waits for "child"',
    }
    assert waiting["child"]["waits_for"] == ["first"]
    assert 'it waits for "first"' in printed("why", "child")
    assert "it runs because it has not succeeded before" in printed("why", "first")
    assert printed("list").endswith("1 running, 4 waiting; under way\n")
    driver.kill()
    driver.wait()
    assert jobs("status")["large"]["message"] == "waits for a driver"
    assert 'waits for "first"' in printed("status")
    assert printed("list").endswith("its driver died\n")
    assert "is not running" in project.cli("logs", "-f", "child").stderr
    project.open_gate()
    wait_for(lambda: jobs("status")["first"]["state"] == "succeeded")
    assert printed("status", "first").endswith("first  the next run publishes its outputs\n")


@pytest.mark.slow
def test_a_job_whose_input_is_being_read_says_so(project):
    with open(project / "huge", "wb") as file:
        file.truncate(1 << 40)
    # The store may have its result, so it cannot start before the digest is known.
    project.write("b.yaml", "jobs: {a: {inputs: {x: huge}, store: true, run: ':'}}")
    process = project.start("run", "b.yaml")
    wait_for(lambda: "its files to be read" in project.cli("status", status=None).stdout)
    process.kill()


@pytest.mark.slow
def test_watch_redraws_a_terminal_and_gives_a_pipe_the_end(project, driver):
    piped = project.start("status", "--watch", "--json")
    with Terminal("status", "--watch", rows=6) as terminal:
        terminal.expect("and 3 more lines")
        terminal.expect("\x1b[5A")
        assert piped.stderr.readline() == "b: 1 succeeded, 1 running, 4 waiting\n"
        project.open_gate()
        assert terminal.finish() == 0
        assert "succeeded  grandchild" in terminal.shown.rpartition("\x1b")[2]
    document = json.loads(project.finish(piped).stdout)
    assert {job["state"] for job in document["jobs"]} == {"succeeded"}


@pytest.mark.slow
def test_follow_waits_for_a_job_to_start_and_ctrl_c_leaves_it_alone(project, driver):
    early, impatient = project.start("logs", "-f", "child"), project.start("logs", "-f", "first")
    assert "has not started" in early.stderr.readline()
    assert impatient.stdout.readline() == "begun\n"
    impatient.send_signal(signal.SIGINT)
    project.finish(impatient, status=130)
    project.open_gate()
    assert project.finish(early).stdout == "child\n"
    project.finish(driver)
    assert project.cli("logs", "-f", "first").stdout == "begun\nended\n"


@pytest.mark.slow
def test_follow_goes_on_through_a_retry_and_cannot_drive_the_terminal(project):
    script = (
        f'echo x >> "$LEDGER"; n=$(grep -c x "$LEDGER"); printf "try $n\\033[2J\\n" >&2; '
        f"{Project.WAIT}; [ $n = 2 ]"
    )
    lines = f"b = y.Batch('b'); b.shell({script!r}, name='job', retries=1); b.run()"
    project.write("x.py", f"import batchyard as y; {lines}")
    process = project.start("run", "x.py")
    project.wait_for_ledger(1)
    with Terminal("logs", "-f", "job") as terminal:
        terminal.expect("try 1\\x1b[2J")
        project.open_gate()
        terminal.expect("--- attempt 2 ---")
        terminal.expect("try 2")
        assert terminal.finish() == 0
        assert "\x1b" not in terminal.shown
    project.finish(process)
    assert printed("logs", "job", "--attempt", "1") == "try 1\x1b[2J\n"
    assert printed("logs", "job", "--stdout") == ""


def told(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False).stderr


def test_logs_says_when_they_are_of_an_earlier_run_or_may_have_been_cleaned(project):
    for first, second in [("true", "echo one"), ("true", "echo two"), ("false", "echo three")]:
        batch = Batch("b")
        batch.shell(second, name="job", after=[batch.shell(first)])
        batch.run(quiet=True, check=False)
    assert printed("logs", "job") == "two\n"
    assert "this is from run 2; in run 3 its state is skipped" in told("logs", "job")
    printed("clean", "--yes")
    for flags in ([], ["--follow"]):
        assert "`batchyard clean` removed it" in told("logs", "job", "--attempt", "1", *flags)


def test_a_name_in_two_batches_is_pointed_out_and_a_damaged_one_blocks_no_other(project):
    for name in ("One", "two"):
        batch = Batch(name)
        batch.shell(f"echo {name}", name="job")
        batch.run(quiet=True)
    assert 'this is "job" of batch "two"; "One" has one too' in told("logs", "job")
    project.write(".batchyard/two/journal.sqlite", "junk")
    assert "is damaged" in printed("status", status=1)
    assert printed("logs", "job", "--batch", "One") == "One\n"


def test_a_removed_current_folder_is_explained(project):
    project.folder.rmdir()
    assert "the current folder no longer exists" in printed("status", status=2)


@pytest.mark.slow
def test_an_output_that_lacks_a_character_or_room_gives_no_traceback(project):
    batch = Batch("b")
    batch.shell("true", name="日本")
    batch.run(quiet=True)
    assert "\\u65e5\\u672c" in project.cli("status", env={"PYTHONIOENCODING": "latin-1"}).stdout
    shell = ["sh", "-c", 'exec "$@" 1</dev/null', "sh", *BATCHYARD]
    assert project.cli("status", "--json", command=shell, status=1).stderr == (
        "batchyard: cannot write to standard output: bad file descriptor\n"
    )
