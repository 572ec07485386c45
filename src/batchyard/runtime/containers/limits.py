"""Holds a container to its cores and memory where its engine has no cgroups to do it with."""

from __future__ import annotations

import os
import socket
import sys
from itertools import count

_claims: list[socket.socket] = []


def pin(cpu: int) -> None:
    """Keep this process and its children to the least used cores that cover `cpu`."""
    if sys.platform != "linux" or _claims:
        return
    usable, chosen = sorted(os.sched_getaffinity(0)), set()
    wanted = min(-(-cpu // 1000), len(usable))
    for sharers in count():
        for core in usable:
            # Such a name is taken machine-wide, and is free again when its process ends.
            if core not in chosen and _claim(f"\0batchyard-core-{core}-{sharers}"):
                chosen.add(core)
                if len(chosen) == wanted:
                    os.sched_setaffinity(0, chosen)
                    return


def _claim(name: str) -> bool:
    import errno

    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(name)
    except OSError as error:
        claim.close()
        return error.errno != errno.EADDRINUSE
    _claims.append(claim)
    return True


def _kibibytes(pids: set[int], file: str, fields: tuple[bytes, ...]) -> int:
    total = 0
    for pid in pids:
        try:
            with open(f"/proc/{pid}/{file}", "rb") as lines:
                total += sum(int(line.split()[1]) for line in lines if line.startswith(fields))
        except OSError:
            continue
    return total


def exceeds(pids: set[int], memory: int) -> bool:
    """Whether the processes hold more than `memory`, apart from files that can be read again."""
    # The exact figure, which counts shared pages once, is slow to get.
    return (
        _kibibytes(pids, "status", (b"RssAnon:", b"RssShmem:")) << 10 > memory
        and _kibibytes(pids, "smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")) << 10 > memory
    )
