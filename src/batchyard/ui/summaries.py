"""The plain lines that sum up a run, a dry run or a state of progress."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from batchyard.core.report import UNSETTLED, Group, Report, Tally, Via
from batchyard.core.spec import JobSpec, group_of
from batchyard.core.states import State
from batchyard.core.units import counted, format_duration

_MOST_NAMED, _MANY = 3, 20
_MOST_CALLS = 1000
"""The lines of a dry run that show a call's arguments. More would slow a large one."""
_WAYS = {
    Via.ACCEPTED: ("accepted", "would accept"),
    Via.RENAMED: ("only renamed", "only renamed"),
    Via.RESTORED: ("restored from the store", "would restore from the store"),
}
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


def as_call(spec: JobSpec) -> str:
    """What follows a Python job's name, which is often only a digest."""
    return f" as {spec.shown}" if spec.shown and spec.shown.arguments else ""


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


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED:,} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(f'"{item}"' for item in items[:_MOST_NAMED]) + more


def of_reuse(reports: Iterable[Report], gone: Sequence[str], is_dry: bool) -> list[str]:
    """A line for each unusual way in which jobs were reused, and one for inputs that are `gone`."""
    counts = Counter(r.via for r in reports if r.via and r.state is State.REUSED)
    lines = [
        f"{phrases[is_dry]}: {counted(counts[via], 'job')}"
        for via, phrases in _WAYS.items()
        if counts[via]
    ]
    if gone:
        lines.append(f"inputs that are gone, which stops only jobs that must run: {_some(gone)}")
    return lines


def of_lost_matches(pattern: str, lost: Sequence[str]) -> str:
    return (
        f'warning: "{pattern}" no longer matches {_some(lost)}, so their jobs have left the batch, '
        "and jobs that gather them run without them"
    )


def of_dry_run(
    batch: str,
    reports: Mapping[int, Report],
    specs: Sequence[JobSpec],
    notes: Sequence[str],
    moved_aside: Sequence[str],
) -> Iterator[str]:
    reused, is_reused, room = 0, State.REUSED, _MOST_CALLS
    groups: dict[str, list[int]] = defaultdict(lambda: [0, 0])  # How many will run, and may.
    for job, report in reports.items():
        if report.state is is_reused:
            reused += 1
        else:
            name = report.name
            if room:
                name, room = name + as_call(specs[job]), room - 1
            yield f"{'may' if report.may_be_reused else 'would'} run {name}: {report.why}"
            groups[group_of(report.name)][report.may_be_reused] += 1
    will, may = (sum(counts[kind] for counts in groups.values()) for kind in (0, 1))
    if will + may > _MANY and len(groups) <= (will + may) // 2:
        yield from (f"  {group}: {_will_and_may(*counts)}" for group, counts in groups.items())
    for path in moved_aside:
        yield f'would move aside "{path}", unless its job makes the same bytes'
    if moved_aside:
        yield "to keep such files as their jobs' results, run with --accept PATTERN"
    yield from notes
    yield f"{batch}: {_will_and_may(will, may)}, {reused:,} would be reused"


def _will_and_may(will: int, may: int) -> str:
    return f"{counted(will, 'job')} would run" + f", {may:,} more may" * bool(may)
