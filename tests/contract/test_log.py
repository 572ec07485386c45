"""The log of `--verbose` tells a job's whole story on every back end, and no secret."""

import re

import pytest

pytestmark = pytest.mark.slow


def test_the_log_has_each_transition_and_each_step(site):
    site.write("b.yaml", "jobs: {a: {outputs: {o: o}, env: {TOKEN: hunter2}, run: 'touch \"$o\"'}}")
    log = site.cli("run", "b.yaml", "--verbose").stderr
    phases = re.findall(r'job "a": \w+ -> (\w+), as \w', log)
    assert phases[1:] == ["ready", "submitted", "publishing", "succeeded"]
    steps = re.findall(r"on its machine: +[\d.]+s ok: (\w+)$", log, re.MULTILINE)
    assert [step.replace("Supervised", "") for step in steps].count("Run") == 1
    assert steps[0] == "TakeFolders" and steps[-1] == "done"
    [beside] = site.folder.glob(".batchyard/b/work/attempts/*/*/*/steps")
    assert "Collect" in beside.read_text()
    assert "hunter2" not in log
