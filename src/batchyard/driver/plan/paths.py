"""Checks a batch's local paths before any job starts: missing inputs and occupied outputs."""

import os
from collections.abc import Callable, Collection, Iterator
from itertools import islice

from batchyard.core.errors import explained, nearest_file
from batchyard.core.graph import Graph
from batchyard.core.spec import STATE_FOLDER, FileSpec, JobSpec, files_of
from batchyard.journal.layout import Layout
from batchyard.runtime.protocol import is_url
from batchyard.storage.contents import Contents

_MOST_SUGGESTIONS = 40


def missing_inputs(
    graph: Graph, layout: Layout, first: int, may_be_gone: Callable[[str], bool]
) -> Iterator[str]:
    """A fault for each of the graph's sources, from number `first` on, that cannot be read."""
    missing = 0
    for path, (job, file) in graph.sources_from(first):
        where = layout.absolute(path)
        if is_url(where) or os.access(where + "/" * file.directory, os.R_OK):
            continue
        spec = graph.jobs[job]
        what = "file" if path in spec.options.files else "input"
        try:
            os.stat(where)
            cause = "is not a directory" if os.access(where, os.R_OK) else "cannot be read"
        except (FileNotFoundError, NotADirectoryError):
            if file.optional or (what == "input" and may_be_gone(path)):
                continue
            missing += 1
            cause = "does not exist, and no job makes it"
            if os.path.islink(where):
                cause = f'is a link to "{os.readlink(where)}", which does not exist'
            elif missing <= _MOST_SUGGESTIONS:
                cause += _similar(where)
        except OSError as error:
            cause = f"cannot be read ({explained(error).rpartition(': ')[2]})"
        yield spec.fault(f'{what} "{path}" {cause}')


def occupied_outputs(
    graph: Graph,
    layout: Layout,
    contents: Contents,
    first: int,
    may_occupy: Callable[[JobSpec], bool],
) -> Iterator[str]:
    """A fault for each output, from job `first` on, whose place holds a folder of the user's.

    `may_occupy` tells the jobs whose folders are known to be their outputs.
    """
    writers: Collection[int] = range(first, len(graph.jobs))
    if not first:
        # Nothing can be in the way in a folder that does not exist yet.
        folders = graph.output_folders.items()
        writers = {job for path, jobs in folders if os.access(path + "/", os.F_OK) for job in jobs}
    for spec in map(graph.jobs.__getitem__, sorted(writers)):
        for _, file, path in files_of(spec.outputs):
            is_folder = not contents.made(path) and os.access(layout.absolute(path) + "/", os.F_OK)
            if is_folder and not is_url(path) and not may_occupy(spec):
                yield from _occupied(layout, spec, file, path)


def _occupied(layout: Layout, spec: JobSpec, file: FileSpec, path: str) -> Iterator[str]:
    if not file.directory:
        yield spec.fault(
            f'output "{path}" is a folder; name a file, or end it in / for a directory'
        )
    elif not path.startswith(STATE_FOLDER + "/") and _has_entries(layout.absolute(path)):
        yield spec.fault(
            f'directory output "{path}/" would replace a folder whose contents this batch '
            "did not make; move that away, choose another place, or keep it as the job's result "
            "with --accept"
        )


def _has_entries(folder: str) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except OSError:
        return True


def _similar(where: str) -> str:
    folder, name = os.path.split(where)
    if "*" in where:
        return "; a pattern is not expanded here, so list the files or name their directory"
    try:
        with os.scandir(folder) as entries:
            return nearest_file(name, [entry.name for entry in islice(entries, 500)])
    except OSError:
        return ""
