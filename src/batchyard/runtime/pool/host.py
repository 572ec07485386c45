"""What a worker needs of the machine that it runs on."""

from __future__ import annotations

import os

from ..attempt import on_node
from ..base.errors import FailAttempt
from ..base.workdir import FolderWorkdir, Workdir

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt, Outcome


class Host:
    """A machine that sees the driver's files. `cloud.host.CloudHost` is one that does not.

    Calls block, and come from any thread.
    """

    def __init__(self, file_wait: float = 0.0) -> None:
        self._file_wait = file_wait

    def workdir(self, location: str) -> Workdir:
        """The folder of a pool. A late write must not bring back a pool that was removed."""
        return FolderWorkdir(location, may_create=False)

    def prepare(self, attempt: Attempt) -> Attempt:
        """The attempt in the form that the runner needs here. May raise `FailAttempt`."""
        if problem := on_node.unseen(attempt, self._file_wait):
            raise FailAttempt("setup", f"on node {os.uname().nodename}, {problem}")
        return attempt

    def conclude(self, attempt: Attempt, outcome: Outcome) -> None:
        """Adjust the outcome of a prepared attempt for the driver, before it is reported."""
