"""The states of a job, and why one failed."""

from enum import StrEnum


class State(StrEnum):
    """Where a job stands. It compares equal to its word: `job.state == "failed"`."""

    WAITING = "waiting"
    """For its parents, for room on its target, or for the pause before a retry to pass."""
    QUEUED = "queued"
    """Its target has the attempt, and has not started it."""
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    """It ran, and its outputs are published."""
    REUSED = "reused"
    """Nothing that it depends on has changed since it last succeeded."""
    FAILED = "failed"
    SKIPPED = "skipped"
    """A job that it needs did not succeed."""
    CANCELLED = "cancelled"


DONE = frozenset({State.SUCCEEDED, State.REUSED})
REASONS = ("exit", "timeout", "memory", "preempted", "lost", "missing-output", "setup")
