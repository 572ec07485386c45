"""Answers `Publish`: puts an attempt's outputs in place, and books its success."""

import contextlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from batchyard.core import instructions as orders
from batchyard.core.errors import BatchyardError, explained
from batchyard.core.report import Failure
from batchyard.core.spec import files_of
from batchyard.journal.layout import layouts_in
from batchyard.journal.lock import boot_id
from batchyard.journal.reader import JournalReader
from batchyard.journal.sharing import group_of
from batchyard.runtime.base.errors import WouldBlock
from batchyard.storage.moving import Mover, Partials
from batchyard.storage.publishing import Move, NotWhole, Publisher

from ..stage import Stage

_OTHER_FILES = (
    "it ran again after a Temp was removed, and made other files than those that jobs were "
    "planned from; run the same command again"
)


class Publication(Stage):
    def __init__(self, *shared: Any) -> None:
        super().__init__(*shared)
        contents = self._planning.contents
        layout = self._layout
        mover = Mover(Partials(layout.partials), group_of(layout.state))
        self._publisher = Publisher(
            layout.absolute, contents, mover, self._tell_of_move, self._warn_if_shared
        )

    def publish(self, order: orders.Publish) -> None:
        live = self._live[order.key]
        assert live.outcome
        spec, buckets = self._specs[order.job], self._admission.buckets
        if steps := buckets.publication(spec, live, self._publisher, self._tell_of_move):
            self._journal.lock.check()
            done = partial(self._delivered, order, steps[1])
            self._loop.offload(steps[0], done, threads=self._admission.use_buckets().movers)
            return
        if "outputs" in live.outcome:
            outputs = zip(files_of(spec.outputs), live.outcome["outputs"], strict=True)
            moves = [Move(path, made, file.stem) for (_, file, path), made in outputs]
            self._journal.lock.check()
            # What a revived job has made the same is left in place: others may be reading it.
            verify = live.inherited or order.job in self._planning.judge.reopened
            try:
                if verify:
                    raise WouldBlock
                self._publisher.publish_quickly(moves)
            except WouldBlock:
                work = partial(self._publisher.publish, moves, verify=verify)
                self._loop.offload(work, partial(self._published, order))
                return
        self._published(order, None)

    def _delivered(
        self, order: orders.Publish, clear: Callable[[], None], error: OSError | None
    ) -> None:
        if error is None:
            self._ledger.commit()
            movers = self._admission.use_buckets().movers
            self._loop.offload(clear, lambda _: self._published(order, None), threads=movers)
        elif self._machine.cancelled:
            # Its outcome still says "ok", so the attempt stays open for the next run.
            self._machine.published(order.job, order.key, "lost")
        else:
            self._published(order, error)

    def _published(self, order: orders.Publish, error: OSError | None) -> None:
        job, key = order.job, order.key
        live, spec, report = self._live[key], self._specs[job], self._reports[job]
        assert live.outcome
        if isinstance(error, NotWhole):
            live.outcome["status"], live.outcome["message"] = "lost", str(error)
            self._machine.published(job, key, "lost")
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
            self._ledger.succeed(live, spec)
            if spec.options.checkpoint:
                self._drop_checkpoints(spec)
            if job in self._planning.judge.reopened and self._planning.has_other_files(job):
                # Its record stands, so the next run plans from what is there now.
                report.failure = Failure("setup", _OTHER_FILES)
        self._machine.published(job, key, "failed" if report.failure else "ok")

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
            message = (
                f'warning: batch "{other}" has published "{path}" too, so each of the two runs '
                "again after the other has changed it; give each its own path"
            )
            self._loop.post(partial(self._observer.tell, message, "warning"))
