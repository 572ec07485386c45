"""Turns a config into a Batch with a job for each task, so that it runs on any target."""

import os
import shlex
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from batchyard.api import session
from batchyard.api.batch import Batch
from batchyard.api.run import TargetInfo
from batchyard.api.running import without_collection
from batchyard.backends.google_batch.machines import size_of
from batchyard.core.errors import InvalidInput, nearest
from batchyard.core.options import parse_options
from batchyard.core.units import counted, format_size
from batchyard.readers.nodes import Faults
from batchyard.readers.settings import Setting
from batchyard.readers.text import assignments, quoted

from .config import Config, keys_of, read_config, warn
from .job import RETRIES, TIME_LIMIT
from .objections import MOST_TASKS, bucket_fault

_GOOGLE = "google-batch"
_NESTED = ("container", "accelerator", "labels")


def load_batch(path: str, flags: Sequence[str] = ()) -> Batch:
    """The batch in a config, with the `KEY=VALUE` of `flags` in place of its keys."""
    warnings = Faults(path)
    config = read_config(path, _replacements(flags), warnings)
    _check(config, Faults(path))
    root, base = os.path.split(os.path.abspath(path))
    name = os.path.splitext(base)[0]
    session.current.fallbacks = {_GOOGLE: _whereabouts(config, warnings)}
    target = Batch._at(root, name, {}).target()
    script, options = _program(config)
    # A rerun must see the same id, or it could reuse nothing.
    job_id = config.job_prefix + sha256(ascii((name, script)).encode()).hexdigest()[:8]
    cpu, memory, gpus = _resources(config, target, warnings)
    options |= {"cpu": f"{cpu}m", "memory": f"{max(memory >> 20, 1)}MiB", "gpus": gpus}
    options |= _at_google(config, cpu, memory) if target.backend == _GOOGLE else _elsewhere(config)
    options["env"] = {
        "BATCH_TASK_COUNT": config.task_count,
        "BATCH_JOB_ID": job_id,
        "JOB_ID": job_id,
    }
    options["mounts"] = [f"{volume.source}:{volume.path}" for volume in config.volumes]
    if causes := parse_options(options)[1]:
        raise InvalidInput(*(f"{path}: {cause}" for cause in causes))
    warn(warnings)
    batch = Batch._at(root, name, options | {"strict": False, "retries": RETRIES})
    with without_collection():
        for index in range(config.task_count):
            params = {"BATCH_TASK_INDEX": index}
            batch.shell(script, name=f"task/{index}", params=params, place=path)
    return batch


def _check(config: Config, faults: Faults) -> None:
    if config.task_count > MOST_TASKS:
        faults.add(config.line("task_count"), f"task_count can be {MOST_TASKS:,} at most")
    if config.container and not config.container.entry_point:
        cause = "entry_point is empty, and `run` never starts the image's own; name the program"
        faults.add(config.container.entry_point.line, cause)
    for volume in config.volumes:
        if fault := bucket_fault(volume):
            step = f"change it, or try a folder with -p volumes=./FOLDER:{volume.path}"
            faults.add(config.line("volumes"), f"{fault}; {step}")
    if faults:
        raise InvalidInput(*faults.take())


def _replacements(flags: Sequence[str]) -> dict[str, str]:
    given = assignments("-p", flags)
    known = [key for key in keys_of() if key not in _NESTED]
    for key in given:
        if key not in known:
            hint = "; edit it in the file" if key in _NESTED else nearest(key, known)
            raise InvalidInput(f"-p {quoted(key)} is not a key that a flag can replace{hint}")
    return {key: " ".join(texts) if key == "volumes" else texts[-1] for key, texts in given.items()}


def _program(config: Config) -> tuple[str, dict[str, Any]]:
    """The script, and the options that say what runs it."""
    if container := config.container:
        command = shlex.join([container.entry_point, *container.commands])
        return f"exec {command}", {"image": str(container.image_uri), "shell": "sh"}
    first = config.script_text.partition("\n")[0]
    shell = first[2:].strip() if first.startswith("#!") else ""
    return config.script_text, {"shell": shell or "/bin/sh"}


def _resources(config: Config, target: TargetInfo, warnings: Faults) -> tuple[int, int, int]:
    """What a task asks for, cut first to the config's own machine and then to the target."""
    cpu, memory, gpus = config.cpu_milli, config.memory_mib << 20, config.accelerator_count
    at_once = min(config.parallelism, config.task_count)
    bounds = [
        (f"target {quoted(target.name)}", int(1000 * (target.cpu or 0)), target.memory, at_once)
    ]
    if machine := size_of(config.machine_type):
        bounds.insert(0, (config.machine_type, *machine, min(at_once, config.task_count_per_node)))
    cuts = {}
    for owner, most_cpu, most_memory, sharers in bounds:
        if most_cpu and cpu > most_cpu:
            cpu, cores = most_cpu, counted(most_cpu / 1000, "core")
            cuts["cpu_milli"] = f"{cpu}, as {owner} has {cores}"
        if most_memory and memory > most_memory:
            # A share, so that the cut does not keep tasks from running side by side.
            memory = most_memory // min(sharers, most_cpu // cpu or 1)
            cuts["memory_mib"] = f"{memory >> 20}, as {owner} has {format_size(most_memory)}"
    for key, cut in cuts.items():
        warnings.add(config.line(key), f"{key} is cut from {getattr(config, key)} to {cut}")
    if gpus and target.backend == "local":
        from batchyard.backends.local.resources import usable_gpus

        if gpus > (present := len(usable_gpus())):
            cause = f"a task's GPUs are cut from {gpus} to the {present} that this machine has"
            warnings.add(config.line("accelerator"), cause)
            gpus = present
    return cpu, memory, gpus


def _whereabouts(config: Config, lines: Faults) -> dict[str, Setting]:
    """A target's own come first, as they go with its workdir."""
    keys = {"project": "project_id", "region": "region", "job_prefix": "job_prefix"}
    return {
        setting: Setting(getattr(config, key), lines.place(config.line(key)))
        for setting, key in keys.items()
        if getattr(config, key)
    }


def _at_google(config: Config, cpu: int, memory: int) -> dict[str, Any]:
    per_node = config.task_count_per_node
    if machine := size_of(config.machine_type):
        per_node = min(per_node, machine[0] // cpu, machine[1] // memory)
    settings: dict[str, Any] = {
        # Even if empty, so that the target's choice does not clash with the config's.
        "machine_type": config.machine_type,
        "instance_template": config.template_link,
        "accelerator": config.accelerator_type,
        "install_gpu_drivers": config.install_gpu_drivers,
        "parallelism": config.parallelism,
        "tasks_per_node": per_node,
    }
    for key in ("network", "subnetwork", "no_external_ip_address", "allowed_locations", "labels"):
        if key in config.lines:
            settings[key] = getattr(config, key)
    return {"settings": settings, "disk": config.boot_disk_mib << 20, "time": TIME_LIMIT}


def _elsewhere(config: Config) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if config.parallelism < config.task_count:
        options["limit"] = {"tasks": config.parallelism}
    if config.volumes and not config.container:
        # Only in a container can a volume be put at a path without changing the machine.
        options["settings"] = {"containers_only": True}
    return options
