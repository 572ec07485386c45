"""What the stages of a driver have in common: the state of one run."""

import os
from functools import partial

from batchyard.core.machine import Machine
from batchyard.core.spec import JobSpec
from batchyard.journal.writer import Journal
from batchyard.runtime.base import files
from batchyard.runtime.base.loop import Loop

from .observer import Observer
from .plan.plan import Planning
from .state import Ledger


class Stage:
    """One step in the life of a job: judging, dispatch or publication."""

    def __init__(
        self,
        journal: Journal,
        loop: Loop,
        observer: Observer,
        planning: Planning,
        ledger: Ledger,
        machine: Machine,
    ) -> None:
        self._journal, self._loop, self._observer = journal, loop, observer
        self._planning, self._ledger, self._machine = planning, ledger, machine
        self._layout, self._admission = journal.layout, planning.admission
        self._specs, self._reports = planning.graph.jobs, planning.reports
        self._live, self._plans = ledger.live, ledger.plans

    def _tell_of_move(self, message: str) -> None:
        self._loop.post(partial(self._observer.tell, message, "moved aside"))

    def _drop_checkpoints(self, spec: JobSpec, keep: str = "") -> None:
        folder = self._layout.checkpoints(spec.name)
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            if name != keep:
                self._loop.offload(partial(files.remove, f"{folder}/{name}"), lambda _: None)
