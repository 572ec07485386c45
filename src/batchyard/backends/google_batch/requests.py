"""Builds the Batch job for an array, in the API's JSON form. Pure functions."""

import math
from collections.abc import Mapping

from msgspec import Struct

from batchyard.backends.base import Submission
from batchyard.backends.remote.cloud import Launch
from batchyard.core import units
from batchyard.core.provisions import Mount

from . import machines, raw
from .answers import MACHINE_FAULTS
from .raw import Json
from .runnables import runnables_of, volumes_of
from .settings import GoogleSettings

_MOST_RETRIES = 10
_MOST_PER_NODE = 20
_USUAL_MEBIBYTES = 2000
_SYSTEM_GIB = 10
"""What the service reckons for the VM's own software."""


class Shape(Struct, frozen=True, cache_hash=True):
    """All that the service is told of an attempt."""

    launch: Launch
    cpu: int
    mebibytes: int
    disk_mebibytes: int
    gpus: int
    spot: bool
    mounts: tuple[Mount, ...]
    has_named_image: bool
    settings: bytes
    """The settings as JSON, since their tables cannot be hashed."""


def shape_of(submission: Submission, launch: Launch, settings: bytes) -> Shape:
    attempt, options = submission.attempt, submission.options
    return Shape(
        launch,
        attempt["cpu"],
        math.ceil(attempt.get("memory", 0) / 2**20),
        math.ceil(options.disk / 2**20),
        options.gpus,
        options.spot,
        options.mounts,
        launch.image in (options.image, submission.settings.image),
        settings,
    )


def _tasks_per_node(shape: Shape, settings: GoogleSettings) -> int:
    """Tasks on one VM. 0 leaves it to the service, which counts only cores, and shares GPUs."""
    most = [settings.tasks_per_node] if settings.tasks_per_node else []
    if shape.gpus:
        most.append(1000 // shape.gpus)
    if (size := machines.size_of(settings.machine_type)) and (most or shape.mebibytes):
        most += [size[0] // shape.cpu, (size[1] >> 20) // (shape.mebibytes or _USUAL_MEBIBYTES)]
    if not most and settings.boot_disk and shape.disk_mebibytes:
        most.append(1)  # The size of the disk must be known.
    return max(1, min(*most, settings.parallelism or _MOST_PER_NODE, _MOST_PER_NODE)) if most else 0


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _instance(shape: Shape, settings: GoogleSettings) -> Json:
    size = math.ceil(units.parse_size(settings.boot_disk or 0) / units.GIB)
    if size and shape.disk_mebibytes:
        # Given a size, the service pays no heed to what the tasks ask for.
        tasks = _tasks_per_node(shape, settings) or 1
        size = max(size, _SYSTEM_GIB + math.ceil(shape.disk_mebibytes * tasks / 1024))
    gpus = {"type": settings.accelerator, "count": math.ceil(shape.gpus / 1000)}
    policy = _given(
        machineType=settings.machine_type,
        provisioningModel=shape.spot and "SPOT",
        accelerators=shape.gpus and settings.accelerator and [gpus],
        bootDisk=_given(
            image=settings.boot_image, type=settings.boot_disk_type, sizeGb=size and max(size, 30)
        ),
    )
    return _given(
        policy=not settings.instance_template and policy,
        instanceTemplate=settings.instance_template,
        installGpuDrivers=bool(shape.gpus) and settings.install_gpu_drivers,
    )


def _network(settings: GoogleSettings) -> Json:
    if not (settings.network or settings.no_external_ip_address):
        return {}
    network, subnetwork = settings.network or "default", settings.subnetwork or "default"
    # A shared network's subnetworks are in the project that hosts it.
    project = network.rpartition("global/")[0] or f"projects/{settings.project}/"
    if "/" not in network:
        network = f"{project}global/networks/{network}"
    if "/" not in subnetwork:
        subnetwork = f"{project}regions/{settings.region}/subnetworks/{subnetwork}"
    interface = _given(
        network=network, subnetwork=subnetwork, noExternalIpAddress=settings.no_external_ip_address
    )
    return {"networkInterfaces": [interface]}


def _logs(where: str) -> Json:
    if where.startswith("/"):
        return {"destination": "PATH", "logsPath": where}
    return {"destination": "CLOUD_LOGGING"} if where == "cloud-logging" else {}


def _task(shape: Shape, settings: GoogleSettings, count: int, variables: Mapping[str, str]) -> Json:
    volumes = volumes_of(shape.launch, settings)
    # For the extra runnables. The job is told by its stager.
    named = {
        mount.name: volume.on_vm
        for mount, volume in zip(shape.mounts, volumes, strict=False)
        if mount.name and volume.on_vm == volume.mount.path
    }
    spec = _given(
        runnables=runnables_of(
            shape.launch, settings, volumes, shape.mebibytes, shape.has_named_image
        ),
        computeResource=_given(
            cpuMilli=shape.cpu, memoryMib=shape.mebibytes, bootDiskMib=shape.disk_mebibytes
        ),
        volumes=[volume.described() for volume in volumes],
        environment={"variables": named | dict(variables)},
    )
    if count > 1:
        # The repeat finds its attempt claimed, and does nothing. But then no task has failed.
        condition = {"exitCodes": list(MACHINE_FAULTS)}
        spec["maxRetryCount"] = _MOST_RETRIES
        spec["lifecyclePolicies"] = [{"action": "RETRY_TASK", "actionCondition": condition}]
    return spec


def job_of(
    shape: Shape,
    settings: GoogleSettings,
    count: int,
    variables: Mapping[str, str],
    labels: Mapping[str, str],
) -> Json:
    labels = dict(labels) | {key: str(value) for key, value in settings.labels.items()}
    group = _given(
        taskCount=count,
        parallelism=min(settings.parallelism, count),
        taskCountPerNode=min(_tasks_per_node(shape, settings), count),
        taskSpec=_task(shape, settings, count, variables),
    )
    instance = _instance(shape, settings)
    allocation = _given(
        instances=instance and [instance],
        location=_given(allowedLocations=settings.locations()),
        serviceAccount=_given(email=settings.service_account),
        network=_network(settings),
        labels=labels,  # Only these reach the VMs, and so the bill.
    )
    job = _given(
        taskGroups=[group],
        allocationPolicy=allocation,
        labels=labels,
        logsPolicy=_logs(settings.logs),
    )
    found: Json = raw.merged(job, raw.job_patch(settings.job_json))
    return found
