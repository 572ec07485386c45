"""The one loop of a run: it carries out the machine's instructions, and tells it what happened."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from batchyard.backends.base import Context
from batchyard.core import instructions as orders
from batchyard.core import log
from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.core.machine import Machine, Phase, Verdict
from batchyard.core.spec import JobSpec
from batchyard.core.states import DONE, State
from batchyard.core.units import counted
from batchyard.journal.writer import Journal
from batchyard.runtime.base.loop import Loop
from batchyard.storage.moving import Partials

from . import folders
from .observer import Observer, RunSettings
from .plan.destinations import Destination
from .plan.plan import Planning
from .publish.outputs import Publication
from .reuse.checking import Judging
from .state import Ledger
from .submit.dispatch import Dispatch

if TYPE_CHECKING:
    from .publish.log_files import LogFiles
    from .temps.cleanup import Sweeping

_TICK = 0.1
_SAVE_EVERY = 30.0
_FORCED_WAIT = 2.0
_MOST_READING = 1000


class Driver:
    """Other threads and signal handlers reach it only through `loop.post`."""

    def __init__(
        self, journal: Journal, loop: Loop, settings: RunSettings, observer: Observer
    ) -> None:
        layout = self._layout = journal.layout
        context = Context(
            layout, loop, journal.token, settings.parallel, journal.durable, tell=observer.tell
        )
        self.planning = planning = Planning(journal, settings, context)
        self.ledger = Ledger(journal, planning)
        logger = log.logger("machine")
        self.machine = Machine(
            planning.graph,
            journal.token,
            settings.fail_fast,
            logger.debug if logger else None,
            log.unexpected,
        )
        self.expects_more = False
        """Keeps the loop going while there is nothing to do."""
        self.fault: BatchyardError | None = None
        """To be raised at the end: what was wrong with the workdir, or with jobs that came up."""
        self._journal, self._loop, self._observer = journal, loop, observer
        self._specs, self._reports = planning.graph.jobs, planning.reports
        self._admission, self._live = planning.admission, self.ledger.live
        shared = self._shared = (journal, loop, observer, planning, self.ledger, self.machine)
        self._judging, self._dispatch = Judging(*shared), Dispatch(*shared)
        self._now = self._ticked = self._saved = time.monotonic()
        self._give_up_at: float | None = None
        self._sweeping: Sweeping | None = None
        self._log_files: LogFiles | None = None
        self._handlers: dict[type, Callable[[Any], None]] = {
            orders.Judge: self._judge,
            orders.Submit: self._dispatch.submit,
            orders.Cancel: self._dispatch.cancel,
            orders.Close: self._dispatch.close,
            orders.Publish: Publication(*shared).publish,
            orders.Settled: self._settled,
            orders.Reopened: lambda order: self._judging.use_revival().reopened(order.job),
        }

    def add(self, specs: Sequence[JobSpec], faults: Sequence[str] = ()) -> None:
        """Take on jobs, before or during the run. Raises `InvalidInput` and takes none."""
        planning = self.planning
        jobs = planning.take(specs, faults)
        if not self._journal.run:
            self._journal.begin_run()
        nodes = self.ledger.enter(jobs)
        found: dict[Destination, list[str]] = {}
        for job in jobs if planning.left else ():
            if left := planning.left.pop(self._specs[job].name, None):
                found.setdefault(self._dispatch.inherit(job, nodes[job], left), []).append(left.key)
        for destination, keys in found.items():
            destination.backend.find(keys)
        for destination in planning.destinations:
            self.machine.set_target(destination.name, destination.capacity)
            self._journal.put_target(destination.name, destination.target)
        if self._admission.drops_temps and self._sweeping is None:
            from .temps.cleanup import Sweeping

            self._sweeping = Sweeping(self._judging.use_revival(), *self._shared)
        if self._sweeping:
            self._sweeping.add(jobs)
        self.machine.add(nodes)

    def forget(self, job: int, stand_in: JobSpec) -> None:
        """Free the memory of a settled job that no other will ever need."""
        self._specs[job] = stand_in
        del self._reports[job], self.machine.nodes[job], self.ledger.ids[job]

    def withdraw(self, jobs: Iterable[int]) -> None:
        """Ask the back ends to give back those attempts of `jobs` that have not started."""
        keys: dict[Destination, list[str]] = {}
        for job in jobs:
            if (node := self.machine.nodes.get(job)) and node.attempt:
                if live := self._live.get(node.attempt.key):
                    keys.setdefault(live.destination, []).append(node.attempt.key)
        for destination, theirs in keys.items():
            destination.backend.withdraw(theirs)

    def interrupt(self) -> None:
        """Cancel the run. A second call does not wait for jobs to end gracefully."""
        if not self.machine.cancelled:
            self.machine.cancel()
            self._admission.buckets.stop()
            if self._live:
                self._observer.tell(
                    f"cancelling {counted(len(self._live), 'job')}; Ctrl-C again kills at once"
                )
        elif self._give_up_at is None:
            self._give_up_at = time.monotonic() + _FORCED_WAIT
            for destination in self.planning.destinations:
                keys = [
                    key
                    for key, live in self._live.items()
                    if live.destination is destination and not live.is_foreign
                ]
                destination.backend.cancel(keys, force=True)

    def run(self) -> None:
        """Until every job has settled. After an exception, attempts go on for the next driver."""
        open_keys = None
        try:
            self._observer.began(self.ledger.tally)
            Partials(self._layout.partials).remove_left()
            left = self.planning.left.values()
            if others := sum(attempt.run == self._journal.run - 1 for attempt in left):
                self._observer.tell(
                    f"the last run left {counted(others, 'attempt')} of jobs that are not in "
                    "this one; `batchyard cancel` ends any that still run"
                )
            while self._step():
                self._wait()
            self._journal.put_tally(self.ledger.tally, ended=True)
            self.ledger.commit()
            open_keys = [attempt.key for attempt in self._journal.open_attempts()]
            self._layout.forget_owners(but=open_keys)
            if not open_keys:
                folders.empty_retired(self._layout)
        finally:
            for destination in self.planning.destinations:
                destination.backend.close(open_keys)
            self._admission.buckets.close(open_keys)

    def _step(self) -> bool:
        machine, handlers = self.machine, self._handlers
        self._now = time.monotonic()
        while instructions := machine.instructions(self._now):
            for count, instruction in enumerate(instructions, 1):
                handlers[type(instruction)](instruction)
                if not count % 2000:
                    self._loop.turn(0)
                    self._observer.progress(self.ledger.tally)
        self._dispatch.flush(force=self._give_up_at is not None)
        if self._give_up_at and self._now > self._give_up_at:
            return False
        if self._log_files and self._log_files.writing:
            return True
        if machine.cancelled and self._live and all(a.is_foreign for a in self._live.values()):
            return False
        if machine.unsettled or machine.cancelled:
            return bool(machine.unsettled)
        return self.expects_more or bool(self._sweeping and self._sweeping.is_busy)

    def _wait(self) -> None:
        if self._now >= self._ticked + _TICK:
            self._tick()
        due = self.machine.next_due()
        self._loop.turn(_TICK if due is None else min(_TICK, due - self._now))
        for destination in self.planning.destinations:
            for report in destination.backend.poll():
                self._dispatch.hear(report)

    def save(self) -> None:
        """Bring the journal up to date for those who look on."""
        self._saved = self._now
        self._journal.put_tally(self.ledger.tally)
        self.ledger.commit()

    def _tick(self) -> None:
        self._ticked = self._now
        self.ledger.tally.transfers = self._admission.buckets.progress(self._live)
        self._observer.progress(self.ledger.tally)
        reading = [self.ledger.ids[job] for job in islice(self._judging.reading, _MOST_READING)]
        is_news, self.ledger.tally.reading = reading != self.ledger.tally.reading, reading
        if is_news or self._journal.is_behind or self._now >= self._saved + _SAVE_EVERY:
            self.save()
        if self.machine.cancelled:
            return
        if not os.access(self._layout.workdir, os.F_OK):
            self.fault = BatchyardError(
                f'the workdir "{self._layout.workdir}" was deleted or moved during the run, so its '
                "jobs were cancelled. Published outputs are untouched; run the same command again"
            )
            self.machine.cancel()
        elif self._is_asked_to_cancel():
            self._observer.tell("`batchyard cancel` was called")
            self.interrupt()

    def _is_asked_to_cancel(self) -> bool:
        try:
            with open(self._layout.cancel_request) as file:
                return file.read() == self._journal.token
        except FileNotFoundError:
            return False

    def _judge(self, order: orders.Judge) -> None:
        job, spec, revival = order.job, self._specs[order.job], self._judging.revival
        if spec.refusal:
            self._judging.fail(job, spec.refusal)
        elif not spec.expand:
            self._judging.judge(job)
        elif self.machine.nodes[job].phase is Phase.JUDGING:
            if not (revival and revival.revives(job, spec.sheets)):
                self._expand(job, spec.expand)

    def _expand(self, job: int, expand: Callable[[], Sequence[JobSpec]]) -> None:
        try:
            # After a refusal the graph holds jobs that cannot run, so nothing may build on it.
            if self.fault:
                raise InvalidInput("other jobs that came up during the run were refused")
            self.add(expand())
        except InvalidInput as error:
            self.fault = self.fault or error
            self._judging.fail(job, str(error))
        else:
            self.machine.judged(job, Verdict.REUSE)

    def _settled(self, order: orders.Settled) -> None:
        job, state = order.job, order.state
        report = self._reports[job]
        if report.attempts and (drop := self._admission.buckets.dropping(job, self._reports)):
            self._loop.offload(drop, lambda _: None)
        if self._sweeping:
            self._sweeping.settled(job)
        if state is not State.SUCCEEDED:
            self.ledger.plans.pop(job, None)
            if state is State.REUSED and self._specs[job].expand:
                self.ledger.withdraw(job)
                return
            report.tolerated = self.machine.nodes[job].tolerated
            if state is State.SKIPPED:
                report.why = self._why_skipped(job)
            if state is not State.FAILED:
                report.failure = report.exit_code = None
            self.ledger.move(job, state)
        elif report.state is not state:
            self.ledger.move(job, state)  # It was reopened, and what it made is still right.
        if self._specs[job].log:
            from .publish.log_files import LogFiles

            self._log_files = self._log_files or LogFiles(*self._shared)
            self._log_files.settled(job)
        self._observer.settled(job, report)

    def _why_skipped(self, job: int) -> str:
        nodes = self.machine.nodes
        failed = [p for p in self.planning.graph.parents[job] if nodes[p].state not in DONE]
        parent = min(failed, key=lambda parent: nodes[parent].tolerated)
        state = nodes[parent].state
        return (
            f'"{self._specs[parent].name}" {"failed" if state is State.FAILED else f"was {state}"}'
        )
