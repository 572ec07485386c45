"""Threads for transfers, which may take hours, and must not keep the loop's own from their work."""

from collections import deque
from collections.abc import Callable
from functools import partial
from threading import Thread

from batchyard.runtime.loop import Loop

_THREADS = 16
Done = Callable[[OSError | None], object]


class Movers:
    def __init__(self) -> None:
        self._waiting: deque[tuple[Callable[[], object], Done]] = deque()
        self._idle = _THREADS

    def offload(self, loop: Loop, work: Callable[[], object], done: Done) -> None:
        """Like `Loop.offload`, for work that has no value."""
        self._waiting.append((work, done))
        self._staff(loop)

    def _staff(self, loop: Loop) -> None:
        if self._idle and self._waiting:
            self._idle -= 1
            Thread(target=self._work, args=(loop, *self._waiting.popleft()), daemon=True).start()

    def _work(self, loop: Loop, work: Callable[[], object], done: Done) -> None:
        failure = None
        try:
            work()
        except Exception as error:  # noqa: BLE001 (it is handed to the loop)
            failure = error
        loop.post(partial(self._finish, loop, done, failure))

    def _finish(self, loop: Loop, done: Done, failure: Exception | None) -> None:
        self._idle += 1
        self._staff(loop)
        if not isinstance(failure, OSError | None):
            raise failure
        done(failure)
