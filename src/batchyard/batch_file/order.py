"""Puts a batch file's entries in the order of their references, and prepares each in turn."""

import graphlib
import math
from collections.abc import Iterator, Mapping

from batchyard.batch_file.each.sources import (
    MOST_FACTORS,
    MOST_JOBS,
    Source,
    SourceFault,
    Sources,
    as_list,
)
from batchyard.batch_file.entry import scripts
from batchyard.batch_file.entry.links import Made, split_reference
from batchyard.batch_file.entry.options import WrittenOptions, texts_in, varies
from batchyard.batch_file.entry.prepared import Prepared
from batchyard.batch_file.names.patterns import placeholders
from batchyard.batch_file.names.resolver import Resolver
from batchyard.batch_file.names.scope import Params, Scope
from batchyard.core.errors import InvalidInput, nearest
from batchyard.readers import batch_file as written
from batchyard.readers.nodes import Faults, Node
from batchyard.readers.text import listed, quoted
from batchyard.readers.typed import Text


def prepare_entries(
    file: written.BatchFile,
    params: Params,
    inherited: Mapping[str, Node],
    root: str,
    faults: Faults,
) -> dict[str, Prepared]:
    """The entries that can be checked, each after those it refers to.

    `inherited` are the defaults that vary by row, which each entry takes as its own options.
    """
    top = Resolver("", Scope([], params), faults)

    def fill(text: Text) -> list[str]:
        if isinstance(whole := params.get(text[1:-1]), list) and text[0] + text[-1] == "{}":
            return whole
        before, filled = top.failures, top.pattern(text).fill(())
        if top.failures > before:
            raise InvalidInput
        return [filled]

    sources = Sources(root, fill, lambda sheet: _expected_columns(file, sheet) - params.keys())
    defaults = file.defaults.options if file.defaults else {}
    prepared: dict[str, Prepared] = {}
    jobs = 0
    dangling = _check_references(file, faults)
    for name in _in_order(file, faults):
        entry, subject = file.jobs[name], _subject_of(name)
        found = _read_sources(entry, sources, subject, faults)
        if found is None or entry.damaged:
            fixed_options = {k: v for k, v in entry.options.items() if not varies(v, params)}
            WrittenOptions(fixed_options, Resolver(subject, top.scope, faults))
            continue
        jobs += math.prod(source.size for source in found)
        if jobs > MOST_JOBS:
            raise faults.fatal(
                entry.line,
                f"{subject}this makes more than the limit of {MOST_JOBS:,} jobs; "
                "let each job do more, or split the batch",
            )
        entry.options = _over(entry.options, inherited)
        fixed = {
            str(key): str(value)
            for key, value in entry.params.items()
            if isinstance(value, Text) and not placeholders(value)
        }
        made = Made(str(name), Scope(found, params))
        resolver = Resolver(subject, made.scope, faults, fixed)
        # It cannot be added then, but the rest of it is still worth checking.
        resolver.failures += name in dangling or not _producers(entry, file.jobs) <= prepared.keys()
        prepared[str(name)] = Prepared(made, entry, resolver, defaults, prepared, root)
    return prepared


def _subject_of(name: str) -> str:
    """How a message about an entry starts. One that was made of flags has no name to give."""
    return f"job {quoted(name)}: " if getattr(name, "line", 0) else ""


def _over(own: dict[str, Node], inherited: Mapping[str, Node]) -> dict[str, Node]:
    merged = {**inherited, **own}
    for name in {"env", "settings"} & own.keys() & inherited.keys():
        below, above = inherited[name].value, own[name].value
        if isinstance(below, dict) and isinstance(above, dict):
            merged[name] = Node(below | above, own[name].line)
    return merged


def _each(entry: written.Entry) -> list[written.Source]:
    return entry.each if isinstance(entry.each, list) else [entry.each]


def _read_sources(
    entry: written.Entry, sources: Sources, subject: str, faults: Faults
) -> list[Source] | None:
    found: list[Source] = []
    sound = True
    for source in _each(entry):
        try:
            found += sources.read(source)
        except (SourceFault, InvalidInput) as error:
            sound = False
            for cause in error.args:
                faults.add(source.line, subject + cause)
    if len(found) > MOST_FACTORS:
        faults.add(entry.line, f"{subject}each has more than the limit of {MOST_FACTORS} factors")
        return None
    return found if sound else None


def _items(values: Mapping[str, object]) -> Iterator[object]:
    for value in values.values():
        yield from value if isinstance(value, list) else [value]


def _references(entry: written.Entry) -> Iterator[Text]:
    for item in (*_items(entry.inputs), *_items(entry.params)):
        if isinstance(item, written.From | written.All):
            yield item.source
    for source in _each(entry):
        if isinstance(source, written.EachFile) and isinstance(source.files, written.FilesFrom):
            yield source.files.source
    yield from as_list(entry.after)


def _producers(entry: written.Entry, entries: Mapping[str, written.Entry]) -> set[str]:
    return {split_reference(reference, entries)[0] for reference in _references(entry)}


def _check_references(file: written.BatchFile, faults: Faults) -> set[str]:
    """Returns the entries that refer to a job or an output that is not there."""
    entries, dangling = file.jobs, set()
    for name, entry in entries.items():
        for reference in _references(entry):
            producer, output = split_reference(reference, entries)
            if producer not in entries:
                cause = f"there is no job {quoted(producer)}{nearest(producer, entries)}"
            elif output and output not in (outputs := entries[producer].outputs):
                hint = nearest(output, outputs) or f"; it has {listed(list(outputs)) or 'none'}"
                cause = f"{quoted(producer)} has no output {quoted(output)}{hint}"
            else:
                continue
            dangling.add(name)
            if not entries.get(producer, file).damaged:
                faults.add(reference.line, _subject_of(name) + cause)
    return dangling


def _in_order(file: written.BatchFile, faults: Faults) -> list[str]:
    """As in the file, except that a job's producers come first. A cycle is reported."""
    entries = file.jobs
    places = {name: at for at, name in enumerate(entries)}
    names = list(entries)
    sorter = graphlib.TopologicalSorter(
        {
            places[name]: [places[p] for p in _producers(entry, entries) if p in places]
            for name, entry in entries.items()
        }
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = [names[at] for at in error.args[1]]
        shown = " -> ".join(quoted(name) for name in cycle[:20])
        faults.add(entries[cycle[0]].line, f"these jobs wait for each other: {shown}")
    order: list[str] = []
    while ready := sorted(sorter.get_ready()):
        order += [names[at] for at in ready]
        sorter.done(*ready)
    return order


def _expected_columns(file: written.BatchFile, sheet: str) -> set[str]:
    """The names that the entries over a sheet mention, of which some must be its columns."""
    names: set[str] = set()
    for entry in file.jobs.values():
        over = [source for source in _each(entry) if getattr(source, "sheet", source) == sheet]
        if not over:
            continue
        declared = {*entry.inputs, *entry.outputs, *entry.params}
        names |= set(scripts.named_variables(entry.run or "")) - declared - scripts.INHERITED
        names |= set(as_list(entry.uses))
        for source in over:
            names |= set(as_list(getattr(source, "distinct", [])))
        items = [
            entry.name,
            entry.log,
            *_items(entry.inputs),
            *_items(entry.outputs),
            *_items(entry.params),
        ]
        texts = [getattr(item, "path", None) or getattr(item, "temp", item) for item in items]
        for text in (*texts, *texts_in(Node(entry.options))):
            names |= set(placeholders(text)) if isinstance(text, str) else set()
    return names
