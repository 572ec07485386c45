"""Tells a job that was only renamed from a new one, such as a further replicate."""

import os
from collections.abc import Hashable, Iterator
from functools import cache, cached_property

from msgspec import structs

from batchyard.core.spec import JobSpec, files_of, is_temp
from batchyard.journal.layout import Layout
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import Origin, Record
from batchyard.runtime.base import files
from batchyard.storage.contents import Contents

from ..plan.plan import Plan
from .ties import uses_its_name


class Renames:
    """Finds, for a job with no record, the absent job whose place it has taken.

    A job's place is the paths that it publishes or, if there are none, its readers. A reader
    counts by its name, or by its own place if it was renamed too.
    """

    def __init__(self, plan: Plan, journal: JournalReader) -> None:
        self._plan, self._graph, self._journal = plan, plan.graph, journal
        self._places: dict[int, Hashable] = {}
        self._old_places: dict[str, Hashable] = {}
        self._taken: set[str] = set()
        self._feeders = cache(plan.graph.feeders)
        self._stored = plan.stored

    @cached_property
    def _absent(self) -> dict[bytes, list[tuple[str, Record]]]:
        """By fingerprint."""
        found: dict[bytes, list[tuple[str, Record]]] = {}
        for name, (_, stored) in self._plan.stored.items():
            if not self._graph.has(name) and name not in self._plan.left:
                if record := self._journal.record(stored):
                    found.setdefault(bytes(record.fingerprint), []).append((name, record))
        return found

    @property
    def are_possible(self) -> bool:
        return bool(self._absent)

    @cached_property
    def _by_place(self) -> dict[tuple[bytes, Hashable], list[tuple[str, Record]]]:
        found: dict[tuple[bytes, Hashable], list[tuple[str, Record]]] = {}
        for fingerprint, jobs in self._absent.items():
            for name, record in jobs:
                place = self._old_place(name) if name in self._origins else ()
                found.setdefault((fingerprint, place), []).append((name, record))
        return found

    def candidates(self, job: int, fingerprint: bytes) -> Iterator[tuple[str, Record]]:
        """Each absent job's name and record that `job` may inherit."""
        if fingerprint not in self._absent or not (place := self._place(job)):
            return
        spec = self._graph.jobs[job]
        found = self._by_place.get((fingerprint, place), [])
        if _published(spec):
            # A record of version 1 has no origin, and its fingerprint names what it published.
            found = found + self._by_place.get((fingerprint, ()), [])
        if found and not uses_its_name(spec, self._journal.layout):
            for name, record in found:
                if name not in self._taken and not self._graph.has(name):
                    yield name, record

    def take(self, name: str) -> None:
        self._taken.add(name)

    def _place(self, job: int) -> Hashable:
        """None if the job has none."""
        graph = self._graph
        if job not in self._places:
            self._places[job] = _published(graph.jobs[job]) or _of_readers(
                name if self._has_stayed(name := graph.jobs[child].name) else self._place(child)
                for child in graph.children(job)
                if not graph.jobs[child].expand and job in self._feeders(child)
            )
        return self._places[job]

    def _has_stayed(self, name: str) -> bool:
        return name in self._origins and self._graph.has(name)

    def _old_place(self, name: str) -> Hashable:
        if name not in self._old_places:
            paths = frozenset(path for path, _ in self._origins[name].outputs if not is_temp(path))
            self._old_places[name] = paths or _of_readers(
                reader if self._has_stayed(reader) else self._old_place(reader)
                for reader in self._old_readers.get(name, ())
            )
        return self._old_places[name]

    @cached_property
    def _history(self) -> dict[int, tuple[int, Origin]]:
        return self._journal.origins()

    @cached_property
    def _origins(self) -> dict[str, Origin]:
        """By job name: that of its record."""
        records = ((name, self._journal.record(row[1])) for name, row in self._stored.items())
        history = self._history
        return {name: history[r.origin][1] for name, r in records if r and r.origin in history}

    @cached_property
    def _old_readers(self) -> dict[str, set[str]]:
        names = {number: name for name, (number, _) in self._stored.items()}
        runs = self._journal.last_runs()
        readers: dict[str, set[str]] = {}
        for reader, origin in self._origins.items():
            for parent, _ in map(self._history.__getitem__, origin.parents):
                # A reader that had left the batch before its parent did no longer counts.
                if parent in names and runs[self._stored[reader][0]] >= runs[parent]:
                    readers.setdefault(names[parent], set()).add(reader)
        return readers


def _published(spec: JobSpec) -> frozenset[str]:
    return frozenset(path for _, _, path in files_of(spec.outputs) if not is_temp(path))


def _of_readers(readers: Iterator[Hashable]) -> Hashable:
    places = frozenset(readers)
    return ("readers", places) if places and None not in places else None


def under_name(spec: JobSpec, name: str, layout: Layout) -> JobSpec:
    """`spec` with its Temps where a job of that `name` has them."""
    old, new = layout.temp(name), layout.temp(spec.name)
    outputs = tuple(
        structs.replace(
            variable,
            items=tuple(structs.replace(f, path=f.path.replace(new, old)) for f in variable.items),
        )
        for variable in spec.outputs
    )
    return structs.replace(spec, name=name, outputs=outputs)


def move_temps(spec: JobSpec, old_name: str, layout: Layout, contents: Contents) -> None:
    """Give a renamed job its local Temps. After a crash they may have been moved already."""
    old, new = layout.temp(old_name), layout.temp(spec.name)
    source, target = layout.in_workdir(old, ""), layout.in_workdir(new, "")
    if os.path.isdir(source):
        files.remove(target)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.rename(source, target)
    paths = (path for _, _, path in files_of(spec.outputs) if is_temp(path))
    contents.moved(old, new, [path[len(new) + 1 :] for path in paths])
