"""The template, and the choices that it is built from."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from batchyard.core.errors import InvalidInput
from batchyard.infra.choices import Choices, restored
from batchyard.infra.template import template

REVIEWED = Path(__file__).parent / "reviewed_template.json"
EVERYTHING = Choices(
    prefix="a-long-prefix-of-24-char",
    capacity="both",
    instance_types=("c7i", "g6.xlarge"),
    machines={"c7i.large": 2, "c7i.16xlarge": 64, "c7i.48xlarge": 192, "g6.xlarge": 4},
    min_vcpus=2,
    vpc="vpc-0a1b2c3d",
    subnets=("subnet-0a1b2c3d", "subnet-1a1b2c3d"),
    read_buckets=("s3://genomes/hg38/", "s3://lab-*"),
    write_buckets=("s3://results/team",),
    secrets=("token", "arn:aws:ssm:us-east-1:111122223333:parameter/key"),
    job_policies=("arn:aws:iam::111122223333:policy/more",),
)


def test_the_default_template_is_the_reviewed_one(infra):
    assert json.loads(infra("plan", "--json").stdout) == json.loads(REVIEWED.read_text())


@pytest.mark.slow
def test_cfn_lint_accepts_each_form_of_the_template_in_each_partition():
    from cfnlint.api import ManualArgs, lint

    def faults(document):
        config = ManualArgs(regions=["us-east-1", "cn-north-1", "us-gov-west-1"])
        return [str(match) for match in lint(json.dumps(document), config=config)]

    kept = Choices(capacity="spot", zones=("a", "c", "d"), bucket_exists=True, queue="Q_1")
    for choices in (Choices(), EVERYTHING, kept):
        assert faults(template(choices)) == []
    wrong = template(Choices())
    wrong["Resources"]["Queue"]["Properties"]["Name"] = "x"
    assert faults(wrong)


def test_nothing_is_billed_by_the_hour_by_default():
    parts = template(Choices(capacity="both"))["Resources"]
    kinds = {part["Type"].split("::")[2] for part in parts.values()}
    assert not kinds & {"NatGateway", "EIP", "VPCEndpoint", "Key", "Instance", "Volume"}
    for name in ("OnDemandMachines", "SpotMachines"):
        assert parts[name]["Properties"]["ComputeResources"]["MinvCpus"] == 0


def allows(role, action, arn):
    """What the role's own policy says, in a partition that is not the usual one."""
    text = json.dumps(template(EVERYTHING)["Resources"][role]["Properties"])
    for name, value in {"Partition": "aws-cn", "Region": "r", "AccountId": "1"}.items():
        text = text.replace(f"${{AWS::{name}}}", value)
    part = json.loads(text, object_hook=lambda found: found.get("Fn::Sub", found))
    [policy] = part.get("Policies", [part])
    return any(
        action in statement["Action"] and fnmatchcase(arn, pattern)
        for statement in policy["PolicyDocument"]["Statement"]
        for pattern in statement["Resource"]
    )


S3, OWN = "arn:aws-cn:s3:::", f"arn:aws-cn:s3:::{EVERYTHING.prefix}-1-r"
SECRET = "arn:aws-cn:secretsmanager:r:1:secret:"
LOGS = "arn:aws-cn:logs:r:1:log-group:"


@pytest.mark.parametrize(
    ("role", "actions", "allowed", "denied"),
    [
        (
            "JobRole",
            "s3:PutObject s3:DeleteObject s3:AbortMultipartUpload",
            [f"{OWN}/work/b/temp/x", f"{S3}results/team/x"],
            [f"{OWN}/results/x", f"{OWN}/workshop", f"{S3}genomes/hg38/x", f"{S3}results/teams/x"],
        ),
        (
            "JobRole",
            "s3:GetObject",
            [f"{OWN}/data/x", f"{S3}genomes/hg38/x", f"{S3}lab-2/x", f"{S3}results/team/x"],
            [f"{S3}genomes/hg19/x", f"{S3}other/x"],
        ),
        ("JobRole", "s3:ListBucket", [OWN, f"{S3}genomes"], [f"{S3}other"]),
        (
            "JobRole",
            "sqs:ReceiveMessage sqs:DeleteMessage sqs:ChangeMessageVisibility",
            ["arn:aws-cn:sqs:r:1:batchyard-x"],
            ["arn:aws-cn:sqs:r:1:orders"],
        ),
        ("JobRole", "secretsmanager:GetSecretValue", [], [f"{SECRET}token-a1B2c3"]),
        (
            "ExecutionRole",
            "secretsmanager:GetSecretValue",
            [f"{SECRET}token-a1B2c3"],
            [f"{SECRET}token-of-root-a1B2c3"],
        ),
        ("ExecutionRole", "ssm:GetParameters", [EVERYTHING.secrets[1]], ["arn:aws:ssm:r:1:other"]),
        (
            "ExecutionRole",
            "logs:CreateLogStream logs:PutLogEvents",
            [f"{LOGS}/batchyard/{EVERYTHING.prefix}:log-stream:a/b"],
            [f"{LOGS}/other:log-stream:a"],
        ),
        ("ExecutionRole", "ecr:BatchGetImage", ["arn:aws-cn:ecr:r:1:repository/bwa"], []),
        ("ExecutionRole", "s3:GetObject", [], [f"{OWN}/work/x"]),
    ],
)
def test_a_role_may_do_its_work_and_no_more(role, actions, allowed, denied):
    for action in actions.split():
        assert [arn for arn in allowed + denied if allows(role, action, arn)] == allowed


def test_no_partition_is_written_out():
    assert not re.search(r"arn:aws", json.dumps(template(Choices(secrets=("token",)))))


def test_choices_come_back_from_a_template_and_newer_ones_are_refused():
    deployed = template(EVERYTHING)
    assert restored(deployed, "lab") == EVERYTHING
    deployed["Metadata"]["batchyard"]["format"] = 3
    with pytest.raises(InvalidInput, match="newer batchyard"):
        restored(deployed, "lab")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--prefix My_Lab", "lowercase letters"),
        ("--prefix=", "lowercase letters"),
        ("--target a.b", "use letters, digits"),
        ("--disk 10GiB", "from 30GiB to 16TiB"),
        ("--disk " + "9" * 400, "--disk"),
        ("--disk lots", "cannot read 'lots' as a size"),
        ("--min-vcpus 300", "above --max-vcpus, 256"),
        ("--instance-type C5.Large", "such as c7i.4xlarge"),
        ("--vpc default", "such as vpc-"),
        ("--vpc vpc-0a1b2c3d", "must be given together"),
        ("--subnet " + ",".join(f"subnet-{n:08}" for n in range(17)), "16 of these, not 17"),
        ("--read-bucket genomes", "s3://BUCKET"),
        ("--write-bucket s3://b/${AWS::Region}", "no $ or ?"),
        ("--secret ${JobRole}", "a secret's name"),
        ("--job-policy ReadOnly", "ARN of a managed policy"),
    ],
)
def test_a_wrong_flag_is_refused_with_what_to_write(infra, flags, words):
    assert words in infra("plan", *flags.split(), status=2).stderr


def test_the_drivers_policy_submits_to_the_stacks_queues_alone_and_publishes():
    queue = f"arn:aws-cn:batch:r:1:job-queue/{EVERYTHING.prefix}"
    assert allows("DriverPolicy", "batch:SubmitJob", f"{queue}-spot")
    assert not allows("DriverPolicy", "batch:SubmitJob", f"{queue}-theirs")
    assert allows("DriverPolicy", "s3:PutObject", f"{OWN}/results/a")
    assert not allows("DriverPolicy", "s3:PutObject", f"{S3}genomes/hg38/a")


def test_a_large_machine_gets_a_larger_and_faster_disk():
    parts = template(EVERYTHING)["Resources"]
    usual = parts["SpotMachines"]["Properties"]["ComputeResources"]["LaunchTemplate"]
    disks = {}
    for each in (usual, *usual["Overrides"]):
        data = parts[each["LaunchTemplateId"]["Ref"]]["Properties"]["LaunchTemplateData"]
        disk = data["BlockDeviceMappings"][0]["Ebs"]
        types = " ".join(each.get("TargetInstanceTypes", ()))
        disks[types] = (disk["VolumeSize"], disk["Throughput"], disk["Iops"])
    assert disks == {
        "": (200, 256, 3000),
        "c7i.16xlarge": (768, 1000, 4000),
        "c7i.48xlarge": (2304, 1000, 4000),
    }
