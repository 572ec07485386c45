"""Gives a job's modules and libraries the state that they had in the script."""

import copyreg
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from .results import SCALARS
from .sources import is_relocated
from .untracked import is_user_file

Step = str | tuple[Any]
"""An attribute's name, or a key or index in a tuple of one."""
Place = tuple[str, tuple[Step, ...]]
"""A module's name, and the steps from it to a value."""
Undo = Callable[[], object]
KEYS = "<keys>"
"""As a last step: the keys or indices that the script's dict or list still has."""
_ABSENT = object()


def place_name(place: Place) -> str:
    """
    >>> place_name(("helpers", ("CFG", ("lr",))))
    "helpers.CFG['lr']"
    """
    module, steps = place
    return module + "".join(f".{s}" if isinstance(s, str) else f"[{s[0]!r:.40}]" for s in steps)


def fields_of(value: Any) -> dict[str, Any] | None:
    """The attributes of a namespace or of an instance of the user's class, if they are its state."""
    kind: Any = type(value)
    if kind is not SimpleNamespace and (kind.__module__, kind.__name__) != (
        "argparse",
        "Namespace",
    ):
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        is_users = kind.__module__ == "__main__" or (file and is_user_file(file))
        if kind.__new__ is not object.__new__ or not is_users:
            return None
    slots = copyreg._slotnames(kind)  # type: ignore[attr-defined]
    fields = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return fields | getattr(value, "__dict__", {})


class Merger:
    """Makes the values that a job's imports made equal to those that the script had.

    Containers and the user's objects change in place, since other code may hold them, and what is
    equal already is left alone. Two values end as one object just if they were one in the script.
    """

    def __init__(self, undo: list[Undo]) -> None:
        self._undo = undo
        self._merged: dict[int, tuple[object, object]] = {}
        self._taken: set[int] = set()

    def own(self, sent: object) -> object:
        """The job's object that stands for one that was sent."""
        return self._merged.get(id(sent), (sent, sent))[1]

    def apply(self, place: Place, sent: object) -> None:
        """Merge `sent` into what is at `place`, and note how to take back a new binding."""
        holder: Any = sys.modules[place[0]]
        *way, last = place[1]
        try:
            for step in way:
                holder = getattr(holder, step) if isinstance(step, str) else holder[step[0]]
            if last == KEYS:
                self._keep_only(holder, sent)
                return
            present = _get(holder, last)
            if (value := self._merge(present, sent)) is not present:
                _put(holder, last, value)
                self._undo.append(partial(_put, holder, last, present))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise RuntimeError(
                f"the script's value of {place_name(place)} cannot be set in the job ({error}); "
                "pass it as an argument, or set it inside the function"
            ) from None

    def _keep_only(self, holder: Any, keys: Any) -> None:
        if isinstance(holder, list):
            self._undo.append(partial(holder.extend, holder[len(keys) :]))
            del holder[len(keys) :]
        else:
            for key in holder.keys() - keys:
                self._undo.append(partial(holder.__setitem__, key, holder.pop(key)))

    def _merge(self, present: Any, sent: Any) -> Any:
        kind = type(sent)
        if is_relocated(present, sent):
            return present
        if kind in SCALARS:
            is_same = (
                type(present) is kind and present == sent and (sent or str(present) == str(sent))
            )
            return present if is_same else sent
        if id(sent) in self._merged:
            return self.own(sent)
        if present is sent or type(present) is not kind or id(present) in self._taken:
            self._merged[id(sent)] = sent, sent
            return sent
        if kind is tuple:
            items = self._merge_items(present, sent)
            return present if [*map(id, items)] == [*map(id, present)] else tuple(items)
        fields = fields_of(sent)
        in_place = kind in (list, dict, set) or fields is not None
        result = present if in_place or _is_equal(present, sent) else sent
        self._merged[id(sent)] = sent, result
        self._taken.add(id(result))
        if kind is list:
            present[:] = self._merge_items(present, sent)
        elif kind is dict:
            keys = self._merge_keys(list(present), list(sent))
            merged = {
                key: self._merge(present.get(key), item)
                for key, item in zip(keys, sent.values(), strict=True)
            }
            present.clear()
            present.update(merged)
        elif kind is set and not _is_equal(present, sent):
            present.clear()
            present.update(map(self.own, sent))
        elif fields is not None:
            old = fields_of(present) or {}
            # A class that picks what to pickle may have left a field out.
            for name in old.keys() - fields.keys() if _pickles_all(kind) else ():
                _put(present, name, _ABSENT)
            for name, item in fields.items():
                _put(present, name, self._merge(old.get(name), item))
        return result

    def _merge_keys(self, present: list[Any], sent: list[Any]) -> list[object]:
        """A key that is equal only to itself can be found by its place alone."""
        return [
            self._merge(present[index], key)
            if index < len(present) and _is_only_itself(type(key))
            else key
            for index, key in enumerate(sent)
        ]

    def _merge_items(self, present: Any, sent: Any) -> list[object]:
        return [*map(self._merge, present, sent), *map(self.own, sent[len(present) :])]


def _is_only_itself(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__ and kind.__hash__ is object.__hash__


def _pickles_all(kind: Any) -> bool:
    return kind.__getstate__ is object.__getstate__


def _is_equal(present: Any, sent: Any) -> bool:
    """Whether they pickle alike. `sent` has been through a pickle, so `present` goes too."""
    try:
        if isinstance(sent, set | frozenset):
            copies = pickle.loads(pickle.dumps(list(present)))
            return sorted(map(pickle.dumps, copies)) == sorted(map(pickle.dumps, sent))
        return pickle.dumps(pickle.loads(pickle.dumps(present))) == pickle.dumps(sent)
    except Exception:  # noqa: BLE001 - a value's own __reduce__ may raise anything
        return False


def _get(holder: Any, step: Step) -> object:
    if not isinstance(step, str):
        return holder.get(step[0], _ABSENT) if isinstance(holder, dict) else holder[step[0]]
    if isinstance(holder, type):
        return vars(holder).get(step, _ABSENT)
    try:
        return object.__getattribute__(holder, step)
    except (AttributeError, ValueError):
        return _ABSENT


def _put(holder: Any, step: Step, value: object) -> None:
    """This goes round `__setattr__`, which a frozen class refuses."""
    base: Any = type if isinstance(holder, type) else object
    if isinstance(step, str) and value is _ABSENT:
        with suppress(AttributeError):
            base.__delattr__(holder, step)
    elif isinstance(step, str):
        base.__setattr__(holder, step, value)
    elif value is _ABSENT:
        holder.pop(step[0], None)
    else:
        holder[step[0]] = value


def _set_logging(logging: Any, settings: dict[str, Any]) -> dict[str, Any]:
    # The handler of last resort writes to the job's stderr, and leaves `basicConfig` working.
    handler = logging.lastResort or logging.NullHandler()
    before = {
        "levels": {name: logging.getLogger(name).level for name in settings["levels"]},
        "disable": logging.root.manager.disable,
        "handler": (handler.level, None),
    }
    if before == settings and not handler.formatter:
        return before  # Each of the calls below would empty the cache of every logger.
    for name, level in settings["levels"].items():
        logging.getLogger(name).setLevel(level)
    logging.disable(settings["disable"])
    level, style = settings["handler"]
    handler.setLevel(level)
    handler.setFormatter(style and logging.Formatter(*style, validate=False))
    return before


def _set_numpy(numpy: Any, settings: dict[str, Any]) -> Any:
    return numpy.seterr(**settings)


def _set_pandas(pandas: Any, settings: dict[str, Any]) -> dict[str, Any]:
    before = {name: pandas.get_option(name) for name in settings}
    for name, value in settings.items():
        pandas.set_option(name, value)
    return before


def _set_sklearn(sklearn: Any, settings: dict[str, Any]) -> Any:
    before = sklearn.get_config()
    sklearn.set_config(**settings)
    return before


def _set_decimal(decimal: Any, settings: dict[str, Any]) -> dict[str, Any]:
    context = decimal.getcontext()
    before = {name: getattr(context, name) for name in settings}
    for name, value in settings.items():
        setattr(context, name, value)
    return before


def _set_mpmath(mpmath: Any, settings: dict[str, Any]) -> dict[str, Any]:
    before, mpmath.mp.prec = {"prec": mpmath.mp.prec}, settings["prec"]
    return before


class _ByName(type):
    """Its classes stand for a category of warnings, whose library the job may never import."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(f"{c.__module__}.{c.__qualname__}" == cls.__name__ for c in other.__mro__)


def _set_warnings(warnings: Any, settings: dict[str, Any]) -> dict[str, Any]:
    before = list(warnings.filters)
    first = [
        (action, message, _ByName(category, (Warning,), {}), module, line)
        for action, message, category, module, line in settings.get("first", ())
    ]
    warnings.resetwarnings()  # So that it forgets which warnings it has shown.
    warnings.filters += first + settings.get("rest", before)
    return {"rest": before}


_SETTERS: dict[str, Callable[[Any, dict[str, Any]], Any]] = {
    "decimal": _set_decimal,
    "logging": _set_logging,
    "mpmath": _set_mpmath,
    "numpy": _set_numpy,
    "pandas": _set_pandas,
    "sklearn": _set_sklearn,
    "warnings": _set_warnings,
}
"""Each takes a library and its settings, and returns the settings that it replaced."""


def configure(library: str, settings: dict[str, Any], undo: list[Undo]) -> None:
    """Give an imported library the script's settings, and note how to take them back."""
    setter = partial(_SETTERS[library], sys.modules[library])
    undo.append(partial(setter, setter(settings)))
