"""Has removed `Temp` outputs made again for a job that must run, and answers `Reopened`."""

from collections.abc import Callable, Iterable

from batchyard.core.nodes import Decision
from batchyard.core.spec import files_of
from batchyard.core.states import State

from ..plan.plan import Plan
from ..state import Check, RunState
from .removed import REMOVED, RemovedTemps


class Remaking:
    """The steps before and after a reuse check that concern removed Temps."""

    def __init__(self, state: RunState, plan: Plan, removed: RemovedTemps) -> None:
        self._state, self._plan, self._removed = state, plan, removed
        self._specs, self._reports, self._reopened = state.specs, state.reports, removed.reopened
        self._journal, self._layout, self._machine = state.journal, state.layout, state.machine
        self._looked: dict[str, list[str]] = {}
        """By input: the attempts of its reopened makers, when it was last looked at."""

    def postpones(self, job: int, retry: Callable[[int], None]) -> bool:
        """Before a job's check. True if its Temps are being removed, and `retry` comes later."""
        if job in self._removed.removing:
            self._removed.removing[job].append(lambda: retry(job))
            return True
        graph, spec = self._plan.graph, self._specs[job]
        if self._reopened and any(parent in self._reopened for parent in graph.parents[job]):
            # Replacing an output does not drop the cached digests of paths inside or around it.
            for path in (*(path for _, _, path in files_of(spec.inputs)), *spec.options.files):
                keys = [self._reports[m].key for m in graph.makers_of(path) if m in self._reopened]
                if self._looked.get(path, []) != keys:
                    self._looked[path] = keys
                    self._plan.contents.forget(path)
        return False

    def holds_back(self, job: int, check: Check) -> bool:
        """After a job's check. True if it must run, and Temps must be remade for it first."""
        if check.decision not in (Decision.RUN, Decision.REPEAT):
            return False
        paths = (path for path, seen in check.seen.items() if seen and seen[0] == REMOVED)
        if self.remakes(job, paths):
            return True
        if job in self._reopened:
            self._reports[job].why = ""
        if check.record:
            self._removed.clear_remains(self._specs[job], check.record)
        return False

    def remakes(self, job: int, paths: Iterable[str]) -> bool:
        """Ask for the removed ones of `paths` to be remade. True if `job` now waits for that."""
        if makers := self._removed.makers_for(job, paths):
            for maker, why in makers.items():
                self._removed.to_remake.setdefault(maker, why)
            self._machine.remake(makers)
        return bool(makers)

    def reopened(self, job: int) -> None:
        has_run = self._reports[job].state is State.SUCCEEDED
        self._reopened[job] = has_run or self._reopened.get(job, False)
        self._removed.withdraw(job)
        number = self._state.ids[job]
        self._plan.stored.reopen(self._specs[job].name, number, self._journal.stored_record(number))
        self._state.move(job, State.WAITING)
