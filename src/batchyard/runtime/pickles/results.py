"""Carries return values and exceptions from a job to the driver and to other jobs."""

import io
import pickle
import sys
from collections.abc import Callable
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, BinaryIO

from .references import PACKAGE, reduce_reference, released
from .untracked import is_user_file

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CLOUDPICKLE = "cloudpickle.cloudpickle"
_OURS = f"{PACKAGE}.".encode()
_OURS_IN_0_1 = [_OURS + package for package in (b"api.", b"core.", b"hail.")]
CLASSES, ANY_CODE = range(2)
"""How much of the user's modules a result may lead to: only classes, or functions too."""
_MARKS = [words.ljust(32).encode() for words in ("\nrefers to classes", "\nrefers to code")]
"""What follows such a result's pickle. 0.1.0 put a digest of as many bytes there."""
_CachedFunction: Any = type(cache(len))
_found: dict[tuple[str, str], Any] = {}


class Unpickler(pickle.Unpickler):
    """Loads a class that travelled by value as the one this process knows, and leaves it as it is.

    `classes` gathers those that it meets, by module and name.
    """

    def __init__(
        self, data: bytes | BinaryIO, classes: dict[tuple[str, str], type], by_name: bool
    ) -> None:
        super().__init__(io.BytesIO(data) if isinstance(data, bytes) else data)
        self._classes = classes
        self._by_name = by_name
        self._new: list[type] = []

    def find_class(self, module: str, name: str) -> Any:
        if module != _CLOUDPICKLE:
            return released(module, name) or super().find_class(module, name)
        found = _found.get((module, name))
        if found is None:
            found = _found[module, name] = super().find_class(module, name)
        # These hold no reference to the unpickler, whose memo would keep a job's values alive.
        if name in ("_make_skeleton_class", "_make_skeleton_enum"):
            return partial(_make_class, found, self._classes, self._by_name, self._new)
        if name == "_class_setstate":
            return partial(_fill_class, found, self._new)
        return found


def needs_unpickler(data: bytes) -> bool:
    """Whether a pickle may hold a class by value or one of our names, which `Unpickler` is for."""
    if b"_make_skeleton_" in data:
        return True
    return _OURS in data and any(prefix in data for prefix in _OURS_IN_0_1)


def _make_class(
    make: Callable[..., type],
    classes: dict[tuple[str, str], type],
    by_name: bool,
    new: list[type],
    *args: Any,
) -> type:
    if make.__name__ == "_make_skeleton_enum":
        module, name = args[4], args[1]
    else:
        module, name = args[3].get("__module__"), args[1]
    cls: type | None = sys.modules[_CLOUDPICKLE]._DYNAMIC_CLASS_TRACKER_BY_ID.get(args[-2])
    if cls is None and by_name and str(args[-2]).startswith(f"batchyard:{module}.{name}:"):
        # A top-level class whose attributes had other values when the result was made.
        cls = classes.get((module, name)) or getattr(sys.modules.get(module), name, None)
    if not isinstance(cls, type):
        cls = make(*args)
        new.append(cls)
    classes.setdefault((module, name), cls)
    return cls


def _fill_class(fill: Callable[..., object], new: list[type], cls: type, state: object) -> None:
    if any(cls is other for other in new):
        fill(cls, state)


def forget_classes() -> None:
    """Make the next load build its classes afresh, without what a job did to them."""
    if cloudpickle := sys.modules.get(_CLOUDPICKLE):
        cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()


def _leads_to(value: object) -> int | None:
    """What of the user's modules a part of a result needs, if anything."""
    if isinstance(value, CodeType):
        import dis

        return ANY_CODE if dis.opmap["IMPORT_NAME"] in value.co_code[::2] else None
    if not isinstance(value, (type, FunctionType, ModuleType, _CachedFunction)):
        return None
    is_module = isinstance(value, ModuleType)
    name = getattr(value, "__name__" if is_module else "__module__", None)
    namespace = getattr(sys.modules.get(str(name)), "__dict__", {})
    path = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), "")
    if name == "__main__" or not (path and is_user_file(path)):
        return None
    return CLASSES if isinstance(value, type) else ANY_CODE


class _Plain(pickle.Pickler):
    """Pickles by name, and notes what of the user's code it names."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.leads: set[int | None] = set()

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            raise pickle.PicklingError("the driver's __main__ is another module")
        self.leads.add(_leads_to(value))
        return reduce_reference(value)


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    plain = _Plain(file)
    leads = plain.leads
    try:
        plain.dump(value)
        data = file.getvalue()
    except Exception:  # noqa: BLE001 - what cloudpickle cannot take either is raised below
        from .pickling import Pickler

        class ByValue(Pickler):
            def reducer_override(self, value: object) -> Any:
                leads.add(_leads_to(value))
                return super().reducer_override(value)

        data = ByValue().dumps(value)
    found = [lead for lead in leads if lead is not None]
    return data + _MARKS[max(found)] if found else data


def code_in(result: BinaryIO) -> int | None:
    """`CLASSES` or `ANY_CODE`, if a stored result refers to the user's modules.

    >>> code_in(io.BytesIO(dump_result("." * 100)))
    """
    size = result.seek(0, io.SEEK_END)
    result.seek(max(0, size - len(_MARKS[0]) - 1))
    stop, mark = result.read(1), result.read()
    if mark in _MARKS:
        return _MARKS.index(mark)
    if stop != pickle.STOP:
        return None
    if mark.endswith(pickle.STOP):  # Either of the two may be the pickle's end.
        from pickletools import genops

        result.seek(0)
        if max(position or 0 for _, _, position in genops(result)) == size - 1:
            return None
    return ANY_CODE


def dump_result(value: object) -> bytes:
    """Pickle a job's return value, or raise a TypeError that names the part that cannot be.

    >>> load_value(dump_result({"n": 1}))
    {'n': 1}
    """
    if type(value) in SCALARS:
        return pickle.dumps(value, 5)
    try:
        return _dumps(value)
    except Exception as error:  # noqa: BLE001 - a value's own __reduce__ may raise anything
        from .pickling import culprit

        place, part = culprit(value, "result", _dumps)
        raise TypeError(
            f"the return value cannot be pickled: {place} is a {type(part).__name__} ({error}); "
            "return plain data, or write it to an output"
        ) from None


def dump_exception(error: BaseException) -> bytes | None:
    """Pickle an exception, or give None if it would not come back as it is.

    >>> load_value(dump_exception(KeyError("a")))
    KeyError('a')
    """
    try:
        data = _dumps(error)
        copy = load_value(data)
        # A message that quotes an object's address differs in any copy.
        same = str(copy) == str(error) or " at 0x" in str(error)
    except Exception:  # noqa: BLE001 - the caller falls back on the traceback's text
        return None
    return data if same and type(copy) is type(error) else None


def part_of(result: Any, keys: tuple[object, ...]) -> object:
    """What `job.value[...]` stands for.

    >>> part_of({"loss": [3, 2]}, ("loss", -1))
    2
    """
    for key in keys:
        try:
            result = result[key]
        except (LookupError, TypeError):
            raise LookupError(
                f"it takes [{key!r}] of another job's result, and that {type(result).__name__} "
                "has no such part"
            ) from None
    return result


def load_value(data: bytes) -> object:
    """The value that `dump_result` or `dump_exception` pickled.

    >>> load_value(dump_result(1))
    1
    """
    if not needs_unpickler(data):
        return pickle.loads(data)
    return Unpickler(data, {}, by_name=True).load()
