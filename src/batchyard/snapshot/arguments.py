"""Pickles arguments that are more than scalars: they may hold code, large values and jobs."""

import pickle
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any
from zlib import crc32

from batchyard.core.call import NO_PARTS, Blob, Call, Function, Need
from batchyard.runtime.pickling import home_of
from batchyard.runtime.results import SCALARS
from batchyard.runtime.thaw import LINKED
from batchyard.snapshot.parcels import Packer, Parcel, ValueWriter
from batchyard.snapshot.sizes import CODE
from batchyard.snapshot.values import Hasher, named, token

Bound = dict[int, object]
"""The scalars of a closure, by the places that `runtime.thaw` fills."""
_MOST_PARTS = 100
_IMMUTABLE_TYPE = 256


def _parts(hasher: Hasher, args: tuple[object, ...], params: dict[str, object]) -> dict[str, int]:
    if len(args) + len(params) > _MOST_PARTS or (len(args) < 2 and not params):
        return NO_PARTS
    labelled = {f"argument {number}": value for number, value in enumerate(args, 1)}
    labelled |= {f'param "{name}"': value for name, value in params.items()}
    return {name: crc32(hasher.value(value)) for name, value in labelled.items()}


def parts_of(call: Call, root: str) -> dict[str, int]:
    """Its `parts`. A job that is reused never pays for them."""
    if call.parts is not None:
        return call.parts
    args, params, _ = pickle.loads(call.arguments)
    return _parts(Hasher(root), args, params)


class Refused(Exception):
    """Carries the ValueError with which `job_of` refused a handle."""


class ArgumentWriter(ValueWriter):
    """Writes one call's arguments, with references to parcels and to other jobs."""

    def __init__(
        self,
        packer: Packer,
        parcel_of: Callable[[object], Parcel],
        job_of: Callable[[object], int | None],
    ) -> None:
        super().__init__()
        self._packer = packer
        self._parcel_of = parcel_of
        self._job_of = job_of
        self._scale = packer.scale()
        self._parcels: dict[int, tuple[object, Parcel, tuple[str, int]]] = {}
        self._needs: dict[int, int] = {}
        self._need_of: dict[int, int] = {}
        self._occurrences: Counter[int] = Counter()
        self._place_of: dict[int, str] = {}

    def call(
        self,
        function: Function,
        args: tuple[object, ...],
        params: dict[str, object],
        bound: Bound,
        hashing: bool,
    ) -> Call:
        """The finished call."""
        for place, value in (*enumerate(args, 1), *params.items()):
            self._scale.weigh(value)
            for key in self._scale.large - self._place_of.keys():
                self._place_of[key] = f"argument {place}"
        data = self.dumps((args, params, bound))
        needs: tuple[Need, ...] = ()
        if self._needs:
            holders = self._holders([*args, *params.values()])
            listed = Counter(need for _, places in holders for _, need in places)
            needs = tuple(
                Need(job, listed[need] == self._occurrences[need])
                for job, need in self._needs.items()
            )
            data = self.dumps(holders)
        parcels = [parcel for _, parcel, _ in self._parcels.values()]
        shared: dict[str, Blob] = {b.key: b for p in parcels for b in (p.blob, *p.shared)}
        data = LINKED + pickle.dumps((tuple(parcel.blob.key for parcel in parcels), data), 5)
        digest, unstable, parts = "", None, NO_PARTS
        if hashing:
            hasher = Hasher(self._packer.library.root, self._special)
            digest = hasher.value((args, params))[1:].hex()
            unstable = hasher.failure or next((p.unstable for p in parcels if p.unstable), None)
            if not unstable:
                parts = _parts(hasher, args, params)
        return Call(function, data, digest, needs, tuple(shared.values()), unstable, parts)

    def persistent_id(self, value: Any) -> object:
        key = id(value)
        if type(value) in SCALARS and key not in self._scale.large:
            return None
        if key in self._parcels:
            return self._parcels[key][2]
        if isinstance(value, self._packer.handles):
            return self._need(value)
        if key in self._scale.large:
            if shared := self._packer.share(value, self._place_of[key]):
                self._parcels[key] = value, shared.parcel, shared.link
                return shared.link
            self._scale.large.remove(key)
        elif isinstance(value, CODE) and not self._is_installed(value):
            parcel = self._parcel_of(value)
            link = parcel.blob.key, -len(self._parcels) - 1
            self._parcels[key] = value, parcel, link
            return link
        return None

    def _is_installed(self, value: Any) -> bool:
        home = None if isinstance(value, ModuleType) else home_of(value)
        return home is not None and self._packer.library.modules.get(home.__name__) is None

    def _need(self, handle: object) -> int:
        try:
            job = self._job_of(handle)
        except ValueError as error:
            raise Refused from error
        if job is None:
            raise Refused from ValueError(
                f"{handle!r} cannot be an argument; only a Python job can, for its return value"
            )
        need = self._need_of[id(handle)] = self._needs.setdefault(job, len(self._needs))
        self._occurrences[need] += 1
        return need

    def _holders(self, waiting: list[Any]) -> list[tuple[object, list[tuple[object, int]]]]:
        """The plain lists and dicts that hold jobs, each with the places where it does."""
        holders: list[tuple[object, list[tuple[object, int]]]] = []
        seen = set(self._parcels)
        for value in waiting:
            if type(value) not in (list, dict, tuple) or id(value) in seen:
                continue
            seen.add(id(value))
            items = list(value.items() if type(value) is dict else enumerate(value))
            waiting += [item for _, item in items]
            places = [(at, self._need_of[id(v)]) for at, v in items if id(v) in self._need_of]
            if places and type(value) is not tuple:
                holders.append((value, places))
        return holders

    def _special(self, value: Any) -> bytes | None:
        if id(value) in self._need_of:
            return token("need", self._need_of[id(value)])
        if id(value) in self._parcels:
            return token("parcel", self._parcels[id(value)][1].digest)
        if isinstance(value, CODE):
            if self._is_installed(value):
                return named(value)
            if isinstance(value, type) and value.__flags__ & _IMMUTABLE_TYPE:
                # Only hashing meets such a class, that of Cython's functions say: none can be sent.
                return token("parcel", self._packer.digest_of(value))
            return token("parcel", self._parcel_of(value).digest)
        return None
