"""Finds the batches and the job that a command is about."""

import os

import click

from batchyard.core.errors import InvalidInput, nearest
from batchyard.core.spec import matcher
from batchyard.journal.layout import Layout, layouts_in
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import RunRow

batch_option = click.option(
    "-b", "--batch", metavar="NAME", help="Which batch, if there are several."
)
attempt_option = click.option(
    "--attempt",
    type=click.IntRange(1),
    metavar="N",
    help="An earlier attempt, as `batchyard why JOB` numbers them.",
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


def find_job(job: str, batch: str | None) -> tuple[Layout, int]:
    """By its name, in the latest batch that has it; or by a pattern that matches one job."""
    known = []
    for layout, _ in reversed(find_batches(batch)):
        with JournalReader(layout) as journal:
            names = journal.names()
        if job in names:
            return layout, names[job]
        known += [(layout, number, name) for name, number in names.items()]
    is_match = matcher([job])
    matches = [entry for entry in known if is_match(entry[2])]
    if len(matches) == 1:
        return matches[0][:2]
    if matches:
        some = ", ".join(f'"{name}"' for _, _, name in matches[:5])
        raise InvalidInput(f'"{job}" matches {len(matches):,} jobs, such as {some}; name one')
    raise InvalidInput(
        f'there is no job "{job}"{nearest(job, [entry[2] for entry in known[:5000]])}'
    )
