"""A batch file's job options: checked once where they are fixed, and filled in where they vary."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

from batchyard.batch_file.names.patterns import Maker, Pattern, RowFault, Values, placeholders
from batchyard.batch_file.names.resolver import Resolver
from batchyard.core.options import OPTIONS, parse_options
from batchyard.readers.nodes import Node
from batchyard.readers.text import quoted
from batchyard.readers.typed import Text

_FREE_TEXT = ("setup", "env", "settings")
"""Options in which braces are often not meant for us."""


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


def varies(node: Node, params: Container[str]) -> bool:
    """Whether an option may differ from row to row."""
    return any(name not in params for text in texts_in(node) for name in placeholders(text))


class WrittenOptions:
    def __init__(self, nodes: Mapping[str, Node], resolver: Resolver) -> None:
        self.fixed: dict[str, Any] = {}
        self._varying: dict[str, Maker] = {}
        self._resolver = resolver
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
        before = resolver.failures
        patterns: list[Pattern] = []
        make = self._maker(name, node, patterns)
        if any(pattern.names for pattern in patterns):
            self._varying[name] = make
        elif resolver.failures == before:
            try:
                value = make(())
                causes = parse_options({name: value})[1]
            except RowFault as fault:
                causes = [str(fault)]
            for cause in causes:
                resolver.fault(node.line, cause)
            if resolver.failures == before:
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
        pattern = self._resolver.pattern(
            Text.at(node.value or "", node.line),
            free=name in _FREE_TEXT,
            counts=OPTIONS[name].fingerprinted or name == "files",
        )
        patterns.append(pattern)
        return (lambda values: _as_shell(pattern, values)) if name == "setup" else pattern.fill


def _as_shell(pattern: Pattern, values: Values) -> str:
    """Setup lines are code, so a value gets into them only if the shell sees plain text in it."""
    cells = {name: values[place] for place, name in pattern.names.items()}
    for name, value in (pattern.fixed | cells).items():
        if not re.fullmatch(r"[\w@%+=:,./-]*", value):
            raise RowFault(
                f"{quoted(value)} cannot be pasted into setup, where it would be code; "
                f'write "${name}" in place of {{{name}}}',
                pattern.line,
            )
    return pattern.fill(values)
