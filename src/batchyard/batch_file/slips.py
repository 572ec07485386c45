"""Warns of paths in cells and globs that would give a wrong result without failing."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice

from batchyard.batch_file.each.sheets import location
from batchyard.batch_file.entry.prepared import Prepared
from batchyard.batch_file.names.scope import Source
from batchyard.core.spec import JobSpec, files_of, is_temp
from batchyard.journal.layout import Layout
from batchyard.readers.text import quoted
from batchyard.runtime.protocol import is_url

_MOST_NAMED = 5
_CELLS_TRIED = 100


def warn_of_absent_inputs(
    entries: Iterable[Prepared], specs: Sequence[JobSpec], layout: Layout
) -> None:
    """A mistyped path in an optional input would pass for a file that is not there."""
    made: set[str] | None = None
    for entry in entries:
        for name, pattern, suffixes in entry.variables.doubtful:
            rows = {pattern.fill_path(row.values, "", True): row for row in entry.made.rows[::-1]}
            places = {p: location(p + "".join(suffixes[:1]), layout.root) for p in rows if p}
            if not (absent := _absent(places.values(), layout.root)):
                continue
            if made is None:
                outputs = (path for spec in specs for _, _, path in files_of(spec.outputs))
                made = {location(path, layout.root) for path in outputs}
            paths = [p for p, at in places.items() if at in absent and not _is_in(at, made)][::-1]
            for path in paths[:_MOST_NAMED]:
                row = entry.scope.rows_named(rows[path].indexes) if pattern.names else ""
                entry.resolver.warn(
                    pattern.line,
                    f"{row}{': ' * bool(row)}{quoted(path, 200)} does not exist, so the job goes "
                    f"without input {quoted(name)}; with optional: empty, this is refused",
                )
            if more := paths[_MOST_NAMED:]:
                cause = f"{len(more):,} more paths of input {quoted(name)} do not exist"
                entry.resolver.warn(pattern.line, cause)


def _absent(places: Iterable[str], root: str) -> set[str]:
    absent = {place for place in places if is_url(place) or not os.path.exists(place)}
    if urls := set(filter(is_url, absent)):
        from batchyard.readers.urls import absent_urls

        return absent - urls | absent_urls(urls, root)
    return absent


def _is_in(place: str, outputs: set[str]) -> bool:
    while place and place not in outputs:
        place = place.rpartition("/")[0]
    return bool(place)


class EarlyGlobs:
    """A glob is listed before any job runs, so it misses the files that the run goes on to make."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._seen: set[Prepared] = set()

    def warn(self, entries: Collection[Prepared], added: Iterable[Prepared]) -> None:
        """Compares only what is new: the outputs of `added`, and the globs of unseen entries."""
        globbed = [(e, source) for e in entries for source in e.scope.sources if source.globs]
        unseen = [pair for pair in globbed if pair[0] not in self._seen]
        self._seen.update(entries)
        is_new = set(added)
        for writer in entries:
            if writer.variables.published:
                self._compare(globbed if writer in is_new else unseen, writer)

    def _compare(self, globbed: Iterable[tuple[Prepared, Source]], writer: Prepared) -> None:
        # A glob leaves out what its own jobs make.
        own = [source.identity for source in writer.scope.sources]
        if not (globbed := [pair for pair in globbed if pair[1].identity not in own]):
            return
        outputs = {
            location(path, self._root) + "/" * file.directory: path
            for job in writer.made.jobs
            for _, file, path in files_of(job._spec.outputs)
        }
        missed: dict[tuple[object, str], str] = {}
        for reader, source in globbed:
            for pattern in source.globs:
                if (key := (source.identity, pattern)) not in missed:
                    missed[key] = _missed(source, pattern, outputs, self._root)
                if path := missed[key]:
                    reader.resolver.warn(
                        reader.entry.line,
                        f"{quoted(pattern)} is listed before any job runs, so it misses what job "
                        f"{quoted(writer.made.name)} goes on to write to {quoted(path, 200)}; "
                        "take that job's files with from",
                    )


def _missed(source: Source, pattern: str, outputs: Mapping[str, str], root: str) -> str:
    """Of `outputs`, by place: one that `pattern` reaches into, or that it fits and has not listed."""
    start = os.path.dirname(re.split(r"[*?[]", pattern.rstrip("/"))[0])
    folder = location(start, root).rstrip("/") + "/"
    inside = {}
    for place, path in outputs.items():
        if place.endswith("/") and folder.startswith(place):
            return path
        if place.startswith(folder) and not is_temp(path):
            inside[place[len(folder) :]] = path
    if not inside:
        return ""
    from batchyard.storage.globs import matching

    listed = {location(source.row(at)[0], root).rstrip("/") for at in range(source.size)}
    names = matching(inside, pattern[len(start) :].lstrip("/"))
    missed = (name for name in names if (folder + name).rstrip("/") not in listed)
    return next((inside.get(name, folder + name) for name in missed), "")


def warn_of_undeclared_paths(entry: Prepared, root: str) -> None:
    """A job that reads a file through a plain variable does not run again when the file changes."""
    declared = {place for pattern in entry.variables.paths for place in pattern.names}
    for place in sorted({*entry.passed, *entry.in_params} & {*entry.scope.cells} - declared):
        cells = (row.values[place] for row in entry.made.rows)
        for cell in islice(filter(None, cells), _CELLS_TRIED):
            if ("/" in cell or "." in cell) and _is_file(cell, root):
                column = entry.scope.variables[place]
                entry.resolver.warn(
                    entry.entry.line,
                    f"column {quoted(column)} names a file, {quoted(cell, 200)}, but is not an input, so "
                    f'a change to the file reruns nothing; write inputs: {{{column}: "{{{column}}}"}}',
                )
                break


def _is_file(cell: str, root: str) -> bool:
    if not cell.strip("./") or len(cell) > 4096:
        return False
    path = os.path.join(root, cell)
    return os.path.exists(path) if "/" in cell else os.path.isfile(path)
