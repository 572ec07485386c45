"""Images, mounts, secrets and requirements, as far as they need no engine."""

import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard import Batch, InvalidInput
from batchyard.backends.abilities import Abilities, ContainerSettings
from batchyard.core.options import parse_options
from batchyard.driver.plan.provisions import DEFAULT_IMAGE, Provisioner
from batchyard.journal.layout import Layout
from batchyard.runtime.base.errors import FailAttempt
from batchyard.runtime.containers import engines
from batchyard.runtime.containers.binds import Binds
from batchyard.runtime.containers.engines import first_working
from batchyard.runtime.setup import mounts
from batchyard.runtime.setup.redaction import Redactor

CLOUD = Abilities(images=True, secrets=("aws",), mounts=("nfs",))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"image": "--privileged"}, "is no image's name"),
        ({"image": "tool.sif"}, "needs apptainer on PATH"),
        ({"image": "ubuntu"}, "needs docker, podman or apptainer on PATH"),
        ({"image": "a.sif", "settings": {"engine": "podman"}}, "only apptainer can run"),
        ({"image": "a", "settings": {"engine": "lxc"}}, "settings: engine"),
        ({"image": "a", "settings": {"ports": "http"}}, '"http" is not PORT'),
        ({"image": "a", "settings": {"engine": "apptainer", "ports": 80}}, "no ports to publish"),
        ({"settings": {"engine_args": "'open"}}, "engine_args: No closing quotation"),
        ({"requirements": "requirements.txt"}, "requirements.txt: no such file"),
        ({"conda": ["bwa", "environment.yml"]}, "give one file"),
        ({"conda": "envs/mine"}, "is neither a spec"),
        ({"requirements": ["--pre", "numpy"]}, "is a flag"),
        ({"mounts": "data"}, "write SOURCE:/path"),
        ({"mounts": ".:/"}, "would hide the whole image"),
        ({"mounts": ".:/data:ro,z"}, "ends in options that only Docker knows"),
        ({"mounts": "ftp://x/y:/y"}, "nor a gs://, s3://, nfs:// or pvc://"),
        ({"mounts": "B=gs://-o"}, "names no bucket"),
        ({"mounts": "filer:/export:/data"}, '"nfs://filer/export"'),
        ({"mounts": ["a:/x", "b:/x/"]}, 'two of them are at "/x"'),
        ({"mounts": "D=absent"}, 'its mount "absent" does not exist'),
        ({"mounts": ".:/data"}, 'write "NAME=." and use "$NAME"'),
        ({"mounts": "D=.:ro"}, "only a job with an image can have"),
        ({"mounts": "B=s3://bucket"}, "needs mount-s3 on PATH"),
        ({"mounts": "out=."}, 'clashes with another "out"'),
        ({"mounts": "D=.", "cwd": "$OTHER/x"}, "lies in none of its mounts"),
        ({"cwd": "gs://bucket/x"}, "lies in none of its mounts"),
        ({"secrets": {"T": "env:NOT_SET_AT_ALL"}}, "NOT_SET_AT_ALL, which is not set"),
        ({"secrets": {"T": "file:absent"}}, "which cannot be read"),
        ({"secrets": {"/run/key": "env:PATH"}}, "needs an image"),
        ({"secrets": {"../key": "env:PATH"}}, "plain path"),
        ({"secrets": {"MY-TOKEN": "env:PATH"}}, "neither a variable's name nor a path"),
        ({"secrets": {"T": "env:PATH"}, "env": {"T": "x"}}, 'clashes with another "T"'),
        ({"secrets": {"T": "hunter2"}}, "never hold it"),
        ({"secrets": {"T": "env:hunter2!"}}, "must be a variable's name"),
        ({"secrets": ["hunter2"]}, "must be a dict"),
    ],
)
def test_what_cannot_be_given_is_refused_before_anything_starts(
    project, monkeypatch, options, words
):
    monkeypatch.setenv("PATH", str(project.folder))
    batch = Batch("refused")
    batch.shell('echo ran >> "$LEDGER"')
    batch.shell(': > "$out"', name="bad", outputs={"out": "out"}, **options)
    with pytest.raises(InvalidInput) as caught:
        batch.run()
    assert 'job "bad"' in str(caught.value) and words in str(caught.value)
    assert "hunter2" not in str(caught.value)
    assert project.ledger() == []


def provisions(can=CLOUD, **written):
    options, faults = parse_options(written)
    assert not faults
    attempt = {"cwd": ""}
    provisioner = Provisioner(options, ContainerSettings(), can, Layout("/project", "b"))
    provisioner.provide(attempt, type("Spec", (), {"call": None}))
    return attempt["provisions"]


def test_a_cloud_target_takes_only_what_its_provider_has():
    given = provisions(secrets={"T": "aws:token"}, mounts="D=nfs://filer/x", cwd="/mnt/disks/D/y")
    assert (given["image"], given["secrets"]) == (DEFAULT_IMAGE, {"T": "aws:token"})
    assert given["mounts"] == [
        {"source": "nfs://filer/x", "name": "D", "path": "/mnt/disks/D", "cwd": "y"}
    ]
    for reference in ("env:PATH", "file:key", "gcp:token"):
        with pytest.raises(ValueError, match="only aws: references work here"):
            provisions(secrets={"T": reference})
    with pytest.raises(ValueError, match="no job can mount a folder of this machine"):
        provisions(mounts="data:/data")
    with pytest.raises(ValueError, match="no job can have an image"):
        provisions(Abilities(), image="ubuntu")


def test_what_changes_a_jobs_work_is_fingerprinted_and_secrets_are_not():
    from batchyard.core.fingerprint import option_parts

    written = {"image": "a", "requirements": "b", "mounts": "C=c", "secrets": {"D": "env:D"}}
    parts = option_parts(parse_options(written)[0])
    assert set(parts) == {"option image", "option requirements", "option mounts"}


def test_cores_are_raised_to_match_memory_and_rounded(project):
    batch = Batch("granted", settings={"memory_per_core": "100MiB", "round_cpu": True})
    jobs = [
        batch.python(os.getenv, "BATCHYARD_CPUS", memory=memory, cpu=0.1)
        for memory in ("10MiB", "210MiB", "900MiB")
    ]
    batch.run(parallel=max(os.cpu_count(), 16))
    assert [job.result() for job in jobs] == ["1", "4", "16"]
    assert ContainerSettings(round_cpu=True).granted_cpu(5000, 0, most=6000) == 6000


def command(name, rootless=False, **attempt):
    facts = {"name": name, "program": name, "rootless": rootless, "cpus": 4}
    facts["enforces"] = ["cpu", "memory"]
    engine = (engines.Apptainer if name == "apptainer" else engines.Engine)(facts)
    attempt = {"cpu": 8000, "provisions": {}} | attempt
    return engine.command(attempt, "image", "name", "/box", Binds(), ["sh", "entry"])


def test_a_container_gets_the_gpus_it_was_granted_and_no_others():
    assert '--gpus="device=1,3"' in command("docker", devices=["1", "3"])
    assert "--device=nvidia.com/gpu=3" in command("podman", devices=["3"])
    assert "--nv" in command("apptainer", devices=["3"])
    for name in engines.ENGINES:
        words = " ".join(command(name))
        assert not any(word in words for word in ("gpu", "--nv", "privileged", "publish", ".sock"))


def test_a_rootless_engine_runs_the_job_as_its_own_root_and_within_its_cores():
    assert {"--user=0:0", "--cpus=4"} <= set(command("podman", rootless=True))


def test_an_export_that_the_machine_has_is_not_mounted_again(tmp_path):
    table = tmp_path / "mounts"
    table.write_text("filer:/vol/a /net/my\\040a nfs4 rw 0 0\nfiler:/vol/b /b ext4 rw 0 0\n")
    found = [mounts.mounted_export(f"nfs://filer/vol/{x}", table) for x in ("a/x", "ab", "b")]
    assert found == ["/net/my a/x", None, None]


@settings(derandomize=True, max_examples=200, database=None, deadline=None)
@given(st.lists(st.sampled_from(["abab1", "ab", "1\n", "wxyz", "w", " "])), st.integers(1, 7))
def test_a_secret_is_masked_however_the_output_is_cut(pieces, size):
    data, values = "".join(pieces).encode(), [b"abab1", b"wxyz\n"]
    redactor = Redactor(values)
    fed = b"".join(redactor.feed(data[at : at + size]) for at in range(0, len(data), size))
    assert fed + redactor.rest() == data.replace(b"abab1", b"***").replace(b"wxyz", b"***")


def test_scrubbing_a_kept_file_leaves_the_users_own_link_to_it(tmp_path):
    (tmp_path / "own").write_text("key=hunter2")
    os.link(tmp_path / "own", tmp_path / "kept")
    Redactor([b"hunter2"]).scrub(str(tmp_path / "kept"))
    assert [(tmp_path / name).read_text() for name in ("own", "kept")] == ["key=hunter2", "key=***"]


def test_a_batch_without_provisions_imports_none_of_their_code(project):
    program = (
        "import sys, batchyard; batch = batchyard.Batch('b', cpu=1); batch.shell('true');"
        "batch.run(); print([name for name in sys.modules if 'runtime.setup' in name or 'provis' in name])"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stdout == b"[]\n"


def test_an_engine_that_is_too_old_is_named(project, monkeypatch):
    project.write("singularity", "#!/bin/sh\necho singularity version 3.8.7-1.el7\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.folder))
    with pytest.raises(FailAttempt, match=r"singularity 3\.8 is too old; batchyard needs 3\.10"):
        first_working(["apptainer"])
