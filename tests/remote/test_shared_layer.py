"""What every cloud back end gets from `backends.remote`, on both kinds of bucket."""

import os
import sys
import threading
from importlib import import_module

import pytest

from batchyard import Batch, BatchFailed, Executor, File, InvalidInput, Temp, backends
from batchyard.runtime.cloud import boot_s3
from support import ran, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]
STAGED = {"image": "without-python"}


def _cloud(bucket, project, monkeypatch, tmp_path):
    (tmp_path / "volume").mkdir()
    monkeypatch.setenv("PLAIN_VOLUME", str(tmp_path / "volume"))
    monkeypatch.syspath_prepend(os.path.dirname(__file__))
    monkeypatch.setitem(backends._BUILT_IN, "plain", "plain_cloud:PlainCloud")
    settings = f'backend = "plain"\nworkdir = "{bucket / "work"}"\npoll_interval = 0.2\ngrace = 1'
    project.write("batchyard.toml", f'default = "cloud"\n[targets.cloud]\n{settings}\n')
    return bucket


@pytest.fixture
def any_cloud(bucket, project, monkeypatch, tmp_path):
    return _cloud(bucket, project, monkeypatch, tmp_path)


@pytest.fixture
def cloud(gcs, project, monkeypatch, tmp_path):
    """Its runtime starts sooner than the one for S3."""
    return _cloud(gcs, project, monkeypatch, tmp_path)


@pytest.fixture
def uploads(cloud):
    """The bodies of all that goes into the bucket."""
    bodies = []
    cloud.relay.on("upload", lambda r: bodies.append(r.body) or cloud.relay.serve(r))
    return bodies


def failure_of(batch):
    (job,) = batch.run(check=False).jobs
    assert job.state == "failed"
    return job


def test_files_and_values_go_out_and_come_back(any_cloud, s3, gcs, project, tmp_path):
    other_cloud = gcs if any_cloud is s3 else s3
    other_cloud.put("far/deep/b.txt", "far\n")
    project.write("data/ref.fa", "ref\n")
    project.write("data/ref.fa.fai", "index\n")
    project.write("folder/deep/a.txt", "a\n")
    project.write("bin/tool", "#!/bin/sh\necho tool\n").chmod(0o755)
    large = os.urandom(200_000)

    def measure(text, shared):
        return text.read_text(), shared * 2

    def build():
        batch = Batch("b")
        first = batch.shell(
            'cat "$ref" "$ref.fai" "$folder/deep/a.txt" > "$text"; bin/tool >> "$text"; echo said',
            inputs={"ref": File("data/ref.fa", suffixes=["", ".fai"]), "folder": "folder/"},
            outputs={"text": Temp("text")},
            files=["bin/"],
            **STAGED,
        )
        batch.shell(
            'cp "$text" "$out/copy"; cp "$far/deep/b.txt" "$out"',
            inputs={"text": first["text"], "far": other_cloud / "far/"},
            outputs={"out": "results/"},
        )
        return (
            batch,
            first,
            batch.python(measure, inputs={"text": first["text"]}, params={"shared": large}),
        )

    batch, first, measured = build()
    batch.run()
    assert project.read("results/copy") == "ref\nindex\na\ntool\n"
    assert project.read("results/b.txt") == "far\n"
    assert [key for key in any_cloud.keys("work") if key.endswith("/data/deep/b.txt")]
    assert measured.result() == (project.read("results/copy"), large * 2)
    assert project.cli("logs", first.name).stdout == "said\n"
    assert not ran(build()[0].run())
    assert not [key for key in any_cloud.keys("work") if "/arrays/" in key]
    wait_for(lambda: not os.listdir(tmp_path / "volume"))


def test_the_runtime_is_fetched_in_the_region_that_the_job_runs_in(s3, monkeypatch):
    monkeypatch.delenv("AWS_REGION", raising=False)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-gov-west-1")
    s3.put("a b+c.zip", "runtime")
    assert boot_s3.fetch({"bucket": {}, "runtime": s3 / "a b+c.zip"}) == b"runtime"
    assert "/us-gov-west-1/s3/" in s3.relay.requests[0].headers["authorization"]


def test_the_same_contents_are_uploaded_once_under_any_name(uploads, project):
    def run(*names):
        batch = Batch("b")
        for name in names:
            project.write(name, "the same")
            script = 'basename "$(realpath "$x")" > "$out"'
            batch.shell(script, inputs={"x": name}, outputs={"out": f"{name}.out"})
        batch.run()

    run("a.txt", "b.txt")
    run("c.txt")
    assert [project.read(f"{name}.txt.out") for name in "abc"] == ["a.txt\n", "b.txt\n", "c.txt\n"]
    assert sum(b"the same" in body for body in uploads) == 1


def test_a_file_made_executable_is_uploaded_again(cloud, project):
    tool = project.write("bin/tool", "#!/bin/sh\n")
    batch = Batch("b", files=["bin/"])
    batch.shell("bin/tool")
    assert failure_of(batch).exit_code == 126
    tool.chmod(0o755)
    batch.run()


def test_an_input_that_changes_during_its_upload_leaves_no_wrong_copy(cloud, project):
    def edit(request):
        if b"before" in request.body and not edited.is_set():
            edited.set()
            project.write("in.txt", "after")
        return cloud.relay.serve(request)

    edited = threading.Event()
    project.write("in.txt", "before")
    cloud.relay.on("upload", edit)
    batch = Batch("b")
    batch.shell('cp "$x" "$out"', inputs={"x": "in.txt"}, outputs={"out": "out.txt"})
    batch.run()
    assert project.read("out.txt") == "after"
    assert len([key for key in cloud.keys("work") if key.endswith("/whole")]) == 1


@pytest.mark.parametrize("options", [{}, STAGED], ids=["alone", "beside"])
def test_a_failure_brings_back_its_logs_and_files_without_its_secret(
    uploads, project, monkeypatch, options
):
    monkeypatch.setenv("PLAIN_SECRET_token", "hunter2-hunter2")
    batch = Batch("b", secrets={"TOKEN": "aws:token", "keys/file.txt": "aws:token"}, **options)
    batch.shell(
        'echo one >&2; echo "$TOKEN $(cat keys/file.txt) ${#TOKEN}" > /dev/stderr; echo x > note; exit 3'
    )
    job = failure_of(batch)
    assert (job.reason, job.exit_code) == ("exit", 3)
    (folder,) = (project / ".batchyard/b/work/attempts").glob("*/*/*")
    assert (folder / "stderr").read_text() == "one\n*** *** 15\n"
    assert (folder / "scratch/note").read_text() == "x\n"
    assert b"*** *** 15" in b"".join(uploads)
    assert b"hunter2" not in b"".join(uploads)


def test_a_stager_ends_a_job_that_runs_past_its_time(cloud, project):
    batch = Batch("b", time="1s", **STAGED)
    batch.shell("trap '' TERM; sleep 600 & wait")
    assert failure_of(batch).reason == "timeout"
    wait_for(lambda: not project.processes())


def test_a_process_left_writing_is_waited_for(cloud, project):
    batch = Batch("b", **STAGED)
    batch.shell('(sleep 2; echo late) > "$out" 2>&1 &', outputs={"out": "out.txt"})
    batch.run()
    assert project.read("out.txt") == "late\n"


def test_a_job_whose_container_dies_is_no_success(cloud, project):
    batch = Batch("b", **STAGED)
    batch.shell('echo half > "$out"; kill -KILL 0', outputs={"out": "out.txt"})
    assert failure_of(batch).exit_code == 137
    assert not (project / "out.txt").exists()


def test_an_entrypoint_that_ignores_its_arguments_is_named(cloud):
    batch = Batch("b", image="deaf", settings={"start_wait": 0.5})
    batch.shell("true")
    with pytest.raises(BatchFailed, match=r'entrypoint, if any, that ends in exec "\$@"'):
        batch.run()


def test_one_element_is_cancelled_by_a_marker(cloud, project):
    batch = Batch("b", **STAGED)
    batch.shell('echo slow >> "$LEDGER"; sleep 600', name="slow")
    batch.shell('until [ -s "$LEDGER" ]; do sleep 0.1; done; exit 1', name="quick")
    run = batch.run(check=False, fail_fast=True)
    assert {job.name: job.state for job in run.jobs} == {"slow": "cancelled", "quick": "failed"}
    wait_for(lambda: not project.processes())


def test_a_cwd_on_this_machine_is_refused(cloud):
    batch = Batch("b", cwd=".")
    batch.shell("true")
    with pytest.raises(InvalidInput, match="is a folder of this machine, which the job cannot see"):
        batch.run()


def test_a_save_takes_no_machine(uploads, project):
    batch = Batch("b")
    made = batch.shell('echo text > "$out"', outputs={"out": Temp("a.txt")})
    batch.save(made["out"], "results/")
    batch.run()
    assert project.read("results/a.txt") == "text\n"
    assert sum(b'.claim"' in body for body in uploads) == 1


def test_a_module_that_imports_batchyard_loads_there_and_an_executor_leaves_nothing(
    cloud, project, monkeypatch
):
    project.write("steps.py", "from batchyard import Batch\ndef double(x): return 2 * x\n")
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.delitem(sys.modules, "steps", raising=False)
    with Executor() as executor:
        assert executor.submit(import_module("steps").double, 21).result() == 42
    assert not cloud.keys()


def test_an_engine_is_refused_of_the_target_and_left_alone_in_a_job(cloud, monkeypatch):
    batch = Batch("b")
    batch.shell("true", settings={"engine": "podman"})
    assert batch.run(dry_run=True).counts == {"waiting": 1}
    monkeypatch.setenv("BATCHYARD_CLOUD_ENGINE", "podman")
    with pytest.raises(InvalidInput, match='"engine" has no meaning'):
        batch.run(dry_run=True)
