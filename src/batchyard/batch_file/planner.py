"""Adds the jobs of prepared entries to a Batch: at once, or when their split has finished."""

import itertools
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cache, partial

from batchyard.api.batch import Batch
from batchyard.batch_file.each.sources import MOST_JOBS, Source, file_row
from batchyard.batch_file.entry.links import Link, Row
from batchyard.batch_file.entry.naming import default_names
from batchyard.batch_file.entry.prepared import Prepared
from batchyard.batch_file.names.patterns import RowFault, Values
from batchyard.batch_file.names.resolver import FILLED_PER_JOB, MOST_FILLED
from batchyard.core.errors import InvalidInput
from batchyard.core.fingerprint import digest
from batchyard.core.spec import fault_at
from batchyard.core.states import DONE
from batchyard.readers.nodes import Faults
from batchyard.readers.text import quoted

MOST_LISTED = 20_000_000
_MOST_ROWS_FAULTED = 20


class Planner:
    def __init__(self, batch: Batch, entries: Mapping[str, Prepared], faults: Faults) -> None:
        self._batch, self._faults = batch, faults
        self._pending = {name: e for name, e in entries.items() if not e.resolver.failures}
        self._added: set[str] = set()
        self._finished: set[str] = set()
        """The splits whose directories can be listed."""
        self._promised: dict[str, list[set[str]]] = {}
        """For each entry, the splits that its placeholders wait for."""
        self._entries = entries
        self._jobs = self._listed = self._filled = 0
        self._is_lenient = all(entry.reads_its_splits for entry in self._pending.values())
        """Whether a failed split can have a stand-in row, whose job is then skipped."""
        self._own_outputs = _outputs_of_globs(self._pending.values(), batch._layout.root)

    def advance(self, finished: frozenset[str] = frozenset()) -> None:
        """Add what can be added, and a placeholder for each entry that has to wait."""
        self._finished |= finished
        waiting: dict[str, set[str]] = {}
        for name, entry in list(self._pending.items()):
            producers = {link.producer.name for link in entry.links} - self._added
            if not producers <= waiting.keys():
                del self._pending[name]  # Its producer was refused, which has been reported.
                continue
            splits = {link.producer.name for link in entry.splits.values()} & self._added
            splits = (splits - self._finished).union(*(waiting[other] for other in producers))
            if splits:
                waiting[name] = splits
                self._promise(entry, splits)
                continue
            del self._pending[name]
            if self._add(entry):
                self._added.add(name)
        self._batch._drafter.faults[:0] = self._faults.take()

    def _promise(self, entry: Prepared, splits: set[str]) -> None:
        earlier = self._promised.setdefault(entry.made.name, [])
        if any(splits <= awaited for awaited in earlier):
            return
        # One that waits for a second split needs a second placeholder, with a name of its own.
        name = entry.made.name + "/..." * len(earlier)
        earlier.append(splits)
        jobs = [job for split in sorted(splits) for job in self._entries[split].made.jobs]
        self._batch._place = self._place(entry, "")
        self._batch._later(name, jobs, partial(self.advance, frozenset(splits)), self._is_lenient)

    def _place(self, entry: Prepared, rows: str) -> str:
        if not entry.entry.line:
            return rows
        return self._faults.place(entry.entry.line) + (f" ({rows})" if rows else "")

    def _row_fault(self, entry: Prepared, row: Row, fault: RowFault) -> None:
        rows = entry.scope.rows_named(row.indexes)
        cause = f"{rows}: {fault}" if rows else str(fault)
        self._faults.add(fault.line or entry.entry.line, entry.resolver.subject + cause)

    def _add(self, entry: Prepared) -> bool:
        """Whether every row became a job."""
        made, batch = entry.made, self._batch
        theirs, mine = batch._drafter.faults, self._faults
        mine_before = len(mine)
        rows = self._rows(entry, 0, Row((), ()))
        made.rows = list(itertools.islice(rows, MOST_JOBS - self._jobs + 1))
        self._jobs += len(made.rows)
        self._check_size(entry)
        if entry.name:
            names = [entry.name.fill(row.values) for row in made.rows]
        else:
            names = default_names(made.name, made.naming, made.rows)
        causes: set[str] = set()
        claimed: dict[str, Row] = {}
        for name, row in zip(names, made.rows, strict=True):
            if len(mine) - mine_before + len(causes) >= _MOST_ROWS_FAULTED:
                mine.add(entry.entry.line, f"{entry.resolver.subject}further rows were not checked")
                break
            batch._place = place = self._place(entry, entry.scope.rows_named(row.indexes))
            before = len(theirs)
            try:
                _claim(entry, row, claimed)
                made.jobs.append(entry.add_job(batch, name, row.values))
            except RowFault as fault:
                self._row_fault(entry, row, fault)
            if len(theirs) > before:
                # A fault of the entry itself would come again with every row.
                prefix = fault_at(place, name, "")
                new = {fault.removeprefix(prefix): fault for fault in theirs[before:]}
                theirs[before:] = [fault for cause, fault in new.items() if cause not in causes]
                causes.update(new)
        return len(mine) == mine_before and not causes

    def _check_size(self, entry: Prepared) -> None:
        rows = entry.made.rows
        lengths = cache(lambda place: sum(len(row.values[place]) for row in rows))
        # An item of a list takes room even if it is empty.
        self._filled += sum(
            p.size(lengths, len(rows)) + 8 * len(rows) for p in entry.resolver.patterns
        )
        self._filled += 8 * len(rows) * entry.passed_items
        if self._filled > MOST_FILLED + FILLED_PER_JOB * self._jobs:
            raise entry.resolver.too_much_text(entry.entry.line, MOST_FILLED)
        for link in entry.links:
            if link.word != "from":
                self._listed += sum(len(link.agreeing(row.values)) for row in entry.made.rows)
        if self._jobs > MOST_JOBS:
            cause = f"this makes more than the limit of {MOST_JOBS:,} jobs"
        elif self._listed > MOST_LISTED:
            cause = (
                f"all and after list more than the limit of {MOST_LISTED:,} files and jobs; "
                "narrow them with by, or gather them in one job first"
            )
        else:
            return
        raise self._faults.fatal(entry.entry.line, entry.resolver.subject + cause)

    def _rows(self, entry: Prepared, at: int, start: Row) -> Iterator[Row]:
        """The product of the sources from `at` on, each row after the values of `start`."""
        sources = entry.scope.sources
        if at == len(sources):
            yield start
            return
        source = sources[at]
        parts: Iterator[tuple[str, ...]] = map(source.row, range(source.size))
        if outputs := self._own_outputs.get(source.identity):
            parts = (part for part in parts if part[0] not in outputs)
        if source.split:
            try:
                parts = iter(self._split_files(entry.splits[at], source, start.values))
            except RowFault as fault:
                self._row_fault(entry, start, fault)
                return
        for index, part in enumerate(parts):
            yield from self._rows(
                entry, at + 1, Row((*start.values, *part), (*start.indexes, index))
            )

    def _split_files(self, link: Link, source: Source, values: Values) -> list[tuple[str, ...]]:
        assert source.split
        directory, glob = link.fetch(values), str(source.split.glob)
        if directory._job.state not in DONE:
            # So that the other splits' jobs go on, and those that need all of them do not.
            name = f"unknown-{digest(directory._job.name)[:8]}"
            return [file_row(self._batch._layout.relative(os.fspath(directory / name)), name)]
        try:
            paths = [os.fspath(path) for path in directory.files(glob)]
        except (InvalidInput, ValueError) as error:
            raise RowFault(str(error), link.line) from None
        if not paths:
            raise RowFault(f"no file in {directory!r} matches {quoted(glob)}", link.line)
        slash, inside = "/" * glob.endswith("/"), len(os.fspath(directory)) + 1
        return [file_row(self._batch._layout.relative(p) + slash, p[inside:]) for p in paths]


def _outputs_of_globs(entries: Iterable[Prepared], root: str) -> dict[Hashable, set[str]]:
    """For each glob, the matches that its own jobs make, which a second run must leave out."""
    found: dict[Hashable, set[str]] = {}
    for entry in entries:
        match entry.scope.sources:
            case [source] if source.files and not source.split and entry.published:
                rows = [source.row(at) for at in range(source.size)]
                matches = {os.path.normpath(os.path.join(root, row[0])): row[0] for row in rows}
                for row, pattern in itertools.product(rows, entry.published):
                    made = matches.get(os.path.normpath(os.path.join(root, pattern.fill(row))))
                    if made and made != row[0] and pattern.names:
                        found.setdefault(source.identity, set()).add(made)
    return found


def _claim(entry: Prepared, row: Row, claimed: dict[str, Row]) -> None:
    """Two rows with one output or name is the commonest slip, so it gets advice of its own."""
    pattern = entry.published[0] if entry.published else entry.name
    if pattern is None or not all(row.values[place] for place in pattern.names):
        return
    taken = pattern.fill(row.values)
    other = claimed.setdefault(taken, row)
    if other is not row:
        scope = entry.scope
        differing = zip(scope.variables, row.values, other.values, strict=True)
        telling = next((variable for variable, one, two in differing if one != two), None)
        advice = f"put {{{telling}}} in it" if telling else "remove the repeat"
        raise RowFault(
            f"{scope.rows_named(other.indexes) or 'another job'} also has the "
            f"{'output' if entry.published else 'name'} {quoted(taken)}; "
            f"{advice}{', or use distinct' if scope.cells else ''}",
            pattern.line,
        )
