"""A job's options: one table says how each is read, and whether it is part of the fingerprint."""

import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct, structs

from batchyard.runtime.protocol import is_url

from . import units
from .errors import nearest
from .states import REASONS
from .text import checked, is_variable

if TYPE_CHECKING:
    from .provisions import Mount

PROVISIONS = frozenset({"image", "conda", "requirements", "secrets", "mounts"})
"""The options that a supervisor must provide."""
_MOST_STEPS = 100
_MEMORY_PER_CORE = {"lowmem": units.GIB, "standard": 4 * units.GIB, "highmem": 7 * units.GIB}


class Options(Struct, frozen=True, cache_hash=True):
    """Options as parsed. `OPTIONS` describes each; counts of cores and GPUs are in thousandths."""

    cpu: int = 1000
    nodes: int = 1
    ranks: int = 0
    """In all. 0 is one on each node."""
    gpus: int = 0
    memory: int | str = 0
    disk: int = 0
    time: float = 0.0
    later_memory: tuple[int | str, ...] = ()
    later_time: tuple[float, ...] = ()
    """With `later_memory`: what the retries get, where the option was given as a list."""
    files: tuple[str, ...] = ()
    files_folder: str = ""
    """Those of `files` that lie in this folder are placed as if it were the project's."""
    setup: str = ""
    image: str = ""
    conda: tuple[str, ...] = ()
    """Specs, or one file. What counts for reuse is the packages that they are locked to."""
    requirements: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    secrets: tuple[tuple[str, str], ...] = ()
    """References, never values."""
    mounts: "tuple[Mount, ...]" = ()
    cwd: str = ""
    shell: str = "bash"
    strict: bool = True
    retries: int = 0
    retry_on: tuple[int | str, ...] = ()
    machine_retries: int = 5
    spot: bool = False
    checkpoint: bool = False
    allow_failure: bool = False
    always_run: bool = False
    cache: bool = True
    store: bool = False
    keep_temps: bool = True
    stage_in: str = ""
    isolate: bool = True
    track: tuple[str, ...] = ()
    limit: tuple[tuple[str, int], ...] = ()
    on: str = ""
    settings: tuple[tuple[str, Any], ...] = ()
    given: frozenset[str] = frozenset()
    """The names of the options that were set, which a default does not replace."""

    @property
    def all_ranks(self) -> int:
        return self.ranks or self.nodes

    @property
    def ranks_per_node(self) -> int:
        return -(-self.all_ranks // self.nodes)

    @property
    def memory_bytes(self) -> int:
        if isinstance(self.memory, str):
            return _MEMORY_PER_CORE[self.memory] * self.cpu * self.ranks_per_node // 1000
        return self.memory

    @property
    def steps(self) -> int:
        """How many retries it takes to reach the last `memory` and `time`."""
        return max(len(self.later_memory), len(self.later_time))

    def for_retry(self, number: int) -> "Options":
        """The options after so many of the job's own failures. A list's last value stays.

        >>> parse_options({"time": ["1m", "5m"]})[0].for_retry(3).time
        300.0
        """
        if not (number and self.steps):
            return self
        memory = (self.memory, *self.later_memory[:number])[-1]
        return structs.replace(self, memory=memory, time=(self.time, *self.later_time[:number])[-1])

    def over(self, defaults: "Options") -> "Options":
        """These options, with `defaults` for those not given. Dicts but `limit` merge by key."""
        if not defaults.given:
            return self
        changes = {name: getattr(defaults, name) for name in defaults.given - self.given}
        for name in {"env", "secrets", "settings"} & defaults.given & self.given:
            merged = dict(getattr(defaults, name) + getattr(self, name))
            changes[name] = tuple(sorted(merged.items()))
        return structs.replace(self, given=self.given | defaults.given, **changes)


def _above_zero(parse: Callable[[object], float]) -> Callable[[object], float]:
    def parse_above_zero(value: object) -> float:
        if not (number := parse(value)):
            raise ValueError("must be above 0")
        return number

    return parse_above_zero


def _gpus(value: object) -> int:
    gpus = units.parse_thousandths(value)
    if gpus > 1000 and gpus % 1000:
        raise ValueError(f"{value!r} is neither a share of one GPU nor a whole number of them")
    return gpus


def _memory(value: object) -> int | str:
    if isinstance(value, str) and value in _MEMORY_PER_CORE:
        return value
    return units.parse_size(value)


def parse_flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"must be true or false, not {value!r}")
    return word in ("true", "yes", "on", "1")


def _count(value: object) -> int:
    if not str(value).strip().isdecimal():
        raise ValueError(f"must be a whole number from 0, not {value!r}")
    return int(str(value))


def _text(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise ValueError(f"must be text, not {value!r}")
    return checked(text)


def _word(value: object) -> str:
    if not (text := _text(value)).strip():
        raise ValueError("is empty")
    return text


def _texts(value: object) -> tuple[str, ...]:
    return tuple(map(_text, value)) if isinstance(value, list | tuple) else (_text(value),)


def _stage_in(value: object) -> str:
    if value not in ("link", "copy"):
        raise ValueError(f'must be "link" or "copy", not {value!r}')
    return str(value)


def _items(value: object) -> list[object]:
    """A list may come as text in brackets, from a flag or a cell."""
    if isinstance(value, str) and (listed := re.fullmatch(r"\s*\[(.*)\]\s*", value)):
        return [item.strip("\"' ") for item in listed[1].split(",")]
    return list(value) if isinstance(value, list | tuple) else [value]


def _retry_on(value: object) -> tuple[int | str, ...]:
    causes: list[int | str] = []
    for word in (str(item).strip() for item in _items(value)):
        if word not in REASONS and not (word.isdecimal() and 0 < int(word) < 256):
            hint = nearest(word, REASONS)
            raise ValueError(
                f"{word!r} is neither an exit code from 1 to 255 nor a reason"
                + (hint or f"; those are {', '.join(REASONS)}")
            )
        causes.append(word if word in REASONS else int(word))
    if not causes:
        raise ValueError("is empty; for no retries, set retries to 0")
    return tuple(causes)


def _files(value: object) -> tuple[str, ...]:
    paths = {path if is_url(path) else os.path.normpath(_word(path)) for path in _texts(value)}
    return tuple(sorted(paths))


def _pairs(value: object, read: Callable[[object], object]) -> tuple[tuple[str, Any], ...]:
    if not isinstance(value, Mapping):
        raise ValueError(f"must be a dict of names and values, not {value!r}")
    return tuple(sorted((_word(name), read(item)) for name, item in value.items()))


def _env(value: object) -> tuple[tuple[str, str], ...]:
    pairs = _pairs(value, lambda item: str(item) if isinstance(item, int | float) else _text(item))
    for name, text in pairs:
        if not is_variable(name):
            raise ValueError(f'"{name}" cannot be the name of a variable')
        if len(text.encode()) > 100_000:
            raise ValueError(f'"{name}" is over 100,000 bytes; pass it as a param or a file')
    return pairs


def _provision(name: str, read: Callable[[object], object]) -> Callable[[object], object]:
    def parse(value: object) -> object:
        from . import provisions

        return getattr(provisions, f"parse_{name}")(read(value))

    return parse


class _Table(dict[str, object]):
    """A dict inside `settings`, which must be hashable as all options are."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


def _setting(value: object) -> object:
    if isinstance(value, Mapping):
        return _Table(_pairs(value, _setting))
    if isinstance(value, list | tuple):
        return tuple(map(_setting, value))
    return value if value is None or isinstance(value, int | float) else _text(value)


class Option(NamedTuple):
    """How one option is read. Every parser also takes text, as a batch file or a flag gives it."""

    parse: Callable[[object], object]
    shape: type
    """`str`, `bool`, `list` or `dict`: how it is written."""
    help: str
    fingerprinted: bool = False
    grows: bool = False
    """Whether a list gives each retry the next value. `Options` keeps those as `later_NAME`."""


OPTIONS = {
    "cpu": Option(_above_zero(units.parse_thousandths), str, "Cores: 2, 0.5 or 250m."),
    "nodes": Option(_above_zero(_count), str, "Machines to run on together, on Slurm."),
    "ranks": Option(_above_zero(_count), str, "Processes for srun or mpirun, each with cpu cores."),
    "gpus": Option(_gpus, str, "GPUs: 2, or a share of one."),
    "memory": Option(
        _memory,
        str,
        "Memory: 4GiB, 500M, lowmem, standard or highmem; [8G, 32G] for a retry.",
        grows=True,
    ),
    "disk": Option(units.parse_size, str, "Scratch space, where the target allots it."),
    "time": Option(
        _above_zero(units.parse_duration),
        str,
        "Time limit: 90s, 1h30m or 01:30:00; [4h, 24h] for a retry.",
        grows=True,
    ),
    "files": Option(_files, list, "Project files and folders to put in the scratch folder."),
    "setup": Option(lambda v: "\n".join(_texts(v)), list, "Shell lines to run first.", True),
    "image": Option(_provision("image", _text), str, "The container image to run in.", True),
    "conda": Option(
        _provision("conda", _texts), list, "Conda specs, an environment.yml, or a pixi file."
    ),
    "requirements": Option(
        _provision("requirements", _texts), list, "Python packages, or a requirements.txt.", True
    ),
    "env": Option(_env, dict, "Environment variables.", True),
    "secrets": Option(
        _provision("secrets", lambda value: value),
        dict,
        "A variable or a path, and where its value is: env:, file:, aws: or gcp:.",
    ),
    "mounts": Option(
        _provision("mounts", _texts),
        list,
        "A folder or bucket to mount: SOURCE:/path[:ro] or NAME=SOURCE.",
        True,
    ),
    "cwd": Option(_word, str, "The folder to start in, in place of the scratch folder.", True),
    "shell": Option(_word, str, "The program that runs the script.", True),
    "strict": Option(parse_flag, bool, "Run the script under set -euo pipefail.", True),
    "stage_in": Option(
        _stage_in, str, "link or copy: put its inputs side by side in a folder of its own.", True
    ),
    "isolate": Option(parse_flag, bool, "Give a Python job a process of its own.", True),
    "track": Option(
        lambda v: tuple(sorted(set(map(_word, _texts(v))))),
        list,
        "Installed Python packages whose versions count for reuse.",
    ),
    "retries": Option(_count, str, "Further attempts after the job's own failures."),
    "retry_on": Option(_retry_on, list, "The only exit codes and reasons that are retried."),
    "machine_retries": Option(_count, str, "Further attempts after a lost or preempted machine."),
    "spot": Option(parse_flag, bool, "Use machines that may be taken away, where there are any."),
    "checkpoint": Option(
        parse_flag, bool, "Give the job a folder that its next attempt finds again."
    ),
    "allow_failure": Option(parse_flag, bool, "Let the batch succeed even if this job fails."),
    "always_run": Option(parse_flag, bool, "Run even when a parent failed."),
    "cache": Option(parse_flag, bool, "Reuse the job when nothing has changed."),
    "store": Option(
        parse_flag, bool, "Share its result through the store, and take it from there."
    ),
    "keep_temps": Option(parse_flag, bool, "Keep its Temp outputs when their readers are done."),
    "limit": Option(
        lambda v: _pairs(v, _above_zero(_count)),
        dict,
        "LABEL=N: run at most N jobs with that label at once.",
    ),
    "on": Option(_word, str, "This job's target."),
    "settings": Option(lambda v: _pairs(v, _setting), dict, "Overrides of the target's settings."),
}


def parse_options(written: Mapping[str, object]) -> tuple[Options, list[str]]:
    """The options that could be read, and a fault for each other one. None means not given.

    >>> parse_options({"cpu": 2, "memroy": "1G"})[1]
    ['there is no option "memroy"; did you mean "memory"?']
    """
    parsed: dict[str, Any] = {}
    faults = []
    for name, value in written.items():
        if name not in OPTIONS:
            known = (*OPTIONS, "name", "inputs", "outputs", "params", "after")
            hint = "; each job names its own" if name == "log" else ""
            hint = hint or nearest(ALIASES.get(name, name), known)
            faults.append(f'there is no option "{name}"{hint}')
        elif value is not None:
            try:
                parsed |= _parse(name, value)
            except (ValueError, OverflowError) as error:
                faults.append(f"{name}: {error}")
    return Options(given=frozenset(parsed), **parsed), faults


def _parse(name: str, value: object) -> dict[str, object]:
    option = OPTIONS[name]
    if not option.grows:
        return {name: option.parse(value)}
    values = tuple(map(option.parse, _items(value)))
    if not 0 < len(values) <= _MOST_STEPS:
        raise ValueError(f"a list must have from 1 to {_MOST_STEPS} values")
    return {name: values[0], f"later_{name}": values[1:]}


# What other runners call the same thing.
ALIASES = {
    "threads": "cpu",
    "ntasks": "ranks",
    "tasks": "ranks",
    "cores": "cpu",
    "mem": "memory",
    "mem_mb": "memory",
    "timeout": "time",
    "runtime": "time",
    "storage": "disk",
    "depends_on": "after",
    "container": "image",
    "volumes": "mounts",
}
