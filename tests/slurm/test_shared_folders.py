"""Workdirs on a scratch disk, and projects on a file system whose machines have caches."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import BATCHYARD, Project, needs, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm-folders")]

CHAIN = """
    name: b
    jobs:
      make:
        outputs: {file: {temp: a.txt}, folder: {temp: parts/}}
        run: echo make >> "$LEDGER"; echo a > "$file"; mkdir -p "$folder"; echo b > "$folder/b"
      use:
        inputs: {file: {from: make.file}, folder: {from: make.folder}}
        outputs: {out: out.txt}
        run: echo use >> "$LEDGER"; cat "$file" "$folder/b" > "$out"
"""


@pytest.fixture
def scratch(site, monkeypatch):
    """On another file system than the project."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setenv("SCRATCH", folder)
        site.configure('workdir = "$SCRATCH/me"')
        yield Path(folder) / "me"


def test_after_a_purge_only_what_is_needed_is_made_again(scratch, project):
    project.write("b.yaml", CHAIN)
    project.cli("run", "b.yaml")
    assert len(list(scratch.rglob("a.txt"))) == 1
    assert (project / ".batchyard/b/journal.sqlite").is_file()
    for path in [path for path in scratch.rglob("*") if path.is_file()]:
        path.unlink()
    assert set(project.states("run", "b.yaml").values()) == {"reused"}
    shutil.rmtree(scratch)
    assert set(project.states("run", "b.yaml").values()) == {"reused"}
    (project / "out.txt").unlink()
    project.cli("run", "b.yaml")
    assert (project.counts(), project.read("out.txt")) == ({"make": 2, "use": 2}, "a\nb\n")


def test_a_purged_member_counts_as_what_it_last_held(scratch, project):
    project.write(
        "b.py",
        """
        import sys
        from batchyard import Batch, Temp
        batch = Batch("b")
        script = 'echo make >> "$LEDGER"; echo "$text" > "$parts/b"'
        make = batch.shell(script, name="make", params={"text": sys.argv[1]}, outputs={"parts": Temp("p/")})
        batch.shell('cp "$b" "$out"', name="use", inputs={"b": make["parts"] / "b"}, outputs={"out": "o"})
        batch.run(on=sys.argv[2], only=sys.argv[3:] or None)
        """,
    )
    project.python("b.py", "first", "cluster")
    shutil.rmtree(scratch)
    project.python("b.py", "first", "cluster")
    assert project.counts() == {"make": 1}
    # No run looks at this second member before it is purged.
    project.python("b.py", "second", "local", "make")
    shutil.rmtree(next(scratch.rglob("p")))
    project.python("b.py", "second", "local")
    assert project.read("o") == "second\n"


def test_a_workdir_moves_with_its_files_and_a_copy_of_the_project_leaves_it_alone(scratch, project):
    project.write("b.yaml", CHAIN)
    project.cli("run", "b.yaml", "--on", "local")
    assert set(project.states("run", "b.yaml").values()) == {"reused"}
    [temp] = scratch.rglob("a.txt")
    copy = Project(shutil.copytree(project.folder, project.folder.parent / "copy", symlinks=True))
    copy.cli("clean", "--yes")
    assert temp.exists()
    project.cli("clean", "--yes")
    assert not temp.exists()


def test_doctor_and_an_executor_leave_nothing_in_the_workdir(scratch, project):
    project.cli("doctor")
    call = (
        "import os, batchyard\nwith batchyard.Executor() as e: print(e.submit(os.getcwd).result())"
    )
    assert project.python("-c", call).stdout.startswith(str(scratch))
    assert os.listdir(scratch) == []
    errors = project.cli(
        "map", "true", "--count", "1", "--set", "workdir=$NO_SUCH", status=2
    ).stderr
    assert "a variable that is not set" in errors


@pytest.fixture
def far_side(project, monkeypatch):
    """The project becomes a caching mount. This is a second one, as another machine has it."""
    if os.geteuid():
        pytest.skip("needs root, to mount")
    server, far = project.folder.parent / "server", project.folder.parent / "far"
    project.folder.rename(server)
    project.folder.mkdir()
    far.mkdir()
    with contextlib.ExitStack() as stack:
        for point in (project.folder, far):
            caches = "attr_timeout=3,entry_timeout=3,negative_timeout=3"
            subprocess.run(["bindfs", "-o", caches, server, point], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", point], check=True)
        monkeypatch.chdir(project.folder)
        yield far


@needs("bindfs")
def test_a_node_waits_for_modules_and_large_values_that_show_late(site, project, far_side):
    # Just before the node starts, it looks for each blob while that is hidden, and remembers.
    blobs = ".batchyard/b/work/blobs"
    project.write(
        "node.sh",
        f"""
        mount --bind {far_side} {project.folder}
        cd {project.folder.parent}/server
        for blob in $(grep -rlaE 'MODULE_TEXT|xxxxxxxx' {blobs}); do
            mv "$blob" hidden; [ -e "{project.folder}/$blob" ] || echo hidden >> "$LEDGER"
            mv hidden "$blob"
        done
        exec bash "$1"
        """,
    )
    enter = f'[ -n "$FAR" ] || FAR=1 exec unshare -m bash {project.folder}/node.sh "$0"'
    site.wrap("sbatch", f"""sed '1a {enter}' | "$real" "$@" """)
    project.write("helper.py", 'def size(text):\n    return len(text), "MODULE_TEXT"\n')
    project.write(
        "b.py",
        """
        from batchyard import Batch
        import helper
        batch = Batch("b")
        job = batch.python(lambda text: helper.size(text)[0], "x" * 3_000_000)
        batch.run()
        print(job.result(), job.attempts)
        """,
    )
    assert project.python("b.py").stdout == "3000000 1\n"
    assert len(project.ledger()) >= 2


def test_every_node_of_a_job_waits_for_its_files(site, project):
    if os.geteuid():
        pytest.skip("needs root, to mount")
    # Steps on the second node find the folder of the input empty.
    prolog = (
        f'[ "$SLURMD_NODENAME" = n1 ] && exec "$@"; exec unshare -m sh {project.folder}/hide "$@"'
    )
    project.write("on_node", prolog)
    project.write("hide", f'mount -t tmpfs none {project.folder}/data; exec "$@"')
    project.write("data/in.txt", "text")
    srun = shutil.which("srun")
    (site.bin / "srun").write_text(f"""#!/bin/bash
        while [[ $1 = -* ]]; do flags+=("$1"); shift; done
        exec {srun} "${{flags[@]}}" sh {project.folder}/on_node "$@"
    """)
    (site.bin / "srun").chmod(0o755)
    site.configure('file_wait = "1s"')
    arguments = ["map", 'echo >> "$LEDGER"', "--count", "1", "--input", "text=data/in.txt"]
    [job] = project.jobs(*arguments, "--nodes", "2", status=1).values()
    assert f'on node n2, "{project.folder}/data/in.txt" cannot be seen' in job["message"]
    assert (job["reason"], project.ledger()) == ("setup", [])


@needs("bindfs")
def test_a_second_driver_is_refused_where_locks_do_not_reach_it(project, far_side):
    arguments = ["map", f'echo >> "$LEDGER"; {Project.WAIT}', "--count", "1", "-b", "b"]
    first = project.start(*arguments)
    project.wait_for_ledger(1)
    boot = project.write("boot_id", "another kernel")
    far = f'hostname far; mount --bind {boot} /proc/sys/kernel/random/boot_id; cd {far_side}; exec "$@"'
    second = project.start(
        *arguments, command=["unshare", "-mu", "sh", "-ec", far, "-", *BATCHYARD]
    )
    wait_for(lambda: second.poll() is not None or len(project.ledger()) > 1)
    project.open_gate()
    assert str(first.pid) in project.finish(second, None).stderr
    project.finish(first)
    assert len(project.ledger()) == 1
