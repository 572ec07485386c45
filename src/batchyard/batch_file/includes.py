"""Reads the files that a batch file includes, and gathers the entries of all under full names."""

import os
import re
from collections.abc import Iterator

from batchyard.api.files import normal_path
from batchyard.batch_file.each.sheets import sheets_in
from batchyard.batch_file.names.module import Given, Member, Module
from batchyard.batch_file.names.resolver import Resolver
from batchyard.batch_file.params import declared_params, resolve_params, settings_in
from batchyard.core.errors import InvalidInput, nearest
from batchyard.readers import batch_file as written
from batchyard.readers.batch_file import as_list, read_batch_file
from batchyard.readers.nodes import Faults, Node, Null, Sizes
from batchyard.readers.text import listed, quoted
from batchyard.readers.typed import Text

_MOST_DEPTH = 20
_MOST_INCLUDES = 10_000


class Includes:
    """`sizes` has counted the file that is run. Each inclusion counts in full."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._files: dict[str, tuple[written.BatchFile, int, int]] = {}
        """By real path: what it holds, and how many values and characters that is."""
        self._count = 0

    def gather(self, module: Module, above: dict[str, str]) -> None:
        """Fills `module.members`. Raises InvalidInput if a file cannot be included.

        `above` has the real paths and labels of this file and of those that include it.
        """
        self._check_inputs(module)
        for name, entry in module.file.jobs.items():
            member = Member(module.prefix + name, entry, module)
            if module.members.setdefault(member.name, member) is not member:
                module.faults.add(
                    entry.line, f"another job is already called {quoted(member.name)}"
                )
        for name, include in module.file.include.items():
            if isinstance(include, Text):
                include = written.Include(include, line=include.line)
            resolver = Resolver(f"include {quoted(name)}: ", module)
            try:
                if not re.fullmatch(r"[\w.+-]+", name):
                    raise InvalidInput("its name may have only letters, digits and . + _ -")
                path, label = self._find(include, resolver, above)
            except InvalidInput as error:
                for cause in error.faults:
                    resolver.fault(include.file.line, cause)
                raise InvalidInput(*module.faults.take()) from None
            inner = self._module(name, include, path, module.faults.of(label), resolver)
            self.gather(inner, above | {os.path.realpath(path): label})

    def _find(
        self, include: written.Include, resolver: Resolver, above: dict[str, str]
    ) -> tuple[str, str]:
        module, named = resolver.module, os.path.expanduser(resolver.text(include.file))
        path = os.path.join(module.root, module.folder, named)
        label = os.path.normpath(os.path.join(os.path.dirname(module.faults.label), named))
        self._count += 1
        if not os.path.isfile(path):
            raise InvalidInput(f"there is no file {quoted(label, 200)}")
        if os.path.realpath(path) in above:
            cycle = [*above.values(), label][list(above).index(os.path.realpath(path)) :]
            raise InvalidInput(f"these files include each other: {' -> '.join(cycle)}")
        if len(above) > _MOST_DEPTH or self._count > _MOST_INCLUDES:
            raise InvalidInput(
                f"this is more than the limit of {_MOST_INCLUDES:,} includes, "
                f"{_MOST_DEPTH} inside each other"
            )
        return path, label

    def _module(
        self, name: str, include: written.Include, path: str, faults: Faults, resolver: Resolver
    ) -> Module:
        caller, sizes = resolver.module, self._sizes
        if (real := os.path.realpath(path)) in self._files:
            file, values, characters = self._files[real]
            sizes.add(values, characters, caller.faults, include.line)
        else:
            values, characters = sizes.values, sizes.characters
            file = read_batch_file(path, faults, sizes)
            self._files[real] = (file, sizes.values - values, sizes.characters - characters)
        declared = declared_params(file)
        nodes = {key: self._filled(node, resolver) for key, node in include.params.items()}
        if resolver.failures or include.damaged:
            raise InvalidInput(*faults.take())
        given = dict(settings_in(nodes, caller.faults, declared, resolver.subject))
        advice = f"give it under the params of include {quoted(name)} in {caller.faults.place(include.line)}"
        params = resolve_params(declared, given, faults, advice)
        folder = normal_path(os.path.dirname(path), caller.root)
        inputs = _given_inputs(file, include, resolver)
        prefix, folder = f"{caller.prefix}{name}/", "" if folder == "." else folder
        return Module(
            file,
            faults,
            params,
            caller.root,
            folder,
            prefix,
            caller,
            include,
            inputs,
            caller.members,
        )

    def _filled(self, node: Node, resolver: Resolver) -> Node:
        """A value for an included file's param, with the caller's params put in."""
        value: object = node.value
        if isinstance(value, str) and not isinstance(value, Null):
            value = resolver.whole(value)
            if value is None:
                value = resolver.pattern(Text.at(str(node.value), node.line), free=True).fill(())
            return self._as_node(value, node.line, resolver.module.faults)
        if isinstance(value, list):
            items = [self._filled(item, resolver) for item in value]
            flat = [
                x
                for item in items
                for x in (item.value if isinstance(item.value, list) else [item])
            ]
            return Node(flat, node.line)
        if isinstance(value, dict):
            return Node(
                {key: self._filled(item, resolver) for key, item in value.items()}, node.line
            )
        return node

    def _as_node(self, value: object, line: int, faults: Faults) -> Node:
        self._sizes.add(1, len(value) if isinstance(value, str) else 0, faults, line)
        if isinstance(value, list):
            return Node([self._as_node(item, line, faults) for item in value], line)
        if isinstance(value, dict):
            return Node({key: self._as_node(v, line, faults) for key, v in value.items()}, line)
        return Node(str(value), line)

    def _check_inputs(self, module: Module) -> None:
        for use in _uses_of_inputs(module):
            if (given := module.inputs.get(use.name)) is None:
                hint = nearest(use.name, module.inputs) or "; declare it under inputs at the top"
                raise module.faults.fatal(
                    use.line, f"this file has no input {quoted(use.name)}{hint}"
                )
            self._sizes.add(len(given.items), 0, module.faults, use.line)


def _uses_of_inputs(module: Module) -> Iterator[written.ModuleInput]:
    values: list[object] = []
    for entry in module.file.jobs.values():
        each = Member("", entry, module).each
        values += [*entry.inputs.values(), *(file.sheet for s in each for file in sheets_in(s))]
    for include in module.file.include.values():
        values += [] if isinstance(include, Text) else include.inputs.values()
    for value in values:
        yield from (item for item in as_list(value) if isinstance(item, written.ModuleInput))


def declared_inputs(file: written.BatchFile) -> dict[str, bool]:
    """The inputs that a file takes, and whether each may be left out."""
    inputs = file.inputs if isinstance(file.inputs, dict) else dict.fromkeys(file.inputs)
    return {name: getattr(about, "optional", False) for name, about in inputs.items()}


def _given_inputs(
    file: written.BatchFile, include: written.Include, resolver: Resolver
) -> dict[str, Given]:
    declared = declared_inputs(file)
    for name in include.inputs.keys() - declared.keys():
        hint = nearest(name, declared) or f"; it takes {listed(list(declared)) or 'none'}"
        resolver.fault(getattr(name, "line", 0), f"its file takes no input {quoted(name)}{hint}")
    for name in declared.keys() - include.inputs.keys():
        if not declared[name]:
            resolver.fault(include.line, f"its file needs the input {quoted(name)}")
    if resolver.failures:
        raise InvalidInput(*resolver.module.faults.take())
    given = {name: resolver.module.given(value) for name, value in include.inputs.items()}
    return {name: given.get(name, Given([], False)) for name in declared}
