"""Describes a call's arguments when its job is added, at a cost that their size does not change."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import islice
from math import isfinite
from os import PathLike, fspath
from types import FunctionType
from typing import Any

from batchyard.core.annotations import signature_of
from batchyard.core.arguments import Cell, ShownCall, shortened
from batchyard.core.fingerprint import shown
from batchyard.core.text import printable

from ..files import File
from ..job import Job, Output

_MOST_ARGUMENTS, _MOST_ITEMS, _MOST_DEPTH = 50, 8, 2
_MOST_FIELDS, _MOST_LEVELS = 100, 4
_LONGEST_TEXT, _LONGEST_REPR = 200, 2000
_SECRET = re.compile(r"(?i)(^|_)(password|passwd|secret|token|(api|access|secret|private)_?key)$")
_HIDDEN = "<hidden>"
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}", dict: "{}"}
_wordy: set[type] = set()
"""The classes whose `repr` proved too long to be worth making for each job."""


def _positional_names(function: Callable[..., object]) -> tuple[str, ...]:
    try:
        parameters = signature_of(function, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def shown_call(
    label: str, function: Any, args: tuple[object, ...], keywords: Mapping[str, object]
) -> ShownCall:
    """
    >>> print(shown_call("fit", lambda data, lr: 0, ([*range(99)],), {"lr": 0.1, "api_key": "x"}))
    fit(data=[0, 1, 2, 3, 4, 5, 6, 7, ...], lr=0.1, api_key=<hidden>)
    """
    if type(function) is partial:
        given = {**function.keywords, **keywords}
        return shown_call(label, function.func, function.args + args, given)
    if type(function) is FunctionType:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
    else:
        names = _positional_names(function) if args else ()
    cells: dict[str, Cell] = {}
    for place, value in enumerate(args[:_MOST_ARGUMENTS]):
        name = names[place] if place < len(names) else str(place + 1)
        cells[name] = cell = _cell(name, value)
        if type(cell) is tuple:
            _add_fields(cells, name, value)
    for name, value in islice(keywords.items(), _MOST_ARGUMENTS) if keywords else ():
        cells[printable(name)] = cell = _cell(name, value)
        if type(cell) is tuple:
            _add_fields(cells, printable(name), value)
    return ShownCall(label, cells)


def _add_fields(cells: dict[str, Cell], name: str, value: object) -> None:
    with contextlib.suppress(Exception):  # The user's own classes are at work.
        if fields := _fields(value):
            cells.update(islice(_field_cells(name, fields, _MOST_LEVELS), _MOST_FIELDS))


def _field_cells(path: str, fields: Mapping[str, Any], levels: int) -> Iterator[tuple[str, Cell]]:
    for name, value in fields.items():
        if levels > 1 and type(value) not in (int, float, str) and (inner := _fields(value)):
            yield from _field_cells(f"{path}.{name}", inner, levels - 1)
        else:
            yield f"{path}.{name}", _cell(name, value)


def _fields(value: Any) -> Mapping[str, Any]:
    """Those of a config object. A dict that is large, or has other keys than names, is data."""
    if isinstance(value, dict):
        is_config = len(value) <= _MOST_FIELDS and all(
            type(key) is str and len(key) <= _LONGEST_TEXT and key.isprintable() for key in value
        )
        return value if is_config else {}
    names = () if isinstance(value, File | PathLike) else _field_names(value) or ()
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


@lru_cache(maxsize=256)
def _is_secret(name: str) -> bool:
    return bool(_SECRET.search(name))


def _cell(name: str, value: Any) -> Cell:
    kind = type(value)
    if kind is int:
        if value.bit_length() < 64:
            return value  # type: ignore[no-any-return]
    elif value is None or kind is bool or (kind is float and isfinite(value)):
        return value  # type: ignore[no-any-return]
    elif kind is str and len(value) <= _LONGEST_TEXT and value.isprintable():
        return (_HIDDEN,) if _is_secret(name) else value
    elif kind.__module__ == "numpy" and getattr(value, "shape", None) == ():
        if type(item := value.item()) is not kind:
            return _cell(name, item)
    try:
        text = _field(name, value, _MOST_DEPTH)
    except Exception:  # noqa: BLE001 (the user's own classes are at work)
        text = f"<{kind.__name__}>"
    return (shortened(printable(" ".join(text.split("\n"))), _LONGEST_TEXT),)


def _field(name: object, value: object, depth: int) -> str:
    if isinstance(name, str) and isinstance(value, str | bytes) and _is_secret(name):
        return _HIDDEN
    return _described(value, depth)


def _listed(items: Iterable[str], count: int, depth: int) -> str:
    words = list(islice(items, _MOST_ITEMS if depth else 0))
    return ", ".join(words + ["..."] * (count > len(words)))


def _described(value: Any, depth: int) -> str:
    kind = type(value)
    if kind is str:
        return repr(shortened(value, _LONGEST_TEXT))
    if kind is bytes:
        return repr(value[:_LONGEST_TEXT]) + "..." * (len(value) > _LONGEST_TEXT)
    if isinstance(value, Job):
        return f'<result of "{value.name}">'
    if isinstance(value, Output):
        return repr(shown(value._file.path))
    if isinstance(value, File):
        return _described(value.path, depth)
    if isinstance(value, PathLike):
        return repr(fspath(value))
    if isinstance(value, type | FunctionType):
        return value.__name__
    if (names := _field_names(value)) is not None:
        fields = (f"{name}={_field(name, getattr(value, name), depth - 1)}" for name in names)
        return f"{kind.__name__}({_listed(fields, len(names), depth)})"
    if brackets := next((pair for base, pair in _BRACKETS.items() if isinstance(value, base)), ""):
        if isinstance(value, dict):
            items = (f"{_described(k, 0)}: {_field(k, v, depth - 1)}" for k, v in value.items())
        else:
            items = (_described(item, depth - 1) for item in value)
        return brackets[0] + _listed(items, len(value), depth) + brackets[1]
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return f"<{kind.__name__} {'x'.join(map(str, shape))}>"
    if kind not in _wordy:
        text = re.sub(r"\n\s*", " ", repr(value))
        if len(text) > _LONGEST_REPR:
            _wordy.add(kind)
        elif " at 0x" not in text:
            return text
    return f"<{kind.__name__}>"


def _field_names(value: Any) -> list[str] | None:
    """Of a dataclass, a named tuple or parsed flags: the fields that its `repr` would show."""
    kind = type(value)
    if fields := getattr(kind, "__dataclass_fields__", None):
        return [name for name, field in fields.items() if field.repr]
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return list(kind._fields)
    return list(vars(value)) if kind.__name__ in ("Namespace", "SimpleNamespace") else None
