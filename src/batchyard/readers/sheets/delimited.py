"""Splits CSV and its kin into rows of cells, and works out the separator."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice

from batchyard.core.errors import InvalidInput
from batchyard.readers.sheets import table
from batchyard.readers.sheets.table import BLANKS, Line, Sheet

_SEPARATORS = "\t,;|"
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


def read_delimited(text: str, label: str, expected: Collection[str]) -> Sheet:
    if declared := _DECLARED.match(text):
        text, separator = text[declared.end() - 1 :], declared[1]
    else:
        separator = _find_separator(text[:200_000], expected)
    return table.make_sheet(_lines(text, separator, label), label, expected)


def _find_separator(text: str, expected: Collection[str]) -> str:
    """The separator that makes the most convincing header and rows."""
    used = [separator for separator in _SEPARATORS if separator in text]
    if len(used) == 1 and used[0] in "\t,":
        return used[0]

    def merit(separator: str) -> tuple[int, bool, float, int]:
        head: list[Line] = []
        try:
            for line in islice(_lines(text, separator, ""), table.HEAD_ROWS):
                head.append(line)
        except InvalidInput:
            pass  # Judged by the rows before; the real reading reports it.
        if not head:
            return (0, False, 0, 0)
        start = table.find_header(head, expected)
        header, rows = head[start], [line for line in head[start:] if not line.remark]
        width = len(header.cells)
        even = sum(len(line.cells) == width for line in rows) / max(len(rows), 1)
        named = table.count_expected(header, expected)
        return (named, width > 1, even, -start) if width > 1 else (named, False, 0, 0)

    # In a sheet of one column, a tie goes to the comma: a semicolon or a bar is part of a value.
    return max(dict.fromkeys([",", *used]), key=merit)


def _lines(text: str, separator: str, label: str) -> Iterator[Line]:
    source = io.StringIO(text)
    padded_quote = re.compile(rf'(?<=[^"]") +(?={re.escape(separator)}|$)')
    first = ""
    """The first line of the row being read."""

    def feed() -> Iterator[str]:
        nonlocal first
        for line in source:
            if not first:
                first = line
                if line.startswith(("# ", "##")):
                    line = line.replace('"', "")  # A comment's quotes need not pair up.
                elif '" ' in line and _breaks_at_quote(line, separator):
                    line = padded_quote.sub("", line)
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
                yield Line(number, cells, remark)
    except csv.Error as error:
        cause = (
            f"a cell is longer than {csv.field_size_limit():,} characters, or a quote is not closed"
            if "field limit" in str(error)
            else 'a quote is not closed where its cell ends; inside a quoted cell, write " as ""'
        )
        raise InvalidInput(f"{label}, row {number + 1}: {cause}") from None


def _breaks_at_quote(line: str, separator: str) -> bool:
    try:
        next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return False
