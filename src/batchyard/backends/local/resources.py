"""The cores, memory and GPUs that this process may really use."""

import os
from collections.abc import Iterator


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""


def _cgroups(controller: str, system: str) -> Iterator[str]:
    """The folders of our control groups and of all above them, in both versions of cgroups."""
    for line in _read(f"{system}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # In a container the path may be the host's, and then only the top folder exists.
            parts = [part for part in path.split("/") if part]
            for depth in range(len(parts) + 1):
                yield "/".join([f"{system}/sys/fs/cgroup/{controllers}", *parts[:depth]])


def usable_cpu(system: str = "") -> int:
    """The usable cores in thousandths, and at least one core."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [1000 * (len(affinity(0)) if affinity else os.cpu_count() or 1)]
    for folder in _cgroups("cpu", system):
        quota, _, period = _read(f"{folder}/cpu.max").partition(" ")
        quota = quota or _read(f"{folder}/cpu.cfs_quota_us")
        if quota.isdigit():
            limits.append(1000 * int(quota) // int(period or _read(f"{folder}/cpu.cfs_period_us")))
    return max(min(limits), 1000)


def usable_memory(system: str = "") -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory", system):
        limit = _read(f"{folder}/memory.max") or _read(f"{folder}/memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def usable_gpus() -> tuple[str, ...]:
    """The usable GPUs, as `CUDA_VISIBLE_DEVICES` spells them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        devices = []
        for device in visible.replace(" ", "").split(","):
            # CUDA reads the list up to the first entry that names no device.
            if not (device.isdigit() or device.startswith(("GPU-", "MIG-"))):
                break
            devices.append(device)
        return tuple(dict.fromkeys(devices))
    import subprocess

    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ()
    count = sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    return tuple(map(str, range(count)))
