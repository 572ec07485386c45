"""A `Batch` that lives on after a slip, as it does in a notebook."""

import json
import time
import warnings

import pytest

from batchyard import Batch, BatchyardError, InvalidInput

pytestmark = pytest.mark.usefixtures("project")

NOTEBOOK = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.showtraceback = lambda *args, **options: print("raised", sys.exception())
for cell in ["from batchyard import Batch; b = Batch('nb')", *json.loads(sys.argv[1])]:
    shell.run_cell(cell, store_history=True)
"""


def notebook(project, *cells):
    project.write("notebook.py", NOTEBOOK)
    env = {"IPYTHONDIR": str(project / "ipython")}
    return project.python("notebook.py", json.dumps(cells), env=env).stdout.splitlines()


@pytest.mark.parametrize(
    "slip",
    [{"lr": 3}, {"inputs": {"key": "absent"}}, {"cpu": 100_000}, {"name": "same", "lr": 3}],
    ids=str,
)
def test_a_fault_that_was_raised_does_not_stop_later_jobs(slip):
    batch = Batch("slip")
    before = batch.python(abs, -2)
    batch.python(max, 1, 2, **slip)
    for _ in range(2):
        with pytest.raises(InvalidInput):
            batch.run()
    mended = batch.python(max, 1, 2, name=slip.get("name"))
    assert batch.run().jobs == [before, mended]
    assert (before.result(), mended.result()) == (2, 2)
    assert "#" not in mended.name


def test_what_needs_a_refused_job_is_left_out_until_the_fault_is_mended(project, capsys):
    project.write("middle.txt", "stale")
    batch = Batch("chain")
    copy = 'cat "$a" > "$b"'
    batch.shell(copy, inputs={"a": "first.txt"}, outputs={"b": "middle.txt"})
    last = batch.shell(copy, inputs={"a": "middle.txt"}, outputs={"b": "last.txt"})
    with pytest.raises(InvalidInput, match=r"first\.txt"):
        batch.run()
    other = batch.shell("true")
    assert batch.run(quiet=True).jobs == [other]
    assert "leaving out 2 jobs" in capsys.readouterr().err
    with pytest.raises(BatchyardError, match="was left out"):
        last.result()
    project.write("first.txt", "fresh")
    batch.run()
    assert project.read("last.txt") == "fresh"


def test_jobs_whose_large_value_was_changed_never_run():
    batch, table = Batch("large"), list(range(100_000))
    small, spoilt = batch.python(abs, -1), batch.python(sum, table)
    table[0] = 5
    with pytest.raises(InvalidInput, match="was changed"):
        batch.run()
    mended = batch.python(sum, table)
    batch.run()
    assert (small.result(), spoilt.state, mended.result()) == (1, "waiting", sum(table))


def test_a_fault_in_the_batchs_own_options_stays():
    batch = Batch("defaults", memroy="1G")
    for _ in range(2):
        batch.shell("true")
        with pytest.raises(InvalidInput, match="memroy"):
            batch.run()


def test_two_jobs_with_one_name_are_a_fault_in_a_script():
    batch = Batch("twins")
    batch.shell("true", name="a")
    batch.run()
    batch.shell("true", name="a")
    with pytest.raises(InvalidInput, match="another job has this name"):
        batch.run()


@pytest.mark.slow
def test_running_a_cell_again_replaces_its_named_jobs(project):
    define = "a = b.python(abs, {}, name='a'); s = b.shell('echo {} > $o', outputs={{'o': 'o'}})"
    run = "r = b.run(); print(a.result(), c.result(), open('o').read().strip(), len(r.jobs))"
    printed = notebook(
        project,
        define.format(-1, "one"),
        "c = b.python(pow, a, 2, name='c')",
        run,
        define.format(-3, "two"),
        "a.result()",
        run,
    )
    assert (printed[0], printed[2]) == ("1 1 one 3", "3 9 two 3")
    assert 'job "a" has not run' in printed[1]


@pytest.mark.slow
def test_a_fault_names_its_cell_and_is_raised_once(project):
    printed = notebook(
        project,
        "j = b.python(abs, -1)\nb.python(abs, -2, lr=1);",
        "b.run();",
        "b.run(); print(j.result())",
        "b.shell('true', name='x')\nb.shell('true', name='x');",
        "b.run();",
        "b.shell('true', name='x')\nb.shell('true', name='y');",
        "print([job.name for job in b.run().jobs][1:])",
    )
    assert printed[3] == "['x', 'y']"
    assert printed[0].startswith("raised cell In[2], line 2: job ")
    assert printed[1] == "1"
    assert printed[2].endswith("another job has this name (cell In[5], line 1)")


def test_a_keyword_for_the_function_gets_a_hint():
    batch = Batch("hints")
    batch.python(lambda lr=1: lr, lr=0.1)
    batch.python(lambda timer=1: timer, timer=2)
    batch.python(lambda: 0, memroy="1G")
    with pytest.raises(InvalidInput) as caught:
        batch.run()
    first, second, third = caught.value.faults
    assert first.endswith('write params={"lr": ...}')
    assert second.endswith('write params={"timer": ...}')
    assert third.endswith('did you mean "memory"?')


def test_an_option_that_is_also_a_parameter_is_warned_of():
    def simulate(steps, time=1.0):
        return time

    batch = Batch("shadow")
    with pytest.warns(UserWarning, match='"time" is taken as an option.*params') as caught:
        batch.python(simulate, 3, time=10)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        batch.python(simulate, 3, 2.0, time=10)
        batch.python(simulate, 3, params={"time": 2.0}, time=10)
        batch.python(time.sleep, 0, time=10)
