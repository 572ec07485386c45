"""Turns a job's cores, memory and disk into amounts that AWS Batch takes. Pure functions."""

import math
from typing import NamedTuple

from batchyard.backends.remote.cloud import RUNTIME_BYTES
from batchyard.core.units import GIB, format_size

STAGER_MEBIBYTES = 512
_MEBIBYTES_A_CORE = 2048
"""The memory of a job that asks for none. Batch has no default."""
_LEAST_MEBIBYTES = 512
_FARGATE_GIB = {
    0.25: (0.5, 1, 2),
    0.5: range(1, 5),
    1: range(2, 9),
    2: range(4, 17),
    4: range(8, 31),
    8: range(16, 61, 4),
    16: range(32, 121, 8),
    32: (60, 120, 244),
}
_FARGATE_SIZES = [(vcpus, int(gib * 1024)) for vcpus, all in _FARGATE_GIB.items() for gib in all]
_FARGATE_STAGER_VCPUS = 0.25
_IMAGE_GIB, USUAL_DISK_GIB, _MOST_DISK_GIB = 10, 20, 200


class Size(NamedTuple):
    vcpus: float
    mebibytes: int


def sizes(
    cpu: int, memory: int, has_stager: bool, fargate: bool, staging: int = STAGER_MEBIBYTES
) -> tuple[Size, Size | None]:
    """The sizes of the job's container and the stager's, for thousandths of a core and bytes.

    `staging` is the stager's MiB.
    On Fargate only the sum is a limit, so the stager's share comes out of the job's cores.

    >>> sizes(1500, 3 << 30, has_stager=True, fargate=False)
    (Size(vcpus=2, mebibytes=3072), Size(vcpus=1, mebibytes=512))
    >>> sizes(1000, 9 << 30, has_stager=True, fargate=True)
    (Size(vcpus=1.75, mebibytes=9728), Size(vcpus=0.25, mebibytes=512))
    """
    if memory:
        mebibytes = max(math.ceil(memory / 2**20), 16) + (RUNTIME_BYTES >> 20) * (not has_stager)
    else:
        mebibytes = max(_MEBIBYTES_A_CORE * cpu // 1000, _LEAST_MEBIBYTES)
    if not fargate:
        job = Size(math.ceil(cpu / 1000), mebibytes)
        return job, Size(1, staging) if has_stager else None
    stager = Size(_FARGATE_STAGER_VCPUS, staging) if has_stager else Size(0, 0)
    for vcpus, total in _FARGATE_SIZES:
        if vcpus >= cpu / 1000 and vcpus > stager.vcpus and total >= mebibytes + stager.mebibytes:
            job = Size(vcpus - stager.vcpus, total - stager.mebibytes)
            return job, stager if has_stager else None
    most, room = _FARGATE_SIZES[-1]
    raise ValueError(
        f"Fargate's largest task has {most} vCPUs and {format_size(room << 20)}, with what stages "
        "the job's files; ask for less, or use a queue of EC2 machines"
    )


def fargate_disk(disk: int) -> int:
    """The GiB to ask for, or 0 if the usual will do. The images lie on the same disk.

    >>> [fargate_disk(gib << 30) for gib in (5, 50, 195)]
    [0, 60, 200]
    """
    if (gib := math.ceil(disk / GIB)) > _MOST_DISK_GIB:
        raise ValueError(
            f"Fargate gives at most {_MOST_DISK_GIB} GiB of disk; use a queue of EC2 machines"
        )
    return 0 if gib + _IMAGE_GIB <= USUAL_DISK_GIB else min(gib + _IMAGE_GIB, _MOST_DISK_GIB)
