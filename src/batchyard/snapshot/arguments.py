"""Pickles arguments that are more than scalars: they may hold code, large values, files and jobs."""

import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from types import ModuleType
from typing import Any
from zlib import crc32

from batchyard.core.call import NO_PARTS, Call, Need
from batchyard.core.spec import ResultOf
from batchyard.runtime.pickles.loading import FILE, LINKED, OBJECT, PART
from batchyard.runtime.pickles.pickling import home_of
from batchyard.runtime.pickles.results import SCALARS
from batchyard.snapshot.code_blobs import CodeBlob, Packer
from batchyard.snapshot.objects.libraries import ValueWriter
from batchyard.snapshot.objects.sizes import CODE
from batchyard.snapshot.objects.survey import field_tokens
from batchyard.snapshot.objects.values import Hasher, named, token

Bound = dict[int, object]
"""The scalars of a closure, by the places that `runtime.pickles.loading` fills."""
_MOST_PARTS = 100
_IMMUTABLE_TYPE = 256


def needs_parts(args: tuple[object, ...], params: dict[str, object]) -> bool:
    """Whether "arguments changed" could be said more exactly."""
    if len(args) + len(params) > _MOST_PARTS:
        return False
    return bool(params) or len(args) > 1 or (bool(args) and type(args[0]) not in SCALARS)


def _parts(hasher: Hasher, args: tuple[object, ...], params: dict[str, object]) -> dict[str, int]:
    if not needs_parts(args, params):
        return NO_PARTS
    values = {f"argument {number}": value for number, value in enumerate(args, 1)}
    values |= {f'param "{name}"': value for name, value in params.items()}
    tokens = {}
    for name, value in values.items():
        tokens[name] = hasher.value(value)
        tokens |= field_tokens(hasher, name, value)
    return {name: crc32(found) for name, found in tokens.items()}


def parts_of(call: Call, root: str) -> dict[str, int]:
    """Its `parts`. A job that is reused never pays for them."""
    if call.parts is not None:
        return call.parts
    data = call.arguments
    args, params, _ = pickle.loads(pickle.loads(data[1:])[1] if data.startswith(LINKED) else data)
    return _parts(Hasher(root), args, params)


class Refused(Exception):
    """Carries the ValueError with which `job_of` refused a handle."""


@dataclass(frozen=True)
class Handles:
    """The classes whose instances stand for something else among the arguments."""

    kinds: tuple[type, ...]
    job_of: Callable[[object], ResultOf | None]
    """The job's return value, or the part of it, that a handle stands for."""
    files: tuple[type, ...] = ()
    """Those among `kinds` that stand for an input file."""


@dataclass(slots=True)
class Arguments:
    """One call's arguments, pickled, with what they refer to."""

    data: bytes
    digest: str = ""
    parts: dict[str, int] | None = None
    unstable: str | None = None
    has_links: bool = False
    code_blobs: list[CodeBlob] = field(default_factory=list)
    needs: tuple[Need, ...] = ()
    files: tuple[object, ...] = ()
    texts: list[str] = field(default_factory=list)
    paths: list[PurePath] = field(default_factory=list)


class ArgumentWriter(ValueWriter):
    """Writes one call's arguments, with references to code blobs, to files and to other jobs.

    `objects` numbers, by their ids, those of the function's objects that are arguments too.
    """

    def __init__(
        self,
        packer: Packer,
        code_blob_of: Callable[[object], CodeBlob],
        handles: Handles,
        objects: dict[int, int] | None = None,
    ) -> None:
        super().__init__()
        self._packer = packer
        self._code_blob_of = code_blob_of
        self._handles = handles
        self._objects = objects or {}
        self._scale = packer.scale()
        self._code_blobs: dict[int, tuple[object, CodeBlob, tuple[str, int]]] = {}
        self._needs: dict[ResultOf, int] = {}
        self._need_of: dict[int, int] = {}
        self._occurrences: Counter[int] = Counter()
        self._place_of: dict[int, str] = {}
        self._files: list[object] = []
        self._file_of: dict[int, list[int]] = {}
        self._written = Arguments(b"", has_links=True)

    def write(
        self, args: tuple[object, ...], params: dict[str, object], bound: Bound, hashing: bool
    ) -> Arguments:
        """The finished arguments."""
        written = self._written
        for place, value in (*enumerate(args, 1), *params.items()):
            self._scale.weigh(value)
            for key in self._scale.large - self._place_of.keys():
                self._place_of[key] = f"argument {place}"
        written.data = self.dumps((args, params, bound))
        written.files = tuple(self._files)
        if self._needs:
            holders = self._holders([*args, *params.values()])
            listed = Counter(need for _, places in holders for _, need in places)
            written.needs = tuple(
                Need(result.job, listed[need] == self._occurrences[need], keys=result.keys)
                for result, need in self._needs.items()
            )
            written.data = self.dumps(holders)
        written.code_blobs = [code_blob for _, code_blob, _ in self._code_blobs.values()]
        written.parts = NO_PARTS
        if hashing:
            hasher = Hasher(self._packer.library.root, self._special)
            written.digest = hasher.value((args, params))[1:].hex()
            causes = (hasher.failure, *(code_blob.unstable for code_blob in written.code_blobs))
            written.unstable = next(filter(None, causes), None)
            if not written.unstable:
                written.parts = _parts(hasher, args, params)
        return written

    def persistent_id(self, value: Any) -> object:
        key = id(value)
        if type(value) in SCALARS and key not in self._scale.large:
            if type(value) is str:
                self._written.texts.append(value)
            return None
        if key in self._code_blobs:
            return self._code_blobs[key][2]
        if key in self._objects:
            return OBJECT, self._objects[key]
        if isinstance(value, self._handles.files):
            self._file_of.setdefault(key, []).append(len(self._files))
            self._files.append(value)
            return FILE, len(self._files) - 1
        if isinstance(value, self._handles.kinds):
            return self._need(value)
        if key in self._scale.large:
            if shared := self._packer.share(value, self._place_of[key]):
                self._code_blobs[key] = value, shared.code_blob, shared.link
                return shared.link
            self._scale.large.remove(key)
        elif isinstance(value, CODE) and not self._is_installed(value):
            code_blob = self._code_blob_of(value)
            link = code_blob.blob.key, -len(self._code_blobs) - 1
            self._code_blobs[key] = value, code_blob, link
            return link
        elif isinstance(value, PurePath):
            self._written.paths.append(value)
        return None

    def _is_installed(self, value: Any) -> bool:
        home = None if isinstance(value, ModuleType) else home_of(value)
        return home is not None and self._packer.library.modules.get(home.__name__) is None

    def _need(self, handle: object) -> object:
        try:
            job = self._handles.job_of(handle)
        except ValueError as error:
            raise Refused from error
        if job is None:
            raise Refused from ValueError(
                f"{handle!r} cannot be an argument; only a Python job can, for its return value"
            )
        need = self._need_of[id(handle)] = self._needs.setdefault(job, len(self._needs))
        self._occurrences[need] += 1
        return (PART, need, job.keys) if job.keys else need

    def _holders(self, waiting: list[Any]) -> list[tuple[object, list[tuple[object, int]]]]:
        """The plain lists and dicts that hold jobs, each with the places where it does."""
        holders: list[tuple[object, list[tuple[object, int]]]] = []
        seen = set(self._code_blobs)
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
        if id(value) in self._file_of:
            return token("file", self._file_of[id(value)])
        if id(value) in self._need_of:
            return token("need", self._need_of[id(value)])
        if id(value) in self._code_blobs:
            # The tag is part of released fingerprints.
            return token("parcel", self._code_blobs[id(value)][1].digest)
        if isinstance(value, CODE):
            if self._is_installed(value):
                return named(value)
            if isinstance(value, type) and value.__flags__ & _IMMUTABLE_TYPE:
                # Only hashing meets such a class, that of Cython's functions say: none can be sent.
                return token("parcel", self._packer.digest_of(value))
            return token("parcel", self._code_blob_of(value).digest)
        return None
