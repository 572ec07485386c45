"""A queue under a prefix in a bucket, whose layout `runtime.pool.queues.bucket` describes."""

import time
from collections.abc import Sequence
from typing import Any

from batchyard.backends.remote.provider import Queue
from batchyard.runtime.base.workdir import Workdir
from batchyard.runtime.pool.queues.bucket import MESSAGE, OPEN


class BucketQueue(Queue):
    """A queue whose messages are objects, named so that they sort in the order of putting."""

    def __init__(self, workdir: Workdir, folder: str, bucket: dict[str, Any]) -> None:
        """`bucket` are the settings with which a worker reaches the workdir."""
        self._workdir, self._folder, self._bucket = workdir, folder, bucket
        self._last = 0

    def create(self, lease: int) -> dict[str, Any]:
        self._workdir.write(f"{self._folder}/{OPEN}", b"")
        url = f"{self._workdir.location}/{self._folder}"
        return {"kind": "bucket", "url": url, "bucket": self._bucket, "lease": lease}

    def put(self, messages: Sequence[str]) -> None:
        def write(numbered: tuple[int, str]) -> None:
            number, message = numbered
            self._workdir.claim(f"{self._folder}/{number:020}/{MESSAGE}", message.encode())

        if self._workdir.read(f"{self._folder}/{OPEN}") is None:
            raise FileNotFoundError(f'there is no queue "{self._folder}" in the workdir')
        first = max(self._last, time.time_ns())
        self._last = first + len(messages)
        self._workdir.each(write, enumerate(messages, first))

    def remove(self) -> None:
        self._workdir.remove(self._folder)
