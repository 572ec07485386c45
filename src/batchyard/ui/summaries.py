"""The plain lines that sum up a run, a dry run or a state of progress."""

from collections.abc import Iterable

from batchyard.core.report import UNSETTLED, Group, Report, Tally
from batchyard.core.states import State
from batchyard.core.units import counted, format_duration

_ORDER = (
    State.SUCCEEDED,
    State.REUSED,
    State.FAILED,
    State.SKIPPED,
    State.CANCELLED,
    State.RUNNING,
    State.QUEUED,
    State.WAITING,
)


def of_counts(totals: Tally | Group) -> str:
    counts = ((state, totals.count(state)) for state in _ORDER)
    return ", ".join(f"{count:,} {state}" for state, count in counts if count) or "no jobs"


def time_left(tally: Tally) -> str:
    seconds = tally.seconds_left() if tally.count(*UNSETTLED) else None
    return "" if seconds is None else f"about {format_duration(max(round(seconds), 1))} left"


def of_progress(batch: str, tally: Tally) -> str:
    notes = filter(None, [of_counts(tally), tally.transfers, time_left(tally)])
    return f"{batch}: {'; '.join(notes)}"


def of_run(batch: str, tally: Tally, seconds: float) -> str:
    return f"{batch}: {of_counts(tally)} in {format_duration(seconds)}"


def of_dry_run(batch: str, reports: Iterable[Report]) -> list[str]:
    lines, reused = [], 0
    for report in reports:
        if report.state is State.REUSED:
            reused += 1
        else:
            lines.append(f"would run {report.name}: {report.why}")
    return [*lines, f"{batch}: {counted(len(lines), 'job')} would run, {reused:,} would be reused"]
