"""Finds the header among a sheet's first rows, and tells whether it may be a row of values."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import zip_longest

from batchyard.readers.sheets.sheet import Line, loose

HEAD_ROWS = 100
"""How far down a header is looked for."""

_COLUMNS_COMPARED = 50
_DATUM = re.compile(r"[-+]?\d[\d.,:/ T-]*|.*\w/\w.*\.\w+|.*\w\.[a-z]\w{1,4}")
_USUAL_HEADER = re.compile(r"(?i)(sample|name|id|file|path|url|key|value|label|tag|word|item)s?$")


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
            as_wide = line.filled >= head[guess].filled
            if as_wide and at + 1 < len(head) and count_expected(line, expected):
                return at
    return guess


def _header_by_shape(head: Sequence[Line], plain: list[int]) -> int:
    widths = Counter(head[at].filled for at in plain[len(plain) // 2 :])
    usual = max(widths, key=lambda width: (widths[width], width))
    # A title fills one cell, or at most half as many as the rows of the table.
    # A header's first cell may be empty, above a column of row numbers.
    start = next(
        at
        for at in plain
        if head[at].filled > usual // 2 or (len(head[at].cells) == 2 and not head[at].cells[0])
    )
    if (marked := _marked_header(head, start)) is not None:
        return marked
    if _heads_groups(head[start : start + 3]):
        return start + 1
    # A few rows that an empty row sets off from the rest may be a title block too.
    for at in range(start + 1, min(start + 10, len(head) - 1)):
        if head[at].number > head[at - 1].number + 1:
            above, below = head[start], head[at]
            wider = below.filled > max(line.filled for line in head[start:at])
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
    return lines[1].filled - lines[0].filled > (not lines[0].cells[0])


def _marked_header(head: Sequence[Line], start: int) -> int | None:
    """Among the comments above `start`, a row such as `#chrom start end` that is the header."""
    below, rows = head[start], [line for line in head[start:] if not line.remark]
    for at in reversed(range(start)):
        line = head[at]
        if not line.remark:
            break
        if at < start - 1 and _all_names(below) and _votes(below, rows[1:]) < 0:
            break  # The row below the comments is a header itself.
        is_wide = len(line.cells) >= len(below.cells) and line.filled > 1
        is_marked = not _all_names(below) or re.match(r"#\w", line.cells[0])
        if is_wide and is_marked and _all_names(line) and not line.cells[0].startswith("#q2:"):
            return at
    return None


def is_surely_header(line: Line, rows: Sequence[Line]) -> bool:
    """Whether a row holds only names, one of them above nothing but numbers, dates or paths."""
    columns = zip_longest(*(row.cells for row in rows), fillvalue="")
    return _all_names(line) and any(
        any(column) and all(_kind(cell) != "name" for cell in column if cell) for column in columns
    )


def looks_like_data(line: Line, rows: Sequence[Line]) -> bool:
    """Whether the row that was taken for the header is more like the rows below it."""
    if not rows:
        return not _all_names(line)
    if len(line.cells) > 1 or not line.cells[0].isalpha():
        return _votes(line, rows) > 0
    # Above a list of plain words, only its case or its meaning can mark a header.
    word = line.cells[0]
    is_alike = all(_outline(row.cells[0])[:2] == _outline(word)[:2] for row in rows)
    return is_alike and _votes(line, rows) >= 0 and not _USUAL_HEADER.search(word)


def _votes(line: Line, rows: Sequence[Line]) -> int:
    """In how many columns a row is like the others, less those in which it stands out."""
    votes, rows = 0, [row for row in rows if row.cells != line.cells]
    for at, cell in enumerate(line.cells[:_COLUMNS_COMPARED]):
        others = [row.cells[at][:200] for row in rows if at < len(row.cells) and row.cells[at]]
        if not cell or not others:
            continue
        cell, kind = cell[:200], _kind(cell)
        if kind != "name":
            votes += 1 if kind in map(_kind, others) else -1
        elif cell in others or any(_are_like_ids(cell, other) for other in others):
            votes += 1
        elif _has_digit(cell) not in {_has_digit(o) for o in others if _kind(o) == "name"}:
            votes -= 1
    return votes


def _kind(cell: str) -> str:
    if not _DATUM.fullmatch(cell[:200]):
        return "path" if cell.startswith(("/", "./", "~/")) or "://" in cell else "name"
    return "path" if re.search("[A-SU-Za-z]", cell) else "number"


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def _outline(cell: str) -> str:
    return "".join("9" if c.isdigit() else "A" if c.isupper() else "a" for c in cell)


def _are_like_ids(one: str, other: str) -> bool:
    """As are chr1 and chr12, NA12878 and HG00096, or two hashes."""
    if not _has_digit(one):
        return False
    if re.sub(r"\d+", "9", one) == re.sub(r"\d+", "9", other):
        return True
    return len(one) > 5 and _has_digit(other) and (one[:3] == other[:3] or len(one) == len(other))
