"""Makes blocking calls off the loop, and backs off while they fail."""

import time
from collections.abc import Callable
from typing import Any

from batchyard.backends.base import Context
from batchyard.core.errors import explained
from batchyard.runtime.base.errors import CallFailed, SubmitFewer
from batchyard.runtime.base.loop import Loop

_FIRST_PAUSE = 0.5
_REPEAT_AFTER = 1800.0
LONGEST_READ_GAP = 5.0
"""The most seconds between two reads of the workdir for news."""


def grown(age: float, least: float, most: float) -> float:
    """The time to the next check on something that has been going on for `age` seconds.

    >>> [grown(age, 0.5, 30) for age in (0, 10, 3600)]
    [0.5, 2.0, 30]
    """
    return min(max(age / 5, least), most)


class Caller:
    """Makes one blocking call at a time on a thread, and pauses for longer after each failure."""

    def __init__(self, loop: Loop, longest_pause: float, complain: Callable[[str], None]) -> None:
        """`complain` gets the first of consecutive errors, unless that is `SubmitFewer`."""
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


class Callers:
    """Makes the callers of one back end, and tells the user of problems without repeating itself."""

    def __init__(self, context: Context, longest_pause: float) -> None:
        self._context, self._longest_pause = context, max(longest_pause, 0.1)
        self._quiet_until: dict[str, float] = {}

    def new(self, problem: str) -> Caller:
        """`problem` is what the user is told when a call fails."""

        def complain(detail: str) -> None:
            rest = "" if self._context.read_only else "; no job fails for that, and we keep trying"
            self.tell(f"{problem} ({detail}){rest}", problem)

        return Caller(self._context.loop, self._longest_pause, complain)

    def tell(self, message: str, topic: str = "") -> None:
        now = time.monotonic()
        if now >= self._quiet_until.get(topic or message, now):
            self._quiet_until[topic or message] = now + _REPEAT_AFTER
            self._context.tell(message)
