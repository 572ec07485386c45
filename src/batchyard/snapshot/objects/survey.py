"""Looks through small values for what their digests do not show."""

import logging
from collections.abc import Container, Iterator
from pathlib import PurePath
from types import MethodType
from typing import Any

from batchyard.core.fingerprint import FIELD
from batchyard.runtime.pickles.references import singleton_name
from batchyard.runtime.pickles.settings import fields_of
from batchyard.snapshot.objects.sizes import CODE, NUMBERS
from batchyard.snapshot.objects.values import Hasher

_MOST_FIELDS = 100
_LONGEST_LIST = 20


class Survey:
    """The mutable objects, texts and paths in some values. It does not look into `skipped` ones."""

    __slots__ = (
        "_handles",
        "_known",
        "_skipped",
        "meets_known",
        "objects",
        "paths",
        "repeats",
        "texts",
    )

    def __init__(
        self, skipped: Container[int], handles: tuple[type, ...], known: dict[int, int]
    ) -> None:
        """`known` numbers the objects that the function holds, by their ids."""
        self._skipped = skipped
        self._handles = handles
        self._known = known
        self.objects: dict[int, tuple[int, object]] = {}
        self.repeats: list[tuple[int, int]] = []
        """For each object that was met again: how many came before that, and its number."""
        self.meets_known = False
        self.texts: list[str] = []
        self.paths: list[PurePath] = []

    def walk(self, *waiting: Any) -> None:
        """Add these values."""
        stack = list(waiting)
        while stack:
            value = stack.pop()
            kind = type(value)
            if kind in NUMBERS or kind is bytes or id(value) in self._skipped:
                continue
            if kind is str:
                self.texts.append(value)
            elif kind is tuple:
                stack += value
            elif isinstance(value, PurePath):
                self.paths.append(value)
            elif kind is MethodType and not singleton_name(value):
                stack.append(value.__self__)
            elif id(value) in self._known:
                self.meets_known = True
                self.repeats.append((len(self.objects), -1 - self._known[id(value)]))
            elif id(value) in self.objects:
                self.repeats.append((len(self.objects), self.objects[id(value)][0]))
            elif kind is list or kind is dict:
                self.objects[id(value)] = len(self.objects), value
                stack += value.values() if kind is dict else value
            elif self._has_identity(value):
                self.objects[id(value)] = len(self.objects), value
                stack += (fields_of(value) or {}).values()

    def _has_identity(self, value: Any) -> bool:
        if isinstance(value, (*CODE, *self._handles, logging.Logger)) or singleton_name(value):
            return False
        kind: Any = type(value)
        return kind.__hash__ in (None, object.__hash__)


def _fields(value: Any) -> Iterator[tuple[str, object]]:
    if type(value).__module__.startswith("omegaconf."):
        value = getattr(value, "_content", None)
        if isinstance(value, dict):
            yield from ((f".{key}", item) for key, item in value.items())
            return
    if isinstance(value, dict):
        yield from (
            (f"[{key!r:.40}]", item) for key, item in value.items() if type(key) in (str, int)
        )
    elif hasattr(type(value), "_fields") and isinstance(value, tuple):
        yield from ((f".{name}", item) for name, item in zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    elif isinstance(value, list | tuple):
        if len(value) <= _LONGEST_LIST:
            yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif not isinstance(value, CODE):
        fields = fields_of(value) or getattr(value, "__dict__", {})
        yield from ((f".{name}", item) for name, item in fields.items() if name[:1] != "_")


def field_tokens(hasher: Hasher, name: str, value: object) -> dict[str, bytes]:
    """The tokens of the fields of a value that was hashed, outermost first, to say which changed."""
    tokens: dict[str, bytes] = {}
    waiting = [(name + FIELD, value)]
    for way, holder in waiting:
        for step, item in _fields(holder):
            if len(tokens) >= _MOST_FIELDS or (found := hasher.known(item)) is None:
                break
            tokens[way + step] = found
            waiting.append((way + step, item))
    return tokens
