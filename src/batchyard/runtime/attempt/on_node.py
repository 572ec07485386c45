"""What an attempt needs on a provider's machine: its files visible, and its outcome doubted."""

from __future__ import annotations

from ..base import files
from ..base.shared_folder import wait_for
from ..protocol import is_url

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt, Outcome, Status

_SIGNAL_LAG = 0.3
"""A provider signals a job's processes one by one, so the job may die before we hear of it."""
_BRIEF_LAG = 0.03
"""For a success that shows no sign of catching signals, as every job pays for the wait."""


def needed(attempt: Attempt) -> list[str]:
    if "sources" in attempt.get("staging", ()):
        return []
    paths = [file[0] for file in (*attempt.get("reads", ()), *attempt.get("files", ()))]
    paths += [files.blob_path(attempt["call"]["blobs"], key) for key in files.blobs_read(attempt)]
    if (image := attempt.get("provisions", {}).get("image", "")).startswith("/"):
        paths.append(image)
    return [path for path in paths if not is_url(path)]


def unseen(attempt: Attempt, seconds: float) -> str | None:
    """Why its files cannot be had here, after waiting so long for them."""
    missing = wait_for(needed(attempt), seconds)
    return missing and f'"{missing}" cannot be seen; it must be on a shared file system'


def signal_lag(attempt: Attempt, outcome: Outcome) -> float:
    """For how long after this outcome a signal to the node would show that it was the cause."""
    if outcome["status"] == "ok":
        return _SIGNAL_LAG if "trap" in attempt.get("script", "") else _BRIEF_LAG
    return _SIGNAL_LAG if outcome["status"] == "exit" else 0.0


def overrule(outcome: Outcome, status: Status, message: str) -> None:
    """Replace what the job itself reported. What it made is not to be published."""
    outcome["status"], outcome["message"] = status, message
    outcome.pop("outputs", None)
    outcome.pop("result", None)


def is_own_word(outcome: Outcome) -> bool:
    """Whether the job ended by itself, so that something which it did not notice may be the cause."""
    return outcome["status"] in ("ok", "exit", "missing-output")


def blame_memory(outcome: Outcome) -> None:
    overrule(outcome, "memory", "the kernel killed one of its processes for lack of memory")
