"""The names that one entry of a batch file can use: its sources' variables, and params."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from batchyard.batch_file.names.module import Reference
from batchyard.batch_file.names.patterns import Params
from batchyard.core.errors import nearest
from batchyard.core.spelling import resembles
from batchyard.readers.batch_file import Columns
from batchyard.readers.sheets.sheet import Sheet, find_column
from batchyard.readers.text import listed, quoted


class Split(NamedTuple):
    """The output whose files or rows a source has: for each row before it, the matching job's."""

    reference: Reference
    by: Columns
    optional: bool
    glob: str = ""
    """For a directory."""
    rows: Mapping[str, range] = {}
    """For sheets: which of the source's rows each path gave."""


class Source(NamedTuple):
    """One factor of an `each`. Two jobs draw on the same source when `identity` is equal."""

    identity: Hashable
    variables: tuple[str, ...]
    size: int
    row: Callable[[int], tuple[str, ...]]
    naming: tuple[int, ...] = ()
    """The variables that tell its rows apart, where the batch file alone says which."""
    sheet: Sheet | None = None
    files: bool = False
    """Whether its rows are a path, its stem and, under no name, its path below the folder."""
    split: Split | None = None
    origins: Mapping[str, Sequence[tuple[Hashable, str]]] = {}
    """After a join: for each variable, the sheets that it comes from, with its name in each."""
    globs: Sequence[str] = ()
    """The patterns that listed its files, before any job ran."""

    def origins_of(self, variable: str) -> Sequence[tuple[Hashable, str]]:
        return self.origins.get(variable) or [(self.identity, variable)]


class NameFault(Exception):
    """A name means nothing, or two things. The message says which."""


class Scope:
    """A row is its sources' values end to end, and a variable is known by its place in that."""

    def __init__(self, sources: Sequence[Source], params: Params) -> None:
        self.sources = sources
        self.params = params
        self.starts = [0, *accumulate(len(source.variables) for source in sources)]
        self.variables = [name for source in sources for name in source.variables]
        self.cells = [place for source, places in self.spans() if source.sheet for place in places]
        """The places whose values come from a sheet."""

    def spans(self) -> Iterator[tuple[Source, range]]:
        for at, source in enumerate(self.sources):
            yield source, range(self.starts[at], self.starts[at + 1])

    def find(self, name: str, *, loosely: bool = True) -> int | None:
        """The place of a variable. Loosely, a sheet's column is found in any case and spacing."""
        places = [place for place, variable in enumerate(self.variables) if variable == name]
        if not places and loosely and name not in self.params:
            for source, span in self.spans():
                if not source.sheet:
                    continue
                if fault := source.sheet.fault_of(name):
                    raise NameFault(fault)
                if column := find_column(name, source.variables):
                    places.append(span[source.variables.index(column)])
        if len(places) > 1:
            raise NameFault(
                f"{quoted(name)} comes from two parts of each; rename a column, or use as"
            )
        if places and name in self.params:
            raise NameFault(f"{quoted(name)} is both a param and a variable of each; rename one")
        return places[0] if places else None

    def values_at(self, place: int) -> set[str] | None:
        """Every value of a variable, or None where a job has yet to make them."""
        source, span = next(pair for pair in self.spans() if place in pair[1])
        if source.split and source.files:
            return None
        return {source.row(at)[place - span[0]] for at in range(source.size)}

    def require(self, name: str) -> int:
        if (place := self.find(name)) is None:
            raise NameFault(self.missing(name))
        return place

    def has_one_like(self, name: str) -> bool:
        return resembles(name, [*filter(None, self.variables), *self.params])

    def missing(self, name: str) -> str:
        """Why there is no such variable, and what there is."""
        sheets = [source for source in self.sources if source.sheet]
        known = [*filter(None, self.variables), *self.params]
        if not known:
            return f"there is no column or param {quoted(name)}; add each or params"
        hint = nearest(name, known) or f"; the known names are {listed(known)}"
        if any(source.naming for source in sheets):
            return f"{quoted(name)} is not among the distinct columns{hint}"
        if sheets:
            labels = " and ".join(source.sheet.label for source in sheets if source.sheet)
            return (
                f"{labels} {'has' if len(sheets) == 1 else 'have'} no column {quoted(name)}{hint}"
            )
        return f"there is no variable or param {quoted(name)}{hint}"

    def rows_named(self, indexes: Sequence[int]) -> str:
        """Where a row comes from, given its index in each source: `samples.csv, row 7`."""
        return "; ".join(
            f"{source.sheet.label}, row {source.sheet.numbers[index]}"
            for source, index in zip(self.sources, indexes, strict=False)
            if source.sheet
        )
