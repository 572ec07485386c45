"""Warns of jobs whose inputs cannot fit on the disk of the machine that they share."""

import contextlib
import heapq
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from batchyard.core.options import Options
from batchyard.core.spec import JobSpec, files_of
from batchyard.core.units import counted, format_size
from batchyard.runtime.base import files
from batchyard.runtime.protocol import is_url
from batchyard.storage.remote import Remote

from .placements import Placements


def disk_warnings(
    specs: Iterable[JobSpec],
    sources: Iterable[str],
    placements: Placements,
    absolute: Callable[[str], str],
    remote: Remote,
) -> Iterator[str]:
    """Only `sources` count: what other jobs make has no size yet."""
    known = set(sources)

    @cache
    def size_of(path: str) -> int:
        if is_url(where := absolute(path)):
            return remote.sizes.get(where, 0)
        with contextlib.suppress(OSError):
            if os.path.isdir(where):
                return sum(status.st_size for _, status in files.walk(where))
            return os.path.getsize(where)
        return 0

    alike: dict[Options, list[JobSpec]] = {}
    for spec in specs:
        if spec.inputs and not spec.expand:
            alike.setdefault(spec.options, []).append(spec)
    for options, jobs in alike.items():
        destination = placements[options][0]
        if disk := destination.backend.shared_disk(options, destination.settings_for(options)):
            room, together = disk
            reads = [({path for _, _, path in files_of(job.inputs)}, job.name) for job in jobs]
            sized = ((sum(map(size_of, paths & known)), name) for paths, name in reads)
            largest = heapq.nlargest(together, sized)
            if (total := sum(size for size, _ in largest)) > room:
                others = counted(len(largest) - 1, "like job")
                who = f" and {others} that may share its machine" * (len(largest) > 1)
                yield (
                    f'warning: the inputs of job "{largest[0][1]}"{who} take {format_size(total)}, '
                    f'and a machine of target "{destination.name}" has {format_size(room)} of '
                    "disk; give the machines more, or the jobs more cores so that fewer share one"
                )
