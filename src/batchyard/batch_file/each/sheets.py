"""Makes a source of a sheet: it is read, joined, filtered by `where`, and then made distinct."""

import glob
import os
from collections.abc import Callable, Collection, Hashable, Iterator

from batchyard.batch_file.each.conditions import tests_of
from batchyard.batch_file.each.joins import Table, join
from batchyard.batch_file.names.module import Module, Reference
from batchyard.batch_file.names.patterns import RowFault
from batchyard.batch_file.names.resolver import Resolver
from batchyard.batch_file.names.scope import Source, Split
from batchyard.core.errors import InvalidInput
from batchyard.core.fingerprint import shown
from batchyard.readers import batch_file as written
from batchyard.readers.batch_file import as_list
from batchyard.readers.sheets import load_sheet
from batchyard.readers.sheets.sheet import Request, Sheet, check_size
from batchyard.readers.text import listed, quoted
from batchyard.readers.typed import Text
from batchyard.runtime.protocol import is_url


class NoColumns(Exception):
    """The jobs that were to make a sheet gave neither rows nor a header, which is allowed."""


def sheets_in(source: written.Source) -> list[written.SheetFile]:
    """A source's own sheet, and then those that are joined to it."""
    if not isinstance(source, written.EachRow):
        return []
    joined: list[Text | written.SheetFile] = as_list(source.join)
    return [source, *(written.SheetFile(s) if isinstance(s, Text) else s for s in joined)]


def whence(file: written.SheetFile, module: Module) -> Iterator[str | Reference]:
    """Where a sheet is, as far as that can be told before it is read: a path, or an output."""
    for writer, item in module.given(file.sheet).items:
        if isinstance(item, Text):
            yield location(writer.with_params(item), module.root)
        elif isinstance(item, written.SheetFrom | written.From):
            yield from map(writer.reference, as_list(item.source))


def location(label: str, root: str) -> str:
    return (
        label if is_url(label) else os.path.normpath(os.path.join(root, os.path.expanduser(label)))
    )


class Sheets:
    """Reads each sheet of a batch once.

    `expected` gives the names that may be columns of a path or an output, and `made` the paths of
    an output in all of its entry's jobs, with where each is now.
    """

    def __init__(
        self,
        expected: Callable[[str | Reference], Collection[str]],
        made: Callable[[Reference], dict[str, str]],
    ) -> None:
        self._expected, self._made = expected, made
        self._sheets: dict[Hashable, Sheet | InvalidInput] = {}

    def source(self, source: written.EachRow, resolver: Resolver) -> Source:
        """Raises InvalidInput, which is empty if the faults have been reported."""
        identity, parts, split = self._parts(source, resolver)
        others = [self._partner(file, resolver) for file in sheets_in(source)[1:]]
        if source.by is not None and not others:
            raise InvalidInput("by names the columns of a join, but there is no join")
        whole, owners = _stacked(parts)
        if not (whole.columns or whole.rows):
            raise NoColumns
        table = Table.of(whole, identity)
        for other in others:
            table = join(table, other, source.by)
        sheet = table.sheet
        kept: Collection[int] = range(len(sheet.rows))
        if source.where != {}:
            kept = _where(source.where, sheet, resolver)
        places = list(dict.fromkeys(sheet.places(as_list(source.distinct))))
        if places:
            first: dict[Hashable, int] = {}
            for at in kept:
                first.setdefault((owners[at], *[sheet.rows[at][place] for place in places]), at)
            kept, sheet = first.values(), sheet.only([sheet.columns[place] for place in places])
        if len(kept) < len(sheet.rows):
            rows, numbers = [sheet.rows[at] for at in kept], [sheet.numbers[at] for at in kept]
            sheet = sheet._replace(rows=rows, numbers=numbers)
        if split:
            spans = dict.fromkeys(parts, range(0))
            for at, owner in enumerate(owners[at] for at in kept):
                spans[owner] = range(spans[owner].start if spans[owner] else at, at + 1)
            split = split._replace(rows=spans)
        naming, size = tuple(range(len(places))), len(sheet.rows)
        row = sheet.rows.__getitem__
        return Source(
            identity, sheet.columns, size, row, naming, sheet, False, split, table.origins
        )

    def _partner(self, file: written.SheetFile, resolver: Resolver) -> Table:
        identity, parts, _ = self._parts(file, resolver)
        return Table.of(_stacked(parts)[0], identity)

    def _parts(
        self, file: written.SheetFile, resolver: Resolver
    ) -> tuple[Hashable, dict[str, Sheet], Split | None]:
        """What tells the sheet from others, and its files: one, or one for each job that makes it."""
        items = resolver.module.given(file.sheet).items
        module, item = items[0] if len(items) == 1 else (resolver.module, None)
        columns = tuple(name for text in as_list(file.columns) for name in resolver.texts(text))
        if isinstance(item, Text):
            label = resolver.within(module).text(item)
            path = location(label, module.root)
            request = Request(quoted(label, 200)[1:-1], self._expected(path), columns, file.header)
            return path, {path: self._named(path, label, request, module.root)}, None
        if not isinstance(item, written.SheetFrom | written.From):
            raise InvalidInput(
                "the input that is its sheet must be given as one path, or with from"
            )
        references = list(map(module.reference, as_list(item.source)))
        reference = next(filter(self._made, references), references[0])
        if not (paths := self._made(reference)):
            if item.optional:
                raise NoColumns
            raise InvalidInput(
                f"{quoted(reference.job)} has no job to make the sheet; "
                'add optional: true, or give this job the same "when" condition'
            )
        request = Request("", self._expected(reference), columns, file.header, may_be_empty=True)
        parts = {
            path: self._load(where, request._replace(label=shown(path)), module.root)
            for path, where in paths.items()
        }
        if not module.members[reference.job].each:
            return next(iter(paths.values())), parts, None
        return reference[:2], parts, Split(reference, item.by, item.optional)

    def _load(self, path: str, request: Request, root: str) -> Sheet:
        if (
            key := (path, request.columns, request.header, request.may_be_empty)
        ) not in self._sheets:
            try:
                self._sheets[key] = load_sheet(path, request, root)
            except InvalidInput as error:
                self._sheets[key] = error
        if isinstance(sheet := self._sheets[key], InvalidInput):
            raise sheet
        return sheet

    def _named(self, path: str, label: str, request: Request, root: str) -> Sheet:
        try:
            sheet = self._load(path, request, root)
        except InvalidInput:
            if os.path.exists(path) or (is_url(label) and "*" not in label):
                raise
            if glob.has_magic(label):
                raise InvalidInput(f"a glob is written {{files: {quoted(label)}}}") from None
            if "." not in label:
                raise InvalidInput(
                    f"there is no sheet {quoted(label)}; values are written {{grid: {{x: [a, b]}}}}"
                ) from None
            raise
        if not sheet.rows:
            raise InvalidInput(f"{sheet.label} has a header but no rows; add one")
        return sheet


def _stacked(parts: dict[str, Sheet]) -> tuple[Sheet, list[str]]:
    """The rows of several sheets as one, and the path that each row comes from."""
    sheets = [sheet for sheet in parts.values() if sheet.rows] or [
        max(parts.values(), key=lambda sheet: len(sheet.columns))
    ]
    first, size = sheets[0], sum(len(sheet.rows) for sheet in sheets)
    check_size(size, size * len(first.columns), first.label)
    owners = [path for path, sheet in parts.items() for _ in sheet.rows]
    if len(sheets) == 1:
        return first, owners
    for sheet in sheets:
        if set(sheet.columns) != set(first.columns):
            raise InvalidInput(
                f"the sheets that its jobs made differ: {first.label} has {listed(first.columns)}, "
                f"and {sheet.label} has {listed(sheet.columns)}"
            )
    rows = [row for sheet in sheets for row in sheet.only(first.columns).rows]
    return first._replace(rows=rows, numbers=[n for s in sheets for n in s.numbers]), owners


def _where(condition: written.Condition, sheet: Sheet, above: Resolver) -> list[int]:
    """The indexes of the rows that match."""
    source = Source(None, sheet.columns, len(sheet.rows), sheet.rows.__getitem__, sheet=sheet)
    resolver = Resolver(above.subject, above.module, [source])
    tests = tests_of("where", condition, resolver)
    if resolver.failures:
        raise InvalidInput
    kept = []
    for at, row in enumerate(sheet.rows):
        try:
            if all(test.passes(row) for test in tests):
                kept.append(at)
        except RowFault as fault:
            raise InvalidInput(f"{sheet.label}, row {sheet.numbers[at]}: {fault}") from None
    return kept
