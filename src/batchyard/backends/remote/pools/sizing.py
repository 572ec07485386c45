"""Which worker suits an attempt, and how many workers each pool gets. Pure functions."""

from collections.abc import Collection, Sequence
from typing import Any

from msgspec import structs

from batchyard.backends.base import Submission
from batchyard.core import units
from batchyard.core.options import Options
from batchyard.runtime import protocol
from batchyard.runtime.protocol.pools import USABLE

Size = tuple[int, int]
"""A worker's cpu and memory."""
_OF_THE_CONTAINER = ("image", "mounts", "secrets")


def worker_options(
    options: Options, settings: Any, cpu: int, memory: int, sizes: Collection[Size] = ()
) -> Options | None:
    """The options of a worker for a job that is granted `cpu` and `memory`. None if it fits in none.

    One of `sizes` is taken if it is near enough, or each amount of memory would make a pool.
    """
    time = units.parse_duration(settings.worker_time or 0)
    if not settings.workers or options.all_ranks > 1 or (time and options.time > USABLE * time):
        return None
    # Only the provider can keep jobs to their own GPUs, so those take turns.
    if not options.gpus:
        cores = units.parse_thousandths(settings.worker_cpu or 0) or max(cpu, 1000)
        if not (room := units.parse_size(settings.worker_memory or 0)):
            room = memory * (cores // cpu)
            room = min((m for c, m in sizes if c == cores and room <= m < 2 * room), default=room)
        if cpu > cores or memory > room:
            return None
        disk = options.disk * places(cores, room, cpu, memory)
        return structs.replace(options, cpu=cores, memory=room, disk=disk, time=time)
    return structs.replace(options, cpu=cpu, memory=memory, time=time)


def size_of(worker: Submission) -> Size:
    return worker.attempt["cpu"], worker.attempt.get("memory", 0)


def places(worker_cpu: int, worker_memory: int, cpu: int, memory: int) -> int:
    """How many such jobs a worker runs at once.

    >>> places(8000, 0, 3000, 0), places(8000, 4 << 30, 500, 1 << 30)
    (2, 4)
    """
    by_memory = worker_memory // memory if memory and worker_memory else worker_cpu
    return max(min(worker_cpu // cpu, by_memory), 1)


def worker_for(
    job: Submission, runs_images: bool, sizes: Collection[Size] = ()
) -> Submission | None:
    """The worker for a job, without its key, its folder and its pool's addresses."""
    settings, cpu, memory = job.settings, job.attempt["cpu"], job.attempt.get("memory", 0)
    if not (options := worker_options(job.options, settings, cpu, memory, sizes)):
        return None
    attempt = protocol.attempt("", "worker", "", options.cpu)
    attempt["pull"] = {
        "pool": "",
        "queue": {},
        "idle": units.parse_duration(settings.worker_idle),
        "lease": units.parse_duration(settings.worker_lease),
    }
    if options.memory_bytes:
        attempt["memory"] = options.memory_bytes
    if options.time:
        attempt["time"] = options.time
    # Elsewhere a worker starts each job's container itself, so one pool serves all images.
    if runs_images:
        given: Any = job.attempt.get("provisions", {})
        # Jobs side by side in one container cannot each have a file of their own at one path.
        if any(name.startswith("/") for name in given.get("secrets", ())):
            return None
        attempt["provisions"] = {name: given[name] for name in _OF_THE_CONTAINER if given.get(name)}  # type: ignore[typeddict-item]
    return Submission(attempt, settings, options)


def allot(most: int, wanted: Sequence[int]) -> list[int]:
    """Shares `most` workers evenly among pools, none above its want. Earlier ones get the rest.

    >>> allot(8, [100, 1, 100]), allot(2, [5, 0, 5, 5])
    ([4, 1, 3], [1, 0, 1, 0])
    """
    given = [0] * len(wanted)
    while most and (short := [i for i, want in enumerate(wanted) if given[i] < want]):
        each = max(most // len(short), 1)
        for index in short:
            more = min(each, wanted[index] - given[index], most)
            given[index] += more
            most -= more
    return given
