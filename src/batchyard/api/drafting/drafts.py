"""Turns the arguments of `Batch.shell` and `Batch.python` into a spec, noting each fault."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from msgspec import structs

from batchyard.core.arguments import ShownCall
from batchyard.core.call import Call, Keys, Roots
from batchyard.core.errors import InvalidInput
from batchyard.core.options import Options, parse_options
from batchyard.core.spec import (
    STATE_FOLDER,
    FileSpec,
    JobSpec,
    ResultOf,
    Variable,
    fault_at,
    files_of,
    group_of,
)
from batchyard.core.text import checked
from batchyard.journal.layout import Layout
from batchyard.runtime.protocol import is_url, is_web

from ..files import File, Temp, Url, file_spec, normal_path
from ..job import Job, Output
from ..value import Value
from .arguments import shown_call
from .hints import with_hints
from .naming import TEMP, Namer
from .revisions import Revisions
from .variables import function_faults, line_break_faults, script_faults

if TYPE_CHECKING:
    from batchyard.snapshot.serializer import Serializer

    from ..batch import Batch

_LONGEST_NAME = 1000
_NAME_AND_SHAPE = attrgetter("name", "shape")
_SINGLE = frozenset({str, int, float, bool, Output, Temp, File, Value})


class Drafter:
    def __init__(self, batch: "Batch", layout: Layout, defaults: Mapping[str, object]) -> None:
        self.specs: list[JobSpec] = []
        self.faults: list[str] = []
        self._batch = batch
        self._layout = layout
        self._root = layout.root
        self._causes: list[str] = []
        self._options: dict[object, Options] = {}
        self.revisions = Revisions(self.specs, self.faults, batch._forget)
        self._namer = Namer(self.specs, self.revisions.would_replace)
        self._unfinished: list[int] = []
        """The Python jobs that were added since the last `finish`."""
        self._groups: dict[str, str] = {}
        self._serializer: Serializer | None = None
        self._warned: set[str] = set()
        self._environment: Mapping[str, str] | None = None
        self._old_faults = 0
        self._has_temp = False
        self._last_script = "true"
        self._last_sound: list[object] = []
        self._defaults = Options()
        self._defaults, causes = self.standalone_options(defaults)
        self.faults += [f'batch "{batch.name}": {cause}' for cause in causes]

    def standalone_options(self, written: Mapping[str, object]) -> tuple[Options, list[str]]:
        """Options that belong to no one job, with their faults."""
        options = self._parse(written)
        causes, self._causes = self._causes, []
        return options, causes

    def finish(self) -> list[str]:
        """All faults so far."""
        if self._serializer:
            self.revisions.add_faults_of_large_values(self._serializer.finish(), self._unfinished)
            self._unfinished = []
        return self.faults

    @contextlib.contextmanager
    def one_at_a_time(self) -> Iterator[None]:
        """While a run is under way, each job is checked in full when it is added."""
        self._environment, self._old_faults = dict(os.environ), len(self.faults)
        self._serializer, self.revisions.is_under_way = None, True
        try:
            yield
        finally:
            self._environment = self._serializer = None
            self._unfinished, self.revisions.is_under_way = [], False

    @property
    def faults_since_start(self) -> list[str]:
        return self.faults[self._old_faults :]

    def retract(self, first: int) -> None:
        """Take out the jobs from `first` on, which the started run has refused."""
        del self.faults[self._old_faults :]
        while len(self.specs) > first:
            self._namer.give_back(self.revisions.pop().name)

    def options(self, written: Mapping[str, object]) -> Options:
        if not written:
            return self._defaults
        try:
            return self._options[tuple(written.items())]
        except KeyError:
            faults = len(self._causes)
            options = self._parse(written)
            if len(self._causes) == faults:
                self._options[tuple(written.items())] = options
            return options
        except TypeError:
            options = self._parse(written)
            return self._options.setdefault(options, options)

    def _parse(self, written: Mapping[str, object]) -> Options:
        options, causes = parse_options(written)
        self._causes += causes
        if options.files or options.cwd:
            try:
                files = sorted({normal_path(path, self._root) for path in options.files})
                cwd = options.cwd and normal_path(options.cwd, self._root)
                if outside := [p for p in files if (p + "/").startswith(("/", "../")) or is_url(p)]:
                    raise ValueError(f'"{outside[0]}" is outside the project; make it an input')
            except ValueError as error:
                self._causes.append(f"files: {error}")
                files, cwd = [], ""
            options = structs.replace(options, files=tuple(files), cwd=cwd)
        return options.over(self._defaults)

    def shell(
        self,
        script: str,
        name: str | None,
        inputs: object,
        outputs: object,
        params: object,
        after: object,
        options: Options,
        place: str,
    ) -> int:
        try:
            if script is self._last_script:
                pass
            elif not isinstance(script, str):
                raise ValueError(f"{script!r:.60} is not text; for a function, call batch.python")
            elif not checked(script).strip():
                raise ValueError("it is empty")
            self._last_script = script
        except ValueError as error:
            self._causes.append(f"script: {error}")
            script = ""
        ins = self._variables("input", inputs, self._input) if inputs else ()
        outs = self._variables("output", outputs, self._output) if outputs else ()
        values = self._variables("param", params, self._param) if params else ()
        checks: list[object] = [script, options]
        for variable in ins + outs + values:
            checks += (variable.name, variable.shape)
        # Most jobs are like the one before them, and then there is nothing new to check.
        if checks != self._last_sound:
            signature = tuple(map(_NAME_AND_SHAPE, ins + outs + values))
            faults = script_faults(script, signature, options.env, options.shell)
            self._causes += faults
            self._last_sound = [] if faults else checks
        if "_file" in script:
            self._causes += line_break_faults(script, ins + outs + values)
        return self._add(name, options, script, None, ins, outs, values, after, place)

    def python(
        self,
        function: Callable[..., object],
        args: tuple[object, ...],
        name: str | None,
        inputs: object,
        outputs: object,
        params: Any,
        after: object,
        options: Options,
        place: str,
        is_task: bool = False,
    ) -> int:
        if self._causes:
            self._causes = with_hints(function, self._causes, is_task)
        ins = self._variables("input", inputs, self._input) if inputs else ()
        outs = self._variables("output", outputs, self._output) if outputs else ()
        keywords = dict(params) if params and self._is_table("param", params) else {}
        call = None
        try:
            if not callable(function):
                raise ValueError(
                    f"{function!r:.60} is not a function; "
                    "pass it without calling it, as in batch.python(fn, 1, 2)"
                )
            names = (*[v.name for v in ins + outs], *keywords) if ins or outs or keywords else ()
            self._causes += function_faults(function, len(args), names)
            call = (self._serializer or self._make_serializer()).serialize(function, args, keywords)
        except ValueError as error:
            self._causes.append(str(error))
        if call and call.files:
            from batchyard.runtime.pickles.loading import NESTED_FILES

            ins += self._variables(
                "input", {NESTED_FILES: dict(enumerate(call.files))}, self._input
            )
        if call and call.paths and place not in self._warned:
            self._check_paths(call, ins + outs, options, place)
        if call and options.cache and (cause := call.function.unstable or call.unstable):
            warnings.warn(f'"{call.function.label}" is never reused: {cause}', stacklevel=4)
        label = "" if call else str(getattr(function, "__name__", "python")).strip("<>")
        shown = shown_call(call.function.label, function, args, keywords) if call else None
        return self._add(name, options, label, call, ins, outs, (), after, place, shown)

    def _check_paths(
        self, call: Call, files: tuple[Variable, ...], options: Options, place: str
    ) -> None:
        """Warn of a path among the arguments whose file the job may read without being rerun."""
        known = [*(path for _, _, path in files_of(files)), *options.files]
        for given in call.paths:
            if not os.path.isfile(os.path.join(self._root, given)):
                continue
            path = normal_path(os.fspath(given), self._root)
            if not any((path + "/").startswith(each + "/") for each in known):
                self._warned.add(place)
                warnings.warn(
                    f'"{call.function.label}" gets the path of "{path}", which is not one of its '
                    f'inputs, so a change to that file will not run it again; pass File("{path}"), '
                    "or pass text if the file's content does not matter",
                    stacklevel=5,
                )
                return

    def amend(self, job: int, **changes: Any) -> None:
        """Sets what only batch files can say of a job."""
        self.specs[job] = structs.replace(self.specs[job], **changes)

    def add_log(self, job: int, written: object) -> None:
        spec = self.specs[job]
        try:
            file = self._output(written) if isinstance(written, str | os.PathLike) else None
            if file is None or file.directory or is_url(file.path):
                raise ValueError(f"{written!r:.200} is not the path of a file on this machine")
            if os.path.isdir(self._layout.absolute(file.path)):
                raise ValueError(f'"{file.path}" is a folder; name a file')
            self.amend(job, log=file.path)
        except ValueError as error:
            self.faults.append(spec.fault(f"log: {error}"))

    def placeholder(
        self, name: str, after: object, expand: Callable[[], None], options: Options, place: str
    ) -> int:
        def new_specs() -> list[JobSpec]:
            first = len(self.specs)
            expand()
            if self.finish():
                raise InvalidInput(*self.faults)
            return self.specs[first:]

        # Another name than the jobs that it stands for, one of which may take `name` itself.
        job = self._add(f"{name}/...", options, "", None, (), (), (), after, place)
        self.amend(job, expand=new_specs)
        return job

    def describe(self, file: object) -> FileSpec:
        """What `file` is as an input. A fault in it is reported when a job takes it."""
        try:
            return self._input(file)
        except ValueError:
            return FileSpec("")

    def _make_serializer(self) -> "Serializer":
        from batchyard.snapshot.serializer import Serializer

        handles = (Job, Value, Output, Temp, File, type(self._batch))
        self._serializer = Serializer(
            self._root, self._result_of, handles, files=(File, Output), roots_of=self._roots_of
        )
        self._serializer.environment = self._environment
        return self._serializer

    def _roots_of(self, job: int) -> Roots:
        call = self.specs[job].call
        return call.roots if call else frozenset()

    def _is_table(self, kind: str, written: object) -> bool:
        if isinstance(written, Mapping) and all(isinstance(name, str) for name in written):
            return True
        self._causes.append(f'{kind}s must be a dict by name, such as {{"name": ...}}')
        return False

    def _variables(
        self, kind: str, written: Any, read: Callable[[Any], object]
    ) -> tuple[Variable, ...]:
        if type(written) is not dict and not self._is_table(kind, written):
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

    def _input(self, value: object) -> FileSpec:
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
                return structs.replace(self._input(value.path), optional=bool(value.optional))
            file = file_spec(value.path, self._root, value.suffixes, value.optional)
            return structs.replace(file, path=self._layout.relative(file.path))
        if isinstance(value, Url):
            return self._input(str(value))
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

    def _output(self, value: object) -> FileSpec:
        if type(value) is str and value:
            file = FileSpec(normal_path(value, self._root), value[-1] == "/")
        elif isinstance(value, Temp):
            file = file_spec(value.name or None, "/temp", value.suffixes, value.optional)
            is_outside = (file.path + "/").startswith(("/", "../")) or is_url(file.path)
            if is_outside or file.path == ".":
                raise ValueError(f"a Temp takes a plain name, not {value.name!r}")
            self._has_temp = True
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

    def _param(self, value: object) -> str | ResultOf:
        if type(value) is int:
            return str(value)
        if type(value) is str:
            return checked(value)
        if isinstance(value, Job | Value | Output | File | Temp):
            return self._result_of(value)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if _is_collection(value) or isinstance(value, bytes) or callable(value):
            raise ValueError(
                f"a script cannot take {value!r:.60}; pass text, a number, or a flat list or dict"
            )
        return "" if value is None else checked(str(value))

    def _result_of(self, value: object) -> ResultOf:
        keys: Keys = ()
        if isinstance(value, Value):
            keys, value = value._keys, value._job
        if not isinstance(value, Job):
            raise ValueError(f"{value!r} cannot be an argument; files go in inputs and outputs")
        if value._batch is not self._batch:
            raise ValueError(f'"{value.name}" is a job of another batch')
        if self.specs[value._index].call is None and not self.faults:
            raise ValueError(
                f'"{value.name}" is a shell job and returns no value; '
                "take one of its outputs as an input"
            )
        return ResultOf(value._index, keys)

    def _after(self, written: Any) -> tuple[int, ...]:
        jobs = list(written) if _is_collection(written) else [written]
        if all(isinstance(job, Job) and job._batch is self._batch for job in jobs):
            return tuple([job._index for job in jobs])
        self._causes.append("after must be a list of this batch's jobs")
        return ()

    def _add(
        self,
        name: str | None,
        options: Options,
        script: str,
        call: Call | None,
        inputs: tuple[Variable, ...],
        outputs: tuple[Variable, ...],
        params: tuple[Variable, ...],
        after: object,
        place: str,
        shown: ShownCall | None = None,
    ) -> int:
        if name is not None and not _is_name(name):
            self._causes.append(f"name must be one short line of text, not {name!r:.60}")
            name = None
        if name is None:
            name, group = self._namer.name(options, script, call, inputs, outputs, params)
        else:
            group = group_of(name)
        if self._has_temp:
            self._has_temp = False
            outputs = _placed(outputs, self._layout.temp(name))
        parents = self._after(after) if isinstance(after, Value) or after else ()
        group = self._groups.setdefault(group, group)
        fields = (name, group, options, script, call, inputs, outputs, params, parents, place)
        job = self.revisions.add(JobSpec(*fields, shown=shown))
        if self._causes:
            self.faults += [fault_at(place, name, cause) for cause in self._causes]
            self._causes.clear()
        if call:
            self._unfinished.append(job)
        return job


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and 0 < len(name.strip()) <= _LONGEST_NAME


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike | Value)


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise ValueError(f"a key must be text or a whole number, not {key!r:.60}")
    return str(key)


def _placed(outputs: tuple[Variable, ...], folder: str) -> tuple[Variable, ...]:
    def place(file: FileSpec) -> FileSpec:
        return structs.replace(file, path=folder + file.path[1:]) if file.path[0] == TEMP else file

    return tuple([structs.replace(v, items=tuple(map(place, v.items))) for v in outputs])
