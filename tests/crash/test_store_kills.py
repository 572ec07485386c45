"""A driver is killed while it writes to the store, and while it restores from it."""

import itertools
import signal
import sys
from pathlib import Path

import pytest

from batchyard.store import upkeep
from batchyard.store.store import Store

pytestmark = pytest.mark.slow

SCRIPT = """
    from batchyard import Batch
    batch = Batch("b", store=True)
    script = 'echo ran >> "$LEDGER"; echo $RANDOM | tee "$d/a" > "$f"'
    batch.shell(script, name="job", outputs={"d": "dir/", "f": "file"})
    batch.run()
"""


@pytest.mark.parametrize("victim", ["writer", "reader"])
def test_the_driver_may_die_between_the_steps_of_using_the_store(project, victim):
    die_at = Path(__file__).with_name("die_at.py")

    def run(name, *arguments, status=0):
        command = ["env", "-C", name, sys.executable]
        return project.cli(*arguments, "x.py", command=command, status=status).returncode

    def make(name, store):
        project.write(f"{name}/batchyard.toml", f'store = "../{store}"')
        project.write(f"{name}/x.py", SCRIPT)

    make("first", "store")
    run("first")
    for step in itertools.count(2, 4 if victim == "writer" else 2):
        make(name := f"p{step}", f"store{step}" if victim == "writer" else "store")
        before = len(project.ledger())
        if not (status := run(name, die_at, str(step), status=None)):
            break
        assert status == -signal.SIGKILL
        store = Store(str(project / name))
        assert not any(each.fault for each in upkeep.verify(store))
        run(name)
        assert len(project.ledger()) - before == (victim == "writer"), step
        assert project.read(f"{name}/file") == project.read(f"{name}/dir/a")
        assert [each.fault for each in upkeep.verify(store)] == [""], step
        assert not list((project / name).glob("*.kept-*"))
    assert step > 10
