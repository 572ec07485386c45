"""`gbatch` with no action: the job that a config stands for, and what is said about it."""

import json
import re
from pathlib import Path

import pytest

CONFIGS = Path(__file__).parent / "configs"
NAMES = sorted(path.stem for path in CONFIGS.glob("*.yaml"))
CONTAINER = "{image_uri: busybox, entry_point: sh, commands: []}"


def task_of(job):
    return job["taskGroups"][0]["taskSpec"]


def variables_of(job):
    return task_of(job)["runnables"][0]["environment"]["variables"]


@pytest.mark.parametrize("name", NAMES)
def test_a_config_renders_as_its_reviewed_copy(config, gbatch, name):
    config(name)
    printed = re.sub(r'-[0-9a-f]{8}"', '-00000000"', gbatch().stdout)
    assert json.loads(printed) == json.loads((CONFIGS / f"{name}.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_reviewed_copy_is_what_the_sdk_would_write(name):
    from google.cloud.batch_v1 import Job
    from google.protobuf.json_format import MessageToDict, ParseDict

    reviewed = json.loads((CONFIGS / f"{name}.json").read_text())
    assert MessageToDict(ParseDict(reviewed, Job.pb()())) == reviewed


@pytest.mark.slow
def test_a_preview_loads_no_sdk_even_with_a_queue(project, config):
    flags = ["gbatch", "--config_file=c.yaml", "--pubsub", "--previous_job_id=try-12345678"]
    result = project.python("-X", "importtime", "-m", "batchyard", *flags)
    assert variables_of(json.loads(result.stdout))["TOPIC_ID"] == "try-12345678"
    assert "batchyard.gbatch.job" in result.stderr
    assert not re.search(r"\| +(google\.|grpc)", result.stderr)


def test_a_sound_config_gets_no_warning_and_a_new_id_each_time(gbatch):
    first, second = gbatch(), gbatch()
    assert first.stderr == ""
    assert re.fullmatch("try-[0-9a-f]{8}", variables_of(first.job)["JOB_ID"])
    assert variables_of(first.job) != variables_of(second.job)


def test_the_project_is_the_flags_then_the_variables_then_the_files(config, gbatch, monkeypatch):
    config(network="n", subnetwork="s")
    assert "projects/lab-project/global" in gbatch().stdout
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "from-variable")
    assert "projects/from-variable/global" in gbatch().stdout
    assert "projects/from-flag/global" in gbatch("--project_id", "from-flag").stdout


@pytest.mark.parametrize("nothing", ["", "~", "null", "''"])
def test_an_entry_point_with_no_value_leaves_the_image_its_own(config, gbatch, nothing):
    config(container=f"{{image_uri: busybox, entry_point: {nothing}, commands: ['null']}}")
    container = task_of(gbatch().job)["runnables"][0]["container"]
    assert (container.get("entrypoint"), container["commands"]) == (None, ["null"])


def test_the_volumes_flag_replaces_the_buckets_and_keeps_nfs(config, gbatch):
    config("render")
    task = task_of(gbatch("--volumes", "one:/mnt/disks/1  gs://two/x/:/mnt/disks/2").job)
    assert [volume.get("gcs") for volume in task["volumes"]] == [
        None,
        {"remotePath": "one"},
        {"remotePath": "two/x/"},
    ]


@pytest.mark.parametrize(
    ("flags", "is_on"),
    [
        (["--debug"], True),
        (["-debug=True", "--nocreate_job", "--list_jobs=false", "--delete_job="], True),
        (["--debug", "--nodebug"], False),
    ],
)
def test_flags_may_be_spelt_as_python_batch_takes_them(gbatch, flags, is_on):
    result = gbatch(*flags)
    assert result.job["labels"] == {"env": "hpc", "type": "hpc"}
    assert ('"boot_disk_mib": 102400' in result.stderr) == is_on


WARNINGS = [
    ({"memory_mib": None}, "reject the default memory_mib of 102400, as n2-standard-4 has 16GiB"),
    ({"cpu_milli": 3000, "task_count_per_node": 2}, "do not fit on one machine"),
    ({"job_prefix": "My_"}, 'line 3: Google Batch will reject the job id "My_'),
    ({"project_id": "<mine>"}, 'reject the project "<mine>"'),
    ({"region": "us-east1-b"}, 'reject the region "us-east1-b"'),
    ({"labels": "{env: Prod}"}, 'reject the label "env": "Prod"'),
    ({"labels": "{goog-x: y}"}, "reserved"),
    ({"task_count": "100_001"}, "a task_count above 100,000"),
    ({"volumes": "[{bucket_name: <b>, gcs_path: /b}]"}, '"<b>" cannot be a bucket\'s name'),
    ({"container": CONTAINER, "script_text": None, "nfs_server": "x"}, "set nfs_path below"),
    ({"allowed_locations": "zones/us-west1-a"}, 'write it like "regions/us-east1"'),
    ({"network": "n"}, "wants subnetwork with network"),
    ({"no_external_ip_address": "y"}, "wants network and subnetwork with"),
    ({"accelerator": "{type: t, count: 1}"}, "no drivers"),
    ({"task_cuont": 2}, 'line 7: the key "task_cuont" is ignored; did you mean "task_count"?'),
    ({"region": "us-west1\nregion: us-east1"}, '"region" is repeated from line 2; this one counts'),
    ({"template_link": "t"}, "machine_type is ignored"),
    ({"labels": '{"\\e[2J": x}'}, r'"\x1b[2J"'),
]


@pytest.mark.parametrize(("keys", "words"), WARNINGS)
def test_a_doubtful_config_renders_with_one_warning(config, gbatch, keys, words):
    config(**keys)
    result = gbatch()
    [line] = result.stderr.splitlines()
    assert line.startswith("batchyard: warning: c.yaml") and words in line
    assert result.job


FAULTS = [
    ({"region": None}, [], "needs the key region"),
    ({"project_id": None}, [], "add project_id, or give --project_id"),
    ({"script_text": None, "scrip_text": "x"}, [], 'did you mean "script_text"?'),
    ({"machine_type": "~"}, [], "add machine_type or template_link"),
    (
        {"task_count": "010"},
        [],
        'line 7: task_count must be a plain whole number from 1, not "010"',
    ),
    ({"task_count": "9" * 5000}, [], "task_count must be"),
    ({"parallelism": "[1]"}, [], "parallelism must be text, but is a list"),
    ({"install_gpu_drivers": "maybe"}, [], "must be true or false"),
    ({"install_gpu_drivers": ""}, [], "has no value; write true or false"),
    ({"container": "{image_uri: busybox}"}, [], "container needs the key entry_point"),
    ({"container": CONTAINER.replace("busybox", "''")}, [], "line 7: image_uri is empty"),
    ({"container": CONTAINER.replace("busybox", "~")}, [], "line 7: image_uri is empty"),
    ({"nfs_server": "10.0.0.2:/share"}, [], "put the export in nfs_remote_path"),
    ({}, ["--volumes", "gs://bucket"], 'write the volume "gs://bucket" as BUCKET:/PATH'),
    ({"jobs": "{}"}, [], "not a python-batch config"),
    ({}, ["--volumes", "bucket"], 'write the volume "bucket" as BUCKET:/PATH'),
    ({}, ["--volumes", "a:data"], "must start with /"),
    ({}, ["--volumes", "a:/d b:/d/"], "two volumes are at"),
    ({}, ["--volumes", "./here:/d"], "only `run` can mount"),
    ({}, ["--list_jobs", "--delete_job", "x"], "do not go together"),
]


@pytest.mark.parametrize(("keys", "flags", "words"), FAULTS)
def test_bad_input_is_refused_with_its_cause(config, gbatch, keys, flags, words):
    config(**keys)
    result = gbatch(*flags, status=2)
    assert words in result.stderr
    assert result.stdout == ""
