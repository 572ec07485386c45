"""`batchyard results`: a row for each job, with its arguments and what it returned."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from functools import partial

import click
import msgspec

from batchyard.core.arguments import shortened
from batchyard.core.errors import InvalidInput
from batchyard.core.text import printable
from batchyard.core.units import format_duration
from batchyard.inspecting.plain import plain_result
from batchyard.inspecting.results import COLUMNS, Row, entries_of, matching, table_of

from .batches import batch_option, find_batches
from .output import as_lines, json_option, print_json, print_lines, put, tell

_WIDEST = 80
_FORMULA = re.compile(r"""(^|[;\t\n])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
"""Where a formula would begin, also for a spreadsheet that splits cells at ; or tabs."""


def _text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _cell(value: object) -> object:
    """
    >>> _cell("=1+1"), _cell(-1.5), _cell([1, None])
    ("'=1+1", -1.5, '[1,null]')
    """
    if value is None or isinstance(value, int | float):
        return value
    return _FORMULA.sub(r"\1'", printable(_text(value)))


def _as_csv(rows: list[Row]) -> bytes:
    columns = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue().encode()


def _as_lines(rows: list[Row]) -> Iterator[str]:
    table = [list(COLUMNS)]
    for row in rows:
        result = "" if row["result"] is None else shortened(_text(row["result"]), _WIDEST)
        time = "" if row["time"] is None else format_duration(row["time"])
        cells = [row["name"], row["state"], row["arguments"], result, time]
        table.append([as_lines([cell]).replace("\t", "\\t") for cell in cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()


@click.command()
@click.argument("patterns", nargs=-1, metavar="[PATTERN]...")
@batch_option
@click.option("-a", "--all", "earlier", is_flag=True, help="Also the jobs of earlier runs.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with a column for each argument.")
@json_option
def results(
    patterns: Sequence[str], batch: str | None, earlier: bool, as_csv: bool, as_json: bool
) -> None:
    """Print each job's arguments and result, for the batch that ran last.

    A result that is not plain data is shown by its type. None of its code is run.
    """
    if as_csv and as_json:
        raise InvalidInput("--csv and --json do not go together")
    *others, (layout, run) = find_batches(batch)
    if others:
        tell(f'this is batch "{run.batch}"; "{others[-1][1].batch}" has run too: see --batch')
    entries = [entry for entry in entries_of(layout) if earlier or entry.is_current]
    rows = table_of(matching(entries, patterns), partial(plain_result, layout))
    if as_json:
        print_json({"batch": run.batch, "jobs": rows})
    elif as_csv:
        put(_as_csv(rows))
    else:
        print_lines(_as_lines(rows))
