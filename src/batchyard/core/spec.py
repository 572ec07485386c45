"""Frozen job specs: what every way of writing a job comes down to.

A path here is normalised, and relative to the project's folder if it lies inside it, so that a
project can be moved. It may be a URL, and then has no slash at its end either.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from .arguments import ShownCall
from .call import Call, Keys
from .options import Options

STATE_FOLDER = ".batchyard"
STAMP = ".attempt"
"""A file in a `Temp` directory that says which attempt made it. Cleaning leaves it there, so that
a job that reads only that, as Hail's `depends_on` does, has no `Temp` remade."""
COPY = """\
if [ -d "$source" ]; then cp -RLp "$source/." "$copy"
elif [ -n "$source" ]; then
    for suffix in "${suffixes[@]}"; do cp -Lp "$source$suffix" "$copy$suffix"; done
fi"""
"""The script of every `save`. Within one service the driver has the copy made there instead."""

Shape = Literal["one", "list", "dict"]


class FileSpec(Struct, frozen=True, gc=False):
    """A file, a directory or a group. An optional input that was left blank has no path."""

    path: str
    directory: bool = False
    optional: bool = False
    suffixes: tuple[str, ...] = ()
    either: bool = False
    """Whether it may be a file or a directory, as a member of a directory output or its copy."""

    @property
    def stem(self) -> str:
        """The path that a group's members start with. Empty for anything else."""
        return self.path if self.suffixes else ""

    @property
    def members(self) -> Sequence[str]:
        if not self.path:
            return ()
        return [self.path + suffix for suffix in self.suffixes] if self.suffixes else (self.path,)


class ResultOf(Struct, frozen=True, gc=False):
    """A Python job's return value among a script's params."""

    job: int
    keys: Keys = ()


class Variable(Struct, frozen=True, gc=False):
    """An input or output, whose items are `FileSpec`s, or a script's param (text or `ResultOf`)."""

    name: str
    items: tuple[Any, ...]
    shape: Shape = "one"
    keys: tuple[str | int, ...] = ()

    def paths(self) -> object:
        """Of an input or output, for JSON: a path, a list, or a dict's `keys` and `items`."""
        if self.shape == "one":
            return self.items[0].path
        paths = [file.path for file in self.items]
        return paths if self.shape == "list" else {"keys": self.keys, "items": paths}


class JobSpec(Struct, frozen=True, gc=False):
    """One job. Other jobs are named by their index in the batch."""

    name: str
    group: str
    options: Options
    script: str = ""
    call: Call | None = None
    inputs: tuple[Variable, ...] = ()
    outputs: tuple[Variable, ...] = ()
    params: tuple[Variable, ...] = ()
    after: tuple[int, ...] = ()
    place: str = ""
    """Where it was written, for messages."""
    shown: ShownCall | None = None
    """A Python job's arguments, for people."""
    expand: Callable[[], Sequence["JobSpec"]] | None = None
    """Set on a placeholder, which stands for jobs that are known only when `after` has finished."""
    sheets: tuple[str, ...] = ()
    """Of a placeholder: the outputs that `expand` reads, which are made again if they were removed."""
    refusal: str = ""
    """Set on a job that came up during the run and cannot be run. It fails with this message."""
    log: str = ""
    """Where to publish what it prints."""

    def fault(self, cause: str) -> str:
        return fault_at(self.place, self.name, cause)

    def results_needed(self) -> Iterator[tuple[int, bool]]:
        """Each job whose return value this one takes, and whether it stands in a list."""
        if self.call:
            for need in self.call.needs:
                yield need.job, need.listed
        for param in self.params:
            for item in param.items:
                if type(item) is ResultOf:
                    yield item.job, param.shape != "one"


def fault_at(place: str, job: str, cause: str) -> str:
    return f'{place}: job "{job}": {cause}' if place else f'job "{job}": {cause}'


def files_of(variables: Sequence[Variable]) -> list[tuple[Variable, FileSpec, str]]:
    """Every single path of `variables`, a group's members too."""
    found = []
    for variable in variables:
        for file in variable.items:
            if file.suffixes:
                found += [(variable, file, path) for path in file.members]
            elif file.path:
                found.append((variable, file, file.path))
    return found


def is_temp(output: str) -> bool:
    """Whether an output is a `Temp`, and so is not published."""
    return output.startswith(STATE_FOLDER + "/")


def group_of(name: str) -> str:
    """The group that a job is counted in.

    >>> group_of("align/a"), group_of("chunk-17"), group_of("index")
    ('align', 'chunk', 'index')
    """
    head, slash, _ = name.partition("/")
    return (head if slash else name.rstrip("0123456789").rstrip("-_. ")) or "jobs"


def matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    """A test for job names. A pattern is a name, a glob, or what stands before a slash.

    >>> [name for name in ("align/a", "aligned", "call") if matcher(["align", "c*"])(name)]
    ['align/a', 'call']
    """
    if not patterns:
        return lambda name: False
    import fnmatch
    import re

    forms = (
        f"{re.escape(pattern.rstrip('/'))}(?:/|\\Z)|{fnmatch.translate(pattern)}"
        for pattern in patterns
    )
    return re.compile("|".join(forms)).match
