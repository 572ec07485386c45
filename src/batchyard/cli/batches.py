"""Finds the batches that `status`, `logs` and `cancel` are about."""

import os

import click

from batchyard.core.errors import InvalidInput, nearest
from batchyard.journal.layout import Layout, layouts_in
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import RunRow

batch_option = click.option(
    "-b", "--batch", metavar="NAME", help="Which batch, if there are several."
)


def find_batches(name: str | None) -> list[tuple[Layout, RunRow]]:
    """Those of the nearest folder, from here up, that has any; the latest to run comes last."""
    folder = os.getcwd()
    while not (layouts := layouts_in(folder)) and folder != "/":
        folder = os.path.dirname(folder)
    found = []
    for layout in layouts:
        with JournalReader(layout) as journal:
            if run := journal.last_run():
                found.append((layout, run))
    if not found:
        raise InvalidInput("no batch has run in this folder or above it")
    chosen = [(layout, run) for layout, run in found if name in (None, run.batch)]
    if not chosen:
        hint = nearest(str(name), [run.batch for _, run in found])
        raise InvalidInput(f'no batch "{name}" has run in "{folder}"{hint}')
    return sorted(chosen, key=lambda pair: pair[1].started)
