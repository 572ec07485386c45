"""What AWS Batch refuses beyond its model, from its API reference and its user guide."""

import json
import re
from functools import cache

import botocore.session

_ROLE = r"arn:aws[\w-]*:iam::\d{12}:role/.+"


class Fault(Exception):
    def __init__(self, message, code="ClientException", status=400):
        super().__init__(message)
        self.code, self.status = code, status


def require(condition, message):
    if not condition:
        raise Fault(message)


def size(body):
    return len(json.dumps(body, separators=(",", ":")))


def task_of(definition):
    """Either kind of definition, in the terms of `ecsProperties`."""
    if "ecsProperties" in definition:
        return definition["ecsProperties"]["taskProperties"][0]
    only = definition["containerProperties"]
    role = {"taskRoleArn": only["jobRoleArn"]} if "jobRoleArn" in only else {}
    return only | role | {"containers": [only | {"name": "default"}]}


def asked(container, kind):
    needs = container.get("resourceRequirements", ())
    return sum(float(need["value"]) for need in needs if need["type"] == kind)


def total(task, kind):
    return sum(asked(container, kind) for container in task["containers"])


def is_fargate(definition):
    return definition.get("platformCapabilities") == ["FARGATE"]


def _check_common(body):
    tags = body.get("tags", {})
    require(len(tags) <= 50, "A resource can have 50 tags")
    for key, value in tags.items():
        require(0 < len(key) <= 128 and len(value) <= 256, f"Tag {key} is too long")
        require(not key.lower().startswith("aws:"), "Tag keys cannot start with aws:")
    seconds = body.get("timeout", {}).get("attemptDurationSeconds", 60)
    require(seconds >= 60, "attemptDurationSeconds must be at least 60")
    require(1 <= body.get("retryStrategy", {}).get("attempts", 1) <= 10, "attempts must be 1 to 10")


def _check_words(container):
    require(all(container.get("command", ())), "Command cannot contain empty strings")
    for variable in container.get("environment", ()):
        require(not variable["name"].startswith("AWS_BATCH"), "AWS_BATCH is a reserved prefix")


def _check_container(container, task, fargate):
    _check_words(container)
    require(re.fullmatch(r"[\w:./#@-]{1,255}", container.get("image", "")), "Image is not valid")
    require(asked(container, "VCPU") > 0, "vCPU must be provided")
    require(asked(container, "MEMORY") >= 4, "Memory must be at least 4 Mib")
    kinds = [need["type"] for need in container["resourceRequirements"]]
    require(len(kinds) == len(set(kinds)), "A resource type is given twice")
    for need in container["resourceRequirements"]:
        require(
            need["value"].isdecimal() or (fargate and need["type"] == "VCPU"),
            f"Value {need['value']} for type {need['type']} in resourceRequirement is not valid",
        )
    volumes = {volume["name"] for volume in task.get("volumes", ())}
    for point in container.get("mountPoints", ()):
        require(point["sourceVolume"] in volumes, f"Unknown volume {point['sourceVolume']}")
    if container.get("secrets"):
        require("executionRoleArn" in task, "executionRoleArn is required for secrets")
    require(not (fargate and container.get("privileged")), "privileged must be false for Fargate")


def _documentation(shape, member):
    model = botocore.session.get_session().get_service_model("batch")
    return re.sub(r"<[^>]+>", " ", model.shape_for(shape).members[member].documentation)


@cache
def fargate_sizes():
    """Each pair of vCPUs and MiB, from the table in the service's own model."""
    row = r"value = ([\d.]+)\s+MEMORY\s+= ([\d, or]+)"
    rows = re.findall(row, _documentation("ResourceRequirement", "value"))
    return {(float(cpus), int(size)) for cpus, sizes in rows for size in re.findall(r"\d+", sizes)}


@cache
def _fargate_disks():
    least, most = re.findall(r"(\d+)\s+GiB", _documentation("EphemeralStorage", "sizeInGiB"))
    return range(int(least), int(most) + 1)


def is_fargate_size(vcpus, mebibytes):
    return (vcpus, mebibytes) in fargate_sizes()


def _check_fargate(task):
    vcpus, memory = total(task, "VCPU"), total(task, "MEMORY")
    require(
        is_fargate_size(vcpus, memory),
        f"Fargate resource requirements ({vcpus:.2f} vCPU, {memory:.0f} MiB) not valid.",
    )
    require("executionRoleArn" in task, "executionRoleArn cannot be empty for Fargate")
    require(not total(task, "GPU"), "GPU is not applicable for Fargate")
    disk = task.get("ephemeralStorage", {}).get("sizeInGiB", 21)
    require(disk in _fargate_disks(), "Ephemeral storage must be 21 to 200 GiB")
    for volume in task.get("volumes", ()):
        require(not volume.get("host"), "sourcePath is not applicable for Fargate")


def check_definition(body):
    require(size(body) <= 24 << 10, "Job definition size must be less than 24 KiB")
    require(re.fullmatch(r"(?a)[\w-]{1,128}", body["jobDefinitionName"]), "The name is not valid")
    kinds = body.keys() & {"containerProperties", "ecsProperties"}
    require(len(kinds) == 1, "Give one of containerProperties and ecsProperties")
    if "ecsProperties" in body:
        require(len(body["ecsProperties"]["taskProperties"]) == 1, "There must be one task")
    _check_common(body)
    task = task_of(body)
    names = {container.get("name") for container in task["containers"]}
    require(len(names) == len(task["containers"]) <= 10, "Give up to 10 containers, named apart")
    is_essential = [container.get("essential", True) for container in task["containers"]]
    require(any(is_essential), "At least one container must be essential")
    for role in task.keys() & {"taskRoleArn", "executionRoleArn"}:
        require(re.fullmatch(_ROLE, task[role]), f"{task[role]} is not a role's ARN")
    for container in task["containers"]:
        _check_container(container, task, is_fargate(body))
    for volume in task.get("volumes", ()):
        efs = volume.get("efsVolumeConfiguration", {})
        if access := efs.get("authorizationConfig"):
            require(efs.get("transitEncryption") == "ENABLED", "Transit encryption must be enabled")
            is_whole = efs.get("rootDirectory", "/") == "/"
            require(is_whole or "accessPointId" not in access, "An access point sets the root")
    if is_fargate(body):
        _check_fargate(task)
    else:
        for name in task.keys() & {"networkConfiguration", "ephemeralStorage", "runtimePlatform"}:
            raise Fault(f"{name} not applicable for EC2.")


def overrides_of(body):
    """A submission's, by the name of the container."""
    if "containerOverrides" in body:
        return {"default": body["containerOverrides"]}
    tasks = body.get("ecsPropertiesOverride", {}).get("taskProperties", ())
    return {each.get("name"): each for task in tasks for each in task.get("containers", ())}


def override_size(task):
    """At the worst: Batch may hand ECS the definition's part too, and adds its own variables."""
    given = [[each.get("command"), each.get("environment")] for each in task["containers"]]
    return size(given) + 600 * len(given)


def check_submission(body, definition, queue, is_fargate_queue):
    require(size(body) <= 30 << 10, "Job size must be less than 30 KiB")
    require(re.fullmatch(r"(?a)[^\W_][\w-]{0,127}", body["jobName"]), "Job name is not valid")
    require(2 <= body.get("arrayProperties", {}).get("size", 2) <= 10_000, "Array size: 2 to 10000")
    _check_common(body)
    require(queue["state"] == "ENABLED", f"JobQueue {queue['jobQueueArn']} is not enabled")
    if "schedulingPolicyArn" in queue:
        require("shareIdentifier" in body, "shareIdentifier is required for a fair-share queue")
        has_priority = "schedulingPriority" in definition or "schedulingPriorityOverride" in body
        require(has_priority, "schedulingPriority is required for a fair-share queue")
    else:
        require("shareIdentifier" not in body, "shareIdentifier needs a fair-share queue")
    require(
        is_fargate(definition) == is_fargate_queue,
        "Job Queue is attached to Compute Environment that can not run Jobs with capability "
        + ("FARGATE" if is_fargate(definition) else "EC2"),
    )
    names = {container["name"] for container in task_of(definition)["containers"]}
    for name, override in overrides_of(body).items():
        require(name in names, f"The job definition has no container {name}")
        _check_words(override)
