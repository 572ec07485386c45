"""Answers `Judge`: asks the judge, waits for slow work, and keeps the plan for what must run."""

import time
from typing import TYPE_CHECKING, Any

from batchyard.core.call import Blob
from batchyard.core.errors import explained
from batchyard.core.machine import Phase, Verdict
from batchyard.core.report import Failure
from batchyard.core.spec import JobSpec
from batchyard.runtime.base import files
from batchyard.runtime.base.errors import WouldBlock

from ..plan.versions import has_own_packages
from ..results import store_blob
from ..stage import Stage
from ..state import Live
from .checker import Plan
from .single_flight import Chores

if TYPE_CHECKING:
    from ..temps.remaking import Revival


class Judging(Stage):
    def __init__(self, *shared: Any) -> None:
        super().__init__(*shared)
        self._chores = Chores(self._loop, self._resume)
        self.reading = self._chores.waiting
        """The jobs that wait for slow work."""
        self._stored_blobs: set[str] = set()
        self._told_changes: set[str] = set()
        self._shared = shared
        self.revival: Revival | None = None
        """None until a `Temp` is removed, or found to be."""

    def use_revival(self) -> "Revival":
        if self.revival is None:
            from ..temps.remaking import Revival

            self.revival = Revival(*self._shared)
        return self.revival

    def judge(self, job: int) -> None:
        spec, node = self._specs[job], self._machine.nodes[job]
        if node.phase is not Phase.JUDGING:
            return
        live = self._live[node.attempt.key] if node.attempt and not node.attempt.given_up else None
        planning = self._planning
        if self.revival and self.revival.puts_off(job, self.judge):
            return
        try:
            inherited = live.request.fingerprint if live else ""
            plan = planning.judge.judge(
                job, planning.record_of(spec.name), node.troubled, inherited
            )
            is_removed = planning.judge.removed or (plan.record and plan.record.removed)
            if is_removed and self.use_revival().intervenes(job, plan):
                return
            if spec.call and plan.verdict in (Verdict.RUN, Verdict.REPEAT):
                if self._store_blobs(job, spec):
                    return
        except WouldBlock as slow:
            self._chores.wait_for(job, planning.studies(job, slow.args))
            return
        except OSError as error:
            self._resume(job, error)
            return
        self._follow(job, plan, live)

    def _follow(self, job: int, plan: Plan, live: Live | None) -> None:
        report = self._reports[job]
        if plan.verdict is Verdict.REUSE and plan.record:
            report.result, report.key = plan.record.result, plan.record.key
            report.exit_code, report.failure = 0 if report.attempts else None, None
            if plan.record.packages and not report.attempts:
                self._compare_packages(job, plan.record.packages)
        elif plan.verdict is Verdict.FAIL:
            report.failure = plan.failure
            if (earlier := self._planning.earlier.get(job)) and earlier.failure is plan.failure:
                report.exit_code, report.key = earlier.exit_code, earlier.key
        elif plan.verdict is Verdict.ADOPT and live:
            report.attempts += live.plan is None
            live.plan, report.why = plan, live.request.why
        else:
            report.why = report.why or plan.why
            plan.record = None
            self._plans[job] = (plan, time.monotonic())
            self._planning.destinations[self._machine.nodes[job].target].backend.warm_up()
        self._machine.judged(job, plan.verdict)

    def _compare_packages(self, job: int, imported: dict[str, str]) -> None:
        """A reused job's report names those that have changed, and the run says so once."""
        options, admission = self._specs[job].options, self._planning.admission
        abilities = admission.placements[options][0].backend.abilities
        if options.setup or has_own_packages(options, abilities):
            return
        changes = admission.versions.changes(imported)
        self._reports[job].why = ", ".join(changes)
        if news := [change for change in changes if change not in self._told_changes]:
            self._told_changes.update(news)
            self._observer.tell(
                f'warning: jobs such as "{self._specs[job].name}" are reused although '
                f"{', '.join(news)}; to rerun them, name the package in the option track",
                "warning",
            )

    def _store_blobs(self, job: int, spec: JobSpec) -> bool:
        """Put what the call needs in the workdir. Returns whether the job must wait for that."""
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
            self._chores.wait_for(job, slow)
        return bool(slow)

    def _resume(self, job: int, error: OSError | None) -> None:
        if error is None:
            self.judge(job)
        else:
            self.fail(job, explained(error))

    def fail(self, job: int, message: str) -> None:
        self._follow(job, Plan(Verdict.FAIL, failure=Failure("setup", message)), None)
