"""Says which of the ready jobs should start first."""

from collections.abc import Mapping, Sequence

from .graph import Graph

_TINY = 0.1
"""A job of fewer seconds is tiny: starting it takes a noticeable share of its time."""


def priorities(
    graph: Graph, jobs: Sequence[int], seconds: Mapping[int, float], slots: int | None = None
) -> dict[int, float]:
    """For each of `jobs` (parents first), the length of the longest path that starts with it.

    Tiny jobs are raised above the paths that have time to spare, which are those shorter than one
    slot's share of the work. Left to the end, they would all wait for cores at once.
    """
    longest = dict.fromkeys(jobs, 0.0)
    for job in reversed(jobs):
        length = longest[job] = longest[job] + seconds[job]
        for parent in graph.parents[job]:
            if longest.get(parent, length) < length:
                longest[parent] = length
    if slots and (share := sum(time for time in seconds.values() if time >= _TINY) / slots):
        for job in jobs:
            if seconds[job] < _TINY and longest[job] < share:
                longest[job] = share + longest[job] / 1e6
    return longest
