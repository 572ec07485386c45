"""Tells quickly whether all that a serialized function reached is still as it was."""

import enum
import functools
import logging
import pickle
import re
from collections.abc import Callable, Mapping
from operator import is_
from types import CellType, FunctionType
from typing import Any

from batchyard.runtime.pickles.pickling import Pickler
from batchyard.runtime.pickles.references import singleton_name
from batchyard.snapshot.objects.sizes import CODE, is_immutable, is_plain

MISSING = object()
_FIXED = (*CODE, property, classmethod, staticmethod, functools.cached_property)
_FIXED_DATA = (re.Pattern, enum.Enum, logging.Logger)


def contents(cell: CellType) -> object:
    """What the cell holds, or `MISSING`."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class _Probe(Pickler):
    """Pickles the state of small values. Code and large values count by identity."""

    def __init__(self, large: set[int]) -> None:
        super().__init__()
        self._large = large
        self.met_large = False

    def persistent_id(self, value: object) -> int | None:
        if id(value) in self._large:
            self.met_large = True
            return id(value)
        return id(value) if isinstance(value, CODE) else None


class Guards:
    """The bindings and small mutable values that went into a digest."""

    def __init__(self) -> None:
        self._bindings: dict[tuple[int, str], tuple[Mapping[str, Any], str, object]] = {}
        self._functions: list[tuple[FunctionType, object, object, object, int]] = []
        self._cells: list[tuple[CellType, object]] = []
        self._namespaces: list[tuple[Mapping[str, Any], list[object]]] = []
        self._mutable: dict[int, object] = {}
        self._answers: list[tuple[Callable[[], object], object]] = []
        self._probes: list[tuple[Callable[[Any], bytes], object, bytes]] = []

    def binding(self, namespace: Mapping[str, Any], name: str) -> None:
        """Watch which object a name stands for."""
        self._bindings[id(namespace), name] = namespace, name, namespace.get(name, MISSING)

    def namespace(self, namespace: Mapping[str, Any]) -> None:
        """Watch all the names of a class or a module."""
        self._namespaces.append((namespace, list(namespace.values())))

    def function(self, function: FunctionType) -> None:
        """Watch a function's code, defaults, cells and attributes."""
        defaults, keywords = function.__defaults__, function.__kwdefaults__
        self._functions.append(
            (function, function.__code__, defaults, keywords, len(function.__dict__))
        )
        self._cells += [(cell, contents(cell)) for cell in function.__closure__ or ()]
        for namespace in (keywords, function.__dict__):
            if namespace:
                self.namespace(namespace)

    def state(self, value: object) -> None:
        """Watch what is inside a value."""
        if value is MISSING or isinstance(value, _FIXED + _FIXED_DATA) or singleton_name(value):
            return
        self._mutable[id(value)] = value

    def parts(self, read: Callable[[], list[tuple[object, object]]]) -> None:
        """Watch which objects a value holds, and under which names, but not what is in them."""
        parts = read()  # Kept, so that their ids are not used again.

        def ids(present: list[tuple[object, object]]) -> list[tuple[object, int]]:
            return [(name, id(part)) for name, part in present]

        self.answer(lambda: ids(read()) == ids(parts), True)

    def answer(self, question: Callable[[], object], answer: object) -> None:
        """Watch what a function returns."""
        self._answers.append((question, answer))

    def seal(self, large: set[int]) -> None:
        """Note the present state of the watched values, less the `large` ones and parts."""
        for key, value in self._mutable.items():
            if key in large or is_immutable(value):
                continue
            probe = _Probe(large)
            try:
                state = probe.dumps(value)
            except Exception:  # noqa: BLE001 - such a value, a lock say, is not in the digest
                continue
            if not probe.met_large and is_plain(value):
                self._probes.append((pickle.dumps, value, pickle.dumps(value)))
            else:
                self._probes.append((functools.partial(_probe, large), value, state))

    def hold(self) -> bool:
        """Whether nothing has changed."""
        for namespace, name, value in self._bindings.values():
            if namespace.get(name, MISSING) is not value:
                return False
        for function, code, defaults, keywords, attributes in self._functions:
            if (
                function.__code__ is not code
                or function.__defaults__ is not defaults
                or function.__kwdefaults__ is not keywords
                or len(function.__dict__) != attributes
            ):
                return False
        for cell, value in self._cells:
            if contents(cell) is not value:
                return False
        for namespace, values in self._namespaces:
            if len(namespace) != len(values) or not all(map(is_, namespace.values(), values)):
                return False
        for question, answer in self._answers:
            if question() != answer:
                return False
        try:
            for probe, value, state in self._probes:
                if probe(value) != state:
                    return False
        except Exception:  # noqa: BLE001 - it has changed, and serializing it anew says how
            return False
        return True


def _probe(large: set[int], value: object) -> bytes:
    return _Probe(large).dumps(value)
