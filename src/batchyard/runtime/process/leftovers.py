"""Decides what becomes of processes that outlive their job: one policy, wherever the job runs."""

from __future__ import annotations

import time

from ..base.errors import FailAttempt
from ..base.walks import Walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

PATIENCE = 10.0
"""Seconds that they get, such as the reader in `tee >(wc > "$n")`."""
PATIENCE_FOR_WRITERS = 60.0
"""The same, once an output was found open or has changed."""
_MOST_NAMED = 5


class Leftovers:
    """The processes that a job has left running. It is made when the job has ended well."""

    def __init__(self, private: str) -> None:
        """`private` is the folder of the job's outputs, if it has any."""
        self._private, self._since = private, time.monotonic()
        self._stamp = self._stamp_outputs()
        self._is_writing = False

    def _stamp_outputs(self) -> str:
        try:
            return Walk(self._private).stamp if self._private else ""
        except OSError:
            return f"changing at {time.monotonic()}"

    def decide(self, names: Iterable[str], has_output_open: bool) -> str | None:
        """Call it while there are any. None: go on waiting. Otherwise end them, with this warning.

        Raises `FailAttempt` if they are to be ended and an output may be unfinished.
        """
        waited = time.monotonic() - self._since
        self._is_writing |= has_output_open
        if waited >= PATIENCE and not self._is_writing:
            self._is_writing = self._stamp_outputs() != self._stamp
        if waited < (PATIENCE_FOR_WRITERS if self._is_writing else PATIENCE):
            return None
        named = ", ".join(sorted(set(names))[:_MOST_NAMED]) or "a process"
        if self._is_writing:
            message = f"it left {named} running, and an output open or changing"
            raise FailAttempt("exit", f"{message}; end the script with `wait`")
        return (
            f"it left {named} running, which was ended after {PATIENCE:g}s; "
            "if that had work to finish, end the script with `wait`"
        )
