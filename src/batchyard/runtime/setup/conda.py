"""Puts a job in its conda environment, which the driver has built. It knows nothing of channels."""

from __future__ import annotations

import os
import sys

from ..base.errors import FailAttempt
from ..process.script import quote
from ..protocol import ACTIVATION, needs_supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt
    from .order import Order

LINKED = "conda-meta/batchyard-linked"
"""In an environment: says that its files are in place, and lists the post-link scripts to run."""
_MACHINES = {"x86_64": "64", "amd64": "64", "arm64": "aarch64"}


def this_platform(system: str = sys.platform) -> str:
    """As conda names it, such as "linux-64" or "osx-arm64"."""
    machine = _MACHINES.get(os.uname().machine, os.uname().machine)
    return f"osx-{machine.replace('aarch', 'arm')}" if system == "darwin" else f"linux-{machine}"


def is_whole(prefix: str) -> bool:
    return os.path.exists(f"{prefix}/{ACTIVATION}")


def check_platform(platform: str, has_engine: bool = False) -> None:
    here = this_platform("linux" if has_engine else sys.platform)
    if platform != here:
        raise FailAttempt(
            "setup",
            f"its environment is for {platform}, and its machine is {here}; "
            f'give its target the setting platform = "{here}"',
        )


def finish(order: Order) -> None:
    """In a supervisor: complete the environment if that is left to a job, and activate it."""
    if conda := order.provisions.get("conda"):
        check_platform(conda["platform"], "engines" in order.provisions)
        if not is_whole(conda["prefix"]):
            from .prefixes import finish_here

            finish_here(conda)
        order.attempt = activated(order.attempt, "engines" in order.provisions)


def activated(attempt: Attempt, has_engine: bool = False) -> Attempt:
    """A copy whose first setup lines are the activation, which then works wherever they do."""
    attempt, conda = attempt.copy(), attempt["provisions"]["conda"]
    prefix = conda["prefix"]
    check_platform(conda["platform"], has_engine)
    if not is_whole(prefix):
        raise FailAttempt(
            "setup",
            f'its environment is not in "{prefix}"; run the batch again, with a folder in the '
            "setting environments that the job's machine can see",
        )
    if "call" in attempt and "setup" not in attempt and not needs_supervisor(attempt):
        return attempt  # `python_command` activates it, so that a fork server can serve the call.
    # A package's activation script may use the name of one of the job's values for its own ends.
    groups = (attempt.get("inputs"), attempt.get("outputs"), attempt.get("params"))
    names = [
        name
        for values in groups
        for name, value in (values or {}).items()
        if "script" in attempt and not isinstance(value, list | dict)
    ]
    lines = [
        *(f"batchyard_kept_{name}=${{{name}-}}" for name in names),
        f"set +e; . {quote(f'{prefix}/{ACTIVATION}')}; set -e",
        *(f"{name}=$batchyard_kept_{name}" for name in names),
    ]
    # On one line, so that an error in the user's own setup lines has the right number.
    attempt["setup"] = f"{'; '.join(lines)}; {attempt.get('setup', '')}"
    program, *arguments = attempt.get("shell", "").split() or [""]
    if program and " " not in prefix and os.path.isfile(f"{prefix}/bin/{program}"):
        attempt["shell"] = " ".join([f"{prefix}/bin/{program}", *arguments])
    return attempt
