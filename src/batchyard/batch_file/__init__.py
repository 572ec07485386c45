"""Turns a batch file into a Batch through `Batch.shell` and `Batch.python`, as a script would.

`includes` gathers the entries of all files and `order` sorts them. `planner` then has `entry`
resolve the names in each, and adds a job for each of its `rows`.
"""

import os
from collections.abc import Sequence

from batchyard.api.batch import Batch
from batchyard.api.running import without_collection
from batchyard.batch_file.entry.options import WrittenOptions, split_options
from batchyard.batch_file.includes import Includes, declared_inputs
from batchyard.batch_file.names.module import Given, Module
from batchyard.batch_file.names.resolver import Resolver
from batchyard.batch_file.params import (
    Setting,
    declared_params,
    resolve_params,
    settings_in,
    settings_of_flags,
)
from batchyard.batch_file.planner import Planner
from batchyard.readers.batch_file import read_batch_file
from batchyard.readers.nodes import Faults, Sizes
from batchyard.readers.text import listed, warn


def load_batch(path: str, flags: Sequence[str] = (), params_files: Sequence[str] = ()) -> Batch:
    """The batch in a file. The `NAME=VALUE` of `flags`, and below those the files, set its params.

    Most faults wait for its `run()`, to be raised together with those that it finds.
    """
    return plan_file(path, flags, params_files).batch


def plan_file(path: str, flags: Sequence[str], params_files: Sequence[str]) -> Planner:
    from batchyard.readers.yaml_tree import read_yaml

    faults, sizes = Faults(path), Sizes()
    file = read_batch_file(path, faults, sizes)
    declared = declared_params(file)
    given: dict[str, Setting] = {}
    for params_file in params_files:
        place = faults.of(params_file)
        tree = read_yaml(params_file, place)
        if not isinstance(tree.value, dict | None):
            raise place.fatal(tree.line, "not a params file, which has lines such as NAME: VALUE")
        if not tree.value:
            warn(f"{params_file} is empty, so it sets no param")
        given.update(settings_in(tree.value or {}, place, declared))
    given.update(settings_of_flags(flags, faults, declared))
    params = resolve_params(declared, given, faults, "give -p NAME=VALUE")
    inputs = declared_inputs(file)
    if needed := [name for name, is_optional in inputs.items() if not is_optional]:
        raise faults.fatal(0, f"it takes the inputs {listed(needed)}; include it in another file")
    root, base = os.path.split(os.path.abspath(path))
    top = Module(file, faults, params, os.path.realpath(root))
    top.inputs = dict.fromkeys(inputs, Given([], False))
    Includes(sizes).gather(top, {os.path.realpath(path): path})
    return plan(top, os.path.splitext(base)[0])


def plan(top: Module, name: str) -> Planner:
    """Makes a batch of `top.members`. `name` serves if the file gives none."""
    resolver = Resolver("", top)
    if top.file.name is not None:
        given = resolver.pattern(top.file.name).fill(())
        if given.strip() and given.isprintable():
            name = given
        else:
            top.faults.add(top.file.name.line, "name must be a line of text")
    fixed, _ = split_options(top.defaults, top.params)
    batch = Batch._at(top.root, name, WrittenOptions(fixed, resolver).fixed)
    with without_collection():
        planner = Planner(batch, top)
        planner.advance()
    return planner
