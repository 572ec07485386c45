"""Chooses the part of a file that holds the table: a workbook's tab, or a `[section]`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

from batchyard.core.errors import InvalidInput, nearest
from batchyard.readers.sheets.header import HEAD_ROWS, count_expected, find_header
from batchyard.readers.sheets.sheet import Line, Request, find_column
from batchyard.readers.text import listed, quoted


def section_name(line: Line) -> str | None:
    """The name of the section that a row such as `[Data],,` starts."""
    match = line.cells[0].startswith("[") and re.fullmatch(r"\[(\w[\w .-]*)\]", line.cells[0])
    return match[1] if match and line.filled == 1 else None


def has_sections(head: Sequence[Line]) -> bool:
    """Whether a section starts above every table. In one column, `[a]` may be a value."""
    rows = [line for line in head if not line.remark]
    table = next((at for at, line in enumerate(rows) if line.filled > 1), 0)
    return any(map(section_name, rows[:table]))


def within_section(lines: Iterable[Line], request: Request) -> Iterator[Line]:
    """The rows of the section that holds the table, or all rows if there are no sections."""
    rest = iter(lines)
    head = list(islice(rest, HEAD_ROWS))
    if request.part is None and not has_sections(head):
        return chain(head, rest)
    sections: dict[str, list[Line]] = {}
    starts: dict[str, list[int]] = {}
    rows: list[Line] = []
    for line in chain(head, rest):
        if name := section_name(line):
            rows = sections.setdefault(name, [])
            starts.setdefault(name, []).append(line.number)
        else:
            rows.append(line)
    if request.part is None:
        # Sequencers keep settings in the other sections, as pairs that look like a table.
        name = best_part("sections", sections, request, favoured="data")
    elif not (name := find_column(request.part, sections)):
        known = f"; it has {listed(list(sections))}" if sections else "; it has no [sections]"
        hint = nearest(request.part, sections) or known
        raise InvalidInput(f"{request.label}: no section is called {quoted(request.part)}{hint}")
    if len(starts[name]) > 1:
        raise InvalidInput(
            f"{request.label}, row {starts[name][1]}: a second section is called {quoted(name)}; "
            "rename one"
        )
    return iter(sections[name])


def best_part(
    kind: str, parts: Mapping[str, Sequence[Line]], request: Request, favoured: str | None = None
) -> str:
    """The one part whose first rows are most like the wanted table.

    Among those that have as many of the expected columns, a name that ends in `favoured` wins.
    """

    def merit(name: str) -> tuple[int, bool, bool, bool]:
        if not (head := parts[name][:HEAD_ROWS]):
            return (0, False, False, False)
        header = head[find_header(head, request.expected)]
        is_favoured = favoured is not None and name.lower().endswith(favoured)
        is_table = header.filled > 1 and header is not head[-1]
        return (count_expected(header, request.expected), is_favoured, is_table, True)

    merits = {name: merit(name) for name in parts}
    highest = max(merits.values())
    best = [name for name, found in merits.items() if found == highest]
    if len(best) > 1 and any(highest):
        raise InvalidInput(
            f"{request.label}: the {kind} {listed(best)} each hold a table; "
            f"choose one, as in {quoted(f'{request.label}#{best[0]}', 300)}"
        )
    return best[0]
