"""cloudpickle, with the few things that it gets wrong for jobs put right.

Only this module and `results` use cloudpickle's private names. A job imports it lazily.
"""

import functools
import io
import operator
import sys
import types
import typing
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from cloudpickle import cloudpickle

from .references import reduce_reference

CachedFunction: Any = type(functools.cache(len))
_DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_TYPE_ALIAS: Any = getattr(typing, "TypeAliasType", None)
_DEEPEST_CULPRIT = 20
HEAP_TYPE = 512
"""The flag of a class that has a body to send, unlike most of those written in C."""


class _Later:
    """A call that is made when the pickle is loaded."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def is_dispatcher(value: object) -> bool:
    """Whether `value` was made by `functools.singledispatch`."""
    return isinstance(value, types.FunctionType) and value.__code__ is _DISPATCHER


def is_loading(module: object) -> bool:
    """Whether the module is still being imported: a job that imported it might start the batch."""
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))


def home_of(value: Any) -> types.ModuleType | None:
    """The module from which a job can import this function or class by name, if there is one."""
    name = getattr(value, "__module__", None)
    module = sys.modules.get(name) if isinstance(name, str) else None
    if module is None or module is sys.modules.get("__main__") or is_loading(module):
        return None
    if getattr(module, "__spec__", None) is None and not hasattr(module, "__file__"):
        return None
    found: object = module
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return module if found is value else None


def name_class(cls: type, name: Callable[[type], str]) -> None:
    """Give a class that travels by value a `name` by which every process knows it again."""
    by_class = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS
    if not by_class.get(cls, "").startswith("batchyard:"):
        by_class[cls] = f"batchyard:{name(cls)}"
    cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID[by_class[cls]] = cls


def globals_sent(reduced: Any) -> dict[str, object]:
    """The globals in what `Pickler.reduce_function` gave, to be added to."""
    sent: dict[str, object] = reduced[2][1]["__globals__"]
    return sent


def reduce_main(main: types.ModuleType, names: dict[str, object]) -> Any:
    """How to make a module with `names` that stands in for the job's own `__main__`."""
    install = _Later(operator.setitem, _Later(getattr, sys, "modules"), "__main__", main)
    return types.ModuleType, ("__main__",), {**names, "__installed__": install}


_FUNCTION_TYPE = _Later(getattr, _Later(__import__, "types"), "FunctionType")
_CELL_TYPE = _Later(getattr, _Later(__import__, "types"), "CellType")


def without_cloudpickle(value: Any, reduced: Any) -> Any:
    """`reduced`, with only the standard library's calls if `value` is a function or a module.

    Most jobs then never import cloudpickle, which takes longer than hundreds of small calls.
    """
    kind = type(value)
    if kind is types.FunctionType and reduced is not NotImplemented:
        return (
            _plain_function(value, reduced) if reduced[0] is cloudpickle._make_function else reduced
        )
    if kind is types.ModuleType and cloudpickle._should_pickle_by_reference(value):
        return import_module, (value.__name__,)
    if kind is types.CellType and _is_empty(value):
        return operator.call, (_CELL_TYPE,)
    return reduced


def _is_empty(cell: types.CellType) -> bool:
    return cloudpickle._get_cell_contents(cell) is cloudpickle._empty_cell_value


def _has(function: types.FunctionType, name: str, value: object) -> bool:
    """Whether an attribute need not be set. The user's own values are never compared."""
    is_simple = type(value) is str or value is None or (type(value) is dict and not value)
    return is_simple and getattr(function, name) == value


def _plain_function(function: types.FunctionType, reduced: Any) -> Any:
    args, (attributes, slots) = reduced[1], reduced[2]
    pairs = zip(args[-1] or (), slots.pop("__closure__") or (), strict=True)
    cells = [(new, old.cell_contents) for new, old in pairs if not _is_empty(old)]
    submodules = slots.pop("_cloudpickle_submodules")
    names = slots.pop("__globals__") | {"__builtins__": _Later(getattr, function, "__builtins__")}
    bare = types.FunctionType(*args)
    slots = {name: value for name, value in slots.items() if not _has(bare, name, value)}
    steps = [
        # The values come first, where a long chain of helpers nests the pickle least deeply.
        *(attributes, *slots.values(), *(value for _, value in cells), submodules, names),
        _Later(operator.ior, args[1], names),
        *(_Later(setattr, cell, "cell_contents", value) for cell, value in cells),
        *(_Later(setattr, function, name, value) for name, value in slots.items()),
    ]
    if attributes:
        steps.append(_Later(operator.ior, _Later(vars, function), attributes))
    # Loading the state takes the steps; `is_` then drops it.
    return operator.call, (_FUNCTION_TYPE, *args), steps, None, None, operator.is_


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles by value whatever a job could not import."""

    def __init__(self, to: Any = None) -> None:
        """It writes `to` a file of the caller's, or else to its own `file`."""
        self.file = io.BytesIO()
        super().__init__(self.file if to is None else to, protocol=5)
        self._cells: dict[int, tuple[object, object]] = {}

    def dumps(self, value: object) -> bytes:
        """All that was pickled so far, ending with `value`."""
        self.dump(value)
        return self.file.getvalue()

    def reduce_function(self, function: types.FunctionType) -> Any:
        """How to rebuild a function that travels by value."""
        make, (*args, cells), *rest = self._dynamic_function_reduce(function)
        if cells:
            # cloudpickle would give each closure its own copy of a `nonlocal` variable.
            pairs = zip(function.__closure__ or (), cells, strict=True)
            cells = tuple(self._cells.setdefault(id(pair[0]), pair)[1] for pair in pairs)
        return make, (*args, cells), *rest

    def reduce_class(self, cls: type) -> Any:
        """How to rebuild a class that travels by value."""
        if cls.__module__ == "builtins" or not cls.__flags__ & HEAP_TYPE:
            return cloudpickle._class_reduce(cls)
        return cloudpickle._dynamic_class_reduce(cls)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType or kind is CachedFunction or issubclass(kind, type):
            return reduce_reference(value) if home_of(value) else self._reduce_code(value)
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is typing.ForwardRef:  # From Python 3.14 it holds all of its module's globals.
            return kind, (value.__forward_arg__,)
        # These two pickle as a name, which the job's __main__ lacks.
        if kind is typing.NewType and not home_of(value):
            return kind, (value.__name__, value.__supertype__)
        if kind is _TYPE_ALIAS and value.__module__ == "__main__":
            return kind, (value.__name__, value.__value__)
        return reduce_reference(value)

    def _reduce_code(self, value: Any) -> Any:
        if isinstance(value, type):
            return self.reduce_class(value)
        if isinstance(value, CachedFunction):
            settings = value.cache_parameters()
            decorator = _Later(functools.lru_cache, settings["maxsize"], settings["typed"])
            return operator.call, (decorator, value.__wrapped__)
        if is_dispatcher(value):
            register = _Later(getattr, value, "register")
            cases = [_Later(operator.call, register, *case) for case in value.registry.items()]
            # Loading the state registers the cases; `is_` then drops it.
            return functools.singledispatch, (value.__wrapped__,), cases, None, None, operator.is_
        return self.reduce_function(value)


def culprit(
    value: object, place: str, dumps: Callable[[object], object], leaves: tuple[type, ...] = ()
) -> tuple[str, object]:
    """The innermost part of `value` on which `dumps` fails, and an expression for it.

    >>> culprit({"a": [1, (n for n in "")]}, "x", lambda part: Pickler().dumps(part))[0]
    "x['a'][1]"
    """
    seen = {id(value)}
    for _ in range(_DEEPEST_CULPRIT):
        for inner_place, part in () if isinstance(value, leaves) else _parts(value, place):
            if id(part) in seen:
                continue
            try:
                dumps(part)
            except Exception:  # noqa: BLE001 - a value's own __reduce__ may raise anything
                place, value = inner_place, part
                seen.add(id(part))
                break
        else:
            break
    return place, value


def _parts(value: Any, place: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        yield from ((f"{place}[{key!r:.40}]", item) for key, item in value.items())
        yield from ((f"a key of {place}", key) for key in value)
    elif isinstance(value, list | tuple):
        yield from ((f"{place}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, set | frozenset):
        yield from ((f"an item of {place}", item) for item in value)
    elif isinstance(value, types.FunctionType):
        state = cloudpickle._function_getstate(value)[1]
        yield from state["__globals__"].items()
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield name, cloudpickle._get_cell_contents(cell)
        for default in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()):
            yield f"a default of {value.__name__}", default
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), (place, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((f"{place}.{n}", getattr(value, n)) for n in ("func", "args", "keywords"))
    else:
        for name, item in getattr(value, "__dict__", {}).items():
            if name != "_abc_impl":
                yield f"{place}.{name}", item
        if not isinstance(value, type):
            yield type(value).__name__, type(value)
