"""Compares what jobs used with what they asked for, and says which requests would have fitted."""

from collections.abc import Iterable, Sequence
from math import ceil

from msgspec import Struct

from batchyard.core.units import GIB, format_size

from .facts import JobFacts

_MIB = 1 << 20
_SPARE_MEMORY, _SPARE_TIME = 1.2, 1.5
_LONG_ENOUGH = 1.0
"""Seconds. Of a shorter job, the share of a core is mostly noise."""


class Fit(Struct):
    """Of the jobs in one group that asked for the same."""

    group: str
    count: int
    cores_asked: float
    memory_asked: int
    cores: float | None
    """The mean over the time of the busiest job."""
    memory: int | None
    seconds: float
    ran_out: set[str]
    """Of "memory" or time ("timeout"), so that what was measured is not what was needed."""

    def options(self) -> dict[str, str]:
        """
        >>> Fit("align", 9, 8, 16 * GIB, 1.9, 3 * GIB, 400, set()).options()
        {'cpu': '2', 'memory': '4GiB', 'time': '10m'}
        >>> Fit("sort", 1, 1, GIB, 0.1, GIB, 3, {"memory"}).options()
        {'cpu': '0.25', 'memory': '2GiB'}
        """
        options = {}
        if self.cores is not None:
            shares = (share for share in (0.25, 0.5) if self.cores <= share * 0.8)
            options["cpu"] = f"{next(shares, max(ceil(self.cores - 0.1), 1)):g}"
        need = (self.memory or 0) * _SPARE_MEMORY
        if "memory" in self.ran_out:
            need = 2 * max(self.memory or 0, self.memory_asked)
        if need:
            step = 64 * _MIB if need <= GIB else GIB // 2 if need <= 16 * GIB else GIB
            options["memory"] = format_size(ceil(need / step) * step)
        if not self.ran_out:
            hours, minutes = divmod(max(ceil(self.seconds * _SPARE_TIME / 60), 1), 60)
            options["time"] = f"{hours}h" * bool(hours) + f"{minutes}m" * bool(minutes)
        return options


def _cores(jobs: Sequence[JobFacts]) -> float | None:
    endings = (job.ending for job in jobs)
    times = [(e.cpu_seconds, e.seconds) for e in endings if e.cpu_seconds is not None and e.seconds]
    if shares := [cpu / seconds for cpu, seconds in times if seconds >= _LONG_ENOUGH]:
        return max(shares)
    return sum(cpu for cpu, _ in times) / sum(seconds for _, seconds in times) if times else None


def fits(jobs: Iterable[JobFacts]) -> list[Fit]:
    """A job that failed for another reason may have stopped before it needed much."""
    alike: dict[tuple[str, int, int], list[JobFacts]] = {}
    for job in jobs:
        if (attempt := job.attempt) and attempt.status in ("ok", "memory", "timeout"):
            demand = attempt.request.demand
            alike.setdefault((job.group, demand.cpu, demand.memory), []).append(job)
    return [
        Fit(
            group,
            len(members),
            cpu / 1000,
            memory,
            _cores(members),
            max(job.ending.peak_memory or 0 for job in members) or None,
            max(job.ending.seconds or 0.0 for job in members),
            {str(job.attempt.status) for job in members if job.attempt} - {"ok"},
        )
        for (group, cpu, memory), members in alike.items()
    ]
