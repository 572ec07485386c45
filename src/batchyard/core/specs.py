"""The specs of a batch by index, packed so that a million jobs take little memory.

Most jobs of a large batch are of a few kinds, and differ only in their paths, params and arguments.
The first job of a kind is kept whole. Each later one is a row of bytes, from which its spec is
built when it is asked for.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import overload

from msgspec import Struct, msgpack, structs

from .arguments import Cell, ShownCall
from .call import NO_PARTS
from .options import Options
from .spec import FileSpec, JobSpec, Variable, files_of

FIRST_PACKED = 10_000
"""Earlier jobs are kept whole, as unpacking costs time and a small batch has memory to spare."""
_MOST_ITEMS, _LONGEST_ARGUMENTS = 64, 4096
"""A larger job is kept whole, as it would be slow to unpack."""
_MOST_KINDS = _MOST_RECENT = 1000

Texts = tuple[list[str], list[str], list[str]]
"""The paths of a job's outputs, those of its inputs, and its params."""
_CallRow = tuple[bytes, str, dict[str, Cell]]
_Row = tuple[list[str], list[str], list[str], tuple[int, ...], str, _CallRow | None]
"""A job's `Texts`, `after`, log and arguments. An output that has the job's name is left empty,
so that the two are one string in memory."""
_encode_into, _decode = msgpack.Encoder().encode_into, msgpack.Decoder(_Row).decode


class _Head(Struct, array_like=True, gc=False):
    """The start of a row, which is quicker to decode than all of it."""

    outputs: list[str]


_head_of = msgpack.Decoder(_Head).decode


def _encode(row: _Row) -> bytes:
    """`encode` would leave room to spare in each row, as much again as a short one takes."""
    _encode_into(row, buffer := bytearray())
    return bytes(buffer)


class Specs(Sequence[JobSpec]):
    """Like a list of specs. `names`, `kinds` and `output_paths` are quicker than whole specs."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.kinds: list[JobSpec] = []
        """For each job, a spec that is its own but for the name, and for the values of its paths,
        params, arguments, `after` and log. So it has the job's options, group and script."""
        self._rows: list[bytes | None] = []
        """None for a job that is its own kind."""
        self._known_kinds: dict[tuple[object, ...], JobSpec] = {}
        self._recent: dict[int, JobSpec] = {}

    @classmethod
    def of(cls, specs: Iterable[JobSpec]) -> "Specs":
        """`specs` itself if it is a `Specs`. Others are kept whole."""
        if isinstance(specs, Specs):
            return specs
        kinds = list(specs)
        return cls._from([spec.name for spec in kinds], kinds, [None] * len(kinds))

    @classmethod
    def _from(cls, names: list[str], kinds: list[JobSpec], rows: list[bytes | None]) -> "Specs":
        specs = cls()
        specs.names, specs.kinds, specs._rows = names, kinds, rows
        return specs

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[JobSpec]:
        return map(_unpacked, self.names, self.kinds, self._rows)

    @overload
    def __getitem__(self, job: int) -> JobSpec: ...

    @overload
    def __getitem__(self, job: slice) -> "Specs": ...

    def __getitem__(self, job: int | slice) -> "JobSpec | Specs":
        if isinstance(job, slice):
            # Another thread may be adding a job, whose name comes last.
            job = slice(*job.indices(len(self.names)))
            return self._from(self.names[job], self.kinds[job], self._rows[job])
        if (row := self._rows[job]) is None:
            return self.kinds[job]
        if (spec := self._recent.get(job)) is None:
            if len(self._recent) >= _MOST_RECENT:
                self._recent.clear()
            spec = self._recent[job] = _unpacked(self.names[job], self.kinds[job], row)
        return spec

    def __setitem__(self, job: int, spec: JobSpec) -> None:
        self.kinds[job], self._rows[job] = self._pack(job, spec)
        self.names[job] = spec.name
        self._recent.pop(job, None)

    def append(self, spec: JobSpec) -> int:
        """Returns its index."""
        job = len(self.names)
        kind, row = self._pack(job, spec)
        self.kinds.append(kind)
        self._rows.append(row)
        self.names.append(spec.name)
        return job

    def append_like(self, kind: JobSpec, name: str, texts: Texts) -> int:
        """Like `append`, for a script of this `kind` that has no `after` and no log."""
        outputs, inputs, params = texts
        if name in outputs:
            outputs[outputs.index(name)] = ""
        self._rows.append(_encode((outputs, inputs, params, (), "", None)))
        self.kinds.append(kind)
        self.names.append(name)
        return len(self.names) - 1

    def extend(self, specs: "Specs") -> None:
        self.kinds += specs.kinds
        self._rows += specs._rows
        self.names += specs.names

    def truncate(self, length: int) -> None:
        del self.names[length:], self.kinds[length:], self._rows[length:]
        self._recent.clear()

    def with_options(self, options_of: Callable[[str, JobSpec], Options]) -> "Specs":
        """A copy, in which each job has the options that are given for its name and kind."""
        changed: dict[tuple[int, Options], JobSpec] = {}
        kinds = []
        for name, kind in zip(self.names, self.kinds, strict=True):
            key = id(kind), options_of(name, kind)
            if key not in changed:
                changed[key] = structs.replace(kind, options=key[1])
            kinds.append(changed[key])
        return self._from(self.names[:], kinds, self._rows[:])

    def output_paths(self, job: int) -> list[str]:
        """Every single one, a group's members too."""
        if (row := self._rows[job]) is None:
            return [path for _, _, path in files_of(self.kinds[job].outputs)]
        paths = _head_of(row).outputs
        if "" in paths:
            paths[paths.index("")] = self.names[job]
        return paths

    def output(self, job: int, name: str) -> Variable | FileSpec | None:
        """The job's output of that name: its file, or the variable if that is a list or a dict."""
        place, row, outputs = 0, self._rows[job], self.kinds[job].outputs
        for variable in outputs:
            if variable.name == name:
                if variable.shape != "one":
                    return self[job].outputs[outputs.index(variable)]
                file: FileSpec = variable.items[0]
                return _at(file, _head_of(row).outputs[place] or self.names[job]) if row else file
            if row:
                place += sum(len(file.members) for file in variable.items)
        return None

    def may_have_parents(self, job: int) -> bool:
        kind = self.kinds[job]
        return bool(self._rows[job] is None or kind.inputs or kind.after or kind.options.files)

    def _pack(self, job: int, spec: JobSpec) -> tuple[JobSpec, bytes | None]:
        if job < FIRST_PACKED or not (parts := _taken_apart(spec)):
            return spec, None
        try:
            if kind := self._known_kinds.get(parts[0]):
                return kind, None if kind is spec else _encode(parts[1])
        except (TypeError, ValueError):  # A subclass of str, say, or a path that is not UTF-8.
            return spec, None
        if len(self._known_kinds) >= _MOST_KINDS:
            self._known_kinds.clear()
        self._known_kinds[parts[0]] = spec
        return spec, None


def _taken_apart(spec: JobSpec) -> tuple[tuple[object, ...], _Row] | None:
    """A key for the job's kind, and its row. None if it must be kept whole."""
    if spec.expand or spec.refusal or spec.sheets or len(spec.after) > _MOST_ITEMS:
        return None
    key: list[object] = [spec.group, spec.options, spec.script, spec.place]
    key += (not spec.after, not spec.log, len(spec.outputs), len(spec.inputs))
    outputs: list[str] = []
    inputs: list[str] = []
    params: list[str] = []
    for variables, paths in ((spec.outputs, outputs), (spec.inputs, inputs)):
        for variable in variables:
            if len(variable.items) > _MOST_ITEMS:
                return None
            key += (variable.name, variable.shape, variable.keys, len(variable.items))
            for file in variable.items:
                key += (file.directory, file.optional, file.suffixes, file.either)
                if file.suffixes:
                    paths += [file.path + suffix for suffix in file.suffixes]
                else:
                    paths.append(file.path)
    for variable in spec.params:
        key += (variable.name, variable.shape, variable.keys, len(variable.items))
        params += variable.items
    if len(params) > _MOST_ITEMS:
        return None
    for param in params:
        if type(param) is not str:
            return None
    if spec.name in outputs:
        outputs[outputs.index(spec.name)] = ""
    arguments = None
    if call := spec.call:
        if call.needs or call.parts or call.extra or call.files or call.paths or call.initializer:
            return None
        if len(call.arguments) > _LONGEST_ARGUMENTS or not spec.shown:
            return None
        key += (id(call.function), call.parts is NO_PARTS, call.unstable, call.roots)
        key += (spec.shown.function, *[blob.key for blob in call.shared])
        arguments = call.arguments, call.digest, spec.shown.arguments
    return tuple(key), (outputs, inputs, params, spec.after, spec.log, arguments)


def _unpacked(name: str, kind: JobSpec, row: bytes | None) -> JobSpec:
    if row is None:
        return kind
    outputs, inputs, params, after, log, arguments = _decode(row)
    if "" in outputs:
        outputs[outputs.index("")] = name
    call = shown = None
    if arguments and kind.call and kind.shown:
        call = structs.replace(kind.call, arguments=arguments[0], digest=arguments[1])
        shown = ShownCall(kind.shown.function, arguments[2])
    return structs.replace(
        kind,
        name=name,
        call=call,
        inputs=_files_at(kind.inputs, inputs) if inputs else kind.inputs,
        outputs=_files_at(kind.outputs, outputs) if outputs else kind.outputs,
        params=_params_of(kind.params, params) if params else kind.params,
        after=after,
        log=log,
        shown=shown,
    )


def _at(file: FileSpec, path: str) -> FileSpec:
    """A file like `file`, whose first member is `path`."""
    if file.suffixes:
        path = path.removesuffix(file.suffixes[0])
    return FileSpec(path, file.directory, file.optional, file.suffixes, file.either)


def _files_at(variables: tuple[Variable, ...], paths: list[str]) -> tuple[Variable, ...]:
    found, place = [], 0
    for variable in variables:
        files = []
        for file in variable.items:
            files.append(_at(file, paths[place]))
            place += len(file.suffixes) or 1
        found.append(Variable(variable.name, tuple(files), variable.shape, variable.keys))
    return tuple(found)


def _params_of(variables: tuple[Variable, ...], texts: list[str]) -> tuple[Variable, ...]:
    found, place = [], 0
    for variable in variables:
        items = tuple(texts[place : place + len(variable.items)])
        found.append(Variable(variable.name, items, variable.shape, variable.keys))
        place += len(items)
    return tuple(found)
