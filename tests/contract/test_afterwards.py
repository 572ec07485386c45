"""Cleaning and reporting, on every back end."""

import json
import re
from pathlib import Path

import pytest

from batchyard import Batch, Temp, load
from support import ran

pytestmark = pytest.mark.slow


def test_a_run_is_reported_and_cleaned_and_a_temp_is_made_again_only_when_needed(site):
    def run(ending=""):
        batch = Batch("cleaned")
        made = batch.shell('echo said; echo a > "$d/a"', name="make", outputs={"d": Temp("d/")})
        inputs, outputs = {"a": made["d"] / "a"}, {"out": "out"}
        batch.shell('cat "$a" > "$out"' + ending, name="use", inputs=inputs, outputs=outputs)
        large = batch.python(bytes, 300_000, name="large", **site.equipped)
        return ran(batch.run()), len(large.result())

    def removed():
        [batch] = json.loads(site.cli("clean", "--yes", "--json").stdout)["batches"]
        return {row["kind"]: row["bytes"] for row in batch["removed"]}

    run()
    html = site.cli("report", "-o", "-").stdout
    attempts = json.loads(re.search('id="data">(.*?)</script>', html)[1])["attempts"]
    assert len(attempts["job"]) == 3 and None not in attempts["queued"] + attempts["ran"]
    settings = "".join(map(Path.read_text, site.folder.glob("*.toml")))
    if "google-batch" in settings and not site.cloud_workers:
        # A script on the machine itself is not measured. Its supervisor's figures are not its own.
        assert attempts["peak"].count(None) == attempts["cpu"].count(None) == 2
    assert "The longest chain" in html and "Would have fitted" in html
    assert removed()["temps"] == 2
    assert removed() == {}
    assert run() == (set(), 300_000)
    assert site.cli("logs", "make").stdout == "said\n"
    assert run("; true") == ({"make", "use"}, 300_000)
    assert site.read("out") == "a\n"


def test_a_started_batch_takes_jobs_as_results_come_and_is_read_afterwards(site):
    batch = Batch("started", **site.equipped)
    with batch.start() as run:
        first = batch.task(dict)(rate=2, padding=bytes(100_000))
        assert next(run.as_completed()).result()["rate"] == 2
        batch.task(pow)(first.value["rate"], 3)
    assert [row["result"] for row in load("started").table("pow")] == [8]


def test_a_result_comes_back_from_the_store_for_a_reader_on_the_target(site):
    def run(name, is_read):
        batch = Batch(name)
        outputs = {"d": Temp("d/")}
        made = batch.shell('echo said; echo a > "$d/a"', name="make", outputs=outputs, store=True)
        if is_read:
            inputs = {"a": made["d"] / "a"}
            batch.shell('cat "$a" > "$out"', name="use", inputs=inputs, outputs={"out": "out"})
        return ran(batch.run())

    assert (run("first", False), run("second", True)) == ({"make"}, {"use"})
    assert site.read("out") == "a\n"
    assert site.cli("logs", "make", "-b", "second").stdout == "said\n"
