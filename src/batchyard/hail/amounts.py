"""Reads cores and sizes as Hail writes them, and fits them to a target."""

import math
import re

import batchyard

from .exceptions import refusal, warn

_NUMBER = r"\+?(\d+\.?\d*|\.\d+)"
_GIB_PER_CORE = {"lowmem": 1, "standard": 4, "highmem": 7}
_LEAST_MEMORY = 2**28
"""About what Hail's service gives its smallest job, which pipelines may count on."""


def cores(value: object) -> float | None:
    """
    >>> cores("250m"), cores(2)
    (0.25, 2.0)
    """
    if value is None:
        return None
    match = re.fullmatch(_NUMBER + "(m?)", str(value))
    if not match or not float(match[1]):
        raise refusal(f'cannot read {value!r} as cpu; write 2, 0.5 or "250m"')
    return float(match[1]) / (1000 if match[2] else 1)


def size(value: object, what: str) -> int | None:
    """
    >>> size("1.5Ki", "storage"), size("2G", "storage"), size(10, "storage")
    (1536, 2000000000, 10)
    """
    if value is None:
        return None
    match = re.fullmatch(_NUMBER + "(?:([KMGTP])(i?))?B?", str(value))
    if not match:
        raise refusal(f'cannot read {value!r} as {what}; write bytes, "500M" or "4Gi"')
    power = "KMGTP".index(match[2]) + 1 if match[2] else 0
    return math.ceil(float(match[1]) * math.pow(1024 if match[3] else 1000, power))


def count(value: object, what: str) -> int:
    if not isinstance(value, int) or value < 1:
        raise refusal(f"{what} must be a whole number from 1, not {value!r:.60}")
    return value


def memory(value: object) -> int | str | None:
    """Bytes, or one of the words that stand for an amount for each core."""
    return value if isinstance(value, str) and value in _GIB_PER_CORE else size(value, "memory")


def fitted(
    cpu: float | None, memory: int | str | None, target: "batchyard.TargetInfo"
) -> tuple[float | None, int | None]:
    """Hail's local back end runs a job whatever it asks for, so one that is too large shrinks."""
    if isinstance(memory, str):
        memory = int(_GIB_PER_CORE[memory] * (cpu or 1) * 2**30)
    if cpu and target.cpu and cpu > target.cpu:
        warn(f'cpu {cpu:g} is lowered to {target.cpu:g}, all that target "{target.name}" has')
        cpu = target.cpu
    if memory and target.memory and memory > target.memory:
        asked, there = (f"{size / 2**30:.1f}Gi" for size in (memory, target.memory))
        warn(f'memory {asked} is lowered to {there}, all that target "{target.name}" has')
        return cpu, target.memory
    return cpu, max(memory, _LEAST_MEMORY) if memory else None
