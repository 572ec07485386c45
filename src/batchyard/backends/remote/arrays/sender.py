"""Gets attempts to the provider: in arrays, within its limits, and never twice."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from batchyard.backends.base import Submission
from batchyard.core.arrays import Ceiling, Gathering
from batchyard.core.errors import BatchyardError, explained
from batchyard.core.units import parse_duration
from batchyard.runtime import protocol
from batchyard.runtime.base.errors import CheckIfArrived, DoNotRetry, RetryLater, SubmitFewer
from batchyard.runtime.protocol import key_of, token_of
from batchyard.runtime.protocol.arrays import folder_of
from batchyard.runtime.protocol.records import Status

from ..calls import Caller
from ..provider import Array, Limits, Provider
from .records import ArrayRecords
from .tracker import Element, TrackedArray, Tracker


class Sender:
    """Gathers attempts into arrays, and submits one array at a time."""

    def __init__(
        self,
        provider: Provider,
        records: ArrayRecords,
        tracker: Tracker,
        caller: Caller,
        tell: Callable[[str], None],
    ) -> None:
        self.gathering: Gathering[Submission] = Gathering(parse_duration(provider.settings.gather))
        self.sent = 0.0
        """When the last array went out."""
        self._provider, self._records, self._tracker = provider, records, tracker
        self._caller, self._tell = caller, tell
        self._ceiling = Ceiling()
        self._has_limits = False

    def add(self, submissions: Sequence[Submission], now: float) -> None:
        for submission in submissions:
            shape = self._provider.shape(submission)
            self.gathering.add(shape, submission.attempt["key"], submission, now)

    def _array(self, name: str, shape: object, submissions: Sequence[Submission]) -> Array:
        return Array(
            name, f"{self._provider.workdir.location}/{folder_of(name)}", shape, submissions
        )

    def plan(self, submissions: Sequence[Submission], most: int) -> Iterator[Array]:
        """The arrays that these would make, if they were ready at once."""
        self.add(submissions, 0.0)
        most = min(most, self._provider.limits.array_size)
        while due := self.gathering.take(float("inf"), most, {}):
            yield self._array(due[1][0].attempt["key"], *due)

    def step(self, now: float) -> None:
        provider, tracker = self._provider, self._tracker
        if not self.gathering or not self._caller.is_free(now, provider.limits.submit_gap):
            return
        if not self._has_limits:
            self._caller.call(provider.learn_limits, self._learnt)
            return
        room = self._ceiling.room(len(tracker.places), now)
        if due := self.gathering.take(now, provider.limits.array_size, tracker.queued, room):
            token = token_of(due[1][0].attempt["key"])
            array = self._array(key_of(token, os.urandom(4).hex()), *due)
            keys = array.attempt_keys
            elements = {index: Element(key, is_ours=True) for index, key in enumerate(keys)}
            tracked = TrackedArray(
                array.name, len(keys), elements, now, array.shape, is_sending=True
            )
            tracker.add(tracked)
            self._caller.call(
                partial(self._send, array),
                partial(self._answered, tracked),
                partial(self._failed, array, tracked),
            )

    def _learnt(self, limits: Limits, began: float) -> None:
        self._provider.limits, self._has_limits = limits, True

    def _send(self, array: Array) -> str | None:
        self._records.write(array.name, [submission.attempt for submission in array.submissions])
        try:
            id = self._provider.submit(array)
        except CheckIfArrived as error:
            message = f"{self._provider.title} did not answer ({error}); looking for the jobs"
            self._provider.context.loop.post(partial(self._tell, message))
            return None
        except Exception:
            self._records.discard(array.name)
            raise
        # If the id cannot be written, the next driver finds the array by its name.
        with contextlib.suppress(OSError):
            self._records.write_id(array.name, id)
        return id

    def _answered(self, tracked: TrackedArray, id: str | None, began: float) -> None:
        tracked.id, tracked.is_sending = id, False
        tracked.since = self.sent = time.monotonic()
        self._tracker.should_poll_soon |= id is None
        self._tracker.may_have_cancellations = True

    def _failed(self, array: Array, tracked: TrackedArray, error: OSError) -> bool:
        title, tracker = self._provider.title, self._tracker
        if not isinstance(error, RetryLater | SubmitFewer | DoNotRetry):
            raise BatchyardError(f"cannot submit to {title}: {explained(error)}")
        tracker.drop(tracked)
        for element, submission in zip(tracked.elements.values(), array.submissions, strict=True):
            if element.cancel_cause:
                self.give_back(element.key, "unstarted")
            elif isinstance(error, DoNotRetry):
                self.give_back(element.key, "setup", f"{title} refused it: {error}")
            else:
                self.gathering.add(array.shape, element.key, submission, 0.0)
        if isinstance(error, SubmitFewer):
            self._ceiling.refused(len(tracker.places), tracked.size, time.monotonic())
            self._tell(f"{title} takes no more jobs for now ({error}); the others wait their turn")
            return tracked.size > 1
        return isinstance(error, DoNotRetry)

    def give_back(self, key: str, status: Status, message: str = "") -> None:
        """End an attempt that the provider never had."""
        self._tracker.reports.append(protocol.outcome(key, status, message))
