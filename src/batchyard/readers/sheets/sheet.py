"""What the readers of every format share: a request, a row as it stands, a sheet, and limits."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from batchyard.core.errors import InvalidInput, nearest
from batchyard.readers.text import MIB, listed, quoted

MOST_BYTES = 256 * MIB
MOST_ROWS = 2_000_000
MOST_CELLS = 50_000_000

BLANKS = " \t\n\xa0\u2007\u202f\u200b\u3000\ufeff"


class Request(NamedTuple):
    """What the caller knows of a sheet before it is read."""

    label: str
    """What messages call it."""
    expected: Collection[str] = ()
    """Names that may be columns. They tell a header from a title that looks like one."""
    columns: Sequence[str] = ()
    """The only columns that are wanted, if any are given."""
    header: bool = True
    """If false, `columns` are the names of the file's columns, in their order."""
    part: str | None = None
    """The tab or section that was chosen with `#`."""
    may_be_empty: bool = False
    """Whether a file with no text at all is a sheet without rows."""


class Line(NamedTuple):
    """A row that is not empty, as the file has it."""

    number: int
    cells: list[str]
    remark: bool = False
    """Whether it starts with a bare `#`."""
    ragged: bool = True
    """Whether a stray or missing separator could have moved its cells to other columns."""
    spaced: bool = False
    """Whether blanks separate its cells, so that any of them may be the one that is missing."""

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


class Sheet(NamedTuple):
    """A table of text. `numbers` has each row's number in the file, for messages."""

    label: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    numbers: list[int]
    unusable: Mapping[str, str] = {}
    """The columns that could not be read, each with the fault for whoever uses it."""

    def fault_of(self, name: str) -> str | None:
        """What is wrong with the column that `name` means, if it is an unusable one."""
        if not self.unusable:
            return None
        return self.unusable.get(find_column(name, [*self.columns, *self.unusable]) or "")

    def places(self, names: Collection[str]) -> list[int]:
        """Where the named columns are in a row. Raises InvalidInput for those that are missing."""
        found = [find_column(name, self.columns) for name in names]
        faults = [
            self.fault_of(name)
            or f"{self.label} has no column {quoted(name)}"
            + (nearest(name, self.columns) or f"; it has {listed(self.columns)}")
            for name, column in zip(names, found, strict=True)
            if column is None
        ]
        if faults:
            raise InvalidInput(*faults)
        return [self.columns.index(column) for column in found]

    def only(self, names: Sequence[str]) -> "Sheet":
        """The named columns, under those names."""
        places = self.places(names)
        rows = [tuple([row[place] for place in places]) for row in self.rows]
        return Sheet(self.label, tuple(names), rows, self.numbers)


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


def column_names(header: Sequence[str], place: str) -> tuple[list[str], dict[str, str]]:
    """A variable's name for each cell of a header, or "", and a fault for each repeated name."""
    cased = ["_".join(re.findall(r"\w+", unicodedata.normalize("NFKC", cell))) for cell in header]
    # Columns such as "n" and "N" keep their case, since only that tells them apart.
    spellings = Counter(name.lower() for name in set(cased))
    names = [name.lower() if spellings[name.lower()] == 1 else name for name in cased]
    return names, {
        name: f"{place}: more than one column is called {quoted(name)}; rename one"
        for name, count in Counter(names).items()
        if name and count > 1
    }


def check_size(rows: int, cells: int, label: str) -> None:
    if rows > MOST_ROWS or cells > MOST_CELLS:
        raise InvalidInput(
            f"{label}: more than the limit of {MOST_ROWS:,} rows or {MOST_CELLS:,} cells; split it"
        )
