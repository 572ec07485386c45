"""What is said to Google Batch, and which settings are refused. No service is needed."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from google.cloud import batch_v1

from batchyard import Batch, InvalidInput
from batchyard.api.targets import target_finder
from batchyard.backends.abilities import DEFAULT_IMAGE
from batchyard.backends.base import Context, Submission
from batchyard.backends.google_batch import names, raw
from batchyard.backends.google_batch.backend import GoogleBackend
from batchyard.backends.remote.shipping import bundle
from batchyard.core.options import Options, parse_options
from batchyard.journal.layout import Layout
from testbeds.google_batch import rules

REVIEWED = Path(__file__).parent / "requests"
LEAST = {"project": "my-project", "region": "us-central1", "workdir": "gs://bucket/work"}
MASKS = {
    re.escape(DEFAULT_IMAGE): "python:3.X-slim",
    r'(?<="requestId": ")[-\w]{36}': "UUID",
    r'(?<="BATCHYARD_ORDERS": ").*(?=")': "ORDERS",
    r'\bw=.*meeting.*\$w\\"': "WAIT",
    r"start-\w{12}": "start-DIGEST",
}
"""What differs from run to run, and what all clouds share."""
SPOT = {"allocationPolicy": {"instances": [{"policy": {"provisioningModel": "SPOT"}}]}}
TARGET = """
default = "gcp"
[targets.gcp]
backend = "google-batch"
project = "my-project"
region = "us-central1"
"""


def check_rules(body):
    rules.check(batch_v1.CreateJobRequest.pb(batch_v1.CreateJobRequest.from_json(json.dumps(body))))


def job_for(options=Options(), batch="b", job="j", count=1, root="/nonexistent", **settings):  # noqa: B008
    settings = GoogleBackend.parse_settings(LEAST | settings)
    context = Context(Layout(root, batch), None, read_only=True)
    asked = {"job": job, "cpu": options.cpu, "memory": options.memory_bytes}
    if options.given:
        mounts = [{"source": mount.source, "path": mount.path} for mount in options.mounts]
        asked |= {"script": "true", "provisions": {"image": options.image, "mounts": mounts}}
    attempts = [asked | {"key": f"0a1b2c3d-{n}"} for n in range(count)]
    submissions = [Submission(attempt, settings, options) for attempt in attempts]
    [request] = GoogleBackend(settings, context).requests(submissions)
    check_rules(request.body)
    return request.body["job"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "everything"])
def test_a_dry_run_shows_the_reviewed_requests_without_credentials(project, name):
    for suffix, file in ((".toml", "batchyard.toml"), (".yaml", "b.yaml")):
        project.write(file, (REVIEWED / name).with_suffix(suffix).read_text())
    nowhere = "http://127.0.0.1:9"
    env = {"LOGNAME": "Zoë O'Neil", "CLOUDSDK_API_ENDPOINT_OVERRIDES_BATCH": nowhere}
    env["STORAGE_EMULATOR_HOST"] = nowhere
    shown = project.cli("run", "b.yaml", "--dry-run", "--show-requests", "--json", env=env)
    requests = json.loads(shown.stdout)["requests"]
    for request in requests:
        check_rules(request["body"])
    text = json.dumps(requests, indent=1) + "\n"
    text = text.replace(json.dumps(bundle.boot_program("gs"))[1:-1], "BOOT")
    for pattern, mask in MASKS.items():
        text = re.sub(pattern, mask, text)
    assert text == (REVIEWED / f"{name}.json").read_text()


@pytest.mark.parametrize(
    "text", ["", "-", "9", "A" * 300, "解析", "x_-_y.", "DOMAIN\\user@host", "$(id) 'q'\n", "ß"]
)
def test_any_name_gives_a_valid_id_and_valid_labels(text, monkeypatch):
    monkeypatch.setenv("LOGNAME", text)
    job = job_for(batch=text or "b", job=text or "j", job_prefix=text)
    assert job["labels"] == job["allocationPolicy"]["labels"]
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,21}(?<!-)", names.id_prefix(text))


def test_an_instance_template_stands_alone():
    job = job_for(Options(gpus=1000, spot=True), instance_template="my-template", logs="none")
    assert job["allocationPolicy"]["instances"] == [
        {"instanceTemplate": "my-template", "installGpuDrivers": True}
    ]
    assert "logsPolicy" not in job


@pytest.mark.parametrize(("gpus", "count", "tasks"), [(2000, 2, 1), (1000, 1, 1), (250, 1, 4)])
def test_tasks_share_a_gpu_only_if_they_ask_for_a_share(gpus, count, tasks):
    job = job_for(Options(gpus=gpus), count=9, accelerator="nvidia-l4", tasks_per_node=8)
    [instance] = job["allocationPolicy"]["instances"]
    assert instance["policy"]["accelerators"] == [{"type": "nvidia-l4", "count": count}]
    group = job["taskGroups"][0]
    assert group["taskCountPerNode"] == tasks
    orders = group["taskSpec"]["environment"]["variables"]["BATCHYARD_ORDERS"]
    assert json.loads(orders)["gpus"] == count


@pytest.mark.parametrize(
    ("mebibytes", "settings", "tasks"),
    [
        (0, {}, 0),
        (12_000, {}, 2),
        (100, {}, 8),
        (0, {"tasks_per_node": 20}, 8),
        (0, {"tasks_per_node": 3}, 3),
    ],
)
def test_a_vm_gets_no_more_tasks_than_its_cores_and_memory_hold(mebibytes, settings, tasks):
    job = job_for(
        Options(memory=mebibytes << 20), count=99, machine_type="n2-standard-8", **settings
    )
    assert job["taskGroups"][0].get("taskCountPerNode", 0) == tasks


def test_as_many_labels_as_are_allowed_fit():
    labels = {f"k{n}": "" for n in range(57)}
    assert len(job_for(labels=labels, service_account="a@b")["labels"]) == 61


def test_a_job_without_gpus_gets_none_and_no_drivers():
    assert "instances" not in job_for(accelerator="nvidia-l4")["allocationPolicy"]


@pytest.mark.parametrize(
    ("settings", "network", "subnetwork"),
    [
        ({}, "my-project/global/networks/default", "my-project/regions/us-central1/subnetworks/default"),
        (
            {"network": "projects/host/global/networks/n", "subnetwork": "s"},
            "host/global/networks/n",
            "host/regions/us-central1/subnetworks/s",
        ),
    ],
)  # fmt: skip
def test_networks_are_spelt_in_full(settings, network, subnetwork):
    policy = job_for(no_external_ip_address=True, **settings)["allocationPolicy"]["network"]
    assert policy["networkInterfaces"] == [
        {
            "network": f"projects/{network}",
            "subnetwork": f"projects/{subnetwork}",
            "noExternalIpAddress": True,
        }
    ]


def test_raw_json_has_the_last_word_in_either_spelling():
    patch = {
        "allocation_policy": {"instances": [{"install_gpu_drivers": "false"}]},
        "taskGroups": [{"taskSpec": {"maxRetryCount": 0}}],
    }
    for written in (patch, json.dumps(patch)):
        job = job_for(Options(gpus=1000), count=2, machine_type="g2-standard-4", job_json=written)
        assert job["allocationPolicy"]["instances"] == [
            {"policy": {"machineType": "g2-standard-4"}, "installGpuDrivers": False}
        ]
        assert job["taskGroups"][0]["taskSpec"]["maxRetryCount"] == 0
        assert job["taskGroups"][0]["taskCount"] == 2


def spec_for(options, **settings):
    spec = job_for(parse_options(options)[0], **settings)["taskGroups"][0]["taskSpec"]
    return spec | {runnable["displayName"]: runnable for runnable in spec["runnables"]}


def test_a_mount_serves_any_user_and_names_who_pays(project):
    project.write("batchyard.toml", '[buckets."gs://dear"]\nrequester_pays = true')
    asked = {"image": "docker://ubuntu", "mounts": ["gs://dear/x:/a", "gs://free:/b"]}
    spec = spec_for(asked, root=str(project.folder))
    dear, free = (set(volume["mountOptions"]) for volume in spec["volumes"])
    assert dear - free == {"--billing-project my-project"} and "-o allow_other" in free
    assert spec["job"]["container"]["imageUri"] == "ubuntu"
    assert spec["stager"]["container"]["imageUri"] == f"mirror.gcr.io/library/{DEFAULT_IMAGE}"


def test_a_gpu_job_finds_the_driver_after_its_images_own_libraries():
    job = spec_for({"image": "ubuntu", "gpus": 1}, accelerator="nvidia-l4")["job"]["container"]
    command = [job["entrypoint"], *job["commands"][:3], "printenv", "LD_LIBRARY_PATH"]
    for own, start in (({}, ""), ({"LD_LIBRARY_PATH": "/own"}, "/own:")):
        said = subprocess.check_output(command, env={"PATH": "/usr/bin:/bin"} | own, text=True)
        assert said == f"{start}/usr/local/nvidia/lib64\n"


def test_the_jobs_container_takes_raw_fields_and_sees_raw_volumes():
    volume = {"deviceName": "d", "mountPath": "/mnt/disks/d"}
    fields = {"username": "me", "options": "--init", "volumes": ["/a:/b"]}
    patch = {"taskGroups": [{"taskSpec": {"volumes": [volume]}}]}
    spec = spec_for({"image": "private/tool", "memory": "1GiB"}, container=fields, job_json=patch)
    job, pull, stager = (spec[name]["container"] for name in ("job", "pull", "stager"))
    assert job["username"] == pull["username"] == "me" and "username" not in stager
    assert job["volumes"][1:] == ["/mnt/disks/d:/mnt/disks/d", "/a:/b"]
    assert re.fullmatch("--memory=1024m .* --init", job["options"])


def test_commands_go_around_a_script_with_no_image():
    text = spec_for({"image": ""}, commands="echo around")["job"]["script"]["text"]
    assert subprocess.check_output(["sh", "-c", text], text=True).startswith("around sh -c w=")


def test_a_network_or_a_subnetwork_may_stand_alone():
    def interface(**settings):
        return job_for(**settings)["allocationPolicy"]["network"]["networkInterfaces"][0]

    subnetwork = "projects/my-project/regions/us-central1/subnetworks/n"
    assert interface(network="n")["subnetwork"] == subnetwork
    assert interface(subnetwork="n") == {"subnetwork": subnetwork}


@pytest.mark.parametrize(
    ("machine", "tasks"), [("c4-standard-16", 3), ("z9-highmem-16", 6), ("z9-odd", 1)]
)
def test_no_machine_type_is_overbooked(machine, tasks):
    job = job_for(Options(memory=16 << 30), count=99, machine_type=machine)
    assert job["taskGroups"][0]["taskCountPerNode"] == tasks


def test_googles_own_switches_are_labels_of_the_job_alone():
    job = job_for(labels={"goog-batch-skip-quota-check": "true"})
    assert job["labels"].keys() - job["allocationPolicy"]["labels"] == {names.SWITCHES[0]}


def test_runnables_keep_their_order():
    entries = [
        {"script": {"text": t}, "order": n} for t, n in zip("abcd", (1, -1, 0, "-2"), strict=True)
    ]
    sides = raw.runnables([*entries, {"script": {"text": "e"}}])
    assert [[runnable["script"]["text"] for runnable in side] for side in sides] == [
        ["d", "b"],
        ["c", "e", "a"],
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"project": "", "region": ""}, 'project = "my-project", region = "us-central1"'),
        ({"project": "My Project"}, "project: 'My Project' is not a project's id"),
        ({"region": "us-central1-a"}, "is not a region"),
        ({"workdir": "s3://b/w"}, 'must be like "gs://my-bucket/work"'),
        ({"allowed_locations": ["zones/us-west1-a"]}, 'not a zone of the region "us-central1"'),
        ({"service_account": "me"}, "NAME@PROJECT"),
        ({"container": {"imageUri": "x"}}, "imageUri cannot be given"),
        ({"container": {"user": "x"}}, "has no field 'user'"),
        ({"network": "n", "subnetwork": "regions/us-west1/subnetworks/s"}, "not in the region"),
        ({"instance_template": "t", "machine_type": "e2-micro"}, "keep one of the two"),
        ({"boot_disk": "10GiB"}, "at least 30 GB"),
        ({"parallelism": 5001}, "from 1 to 5,000"),
        ({"tasks_per_node": -1}, "from 1 to 20"),
        ({"labels": {"team": "Dr. Who"}}, 'write "dr-who"'),
        ({"labels": {"goog-x": "y"}}, "keeps for itself"),
        ({"labels": {"1st": "y"}}, "must begin with a letter"),
        ({"labels": {f"k{n}": "" for n in range(58)}}, "there can be 57"),
        ({"logs": "stackdriver"}, '"cloud-logging", "none" or an absolute path'),
        ({"commands": "say 'it"}, "commands: No closing quotation"),
        ({"entrypoint": "a\0b"}, "NUL"),
        ({"endpoint": "ftp://x"}, "endpoint: 'ftp://x' is not like"),
        ({"runnables": [{"scrpt": {}}]}, "entry 1 has no field 'scrpt'; did you mean \"script\""),
        ({"runnables": [{"order": "first"}]}, "order must be a whole number"),
        ({"runnables": [{"barrier": {}}]}, "needs script.text"),
        ({"runnables": '{"script": 1}'}, "must be a list of tables"),
        ({"job_json": "job.json"}, "the file's text, not its name"),
        ({"job_json": "[]"}, "must be a table"),
        ({"job_json": "[" * 100_000}, "nested too deeply"),
        ({"job_json": " " * 1_000_000}, "over 900,000 bytes"),
        ({"job_json": {"logPolicy": {}}}, 'did you mean "logsPolicy"'),
        ({"job_json": {"logsPolicy": {"destination": "X"}}}, "one of CLOUD_LOGGING, PATH"),
        ({"job_json": {"priority": "high"}}, "priority must be a whole number, not 'high'"),
        ({"job_json": {"taskGroups": [{"taskSpec": {"maxRunDuration": "1h"}}]}}, "maxRunDuration"),
        ({"instance_template": "t", "job_json": SPOT}, "cannot go with an instance_template"),
        ({"job_json": {"taskGroups": {}}}, "taskGroups must be a list"),
        ({"job_json": {"taskGroups": [{}, {}]}}, "only one entry"),
        ({"job_json": {"taskGroups": [{"task_count": 3}]}}, r"taskGroups\[0\].taskCount cannot"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        GoogleBackend.parse_settings(LEAST | settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 1}, "its gpus need the setting accelerator"),
        ({"gpus": 2, "settings": {"machine_type": "g2-standard-4"}}, "which has 1 GPU"),
        ({"time": "15d"}, "over the 14 days"),
        ({"cpu": 4, "settings": {"machine_type": "n2-standard-2"}}, "has 2 cores and 8"),
        ({"secrets": {"A": "env:A"}}, "only gcp: references"),
        ({"secrets": {"A": "gcp:a b"}}, "must be gcp:NAME"),
        ({"mounts": ["s3://b:/data"]}, "no job can mount that bucket"),
        ({"settings": {"region": "us-west1"}}, "one job cannot override it"),
    ],
)
@pytest.mark.slow
def test_a_job_that_cannot_run_there_is_refused_before_any_starts(project, gcs, options, message):
    project.write("batchyard.toml", f'{TARGET}workdir = "{gcs / "work"}"')
    batch = Batch("refused")
    batch.shell("true", **options)
    with pytest.raises(InvalidInput, match=message):
        batch.run(dry_run=True)


def test_the_usual_variable_beats_the_file_and_a_workdir_may_lie_under_cwd(project, monkeypatch):
    project.write("batchyard.toml", TARGET + 'workdir = "w"\ndefaults.cwd = "gs://b/study/"')

    def settings():
        return target_finder(str(project.folder), None)("").settings

    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT", raising=False)
    assert settings() == LEAST | {"workdir": "gs://b/study/w"}
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "usual")
    assert settings()["project"] == "usual"
    monkeypatch.setenv("BATCHYARD_GCP_PROJECT", "own")
    assert settings()["project"] == "own"
