"""Builds a job definition, and the submission of an array. Pure functions."""

import json
import math
import re
from collections.abc import Mapping
from hashlib import sha256

from batchyard.backends.abilities import DEFAULT_IMAGE
from batchyard.backends.base import Submission
from batchyard.backends.remote.cloud import Launch, Mounted, given, merged
from batchyard.backends.remote.provider import Array
from batchyard.core.options import Options
from batchyard.core.spec import group_of
from batchyard.core.units import format_size, parse_size
from batchyard.runtime.cloud import ARRAY, SCRATCH_SUFFIX

from . import overrides, sizes
from .client import Identity, Json
from .settings import AwsBatchSettings
from .sizes import Size

VOLUME = "/batchyard"
PREFIX = "batchyard-"
_MIRROR = "public.ecr.aws/docker/library/"
"""AWS's copy of Docker's official images. Docker Hub limits pulls far below an array's size."""
_TIME_TO_STAGE = 4 * 3600
"""Seconds added to Batch's timeout, as it counts staging, and a job's `time` does not."""
_EFS = re.compile(r"nfs://(fs-[0-9a-f]+)(?:\.efs\.[\w.-]+)?(?:/(fsap-[0-9a-f]+)|(/.*))?")
_IMAGE = re.compile(r"[\w:./#@-]{1,255}", re.ASCII)


def refusal(options: Options, settings: AwsBatchSettings) -> str | None:
    for image in filter(None, (options.image or settings.image, settings.stager_image)):
        if not _IMAGE.fullmatch(image):
            return f'AWS Batch does not take "{image[:80]}" as the name of an image'
    for mount in options.mounts:
        if mount.kind == "nfs" and not _EFS.fullmatch(mount.source):
            return (
                f'AWS Batch mounts only EFS, as in "nfs://fs-0123abcd/folder", not "{mount.source}"'
            )
    if (options.secrets or settings.fargate) and not settings.execution_role:
        what = "Fargate" if settings.fargate else "a job with secrets"
        return f'{what} needs the setting "execution_role"'
    if not settings.fargate:
        if options.disk > (disk := parse_size(settings.instance_disk)):
            return (
                f"it needs {format_size(options.disk)} of disk, which Batch cannot ask EC2 for, and "
                f'the setting "instance_disk" says that its machines have {format_size(disk)}; '
                "give them more in a launch template, and raise that"
            )
        return None
    if not settings.job_role:
        return 'Fargate needs the setting "job_role", as nothing else gives access to the workdir'
    if options.gpus:
        return "Fargate has no GPUs; use a queue of EC2 machines"
    try:
        sizes.sizes(
            options.cpu,
            options.memory_bytes,
            has_stager=True,
            fargate=True,
            staging=settings.stager_mebibytes,
        )
        sizes.fargate_disk(options.disk)
    except ValueError as error:
        return str(error)
    return None


def queue_of(options: Options, settings: AwsBatchSettings) -> str:
    return (options.spot and settings.spot_queue) or settings.queue


def _efs(mount: Mounted, has_role: bool) -> Json:
    match = _EFS.fullmatch(mount.source)
    assert match
    file_system, access_point, folder = match.groups()
    access = given({"accessPointId": access_point, "iam": has_role and "ENABLED"})
    return given(
        {
            "fileSystemId": file_system,
            "rootDirectory": folder,
            "transitEncryption": "ENABLED",
            "authorizationConfig": access,
        }
    )


def _container(
    image: str, command: tuple[str, ...], size: Size, settings: AwsBatchSettings, who: Identity
) -> Json:
    container = {
        "image": _MIRROR + image if image == DEFAULT_IMAGE else image,
        "command": list(command),
        "resourceRequirements": [
            {"type": "VCPU", "value": f"{size.vcpus:g}"},
            {"type": "MEMORY", "value": str(size.mebibytes)},
        ],
        # On EC2 nothing else tells an SDK where it is.
        "environment": [{"name": "AWS_DEFAULT_REGION", "value": who.region}],
        "mountPoints": [{"sourceVolume": "batchyard", "containerPath": VOLUME}],
    }
    if settings.log_group:
        logs = {"logDriver": "awslogs", "options": {"awslogs-group": settings.log_group}}
        return container | {"logConfiguration": logs}
    return container


def _containers(launch: Launch, submission: Submission, who: Identity) -> list[Json]:
    """The containers: the stager's if there is one, and then the job's."""
    attempt, settings = submission.attempt, submission.settings
    own, stagers = sizes.sizes(
        attempt["cpu"],
        attempt.get("memory", 0),
        bool(launch.job),
        settings.fargate,
        settings.stager_mebibytes,
    )
    job = _container(launch.image, launch.job or launch.stager, own, settings, who)
    if gpus := math.ceil(submission.options.gpus / 1000):
        job["resourceRequirements"].append({"type": "GPU", "value": str(gpus)})
    job["mountPoints"] += [
        {"sourceVolume": f"efs{number}", "containerPath": mount.path, "readOnly": mount.read_only}
        for number, mount in enumerate(launch.mounts)
    ]
    if settings.scratch_mount:
        job["mountPoints"].append(
            {"sourceVolume": "scratch", "containerPath": settings.scratch_mount}
        )
    secrets = [{"name": name, "valueFrom": who.secret(source)} for name, source in launch.secrets]
    if not stagers:
        return [job | given({"secrets": secrets})]
    stager = _container(launch.stager_image, launch.stager, stagers, settings, who)
    if settings.scratch_mount:
        stager["mountPoints"].append(
            {"sourceVolume": "scratch", "containerPath": VOLUME + SCRATCH_SUFFIX}
        )
    # With no dependsOn: a task counts as pending, and Batch's clock stands, until all have started.
    return [
        {"name": "stager", "essential": True, "user": "0"} | stager | given({"secrets": secrets}),
        {"name": "job", "essential": False} | job,
    ]


def _task(launch: Launch, submission: Submission, who: Identity) -> Json:
    settings: AwsBatchSettings = submission.settings
    volumes = [
        {"name": f"efs{number}", "efsVolumeConfiguration": _efs(mount, bool(settings.job_role))}
        for number, mount in enumerate(launch.mounts)
    ]
    if settings.scratch_mount:
        volumes.append({"name": "scratch"})
    task = {
        "taskRoleArn": settings.job_role and who.role(settings.job_role),
        "executionRoleArn": settings.execution_role and who.role(settings.execution_role),
        "volumes": [{"name": "batchyard"}, *volumes],
    }
    if settings.fargate:
        disk = sizes.fargate_disk(submission.options.disk)
        public_ip = "ENABLED" if settings.public_ip else "DISABLED"
        return given(task | {"ephemeralStorage": disk and {"sizeInGiB": disk}}) | {
            "networkConfiguration": {"assignPublicIp": public_ip}
        }
    return given(task)


def definition(launch: Launch, submission: Submission, who: Identity) -> Json:
    """The body of RegisterJobDefinition, named by its digest. Raises ValueError."""
    settings: AwsBatchSettings = submission.settings
    raw = overrides.checked(settings.overrides)
    *stager, job = _containers(launch, submission, who)
    stager = [merged(each, raw.get("stager", {})) for each in stager]
    job = merged(job, raw.get("container", {}))
    task = merged(_task(launch, submission, who), raw.get("task", {}))
    body: Json = {
        "type": "container",
        "platformCapabilities": ["FARGATE" if settings.fargate else "EC2"],
    }
    if stager:
        body["ecsProperties"] = {"taskProperties": [task | {"containers": [*stager, job]}]}
    else:
        body["containerProperties"] = job | _as_one_container(task)
    body = merged(body | _tagged(settings), raw.get("definition", {}))
    digest = sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
    return {"jobDefinitionName": PREFIX + digest[:24], **body}


def _as_one_container(task: Json) -> Json:
    members = {"jobRoleArn" if name == "taskRoleArn" else name: task[name] for name in task}
    if version := members.pop("platformVersion", None):
        members["fargatePlatformConfiguration"] = {"platformVersion": version}
    return members


def _tagged(settings: AwsBatchSettings) -> Json:
    tags = {key: str(value) for key, value in settings.tags.items()}
    return {"tags": tags, "propagateTags": True} if tags else {}


def name_start(array: str) -> str:
    """The prefix of an array's job name, by which the job is found if SubmitJob's answer is lost."""
    return f"{PREFIX}{array}-"


def submission(array: Array, launch: Launch, variables: Mapping[str, str], revision: str) -> Json:
    """The body of SubmitJob. `revision` is the definition's ARN."""
    first = array.submissions[0]
    settings: AwsBatchSettings = first.settings
    groups = dict.fromkeys(group_of(each.attempt["job"]) for each in array.submissions)
    label = re.sub(r"[^\w-]+", "_", "-".join(groups), flags=re.ASCII)[:60]
    body: Json = {
        "jobName": name_start(array.name) + label,
        "jobQueue": queue_of(first.options, settings),
        "jobDefinition": revision,
    }
    if len(array.submissions) > 1:
        body["arrayProperties"] = {"size": len(array.submissions)}
    added = {"environment": [{"name": name, "value": text} for name, text in variables.items()]}
    if launch.job:
        # ECS takes 8,192 characters for all containers, and the boot program may count in.
        few = [each for each in added["environment"] if each["name"] == ARRAY]
        containers = [{"name": "stager"} | added, {"name": "job", "environment": few}]
        body["ecsPropertiesOverride"] = {"taskProperties": [{"containers": containers}]}
    else:
        body["containerOverrides"] = added
    if first.options.time:
        body["timeout"] = {"attemptDurationSeconds": math.ceil(first.options.time) + _TIME_TO_STAGE}
    raw = overrides.checked(settings.overrides)
    if settings.share_identifier:
        body["shareIdentifier"] = settings.share_identifier
        # A fair-share queue refuses a job that has no priority.
        body["schedulingPriorityOverride"] = raw.get("definition", {}).get("schedulingPriority", 0)
    return dict(merged(body | _tagged(settings), raw.get("submit", {})))
