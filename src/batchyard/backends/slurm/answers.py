"""Reads what Slurm's commands print, and says what it means. Pure functions."""

import os
import re
from collections.abc import Iterable, Iterator

from msgspec import Struct, structs

from batchyard.backends.remote.provider import ProviderStatus
from batchyard.runtime.base.errors import (
    CallFailed,
    CheckIfArrived,
    DoNotRetry,
    RetryLater,
    SubmitFewer,
)
from batchyard.runtime.protocol import arrays
from batchyard.runtime.protocol.records import Status

from .requests import EXIT_NO_FOLDER, EXIT_NO_PYTHON, EXIT_SETUP, Site

OLDEST = "22.05"
SEPARATOR = "|~|"
SQUEUE_FIELDS = (
    "JobArrayID",
    "State",
    "Reason",
    "exit_code",
    "tres-alloc",
    "NodeList",
    "Partition",
    "WorkDir",
)
SACCT_FIELDS = (
    "JobID",
    "State",
    "Reason",
    "ExitCode",
    "AllocTRES",
    "NodeList",
    "Partition",
    "WorkDir",
)

_QUEUED = ("PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_CAUSES: dict[str, tuple[Status, str]] = {
    "OUT_OF_MEMORY": ("memory", "Slurm killed it for lack of memory"),
    "TIMEOUT": ("timeout", "it ran past its time limit in Slurm"),
    "DEADLINE": ("timeout", "it missed its deadline in Slurm"),
    "PREEMPTED": ("preempted", "Slurm preempted it"),
    "NODE_FAIL": ("lost", "its node failed"),
    "BOOT_FAIL": ("lost", "its node did not boot"),
    "CANCELLED": ("killed", "it was cancelled from outside"),
}
# Not InvalidAccount: Slurm also says that of jobs that it is about to start.
_HOPELESS = re.compile(
    r"Partition(TimeLimit|Config)|BadConstraints|DependencyNeverSatisfied|MaxMemPerLimit"
    r"|(Account|QOS)NotAllowed|InvalidQOS|JobHoldMaxRequeue|QOSMin\w+"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?"
)
_HOPELESS_ANYWHERE = ("DependencyNeverSatisfied", "JobHoldMaxRequeue")
"""Of several partitions, Slurm gives the reason of just one. These hold for them all."""
_GLOSSES = {
    "JobHeldUser": "it is held; you can release it with `scontrol release {id}`",
    "JobHeldAdmin": "it is held, and only an administrator can release it",
    "job requeued in held state": "you or an administrator can `scontrol release {id}`",
    "ReservationDeleted": "it is held; you can give it another reservation and release it",
    "PartitionTimeLimit": "its time is over the partition's limit",
    "PartitionConfig": "no node of the partition has what it asks for",
    "Priority": "other jobs come first",
    "Resources": "no node has room for it yet",
}
_FAILURES = {
    SubmitFewer: r"(Max|Grp)Submit|job queue full|temporarily unable to accept|and retrying"
    r"|Resource temporarily unavailable",
    CheckIfArrived: r"timed out|Zero Bytes|(send|receive|shutdown) failure|Connection reset"
    r"|Unexpected message|Transport endpoint|Message (send|receive)",
    RetryLater: r"Unable to contact|Connection refused|standby mode|try again"
    r"|RPC rate limit|backoff|authentication",
}


class Row(Struct, frozen=True):
    """A line of squeue or sacct: a job, a step, or several elements in one state."""

    id: str
    indexes: list[int]
    state: str
    reason: str
    exit: str
    resources: str
    nodes: str
    partition: str
    name: str
    """The last part of its folder. For a step, it is empty."""


def job_id(printed: str) -> str | None:
    r"""
    >>> job_id("Maintenance on\n2031\nplease read the news\n4242;west\n")
    '4242'
    """
    ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", printed, re.M)
    return ids[-1] if ids else None


def gist(printed: str) -> str:
    lines = (re.sub(r"^(\w+: )?error: ", "", line.strip()) for line in printed.splitlines())
    return "; ".join(dict.fromkeys(line for line in lines if line))[-600:]


def error_of(stderr: str) -> CallFailed:
    """Why sbatch failed. A site's notice may hold any words, so errors are read first."""
    errors = "\n".join(re.findall(r".*\berror: .*", stderr)) or stderr
    # So may a site's plugin, in errors of its own. Slurm's verdict says if the controller answered.
    verdict = "\n".join(re.findall(r"Batch job submission failed:.*", stderr)) or errors
    for kind, pattern in _FAILURES.items():
        if re.search(pattern, errors if kind is SubmitFewer else verdict, re.I):
            return kind(gist(errors))
    return DoNotRetry(gist(stderr))


def array_size(configuration: str) -> int | None:
    r"""
    >>> array_size("MaxArraySize = 1001\nSchedulerParameters = defer,max_array_tasks=300")
    300
    """
    sizes = re.findall(r"(?:^MaxArraySize\s*=\s*|\bmax_array_tasks=)(\d+)", configuration, re.M)
    return max(min(map(int, sizes)), 1) if sizes else None


def indexes_in(text: str) -> list[int]:
    """
    >>> indexes_in("[5-7,12,20-24:2%2]"), indexes_in("")
    ([5, 6, 7, 12, 20, 22, 24], [0])
    """
    parts = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", text.partition("%")[0] or "0")
    return [i for a, b, step in parts for i in range(int(a), int(b or a) + 1, int(step or 1))]


def ranges_of(indexes: Iterable[int]) -> str:
    """
    >>> ranges_of([7, 1, 2, 3])
    '1-3,7'
    """
    runs: list[list[int]] = []
    for index in sorted(indexes):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)


def rows(printed: str) -> Iterator[Row]:
    # A folder's name may hold a line break, so a row goes on to its last separator.
    field = f"((?:(?!{re.escape(SEPARATOR)}).)*){re.escape(SEPARATOR)}"
    for match in re.finditer(rf"^(\d+)_?{field * len(SQUEUE_FIELDS)}", printed, re.M | re.S):
        id, elements, state, reason, exit, resources, nodes, partition, folder = match.groups()
        indexes = indexes_in(elements.partition(".")[0])
        name = os.path.basename(folder)
        yield Row(id, indexes, state, reason, exit, resources, nodes, partition, name)


def with_steps(accounts: list[Row]) -> Iterator[Row]:
    """The jobs among sacct's rows. A memory kill may show only on one of a job's steps."""
    starved = {(row.id, *row.indexes[:1]) for row in accounts if row.state == "OUT_OF_MEMORY"}
    for row in accounts:
        if row.state == "FAILED" and (row.id, *row.indexes[:1]) in starved:
            row = structs.replace(row, state="OUT_OF_MEMORY")
        if row.name:
            yield row


def _exit_of(text: str) -> tuple[int, int]:
    """The code and the signal. An older squeue prints the raw status of `wait`."""
    if match := re.fullmatch(r"(\d+):(\d+)", text):
        return int(match[1]), int(match[2])
    return (int(text) >> 8 & 255, int(text) & 127) if text.isdigit() else (0, 0)


def _memory_of(resources: str) -> int:
    match = re.search(r"\bmem=([\d.]+)([KMGT]?)", resources)
    return int(float(match[1]) * 1024 ** ("KMGT".index(match[2] or "M") + 1)) if match else 0


def is_in_doubt(row: Row) -> bool:
    """Whether only its partitions' limits can tell if it will ever start."""
    is_one_of_several = "," in row.partition and _HOPELESS.fullmatch(row.reason)
    return row.state == "PENDING" and bool(is_one_of_several or row.reason == "PartitionNodeLimit")


def _queued(row: Row) -> ProviderStatus:
    reason = "" if row.reason == "None" else row.reason.replace("_", " ")
    if reason.endswith("requeued held"):
        cause = f"Slurm could not start it on its node, as when a prolog fails ({reason})"
        return ProviderStatus("queued", cause, "lost")
    is_final = "," not in row.partition or reason in _HOPELESS_ANYWHERE
    patience = 1.0 if is_final and _HOPELESS.fullmatch(reason) else None
    gloss = f" ({_GLOSSES[reason].format(id=row.id)})" if reason in _GLOSSES else ""
    where = "" if is_final or not _HOPELESS.fullmatch(reason) else f", in one of {row.partition}"
    return ProviderStatus("queued", reason + gloss + where, patience=patience)


def is_too_old(version: str) -> bool:
    """
    >>> is_too_old("slurm-wlm 21.08.5"), is_too_old("slurm 22.05.8"), is_too_old("a wrapper")
    (True, False, False)
    """
    found = re.search(r"\b(\d\d\.\d\d)\.\d", version)
    return found is not None and found[1] < OLDEST


def status_of(row: Row, site: Site) -> ProviderStatus:
    state, _, by = row.state.partition(" ")
    if state in _QUEUED:
        return _queued(row)
    if state == "CONFIGURING":
        return ProviderStatus("queued", "its node is starting")
    if state in ("RUNNING", "SUSPENDED", "STOPPED"):
        return ProviderStatus("running")
    nodes = "" if row.nodes.startswith("None") else row.nodes
    where = f"Slurm job {row.id}{nodes and ' on ' + nodes}"
    if state in _CAUSES:
        status, cause = _CAUSES[state]
        who = by.replace("by ", ", by user ")
        return ProviderStatus("ended", f"{cause}{who} ({where})", status, _memory_of(row.resources))
    if state in ("COMPLETED", "FAILED"):
        return _ended_by_itself(*_exit_of(row.exit), state, where, site)
    return ProviderStatus("unclear")


def _ended_by_itself(code: int, signal: int, state: str, where: str, site: Site) -> ProviderStatus:
    if state == "COMPLETED" or code == arrays.EXIT_RECORDED:
        return ProviderStatus("ended", f"{where} has ended")
    if code == arrays.EXIT_CLAIMED:
        return ProviderStatus("ended", f"Slurm stopped it and requeued it ({where})", "lost")
    movable = "the setting workdir" if site.prefix else "the project"
    remedy = "keep the settings python and workdir" if site.prefix else "install them"
    causes = {
        EXIT_NO_FOLDER: f'its node cannot see the workdir in "{site.root}"; move {movable} to a '
        "file system that the nodes share",
        EXIT_SETUP: "the target's setup lines failed",
        EXIT_NO_PYTHON: f'its node cannot see "{site.python}" or batchyard in "{site.packages}"; '
        f"{remedy} on a file system that the nodes share",
    }
    if code in causes:
        return ProviderStatus("ended", f"{causes[code]} ({where})", "setup")
    if signal or not code:
        return ProviderStatus(
            "ended", f"{where} died{f' of signal {signal}' * bool(signal)}", "lost"
        )
    return ProviderStatus(
        "ended", f"{where} ended with exit code {code}, and left no outcome", "lost"
    )
