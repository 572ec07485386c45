"""Foresees for a dry run which jobs the store would restore. It copies nothing."""

from collections.abc import Callable

from msgspec import structs

from batchyard.core.nodes import Decision
from batchyard.core.report import Via
from batchyard.core.spec import files_of
from batchyard.journal.reader import JournalReader
from batchyard.store.entries import Entry

from ..plan.plan import Plan
from ..reuse.checker import ReuseChecker
from ..state import Check
from ..temps.removed import RemovedTemps
from .lookup import Lookup, record_of


class Forecast:
    """Lets an entry's digests stand in for its files, so that a chain of hits can be followed."""

    def __init__(
        self,
        plan: Plan,
        journal: JournalReader,
        checker: ReuseChecker,
        removed: RemovedTemps,
        tell: Callable[[str], None],
    ) -> None:
        self._lookup = Lookup(plan, journal, checker, lambda text: tell(f"warning: {text}"))
        self._graph, self._checker, self._removed = plan.graph, checker, removed
        self._cleaned: dict[int, Check] = {}
        """The checks of reused jobs whose Temps were removed."""

    def _entry(self, job: int, check: Check) -> Entry | None:
        while callable(found := self._lookup.find(job, check)):
            found()
        return found

    def amend(self, job: int, check: Check) -> None:
        """Turn the check of a job that would be restored into a reuse. May raise `WouldBlock`."""
        if check.decision is Decision.REUSE:
            if check.fingerprint and check.record and check.record.removed:
                self._cleaned[job] = check
        elif not check.fingerprint:
            if self._checker.may_skip(job, False) and not check.may_be_reused:
                check.may_be_reused = True
                check.why += ", unless the store has a result for its parents' new outputs"
        elif entry := self._entry(job, check):
            outputs = zip(files_of(self._graph.jobs[job].outputs), entry.outputs, strict=True)
            for (_, _, path), output in outputs:
                if output:
                    members = output.members.items()
                    self._removed.foreseen |= {path + n: blob.digest for n, blob in members if blob}
                    self._removed.foreseen[path] = output.digest
            self._checker.reuse(job, check, record_of(entry, check), Via.RESTORED)

    def has_temps_of(self, job: int) -> bool:
        """Whether a job's removed Temps would come from the store."""
        check = self._cleaned.get(job)
        return bool(check and self._entry(job, structs.replace(check, decision=Decision.REPEAT)))
