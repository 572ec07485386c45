"""The one loop of a run: it carries out the machine's instructions, and tells it what happened."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from batchyard.backends.base import Context, Submission
from batchyard.core import instructions as orders
from batchyard.core.errors import BatchyardError, InvalidInput, explained
from batchyard.core.machine import Attempt, Machine, Node, Phase, Verdict
from batchyard.core.report import Failure
from batchyard.core.spec import JobSpec, files_of
from batchyard.core.states import DONE, State
from batchyard.core.units import counted
from batchyard.journal.rows import OpenAttempt, Request
from batchyard.journal.writer import Journal
from batchyard.runtime import FORMAT, files
from batchyard.runtime.loop import Loop
from batchyard.runtime.staging import Slow
from batchyard.storage.publishing import NotWhole, Publisher

from .attempts import AttemptWriter
from .chores import Chores
from .destinations import Destination
from .judge import Plan
from .ledger import Ledger, Live, failure_of
from .observer import Observer, RunSettings
from .planning import Planning
from .results import store_blob

if TYPE_CHECKING:
    from batchyard.runtime.formats import Outcome, Start, Status, Wait

_TICK = 0.1
_SAVE_EVERY = 30.0
_FORCED_WAIT = 2.0
_SHUTDOWN_CODES = (129, 137, 143)
"""HUP, KILL and TERM. With no driver to see it, that was the machine going down, not the job."""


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
        self.machine = Machine(planning.graph, journal.token, settings.fail_fast)
        self.expects_more = False
        """Keeps the loop going while there is nothing to do."""
        self.fault: BatchyardError | None = None
        """To be raised at the end: what was wrong with the workdir, or with jobs that came up."""
        self._journal, self._loop, self._observer = journal, loop, observer
        self._specs, self._reports = planning.graph.jobs, planning.reports
        self._earlier, self._admission = settings.earlier, planning.admission
        self._writer = AttemptWriter(layout, planning.reports)
        self._publisher = Publisher(layout.absolute, planning.contents, self._tell_of_move)
        self._chores = Chores(loop, self._resume)
        self._plans: dict[int, tuple[Plan, float]] = {}
        self._live: dict[str, Live] = {}
        self._stored_blobs: set[str] = set()
        self._submissions: dict[Destination, list[Submission]] = {}
        self._cancellations: dict[Destination, list[str]] = {}
        self._now = self._ticked = self._saved = time.monotonic()
        self._give_up_at: float | None = None
        self._handlers: dict[type, Callable[[Any], None]] = {
            orders.Judge: lambda order: self._judge(order.job),
            orders.Submit: self._submit,
            orders.Cancel: self._cancel,
            orders.Publish: self._publish,
            orders.Close: self._close,
            orders.Settled: self._settled,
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
                found.setdefault(self._inherit(job, nodes[job], left), []).append(left.key)
        for destination, keys in found.items():
            destination.backend.find(keys)
        for destination in planning.destinations:
            self.machine.set_target(destination.name, destination.capacity)
            self._journal.put_target(destination.name, destination.target)
        self.machine.add(nodes)

    def forget(self, job: int, stand_in: JobSpec) -> None:
        """Free the memory of a settled job that no other will ever need."""
        self._specs[job] = stand_in
        del self._reports[job], self.machine.nodes[job], self.ledger.ids[job]

    def _inherit(self, job: int, node: Node, left: OpenAttempt) -> Destination:
        destination = self.planning.destinations.of(self._journal.target_of(left))
        request = left.request
        node.attempt = Attempt(left.key, destination.name, request.demand, request.devices)
        self._live[left.key] = Live(job, left.id, destination, request, inherited=True)
        return destination

    def interrupt(self) -> None:
        """Cancel the run. A second call does not wait for jobs to end gracefully."""
        if not self.machine.cancelled:
            self.machine.cancel()
            if self._admission.buckets:
                self._admission.buckets.stop()
            if self._live:
                self._observer.tell(
                    f"cancelling {counted(len(self._live), 'job')}; Ctrl-C again kills at once"
                )
        elif self._give_up_at is None:
            self._give_up_at = time.monotonic() + _FORCED_WAIT
            for destination in self.planning.destinations:
                keys = [key for key, live in self._live.items() if live.destination is destination]
                destination.backend.cancel(keys, force=True)

    def run(self) -> None:
        """Until every job has settled. After an exception, attempts go on for the next driver."""
        open_keys = None
        try:
            self._observer.began(self.ledger.tally)
            if others := len(self.planning.left):
                self._observer.tell(
                    f"an earlier run left {counted(others, 'attempt')} of jobs that are not in "
                    "this one; `batchyard cancel` ends any that still run"
                )
            while self._step():
                self._wait()
            self._journal.put_tally(self.ledger.tally, ended=True)
            self.ledger.commit()
            open_keys = [attempt.key for attempt in self._journal.open_attempts()]
        finally:
            for destination in self.planning.destinations:
                destination.backend.close(open_keys)
            if self._admission.buckets:
                self._admission.buckets.close(is_idle=open_keys == [])

    def _step(self) -> bool:
        machine, handlers = self.machine, self._handlers
        self._now = time.monotonic()
        while instructions := machine.instructions(self._now):
            for count, instruction in enumerate(instructions, 1):
                handlers[type(instruction)](instruction)
                if not count % 2000:
                    self._loop.turn(0)
                    self._observer.progress(self.ledger.tally)
        if self._submissions:
            self.ledger.commit()
            while self._submissions:
                destination, submissions = self._submissions.popitem()
                destination.backend.submit(submissions)
        while self._cancellations:
            destination, keys = self._cancellations.popitem()
            destination.backend.cancel(keys, force=self._give_up_at is not None)
        if self._give_up_at and self._now > self._give_up_at:
            return False
        return bool(machine.unsettled or (self.expects_more and not machine.cancelled))

    def _wait(self) -> None:
        if self._now >= self._ticked + _TICK:
            self._tick()
        due = self.machine.next_due()
        self._loop.turn(_TICK if due is None else min(_TICK, due - self._now))
        for destination in self.planning.destinations:
            for report in destination.backend.poll():
                self._hear(report)

    def save(self) -> None:
        """Bring the journal up to date for those who look on."""
        self._saved = self._now
        self._journal.put_tally(self.ledger.tally)
        self.ledger.commit()

    def _tick(self) -> None:
        self._ticked = self._now
        if self._admission.buckets:
            self.ledger.tally.transfers = self._admission.buckets.progress(self._live)
        self._observer.progress(self.ledger.tally)
        if self._journal.is_behind or self._now >= self._saved + _SAVE_EVERY:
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

    def _tell_of_move(self, message: str) -> None:
        self._loop.post(partial(self._observer.tell, message, "moved aside"))

    # Judging

    def _judge(self, job: int) -> None:
        spec, node = self._specs[job], self.machine.nodes[job]
        if node.phase is not Phase.JUDGING:
            return
        if spec.expand:
            self._expand(job, spec.expand)
            return
        live = self._live[node.attempt.key] if node.attempt and not node.attempt.given_up else None
        planning = self.planning
        try:
            inherited = live.request.fingerprint if live else ""
            plan = planning.judge.judge(
                job, planning.record_of(spec.name), node.troubled, inherited
            )
            if spec.call and plan.verdict in (Verdict.RUN, Verdict.REPEAT):
                if self._store_blobs(job, spec):
                    return
        except Slow as slow:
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
            report.exit_code = report.failure = None
        elif plan.verdict is Verdict.FAIL:
            report.failure = plan.failure
            if (earlier := self._earlier.get(job)) and earlier.failure is plan.failure:
                report.exit_code, report.key = earlier.exit_code, earlier.key
        elif plan.verdict is Verdict.ADOPT and live:
            live.plan, report.why = plan, live.request.why
            report.attempts += 1
        else:
            report.why = report.why or plan.why
            plan.record = None
            self._plans[job] = (plan, self._now)
            self.planning.destinations[self.machine.nodes[job].target].backend.warm_up()
        self.machine.judged(job, plan.verdict)

    def _store_blobs(self, job: int, spec: JobSpec) -> bool:
        """Put what the call needs in the workdir. Returns whether the job must wait for that."""
        assert spec.call
        function, slow = spec.call.function, {}
        self._journal.put_function(function.digest, function.parts)
        for blob in (function.blob, *function.shared, *spec.call.shared):
            if blob.key in self._stored_blobs:
                continue

            def store(blob: Any = blob) -> None:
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
            self._judge(job)
        else:
            self._follow(job, Plan(Verdict.FAIL, failure=Failure("setup", explained(error))), None)

    def _expand(self, job: int, expand: Callable[[], Sequence[JobSpec]]) -> None:
        try:
            # After a refusal the graph holds jobs that cannot run, so nothing may build on it.
            if self.fault:
                raise InvalidInput("other jobs that came up during the run were refused")
            self.add(expand())
        except InvalidInput as error:
            self.fault = self.fault or error
            self._follow(job, Plan(Verdict.FAIL, failure=Failure("setup", str(error))), None)
        else:
            self.machine.judged(job, Verdict.REUSE)

    # Attempts

    def _submit(self, order: orders.Submit) -> None:
        job, key = order.job, order.key
        spec, report = self._specs[job], self._reports[job]
        plan, judged = self._plans.pop(job)
        destination = self.planning.destinations[self.machine.nodes[job].target]
        request = Request(plan.digest, destination.name, order.demand, order.devices, report.why)
        number = self._journal.open_attempt(self.ledger.ids[job], key, request)
        self._live[key] = Live(job, number, destination, request, plan)
        report.attempts += 1
        # Not written: the open attempt says as much.
        self.ledger.move(job, State.QUEUED, write=False)
        buckets = self._admission.buckets
        if not self._observer.may_submit(job):
            self._end(key, "withdrawn")
        elif plan.seen and self._now > judged + 1 and self._is_out_of_date(plan):
            self._end(key, "unstarted")
        elif buckets and (copied := buckets.copied(spec, plan, key)):
            self.ledger.commit()
            self._hear(copied)
        else:
            try:
                attempt = self._writer.write(order, spec, plan)
            except ValueError as error:
                self._end(key, "setup", str(error))
                return
            if destination.provisioners and spec.options in destination.provisioners:
                destination.provisioners[spec.options].provide(attempt, spec)
            if spec.options.checkpoint:
                self._drop_checkpoints(spec, keep=request.fingerprint)
            if buckets:
                buckets.stage(attempt, spec, destination)
            submission = Submission(attempt, destination.settings_for(spec.options), spec.options)
            self._submissions.setdefault(destination, []).append(submission)

    def _is_out_of_date(self, plan: Plan) -> bool:
        """Whether an input has changed while the job waited for room."""
        contents = self.planning.contents
        stale = [path for path, seen in plan.seen.items() if contents.has_changed(path, seen)]
        for path in stale:
            contents.forget(path)
        return bool(stale)

    def _drop_checkpoints(self, spec: JobSpec, keep: str = "") -> None:
        folder = self._layout.checkpoints(spec.name)
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            if name != keep:
                self._loop.offload(partial(files.remove, f"{folder}/{name}"), lambda _: None)

    def _end(self, key: str, status: "Status", message: str = "") -> None:
        self._hear({"format": FORMAT, "key": key, "status": status, "message": message})

    def _cancel(self, order: orders.Cancel) -> None:
        if live := self._live.get(order.key):
            self._cancellations.setdefault(live.destination, []).append(order.key)

    def _hear(self, news: "Start | Wait | Outcome") -> None:
        live = self._live.get(news["key"])
        if live is None or live.outcome:
            return
        report = self._reports[live.job]
        report.waits = ""
        if "status" not in news:
            if "moved" in news and self._admission.buckets:
                self._admission.buckets.heard(news)  # type: ignore[arg-type]
            if "reason" in news:
                report.waits = news["reason"]  # type: ignore[typeddict-item]
                self.ledger.move(live.job, State.QUEUED)
                return
            report.key = news["key"]
            self.ledger.move(live.job, State.RUNNING)
            return
        outcome: Outcome = news  # type: ignore[assignment]
        live.outcome = outcome
        if live.inherited and outcome["status"] == "exit":
            if outcome.get("exit_code") in _SHUTDOWN_CODES:
                outcome["status"] = "lost"
        self.machine.ended(
            live.job,
            outcome["key"],
            outcome["status"],
            outcome.get("seconds", 1.0),
            outcome.get("peak_memory", 0),
        )

    def _close(self, order: orders.Close) -> None:
        live = self._live.pop(order.key)
        outcome, report = live.outcome, self._reports[order.job]
        assert outcome
        status: str = outcome["status"]
        self.ledger.move(order.job, State.WAITING)
        if status == "ok" and self.machine.cancelled:
            return  # Finished work stays open, for the next run to collect.
        self._journal.close_attempt(live.id, "cancelled" if status == "ok" else status, outcome)
        if live.plan is None:
            return
        if status in ("unstarted", "withdrawn"):
            report.attempts -= 1
            return
        if status == "void":
            for path in live.plan.seen:
                self.planning.contents.forget(path)
        report.key, report.exit_code = order.key, outcome.get("exit_code")
        report.logged = "logged" in outcome
        report.failure = failure_of(outcome, live.request.fingerprint)
        if self.machine.nodes[order.job].phase is not Phase.SETTLED:
            self._observer.tell(
                f'trying "{report.name}" again: {report.failure.message}', "retried"
            )

    def _publish(self, order: orders.Publish) -> None:
        live = self._live[order.key]
        assert live.outcome
        if buckets := self._admission.buckets:
            spec = self._specs[order.job]
            if steps := buckets.publication(spec, live, self._publisher, self._tell_of_move):
                self._journal.lock.check()
                self._loop.offload(steps[0], partial(self._delivered, order, steps[1]))
                return
        if "outputs" in live.outcome:
            paths = [path for _, _, path in files_of(self._specs[order.job].outputs)]
            moves = list(zip(paths, live.outcome["outputs"], strict=True))
            self._journal.lock.check()
            try:
                if live.inherited:
                    raise Slow
                self._publisher.publish_quickly(moves)
            except Slow:
                work = partial(self._publisher.publish, moves, verify=live.inherited)
                self._loop.offload(work, partial(self._published, order))
                return
        self._published(order, None)

    def _delivered(
        self, order: orders.Publish, clear: Callable[[], None], error: OSError | None
    ) -> None:
        if error is None:
            self.ledger.commit()
            self._loop.offload(clear, lambda _: self._published(order, None))
        elif self.machine.cancelled:
            # Its outcome still says "ok", so the attempt stays open for the next run.
            self.machine.published(order.job, order.key, "lost")
        else:
            self._published(order, error)

    def _published(self, order: orders.Publish, error: OSError | None) -> None:
        job, key = order.job, order.key
        live, spec, report = self._live[key], self._specs[job], self._reports[job]
        assert live.outcome
        if isinstance(error, NotWhole):
            live.outcome["status"], live.outcome["message"] = "lost", str(error)
            self.machine.published(job, key, "lost")
            return
        del self._live[key]
        report.key, report.logged = key, "logged" in live.outcome
        if error:
            # The attempt stays open, so that the next run publishes it without running it again.
            message = (
                f"it ran well, but its outputs could not be published: {explained(error)}; "
                "they are kept, and the next run tries again"
            )
            report.failure = Failure("setup", message, fingerprint=live.request.fingerprint)
        else:
            self.ledger.succeed(live, spec)
            if spec.options.checkpoint:
                self._drop_checkpoints(spec)
        self.machine.published(job, key, "failed" if error else "ok")

    def _settled(self, order: orders.Settled) -> None:
        job, state = order.job, order.state
        report = self._reports[job]
        if self._admission.buckets and report.attempts:
            if drop := self._admission.buckets.dropping(job, self._reports):
                self._loop.offload(drop, lambda _: None)
        if state is not State.SUCCEEDED:
            self._plans.pop(job, None)
            if state is State.REUSED and self._specs[job].expand:
                self.ledger.withdraw(job)
                return
            report.tolerated = self.machine.nodes[job].tolerated
            if state is State.SKIPPED:
                report.why = self._why_skipped(job)
            if state is not State.FAILED:
                report.failure = report.exit_code = None
            self.ledger.move(job, state)
        self._observer.settled(job, report)

    def _why_skipped(self, job: int) -> str:
        nodes = self.machine.nodes
        failed = [p for p in self.planning.graph.parents[job] if nodes[p].state not in DONE]
        parent = min(failed, key=lambda parent: nodes[parent].tolerated)
        state = nodes[parent].state
        return (
            f'"{self._specs[parent].name}" {"failed" if state is State.FAILED else f"was {state}"}'
        )
