"""Checks a YAML tree against type annotations, and makes a JSON Schema of the same annotations.

msgspec's own conversion stops at the first fault, knows no lines, and cannot tell mappings apart
by their keys, so this walks its Structs instead.
"""

import contextlib
import types
import typing
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args, get_origin

from msgspec import Struct, structs

from batchyard.core.errors import nearest
from batchyard.core.options import ALIASES, OPTIONS, parse_flag
from batchyard.readers.nodes import Faults, Node
from batchyard.readers.text import listed, quoted

_BAD: Any = object()
_MOST_FAULTS = 500
_NOTHING = (None, "~", "null")
_SCALAR = {"type": ["string", "number", "boolean"]}
_KINDS = {str: "text", list: "a list", dict: "a mapping"}


class Text(str):
    """A scalar as it was typed, and its line."""

    line = 0

    @classmethod
    def at(cls, text: str, line: int) -> "Text":
        made = cls(text)
        made.line = line
        return made


class Record(Struct, kw_only=True):
    """A mapping with fixed keys. Among several that a value may be, the first key tells which."""

    aliases: ClassVar[Mapping[str, str]] = {}
    """Wrong keys that people try, and the right ones."""
    advice: ClassVar[Mapping[str, str]] = {}
    """What to say of wrong keys that have no one right spelling, and under "" of any other."""
    line: int = 0
    damaged: bool = False
    """Whether a value in it was refused, so that further faults would only be echoes."""


class WithOptions(Record, kw_only=True):
    """A mapping that also takes every job option as a key."""

    options: dict[str, Node] = {}


class _Key(NamedTuple):
    attribute: str
    type: Any
    help: str
    required: bool


@cache
def _keys(record: type[Record]) -> dict[str, _Key]:
    hints = typing.get_type_hints(record, include_extras=True)
    return {
        field.encode_name: _Key(field.name, *get_args(hints[field.name]), field.required)  # type: ignore[call-arg]
        for field in structs.fields(record)
        if get_origin(hints[field.name]) is Annotated
    }


def _choices(wanted: Any) -> tuple[Any, ...]:
    return get_args(wanted) if get_origin(wanted) in (types.UnionType, typing.Union) else (wanted,)


def _is_record(choice: Any) -> bool:
    return get_origin(choice) is None and issubclass(choice, Record)


def _kind(choice: Any) -> type:
    """Which kind of YAML value a type is written as."""
    if choice in (Text, bool) or get_origin(choice) is Literal:
        return str
    return dict if _is_record(choice) else get_origin(choice) or choice


class Checker:
    """Turns nodes into typed values, and reports each one that does not fit."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._refused = self._reported = 0

    def convert(self, node: Node, wanted: Any, what: str) -> Any:
        """`node` as a `wanted`, or None if it is not one. `what` is its name in messages."""
        value = self._convert(node, wanted, what)
        return None if value is _BAD else value

    def _report(self, line: int, cause: str) -> None:
        # Aliases can repeat one wrong key a million times, and each suggestion takes a while.
        self._reported += 1
        if self._reported > _MOST_FAULTS:
            raise self._faults.fatal(line, cause)
        self._faults.add(line, cause)

    def _refuse(self, node: Node, cause: str) -> Any:
        self._report(node.line, cause)
        self._refused += 1
        return _BAD

    def _convert(self, node: Node, wanted: Any, what: str) -> Any:
        if wanted is Node:
            return node
        value, choices = node.value, _choices(wanted)
        fitting = [choice for choice in choices if isinstance(value, _kind(choice))]
        if not fitting and value in _NOTHING and get_origin(wanted) in (list, dict):
            return get_origin(wanted)()
        if isinstance(value, dict) and Text in choices and _is_placeholder(value):
            written = quoted("{" + next(iter(value)) + "}")
            return self._refuse(node, f"{what}: YAML needs quotes around braces: write {written}")
        if not fitting:
            kinds = {_KINDS[kind]: 0 for c in choices if (kind := _kind(c)) in _KINDS}
            found = "empty" if value is None else _KINDS.get(type(value), "text")
            cause = f"{what} must be {' or '.join(kinds)}, but is {found}"
            if list(kinds) == [_KINDS[dict]]:
                key = next(iter(_keys(choices[0])), "NAME") if _is_record(choices[0]) else "NAME"
                cause += f'; write indented lines such as "{key}: ..." below it'
            return self._refuse(node, cause)
        if value is None:
            return None
        if isinstance(value, str):
            return self._scalar(Text.at(value, node.line), fitting, what)
        if isinstance(value, list):
            (item,) = get_args(fitting[0])
            items = [self._convert(each, item, f"an item of {what}") for each in value]
            return [each for each in items if each is not _BAD]
        choice = self._choose(node, value, fitting, what)
        if choice is _BAD or _is_record(choice):
            return choice if choice is _BAD else self._record(node, value, choice, what)
        pairs = (
            (Text.at(key, each.line), self._convert(each, get_args(choice)[1], quoted(key)))
            for key, each in value.items()
        )
        return {key: each for key, each in pairs if each is not _BAD}

    def _scalar(self, text: Text, fitting: list[Any], what: str) -> Any:
        words = [word for choice in fitting for word in get_args(choice)]
        if Text in fitting:
            return text
        if text in words:
            return str(text)
        if bool in fitting:
            with contextlib.suppress(ValueError):
                return parse_flag(text)
        allowed = " or ".join(["true or false"] * (bool in fitting) + [listed(words)] * bool(words))
        return self._refuse(Node(text, text.line), f"{what} must be {allowed}, not {quoted(text)}")

    def _choose(self, node: Node, value: dict[str, Node], fitting: list[Any], what: str) -> Any:
        if len(fitting) == 1:
            return fitting[0]
        telling = {next(iter(_keys(choice))): choice for choice in fitting if _is_record(choice)}
        present = [key for key in telling if key in value]
        if len(present) > 1:
            return self._refuse(node, f"{what} has both {present[0]} and {present[1]}; keep one")
        if present:
            return telling[present[0]]
        if len(telling) < len(fitting):
            return next(choice for choice in fitting if not _is_record(choice))
        hint = next(filter(None, (nearest(key, telling) for key in value)), "")
        return self._refuse(node, f"{what} needs one of the keys {', '.join(telling)}{hint}")

    def _record(self, node: Node, value: dict[str, Node], record: type[Record], what: str) -> Any:
        keys, before = _keys(record), self._refused
        options = OPTIONS if issubclass(record, WithOptions) else {}
        found: dict[str, Any] = {"options": {}} if options else {}
        for key, child in value.items():
            if key.startswith("x-"):
                continue
            if key not in keys and key not in options:
                meant = record.aliases.get(key) or ALIASES.get(key, key)
                hint = nearest(meant, [*keys, *options])
                known = f"; it takes {', '.join([*keys, *options])}"
                if "" in record.advice and not hint:
                    # The mapping is not what it was taken for, so its other keys are no news.
                    cause = f"{what} has an unknown key {quoted(key)}; {record.advice['']}"
                    self._refuse(child, cause)
                    break
                if advice := record.advice.get(key):
                    hint, known = "", f"; {advice}"
                self._report(child.line, f"{what} has an unknown key {quoted(key)}{hint or known}")
                # Going on as if it were spelt right spares the user faults that only follow.
                key = hint.partition('"')[2].rstrip('"?')
                if key in value or key not in keys:
                    continue
            if key in options:
                found["options"][key] = child
            elif (item := self._convert(child, keys[key].type, key)) is not _BAD:
                found[keys[key].attribute] = item
        for key, about in keys.items():
            if about.required and about.attribute not in found:
                return _BAD if key in value else self._refuse(node, f"{what} needs the key {key}")
        return record(line=node.line, damaged=self._refused > before, **found)


def _is_placeholder(value: dict[str, Node]) -> bool:
    """Whether a mapping is what YAML makes of `{column}` without quotes."""
    return len(value) == 1 and next(iter(value.values())).value is None


def json_schema(root: type[Record], title: str) -> dict[str, Any]:
    """A JSON Schema that takes what `Checker` takes."""
    records: dict[str, Any] = {}

    def describe(wanted: Any) -> dict[str, Any]:
        if len(choices := _choices(wanted)) > 1:
            return {"anyOf": [describe(choice) for choice in choices]}
        if wanted is Text:
            return _SCALAR
        if wanted is Node:
            return {}
        if get_origin(wanted) is Literal:
            return {"enum": list(get_args(wanted))}
        if wanted is bool:
            return {"type": ["boolean", "string"]}
        if wanted is types.NoneType:
            return {"type": "null"}
        if get_origin(wanted) is list:
            return {"type": ["array", "null"], "items": describe(get_args(wanted)[0])}
        if get_origin(wanted) is dict:
            return {
                "type": ["object", "null"],
                "additionalProperties": describe(get_args(wanted)[1]),
            }
        if wanted.__name__ not in records:
            records[wanted.__name__] = describe_record(wanted)
        return {"$ref": f"#/definitions/{wanted.__name__}"}

    def describe_record(record: type[Record]) -> dict[str, Any]:
        keys = _keys(record)
        properties = {
            key: {"description": about.help, "allOf": [describe(about.type)]}
            for key, about in keys.items()
        }
        if issubclass(record, WithOptions):
            shapes = {
                list: ["array", "string", "number"],
                dict: ["object"],
                bool: ["boolean", "string"],
            }
            for name, option in OPTIONS.items():
                kinds = shapes.get(option.shape, _SCALAR["type"])
                kinds = [*kinds, *["array"] * option.grows]
                properties[name] = {"description": option.help, "type": [*kinds, "null"]}
        return {
            "type": "object",
            "properties": properties,
            "required": [key for key, about in keys.items() if about.required],
            "patternProperties": {"^x-": {}},
            "additionalProperties": False,
        }

    top = describe_record(root)
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": title}
    return head | top | {"definitions": records}
