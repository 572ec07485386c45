"""Turns the forms of `each` into rows of values. It knows nothing of jobs."""

import glob
import os
import re
from collections.abc import Hashable, Sequence

from batchyard.batch_file.each.sheets import Sheets
from batchyard.batch_file.names.module import Member
from batchyard.batch_file.names.resolver import Resolver
from batchyard.batch_file.names.scope import Source, Split
from batchyard.core.errors import InvalidInput
from batchyard.readers import batch_file as written
from batchyard.readers.batch_file import as_list
from batchyard.readers.text import quoted
from batchyard.runtime.protocol import is_url

MOST_JOBS = 2_000_000
_MOST_FACTORS = 100


def file_row(path: str, below: str) -> tuple[str, ...]:
    stem = os.path.splitext(os.path.basename(path.rstrip("/")))[0]
    return ("./" + path if path[0] == "~" else path, stem, below.rstrip("/"))


class Sources:
    """Reads each glob of a batch once."""

    def __init__(self, root: str, sheets: Sheets) -> None:
        self._root, self._sheets = root, sheets
        self.globs: dict[str, list[tuple[str, ...]]] = {}

    def of(self, member: Member) -> list[Source] | None:
        """An entry's sources, or None after a fault."""
        resolver = Resolver(member.subject, member.module)
        found: list[Source] = []
        for source in member.each:
            try:
                found += self._read(source, resolver)
            except InvalidInput as error:
                resolver.failures.append(str(error))
                for cause in error.faults:
                    resolver.fault(source.line, cause)
        if len(found) > _MOST_FACTORS:
            resolver.fault(
                member.entry.line, f"each has more than the limit of {_MOST_FACTORS} factors"
            )
        return None if resolver.failures else found

    def _read(self, source: written.Source, resolver: Resolver) -> list[Source]:
        match source:
            case written.EachIndex():
                return [self._count(source, resolver)]
            case written.EachFile():
                return [self._files(source, resolver)]
            case written.EachPoint():
                if not source.grid:
                    raise InvalidInput("grid is empty; write it as {k: [1, 2], seed: [7, 8]}")
                return [self._axis(str(name), v, resolver) for name, v in source.grid.items()]
        assert isinstance(source, written.EachRow)
        return [self._sheets.source(source, resolver)]

    def _count(self, source: written.EachIndex, resolver: Resolver) -> Source:
        text = resolver.text(source.count).strip()
        if not re.fullmatch(r"[0-9]+(_[0-9]+)*", text) or not text.strip("0_"):
            raise InvalidInput(f"count must be a whole number from 1, not {quoted(text)}")
        if len(text) > 20 or int(text) > MOST_JOBS:
            raise InvalidInput(f"count is above the limit of {MOST_JOBS:,} jobs")
        name = str(source.variable)
        return Source(("count", name, int(text)), (name,), int(text), lambda i: (str(i),), (0,))

    def _axis(self, name: str, written_values: written.Names, resolver: Resolver) -> Source:
        values = [value for text in as_list(written_values) for value in resolver.texts(text)]
        if not values:
            raise InvalidInput(f"the grid has no values for {quoted(name)}")
        identity = ("grid", name, frozenset(values))
        return Source(identity, (name,), len(values), lambda i: (values[i],), (0,))

    def _files(self, source: written.EachFile, resolver: Resolver) -> Source:
        name = str(source.variable)
        variables = (name, "stem" if name == "file" else f"{name}_stem", "")
        if isinstance(source.files, written.FilesFrom):
            files = source.files
            reference = resolver.module.reference(files.source)
            split = Split(reference, files.by, files.optional, resolver.text(files.glob))
            identity: Hashable = ("split", name, reference.job, reference.output)
            return Source(identity, variables, 1, lambda _: (), (2,), files=True, split=split)
        patterns = [pattern for text in as_list(source.files) for pattern in resolver.texts(text)]
        if not patterns:
            raise InvalidInput("files is empty; give a glob such as data/*.txt")
        rows = list({row[0]: row for pattern in patterns for row in self._glob(pattern)}.values())
        # With several globs only the whole path is sure to tell files apart.
        naming = (2,) if len(patterns) == 1 else (0,)
        identity = ("files", name, *map(os.path.normpath, patterns))
        row = rows.__getitem__
        return Source(identity, variables, len(rows), row, naming, files=True, globs=patterns)

    def _glob(self, pattern: str) -> Sequence[tuple[str, ...]]:
        if pattern not in self.globs:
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
            self.globs[pattern] = [file_row(p, p[len(folder) :].lstrip("/")) for p in paths]
        if not self.globs[pattern]:
            hint = "a glob for directories ends in a slash"
            place = "" if is_url(pattern) else f" in {self._root}"
            raise InvalidInput(f"no file matches {quoted(pattern)}{place}; {hint}")
        return self.globs[pattern]
