"""What root would hide: modes, groups, ACLs, limits, and projects that several people use."""

import json
import os
import shutil
import signal
import struct
import tempfile

import pytest

from batchyard import Batch, Temp
from batchyard.journal import workdir
from batchyard.runtime.base import files
from support import REPOSITORY, Project, needs, wait_for

pytestmark = pytest.mark.slow

WRITES = 'echo a > "$f"; mkdir "$d/sub"; echo b > "$d/sub/x"; echo c > "$d/run"; chmod 700 "$d/run"'
GATED = f"""
jobs:
  a:
    outputs: {{out: results/a/}}
    run: |
      echo "start $(id -u)" >> "$LEDGER"; {Project.WAIT}; echo first > "$out/x"
  b: {{inputs: {{i: results/a/}}, outputs: {{out: results/b}}, run: 'cp "$i/x" "$out"'}}
"""


def acl(*entries):
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


def rights(top):
    """Group, mode and ACLs of all below `top`."""
    return {
        str(path.relative_to(top)): (
            path.stat().st_gid,
            oct(path.stat().st_mode),
            {name: os.getxattr(path, name) for name in os.listxattr(path) if "acl" in name},
        )
        for path in top.rglob("*")
    }


@pytest.fixture
def other_disk():
    folder = tempfile.mkdtemp(dir="/dev/shm")
    os.chmod(folder, 0o777)
    yield folder
    files.remove(folder)


@pytest.mark.parametrize("disk", ["same", "other"])
@pytest.mark.parametrize("kind", ["setgid", "acl", "plain below both"])
def test_an_output_ends_up_as_if_written_there_by_hand(
    open_project, ada, lab, kind, disk, other_disk
):
    project, nobody = open_project, 0xFFFFFFFF
    default = acl((1, 7, nobody), (2, 6, 4303), (4, 5, nobody), (16, 7, nobody), (32, 0, nobody))
    if disk == "other":
        (project / "out").symlink_to(other_disk)
    ada.sh("mkdir -p out/ours out/theirs")
    for folder in [project.folder] if "plain" in kind else (project / "out").iterdir():
        if kind != "acl":
            os.chown(folder, -1, lab)
            folder.chmod(0o2777)
        if kind != "setgid":
            os.setxattr(folder, "system.posix_acl_default", default)
    project.write(
        "b.yaml", f"jobs:\n  a: {{outputs: {{f: out/ours/f, d: out/ours/new/d/}}, run: '{WRITES}'}}"
    )
    (project / "b.yaml").chmod(0o644)
    ada.cli("run", "b.yaml", before="umask 027")
    ada.sh(f'f=out/theirs/f d=out/theirs/new/d; mkdir -p "$d"; {WRITES}', before="umask 027")
    assert rights(project / "out/ours") == rights(project / "out/theirs")
    assert "1 reused" in ada.cli("run", "b.yaml", before="umask 027").stderr


def test_an_output_gets_the_group_of_a_folder_that_its_owner_is_not_in(open_project, stranger, lab):
    (open_project / "drop").mkdir()
    os.chown(open_project / "drop", -1, lab)
    (open_project / "drop").chmod(0o2777)
    open_project.write(
        "b.yaml", f"jobs:\n  a: {{outputs: {{f: drop/f, d: drop/d/}}, run: '{WRITES}'}}"
    )
    stranger.cli("run", "b.yaml")
    assert {group for group, _, _ in rights(open_project / "drop").values()} == {lab}


@pytest.mark.parametrize("disk", ["same", "other"])
def test_read_only_directories_publish_and_are_replaced(open_project, ada, disk, other_disk):
    project = open_project
    if disk == "other":
        (project / "out").symlink_to(other_disk)
    script = 'mkdir "$d/sub" t; echo "$n" > "$d/sub/n"; ln -s "$d/sub/n" "$d/sub/l"; touch t/x'
    script += '; chmod -R a-w "$d" t . "$d/.."'
    project.write(
        "b.yaml", f"params: {{n: }}\njobs:\n  a: {{outputs: {{d: out/d/}}, run: '{script}'}}"
    )
    for n in "122":
        ada.cli("run", "b.yaml", "-p", f"n={n}", "--force", "a")
        assert project.read("out/d/sub/l") == f"{n}\n"
        assert (project / "out/d").stat().st_mode & 0o777 == 0o555
        assert os.listdir(project / "out") == ["d"]
        assert not os.listdir(project / ".batchyard/b/work/jobs")


@pytest.mark.parametrize("limit", ["ulimit -n 128", "ulimit -u 60"])
def test_low_limits_make_jobs_wait(open_project, ada, limit):
    if os.geteuid() and "-u" in limit:
        limit = f"ulimit -u $(( $(ps -L -u {ada.uid} | wc -l) + 60 ))"
    open_project.write("b.yaml", 'jobs: {a: {each: {count: 60}, run: "echo x | cat; sleep 0.2"}}')
    assert "60 succeeded" in ada.cli("run", "b.yaml", "-j", "60", before=limit).stderr
    assert ada.cli("logs", "a/59").stdout == "x\n"


def test_too_few_descriptors_for_any_job_are_named(open_project, ada):
    open_project.write("b.yaml", 'jobs: {a: {run: "true"}}')
    assert "only 40 files" in ada.cli("run", "b.yaml", before="ulimit -n 40", status=2).stderr


def test_another_users_state_gives_one_line_from_every_command(open_project, ada, grace):
    open_project.write("b.yaml", 'jobs: {a: {run: "true"}}')
    ada.cli("run", "b.yaml")
    commands = [
        "run b.yaml",
        "run -n b.yaml",
        "run --detach b.yaml",
        "map true --count 1",
        "status",
    ]
    commands += ["list", "why a", "logs a", "debug a", "clean -y", "cancel", "report -o r.html"]
    for command in commands:
        told = grace.cli(*command.split(), status=2).stderr
        assert "belongs to user 4301" in told and "group =" in told and told.count("\n") == 1, (
            command
        )


def test_a_colleagues_private_file_in_a_directory_output_harms_nothing(open_project, ada, grace):
    open_project.write("b.yaml", """jobs: {a: {outputs: {d: d/}, run: 'echo 1 > "$d/x"'}}""")
    ada.cli("run", "b.yaml", before="umask 0")
    grace.sh("echo z > d/.DS_Store; mkdir d/.cache", before="umask 077")
    assert "1 reused" in ada.cli("run", "b.yaml").stderr
    open_project.edit("b.yaml", "echo 1", "echo 2")
    ada.cli("run", "b.yaml")
    assert sorted(os.listdir(open_project / "d.kept-1")) == [".DS_Store", ".cache"]


@pytest.fixture
def shared(open_project, lab):
    open_project.write("batchyard.toml", f"group = {lab}")
    open_project.write("b.yaml", GATED)
    return open_project


def test_a_group_shares_a_project(shared, ada, grace, stranger):
    shared.open_gate()
    shared.edit("batchyard.toml", "group", "# group")
    ada.cli("map", "true", "--count", "1")
    shared.edit("batchyard.toml", "# group", "group")
    ada.cli("run", "b.yaml", before="umask 077")
    assert "2 reused" in grace.cli("run", "b.yaml").stderr
    for command in (
        "status",
        "list",
        "why a",
        "logs a",
        "report -o r.html",
        "clean -y",
        "map true --count 1",
    ):
        grace.cli(*command.split())
    for account, old, new in ((grace, "first", "two"), (ada, "two", "three")):
        shared.edit("b.yaml", old, new)
        account.cli("run", "b.yaml")
        assert shared.read("results/b") == f"{new}\n"
    assert sorted(os.listdir(shared / "results")) == ["a", "b"]
    assert "you are not in its group" in stranger.cli("run", "b.yaml", status=2).stderr
    (shared / "batchyard.toml").unlink()
    assert "only user 4301 can" in grace.cli("run", "b.yaml", status=2).stderr
    ada.cli("run", "b.yaml")
    grace.cli("status", status=2)


def test_a_workdir_on_another_disk_is_shared_and_closed_with_its_project(project):
    def run():
        batch = Batch("b")
        batch.shell('echo > "$t"', outputs={"t": Temp("t")})
        batch.run()
        return batch._layout

    layout = run()
    workdir.move(layout, str(project / "scratch"))
    project.write("batchyard.toml", f"group = {os.getgid()}")
    run()
    for folder, _, _ in os.walk(layout.workdir):
        assert os.stat(folder).st_mode & 0o070 == 0o070, folder
    (project / "batchyard.toml").unlink()
    run()
    assert os.stat(layout.workdir).st_mode & 0o077 == 0


def test_a_member_adopts_a_colleagues_job_but_cannot_cancel_it(shared, ada, grace):
    driver = ada.start("run", "b.yaml")
    shared.wait_for_ledger(1)
    assert "only user 4301 can cancel" in grace.cli("cancel", status=1).stderr
    driver.kill()
    driver.wait()
    assert "only user 4301 can cancel" in grace.cli("cancel", status=1).stderr
    second = grace.start("run", "b.yaml")
    assert "2 jobs" in second.stderr.readline()
    second.send_signal(signal.SIGINT)
    assert "only user 4301 can cancel" in shared.finish(second, 130).stderr
    third = grace.start("run", "b.yaml")
    assert "2 jobs" in third.stderr.readline()
    shared.open_gate()
    shared.finish(third)
    assert (shared.ledger(), shared.read("results/b")) == (["start 4301"], "first\n")
    wait_for(lambda: not shared.processes())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('group = "no-such-lab"', 'line 1: there is no Unix group "no-such-lab"'),
        ("group = true", "line 1: group must name a Unix group"),
        ('[targets.local]\ngroup = "lab"', "line 2: group is for the whole project"),
    ],
)
def test_a_wrong_group_is_refused(project, text, cause):
    project.write("batchyard.toml", text)
    assert cause in project.cli("map", "true", "--count", "1", status=2).stderr


@needs("bwa", "samtools", "bcftools")
def test_the_variants_example_in_a_labs_folder_reruns_only_what_was_edited(open_project, ada, lab):
    project = open_project
    for name in os.listdir(example := REPOSITORY / "examples/variants"):
        if (example / name).is_file():
            shutil.copy(example / name, project.folder)
    ada.sh(f"mkdir results; chgrp {lab} results; chmod 2770 results")
    ada.cli("run", "variants.yaml")
    assert len(project.read("results/calls.tsv").splitlines()[1:]) == 7
    assert {group for group, _, _ in rights(project / "results").values()} == {lab}
    project.edit("variants.yaml", "      bwa mem", "      # a comment\n      bwa mem")
    jobs = json.loads(ada.cli("run", "variants.yaml", "--json").stdout)["jobs"]
    assert {job["name"].split("/")[0] for job in jobs if job["state"] != "reused"} == {"align"}
