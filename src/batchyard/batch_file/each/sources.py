"""Turns the forms of `each` into rows of values. It knows nothing of jobs."""

import glob
import os
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from batchyard.core.errors import InvalidInput
from batchyard.readers import batch_file as written
from batchyard.readers.sheets import load_sheet
from batchyard.readers.sheets.sheet import Request, Sheet
from batchyard.readers.text import quoted
from batchyard.readers.typed import Text
from batchyard.storage.paths import is_url

MOST_JOBS = 2_000_000
MOST_FACTORS = 100


class SourceFault(Exception):
    """A source has no rows to give. The message says why."""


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
    split: written.FilesFrom | None = None
    """Set when the rows are known only once a job has finished."""


def as_list(names: written.Names) -> list[Text]:
    return names if isinstance(names, list) else [names]


def file_row(path: str, below: str) -> tuple[str, ...]:
    stem = os.path.splitext(os.path.basename(path.rstrip("/")))[0]
    return ("./" + path if path[0] == "~" else path, stem, below.rstrip("/"))


class Sources:
    """Reads each sheet and glob of a batch file once.

    `fill` puts the batch's params into a text, and gives several texts for a list.
    """

    def __init__(
        self,
        root: str,
        fill: Callable[[Text], list[str]],
        expected: Callable[[str], Collection[str]],
    ) -> None:
        self._root, self._fill, self._expected = root, fill, expected
        self._sheets: dict[Hashable, Sheet | InvalidInput] = {}
        self._globs: dict[str, list[tuple[str, ...]]] = {}

    def read(self, source: written.Source) -> list[Source]:
        match source:
            case Text():
                return [self._rows(written.EachRow(source))]
            case written.EachRow():
                return [self._rows(source)]
            case written.EachIndex():
                return [self._count(source)]
            case written.EachFile():
                return [self._files(source)]
            case written.EachPoint():
                if not source.grid:
                    raise SourceFault("grid is empty; write it as {k: [1, 2], seed: [7, 8]}")
                return [self._axis(str(name), values) for name, values in source.grid.items()]

    def _one(self, text: Text) -> str:
        if len(filled := self._fill(text)) != 1:
            raise SourceFault(f"{quoted(text)} is a list, where one value is needed")
        return filled[0]

    def _rows(self, source: written.EachRow) -> Source:
        label, distinct = self._one(source.sheet), as_list(source.distinct)
        path = label
        if not is_url(label):
            path = os.path.normpath(os.path.join(self._root, os.path.expanduser(label)))
        given = tuple(name for text in as_list(source.columns) for name in self._fill(text))
        if (key := (path, given, source.header)) not in self._sheets:
            shown, expected = quoted(label, 200)[1:-1], self._expected(source.sheet)
            try:
                request = Request(shown, expected, given, source.header)
                self._sheets[key] = load_sheet(path, request, self._root)
            except InvalidInput as error:
                self._sheets[key] = error
        sheet = self._sheets[key]
        if isinstance(sheet, InvalidInput):
            if is_url(label) and "*" not in label:
                raise sheet
            if glob.has_magic(label) and not os.path.exists(path):
                raise SourceFault(f"a glob is written {{files: {quoted(label)}}}")
            if "." not in label and not os.path.exists(path):
                raise SourceFault(
                    f"there is no sheet {quoted(label)}; values are written {{grid: {{x: [a, b]}}}}"
                )
            raise sheet
        if not sheet.rows:
            raise SourceFault(f"{sheet.label} has a header but no rows; add one")
        if not distinct:
            return Source(path, sheet.columns, len(sheet.rows), sheet.rows.__getitem__, (), sheet)
        places = list(dict.fromkeys(sheet.places(distinct)))
        columns = tuple(sheet.columns[place] for place in places)
        first: dict[tuple[str, ...], int] = {}
        for row, number in zip(sheet.rows, sheet.numbers, strict=True):
            first.setdefault(tuple([row[place] for place in places]), number)
        part = Sheet(sheet.label, columns, list(first), list(first.values()))
        every = tuple(range(len(columns)))
        return Source(path, columns, len(first), part.rows.__getitem__, every, part)

    def _count(self, source: written.EachIndex) -> Source:
        text = self._one(source.count).strip()
        if not re.fullmatch(r"[0-9]+(_[0-9]+)*", text) or not text.strip("0_"):
            raise SourceFault(f"count must be a whole number from 1, not {quoted(text)}")
        if len(text) > 20 or int(text) > MOST_JOBS:
            raise SourceFault(f"count is above the limit of {MOST_JOBS:,} jobs")
        name = str(source.variable)
        return Source(("count", name, int(text)), (name,), int(text), lambda i: (str(i),), (0,))

    def _axis(self, name: str, written_values: written.Names) -> Source:
        values = [value for text in as_list(written_values) for value in self._fill(text)]
        if not values:
            raise SourceFault(f"the grid has no values for {quoted(name)}")
        identity = ("grid", name, frozenset(values))
        return Source(identity, (name,), len(values), lambda i: (values[i],), (0,))

    def _files(self, source: written.EachFile) -> Source:
        name = str(source.variable)
        variables = (name, "stem" if name == "file" else f"{name}_stem", "")
        if isinstance(source.files, written.FilesFrom):
            split = source.files
            split.glob = Text.at(self._one(split.glob), split.line)
            identity: Hashable = ("split", name, split.source)
            return Source(identity, variables, 1, lambda _: (), (2,), files=True, split=split)
        patterns = [pattern for text in as_list(source.files) for pattern in self._fill(text)]
        if not patterns:
            raise SourceFault("files is empty; give a glob such as data/*.txt")
        rows = list({row[0]: row for pattern in patterns for row in self._glob(pattern)}.values())
        # With several globs only the whole path is sure to tell files apart.
        naming = (2,) if len(patterns) == 1 else (0,)
        identity = ("files", name, *map(os.path.normpath, patterns))
        return Source(identity, variables, len(rows), rows.__getitem__, naming, files=True)

    def _glob(self, pattern: str) -> Sequence[tuple[str, ...]]:
        if pattern not in self._globs:
            full = os.path.expanduser(pattern)
            if is_url(pattern):
                from batchyard.readers.urls import glob_url

                folder, paths = glob_url(pattern, self._root)
            elif os.path.isfile(os.path.join(self._root, full)):
                paths, folder = [full], os.path.dirname(full)
            else:
                found = glob.iglob(full, root_dir=self._root, recursive=True)
                paths = sorted(
                    path
                    for path in found
                    if full.endswith("/") or not os.path.isdir(os.path.join(self._root, path))
                )
                folder = os.path.dirname(re.split(r"[*?[]", full.rstrip("/"))[0])
            self._globs[pattern] = [file_row(p, p[len(folder) :].lstrip("/")) for p in paths]
        if not self._globs[pattern]:
            hint = "a glob for directories ends in a slash"
            place = "" if is_url(pattern) else f" in {self._root}"
            raise SourceFault(f"no file matches {quoted(pattern)}{place}; {hint}")
        return self._globs[pattern]
