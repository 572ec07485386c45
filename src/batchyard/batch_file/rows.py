"""Lists an entry's rows: the product of its sources, less those that its conditions rule out."""

import os
import re
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from itertools import pairwise, product

from batchyard.api.job import Output
from batchyard.batch_file.each.sources import file_row
from batchyard.batch_file.entry.links import Row
from batchyard.batch_file.entry.prepared import Prepared
from batchyard.batch_file.names.patterns import RowFault
from batchyard.batch_file.names.scope import Split
from batchyard.core.errors import InvalidInput
from batchyard.core.fingerprint import digest
from batchyard.core.states import DONE
from batchyard.journal.layout import Layout
from batchyard.readers.text import quoted

_Part = tuple[str, ...]


class Rows:
    """`may_be_empty` has the splits, as job and output, that need not make any file."""

    def __init__(self, layout: Layout, may_be_empty: Callable[[], Container[object]]) -> None:
        self._layout, self._may_be_empty = layout, may_be_empty
        self._own_outputs: dict[Hashable, set[str]] = {}
        """For each glob, the matches that its own jobs make, which a second run must leave out."""
        self._warned: set[object] = set()

    def note_outputs(self, entry: Prepared) -> None:
        root, published = self._layout.root, entry.variables.published
        match entry.scope.sources:
            case [source] if source.files and not source.split and published:
                rows = [source.row(at) for at in range(source.size)]
                matches = {os.path.normpath(os.path.join(root, row[0])): row[0] for row in rows}
                for row, pattern in product(rows, published):
                    made = matches.get(os.path.normpath(os.path.join(root, pattern.fill(row))))
                    if made and made != row[0] and pattern.names:
                        self._own_outputs.setdefault(source.identity, set()).add(made)

    def of(self, entry: Prepared, report: Callable[[Row, RowFault], None]) -> Iterator[Row]:
        """A row is tested as soon as it has the values, since a later split may lack a job for it."""
        sources, starts = entry.scope.sources, entry.scope.starts
        due = [
            [test for test in entry.tests if low <= max(test.places, default=-1) < high]
            for low, high in pairwise([-1, *starts])
        ]

        def extend(at: int, row: Row) -> Iterator[Row]:
            try:
                # Nothing is known of a stand-in, and without it a gather would miss its sample.
                if due[at] and row.refusal is None:
                    if not all(test.passes(row.values) for test in due[at]):
                        return
                parts, refusal = self._parts(entry, at, row) if at < len(sources) else (None, None)
            except RowFault as fault:
                report(row, fault)
                return
            if parts is None:
                yield row
                return
            refusal = row.refusal if row.refusal or refusal is None else refusal
            for index, part in parts:
                yield from extend(at + 1, Row((*row.values, *part), (*row.indexes, index), refusal))

        return extend(0, Row((), ()))

    def _parts(
        self, entry: Prepared, at: int, row: Row
    ) -> tuple[Iterable[tuple[int, _Part]], str | None]:
        """What one source adds to a row, with the `refusal` of a stand-in."""
        source = entry.scope.sources[at]
        if not (split := source.split):
            parts: Iterable[_Part] = map(source.row, range(source.size))
            if outputs := self._own_outputs.get(source.identity):
                parts = (part for part in parts if part[0] not in outputs)
            return enumerate(parts), None
        if (output := entry.splits[at](row.values)) is None:
            return (), None
        if not source.files:
            return ((index, source.row(index)) for index in split.rows[output._file.path]), None
        refusal = ""
        if output._job.state in DONE:
            if files := self._files(entry, split, output):
                return enumerate(files), None
            if split.optional or split.reference[:2] in self._may_be_empty():
                return (), None
            refusal = (
                f"no file in {output!r} matches {quoted(split.glob)}; if that is all right, "
                "add optional: true beside from, or beside the all that gathers these jobs"
            )
        # So that the other splits' jobs go on, and those that need all of them do not.
        name = f"{'none' if refusal else 'unknown'}-{digest(output._job.name)[:8]}"
        return [(0, file_row(self._layout.relative(os.fspath(output / name)), name))], refusal

    def _files(self, entry: Prepared, split: Split, directory: Output) -> list[_Part]:
        reference = split.reference
        try:
            paths = [os.fspath(path) for path in directory.files(split.glob)]
        except (InvalidInput, ValueError) as error:
            raise RowFault(str(error), reference.line) from None
        slash, inside = "/" * split.glob.endswith("/"), len(os.fspath(directory)) + 1
        if reference[:2] not in self._warned and (pair := _out_of_order(p[inside:] for p in paths)):
            self._warned.add(reference[:2])
            entry.resolver.warn(
                reference.line,
                f"the files of {quoted(directory._job.name)} are sorted as text, so {quoted(pair[0])} "
                f"comes before {quoted(pair[1])}; pad their numbers with zeros if the order matters",
            )
        return [file_row(self._layout.relative(path) + slash, path[inside:]) for path in paths]


def _out_of_order(names: Iterable[str]) -> tuple[str, str] | None:
    """Two names that differ only in their numbers, of which the first has the higher one.

    >>> _out_of_order(["p1.txt", "p10.txt", "p2.txt"]), _out_of_order(["a10", "b2"])
    (('p10.txt', 'p2.txt'), None)
    """
    last: dict[tuple[str, ...], tuple[list[int], str]] = {}
    for name in names:
        pieces = re.split(r"([0-9]+)", name)
        outline, numbers = tuple(pieces[::2]), list(map(int, pieces[1::2]))
        if outline in last and last[outline][0] > numbers:
            return last[outline][1], name
        last[outline] = (numbers, name)
    return None
