"""`run`, `status`, `logs` and `cancel`, as a user sees them."""

import json
import os
import pty
import subprocess

import pytest

from support import BATCHYARD, Project, wait_for

pytestmark = pytest.mark.slow

THREE = """
from batchyard import Batch
batch = Batch("three")
a = batch.shell('echo said; echo warned >&2; echo 1 > "$o"', name="prep/a", outputs={"o": "a"})
b = batch.python(lambda x: x.read_text(), name="use/b", inputs={"x": a["o"]})
batch.shell("true", name="other")
batch.run()
print("the script's own", b.result())
"""

GATED = f"""
from batchyard import Batch
import sys
batch = Batch(sys.argv[1] if sys.argv[1:] else "gated")
first = batch.shell('''echo first >> "$LEDGER"; echo so far; {Project.WAIT}''', name="first")
batch.run()
batch.shell('echo second >> "$LEDGER"', name="second", after=[first])
batch.run()
"""


def failing(project, *lines):
    project.write(
        "x.py", "\n".join(["from batchyard import Batch", 'b = Batch("b")', *lines, "b.run()"])
    )
    return project.cli("run", "x.py", status=1).stderr


def test_json_is_one_document_on_standard_output(project):
    project.write("x.py", THREE)
    result = project.cli("run", "x.py", "--json")
    job = json.loads(result.stdout)["jobs"][0]
    expected = {
        "name": "prep/a",
        "state": "succeeded",
        "reason": None,
        "exit_code": 0,
        "provider_id": None,
        "attempts": 1,
    }
    assert job.items() >= expected.items()
    assert "the script's own" in result.stderr
    assert project.jobs("status")["prep/a"] == job


def test_only_and_force_choose_jobs(project):
    project.write("x.py", THREE)
    assert project.states("run", "x.py", "--only", "prep") == {"prep/a": "succeeded"}
    assert project.states("run", "x.py", "--only", "use/*") == {
        "prep/a": "reused",
        "use/b": "succeeded",
    }
    states = project.states("run", "x.py", "--force", "prep/a")
    assert states == {"prep/a": "succeeded", "use/b": "reused", "other": "succeeded"}
    assert 'did you mean "other"' in project.cli("run", "x.py", "--only", "ohter", status=2).stderr


def test_a_dry_run_stops_at_the_first_result_that_is_not_there(project):
    project.write("x.py", THREE)
    result = project.cli("run", "-n", "x.py")
    assert "3 jobs would run" in result.stderr
    assert 'stops here: job "use/b" has not run' in result.stderr


def test_logs_are_those_of_the_attempt_that_was_reused(project):
    project.write("x.py", THREE)
    project.cli("run", "x.py")
    project.cli("run", "x.py")
    assert project.cli("logs", "prep/a").stdout == "said\nwarned\n"
    assert project.cli("logs", "prep", "--stderr").stdout == "warned\n"
    assert 'did you mean "prep/a"' in project.cli("logs", "perp/a", status=2).stderr


def test_wrong_use_is_explained_without_a_traceback(project):
    project.write("broken.py", "x = (\n")
    project.write("idle.py", "import batchyard\n")
    for arguments, words in [
        (["run", "absent.py"], "no such file"),
        (["run", "broken.py"], "broken.py, line 1"),
        (["run", "idle.py"], "must call run()"),
        (["status"], "no batch has run"),
    ]:
        stderr = project.cli(*arguments, status=2).stderr
        assert words in stderr
        assert "Traceback" not in stderr


def test_a_failure_takes_at_most_20_lines(project):
    stderr = failing(project, """b.shell('seq 500 >&2; exit 3', name="noisy")""")
    assert len(stderr.splitlines()) <= 20
    assert 'job "noisy" failed: exit code 3' in stderr
    assert "| 500\n" in stderr
    assert "batchyard debug noisy\n" in stderr
    folder = stderr.partition("logs and files: ")[2].splitlines()[0]
    assert project.read(f"{folder}/stderr").count("\n") == 500


def test_a_thousand_like_failures_are_one_entry(project):
    stderr = failing(
        project,
        """[b.shell('echo "no sample $n" >&2; false', params={"n": n}) for n in range(1000)]""",
    )
    assert len(stderr.splitlines()) <= 20
    assert "1,000 jobs failed like this" in stderr
    assert len(project.cli("status").stdout.splitlines()) < 40


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ("""b.shell("sh scripts/foo.sh")""", 'add files=["scripts/foo.sh"]'),
        ("""b.python(lambda: open("scripts/foo.sh"))""", 'add files=["scripts/foo.sh"]'),
        ("""b.shell("cat {x}", inputs={"x": "scripts/foo.sh"})""", 'write "$x" in its place'),
        (
            """a = b.shell("false", outputs={"o": "o"}); b.shell(f"cat {a['o']}")""",
            'the path of "o" is pasted into the script',
        ),
        ("""b.shell("echo $nope", shell="sh")""", '"$nope" is not among its inputs'),
        ("""b.shell("seq 1 100000 | head -1")""", "strict=False"),
        ("""b.shell("touch o", outputs={"out": "o"})""", 'write to "$out"'),
    ],
)
def test_common_failures_say_the_way_out(project, job, words):
    project.write("scripts/foo.sh", "")
    assert words in failing(project, job)


def test_debug_is_not_suggested_for_a_job_that_could_not_be_started(project):
    stderr = failing(project, """b.shell("true", name="a", shell="no-such-shell")""")
    assert 'job "a" failed' in stderr
    assert "batchyard debug" not in stderr


def test_a_log_keeps_its_bytes_and_cannot_drive_the_terminal(project):
    stderr = failing(
        project, r"""b.shell(r"printf '\xff\033]0;title\a[red]real cause' >&2; false", name="j")"""
    )
    assert "[red]real cause" in stderr
    assert "\033" not in stderr
    raw = project.cli("logs", "j").stdout.encode(errors="surrogateescape")
    assert raw == b"\xff\033]0;title\a[red]real cause"


def test_a_terminal_shows_groups_counts_and_time_left(project):
    project.write(
        "x.py",
        f"""
        from batchyard import Batch
        batch = Batch("live")
        done = batch.shell("true", name="[red]/0")
        batch.shell('''{Project.WAIT}''', name="[red]/1", after=[done])
        batch.run()
    """,
    )
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    driver = subprocess.Popen([*BATCHYARD, "run", "x.py"], stderr=terminal, env=environment)
    shown = b""
    while not all(words in shown for words in (b"[red]", b"1/2", b"1 running", b"left")):
        shown += os.read(screen, 65536)
    project.open_gate()
    while b"2 succeeded" not in shown:
        shown += os.read(screen, 65536)
    assert driver.wait() == 0
    os.close(screen)
    os.close(terminal)


def test_a_second_driver_is_refused_by_name_while_another_batch_may_run(project):
    project.write("x.py", GATED)
    first = project.start("run", "x.py")
    project.wait_for_ledger(1)
    refusal = project.cli("run", "x.py", status=1).stderr
    assert f"process {first.pid} on {os.uname().nodename}" in refusal
    wait_for(lambda: project.states("status") == {"first": "running"})
    assert project.cli("logs", "first").stdout == "so far\n"
    other = project.start("run", "x.py", "another")
    project.wait_for_ledger(2)
    assert "--batch NAME" in project.cli("cancel", status=2).stderr
    project.open_gate()
    project.finish(first)
    project.finish(other)
    assert project.counts() == {"first": 2, "second": 2}


def test_a_detached_script_goes_on_and_the_same_command_attaches(project):
    project.write("x.py", GATED)
    assert "goes on as process" in project.cli("run", "x.py", "--detach").stderr
    project.wait_for_ledger(1)
    assert "other flags" in project.cli("run", "x.py", "--force", "first", status=1).stderr
    attached = project.start("run", "x.py", "--detach", "--json")
    assert "attached" in attached.stderr.readline()
    project.open_gate()
    jobs = json.loads(project.finish(attached).stdout)["jobs"]
    assert [(job["name"], job["state"]) for job in jobs] == [
        ("first", "succeeded"),
        ("second", "succeeded"),
    ]
    assert project.counts() == {"first": 1, "second": 1}


def test_cancel_stops_a_whole_detached_script(project):
    project.write("x.py", GATED)
    project.cli("run", "x.py", "--detach")
    project.wait_for_ledger(1)
    project.cli("cancel")
    wait_for(lambda: not project.processes())
    assert project.counts() == {"first": 1}


def test_the_state_folder_is_private_and_out_of_git(project):
    project.write("x.py", THREE)
    project.cli("run", "x.py")
    assert (project / ".batchyard").stat().st_mode & 0o777 == 0o700
    project.cli("init", "-q", command=["git"])
    assert "batchyard" not in project.cli("status", "--short", command=["git"]).stdout


def test_unlike_failures_are_told_apart_and_stdout_stands_in_for_an_empty_stderr(project):
    stderr = failing(
        project,
        """b.shell("echo only on stdout; false", name="quiet")""",
        """b.shell("echo no licence >&2; false", name="loud")""",
        """[b.shell(f"echo lacks {c * 3} >&2; false", name=f"each/{c}") for c in "abcdefgh"]""",
    )
    for words in ("| only on stdout", "| no licence", "8 jobs failed like this"):
        assert words in stderr


def test_a_reader_that_leaves_early_does_not_change_the_exit_status(project):
    failing(project, """[b.shell("false") for _ in range(600)]""")
    pipe = 'set -o pipefail; "$@" run x.py --json | true'
    project.cli("-c", pipe, "bash", *BATCHYARD, command=["bash"], status=1)
