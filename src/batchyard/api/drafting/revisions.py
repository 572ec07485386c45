"""Keeps a `Batch` usable after a slip: which jobs a new one replaces, and which a run leaves out."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from batchyard.core.graph import Graph
from batchyard.core.options import Options
from batchyard.core.spec import JobSpec, files_of
from batchyard.core.specs import Specs


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def cell_of(file: str) -> str | None:
    """How a notebook shows the cell whose code has this file name, such as `cell In[3]`."""
    # IPython 7 cannot tell.
    describe = (shell := _shell()) and getattr(shell.compile, "format_code_name", None)
    label = describe and describe(file)
    return f"cell {label[1]}" if label else None


def _has_large_value(spec: JobSpec) -> bool:
    from batchyard.snapshot.objects.sizes import LARGE

    blobs = (*spec.call.shared, *spec.call.function.shared) if spec.call else ()
    # A value counts as large by an estimate, and its pickle may be much smaller.
    return any(len(blob.data) > LARGE // 16 for blob in blobs)


class Revisions:
    def __init__(self, specs: Specs, faults: list[str], on_replace: Callable[[int], None]) -> None:
        """It shares `specs` and `faults` with the `Drafter`."""
        self._specs, self._faults, self._on_replace = specs, faults, on_replace
        self._cell: object = None
        """Stands for one execution of a notebook's cell."""
        self._in_this_cell: dict[str, list[int]] = {}
        self._in_earlier_cells: dict[str, list[int]] = {}
        self.superseded: set[int] = set()
        """Jobs that had the name of another, which has been replaced since."""
        self._refused: dict[str, int] = {}
        """By name, the jobs whose faults were raised."""
        self._raised: dict[int, set[str]] = {}
        self._has_grown = False
        """Whether a job was added since."""
        self._shared_faults: dict[str, list[int]] = {}
        self._reported: set[int] = set()
        self.is_under_way = False
        """Whether a started run holds the jobs, so that none can be replaced."""

    def _follow_cells(self) -> None:
        if shell := _shell():
            if (cell := shell.displayhook.exec_result) is not self._cell:
                self._cell = cell
                self._in_earlier_cells |= self._in_this_cell
                self._in_this_cell.clear()

    def would_replace(self, name: str, is_its_own: bool) -> bool:
        """A name is a job's own if it was given, or is the path of an output."""
        if "IPython" in sys.modules:
            self._follow_cells()
        if self.is_under_way:
            return False
        return name in self._refused or (is_its_own and name in self._in_earlier_cells)

    def is_plain_addition(self) -> bool:
        """Whether the next job can replace none and be replaced by no cell, and so may skip `add`."""
        return self._has_grown and not self._refused and "IPython" not in sys.modules

    def add(self, spec: JobSpec) -> int:
        """Put a job in the place of the one that it replaces, or at the end. Returns its index."""
        name, self._has_grown = spec.name, True
        if self.would_replace(name, is_its_own=True):
            job, *twins = self._in_earlier_cells.pop(name, None) or [self._refused[name]]
            self._refused.pop(name, None)
            self.superseded.update(twins)
            for earlier in (job, *twins):
                self._forget(earlier)
            self._specs[job] = spec
        else:
            job = self._specs.append(spec)
        if self._cell:
            if job not in (twins := self._in_this_cell.setdefault(name, [])):
                twins.append(job)
        return job

    def pop(self) -> JobSpec:
        """Take out the last job."""
        spec = self._specs[len(self._specs) - 1]
        self._specs.truncate(len(self._specs) - 1)
        if len(self._specs) in (twins := self._in_this_cell.get(spec.name, [])):
            twins.pop()
        return spec

    def _forget(self, job: int) -> None:
        self._raised.pop(job, None)
        self._reported.discard(job)
        self._on_replace(job)
        start, shared = self._specs[job].fault(""), self._shared_faults
        for jobs in shared.values():
            if job in jobs:
                jobs.remove(job)
        self._faults[:] = [f for f in self._faults if shared.get(f, not f.startswith(start))]

    def add_faults_of_large_values(self, faults: Iterable[str], jobs: Sequence[int]) -> None:
        """These name no job, and may spoil any of `jobs` that has a large value."""
        for fault in faults:
            self._faults.append(fault)
            if jobs := [job for job in jobs if _has_large_value(self._specs[job])]:
                self._shared_faults[fault] = [*self._shared_faults.get(fault, ()), *jobs]

    def _jobs_of(self, faults: Iterable[str]) -> Iterator[tuple[str, list[int]]]:
        by_start: dict[str, list[int]] = {}
        for job, spec in enumerate(self._specs):
            by_start.setdefault(spec.fault(""), []).append(job)
        for fault in faults:
            pieces = fault.split('": ')
            starts = ('": '.join(pieces[:count]) + '": ' for count in range(1, len(pieces)))
            named = next((by_start[start] for start in starts if start in by_start), [])
            yield fault, self._shared_faults.get(fault, named)

    def note_raised(self, faults: Iterable[str]) -> None:
        self._has_grown = False
        for fault, jobs in self._jobs_of(faults):
            for job in jobs:
                self._raised.setdefault(job, set()).add(fault)
                self._refused[self._specs[job].name] = job

    def note_accepted(self, jobs: Iterable[int]) -> None:
        """These have joined a run, so what was wrong with them has been mended from outside."""
        for job in self._raised.keys() & jobs if self._raised else ():
            del self._raised[job]
            self._refused.pop(self._specs[job].name, None)

    def raised_before(self, faults: Iterable[str]) -> set[int]:
        """The jobs to leave out for these. A script that only tries again gets the faults again."""
        if not (self._raised and (self._has_grown or self._cell)):
            return set()
        found = self._jobs_of(faults)
        return {job for fault, jobs in found for job in jobs if fault in self._raised.get(job, ())}

    def without(self, jobs: Collection[int]) -> tuple[Specs, list[str]]:
        """The specs, with idle ones in the places of `jobs`, and the others' faults."""
        specs, faults = self._specs[:], list(self._faults)
        for job in jobs:
            specs[job] = JobSpec(f"\0{job}", "", Options(on="local"), "true")
        if jobs:
            found = self._jobs_of(faults)
            faults = [fault for fault, of in found if not (of and all(job in jobs for job in of))]
        return specs, faults

    def with_dependents(self, jobs: set[int], locate: Callable[[str], str]) -> set[int]:
        """`jobs` and all that need them, which must not go on with outputs of an earlier run."""
        if not jobs:
            return set()
        whole, rest = Graph(locate), Graph(locate)
        whole.extend(self._specs)
        rest.extend(self.without(jobs)[0])
        found = set(jobs)
        for job, spec in enumerate(rest.jobs):
            for path in (*(path for _, _, path in files_of(spec.inputs)), *spec.options.files):
                if len(whole.makers_of(path)) > len(rest.makers_of(path)):
                    found.add(job)
        waiting = list(found)
        while waiting:
            children = set(rest.children(waiting.pop())) - found
            found |= children
            waiting += children
        return found

    def newly_left_out(self, jobs: set[int]) -> list[str]:
        """The names of those that the user has not yet been told of."""
        news, self._reported = sorted(jobs - self._reported - self.superseded), set(jobs)
        return [self._specs[job].name for job in news]

    def is_left_out(self, job: int) -> bool:
        return job in self._reported
