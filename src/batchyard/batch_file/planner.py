"""Adds each entry's jobs to a Batch: at once, or when the jobs that make its rows have finished."""

import itertools
import math
import os
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from batchyard.api.batch import Batch
from batchyard.api.job import Output
from batchyard.batch_file.each.conditions import is_switched_off
from batchyard.batch_file.each.sheets import NoColumns, Sheets, location
from batchyard.batch_file.each.sources import MOST_JOBS, Sources
from batchyard.batch_file.entry.links import Made, Row
from batchyard.batch_file.entry.naming import default_names
from batchyard.batch_file.entry.options import LayeredOptions, WrittenOptions, split_options
from batchyard.batch_file.entry.prepared import Prepared, refuse_braces
from batchyard.batch_file.names.module import Member, Module, Reference
from batchyard.batch_file.names.patterns import RowFault
from batchyard.batch_file.names.resolver import FILLED_PER_JOB, MOST_FILLED, Resolver
from batchyard.batch_file.order import Order, mentioned
from batchyard.batch_file.references import check_references
from batchyard.batch_file.rows import Rows
from batchyard.batch_file.slips import (
    EarlyGlobs,
    warn_of_absent_inputs,
    warn_of_undeclared_paths,
)
from batchyard.core.errors import InvalidInput
from batchyard.core.spec import fault_at, files_of
from batchyard.core.states import DONE
from batchyard.readers.batch_file import EachRow, as_list
from batchyard.readers.text import quoted

MOST_LISTED = 20_000_000
_MOST_ROWS_FAULTED = 20


class _Awaited(NamedTuple):
    """An entry whose jobs must end before another's rows are known."""

    entry: str
    sheets: tuple[str, ...] = ()
    """The sheets that they make, unless they make directories to list."""


class Planner:
    """An entry is prepared once its columns are known, and added once its rows are."""

    def __init__(self, batch: Batch, top: Module) -> None:
        self.batch, self._faults, self._members = batch, top.faults, top.members
        order = self.order = Order(top.members)
        self._sources = Sources(top.root, Sheets(order.expected_columns, self._sheets_made))
        batch._matches = self._sources.globs
        self._rows = Rows(batch._layout, lambda: order.may_be_empty)
        self._early_globs = EarlyGlobs(batch._layout.root)
        self.made: dict[str, Made] = {}
        """The entries whose variables are known."""
        self.pending: dict[str, Member] = {}
        """Those that are neither added nor refused, in order."""
        self._prepared: dict[str, Prepared] = {}
        self._added: set[str] = set()
        self._finished: set[_Awaited] = set()
        self._promised: dict[str, list[set[_Awaited]]] = {}
        """For each entry, what its placeholders wait for."""
        self._foreseen = self._jobs = self._listed = self._filled = 0
        for name in order.names:
            self.pending[name] = member = top.members[name]
            if is_switched_off(member):
                self._leave_out(member)

    def _leave_out(self, member: Member, is_late: bool = False) -> None:
        made = self.made[member.name] = Made(member, Resolver.of(member).scope, is_off=True)
        made.is_late = is_late
        self._added.add(member.name)
        del self.pending[member.name]

    def advance(self, finished: frozenset[_Awaited] = frozenset()) -> None:
        """Add what can be added, and a placeholder for each entry that has to wait."""
        self._finished |= finished
        # First all that can be, so that a batch past a limit is refused before any job is made.
        for member in list(self.pending.values()):
            self._prepare(member)
        waiting: dict[str, set[_Awaited]] = {}
        strict: set[str] = set()
        """Those of them that cannot have a stand-in row, and so are skipped if a split fails."""
        added = []
        for name, member in list(self.pending.items()):
            self._prepare(member)
            entry, producers = self._prepared.get(name), self.order.before(name) - self._added
            if entry:
                producers &= self.order.needs[name]
            if name not in self.pending or not producers <= waiting.keys():
                self.pending.pop(name, None)  # It is left out, or a fault has been reported.
            elif awaited := self._awaited(member).union(*(waiting[other] for other in producers)):
                waiting[name] = awaited
                if not (entry and entry.reads_its_splits and strict.isdisjoint(producers)):
                    strict.add(name)
                self._promise(member, awaited, is_lenient=name not in strict)
            elif entry and self.pending.pop(name) and self._add(entry):
                self._added.add(name)
                added.append(entry)
        warn_of_absent_inputs(added, self.batch._drafter.specs, self.batch._layout)
        self._early_globs.warn(self._prepared.values(), added)
        self.batch._drafter.faults[:0] = self._faults.take()

    def waiting(self) -> Iterator[tuple[str, list[str]]]:
        """Each entry whose jobs are not known yet, with the entries that those will need."""
        for name in self.pending:
            producers = self.order.needs[name] | {maker.entry for maker in self._sheet_makers(name)}
            yield name, sorted(p for p in producers if p in self.pending or self.made[p].jobs)

    def add_stand_ins(self) -> None:
        """For `lock`: a job for each entry that waits, with the options that all its rows share."""
        for name, member in self.pending.items():
            options = LayeredOptions(member, Resolver.of(member), only_fixed=True).fill(())[0]
            options.pop("files", None)
            if member.entry.run:
                self.batch.shell("true", name=f"{name}/lock", **options)
            else:
                self.batch.python(int, name=f"{name}/lock", **options)

    # What an entry waits for

    def _outputs(self, reference: Reference) -> Iterator[Output]:
        for job in self.made[reference.job].jobs if reference.output else ():
            if isinstance(output := job[reference.output], Output) and not output._file.directory:
                yield output

    def _sheets_made(self, reference: Reference) -> dict[str, str]:
        paths = {output._file.path: os.fspath(output) for output in self._outputs(reference)}
        if len(paths) < len(self.made[reference.job].jobs):
            example = quoted(f"{reference.job.removeprefix(reference.module.prefix)}.OUTPUT")
            raise InvalidInput(f"a sheet must be an output that is one file, as in {example}")
        return paths

    def _writes(self, name: str, sheet: str) -> bool:
        root = self.batch._layout.root
        paths = (path for job in self.made[name].jobs for _, _, path in files_of(job._spec.outputs))
        return any(f"{sheet}/".startswith(location(path, root) + "/") for path in paths)

    def _sheet_makers(self, name: str) -> set[_Awaited]:
        """Among the entries that are added."""
        makers = {
            _Awaited(writer, (path,))
            for writer, path in self.order.writers[name]
            if writer in self._added and self._writes(writer, path)
        }
        for sheet in self.order.sheets[name]:
            if isinstance(sheet, Reference) and sheet.job in self._added:
                if paths := tuple(output._file.path for output in self._outputs(sheet)):
                    makers.add(_Awaited(sheet.job, paths))
        return makers

    def _awaited(self, member: Member) -> set[_Awaited]:
        if not (entry := self._prepared.get(member.name)):
            return self._sheet_makers(member.name) - self._finished
        awaited = set()
        for source in entry.scope.sources:
            if (
                source.split
                and source.files
                and (name := source.split.reference.job) in self._added
            ):
                jobs = self.made[name].jobs
                is_stuck = not entry.reads_its_splits and any(job.state not in DONE for job in jobs)
                if jobs and (is_stuck or _Awaited(name) not in self._finished):
                    awaited.add(_Awaited(name))
        return awaited

    def _promise(self, member: Member, awaited: set[_Awaited], is_lenient: bool) -> None:
        if member.name not in self._promised and member.name not in self._prepared:
            _check_fixed_options(member)
            _check_braces(member)
            check_references(member, self.order, self.made)
        earlier = self._promised.setdefault(member.name, [])
        if any(awaited <= before for before in earlier):
            return
        # One that waits a second time needs a second placeholder, with a name of its own.
        name = member.name + "/..." * len(earlier)
        earlier.append(awaited)
        jobs = [
            job for other in sorted({a.entry for a in awaited}) for job in self.made[other].jobs
        ]
        self.batch._place = _place(member, "")
        job = self.batch._later(name, jobs, partial(self.advance, frozenset(awaited)), is_lenient)
        sheets = tuple(path for one in awaited for path in one.sheets)
        group = member.name if member.module.caller else job._spec.group
        self.batch._drafter.amend(job._index, sheets=sheets, group=group)

    # From an entry to its jobs

    def _prepare(self, member: Member) -> None:
        """Does nothing while its columns, or those of an entry that it refers to, are unknown."""
        name, order = member.name, self.order
        if name in self._prepared or name not in self.pending:
            return
        if any(other in self.pending and other not in self.made for other in order.needs[name]):
            return
        makers = {sheet.job for sheet in order.sheets[name] if isinstance(sheet, Reference)}
        makers.update(writer for writer, _ in order.writers[name])
        if makers and name in order.dangling:
            del self.pending[name]
        if not makers <= self._added or name not in self.pending or self._awaited(member):
            return
        is_late = bool(self._sheet_makers(name))
        try:
            sources = self._sources.of(member)
        except NoColumns:
            self._leave_out(member, is_late)
            return
        if sources is None or member.entry.damaged:
            _check_fixed_options(member)
            del self.pending[name]
            return
        self._foreseen += math.prod(source.size for source in sources if not source.split)
        if self._foreseen > MOST_JOBS:
            raise member.module.faults.fatal(
                member.entry.line,
                f"{member.subject}this makes more than the limit of {MOST_JOBS:,} jobs; "
                "let each job do more, or split the batch",
            )
        resolver = Resolver.of(member, sources)
        made = Made(member, resolver.scope)
        made.is_late = is_late or any(source.split for source in sources)
        entry = Prepared(made, resolver, self.made)
        self.made[name] = made
        if resolver.failures or name in order.dangling:
            del self.pending[name]
        else:
            self._prepared[name] = entry
            self._rows.note_outputs(entry)

    def _row_fault(self, entry: Prepared, row: Row, fault: RowFault) -> None:
        rows, member = entry.scope.rows_named(row.indexes), entry.made.member
        cause = f"{rows}: {fault}" if rows else str(fault)
        (fault.faults or member.module.faults).add(
            fault.line or member.entry.line, member.subject + cause
        )

    def _add(self, entry: Prepared) -> bool:
        """Whether every row became a job."""
        made, batch, member = entry.made, self.batch, entry.made.member
        theirs, mine = batch._drafter.faults, member.module.faults
        mine_before = len(mine)
        causes: set[str] = set()

        def is_hopeless() -> bool:
            return len(mine) - mine_before + len(causes) >= _MOST_ROWS_FAULTED

        def report(row: Row, fault: RowFault) -> None:
            if not is_hopeless():
                self._row_fault(entry, row, fault)

        made.rows = list(itertools.islice(self._rows.of(entry, report), MOST_JOBS - self._jobs + 1))
        self._jobs += len(made.rows)
        self._check_size(entry)
        if entry.name:
            names = [member.module.prefix + entry.name.fill(row.values) for row in made.rows]
        else:
            names = default_names(made.name, made.naming, made.rows)
        claimed: dict[str, Row] = {}
        for name, row in zip(names, made.rows, strict=True):
            if is_hopeless():
                break
            batch._place = place = _place(member, entry.scope.rows_named(row.indexes))
            before = len(theirs)
            try:
                _claim(entry, row, claimed)
                made.jobs.append(entry.add_job(batch, name, row))
            except RowFault as fault:
                report(row, fault)
            if len(theirs) > before:
                # A fault of the entry itself would come again with every row.
                prefix = fault_at(place, name, "")
                new = {fault.removeprefix(prefix): fault for fault in theirs[before:]}
                theirs[before:] = [fault for cause, fault in new.items() if cause not in causes]
                causes.update(new)
        if is_hopeless():
            mine.add(member.entry.line, f"{member.subject}further rows were not checked")
        for reader, sheet in self.order.circular.get(made.name, ()):
            if not (reader in self.made and self.made[reader].is_off) and self._writes(
                made.name, sheet
            ):
                mine.add(
                    member.entry.line,
                    f"{member.subject}it writes {quoted(batch._layout.relative(sheet), 200)}, the "
                    f"sheet of {quoted(reader)}, but cannot run before that is read; write another file",
                )
        warn_of_undeclared_paths(entry, batch._layout.root)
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
        for link in entry.variables.links:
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
        raise entry.resolver.module.faults.fatal(entry.entry.line, entry.resolver.subject + cause)


def _check_fixed_options(member: Member) -> None:
    """What can be checked of an entry whose columns are not known."""
    fixed, _ = split_options(member.entry.options, member.module.params)
    WrittenOptions(fixed, Resolver(member.subject, member.module))


def _check_braces(member: Member) -> None:
    """So that `{name}` in a script is refused at the start, and not when its sheet is made."""
    entry, resolver = member.entry, Resolver.of(member)
    layers = (entry.options, *(module.defaults for module in member.module.outwards()))
    if entry.run and not any("shell" in options for options in layers):
        sheets = [source for source in member.each if isinstance(source, EachRow)]
        columns = [name for sheet in sheets for name in as_list(sheet.columns or [])]
        own = [*entry.inputs, *entry.outputs, *entry.params, *resolver.scope.params]
        refuse_braces(resolver, entry.run, {*own, *columns, *mentioned(member)})


def _place(member: Member, rows: str) -> str:
    if not member.entry.line:
        return rows
    return member.module.faults.place(member.entry.line) + (f" ({rows})" if rows else "")


def _claim(entry: Prepared, row: Row, claimed: dict[str, Row]) -> None:
    """Two rows with one output or name is the commonest slip, so it gets advice of its own."""
    published = entry.variables.published
    pattern = published[0] if published else entry.name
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
            f"{'output' if published else 'name'} {quoted(taken)}; "
            f"{advice}{', or use distinct' if scope.cells else ''}",
            pattern.line,
        )
