"""What CreateJob refuses, by the protos' comments and Google's pages on limits and labels."""

import re
import uuid

from .server import Fault

_MACHINE = re.compile(r"[a-z]\w*-(standard|highmem|highcpu)-(\d+)")
_GIB_PER_CORE = {"standard": 4, "highmem": 8, "highcpu": 1}


def _need(condition, message):
    if not condition:
        raise Fault("INVALID_ARGUMENT", message)


def check(request):
    """`request` is a plain protobuf message."""
    job, region = request.job, request.parent.rpartition("/")[2]
    _need(request.ByteSize() <= 1 << 20, "the job definition is over 1 MB")
    _need(
        re.fullmatch(r"([a-z]([a-z0-9-]{0,61}[a-z0-9])?)?", request.job_id),
        f'job_id field is invalid. "{request.job_id}" does not match the pattern',
    )
    _need(not request.request_id or _is_uuid(request.request_id), "request_id is no valid UUID")
    _need(0 <= job.priority < 100, "priority is out of range")
    _need(len(job.task_groups) == 1, "exactly one task group is supported")
    group, logs = job.task_groups[0], job.logs_policy
    _need(logs.destination != logs.PATH or logs.logs_path, "logs_path is required for PATH")
    _check_labels(job.labels)
    _check_labels(job.allocation_policy.labels, 61)
    _check_group(group)
    _check_allocation(job.allocation_policy, group, region)


def _is_uuid(text):
    try:
        return uuid.UUID(text).int != 0
    except ValueError:
        return False


def _check_labels(labels, most=63):
    _need(len(labels) <= most, f"there are over {most} labels")
    for key, value in labels.items():
        _need(re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key), f'label key "{key}" is invalid')
        is_reserved = re.match(r"goog-(?!batch-)|google-|batch-(job-u?id|node)$", key)
        _need(not is_reserved, f'label key "{key}" is reserved')
        _need(re.fullmatch(r"[a-z0-9_-]{0,63}", value), f'label value "{value}" is invalid')


def _check_group(group):
    spec = group.task_spec
    _need(0 <= group.task_count <= 100_000, "task_count is over 100000")
    _need(0 <= group.parallelism <= 5000, "parallelism is over 5000")
    _need(0 <= group.task_count_per_node <= 20, "task_count_per_node is over 20")
    _need(len(group.task_environments) <= 200, "there are over 200 task_environments")
    _need(group.scheduling_policy != group.IN_ORDER or group.parallelism == 1, "IN_ORDER needs 1")
    _need(0 <= spec.max_retry_count <= 10, "max_retry_count is out of range [0, 10]")
    _need(len(spec.lifecycle_policies) <= 1, "only one lifecycle policy is supported")
    _need(spec.runnables, "a task needs at least one runnable")
    for runnable in spec.runnables:
        kind = runnable.WhichOneof("executable")
        _need(kind, "a runnable needs a script, a container or a barrier")
        _need(kind != "container" or runnable.container.image_uri, "image_uri is required")
        _need(kind != "script" or runnable.script.WhichOneof("command"), "the script is empty")
        _check_labels(runnable.labels)
    for holder in (spec, *spec.runnables):
        for name in holder.environment.secret_variables.values():
            pattern = r"projects/[^/]+/secrets/[^/]+/versions/[^/]+"
            _need(re.fullmatch(pattern, name), f'"{name}" is no version of a secret')
    paths = [volume.mount_path for volume in spec.volumes]
    _need(len(set(paths)) == len(paths), "two volumes have the same mount_path")
    for volume in spec.volumes:
        _need(volume.mount_path.startswith("/"), "mount_path must be absolute")
        _need("," not in "".join(volume.mount_options), "a mount option has a comma")
        _need(volume.WhichOneof("source"), "a volume needs a source")
        _need("://" not in volume.gcs.remote_path, "remote_path must begin with a bucket's name")


def _check_allocation(allocation, group, region):
    _need(len(allocation.instances) <= 1, "only instances[0] is supported")
    for place in allocation.location.allowed_locations:
        is_inside = re.fullmatch(f"regions/{region}|zones/{region}-[a-z]", place)
        _need(is_inside, f'allowed location "{place}" is not in the region {region}')
    for interface in allocation.network.network_interfaces:
        _need(re.search(r"^$|(^|/)global/networks/[^/]+$", interface.network), "network is invalid")
        is_here = re.search(f"(^|/)regions/{region}/subnetworks/[^/]+$", interface.subnetwork)
        _need(is_here, "subnetwork is invalid")
    for policy in (instance.policy for instance in allocation.instances):
        for accelerator in policy.accelerators:
            _need(
                accelerator.type_ and accelerator.count > 0, "an accelerator needs type and count"
            )
        _need(not 0 < policy.boot_disk.size_gb < 30, "the boot disk is smaller than its image")
        if machine := _MACHINE.fullmatch(policy.machine_type):
            wanted, tasks = group.task_spec.compute_resource, group.task_count_per_node or 1
            cores = int(machine[2])
            cause = f'machine_type "{policy.machine_type}" cannot satisfy compute_resource'
            _need(tasks * (wanted.cpu_milli or 2000) <= 1000 * cores, f"{cause} cpu_milli")
            mebibytes = 1024 * cores * _GIB_PER_CORE[machine[1]]
            _need(tasks * (wanted.memory_mib or 2000) <= mebibytes, f"{cause} memory_mib")
