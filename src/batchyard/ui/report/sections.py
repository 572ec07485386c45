"""The parts of a report that need no script: the critical path, failures and resources."""

import os
from collections.abc import Iterable, Sequence
from itertools import chain, islice, zip_longest

from batchyard.core.states import State
from batchyard.core.units import counted, format_duration, format_size
from batchyard.ui.failures import cause_of
from batchyard.ui.markup import Markup, tag

from .facts import Facts, JobFacts, queue_seconds
from .fitting import Fit, fits

_MOST_STEPS = 40
_MOST_FAILURES = 100
_OPEN_FAILURES = 3
_LOG_TAIL = 16_384
_MOST_FITS = 100
_NONE = "\N{EN DASH}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return _NONE
    return f"{seconds * 1000:.0f}ms" if seconds < 0.9995 else format_duration(seconds)


def note(*text: object) -> Markup:
    return tag("p", *text, class_="note")


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    head = tag("thead", tag("tr", [tag("th", heading) for heading in headings]))
    body = tag("tbody", [tag("tr", [tag("td", cell) for cell in row]) for row in rows])
    return tag("div", tag("table", head, body), class_="scroll")


def _meter(share: float, text: str, is_over: bool = False) -> list[Markup]:
    fill = tag("i", style=f"width:{min(share, 1):.1%}")
    return [tag("span", fill, class_="meter" + " over" * is_over), tag("span", text)]


def _link(job: JobFacts) -> Markup:
    return tag("button", job.report.name, class_="link", data_job=job.number)


def critical_path(facts: Facts) -> list[Markup]:
    if not (path := facts.critical_path):
        return [note("No job has finished.")]
    seconds = [job.ending.seconds or 0.0 for job in path]
    longest = sorted(sorted(range(len(path)), key=lambda step: -seconds[step])[:_MOST_STEPS])
    total, most = sum(seconds), max(seconds) or 1.0
    text = (
        f"The longest chain of jobs by run time: {counted(len(path), 'job')}, {duration(total)}. "
        "However many machines it gets, the whole batch takes at least that."
    )
    if len(longest) < len(path):
        text += f" These are its {len(longest)} longest jobs."
    rows = (
        (
            step + 1,
            _link(path[step]),
            path[step].report.state,
            duration(queue_seconds(path[step].attempt)),
            _meter(seconds[step] / most, duration(seconds[step])),
        )
        for step in longest
    )
    return [note(text), _table(["Step", "Job", "State", "Queued", "Ran"], rows)]


def _log(path: str, stream: str) -> list[Markup]:
    try:
        with open(path, "rb") as log:
            size = log.seek(0, os.SEEK_END)
            log.seek(max(size - _LOG_TAIL, 0))
            text = log.read(_LOG_TAIL).decode(errors="replace")
    except OSError:
        return []
    # Of a line that was redrawn, such as a progress bar, a terminal would show the last form.
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    cut = f", the last {format_size(_LOG_TAIL)} of {format_size(size)}" if size > _LOG_TAIL else ""
    return [tag("h3", stream + cut), tag("pre", text, tabindex=0)] if size else []


def _failure(facts: Facts, job: JobFacts, is_open: bool) -> Markup:
    report, logs = job.report, []
    for stream in ("stderr", "stdout") if report.key else ():
        logs += _log(f"{facts.layout.attempt(report.key)}/{stream}", stream)
    tries = f", after {report.attempts} attempts" * (report.attempts > 1)
    cause = cause_of(report)[:2000] if report.failure else ""
    call = job.arguments and f", {job.arguments}"
    heading = tag("summary", tag("b", report.name), call, ": ", cause, tries)
    return tag("details", heading, logs or note("It left no log."), open="" if is_open else None)


def failures(facts: Facts) -> list[Markup]:
    """Each kind takes its turn, so that a thousand like failures do not hide an odd one."""
    kinds: dict[object, list[JobFacts]] = {}
    for job in facts.jobs:
        if (report := job.report).state is State.FAILED:
            reason = report.failure and report.failure.reason
            kinds.setdefault((job.group, reason, report.exit_code), []).append(job)
    in_turn = (job for job in chain.from_iterable(zip_longest(*kinds.values())) if job)
    shown = list(islice(in_turn, _MOST_FAILURES))
    parts = [_failure(facts, job, at < _OPEN_FAILURES) for at, job in enumerate(shown)]
    if rest := sum(map(len, kinds.values())) - len(shown):
        parts.append(
            note(f"The table of jobs has {rest:,} more; `batchyard logs JOB` prints a log.")
        )
    return parts


def _fit_row(fit: Fit) -> list[object]:
    cores: object = f"{_NONE} of {fit.cores_asked:g}"
    if fit.cores is not None:
        share = fit.cores / fit.cores_asked
        cores = _meter(share, f"{fit.cores:.2f} of {fit.cores_asked:g}", share > 1.1)
    peak = format_size(fit.memory) if fit.memory else _NONE
    memory: object = f"{peak}, none asked for" if fit.memory else _NONE
    if "memory" in fit.ran_out:
        asked = f" of {format_size(fit.memory_asked)}" * bool(fit.memory_asked)
        memory = _meter(1, f"ran out{asked}", is_over=True)
    elif fit.memory_asked:
        share = (fit.memory or 0) / fit.memory_asked
        memory = _meter(share, f"{peak} of {format_size(fit.memory_asked)}", share > 1)
    longest = duration(fit.seconds) + ", timed out" * ("timeout" in fit.ran_out)
    options = ", ".join(f"{name}: {value}" for name, value in fit.options().items())
    group = tag("button", fit.group, class_="link", data_group=fit.group)
    guess = " (a guess)" * ("memory" in fit.ran_out)
    return [group, f"{fit.count:,}", cores, memory, longest, [tag("code", options), guess]]


def resources(facts: Facts) -> list[Markup]:
    found = sorted(fits(facts.jobs), key=lambda fit: -fit.count * fit.seconds)
    if not found:
        return [note("No job has finished.")]
    order = {name: number for number, name in enumerate(facts.groups)}
    shown = sorted(found[:_MOST_FITS], key=lambda fit: order[fit.group])
    text = (
        "The most that any job used, against what it asked for. Memory is that of all of a job's "
        "processes together. Where it is sampled, a brief peak may have been missed."
    )
    if len(shown) < len(found):
        text += f" These are the {len(shown)} costliest of {len(found):,} different requests."
    headings = ["Group", "Jobs", "Cores", "Peak memory", "Longest", "Would have fitted"]
    return [note(text), _table(headings, map(_fit_row, shown))]
