"""Finds which entries need which, from their references and their sheets, and puts them in order."""

import graphlib
import re
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any

from batchyard.batch_file.each.conditions import columns_in
from batchyard.batch_file.each.sheets import location, sheets_in, whence
from batchyard.batch_file.entry import scripts
from batchyard.batch_file.entry.options import texts_in
from batchyard.batch_file.entry.variables import path_of
from batchyard.batch_file.names.module import Member, Module, Reference
from batchyard.batch_file.names.patterns import placeholders
from batchyard.core.errors import nearest
from batchyard.readers import batch_file as written
from batchyard.readers.batch_file import as_list
from batchyard.readers.nodes import Node
from batchyard.readers.sheets import split_part
from batchyard.readers.text import listed, quoted

_ANY = "\0"
"""Stands for a cell in an output's path."""


class Order:
    """All of this follows from the files alone, before any sheet is read."""

    def __init__(self, members: Mapping[str, Member]) -> None:
        self._members = members
        self.sheets = {name: _sheets(member) for name, member in members.items()}
        self.needs: dict[str, set[str]] = {}
        """For each entry, those that it refers to."""
        self.dangling: set[str] = set()
        """The entries that refer to a job or an output that is not there."""
        for name, member in members.items():
            references = [
                *_references(member),
                *(s for s in self.sheets[name] if isinstance(s, tuple)),
            ]
            if [reference for reference in references if not self._is_sound(reference, member)]:
                self.dangling.add(name)
            self.needs[name] = {one.job for one in references if one.job in members}
        self.writers: dict[str, list[tuple[str, str]]] = {name: [] for name in members}
        """For each entry: those that may write one of its sheets, each with that path."""
        self.circular: dict[str, list[tuple[str, str]]] = {}
        """For such a writer that cannot come first: the sheets' readers, each with the path."""
        self._find_writers()
        self._follow_late_paths()
        self.names = self._sorted()

    def before(self, name: str) -> set[str]:
        return self.needs[name] | {writer for writer, _ in self.writers[name]}

    def _is_sound(self, reference: Reference, member: Member) -> bool:
        job, output, line, module = reference
        shown = job.removeprefix(module.prefix)
        if job not in self._members:
            own = [
                n.removeprefix(module.prefix) for n in self._members if n.startswith(module.prefix)
            ]
            hint = "; pass a job of the including file through inputs" * bool(module.caller)
            cause = f"there is no job {quoted(shown)}{nearest(shown, own) or hint}"
            is_echo = any(m.module.file.damaged for m in self._members.values())
        elif output and output not in (outputs := self._members[job].entry.outputs):
            hint = nearest(output, outputs) or f"; it has {listed(list(outputs)) or 'none'}"
            cause = f"{quoted(shown)} has no output {quoted(output)}{hint}"
            is_echo = self._members[job].entry.damaged
        else:
            return True
        if not is_echo:
            module.faults.add(line, member.subject + cause)
        return False

    def _find_writers(self) -> None:
        readers: dict[str, list[str]] = {}
        for name, sheets in self.sheets.items():
            for sheet in sheets:
                if isinstance(sheet, str):
                    readers.setdefault(split_part(sheet)[0], []).append(name)
        for writer, member in self._members.items() if readers else ():
            shapes = list(_published(member))
            for path, names in readers.items():
                for reader in names if any(_may_cover(shape, path) for shape in shapes) else ():
                    if writer in names or self._comes_after(writer, reader):
                        self.circular.setdefault(writer, []).append((reader, path))
                    else:
                        self.writers[reader].append((writer, path))

    def _follow_late_paths(self) -> None:
        """An entry that names the output of jobs that are made during the run must wait for them.

        The batch matches other paths itself. These are not known to it yet, so they are matched
        here, by how they are written.
        """
        late = [
            name
            for name, member in self._members.items()
            if self.writers[name]
            or any(_splits(member))
            or any(isinstance(sheet, Reference) for sheet in self.sheets[name])
        ]
        readers: dict[str, list[str]] = {}
        followers: dict[str, list[str]] = {}
        for name, member in self._members.items() if late else ():
            for path in _read(member):
                readers.setdefault(path, []).append(name)
            for other in self.needs[name]:
                followers.setdefault(other, []).append(name)
        seen = set(late)
        for writer in late:
            for path in _published(self._members[writer], cell=None):
                for reader in readers.get(path, ()):
                    if not self._comes_after(writer, reader):
                        self.needs[reader].add(writer)
                        followers.setdefault(writer, []).append(reader)
            late += (new := sorted({*followers.get(writer, ())} - seen))
            seen.update(new)

    def _comes_after(self, name: str, other: str) -> bool:
        seen, stack = {name}, [name]
        while stack and other not in seen:
            stack += (new := self.before(stack.pop()) - seen)
            seen |= new
        return other in seen

    def _sorted(self) -> list[str]:
        """As in the files, except that a job's producers come first. A cycle is reported."""
        names = list(self._members)
        places = {name: at for at, name in enumerate(names)}
        sorter = graphlib.TopologicalSorter(
            {places[name]: [places[other] for other in self.before(name)] for name in names}
        )
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycle = [names[at] for at in error.args[1]]
            shown = " -> ".join(quoted(name) for name in cycle[:20])
            _, entry, module = self._members[cycle[0]]
            module.faults.add(entry.line, f"these jobs wait for each other: {shown}")
        order: list[str] = []
        while ready := sorted(sorter.get_ready()):
            order += [names[at] for at in ready]
            sorter.done(*ready)
        return order

    def may_share_a_source(self, name: str, other: str) -> bool:
        """False only if the two have none in common in `each`, whatever their sheets hold."""
        return not self._source_keys(name).isdisjoint(self._source_keys(other))

    def _source_keys(self, name: str) -> set[Hashable]:
        # A sheet that one entry takes with `from`, another may name by its path.
        keys: set[Hashable] = {("job", writer) for writer, _ in self.writers[name]}
        keys |= {s if isinstance(s, str) else ("job", s.job) for s in self.sheets[name]}
        for source in self._members[name].each:
            if isinstance(source, written.EachPoint):
                keys |= {("variable", axis) for axis in source.grid}
            elif isinstance(source, written.EachIndex | written.EachFile):
                keys.add(("variable", source.variable))
        return keys

    def expected_columns(self, sheet: str | Reference) -> set[str]:
        """The names that the entries over a sheet mention, of which some must be its columns."""
        return self._expected.get(_key(sheet), set())

    @cached_property
    def _expected(self) -> dict[Hashable, set[str]]:
        found: dict[Hashable, set[str]] = {}
        for name, sheets in self.sheets.items():
            names = mentioned(self._members[name]) if sheets else set()
            for sheet in sheets:
                found.setdefault(_key(sheet), set()).update(names)
        return found

    @cached_property
    def may_be_empty(self) -> set[tuple[str, str]]:
        """The splits, as job and output, of which some job gathers with `optional`."""
        gathered = {
            module.reference(text).job
            for member in self._members.values()
            for module, item in _items(member)
            if isinstance(item, written.All | written.From) and item.optional
            for text in as_list(item.source)
        }
        members = (self._members[name] for name in gathered & self._members.keys())
        return {(split.job, split.output) for member in members for split in _splits(member)}


def _key(sheet: str | Reference) -> Hashable:
    return sheet if isinstance(sheet, str) else (sheet.job, sheet.output)


def _sheets(member: Member) -> list[str | Reference]:
    files = (file for source in member.each for file in sheets_in(source))
    return [place for file in files for place in whence(file, member.module)]


def _items(member: Member) -> Iterator[tuple[Module, object]]:
    for value in (*member.entry.inputs.values(), *member.entry.params.values()):
        yield from member.module.given(value).items


def _splits(member: Member) -> Iterator[Reference]:
    for source in member.each:
        if isinstance(source, written.EachFile) and isinstance(source.files, written.FilesFrom):
            yield member.module.reference(source.files.source)


def _references(member: Member) -> Iterator[Reference]:
    for module, item in _items(member):
        if isinstance(item, written.From | written.All):
            yield from map(module.reference, as_list(item.source))
    yield from _splits(member)
    yield from map(member.module.reference, as_list(member.entry.after))


def _read(member: Member) -> Iterator[str]:
    """The inputs that it names by their paths, with the names of columns left in."""
    for value in member.entry.inputs.values():
        for module, item in member.module.given(value).items:
            if isinstance(item, str | written.InputFile):
                yield from _places(item, getattr(item, "path", item), module, None)


def _published(member: Member, cell: str | None = _ANY) -> Iterator[str]:
    """Where its published outputs may be, with `cell` for each column, or else with its name."""
    for value in member.entry.outputs.values():
        outputs: list[written.Output] = as_list(value)
        for output in outputs:
            if not isinstance(output, written.TempFile):
                yield from _places(output, path_of(output), member.module, cell)


def _places(file: object, text: Any, module: Module, cell: str | None) -> Iterator[str]:
    """One for each member of a file group. A directory ends in a slash."""
    path = module.with_params(text, cell)
    root = "" if path.startswith(_ANY) else module.root
    for suffix in getattr(file, "suffixes", None) or [""]:
        yield location(path + suffix, root) + "/" * path.endswith("/")


def _may_cover(shape: str, path: str) -> bool:
    """
    >>> _may_cover(f"/p/{_ANY}.csv", "/p/a.csv"), _may_cover("/p/d/", "/p/d/a"), _may_cover("/p", "/p/a")
    (True, True, False)
    """
    # Between its first and last cell anything goes, which keeps the test linear.
    parts = shape.split(_ANY)
    ends = [parts[0], parts[-1]] if len(parts) > 1 else parts
    return (
        re.fullmatch(".+".join(map(re.escape, ends)) + ".+" * shape.endswith("/"), path) is not None
    )


def mentioned(member: Member) -> set[str]:
    """The names that an entry uses as if they were columns."""
    entry, module = member.entry, member.module
    declared = {*entry.inputs, *entry.outputs, *entry.params}
    names = set(scripts.named_variables(entry.run or "")) - declared - scripts.INHERITED
    names |= {
        *as_list(entry.uses),
        *columns_in(entry.when, module),
        *columns_in(entry.unless, module),
    }
    for source in member.each:
        if isinstance(source, written.EachRow):
            names |= {*as_list(source.distinct), *columns_in(source.where, module)}
    outputs = [output for value in entry.outputs.values() for output in as_list(value)]
    items = [entry.name, entry.log, *outputs, *(item for _, item in _items(member))]
    texts = [getattr(item, "path", None) or getattr(item, "temp", item) for item in items]
    for text in (*texts, *texts_in(Node(entry.options))):
        names.update(placeholders(text, module.params) if isinstance(text, str) else ())
    return names - module.params.keys()
