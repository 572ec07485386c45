"""Writes what gives the user a prompt in an attempt: a shell with its variables."""

import os
import sys
from typing import TYPE_CHECKING

from batchyard.runtime.base import files
from batchyard.runtime.containers import entry
from batchyard.runtime.process import script
from batchyard.runtime.process.script import quote
from batchyard.runtime.setup.order import Order

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Attempt

SCRIPT = "BATCHYARD_SCRIPT"
"""The variable with the path of a copy of the script."""
_SET_BASH_ENV = """export BATCHYARD_BASH_ENV="${BASH_ENV-}" BASH_ENV='${BATCHYARD_RC}'; """
_RESTORE_BASH_ENV = 'BASH_ENV=$BATCHYARD_BASH_ENV; [ -n "$BASH_ENV" ] || unset BASH_ENV'


def _write(path: str, *lines: str) -> str:
    files.write_whole(path, os.fsencode("\n".join(lines)))
    return path


def _job_function(attempt: "Attempt", private: str, box: str) -> str:
    """Under the user's own kind of shell it is a subshell, so it has all that setup defined."""
    if attempt.get("shell", "bash") in ("bash", "sh"):
        pipefail = "(set -o pipefail) 2>/dev/null && set -o pipefail; "
        strict = f"set -eu; {pipefail}" * attempt.get("strict", True)
        return f'job() ( {strict}set "$@" --; . "${SCRIPT}" ) </dev/null'
    bare = attempt.copy()
    bare.pop("setup", None)
    words = attempt["shell"].split()
    if os.path.basename(words[0]) not in script.ARRAY_SHELLS + script.PLAIN_SHELLS:
        return f'job() {{ {" ".join(map(quote, words))} "$@" "${SCRIPT}"; }} </dev/null'
    os.mkdir(f"{box}/job")
    bare["script"] = f'. "${SCRIPT}"'
    command, _ = script.shell_command(bare, private, f"{box}/job")
    return f"job() {{ {' '.join(map(quote, command))}; }} </dev/null"


def shell_lines(order: Order) -> str:
    """Lines for `sh` that become a bash that reads stdin, or failing that another `sh`."""
    attempt, box = order.attempt, order.box
    values = script.file_values(attempt, order.private) | attempt.get("params", {})
    exported, with_arrays = script.declare(values, box, arrays=True)
    exported[SCRIPT] = _write(f"{box}/script", attempt["script"])
    rest = []
    if "setup" in attempt:
        rest += [f". {quote(_write(f'{box}/setup', attempt['setup']))}", "set +eu"]
    rest += [
        _job_function(attempt, order.private, box),
        f"HISTFILE={quote(f'{box}/history')}",
        "unset PROMPT_COMMAND",  # Apptainer's would put its own prompt back.
        "PS1='(debug) $ '",
        "",
    ]
    if sys.stdin.isatty():
        for_bash = _write(f"{box}/bashrc", *with_arrays, *rest)
        bash, sh = entry.launch_lines(["bash", "--rcfile", for_bash, "-i"], exported), ["sh", "-i"]
    else:
        # With -i, bash would print prompts, and complain that it has no terminal.
        for_bash = _write(f"{box}/bashrc", _RESTORE_BASH_ENV, *with_arrays, *rest)
        bash = entry.launch_lines(["bash", "--norc", "-s"], exported | {"BATCHYARD_RC": for_bash})
        bash = _SET_BASH_ENV + bash
        sh = ["sh", "-i", "+m"]
    plain = script.declare(values, box, arrays=False)[1]
    # `sh` expands the name in ENV, and once is all that it may.
    for_sh = {"BATCHYARD_RC": _write(f"{box}/shrc", "unset ENV", *plain, *rest)}
    return entry.bash_or_sh(
        box, bash, entry.launch_lines(sh, exported | for_sh | {"ENV": "${BATCHYARD_RC}"})
    )
