"""Removes the pools and queues that no open attempt needs, also in a run without workers."""

import contextlib
from collections.abc import Collection

from batchyard.core.errors import BatchyardError, explained

from ..call_log import log_calls
from ..layer import Layer, Wrapper
from ..provider import Queue
from .queues.folder import FolderQueue
from .records import PoolRecords


class PoolSweeper(Wrapper):
    """A layer that runs nothing in workers, and removes the pools of all runs when it closes."""

    def __init__(self, inner: Layer) -> None:
        super().__init__(inner)
        self._records = PoolRecords(self.provider)
        self._queues: dict[str, Queue] = {}
        self._removed: set[str] = set()

    def _queue(self, name: str) -> Queue:
        if name not in self._queues:
            queue = self.provider.queue(name) or FolderQueue(
                f"{self._records.location(name)}/queue"
            )
            log_calls(queue, f"queue {name}", "create", "put", "remove")
            self._queues[name] = queue
        return self._queues[name]

    def close(self, open_keys: Collection[str] | None) -> None:
        """The workers of the pools that stay count as open attempts for the layers below."""
        needed = None
        if open_keys is not None:
            with contextlib.suppress(OSError):  # The next run removes what is left.
                pools = self._records.names()
                needed = [*open_keys, *(key for p in pools for key in self._sweep(p, open_keys))]
        self.inner.close(needed)

    def _sweep(self, name: str, open_keys: Collection[str]) -> list[str]:
        """Remove a pool, unless it has any of `open_keys`. In that case, return its workers."""
        orders = self._records.orders(name)
        if orders and self._records.tickets(name, open_keys):
            return orders["workers"]
        if name in self._removed or self._remove_queue(name):
            self._records.remove(name)
        return []

    def _remove_queue(self, name: str) -> bool:
        try:
            self._queue(name).remove()
        except (OSError, BatchyardError) as error:
            cause = explained(error) if isinstance(error, OSError) else error
            self.callers.tell(f'the queue "{name}" is left, for `batchyard clean`: {cause}', name)
            return False
        self._removed.add(name)
        return True
