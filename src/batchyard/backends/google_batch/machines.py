"""The cores, memory and GPUs of Compute Engine's common machine types, as their names tell them."""

import re

from batchyard.core.units import GIB

_USUAL = {"standard": 4.0, "highmem": 8.0, "highcpu": 2.0}
_GIB_PER_CORE = {
    "n1": {"standard": 3.75, "highmem": 6.5, "highcpu": 0.9},
    **dict.fromkeys(("e2", "n2", "n2d"), _USUAL | {"highcpu": 1.0}),
    **dict.fromkeys(("c2", "c2d", "c3", "c3d", "n4", "t2a", "t2d", "g2"), _USUAL),
    **dict.fromkeys(("c4a", "n4a", "n4d", "h3"), _USUAL),
    "c4": {"standard": 3.75, "highmem": 7.75, "highcpu": 2.0},
    "c4d": {"standard": 3.875, "highmem": 7.875, "highcpu": 1.875},
    "m1": {"ultramem": 24.025, "megamem": 14.9},
    "m2": {"ultramem": 28.3, "megamem": 14.15, "hypermem": 21.2},
    "m3": {"ultramem": 30.5, "megamem": 15.25},
}
_LEAST_GIB_PER_CORE = {"standard": 3.5, "highmem": 6.5, "highcpu": 0.9}
_NAME = r"(\w+)-(\w+)-(\d{1,4})(?:-\w+)?"
_GPUS = {"g2": {24: 2, 48: 4, 96: 8}, "g4": {96: 2, 192: 4, 384: 8}}
"""By cores. The other sizes have one."""


def size_of(machine_type: str) -> tuple[int, int] | None:
    """Thousandths of a core, and bytes. None for a type that is not known here.

    >>> size_of("n2-standard-2"), size_of("custom-4-1024"), size_of("z9-huge")
    ((2000, 8589934592), (4000, 1073741824), None)
    """
    if match := re.fullmatch(r"(?:\w+-)?custom-(\d{1,4})-(\d{1,9})(?:-ext)?", machine_type):
        return 1000 * int(match[1]), int(match[2]) << 20
    match = re.fullmatch(_NAME, machine_type)
    if not (match and (each := _GIB_PER_CORE.get(match[1], {}).get(match[2]))):
        return None
    return 1000 * int(match[3]), int(int(match[3]) * each * GIB)


def least_size_of(machine_type: str) -> tuple[int, int] | None:
    """Like `size_of`, but a new family is taken to have as little memory as any of its kind."""
    match = re.fullmatch(_NAME, machine_type)
    if (size := size_of(machine_type)) or not (match and match[2] in _LEAST_GIB_PER_CORE):
        return size
    return 1000 * int(match[3]), int(int(match[3]) * _LEAST_GIB_PER_CORE[match[2]] * GIB)


def gpus_of(machine_type: str) -> int | None:
    """Those that it comes with. None where that is not known.

    >>> gpus_of("g2-standard-32"), gpus_of("a2-highgpu-4g"), gpus_of("n1-standard-8")
    (1, 4, None)
    """
    if match := re.fullmatch(r"a\w+-\w+gpu-(\d{1,2})g(?:-\w+)?", machine_type):
        return int(match[1])
    match = re.fullmatch(r"(g[24])-standard-(\d{1,4})", machine_type)
    return _GPUS[match[1]].get(int(match[2]), 1) if match else None
