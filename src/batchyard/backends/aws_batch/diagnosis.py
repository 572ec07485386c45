"""Says why a job stays RUNNABLE, from its queue and their compute environments. Pure functions."""

import re
from typing import NamedTuple

from . import answers
from .client import Json

_WITH_GPUS = re.compile(r"[gp]r?\d")
_SMALL = {"medium": 1, "large": 2, "xlarge": 4}
_MEANINGS = {
    "MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT": (
        "no instance type of its queue is large enough, as a machine has less memory to give "
        "than it is sold with"
    ),
    "MISCONFIGURATION:COMPUTE_ENVIRONMENT_MAX_RESOURCE": "its queue allows too few vCPUs",
    "CAPACITY": "EC2 has no such machines to give for now, or a quota is used up",
}


class Need(NamedTuple):
    """The resources that all of a job's containers ask for together."""

    vcpus: float = 0
    mebibytes: float = 0
    gpus: float = 0

    @classmethod
    def of(cls, job: Json) -> "Need":
        containers = answers.containers_of(job)
        kinds = ("VCPU", "MEMORY", "GPU")
        return cls(*(sum(answers.asked(each, kind) for each in containers) for kind in kinds))

    def __str__(self) -> str:
        gpus = f", {self.gpus:g} GPUs" if self.gpus else ""
        return f"{self.vcpus:g} vCPUs{gpus} and {self.mebibytes:,.0f} MiB in all"


class Queue(NamedTuple):
    """A job queue and its compute environments, as AWS Batch describes them."""

    detail: Json
    environments: list[Json]

    @property
    def name(self) -> str:
        return str(self.detail["jobQueueName"])

    @property
    def kinds(self) -> set[str]:
        """Such as "EC2", "SPOT" and "FARGATE"."""
        return {each.get("computeResources", {}).get("type", "EC2") for each in self.environments}


class Diagnosis(NamedTuple):
    message: str
    is_hopeless: bool = False
    """Whether only a change to the job or the queue can help."""


def _vcpus_of(instance_type: str) -> float:
    """At most. A family, or a size that says nothing, may have any number.

    >>> [_vcpus_of(name) for name in ("m5.large", "c7g.4xlarge", "c5", "m5.metal")]
    [2, 16, inf, inf]
    """
    size = instance_type.partition(".")[2]
    if match := re.fullmatch(r"(\d+)xlarge", size):
        return 4 * int(match[1])
    return _SMALL.get(size, float("inf"))


def _mebibytes_of(instance_type: str) -> float:
    """At most, as it is sold. ECS has less to give."""
    match = re.match(r"c\d+g?n|[cmr](?=\d)", instance_type)
    each = {"c": 2, "m": 4, "r": 8}.get(match[0], 3) if match else float("inf")
    return 1024 * each * _vcpus_of(instance_type)


def obstacle(environment: Json, need: Need) -> str | None:
    """Why it will never run such a job."""
    name = f'compute environment "{environment["computeEnvironmentName"]}"'
    resources = environment.get("computeResources", {})
    types = resources.get("instanceTypes", ())
    if environment.get("status") == "INVALID":
        return f"{name} is INVALID: {environment.get('statusReason', 'no reason is given')}"
    if environment.get("state") == "DISABLED":
        return f"{name} is disabled"
    if need.vcpus > resources.get("maxvCpus", need.vcpus):
        return f"{name} allows {resources['maxvCpus']} vCPUs, and the job needs {need}"
    if types and need.gpus and not any(map(_WITH_GPUS.match, types)):
        return f"{name} has no instance type with GPUs ({', '.join(types)})"
    large = [each for each in types if need.vcpus <= _vcpus_of(each)]
    if types and not any(need.mebibytes < _mebibytes_of(each) for each in large):
        hint = "; a machine has less memory than it is sold with, and the default is 2 GiB a core"
        return f"{name} has only {', '.join(types)}, and the job needs {need}{hint * bool(large)}"
    return None


def hopeless(queue: Queue, need: Need) -> str | None:
    if queue.detail.get("status") == "INVALID":
        return f'queue "{queue.name}" is INVALID: {queue.detail.get("statusReason", "")}'
    obstacles = [obstacle(environment, need) for environment in queue.environments]
    if not all(obstacles):
        return None
    return "; ".join(filter(None, obstacles)) or f'queue "{queue.name}" has no compute environment'


def diagnose(queue: Queue | None, need: Need, reason: str) -> Diagnosis:
    """`reason` is the job's statusReason. `queue` is None if it may not be looked at."""
    if queue and (cause := hopeless(queue, need)):
        return Diagnosis(cause, is_hopeless=True)
    if reason.startswith(("MISCONFIGURATION", "ACTION_REQUIRED", "CAPACITY")):
        meaning = next((f"{m}: " for start, m in _MEANINGS.items() if reason.startswith(start)), "")
        return Diagnosis(f"{meaning}{reason} (it needs {need})", not reason.startswith("CAPACITY"))
    if queue is None:
        return Diagnosis("no machine has taken it yet")
    where = f'queue "{queue.name}"'
    usable = [each for each in queue.environments if not obstacle(each, need)]
    sizes = [each.get("computeResources", {}) for each in usable]
    if not all("desiredvCpus" in each for each in sizes):
        return Diagnosis(f"{where} has no room for it yet")
    if not any(each["desiredvCpus"] for each in sizes):
        return Diagnosis(f"{where} has not asked for a machine with {need} yet")
    return Diagnosis(
        f"the machines of {where} are starting or busy; if they are idle, they cannot reach ECS "
        "or lack its agent"
    )
