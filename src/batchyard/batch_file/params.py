"""A file's params: their declarations, and the values that callers, files and flags give them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from batchyard.batch_file.each.conditions import as_flag
from batchyard.batch_file.names.patterns import Params
from batchyard.core.errors import InvalidInput, nearest
from batchyard.readers import batch_file as written
from batchyard.readers.nodes import Faults, Node, Null
from batchyard.readers.text import assignments, listed, quoted, warn

_TYPES = {"str": "text", "string": "text", "integer": "int", "number": "float", "boolean": "bool"}


class Setting(NamedTuple):
    """A value for one param, and where it was written. `subject` starts messages about it."""

    node: Node
    faults: Faults
    subject: str = ""


class Declared(NamedTuple):
    """One param that takes a value. A nested one has a dotted name."""

    default: Node
    type: str
    choices: Sequence[str]
    help: str
    path: tuple[str, ...]

    @property
    def is_list(self) -> bool:
        return self.type == "list" or isinstance(self.default.value, list)


def declared_params(file: written.BatchFile) -> dict[str, Declared]:
    found = {}
    for name, param in file.params.items():
        line = getattr(name, "line", 0)
        if not isinstance(param, written.Param):
            value = [Node(str(item), line) for item in param] if isinstance(param, list) else param
            param = written.Param(Node(value))
        default = None if isinstance(param.default.value, Null) else param.default.value
        kind = _TYPES.get(param.type or "", param.type or "")
        for path, node in _leaves((str(name),), Node(default, line)):
            found[".".join(path)] = Declared(node, kind, param.choices, param.help, path)
    return found


def _leaves(path: tuple[str, ...], node: Node) -> Iterator[tuple[tuple[str, ...], Node]]:
    if isinstance(node.value, dict) and node.value:
        for key, inner in node.value.items():
            yield from _leaves((*path, key), inner)
    else:
        yield path, node


def settings_in(
    nodes: Mapping[str, Node], faults: Faults, declared: Mapping[str, Declared], subject: str = ""
) -> Iterator[tuple[str, Setting]]:
    """The values in a params file or under an include. Nested ones are merged by key."""
    for key, node in nodes.items():
        if key in declared or not key.startswith("x-"):
            for path, leaf in [((key,), node)] if key in declared else _leaves((key,), node):
                yield ".".join(path), Setting(leaf, faults, subject)


def settings_of_flags(
    flags: Sequence[str], faults: Faults, declared: Mapping[str, Declared]
) -> Iterator[tuple[str, Setting]]:
    for name, values in assignments("-p", flags).items():
        is_list = name in declared and declared[name].is_list
        if name in declared and not is_list and len(set(values)) > 1:
            warn(
                f"-p {name} is repeated, and only {quoted(values[-1])} counts; to give it a list, "
                "declare it with a list as its default, or with type: list"
            )
        yield (
            name,
            Setting(Node([Node(v) for v in values] if is_list else values[-1]), faults, "-p "),
        )


def resolve_params(
    declared: Mapping[str, Declared], given: Mapping[str, Setting], faults: Faults, advice: str
) -> Params:
    """Raises InvalidInput, with all faults so far, unless each param has a sound value.

    `advice` says how to give the param `NAME` a value.
    """
    for name, (node, place, subject) in given.items():
        if name not in declared:
            inner = [other for other in declared if other.startswith(name + ".")]
            hint = nearest(name, declared) or f"; it has {listed(list(declared)) or 'none'}"
            if inner:
                hint = f"; it has nested values, so set those, such as {quoted(inner[0])}"
            whose = "its params" if place is faults else f"the params of {faults.label}"
            place.add(node.line, f"{subject}{quoted(name)} is not among {whose}{hint}")
    params: dict[str, Any] = {}
    is_sound = True
    for name, about in declared.items():
        node, place, subject = given.get(name) or Setting(about.default, faults)
        try:
            if name not in given and node.value is None:
                raise ValueError(f"has no value; {advice.replace('NAME', name)}")
            value = _checked(node, about)
        except ValueError as error:
            place.add(node.line, f"{subject}param {quoted(name)} {error}")
            is_sound = False
            continue
        params[name], holder = value, params
        for end, key in enumerate(about.path[:-1], 1):
            holder = params[".".join(about.path[:end])] = holder.setdefault(key, {})
        holder[about.path[-1]] = value
    if not is_sound:
        raise InvalidInput(*faults.take())
    return params


def _checked(node: Node, about: Declared) -> str | list[str]:
    """Raises ValueError with the cause."""
    value = node.value
    if value is None or isinstance(value, Null):
        value = [] if about.is_list else ""
    if isinstance(value, str) and not about.is_list:
        return _typed(str(value), about)
    items = [Node(value)] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item.value, str) for item in items):
        raise ValueError(f"must be {'a list of plain values' if about.is_list else 'one value'}")
    if not about.is_list and (about.type or about.default.value is not None):
        raise ValueError("must be one value, but is a list")
    return [_typed(str(item.value), about) for item in items]


def _typed(text: str, about: Declared) -> str:
    if text == "" == about.default.value:
        return text  # An empty default says that it may be left unset.
    if about.type == "bool" and (text := as_flag(text)) not in ("true", "false"):
        raise ValueError(f"must be true or false, not {quoted(text)}")
    if about.type == "int" and not re.fullmatch(r"[-+]?[0-9]+", text):
        raise ValueError(f"must be a whole number, not {quoted(text)}")
    if about.type == "float" and not _is_number(text):
        raise ValueError(f"must be a number, not {quoted(text)}")
    if about.choices and text not in about.choices:
        hint = nearest(text, about.choices)
        raise ValueError(f"must be one of {listed(list(about.choices))}, not {quoted(text)}{hint}")
    return text


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def describe_params(file: written.BatchFile) -> list[tuple[str, str]]:
    """For `--help`: how to set each param, and what there is to say of it."""
    rows = []
    for name, about in declared_params(file).items():
        value = about.default.value
        if isinstance(value, list):
            value = ", ".join(str(item.value) for item in value)
        default = "required" if value is None else f"default: {value or quoted('')}"
        kind = "|".join(about.choices) or about.type.upper().replace("LIST", "") or "TEXT"
        repeat = "; repeat -p for a list" * about.is_list
        rows.append((f"-p {name}={kind}", f"{about.help}  [{default}{repeat}]".strip()))
    return rows
