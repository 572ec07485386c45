"""`batchyard graph`: a picture of a batch's groups, before anything has run."""

import contextlib
import os
import sys
from collections.abc import Callable

import click

from batchyard.api import session
from batchyard.api.batch import Batch
from batchyard.core.errors import InvalidInput
from batchyard.core.graph import Graph
from batchyard.storage.paths import Locator
from batchyard.ui.graph import FORMATS, Groups

from .launch import carry_out
from .output import save
from .run import kind_of, params_flags, work_of

_ENDINGS = {".svg": "svg", ".dot": "dot", ".gv": "dot", ".mmd": "mermaid", ".mermaid": "mermaid"}


@click.command()
@click.argument("file", type=click.Path())
@click.argument("arguments", nargs=-1)
@click.option("-o", "--output", metavar="FILE", default="-", help="Where to write; - prints it.")
@click.option(
    "--format",
    "form",
    type=click.Choice(list(FORMATS), case_sensitive=False),
    help="The default is the ending of the output's name, or else svg.",
)
@params_flags[0]
@params_flags[1]
def graph(
    file: str,
    arguments: tuple[str, ...],
    output: str,
    form: str | None,
    params: tuple[str, ...],
    params_files: tuple[str, ...],
) -> None:
    """Draw which groups of jobs in FILE need which. No job is run.

    FILE is a batch file, whose inputs need not exist, or a script, which gets a dry run.
    """
    ending = os.path.splitext(output)[1].lower()
    if not form and ending and ending not in _ENDINGS:
        raise InvalidInput(
            f'cannot write "{ending}"; end the name in .svg, .dot or .mmd, or give --format'
        )
    kind, source = kind_of(file)
    work = work_of(kind, file, source, arguments, params, params_files)
    with contextlib.redirect_stdout(sys.stderr):
        groups = (
            _of_batch_file(file, params, params_files)
            if kind == "batch"
            else _of_dry_run(work, file)
        )
    if not groups.counts:
        raise InvalidInput(f"{file} has no jobs to draw")
    text = FORMATS[form or _ENDINGS.get(ending, "svg")](groups).encode()
    save(text, output, "the graph")


def _parents(batch: Batch) -> list[tuple[int, ...]]:
    locator = Locator(batch._layout.absolute, batch._layout.relative)
    jobs = Graph(locator.locate, locator.follow)
    if faults := [*batch._drafter.finish(), *jobs.extend(batch._drafter.specs)]:
        raise InvalidInput(*faults)
    return jobs.parents


def _of_batch_file(file: str, params: tuple[str, ...], params_files: tuple[str, ...]) -> Groups:
    from batchyard.batch_file import plan_file

    groups, planner = Groups(), plan_file(file, params, params_files)
    entries = {job._index: name for name, made in planner.made.items() for job in made.jobs}
    groups.add_jobs(entries, _parents(planner.batch))
    for name, producers in planner.waiting():
        groups.connect(producers, name)
    return groups


def _of_dry_run(work: Callable[[], None], file: str) -> Groups:
    current = session.current = session.Session(dry_run=True, quiet=True, runs=[])
    if status := carry_out(work, current, file)[0]:
        sys.exit(status)
    groups = Groups()
    for batch in dict.fromkeys(run._batch for run in current.runs or ()):
        of_jobs = {job: spec.group for job, spec in enumerate(batch._drafter.specs)}
        groups.add_jobs(of_jobs, _parents(batch))
    return groups
