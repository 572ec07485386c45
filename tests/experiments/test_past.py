"""`batchyard.load`, the table, and `batchyard results`."""

import csv
import io
import json
import sys

import pandas
import pytest

from batchyard import Batch, BatchyardError, InvalidInput, JobFailed, load
from support import wait_for

pytestmark = pytest.mark.slow


def sweep(rates, **choices):
    def train(lr, time=0):
        print("rate", lr)
        return 1 / lr

    batch = Batch("sweep", isolate=False, allow_failure=True)
    for number, lr in enumerate(rates):
        batch.task(train).options(name=f"train/{number}")(lr, time=3)
    outputs = {"one": "a.txt", "parts": {7: "b.txt"}}
    batch.shell('echo a | tee "$one" "${parts[@]}"', name="files", outputs=outputs)
    return batch.run(quiet=True, **choices)


def test_a_loaded_batch_follows_later_runs(project):
    sweep([4, 0])
    past = load("sweep")
    assert (past["train/0"].result(), past["train/1"].state) == (0.25, "failed")
    sweep([2, 1])
    assert (past["train/0"].result(), past["train/1"].result()) == (0.5, 1)


def test_a_batch_is_read_without_its_script(project, monkeypatch):
    sweep([4, 4])
    run = sweep([2, 0])
    monkeypatch.chdir("/")
    before = {path: path.stat().st_mtime_ns for path in project.folder.rglob("*")}
    past = load("sweep", project.folder)
    job = past["train/0"]
    assert (job.result(), job.arguments, job.log()) == (0.5, "train(lr=2, time=3)", "rate 2\n")
    assert past["fil*"].outputs == {"one": project / "a.txt", "parts": {7: project / "b.txt"}}
    assert past.table() == run.table()
    frame = pandas.DataFrame(past.table("train"))
    assert list(frame["arguments.lr"]) == [2, 0] and list(frame.state) == ["succeeded", "failed"]
    assert list(frame.result.isna()) == list(frame.time.isna()) == [False, True]
    with pytest.raises(JobFailed, match="ZeroDivisionError"):
        past["train/1"].result()
    with pytest.raises(KeyError, match='did you mean "train/0"'):
        past["trian/0"]
    with pytest.raises(KeyError, match="matches 2 jobs"):
        past["train"]
    with pytest.raises(KeyError, match='no output "on"; did you mean "one"'):
        past["files"]["on"]
    with pytest.raises(InvalidInput, match=r'no batch "swep".*did you mean "sweep"'):
        load("swep", project.folder)
    assert before == {path: path.stat().st_mtime_ns for path in project.folder.rglob("*")}


def test_the_table_keeps_what_only_left_out_and_drops_what_the_batch_lost(project):
    sweep([1, 2, 4])
    sweep([1, 2])
    sweep([1, 5], only="train/1")
    past = load("sweep")
    assert [row["result"] for row in past.table("train")] == [1, 0.2]
    assert [row["arguments.lr"] for row in past.table("train", earlier=True)] == [4, 1, 5]
    assert past["train/2"].result() == 0.25


def test_an_accepted_call_has_outputs_and_no_result(project):
    project.write("model.txt", "by hand")
    batch = Batch("b")
    with batch.start(accept="fit", quiet=True):
        batch.task(lambda out: 1).options(name="fit", outputs={"out": "model.txt"})()
    job = load("b")["fit"]
    assert job["out"].read_text() == "by hand"
    with pytest.raises(BatchyardError, match="was accepted"):
        job.result()


HELD = """
    import os, sys, time
    from batchyard import Batch

    def train(lr):
        open(os.environ["LEDGER"], "a").write("began\\n")
        while lr > 1 and not os.path.exists(os.environ["GATES"] + "/open"):
            time.sleep(0.02)
        return lr

    batch = Batch("b")
    with batch.start():
        batch.task(train).options(name="t")(int(sys.argv[1]))
"""


def test_a_job_is_read_beside_its_driver_and_after_that_was_killed(project):
    project.write("main.py", HELD)
    project.python("main.py", "1")
    process = project.start("main.py", "2", command=[sys.executable])
    project.wait_for_ledger(2)
    past = load("b")
    with pytest.raises(BatchyardError, match='"t" has not finished'):
        past["t"].result()
    assert [(row["arguments.lr"], row["result"]) for row in past.table()] == [(2, None)]
    process.kill()
    process.wait()
    project.open_gate()
    wait_for(lambda: past["t"].state == "succeeded")
    assert past["t"].result() == 2


VALUES = """
    import enum, numpy, pandas, shapes
    from batchyard import Batch

    class Own: ...
    Kind = enum.Enum("Kind", "a")

    def same(value):
        return value

    batch = Batch("b", isolate=False)
    values = {
        "=name": "=1+1",
        "split": " @a;-b\\x1b[2J",
        "number": -1.5,
        "numpy": {"loss": numpy.float32(0.5), "n": numpy.int64(-3), "all": numpy.ones(2)},
        "nan": float("-inf"),
        "class": [shapes.Box(), Own(), Kind.a, pandas.DataFrame({"a": [1]}), 1],
    }
    for name, value in values.items():
        batch.task(same).options(name=name)(value)
    batch.run()
"""


def test_results_prints_plain_values_without_their_code_and_without_formulas(project):
    project.write("main.py", VALUES)
    project.write("shapes.py", "class Box: ...")
    project.python("main.py")
    project.write("shapes.py", "open('imported', 'w')")
    assert {name: job["result"] for name, job in project.jobs("results").items()} == {
        "=name": "=1+1",
        "split": " @a;-b\x1b[2J",
        "number": -1.5,
        "numpy": {"loss": 0.5, "n": -3, "all": "<ndarray>"},
        "nan": "-inf",
        "class": ["<Box>", "<Own>", "<Kind>", "<DataFrame>", 1],
    }
    rows = list(csv.DictReader(io.StringIO(project.cli("results", "--csv").stdout)))
    assert [row["result"] for row in rows[:3]] == ["'=1+1", r"' @a;'-b\x1b[2J", "-1.5"]
    assert (rows[0]["name"], rows[0]["arguments.value"]) == ("'=name", "'=1+1")
    assert json.loads(rows[3]["result"])["loss"] == 0.5
    assert "same(value=-1.5)  -1.5" in project.cli("results", "number").stdout
    assert 'did you mean "number"' in project.cli("results", "numbr", status=2).stderr
    assert not (project / "imported").exists()
    told = project.python("-c", "import batchyard; batchyard.load('b')['class'].result()", status=1)
    assert 'result of job "class" cannot be loaded' in told.stderr and "Box" in told.stderr
    assert "Traceback" not in told.stderr


def test_results_lines_up_long_values_and_has_a_column_for_each_field(project):
    batch = Batch("b", isolate=False)
    for text in ("a", "long\n" * 30):
        batch.python(lambda c, d: d, {"lr": 0.5, "note": text}, text)
    batch.run(quiet=True)
    head, short, long = project.cli("results").stdout.splitlines()
    assert short.index("  a  ") + 2 == long.index("  long") + 2 == head.index("result")
    assert short.rindex("  ") == long.rindex("  ") == head.rindex("  ")
    assert [row["arguments.c.lr"] for row in load("b").table()] == [0.5, 0.5]
