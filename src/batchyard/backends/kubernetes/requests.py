"""Builds the Indexed Job for an array. Pure functions."""

import math
import re
from collections.abc import Mapping
from typing import Any

from batchyard.backends.base import Submission
from batchyard.backends.remote.cloud import RUNTIME_BYTES, Launch, given, merged
from batchyard.backends.remote.provider import Array
from batchyard.core.spec import group_of
from batchyard.core.units import parse_duration
from batchyard.runtime.cloud import ARRAY
from batchyard.runtime.protocol import token_of
from batchyard.runtime.setup.secrets import MOUNTED, secret_variable

from .settings import KubernetesSettings, as_text, pod_part

Json = dict[str, Any]
VOLUME = "/batchyard"
PREFIX = "batchyard-"
RUN_LABEL = "batchyard/run"
_TIME_TO_UPLOAD = 30
"""Seconds after `grace`, in which a pod that is told to stop saves its checkpoint and its logs."""
_STAY_PUT = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
_USER = {"runAsUser": 1000, "runAsGroup": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
_RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
}


def _container(name: str, image: str, command: tuple[str, ...], env: Mapping[str, str]) -> Json:
    # Kubernetes expands $(NAME) in commands and variables, and reads $$ as $.
    return {
        "name": name,
        "image": image,
        "command": [word.replace("$", "$$") for word in command],
        "env": [{"name": key, "value": text.replace("$", "$$")} for key, text in env.items()],
        "volumeMounts": [{"name": "batchyard", "mountPath": VOLUME}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _containers(launch: Launch, first: Submission, variables: Mapping[str, str]) -> list[Json]:
    """The job's container, and then the stager's if there is one."""
    cpu, memory, disk = first.attempt["cpu"], first.attempt.get("memory", 0), first.options.disk
    amounts = {
        "cpu": f"{cpu}m",
        "memory": memory and memory + RUNTIME_BYTES * (not launch.job),
        "ephemeral-storage": disk,
        "nvidia.com/gpu": math.ceil(first.options.gpus / 1000),
    }
    sizes = {name: str(amount) for name, amount in amounts.items() if amount}
    resources = {"resources": {"requests": sizes, "limits": sizes}}
    if not launch.job:
        return [_container("job", launch.image, launch.stager, variables) | resources]
    # The stager works while the job does not, and then has the share of the whole pod.
    requests = {"cpu": "100m", "memory": str(RUNTIME_BYTES)}
    limits = {"cpu": f"{max(cpu, 1000)}m", "memory": "512Mi"}
    limits |= {"ephemeral-storage": "128Mi"} if disk else {}
    stager = _container("stager", launch.stager_image, launch.stager, variables)
    job = _container("job", launch.image, launch.job, {ARRAY: variables[ARRAY]})
    return [job | resources, stager | {"resources": {"requests": requests, "limits": limits}}]


def _provide(launch: Launch, first: Submission, job: Json, stager: Json) -> list[Json]:
    """Give the containers their mounts and secrets. Returns the pod's volumes."""
    volumes: dict[str, Json] = {"batchyard": {"emptyDir": {}}}
    claims: dict[str, str] = {}
    for mount in launch.mounts:
        claim, _, folder = mount.source.removeprefix("pvc://").partition("/")
        name = claims.setdefault(claim, f"claim-{len(claims)}")
        volumes[name] = {"persistentVolumeClaim": {"claimName": claim}}
        place = {"mountPath": mount.path, "subPath": folder, "readOnly": mount.read_only}
        job["volumeMounts"].append({"name": name} | given(place))
    if path := first.settings.scratch_mount:
        volumes["scratch"] = {"emptyDir": {}}
        job["volumeMounts"].append({"name": "scratch", "mountPath": path})
    for name, reference in first.options.secrets:
        secret, _, key = reference.removeprefix("k8s:").partition("/")
        variable = secret_variable(reference)
        volume = variable.lower().replace("_", "-")
        volumes[volume] = {"secret": {"secretName": secret, "items": [{"key": key, "path": "it"}]}}
        file = {"name": volume, "subPath": "it", "readOnly": True}
        if (ours := file | {"mountPath": f"{MOUNTED}/{variable}"}) not in stager["volumeMounts"]:
            stager["volumeMounts"].append(ours)
        if name.startswith("/"):
            job["volumeMounts"].append(file | {"mountPath": name})
    if secret := first.settings.bucket_secret:
        stager["envFrom"] = [{"secretRef": {"name": secret}}]
    return [{"name": name} | volume for name, volume in volumes.items()]


def _pod(launch: Launch, first: Submission, variables: Mapping[str, str]) -> Json:
    settings: KubernetesSettings = first.settings
    ours, pulls = _containers(launch, first, variables), settings.image_pull_secrets
    pulls = tuple(pulls.replace(",", " ").split()) if isinstance(pulls, str) else pulls
    grace, spot = parse_duration(settings.grace), settings.spot_pod if first.options.spot else {}
    chosen = {
        "serviceAccountName": settings.service_account,
        "nodeSelector": as_text(settings.node_selector),
        "tolerations": settings.tolerations,
        "priorityClassName": settings.priority_class,
        "imagePullSecrets": [{"name": name} for name in pulls],
    }
    spec: Json = pod_part(given(chosen)) | {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": math.ceil(grace) + _TIME_TO_UPLOAD,
        "enableServiceLinks": False,
        "automountServiceAccountToken": bool(settings.service_account),
        "securityContext": _USER,
        "volumes": _provide(launch, first, ours[0], ours[-1]),
    }
    containers = {each["name"]: each for each in ours}
    for part in map(pod_part, filter(None, [settings.pod, spot])):
        for theirs in part.pop("containers"):
            if (name := theirs["name"]) in containers or name != "stager":
                containers[name] = merged(containers.get(name, {}), theirs)
        spec = merged(spec, part)
    for container in containers.values():
        own = container.get("securityContext", {})
        if (spec["securityContext"] | own)["runAsUser"]:
            container["securityContext"] = _RESTRICTED | own
    if launch.job:
        # As a sidecar, the job's container ends with the stager, and is told to stop only after it.
        sidecar = containers.pop("job") | {"restartPolicy": "Always"}
        spec["initContainers"] = [*spec.get("initContainers", ()), sidecar]
    return spec | {"containers": list(containers.values())}


def job_of(array: Array, launch: Launch, variables: Mapping[str, str]) -> Json:
    first, size = array.submissions[0], len(array.submissions)
    settings: KubernetesSettings = first.settings
    groups = dict.fromkeys(group_of(each.attempt["job"]) for each in array.submissions)
    labels = as_text(settings.labels) | {
        "app.kubernetes.io/managed-by": "batchyard",
        "batchyard/job": re.sub(r"[^A-Za-z0-9]+", "-", "-".join(groups))[:63].strip("-"),
        RUN_LABEL: token_of(array.name),
    }
    annotations = as_text(settings.annotations)
    spec = {
        "completionMode": "Indexed",
        "completions": size,
        "parallelism": size,
        "backoffLimitPerIndex": 0,
        "podReplacementPolicy": "Failed",
        "activeDeadlineSeconds": math.ceil(parse_duration(settings.lifetime) + first.options.time),
        "ttlSecondsAfterFinished": 86400,
        "template": {
            "metadata": {"labels": labels, "annotations": _STAY_PUT | annotations},
            "spec": _pod(launch, first, variables),
        },
    }
    if settings.queue:
        spec["suspend"], labels = True, labels | {"kueue.x-k8s.io/queue-name": settings.queue}
        # Without this, Kueue admits an array only when all of it fits at once.
        annotations |= {"kueue.x-k8s.io/job-min-parallelism": "1"} if size > 1 else {}
    metadata = given({"name": PREFIX + array.name, "labels": labels, "annotations": annotations})
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}
