"""The cores and memory of Compute Engine's common machine types, as their names tell them."""

import re

from batchyard.core.units import GIB

_USUAL = {"standard": 4.0, "highmem": 8.0, "highcpu": 2.0}
_GIB_PER_CORE = {
    "n1": {"standard": 3.75, "highmem": 6.5, "highcpu": 0.9},
    **dict.fromkeys(("e2", "n2", "n2d"), _USUAL | {"highcpu": 1.0}),
    **dict.fromkeys(("c2", "c2d", "c3", "c3d", "n4", "t2a", "t2d", "g2"), _USUAL),
}


def size_of(machine_type: str) -> tuple[int, int] | None:
    """Thousandths of a core, and bytes. None for a type that is not known here.

    >>> size_of("n2-standard-2"), size_of("custom-4-1024"), size_of("z9-huge")
    ((2000, 8589934592), (4000, 1073741824), None)
    """
    if match := re.fullmatch(r"(?:\w+-)?custom-(\d{1,4})-(\d{1,9})(?:-ext)?", machine_type):
        return 1000 * int(match[1]), int(match[2]) << 20
    match = re.fullmatch(r"(\w+)-(\w+)-(\d{1,4})(?:-lssd)?", machine_type)
    if not (match and (each := _GIB_PER_CORE.get(match[1], {}).get(match[2]))):
        return None
    return 1000 * int(match[3]), int(int(match[3]) * each * GIB)
