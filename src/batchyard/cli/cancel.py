"""`batchyard cancel`: ends a batch's jobs, with or without a live driver."""

import sys

import click

from batchyard.core.errors import InvalidInput
from batchyard.core.text import printable
from batchyard.core.units import counted
from batchyard.journal.reader import JournalReader
from batchyard.maintenance.cancelling import cancel_batch

from .batches import batch_option, find_batches


@click.command()
@batch_option
@click.option("-a", "--all", "cancel_all", is_flag=True, help="Every batch of this folder.")
def cancel(batch: str | None, cancel_all: bool) -> None:
    """Stop a batch's running jobs, and return when they have ended. Finished work is kept."""
    active = []
    for layout, run in find_batches(batch):
        with JournalReader(layout) as journal:
            if not run.ended or journal.open_attempts():
                active.append((layout, run.batch))
    if len(active) > 1 and not cancel_all:
        names = ", ".join(f'"{name}"' for _, name in active)
        raise InvalidInput(f"several batches are under way ({names}); give --batch NAME, or --all")
    for layout, name in active:
        had_driver, ended = cancel_batch(layout, name)
        what = "cancelled" if had_driver else f"cancelled, with {counted(ended, 'job')} running"
        print(printable(f"{name}: {what}"), file=sys.stderr)
    if not active:
        print("nothing is running", file=sys.stderr)
