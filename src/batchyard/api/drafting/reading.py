"""Reads what users write as a job's inputs, outputs, params and `after` into the parts of a spec."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import structs

from batchyard.core.call import Keys
from batchyard.core.spec import STATE_FOLDER, FileSpec, ResultOf, Variable
from batchyard.core.specs import Specs
from batchyard.core.text import checked
from batchyard.journal.layout import Layout
from batchyard.runtime.protocol import is_url, is_web

from ..files import File, Temp, Url, file_spec, normal_path
from ..job import Job, Output
from ..value import Value
from .naming import TEMP

if TYPE_CHECKING:
    from ..batch import Batch

_SINGLE = frozenset({str, int, float, bool, Output, Temp, File, Value})


class ArgumentReader:
    """`input`, `output` and `param` read one value or raise ValueError. The others note causes."""

    def __init__(
        self, batch: "Batch", layout: Layout, specs: Specs, faults: list[str], causes: list[str]
    ) -> None:
        """It shares the batch's `specs` and `faults`, and the new job's `causes`, with the `Drafter`."""
        self._batch, self._layout, self._root = batch, layout, layout.root
        self._specs, self._faults, self._causes = specs, faults, causes
        self.has_temp = False
        """Whether an output that was read since the last `place_temps` is a `Temp`."""

    def place_temps(self, outputs: tuple[Variable, ...], job: str) -> tuple[Variable, ...]:
        """`outputs`, with the Temps in the folder of the job of this name."""
        self.has_temp, folder = False, self._layout.temp(job)

        def place(file: FileSpec) -> FileSpec:
            is_temp = file.path[0] == TEMP
            return structs.replace(file, path=folder + file.path[1:]) if is_temp else file

        return tuple([structs.replace(v, items=tuple(map(place, v.items))) for v in outputs])

    def is_table(self, kind: str, written: object) -> bool:
        if isinstance(written, Mapping) and all(isinstance(name, str) for name in written):
            return True
        self._causes.append(f'{kind}s must be a dict by name, such as {{"name": ...}}')
        return False

    def variables(
        self, kind: str, written: Any, read: Callable[[Any], object]
    ) -> tuple[Variable, ...]:
        if type(written) is not dict and not self.is_table(kind, written):
            return ()
        variables = []
        for name, value in written.items():
            try:
                if type(value) in _SINGLE or not _is_collection(value):
                    variables.append(Variable(name, (read(value),)))
                elif isinstance(value, Mapping):
                    keys = tuple([k if type(k) is int else checked(_key(k)) for k in value])
                    variables.append(Variable(name, tuple(map(read, value.values())), "dict", keys))
                elif isinstance(value, set | frozenset):
                    raise ValueError("a set has no order; pass a sorted list")
                else:
                    variables.append(Variable(name, tuple(map(read, value)), "list"))
            except ValueError as error:
                self._causes.append(f'{kind} "{name}": {error}')
        return tuple(variables)

    def input(self, value: object) -> FileSpec:
        if type(value) is str and value:
            path = normal_path(value, self._root)
            if self._layout.elsewhere:
                path = self._layout.relative(path)
            return FileSpec(path, value[-1] == "/")
        if isinstance(value, Output):
            layout = value._job._batch._layout
            if layout is self._layout or (layout.root == self._root and not layout.elsewhere):
                return value._file
            file = value._file
            return structs.replace(file, path=normal_path(os.fspath(value), self._root))
        if isinstance(value, File):
            if isinstance(value.path, Output) and not value.suffixes:
                return structs.replace(self.input(value.path), optional=bool(value.optional))
            file = file_spec(value.path, self._root, value.suffixes, value.optional)
            return structs.replace(file, path=self._layout.relative(file.path))
        if isinstance(value, Url):
            return self.input(str(value))
        if isinstance(value, Job):
            raise ValueError(
                f'"{value.name}" is a job; name one of its outputs, as in job["out"], '
                "or pass it in params for its return value"
            )
        if isinstance(value, Value):
            raise ValueError(f"{value!r} is not a file; pass it as an argument or in params")
        if isinstance(value, Temp):
            raise ValueError(
                'a Temp is an output; take it from the job that makes it, as job["out"]'
            )
        return file_spec(value, self._root)

    def output(self, value: object) -> FileSpec:
        if type(value) is str and value:
            file = FileSpec(normal_path(value, self._root), value[-1] == "/")
        elif isinstance(value, Temp):
            file = file_spec(value.name or None, "/temp", value.suffixes, value.optional)
            is_outside = (file.path + "/").startswith(("/", "../")) or is_url(file.path)
            if is_outside or file.path == ".":
                raise ValueError(f"a Temp takes a plain name, not {value.name!r}")
            self.has_temp = True
            return structs.replace(file, path=f"{TEMP}/{file.path}")
        elif isinstance(value, File) and value.path:
            file = file_spec(value.path, self._root, value.suffixes, value.optional)
            if value._either:
                file = structs.replace(file, either=True)
        else:
            file = file_spec(None if isinstance(value, File) else value, self._root)
        if file.path[0] in "./":
            if (self._root + "/").startswith(self._layout.absolute(file.path).rstrip("/") + "/"):
                raise ValueError(f'"{file.path}" holds the whole project')
            if file.path.partition("/")[0] == STATE_FOLDER:
                raise ValueError(f'"{file.path}" lies in {STATE_FOLDER}/; use a Temp')
            if file.path.startswith("/dev/") and not file.path.startswith("/dev/shm/"):
                raise ValueError(f'"{file.path}" is a device; a job\'s own output is in its logs')
        elif is_url(file.path):
            if is_web(file.path):
                raise ValueError(f'"{file.path}" is on a web server, which can only be read')
            if file.path.count("/") < 3:
                raise ValueError(f'"{file.path}" is a whole bucket; name a place in it')
        return file

    def param(self, value: object) -> str | ResultOf:
        if type(value) is int:
            return str(value)
        if type(value) is str:
            return checked(value)
        if isinstance(value, Job | Value | Output | File | Temp):
            return self.result_of(value)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if _is_collection(value) or isinstance(value, bytes) or callable(value):
            raise ValueError(
                f"a script cannot take {value!r:.60}; pass text, a number, or a flat list or dict"
            )
        return "" if value is None else checked(str(value))

    def result_of(self, value: object) -> ResultOf:
        keys: Keys = ()
        if isinstance(value, Value):
            keys, value = value._keys, value._job
        if not isinstance(value, Job):
            raise ValueError(f"{value!r} cannot be an argument; files go in inputs and outputs")
        if value._batch is not self._batch:
            raise ValueError(f'"{value.name}" is a job of another batch')
        if self._specs.kinds[value._index].call is None and not self._faults:
            raise ValueError(
                f'"{value.name}" is a shell job and returns no value; '
                "take one of its outputs as an input"
            )
        return ResultOf(value._index, keys)

    def after(self, written: Any) -> tuple[int, ...]:
        jobs = list(written) if _is_collection(written) else [written]
        if all(isinstance(job, Job) and job._batch is self._batch for job in jobs):
            return tuple([job._index for job in jobs])
        self._causes.append("after must be a list of this batch's jobs")
        return ()


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike | Value)


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise ValueError(f"a key must be text or a whole number, not {key!r:.60}")
    return str(key)
