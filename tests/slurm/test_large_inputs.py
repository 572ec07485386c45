"""On Slurm, large files are read on the nodes, and never by the driver."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from batchyard import Batch
from batchyard.driver.reuse.late import WORTH_A_JOB
from batchyard.runtime.base import files
from batchyard.storage.remembered import Remembered
from support import ENDLESS, Project, ran, sparse, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm-running")]

COPY = 'head -c 3 "$i" > "$o"; echo x >> "$LEDGER"'
GROW = f'dd of="$o" bs=1 count=0 seek={WORTH_A_JOB} 2> /dev/null'


@pytest.mark.parametrize("has_workers", [False, True])
def test_new_touched_and_changed_files_are_read_on_the_nodes(
    site, project, driver_reads, has_workers
):
    def run(text=""):
        batch = Batch("large", memory="200MiB", cpu=2)
        for name in "abc":
            script = f"{COPY}; {GROW}{text}"
            batch.shell(script, name=name, inputs={"i": "x", "d": "d/"}, outputs={"o": name})
        return ran(batch.run())

    site.configure(*["workers = 1", "worker_cpu = 6", 'worker_memory = "1000MiB"'] * has_workers)
    sparse("x", "one", WORTH_A_JOB)
    sparse(os.fsdecode(b"d/caf\xe9"), "")
    sparse("d/y", "", WORTH_A_JOB)
    assert (run(), run()) == (set("abc"), set())
    before = len(site.calls("sbatch"))
    for path in ("x", "d/y", "a"):
        os.utime(path)
    assert run() == set()
    calls = site.calls("sbatch")[before:]
    assert calls and all(has_workers or "--cpus-per-task=1 --mem=200M" in call for call in calls)
    assert not any("--array=0-2" in call for call in calls)
    sparse("x", "two", WORTH_A_JOB)
    assert run() == set("abc")
    os.utime("b")
    assert run("; true") == set("abc")
    assert (project.read("b")[:3], driver_reads) == ("two", [])
    assert not list(Path().glob("*.kept-*"))


def test_an_adopted_job_s_large_files_are_not_read_by_the_driver(site, project, driver_reads):
    sparse("x", "one")
    script = f"{COPY}; {GROW}; {Project.WAIT}"
    paths = {"inputs": {"i": "x"}, "outputs": {"o": "o"}}
    program = f"import batchyard; b = batchyard.Batch('b'); b.shell({script!r}, **{paths}); b.run()"
    driver = project.start("-c", program, command=[sys.executable])
    project.wait_for_ledger(1)
    driver.kill()
    driver.wait()
    project.open_gate()
    (batch := Batch("b")).shell(script, **paths)
    batch.run()
    assert (project.read("o")[:3], project.ledger(), driver_reads) == ("one", ["x"], [])


def test_a_job_s_result_outlasts_an_allocation_that_ends_during_the_hashing(site, project):
    sparse("x", "one", ENDLESS)
    job = {"inputs": {"i": "x"}, "outputs": {"o": "o"}, "run": COPY}
    project.write("b.yaml", json.dumps({"jobs": {"copy": job}}))
    driver = project.start("run", "b.yaml", "--verbose")
    steps = Path(".batchyard").rglob
    wait_for(lambda: any("the hashing goes on" in path.read_text() for path in steps("steps")))
    Remembered("").keep(os.path.abspath("x"), files.stamp_of(os.stat("x")), "0" * 64, 0)
    site.slurm.run("scancel", "--me", "--full", "--signal=TERM")
    project.finish(driver)
    assert (project.read("o"), project.ledger()) == ("one", ["x"])


def test_hashing_that_would_outlast_a_job_s_time_gets_an_allocation_of_its_own(site, project):
    sparse("x", "one", ENDLESS)
    job = {"inputs": {"i": "x"}, "outputs": {"o": "o"}, "run": COPY, "time": "1m"}
    project.write("b.yaml", json.dumps({"jobs": {"copy": job}}))
    driver = project.start("run", "b.yaml")
    wait_for(lambda: site.queue("%T") == ["RUNNING"])
    driver.send_signal(signal.SIGINT)
    project.finish(driver, 130)
    [call] = site.calls("sbatch")
    assert "--time" not in call and not project.ledger()
    wait_for(lambda: not site.queue())
