"""Writes a cluster's folder: Slurm's lines, the programs that Slurm calls, and our settings."""

import os
import re
import shlex
import shutil
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from batchyard.core.errors import InvalidInput, nearest
from batchyard.fleet.cluster import SETTINGS_FILE, Access, Settings, node_prefix
from batchyard.fleet.config import Resource, check_name
from batchyard.fleet.state import write_atomically

_MARK = '# Written by "batchyard fleet slurm-conf", which will overwrite any change.'
_MOST_NODES = 10_000
# The system keeps some memory, and Slurm drains a node that has less than it was promised.
_USABLE_MEMORY = 0.9
# Never keys: the head node's role or a credentials file supplies those.
_CARRIED_OVER = (
    "SLURM_CONF",
    "PYTHONPATH",
    "AWS_PROFILE",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_CA_BUNDLE",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_EC2",
    "AWS_EC2_METADATA_DISABLED",
    "AWS_RETRY_MODE",
    "AWS_MAX_ATTEMPTS",
    "HTTPS_PROXY",
    "NO_PROXY",
    "https_proxy",
    "no_proxy",
)

_PROGRAM = """\
#!/bin/sh
{mark}
# Slurm gives this no PATH, no HOME and no standard streams.
exec </dev/null >/dev/null 2>&1
if true >>{folder}/fleet.log; then exec >>{folder}/fleet.log 2>&1; fi
export PATH={path}
set -a
if [ -e {folder}/environment ]; then . {folder}/environment; fi
exec {python} -P -m batchyard fleet {command} --dir {folder}{arguments}
"""

_START_SLURMD = """\
#!/bin/sh
{mark}
# An instance runs this as it boots. It asks Slurm which booting node has this machine's
# address, and becomes that node's slurmd. An address may also be given as the argument.
export PATH={path}
while :; do
    node=$(sinfo --all --noheader --Node --Format='NodeList: ,NodeAddr: ,StateComplete:' |
        awk -v own=" ${{1:-$(hostname -I)}} " \\
            'index(own, " " $2 " ") && $3 ~ /powering_up/ {{ print $1; exit }}')
    if [ -n "$node" ]; then exec slurmd -D -b -N "$node"; fi
    sleep 2
done
"""


@dataclass(frozen=True)
class Timers:
    """Slurm's SuspendTime, ResumeTimeout and SuspendTimeout, in seconds."""

    idle: int
    boot: int
    shutdown: int


@dataclass(frozen=True)
class NodeSet:
    """A resource's nodes, each as large as the smallest of its instance types."""

    resource: Resource
    count: int
    cpus: int
    threads_per_core: int
    memory: int
    gpus: int

    @property
    def names(self) -> str:
        return f"{node_prefix(_key(self.resource))}-[1-{self.count}]"


def write_folder(
    folder: Path,
    access: Access,
    counts: Mapping[str | None, int],
    timers: Timers,
    *,
    rest: float,
    boot_failures: int,
) -> list[NodeSet]:
    """`counts` has the number of nodes of each QUEUE/RESOURCE, and under None that of the rest."""
    folder = folder.absolute()
    if not re.fullmatch(r"[\w/.+@-]+", str(folder)):
        raise InvalidInput(
            f"{str(folder)!r}: slurm.conf cannot name this folder; "
            "choose a path of letters, digits and / . _ + @ -"
        )
    check_name("cluster", access.cluster)
    resources = access.read_config().resources()
    _check(resources, counts)
    access.load_hook()
    ec2 = access.connect()
    types = ec2.instance_types(name for each in resources for name in each.instance_types)
    node_sets = [
        _node_set(each, counts.get(_key(each)) or counts[None], types, access) for each in resources
    ]

    files = {
        "nodes.conf": slurm_lines(folder, node_sets, timers),
        "gres.conf": _gres_lines(node_sets),
        "resume": _program(folder, "resume", ' -- "$1"'),
        "suspend": _program(folder, "suspend", ' -- "$1"'),
        "reconcile": _program(folder, "reconcile", ""),
        "start-slurmd": _START_SLURMD.format(mark=_MARK, path=_path()),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (folder / name for name in files):
            if path.exists() and _MARK.encode() not in path.read_bytes():
                raise InvalidInput(f"{path}: is not ours to overwrite; choose another --dir")
    except OSError as error:
        raise InvalidInput(f"{error.filename}: {error.strerror}; choose another --dir") from None
    for name, text in files.items():
        write_atomically(folder / name, text.encode(), 0o755 if text.startswith("#!") else 0o644)
    settings = Settings(
        access=msgspec.structs.replace(access, region=ec2.region),
        resources=[_key(each) for each in resources],
        rest=rest,
        boot_failures=boot_failures,
    )
    # These two may hold a proxy's password.
    content = msgspec.json.format(msgspec.json.encode(settings)) + b"\n"
    write_atomically(folder / SETTINGS_FILE, content, 0o600)
    for name, content, mode in [("environment", _environment(), 0o600), ("fleet.log", b"", 0o644)]:
        if not (folder / name).exists():
            write_atomically(folder / name, content, mode)
    return node_sets


def slurm_lines(folder: Path, node_sets: list[NodeSet], timers: Timers) -> str:
    lines = [
        _MARK,
        f"ResumeProgram={folder}/resume",
        f"SuspendProgram={folder}/suspend",
        f"ResumeFailProgram={folder}/reconcile",
        f"ResumeTimeout={timers.boot}",
        f"SuspendTimeout={timers.shutdown}",
        "# A limit on the rate would split a job's nodes over several launches.",
        "ResumeRate=0",
        "SuspendRate=0",
        "# Nodes do not know each other's addresses, so they cannot pass messages on.",
        "TreeWidth=65533",
        "# Before Slurm 23.02, powered-down nodes are hidden without this.",
        "PrivateData=cloud",
    ]
    if any(each.gpus for each in node_sets):
        lines.append("GresTypes=gpu")
    queues = defaultdict(list)
    for each in node_sets:
        queues[each.resource.queue].append(each)
    for queue, members in queues.items():
        lines.append("")
        for weight, each in enumerate(members, start=1):
            lines.append(
                f"NodeName={each.names} State=CLOUD CPUs={each.cpus} "
                f"ThreadsPerCore={each.threads_per_core} RealMemory={each.memory} "
                f"Weight={weight} Features={each.resource.name}"
                + (f" Gres=gpu:{each.gpus}" if each.gpus else "")
            )
        names = ",".join(each.names for each in members)
        lines.append(f"PartitionName={queue} Nodes={names} SuspendTime={timers.idle}")
    return "\n".join(lines) + "\n"


def _gres_lines(node_sets: list[NodeSet]) -> str:
    lines = [
        f"NodeName={each.names} Name=gpu File=/dev/nvidia[0-{each.gpus - 1}]"
        for each in node_sets
        if each.gpus
    ]
    return "\n".join([_MARK, *lines]) + "\n"


def _check(resources: list[Resource], counts: Mapping[str | None, int]) -> None:
    keys = [_key(each) for each in resources]
    faults = []
    for key, count in counts.items():
        if key is not None and key not in keys:
            faults.append(f"--nodes: the config has no resource {key!r}{nearest(key, keys)}")
        if not 1 <= count <= _MOST_NODES:
            faults.append(f"--nodes: {count} is not between 1 and {_MOST_NODES:,}")
    first_with: dict[str, str] = {}
    for key in keys:
        if (other := first_with.setdefault(node_prefix(key), key)) != key:
            faults.append(f"{other} and {key} would share a launch template; rename one")
        if key.casefold().startswith("default/"):
            faults.append(f'{key}: Slurm allows no partition named "default"; rename the queue')
    if faults:
        raise InvalidInput(*faults)


def _node_set(
    resource: Resource, count: int, types: Mapping[str, Mapping[str, Any]], access: Access
) -> NodeSet:
    key = f'{access.config}: queue "{resource.queue}", resource "{resource.name}": "Instances"'
    if not resource.instance_types:
        raise InvalidInput(
            f"{key} is missing, and Slurm must know the size of its nodes; "
            "name the launch template's type there"
        )
    if unknown := [name for name in resource.instance_types if name not in types]:
        raise InvalidInput(
            f"{key} has {', '.join(unknown)}, which EC2 does not offer in this region"
        )
    own = [types[name] for name in resource.instance_types]
    return NodeSet(
        resource,
        count,
        cpus=min(each["VCpuInfo"]["DefaultVCpus"] for each in own),
        threads_per_core=min(each["VCpuInfo"].get("DefaultThreadsPerCore", 1) for each in own),
        memory=int(min(each["MemoryInfo"]["SizeInMiB"] for each in own) * _USABLE_MEMORY),
        gpus=min(
            sum(
                gpu["Count"]
                for gpu in each.get("GpuInfo", {}).get("Gpus", [])
                if gpu.get("Manufacturer") == "NVIDIA"
            )
            for each in own
        ),
    )


def _program(folder: Path, command: str, arguments: str) -> str:
    return _PROGRAM.format(
        mark=_MARK,
        folder=shlex.quote(str(folder)),
        path=_path(),
        python=shlex.quote(sys.executable),
        command=command,
        arguments=arguments,
    )


def _path() -> str:
    found = [os.path.dirname(path) for path in map(shutil.which, ["scontrol", "slurmd"]) if path]
    usual = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"]
    return shlex.quote(":".join(dict.fromkeys([*found, *usual])))


def _environment() -> bytes:
    values = {"HOME": os.path.expanduser("~")}
    values |= {name: os.environ[name] for name in _CARRIED_OVER if name in os.environ}
    lines = [f"{name}={shlex.quote(value)}" for name, value in values.items()]
    head = "# Shell variables for resume, suspend and reconcile. This file is yours to edit."
    return os.fsencode("\n".join([head, *lines]) + "\n")


def _key(resource: Resource) -> str:
    return f"{resource.queue}/{resource.name}"
