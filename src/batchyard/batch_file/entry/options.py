"""A batch file's job options: checked once where they are fixed, and filled in where they vary."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from batchyard.batch_file.names.module import Member
from batchyard.batch_file.names.patterns import (
    Maker,
    Params,
    Pattern,
    RowFault,
    Values,
    placeholders,
)
from batchyard.batch_file.names.resolver import Resolver
from batchyard.core.options import OPTIONS, parse_options
from batchyard.core.provisions import environment_file, is_image_path, is_requirements_file
from batchyard.readers.nodes import Node
from batchyard.readers.text import quoted
from batchyard.readers.typed import Text

_FREE_TEXT = ("setup", "env", "settings", "shell")
"""Options in which braces are often not meant for us."""
_MERGED = frozenset({"env", "settings", "secrets"})
"""Options that merge with their defaults by key."""


def texts_in(node: Node | None) -> Iterator[str]:
    """Every scalar and key below a node."""
    if node is None or node.value is None:
        return
    if isinstance(node.value, str):
        yield node.value
        return
    if isinstance(node.value, dict):
        yield from node.value
    for item in node.value.values() if isinstance(node.value, dict) else node.value:
        yield from texts_in(item)


def varies(node: Node, params: Params) -> bool:
    """Whether an option may differ from row to row."""
    names = (name for text in texts_in(node) for name in placeholders(text, params))
    return any(name not in params for name in names)


def split_options(
    nodes: Mapping[str, Node], params: Params
) -> tuple[dict[str, Node], dict[str, Node]]:
    """Those that are the same for every row, and those that may vary."""
    varying = {name: node for name, node in nodes.items() if varies(node, params)}
    return {name: node for name, node in nodes.items() if name not in varying}, varying


class LayeredOptions:
    """An entry's options, over the defaults of its file and of the files that include that.

    The fixed defaults of the file that is run are not among them: they are the Batch's.
    """

    def __init__(self, member: Member, resolver: Resolver, only_fixed: bool = False) -> None:
        self._layers: list[WrittenOptions] = []
        taken: set[str] = set()
        for module in member.module.outwards():
            fixed, varying = split_options(module.defaults, module.params)
            if module is member.module:
                varying = _over(member.entry.options, varying)
            varying = {k: node for k, node in varying.items() if k not in taken - _MERGED}
            if only_fixed:
                varying = split_options(varying, module.params)[0]
            for nodes in (varying, fixed) if module.caller else (varying,):
                self._layers.insert(0, WrittenOptions(nodes, resolver.within(module)))
                taken.update(nodes)

    def fill(self, values: Values) -> tuple[dict[str, Any], str]:
        """The options of one row's job, and the folder at which its `files` start."""
        if len(self._layers) == 1:
            return self._layers[0].fill(values), ""
        options: dict[str, Any] = {}
        folder = ""
        for layer in self._layers:
            for name, value in layer.fill(values).items():
                below = options.get(name)
                is_merged = name in _MERGED and isinstance(below, dict) and isinstance(value, dict)
                options[name] = below | value if is_merged else value
                if name == "files":
                    folder = layer.module.folder
                elif name == "image" and layer.module.folder and is_image_path(str(value)):
                    path = layer.module.beside(value)
                    options[name] = path if is_image_path(path) else f"./{path}"
                elif name in ("conda", "requirements") and layer.module.folder:
                    options[name] = [
                        layer.module.beside(item) if _is_file(name, item) else item
                        for item in ([value] if isinstance(value, str) else value)
                    ]
        return options, folder


def _is_file(option: str, item: str) -> bool:
    return bool(environment_file(item)) if option == "conda" else is_requirements_file(item)


def _over(own: dict[str, Node], inherited: Mapping[str, Node]) -> dict[str, Node]:
    merged = {**inherited, **own}
    for name in _MERGED & own.keys() & inherited.keys():
        below, above = inherited[name].value, own[name].value
        if isinstance(below, dict) and isinstance(above, dict):
            merged[name] = Node(below | above, own[name].line)
    return merged


class WrittenOptions:
    def __init__(self, nodes: Mapping[str, Node], resolver: Resolver) -> None:
        self.fixed: dict[str, Any] = {}
        self._varying: dict[str, Maker] = {}
        self._resolver, self.module = resolver, resolver.module
        for name, node in nodes.items():
            if node.value is not None:
                self._add(name, node)

    def fill(self, values: Values) -> dict[str, Any]:
        """The options of one row's job. An empty cell leaves its option to the defaults."""
        varying = {name: make(values) for name, make in self._varying.items()}
        return self.fixed | {name: value for name, value in varying.items() if value != ""}

    def _add(self, name: str, node: Node) -> None:
        resolver = self._resolver
        if isinstance(node.value, dict) and [item.value for item in node.value.values()] == [None]:
            written = quoted("{" + next(iter(node.value)) + "}")
            resolver.fault(node.line, f"{name}: YAML needs quotes around braces: write {written}")
            return
        before = len(resolver.failures)
        patterns: list[Pattern] = []
        make = self._maker(name, node, patterns)
        if any(pattern.names for pattern in patterns):
            self._varying[name] = make
        elif len(resolver.failures) == before:
            try:
                value = make(())
                causes = parse_options({name: value})[1]
            except RowFault as fault:
                causes = [str(fault)]
            for cause in causes:
                resolver.fault(node.line, cause)
            if len(resolver.failures) == before:
                self.fixed[name] = value

    def _maker(self, name: str, node: Node, patterns: list[Pattern]) -> Maker:
        if isinstance(node.value, list):
            items = [self._maker(name, item, patterns) for item in node.value]
            return lambda values: [make(values) for make in items]
        if isinstance(node.value, dict):
            pairs = [
                [self._maker(name, part, patterns) for part in (Node(key, item.line), item)]
                for key, item in node.value.items()
            ]
            return lambda values: {key(values): make(values) for key, make in pairs}
        if name != "setup" and isinstance(whole := self._resolver.whole(node.value or ""), list):
            return lambda values: whole
        pattern = self._resolver.pattern(
            Text.at(node.value or "", node.line),
            free=name in _FREE_TEXT,
            counts=OPTIONS[name].fingerprinted or name in ("files", "conda"),
        )
        patterns.append(pattern)
        return (lambda values: _as_shell(pattern, values)) if name == "setup" else pattern.fill


def _as_shell(pattern: Pattern, values: Values) -> str:
    """Setup lines are code, so a value gets into them only if the shell sees plain text in it."""
    cells = {name: values[place] for place, name in pattern.names.items()}
    for name, value in (pattern.fixed | cells).items():
        if not re.fullmatch(r"[\w@%+=:,./-]*", value):
            raise pattern.fault(
                f"{quoted(value)} cannot be pasted into setup, where it would be code; "
                f'write "${name}" in place of {{{name}}}'
            )
    return pattern.fill(values)
