"""Canonical digests of values: alike in every process, whatever the addresses and hash seed."""

import enum
import functools
import hashlib
import marshal
import os
import struct
from collections.abc import Callable, Iterable
from pathlib import PurePath
from types import MethodType, ModuleType
from typing import Any, ForwardRef, TypeVar

from batchyard.runtime.pickles.pickling import Pickler, home_of
from batchyard.runtime.pickles.references import module_label, singleton_name
from batchyard.runtime.pickles.results import SCALARS
from batchyard.snapshot.objects.libraries import ArrayBytes, reduce_for_hashing, reduce_value
from batchyard.snapshot.objects.sizes import CODE, LARGE

_LONGEST_TOKEN = 64
_FEW = 64
_MOST_TEXTS = 1000
_BEHIND_A_NAME = ("__wrapped__", "__supertype__", "__value__")
MARSHAL_VERSION = 2
"""The last that writes the same bytes however strings are interned and objects shared."""


def token(*fields: Any) -> bytes:
    """A digest of scalars and of other tokens, in tuples and lists."""
    return b"#" + hashlib.sha256(marshal.dumps(fields, MARSHAL_VERSION)).digest()[:16]


def _token_of_bytes(size: int, chunks: Iterable[bytes]) -> bytes:
    """The token of marshalled bytes, without the two copies that marshal would make.

    >>> _token_of_bytes(3, [b"a", b"bc"]) == token(marshal.dumps(b"abc", MARSHAL_VERSION))
    True
    """
    digest = hashlib.sha256(
        struct.pack("<cIcIcI", b"(", 1, b"s", (size + 5) % 2**32, b"s", size % 2**32)
    )
    for chunk in chunks:
        digest.update(chunk)
    return b"#" + digest.digest()[:16]


def named(value: Any) -> bytes:
    """The token of a class or function that counts by its name alone."""
    return token("named", str(module_label(value)), value.__qualname__)


def root_mark(root: str) -> bytes:
    """What shows in marshalled values that they may hold a path in the project."""
    return root.encode(errors="surrogatepass") if root != os.sep else b"\0no project\0"


class Hasher:
    """Turns values into tokens. `special` speaks first, for all but scalars.

    >>> Hasher("/p").value({"b", "a"}) == Hasher("/q").value({"a", "b"})
    True
    """

    def __init__(self, root: str, special: Callable[[Any], bytes | None] = lambda _: None) -> None:
        self._root = root
        self._mark = root_mark(root)
        self._special = special
        self._open: dict[int, int] = {}
        # Each value is kept, so that its id is not used again.
        self._done: dict[int, tuple[object, bytes]] = {}
        self.failure: str | None = None
        """Why some value had no canonical form, and counted by its type alone."""
        self.gave_up = False
        """Whether some value was left out whole."""
        self.texts: list[str] = []
        """The texts that it met, unless in a long list. One may be the dotted name of some code."""

    def known(self, value: object) -> bytes | None:
        """The token of a scalar, or of a value that was hashed already."""
        if id(value) in self._done:
            return self._done[id(value)][1]
        return self.value(value) if type(value) in SCALARS else None

    def value(self, value: Any) -> bytes:
        """The token of `value`."""
        kind = type(value)
        if kind in SCALARS and (kind not in (str, bytes) or len(value) <= _LONGEST_TOKEN):
            return self._scalar(value)
        key = id(value)
        if key in self._done:
            return self._done[key][1]
        if key in self._open:
            return token("cycle", len(self._open) - self._open[key])
        self._open[key] = len(self._open)
        try:
            result = self._special(value) or self._compound(value)
        except RecursionError:
            if len(self._open) > 1:
                raise
            self.gave_up = True
            self.failure = f"a {kind.__name__} is nested too deeply to be hashed"
            result = token("too deep")
        finally:
            del self._open[key]
        self._done[key] = value, result
        return result

    def _scalar(self, value: Any) -> bytes:
        if type(value) is str:
            self.texts.append(value)
            if self._in_project(value):
                return token("in project", value[len(self._root) :])
        return marshal.dumps(value, MARSHAL_VERSION)

    def _in_project(self, text: str) -> bool:
        return text.startswith(self._root) and text[len(self._root) :][:1] in ("", os.sep)

    def _items(self, items: Iterable[Any]) -> bytes:
        items = list(items)
        # A large text among a few arguments may be shared, and then has its digest already.
        may_share = len(items) <= _FEW and any(
            type(item) in (str, bytes) and len(item) > LARGE for item in items
        )
        if SCALARS.issuperset(map(type, items)) and not may_share:
            if len(items) <= _MOST_TEXTS:
                self.texts += [item for item in items if type(item) is str]
            data = marshal.dumps(items, MARSHAL_VERSION)
            if self._mark not in data:
                return token("scalars", data)
            # The project's name may also be part of some other text.
            if not any(type(item) is str and self._in_project(item) for item in items):
                return token("scalars", data)
        return token([self.value(item) for item in items])

    def _compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind is bytes or kind is ArrayBytes:
            return _token_of_bytes(len(value), [value] if kind is bytes else value)
        if kind in SCALARS:
            return token(self._scalar(value))
        if kind is list or kind is tuple:
            return token(kind.__name__, self._items(value))
        if kind is dict:
            return token("dict", self._items(value), self._items(value.values()))
        if kind is set or kind is frozenset:
            return token(kind.__name__, sorted(map(self.value, value)))
        if issubclass(kind, CODE):
            return token("code", module_label(value), value.__name__)
        if name := singleton_name(value):
            return token("singleton", name)
        if issubclass(kind, PurePath):
            return token("path", self.value(kind), self._scalar(str(value)))
        return token("object", self._items(self._fields(value)))

    def _fields(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if issubclass(kind, set | frozenset):
            return kind, set(value), getattr(value, "__dict__", None)
        if issubclass(kind, enum.Enum):
            own = {name: item for name, item in vars(value).items() if name[0] != "_"}
            return kind, value._name_, value._value_, own
        if issubclass(kind, property):
            return kind, value.fget, value.fset, value.fdel
        if kind is functools.cached_property:
            return kind, value.func
        if kind is MethodType:
            return "method", value.__func__, value.__self__
        if kind is ForwardRef:
            return kind, value.__forward_arg__
        if kind is TypeVar:
            return kind, value.__name__, value.__bound__, value.__constraints__
        try:
            if (reduced := reduce_value(value)) is NotImplemented:
                reducer = Pickler.dispatch_table.get(kind)
                reduced = reducer(value) if reducer else reduce_for_hashing(value)
            if isinstance(reduced, str):
                inner = (getattr(value, name, None) for name in _BEHIND_A_NAME)
                return "global", reduced, kind, *inner
            return *reduced[:3], *(items and list(items) for items in reduced[3:5])
        except RecursionError:
            raise
        except Exception as error:  # noqa: BLE001 - a value's own __reduce__ may raise anything
            self.failure = f"a {kind.__name__} cannot be hashed ({error})"
            return "opaque", kind


def digest_of_data(value: object, root: str) -> str:
    """Empty if it has no canonical form, or holds code that travels by value and not by name.

    >>> digest_of_data([lambda: 0], "/p")
    ''
    """

    def note_code(part: Any) -> None:
        if isinstance(part, CODE):
            home = None if isinstance(part, ModuleType) else home_of(part)
            if home is None or home.__name__ == "__main__":
                hasher.failure = "it holds code"

    hasher = Hasher(root, note_code)
    found = token(hasher.value(value)).hex()
    return "" if hasher.failure else found
