"""What would be sent to AWS Batch, and what is refused first. Nothing here reaches a service."""

import json
import re
from pathlib import Path

import pytest

from batchyard import Batch, InvalidInput
from batchyard.backends.abilities import DEFAULT_IMAGE
from batchyard.backends.aws_batch import sizes
from batchyard.backends.aws_batch.backend import AwsBatchBackend
from batchyard.backends.remote.shipping.bundle import boot_program
from testbeds.aws import rules
from testbeds.aws.endpoint import validate

REVIEWED = Path(__file__).parent / "reviewed"
TARGET = """
default = "aws"
[targets.aws]
backend = "aws-batch"
region = "eu-west-1"
workdir = "s3://my-bucket/work"
queue = "main"
"""
ROLES = {"job_role": "jobs", "execution_role": "arn:aws:iam::111122223333:role/team/execution"}
FARGATE = ROLES | {"fargate": True}
CASES = {
    "scripts": """
        [batch.shell("true", name=f"align/{n}", image="biocontainers/bwa:v0.7.17") for n in range(3)]
    """,
    "function": 'batch.python(print, name="one", memory="1GiB", time="90s")',
    "everything": f"""
        batch.shell(
            "true", name="träin (1)", image="busybox", cpu=2.5, memory="6GB", gpus=2, spot=True,
            secrets={{"TOKEN": "aws:lab/token"}},
            mounts=[
                "nfs://fs-0123abcd.efs.eu-west-1.amazonaws.com/hg38:/ref:ro",
                "DATA=nfs://fs-0123abcd/fsap-0456",
            ],
            settings={ROLES} | dict(
                spot_queue="cheap", log_group="/lab/jobs", share_identifier="lab",
                tags={{"grant": 17}},
                overrides=dict(
                    container={{"linuxParameters": {{"sharedMemorySize": "64"}}}},
                    task={{"enableExecuteCommand": True}},
                    definition={{"schedulingPriority": 5}},
                    submit={{"timeout": {{"attemptDurationSeconds": 600}}}},
                ),
            ),
        )
    """,
    "fargate": f"""
        batch.shell("true", name="a", image="busybox", cpu=3, disk="50GiB", settings={FARGATE})
        batch.shell("true", name="b", cpu=0.25, settings={FARGATE} | dict(public_ip=True))
    """,
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_dry_run_shows_the_reviewed_requests_without_credentials(project, case):
    project.write("batchyard.toml", TARGET)
    lines = re.sub(r"(?m)^ {8}", "", CASES[case])
    project.write("x.py", f'import batchyard\nbatch = batchyard.Batch("x")\n{lines}\nbatch.run()')
    said = project.cli("run", "x.py", "--dry-run", "--show-requests", "--json").stdout
    text = json.dumps(json.loads(said)["requests"])
    real = text.replace("PARTITION", "aws").replace("ACCOUNT", "111122223333")
    for request in json.loads(real):
        validate("batch", request["operation"], request["body"])
        if request["operation"] == "RegisterJobDefinition":
            rules.check_definition(request["body"])
    # What changes with our runtime's code, or with Python's version.
    text = text.replace(json.dumps(boot_program("s3")), '"BOOT"').replace(DEFAULT_IMAGE, "PYTHON")
    text = re.sub(r'"w=.*?exec sh \\"\$w\\""', '"WAIT"', text)
    text = re.sub(r'("BATCHYARD_ORDERS", "value": )".*?[^\\]"', r'\1"ORDERS"', text)
    text = re.sub(r"batchyard-[0-9a-f]{24}", "batchyard-DIGEST", text)
    assert json.loads(text) == json.loads((REVIEWED / f"{case}.json").read_text())


def test_our_fargate_sizes_are_those_of_the_services_model():
    assert set(sizes._FARGATE_SIZES) == rules.fargate_sizes()


@pytest.mark.parametrize("has_stager", [False, True])
def test_fargate_gets_a_size_that_it_has_and_that_is_enough(has_stager):
    for cpu in (1, 250, 251, 1000, 3000, 8000, 17_000):
        for mebibytes in (0, 1, 512, 1537, 4096, 30_000, 31_000, 130_000, 240_000):
            job, stager = sizes.sizes(cpu, mebibytes << 20, has_stager, fargate=True)
            vcpus, memory = map(sum, zip(job, stager or (0, 0), strict=True))
            assert rules.is_fargate_size(vcpus, memory)
            assert vcpus >= cpu / 1000 and job.vcpus > 0 and job.mebibytes >= mebibytes


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [
        ({"gpus": 1}, FARGATE, "Fargate has no GPUs"),
        ({"cpu": 33}, FARGATE, "largest task has 32 vCPUs"),
        ({"memory": "244GiB"}, FARGATE, "largest task"),
        ({"disk": "201GiB"}, FARGATE, "at most 200 GiB"),
        ({}, {"fargate": True}, 'Fargate needs the setting "execution_role"'),
        ({}, FARGATE | {"job_role": ""}, 'Fargate needs the setting "job_role"'),
        ({"disk": "31GiB"}, {}, '"instance_disk" says that its machines have 30'),
        ({"secrets": {"A": "aws:a"}}, {}, 'secrets needs the setting "execution_role"'),
        ({"secrets": {"A": "env:HOME"}}, ROLES, "only aws: references"),
        ({"mounts": ["nfs://server/export:/x"]}, {}, "mounts only EFS"),
        ({"mounts": ["nfs://fs-01:/batchyard/x"]}, {}, "choose another path"),
        ({"mounts": ["s3://bucket:/x"]}, {}, "make it an input"),
        ({"image": "a" * 256}, {}, "as the name of an image"),
        ({}, {"region": "us-east-1"}, "holds for all jobs"),
    ],
)
def test_what_batch_cannot_give_is_refused_with_the_reason(project, options, settings, cause):
    project.write("batchyard.toml", TARGET)
    batch = Batch("refused")
    batch.shell("true", settings=settings, **options)
    with pytest.raises(InvalidInput, match=cause):
        batch.run(dry_run=True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, 'more settings.* queue = "my-queue", workdir = .* infra aws up'),
        ({"workdir": "gs://b/w"}, 'is not like "s3://my-bucket/work"'),
        ({"queue": "my queue"}, "queue: 'my queue' is not a job queue's name"),
        ({"job_role": "arn:aws:iam::111122223333:user/ada"}, "job_role: .* is not a role's name"),
        ({"region": "eu-west-1a"}, "is not a region"),
        ({"share_identifier": "a-b"}, "letters and digits"),
        ({"queue_wait": "long"}, "queue_wait: "),
        ({"tags": {"aws:x": "y"}}, "kept for AWS"),
        ({"tags": {"a": "b;c"}}, "tags: 'b;c' must be"),
        ({"tags": {str(n): "" for n in range(46)}}, "can have 45"),
        ({"overrides": {"containers": {}}}, 'did you mean "container"'),
        ({"overrides": {"container": {"ulimit": []}}}, 'did you mean "ulimits"'),
        ({"overrides": {"container": {"ulimits": [{"name": "a"}]}}}, r"ulimits\[0\] needs"),
        ({"overrides": {"container": {"privileged": "very"}}}, "must be true or false"),
        ({"overrides": {"container": {"command": ["x"]}}}, "batchyard sets it"),
        ({"overrides": {"submit": {"retryStrategy": {"attempts": 3}}}}, "batchyard sets it"),
        ({"overrides": {"task": {"pidMode": "host"}}}, "a lone container has none"),
        ({"overrides": {"submit": 3}}, "submit must be a table"),
    ],
)
def test_a_wrong_setting_is_named(settings, cause):
    with pytest.raises(ValueError, match=cause):
        AwsBatchBackend.parse_settings(settings)


@pytest.mark.slow
def test_the_stager_has_settings_of_its_own_and_docker_names_work(project):
    project.write(
        "batchyard.toml",
        f"""{TARGET}
stager_memory = "1GiB"
overrides.stager.environment = [{{ name = "HTTPS_PROXY", value = "http://proxy:3128" }}]
overrides.stager.repositoryCredentials.credentialsParameter = "arn:login"
""",
    )
    flags = ["--count=1", "--image=docker://ubuntu", "-n", "--show-requests", "--json"]
    body = json.loads(project.cli("map", "true", *flags).stdout)["requests"][0]["body"]
    stager, job = body["ecsProperties"]["taskProperties"][0]["containers"]
    assert rules.asked(stager, "MEMORY") == 1024 and "repositoryCredentials" in stager
    assert [each["name"] for each in stager["environment"]] == ["AWS_DEFAULT_REGION", "HTTPS_PROXY"]
    assert job["image"] == "ubuntu" and "ARRAY_INDEX" not in "".join(job["command"])


@pytest.mark.slow
@pytest.mark.xdist_group("buckets")
def test_inputs_that_cannot_fit_on_a_shared_disk_are_warned_of(project, s3, capsys):
    project.write("batchyard.toml", f'{TARGET}instance_disk = "1000B"')
    s3.put("far", "x" * 200), project.write("near", "x" * 100)
    for cpu, is_warned in ((4, True), (8, False)):
        batch = Batch("full", cpu=cpu)
        for number in range(9):
            batch.shell("true", name=f"j{number}", inputs={"a": s3 / "far", "b": "near"})
        batch.run(dry_run=True)
        assert ("and 3 like jobs that may share" in (said := capsys.readouterr().err)) == is_warned
        assert ("of disk" in said) == is_warned
