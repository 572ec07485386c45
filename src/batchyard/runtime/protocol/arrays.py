"""The files of one array in the workdir.

For the element with index N, its folder holds:

    attempts-K       its attempt, as a line of JSON among those of its neighbours
    news/N.claim     created once, by the only execution that may run it
    news/N.outcome   written when nothing of the job is left running
    log-N            what was printed around the job, not by it
    work-N/          what its runner needs while it runs
"""

from __future__ import annotations

from . import parsed, token_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .records import Attempt

PER_FILE = 50
NEWS = "news"
KEYS = "keys"
"""The record that lists the key of each element. It is written after the attempts."""
ID = "id"
"""The provider's id for the array, once the driver has heard it."""
CANCELLED = "cancelled"
"""The indexes that are to stop, for a provider that cannot cancel single elements."""
EXIT_RECORDED = 80
"""The job failed, and its outcome says how."""
EXIT_CLAIMED = 81
"""An earlier execution has claimed the attempt, so this one did nothing."""


def folder_of(array: str) -> str:
    """The folder of an array, within that of its run.

    >>> folder_of("4f2a-9c01")
    '4f2a/4f2a-9c01'
    """
    return f"{token_of(array)}/{array}"


def attempts_name(index: int) -> str:
    return f"attempts-{index // PER_FILE}"


def claim_name(index: int) -> str:
    return f"{NEWS}/{index}.claim"


def outcome_name(index: int) -> str:
    return f"{NEWS}/{index}.outcome"


def log_name(index: int | str) -> str:
    return f"log-{index}"


def attempt_in(lines: bytes, index: int, location: str) -> Attempt:
    """Raises `NewerFormat`, or ValueError if the file is damaged."""
    attempt: Attempt = parsed(lines.split(b"\n")[index % PER_FILE], location)
    return attempt
