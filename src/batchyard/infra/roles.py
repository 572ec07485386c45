"""The template's three roles: for a job, for ECS and for a machine; and the driver's policy."""

from collections.abc import Iterable, Sequence
from typing import Any

from .choices import Choices
from .names import LOG_GROUP, WORK, Json, attribute, ref, role_name, sub

CONDITIONS = {"InChina": {"Fn::Equals": [ref("AWS::Partition"), "aws-cn"]}}

_ARN = "arn:${AWS::Partition}:"
_HERE = ":${AWS::Region}:${AWS::AccountId}:"
_WRITE = ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
_PULL_JOBS = ["sqs:ReceiveMessage", "sqs:ChangeMessageVisibility", "sqs:DeleteMessage"]
_FEED_WORKERS = ["sqs:CreateQueue", "sqs:GetQueueUrl", "sqs:SendMessage", "sqs:DeleteQueue"]
_WORK_QUEUES = f"{_ARN}sqs{_HERE}batchyard-*"
_WATCH_JOBS = [
    "batch:DescribeComputeEnvironments",
    "batch:DescribeJobDefinitions",
    "batch:DescribeJobQueues",
    "batch:DescribeJobs",
    "batch:ListJobs",
]
_RUN_JOBS = [
    "batch:RegisterJobDefinition",
    "batch:SubmitJob",
    "batch:TagResource",
    "batch:TerminateJob",
]
_PULL_IMAGES = [
    "ecr:BatchCheckLayerAvailability",
    "ecr:BatchGetImage",
    "ecr:GetDownloadUrlForLayer",
]


def policy(*statements: Json) -> Json:
    return {"Version": "2012-10-17", "Statement": list(statements)}


def resources(choices: Choices, queues: Iterable[str]) -> dict[str, Json]:
    job = _task_role(choices, "job", _for_jobs(choices))
    if choices.job_policies:
        job["Properties"]["ManagedPolicyArns"] = list(choices.job_policies)
    # China's documentation still gives EC2 a name of its own.
    ec2 = {"Fn::If": ["InChina", "ec2.amazonaws.com.cn", "ec2.amazonaws.com"]}
    agent = _ARN + "iam::aws:policy/service-role/AmazonEC2ContainerServiceforEC2Role"
    return {
        "JobRole": job,
        "ExecutionRole": _task_role(choices, "execution", _for_ecs(choices)),
        "MachineRole": _role(choices, "machine", _trust(ec2), ManagedPolicyArns=[sub(agent)]),
        "DriverPolicy": {
            "Type": "AWS::IAM::ManagedPolicy",
            "Properties": {
                "ManagedPolicyName": sub(role_name(choices.prefix, "driver", "${AWS::Region}")),
                "PolicyDocument": policy(*_for_driver(choices, queues)),
            },
        },
        "MachineProfile": {
            "Type": "AWS::IAM::InstanceProfile",
            "Properties": {"Roles": [ref("MachineRole")]},
        },
    }


def _trust(service: str | Json) -> Json:
    return {"Effect": "Allow", "Principal": {"Service": service}, "Action": "sts:AssumeRole"}


def _role(choices: Choices, name: str, trust: Json, **more: Any) -> Json:
    properties = {
        "RoleName": sub(role_name(choices.prefix, name, "${AWS::Region}")),
        "AssumeRolePolicyDocument": policy(trust),
    }
    return {"Type": "AWS::IAM::Role", "Properties": properties | more}


def _task_role(choices: Choices, name: str, statements: Iterable[Json]) -> Json:
    own_account = {"Condition": {"StringEquals": {"aws:SourceAccount": ref("AWS::AccountId")}}}
    granted = policy(*(each for each in statements if each["Resource"]))
    trust = _trust("ecs-tasks.amazonaws.com") | own_account
    return _role(choices, name, trust, Policies=[{"PolicyName": name, "PolicyDocument": granted}])


def _allow(name: str, actions: Sequence[str], arns: Iterable[str]) -> Json:
    listed = [sub(arn) if "${" in arn else arn for arn in dict.fromkeys(arns)]
    return {"Sid": name, "Effect": "Allow", "Action": list(actions), "Resource": listed}


def _for_buckets(choices: Choices, own_folder: str) -> list[Json]:
    """`own_folder` is what may be written in the stack's bucket."""
    own = f"s3://{choices.bucket_name()}"
    read = [own, *choices.read_buckets, *choices.write_buckets]
    written = [f"{own}/{own_folder}", *choices.write_buckets]
    return [
        # Of whole buckets: S3 tells only those who may list one that an object is absent.
        _allow("List", ["s3:ListBucket"], (f"{_ARN}s3:::{url.split('/')[2]}" for url in read)),
        _allow("Read", ["s3:GetObject"], map(_objects, read)),
        _allow("Write", _WRITE, map(_objects, written)),
    ]


def _for_jobs(choices: Choices) -> list[Json]:
    """A job reads the whole bucket, where inputs and results may lie. Only the driver publishes."""
    return [*_for_buckets(choices, WORK), _allow("PullJobs", _PULL_JOBS, [_WORK_QUEUES])]


def _for_driver(choices: Choices, queues: Iterable[str]) -> list[Json]:
    ours = ["job-definition/batchyard-*", "job/*", *(f"job-queue/{name}" for name in queues)]
    roles = [attribute(name, "Arn") for name in ("JobRole", "ExecutionRole")]
    logs = f"{_ARN}logs{_HERE}log-group:{LOG_GROUP}{choices.prefix}:*"
    return [
        _allow("WatchJobs", _WATCH_JOBS, ["*"]),
        _allow("RunJobs", _RUN_JOBS, (f"{_ARN}batch{_HERE}{name}" for name in ours)),
        _allow("PassRoles", ["iam:GetRole", "iam:PassRole"], ()) | {"Resource": roles},
        _allow("ReadLogs", ["logs:GetLogEvents"], [logs]),
        _allow("FeedWorkers", _FEED_WORKERS, [_WORK_QUEUES]),
        *_for_buckets(choices, ""),
    ]


def _objects(url: str) -> str:
    path = url.removeprefix("s3://").rstrip("/")
    return f"{_ARN}s3:::{path}" + ("" if "/" in path and path.endswith("*") else "/*")


def _for_ecs(choices: Choices) -> list[Json]:
    parameters = [name for name in choices.secrets if name.split(":")[2:3] == ["ssm"]]
    secrets = [arn for name in choices.secrets if name not in parameters for arn in _secret(name)]
    streams = f"{_ARN}logs{_HERE}log-group:{LOG_GROUP}{choices.prefix}:log-stream:*"
    return [
        _allow("SignInToEcr", ["ecr:GetAuthorizationToken"], ["*"]),
        # Of any account: another's repository must still allow it, as those of AWS's images do.
        _allow("PullImages", _PULL_IMAGES, [f"{_ARN}ecr:*:*:repository/*"]),
        _allow("WriteLogs", ["logs:CreateLogStream", "logs:PutLogEvents"], [streams]),
        _allow("ReadSecrets", ["secretsmanager:GetSecretValue"], secrets),
        _allow("ReadParameters", ["ssm:GetParameters"], parameters),
    ]


def _secret(name: str) -> list[str]:
    """A secret's whole ARN ends in six random characters, which a given one may have or lack."""
    arn = name if name.startswith("arn:") else f"{_ARN}secretsmanager{_HERE}secret:{name}"
    return [arn] if arn.endswith("*") else [arn, f"{arn}-??????"]
