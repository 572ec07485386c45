"""Cleaning, on every back end."""

import json

import pytest

from batchyard import Batch, Temp
from support import ran

pytestmark = pytest.mark.slow


def test_cleaning_frees_the_workdir_and_a_temp_is_made_again_only_when_needed(site):
    def run(ending=""):
        batch = Batch("cleaned")
        made = batch.shell('echo said; echo a > "$d/a"', name="make", outputs={"d": Temp("d/")})
        inputs, outputs = {"a": made["d"] / "a"}, {"out": "out"}
        batch.shell('cat "$a" > "$out"' + ending, name="use", inputs=inputs, outputs=outputs)
        large = batch.python(bytes, 300_000, name="large")
        return ran(batch.run()), len(large.result())

    def removed():
        [batch] = json.loads(site.cli("clean", "--yes", "--json").stdout)["batches"]
        return {row["kind"]: row["bytes"] for row in batch["removed"]}

    run()
    assert removed()["temps"] == 2
    assert removed() == {}
    assert run() == (set(), 300_000)
    assert site.cli("logs", "make").stdout == "said\n"
    assert run("; true") == ({"make", "use"}, 300_000)
    assert site.read("out") == "a\n"
