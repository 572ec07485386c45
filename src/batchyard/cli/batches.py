"""Finds the batches and the job that a command is about."""

import os

import click

from batchyard.core.errors import InvalidInput, nearest
from batchyard.core.spec import matcher
from batchyard.journal.layout import Layout, folder_name, layouts_in
from batchyard.journal.outputs import output_at
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import RunRow
from batchyard.journal.sharing import creating_for_group

from .output import tell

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
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        raise InvalidInput("the current folder no longer exists; `cd` to the project") from None
    while not (layouts := layouts_in(folder)) and folder != "/":
        folder = os.path.dirname(folder)
    if layouts:
        click.get_current_context().with_resource(creating_for_group(layouts[0].state))
    # One that is named is not held up by another's damaged journal.
    named = [each for each in layouts if name and each.folder.endswith(f"/{folder_name(name)}")]
    found = []
    for layout in named or layouts:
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
    """By its name, in the latest batch that has it; by a pattern for one job; or by an output."""
    return find_subject(job, batch)[:2]


def find_subject(job: str, batch: str | None) -> tuple[Layout, int, tuple[int, str] | None]:
    """`find_job`, and for a path the id of its origin and the output that it is or lies in."""
    known, exact, batches = [], [], find_batches(batch)[::-1]
    for layout, run in batches:
        with JournalReader(layout) as journal:
            names = journal.names()
        if job in names:
            exact.append((layout, names[job], run.batch))
        elif not exact:
            known += [(layout, number, name) for name, number in names.items()]
    if len(exact) > 1:
        tell(f'this is "{job}" of batch "{exact[0][2]}"; "{exact[1][2]}" has one too: see --batch')
    if exact:
        return *exact[0][:2], None
    is_match = matcher([job])
    matches = [entry for entry in known if is_match(entry[2])]
    if len(matches) == 1:
        return *matches[0][:2], None
    if matches:
        some = ", ".join(f'"{name}"' for _, _, name in matches[:5])
        raise InvalidInput(f'"{job}" matches {len(matches):,} jobs, such as {some}; name one')
    for layout, _ in batches:
        with JournalReader(layout) as journal:
            if found := output_at(job, journal):
                return layout, found[0], found[1:]
    if os.path.exists(job):
        raise InvalidInput(f'there is no job "{job}", and no job is known to have made that file')
    longer = [name for _, _, name in known if name.startswith(job)]
    hint = nearest(job, [entry[2] for entry in known[:5000]])
    hint = f'; did you mean "{longer[0]}"?' if len(longer) == 1 else hint
    raise InvalidInput(f'there is no job "{job}"{hint}')
