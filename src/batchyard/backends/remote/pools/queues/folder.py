"""A queue in a folder of a shared file system, whose layout `runtime.pool.queues.folder` describes."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from batchyard.backends.remote.provider import Queue
from batchyard.runtime.pool.queues.folder import OPERATIONS


def _here(operation: str, *arguments: object) -> None:
    OPERATIONS[operation](*arguments)


class FolderQueue(Queue):
    """A queue whose messages are files, named so that they sort in the order of putting."""

    def __init__(self, folder: str, call: Callable[..., object] = _here) -> None:
        """`call` carries out an operation on a machine that sees the folder."""
        self._folder, self._call = folder, call
        self._next = 0

    def create(self, lease: int) -> dict[str, Any]:
        self._call("make queue", self._folder)
        return {"kind": "folder", "folder": self._folder, "lease": lease}

    def put(self, messages: Sequence[str]) -> None:
        first = max(self._next, time.time_ns())
        self._next = first + len(messages)
        named = {f"{number:020}": message for number, message in enumerate(messages, first)}
        self._call("put", self._folder, named)

    def remove(self) -> None:
        self._call("remove queue", self._folder)
