"""What must be known of an attempt's inputs before it is published: late digests, and directories."""

from collections.abc import Callable
from functools import partial

from batchyard.core import instructions as orders
from batchyard.runtime.attempt.inputs import TOUCHED
from batchyard.runtime.base.loop import Loop

from ..folders import keep_outputs
from ..plan.plan import Plan
from ..reuse.directories import Directories
from ..reuse.late import LateDigests
from ..state import RunState


class InputChecks:
    """Answers `Publish` first: it passes the instruction on, or makes the attempt void."""

    def __init__(
        self,
        state: RunState,
        plan: Plan,
        late: LateDigests,
        directories: Directories,
        loop: Loop,
        publish: Callable[[orders.Publish], None],
    ) -> None:
        self._state, self._contents, self._layout = state, plan.contents, state.layout
        self._late, self._directories, self._loop, self._publish = late, directories, loop, publish
        self._reading: dict[str, orders.Publish] = {}
        """The attempts whose late digests are missing or in doubt, so that the driver reads."""

    def publish(self, order: orders.Publish) -> None:
        live = self._state.live[order.key]
        if live.request.late and (missing := self._late.resolve(live)):
            self._reading[order.key] = order
            if self._state.machine.cancelled:
                self.abandon()
            else:
                self._loop.offload(partial(self._read, missing), lambda _: self._has_read(order))
        elif live.request.directories:
            self._directories.check(live, partial(self._conclude, order))
        else:
            self._publish(order)

    def _read(self, paths: list[str]) -> None:
        for path in paths:
            self._contents.study(path)

    def _has_read(self, order: orders.Publish) -> None:
        if self._reading.pop(order.key, None):
            if missing := self._late.resolve(self._state.live[order.key]):
                self._conclude(order, f'its input "{self._layout.absolute(missing[0])}" {TOUCHED}')
            else:
                self.publish(order)

    def abandon(self) -> None:
        """The run is cancelled. Their outcomes say "ok", so they stay open for the next run."""
        while self._reading:
            order = self._reading.popitem()[1]
            self._state.machine.published(order.job, order.key, "lost")

    def _conclude(self, order: orders.Publish, fault: str) -> None:
        if not fault:
            self._publish(order)
            return
        outcome = self._state.live[order.key].outcome
        assert outcome
        outcome["status"], outcome["message"] = "void", fault
        if "private" in outcome:
            keep_outputs(self._layout, order.key, outcome["private"])
        self._state.machine.published(order.job, order.key, "void")
