"""Makes one kind of blocking call at a time, off the loop, and backs off while it fails."""

import time
from collections.abc import Callable
from typing import Any

from batchyard.core.errors import explained
from batchyard.runtime.base.errors import CallFailed, SubmitFewer
from batchyard.runtime.base.loop import Loop

_FIRST_PAUSE = 0.5


def grown(age: float, least: float, most: float) -> float:
    """The time to the next look at something that has been going on for `age` seconds.

    >>> [grown(age, 0.5, 30) for age in (0, 10, 3600)]
    [0.5, 2.0, 30]
    """
    return min(max(age / 5, least), most)


class Caller:
    def __init__(self, loop: Loop, longest_pause: float, complain: Callable[[str], None]) -> None:
        """`complain` is told of the first failure in a row. A full queue is none."""
        self.is_busy = False
        self.calls = 0
        self.ended = float("-inf")
        self.took = 0.0
        self._loop = loop
        self._longest_pause = longest_pause
        self._complain = complain
        self._pause = 0.0

    def is_free(self, now: float, gap: float = 0.0) -> bool:
        return not self.is_busy and now >= self.ended + max(gap, self._pause)

    def call(
        self,
        work: Callable[[], Any],
        done: Callable[[Any, float], None],
        failed: Callable[[OSError], bool | None] = lambda error: None,
    ) -> None:
        """`done` gets the value and the time at which the call began.

        `failed` gets the call's OSError, and returns True if that calls for no pause.
        """
        began = time.monotonic()

        def finish(value: Any) -> None:
            self.is_busy, self.ended = False, time.monotonic()
            self.took = self.ended - began
            if not isinstance(value, OSError):
                self._pause = 0.0
                done(value, began)
            elif not failed(value):
                if not self._pause and not isinstance(value, SubmitFewer):
                    self._complain(
                        str(value) if isinstance(value, CallFailed) else explained(value)
                    )
                self._pause = min(max(2 * self._pause, _FIRST_PAUSE), self._longest_pause)

        self.is_busy = True
        self.calls += 1
        # A cancellation must not queue behind the hashing of a thousand inputs.
        self._loop.offload(work, finish, urgent=True)
