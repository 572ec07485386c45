"""How transfers proceed: side by side, tried again, counted, and stopped on request."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ..base.errors import RetryLater
from ..base.threads import in_parallel
from .base import FileSystem, Stopped

_T = TypeVar("_T")
_R = TypeVar("_R")

REQUESTS = 16
"""How many one process has under way at most, which also bounds its memory."""
_RETRIES = 6
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 20.0
_room = threading.BoundedSemaphore(REQUESTS)


class Flow:
    """The transfers that are counted and stopped together."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self.moved = self.expected = 0
        """In bytes."""
        self.most = float("inf")
        """It stops by itself when it has moved more."""
        self._counting = threading.Lock()

    def expect(self, size: int) -> None:
        with self._counting:
            self.expected += max(size, 0)

    def advance(self, size: int) -> None:
        with self._counting:
            self.moved += size
        self.check()

    def check(self) -> None:
        if self.stopped.is_set() or self.moved > self.most:
            raise Stopped("the transfer was stopped")

    @contextlib.contextmanager
    def holding(self, room: threading.BoundedSemaphore) -> Iterator[None]:
        while not room.acquire(timeout=0.2):
            self.check()
        try:
            self.check()
            yield
        finally:
            room.release()

    def tried(self, filesystem: FileSystem, request: Callable[[], _R]) -> _R:
        """Make a request when there is room for it, and again after a failure that may pass."""
        retries: int = filesystem.settings.get("retries", _RETRIES)
        failures = 0
        while True:
            try:
                with self.holding(_room):
                    return request()
            except RetryLater as error:
                if failures >= retries:
                    tries = f", in {failures + 1} tries" if failures else ""
                    raise type(error)(f"{error}{tries}") from None
            pause = min(_FIRST_PAUSE * 2.0 ** min(failures, 20), _LONGEST_PAUSE)
            self.stopped.wait(pause * random.SystemRandom().uniform(0.5, 1.5))
            failures += 1

    def each(self, work: Callable[[_T], _R], items: Iterable[_T], at_once: int = 0) -> list[_R]:
        return in_parallel(work, items, at_once or REQUESTS)


def parts_of(size: int, part: int) -> list[tuple[int, int]]:
    """
    >>> parts_of(5, 2), parts_of(0, 2)
    ([(0, 2), (2, 4), (4, 5)], [(0, 0)])
    """
    return [(start, min(start + part, size)) for start in range(0, size or 1, part)]
