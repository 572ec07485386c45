"""Turns an attempt into a command line and an environment. Values travel beside the script."""

from __future__ import annotations

import os

from ..protocol import ACTIVATION, SCRIPT_LIBRARIES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..protocol.records import Attempt, Value

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
ARRAY_SHELLS = ("bash", "zsh", "ksh")
PLAIN_SHELLS = ("sh", "dash", "ash")
_MOST_INLINE = 8 * 1024
"""Characters of a script on the command line, and of one value in the environment."""
_MOST_EXPORTED = 24 * 1024
_SETUP_MARK = "in-setup"
"""A file that is emptied once the setup lines have run: an image may have no `rm`."""


def quote(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def surroundings(attempt: Attempt, inherited: dict[str, str]) -> dict[str, str]:
    """The environment that like attempts have in common."""
    ranks = attempt.get("ranks", 1)
    cpus = str(-(-attempt["cpu"] // (1000 * ranks)))
    environment = dict.fromkeys(_THREAD_COUNTS, cpus) | inherited
    environment["BATCHYARD_CPUS"] = cpus
    names = ("BATCHYARD_NODES", "BATCHYARD_RANKS", "BATCHYARD_LEADER")
    allocation = attempt.get("allocation", (1, ranks, "localhost"))
    environment.update(zip(names, map(str, allocation), strict=True))
    if "unmasked" not in attempt:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(attempt.get("devices", ()))
    if (libraries := environment.pop(SCRIPT_LIBRARIES, None)) is not None and "script" in attempt:
        environment["LD_LIBRARY_PATH"] = libraries
        if not libraries:
            del environment["LD_LIBRARY_PATH"]
    if "memory" in attempt:
        environment["BATCHYARD_MEMORY_MIB"] = str(attempt["memory"] >> 20)
    return environment | attempt.get("env", {})


def names(attempt: Attempt) -> dict[str, str]:
    return {
        "BATCHYARD_JOB": attempt["job"],
        "BATCHYARD_ATTEMPT": attempt["key"],
        "BATCHYARD_TRY": str(attempt.get("retry", 0) + 1),
    }


def own_variables(attempt: Attempt, scratch: str) -> dict[str, str]:
    """The environment that is one attempt's own."""
    variables = names(attempt)
    variables["BATCHYARD_SCRATCH"] = scratch
    variables["PWD"] = attempt.get("cwd", scratch)
    if "checkpoint" in attempt:
        variables["BATCHYARD_CHECKPOINT"] = attempt["checkpoint"]
    return variables


def items_of(value: Value) -> list[str | None]:
    if isinstance(value, dict):
        return value["items"]
    return value if isinstance(value, list) else [value]


def mapped(value: Value, change: Callable[[str], str]) -> Value:
    """`value` with each of its paths changed."""
    if isinstance(value, dict):
        return {"keys": value["keys"], "items": [item and change(item) for item in value["items"]]}
    if isinstance(value, list):
        return [item and change(item) for item in value]
    return value and change(value)


def file_values(attempt: Attempt, private: str) -> dict[str, Value]:
    """The inputs, and the outputs at their places in the `private` folder."""
    values = dict(attempt.get("inputs", ()))
    for name, value in attempt.get("outputs", {}).items():
        values[name] = mapped(value, f"{private}/".__add__)
    return values


def _write(folder: str, name: str, text: str) -> str:
    path = f"{folder}/{name}"
    with open(path, "wb") as file:
        file.write(text.encode())
    return path


def declare(
    values: dict[str, Value], folder: str, arrays: bool
) -> tuple[dict[str, str], list[str]]:
    """The variables to export, and shell lines that set the others."""
    exported, lines, room = {}, [], _MOST_EXPORTED
    for name, value in values.items():
        if value is None or isinstance(value, str):
            text = value or ""
            if len(text) <= min(_MOST_INLINE, room):
                exported[name] = text
                room -= len(text)
            else:
                lines.append(f"unset {name}; {name}={quote(text)}")
            continue
        lists = {name: [item or "" for item in items_of(value)]}
        if isinstance(value, dict):
            lists[f"{name}_keys"] = [str(key) for key in value["keys"]]
        for variable, items in lists.items():
            listing = "".join(f"{item}\n" for item in items)
            exported[f"{variable}_file"] = _write(folder, f"{variable}.list", listing)
            if arrays:
                lines.append(f"unset {variable}; {variable}=({' '.join(map(quote, items))})")
    return exported, lines


def _setup_lines(setup: str, folder: str) -> str:
    # Activation scripts read variables that are not set, so -u is off. A failure still counts.
    mark = quote(_write(folder, _SETUP_MARK, "yes"))
    return f"set -e; . {quote(_write(folder, 'setup', setup))}; set +e; : >| {mark}; "


def failed_in_setup(folder: str) -> bool:
    """Whether a process that has ended did not get past its setup lines."""
    try:
        return bool(os.path.getsize(f"{folder}/{_SETUP_MARK}"))
    except OSError:
        return False


def shell_command(attempt: Attempt, private: str, folder: str) -> tuple[list[str], dict[str, str]]:
    """The command that runs a script, and its variables. What else it needs goes into `folder`."""
    program = attempt["shell"].split() if "shell" in attempt else ["bash"]
    name = os.path.basename(program[0])
    is_shell = name in ARRAY_SHELLS or name in PLAIN_SHELLS
    values = file_values(attempt, private) | attempt.get("params", {})
    exported, lines = declare(values, folder, arrays=name in ARRAY_SHELLS)
    if lines and not is_shell:
        raise ValueError(f"a value is too large for the environment, which is all that {name} gets")
    script = attempt["script"]
    # All that precedes the script shares its first line, so that line numbers in errors are right.
    text = f". {quote(_write(folder, 'variables', chr(10).join(lines)))}; " if lines else ""
    if "setup" in attempt:
        text += _setup_lines(attempt["setup"], folder)
    if not is_shell:
        command = [*program, _write(folder, "script", script)]
        return (
            ["bash", "--norc", "-c", text + 'exec "$@"', "setup", *command] if text else command
        ), exported
    if attempt.get("strict", True):
        pipefail = "(set -o pipefail) 2>/dev/null && set -o pipefail; "
        text += "set -euo pipefail; " if name in ARRAY_SHELLS else f"set -eu; {pipefail}"
    if len(script) > _MOST_INLINE:
        script = f". {quote(_write(folder, 'script', script))}"
    if name == "bash":
        # Under ssh, `bash -c` would read ~/.bashrc.
        program.insert(1, "--norc")
    return [*program, "-c", text + script, "script"], exported


def package_home() -> str:
    """What to put on `sys.path` to import this runtime, as batchyard may not be installed."""
    package = os.path.dirname(os.path.abspath(__file__))
    return os.path.normpath(package + "/.." * (1 + str(__package__).count(".")))


def python_command(attempt: Attempt, folder: str, module: str = "interpreter") -> list[str]:
    """The command that runs one of our modules in the Python of a call."""
    load = f"from batchyard.runtime.python.{module} import main"
    boot = f"import sys; sys.path.append(sys.argv[1]); {load}; sys.path.pop(); main()"
    python, arguments = attempt["call"]["python"], ["-c", boot, package_home()]
    conda = attempt.get("provisions", {}).get("conda")
    if conda or "own_packages" in attempt["call"]:
        # The driver's cloudpickle, whichever the environment has.
        boot = "import sys; sys.path.insert(0, sys.argv[1]); import cloudpickle; "
        library = conda["library"] if conda else package_home()
        arguments = ["-c", f"{boot}{load}; del sys.path[0]; main()", library]
        if conda and "setup" not in attempt:
            shell = ["/usr/bin/env", "bash", "--norc", "-c", '. "$0"; exec "$@"']
            return [*shell, f"{conda['prefix']}/{ACTIVATION}", python, "-P", *arguments]
    if "setup" not in attempt:
        return [python, "-P", *arguments]
    return after_setup(attempt["setup"], folder, [python, *arguments])


def after_setup(setup: str, folder: str, command: list[str]) -> list[str]:
    """Run a Python's `command` after the setup lines, in another Python if they activate one."""
    text = (
        "batchyard_before=$(command -v python3); "
        + _setup_lines(setup, folder)
        + "batchyard_python=$(command -v python3); "
        '[ "$batchyard_python" != "$batchyard_before" ] || batchyard_python=$1; '
        'shift; exec "$batchyard_python" "$@"'
    )
    return ["bash", "--norc", "-c", text, "setup", *command]
