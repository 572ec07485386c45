"""Answers `Publish`: puts an attempt's outputs in place, and records its success."""

import contextlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from batchyard.core import instructions as orders
from batchyard.core.errors import BatchyardError, explained
from batchyard.core.report import Failure
from batchyard.core.spec import files_of
from batchyard.journal.layout import layouts_in
from batchyard.journal.lock import boot_id
from batchyard.journal.reader import JournalReader
from batchyard.journal.sharing import group_of
from batchyard.runtime.base.errors import WouldBlock
from batchyard.runtime.base.loop import Loop, ThreadPool
from batchyard.storage.moving import Mover, Partials
from batchyard.storage.publishing import Move, NotWhole, Publisher

from ..folders import drop_checkpoints
from ..observer import Observer
from ..plan.plan import Plan
from ..reuse.alterations import Alterations
from ..state import RunState
from ..temps.removed import RemovedTemps

if TYPE_CHECKING:
    from ..storing.exchange import Exchange

_OTHER_FILES = (
    "it ran again after a Temp was removed, and made other files than those that jobs were "
    "planned from; run the same command again"
)


class Publishing:
    """Publishes finished attempts: at once where renames will do, and otherwise on a thread."""

    def __init__(
        self,
        state: RunState,
        plan: Plan,
        alterations: Alterations,
        removed: RemovedTemps,
        has_other_files: Callable[[int], bool],
        loop: Loop,
        observer: Observer,
    ) -> None:
        self._state, self._plan, self._alterations = state, plan, alterations
        self._removed, self._reopened = removed, removed.reopened
        self._has_other_files = has_other_files
        self._loop, self._observer = loop, observer
        self._journal, self._machine, self._live = state.journal, state.machine, state.live
        self.exchange: Exchange | None = None
        layout = self._layout = state.layout
        mover = Mover(Partials(layout.partials), group_of(layout.state))
        self.publisher = Publisher(
            layout.absolute, plan.contents, mover, self._tell_of_move, self._warn_if_shared
        )

    def publish(self, order: orders.Publish) -> None:
        live, spec = self._live[order.key], self._state.specs[order.job]
        assert live.outcome
        if buckets := self._plan.buckets:
            from .urls import publishing_tasks

            layout, contents = self._layout, self._plan.contents
            if tasks := publishing_tasks(
                spec, live, layout, contents, buckets, self.publisher, self._tell_of_move
            ):
                self._journal.lock.check()
                done = partial(self._delivered, order, tasks[1], buckets.threads)
                self._loop.offload(tasks[0], done, threads=buckets.threads)
                return
        if "outputs" in live.outcome:
            outputs = zip(files_of(spec.outputs), live.outcome["outputs"], strict=True)
            # Another machine's writes were not at risk in this one's memory.
            is_here = live.destination.backend.abilities.is_here
            stamps = {} if is_here else live.outcome.get("stamps", {})
            moves = [
                Move(path, made, file.stem, stamps.get(made[0], "") if made else "")
                for (_, file, path), made in outputs
            ]
            self._journal.lock.check()
            # A reopened job's unchanged outputs stay in place, as others may be reading them.
            try:
                if live.inherited or order.job in self._reopened:
                    raise WouldBlock
                self.publisher.publish_quickly(moves)
            except WouldBlock:
                work = partial(self.publisher.publish, moves, verify=live.inherited)
                self._loop.offload(work, partial(self._published, order))
                return
        self._published(order, None)

    def _delivered(
        self,
        order: orders.Publish,
        clear: Callable[[], object],
        threads: ThreadPool,
        error: OSError | None,
    ) -> None:
        if error is None:
            self._state.commit()
            self._loop.offload(clear, lambda _: self._published(order, None), threads=threads)
        elif self._machine.cancelled:
            # Its outcome still says "ok", so the attempt stays open for the next run.
            self._machine.published(order.job, order.key, "lost")
        else:
            self._published(order, error)

    def _published(self, order: orders.Publish, error: OSError | None) -> None:
        job, key = order.job, order.key
        live, spec, report = self._live[key], self._state.specs[job], self._state.reports[job]
        assert live.outcome
        if isinstance(error, NotWhole):
            live.outcome["status"], live.outcome["message"] = "lost", str(error)
            self._machine.published(job, key, "lost")
            return
        if not error and self.exchange and (deposit := self.exchange.deposit(live)):
            # Before the record: after a crash the attempt is still open, and this is repeated.
            self._loop.offload(deposit, lambda _: self._published(order, None))
            return
        del self._live[key]
        report.key, report.logged = key, "logged" in live.outcome
        if error:
            # The attempt stays open, so that the next run publishes it without running it again.
            message = (
                f"it succeeded, but its outputs could not be published: {explained(error)}; "
                "they are kept, and the next run tries again"
            )
            assert live.check
            report.failure = Failure("setup", message, fingerprint=live.check.digest)
        else:
            record = self._state.succeed(live, spec)
            if record.outputs:
                self._alterations.expect(spec, record.outputs)
            if record.stand_ins:
                self._removed.note_stand_ins(spec, record)
            if spec.options.checkpoint:
                drop_checkpoints(self._layout, self._loop, spec.name)
            if job in self._reopened and self._has_other_files(job):
                # Its record stands, so the next run checks from what is there now.
                report.failure = Failure("setup", _OTHER_FILES)
        self._machine.published(job, key, "failed" if report.failure else "ok")

    def _tell_of_move(self, message: str) -> None:
        self._loop.post(partial(self._observer.tell, message, "moved aside"))

    @cached_property
    def _other_publishers(self) -> dict[str, str]:
        """For each path that another batch of the project has published, that batch's name."""
        found: dict[str, str] = {}
        for layout in layouts_in(self._layout.root):
            if layout.folder != self._layout.folder:
                with contextlib.suppress(BatchyardError), JournalReader(layout) as journal:
                    if run := journal.last_run():
                        known = journal.files(boot_id()).items()
                        found |= {path: run.batch for path, (_, _, made) in known if made}
        return found

    def _warn_if_shared(self, path: str) -> None:
        if other := self._other_publishers.get(path):
            self._loop.post(partial(self._warn_of_sharing, path, other))

    def _warn_of_sharing(self, path: str, other: str) -> None:
        if self._plan.graph.makers_of(path):  # A shared log makes no job run again.
            self._observer.tell(
                f'warning: batch "{other}" has published "{path}" too, so each of the two runs '
                "again after the other has changed it; give each its own path",
                "warning",
            )
