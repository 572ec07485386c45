"""Makes a sheet of rows of cells, whatever the file's format. What is left out is warned of."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice

from batchyard.core.errors import InvalidInput
from batchyard.readers.sheets.header import HEAD_ROWS, count_expected, find_header, looks_like_data
from batchyard.readers.sheets.parts import within_section
from batchyard.readers.sheets.sheet import Line, Request, Sheet, check_size, column_names, loose
from batchyard.readers.text import listed, quoted, warn

_MOST_FAULTS = 100
_UNIT = re.compile(r"|-|%|\(.*\)|\[.*\]")
_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)


def make_sheet(
    lines: Iterable[Line], request: Request, height: int = 0, flaws: Mapping[int, str] = {}
) -> Sheet:
    """The table in `lines`. A row that could be read in two ways is refused.

    `height` is about how many rows there are, if that is known. `flaws` has, by their places, the
    columns in which a cell could not be read.
    """
    label, rest = request.label, within_section(lines, request)
    head = list(islice(rest, HEAD_ROWS))
    if not head:
        needs = "a header and a row" if request.header else "a row"
        raise InvalidInput(f"{label}: it is empty; it needs {needs} for each job")
    if request.header:
        start = find_header(head, request.expected)
        _warn_of_header(head, start, request)
        header, head = head[start], head[start + 1 :]
        if head and all(re.fullmatch(r"-{3,}|={3,}|", cell) for cell in head[0].cells):
            del head[0]  # It underlines the header.
        names, unusable = column_names(header.cells, f"{label}, row {header.number}")
        if not any(names):
            raise InvalidInput(f"{label}, row {header.number}: the header names no column")
    else:
        header, names, unusable = None, _given_names(head, request), {}
    unusable |= {names[at]: fault for at, fault in flaws.items() if at < len(names) and names[at]}
    check_size(0, height * len(names), label)
    kept = [at for at, name in enumerate(names) if name and name not in unusable]
    sheet = Sheet(label, tuple(names[at] for at in kept), [], [], unusable)
    nameless = _fill(sheet, chain(head, rest), header, names, kept)
    if faults := _strays(sheet):
        raise InvalidInput(*faults)
    if nameless and not (request.columns and header):
        _warn_of_nameless(nameless, header, label)
    return sheet


def _warn_of_header(head: Sequence[Line], start: int, request: Request) -> None:
    """Where no column that was asked for confirms the header, a row of values may be lost."""
    header = head[start]
    if header.remark or count_expected(header, request.expected):
        return
    above = [line for line in head[:start] if not line.remark and line.filled >= header.filled]
    if looks_like_data(header, [line for line in head[start + 1 :] if not line.remark]):
        warn(
            f"{request.label}, row {header.number}: {listed(header.cells, 4)} is taken for the "
            "header, but looks like the other rows; if the file has no header, give columns and "
            "set header to false (for map, --columns and --no-header)"
        )
    elif above:
        warn(
            f"{request.label}: row {header.number} is taken for the header, and "
            f'{listed(above[0].cells, 4)} in row {above[0].number} is left out; start it with "# " '
            "if it is a note"
        )


def _given_names(head: Sequence[Line], request: Request) -> list[str]:
    """For a file without a header: a name for each of its columns, or "" beyond those given."""
    given, rows = list(request.columns), [line for line in head if not line.remark] or head
    widths = Counter(len(line.cells) for line in rows)
    if max(widths) < len(given):
        raise InvalidInput(
            f"{request.label}: {len(given)} columns are named, but its rows have {max(widths)}"
        )
    if list(map(loose, rows[0].cells[: len(given)])) == list(map(loose, given)):
        warn(f"{request.label}, row {rows[0].number}: it looks like a header, but is read as a job")
    if (
        rows[0].filled == 1
        and len(rows) > 2
        and all(line.filled > 1 for line in rows[len(rows) // 2 :])
    ):
        warn(f"{request.label}, row {rows[0].number}: it looks like a title, but is read as a job")
    return given + [""] * (widths.most_common(1)[0][0] - len(given))


def _fill(
    sheet: Sheet, lines: Iterable[Line], header: Line | None, names: list[str], kept: list[int]
) -> set[int]:
    """Adds the rows. Returns the places of the columns that have values but no name."""
    label, width = sheet.label, len(names)
    named = max(at for at, name in enumerate(names) if name) + 1
    blank = [at for at, name in enumerate(names) if not name]
    nameless: set[int] = set()
    faults: list[str] = []
    for line in lines:
        cells = line.cells
        if header and cells == header.cells:
            if header.filled == 1:
                warn(f"{label}: a row that repeats the header {listed(cells, 1)} is left out")
            continue
        if line.remark and _is_comment(line, named):
            continue
        if line.remark or len(cells) != width:
            if doubt := _doubt(line, header, width, named):
                faults.append(f"{label}, row {line.number}: {doubt}")
                if len(faults) == _MOST_FAULTS:
                    break
            if any(cells[width:]):
                nameless.add(next(at for at in range(width, len(cells)) if cells[at]))
            cells = cells + [""] * (width - len(cells))
        for at in blank:
            # Row numbers, as pandas and R write them in front, say nothing.
            if cells[at] and (at or not cells[at].isdigit()):
                nameless.add(at)
        row = tuple([cells[at] for at in kept])
        if any(row) or sheet.unusable:
            sheet.rows.append(row)
            sheet.numbers.append(line.number)
            check_size(len(sheet.rows), len(sheet.rows) * width, label)
        else:
            nameless.update(at for at in blank if cells[at])
    if faults:
        raise InvalidInput(*faults)
    return nameless


def _warn_of_nameless(places: set[int], header: Line | None, label: str) -> None:
    first = min(places)
    cell = header.cells[first] if header and first < len(header.cells) else ""
    which = f"column {first + 1}" + (f", headed {quoted(cell)}," if cell else "")
    more = f", as are {len(places) - 1:,} more" if len(places) > 1 else ""
    warn(f"{label}: {which} has values but no name, and is left out{more}; give it a name")


def _strays(sheet: Sheet) -> list[str]:
    """Rows that spreadsheets put around their data: units below the header, totals at the end."""
    if len(sheet.rows) < 2 or not sheet.columns:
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
    """Whether a row that starts with `#` cannot be values, as `#ff0000,` can."""
    first = line.cells[0]
    if first == "#":
        return line.filled < max(columns, 2)
    if re.match(r"#(\s|#|q2:)", first):
        return True
    return line.filled == 1 < columns and (len(line.cells) == 1 or " " in first)


def _doubt(line: Line, header: Line | None, width: int, named: int) -> str | None:
    cells = line.cells
    if line.remark:
        return (
            f'{quoted(cells[0])} may be a value or a comment; put it in quotes, or start with "# "'
        )
    if not line.ragged:
        return None
    others = f"the header in row {header.number} has {named}" if header else f"most have {width}"
    if len(cells) > width and any(cells[named if header else width :]):
        return (
            f"it has {len(cells)} cells, but {others}; "
            "name the extra column, or put quotes around a cell that holds the separator"
        )
    if line.spaced:
        return f"it has {len(cells)} cells, but {others}; write a value in each column"
    if len(cells) == 1 < named:
        return (
            f"{quoted(cells[0])} is one cell, but {others}; "
            'separate its cells as in the other rows, or start a comment with "# "'
        )
    return None
