"""Packs a function, a class or a large value into a blob, with the user modules that it needs."""

import hashlib
import linecache
import marshal
import os
import pickle
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from batchyard.core.call import Blob
from batchyard.runtime.pickling import Pickler, globals_sent, name_class, reduce_main
from batchyard.runtime.sources import is_user_file
from batchyard.runtime.thaw import FORMAT
from batchyard.snapshot.guards import Guards
from batchyard.snapshot.libraries import reduce_value
from batchyard.snapshot.modules import Module
from batchyard.snapshot.reach import Library, Reach
from batchyard.snapshot.sizes import CODE, Scale, is_immutable
from batchyard.snapshot.values import MARSHAL_VERSION, token

_NOTEBOOK_NAME = re.compile(r"__.*__|_+|_i+|_i?\d+|_[iod]h|In|Out|get_ipython|exit|quit|open")
_KEPT_WITHOUT_HASHING = 16


class HandleMet(Exception):
    """A job, an output or a batch stands where it cannot be replaced by a value."""


@dataclass
class Parcel:
    """A value as it was at one moment."""

    blob: Blob
    shared: tuple[Blob, ...]
    """The blobs that `blob` refers to."""
    digest: str
    parts: dict[str, str]
    unstable: str | None
    guards: Guards
    reusable: bool
    """False if it has large parts that may change unnoticed."""


@dataclass
class _Shared:
    value: object
    place: str
    parcel: Parcel
    link: tuple[str, int]
    """Its key, and a number that keeps two equal values from becoming one object in the job."""
    immutable: bool


def _blob(data: bytes) -> Blob:
    return Blob(hashlib.sha256(data).hexdigest(), data)


def _constants(by_module: dict[str, dict[str, object]]) -> bytes | None:
    if not by_module:
        return None
    # In the order of this process's imports, which is that of any registry they fill.
    names = [name for name in list(sys.modules) if name in by_module]
    return pickle.dumps({name: dict(sorted(by_module[name].items())) for name in names}, 5)


class ValueWriter(Pickler):
    """Pickles the values that the script gives to jobs."""

    def reducer_override(self, value: Any) -> Any:
        reduced = reduce_value(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


class _Writer(ValueWriter):
    """Pickles code by value, with all the globals that it may use."""

    def __init__(self, packer: "Packer", *, every_global: bool = True) -> None:
        super().__init__()
        self._packer = packer
        self._every_global = every_global
        self.code: list[object] = []
        self.files: set[str] = set()
        """Where the functions that it pickled by value were written."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self._packer.handles):
            raise HandleMet
        if isinstance(value, CodeType):
            # cloudpickle would drop the file's name, which tracebacks need.
            self.files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value, MARSHAL_VERSION),)
        if isinstance(value, CODE):
            self.code.append(value)
        if value is sys.modules["__main__"] and self._every_global:
            names = self._packer.portable(vars(value))
            return reduce_main(value, {name: vars(value)[name] for name in names})
        return super().reducer_override(value)

    def reduce_function(self, function: FunctionType) -> Any:
        reduced = super().reduce_function(function)
        uses, _ = self._packer.library.read(function.__code__)
        namespace = function.__globals__
        # cloudpickle misses the globals that the body of a nested class uses.
        names = sorted({chain[0] for chain in uses.globals} & namespace.keys())
        if uses.any_global and self._every_global:
            names += self._packer.portable(namespace)
        sent = globals_sent(reduced)
        sent.update({name: namespace[name] for name in names})
        if uses.own_module and namespace is vars(sys.modules["__main__"]):
            sent["__main_module__"] = sys.modules["__main__"]
        return reduced

    def reduce_class(self, cls: type) -> Any:
        name_class(cls, self._packer.class_name)
        return super().reduce_class(cls)


class _LinkingWriter(_Writer):
    """Writes a reference in the place of each large value."""

    def __init__(self, packer: "Packer", links: dict[int, _Shared]) -> None:
        super().__init__(packer)
        self._links = links

    def persistent_id(self, value: object) -> object:
        shared = self._links.get(id(value))
        return shared and shared.link


class Packer:
    """Makes parcels, and keeps those of large values by identity."""

    def __init__(self, root: str, handles: tuple[type, ...], hashing: bool) -> None:
        self.handles = handles
        self.library = Library(root, hashing)
        self._hashing = hashing
        self._shared: dict[int, _Shared] = {}
        self._blobs: dict[str, Blob] = {}
        self._snapshots: dict[tuple[Module, ...], Blob] = {}
        self._listings: dict[frozenset[str], Blob | None] = {}
        self._portable: dict[int, list[str]] = {}
        self._count = 0
        self._path: tuple[list[str], list[str]] = ([], [])

    def scale(self) -> Scale:
        """A scale that knows the values shared so far without weighing them again."""
        return Scale(self._shared, self.handles)

    def pack(self, value: object) -> Parcel:
        """The parcel of a function or a class. Its large parts get parcels of their own."""
        links: dict[int, _Shared] = {}

        def large(part: object, place: str) -> bytes | None:
            shared = self.share(part, place)
            if shared is None:
                return None
            links[id(part)] = shared
            return token("large", shared.parcel.digest)

        self._portable.clear()
        self.library.modules.drop_reloaded()
        scale = self.scale()
        reach = self._reach(scale, large)
        digest, parts, unstable = self._walk(reach, [value])
        writer = _LinkingWriter(self, links) if links else _Writer(self)
        blob, shared = self._wrap(writer.dumps(value), writer, reach, list(links.values()))
        reach.guards.seal(scale.large)
        unstable = unstable or next(filter(None, (s.parcel.unstable for s in links.values())), None)
        reusable = self._hashing or all(each.immutable for each in links.values())
        return Parcel(blob, shared, digest, parts, unstable, reach.guards, reusable)

    def share(self, value: object, place: str) -> _Shared | None:
        """A large value's parcel; or None if it holds a handle, and so belongs to one call."""
        if id(value) not in self._shared:
            try:
                parcel = self._pack_whole(value)
            except HandleMet:
                return None
            parcel.blob = self._blobs.setdefault(parcel.blob.key, parcel.blob)
            self._count += 1
            link = parcel.blob.key, self._count
            self._shared[id(value)] = _Shared(value, place, parcel, link, is_immutable(value))
        return self._shared[id(value)]

    def digest_of(self, value: object) -> str:
        """The digest that `value` would have if it were packed, which it need not allow."""
        return self._walk(self._reach(), [value])[0]

    def digest_if_shared(self, value: object) -> str | None:
        """The digest of a large value that has been packed already."""
        shared = self._shared.get(id(value))
        return shared.parcel.digest if shared else None

    def release(self) -> None:
        """With no run to check them at, keep only a few large values, and only immutable ones."""
        if self._blobs:
            kept = [item for item in self._shared.items() if item[1].immutable]
            self._shared = dict(kept[-_KEPT_WITHOUT_HASHING:])
            self._blobs = dict(list(self._blobs.items())[-_KEPT_WITHOUT_HASHING:])

    def changed(self) -> list[tuple[str, object]]:
        """The large values that are no longer as they were packed, each with its place."""
        self._portable.clear()
        return [
            (each.place, each.value)
            for each in self._shared.values()
            if not each.immutable and self._has_changed(each)
        ]

    def _has_changed(self, shared: _Shared) -> bool:
        try:
            payload = _Writer(self).dumps(shared.value)
        except Exception:  # noqa: BLE001 - it could be pickled before
            return True
        if payload == pickle.loads(shared.parcel.blob.data)[-1]:
            return False
        # Equal values may pickle differently.
        return self.digest_of(shared.value) != shared.parcel.digest

    def _pack_whole(self, value: object) -> Parcel:
        writer = _Writer(self)
        payload = writer.dumps(value)
        reach = self._reach()
        digest, _, unstable = self._walk(reach, [value] if self._hashing else writer.code)
        blob, shared = self._wrap(payload, writer, reach, [])
        return Parcel(blob, shared, digest, {}, unstable, Guards(), reusable=True)

    def _reach(
        self,
        scale: Scale | None = None,
        large: Callable[[object, str], bytes | None] = lambda value, place: None,
    ) -> Reach:
        return Reach(self.library, scale or self.scale(), large, self.portable, self.handles)

    def _walk(self, reach: Reach, values: list[object]) -> tuple[str, dict[str, str], str | None]:
        tokens = [reach.bound(value, reach.sent) for value in values]
        parts = reach.finish()
        return token(tokens, parts)[1:].hex(), parts, reach.unstable

    def _wrap(
        self, payload: bytes, writer: _Writer, reach: Reach, inner: list[_Shared]
    ) -> tuple[Blob, tuple[Blob, ...]]:
        shared = {b.key: b for each in inner for b in (each.parcel.blob, *each.parcel.shared)}
        sources = None
        if modules := tuple(module for _, module in sorted(reach.imported.run.items())):
            if modules not in self._snapshots:
                snapshot = {each.name: (each.path, each.source, each.folders) for each in modules}
                self._snapshots[modules] = _blob(pickle.dumps(snapshot, 5))
            sources = self._snapshots[modules].key
            shared[sources] = self._snapshots[modules]
        if listing := self._listing(frozenset(writer.files)):
            shared[listing.key] = listing
        if self._path[0] != sys.path:
            self._path = list(sys.path), [os.path.abspath(entry) for entry in sys.path]
        fields = (
            FORMAT,
            sys.version_info[:2] if writer.files else None,
            self._path[1],
            sources,
            listing and listing.key,
            _constants(reach.constants),
            tuple(each.parcel.blob.key for each in inner),
            payload,
        )
        return _blob(pickle.dumps(fields, 5)), tuple(shared.values())

    def _listing(self, files: frozenset[str]) -> Blob | None:
        """The lines of scripts and cells, for the job's tracebacks."""
        if files not in self._listings:
            lines = {path: linecache.getlines(path) for path in sorted(files) if is_user_file(path)}
            self._listings[files] = _blob(pickle.dumps(lines, 5)) if any(lines.values()) else None
        return self._listings[files]

    def portable(self, namespace: dict[str, Any]) -> list[str]:
        """The globals to send along with a function that may look up any of them."""
        if id(namespace) not in self._portable:
            self._portable[id(namespace)] = [
                name
                for name, value in list(namespace.items())
                if not _NOTEBOOK_NAME.fullmatch(name) and self._can_travel(value)
            ]
        return self._portable[id(namespace)]

    def _can_travel(self, value: object) -> bool:
        try:
            if id(value) not in self._shared:
                self.trial(value)
        except Exception:  # noqa: BLE001 - it stays behind, and a job that wants it gets KeyError
            return False
        return True

    def trial(self, value: object) -> bytes:
        """Pickle `value` only to see whether that can be done."""
        return _Writer(self, every_global=False).dumps(value)

    def class_name(self, cls: type) -> str:
        """A name for a class that travels by value: the same in any process, where we hash."""
        reach = Reach(self.library, self.scale(), lambda *_: None, lambda _: [], self.handles)
        mark = reach.sent.value(cls)[1:] if self._hashing else os.urandom(16)
        return f"{cls.__module__}.{cls.__qualname__}:{mark.hex()}"
