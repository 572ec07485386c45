"""What an attempt needs on a provider's machine: its files visible, and its outcome doubted."""

from __future__ import annotations

import os

from ..base import files
from ..base.shared_folder import wait_for
from ..protocol import SLURM_JOB, SQUEUE, is_url

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt, Outcome, Status

_SIGNAL_LAG = 0.3
"""A provider signals a job's processes one by one, so the job may die before we hear of it."""
_BRIEF_LAG = 0.03
"""For a success that shows no sign of catching signals, as every job pays for the wait."""
_WORTH_A_CALL = 2.0
"""Seconds. Shorter jobs rely on the signal alone, so that thousands do not flood the controller."""
_CALL_PATIENCE = 3.0
_ENDING = ("COMPLETING", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "DEADLINE", "PENDING")


def _needed(attempt: Attempt) -> list[str]:
    if "sources" in attempt.get("staging", ()):
        return []
    paths = [file[0] for file in (*attempt.get("reads", ()), *attempt.get("files", ()))]
    paths += [files.blob_path(attempt["call"]["blobs"], key) for key in files.blobs_read(attempt)]
    if (image := attempt.get("provisions", {}).get("image", "")).startswith("/"):
        paths.append(image)
    return [path for path in paths if not is_url(path)]


def unseen(attempt: Attempt, seconds: float) -> str | None:
    """Why its files cannot be had here, after waiting so long for them."""
    missing = wait_for(_needed(attempt), seconds)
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


def blame_memory(outcome: Outcome) -> None:
    overrule(outcome, "memory", "the kernel killed one of its processes for lack of memory")


def slurm_verdict(attempt: Attempt, outcome: Outcome) -> Status | None:
    """How to report an attempt that ended by itself while Slurm was ending its job, if so.

    A signal need not reach us: during a preemption's grace time, only `srun`'s steps get one.
    """
    squeue, job = os.environ.get(SQUEUE), os.environ.get(SLURM_JOB)
    if not (squeue and job and outcome["status"] in ("ok", "exit")):
        return None
    if outcome.get("seconds", 0) < _WORTH_A_CALL and "srun" not in attempt.get("script", ""):
        return None
    import subprocess

    command = [squeue, "--noheader", "--states=all", f"--jobs={job}", "--Format=State,PreemptTime"]
    plain = {name: text for name, text in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(command, capture_output=True, timeout=_CALL_PATIENCE, env=plain)
    except (OSError, subprocess.TimeoutExpired):
        return None  # A controller that is down ends no job.
    state, _, preempted = answer.stdout.decode(errors="replace").strip().partition(" ")
    if state == "RUNNING":
        return "preempted" if any(map(str.isdigit, preempted)) else None
    return "lost" if state in _ENDING else None
