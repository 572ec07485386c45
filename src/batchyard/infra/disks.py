"""Scales a machine's disk to its vCPUs, as Batch puts many jobs on a large one. Pure functions."""

from collections.abc import Sequence

from .choices import MOST_DISK, MOST_THROUGHPUT, Choices
from .names import Json

_BUNDLES = {
    "default_x86_64": ("m6i", "c6i", "r6i", "c7i"),
    "default_arm64": ("m6g", "c6g", "r6g", "c7g"),
}
"""The families that Batch documents for each. A launch template cannot be aimed at a bundle."""
SMALL = 16
_STEPS = (SMALL, 32, 48, 64, 96, 128, 192)
"""In vCPUs. A compute environment takes ten launch templates beside its usual one."""
_THROUGHPUT_PER_VCPU = 16
_LEAST_IOPS, _IOPS_PER_THROUGHPUT = 3000, 4


def patterns(instance_types: Sequence[str]) -> list[str]:
    """For EC2's filter of types.

    >>> patterns(["g6", "c5.large"])
    ['g6.*', 'c5.large']
    """
    names = (name for each in instance_types for name in _BUNDLES.get(each, (each,)))
    return [name if "." in name else f"{name}.*" for name in names]


def instance_types(choices: Choices) -> list[str]:
    """With each bundle replaced by those of its families that the region is known to have."""
    there = {name.partition(".")[0] for name in choices.machines}
    found = []
    for name in choices.instance_types:
        found += [family for family in _BUNDLES.get(name, ()) if family in there] or [name]
    return list(dict.fromkeys(found))


def large_machines(choices: Choices) -> dict[int, list[str]]:
    """The types that get a disk of their own, by the vCPUs that it is sized for."""
    steps: dict[int, list[str]] = {}
    for name, vcpus in sorted(choices.machines.items()):
        step = next((step for step in _STEPS if vcpus <= step), _STEPS[-1])
        if volume(choices, step) != volume(choices, SMALL):
            steps.setdefault(step, []).append(name)
    return dict(sorted(steps.items()))


def volume(choices: Choices, vcpus: int) -> Json:
    throughput = choices.disk_throughput or min(_THROUGHPUT_PER_VCPU * vcpus, MOST_THROUGHPUT)
    scaled = choices.disk_per_vcpu * vcpus if vcpus > SMALL else 0
    return {
        "VolumeType": "gp3",
        "VolumeSize": min(max(choices.disk, scaled), MOST_DISK),
        "Throughput": throughput,
        "Iops": max(_LEAST_IOPS, _IOPS_PER_THROUGHPUT * throughput),
        "Encrypted": True,
        "DeleteOnTermination": True,
    }
