"""Explains failures briefly: the job, the cause, an excerpt of its stderr, and where its files are."""

import os
import re
import shlex
import signal
from collections.abc import Sequence

from batchyard.core.report import Report
from batchyard.core.spec import JobSpec
from batchyard.core.units import counted
from batchyard.journal.layout import Layout
from batchyard.runtime.process.child import CUT

from .hints import hint_for
from .summaries import as_call

_FIRST_LINES, _LAST_LINES = 3, 8
_WIDTH = 240
_MOST_KINDS = 4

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


def _excerpt(text: str) -> list[str]:
    """The first lines and the last: a bad flag is named above the usage, a crash at the end."""
    # Of a line that was redrawn, such as a progress bar, a terminal would show the last form.
    lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n")]
    lines = [line for line in lines if line.strip()]
    if len(lines) > _FIRST_LINES + _LAST_LINES + 1:
        lines[_FIRST_LINES:-_LAST_LINES] = [CUT.strip()]
    return [line if len(line) <= _WIDTH else f"{line[:150]} ... {line[-80:]}" for line in lines]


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


def _named(spec: JobSpec) -> str:
    return f'"{spec.name}"{as_call(spec)}'


def _entry(kind: Sequence[Failed], layout: Layout) -> list[str]:
    spec, report = kind[0]
    notes = [f"after {report.attempts} attempts"] * (report.attempts > 1)
    notes += ["which is allowed"] * report.tolerated
    heading = f'job "{report.name}" failed{"".join(", " + note for note in notes)}: '
    lines = [heading + cause_of(report)]
    if spec.shown and spec.shown.arguments:
        lines.append(f"  it was {spec.shown}")
    if len(kind) > 1:
        others = ", ".join(_named(other) for other, _ in kind[1:3]) + ", ..." * (len(kind) > 3)
        lines.append(f"  {len(kind):,} jobs failed like this; the others: {others}")
    assert report.failure
    text = report.failure.stderr
    if report.key and not text.strip() and (text := _end_of_stdout(report, layout)):
        lines.append("  its stderr is empty; its stdout ends:")
        text = "\n".join(text.rstrip().split("\n")[-_LAST_LINES:])
    lines += [f"  | {line}" for line in _excerpt(text)]
    if hint := hint_for(spec, report, layout):
        lines.append(f"  hint: {hint}")
    if report.provider_id:
        lines.append(f"  job id: {report.provider_id}")
    if report.key and os.path.isdir(folder := layout.attempt(report.key)):
        lines.append(f"  logs and files: {_from_here(folder)}")
    return lines


def _from_here(path: str) -> str:
    try:
        return path.removeprefix(os.getcwd() + "/")
    except OSError:
        return path
