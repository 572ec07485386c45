"""Turns the arguments of `Batch.shell` and `Batch.python` into a spec, noting each fault."""

import contextlib
import os
import warnings
from array import array
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from msgspec import structs

from batchyard.core import specs
from batchyard.core.arguments import ShownCall
from batchyard.core.call import Call, Roots
from batchyard.core.errors import InvalidInput
from batchyard.core.options import Options, parse_options
from batchyard.core.spec import (
    FileSpec,
    JobSpec,
    Variable,
    fault_at,
    files_of,
    group_of,
)
from batchyard.core.specs import Specs
from batchyard.core.text import checked
from batchyard.journal.layout import Layout
from batchyard.runtime.protocol import is_url

from ..files import File, Temp, normal_path
from ..job import Job, Output
from ..value import Value
from .arguments import shown_call
from .hints import with_hints
from .naming import Namer
from .reading import ArgumentReader
from .repeats import Repeats
from .revisions import Revisions
from .variables import function_faults, line_break_faults, script_faults

if TYPE_CHECKING:
    from batchyard.snapshot.serializer import Serializer

    from ..batch import Batch

_LONGEST_NAME = 1000
_NO_JOBS: tuple[Job, ...] = ()
_NONE: dict[str, object] = {}
_NAME_AND_SHAPE = attrgetter("name", "shape")


class Drafter:
    def __init__(self, batch: "Batch", layout: Layout, defaults: Mapping[str, object]) -> None:
        self.specs = Specs()
        self.faults: list[str] = []
        self._batch = batch
        self._layout = layout
        self._root = layout.root
        self._causes: list[str] = []
        self._reader = ArgumentReader(batch, layout, self.specs, self.faults, self._causes)
        self._repeats = Repeats(batch)
        self._options: dict[object, Options] = {}
        self.revisions = Revisions(self.specs, self.faults, batch._forget)
        self._namer = Namer(self.specs, self.revisions.would_replace)
        self._unfinished = array("q")
        """The Python jobs that were added since the last `finish`."""
        self._groups: dict[str, str] = {}
        self._serializer: Serializer | None = None
        self._warned: set[str] = set()
        self._environment: Mapping[str, str] | None = None
        self._old_faults = 0
        self._last_script = "true"
        self._last_sound: list[object] = []
        self._defaults = Options()
        self._defaults, causes = self.standalone_options(defaults)
        self.faults += [f'batch "{batch.name}": {cause}' for cause in causes]

    def standalone_options(self, written: Mapping[str, object]) -> tuple[Options, list[str]]:
        """Options that belong to no one job, with their faults."""
        options = self._parse(written)
        causes = self._causes[:]
        self._causes.clear()
        return options, causes

    def finish(self) -> list[str]:
        """All faults so far."""
        if self._serializer:
            self.revisions.add_faults_of_large_values(self._serializer.finish(), self._unfinished)
            del self._unfinished[:]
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
            self.revisions.is_under_way = False
            del self._unfinished[:]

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
        """Add a script, by way of `Repeats` if it is plain and like an earlier one."""
        if len(self.specs.names) < specs.FIRST_PACKED or after is not _NO_JOBS or self._causes:
            return self._shell(script, name, inputs, outputs, params, after, options, place)
        ins: Any = _NONE if inputs is None else inputs
        outs: Any = _NONE if outputs is None else outputs
        values: Any = _NONE if params is None else params
        texts = self._repeats.texts(ins, outs, values)
        if texts is None or type(script) is not str or self._layout.elsewhere:
            return self._shell(script, name, inputs, outputs, params, after, options, place)
        key = (script, options, place, name is None, *ins, None, *outs, None, *values)
        if kind := self._repeats.kinds.get(key):
            if name is None:
                own = min(texts[0]) if outs else ""
            else:
                own = name if _is_name(name) and group_of(name) == kind.group else ""
            if own and self.revisions.is_plain_addition():
                return self.specs.append_like(kind, name or self._namer.counted(own), texts)
        faults, end = len(self.faults), len(self.specs)
        job = self._shell(script, name, inputs, outputs, params, after, options, place)
        # A job that replaces another takes that one's faults away, which could hide its own.
        if len(self.faults) == faults and job == end:
            self._repeats.remember(key, self.specs.kinds[job])
        return job

    def _shell(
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
        reader = self._reader
        ins = reader.variables("input", inputs, reader.input) if inputs else ()
        outs = reader.variables("output", outputs, reader.output) if outputs else ()
        values = reader.variables("param", params, reader.param) if params else ()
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
            self._causes[:] = with_hints(function, self._causes, is_task)
        reader = self._reader
        ins = reader.variables("input", inputs, reader.input) if inputs else ()
        outs = reader.variables("output", outputs, reader.output) if outputs else ()
        keywords = dict(params) if params and reader.is_table("param", params) else {}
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

            ins += reader.variables(
                "input", {NESTED_FILES: dict(enumerate(call.files))}, reader.input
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
            file = self._reader.output(written) if isinstance(written, str | os.PathLike) else None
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
        def new_specs() -> Specs:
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
            return self._reader.input(file)
        except ValueError:
            return FileSpec("")

    def _make_serializer(self) -> "Serializer":
        from batchyard.snapshot.serializer import Serializer

        handles = (Job, Value, Output, Temp, File, type(self._batch))
        self._serializer = Serializer(
            self._root,
            self._reader.result_of,
            handles,
            files=(File, Output),
            roots_of=self._roots_of,
        )
        self._serializer.environment = self._environment
        return self._serializer

    def _roots_of(self, job: int) -> Roots:
        call = self.specs.kinds[job].call
        return call.roots if call else frozenset()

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
        if self._reader.has_temp:
            outputs = self._reader.place_temps(outputs, name)
        parents = self._reader.after(after) if isinstance(after, Value) or after else ()
        group = self._groups.setdefault(group, group)
        spec = JobSpec(
            name, group, options, script, call, inputs, outputs, params, parents, place, shown
        )
        job = self.revisions.add(spec)
        if self._causes:
            self.faults += [fault_at(place, name, cause) for cause in self._causes]
            self._causes.clear()
        if call:
            self._unfinished.append(job)
        return job


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and 0 < len(name.strip()) <= _LONGEST_NAME
