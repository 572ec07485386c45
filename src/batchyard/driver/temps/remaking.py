"""Has removed `Temp` outputs made again for a job that must run, and answers `Reopened`."""

from collections.abc import Callable, Iterable
from typing import Any

from batchyard.core.machine import Verdict
from batchyard.core.spec import files_of
from batchyard.core.states import State
from batchyard.runtime.base import files

from ..reuse.checker import Plan
from ..stage import Stage
from .removed import REMOVED


class Revival(Stage):
    def __init__(self, *shared: Any) -> None:
        super().__init__(*shared)
        self.removing: dict[int, list[Callable[[], None]]] = {}
        """The jobs whose Temps are being deleted right now, with what waits for the end of that."""
        self._judge = self._planning.judge
        self._removed = self._judge.use_removed()
        self._reopened = self._judge.reopened
        self._looked: dict[str, list[str]] = {}
        """By input: the attempts of its reopened makers, when it was last looked at."""

    def puts_off(self, job: int, judge: Callable[[int], None]) -> bool:
        """Before a job is judged. True if `judge` will be called for it later."""
        if job in self.removing:
            self.removing[job].append(lambda: judge(job))
            return True
        graph, spec = self._planning.graph, self._specs[job]
        if any(parent in self._reopened for parent in graph.parents[job]):
            # What is known of a path inside or around an output does not go when that is replaced.
            for path in (*(path for _, _, path in files_of(spec.inputs)), *spec.options.files):
                keys = [self._reports[m].key for m in graph.makers_of(path) if m in self._reopened]
                if self._looked.get(path, []) != keys:
                    self._looked[path] = keys
                    self._planning.contents.forget(path)
        return False

    def intervenes(self, job: int, plan: Plan) -> bool:
        """After a job was judged. True if other jobs must be revived first."""
        if plan.verdict not in (Verdict.RUN, Verdict.REPEAT):
            return False
        paths = (path for path, seen in plan.seen.items() if seen and seen[0] == REMOVED)
        if self.revives(job, paths):
            return True
        if job in self._reopened:
            self._reports[job].why = ""
        if plan.record and plan.record.removed:
            # What cleaning left would be taken for somebody's edit, and moved aside.
            for path in self._removed.among(self._specs[job], plan.record):
                files.remove(self._layout.in_workdir(path, ""))
        return False

    def revives(self, job: int, paths: Iterable[str]) -> bool:
        """Has those of `paths` made again that were removed. True if `job` now waits for that."""
        if makers := self._removed.makers_for(job, paths):
            for maker, why in makers.items():
                self._judge.wanted.setdefault(maker, why)
            self._machine.revive(makers)
        return bool(makers)

    def reopened(self, job: int) -> None:
        has_run = self._reports[job].state is State.SUCCEEDED
        self._reopened[job] = has_run or self._reopened.get(job, False)
        self._removed.withdraw(job)
        number = self._ledger.ids[job]
        self._planning.stored[self._specs[job].name] = (number, self._journal.stored_record(number))
        self._ledger.move(job, State.WAITING)
