"""Turns a config into a Google Batch job, in the API's JSON form. It needs no SDK."""

from typing import Any

from .config import Config, Volume

RETRIES = 2
TIME_LIMIT = 7 * 86400


def render(config: Config, project: str, job_id: str, topic_id: str) -> dict[str, Any]:
    """The API writes 64-bit numbers as text, and leaves out what is empty, zero or false."""
    task = {
        "runnables": [
            {
                **_program(config),
                "environment": {"variables": {"JOB_ID": job_id, "TOPIC_ID": topic_id}},
            }
        ],
        "computeResource": _present(
            cpuMilli=str(config.cpu_milli),
            memoryMib=str(config.memory_mib),
            bootDiskMib=str(config.boot_disk_mib or ""),
        ),
        "maxRunDuration": f"{TIME_LIMIT}s",
        "maxRetryCount": RETRIES,
        "volumes": list(map(_volume, config.volumes)),
    }
    group = {
        "taskSpec": _present(**task),
        "taskCount": str(config.task_count),
        "parallelism": str(config.parallelism),
        "taskCountPerNode": str(config.task_count_per_node),
    }
    interface = _present(
        network=network_of(config, project),
        subnetwork=subnetwork_of(config, project),
        noExternalIpAddress=config.no_external_ip_address,
    )
    return _present(
        taskGroups=[group],
        allocationPolicy=_present(
            location=_present(allowedLocations=list(config.allowed_locations)),
            instances=[_instance(config)],
            network=interface and {"networkInterfaces": [interface]},
        ),
        labels=config.labels,
        logsPolicy={"destination": "CLOUD_LOGGING"},
    )


def network_of(config: Config, project: str) -> str:
    return _in_full(config.network, f"projects/{project}/global/networks")


def subnetwork_of(config: Config, project: str) -> str:
    return _in_full(config.subnetwork, f"projects/{project}/regions/{config.region}/subnetworks")


def _in_full(name: str, parent: str) -> str:
    """One in another project, as on a shared network, is written in full already."""
    return f"{parent}/{name}" if name and "/" not in name else name


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _program(config: Config) -> dict[str, Any]:
    if not (container := config.container):
        return {"script": {"text": config.script_text}}
    return {
        "container": _present(
            imageUri=str(container.image_uri),
            commands=list(map(str, container.commands)),
            entrypoint=str(container.entry_point),
            volumes=[f"{volume.path}:{volume.path}:rw" for volume in config.volumes],
            options="--privileged",
        )
    }


def _volume(volume: Volume) -> dict[str, Any]:
    kind, _, place = volume.source.partition("://")
    if kind == "gs":
        return {"gcs": {"remotePath": place}, "mountPath": volume.path}
    server, _, export = place.partition("/")
    return {"nfs": {"server": server, "remotePath": f"/{export}"}, "mountPath": volume.path}


def _instance(config: Config) -> dict[str, Any]:
    gpus = {"type": config.accelerator_type, "count": str(config.accelerator_count)}
    return _present(
        policy=_present(
            machineType=config.machine_type, accelerators=config.accelerator_count and [gpus]
        ),
        instanceTemplate=config.template_link,
        installGpuDrivers=config.install_gpu_drivers,
    )
