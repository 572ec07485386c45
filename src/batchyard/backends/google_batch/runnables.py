"""Builds what each task runs, and the volumes that it needs. Pure functions."""

import re
import shlex
from collections.abc import Mapping
from hashlib import sha256
from typing import NamedTuple

from batchyard.backends.abilities import DEFAULT_IMAGE
from batchyard.backends.remote.cloud import Launch, Mounted
from batchyard.runtime.setup.secrets import version_name

from . import raw
from .raw import Json
from .settings import GoogleSettings

VOLUME = "/var/lib/toolbox/batchyard"
"""Container-Optimized OS has few places that are on the boot disk and may hold programs. Its
/mnt/disks is in memory, and the rest of /var is mounted noexec."""
_DISKS = "/mnt/disks/"
_MIRROR = "mirror.gcr.io/library/"
"""Google's copy of Docker's official images. VMs behind one NAT share Docker Hub's limit."""
_WITH_DRIVER = (
    'export PATH="$PATH:/usr/local/nvidia/bin" '
    'LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64"; exec "$@"'
)
"""The GPU's driver is a plain mount, where only CUDA's images look by themselves."""
_STAGING_MEBIBYTES = 256
_LEAST_MEBIBYTES = 16
_WRITER = """\
import os, sys
path, text = sys.argv[1:]
draft = path + os.urandom(4).hex()
with open(draft, "w") as file:
    file.write(text)
os.chmod(draft, 0o755)
os.replace(draft, path)"""


class Volume(NamedTuple):
    """A mount, as a volume of the VM."""

    mount: Mounted
    on_vm: str
    payer: str = ""

    def described(self) -> Json:
        kind, _, rest = self.mount.source.partition("://")
        head, _, path = rest.rstrip("/").partition("/")
        found: Json = {"mountPath": self.on_vm}
        if kind == "nfs":
            found["nfs"], options = {"server": head, "remotePath": f"/{path}"}, []
        else:
            found["gcs"] = {"remotePath": f"{head}/{path}/" if path else head}
            # Without this, gcsfuse shows no folder that it did not make itself.
            options = ["--implicit-dirs"]
            # The image's user may not be root. The service rejects a comma in an entry.
            options += ["-o allow_other", "--file-mode 666", "--dir-mode 777"]
            options += [f"--billing-project {self.payer}"] * bool(self.payer)
        if self.mount.read_only:
            options.append("ro" if kind == "nfs" else "-o ro")
        return found | ({"mountOptions": options} if options else {})

    def bind(self) -> str:
        return f"{self.on_vm}:{self.mount.path}{':ro' * self.mount.read_only}"


def volumes_of(launch: Launch, settings: GoogleSettings, payers: Mapping[str, str]) -> list[Volume]:
    """The volumes. A VM that runs only containers can mount them only in /mnt/disks."""
    mounts = list(launch.mounts)
    if settings.workdir_mount:
        mounts.append(Mounted(settings.workdir, settings.workdir_mount.rstrip("/"), False))
    return [
        Volume(
            m,
            m.path if m.path.startswith(_DISKS) or not launch.image else f"{_DISKS}.{n}",
            payers.get(m.source, ""),
        )
        for n, m in enumerate(mounts)
    ]


def _container(name: str, image: str, command: list[str], binds: list[str]) -> Json:
    container = {
        "imageUri": _MIRROR * (image == DEFAULT_IMAGE) + image,
        "entrypoint": command[0],
        "commands": command[1:],
    }
    container["volumes"] = [f"{VOLUME}:{VOLUME}", *binds]
    return {"displayName": name, "container": {k: v for k, v in container.items() if v}}


def _wrapped(command: list[str], settings: GoogleSettings) -> tuple[list[str], list[Json]]:
    """The entrypoint and its arguments, and what must run first so that they work."""
    words = settings.words()
    if not any("{script}" in word for word in words):
        takes_one_word = bool(words and re.fullmatch(r"-[a-z]*c", words[-1]))
        words = [word.replace("{lang}", "sh") for word in words]
        rest = [f"exec {shlex.join(command)}"] if takes_one_word else command
        return [settings.entrypoint, *words, *rest], []
    text = f"#!/bin/sh\nexec {shlex.join(command)}\n"
    path = f"{VOLUME}/start-{sha256(text.encode()).hexdigest()[:12]}"
    words = [word.replace("{lang}", "sh").replace("{script}", path) for word in words]
    # The job's own user may not be allowed to write there.
    writer = _container("script", settings.stager_image, ["python3", "-c", _WRITER, path, text], [])
    return [settings.entrypoint, *words], [writer]


def _own(
    launch: Launch,
    settings: GoogleSettings,
    binds: list[str],
    mebibytes: int,
    is_named: bool,
    has_gpus: bool,
) -> list[Json]:
    """The job's runnables. The last of them stages, and its end is the job's."""
    stager = _container("stager", launch.stager_image, list(launch.stager), [])
    # The outcome says how the job ended. A task that failed might take its siblings along.
    beside = {"displayName": "job", "background": True, "ignoreExitStatus": True}
    if not launch.image:
        # The command is `sh -c TEXT`, and sh is what runs a script runnable.
        if not settings.commands:
            return [beside | {"script": {"text": launch.job[-1]}}, stager]
        words, first = _wrapped(list(launch.job), settings)
        text = "exec " + shlex.join(words if settings.entrypoint else words[1:])
        return [*first, beside | {"script": {"text": text}}, stager]
    command, first = list(launch.job or launch.stager), list[Json]()
    if has_gpus:
        command = ["sh", "-c", _WITH_DRIVER, "sh", *command]
    if is_named and (settings.entrypoint or settings.commands):
        command, first = _wrapped(command, settings)
    job, options = _container("job", launch.image, command, binds), []
    if mebibytes:
        # The service only reserves memory. Without a limit, one task could starve the VM's others.
        most = max(mebibytes + _STAGING_MEBIBYTES * (not launch.job), _LEAST_MEBIBYTES)
        options = [f"--{flag}={most}m" for flag in ("memory", "memory-swap", "shm-size")]
    if settings.scratch_mount:
        options.append(f"--volume={settings.scratch_mount}")
    given = raw.container(settings.container) if is_named else {}
    if (
        text
        := f"{shlex.join(options + settings.engine_arguments())} {given.pop('options', '')}".strip()
    ):
        job["container"]["options"] = text
    job["container"]["volumes"] += given.pop("volumes", ())
    job["container"] |= given
    if not launch.job:
        return [*first, job]
    # An image that cannot be pulled, or has no shell, fails here and keeps no stager waiting.
    pull = _container("pull", launch.image, ["sh", "-c", "sleep 0"], [])
    pull["container"] |= given
    return [*first, pull, job | beside, stager]


def runnables_of(
    launch: Launch,
    settings: GoogleSettings,
    volumes: list[Volume],
    mebibytes: int,
    is_named: bool,
    has_gpus: bool,
) -> list[Json]:
    """`is_named` says whether somebody chose the job's image."""
    binds = [volume.bind() for volume in volumes]
    # A container that names any volume gets none of the task's by itself.
    for group in raw.job_patch(settings.job_json).get("taskGroups", ()):
        paths = (each.get("mountPath") for each in group.get("taskSpec", {}).get("volumes", ()))
        binds += [f"{path}:{path}" for path in paths if path]
    own = _own(launch, settings, binds, mebibytes, is_named, has_gpus)
    if launch.secrets:
        secrets = {variable: version_name(s, settings.project) for variable, s in launch.secrets}
        own[-1]["environment"] = {"secretVariables": secrets}
    before, after = raw.runnables(settings.runnables)
    for runnable in before + after:
        if binds and "container" in runnable:
            runnable["container"].setdefault("volumes", binds)
    return before + own + after
