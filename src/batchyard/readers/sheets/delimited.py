"""Splits CSV and its kin into rows of cells, and works out the separator."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice

from batchyard.core.errors import InvalidInput
from batchyard.readers.sheets.header import HEAD_ROWS, count_expected, find_header, is_surely_header
from batchyard.readers.sheets.parts import has_sections, section_name
from batchyard.readers.sheets.sheet import BLANKS, MOST_BYTES, Line, Request, Sheet, check_size
from batchyard.readers.sheets.table import make_sheet
from batchyard.readers.text import quoted, warn

_SEPARATORS = "\t,;|"
_SPACES = " "
"""As a separator: any run of spaces and tabs."""
_NONE = "\x1f"
"""The separator of a list that has one value on each line."""
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_RULE = re.compile(r"(?=.*--|.*:-|.*-:|\|-)[-:|+ ]+")
"""The line below the header of a Markdown table, and those around a database's."""
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_AFTER_QUOTE = re.compile(r'" |[^\s,;|"]"\w')
_TRACK_LINES = re.compile(r"(?:(?:browser \w|track \w+=|#).*\n)*+")
"""What a BED file may have above its rows."""


def read_delimited(text: str, request: Request) -> Sheet:
    height = text.count("\n") - text.count("\n\n")
    check_size(height - 1, 0, request.label)
    if not request.header and (top := _TRACK_LINES.match(text)):
        text = re.sub(r"(?m)^[bt].*", "", top[0]) + text[top.end() :]
    # The limit is the whole process's, and a long cell that nobody uses must do no harm.
    limit = csv.field_size_limit(MOST_BYTES)
    try:
        if declared := _DECLARED.match(text):
            text, separator = text[declared.end() - 1 :], declared[1]
        else:
            separator = (_header_separator if request.header else _row_separator)(
                text[:200_000], request
            )
        check_size(
            0, height + (text.count(separator) if separator != _SPACES else 0), request.label
        )
        return make_sheet(_lines(text, separator, request.label), request, height)
    finally:
        csv.field_size_limit(limit)


def _head(text: str, separator: str) -> list[Line]:
    """The first rows, as far as they can be read. The real reading reports what stops them."""
    head: list[Line] = []
    with contextlib.suppress(InvalidInput):
        head.extend(islice(_lines(text, separator, ""), HEAD_ROWS))
    return head


def _header_separator(text: str, request: Request) -> str:
    """The separator that makes the most convincing header and rows."""
    used = [separator for separator in _SEPARATORS if separator in text]
    if len(used) == 1 and used[0] in "\t,":
        return used[0]

    def merit(separator: str) -> tuple[int, int, bool, float, int]:
        head = _head(text, separator)
        sections = [at for at, line in enumerate(head) if section_name(line)] * has_sections(head)
        if not (head := head[sections[-1] + 1 :] if sections else head):
            return (len(sections), 0, False, 0, 0)
        start = find_header(head, request.expected)
        header, rows = head[start], [line for line in head[start:] if not line.remark]
        width, named = len(header.cells), count_expected(header, request.expected)
        if separator == _SPACES and named < 2:
            return (0, 0, False, 0, 0)  # A header such as "Sample name" is one column.
        if width == 1:
            return (len(sections), named, False, 0, 0)
        even = sum(len(line.cells) == width for line in rows) / max(len(rows), 1)
        return (len(sections), named, True, even, -start)

    # In a sheet of one column, a tie goes to the comma: a semicolon or a bar is part of a value.
    best = max(dict.fromkeys([",", *used, _SPACES]), key=merit)
    return "," if best in ";|" and _is_one_column(_head(text, best), best, request) else best


def _is_one_column(head: list[Line], separator: str, request: Request) -> bool:
    """Whether the line that seems to be a title heads values that hold the separator."""
    rows = [line for line in head if not line.remark]
    if len(rows) < 2 or len(rows[0].cells) > 1 or has_sections(head):
        return False
    start = find_header(rows, request.expected)
    title, header = rows[0], rows[start]
    if count_expected(header, request.expected) or rows[1].number > title.number + 1:
        return False
    if not start or not header.cells[0] or is_surely_header(header, rows[start + 1 :]):
        return False
    is_name = " " not in title.cells[0]
    warn(
        f"{request.label}, row {title.number}: {quoted(title.cells[0])} may be a title, or the "
        f'header of values that hold "{separator}"; it is read as '
        f"{'the header' if is_name else 'a title'}; give columns to decide"
    )
    return is_name


def _row_separator(text: str, request: Request) -> str:
    """For a file without a header: the separator that gives its rows the named columns."""
    wanted = len(request.columns)

    def merit(separator: str) -> tuple[float, bool]:
        widths = [len(line.cells) for line in _head(text, separator) if not line.remark] or [0]
        return (sum(width >= max(wanted, 2) for width in widths) / len(widths), wanted in widths)

    if wanted == 1:
        return next((separator for separator in "\t," if merit(separator)[0] == 1), _NONE)
    # Spaces may be part of the values, so another separator wins if it fits half of the rows.
    best = max(_SEPARATORS, key=merit)
    if merit(best)[0] >= 0.5:
        return best
    if merit(_SPACES)[0]:
        return _SPACES
    return max([*_SEPARATORS, _SPACES], key=text.count)  # For the refusal to count cells by.


def _lines(text: str, separator: str, label: str) -> Iterator[Line]:
    source = io.StringIO(text)
    padded_quote = re.compile(rf'(?<=[^"]") +(?={re.escape(separator)}|$)')
    is_grid = cache(lambda: _is_grid(text, separator))
    first = ""
    """The first line of the row being read."""

    def feed() -> Iterator[str]:
        nonlocal first
        for line in source:
            if not first:
                first = line
                if separator == _SPACES:
                    line = line.replace("\t", " ").strip(" \n") + "\n"
                if line.startswith(("# ", "##")):
                    line = line.replace('"', "")  # A comment's quotes need not pair up.
                elif separator == "|" and _RULE.fullmatch(line.rstrip()):
                    line = "\n"
                elif '"' in line:
                    if separator in "\t" + _NONE:
                        line = _with_quotes_as_text(line, separator, is_grid())
                    if _AFTER_QUOTE.search(line) and _breaks_at_quote(line, separator):
                        line = padded_quote.sub("", line)
                        if all(cell.count('"') % 2 == 0 for cell in line.split(separator)):
                            line = _with_quotes_as_text(line, separator, is_grid=True)
            yield line

    number = 0
    try:
        for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True):
            number += 1
            remark, formulas, first = first.lstrip(" ").startswith("#"), '="' in first, ""
            cells = [cell.strip(BLANKS) for cell in cells]
            if formulas:
                # ="007" is how exports keep a spreadsheet from dropping the zeros.
                cells = [re.sub(r'^="([^"]*)"$', r"\1", cell) for cell in cells]
            if any(cells):
                if remark and separator == _SPACES and cells[0] == "#":
                    cells = [" ".join(cells)]
                yield Line(number, cells, remark, spaced=separator == _SPACES)
    except csv.Error:
        raise InvalidInput(
            f"{label}, row {number + 1}: a quote is not closed where its cell ends; "
            'inside a quoted cell, write " as ""'
        ) from None


def _is_grid(text: str, separator: str) -> bool:
    """Whether all lines have as many separators, so that no cell spans a separator or a line."""
    lines = (
        line for line in io.StringIO(text) if '"' in line or (separator in line and line[0] != "#")
    )
    return len({line.count(separator) for line in lines if not line.startswith(("# ", "##"))}) == 1


def _with_quotes_as_text(line: str, separator: str, is_grid: bool) -> str:
    """For lines that were written without quoting: a quote that encloses no cell is part of one."""
    cells = line.removesuffix("\n").split(separator)
    for at, cell in enumerate(cells):
        bare = cell.strip(" ")
        if bare == '"' or (is_grid and bare.startswith('"') and not _QUOTED.fullmatch(bare)):
            cells[at] = '"' + bare.replace('"', '""') + '"'
    return separator.join(cells) + "\n"


def _breaks_at_quote(line: str, separator: str) -> bool:
    try:
        next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return False
