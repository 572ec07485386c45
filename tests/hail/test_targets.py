"""Hail pipelines on a real Slurm, in real containers, and with a bucket as the workdir."""

import os
import shutil
import subprocess

import pytest

import batchyard.hail as hb
from hail import pipelines
from hail.pipelines import PIPELINES, written
from testbeds.containers import Containers
from testbeds.slurm import Slurm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def podman():
    with Containers(["podman"]) as bed:
        yield bed


@pytest.fixture
def bed(podman, project, monkeypatch):
    for name, text in (podman.env | {"BATCHYARD_LOCAL_ENGINE": "podman"}).items():
        monkeypatch.setenv(name, text)
    return podman


def test_a_pipeline_for_the_local_back_end_runs_on_slurm(project):
    arguments = ["--", "batchyard.hail", "scatter_and_gather"]
    shutil.copy(pipelines.__file__, "x.py")
    with Slurm(nodes=1) as slurm:
        project.cli("run", "x.py", "--on", "slurm", *arguments, env=slurm.env)
        assert "COMPLETED" in slurm.run("squeue", "--states=all", "--format=%T")
    assert written(project.folder) == PIPELINES["scatter_and_gather"][1]
    assert " 9 reused" in project.cli("run", "x.py", *arguments).stderr


def test_a_target_without_a_workdir_warns_of_remote_tmpdir(project, monkeypatch):
    monkeypatch.setenv("BATCHYARD_ON", "slurm")
    b = hb.Batch(backend=hb.ServiceBackend(remote_tmpdir="gs://bucket/tmp"))
    b.new_job().command("true")
    with pytest.warns(hb.NotHonoured, match="^remote_tmpdir"):
        b.run(dry_run=True)


@pytest.mark.xdist_group("buckets")
def test_remote_tmpdir_is_the_workdir_and_urls_go_in_and_out(project, gcs):
    gcs.put("in/a.txt", "a\n")
    gcs.put("in/b.txt", "b\n")

    def run():
        b = hb.Batch(backend=hb.ServiceBackend(remote_tmpdir=gcs / "tmp"))
        given = b.read_input_group(x=gcs / "in/a.txt", y=gcs / "in/b.txt")
        j = b.new_job().declare_resource_group(g={"a": "{root}.a", "unmade": "{root}.u"})
        j.command(f'echo ran >> "$LEDGER"; cat {given}.x {given.y} > {j.g.a}')
        j.command(f"mkdir {j.tree}; echo c > {j.tree}/c")
        k = b.new_job().depends_on(j)
        k.command(f"cat {j.g}.a {j.tree}/c > {k.o}")
        lines = b.new_python_job().call(lambda path: os.path.getsize(path), k.o)
        b.write_output(k.o, gcs / "out/all")
        b.write_output(j.tree, gcs / "out/tree")
        b.write_output(lines.as_json(), "size")
        b.run()

    run(), run()
    assert (gcs.read("out/all"), gcs.read("out/tree/c")) == ("a\nb\nc\n", "c\n")
    assert (project.read("size"), project.ledger()) == ("6\n", ["ran"])
    assert any(key.endswith("/g.a") for key in gcs.keys("tmp/"))


@pytest.mark.xdist_group("containers")
def test_jobs_run_in_their_images_with_the_key_file_and_flags(project, bed):
    project.write("my input", "in\n")
    backend = hb.LocalBackend(
        gsa_key_file=str(project.write("key.json", "the-key-itself")),
        extra_docker_run_flags="--network=none -e FLAG=set",
    )
    b = hb.Batch(backend=backend, default_python_image=bed.image("python"))
    j = b.new_job().image(bed.image("bash"))
    j.command(f"(cat {b.read_input('my input')}; echo $FLAG; wc -c < /gsa-key/key.json) > {j.o}")
    seen = b.new_python_job().call(lambda p: (os.path.getsize(p), os.listdir("/app")), j.o)
    b.write_output(j.o, "shell")
    b.write_output(seen.as_repr(), "python")
    b.write_output(seen, "pickled")
    b.run()
    assert (project.read("shell"), project.read("python")) == ("in\nset\n14\n", "(10, [])\n")


@pytest.mark.xdist_group("containers")
def test_cloudfuse_has_the_bucket_mounted(project, bed, monkeypatch):
    stand_in = f'#!/bin/sh\necho "$@" >> "{project.ledger_file}"; exit 1'
    project.write("bin/gcsfuse", stand_in).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project / 'bin'}:{os.environ['PATH']}")
    b = hb.Batch(default_image=bed.image("bash"))
    b.new_job().gcsfuse("genomes/hg38", "/ref").command("true")
    with pytest.raises(subprocess.CalledProcessError, match="cannot mount"):
        b.run()
    assert "--only-dir hg38 -o ro genomes" in project.ledger()[0]


@pytest.mark.xdist_group("containers")
def test_a_service_job_has_io_and_a_key_may_be_a_directory(project, bed):
    project.write("keys/key.json", "first-key"), project.write("keys/more/b", "second-key")
    scripts = {
        hb.ServiceBackend(): "echo written > /io/x; cat /io/x",
        hb.LocalBackend(gsa_key_file="keys"): "cat /gsa-key/key.json /gsa-key/more/b | wc -c",
    }
    for number, (backend, script) in enumerate(scripts.items()):
        b = hb.Batch(f"b{number}", backend=backend, default_image=bed.image("bash"))
        j = b.new_job()
        j.command(f"({script}) > {j.o}")
        b.write_output(j.o, f"out{number}")
        b.run()
    assert (project.read("out0"), project.read("out1")) == ("written\n", "19\n")
