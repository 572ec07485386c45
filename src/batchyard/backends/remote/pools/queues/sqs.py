"""A standard queue in Amazon's SQS. In a FIFO queue, one worker at a time could hold messages."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

from batchyard.backends.remote.provider import Queue
from batchyard.core.errors import BatchyardError
from batchyard.runtime.pool.queues import MOST_AT_ONCE

_KEPT = 14 * 86400
"""SQS's longest retention. An older message is put again when a worker finds nothing to do."""
_NEVER = float("-inf")
_TIME_TO_APPEAR = 1.0
"""For so long after it was made, SQS may deny that a queue exists."""


class Sqs(Protocol):
    """A client for SQS. It raises as a `Queue` does, and FileNotFoundError for an absent queue."""

    @property
    def region(self) -> str: ...

    def call(self, operation: str, **body: Any) -> dict[str, Any]: ...


class SqsQueue(Queue):
    """A queue in SQS, which is looked up by its name if an earlier driver made it."""

    def __init__(self, service: Sqs, name: str) -> None:
        self._service, self._name = service, name
        self._url = ""
        self._asked_for = _NEVER
        self._is_refused = False
        self._arrived: Counter[str] = Counter()
        """The messages that arrived in failed calls of `put`, since the last successful one."""

    def create(self, lease: int) -> dict[str, Any]:
        # The lease is not among them: SQS refuses to make a queue again with other attributes.
        attributes = {"MessageRetentionPeriod": str(_KEPT), "SqsManagedSseEnabled": "true"}
        try:
            made = self._service.call("CreateQueue", QueueName=self._name, Attributes=attributes)
        except BatchyardError:
            self._is_refused = self._asked_for == _NEVER
            raise
        finally:
            self._asked_for = time.monotonic()
        self._url, self._is_refused = made["QueueUrl"], False
        return {"kind": "sqs", "url": self._url, "region": self._service.region, "lease": lease}

    def _call(self, operation: str, **body: Any) -> dict[str, Any]:
        while True:
            is_new = time.monotonic() < self._asked_for + _TIME_TO_APPEAR
            try:
                if not self._url:
                    self._url = self._service.call("GetQueueUrl", QueueName=self._name)["QueueUrl"]
                return self._service.call(operation, QueueUrl=self._url, **body)
            except FileNotFoundError:
                if not is_new:
                    raise
                time.sleep(_TIME_TO_APPEAR / 4)

    def put(self, messages: Sequence[str]) -> None:
        """A repeat sends only what is left, or a long list might never get through whole."""
        left, failures = list((Counter(messages) - self._arrived).elements()), []
        for first in range(0, len(left), MOST_AT_ONCE):
            some = left[first : first + MOST_AT_ONCE]
            entries = [{"Id": str(at), "MessageBody": text} for at, text in enumerate(some)]
            answer = self._call("SendMessageBatch", Entries=entries)
            self._arrived.update(some[int(each["Id"])] for each in answer.get("Successful", ()))
            failures += answer.get("Failed", ())
        if failures:
            cause = failures[0].get("Message") or failures[0]["Code"]
            raise OSError(f"{len(failures):,} of {len(left):,} messages did not reach SQS: {cause}")
        self._arrived.clear()

    def remove(self) -> None:
        # Whoever may not make a queue has left none, and may not ask about it either.
        if not self._is_refused:
            with contextlib.suppress(FileNotFoundError):
                self._call("DeleteQueue")
