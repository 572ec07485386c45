"""Jobs that really run, on the fake service."""

import json
import signal
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from batchyard import Batch
from batchyard.backends import lone
from batchyard.backends.abilities import DEFAULT_IMAGE
from batchyard.cli.doctor import doctor
from support import needs, wait_for
from testbeds.google_batch.service import TOKEN

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gcp")]


def test_scripts_share_a_vm_in_any_image_and_a_failure_fails_no_task(aim, gcp, project):
    aim(tasks_per_node=2)
    gcp.failure_stops_siblings = True
    project.write("tool.sh", '#!/bin/sh\necho "$IMAGE $(id -u) $1"; exit $1').chmod(0o755)
    batch = Batch("shared", image=gcp.containers.image("busybox", "user"), files=["tool.sh"])
    jobs = [
        batch.shell('./tool.sh $n > "$out"', params={"n": n}, outputs={"out": f"{n}.txt"})
        for n in (3, 0)
    ]
    batch.run(check=False)
    assert [(job.state, job.exit_code) for job in jobs] == [("failed", 3), ("succeeded", 0)]
    assert project.read("0.txt") == "busybox 4242 0\n"
    [job] = gcp.jobs.values()
    assert (job.wait(), len(job.tasks), len(job.machines)) == ("SUCCEEDED", 2, 1)
    assert list(job.machines[0].folder.glob("var/lib/toolbox/batchyard/*")) == []


@needs("samtools")
def test_a_program_that_seeks_and_renames_writes_to_a_bucket_as_the_vm(aim, gcp, project):
    aim(f'[buckets."gs://"]\nendpoint = "{gcp.bucket.relay.url}"')
    gcp.passed_on.remove("STORAGE_EMULATOR_HOST")
    reads = "".join(f"r{n}\t0\tc\t{9 - n}\t9\t1M\t*\t0\t0\tA\t*\n" for n in range(3))
    project.write("in.sam", f"@SQ\tSN:c\tLN:99\n{reads}")
    batch = Batch("sorting")
    batch.shell(
        'samtools sort -o "$bam.part" "$sam"; mv "$bam.part" "$bam"; samtools index "$bam" "$bai"',
        inputs={"sam": "in.sam"},
        outputs={"bam": gcp.bucket / "out.bam", "bai": gcp.bucket / "out.bam.bai"},
    )
    batch.run()
    for name in ("out.bam", "out.bam.bai"):
        (project / name).write_bytes(gcp.bucket.get(name))
    found = project.cli("view", "out.bam", "c:8-9", command=["samtools"]).stdout
    assert [line.split()[0] for line in found.splitlines()] == ["r1", "r0"]
    signed = (r for r in gcp.bucket.relay.requests if r.headers.get("authorization"))
    assert {(r.kind, r.headers["authorization"]) for r in signed} >= {
        (kind, f"Bearer {TOKEN}") for kind in ("download", "upload")
    }


@pytest.mark.parametrize("image", ["", "busybox", DEFAULT_IMAGE])
def test_mounts_a_bucket_as_cwd_and_secrets_reach_a_job(aim, gcp, project, tmp_path, image):
    study, reference = gcp.bucket, gcp.bucket.another()
    aim(f'defaults.cwd = "{study / "study"}"', workdir="work")
    study.put("study/here.txt", "cwd\n")
    reference.put("hg38/deep/genome.txt", "bucket\n")
    (tmp_path / "export").mkdir()
    (tmp_path / "export/notes.txt").write_text("export\n")
    gcp.exports["10.0.0.2:/share"] = tmp_path / "export"
    gcp.secrets["projects/my-project/secrets/token/versions/latest"] = "correct-horse"
    share = "/srv/share" if image else "/mnt/share"
    batch = Batch("provided")
    batch.shell(
        f'cat here.txt "$REF/deep/genome.txt" {share}/notes.txt > "$out"; echo made > new.txt\n'
        'touch "$REF/x" 2>/dev/null || echo "read-only ${#TOKEN}" >> "$out"; echo "$TOKEN"',
        name="job",
        outputs={"out": "seen"},
        image=image,
        mounts=[f"REF={reference / 'hg38'}:ro", f"nfs://10.0.0.2/share:{share}"],
        secrets={"TOKEN": "gcp:token"},
    )
    batch.run()
    assert project.read("seen") == "cwd\nbucket\nexport\nread-only 13\n"
    assert project.cli("logs", "job").stdout == "***\n"
    [job] = gcp.jobs.values()
    job.wait()
    assert study.read("study/new.txt") == "made\n"
    assert study.keys("study/work/provided-")
    assert "correct-horse" not in str(job.message) + job.tasks[0].log


@pytest.mark.parametrize(
    ("tag", "settings", "said"),
    [
        ("tool", {}, "plain"),
        ("wrapped", {"commands": "{lang} {script}"}, "yes"),
        ("user", {"entrypoint": "sh", "commands": ["-c", "WRAPPED=1 {lang} {script}"]}, "1"),
        ("tool", {"entrypoint": "env", "commands": "WRAPPED=2"}, "2"),
        ("tool", {"entrypoint": "env", "commands": "WRAPPED=3 sh -c"}, "3"),
    ],
)
def test_an_entrypoint_and_commands_wrap_the_job(aim, gcp, project, tag, settings, said):
    aim(**settings)
    batch = Batch("wrapped", image=gcp.containers.image("busybox", tag))
    batch.shell('echo "${WRAPPED-plain}" > "$out"', outputs={"out": "said"})
    batch.run()
    assert project.read("said") == f"{said}\n"


def test_extra_runnables_go_before_and_after_and_see_the_workdir(aim, gcp, project):
    gcp.bucket.put("work/note", "third\n")
    last = {"imageUri": "busybox", "commands": ["sh", "-c", 'cat /mounted/note >> "$LEDGER"']}
    runnables = [
        {"container": last},
        {"script": {"text": 'echo first >> "$LEDGER"'}, "order": -1},
    ]
    aim(runnables=json.dumps(runnables), workdir_mount="/mounted")
    batch = Batch("ordered", image=DEFAULT_IMAGE)
    batch.shell('echo second >> "$LEDGER"')
    batch.run()
    assert [job.wait() for job in gcp.jobs.values()] == ["SUCCEEDED"]
    assert project.ledger() == ["first", "second", "third"]


def test_a_user_who_is_not_root_has_a_mount_and_the_gpus_driver_in_a_subnetwork(aim, gcp, project):
    gcp.subnetworks["lab-central"] = "lab"
    aim(machine_type="g2-standard-4", subnetwork="lab-central")
    gcp.bucket.put("data/deep/a", "read\n")
    batch = Batch("stock", image=gcp.containers.image("busybox", "user"))
    batch.shell(
        'cp /data/deep/a /data/deep/b; { cat /data/deep/b; nvidia-smi; ls "$LD_LIBRARY_PATH"; } > "$out"',
        outputs={"out": "seen"},
        mounts=[f"{gcp.bucket / 'data'}:/data"],
        gpus=1,
    )
    astray = batch.shell("true", settings={"subnetwork": "absent"})
    batch.run(check=False)
    assert project.read("seen") == "read\nGPU 0\nlibcuda.so.1\n"
    assert (astray.reason, astray.attempts) == ("setup", 1)


def test_a_job_over_its_memory_gets_more(aim, gcp, project):
    batch = Batch("hungry", image="busybox")
    job = batch.shell("dd if=/dev/zero of=/dev/null bs=48M count=1", memory="32MiB", retries=1)
    batch.run()
    assert job.attempts == 2
    asked = [job.group.task_spec.compute_resource.memory_mib for job in gcp.jobs.values()]
    assert asked == [32, 64]


def test_many_like_jobs_are_one_call_to_create_and_one_to_cancel(aim, gcp, project):
    aim(gather="1s")
    gcp.is_paused = True
    count = 10_000
    driver = project.start("map", 'echo "$index"', "--count", str(count))
    wait_for(lambda: sum(len(job.tasks) for job in list(gcp.jobs.values())) == count, 200)
    driver.send_signal(signal.SIGINT)
    project.finish(driver, 130)
    [request] = gcp.requests("CreateJob")
    assert request.job.task_groups[0].task_count == count
    assert request.ByteSize() < 10_000
    assert len(gcp.requests("CancelJob")) == 1
    assert gcp.bucket.relay.count("stat") < 50


def test_doctor_checks_the_project_and_the_bucket_and_runs_a_job(aim, gcp, project):
    checks = json.loads(project.cli("doctor", "--json").stdout)["checks"]
    said = "\n".join(check["message"] for check in checks)
    for words in ("API answers", "may create", "list, write and delete", "a probe job ran"):
        assert words in said
    assert gcp.bucket.keys() == []


def test_doctor_waits_as_long_as_the_service_takes_to_name_a_fault(aim, gcp, project, monkeypatch):
    gcp.is_paused = True
    hurry = []

    def clock():
        """The service names a silent VM after 1,080 s, which pass once it has the jobs."""
        if hurry:
            gcp.fatal_error, gcp.is_paused = "no VM has agent reporting correctly", False
        elif len(gcp.jobs) == 2:
            hurry.append(1080)
        return time.monotonic() + sum(hurry)

    monkeypatch.setattr(lone, "time", SimpleNamespace(monotonic=clock))
    said = CliRunner().invoke(doctor).output
    assert "roles/batch.agentReporter" in said


def test_doctor_says_what_is_missing_and_sends_no_job(aim, gcp, project):
    gcp.projects, gcp.lacking = {"my-project"}, {"batch.jobs.delete"}
    aim(workdir="gs://no-such-bucket/work")
    said = project.cli("doctor", status=1).stdout
    assert "you lack batch.jobs.delete; ask for the role roles/batch.jobsEditor" in said
    assert 'there is no bucket "gs://no-such-bucket"' in said
    env = {"GOOGLE_CLOUD_PROJECT": "usual"}
    said = project.cli("doctor", "--set", "project=typo", status=1, env=env).stdout
    assert "Permission denied on resource project typo); check the project's id" in said
    assert not gcp.jobs
