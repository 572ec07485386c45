"""Reads and changes Slurm's nodes through scontrol. It knows nothing of EC2."""

import json
import logging
import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from batchyard.core.arrays import chunks
from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.fleet.ec2 import Instance

log = logging.getLogger(__package__)

# The address of a node with no instance. Left at its name, which no DNS knows, it can stall the
# controller for ten seconds when its job is requeued; left at an old one, it may be a stranger's.
NO_ADDRESS = "127.0.0.1"
BOOT_TIMED_OUT = "ResumeTimeout reached"

_OUR_REASON = "batchyard: "
_SLURMS_REASONS = (BOOT_TIMED_OUT, "Not responding", "Node unexpectedly rebooted")
_MOST_NODES_A_CALL = 500


@dataclass(frozen=True)
class SlurmNode:
    name: str
    state: tuple[str, ...]
    address: str
    reason: str

    @property
    def off(self) -> bool:
        """Slurm has no use for an instance here."""
        return self._has("POWERED_DOWN", "POWERING_DOWN") and not self._has("POWER_UP")

    @property
    def booting(self) -> bool:
        return self._has("POWERING_UP", "POWER_UP")

    @property
    def leaving(self) -> bool:
        """It is on its way to being powered down."""
        return self._has("POWERING_DOWN") or (self._has("POWER_DOWN") and self.down)

    @property
    def down(self) -> bool:
        return self._has("DOWN")

    @property
    def free(self) -> bool:
        """It is off, and Slurm could give it a job."""
        return self.off and self._has("IDLE") and not self._has("DRAIN")

    @property
    def failed(self) -> bool:
        """It is down by our doing or Slurm's. An administrator's word is left to stand."""
        ours = self.reason.startswith((_OUR_REASON, *_SLURMS_REASONS))
        return self.down and ours and not self._has("DRAIN")

    @property
    def set_aside(self) -> bool:
        """An administrator has drained it or taken it down."""
        return self._has("DOWN", "DRAIN") and not self.failed

    def _has(self, *flags: str) -> bool:
        return any(flag in self.state for flag in flags)


def read_nodes() -> dict[str, SlurmNode]:
    nodes = {}
    for line in _scontrol("--all", "--oneliner", "show", "nodes").splitlines():
        if found := re.match(r"NodeName=(\S+) .*?\bNodeAddr=(\S+) .*? State=(\S+)", line):
            name, address, state = found.groups()
            reason = re.search(r" Reason=(.*?)(?: \[[^]]*@[^]]*\]|$)", line)
            nodes[name] = SlurmNode(
                name, tuple(state.split("+")), address, reason[1] if reason else ""
            )
    return nodes


def expand(hostlist: str) -> list[str]:
    """The names in a host list such as `cpu-small-[1-3,7]`, once each."""
    name = r"\w(?:[\w.-]|\[[0-9]+(?:[,-][0-9]+)*\])*"
    if re.fullmatch(rf"{name}(?:,{name})*", hostlist, re.ASCII):
        if "[" not in hostlist:
            return list(dict.fromkeys(hostlist.split(",")))
        names = _scontrol("show", "hostnames", hostlist).split()
        if names:
            return list(dict.fromkeys(names))
    raise InvalidInput(f"{hostlist[:200]!r} is not a host list like cpu-small-[1-3,7]")


def read_jobs(resume_file: str | None) -> dict[str, list[str]]:
    """The nodes that each job waits for, from SLURM_RESUME_FILE. Slurm may not give one."""
    if not resume_file:
        return {}
    try:
        jobs = json.loads(Path(resume_file).read_bytes())["jobs"]
        # Slurm 23.02 renamed "nodes".
        lists = {str(job["job_id"]): job.get("nodes_resume", job.get("nodes")) for job in jobs}
        return {job: expand(hostlist) for job, hostlist in lists.items() if hostlist}
    except (OSError, ValueError, LookupError, TypeError) as error:
        log.warning("%s is unreadable, so nodes are launched one by one: %r", resume_file, error)
        return {}


def set_addresses(instances: Mapping[str, Instance]) -> None:
    for names in chunks(list(instances), _MOST_NODES_A_CALL):
        _update(
            names,
            "nodeaddr=" + ",".join(instances[name].private_ip for name in names),
            "nodehostname=" + ",".join(instances[name].hostname for name in names),
        )


def clear_addresses(names: Iterable[str]) -> None:
    for some in chunks(list(names), _MOST_NODES_A_CALL):
        _update(some, "nodeaddr=" + ",".join([NO_ADDRESS] * len(some)))


def mark_down(names: Iterable[str], reason: str) -> None:
    """Requeue the nodes' jobs, and keep new ones off them until `put_back`."""
    _update(names, "state=down", _reason(reason))


def fail(names: Iterable[str], reason: str) -> None:
    """Mark nodes down and power them down, or Slurm would wait for them until ResumeTimeout."""
    names = list(names)
    mark_down(names, reason)
    _update(names, "state=power_down_force", _reason(reason))


def put_back(names: Iterable[str]) -> None:
    _update(names, "state=resume")


def power_up(names: Iterable[str]) -> None:
    _update(names, "state=power_up")


def _reason(text: str) -> str:
    return "reason=" + _OUR_REASON + re.sub(r'[^ -~]|["\[\]]', " ", text)[:300].strip()


def _update(names: Iterable[str], *changes: str) -> None:
    for some in chunks(list(names), _MOST_NODES_A_CALL):
        _scontrol("update", "nodename=" + ",".join(some), *changes)


def _scontrol(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["scontrol", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
        )
    except FileNotFoundError:
        raise InvalidInput("scontrol is not on PATH: run this on Slurm's head node") from None
    except subprocess.TimeoutExpired:
        raise BatchyardError("scontrol gave no answer in 120 s; is slurmctld running?") from None
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())
        raise BatchyardError(f"scontrol {' '.join(arguments)[:200]} failed: {said}")
    return done.stdout
