"""Picks out the values that are large enough to be stored once and shared."""

import gc
import sys
from collections.abc import Collection, Container
from pathlib import PosixPath, PurePosixPath
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from batchyard.runtime.pickles.pickling import CachedFunction
from batchyard.runtime.pickles.results import SCALARS
from batchyard.snapshot.objects.libraries import size_of

LARGE = 64 * 1024
CODE = (type, FunctionType, CachedFunction, ModuleType)
NUMBERS = SCALARS - {str, bytes}
_ITEM = 8
_DEEPEST = 40
_SEQUENCES = (list, tuple, set, frozenset)


def is_plain(value: Any, holders: tuple[int, ...] = ()) -> bool:
    """Whether `value` is made of scalars, paths and built-in containers alone.

    >>> is_plain({"a": [1, 2]}), is_plain([len])
    (True, False)
    """
    kind = type(value)
    if kind in SCALARS or kind is PosixPath or kind is PurePosixPath:
        return True
    if len(holders) > _DEEPEST or id(value) in holders or not (kind is dict or kind in _SEQUENCES):
        return False
    items = [*value, *value.values()] if kind is dict else value
    return SCALARS.issuperset(map(type, items)) or all(
        is_plain(v, (*holders, id(value))) for v in items
    )


def plain_weight(container: Any, depth: int = 0) -> int:
    """The rough size of nested lists, tuples and dicts of scalars and paths; else over `LARGE`.

    >>> plain_weight([1, ("ab",)]) < LARGE < plain_weight([{1}])
    True
    """
    weight = len(container) * _ITEM
    if weight > LARGE or depth > _DEEPEST:
        return LARGE + 1
    for item in (*container, *container.values()) if type(container) is dict else container:
        kind = type(item)
        if kind in NUMBERS or kind is PosixPath:
            continue
        if kind is str or kind is bytes:
            weight += len(item)
        elif kind is list or kind is tuple or kind is dict:
            weight += plain_weight(item, depth + 1)
        else:
            return LARGE + 1
        if weight > LARGE:
            break
    return weight


def is_immutable(value: Any) -> bool:
    """Whether `value` is surely the same for as long as it lives.

    >>> is_immutable((1, "a")), is_immutable((1, []))
    (True, False)
    """
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_immutable, value))
    return kind in SCALARS or kind is PosixPath or kind is PurePosixPath


class Scale:
    """Weighs values. A large part weighs nothing in its holder, so the part is what is shared."""

    def __init__(self, known: Container[int], handles: tuple[type, ...]) -> None:
        self._known = known
        self._weightless = (*CODE, CodeType, FrameType, *handles)
        self._seen: dict[int, object] = {}
        self.large: set[int] = set()
        """The ids of the large values met so far."""

    def weigh(self, value: Any, depth: int = 0) -> int:
        """Roughly the bytes that `value` adds to a pickle; it notes the large values in it."""
        kind = type(value)
        if kind is str or kind is bytes:
            if len(value) <= LARGE:
                return len(value) + _ITEM
        elif kind in SCALARS or issubclass(kind, self._weightless):
            return _ITEM
        if id(value) in self._seen or depth > _DEEPEST:
            return _ITEM
        self._seen[id(value)] = value
        weight = LARGE + 1 if id(value) in self._known else self._weigh_anew(value, depth)
        if weight <= LARGE:
            return weight
        self.large.add(id(value))
        return _ITEM

    def large_in(self, value: object) -> list[object]:
        """`value` if it is large, or else its large parts."""
        self.weigh(value)
        scale = Scale(self.large, self._weightless)
        scale.weigh(value)
        return [scale._seen[key] for key in scale.large]

    def _weigh_anew(self, value: Any, depth: int) -> int:
        kind: Any = type(value)
        parts: Collection[object]
        if isinstance(value, str | bytes) and len(value) > LARGE:
            return LARGE + 1
        if isinstance(value, (dict, *_SEQUENCES)):
            if len(value) * _ITEM > LARGE:
                return LARGE + 1
            parts = [*value, *value.values()] if isinstance(value, dict) else value
        elif kind.__module__ == "logging":
            return _ITEM  # A logger leads to all the others, and is pickled as its name.
        elif (size := size_of(value)) is not None:
            return size + _ITEM
        elif kind.__sizeof__ is not object.__sizeof__ and sys.getsizeof(value, 0) > LARGE:
            return LARGE + 1
        else:
            # An instance is shared whole or not at all, never just its attribute dict.
            own = getattr(value, "__dict__", None)
            parts = [part for part in gc.get_referents(value) if part is not own]
            if type(own) is dict:
                parts += own.values()
        return _ITEM + sum([self.weigh(part, depth + 1) for part in parts])
