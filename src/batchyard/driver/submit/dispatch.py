"""Answers `Submit`, `Cancel` and `Close`, and passes the back ends' reports to the machine."""

import contextlib
import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from batchyard.backends.base import Submission
from batchyard.core import instructions as orders
from batchyard.core import log
from batchyard.core.nodes import Attempt, JobNode, Phase
from batchyard.core.options import Options
from batchyard.core.spec import COPY, JobSpec
from batchyard.core.states import State
from batchyard.journal.rows import OpenAttempt, Request
from batchyard.journal.sharing import user_name
from batchyard.runtime import protocol
from batchyard.runtime.attempt import folders
from batchyard.runtime.base.loop import Loop
from batchyard.storage.contents import Seen

from ..folders import drop_checkpoints, keep_outputs
from ..observer import Observer
from ..plan.destinations import Destination
from ..plan.plan import Plan
from ..results import unloadable
from ..reuse.checker import ReuseChecker
from ..reuse.directories import Directories
from ..state import Check, LiveAttempt, RunState, failure_of
from .attempts import AttemptWriter

if TYPE_CHECKING:
    from logging import Logger

    from batchyard.runtime.protocol.records import Attempt as AttemptSpec
    from batchyard.runtime.protocol.records import Outcome, Start, Status, Wait

_FAILURES = ("exit", "timeout", "memory", "missing-output", "setup", "void")
_SHUTDOWN_CODES = (129, 137, 143)
"""HUP, KILL and TERM. In an inherited attempt they mean a shutdown, not the job's own failure."""

_UPGRADED = ("No module named 'batchyard.runtime", "' from 'batchyard.runtime")
_LOGGED = ("status", "exit_code", "message", "reason", "started", "pid", "moved", "seconds")
"""The fields of a report that the log shows. The others hold the job's own data."""


def _is_not_its_fault(outcome: "Outcome") -> bool:
    """Whether an inherited attempt failed by a shutdown, or as batchyard was upgraded under it."""
    if outcome["status"] == "exit" and outcome.get("exit_code") in _SHUTDOWN_CODES:
        return True
    words = outcome.get("stderr", "") + outcome.get("message", "")
    return outcome["status"] in ("exit", "setup") and any(sign in words for sign in _UPGRADED)


def _log_news(logger: "Logger", news: "Mapping[str, Any]") -> None:
    for step in news.get("steps", ()):
        logger.debug("%s, on its machine: %s", news["key"], step)
    logger.debug("%s reports %s", news["key"], {k: news[k] for k in _LOGGED if k in news})


class Dispatch:
    """Opens and closes attempts in the journal, and hands them to their back ends in bulk."""

    def __init__(
        self,
        state: RunState,
        plan: Plan,
        checker: ReuseChecker,
        directories: Directories,
        loop: Loop,
        observer: Observer,
    ) -> None:
        self._state, self._plan, self._alterations = state, plan, checker.alterations
        self._late, self._directories = checker.late, directories
        self._loop, self._observer, self._layout = loop, observer, state.layout
        self._journal, self._machine = state.journal, state.machine
        self._specs, self._reports, self._live = state.specs, state.reports, state.live
        self._writer = AttemptWriter(self._layout, self._reports)
        self._submissions: dict[Destination, list[Submission]] = {}
        self._cancellations: dict[Destination, list[str]] = {}
        self._began = time.time()
        self._log = log.logger("attempts")
        self._voided: dict[int, str] = {}
        """The jobs whose input changed under an attempt, with the message to show on the retry."""

    def flush(self, force: bool) -> None:
        """Hand the back ends all that `submit` and `cancel` have gathered."""
        if self._submissions:
            self._state.commit()
            while self._submissions:
                destination, submissions = self._submissions.popitem()
                destination.backend.submit(submissions)
        while self._cancellations:
            destination, keys = self._cancellations.popitem()
            destination.backend.cancel(keys, force)

    def inherit(self, job: int, node: JobNode, left: OpenAttempt) -> Destination:
        """Take over an attempt that an earlier driver left open."""
        destination = self._plan.destinations.of(self._journal.target_of(left))
        request = left.request
        node.attempt = Attempt(left.key, destination.name, request.demand, request.devices)
        self._live[left.key] = LiveAttempt(job, left.id, destination, request, inherited=True)
        self._live[left.key].is_foreign = not self._layout.may_cancel(left.key)
        self._directories.hold(self._live[left.key])
        return destination

    def submit(self, order: orders.Submit) -> None:
        job, key = order.job, order.key
        spec, report = self._specs[job], self._reports[job]
        check, checked = self._state.checks.pop(job)
        node = self._machine.nodes[job]
        destination = self._plan.destinations[node.target]
        request = Request(
            check.digest, destination.name, order.demand, order.devices, report.why, check.causes
        )
        wanted = self._late.wanted(spec, check, destination)
        if wanted:
            request.late = list(wanted)
        if check.seen and check.fingerprint and destination.backend.abilities.shares_files:
            request.directories = self._directories.of(spec, check)
        number = self._journal.open_attempt(self._state.ids[job], key, request)
        live = LiveAttempt(job, number, destination, request, check, retry=order.retry)
        self._live[key] = live
        if request.directories:
            self._directories.hold(live)
        report.attempts += 1
        if self._voided.get(job) and check.fingerprint:
            self._observer.tell(self._voided[job], "retried")
            self._voided[job] = ""
        # The state needs no write of its own, as the open attempt implies it.
        self._state.move(job, State.QUEUED, write=False)
        if not self._observer.may_submit(job):
            self._end(key, "withdrawn")
        elif check.seen and self._is_out_of_date(job, check, checked):
            self._end(key, "unstarted")
        elif not check.fingerprint:
            attempt = self._writer.write_hashing(order, spec)
            options = Options(time=self._late.time_for(spec.options, wanted))
            self._gather(live, attempt, wanted, options)
        elif spec.script is COPY and (copied := self._copy_outcome(spec, check, key)):
            self._state.commit()
            self.receive(copied)
        else:
            try:
                attempt = self._write(order, check, destination)
            except ValueError as error:
                self._end(key, "setup", str(error))
                return
            if spec.options.checkpoint:
                drop_checkpoints(self._layout, self._loop, spec.name, keep=request.fingerprint)
            self._gather(live, attempt, wanted, spec.options.for_retry(order.retry))

    def _gather(
        self, live: LiveAttempt, attempt: "AttemptSpec", late: Mapping[str, Seen], options: Options
    ) -> None:
        if late:
            attempt["late"] = self._late.orders(late)
        # A retry checks its directories itself, as only their contents can then decide.
        if live.request.directories and "after_void" not in attempt:
            attempt["walked"] = list(map(self._layout.absolute, live.request.directories))
        settings = live.destination.settings_for(self._specs[live.job].options)
        submission = Submission(attempt, settings, options, self._machine.nodes[live.job].priority)
        self._submissions.setdefault(live.destination, []).append(submission)

    def _write(self, order: orders.Submit, check: Check, destination: Destination) -> "AttemptSpec":
        spec = self._specs[order.job]
        attempt = self._writer.write(order, spec, check)
        if self._log:
            attempt["verbose"] = True
            self._log.debug('%s is for job "%s": %s', order.key, spec.name, check.why)
        if (call := spec.call) and not destination.backend.abilities.is_here:
            attempt["call"]["shared"] = [blob.key for blob in (*call.function.shared, *call.shared)]
        if order.job in self._voided:
            attempt["after_void"] = True
        if destination.provisioners and spec.options in destination.provisioners:
            destination.provisioners[spec.options].provide(attempt, spec)
            if software := self._plan.software:
                software.provide(attempt, spec)
        if buckets := self._plan.buckets:
            from .urls import add_staging

            add_staging(attempt, spec, destination, self._layout, buckets)
        return attempt

    def _copy_outcome(self, spec: JobSpec, check: Check, key: str) -> "Outcome | None":
        if not self._plan.buckets:
            return None
        from .urls import copy_outcome

        return copy_outcome(self._layout, spec, check, key)

    def _keep_spec(self, key: str, live: LiveAttempt, check: Check) -> None:
        """Rebuild and save a failed attempt's spec for `debug`, unless the runtime has saved it."""
        if not os.path.exists(f"{self._layout.attempt(key)}/{protocol.SPEC}"):
            order = orders.Submit(
                live.job, key, live.request.demand, live.request.devices, live.retry
            )
            with contextlib.suppress(OSError, ValueError):
                folders.keep_spec(self._write(order, check, live.destination))

    def _is_out_of_date(self, job: int, check: Check, checked: float) -> bool:
        """Whether an input has changed while the job waited for room."""
        if check.fingerprint and self._directories.is_in_doubt(job, check):
            return True
        if time.monotonic() < checked + 1:
            return False
        contents = self._plan.contents
        stale = [path for path, seen in check.seen.items() if contents.has_changed(path, seen)]
        for path in stale:
            contents.forget(path)
        return bool(stale)

    def _end(self, key: str, status: "Status", message: str = "") -> None:
        self.receive(protocol.outcome(key, status, message))

    def cancel(self, order: orders.Cancel) -> None:
        if (live := self._live.get(order.key)) and live.is_foreign:
            name, owner = self._specs[order.job].name, user_name(self._layout.owner_of(order.key))
            self._observer.tell(
                f'the attempt of "{name}" that {owner} started goes on, as only {owner} can cancel it',
                "foreign",
            )
        elif live:
            self._cancellations.setdefault(live.destination, []).append(order.key)

    def receive(self, news: "Start | Wait | Outcome") -> None:
        """Take in a back end's report that an attempt waits, has started or has ended."""
        if self._log:
            _log_news(self._log, news)
        live = self._live.get(news["key"])
        if live is None or live.outcome:
            return
        report = self._reports[live.job]
        report.waits = ""
        report.provider_id = news.get("provider_id", live.request.provider_id)
        if report.provider_id != live.request.provider_id:
            live.request.provider_id = report.provider_id
            self._journal.replace_request(live.id, live.request)
        if "reason" not in news and live.request.fingerprint:
            self._observer.heard(live.job, news)
        if "status" not in news:
            live.has_reported = True
            if "moved" in news:
                moved, size = news["moved"]  # type: ignore[typeddict-item]
                self._state.staging[news["key"]] = (moved, size) if moved < size else (0, 0)
            if "reason" in news:
                report.waits = news["reason"]  # type: ignore[typeddict-item]
                self._state.move(live.job, State.QUEUED)
                return
            report.key = news["key"]
            self._state.move(live.job, State.RUNNING)
            return
        outcome: Outcome = news  # type: ignore[assignment]
        live.outcome = outcome
        if live.request.late:
            self._late.learn(live, outcome)
        self._state.staging.pop(outcome["key"], None)
        spec, warnings = self._specs[live.job], outcome.get("warnings", [])
        if spec.options.track:
            versions = self._plan.versions
            warnings = [*warnings, *versions.surprises(spec.options, outcome.get("packages", {}))]
        if "unloadable" in outcome and spec.call and live.check:
            maker = self._reports[spec.call.needs[outcome["unloadable"]].job]
            outcome["message"] = unloadable(maker, outcome["message"].removeprefix("raised "))
        for warning in warnings:
            self._observer.tell(f'warning: job "{report.name}": {warning}', "warning")
        if live.inherited and "outputs" in outcome:
            rebased = self._layout.rebased
            outcome["outputs"] = [
                made and (rebased(made[0]), made[1]) for made in outcome["outputs"]
            ]
        if live.inherited and _is_not_its_fault(outcome):
            outcome["status"] = "lost"
        self._machine.ended(
            live.job,
            outcome["key"],
            # A failure from before this run uses none of its retries.
            "unstarted" if live.inherited and self._failed_earlier(live) else outcome["status"],
            outcome.get("seconds", 1.0),
            outcome.get("peak_memory", 0),
            outcome.get("exit_code"),
        )

    def _failed_earlier(self, live: LiveAttempt) -> bool:
        """Whether an inherited attempt had failed before this run began."""
        outcome = live.outcome
        if not outcome or outcome["status"] not in _FAILURES:
            return False
        if "started" in outcome and "seconds" in outcome:
            return outcome["started"] + outcome["seconds"] < self._began
        return not live.has_reported

    def close(self, order: orders.Close) -> None:
        live = self._live.pop(order.key)
        outcome, report = live.outcome, self._reports[order.job]
        assert outcome
        status: str = outcome["status"]
        self._state.move(order.job, State.WAITING)
        if status == "ok" and self._machine.cancelled:
            return  # Finished work stays open, for the next run to collect.
        if status == "ok" and "unchecked" in outcome and "private" in outcome:
            keep_outputs(self._layout, order.key, outcome["private"])
        self._state.close(live, "cancelled" if status == "ok" else status)
        if live.request.directories:
            self._directories.close(live, has_run=status not in ("unstarted", "withdrawn"))
        if not live.request.fingerprint:
            self._late.release(order.job)
        if live.check is None:
            return
        has_not_started = status in ("unstarted", "withdrawn")
        report.attempts -= has_not_started or not live.request.fingerprint
        if has_not_started:
            return
        if status not in ("ok", "cancelled") and self._journal.durable:
            self._keep_spec(order.key, live, live.check)
        if status == "void":
            # There is one retry, and only digests that are known before it can excuse a `touch`.
            self._late.distrust(live.check.seen)
            self._alterations.suspect_on_clusters(order.job, live.check.seen)
            for path in live.check.seen:
                for each in (path, *self._alterations.outputs_at(path)):
                    self._plan.contents.forget(each)
        report.key, report.exit_code = order.key, outcome.get("exit_code")
        report.logged = "logged" in outcome
        if live.request.late and live.request.fingerprint:
            self._late.resolve(live)
            if status == "lost":
                self._late.distrust(live.request.late)
        report.failure = failure_of(outcome, live.check.digest)
        if self._machine.nodes[order.job].phase is not Phase.SETTLED:
            cause = report.failure.message
            if cause.startswith("raised "):  # The rest can be a whole traceback.
                cause = cause.partition("\n")[0]
            message = f'trying "{report.name}" again: {cause}'
            if status == "void":
                # The message waits: if another job made the input, there will be no retry.
                self._voided[order.job] = message
            else:
                self._observer.tell(message, "retried")
