"""The loop of a run: it carries out the machine's instructions, and feeds it events."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from batchyard.backends.base import Context
from batchyard.core import instructions as orders
from batchyard.core import log
from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.core.machine import Machine
from batchyard.core.nodes import Decision, Phase
from batchyard.core.spec import JobSpec
from batchyard.core.states import DONE, State
from batchyard.core.units import counted
from batchyard.journal.writer import Journal
from batchyard.runtime.base.loop import Loop
from batchyard.storage.moving import Partials

from . import folders
from .observer import Observer, RunSettings
from .plan.destinations import Destination
from .plan.plan import Plan
from .publish.inputs import InputChecks
from .publish.outputs import Publishing
from .reuse.checker import ReuseChecker
from .reuse.checking import Checking
from .reuse.directories import Directories
from .state import RunState
from .submit.dispatch import Dispatch
from .temps.remaking import Remaking
from .temps.removed import RemovedTemps

if TYPE_CHECKING:
    from .publish.log_files import LogFiles
    from .temps.cleanup import TempCleanup
    from .temps.downloads import Downloads

_TICK = 0.1
_SAVE_EVERY = 30.0
_FORCED_WAIT = 2.0
_MOST_READING = 1000
_MOST_UNCOMMITTED = 20_000
"""After so many instructions, what they have left for the journal is committed, to free it."""


class Driver:
    """Builds the parts of a run, and hands each of the machine's instructions to one of them.

    Other threads and signal handlers reach it only through `loop.post`.
    """

    def __init__(
        self, journal: Journal, loop: Loop, settings: RunSettings, observer: Observer
    ) -> None:
        layout = self._layout = journal.layout
        context = Context(
            layout, loop, journal.token, settings.parallel, journal.durable, tell=observer.tell
        )
        plan = self.plan = Plan(journal, settings, context)
        logger = log.logger("machine")
        self.machine = Machine(
            plan.graph,
            journal.token,
            settings.fail_fast,
            logger.debug if logger else None,
            log.unexpected,
        )
        state = self.state = RunState(journal, plan, self.machine)
        self.expects_more = False
        """Keeps the loop going while there is nothing to do."""
        self.fault: BatchyardError | None = None
        """An error to raise after the run: the workdir vanished, or added jobs were refused."""
        self._journal, self._loop, self._observer = journal, loop, observer
        self._specs, self._reports, self._live = state.specs, state.reports, state.live
        removed = self._removed = RemovedTemps(plan.graph, layout, plan.contents)
        checker = ReuseChecker(plan, journal, settings, removed)
        alterations, remaking = checker.alterations, Remaking(state, plan, removed)
        directories = self._directories = Directories(state, plan, alterations, loop)
        self._checking = Checking(
            state, plan, checker, remaking, directories, settings.earlier, loop, observer
        )
        self._dispatch = Dispatch(state, plan, checker, directories, loop, observer)
        publishing = Publishing(
            state, plan, alterations, removed, settings.has_other_files, loop, observer
        )
        self._inputs = InputChecks(state, plan, checker.late, directories, loop, publishing.publish)
        self._remaking, self._publisher = remaking, publishing.publisher
        self._checker, self._publishing = checker, publishing
        self._now = self._ticked = self._saved = time.monotonic()
        self._is_whole = not settings.only
        self._give_up_at: float | None = None
        self._cleanup: TempCleanup | None = None
        self._log_files: LogFiles | None = None
        self._handlers: dict[type, Callable[[Any], None]] = {
            orders.CheckReuse: self._check,
            orders.Submit: self._dispatch.submit,
            orders.Cancel: self._dispatch.cancel,
            orders.Close: self._dispatch.close,
            orders.Publish: self._inputs.publish,
            orders.Settled: self._settled,
            orders.Reopened: self._reopened,
        }

    def add(self, specs: Sequence[JobSpec], faults: Sequence[str] = ()) -> None:
        """Take on jobs, before or during the run. Raises `InvalidInput` and takes none."""
        first = len(self._specs)
        self._enter(self.plan.take(specs, faults), first)

    def offer(self, specs: Sequence[JobSpec]) -> None:
        """Like `add`, but jobs that are refused leave the graph, so that others can follow them."""
        first = len(self._specs)
        try:
            jobs = self.plan.take(specs)
        except BatchyardError:
            self.plan.graph.retract(first)
            raise
        self._enter(jobs, first)

    def _enter(self, jobs: list[int], first: int) -> None:
        plan = self.plan
        if not self._journal.run:
            self._journal.begin_run(self._is_whole)
        nodes = self.state.enter(jobs)
        if self.expects_more:
            self._directories.look_again(jobs)
        found: dict[Destination, list[str]] = {}
        for job in jobs if plan.left else ():
            if left := plan.left.pop(self._specs[job].name, None):
                found.setdefault(self._dispatch.inherit(job, nodes[job], left), []).append(left.key)
        for destination, keys in found.items():
            destination.backend.find(keys)
        for destination in plan.destinations:
            self.machine.set_target(destination.name, destination.capacity)
            self._journal.put_target(destination.name, destination.target)
        new_options = {kind.options for kind in self._specs.kinds[first:]}
        if not self._cleanup and not all(options.keep_temps for options in new_options):
            from .temps.cleanup import TempCleanup

            self._cleanup = TempCleanup(self.state, plan, self._removed, self._loop, self._observer)
        if not self._checking.exchange and any(options.store for options in new_options):
            self._open_store()
        if self._cleanup:
            self._cleanup.add(jobs)
        self.machine.add(nodes)
        self._checking.build_ahead(jobs)

    def _open_store(self) -> None:
        from .storing.exchange import Exchange

        def tell(message: str, kind: str) -> None:
            self._loop.post(lambda: self._observer.tell(message, kind))

        self._checking.exchange = self._publishing.exchange = Exchange(
            self.state, self.plan, self._checker, self._removed, self._publisher, tell
        )

    def forget(self, job: int, stand_in: JobSpec) -> None:
        """Free the memory of a settled job that no other will ever need."""
        self._specs[job] = stand_in
        del self._reports[job], self.machine.nodes[job]

    def withdraw(self, jobs: Iterable[int]) -> None:
        """Ask the back ends to give back those attempts of `jobs` that have not started."""
        keys: dict[Destination, list[str]] = {}
        for job in jobs:
            if (node := self.machine.nodes.get(job)) and node.attempt:
                if live := self._live.get(node.attempt.key):
                    keys.setdefault(live.destination, []).append(node.attempt.key)
        for destination, theirs in keys.items():
            destination.backend.withdraw(theirs)

    def interrupt(self, by_hand: bool = True) -> None:
        """Cancel the run. A second call does not wait for jobs to end gracefully."""
        if not self.machine.cancelled:
            self.machine.cancel()
            if buckets := self.plan.buckets:
                buckets.stop()
            if self._live and by_hand:
                self._observer.tell(
                    f"cancelling {counted(len(self._live), 'job')}; Ctrl-C again kills at once"
                )
        elif self._give_up_at is None:
            self._give_up_at = time.monotonic() + _FORCED_WAIT
            for destination in self.plan.destinations:
                keys = [
                    key
                    for key, live in self._live.items()
                    if live.destination is destination and not live.is_foreign
                ]
                destination.backend.cancel(keys, force=True)

    def run(self) -> None:
        """Loop until all jobs have settled. After an exception, attempts run on without it."""
        open_keys = None
        try:
            self._observer.began(self.state.tally)
            Partials(self._layout.partials).remove_left()
            if not (may_grow := self.expects_more):
                self._tell_of_others()
            while self._step():
                self._wait()
            if may_grow:
                self._tell_of_others()
            self._journal.put_tally(self.state.tally, ended=True)
            self.state.commit()
            open_keys = [attempt.key for attempt in self._journal.open_attempts()]
            self._layout.forget_owners(but=open_keys)
            if not open_keys:
                for note in folders.empty_lost(self._layout, has_writer=True):
                    self._observer.tell(f"warning: {note}", "warning")
                if exchange := self._checking.exchange:
                    exchange.close()
        finally:
            for destination in self.plan.destinations:
                destination.backend.close(open_keys)
            if self.plan.software:
                self.plan.software.tasks.close()
            if buckets := self.plan.buckets:
                buckets.stop()
                if open_keys == []:  # An open attempt may still be reading a download.
                    self._downloads.remove_all()

    def _tell_of_others(self) -> None:
        left = self.plan.left.values()
        if others := sum(attempt.run == self._journal.run - 1 for attempt in left):
            self._observer.tell(
                f"the last run left {counted(others, 'attempt')} of jobs that are not in "
                "this one; `batchyard cancel` ends any that still run"
            )

    @cached_property
    def _downloads(self) -> "Downloads":
        from .temps.downloads import Downloads

        return Downloads(self.state, self._loop)

    def _step(self) -> bool:
        """Carry out all instructions that are due. Returns whether the run goes on."""
        machine, handlers = self.machine, self._handlers
        if machine.cancelled:
            self._inputs.abandon()
        self._now = time.monotonic()
        while instructions := machine.instructions(self._now):
            for count, instruction in enumerate(instructions, 1):
                handlers[type(instruction)](instruction)
                if not count % 2000:
                    self._loop.turn(0)
                    self._observer.progress(self.state.tally)
                if not count % _MOST_UNCOMMITTED:
                    self.state.commit()
        self._dispatch.flush(force=self._give_up_at is not None)
        if self._give_up_at and self._now > self._give_up_at:
            return False
        if self._log_files and self._log_files.writing:
            return True
        if machine.cancelled and self._live and all(a.is_foreign for a in self._live.values()):
            return False
        if machine.unsettled or machine.cancelled:
            return bool(machine.unsettled)
        return self.expects_more or bool(self._cleanup and self._cleanup.is_busy)

    def _wait(self) -> None:
        if self._now >= self._ticked + _TICK:
            self._tick()
        due = self.machine.next_due()
        wait = min(_TICK, self._directories.start_walks(self.machine.cancelled))
        self._loop.turn(wait if due is None else min(wait, due - self._now))
        for destination in self.plan.destinations:
            for report in destination.backend.poll():
                self._dispatch.receive(report)

    def save(self) -> None:
        """Commit the tally and all pending changes, for commands that watch the run."""
        self._journal.put_tally(self.state.tally)
        self.state.commit()
        self._saved = self.state.committed

    def _tick(self) -> None:
        self._ticked = self._now
        moving = ""
        if buckets := self.plan.buckets:
            moving = buckets.progress(self.state.staging.values())
        building = self.plan.software.tasks.progress if self.plan.software else ""
        self.state.tally.transfers = ", ".join(filter(None, [building, moving]))
        self._observer.progress(self.state.tally)
        tally, before = self.state.tally, (self.state.tally.reading, self.state.tally.building)
        tally.reading, tally.building = (
            [self.state.ids[job] for job in islice(jobs, _MOST_READING)]
            for jobs in (self._checking.reading, self._checking.building)
        )
        is_news = before != (tally.reading, tally.building)
        if is_news or self._now >= self._saved + _SAVE_EVERY:
            self.save()
        elif self.state.committed > max(self._saved, self._now - _TICK):
            self._journal.put_tally(tally)  # Commits are frequent, so it goes with the next one.
        elif self._journal.is_behind:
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

    def _check(self, order: orders.CheckReuse) -> None:
        job, spec = order.job, self._specs[order.job]
        if spec.refusal:
            self._checking.fail(job, spec.refusal)
        elif not spec.expand:
            self._checking.check(job)
        elif self.machine.nodes[job].phase is Phase.CHECKING:
            if not self._remaking.remakes(job, spec.sheets):
                self._expand(job, spec.expand)

    def _expand(self, job: int, expand: Callable[[], Sequence[JobSpec]]) -> None:
        try:
            # After a refusal the graph holds jobs that cannot run, so nothing may build on it.
            if self.fault:
                raise InvalidInput("other jobs that came up during the run were refused")
            self.add(expand())
        except InvalidInput as error:
            self.fault = self.fault or error
            self._checking.fail(job, str(error))
        else:
            self.machine.decided(job, Decision.REUSE)

    def _settled(self, order: orders.Settled) -> None:
        job, state = order.job, order.state
        report = self._reports[job]
        if report.attempts and self.plan.buckets:
            self._downloads.settled(job)
        if self._cleanup:
            self._cleanup.settled(job)
        if state is not State.SUCCEEDED:
            if self.state.checks.pop(job, None):
                self._checker.late.release(job)
            if state is State.REUSED and self._specs[job].expand:
                self.state.withdraw(job)
                return
            report.tolerated = self.machine.nodes[job].tolerated
            if state is State.SKIPPED:
                report.why = self._why_skipped(job)
            if state is not State.FAILED:
                report.failure = report.exit_code = None
            self.state.move(job, state)
        elif report.state is not state:
            self.state.move(job, state)  # It was reopened, and what it made is still right.
        if self._specs[job].log:
            from .publish.log_files import LogFiles

            self._log_files = self._log_files or LogFiles(
                self.state, self._publisher, self._loop, self._observer
            )
            self._log_files.settled(job)
        self._observer.settled(job, report)

    def _reopened(self, order: orders.Reopened) -> None:
        self._remaking.reopened(order.job)
        # A job that was to hash for others may now wait for one of them.
        self._loop.post(self._checker.late.release)

    def _why_skipped(self, job: int) -> str:
        nodes = self.machine.nodes
        failed = [p for p in self.plan.graph.parents[job] if nodes[p].state not in DONE]
        parent = min(failed, key=lambda parent: nodes[parent].tolerated)
        state = nodes[parent].state
        return (
            f'"{self._specs[parent].name}" {"failed" if state is State.FAILED else f"was {state}"}'
        )
