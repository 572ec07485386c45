"""`batchyard list`: the batches of a project, and their runs."""

import time
from collections.abc import Iterator
from typing import Any

import click

from batchyard.core.report import Tally
from batchyard.core.states import State
from batchyard.core.units import counted, format_duration
from batchyard.inspecting.lineage import moment
from batchyard.inspecting.present import Present, driver_token, is_driven
from batchyard.journal.layout import Layout
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import RunRow
from batchyard.ui import summaries

from .batches import batch_option, find_batches
from .output import json_option, print_json, print_lines

_MOST_RUNS = 10
_NOTES = {"running": "; under way", "abandoned": "; its driver died", "finished": ""}


class _Run:
    def __init__(self, row: RunRow, token: str, targets: list[str]) -> None:
        self.row, self.targets = row, targets
        self.tally: Tally = row.tally
        self.state = (
            "finished" if row.ended else "running" if is_driven(row, token) else "abandoned"
        )
        end = time.time() if self.state == "running" else row.ended or row.active
        self.seconds = max(end - row.started, 0)

    def as_json(self) -> dict[str, Any]:
        row = self.row
        return {
            "run": row.id,
            "state": self.state,
            "started": row.started,
            "ended": row.ended,
            "host": row.host,
            "targets": self.targets,
            "counts": {state: count for state in State if (count := self.tally.count(state))},
        }


@click.command("list")
@batch_option
@click.option("-a", "--all", "list_all", is_flag=True, help="List every run, however many.")
@json_option
def listing(batch: str | None, list_all: bool, as_json: bool) -> None:
    """Show the batches that have run in this folder or above it, and their latest runs."""
    batches = [(run.batch, layout, _runs(layout)) for layout, run in find_batches(batch)]
    if as_json:
        entries = [
            {"name": name, "folder": layout.root, "runs": [run.as_json() for run in runs]}
            for name, layout, runs in batches
        ]
        print_json({"batches": entries})
    else:
        print_lines(line for name, _, runs in batches for line in _lines(name, runs, list_all))


def _runs(layout: Layout) -> list[_Run]:
    token = driver_token(layout)
    with JournalReader(layout) as journal:
        rows, targets = journal.runs(), journal.target_names()
        runs = [_Run(row, token, targets[row.id]) for row in rows]
        if runs and runs[-1].state == "running":
            # The driver saves its counts only now and then.
            present = Present(journal, rows[-1], token)
            present.load()
            runs[-1].tally = present.tally
    return runs


def _lines(name: str, runs: list[_Run], list_all: bool) -> Iterator[str]:
    shown = runs if list_all else runs[-_MOST_RUNS:]
    yield f"{name}: {counted(len(runs), 'run')}" + "; --all lists them all" * (
        len(shown) < len(runs)
    )
    cells = [
        (str(run.row.id), format_duration(run.seconds), ", ".join(run.targets)) for run in shown
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for run, (number, took, targets) in zip(shown, cells, strict=True):
        yield (
            f"  {number:>{widths[0]}}  {moment(run.row.started)}  {took:>{widths[1]}}  "
            f"{targets:{widths[2]}}  {summaries.of_counts(run.tally)}{_NOTES[run.state]}"
        )
