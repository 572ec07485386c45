"""Tells a job that was only renamed from a new one, such as a further replicate."""

import os
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import TypeVar

from msgspec import structs

from batchyard.core.fingerprint import but_for_inputs, digest
from batchyard.core.spec import JobSpec, files_of, is_temp
from batchyard.journal.layout import Layout
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import Origin, Record
from batchyard.runtime.base import files
from batchyard.storage.contents import Contents

from ..plan.plan import Plan
from .ties import uses_its_name

_Job = TypeVar("_Job", int, str)
_UNKNOWN = "unknown"


class Renames:
    """Finds, for a job with no record, the absent job whose place it has taken.

    A job's place is the paths that it publishes or, if there are none, its readers. A reader
    counts by its name, or by its own place if it was renamed too.
    """

    def __init__(self, plan: Plan, journal: JournalReader) -> None:
        self._plan, self._graph, self._journal = plan, plan.graph, journal
        self._places: dict[int, str] = {}
        self._old_places: dict[str, str] = {}
        self._feeders = cache(plan.graph.feeders)
        self._stored = plan.stored

    def _absent(self) -> Iterator[tuple[str, Record]]:
        for name in self._stored.absent():
            if name not in self._plan.left:
                if record := self._journal.record(self._stored.record(name)):
                    yield name, record

    @cached_property
    def _fingerprints(self) -> set[int]:
        """Hashes of the absent jobs'. Their history is loaded only once a new job has one."""
        return {hash(bytes(record.fingerprint)) for _, record in self._absent()}

    @property
    def are_possible(self) -> bool:
        return bool(self._fingerprints)

    @cached_property
    def _absent_but_for_inputs(self) -> set[str]:
        return {but_for_inputs(bytes(record.fingerprint)) for _, record in self._absent()}

    def may_inherit(self, fingerprint: bytes) -> bool:
        """Whether a job might, whatever its inputs hold."""
        return self.are_possible and but_for_inputs(fingerprint) in self._absent_but_for_inputs

    @cached_property
    def _by_place(self) -> dict[tuple[bytes, str], dict[str, Record]]:
        """A record of version 1 has no origin, and so no place."""
        found: dict[tuple[bytes, str], dict[str, Record]] = {}
        for name, record in self._absent():
            is_known = name in self._origins
            place = _place(name, self._old_places, self._old_job) if is_known else _UNKNOWN
            found.setdefault((bytes(record.fingerprint), place), {})[name] = record
        return found

    def inherit(
        self, job: int, fingerprint: bytes, holds: Callable[[str, Record], bool]
    ) -> tuple[str, Record] | None:
        """The name and the record of an absent job, if one `holds`. No other job gets them."""
        if hash(fingerprint) not in self._fingerprints:
            return None
        if not (place := _place(job, self._places, self._job)):
            return None
        spec = self._graph.jobs[job]
        # Without a place, a fingerprint still names what its job published.
        for each in (place, _UNKNOWN) if _published(spec) else (place,):
            found = self._by_place.get((fingerprint, each), {})
            if found and not uses_its_name(spec, self._journal.layout):
                for name, record in found.items():
                    if not self._graph.has(name) and holds(name, record):
                        return name, found.pop(name)
        return None

    def _has_stayed(self, name: str) -> bool:
        return name in self._origins and self._graph.has(name)

    def _job(self, job: int) -> tuple[list[str], list[str], list[int]]:
        jobs, children = self._graph.jobs, self._graph.children(job)
        readers = [c for c in children if not jobs[c].expand and job in self._feeders(c)]
        stayed = [jobs[reader].name for reader in readers if self._has_stayed(jobs[reader].name)]
        others = [reader for reader in readers if not self._has_stayed(jobs[reader].name)]
        return _published(jobs[job]), stayed, others

    def _old_job(self, name: str) -> tuple[list[str], list[str], list[str]]:
        paths = [path for path, _ in self._origins[name].outputs if not is_temp(path)]
        readers = self._old_readers.get(name, set())
        stayed = set(filter(self._has_stayed, readers))
        return paths, list(stayed), list(readers - stayed)

    @cached_property
    def _history(self) -> dict[int, tuple[int, Origin]]:
        return self._journal.origins()

    @cached_property
    def _origins(self) -> dict[str, Origin]:
        """By job name: that of its record."""
        origins = ((name, self._stored.origin_of(number)) for name, number in self._stored.ids())
        history = self._history
        return {name: history[origin][1] for name, origin in origins if origin in history}

    @cached_property
    def _old_readers(self) -> dict[str, set[str]]:
        names = {number: name for name, number in self._stored.ids()}
        runs = self._journal.last_runs()
        readers: dict[str, set[str]] = {}
        for reader, origin in self._origins.items():
            for parent, _ in map(self._history.__getitem__, origin.parents):
                # A reader that had left the batch before its parent did no longer counts.
                if parent in names and runs[self._stored.id_of(reader)] >= runs[parent]:
                    readers.setdefault(names[parent], set()).add(reader)
        return readers


def _published(spec: JobSpec) -> list[str]:
    return [path for _, _, path in files_of(spec.outputs) if not is_temp(path)]


def _place(
    top: _Job,
    known: dict[_Job, str],
    describe: Callable[[_Job], tuple[list[str], list[str], list[_Job]]],
) -> str:
    """A digest of a job's place, or "" if it has none. Chains may be too long for recursion.

    `describe` gives what a job publishes, its readers that kept their names, and the others.
    """
    stack, begun = [top], set()
    while stack:
        if (job := stack[-1]) in known:
            stack.pop()
            continue
        paths, stayed, others = describe(job)
        if paths:
            known[job] = digest(sorted(paths))
        elif job not in begun and (unknown := [each for each in others if each not in known]):
            begun.add(job)  # Records of different runs may form a cycle.
            stack += unknown
        else:
            places = sorted(known.get(reader, "") for reader in others)
            is_read = (stayed or places) and all(places)
            known[job] = digest((sorted(stayed), places)) if is_read else ""
    return known[top]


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
