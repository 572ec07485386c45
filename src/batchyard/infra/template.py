"""The CloudFormation template for a set of choices, and the target that uses its stack.

Both are pure functions. One template serves every account, region and partition.
"""

from typing import Any

from . import disks, roles
from .choices import Choices, stored
from .names import LOG_GROUP, TAG, WORK, Json, attribute, ref, role_name, sub

_LOG_DAYS = 30
_MINUTES_TO_DRAIN = 7200
"""Jobs may run on for this long, Batch's most, when a change replaces their machines."""


def template(choices: Choices) -> Json:
    resources = {} if choices.vpc else _network(choices)
    resources |= {} if choices.bucket_exists else _bucket(choices)
    resources["Logs"] = _resource(
        "Logs::LogGroup", LogGroupName=LOG_GROUP + choices.prefix, RetentionInDays=_LOG_DAYS
    ) | {"DeletionPolicy": "Delete", "UpdateReplacePolicy": "Delete"}
    resources |= roles.resources(choices, queues(choices).values())
    resources |= _machines(choices)
    return {
        "AWSTemplateFormatVersion": "2010-09-09",
        "Description": "AWS Batch for batchyard. Change it with `batchyard infra aws up`.",
        "Metadata": stored(choices),
        "Conditions": roles.CONDITIONS,
        "Resources": resources,
    }


def queues(choices: Choices) -> dict[str, str]:
    """The names of the job queues, by the setting that takes each."""
    names = {"queue": choices.queue or choices.prefix}
    if choices.capacity != "on-demand":
        names["spot_queue"] = names["queue"] + ("-spot" if choices.capacity == "both" else "")
    return names


def target(choices: Choices, region: str, bucket: str) -> dict[str, str]:
    return {
        "backend": "aws-batch",
        "region": region,
        **queues(choices),
        "workdir": f"s3://{bucket}/{WORK}",
        "job_role": role_name(choices.prefix, "job", region),
        "execution_role": role_name(choices.prefix, "execution", region),
        "log_group": LOG_GROUP + choices.prefix,
        "instance_disk": f"{choices.disk}GiB",
    }


def _resource(kind: str, **properties: Any) -> Json:
    return {"Type": f"AWS::{kind}", "Properties": properties}


def _named(choices: Choices) -> list[Json]:
    return [{"Key": "Name", "Value": choices.prefix}]


def _zones(choices: Choices) -> dict[str, Json]:
    """The zone of each new subnet."""
    zones = [sub("${AWS::Region}" + letter) for letter in choices.zones]
    zones = zones or [{"Fn::Select": [at, {"Fn::GetAZs": ""}]} for at in range(2)]
    return {f"Subnet{number}": zone for number, zone in enumerate(zones, 1)}


def _network(choices: Choices) -> dict[str, Json]:
    """Public subnets, as a NAT gateway and interface endpoints are billed by the hour."""
    vpc, routes = ref("Vpc"), ref("Routes")
    resources = {
        "Vpc": _resource(
            "EC2::VPC",
            CidrBlock="10.0.0.0/16",
            EnableDnsSupport=True,
            EnableDnsHostnames=True,  # EFS is found by name.
            Tags=_named(choices),
        ),
        "Gateway": _resource("EC2::InternetGateway", Tags=_named(choices)),
        "GatewayLink": _resource(
            "EC2::VPCGatewayAttachment", VpcId=vpc, InternetGatewayId=ref("Gateway")
        ),
        "Routes": _resource("EC2::RouteTable", VpcId=vpc, Tags=_named(choices)),
        "WayOut": _resource(
            "EC2::Route",
            RouteTableId=routes,
            DestinationCidrBlock="0.0.0.0/0",
            GatewayId=ref("Gateway"),
        )
        | {"DependsOn": ["GatewayLink"]},
    }
    for at, (name, zone) in enumerate(_zones(choices).items()):
        resources[name] = _resource(
            "EC2::Subnet",
            VpcId=vpc,
            AvailabilityZone=zone,
            CidrBlock=f"10.0.{32 * at}.0/19",
            MapPublicIpOnLaunch=True,
            Tags=_named(choices),
        )
        resources[f"{name}Routes"] = _resource(
            "EC2::SubnetRouteTableAssociation", SubnetId=ref(name), RouteTableId=routes
        )
    return resources


def _bucket(choices: Choices) -> dict[str, Json]:
    kept = {"DeletionPolicy": "RetainExceptOnCreate", "UpdateReplacePolicy": "Retain"}
    blocks = ("BlockPublicAcls", "BlockPublicPolicy", "IgnorePublicAcls", "RestrictPublicBuckets")
    bucket = _resource(
        "S3::Bucket",
        BucketName=choices.bucket or sub(choices.bucket_name()),
        BucketEncryption={
            "ServerSideEncryptionConfiguration": [
                {"ServerSideEncryptionByDefault": {"SSEAlgorithm": "AES256"}}
            ]
        },
        PublicAccessBlockConfiguration=dict.fromkeys(blocks, True),
        OwnershipControls={"Rules": [{"ObjectOwnership": "BucketOwnerEnforced"}]},
        # The parts that a lost machine leaves behind are billed, and no listing shows them.
        LifecycleConfiguration={
            "Rules": [
                {
                    "Id": "unfinished-uploads",
                    "Status": "Enabled",
                    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 7},
                }
            ]
        },
        Tags=[{"Key": TAG, "Value": choices.prefix}],
    )
    only_tls = {
        "Sid": "OnlyTls",
        "Effect": "Deny",
        "Principal": "*",
        "Action": "s3:*",
        "Resource": [sub("arn:${AWS::Partition}:s3:::${Bucket}" + end) for end in ("", "/*")],
        "Condition": {"Bool": {"aws:SecureTransport": "false"}},
    }
    policy = _resource(
        "S3::BucketPolicy", Bucket=ref("Bucket"), PolicyDocument=roles.policy(only_tls)
    )
    return {"Bucket": bucket | kept, "BucketPolicy": policy | kept}


def _launch_template(choices: Choices, vcpus: int) -> Json:
    disk = {"DeviceName": "/dev/xvda", "Ebs": disks.volume(choices, vcpus)}
    data = {"BlockDeviceMappings": [disk], "MetadataOptions": {"HttpTokens": "required"}}
    return _resource("EC2::LaunchTemplate", LaunchTemplateData=data)


def _latest(template: str) -> Json:
    return {
        "LaunchTemplateId": ref(template),
        "Version": attribute(template, "LatestVersionNumber"),
    }


def _machines(choices: Choices) -> dict[str, Json]:
    resources = {
        # With no rules, a security group lets nothing in and everything out.
        "Firewall": _resource(
            "EC2::SecurityGroup",
            GroupDescription="Machines that run the jobs of batchyard",
            VpcId=choices.vpc or ref("Vpc"),
            Tags=_named(choices),
        ),
        "Launch": _launch_template(choices, disks.SMALL),
    }
    for vcpus in disks.large_machines(choices):
        resources[f"Launch{vcpus}"] = _launch_template(choices, vcpus)
    kinds = {"on-demand": ["OnDemand"], "spot": ["Spot"], "both": ["OnDemand", "Spot"]}
    served = zip(
        kinds[choices.capacity], ("Queue", "SpotQueue"), queues(choices).values(), strict=False
    )
    for kind, queue, name in served:
        least = choices.min_vcpus if queue == "Queue" else 0
        resources[f"{kind}Machines"] = _environment(choices, kind == "Spot", least)
        resources[queue] = _resource(
            "Batch::JobQueue",
            JobQueueName=name,
            Priority=1,
            State="ENABLED",
            ComputeEnvironmentOrder=[{"Order": 1, "ComputeEnvironment": ref(f"{kind}Machines")}],
        )
    return resources


def _environment(choices: Choices, is_spot: bool, least: int) -> Json:
    """It has no name, so that it can be replaced, and no service role, so that it need not be."""
    made = [] if choices.vpc else list(_zones(choices))
    overrides = [
        _latest(f"Launch{vcpus}") | {"TargetInstanceTypes": types}
        for vcpus, types in disks.large_machines(choices).items()
    ]
    environment = _resource(
        "Batch::ComputeEnvironment",
        Type="MANAGED",
        State="ENABLED",
        ReplaceComputeEnvironment=False,
        UpdatePolicy={
            "TerminateJobsOnUpdate": False,
            "JobExecutionTimeoutMinutes": _MINUTES_TO_DRAIN,
        },
        ComputeResources={
            "Type": "SPOT" if is_spot else "EC2",
            "AllocationStrategy": (
                "SPOT_PRICE_CAPACITY_OPTIMIZED" if is_spot else "BEST_FIT_PROGRESSIVE"
            ),
            "InstanceTypes": disks.instance_types(choices),
            "MinvCpus": least,
            "MaxvCpus": choices.max_vcpus,
            "Subnets": list(choices.subnets) or [ref(name) for name in made],
            "SecurityGroupIds": [attribute("Firewall", "GroupId")],
            "InstanceRole": attribute("MachineProfile", "Arn"),
            "LaunchTemplate": _latest("Launch") | ({"Overrides": overrides} if overrides else {}),
            "UpdateToLatestImageVersion": True,
            "Tags": {"Name": choices.prefix, TAG: choices.prefix},
        },
    )
    if made:
        # A machine needs its way out to join, and a gateway cannot go while machines have addresses.
        environment["DependsOn"] = ["WayOut", *(f"{name}Routes" for name in made)]
    return environment
