"""Answers `CheckReuse`: runs the check, waits for the files it needs, and acts on its decision."""

import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from batchyard.core.call import Blob
from batchyard.core.errors import explained
from batchyard.core.nodes import Decision, Phase
from batchyard.core.report import Failure, Report, Via
from batchyard.core.spec import JobSpec
from batchyard.journal.rows import Origin, Record
from batchyard.runtime.base import files
from batchyard.runtime.base.errors import WouldBlock
from batchyard.runtime.base.loop import Loop, ThreadPool

from .. import origins
from ..observer import Observer
from ..plan.plan import Plan
from ..plan.versions import has_own_packages
from ..results import store_blob
from ..state import Check, LiveAttempt, RunState
from ..temps.remaking import Remaking
from .checker import ReuseChecker
from .directories import Directories
from .renames import move_temps
from .single_flight import SingleFlight

if TYPE_CHECKING:
    from ..storing.exchange import Exchange


class Checking:
    """Connects the `ReuseChecker` to a real run: to its threads, its reports and its machine."""

    def __init__(
        self,
        state: RunState,
        plan: Plan,
        checker: ReuseChecker,
        remaking: Remaking,
        directories: Directories,
        earlier: Mapping[int, Report],
        loop: Loop,
        observer: Observer,
    ) -> None:
        self._state = state
        self._plan, self._checker, self._remaking = plan, checker, remaking
        self._earlier, self._observer, self._directories = earlier, observer, directories
        self._journal, self._layout, self._machine = state.journal, state.layout, state.machine
        self._specs, self._reports = state.specs, state.reports
        self._live, self._checks = state.live, state.checks
        self._tasks = SingleFlight(loop, self._resume)
        self.reading = self._tasks.waiting
        """The jobs that wait for files to be hashed, listed or stored."""
        self._builds = SingleFlight(loop, self._resume, ThreadPool(3))
        self.building = self._builds.waiting
        """The jobs that wait for their software."""
        self.exchange: Exchange | None = None
        """None until a job has `store=True`."""
        self._stored_blobs: set[str] = set()
        self._shown_changes: set[str] = set()

    def build_ahead(self, jobs: Iterable[int]) -> None:
        """Start to build the software of jobs that have never succeeded, while their parents run."""
        if software := self._plan.software:
            for spec in map(self._specs.__getitem__, jobs):
                if not (spec.expand or self._plan.record_of(spec.name) or software.to_lock(spec)):
                    self._builds.start(software.to_build(spec))

    def check(self, job: int) -> None:
        spec, node = self._specs[job], self._machine.nodes[job]
        if node.phase is not Phase.CHECKING:
            return
        live = self._live[node.attempt.key] if node.attempt and not node.attempt.given_up else None
        if self.exchange and self.exchange.is_restoring(job):
            return  # It is checked when that is over.
        if self._remaking.postpones(job, self.check) or self._directories.postpones(
            job, self.check
        ):
            return
        software = self._plan.software
        if software and (work := software.to_lock(spec)):
            self._builds.wait_for(job, work)
            return
        inherited = live.request if live and live.request.fingerprint else None
        try:
            stored = self._plan.record_of(spec.name)
            exchange = self.exchange if spec.options.store and not node.parent_failed else None
            check = exchange.restored(job) if exchange else None
            check = check or self._checker.check(job, stored, node.parent_failed, inherited)
            if exchange and (task := exchange.task_for(job, check)):
                self._tasks.wait_for(job, {f"store://{job}": task})
                return
            self._checker.require_inputs(check)
            if check.old_name:
                move_temps(spec, check.old_name, self._layout, self._plan.contents)
            if self._remaking.holds_back(job, check):
                return
            if check.decision in (Decision.RUN, Decision.REPEAT):
                if software and (work := software.to_build(spec)):
                    self._builds.wait_for(job, work)
                    return
                if spec.call and self._store_blobs(job, spec):
                    return
        except WouldBlock as blocked:
            self._await_files(job, blocked.args, may_submit=not inherited)
            return
        except OSError as error:
            self._resume(job, error)
            return
        self._follow(job, check, live)

    def _await_files(self, job: int, paths: Sequence[str], may_submit: bool) -> None:
        """The driver reads them, or on a cluster an attempt that does nothing else."""
        late = self._checker.late
        far = set(late.for_target(self._specs[job], paths) if may_submit else ())
        if near := [path for path in paths if path not in far]:
            self._tasks.wait_for(job, self._plan.studies(job, near))
        elif wanted := late.carry(job, paths, partial(self.check, job)):
            self._checks[job] = (Check(Decision.REPEAT, seen=wanted), time.monotonic())
            self._machine.decided(job, Decision.REPEAT)

    def _follow(self, job: int, check: Check, live: LiveAttempt | None) -> None:
        report = self._reports[job]
        if check.decision is Decision.REUSE and check.record:
            report.result, report.key = check.record.result, check.record.key
            report.seconds = check.record.seconds
            report.exit_code, report.failure = 0 if report.attempts else None, None
            self._keep(job, check, check.record)
            if check.record.packages and not report.attempts:
                self._compare_packages(job, check.record.packages)
        elif check.decision is Decision.FAIL:
            report.failure = check.failure
            if (earlier := self._earlier.get(job)) and earlier.failure is check.failure:
                report.exit_code, report.key = earlier.exit_code, earlier.key
        elif check.decision is Decision.ADOPT and live:
            report.attempts += live.check is None
            live.check, report.why = check, live.request.why
        else:
            report.why = report.why or check.why
            check.record, report.via, report.is_accepted = None, "", False
            self._checks[job] = (check, time.monotonic())
            self._plan.destinations[self._machine.nodes[job].target].backend.warm_up()
        self._machine.decided(job, check.decision)

    def _keep(self, job: int, check: Check, record: Record) -> None:
        """Write a reused job's record, unless the journal has it as it is."""
        report, origin = self._reports[job], check.origin
        report.origin, report.is_accepted = record.origin, record.accepted
        report.via = report.via or check.via
        if check.old_name:
            self._journal.hand_over(
                self._plan.stored.hand_over(check.old_name), self._state.ids[job]
            )
        if check.via in (Via.ACCEPTED, Via.ASSUMED):
            origin = origins.of_acceptance(check.via)
        elif not (origin or record.origin):
            origin = Origin(key=record.key, seconds=record.seconds)
        if origin or check.via:
            self._state.put_record(job, record, check, origin)
            self._journal.put_job(self._state.ids[job], self._specs[job].group, report)

    def _compare_packages(self, job: int, imported: dict[str, str]) -> None:
        """Note in a reused job's report which of its packages have changed, and warn once."""
        options = self._specs[job].options
        abilities = self._plan.placements[options][0].backend.abilities
        if options.setup or has_own_packages(options, abilities):
            return
        changes = self._plan.versions.changes(imported)
        self._reports[job].why = ", ".join(changes)
        if news := [change for change in changes if change not in self._shown_changes]:
            self._shown_changes.update(news)
            self._observer.tell(
                f'warning: jobs such as "{self._specs[job].name}" are reused although '
                f"{', '.join(news)}; to rerun them, name the package in the option track",
                "warning",
            )

    def _store_blobs(self, job: int, spec: JobSpec) -> bool:
        """Store a call's blobs in the workdir. Returns whether the job must wait for that."""
        assert spec.call
        function, slow = spec.call.function, {}
        self._journal.put_function(function.digest, function.parts)
        for blob in (function.blob, *function.shared, *spec.call.shared):
            if blob.key in self._stored_blobs:
                continue

            def store(blob: Blob = blob) -> None:
                store_blob(self._layout, blob)
                self._stored_blobs.add(blob.key)

            if len(blob.data) > files.SMALL:
                slow[f"blob:{blob.key}"] = store
            else:
                store()
        if slow:
            self._tasks.wait_for(job, slow)
        return bool(slow)

    def _resume(self, job: int, error: OSError | None) -> None:
        if error is None:
            self.check(job)
        else:
            self.fail(job, explained(error))

    def fail(self, job: int, message: str) -> None:
        self._follow(job, Check(Decision.FAIL, failure=Failure("setup", message)), None)
