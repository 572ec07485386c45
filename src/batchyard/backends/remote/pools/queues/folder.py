"""A queue in a folder of a shared file system, whose layout `runtime.pool.queues.folder` describes."""

import os
import time
from collections.abc import Sequence
from typing import Any

from batchyard.backends.remote.provider import Queue
from batchyard.runtime.base import files
from batchyard.runtime.pool.queues.folder import READY, TAKEN


class FolderQueue(Queue):
    """A queue whose messages are files, named so that they sort in the order of putting."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._last = 0

    def create(self, lease: int) -> dict[str, Any]:
        for part in (READY, TAKEN):
            os.makedirs(f"{self._folder}/{part}", exist_ok=True)
        return {"kind": "folder", "folder": self._folder, "lease": lease}

    def put(self, messages: Sequence[str]) -> None:
        partial = f"{self._folder}/{os.urandom(4).hex()}"
        for message in messages:
            self._last = max(self._last + 1, time.time_ns())
            with open(partial, "wb", buffering=0) as file:
                file.write(message.encode())
            os.rename(partial, f"{self._folder}/{READY}/{self._last:020}")

    def remove(self) -> None:
        files.remove(self._folder)
