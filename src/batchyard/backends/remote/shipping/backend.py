"""Has the workdir ship attempts, off the loop, so that a large input holds up no small one."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

from msgspec import structs

from batchyard.backends.base import Submission
from batchyard.core.errors import BatchyardError, explained
from batchyard.runtime.base.errors import FailAttempt, RetryLater
from batchyard.runtime.filesystems.base import Stopped
from batchyard.runtime.protocol.records import Attempt, Status

from ..calls import Caller
from ..workdir import Workdir

_HEAVY = 64 << 20
_HEAVY_AT_ONCE = 4


class Loading:
    """`ready` gets submissions whose attempts are shipped, and `refuse` the others."""

    def __init__(
        self,
        workdir: Workdir,
        lanes: tuple[Caller, Caller],
        ready: Callable[[list[Submission]], None],
        refuse: Callable[[str, Status, str], None],
    ) -> None:
        self._workdir, self._lanes, self._ready, self._refuse = workdir, lanes, ready, refuse
        self._lines: tuple[dict[str, Submission], dict[str, Submission]] = ({}, {})
        """The light ones and the heavy ones, also while they are being shipped."""

    def add(self, submissions: Sequence[Submission]) -> None:
        as_they_are = []
        for submission in submissions:
            if (weight := self._workdir.weight(submission.attempt)) is None:
                as_they_are.append(submission)
            else:
                self._lines[weight > _HEAVY][submission.attempt["key"]] = submission
        if as_they_are:
            self._ready(as_they_are)

    def remove(self, key: str) -> bool:
        return any(line.pop(key, None) for line in self._lines)

    def step(self, now: float) -> None:
        heavy = self._lines[True]
        # Those that waited for the same large input are light once it is there.
        if heavy and self._lanes[True].is_free(now):
            waiting = list(heavy.values())
            heavy.clear()
            self.add(waiting)
        for line, caller, most in zip(
            self._lines, self._lanes, (None, _HEAVY_AT_ONCE), strict=True
        ):
            if line and caller.is_free(now):
                taken = list(islice(line.values(), most))
                work = partial(self._workdir.each, self._ship, taken)
                caller.call(work, partial(self._shipped, taken))

    def _ship(self, submission: Submission) -> Attempt | FailAttempt:
        try:
            return self._workdir.ship(submission.attempt)
        except FailAttempt as refusal:
            return refusal
        except RetryLater:
            raise
        except OSError as error:
            self._check_workdir()
            return FailAttempt("setup", f"its files could not be uploaded: {explained(error)}")

    def _check_workdir(self) -> None:
        """What is wrong for all jobs, such as an expired login, stops the driver and fails none."""
        try:
            self._workdir.names("none")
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
            if not self.remove(key := submission.attempt["key"]):
                continue
            if isinstance(shipped, FailAttempt):
                self._refuse(key, shipped.status, shipped.message)
            else:
                ready.append(structs.replace(submission, attempt=shipped))
        self._ready(ready)
