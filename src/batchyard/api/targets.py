"""Says what a target's name stands for: a back end, with settings checked against its own type."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin

import msgspec

from batchyard.backends import backend_class, backend_names, is_backend
from batchyard.backends.base import Context
from batchyard.core.errors import BatchyardError, InvalidInput, explained, nearest
from batchyard.core.options import OPTIONS, parse_options
from batchyard.core.pool import UNLIMITED
from batchyard.core.spec import STATE_FOLDER
from batchyard.core.targets import Target
from batchyard.driver.plan.destinations import Destination
from batchyard.journal.layout import Layout, make_state_folder
from batchyard.journal.sharing import group_of, share
from batchyard.journal.workdir import on_other_disks
from batchyard.readers import settings as reader
from batchyard.readers.settings import Key, Setting, Settings
from batchyard.readers.text import listed, quoted
from batchyard.runtime.base.loop import Loop
from batchyard.runtime.protocol import is_url

from . import session
from .run import TargetInfo


class Traced(NamedTuple):
    """A target, and where each thing in it came from."""

    target: Target
    origins: Mapping[Key, Setting]


def target_info(layout: Layout, default: str | None) -> TargetInfo:
    flags = session.current
    on = flags.on or (None if os.environ.get(reader.TARGET_VARIABLE) else default)
    target = target_finder(layout.root, on)("")
    with contextlib.closing(Loop()) as loop:
        context = Context(layout, loop, parallel=flags.parallel, read_only=True)
        most = Destination(target.name, target, context).capacity
    cpu = most.cpu / 1000 if most.cpu < UNLIMITED else None
    memory = most.memory if most.memory < UNLIMITED else None
    settings = backend_class(target.backend).Settings.__struct_fields__
    return TargetInfo(
        name=target.name, backend=target.backend, cpu=cpu, memory=memory, settings=settings
    )


def target_finder(root: str, on: str | None, workers: int | None = None) -> Callable[[str], Target]:
    """The finder takes a name, or "" for the run's own target: `on`, or else the default."""
    flags = session.current.settings
    workers = session.current.workers if workers is None else workers
    read = cache(lambda: reader.read_settings(root, os.environ))

    def find(name: str) -> Target:
        own = read().choose(on, os.environ)
        if name in ("", own.value):
            return _with_workers(trace_target(own, read(), flags).target, workers)
        for_jobs = [flag for flag in flags if flag.lstrip().startswith("jobs.")]
        return trace_target(Setting(name, "on"), read(), for_jobs).target

    return find


def open_state_folder(root: str) -> None:
    """Make the project's `.batchyard/`, and share it or close it as the setting `group` says."""
    setting = reader.read_settings(root, os.environ).group
    group = reader.group_id(setting) if setting else None
    try:
        make_state_folder(state := os.path.join(root, STATE_FOLDER))
        if group != group_of(state):
            share(state, group, on_other_disks(root))
    except OSError as error:
        raise BatchyardError(f"cannot keep a journal: {explained(error)}") from None


def _with_workers(target: Target, workers: int | None) -> Target:
    """A back end without the setting has no use for it, and a batch must run there unchanged."""
    if workers is None or "workers" not in backend_class(target.backend).Settings.__struct_fields__:
        return target
    return msgspec.structs.replace(target, settings={**target.settings, "workers": workers})


def trace_target(chosen: Setting, settings: Settings, flags: Sequence[str]) -> Traced:
    """Lays `flags` over the environment, and that over the files. Raises all faults at once."""
    name = chosen.value
    from_files, from_flags = settings.targets.get(name, {}), reader.from_flags(flags)
    backend = _backend_of(chosen, {**from_files, **from_flags}, settings)
    kind = backend_class(backend)
    known = kind.Settings.__struct_fields__
    keys: list[Key] = [(key,) for key in known] + [("defaults", option) for option in OPTIONS]
    usual: dict[Key, Setting] = {
        (key,): Setting(os.environ[variable], variable, False)
        for key, variable in kind.usual_variables
        if os.environ.get(variable)
    }
    fallbacks = session.current.fallbacks.get(backend, {})
    merged = reader.overlaid({(key,): value for key, value in fallbacks.items()}, from_files)
    merged = reader.overlaid(merged, usual | reader.from_environment(name, keys, os.environ))
    merged = reader.overlaid(merged, from_flags)

    def origin(*start: str) -> Setting:
        found = [setting for key, setting in merged.items() if key[: len(start)] == start]
        return found[-1] if found else Setting(None, "")

    def fault(cause: str, *key: str) -> str:
        return f"{origin(*key).origin}: target {quoted(name)}: {cause}".removeprefix(": ")

    written = reader.nested({key: setting.value for key, setting in merged.items()})
    written.pop("backend", None)
    defaults = written.pop("defaults", {})
    faults = []
    if not isinstance(defaults, dict):
        faults.append(fault("defaults is a table, as in defaults.memory", "defaults"))
        defaults = {}
    for option, value in defaults.items():
        faults += [fault(cause, "defaults", option) for cause in parse_options({option: value})[1]]
    written.pop("jobs", None)
    jobs = []
    for path, setting in merged.items():
        if path[0] != "jobs":
            continue
        if len(path) < 3:
            faults.append(fault("write jobs.PATTERN.OPTION, as in jobs.align.memory", *path))
            continue
        options = reader.nested({path[2:]: _as_option(setting, path[2:])})
        faults += [fault(f"jobs.{path[1]}: {cause}", *path) for cause in parse_options(options)[1]]
        jobs.append((path[1], options))
    fields = msgspec.structs.fields(kind.Settings) if written else ()
    types = {field.name: field.type for field in fields}
    values = {}
    for key, value in written.items():
        if key not in types:
            hint = (
                nearest(key, [*known, "backend", "defaults", "jobs"])
                or f"; it has {listed(known, 40)}"
            )
            if key in OPTIONS:
                hint = f'; a default for its jobs is "defaults.{key}"'
            faults.append(fault(f"{backend} has no setting {quoted(key)}{hint}", key))
            continue
        try:
            values[key] = _fitted(value, types[key], origin(key).typed)
        except msgspec.ValidationError as error:
            cause = str(error)
            if get_origin(types[key]) is Literal:
                cause = f"{quoted(str(value))} is not one of {listed(get_args(types[key]))}"
            faults.append(fault(f"{key}: {cause}", key))
    cwd, workdir = defaults.get("cwd"), values.get("workdir")
    if is_url(str(cwd)) and isinstance(workdir, str) and not is_url(workdir):
        if workdir[:1] not in ("", "/", "~"):
            values["workdir"] = f"{str(cwd).rstrip('/')}/{workdir.removeprefix('./')}"
    try:
        kind.parse_settings(values)
    except ValueError as error:
        # A setting that was refused above may be all that it misses.
        key = str(error).partition(":")[0]
        if key in values or not faults:
            faults.append(fault(str(error), key))
    if faults:
        raise InvalidInput(*faults)
    return Traced(Target(name, backend, values, defaults, jobs), merged)


def _as_option(setting: Setting, key: Key) -> object:
    """A flag's text is read as TOML where the option takes a list or a table."""
    is_whole = len(key) == 1 and key[0] in OPTIONS and OPTIONS[key[0]].shape in (list, dict)
    return next(_readings(setting.value, setting.typed)) if is_whole else setting.value


def _backend_of(chosen: Setting, written: Mapping[Key, Setting], settings: Settings) -> str:
    name, given = chosen.value, written.get(("backend",))
    backend = str(given.value) if given else str(name)
    if is_backend(backend):
        return backend
    backends = backend_names()
    if given:
        hint = nearest(backend, backends) or f"; there are {listed(backends)}"
        raise InvalidInput(f"{given.origin}: there is no back end {quoted(backend)}{hint}")
    if name in settings.targets:
        place = next((setting.origin for setting in written.values()), reader.FILE_NAME)
        raise InvalidInput(
            f"{place}: target {quoted(name)} needs a backend, one of {listed(backends)}"
        )
    names = list(dict.fromkeys([*settings.targets, *backends]))
    hint = (
        nearest(name, names) or f"; there are {listed(names)}, and {reader.FILE_NAME} can add more"
    )
    place = "" if chosen.origin in ("on", "--on") else f"{chosen.origin}: "
    raise InvalidInput(f"{place}there is no target {quoted(name)}{hint}")


def _fitted(value: object, wanted: Any, typed: bool) -> object:
    """The first reading of `value` that a setting's type takes."""
    for reading in _readings(value, typed):
        with contextlib.suppress(msgspec.ValidationError):
            msgspec.convert(reading, wanted, strict=False)
            return reading
    return msgspec.convert(value, wanted, strict=False)


def _readings(value: object, typed: bool) -> Iterator[object]:
    if isinstance(value, str) and not typed and value.startswith(("[", "{")):
        import tomllib

        with contextlib.suppress(ValueError, RecursionError):
            yield tomllib.loads(f"value = {value}", parse_float=str)["value"]
    yield value
    if type(value) is int:
        yield str(value)  # An account or a project may be called 12345.
    if isinstance(value, str):
        yield [value]
