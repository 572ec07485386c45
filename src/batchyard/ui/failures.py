"""Explains failures briefly: the job, the cause, the end of its stderr, and where its files are."""

import os
import re
import shlex
import signal
from collections.abc import Sequence

from batchyard.core.report import Report
from batchyard.core.spec import JobSpec
from batchyard.core.units import counted
from batchyard.journal.layout import Layout

_STDERR_LINES = 10
_WIDTH = 240
_MOST_KINDS = 4
_NOT_FOUND = (
    r"(?i)no such file|not found|can't open|cannot (open|access|stat|find)|could not (open|find)"
    r"|couldn't open|does not exist|failed to open|unable to open|no module named"
)
_UNSET = r"(\w+): (?:unbound variable|parameter not set)"

Failed = tuple[JobSpec, Report]


def cause_of(report: Report) -> str:
    assert report.failure
    message, code = report.failure.message, report.exit_code
    if report.failure.reason != "exit" or code is None:
        return message
    if message.startswith(("raised ", "called ")):
        return message.partition("\n")[0][:_WIDTH]
    text = f"exit code {code}"
    if code - 128 in signal.valid_signals():
        meaning = str(signal.strsignal(code - 128)).partition(":")[0].lower()
        text += f" (signal {code - 128}: {meaning})"
    return text if message.startswith("exit code") else f"{message}, with {text}"


def _end_of_stdout(report: Report, layout: Layout) -> str:
    try:
        with open(f"{layout.attempt(report.key)}/stdout", "rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 4096, 0))
            return log.read().decode(errors="replace")
    except OSError:
        return ""


def _last_lines(text: str) -> list[str]:
    # Of a line that was redrawn, such as a progress bar, a terminal would show the last form.
    lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n")]
    lines = [line for line in lines if line.strip()][-_STDERR_LINES:]
    return [line if len(line) <= _WIDTH else f"{line[:150]} ... {line[-80:]}" for line in lines]


def _undeclared_file(spec: JobSpec, stderr: str, root: str) -> str | None:
    """A file of the project that the job looked for in its scratch folder."""
    if spec.options.cwd:
        return None
    for line in reversed(stderr.splitlines()):
        if not re.search(_NOT_FOUND, line):
            continue
        line = re.sub(r"/[^'\"]*?/\d+/\d+/scratch/", "", line)
        words = re.findall(r"['\"‘`]([^'\"’]+)['\"’]", line)  # noqa: RUF001
        if "No module named" in line:
            words = [word.replace(".", "/") + ending for word in words for ending in (".py", "")]
        words += re.sub(r"^script: line \d+: ", "", line).split(": ") + re.findall(
            r"[\w./+-]+", line
        )
        for word in words:
            path: str = os.path.normpath(word)
            is_declared = any((path + "/").startswith(f"{file}/") for file in spec.options.files)
            is_named = "/" in path or "." in path or spec.call or path in spec.script
            if is_named and not is_declared and not path.startswith(("/", ".")):
                if os.path.exists(os.path.join(root, path)):
                    return path
    return None


def _pasted_path(spec: JobSpec, stderr: str, root: str) -> str | None:
    """A path in the project that the script spells out, as an f-string does, and did not find."""
    for line in reversed(stderr.splitlines()):
        found = re.search(re.escape(root) + r"/([^\s'\":]+)", line)
        if found and found[0] in spec.script and re.search(_NOT_FOUND, line):
            return os.path.basename(found[1]) if found[1].startswith(".") else found[1]
    return None


def _hint(spec: JobSpec, report: Report, layout: Layout) -> str | None:
    assert report.failure
    reason, stderr = report.failure.reason, report.failure.stderr
    if "No space left on device" in stderr or "Disk quota exceeded" in stderr:
        return "the disk is full; earlier outputs are as they were. Free some space and run again"
    if path := _undeclared_file(spec, stderr, layout.root):
        return (
            f'"{path}" is in the project, but a job starts in an empty folder; '
            f'add files=["{path}"], or declare it as an input or output'
        )
    if path := _pasted_path(spec, stderr, layout.root):
        return (
            f'the path of "{path}" is pasted into the script, so the job neither waits for it nor '
            "is given it; declare it as an input or output, and use that variable"
        )
    if reason == "exit" and report.exit_code == 141 and not spec.call:
        return (
            "a broken pipe: a program was still writing when the next one (head?) had stopped "
            "reading. If that is intended, set strict=False"
        )
    if reason == "memory":
        return "ask for more memory, or set retries: each retry after this gets twice as much"
    if reason == "exit" and (match := re.search(_UNSET, stderr)):
        return f'"${match[1]}" is not among its inputs, outputs, params or env'
    is_scripts_own = reason in ("exit", "missing-output") and spec.options.shell == "bash"
    for variable in spec.inputs + spec.outputs + spec.params if is_scripts_own else ():
        name = variable.name
        if f"{{{name}}}" in spec.script and not re.search(rf"\$\{{?{name}\b", spec.script):
            return f'{{{name}}} is not filled in in a script; write "${name}" in its place'
    return None


def _gist(report: Report) -> str:
    """The last line of stderr, without what differs between like failures."""
    assert report.failure
    last = report.failure.stderr.rstrip().rpartition("\n")[2] or report.failure.message
    return re.sub(r"\"[^\"]*\"|'[^']*'|\S*[/\d.]\S*", "_", last[-_WIDTH:])


def _alike(failed: Sequence[Failed]) -> list[list[Failed]]:
    """Failures by kind: by cause and last words or, where those name each job's own data, group."""
    groups: dict[object, dict[object, list[Failed]]] = {}
    for spec, report in failed:
        cause = (report.failure and report.failure.reason, report.exit_code, report.tolerated)
        by_gist = groups.setdefault((spec.group, cause), {})
        by_gist.setdefault((cause, _gist(report)), []).append((spec, report))
    kinds: dict[object, list[Failed]] = {}
    for group, by_gist in groups.items():
        is_varied = sum(len(kind) == 1 for kind in by_gist.values()) > _MOST_KINDS
        for gist, kind in by_gist.items():
            kinds.setdefault(group if is_varied and len(kind) == 1 else gist, []).extend(kind)
    return sorted(kinds.values(), key=lambda kind: kind[0][1].tolerated)


def describe_failures(failed: Sequence[Failed], layout: Layout) -> list[str]:
    kinds = _alike(failed)
    lines = [line for kind in kinds[:_MOST_KINDS] for line in _entry(kind, layout)]
    if rest := sum(map(len, kinds[_MOST_KINDS:])):
        lines.append(f"and {counted(rest, 'more job')} failed otherwise; see `batchyard status`")
    if tried := next((kind[0][1] for kind in kinds if _was_started(kind[0][1])), None):
        ending = "-- " * tried.name.startswith("-") + shlex.quote(tried.name)
        lines.append(f"to try it by hand: batchyard debug {ending}")
    return lines


def _was_started(report: Report) -> bool:
    """If not, as when Slurm refused it, trying it by hand shows nothing."""
    assert report.failure
    return bool(report.key) and (report.failure.reason != "setup" or report.exit_code is not None)


def _entry(kind: Sequence[Failed], layout: Layout) -> list[str]:
    spec, report = kind[0]
    notes = [f"after {report.attempts} attempts"] * (report.attempts > 1)
    notes += ["which is allowed"] * report.tolerated
    heading = f'job "{report.name}" failed{"".join(", " + note for note in notes)}: '
    lines = [heading + cause_of(report)]
    if len(kind) > 1:
        others = ", ".join(f'"{other.name}"' for _, other in kind[1:3]) + ", ..." * (len(kind) > 3)
        lines.append(f"  {len(kind):,} jobs failed like this; the others: {others}")
    assert report.failure
    text = report.failure.stderr
    if report.key and not text.strip() and (text := _end_of_stdout(report, layout)):
        lines.append("  its stderr is empty; its stdout ends:")
    lines += [f"  | {line}" for line in _last_lines(text)]
    if hint := _hint(spec, report, layout):
        lines.append(f"  hint: {hint}")
    if report.key and os.path.isdir(folder := layout.attempt(report.key)):
        lines.append(f"  logs and files: {_from_here(folder)}")
    return lines


def _from_here(path: str) -> str:
    try:
        return path.removeprefix(os.getcwd() + "/")
    except OSError:
        return path
