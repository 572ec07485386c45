"""The exceptions that the runtime and the driver share, each named for what its catcher does."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Status


class FailAttempt(Exception):
    """The attempt fails, for a reason that its process does not show."""

    def __init__(self, status: Status, message: str) -> None:
        self.status, self.message = status, message


class WouldBlock(Exception):
    """The work is too much for the event loop. Nothing has been changed."""


class CallFailed(OSError):
    """A call to a provider, a queue or a file system failed. The text is a finished message."""


class RetryLater(CallFailed):
    """The service is down or throttles us. Repeating the call does no harm, and may work."""


class CheckIfArrived(CallFailed):
    """A call got no answer. A submission may have arrived, so it is looked for, not repeated."""


class SubmitFewer(CallFailed):
    """Nothing was submitted, as that would exceed a limit on the number of jobs."""


class DoNotRetry(CallFailed):
    """The provider will never accept this request."""


class AskForAccess(CallFailed):
    """The credentials do not allow the call, or there are none."""


class Unvouched(OSError):
    """There is no digest for a stamp: the file has another by now, or the hashing was stopped."""
