"""`status`, `logs`, `why` and `debug` work on every back end, with or without a driver."""

import json

import pytest

from batchyard import Batch
from support import Project
from terminal import Terminal

pytestmark = pytest.mark.slow

SCRIPT = f'echo on >> "$LEDGER"; cat "$text"; {Project.WAIT}; echo "$word" >&2; exit 3'
FAILING = f"""
from batchyard import Batch, Temp
batch = Batch("b")
made = batch.shell('cat "$x" > "$t"', name="maker", inputs={{"x": "in"}}, outputs={{"t": Temp("t")}})
job = batch.shell({SCRIPT!r}, name="job", inputs={{"text": made["t"]}}, params={{"word": "last"}})
batch.shell("true", name="child", after=[job])
batch.run()
"""


@pytest.fixture
def site_with_engine(site, request, monkeypatch):
    """A cloud's jobs have an image, which `debug` must pull from loopback and nowhere else."""
    settings = site / "batchyard.toml"
    if settings.exists() and 'backend = "slurm"' not in settings.read_text():
        for name, text in request.getfixturevalue("stock_containers").env.items():
            monkeypatch.setenv(name, text)
    return site


def test_a_job_is_followed_explained_and_debugged_while_its_driver_comes_and_goes(
    site_with_engine, request
):
    site = site_with_engine
    site.write("in", "first\n")
    site.write("x.py", FAILING)
    driver = site.start("run", "x.py")
    site.wait_for_ledger(1)
    follower = site.start("logs", "--follow", "job")
    assert follower.stdout.readline() == "first\n"
    assert site.jobs("status", "child")["child"]["waits_for"] == ["job"]
    driver.kill()
    driver.wait()
    assert site.cli("logs", "job").stdout == "first\n"
    watcher = site.start("status", "--watch", "--json", "job")
    site.open_gate()
    assert site.finish(follower).stdout == "last\n"
    [job] = json.loads(site.finish(watcher).stdout)["jobs"]
    assert job["exit_code"] == 3
    assert bool(job["provider_id"]) == ("local" not in request.node.callspec.id)
    assert site.cli("logs", "job", "--stderr").stdout == "last\n"
    assert "it failed: exit code 3" in site.cli("why", "job").stdout
    with Terminal("debug", "job") as terminal:
        terminal.expect("(debug) $ ")
        assert terminal.ask('cat "$text"; echo "$word"') == "first\nlast\n"
        assert terminal.finish("exit") == 0
    site.cli("run", "x.py", status=1)
    assert site.cli("logs", "job", "--attempt", "1").stdout == "first\nlast\n"
    assert '"job" failed: exit code 3' in site.cli("why", "child").stdout


@pytest.mark.xdist_group("aws")
@pytest.mark.parametrize("site", ["aws_target"], indirect=True)
def test_a_call_that_failed_in_a_cloud_opens_in_pdb(site_with_engine):
    def work(n):
        return 1 / n

    batch = Batch("b", **site_with_engine.equipped)
    batch.python(work, 0, name="job")
    batch.run(check=False, quiet=True)
    with Terminal("debug", "job") as terminal:
        assert "-> return 1 / n" in terminal.expect("(Pdb) ")
        assert "ZeroDivisionError" in terminal.ask("continue", "(Pdb) ")
        assert terminal.finish("quit") == 1
