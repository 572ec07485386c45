"""The two exceptions that the runtime and the driver share."""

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
