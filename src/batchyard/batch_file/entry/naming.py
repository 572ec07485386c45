"""Default names for an entry's jobs. A row's name depends on that row alone, never on its place."""

from collections.abc import Sequence
from hashlib import sha256

from batchyard.batch_file.entry.links import Row
from batchyard.batch_file.names.scope import Scope

_LONGEST_PART = 60


def naming_places(scope: Scope, published: Sequence[int], used: Sequence[int]) -> list[int]:
    """Which variables go into the names: those of the published outputs, else of each source.

    Only the batch file decides this. Were it chosen by what tells today's rows apart, a new row
    or column could rename other jobs, and so rerun them.
    """
    if published:
        return list(dict.fromkeys(published))
    places: list[int] = []
    for source, span in scope.spans():
        own = [span[at] for at in source.naming] or [place for place in used if place in span]
        places += dict.fromkeys(own or span[:1])
    return places


def default_names(prefix: str, places: Sequence[int], rows: Sequence[Row]) -> list[str]:
    """
    >>> rows = [Row(("a", "2"), ()), Row(("b", "1"), ()), Row(("a", "1"), ())]
    >>> default_names("sim", [0], rows)
    ['sim/a#2', 'sim/b', 'sim/a']
    """
    names = ["/".join([prefix, *[_part(row.values[at]) for at in places]]) for row in rows]
    taken = set(names)
    if len(taken) < len(names):
        alike: dict[str, list[int]] = {}
        for at, name in enumerate(names):
            alike.setdefault(name, []).append(at)
        for name, members in alike.items():
            # Shorter values first, so that replicate 10 comes after replicate 9.
            members.sort(key=lambda at: [(len(value), value) for value in rows[at].values])
            count = 1
            for at in members[1:]:
                while names[at] in taken:
                    count += 1
                    names[at] = f"{name}#{count}"
                taken.add(names[at])
    return names


def _part(value: str) -> str:
    if len(value) <= _LONGEST_PART and value.isprintable():
        return value or "-"
    end = "".join(filter(str.isprintable, value.rpartition("/")[2][-30:]))
    return f"{end}~{sha256(value.encode(errors='replace')).hexdigest()[:10]}"
