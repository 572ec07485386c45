"""Bad input is refused before any job starts, with its place and cause."""

import os
import threading

import pytest

from batchyard import Batch, File, InvalidInput, Temp


def cycle(b):
    b.shell("true", name="a", inputs={"x": "from-b"}, outputs={"o": "from-a"})
    b.shell("true", name="b", inputs={"x": "from-a"}, outputs={"o": "from-b"})


CASES = [
    (cycle, "a cycle, each needing the next: a -> b -> a"),
    (
        lambda b: b.shell("true", inputs={"x": "Data.txt.gz"}),
        'does not exist, and no job makes it; did you mean "data.txt"',
    ),
    (lambda b: b.shell("true", inputs={"x": "*.txt"}), "a pattern is not expanded here"),
    (lambda b: b.shell("true", inputs={"x": "data.txt/"}), "is not a directory"),
    (
        lambda b: b.shell("true", inputs={"x": File("data", suffixes=[".txt", ".i"])}),
        '"data.i" does not exist',
    ),
    (lambda b: b.shell("true", inputs={"x": ""}), "the path is empty"),
    (lambda b: b.shell("true", inputs={"x": 5}), "5 is not a path"),
    (lambda b: b.shell("true", inputs=["data.txt"]), "inputs must be a dict"),
    (lambda b: b.shell("true", inputs={"x": {"data.txt"}}), "a set has no order"),
    (lambda b: b.shell("true", inputs={"x": b.shell("true")}), "name one of its outputs"),
    (lambda b: b.shell("true", files=["nowhere/"]), 'file "nowhere" does not exist'),
    (lambda b: b.shell("true", files=["../up"]), "outside the project"),
    (lambda b: [b.shell("true", name="twin") for _ in "12"], "another job has this name"),
    (
        lambda b: [b.shell("true", outputs={"o": p}) for p in ("o", "./o")],
        "is also an output of job",
    ),
    (lambda b: b.shell("true", inputs={"x": "data.txt"}, outputs={"o": "data.txt"}), "own outputs"),
    (lambda b: b.shell("true", inputs={"x": "theirs/"}, outputs={"o": "theirs/o"}), "own outputs"),
    (
        lambda b: [b.shell("true", outputs={"o": p}) for p in ("d/", "d/e/f")],
        "lies in an output of job",
    ),
    (lambda b: b.shell("true", outputs={"d": "theirs/"}), "whose contents this batch did not make"),
    (lambda b: b.shell("true", outputs={"d": "theirs"}), "is a folder"),
    (lambda b: b.shell("true", outputs={"d": "./"}), "holds the whole project"),
    (lambda b: b.shell("true", outputs={"o": Temp("../x")}), "a Temp takes a plain name"),
    (lambda b: b.shell("true", memory="4 gigs"), "cannot read '4 gigs' as a size"),
    (lambda b: b.shell("true", memory=4000), "add a unit"),
    (lambda b: b.shell("true", time="1:30"), "cannot read '1:30' as a time"),
    (lambda b: b.shell("true", cpu=0), "cpu: must be above 0"),
    (lambda b: b.shell("true", retries=-1), "whole number"),
    (lambda b: b.shell("true", retrys=1), 'did you mean "retries"'),
    (lambda b: b.shell("true", threads=1), 'did you mean "cpu"'),
    (lambda b: b.shell("true", cpu=100_000), "can never fit"),
    (lambda b: b.shell("true", memory="900PiB"), "can never fit"),
    (lambda b: b.shell("true", gpus=64), "can never fit"),
    (lambda b: b.shell("true", on="nowhere"), '"nowhere"'),
    (lambda b: b.shell("true", settings={"grcae": 1}), 'did you mean "grace"'),
    (lambda b: b.shell('cat "$xs"', params={"xs": [1]}), 'write "${xs[@]}"'),
    (lambda b: b.shell("echo \"it's ${xs}\" 'x'", params={"xs": [1]}), 'write "${xs[@]}"'),
    (lambda b: b.shell("true", params={"PATH": "x"}), "the shell's own variables"),
    (lambda b: b.shell("true", params={"a-b": "x"}), "cannot be a variable's name"),
    (lambda b: b.shell("true", params={"x": 1}, outputs={"x": "o"}), "clashes"),
    (lambda b: b.shell("true", params={"x": [1], "x_file": 2}), "clashes"),
    (lambda b: b.shell("true", params={"x": "a\0b"}), "NUL"),
    (lambda b: b.shell("true", params={"x": [[1]]}), "a flat list"),
    (lambda b: b.shell("true", params={"x": b.shell("true")}), "returns no value"),
    (lambda b: b.shell("true", after=[Batch("other").shell("true")]), "this batch's jobs"),
    (lambda b: b.shell("true", name="two\nlines"), "one short line"),
    (lambda b: b.shell(print), "call batch.python"),
    (lambda b: b.shell('cat "$xs_file"', params={"xs": ["a\nb"]}), "has a line break"),
    (lambda b: b.shell("true", inputs={"x": File("f", suffixes=3)}), "suffixes must be a list"),
    (lambda b: b.python("f"), "is not a function"),
    (lambda b: b.python(lambda x: x, params={"y": 1}), "cannot be called so"),
    (lambda b: b.python(lambda x: x), "arguments go after the function, or by name in params"),
    (lambda b: b.python(abs(1)), "pass it without calling it"),
    (lambda b: b.python(id, threading.Lock()), "lock"),
    (lambda b: b.python(lambda x: x, threading.Lock()), 'job "lambda/'),
    (lambda b: b.save("nowhere", "copy"), '"nowhere" does not exist'),
]


@pytest.fixture
def batch(project):
    project.write("data.txt", "")
    project.write("theirs/file", "")
    batch = Batch("bad")
    batch.shell('echo ran >> "$LEDGER"', name="innocent")
    return batch


@pytest.mark.parametrize(("add", "words"), CASES, ids=[words for _, words in CASES])
def test_a_fault_is_refused_with_its_place(project, batch, add, words):
    add(batch)
    with pytest.raises(InvalidInput) as caught:
        batch.run()
    [fault] = caught.value.faults
    assert words in fault
    assert "test_bad_input.py, line " in fault
    assert project.ledger() == []
    assert os.listdir("theirs") == ["file"]


def test_a_list_may_be_named_where_the_shell_does_not_expand_it(batch):
    batch.shell(
        "echo ${xs[0]} ${#xs[@]} | awk '{print $xs}' # not $xs\n: \\$xs", params={"xs": [1]}
    )
    assert batch.run().ok


def test_a_misspelt_output_is_refused_where_it_is_asked_for(batch):
    with pytest.raises(KeyError, match='did you mean "bam"'):
        batch.shell("true", outputs={"bam": "a.bam"})["bma"]
    with pytest.raises(KeyError, match='no output "out"; it has "bam"'):
        batch.shell("true", outputs={"bam": "b.bam"})["out"]


@pytest.mark.slow
def test_a_result_before_the_run_says_the_next_step_with_no_traceback(project):
    code = "import batchyard; batchyard.Batch('b').shell('true', name='a').result()"
    assert project.python("-c", code, status=1).stderr == (
        'batchyard: job "a" has not run, so its results are not there yet; call run() first\n'
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("read_sheet('absent.csv')", "absent.csv: no such file"),
        ("Executor(mem='1G')", 'Executor: there is no option "mem"'),
        ("Executor(on='nowhere')", 'there is no target "nowhere"'),
    ],
)
def test_a_fault_outside_a_batch_has_no_traceback_either(project, call, words):
    stderr = project.python("-c", f"import batchyard; batchyard.{call}", status=2).stderr
    assert stderr.startswith(f"batchyard: {words}")


def test_a_misspelt_group_in_a_pattern_suggests_the_group(batch):
    batch.shell("true", name="words/a")
    with pytest.raises(InvalidInput, match='did you mean "words"'):
        batch.run(only=["word"])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["python", "cli"])
def test_all_faults_come_at_once_with_no_traceback(project, how):
    project.write(
        "x.py",
        """\
        from batchyard import Batch
        batch = Batch("bad", memroy="1G")
        batch.shell("true", name="a", time="soon")
        batch.shell("true", name="a", inputs={"x": "absent"}, cpu=100000)
        batch.run()
    """,
    )
    result = (
        project.python("x.py", status=2)
        if how == "python"
        else project.cli("run", "x.py", status=2)
    )
    assert "5 faults" in result.stderr
    assert 'x.py, line 3: job "a": time: cannot read' in result.stderr
    assert "Traceback" not in result.stderr
