"""The errors that Hail Batch's users catch, and the warning for what cannot be honoured."""

import os
import subprocess
import sys
import warnings
from types import FrameType

import batchyard


class BatchException(batchyard.InvalidInput):
    """A pipeline was refused before any of its jobs started.

    >>> issubclass(BatchException, batchyard.BatchyardError)
    True
    """


class JobsFailed(batchyard.BatchFailed, subprocess.CalledProcessError):
    """A job failed. `returncode`, `cmd` and `stderr` are those of the first that did.

    >>> issubclass(JobsFailed, subprocess.CalledProcessError)
    True
    """

    def __str__(self) -> str:
        return str(self.args[0])


class NotHonoured(UserWarning):
    """An option of Hail's has no effect here.

    >>> warnings.simplefilter("error", NotHonoured)  # doctest: +SKIP
    """


def _caller() -> tuple[FrameType, int]:
    """The nearest frame of the pipeline's own code, and how far up it is."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def here() -> str:
    """The line of the pipeline that is being carried out."""
    frame, _ = _caller()
    return f"{frame.f_code.co_filename.removeprefix(os.getcwd() + '/')}, line {frame.f_lineno}"


def refusal(cause: str) -> BatchException:
    return batchyard.without_traceback(BatchException(f"{here()}: {cause}"))


def warn(message: str, category: type[Warning] = NotHonoured) -> None:
    warnings.warn(message, category, stacklevel=_caller()[1])


def warn_of_unused(instead: str, **options: object) -> None:
    """Name each of `options` that was given."""
    for name, value in options.items():
        if value is not None:
            warn(f"{name} has no effect here: {instead}")
