"""Writes the first process of a container, which takes the place of the image's entrypoint.

It reads the secret variables from stdin, so that no engine stores them, and starts the job. After
that a line on stdin sends TERM to all in the container, and the end of stdin sends KILL: a
container cannot outlive its supervisor. In its box it leaves `started`, then `usage` and `status`.
While processes of the job are still there, it names them in `left`, and creates `open` if one has
an output open. When none is, it creates `alone`.
"""

from __future__ import annotations

import json
import os

from ..base import files
from ..process import script
from ..process.script import quote
from . import calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt
    from ..setup.order import Order

_USAGE = (
    "memory.events",
    "memory.peak",
    "cpu.stat",
    "memory/memory.oom_control",
    "memory/memory.max_usage_in_bytes",
    "cpuacct/cpuacct.usage",
)
"""The container's own counters, in both versions of cgroups."""

# It can do with the shell's built-ins alone. `kill -1` is safe only where we are the first process,
# or that says so. Elsewhere the job's processes are those that have its BATCHYARD_BOX.
_SHELL = """\
box={box}
: > "$box/started"
IFS= read -r batchyard_secrets || exit
trap : TERM
everyone=${{1:-0}}; [ $$ != 1 ] || everyone=-1
exec 8<&0 </dev/null
(trap '' TERM; while read -r _; do kill -TERM $everyone; done; kill -KILL $everyone) <&8 >/dev/null 2>&1 &
batchyard_watcher=$!
exec 8<&-
(
export BATCHYARD_BOX="$box"
[ -w "${{HOME-}}" ] || export HOME="$box/home"
cd {cwd} 2>/dev/null || {{ : > "$box/no-cwd"; exit 1; }}
batchyard_break='
'
eval "$batchyard_secrets"
{start}
)
code=$?
box={box}
for name in {usage}; do
    [ ! -r /sys/fs/cgroup/$name ] || while read -r line; do echo "$name $line"; done < /sys/fs/cgroup/$name
done > "$box/usage"
echo $code > "$box/status"
exec >/dev/null 2>&1
is_left() {{
    case $1 in /proc/$$|/proc/$batchyard_watcher) return 1 ;; esac
    [ $$ != 1 ] || return 0
    while IFS= read -r line || [ -n "$line" ]; do
        case $line in *"BATCHYARD_BOX=$box"*) return 0 ;; esac
    done < "$1/environ"
    return 1
}}
while :; do
    names=
    for each in /proc/[0-9]*; do
        is_left "$each" && read -r name < "$each/comm" || continue
        names="$names$name/"
        case $(ls -l "$each/fd") in *{outputs}/*|*{real_outputs}/*) : > "$box/open" ;; esac
    done
    [ -n "$names" ] || break
    [ "$names" = "${{batchyard_named-}}" ] || echo "$names" >> "$box/left"
    batchyard_named=$names
    sleep 0.1 || sleep 1 || wait
done
: > "$box/alone"
exit $code
"""
_ATTENDED = """\
box={box}
[ -w "${{HOME-}}" ] || export HOME="$box/home"
cd {cwd}
batchyard_break='
'
. "$1"
{start}
"""
"""With a person at stdin, and the greeting in the file that its argument names."""


class Entrypoint:
    """The `command` to give the engine, and the `greeting` to send to its stdin."""

    def __init__(self, command: list[str], greeting: bytes) -> None:
        self.command, self.greeting = command, greeting


def _exports(variables: dict[str, str]) -> str:
    return "".join(f"export {name}={quote(text)}; " for name, text in variables.items())


def launch_lines(command: list[str], variables: dict[str, str]) -> str:
    return f"{_exports(variables)}exec {' '.join(map(quote, command))}"


def bash_or_sh(box: str, with_bash: str, with_sh: str | None) -> str:
    """Lines that choose by what the image has. Without `with_sh`, the job cannot do without."""
    mark = f": > {quote(box + '/no-bash')}"
    return f"if command -v bash >/dev/null; then {with_bash}; fi\n{mark}\n{with_sh or 'exit 1'}"


def under_sh(command: list[str]) -> list[str]:
    """A command of `script`'s that needs bash only to run setup lines, without it."""
    return ["sh", *command[2:]] if command[:2] == ["bash", "--norc"] else command


def call_lines(command: list[str], box: str) -> str:
    """The lines that start the `command` of a call with setup lines."""
    return bash_or_sh(box, launch_lines(command, {}), launch_lines(under_sh(command), {}))


def shell_entry(
    order: Order,
    start: str,
    variables: dict[str, str],
    first: dict[str, str],
    secrets: dict[str, str],
    attended: bool = False,
) -> Entrypoint:
    """`start` is the lines that become the job. `first` goes to the front of search paths."""
    box, outputs = order.box, order.private or f"{order.box}/none"
    # A provider's container keeps its image's umask: no mode leaves that machine.
    umask = "" if "placed" in order.provisions else f"umask {files.umask():03o}; "
    paths = "".join(f'export {n}={quote(f)}"${{{n}:+:${n}}}"; ' for n, f in first.items())
    text = (_ATTENDED if attended else _SHELL).format(
        box=quote(box),
        cwd=quote(variables["PWD"]),
        usage=" ".join(_USAGE),
        outputs=quote(outputs),
        real_outputs=quote(os.path.realpath(outputs)),
        start=f"{umask}{_exports(variables)}{paths}\n{start}",
    )
    files.write_whole(f"{box}/entry", os.fsencode(text))
    greeting = _exports(secrets).replace("\n", "'\"$batchyard_break\"'")
    return Entrypoint(["sh", f"{box}/entry"], os.fsencode(greeting) + b"\n")


def python_entry(
    box: str,
    command: list[str],
    variables: dict[str, str],
    first: dict[str, str],
    secrets: dict[str, str],
    outputs: str = "",
) -> Entrypoint:
    """For a `command` that starts Python, in an image that may have nothing else."""
    entry: dict[str, object] = {
        "command": command,
        "variables": variables,
        "first": first,
        "usage": _USAGE,
    }
    entry |= {"outputs": outputs, "umask": files.umask()}
    files.write_whole(f"{box}/entry", json.dumps(entry).encode())
    program = ["python3", "-S", calls.place_program(box), "init", box]
    return Entrypoint(program, json.dumps(secrets).encode() + b"\n")


def read_status(box: str) -> int | None:
    try:
        with open(f"{box}/status") as file:
            return int(file.read())
    except (FileNotFoundError, ValueError):
        return None


def read_leftovers(box: str) -> tuple[list[str], bool]:
    """The names of the processes that the job has left, and whether one had an output open."""
    try:
        with open(f"{box}/left", errors="replace") as file:
            # Lines are appended, as a file that is written anew is empty for an instant.
            names = file.read().strip().rpartition("\n")[2].split("/")[:-1]
    except FileNotFoundError:
        names = []
    return names, os.path.exists(f"{box}/open")


def read_usage(box: str) -> tuple[dict[str, float], bool]:
    """The outcome's figures, and whether the kernel killed a process for lack of memory."""
    try:
        with open(f"{box}/usage") as file:
            lines = [line.strip().rpartition(" ") for line in file]
    except FileNotFoundError:
        return {}, False
    counts = {name: int(number) for name, _, number in lines if number.isdigit()}
    usage: dict[str, float] = {}
    if peak := counts.get("memory.peak") or counts.get("memory/memory.max_usage_in_bytes"):
        usage["peak_memory"] = peak
    if cpu := 1000 * counts.get("cpu.stat usage_usec", 0) or counts.get("cpuacct/cpuacct.usage"):
        usage["cpu_seconds"] = round(cpu / 1e9, 3)
    kills = counts.get("memory.events oom_kill") or counts.get("memory/memory.oom_control oom_kill")
    return usage, bool(kills)


def script_lines(attempt: Attempt, private: str, box: str) -> str:
    """The lines that start a job's script: under bash where the image has it, else under sh."""
    if "shell" in attempt:
        command, exported = script.shell_command(attempt, private, box)
        if command == under_sh(command) or attempt["shell"].split()[0] == "bash":
            return launch_lines(command, exported)
        with_sh = launch_lines(under_sh(command), exported)
        return bash_or_sh(box, launch_lines(command, exported), with_sh)
    with_bash = launch_lines(*script.shell_command(attempt, private, box))
    if arrays_used(attempt):
        return bash_or_sh(box, with_bash, None)
    os.mkdir(f"{box}/sh")
    plain = script.shell_command(attempt | {"shell": "sh"}, private, f"{box}/sh")
    return bash_or_sh(box, with_bash, launch_lines(*plain))


def arrays_used(attempt: Attempt) -> list[str]:
    """The lists that its script reads as arrays."""
    names = [
        name
        for values in (attempt.get("inputs"), attempt.get("outputs"), attempt.get("params"))
        for name, value in (values or {}).items()
        if isinstance(value, list | dict)
    ]
    text = attempt.get("script", "").replace("${#", "${").replace("${!", "${")
    return [name for name in names if f"${{{name}[" in text or f"${{{name}_keys[" in text]
