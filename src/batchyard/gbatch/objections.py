"""Foresees what Google Batch would say against a config's job. The service has the last word."""

import re
from collections.abc import Iterator

from batchyard.backends.google_batch.machines import size_of
from batchyard.core.units import counted, format_size
from batchyard.readers.text import quoted

from .config import Config, Volume

MOST_TASKS = 100_000
_MOST = {"task_count": MOST_TASKS, "parallelism": 5000, "task_count_per_node": 20}
_MOST_LABELS = 64
_MOST_BYTES = 1_000_000
_REJECTS = "Google Batch will reject"

Objection = tuple[str, str]
"""The key that it is about, and what to say."""


def objections(config: Config, project: str, job_id: str, size: int) -> Iterator[Objection]:
    """`size` is that of the job, in bytes."""
    yield from _names(config, project, job_id)
    yield from _amounts(config, size)
    yield from _volumes(config)
    yield from _places(config)
    if config.accelerator_count and not config.install_gpu_drivers:
        yield "accelerator", "its GPUs will have no drivers; add install_gpu_drivers: true"


def _is_label(text: str) -> bool:
    return bool(re.fullmatch(r"[\w-]{0,63}", text)) and text == text.lower()


def _names(config: Config, project: str, job_id: str) -> Iterator[Objection]:
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,62}", job_id):
        rule = "start job_prefix with a letter, and keep it to 55 of a-z, 0-9 and -"
        yield "job_prefix", f"{_REJECTS} the job id {quoted(job_id)}; {rule}"
    if not re.fullmatch(r"([a-z0-9.-]+:)?[a-z0-9-]+", project):
        rule = "set project_id or --project_id to your project's id"
        yield "project_id", f"{_REJECTS} the project {quoted(project)}; {rule}"
    if not re.fullmatch(r"[a-z]+(-[a-z]+)+[0-9]+", config.region):
        yield "region", f"{_REJECTS} the region {quoted(config.region)}; write it like us-central1"
    for key, value in config.labels.items():
        if not (_is_label(key) and _is_label(value) and key[:1].isalpha()):
            rule = "use up to 63 of a-z, 0-9, _ and -, and start a key with a letter"
            yield "labels", f"{_REJECTS} the label {quoted(key)}: {quoted(value)}; {rule}"
        elif key.startswith(("goog-", "google-")):
            yield "labels", f"{_REJECTS} the label {quoted(key)}, which is reserved; rename it"
    if len(config.labels) > _MOST_LABELS:
        yield "labels", f"{_REJECTS} more than {_MOST_LABELS} labels; remove some"


def _amounts(config: Config, size: int) -> Iterator[Objection]:
    for key, most in _MOST.items():
        if getattr(config, key) > most:
            yield key, f"{_REJECTS} a {key} above {most:,}; lower it"
    if size > _MOST_BYTES:
        yield "script_text", f"{_REJECTS} a job of over 1 MB; put the script in a volume"
    if not (machine := size_of(config.machine_type)):
        return
    cpu, memory = machine
    for key, most, has in (
        ("cpu_milli", cpu, counted(cpu / 1000, "core")),
        ("memory_mib", memory >> 20, format_size(memory)),
    ):
        if (asked := getattr(config, key)) > (share := most // config.task_count_per_node):
            what = f"{key} {asked}" if key in config.lines else f"the default {key} of {asked}"
            cause = f"{_REJECTS} {what}"
            if asked <= most:
                cause = f"{config.task_count_per_node} tasks with {what} do not fit on one machine"
            yield key, f"{cause}, as {config.machine_type} has {has}; try {key}: {share}"


def bucket_fault(volume: Volume) -> str | None:
    kind, _, place = volume.source.partition("://")
    if kind == "gs" and not re.match(r"[a-z0-9][a-z0-9._-]+[a-z0-9](/|\Z)", place):
        return f"{quoted(place)} cannot be a bucket's name"
    return None


def _volumes(config: Config) -> Iterator[Objection]:
    for volume in config.volumes:
        is_bucket = volume.source.startswith("gs://")
        if cause := bucket_fault(volume):
            yield "volumes", f"{cause}; change it, or give --volumes"
        if config.container and not volume.path.startswith("/mnt/disks/"):
            key = "volumes" if is_bucket else "nfs_path"
            cause = f"machines that run containers cannot mount at {quoted(volume.path)}"
            if not config.template_link:  # A template may bring another operating system.
                yield key, f"{cause}; set {'gcs_path' if is_bucket else key} below /mnt/disks/"


def _places(config: Config) -> Iterator[Objection]:
    region = re.escape(config.region)
    for place in config.allowed_locations:
        if not re.fullmatch(f"regions/{region}|zones/{region}-[a-z0-9]+", place):
            forms = quoted(f"regions/{config.region}"), quoted(f"zones/{config.region}-a")
            rule = f"write it like {' or '.join(forms)}"
            yield "allowed_locations", f"{_REJECTS} the location {quoted(place)}; {rule}"
    needed = ("network", "subnetwork")
    given = [key for key in (*needed, "no_external_ip_address") if getattr(config, key)]
    if given and (missing := [key for key in needed if key not in given]):
        yield given[0], f"Google Batch wants {' and '.join(missing)} with {given[0]}; add that"
