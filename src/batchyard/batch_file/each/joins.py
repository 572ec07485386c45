"""Gives each row of a sheet the columns of its one partner in another."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from batchyard.core.errors import InvalidInput
from batchyard.readers import batch_file as written
from batchyard.readers.sheets.sheet import Sheet, check_size, loose
from batchyard.readers.text import listed, quoted, warn
from batchyard.readers.typed import Text

_MOST_FAULTS = 20


class Table(NamedTuple):
    """A sheet, and for each column the sheets that it comes from, with its name in each."""

    sheet: Sheet
    origins: Mapping[str, Sequence[tuple[Hashable, str]]]

    @classmethod
    def of(cls, sheet: Sheet, identity: Hashable) -> "Table":
        return cls(sheet, {column: [(identity, column)] for column in sheet.columns})


def join(table: Table, other: Table, by: written.Names | dict[str, Text] | None) -> Table:
    """The rows stay in their order. Raises InvalidInput for those with no partner, or two."""
    left, right = table.sheet, other.sheet
    places = {loose(column): at for at, column in enumerate(left.columns)}
    exact = {column: at for at, column in enumerate(left.columns)}
    common = {
        at: exact.get(column, places[loose(column)])
        for at, column in enumerate(right.columns)
        if loose(column) in places
    }
    pairs = common
    if by is not None:
        names = by if isinstance(by, dict) else {name: name for name in written.as_list(by)}
        pairs = dict(zip(right.places(names), left.places(list(names.values())), strict=True))
    if not pairs:
        raise InvalidInput(
            f"{left.label} and {right.label} have no column in common; "
            f"write by: {{COLUMN OF {right.label}: COLUMN OF {left.label}}}"
        )
    check_size(0, len(left.rows) * (len(left.columns) + len(right.columns)), left.label)
    partners = _partners(left, right, pairs)
    origins = {column: list(table.origins[column]) for column in left.columns}
    unusable = {**right.unusable, **left.unusable}
    for at, place in (common | pairs).items():
        column = left.columns[place]
        if all(row[place] == partner[at] for row, partner in zip(left.rows, partners, strict=True)):
            origins[column] += other.origins[right.columns[at]]
        else:
            unusable[column] = (
                f"{left.label} and {right.label} have other values in column {quoted(column)}; "
                "rename one"
            )
    kept = [at for at, column in enumerate(left.columns) if column not in unusable]
    added = [
        at for at, name in enumerate(right.columns) if at not in common and name not in unusable
    ]
    origins |= {right.columns[at]: list(other.origins[right.columns[at]]) for at in added}
    columns = (*(left.columns[at] for at in kept), *(right.columns[at] for at in added))
    rows = [
        (*[row[at] for at in kept], *[partner[at] for at in added])
        for row, partner in zip(left.rows, partners, strict=True)
    ]
    return Table(Sheet(left.label, columns, rows, left.numbers, unusable), origins)


def _partners(left: Sheet, right: Sheet, pairs: Mapping[int, int]) -> list[tuple[str, ...]]:
    """`pairs` has the places of the columns to agree on: those in `left` by those in `right`."""
    index: dict[tuple[str, ...], list[int]] = {}
    for at, row in enumerate(right.rows):
        index.setdefault(tuple([row[place] for place in pairs]), []).append(at)

    def described(key: tuple[str, ...]) -> str:
        cells = zip(pairs, key[:4], strict=False)
        return " and ".join(f"{right.columns[at]} {quoted(value)}" for at, value in cells)

    faults: list[str] = []
    partners, unmatched = [], dict(index)
    for row, number in zip(left.rows, left.numbers, strict=True):
        key = tuple([row[place] for place in pairs.values()])
        unmatched.pop(key, None)
        if len(found := index.get(key, [])) == 1:
            partners.append(right.rows[found[0]])
        elif len(faults) < _MOST_FAULTS:
            rows = " and ".join(str(right.numbers[at]) for at in found[:2])
            has = (
                f"rows {rows} of {right.label} both have"
                if found
                else f"no row of {right.label} has"
            )
            faults.append(f"{left.label}, row {number}: {has} {described(key)}")
    if faults:
        raise InvalidInput(*faults)
    if unmatched:
        key, (first, *_) = next(iter(unmatched.items()))
        more = [other[0] for other in list(unmatched)[1:]]
        warn(
            f"{right.label}, row {right.numbers[first]}: no row of {left.label} has "
            f"{described(key)}, so the join leaves it out"
            + (f", and also {listed(more, 5)}" if more else "")
        )
    return partners
