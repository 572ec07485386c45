"""Works out which of this machine's paths a container sees: its own, and no others."""

from __future__ import annotations

import os
from heapq import heapify, heappop, heappush

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator


class Binds:
    """For each path in the container: its source, and whether it is writable."""

    def __init__(self) -> None:
        self.table: dict[str, tuple[str, bool]] = {}

    def add(self, path: str, source: str = "", writable: bool = False) -> None:
        self.table[path] = (os.path.realpath(source or path), writable)

    def __iter__(self) -> Iterator[tuple[str, str, bool]]:
        """Source, path and whether writable, each folder before what lies in it."""
        for path, (source, writable) in sorted(self.table.items()):
            yield source, path, writable

    def _cover(self, path: str) -> str | None:
        """The nearest folder above `path` that is bound."""
        while path != "/":
            path = os.path.dirname(path)
            if path in self.table:
                return path
        return None

    def add_inputs(self, paths: Iterable[str]) -> None:
        """Show each read-only at its own path, with all that its links lead to."""
        waiting = [(path, os.path.realpath(path)) for path in paths]
        heapify(waiting)
        seen = set()
        while waiting:
            path, source = heappop(waiting)
            if path not in seen and os.path.exists(source):
                seen.add(path)
                for further in self._show(path, source):
                    heappush(waiting, further)

    def _show(self, path: str, source: str) -> Iterator[tuple[str, str]]:
        """Yields what must be shown as well, or instead."""
        if cover := self._cover(path):
            outside, writable = self.table[cover]
            inside, parts = cover, os.path.relpath(path, cover).split("/")
            for count, part in enumerate(parts, 1):
                outside = f"{outside}/{part}"
                if os.path.islink(outside):
                    target = os.path.join(inside, os.readlink(outside), *parts[count:])
                    yield os.path.normpath(target), source
                    return
                inside = f"{inside}/{part}"
            if not writable and outside == source:
                yield from _links_in(path, source)
                return
        self.add(path, source)
        yield from _links_in(path, source)


def _links_in(path: str, source: str) -> Iterator[tuple[str, str]]:
    for folder, folders, names in os.walk(source):
        for name in folders + names:
            if os.path.islink(link := f"{folder}/{name}"):
                target = os.path.join(path + folder.removeprefix(source), os.readlink(link))
                yield os.path.normpath(target), os.path.realpath(link)
