"""Measures the peak memory of whole process trees. The kernel keeps only that of single processes."""

from __future__ import annotations

import os
import sys
import time

from .trees import Table

_FIRST_GAP, _LONGEST_GAP = 0.05, 5.0


def _figures(path: str) -> dict[str, int]:
    """The lines `NAME NUMBER` of a kernel's file, with a lone number under ""."""
    try:
        with open(path) as file:
            lines = [["", *line.split()] for line in file]
    except OSError:
        return {}
    pairs = (words[1:3] if len(words) > 2 else words for words in lines if len(words) > 1)
    return {name: int(number) for name, number in pairs if number.isdigit()}


def _control_group() -> str:
    """The folder of our control group for memory, in either version."""
    try:
        with open("/proc/self/cgroup") as file:
            groups = dict(line.rstrip("\n").split(":", 2)[1:] for line in file)
    except (OSError, ValueError):
        return "/sys/fs/cgroup"
    top = "/sys/fs/cgroup" + "/memory" * ("memory" in groups)
    own = top + groups.get("memory", groups.get("", ""))
    # In a container, the top of the mount may be the group that /proc names by its whole path.
    return own if os.path.isdir(own) else top


def memory_kills() -> int:
    """How many processes the kernel has killed in our control group, for lack of memory."""
    group = _control_group()
    counts = _figures(f"{group}/memory.events") or _figures(f"{group}/memory.oom_control")
    return counts.get("oom_kill", 0)


class Peak:
    """The most that one process group and its descendants have held at once, in bytes."""

    def __init__(self, leader: int) -> None:
        self.leader, self.began, self.bytes = leader, time.monotonic(), 0


class Meter:
    """Samples running trees: often while one is young, since it may be short, and then rarely."""

    def __init__(self) -> None:
        self.due: float | None = None
        self._peaks: set[Peak] = set()
        self._group = ""
        self._cache = 0

    def use_control_group(self) -> None:
        """For a runner of one attempt. If Slurm gave that a control group, no peak is missed."""
        job, group = os.environ.get("SLURM_JOB_ID"), _control_group()
        self._group = group if f"/job_{job}/" in f"{group}/" else ""

    def watch(self, leader: int) -> Peak:
        peak = Peak(leader)
        if sys.platform == "linux":
            self._peaks.add(peak)
            self.due = min(self.due or float("inf"), peak.began + _FIRST_GAP)
        return peak

    def finish(self, peak: Peak) -> int:
        self._peaks.discard(peak)
        if not self._peaks:
            self.due = None
        if not self._group:
            return peak.bytes
        self._note_cache()
        names = ("memory.peak", "memory.max_usage_in_bytes")
        highest = max(_figures(f"{self._group}/{name}").get("", 0) for name in names)
        # The group's peak counts cached files, which the kernel drops before it kills anything.
        return max(peak.bytes, highest - self._cache)

    def _note_cache(self) -> None:
        counts = _figures(f"{self._group}/memory.stat")
        cache = counts.get("file", counts.get("cache", 0)) - counts.get("shmem", 0)
        self._cache = max(self._cache, cache)

    def sample(self) -> None:
        began = time.monotonic()
        ages = {peak: began - peak.began for peak in self._peaks}
        # Among many quick jobs none may be old enough, and then the table is not read.
        if ripe := [peak for peak, age in ages.items() if age >= _FIRST_GAP]:
            self._measure(ripe)
        youngest = min(ages.values(), default=0.0)
        # At most a tenth of a core, and a hundredth once every job has run for a while.
        pause = (time.monotonic() - began) * (10 if youngest < _LONGEST_GAP else 100)
        self.due = time.monotonic() + max(min(youngest / 4, _LONGEST_GAP), _FIRST_GAP, pause)

    def _measure(self, peaks: list[Peak]) -> None:
        try:
            table = Table()
        except OSError:
            return  # No descriptor is free for now.
        groups: dict[int, set[int]] = {}
        for pid, group in table.group.items():
            groups.setdefault(group, set()).add(pid)
        for peak in peaks:
            pids = table.with_descendants(groups.get(peak.leader, set()))
            if len(pids) > 1:
                # Pss divides a shared page among its users, so forked workers count it once.
                shares = (_figures(f"/proc/{pid}/smaps_rollup").get("Pss:", 0) for pid in pids)
                peak.bytes = max(peak.bytes, 1024 * sum(shares))
        if self._group:
            self._note_cache()
