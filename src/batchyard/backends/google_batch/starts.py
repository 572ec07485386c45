"""Says why a task failed before its attempt began. No I/O.

The service keeps error texts in its logs. Its events tell only how each named runnable ended.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from batchyard.runtime.cloud import EXIT_UNFIT

_OURS = ("script", "pull", "job", "stager")
"""The display names that `runnables.py` gives. The last two stage, and so end the job."""
_UNFIT = (
    "the service account needs roles/storage.objectAdmin on the workdir's bucket, and an image "
    "that stages needs Python 3.11 or later"
)
_NO_PROGRAM = (126, 127)
_ANY_LACK = "its image lacks sh, sleep or python3, or a runnable's program"
_ANY_CAUSE = "an image could not be pulled, a secret could not be read, or a runnable failed"


def why_not_started(code: int, runnables: Sequence[Any], ends: Mapping[str, int]) -> str:
    """`runnables` are the SDK's messages, and `ends` their exit codes by display name."""
    suspects = _suspects(code, runnables, ends)
    ours = [each for each in suspects if each.display_name in _OURS]
    if code == EXIT_UNFIT and (ours or not suspects):
        return _UNFIT
    causes = list(map(_lack, ours)) if code in _NO_PROGRAM else _unreadable(ours)
    for name in (each.display_name for each in suspects if each.display_name not in _OURS):
        causes.append(f'its runnable "{name}" failed' if name else "one of its runnables failed")
    if not causes:
        return _ANY_LACK if code in _NO_PROGRAM else _ANY_CAUSE
    return "most likely " * bool(ours) + ", or ".join(dict.fromkeys(causes))


def is_lasting(code: int, runnables: Sequence[Any], ends: Mapping[str, int]) -> bool:
    """Whether another attempt would fail too. No event tells a missing image from a broken pull."""
    suspects = _suspects(code, runnables, ends)
    is_the_users = bool(suspects) and all(each.display_name not in _OURS for each in suspects)
    return is_the_users or code in (EXIT_UNFIT, *_NO_PROGRAM)


def _suspects(code: int, runnables: Sequence[Any], ends: Mapping[str, int]) -> list[Any]:
    """The runnable that ended with the task's code, or else all that are not known to have ended."""
    found = []
    for runnable in runnables:
        name = runnable.display_name
        if runnable.ignore_exit_status:
            continue
        if ends.get(name) == code:
            return [runnable]
        if name not in ends:
            found.append(runnable)
        if name in _OURS[-2:]:
            break
    return found


def _either(names: Iterable[str]) -> str:
    return " or ".join(f'"{name}"' for name in dict.fromkeys(names) if name)


def _lack(runnable: Any) -> str:
    container = runnable.container
    needed = "sh or sleep" if runnable.display_name == "pull" else "python3"
    if container.entrypoint not in ("", "sh", "python3"):
        needed += f" or {container.entrypoint}"
    return f'the image "{container.image_uri}" lacks {needed}'


def _unreadable(runnables: Sequence[Any]) -> list[str]:
    causes = []
    if images := _either(each.container.image_uri for each in runnables):
        causes.append(f"the image {images} could not be pulled")
    if secrets := _either(s for r in runnables for s in r.environment.secret_variables.values()):
        causes.append(f"the secret {secrets} could not be read")
    return causes
