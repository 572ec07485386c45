"""A Python job's arguments are shown wherever the job is."""

import dataclasses
import io
import json
from collections import namedtuple
from functools import partial
from pathlib import Path

import pytest

from batchyard import Batch, BatchFailed
from support import wait_for


@dataclasses.dataclass
class Config:
    depth: int
    key: str = dataclasses.field(repr=False, default="s3cret")


class Unshowable:
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.9, "0.9"),
        (float("nan"), "nan"),
        ("it's", '"it\'s"'),
        ("\x1b[2J\udc80", r"'\x1b[2J\udc80'"),
        ("a" * 999, "'" + "a" * 27 + "..." + "a" * 27 + "'"),
        (10**5000, "<int>"),
        (Path("a/b"), "'a/b'"),
        ({"layers": [1, [2, [3]]], "token": "abc"}, "{'layers': [1, [...]], 'token': <hidden>}"),
        (Config(3), "Config(depth=3)"),
        (Unshowable(), "<Unshowable>"),
        (object(), "<object>"),
    ],
    ids=lambda value: "",
)
def test_a_value_is_shown_as_short_text(project, value, text):
    arguments = Batch("b").python(lambda x: x, value).arguments
    assert arguments == f"lambda(x={text})"


def test_arguments_are_shown_as_they_were_when_the_job_was_added(project):
    layers = [1]
    job = Batch("b").python(partial(max, layers, key=sum), [0])
    layers.append(2)
    assert job.arguments == "max([1], [0], key=<built-in function sum>)"


@pytest.mark.slow
def test_failures_status_why_and_the_report_show_the_arguments(project):
    def train(lr, depth):
        raise ValueError("diverged")

    batch = Batch("b")
    job = batch.python(train, 0.9, params={"depth": 3})
    batch.python(lambda score, note: 0, job, "<b>", name="reader")
    with pytest.raises(BatchFailed, match=r"it was train\(lr=0.9, depth=3\)"):
        batch.run(quiet=True)
    assert job.arguments in project.cli("status").stdout
    assert job.arguments in project.cli("why", job.name).stdout
    skipped = json.loads(project.cli("why", "reader", "--json").stdout)["arguments"]
    assert skipped == f"""lambda(score=<result of "{job.name}">, note='<b>')"""
    page = project.cli("report", "-o", "-").stdout
    assert page.count(job.arguments) == 2 and "note='<b>'" not in page


@pytest.mark.slow
def test_a_failure_is_summed_up_by_the_first_words_of_its_exception(project, capfd):
    def train():
        error = ValueError("\nAll the 2 fits failed.\nBelow are more details.")
        error.add_note("while fitting fold 1")
        raise error

    batch = Batch("sweep")
    batch.python(train, name="train", retries=1)
    batch.run(check=False)
    told = capfd.readouterr().err
    cause = "raised ValueError: All the 2 fits failed.\n"
    assert f'trying "train" again: {cause}' in told and f"after 2 attempts: {cause}" in told
    assert told.count("Below are more details.") == told.count("while fitting fold 1") == 1


@pytest.mark.slow
def test_the_start_of_a_jobs_name_is_completed_in_the_error(project):
    batch = Batch("b")
    job = batch.python(pow, 2, 3)
    batch.run()
    told = project.cli("logs", job.name[:7], status=2).stderr
    assert f'did you mean "{job.name}"?' in told


def test_the_first_lines_of_a_dry_run_show_the_arguments(project, capsys, monkeypatch):
    monkeypatch.setattr("batchyard.ui.summaries._MOST_CALLS", 2)
    batch = Batch("b")
    names = [batch.python(lambda lr: 0, lr).name for lr in (0.5, 0.25, 0.125)]
    batch.run(dry_run=True)
    assert [line.partition(": ")[0] for line in capsys.readouterr().err.splitlines()[:3]] == [
        f"would run {names[0]} as lambda(lr=0.5)",
        f"would run {names[1]} as lambda(lr=0.25)",
        f"would run {names[2]}",
    ]


@pytest.mark.slow
def test_the_early_notice_of_a_failure_shows_the_arguments(project, monkeypatch):
    monkeypatch.setattr("batchyard.ui.display._FAILURE_NOTICE_AFTER", 0)
    monkeypatch.setattr("sys.stderr", told := io.StringIO())
    batch = Batch("b", cpu=0.5)
    job = batch.python(lambda lr: 1 / lr, 0)
    batch.shell('until [ -e "$GATES/end" ]; do sleep 0.05; done')
    with batch.start(check=False):
        wait_for(lambda: "other jobs go on" in told.getvalue())
        project.open_gate("end")
    assert f'job "{job.name}" as lambda(lr=0) failed: raised ZeroDivisionError' in told.getvalue()


def columns_of(*values):
    batch = Batch("b")
    for value in values:
        batch.python(lambda c: 0, value)
    return [
        {name.removeprefix("arguments."): cell for name, cell in row.items() if "." in name}
        for row in batch.run(dry_run=True, quiet=True).table()
    ]


def test_each_field_of_a_config_is_a_column(project):
    point = namedtuple("point", "lr token")
    rows = columns_of(Config(3), point(0.5, "abc"), {"net": {"sizes": [1], "act": "relu"}}, {1: 2})
    assert rows[0] == {"c": "Config(depth=3)", "c.depth": 3}
    assert (rows[1]["c.lr"], rows[1]["c.token"]) == (0.5, "<hidden>")
    assert (rows[2]["c.net.sizes"], rows[2]["c.net.act"]) == ("[1]", "relu")
    assert rows[3] == {"c": "{1: 2}"}


def test_a_dict_of_data_is_one_column(project):
    (large,) = columns_of({f"k{n}": n for n in range(101)})
    varied = columns_of(*({f"k{job}-{n}": n for n in range(70)} for job in range(3)))
    assert [list(row) for row in (large, *varied)] == [["c"]] * 4
