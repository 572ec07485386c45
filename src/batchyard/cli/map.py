"""`batchyard map`: a batch of one script, made of flags in place of a batch file."""

import os
import re
import sys
from collections.abc import Callable
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import click

from batchyard.core.errors import InvalidInput
from batchyard.core.options import OPTIONS
from batchyard.readers.text import assignments, quoted

from .launch import launch, run_flags

if TYPE_CHECKING:
    from batchyard.api.batch import Batch
    from batchyard.readers.batch_file import Entry

_FLAG_NAMES = {
    name: "--" + {"files": "project-files"}.get(name, name.replace("_", "-"))
    for name in OPTIONS
    if name not in ("on", "settings")  # The run's --on and --set say the same.
}


def _option_flags(command: Callable[..., None]) -> Callable[..., None]:
    for name, flag in reversed(_FLAG_NAMES.items()):
        shape = OPTIONS[name].shape
        how: dict[str, Any] = {"multiple": shape is not str, "metavar": "VALUE"}
        if shape is bool:
            flag, how = f"{flag}/--no-{flag[2:]}", {"default": None}
        elif shape is dict:
            how["metavar"] = "NAME=VALUE"
        command = click.option(flag, f"option_{name}", help=OPTIONS[name].help, **how)(command)
    return command


@click.command()
@click.argument("script")
@click.argument("extra", nargs=-1, metavar="")
@click.option("--each", type=click.Path(), metavar="SHEET", help="A job for each row; - is stdin.")
@click.option("--columns", metavar="A,B", help="The sheet's columns to read.")
@click.option("--no-header", is_flag=True, help="The sheet has no header; --columns names them.")
@click.option("--count", metavar="N", help="N jobs, with $index from 0.")
@click.option(
    "--files",
    type=click.Path(),
    metavar="GLOB",
    multiple=True,
    help="A job for each file, with $file and $stem.",
)
@click.option(
    "--input",
    "inputs",
    metavar="NAME=PATH",
    multiple=True,
    help="A file that each job reads, as $NAME.",
)
@click.option(
    "--output",
    "outputs",
    metavar="NAME=PATH",
    multiple=True,
    help="A file that each job makes, as $NAME.",
)
@click.option(
    "-p", "--param", "params", metavar="NAME=VALUE", multiple=True, help="A variable for every job."
)
@click.option(
    "--uses", metavar="COLUMN", multiple=True, help="Pass a column that SCRIPT does not mention."
)
@click.option("-k", "--print", "prints", is_flag=True, help="Print the jobs' output, in order.")
@click.option("--name", metavar="PATTERN", help="The jobs' names, such as zip/{stem}.")
@click.option("--log", metavar="PATH", help="A file for what each job prints.")
@click.option("-b", "--batch", metavar="NAME", help="The batch's name.")
@run_flags
@_option_flags
def map(script: str, extra: tuple[str, ...], prints: bool, batch: str | None, **flags: Any) -> None:
    """Run SCRIPT for each row, number or file, and reuse what is finished.

    \b
      batchyard map 'gzip -c "$file" > "$out"' --files 'data/*.txt' \\
          --output 'out=zipped/{stem}.gz'

    Values reach the script as variables. In paths and options, write them as {column}.
    """
    from batchyard.batch_file import plan
    from batchyard.batch_file.names.module import Member, Module
    from batchyard.readers.batch_file import BatchFile
    from batchyard.readers.nodes import Faults
    from batchyard.readers.typed import Text

    own: tuple[str, ...] = ("each", "count", "files", "inputs", "outputs", "params", "uses", "name")
    own += ("columns", "no_header", "log")
    given = {key: flags.pop(key) for key in (*own, *(f"option_{name}" for name in _FLAG_NAMES))}
    if extra:
        raise InvalidInput(f"{quoted(extra[0])} is left over; put the script and globs in quotes")
    if prints and (flags["as_json"] or flags["detach"]):
        raise InvalidInput("--print goes with neither --json nor --detach")
    # One-liners that make the same files are one batch. Others can run side by side.
    what = ascii(sorted(given["outputs"]) or script)
    name = batch or f"map-{sha256(what.encode()).hexdigest()[:8]}"

    def work() -> None:
        entry = _entry(script, given)
        params = {name: _one_or_all(v) for name, v in assignments("-p", given["params"]).items()}
        entry.uses = [Text(name) for name in (*given["uses"], *params)]
        top = Module(BatchFile(), Faults(""), params, os.path.realpath(os.getcwd()))
        top.members["map"] = Member("map", entry, top)
        made = plan(top, name).batch
        try:
            made.run()
        finally:
            if prints and not flags["dry_run"]:
                _print_output(made)

    launch(work, os.getcwd(), name, (script, given), **flags)


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def _entry(script: str, given: dict[str, Any]) -> "Entry":
    from batchyard.batch_file.entry.scripts import named_variables
    from batchyard.readers import batch_file as written
    from batchyard.readers.nodes import Node
    from batchyard.readers.typed import Text

    each: list[written.Source] = []
    if given["each"] is not None:
        sheet = Text("/dev/stdin" if given["each"] == "-" else given["each"])
        names = given["columns"].split(",") if given["columns"] else []
        columns = [Text(name.strip()) for name in names]
        each.append(written.EachRow(sheet, columns=columns, header=not given["no_header"]))
    elif given["columns"] or given["no_header"]:
        raise InvalidInput("--columns and --no-header describe a sheet; name it with --each")
    if given["files"]:
        each.append(written.EachFile([Text(glob) for glob in given["files"]]))
    if given["count"] is not None:
        each.append(written.EachIndex(Text(given["count"])))
    if not each:
        raise InvalidInput("say what to run it for: --each SHEET, --count N or --files GLOB")
    if "$" not in script and not given["uses"] and not named_variables(script):
        _check_habits(script, "COLUMN" if given["each"] else "file" if given["files"] else "index")

    def files(flag: str) -> dict[str, Any]:
        found = assignments(f"--{flag}", given[f"{flag}s"])
        return {Text(key): _one_or_all([Text(p) for p in paths]) for key, paths in found.items()}

    options = {}
    for name, flag in _FLAG_NAMES.items():
        shape, value = OPTIONS[name].shape, given[f"option_{name}"]
        if value is None or value == ():
            continue
        if shape is dict:
            options[name] = Node({k: Node(v[-1]) for k, v in assignments(flag, value).items()})
        else:
            options[name] = Node([Node(item) for item in value] if shape is list else str(value))
    return written.Entry(
        run=Text(script),
        each=each,
        name=Text(given["name"]) if given["name"] else None,
        log=Text(given["log"]) if given["log"] else None,
        inputs=files("input"),
        outputs=files("output"),
        options=options,
    )


def _check_habits(script: str, variable: str) -> None:
    """xargs and GNU parallel put a value in place of `{}`, or else at the end of the command."""
    if braces := re.search(r"(?<!\S)\{(\w*|[./#]+)\}(?!')", script):
        raise InvalidInput(
            f"{braces[0]} is not filled in in a script, where values are variables: "
            f'write "${braces[1] if braces[1].isidentifier() else variable}", in single quotes'
        )
    if variable != "index":
        print(
            f'batchyard: the script names no variable, and gets no argument; write "${variable}" '
            "in it, and put it in single quotes",
            file=sys.stderr,
        )


def _print_output(batch: "Batch") -> None:
    from . import reader_may_leave
    from .output import LogPrinter

    with reader_may_leave():
        for _, report in sorted(batch._reports.items()):
            if report.key:
                LogPrinter().copy(f"{batch._layout.attempt(report.key)}/stdout")
