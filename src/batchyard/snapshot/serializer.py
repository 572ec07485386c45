"""Serializes Python calls as they are added, and is quick about a function that it has seen."""

import marshal
import os
import pickle
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from pathlib import PosixPath
from types import CellType, FunctionType, MethodType
from typing import Any

from msgspec import structs

from batchyard.core.annotations import annotations_of
from batchyard.core.call import NO_PARTS, Call, Function, Roots
from batchyard.core.spec import ResultOf
from batchyard.runtime.pickles.pickling import culprit
from batchyard.snapshot.arguments import (
    Arguments,
    ArgumentWriter,
    Bound,
    Handles,
    Refused,
    needs_parts,
    parts_of,
)
from batchyard.snapshot.code_blobs import CodeBlob, Packer
from batchyard.snapshot.identity import identity_of, label_of
from batchyard.snapshot.linking import Linker
from batchyard.snapshot.objects.guards import MISSING, contents
from batchyard.snapshot.objects.sizes import LARGE, NUMBERS, is_immutable, plain_weight
from batchyard.snapshot.objects.values import MARSHAL_VERSION, Hasher, root_mark
from batchyard.snapshot.source.bytecode import digest_of
from batchyard.snapshot.writers import HandleMet

_FUNCTIONS_KEPT = 1024
_NOTHING: Bound = {}


@dataclass
class _Known:
    value: object
    """Kept so that the ids in its key are not used again."""
    code_blob: CodeBlob
    function: Function | None = None


def _is_small(value: Any) -> bool:
    """Whether `value` is small and immutable, so that it can travel with the arguments."""
    kind = type(value)
    if kind is tuple:
        return plain_weight(value) <= LARGE and is_immutable(value)
    if kind is str or kind is bytes:
        return len(value) <= LARGE
    return kind in NUMBERS or kind is PosixPath


def _name_nothing(values: tuple[object, ...]) -> bool:
    """Whether these are scalars, of which none can be a dotted name. Most calls have only such."""
    for value in values:
        if type(value) not in NUMBERS and (type(value) is not str or "." in value or ":" in value):
            return False
    return True


class Serializer:
    """Turns functions and their arguments into `Call`s, with the values they have at that moment.

    `job_of` gives the job's return value that an instance of `handles` stands for, unless
    it is one of the `files`. `roots_of` gives the `roots` of that job's call.

    >>> serializer = Serializer(".", lambda handle: None, ())
    >>> serializer.serialize(max, (1, 2), {}).digest == serializer.serialize(max, (1, 2.0), {}).digest
    False
    """

    def __init__(
        self,
        root: str,
        job_of: Callable[[object], ResultOf | None],
        handles: tuple[type, ...],
        *,
        hashing: bool = True,
        files: tuple[type, ...] = (),
        roots_of: Callable[[int], Roots] = lambda job: frozenset(),
    ) -> None:
        self._root = os.path.abspath(root)
        self._mark = root_mark(self._root)
        self._handles = Handles(handles, job_of, files)
        self._roots_of = roots_of
        self._hashing = hashing
        self.environment: Mapping[str, str] | None = None
        """Set while jobs start as they are added: their variables. Each call is then checked."""
        self._start()

    def _start(self) -> None:
        self._packer = Packer(self._root, self._handles.kinds, self._hashing)
        self._linker = Linker(self._packer, self._roots_of)
        self._known: dict[object, _Known] = {}

    def serialize(
        self, fn: Callable[..., object], args: tuple[object, ...], params: dict[str, object]
    ) -> Call:
        """The call `fn(*args, **params)`. A ValueError names a value that cannot be sent."""
        try:
            if self.environment is None:
                return self._serialize(fn, args, params)
            return self._serialize_checked(fn, args, params, self.environment)
        except Refused as refusal:
            raise refusal.__cause__ or refusal from None
        except Exception as error:
            raise ValueError(self._explain(error, fn, args, params)) from error
        finally:
            if not self._hashing:
                self._packer.release()

    def _serialize_checked(
        self, fn: Any, args: tuple[object, ...], params: dict[str, object], given: Mapping[str, str]
    ) -> Call:
        self._packer.checks_every_use = True
        call = self._serialize(fn, args, params)
        counted = self._packer.library.variables
        if self._packer.has_seen_change or any(os.environ.get(n) != text for n, text in counted):
            self._start()
            call = self._serialize(fn, args, params)
        for name, text in self._packer.library.variables:
            if text != given.get(name):
                self._start()
                raise Refused from ValueError(
                    f"it reads the variable {name}, which the script changed after start(); "
                    f'give the job env={{"{name}": ...}} instead'
                )
        return call

    def forget(self, blobs: Container[str]) -> None:
        """Let go of the callables stored under these keys, but for a module's own functions."""
        for key, known in list(self._known.items()):
            if known.code_blob.blob.key in blobs:
                if type(known.value) is not FunctionType or "<" in known.value.__qualname__:
                    del self._known[key]

    def finish(self) -> list[str]:
        """A fault for each large value or variable that changed too late. All is then read anew."""
        faults = [
            f"a large {type(value).__name__} ({place}) was changed after it was given to a job; "
            "large values are stored once, so give each job a copy, or change it after run()"
            for place, value in (self._packer.changed() if self._hashing else [])
        ]
        counted = self._packer.library.variables
        faults += [
            f"the script changed the variable {name} after it added a job that reads it; jobs get "
            f'the environment as it is at run(), so give each job env={{"{name}": ...}} instead'
            for name in sorted({name for name, text in counted if os.environ.get(name) != text})
        ]
        self._start()
        return faults

    def _serialize(self, fn: Any, args: tuple[object, ...], params: dict[str, object]) -> Call:
        bound = _NOTHING
        kind = type(fn)
        if kind is FunctionType and "<" in fn.__qualname__ and not fn.__dict__:
            known, bound = self._closure(fn)
        elif (
            kind is partial
            and not fn.__dict__
            and all(map(_is_small, (*fn.args, *fn.keywords.values())))
        ):
            # Partials of one function share its blob.
            call = self._serialize(fn.func, fn.args + args, fn.keywords | params)
            function = self._vary(call.function, (fn.args, fn.keywords))
            return structs.replace(call, function=function)
        else:
            known = self._lookup(fn)
        function, code = self._function(known), known.code_blob
        function = self._vary(function, bound) if bound else function
        is_plain = plain_weight(args) + (plain_weight(params) if params else 0) <= LARGE
        if is_plain:
            data = pickle.dumps((args, params, bound), 5)
            digest = self._digest((args, params)) if self._hashing else ""
            parts = None if needs_parts(args, params) else NO_PARTS
            if code.stands_alone and _name_nothing((*args, *params.values(), *bound.values())):
                return Call(function, data, digest, parts=parts, roots=code.roots)
            arguments = Arguments(data, digest, parts)
        else:
            arguments = self._writer().write(args, params, bound, self._hashing)
        survey = self._packer.survey(code.objects)
        survey.walk(*args, *params.values(), *bound.values())
        if is_plain:
            arguments.texts, arguments.paths = survey.texts, survey.paths
        if survey.meets_known:
            # An object that the function holds too must be one object in the job.
            linked = self._writer(code.objects).write(args, params, bound, hashing=False)
            if arguments.parts is None:
                arguments.parts = parts_of(Call(function, arguments.data, ""), self._root)
            arguments.data, arguments.has_links = linked.data, True
        return self._linker.call(function, code, arguments, survey.repeats)

    def _writer(self, objects: dict[int, int] | None = None) -> ArgumentWriter:
        def code_blob_of(code: object) -> CodeBlob:
            return self._lookup(code).code_blob

        return ArgumentWriter(self._packer, code_blob_of, self._handles, objects)

    def _digest(self, plain: Any) -> str:
        try:
            data = marshal.dumps(plain, MARSHAL_VERSION)
        except ValueError:  # It holds a Path.
            data = self._mark
        if self._mark in data:
            data = Hasher(self._root).value(plain)
        return sha256(data).hexdigest()[:32]

    def _lookup(self, value: Any) -> _Known:
        # Each mention of a method makes a new object.
        key = (id(value.__self__), id(value.__func__)) if type(value) is MethodType else id(value)
        known = self._known.get(key)
        if known is not None and known.code_blob.guards.hold():
            return known
        return self._learn(key, value)

    def _learn(self, key: object, value: object) -> _Known:
        known = _Known(value, self._packer.pack(value))
        if len(self._known) >= _FUNCTIONS_KEPT:
            self._known.clear()
        if known.code_blob.reusable:
            self._known[key] = known
        return known

    def _function(self, known: _Known) -> Function:
        if known.function is None:
            label, code_blob = label_of(known.value), known.code_blob
            known.function = Function(
                label,
                identity_of(known.value, self._packer) if self._hashing else label,
                code_blob.digest if self._hashing else "",
                code_blob.parts if self._hashing else {},
                code_blob.blob,
                code_blob.shared,
                code_blob.unstable,
            )
        return known.function

    def _closure(self, fn: FunctionType) -> tuple[_Known, Bound]:
        """Closures of one code share a blob; their scalars travel with the arguments."""
        bound: Bound = {}
        cells = [contents(cell) for cell in fn.__closure__ or ()]
        if any(type(value) is FunctionType and _share_cells(fn, value) for value in cells):
            return self._lookup(fn), bound
        defaults = list(fn.__defaults__ or ())
        for values, first in ((cells, 0), (defaults, -len(defaults))):
            for index, value in enumerate(values):
                if _is_small(value):
                    bound[first + index] = value
                    values[index] = None
        rest = (
            *cells,
            *defaults,
            *(fn.__kwdefaults__ or {}).values(),
            *annotations_of(fn).values(),
        )
        key = id(fn.__code__), id(fn.__globals__), fn.__qualname__, fn.__name__, *map(id, rest)
        known = self._known.get(key)
        if known is None or not known.code_blob.guards.hold():
            known = self._learn(key, _template(fn, cells, defaults))
        return known, bound

    def _vary(self, function: Function, scalars: object) -> Function:
        if not self._hashing:
            return function
        mark = self._digest(scalars)
        return Function(
            function.label,
            digest_of(f"{function.identity} {mark}".encode()),
            digest_of(f"{function.digest} {mark}".encode()),
            function.parts,
            function.blob,
            function.shared,
            function.unstable,
        )

    def _explain(
        self, error: Exception, fn: object, args: tuple[object, ...], params: dict[str, object]
    ) -> str:
        def with_handles(value: object) -> None:
            handles = replace(self._handles, job_of=lambda handle: ResultOf(0))
            ArgumentWriter(self._packer, self._packer.pack, handles).dump(value)

        suspects: list[tuple[str, object, Callable[[object], object]]]
        suspects = [(label_of(fn), fn, self._packer.trial)]
        suspects += [(f"args[{index}]", value, with_handles) for index, value in enumerate(args)]
        suspects += [(name, value, with_handles) for name, value in params.items()]
        for place, value, dumps in suspects:
            try:
                dumps(value)
            except Exception as cause:  # noqa: BLE001 - a value's own __reduce__ may raise anything
                if isinstance(cause, HandleMet):
                    place, value = culprit(value, place, self._packer.trial, self._handles.kinds)
                    return (
                        f"the function uses {place}, a {type(value).__name__}, from outside "
                        "itself; pass a job or a file as an argument"
                    )
                place, value = culprit(value, place, dumps, self._handles.kinds)
                return (
                    f"{place} is a {type(value).__name__}, which cannot be pickled ({cause}); "
                    "make it inside the function, or pass what it is made from"
                )
        if isinstance(error, RecursionError):
            return "the function or an argument is nested too deeply to be hashed; flatten it"
        return f"the function or an argument cannot be stored ({type(error).__name__}: {error})"


def _share_cells(one: FunctionType, other: FunctionType) -> bool:
    return not set(map(id, one.__closure__ or ())).isdisjoint(map(id, other.__closure__ or ()))


def _template(fn: FunctionType, cells: list[object], defaults: list[object]) -> FunctionType:
    closure = tuple(CellType() if value is MISSING else CellType(value) for value in cells)
    copy = FunctionType(fn.__code__, fn.__globals__, fn.__name__, tuple(defaults) or None, closure)
    for name in ("__qualname__", "__module__", "__doc__", "__kwdefaults__", "__annotations__"):
        setattr(copy, name, getattr(fn, name))
    return copy
