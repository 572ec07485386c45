"""Builds the sbatch arguments and the script for an array. Pure functions."""

import json
import math
import os
import re
from shlex import quote

from msgspec import Struct

from batchyard.backends.base import Submission
from batchyard.backends.remote.provider import Array
from batchyard.core.spec import group_of
from batchyard.core.units import parse_duration
from batchyard.runtime.protocol import SCRIPT_LIBRARIES, SLURM_JOB, SPOOL, SQUEUE, arrays
from batchyard.runtime.protocol.pools import TIME_LEFT

from .settings import SlurmSettings

EXIT_NO_FOLDER, EXIT_SETUP, EXIT_NO_PYTHON = 82, 83, 84
_BOOT = "import sys; sys.path.append(sys.argv.pop()); import batchyard.runtime.node as n; n.main()"
_OWN_ID = "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
_MEMORY_OPTIONS = ("--mem-per-cpu", "--mem-per-gpu")
_ASKS_FOR_GPUS = re.compile(r"--(gres|tres-per-task)[= ](\S*[,:/])?gpu")
_COUNTS_TASKS = re.compile(r"--ntasks(?!-per-(core|socket))|--tasks-per-node|-n")
"""Those two only say where tasks may be placed."""


class Shape(Struct, frozen=True, cache_hash=True):
    """All that sbatch is told of an attempt, in Slurm's units."""

    step: str
    """The group of its job, if the name has one. Slurm's accounts can then be summed by name."""
    nodes: int
    ranks: int
    """0 if the job does not say."""
    cpus: int
    """For each rank."""
    mebibytes: int
    gpus: int
    minutes: int
    disk_mebibytes: int
    settings: SlurmSettings


class Site(Struct, frozen=True):
    """What a node must see of the driver's machine."""

    root: str
    python: str
    packages: str
    """The folder that holds batchyard."""
    prefix: str = ""
    """For a driver that is elsewhere: the URL of the batch's workdir, to which it ships these."""


def shape_of(submission: Submission) -> Shape:
    attempt, options, settings = submission.attempt, submission.options, submission.settings
    group = group_of(attempt["job"])
    return Shape(
        # Jobs with unrelated names are no steps, and would each take an sbatch call.
        "" if group == attempt["job"] else group,
        options.nodes,
        options.ranks,
        math.ceil(attempt["cpu"] / options.all_ranks / 1000),
        math.ceil(attempt.get("memory", 0) / 2**20),
        math.ceil(options.gpus / 1000),
        math.ceil(options.time / 60),
        # Scratch in the workdir takes none of the node's disk, of which many sites declare none.
        math.ceil(options.disk / 2**20) if settings.scratch else 0,
        settings,
    )


def _job_name(array: Array) -> str:
    groups = dict.fromkeys(group_of(submission.attempt["job"]) for submission in array.submissions)
    return re.sub(r"[^\w.+-]+", "_", "+".join(groups), flags=re.ASCII)[:60]


def _has(settings: SlurmSettings, *beginnings: str) -> bool:
    return any(argument.startswith(beginnings) for argument in settings.extra_arguments)


def _tasks(shape: Shape) -> dict[str, int]:
    """Slurm would combine our counts with the user's, so those replace ours."""
    sets_nodes = _has(shape.settings, "--nodes", "-N")
    sets_tasks = any(map(_COUNTS_TASKS.match, shape.settings.extra_arguments))
    is_open = sets_nodes or sets_tasks or _has(shape.settings, "--nodel", "--nodef", "-w", "-F")
    nodes = 0 if sets_nodes or (is_open and shape.nodes == 1) else shape.nodes
    ranks = 0 if sets_tasks else shape.ranks or nodes
    each = math.ceil(ranks / nodes) if nodes > 1 else 0
    return {"nodes": nodes, "ntasks": ranks, "ntasks-per-node": each}


def arguments(array: Array) -> list[str]:
    shape: Shape = array.shape
    settings, extra = shape.settings, shape.settings.extra_arguments
    gpu = f"gpu:{settings.gpu_type}" if settings.gpu_type else "gpu"
    sets_memory = _has(settings, *_MEMORY_OPTIONS)
    options = {
        "job-name": _job_name(array),
        **_tasks(shape),
        "cpus-per-task": shape.cpus,
        "mem": shape.mebibytes and not sets_memory and f"{shape.mebibytes}M",
        "gres": shape.gpus and f"{gpu}:{shape.gpus}",
        "time": shape.minutes,
        "tmp": shape.disk_mebibytes and f"{shape.disk_mebibytes}M",
        "partition": settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "constraint": settings.constraint,
        "clusters": settings.cluster,
        "export": "ALL",
        # Slurm ends a job unexplained if its node cannot see the folder of this file.
        "output": "/dev/null",
    }
    size = len(array.submissions)
    return [
        "--parsable",
        *(f"--{name}={value}" for name, value in options.items() if value),
        *extra,
        # If the last of those lacks its value, it takes this and nothing that matters.
        *["--parsable"] * (bool(extra) and extra[-1].startswith("-") and "=" not in extra[-1]),
        *[f"--array=0-{size - 1}"] * (size > 1),
        # The folder ends in the array's name. Unlike a job's name or comment, no user needs it.
        f"--chdir={array.location}",
    ]


def script(array: Array, site: Site) -> str:
    shape: Shape = array.shape
    settings = shape.settings
    file_wait = parse_duration(settings.file_wait)
    orders = {"grace": parse_duration(settings.grace), "file_wait": file_wait}
    has_gres = _ASKS_FOR_GPUS.search(" ".join(settings.extra_arguments))
    unmasked = bool(shape.gpus or has_gres) or _has(settings, "--exclusive", "--gpus", "-G")
    extras = {"gpus": shape.gpus, "unmasked": unmasked, "scratch": settings.scratch}
    extras["prefix"] = site.prefix
    given = {name: value for name, value in extras.items() if value}
    lines = [
        "#!/bin/bash",
        f"batchyard_folder={quote(array.location)}",
        "batchyard_index=${SLURM_ARRAY_TASK_ID:-0}",
        'until [ -d "$batchyard_folder" ]; do',
        f"    [ -d {quote(site.root)} ] && ((SECONDS < {math.ceil(file_wait)})) "
        f"|| exit {EXIT_NO_FOLDER}",
        '    sleep 1; ls "${batchyard_folder%/*/*}" "${batchyard_folder%/*}"',
        "done",
        f'exec >>"$batchyard_folder/{arrays.log_name("$batchyard_index")}" 2>&1',
        # Slurm 22.05 to 23.02 do not hand this down to an srun in the job.
        "export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK",
        f"export {SQUEUE}=$(command -v squeue) {SPOOL}=${{0%/*/*}}",
        f"export {SLURM_JOB}=$SLURM_JOB_ID",
    ]
    if shape.ranks % shape.nodes and _tasks(shape)["ntasks-per-node"]:
        # It is only a ceiling here, and each srun would warn that it does not match.
        lines.append("unset SLURM_NTASKS_PER_NODE")
    if settings.setup_lines:
        lines += [
            "batchyard_libraries=${LD_LIBRARY_PATH-}",
            f"trap 'exit {EXIT_SETUP}' EXIT; set -e",
            f"eval {quote(settings.setup_lines)}",
            "set +eu; trap - EXIT",
            # After `module purge`, our Python may not find its libraries. Scripts get the new value.
            '[[ -z $batchyard_libraries || :$LD_LIBRARY_PATH: = *":$batchyard_libraries:"* ]] ||',
            f'    export {SCRIPT_LIBRARIES}="$LD_LIBRARY_PATH" '
            'LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$batchyard_libraries"',
        ]
    if any("pull" in submission.attempt for submission in array.submissions):
        # The limit may be the partition's, which only Slurm knows.
        ask = f'"${SQUEUE}" --noheader --jobs="{_OWN_ID}" --format=%L'
        lines.append(f"export {TIME_LEFT}=$({ask})")
    python, runtime = quote(site.python), quote(os.path.join(site.packages, "batchyard"))
    lines += [
        f"[ -x {python} ] && [ -d {runtime} ] || exit {EXIT_NO_PYTHON}",
        f"exec {python} -I -S -c {quote(_BOOT)} \\",
        f'    "$batchyard_folder" "$batchyard_index" {quote(json.dumps(orders | given))} '
        + quote(site.packages),
    ]
    return "\n".join([*lines, ""])
