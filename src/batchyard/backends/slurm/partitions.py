"""Decides whether any of a waiting job's partitions could ever run it. Pure functions.

Slurm does not say: of several partitions it gives the reason of just one, and it gives
PartitionNodeLimit both for too many nodes and for nodes that are down.
"""

import re

from batchyard.runtime.protocol.pools import seconds_in

SINFO_FORMAT = "%R|%l|%s|%D|%c|%m"
_JOB = re.compile(
    r" TimeLimit=(\S+) TimeMin=(\S+) .* NumNodes=(\d+).* MinCPUsNode=(\d+) "
    r"MinMemory\w+=([\d.]+[KMGT]?) "
)
_UNITS = {"K": 1 / 1024, "M": 1, "": 1, "G": 1024, "T": 1024**2}


def _obstacle(job: list[str], groups: list[list[str]], reason: str) -> str:
    """`groups` are one partition's lines of sinfo, one for each kind of node."""
    limit, least_time, nodes, cpus, memory = job
    _, longest, sizes = groups[0][:3]
    # Under any other reason, the job's QOS may be one that lifts the partitions' time limits.
    if reason == "PartitionTimeLimit":
        if 0 < seconds_in(longest) < (seconds_in(least_time) or seconds_in(limit)):
            return f"allows a time of {longest}"
    fewest, most = int(nodes), sizes.rpartition("-")[2]
    if reason == "PartitionNodeLimit" and most.isdigit() and int(most) < fewest:
        return f"limits a job's nodes to {most}"
    amount = memory.rstrip("KMGT")
    mebibytes = float(amount) * _UNITS[memory[len(amount) :]]
    large = [int(n) for *_, n, c, m in groups if int(c) >= int(cpus) and int(m) >= mebibytes]
    return "has too few nodes of that size" if sum(large) < fewest else ""


def obstacles(partitions: str, reason: str, shown: str, sinfo: str) -> str:
    r"""What rules out each of `partitions`, or "" if one of them might run the job.

    >>> job = " TimeLimit=01:00:00 TimeMin=N/A X=1 NumNodes=1-1 MinCPUsNode=4 MinMemoryNode=2G "
    >>> sinfo = "a|5:00|1-9|2|8|4000\nb|infinite|1|2|2|4000\n"
    >>> obstacles("a,b", "PartitionTimeLimit", job, sinfo)
    'a allows a time of 5:00, b has too few nodes of that size'
    >>> obstacles("a,b", "PartitionTimeLimit", job, sinfo + "b|infinite|1|1|4|2048")
    ''
    >>> obstacles("a,b", "PartitionTimeLimit", job.replace("N/A", "00:05:00"), sinfo)
    ''
    """
    job = _JOB.search(shown)
    lines = re.findall(r"^(.*)\|(.*)\|(.*)\|(\d+)\|(\d+)\|(\d+)$", sinfo, re.M)
    found = []
    for name in partitions.split(","):
        groups = [list(line) for line in lines if line[0] == name]
        if not (job and groups and (obstacle := _obstacle(list(job.groups()), groups, reason))):
            return ""
        found.append(f"{name} {obstacle}")
    return ", ".join(found)
