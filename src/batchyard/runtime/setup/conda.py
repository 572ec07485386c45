"""Puts a job in its conda environment, which the driver has built. It knows nothing of channels."""

from __future__ import annotations

import os
import sys

from ..base.errors import FailAttempt
from ..process.script import quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .order import Order

ACTIVATION = "conda-meta/batchyard-activate.sh"
"""Within an environment. It is written last, so an environment that has it is whole."""
LINKED = "conda-meta/batchyard-linked"
"""Says that all files are in place, and lists the packages' post-link scripts still to be run."""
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


def activate(order: Order) -> None:
    """Make activation the first of the attempt's setup lines, which work wherever it runs."""
    if not (conda := order.provisions.get("conda")):
        return
    attempt, prefix = order.attempt, conda["prefix"]
    check_platform(conda["platform"], "engines" in order.provisions)
    if not is_whole(prefix):
        from .prefixes import finish_here

        finish_here(conda)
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
