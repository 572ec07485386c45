"""A Python job's arguments are shown wherever the job is."""

import dataclasses
import json
from functools import partial
from pathlib import Path

import pytest

from batchyard import Batch, BatchFailed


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
