"""Builds the Batch job for an array, in the API's JSON form. Pure functions."""

import math
from collections.abc import Mapping

from msgspec import Struct

from batchyard.backends.base import Submission
from batchyard.backends.remote.cloud import Launch
from batchyard.core import units
from batchyard.core.options import Options
from batchyard.core.provisions import Mount

from . import machines, names, raw
from .answers import MACHINE_FAULTS
from .raw import Json
from .runnables import runnables_of, volumes_of
from .settings import GoogleSettings

_MOST_RETRIES = 10
_MOST_PER_NODE = 20
_USUAL_MEBIBYTES = 2000
_SYSTEM_GIB = 10
"""What the service reckons for the VM's own software."""


class Size(Struct, frozen=True):
    """What decides how many tasks fit on a VM."""

    cpu: int
    mebibytes: int
    disk_mebibytes: int
    gpus: int


class Shape(Size, frozen=True, cache_hash=True):
    """All that the service is told of an attempt."""

    launch: Launch
    spot: bool
    mounts: tuple[Mount, ...]
    has_named_image: bool
    payers: tuple[tuple[str, str], ...]
    """For each mounted bucket whose requester pays, the project that does."""
    settings: bytes
    """The settings as JSON, since their tables cannot be hashed."""


def shape_of(
    submission: Submission, launch: Launch, settings: bytes, payers: Mapping[str, str]
) -> Shape:
    attempt, options = submission.attempt, submission.options
    return Shape(
        attempt["cpu"],
        math.ceil(attempt.get("memory", 0) / 2**20),
        math.ceil(options.disk / 2**20),
        options.gpus,
        launch,
        options.spot,
        options.mounts,
        attempt.get("provisions", {}).get("image") in (options.image, submission.settings.image),
        tuple(payers.items()),
        settings,
    )


def _tasks_per_node(shape: Size, settings: GoogleSettings) -> int:
    """Tasks on one VM. 0 leaves it to the service, which counts only cores, and shares GPUs."""
    most = [settings.tasks_per_node] if settings.tasks_per_node else []
    if shape.gpus:
        most.append(1000 // shape.gpus)
    known = machines.size_of if settings.tasks_per_node else machines.least_size_of
    if (size := known(settings.machine_type)) and (most or shape.mebibytes):
        most += [size[0] // shape.cpu, (size[1] >> 20) // (shape.mebibytes or _USUAL_MEBIBYTES)]
    elif settings.machine_type and shape.mebibytes and not most:
        most.append(1)  # Its name tells nothing of its memory.
    if not most and settings.boot_disk and shape.disk_mebibytes:
        most.append(1)  # The size of the disk must be known.
    return max(1, min(*most, settings.parallelism or _MOST_PER_NODE, _MOST_PER_NODE)) if most else 0


def shared_disk(options: Options, settings: GoogleSettings) -> tuple[int, int] | None:
    """A VM's disk, and how many such tasks it takes. None where a template decides."""
    if settings.instance_template or settings.job_json:
        return None
    memory, disk = (math.ceil(size / 2**20) for size in (options.memory_bytes, options.disk))
    shape = Size(options.cpu, memory, disk, options.gpus)
    cores = (machines.least_size_of(settings.machine_type) or (0, 0))[0]
    tasks = _tasks_per_node(shape, settings) or min(max(cores // options.cpu, 1), _MOST_PER_NODE)
    given = units.parse_size(settings.boot_disk or "30GiB")
    return max(given, _SYSTEM_GIB * units.GIB + options.disk * tasks), tasks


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
    if not (settings.network or settings.subnetwork or settings.no_external_ip_address):
        return {}
    # A subnetwork implies its network. A network in auto mode has subnetworks of its own name.
    network = settings.network or "default" * (settings.subnetwork in ("", "default"))
    subnetwork = settings.subnetwork or network.rpartition("/")[2]
    # A shared network's subnetworks are in the project that hosts it.
    project = network.rpartition("global/")[0] or f"projects/{settings.project}/"
    if network and "/" not in network:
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
    volumes = volumes_of(shape.launch, settings, dict(shape.payers))
    # For the extra runnables. The job is told by its stager.
    named = {
        mount.name: volume.on_vm
        for mount, volume in zip(shape.mounts, volumes, strict=False)
        if mount.name and volume.on_vm == volume.mount.path
    }
    spec = _given(
        runnables=runnables_of(
            shape.launch,
            settings,
            volumes,
            shape.mebibytes,
            shape.has_named_image,
            bool(shape.gpus),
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
        # Only these reach the VMs, and so the bill.
        labels={key: text for key, text in labels.items() if key not in names.SWITCHES},
    )
    job = _given(
        taskGroups=[group],
        allocationPolicy=allocation,
        labels=labels,
        logsPolicy=_logs(settings.logs),
    )
    found: Json = raw.merged(job, raw.job_patch(settings.job_json))
    return found
