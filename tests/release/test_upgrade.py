"""An environment is upgraded in place while attempts of each release run, or wait in Slurm's queue.

`source/` has each release's package, from `git archive COMMIT:src batchyard | xz`.
"""

import contextlib
import shutil
import tarfile
from pathlib import Path

import pytest

from support import REPOSITORY, Project, wait_for
from testbeds.slurm import Slurm

pytestmark = pytest.mark.slow
RELEASES = sorted(Path(__file__).with_name("source").iterdir())

BATCH = f"""
import os, time
from batchyard import Batch

def write(out):
    out.write_text("first\\n")
    with open(os.environ["LEDGER"], "a") as ledger:
        print("call", file=ledger)
    while not os.path.exists(os.environ["GATES"] + "/open"):
        time.sleep(0.02)
    out.write_text("first\\nsecond\\n")
    return 7

batch = Batch("upgrade")
script = '''echo first > "$out"; echo "$n" >> "$LEDGER"; {Project.WAIT}; echo second >> "$out"'''
call = batch.python(write, outputs={{"out": "out/call"}})
for n in range(2):
    batch.shell(script, params={{"n": n}}, outputs={{"out": f"out/{{n}}"}})
batch.run(parallel=3)
print(call.result())
"""


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
@pytest.mark.parametrize("target", ["local", "slurm", "workers"])
def test_its_attempts_are_adopted_or_retried(project, tmp_path, release, target):
    site = tmp_path / "site-packages"
    with tarfile.open(release) as archive:
        archive.extractall(site, filter="data")
    project.write("x.py", BATCH)
    env = {"PYTHONPATH": str(site)}
    with contextlib.ExitStack() as stack:
        if target != "local":
            # Two jobs run, and the third is still queued at the upgrade.
            slurm = Slurm(nodes=1, cpus=2)
            del slurm.env["LEDGER"]
            env["SLURM_CONF"] = str(stack.enter_context(slurm).conf)
            workers = "workers = 1\nworker_cpu = 2" * (target == "workers")
            project.write("batchyard.toml", f'default = "slurm"\n[targets.slurm]\n{workers}')
        assert str(site) in project.python("-c", "import batchyard as b; print(b)", env=env).stdout
        driver = project.start("run", "x.py", env=env)
        project.wait_for_ledger(3 if target == "local" else 2)
        driver.kill()
        driver.wait()
        shutil.rmtree(site / "batchyard")
        shutil.copytree(REPOSITORY / "src/batchyard", site / "batchyard")
        second = project.start("run", "x.py", env=env)
        assert "3 jobs" in second.stderr.readline()
        assert not list(project.folder.glob("out/*"))
        project.open_gate()
        assert project.finish(second).stdout == "7\n"
        wait_for(lambda: not project.processes())
    assert {project.read(f"out/{name}") for name in ("0", "1", "call")} == {"first\nsecond\n"}
    assert project.counts().keys() == {"0", "1", "call"} and max(project.counts().values()) <= 2
