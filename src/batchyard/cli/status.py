"""`batchyard status`: the last run of each batch, with or without a live driver."""

import sys
import time
from collections.abc import Iterator, Sequence

import click
import msgspec

from batchyard.core.report import Report, Tally
from batchyard.core.states import State
from batchyard.core.text import printable
from batchyard.core.units import counted, format_duration
from batchyard.journal.layout import Layout
from batchyard.journal.lock import live_owner
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import RunRow
from batchyard.ui import summaries

from .batches import batch_option, find_batches

_MOST_LISTED = 30


@click.command()
@batch_option
@click.option("-a", "--all", "list_all", is_flag=True, help="List every job, however many.")
@click.option("--json", "as_json", is_flag=True, help="Print every job, as one JSON document.")
def status(batch: str | None, list_all: bool, as_json: bool) -> None:
    """Show the state of the jobs in each batch's last run."""
    jobs, batches = [], []
    for layout, run in find_batches(batch):
        owner = live_owner(layout.lock)
        has_driver = bool(owner and owner.token == run.token and not run.ended)
        tally, reports = _read(layout, run, has_driver, list_all or as_json)
        if as_json:
            jobs += [{"batch": run.batch, **report.as_json()} for report in reports]
            driver = {"host": run.host, "pid": run.pid} if has_driver else None
            batches.append({"name": run.batch, "driver": driver, "finished": bool(run.ended)})
        else:
            lines = [_heading(run, has_driver, tally), *_table(tally, reports, list_all)]
            print(printable("\n".join(lines)))
    if as_json:
        sys.stdout.buffer.write(msgspec.json.encode({"jobs": jobs, "batches": batches}) + b"\n")


def _read(
    layout: Layout, run: RunRow, has_driver: bool, list_all: bool
) -> tuple[Tally, list[Report]]:
    with JournalReader(layout) as journal:
        if run.ended:
            most = None if list_all or run.tally.count(*State) <= _MOST_LISTED else _MOST_LISTED
            reports = journal.reports(run.id, most_failed=most)
            return run.tally, [report for _, report in reports.values()]
        from batchyard.driver.leftovers import present_reports, tally_of

        present = present_reports(journal, run.id, has_driver)
    tally = tally_of(present)
    for name, group in run.tally.groups.items():
        if name in tally.groups:
            tally.groups[name].seconds, tally.groups[name].timed = group.seconds, group.timed
    return tally, [report for _, report in present]


def _heading(run: RunRow, has_driver: bool, tally: Tally) -> str:
    if run.ended:
        ago = format_duration(max(round(time.time() - run.ended), 0))
        return f"{summaries.of_run(run.batch, tally, run.ended - run.started)}, {ago} ago"
    if has_driver:
        return (
            f"{summaries.of_progress(run.batch, tally)}; driven by process {run.pid} on {run.host}"
        )
    return (
        f"{run.batch}: {summaries.of_counts(tally)}; its driver is gone. "
        "Run the same command to go on"
    )


def _table(tally: Tally, reports: Sequence[Report], list_all: bool) -> Iterator[str]:
    total = tally.count(*State)
    if not list_all and total > _MOST_LISTED:
        width = max(map(len, tally.groups))
        for name, group in tally.groups.items():
            if group.total:
                yield f"  {name:{width}}  {summaries.of_counts(group)}"
        notable = (State.FAILED, State.RUNNING)
        reports = [r for state in notable for r in reports if r.state is state][:_MOST_LISTED]
    width = min(max((len(report.name) for report in reports), default=0), 50)
    for report in reports:
        yield f"  {report.state:9}  {report.name:{width}}  {_detail(report)}".rstrip()
    if len(reports) < total:
        yield f"  --all lists all {counted(total, 'job')}"


def _detail(report: Report) -> str:
    if report.state is State.QUEUED and report.waits:
        return report.waits
    if report.failure:
        from batchyard.ui.failures import cause_of

        return cause_of(report).partition("\n")[0]
    attempts = f"{report.attempts} attempts" * (report.attempts > 1)
    return report.why if report.state is State.SKIPPED else attempts
