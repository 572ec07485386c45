"""Finds the header among rows of cells and names the columns, whatever the file's format."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from batchyard.core.errors import InvalidInput, nearest
from batchyard.readers.text import listed, quoted

MOST_ROWS = 2_000_000
MOST_CELLS = 50_000_000
HEAD_ROWS = 100
"""How far down a header is looked for."""
MOST_FAULTS = 100

BLANKS = " \t\n\xa0\u2007\u202f\u200b\u3000\ufeff"
_DATUM = re.compile(r"[-+]?\d[\d.,:/ T-]*|.*\w/\w.*\.\w+|.*\w\.[a-z]\w{1,4}")
_UNIT = re.compile(r"|-|%|\(.*\)|\[.*\]")
_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)


class Line(NamedTuple):
    """A row that is not empty, as the file has it."""

    number: int
    cells: list[str]
    remark: bool = False
    """Whether it starts with a bare `#`."""
    ragged: bool = True
    """Whether a stray or missing separator could have moved its cells to other columns."""


class Sheet(NamedTuple):
    """A table of text. `numbers` has each row's number in the file, for messages."""

    label: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    numbers: list[int]


def loose(name: str) -> str:
    """What is left of a name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The one column that `name` means: the same spelling, else the same letters and digits."""
    if name in columns:
        return name
    key = loose(name)
    alike = [column for column in columns if loose(column) == key]
    return alike[0] if len(alike) == 1 else None


def missing_column(name: str, sheet: Sheet) -> str:
    hint = nearest(name, sheet.columns) or f"; it has {listed(sheet.columns)}"
    return f"{sheet.label} has no column {quoted(name)}{hint}"


def column_names(header: Sequence[str], place: str) -> list[str]:
    """A variable's name for each cell of a header, or "" for a cell without one."""
    cased = ["_".join(re.findall(r"\w+", unicodedata.normalize("NFKC", cell))) for cell in header]
    # Columns such as "n" and "N" keep their case, since only that tells them apart.
    uses = Counter(name.lower() for name in cased)
    names = [name.lower() if uses[name.lower()] == 1 else name for name in cased]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InvalidInput(
            f"{place}: more than one column is called {listed(repeated)}; rename one"
        )
    return names


def check_size(rows: int, columns: int, label: str) -> None:
    if rows > MOST_ROWS or rows * columns > MOST_CELLS:
        raise InvalidInput(
            f"{label}: more than the limit of {MOST_ROWS:,} rows or {MOST_CELLS:,} cells; split it"
        )


def filled(line: Line) -> int:
    return len(line.cells) - line.cells.count("")


def count_expected(line: Line, expected: Collection[str]) -> int:
    """How many of the `expected` names are among a row's cells."""
    return len({loose(cell) for cell in line.cells if cell} & {loose(name) for name in expected})


def find_header(head: Sequence[Line], expected: Collection[str]) -> int:
    """Which of a sheet's first rows is the header. Those above it are titles and comments."""
    plain = [at for at, line in enumerate(head) if not line.remark]
    if not plain:
        return 0
    guess = _header_by_shape(head, plain)
    if expected and not count_expected(head[guess], expected):
        for at, line in enumerate(head):
            as_wide = filled(line) >= filled(head[guess])
            if as_wide and at + 1 < len(head) and count_expected(line, expected):
                return at
    return guess


def _header_by_shape(head: Sequence[Line], plain: list[int]) -> int:
    widths = Counter(filled(head[at]) for at in plain[len(plain) // 2 :])
    usual = max(widths, key=lambda width: (widths[width], width))
    # A title fills one cell, or at most half as many as the rows of the table.
    # A header's first cell may be empty, above a column of row numbers.
    start = next(
        at
        for at in plain
        if filled(head[at]) > usual // 2 or (len(head[at].cells) == 2 and not head[at].cells[0])
    )
    if start and head[start - 1].remark and _is_marked_header(head[start - 1], head[start]):
        return start - 1
    if _heads_groups(head[start : start + 3]):
        return start + 1
    # A few rows that an empty row sets off from the rest may be a title block too.
    for at in range(start + 1, min(start + 10, len(head) - 1)):
        if head[at].number > head[at - 1].number + 1:
            above, below = head[start], head[at]
            wider = filled(below) > max(filled(line) for line in head[start:at])
            if _all_names(below) and (wider or not _all_names(above)):
                return at
            break
    return start


def _all_names(line: Line) -> bool:
    return not any(_DATUM.fullmatch(cell[:200]) for cell in line.cells)


def _heads_groups(lines: Sequence[Line]) -> bool:
    """Whether the first of three rows only labels groups of the columns that the second names."""
    if len(lines) < 3 or not _all_names(lines[1]) or _all_names(lines[2]):
        return False
    return filled(lines[1]) - filled(lines[0]) > (not lines[0].cells[0])


def _is_marked_header(remark: Line, below: Line) -> bool:
    """Whether a row such as `#chrom start end` is the header rather than a comment."""
    if len(remark.cells) < len(below.cells) or filled(remark) < 2 or not _all_names(remark):
        return False
    return not _all_names(below) or re.match(r"#\w", remark.cells[0]) is not None


def make_sheet(lines: Iterable[Line], label: str, expected: Collection[str]) -> Sheet:
    """The table in `lines`. A row that could be read in two ways is refused."""
    rest = iter(lines)
    head = list(islice(rest, HEAD_ROWS))
    if not head:
        raise InvalidInput(f"{label}: it is empty; it needs a header and a row for each job")
    start = find_header(head, expected)
    header = head[start]
    names = column_names(header.cells, f"{label}, row {header.number}")
    kept = [at for at, name in enumerate(names) if name]
    if not kept:
        raise InvalidInput(f"{label}, row {header.number}: the header names no column")
    sheet = Sheet(label, tuple(names[at] for at in kept), [], [])
    faults: list[str] = []
    for line in chain(head[start + 1 :], rest):
        cells = line.cells
        if cells == header.cells or (line.remark and _is_comment(line, len(kept))):
            continue
        if line.remark or len(cells) != len(names):
            if doubt := _doubt(line, header, kept[-1] + 1):
                faults.append(f"{label}, row {line.number}: {doubt}")
                if len(faults) == MOST_FAULTS:
                    break
            cells = cells + [""] * (len(names) - len(cells))
        row = tuple([cells[at] for at in kept])
        if any(row):
            sheet.rows.append(row)
            sheet.numbers.append(line.number)
            check_size(len(sheet.rows), len(kept), label)
    if faults := faults or _strays(sheet):
        raise InvalidInput(*faults)
    return sheet


def _strays(sheet: Sheet) -> list[str]:
    """Rows that spreadsheets put around their data: units below the header, totals at the end."""
    if len(sheet.rows) < 2:
        return []
    first, second, last = sheet.rows[0], sheet.rows[1], sheet.rows[-1]
    found = []
    if all(_UNIT.fullmatch(cell) for cell in first) and second[0] and not first[0]:
        found.append((sheet.numbers[0], "units"))
    if _TOTAL.fullmatch(last[0]) and any(map(_ends_as_total, zip(*sheet.rows, strict=True))):
        found.append((sheet.numbers[-1], "totals"))
    return [
        f"{sheet.label}, row {number}: it looks like {what}, not a job; "
        'delete it, or start it with "# "'
        for number, what in found
    ]


def _ends_as_total(column: tuple[str, ...]) -> bool:
    """Whether the last cell is the only empty one, or the sum of the others."""
    if not column[-1]:
        return all(column[:-1])
    try:
        *parts, whole = (float(cell.replace(",", ".") or 0) for cell in column)
    except ValueError:
        return False
    return len(parts) > 1 and whole != 0 and math.isclose(sum(parts), whole, rel_tol=1e-4)


def _is_comment(line: Line, columns: int) -> bool:
    return re.match(r"#(\s|#|$)", line.cells[0]) is not None or filled(line) == 1 < columns


def _doubt(line: Line, header: Line, named: int) -> str | None:
    cells = line.cells
    if line.remark:
        return (
            f'{quoted(cells[0])} may be a value or a comment; put it in quotes, or start with "# "'
        )
    if not line.ragged:
        return None
    if len(cells) > len(header.cells) and any(cells[named:]):
        return (
            f"it has {len(cells)} cells, but the header in row {header.number} has {named}; "
            "name the extra column, or put quotes around a cell that holds the separator"
        )
    if len(cells) == 1 < named:
        return (
            f"{quoted(cells[0])} is one cell, but the header in row {header.number} has {named}; "
            'separate its cells as the header does, or start a comment with "# "'
        )
    return None
