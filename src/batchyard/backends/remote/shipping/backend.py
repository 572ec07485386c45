"""The layer of a remote back end that uploads attempts' files before they are submitted."""

import time
from collections.abc import Collection, Sequence
from functools import partial
from itertools import islice

from msgspec import structs

from batchyard.backends.base import Submission
from batchyard.core.errors import BatchyardError, explained
from batchyard.runtime import protocol
from batchyard.runtime.base.errors import FailAttempt, RetryLater
from batchyard.runtime.filesystems.base import Stopped
from batchyard.runtime.protocol.records import Attempt, Outcome, Start, Wait

from ..layer import Layer, Wrapper

_HEAVY = 64 << 20
_HEAVY_AT_ONCE = 4


class ShippingBackend(Wrapper):
    """Passes an attempt on once the provider's `Shipper` has uploaded its files.

    Attempts with large inputs wait in a line of their own, so that they hold up no small ones.
    """

    def __init__(self, inner: Layer) -> None:
        super().__init__(inner)
        self._shipper = self.provider.shipper
        self._lines: tuple[dict[str, Submission], dict[str, Submission]] = ({}, {})
        """The light attempts and the heavy ones, by key, until they are shipped."""
        self._uploading = [
            self.callers.new("the workdir cannot be written to") for _ in self._lines
        ]
        self._outcomes: list[Outcome] = []

    def submit(self, submissions: Sequence[Submission]) -> None:
        self._line_up(submissions)
        self._step()

    def poll(self) -> Sequence[Start | Wait | Outcome]:
        self._step()
        outcomes, self._outcomes = self._outcomes, []
        return [*outcomes, *self.inner.poll()]

    def cancel(self, keys: Collection[str], force: bool = False) -> None:
        self.inner.cancel(self._take_back(keys), force)

    def withdraw(self, keys: Collection[str]) -> None:
        self.inner.withdraw(self._take_back(keys))

    def abandon(self, keys: Collection[str]) -> None:
        self.inner.abandon(self._take_back(keys))

    def _take_back(self, keys: Collection[str]) -> list[str]:
        """End as "unstarted" the attempts that are not shipped yet. Returns the other keys."""
        others = []
        for key in keys:
            if self._remove(key):
                self._outcomes.append(protocol.outcome(key, "unstarted"))
            else:
                others.append(key)
        return others

    def _remove(self, key: str) -> bool:
        return any(line.pop(key, None) for line in self._lines)

    def _line_up(self, submissions: Sequence[Submission]) -> None:
        ready = []
        for submission in submissions:
            if (
                submission.is_shipped
                or (weight := self._shipper.weight(submission.attempt)) is None
            ):
                ready.append(submission)
            else:
                self._lines[weight > _HEAVY][submission.attempt["key"]] = submission
        if ready:
            self.inner.submit(ready)

    def _step(self) -> None:
        now, heavy = time.monotonic(), self._lines[True]
        # Attempts that waited for the same large input are light once it is uploaded.
        if heavy and self._uploading[True].is_free(now):
            waiting = list(heavy.values())
            heavy.clear()
            self._line_up(waiting)
        limits = (None, _HEAVY_AT_ONCE)
        for line, caller, most in zip(self._lines, self._uploading, limits, strict=True):
            if line and caller.is_free(now):
                taken = list(islice(line.values(), most))
                caller.call(partial(self._ship_all, taken), partial(self._shipped, taken))

    def _ship_all(self, submissions: list[Submission]) -> list[Attempt | FailAttempt]:
        return self.provider.workdir.each(self._ship, submissions)

    def _ship(self, submission: Submission) -> Attempt | FailAttempt:
        try:
            return self._shipper.ship(submission.attempt)
        except FailAttempt as failure:
            return failure
        except RetryLater:
            raise
        except OSError as error:
            self._check_workdir()
            return FailAttempt("setup", f"its files could not be uploaded: {explained(error)}")

    def _check_workdir(self) -> None:
        """A fault that all jobs share, such as an expired login, stops the driver and fails none."""
        try:
            self.provider.workdir.names("none")
        except (RetryLater, Stopped):
            raise
        except OSError as error:
            raise BatchyardError(
                f"the workdir cannot be reached: {explained(error)}. Jobs that were submitted go "
                "on, and the same command takes them over"
            ) from None

    def _shipped(
        self, taken: list[Submission], all: list[Attempt | FailAttempt], began: float
    ) -> None:
        ready = []
        for submission, shipped in zip(taken, all, strict=True):
            if not self._remove(key := submission.attempt["key"]):
                continue
            if isinstance(shipped, FailAttempt):
                self._outcomes.append(protocol.outcome(key, shipped.status, shipped.message))
            else:
                ready.append(structs.replace(submission, attempt=shipped, is_shipped=True))
        self.inner.submit(ready)
