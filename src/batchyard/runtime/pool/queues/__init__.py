"""A worker's side of a queue. Each kind is a module here, with a function `connect(address)`."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

MOST_AT_ONCE = 10


class Consumer(ABC):
    """Takes messages from a queue, at most `MOST_AT_ONCE` in a call.

    Calls block, come from several threads at once, and raise OSError, which the worker retries.
    A message is held only until its attempts are claimed, so no lease is renewed here, and no
    service's ceiling limits how long a job may run.
    """

    @abstractmethod
    def take(self, most: int, wait: float) -> list[tuple[str, str]]:
        """Messages, each with its receipt. They are hidden from others for the queue's lease.

        It waits about `wait` seconds, 20 at most, for the first. None does not mean that the
        queue is empty. A queue that is gone, or is not ours to read, is an error.
        """

    @abstractmethod
    def done(self, receipts: Sequence[str]) -> None:
        """Delete messages from the queue. A receipt whose lease is over is no error."""

    @abstractmethod
    def release(self, receipts: Sequence[str]) -> None:
        """End the leases of messages now, so that others get them. An expired one is no error."""


class PollingConsumer(Consumer):
    """For a queue that cannot be waited on. It looks less often, the longer it has found nothing."""

    def __init__(self, shortest_pause: float, longest_pause: float) -> None:
        self._shortest_pause, self._longest_pause = shortest_pause, longest_pause
        self._last_found = time.monotonic()

    @abstractmethod
    def _take_first(self, most: int) -> list[tuple[str, str]]:
        """`take`, without waiting."""

    def take(self, most: int, wait: float) -> list[tuple[str, str]]:
        deadline = time.monotonic() + wait
        while True:
            taken, now = self._take_first(most), time.monotonic()
            if taken:
                self._last_found = now
            if taken or now >= deadline:
                return taken
            pause = max((now - self._last_found) / 10, self._shortest_pause)
            time.sleep(min(pause, self._longest_pause, deadline - now))


def connect(address: dict[str, Any]) -> Consumer:
    """`address` is what the driver's `Queue.create` returned. Its `kind` names the module."""
    consumer: Consumer = import_module(f"{__name__}.{address['kind']}").connect(address)
    return consumer
