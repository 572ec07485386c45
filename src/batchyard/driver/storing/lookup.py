"""Finds the store's entry for a job, and keeps replicates apart. A dry run shares it."""

import os
from collections.abc import Callable
from functools import cached_property, partial

from msgspec import Raw, Struct

from batchyard.core.errors import explained
from batchyard.core.nodes import Decision
from batchyard.core.spec import JobSpec, files_of
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import Record
from batchyard.runtime.base.errors import RetryLater
from batchyard.store.entries import Damaged, Entry
from batchyard.store.store import Store

from ..plan.plan import Plan
from ..reuse.checker import ReuseChecker
from ..reuse.ties import tie_to_project
from ..software.needs import Packages
from ..state import Check
from .keys import key_of, numbered, unpinned_image

Task = Callable[[], object]


class _Replicates(Struct):
    """The jobs of this batch that have had one key. Each has a number, and so its own entry."""

    numbers: dict[str, int]
    recorded: set[str]
    """Those whose number is in the journal."""
    free: int

    def number_of(self, name: str) -> int:
        if name not in self.numbers:
            self.numbers[name], self.free = self.free, self.free + 1
        return self.numbers[name]


class Lookup:
    """Answers on the loop, or returns the blocking task after which it can."""

    def __init__(
        self, plan: Plan, journal: JournalReader, checker: ReuseChecker, warn: Callable[[str], None]
    ) -> None:
        """`warn` may be called on any thread."""
        self.store, self.warn = Store(journal.layout.root), warn
        self.entries: dict[str, Entry | None] = {}
        """By key, for those that were looked up."""
        self.is_down = False
        """Whether a bucket has failed after all retries, which no other job should wait out."""
        self.on_number: Callable[[str, int, int], None] = lambda key, job, number: None
        self._plan, self._journal, self._checker = plan, journal, checker
        self._replicates: dict[str, _Replicates] = {}
        self._ties: dict[int, str] = {}

    def made_in(self, job: int) -> tuple[str, str, str]:
        layout = self._journal.layout
        root = layout.root.encode(errors="backslashreplace").decode()
        return root, os.path.basename(layout.folder), self._plan.graph.jobs[job].name

    def find(self, job: int, check: Check) -> Entry | Task | None:
        """The entry to take, if any. Sets `check.store_key`. May raise `WouldBlock`."""
        spec = self._plan.graph.jobs[job]
        if check.decision in (Decision.REUSE, Decision.FAIL) or self._is_tied(job):
            return None
        if self.is_down or not (
            key := key_of(spec, check, self._plan.contents, self.packages_of(spec))
        ):
            return None
        replicates = self._replicates.get(key) or self._load(key)
        may_take = check.decision is not Decision.ADOPT and self._checker.may_skip(job, False)
        while True:
            check.store_key = numbered(key, number := replicates.number_of(spec.name))
            if may_take and check.store_key not in self.entries:
                return partial(self._look_up, spec.name, check.store_key)
            entry = self.entries[check.store_key] if may_take else None
            if spec.name in replicates.recorded or not (entry and self._is_siblings(job, entry)):
                break
            del replicates.numbers[spec.name]
            replicates.numbers.setdefault(entry.made_in[2], number)
        if spec.name not in replicates.recorded:
            replicates.recorded.add(spec.name)
            self.on_number(key, job, number)
        return entry if entry and len(entry.outputs) == len(files_of(spec.outputs)) else None

    def packages_of(self, spec: JobSpec) -> dict[str, str] | None:
        """The locked versions of its `requirements`, or None if they are not locked.

        A conda environment's are in the fingerprint.
        """
        need = self._plan.software and self._plan.software.need_of(spec)
        return need.locked.get(need.platform) if isinstance(need, Packages) else {}

    def _is_tied(self, job: int) -> bool:
        if job not in self._ties:
            spec = self._plan.graph.jobs[job]
            unstable = spec.call and (spec.call.function.unstable or spec.call.unstable)
            tie = tie_to_project(spec, self._journal.layout) or unpinned_image(spec) or unstable
            if not tie and self.packages_of(spec) is None:
                tie = "its requirements are not locked yet; run `batchyard lock`"
            self._ties[job] = tie or ""
            if tie:
                self.warn(f'job "{spec.name}" skips the store: {tie}')
        return bool(self._ties[job])

    @cached_property
    def _names(self) -> dict[int, str]:
        return {number: name for name, number in self._plan.stored.ids()}

    def _load(self, key: str) -> _Replicates:
        rows = self._journal.replicates(key)
        numbers = {self._names[job]: number for job, number in rows.items() if job in self._names}
        found = _Replicates(numbers, set(numbers), max(rows.values(), default=-1) + 1)
        return self._replicates.setdefault(key, found)

    def _is_siblings(self, job: int, entry: Entry) -> bool:
        """Whether another job of this batch made it. The journal that knew that may be lost."""
        (root, batch, name), (its_root, its_batch, maker) = self.made_in(job), entry.made_in
        is_ours = its_batch == batch and (its_root == root or self._plan.graph.has(maker))
        return is_ours and maker != name

    def _look_up(self, name: str, key: str) -> None:
        try:
            self.entries[key] = None if self.is_down else self.store.find(key)
        except OSError as error:
            self.miss(name, key, error)

    def miss(self, name: str, key: str, error: OSError) -> None:
        self.entries[key] = None
        if isinstance(error, Damaged):
            self.warn(f'job "{name}" runs, as its entry in the store is damaged: {error}')
        else:
            self.complain(f'job "{name}" cannot be taken from the store', error)

    def complain(self, what: str, error: OSError) -> None:
        self.warn(f"{what}: {explained(error)}")
        self.is_down |= isinstance(error, RetryLater)


def record_of(entry: Entry, check: Check) -> Record:
    outputs = [output.digest if output else None for output in entry.outputs]
    record = Record(Raw(check.fingerprint), "", entry.origin.seconds, outputs, entry.result)
    record.packages = entry.origin.packages or None
    return record
