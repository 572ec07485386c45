"""`batchyard lock`: writes batchyard.lock for a file's jobs, and runs none of them."""

import sys
from functools import partial

import click

from batchyard.api import session
from batchyard.core.text import printable
from batchyard.driver.software.locking import lock_all

from .launch import carry_out, on_flag, set_flag
from .run import kind_of, params_flags, work_of


@click.command()
@click.argument("file", type=click.Path())
@click.argument("arguments", nargs=-1)
@click.option(
    "--update",
    metavar="[NAME]",
    is_flag=False,
    flag_value="",
    help="Choose versions anew: for everything, or for the environment or package NAME.",
)
@on_flag
@set_flag
@params_flags[0]
@params_flags[1]
def lock(
    file: str,
    arguments: tuple[str, ...],
    update: str | None,
    on: str | None,
    settings: tuple[str, ...],
    params: tuple[str, ...],
    params_files: tuple[str, ...],
) -> None:
    """Lock the conda environments and the requirements of the jobs in FILE. No job is run.

    What batchyard.lock already has stays as it is, unless --update is given.
    """
    kind, source = kind_of(file)
    work = work_of(kind, file, source, arguments, params, params_files)
    if kind == "batch":
        work = partial(_dry_run_batch_file, file, params, params_files)
    current = session.current = session.Session(on, settings, dry_run=True, quiet=True, runs=[])
    current.to_lock = []
    if status := carry_out(work, current, file)[0]:
        sys.exit(status)
    lock_all(current.to_lock, update, lambda line: print(printable(line), file=sys.stderr))


def _dry_run_batch_file(file: str, params: tuple[str, ...], params_files: tuple[str, ...]) -> None:
    from batchyard.batch_file import plan_file

    planner = plan_file(file, params, params_files)
    planner.add_stand_ins()
    planner.batch.run()
