"""Folders in real containers, and buckets and exports through stand-ins for their programs."""

import os
import signal

import pytest

from batchyard import Batch
from support import ran

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]

# It really mounts, but a folder of the project's in place of the bucket or the export.
STAND_IN = """#!/bin/bash
echo "${0##*/} $*" >> "$LEDGER"
[[ $* != *absent* ]] || { echo "no such bucket" >&2; exit 1; }
for word; do [[ $word != /*batchyard-mount-* ]] || point=$word; done
exec mount --bind "$REMOTE" "$point"
"""


@pytest.fixture
def remote(project, bed, monkeypatch):
    if os.geteuid():
        pytest.skip("only root can mount a folder")
    for name in ("gcsfuse", "mount-s3", "mount.nfs"):
        project.write(f"bin/{name}", STAND_IN).chmod(0o755)
    project.write("remote/sub/object", "remote\n")
    monkeypatch.setenv("PATH", f"{project / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("REMOTE", str(project / "remote"))
    yield
    points = [word for line in project.ledger() for word in line.split() if "-mount-" in word]
    assert points and not any(map(os.path.exists, points))
    assert project.read("remote/sub/object") == "remote\n"


@pytest.mark.parametrize("engine", ["docker", "apptainer"])
def test_folders_are_mounted_by_path_or_by_name(batch_in, project, engine):
    project.write("ref/genome", "ACGT\n")
    project.write("shared/sub/note", "note\n")

    def run(mounts):
        batch = batch_in(engine, mounts=mounts, cwd="$SHARED/sub")
        batch.shell(
            'cat /ref/genome note > "$out"; pwd > where; if touch /ref/new; then exit 1; fi',
            outputs={"out": "out"},
        )
        return len(ran(batch.run()))

    assert run(["ref:/ref:ro", "SHARED=shared"]) == 1
    assert project.read("out") == "ACGT\nnote\n"
    assert project.read("shared/sub/where") == "/mnt/disks/SHARED/sub\n"
    project.write("ref/genome", "what lies in a mount does not count")
    assert run(["SHARED=shared/", "ref:/ref:ro"]) == 0


def test_a_named_folder_needs_no_image(project):
    project.write("data/sub/x", "x")
    batch = Batch("named", mounts="DATA=data")
    job = batch.python(lambda: (os.environ["DATA"], os.listdir()), cwd="data/sub")
    lost = batch.shell("true", cwd="$DATA/absent")
    batch.run(check=False)
    assert job.result() == (str(project / "data"), ["x"])
    assert lost.reason == "setup"


def test_buckets_and_exports_are_mounted_for_the_attempt_alone(batch_in, project, remote):
    batch = batch_in("podman")
    batch.shell(
        'cat /gs/sub/object /nfs/sub/object object > "$out"; if touch /gs/new; then exit 1; fi',
        outputs={"out": "contained"},
        mounts=["gs://genomes/hg38:/gs:ro", "S3=s3://reads/run1/", "nfs://127.0.0.1/export:/nfs"],
        cwd="s3://reads/run1/sub",
    )
    batch.shell('cp "$B/sub/object" "$out"', outputs={"out": "bare"}, mounts="B=gs://b", image="")
    failed = batch.shell("false", mounts="B=gs://b", cwd="$B", image="")
    absent = batch.shell("true", mounts=["A=gs://b", "B=s3://absent"])
    run = batch.run(check=False)
    assert (project.read("contained"), project.read("bare")) == ("remote\n" * 3, "remote\n")
    assert (failed.reason, absent.reason) == ("exit", "setup")
    assert run._reports[3].failure.message == 'cannot mount "s3://absent": no such bucket'
    assert {line.partition(" /")[0] for line in project.ledger()} >= {
        "gcsfuse --implicit-dirs --only-dir hg38 -o ro genomes",
        "mount-s3 --allow-delete --allow-overwrite --prefix run1/ reads",
        "mount.nfs 127.0.0.1:/export",
    }


def test_a_killed_workers_mount_is_taken_down_with_its_contents_unharmed(project, remote):
    driver = project.start(
        "map", 'echo running >> "$LEDGER"; sleep 600', "--count=1", "--mounts=B=gs://b"
    )
    project.wait_for_ledger(2)
    driver.kill()
    os.kill(*project.workers(), signal.SIGKILL)
    project.cli("cancel")
