"""Whether, when and with how much memory a job is tried again. Each cause has its own budget."""

from msgspec import Struct

from .options import Options

_VOID_RETRIES = 1
"""Retries after an input changed under the job. Few, as the job itself may be writing to it."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0


class Budget(Struct, gc=False):
    """The retries that one job has used in this run."""

    own: int = 0
    machine: int = 0
    void: int = 0

    def spend(self, status: str, options: Options, exit_code: int | None = None) -> float | None:
        """The pause before the next attempt after one that ended as `status`, or None to give up.

        >>> budget = Budget()
        >>> [budget.spend("exit", Options(retries=2)) for _ in range(3)]
        [0.5, 1.0, None]
        """
        if status == "unstarted":
            return 0.0
        if status == "killed":
            return None  # Somebody ended it on purpose.
        if status == "void":
            self.void += 1
            return 0.0 if self.void <= _VOID_RETRIES else None
        if status in ("preempted", "lost", "cancelled"):
            self.machine += 1
            return _pause(self.machine - 1) if self.machine <= options.machine_retries else None
        if (
            options.retry_on
            and status not in options.retry_on
            and exit_code not in options.retry_on
        ):
            return None
        self.own += 1
        return _pause(self.own) if self.own <= max(options.retries, options.steps) else None


def _pause(failures: int) -> float:
    return min(_FIRST_PAUSE * 2.0 ** min(failures - 1, 16), _LONGEST_PAUSE) if failures else 0.0


def doubled(asked: int, peak: int, ceiling: int) -> int:
    """The memory for the attempt after a memory kill. A job that asked for none counts its peak."""
    return max(asked, min(2 * (asked or peak), ceiling))
