"""`batchyard status`: the last run of each batch, with or without a live driver."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from batchyard.core.errors import InvalidInput, nearest
from batchyard.core.report import UNPUBLISHED, Report
from batchyard.core.spec import matcher
from batchyard.core.states import State
from batchyard.core.units import counted, format_duration
from batchyard.inspecting.present import Present, driver_token
from batchyard.journal.layout import Layout
from batchyard.journal.reader import JournalReader
from batchyard.ui import summaries

from .batches import batch_option, find_batches
from .output import as_lines, json_option, print_json, print_lines

_MOST_LISTED = 30
_Jobs = list[tuple[int, Report]]


class _Look:
    """One look at all batches."""

    def __init__(
        self,
        batch: str | None,
        patterns: Sequence[str],
        states: Sequence[str],
        list_all: bool,
        as_json: bool,
    ) -> None:
        self.lines: list[str] = []
        self.counts: list[str] = []
        self.document: dict[str, list[Any]] = {"jobs": [], "batches": []}
        self.is_under_way = self.asks_targets = False
        self._patterns, self._states, self._as_json = patterns, states, as_json
        self._lists_all = bool(list_all or as_json or patterns or states)
        self._names: list[str] = []
        for layout, _ in find_batches(batch):
            self._add(layout)
        if not self.is_under_way:
            self._require_matches()

    def _require_matches(self) -> None:
        for pattern in self._patterns:
            if not any(map(matcher([pattern]), self._names)):
                hint = nearest(pattern, self._names[:5000])
                raise InvalidInput(f'"{pattern}" matches no job of the last run{hint}')

    def _add(self, layout: Layout) -> None:
        token = driver_token(layout)
        with JournalReader(layout) as journal:
            run = journal.last_run()
            assert run
            present = Present(journal, run, token)
            is_summary = not self._lists_all and run.tally.count(*State) > _MOST_LISTED
            present.load(most_failed=_MOST_LISTED if run.ended and is_summary else None)
            self.is_under_way |= present.is_under_way
            self.counts.append(f"{run.batch}: {summaries.of_counts(present.tally)}")
            self.asks_targets |= present.is_under_way and not present.has_driver
            jobs = [(job, report) for job, (_, report) in present.jobs.items()]
            if self._patterns:
                self._names += [report.name for _, report in jobs]
                is_match = matcher(self._patterns)
                jobs = [pair for pair in jobs if is_match(pair[1].name)]
            if self._states:
                jobs = [pair for pair in jobs if pair[1].state in self._states]
            if self._as_json:
                self._add_json(present, jobs)
            else:
                self.lines += [_heading(present), *self._table(present, jobs)]

    def _add_json(self, present: Present, jobs: _Jobs) -> None:
        run = present.run
        calls = present.arguments(dict(jobs))
        for job, report in jobs:
            entry = {"batch": run.batch, **report.as_json()}
            if job in calls:
                entry["arguments"] = calls[job]
            if report.state is State.WAITING:
                entry["message"], entry["waits_for"] = present.awaited(job)
            self.document["jobs"].append(entry)
        driver = {"host": run.host, "pid": run.pid} if present.has_driver else None
        self.document["batches"].append(
            {"name": run.batch, "driver": driver, "finished": bool(run.ended)}
        )

    def _table(self, present: Present, jobs: _Jobs) -> Iterator[str]:
        tally = present.tally
        total = tally.count(*State)
        is_summary = not self._lists_all and total > _MOST_LISTED
        if is_summary:
            width = max(map(len, tally.groups))
            for name, group in tally.groups.items():
                if group.total:
                    yield f"  {name:{width}}  {summaries.of_counts(group)}"
            jobs = _notable(present, jobs)
        width = min(max((len(report.name) for _, report in jobs), default=0), 50)
        calls = present.arguments(dict(jobs))
        for job, report in jobs:
            detail = "  ".join(filter(None, [calls.get(job), _detail(present, job, report)]))
            if report.provider_id and report.state is not State.REUSED:
                detail = f"{detail} (job id {report.provider_id})".lstrip()
            yield f"  {report.state._value_:9}  {report.name:{width}}  {detail}".rstrip()
        if is_summary:
            yield f"  --all lists all {counted(total, 'job')}; a pattern or --state lists some"


def _notable(present: Present, jobs: _Jobs) -> _Jobs:
    """Those that failed or run, and of each group the first that is queued or waits."""
    busy = [
        pair for state in (State.FAILED, State.RUNNING) for pair in jobs if pair[1].state is state
    ]
    idle: dict[tuple[str, State], tuple[int, Report]] = {}
    for job, (group, report) in present.jobs.items():
        if report.state is State.WAITING or report.state is State.QUEUED:
            idle.setdefault((group, report.state), (job, report))
    return busy[:_MOST_LISTED] + list(idle.values())[: _MOST_LISTED // 2]


def _heading(present: Present) -> str:
    run, tally = present.run, present.tally
    if run.ended:
        ago = format_duration(max(round(time.time() - run.ended), 0))
        return f"{summaries.of_run(run.batch, tally, run.ended - run.started)}, {ago} ago"
    if present.has_driver:
        return (
            f"{summaries.of_progress(run.batch, tally)}; driven by process {run.pid} on {run.host}"
        )
    return (
        f"{run.batch}: {summaries.of_counts(tally)}; its driver is gone. "
        "Run the same command to go on"
    )


def _detail(present: Present, job: int, report: Report) -> str:
    if report.state is State.WAITING:
        return present.awaited(job)[0]
    if report.state is State.QUEUED and report.waits:
        return report.waits
    if report.state is State.FAILED and report.failure:
        from batchyard.ui.failures import cause_of

        return cause_of(report).partition("\n")[0]
    attempts = f"{report.attempts} attempts" * (report.attempts > 1)
    return report.why if report.state is State.SKIPPED or report.why == UNPUBLISHED else attempts


def _watch(look_again: Callable[[], _Look]) -> _Look:
    """Returns the last look. A terminal is redrawn; a file gets a line when a count changes."""
    began, drawn = time.monotonic(), 0
    shown: list[str] = []
    is_terminal, has_waited = sys.stderr.isatty(), False
    try:
        while True:
            before = time.monotonic()
            look = look_again()
            if not (look.is_under_way or has_waited):
                return look
            # A script may be between two calls of `run()`, so the end must be seen twice.
            has_waited = look.is_under_way
            if is_terminal:
                drawn = _redraw(look.lines or look.counts, drawn)
            elif look.is_under_way and look.counts != shown:
                shown = look.counts
                print(as_lines(shown), file=sys.stderr, flush=True)
            now = time.monotonic()
            gap = min((now - began) / 4, 30.0) if look.asks_targets else 0
            time.sleep(max(1.0, 4 * (now - before), gap))
    finally:
        _redraw([], drawn)


def _redraw(lines: list[str], drawn: int) -> int:
    """Replace the `drawn` lines above the cursor. Returns how many there are now."""
    rows = max(shutil.get_terminal_size().lines - 1, 2)
    if len(lines) > rows:
        lines = [*lines[: rows - 1], f"  and {counted(len(lines) - rows + 1, 'more line')}"]
    if lines or drawn:
        # Wrapping is off meanwhile, so that a line is one row however wide it is.
        text = "".join(as_lines([line]) + "\n" for line in lines)
        sys.stderr.write(f"\r\x1b[{drawn}A" * bool(drawn) + f"\x1b[J\x1b[?7l{text}\x1b[?7h")
        sys.stderr.flush()
    return len(lines)


@click.command()
@click.argument("patterns", nargs=-1, metavar="[PATTERN]...")
@batch_option
@click.option(
    "-s",
    "--state",
    "states",
    multiple=True,
    type=click.Choice([state.value for state in State]),
    metavar="STATE",
    help="Only jobs in this state, such as failed or waiting. It may be repeated.",
)
@click.option("-a", "--all", "list_all", is_flag=True, help="List every job, however many.")
@click.option("-w", "--watch", is_flag=True, help="Keep looking until nothing is under way.")
@json_option
def status(
    patterns: Sequence[str],
    batch: str | None,
    states: Sequence[str],
    list_all: bool,
    watch: bool,
    as_json: bool,
) -> None:
    """Show the state of the jobs in each batch's last run, and what waiting ones wait for.

    A PATTERN is a job's name, a glob, or a group: `align` matches `align/a`.
    """

    def look_again() -> _Look:
        return _Look(batch, patterns, states, list_all, as_json)

    look = _watch(look_again) if watch else look_again()
    if as_json:
        print_json(look.document)
    else:
        print_lines(look.lines)
