"""`why`: what was recorded of each decision."""

import json
from dataclasses import dataclass

import pytest

from batchyard import Batch, Temp
from inspecting.commands import printed


def why(job):
    return json.loads(printed("why", job, "--json"))


def causes(job):
    return {each["cause"]: each["made_by"] for each in why(job)["causes"]}


def test_it_names_every_input_and_param_that_changed_and_who_made_it(project):
    def run(word):
        batch = Batch("b")
        made = batch.shell(
            'echo "$w" > "$t"', name="maker", params={"w": word}, outputs={"t": Temp("t.txt")}
        )
        params = {f"p{n}": word for n in range(5)} | {"same": 1}
        batch.shell("true", name="user", inputs={"t": made["t"], "f": "f"}, params=params)
        batch.run(quiet=True)

    project.write("f", "")
    run("one")
    assert causes("user") == {"it has not succeeded before": []}
    run("two")
    changed = {f'param "p{n}" changed': [] for n in range(5)}
    assert causes("user") == changed | {'input "t.txt" changed': ["maker"]}
    assert 'input "t.txt" changed (from "maker")' in printed("why", "user")
    # It is a record: what happens to files afterwards does not alter it.
    project.write("f", "edited")
    assert 'input "f" changed' not in causes("user")


@pytest.mark.slow
def test_an_earlier_result_does_not_pass_for_that_of_the_last_run(project):
    def run(script, path):
        batch = Batch("b")
        batch.shell(script, name="job", outputs={"o": path})
        batch.run(quiet=True, check=False)

    run('touch "$o"', "old")
    run('touch "$o"', "new")
    assert "an earlier result was made" in printed("why", "old")
    assert "earlier result" not in printed("why", "new")
    run("false", "new")
    assert "an earlier result was made" in printed("why", "job")


def test_a_reused_job_says_what_was_compared_and_which_run_did_the_work(project):
    def run(script, **how):
        batch = Batch("b")
        batch.shell(script, name="job", params={"n": 1}, outputs={"o": "o"})
        batch.run(quiet=True, check=False, **how)

    run('echo good; : > "$o"')
    (project / "o").unlink()
    run('echo good; : > "$o"')
    run("echo bad; exit 3")
    assert "it failed: exit code 3\n  it ran because script changed" in printed("why", "job")
    run('echo good; : > "$o"')
    told = why("job")
    assert (told["state"], told["run"], told["ran_in"]) == ("reused", 4, 2)
    assert set(told["unchanged"]) == {"script", 'param "n"', "list of outputs"}
    assert causes("job") == {'output "o" is missing': []}
    assert [(a["attempt"], a["state"], a["exit_code"]) for a in told["history"]] == [
        (1, "succeeded", 0),
        (2, "succeeded", 0),
        (3, "failed", 3),
    ]
    assert printed("logs", "job") == "good\n"
    assert printed("logs", "job", "--attempt", "3") == "bad\n"
    run('echo good; : > "$o"', force=["job"])
    assert causes("job") == {"it was forced": []}


@dataclass
class Shape:
    sides: int


@pytest.mark.slow
@pytest.mark.parametrize("fixed", [1, Shape(3)], ids=["plain", "objects"])
def test_it_names_the_argument_or_result_of_a_call_that_changed(project, fixed):
    def run(second, k, source):
        batch = Batch("b")
        parent = batch.python(abs, source, name="parent")
        batch.python(lambda *a, **k: 0, fixed, second, name="job", params={"k": k, "l": fixed})
        batch.python(abs, parent, name="child")
        batch.run(quiet=True)

    run(1, 1, 1)
    run(2, 1, 2)
    assert causes("job") == {"argument 2 changed": []}
    assert causes("child") == {'the result of "parent" changed': ["parent"]}
    run(2, [5], 2)
    assert causes("job") == {'param "k" changed': []}


@pytest.mark.slow
def test_it_names_the_helper_that_changed(project):
    project.write("helpers.py", "def used(): return 1\ndef other(): return 1\nLIMIT = 1\n")
    project.write(
        "x.py",
        """
        import batchyard, helpers
        def work(): return helpers.used() + helpers.LIMIT
        batch = batchyard.Batch("b")
        batch.python(work, name="job")
        batch.run()
        """,
    )
    project.cli("run", "x.py")
    project.edit("helpers.py", "return 1", "return 22")
    project.cli("run", "x.py")
    [cause] = causes("job")
    assert cause.endswith("helpers.used changed")


@pytest.mark.slow
def test_a_skipped_job_leads_to_the_failure_far_above_it(project):
    def fail():
        raise ValueError("wipe\x1b[2J")

    batch = Batch("b")
    layer = [batch.python(fail, name="root")]
    for depth in range(40):
        layer = [batch.shell("true", name=f"d{depth}/{n}", after=layer) for n in range(2)]
    batch.run(quiet=True, check=False)
    assert why("d39/0")["skipped_for"] == ["root"]
    text = printed("why", "d39/0")
    assert '"d38/0" was skipped' in text
    assert '"root" failed: raised ValueError: wipe\\x1b[2J' in text
    assert "\x1b" not in printed("status")
