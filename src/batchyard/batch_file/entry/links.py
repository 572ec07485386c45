"""`from`, `all` and `after`: which of another entry's jobs go with a row."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, product
from typing import TYPE_CHECKING, Any, NamedTuple

from batchyard.batch_file.each.conditions import conditions_of, warn_of_slips
from batchyard.batch_file.names.module import Member, Reference
from batchyard.batch_file.names.patterns import Pattern, RowFault, Values
from batchyard.batch_file.names.resolver import Resolver
from batchyard.batch_file.names.scope import NameFault, Scope
from batchyard.readers import batch_file as written
from batchyard.readers.text import listed, quoted

if TYPE_CHECKING:
    from batchyard.api.job import Job


class Row(NamedTuple):
    """One job's values, and its index in each source."""

    values: Values
    indexes: tuple[int, ...]
    refusal: str | None = None
    """Set if it stands in for the files of a split that failed ("") or made none (the message)."""


class Made:
    """What other entries may know of an entry: its variables, and in time its rows and jobs."""

    def __init__(self, member: Member, scope: Scope, is_off: bool = False) -> None:
        self.name, self.member, self.scope = member.name, member, scope
        self.is_off = is_off
        """Whether it has no jobs and no known variables, as when params have switched it off."""
        has_where = any(getattr(source, "where", {}) != {} for source in member.each)
        self.is_filtered = is_off or has_where or any(conditions_of(member))
        self.is_late = False
        """Whether what other jobs made has decided its rows."""
        self.naming: list[int] = []
        """The places of the variables that its jobs are named after."""
        self.rows: list[Row] = []
        self.jobs: list[Job] = []

    def place_of(self, name: str) -> int:
        """The place of a variable that another entry names in `by`."""
        try:
            return self.scope.require(name)
        except NameFault as fault:
            raise NameFault(f"by, in job {quoted(self.name)}: {fault}") from None


def needs_by(word: str, producer: str) -> str:
    return (
        f"{word} needs by: [COLUMNS], since {quoted(producer)} has a different "
        "source in each; by: [] matches all of its jobs"
    )


class Link:
    """Matches rows to a producer's jobs through an index, so that a join takes linear time."""

    def __init__(
        self,
        word: str,
        producer: Made,
        reference: Reference,
        by: written.Columns,
        resolver: Resolver,
    ) -> None:
        self.word, self.producer, self.reference = word, producer, reference
        self._index: dict[tuple[str, ...], list[int]] | None = None
        self._pairs: list[tuple[int, int]] = []
        """The places, here and there, of the variables that must agree."""
        self._fixed: list[tuple[Pattern, int]] = []
        scope = resolver.scope
        if by is not None:
            names = by if isinstance(by, Mapping) else {name: name for name in written.as_list(by)}
            for name, mine in names.items():
                if isinstance(mine, written.Is):
                    self._fix(name, mine, resolver)
                else:
                    self._pairs.append((scope.require(mine), producer.place_of(name)))
            self.naming = self.own_places
            return
        self._pairs = _shared(scope, producer.scope)
        self.naming = [own for at in producer.naming for own, other in self._pairs if other == at]
        if not self._pairs and scope.sources and producer.scope.sources and word != "after":
            raise NameFault(needs_by(word, producer.name))

    @property
    def own_places(self) -> list[int]:
        in_fixed = [place for pattern, _ in self._fixed for place in pattern.names]
        return [place for place, _ in self._pairs] + in_fixed

    def _fix(self, name: str, wanted: written.Is, resolver: Resolver) -> None:
        pattern, place = resolver.pattern(wanted.value, counts=False), self.producer.place_of(name)
        self._fixed.append((pattern, place))
        if not pattern.names:
            start = f"by: no row of {quoted(self.producer.name)} has {name}"
            known = self.producer.scope.values_at(place)
            warn_of_slips(resolver, wanted.line, start, [pattern.fill(())], known)

    def _wanted(self, values: Values) -> tuple[str, ...]:
        wanted = [values[place] for place, _ in self._pairs]
        return tuple(wanted + [p.fill(values) for p, _ in self._fixed] if self._fixed else wanted)

    @property
    def _their_places(self) -> list[int]:
        return [place for _, place in (*self._pairs, *self._fixed)]

    def agreeing(self, values: Values) -> list[int]:
        """The indexes of the producer's jobs that agree with a row."""
        if self._index is None:
            self._index, places = {}, self._their_places
            for at, row in enumerate(self.producer.rows):
                key = tuple([row.values[place] for place in places])
                self._index.setdefault(key, []).append(at)
        return self._index.get(self._wanted(values), [])

    def fetch(self, values: Values) -> Any:
        """The matching job or its output, for `all` and `after` a list of them, or else None."""
        if not (found := self.agreeing(values)):
            return None
        if len(found) > 1 and self.word == "from":
            names = listed([self.producer.jobs[at].name for at in found[:3]])
            raise RowFault(
                f"from matches {len(found):,} jobs {self.described(values)}, among them {names}; "
                "use all for a list, or tell them apart with each and by",
                self.reference.line,
                self.reference.module.faults,
            )
        return self.item(found[0]) if self.word == "from" else flat(map(self.item, found))

    def item(self, at: int) -> Any:
        job, output = self.producer.jobs[at], self.reference.output
        return job[output] if output else job

    def described(self, values: Values) -> str:
        """The jobs that a row asks for: `of "align" with sample "a"`."""
        agreed = [
            f"{name} {quoted(value)}"
            for place, value in zip(self._their_places, self._wanted(values), strict=True)
            if (name := self.producer.scope.variables[place])
        ]
        return (
            f"of {quoted(self.producer.name)}" + " with " * bool(agreed) + " and ".join(agreed[:4])
        )


class Alternatives:
    """`all` with a list: an earlier entry's jobs replace a later entry's jobs of the same row."""

    def __init__(self, links: Sequence[Link]) -> None:
        self._links = links
        self._pairs: dict[tuple[Link, Link], list[tuple[int, int]]] = {}
        for earlier, later in combinations(links, 2):
            one, other = earlier.producer, later.producer
            pairs = self._pairs[earlier, later] = _shared(one.scope, other.scope)
            if not pairs and one.scope.sources and other.scope.sources:
                raise NameFault(
                    f"all cannot tell which jobs of {quoted(one.name)} replace which of "
                    f"{quoted(other.name)}, since they have no source in common in each; "
                    "to take both, write a list of two alls"
                )

    def hidden(self) -> Reference | None:
        """An alternative that is never taken, as an earlier one has a job for each of its rows."""
        for earlier, later in self._pairs:
            one, other = earlier.producer, later.producer
            if one is other or (not one.is_filtered and _origins(one) == _origins(other)):
                return later.reference
        return None

    def fetch(self, values: Values) -> list[Any] | None:
        """In the row order of the last entry. None if no job matches."""
        chosen: list[tuple[Link, int]] = []
        for link in reversed(self._links):
            own = link.agreeing(values)
            replacements: dict[tuple[Link, Values], list[int]] = {}
            for later, at in product({later for later, _ in chosen}, own):
                row = link.producer.rows[at].values
                key = tuple(row[place] for place, _ in self._pairs[link, later])
                replacements.setdefault((later, key), []).append(at)
            merged = []
            for later, at in chosen:
                row = later.producer.rows[at].values
                key = tuple(row[place] for _, place in self._pairs[link, later])
                if (found := replacements.get((later, key))) is None:
                    merged.append((later, at))
                else:
                    merged += [(link, one) for one in found]
                    found.clear()
            chosen = list(dict.fromkeys(merged + [(link, at) for at in own]))
        return flat(link.item(at) for link, at in chosen) if chosen else None


def _origins(made: Made) -> set[object]:
    sources = made.scope.sources
    return {at for source in sources for name in source.variables for at in source.origins_of(name)}


def flat(items: Iterable[Any]) -> list[Any]:
    """A list among `items` is spliced in, since a script's lists cannot nest."""
    return [each for item in items for each in (item if isinstance(item, list) else (item,))]


def _shared(scope: Scope, theirs: Scope) -> list[tuple[int, int]]:
    """The places, here and there, of each variable that both take from the same source."""
    there: dict[object, list[int]] = {}
    for source, span in theirs.spans():
        for name, place in zip(source.variables, span, strict=True):
            for origin in source.origins_of(name):
                there.setdefault(origin, []).append(place)
    pairs = (
        (place, other)
        for source, span in scope.spans()
        for name, place in zip(source.variables, span, strict=True)
        for origin in source.origins_of(name)
        for other in there.get(origin, ())
    )
    return list(dict.fromkeys(pairs))
