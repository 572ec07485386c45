"""Opens frozen Python calls, one after another in a warm interpreter.

A *parcel* is the blob of a function, a class or a large value: a pickle of `(FORMAT, Python's
version, sys.path, key of a source snapshot, key of scripts' lines, constants, keys of inner
parcels, payload)`. A call's arguments are a pickle of `(args, params, bound)`; or, where they name
parcels or other jobs' results, `LINKED` and a pickle of `(keys of parcels, payload)`.
"""

import pickle
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from .results import (
    Unpickler,
    dump_exception,
    dump_result,
    forget_classes,
    load_value,
    needs_unpickler,
)
from .sources import Importer, Snapshot, show_lines

__all__ = ["Thawer", "dump_exception", "dump_result", "load_value"]

FORMAT = 1
LINKED = b"+"
_BYTES_KEPT = 64 << 20
_PARCELS_KEPT = 256


class _Parcel:
    def __init__(self, data: bytes) -> None:
        version, *fields = pickle.loads(data)
        if version != FORMAT:
            raise RuntimeError(
                f"this call is stored in format {version}, and this batchyard reads {FORMAT}; "
                "use the same version of batchyard on both sides"
            )
        self.python: tuple[int, int] | None = fields[0]
        self.path: list[str] = fields[1]
        self.sources: str | None = fields[2]
        self.listing: str | None = fields[3]
        self.constants: bytes | None = fields[4]
        self.inner: tuple[str, ...] = fields[5]
        self.payload: bytes = fields[6]
        self.is_simple = not self.inner and not needs_unpickler(self.payload)
        if self.python not in (None, sys.version_info[:2]):
            raise RuntimeError(
                "the function was compiled by Python {}.{}, and the job has {}.{}; ".format(
                    *fields[0], *sys.version_info
                )
                + "use the same version on both sides, or move the function to a module"
            )


class _Links:
    """Resolves the references in one call's pickles: each value is loaded once for the call."""

    def __init__(self, parcels: dict[str, _Parcel], results: list[bytes | None]) -> None:
        self._parcels = parcels
        self._results = results
        self._values: dict[object, object] = {}
        self.classes: dict[tuple[str, str], type] = {}

    def reader(self, data: bytes) -> Unpickler:
        reader = Unpickler(data, self.classes, by_name=False)
        reader.persistent_load = self.load  # type: ignore[method-assign]
        return reader

    def load(self, link: int | tuple[str, int]) -> Any:
        if link not in self._values:
            if isinstance(link, tuple):
                parcel = self._parcels[link[0]]
                payload = parcel.payload
                value = pickle.loads(payload) if parcel.is_simple else self.reader(payload).load()
            elif (data := self._results[link]) is None:
                value = None
            else:
                value = Unpickler(data, self.classes, by_name=True).load()
            self._values[link] = value
        return self._values[link]


class Thawer:
    """Turns stored calls back into functions and arguments. Make one for each interpreter."""

    def __init__(
        self, read_blob: Callable[[str], bytes], root: str, first: Sequence[str] = ()
    ) -> None:
        """Modules are looked for in the folders `first` before those of the driver."""
        self._read_blob = read_blob
        self._first = first
        self._importer = Importer(root)
        self._parcels: dict[str, _Parcel] = {}
        self._snapshots: dict[tuple[str, ...], Snapshot] = {}
        self._own_path = list(sys.path)
        self._path: list[str] | None = None
        self._full_path: list[str] = []
        self._listings: list[str] = []
        self._had_classes = False
        self._main = sys.modules["__main__"]
        sys.meta_path.insert(0, self._importer)

    def open(
        self, function_key: str, arguments: bytes, results: list[bytes | None]
    ) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        """A fresh copy of a call. `results` has each need's return value, or None if it failed."""
        linked = arguments.startswith(LINKED)
        keys: tuple[str, ...] = ()
        if linked:
            keys, arguments = pickle.loads(memoryview(arguments)[1:])
        parcels = self._gather((function_key, *keys))
        self._prepare(parcels, parcels[function_key].path)
        if self._had_classes:
            forget_classes()
        links = _Links(parcels, results)
        try:
            function = links.load((function_key, 0))
            for parcel in parcels.values():
                if parcel.constants:
                    _set_constants(parcel.constants)
            if linked:
                reader = links.reader(arguments)
                args, params, bound = reader.load()
                if None in results:
                    _leave_out(reader.load(), results)
            else:
                args, params, bound = pickle.loads(arguments)
        finally:
            self._had_classes = bool(links.classes)
        if bound:
            _bind(function, bound)
        return function, args, params

    def strays(self) -> dict[str, str]:
        """The user files that the last call imported from disk, with the SHA-256 of each."""
        return self._importer.take_strays()

    def _gather(self, keys: tuple[str, ...]) -> dict[str, _Parcel]:
        parcels: dict[str, _Parcel] = {}
        waiting = list(keys)
        missed = False
        for key in waiting:
            if key not in parcels:
                parcel = self._parcels.get(key)
                if parcel is None:
                    parcel = self._parcels[key] = _Parcel(self._read_blob(key))
                    missed = True
                parcels[key] = parcel
                waiting += parcel.inner
        if missed and (
            len(self._parcels) > _PARCELS_KEPT
            or sum(len(parcel.payload) for parcel in self._parcels.values()) > _BYTES_KEPT
        ):
            self._parcels = dict(parcels)
            self._snapshots.clear()
        return parcels

    def _prepare(self, parcels: dict[str, _Parcel], path: list[str]) -> None:
        """Make `import` give the user's modules as the driver had them."""
        if path != self._path:
            self._path = path
            self._full_path = list(dict.fromkeys([*self._first, *path, *self._own_path]))
        sys.path[:] = self._full_path
        sys.modules["__main__"] = self._main
        keys = tuple([parcel.sources for parcel in parcels.values() if parcel.sources])
        snapshot = self._snapshots.get(keys)
        if snapshot is None:
            snapshot = {}
            for key in keys:
                snapshot.update(pickle.loads(self._read_blob(key)))
            self._snapshots[keys] = snapshot
        self._importer.switch(keys, snapshot)
        listings = [parcel.listing for parcel in parcels.values() if parcel.listing]
        if listings and listings != self._listings:
            self._listings = listings
            for key in listings:
                for file, lines in pickle.loads(self._read_blob(key)).items():
                    show_lines(file, lines)


def _set_constants(data: bytes) -> None:
    for module, constants in pickle.loads(data).items():
        namespace = vars(sys.modules.get(module) or import_module(module))
        for name, value in constants.items():
            _set_constant(namespace, name, value)


def _set_constant(namespace: dict[str, Any], name: str, value: Any) -> None:
    """Give a module's constant the value that was fingerprinted, in place where it has aliases."""
    present: Any = namespace.get(name)
    if type(present) is not type(value):
        namespace[name] = value
    elif isinstance(value, list):
        present[:] = value
    elif isinstance(value, dict | set):
        present.clear()
        present.update(value)
    elif repr(present) != repr(value):
        namespace[name] = value


def _leave_out(
    holders: list[tuple[Any, list[tuple[Any, int]]]], results: list[bytes | None]
) -> None:
    for container, places in holders:
        for place, need in reversed(places):
            if results[need] is None:
                del container[place]


def _bind(function: Any, bound: dict[int, object]) -> None:
    """Fill in the scalars of a closure: cells count up from 0, and defaults down from -1."""
    defaults = list(function.__defaults__ or ())
    for place, value in bound.items():
        if place < 0:
            defaults[place] = value
        else:
            function.__closure__[place].cell_contents = value
    function.__defaults__ = tuple(defaults) or None
