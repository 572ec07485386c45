"""Turns a batch file into a Batch through `Batch.shell` and `Batch.python`, as a script would.

`entries` orders the entries and `entry` resolves the names in each; `planner` then adds a job for
every row.
"""

import os
from collections.abc import Sequence

from batchyard.api.batch import Batch
from batchyard.api.running import without_collection
from batchyard.batch_file.entry.options import WrittenOptions, varies
from batchyard.batch_file.names.resolver import Resolver
from batchyard.batch_file.names.scope import Params, Scope
from batchyard.batch_file.order import prepare_entries
from batchyard.batch_file.planner import Planner
from batchyard.core.errors import InvalidInput, nearest
from batchyard.readers.batch_file import BatchFile, read_batch_file
from batchyard.readers.nodes import Faults
from batchyard.readers.text import assignments, listed, quoted


def load_batch(path: str, flags: Sequence[str] = ()) -> Batch:
    """The batch in a file, with the `NAME=VALUE` of `flags` in place of its params.

    Most faults wait for its `run()`, to be raised together with those that it finds.
    """
    faults = Faults(path)
    file = read_batch_file(path, faults)
    root, base = os.path.split(os.path.abspath(path))
    params = _params(file, assignments("-p", flags), faults)
    return build_batch(file, os.path.splitext(base)[0], params, root, faults)


def build_batch(file: BatchFile, name: str, params: Params, root: str, faults: Faults) -> Batch:
    """`name` serves if the file gives none."""
    root = os.path.realpath(root)
    top = Resolver("", Scope([], params), faults)
    if file.name is not None:
        given = top.pattern(file.name).fill(())
        if given.strip() and given.isprintable():
            name = given
        else:
            faults.add(file.name.line, "name must be a line of text")
    defaults = file.defaults.options if file.defaults else {}
    by_row = {option: node for option, node in defaults.items() if varies(node, params)}
    fixed = {option: node for option, node in defaults.items() if option not in by_row}
    batch = Batch._at(root, name, WrittenOptions(fixed, top).fixed)
    with without_collection():
        Planner(batch, prepare_entries(file, params, by_row, root, faults), faults).advance()
    return batch


def _params(file: BatchFile, given: dict[str, list[str]], faults: Faults) -> Params:
    for name in given.keys() - file.params.keys():
        hint = nearest(name, file.params) or f"; it has {listed(list(file.params)) or 'none'}"
        faults.add(0, f"-p {quoted(name)} is not among its params{hint}")
    params: dict[str, str | list[str]] = {}
    for key, default in file.params.items():
        name = str(key)
        if isinstance(default, list):
            params[name] = given.get(name) or list(map(str, default))
        elif name in given:
            params[name] = given[name][-1]
        elif default is not None:
            params[name] = str(default)
        else:
            faults.add(
                getattr(key, "line", 0), f"param {quoted(name)} has no value; give -p {name}=VALUE"
            )
    if len(params) < len(file.params):
        raise InvalidInput(*faults.take())
    return params
