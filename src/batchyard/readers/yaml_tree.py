"""Reads YAML into a tree that knows its lines. Every scalar stays text: nothing is guessed."""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from batchyard.core.errors import InvalidInput
from batchyard.readers.nodes import Faults, Node, Null, Sizes
from batchyard.readers.text import MIB, decode, quoted, read_bytes

MOST_BYTES = 4 * MIB
MOST_DEPTH = 40

_PLAIN_TAGS = {None} | {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")
}


def read_yaml(
    path: str, faults: Faults, replaced: Faults | None = None, sizes: Sizes | None = None
) -> Node:
    """The one document in a file. Repeated keys go to `faults`; broken syntax is raised.

    With `replaced`, a repeated key's last value counts, and is noted there if it may differ.
    """
    data, sizes = read_bytes(path, faults.label, MOST_BYTES), sizes or Sizes()
    sizes.bytes += len(data)
    if sizes.bytes > MOST_BYTES:
        limit = f"the limit of {MOST_BYTES // MIB} MiB"
        raise faults.fatal(0, f"with the files that were read before it, it is larger than {limit}")
    text = decode(data, faults.label)
    if text.lstrip().startswith("{"):
        text = re.sub(r"(?m)^\t+", " ", text)  # JSON may be indented with tabs.
    try:
        return _Builder(YAML(typ="safe", pure=True).parse(text), faults, replaced, sizes).document()
    except MarkedYAMLError as error:
        raise faults.fatal(*_explain(error, text.split("\n"))) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise faults.fatal(line, "it holds a control character; remove that") from None
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        if isinstance(error, InvalidInput):
            raise
        raise faults.fatal(0, f"not valid YAML: {quoted(str(error))}") from None


def _explain(error: Any, lines: list[str]) -> tuple[int, str]:
    mark, begun = error.problem_mark or error.context_mark, error.context_mark
    if begun and ("quoted scalar" in error.context or "simple key" in error.context):
        mark = begun
    text = lines[min(mark.line, len(lines) - 1)]
    pasted = [at for at, line in enumerate(lines[: mark.line + 1], 1) if "\xa0" in line]
    if pasted and pasted[-1] >= mark.line:
        hint = f"line {pasted[-1]} has a no-break space; type a plain one"
    elif re.match(r" *\t", text):
        hint = "indent with plain spaces"
    elif re.match(r"\s*(run|setup):\s*[^\s|]", text):
        hint = "put the script on lines of its own, below `run: |`"
    elif re.search(r"(?<![\"'$])\{\w+\}", text):
        hint = 'put quotes around a value that holds {braces}, as in "results/{sample}.bam"'
    elif begun and begun.line < mark.line and "flow" in error.context:
        hint = f"close the bracket that opens on line {begun.line + 1}"
    else:
        hint = "check the indentation, brackets and quotes"
    return mark.line + 1, f"not valid YAML ({quoted(str(error.problem))[1:-1]}); {hint}"


class _Builder:
    def __init__(
        self, stream: Iterator[Any], faults: Faults, replaced: Faults | None, sizes: Sizes
    ) -> None:
        self._stream = stream
        self._faults = faults
        self._replaced = replaced
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}
        """Each anchor's node, with how many values and characters it holds, and how deep it is."""
        self._sizes = sizes
        self._deepest = 0

    def document(self) -> Node:
        root = Node(None, 1)
        for event in self._stream:
            if isinstance(event, events.DocumentStartEvent):
                node = self._node(next(self._stream), 0)
                if root.value is None:
                    root = node
                elif node.value is not None:
                    raise self._faults.fatal(
                        event.start_mark.line + 1, "a second document starts here; remove the ---"
                    )
        return root

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._faults.fatal(
                    line,
                    f"{quoted('*' + event.anchor)} refers to no anchor that ends above it; "
                    "put quotes around a value that starts with *",
                )
            node, values, characters, height = self._anchors[event.anchor]
            self._count(values, characters, depth + height, line)
            return Node(node.value, line)
        sizes, deepest, self._deepest = self._sizes, self._deepest, 0
        values, characters = sizes.values, sizes.characters
        self._count(1, len(getattr(event, "value", "")), depth, line)
        if event.tag not in _PLAIN_TAGS:
            self._faults.add(
                line, f"{quoted(str(event.tag))} reads as a YAML tag; put quotes around the value"
            )
        if isinstance(event, events.ScalarEvent):
            node = Node(self._text(event, line), line)
        elif isinstance(event, events.SequenceStartEvent):
            node = Node([self._node(item, depth + 1) for item in self._items()], line)
        else:
            node = Node(self._mapping(depth + 1), line)
        if event.anchor:
            held = (sizes.values - values, sizes.characters - characters, self._deepest - depth)
            self._anchors[event.anchor] = (node, *held)
        self._deepest = max(self._deepest, deepest)
        return node

    def _text(self, event: Any, line: int) -> str | None:
        text: str = event.value
        if event.style == '"':
            try:  # JSON writes an emoji as two escapes.
                text = text.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeError:
                raise self._faults.fatal(line, "a \\u escape is not valid Unicode") from None
        elif event.style == ">":
            text = text.replace("\a", "")  # The parser's own marks of where lines were folded.
        elif not event.style and text in ("null", "~"):
            return Null(text)
        return text if text or event.style else None

    def _items(self) -> Iterator[Any]:
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._items():
            key, node = self._node(event, depth), self._node(next(self._stream), depth)
            if not isinstance(key.value, str):
                self._faults.add(key.line, "a key must be text; put quotes around {braces}")
            elif key.value == "<<":
                for part in node.value if isinstance(node.value, list) else [node]:
                    if isinstance(part.value, dict):
                        merged = part.value | merged
                    else:
                        self._faults.add(key.line, "<< takes a mapping, as in <<: *name")
            elif key.value in own:
                first = own[key.value]
                cause = f"{quoted(key.value)} is repeated from line {first.line}"
                if self._replaced is None:
                    self._faults.add(key.line, f"{cause}; keep one")
                    continue
                if first.value != node.value:
                    self._replaced.add(key.line, f"{cause}; this one counts")
                own[key.value] = Node(node.value, key.line)
            else:
                own[key.value] = Node(node.value, key.line)
        return merged | own

    def _count(self, values: int, characters: int, depth: int, line: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MOST_DEPTH:
            raise self._faults.fatal(line, f"nested deeper than the limit of {MOST_DEPTH} levels")
        self._sizes.add(values, characters, self._faults, line)
