"""Finds the job that made a path which a user has typed."""

import os

from batchyard.runtime.protocol import is_url

from .layout import Layout
from .reader import JournalReader


def spellings(argument: str, layout: Layout) -> list[str]:
    """How specs may spell the path `argument`, and then each directory around it."""
    if is_url(argument):
        routes = [argument.rstrip("/")]
    else:
        folder, name = os.path.split(where := os.path.abspath(argument))
        places = (where, os.path.join(os.path.realpath(folder), name))
        routes = [*map(layout.relative, places), os.path.relpath(where, layout.root), where]
    found = []
    while routes:
        found += routes
        routes = [above for route in routes if (above := route.rpartition("/")[0])]
    return found


def output_at(argument: str, journal: JournalReader) -> tuple[int, int, str] | None:
    """The ids of the job and the origin that last made the path `argument`, and that output."""
    paths = set(spellings(argument, journal.layout))
    for number, (job, origin) in reversed(journal.origins().items()):
        for path, _ in origin.outputs:
            if path in paths:
                return job, number, path
    return None


def makers_of(argument: str, layout: Layout) -> list[str]:
    """The name of the job that last made the path `argument`, if one has."""
    with JournalReader(layout) as journal:
        found = output_at(argument, journal)
        return [name for name, job in journal.names().items() if found and job == found[0]]
