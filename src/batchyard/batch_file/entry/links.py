"""`from`, `all` and `after`: which of another entry's jobs go with a row."""

from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from batchyard.batch_file.names.patterns import RowFault, Values
from batchyard.batch_file.names.scope import NameFault, Scope
from batchyard.readers.batch_file import By
from batchyard.readers.text import listed, quoted

if TYPE_CHECKING:
    from batchyard.api.job import Job


class Row(NamedTuple):
    """One job's values, and its index in each source."""

    values: Values
    indexes: tuple[int, ...]


class Made:
    """What other entries may know of an entry: its variables, and in time its rows and jobs."""

    def __init__(self, name: str, scope: Scope) -> None:
        self.name = name
        self.scope = scope
        self.naming: list[int] = []
        """The places of the variables that its jobs are named after."""
        self.rows: list[Row] = []
        self.jobs: list[Job] = []


class Link:
    """Matches rows to a producer's jobs through an index, so that a join takes linear time."""

    def __init__(
        self, word: str, producer: Made, output: str, scope: Scope, by: By, line: int
    ) -> None:
        self.word, self.producer, self.output, self.line = word, producer, output, line
        self._index: dict[tuple[str, ...], list[int]] | None = None
        if by is not None:
            names = by if isinstance(by, list | Mapping) else [by]
            mine = by if isinstance(by, Mapping) else dict(zip(names, names, strict=True))
            self._pairs = [(scope.require(mine[name]), self._theirs(name)) for name in names]
            self.naming = [place for place, _ in self._pairs]
            return
        self._pairs = _shared(scope, producer.scope)
        self.naming = [own for at in producer.naming for own, other in self._pairs if other == at]
        if not self._pairs and scope.sources and producer.scope.sources and word != "after":
            raise NameFault(
                f"{word} needs by: [COLUMNS], since {quoted(producer.name)} draws on another "
                "source; by: [] matches all of its jobs"
            )

    @property
    def own_places(self) -> list[int]:
        return [place for place, _ in self._pairs]

    def _theirs(self, name: str) -> int:
        try:
            return self.producer.scope.require(name)
        except NameFault as fault:
            raise NameFault(f"by, in job {quoted(self.producer.name)}: {fault}") from None

    def agreeing(self, values: Values) -> list[int]:
        """The indexes of the producer's jobs that agree with a row."""
        if self._index is None:
            self._index = {}
            for at, row in enumerate(self.producer.rows):
                key = tuple([row.values[place] for _, place in self._pairs])
                self._index.setdefault(key, []).append(at)
        return self._index.get(tuple([values[place] for place, _ in self._pairs]), [])

    def fetch(self, values: Values) -> Any:
        """The matching job or its output, or for `all` and `after` a list of them."""
        found = self.agreeing(values)
        if not found:
            raise RowFault(
                f"{self._matching('no job', values)}; check by and the sheets", self.line
            )
        if len(found) > 1 and self.word == "from":
            names = listed([self.producer.jobs[at].name for at in found[:3]])
            raise RowFault(
                f"{self._matching(f'{len(found):,} jobs', values)}, among them {names}; "
                "use all for a list, or tell them apart with each and by",
                self.line,
            )
        jobs, output = self.producer.jobs, self.output
        items = [jobs[at][output] if output else jobs[at] for at in found]
        return items[0] if self.word == "from" else flat(items)

    def _matching(self, jobs: str, values: Values) -> str:
        agreed = " and ".join(
            f"{name} {quoted(values[own])}"
            for own, other in self._pairs[:4]
            if (name := self.producer.scope.variables[other])
        )
        return f"{self.word} matches {jobs} of {quoted(self.producer.name)}" + (
            f" with {agreed}" if agreed else ""
        )


def flat(items: Iterable[Any]) -> list[Any]:
    """A list among `items` is spliced in, since a script's lists cannot nest."""
    return [each for item in items for each in (item if isinstance(item, list) else (item,))]


def split_reference(reference: str, entries: Container[str]) -> tuple[str, str]:
    """The entry and the output that `JOB.OUTPUT` names. An entry's name may hold dots too."""
    if reference in entries or "." not in reference:
        return str(reference), ""
    name, _, output = reference.rpartition(".")
    return name, output


def _shared(scope: Scope, theirs: Scope) -> list[tuple[int, int]]:
    """The places, here and there, of each variable that both take from the same source."""
    return [
        (place, other_span[other.variables.index(name)])
        for source, span in scope.spans()
        for other, other_span in theirs.spans()
        if source.identity == other.identity
        for name, place in zip(source.variables, span, strict=True)
        if name in other.variables
    ]
