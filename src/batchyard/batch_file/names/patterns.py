"""Text with `{column}` in it: how it is filled in, and how far a cell may steer a path."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from batchyard.readers.nodes import Faults
from batchyard.readers.text import quoted

# ${NAME} belongs to the shell, and {{name}} stands for {name}.
_NAME = r"\w[\w -]*(?:\.\w[\w -]*)*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|(?<!\$)\{{((?![\d ]+\}}){_NAME})\}}")

Params = Mapping[str, str | list[str] | dict[str, Any]]
"""A nested value stands under its dotted name, and also inside the dict of each name above it."""
Values = Sequence[str]
"""One row's values, over all the sources of an `each`."""
Maker = Callable[[Values], Any]
"""Gives one argument of a job for a row."""


class RowFault(Exception):
    """One row cannot become a job, because of what stands on `line` of the file of `faults`."""

    def __init__(self, cause: str, line: int = 0, faults: Faults | None = None) -> None:
        super().__init__(cause)
        self.line, self.faults = line, faults


def _matches(text: str, params: Params) -> Iterator[re.Match[str]]:
    """A name with a dot is plain text, unless it starts with a param that has nested values."""
    for match in _PLACEHOLDER.finditer(text):
        head, dot, _ = match[0].strip("{}").partition(".")
        if not dot or isinstance(params.get(head), dict):
            yield match


def placeholders(text: str, params: Params) -> list[str]:
    """
    >>> placeholders("${HOME}/{sample}/{{raw}}.{Read ID}{cut.low}{a.b}", {"cut": {}})
    ['sample', 'Read ID', 'cut.low']
    """
    return [match[2] for match in _matches(text, params) if match[2]]


class Pattern:
    """`resolve` turns a name into a place in a row, into fixed text, or into None to leave it.

    >>> Pattern("{dir}/{sample}.bam", {"dir": "out", "sample": 1}.get, {}).fill(["x", "a"])
    'out/a.bam'
    """

    def __init__(
        self, text: str, resolve: Callable[[str], int | str | None], params: Params
    ) -> None:
        self.text = str(text)
        self.line: int = getattr(text, "line", 0)
        self.faults: Faults | None = None
        """Those of the file that it stands in."""
        self.names: dict[int, str] = {}
        """The places in a row that it draws on, with their names as written."""
        self.fixed: dict[str, str] = {}
        """The params that were put in, by name."""
        parts: list[str | int] = []
        end = 0
        for match in _matches(text, params):
            found = match[1] or resolve(match[2])
            parts += [text[end : match.start()], match[0] if found is None else found]
            end = match.end()
            if isinstance(found, int):
                self.names[found] = match[2]
            elif match[2] and found is not None:
                self.fixed[match[2]] = found
        self._parts = [*parts, text[end:]]

    @property
    def ends_in_name(self) -> bool:
        """Whether a cell or a param gives the path its last part, and so names the file."""
        return any(self.text.endswith(f"{{{n}}}") for n in (*self.names.values(), *self.fixed))

    def size(self, lengths: Callable[[int], int], rows: int) -> int:
        """How many characters it gives for `rows` rows, if `lengths` tells each place's total."""
        return sum(lengths(p) if isinstance(p, int) else len(p) * rows for p in self._parts)

    def fault(self, cause: str) -> RowFault:
        return RowFault(cause, self.line, self.faults)

    def fill(self, values: Values) -> str:
        return "".join([values[part] if isinstance(part, int) else part for part in self._parts])

    def fill_path(self, values: Values, what: str, optional: bool = False) -> str:
        """A path, in which no cell may be empty. An optional input then has no path at all."""
        for place, name in self.names.items():
            if not values[place]:
                if optional:
                    return ""
                raise self.fault(f"column {quoted(name)} is empty, and {what} needs it")
        return self.fill(values)

    def fill_output(self, values: Values, what: str, cells: Sequence[int]) -> str:
        """A path that the values at `cells` cannot lead out of the folder in the pattern."""
        path = self.fill_path(values, what)
        suspects = [
            place
            for place in self.names
            if place in cells
            and ("/" in values[place] or values[place][0] == "~" or not values[place].strip("."))
        ]
        if suspects:
            tame = self.fill(["x" if at in suspects else value for at, value in enumerate(values)])
            if _form(path) != _form(tame):
                culprit = suspects[0]
                raise self.fault(
                    f"column {quoted(self.names[culprit])} holds {quoted(values[culprit])}, which "
                    f"would lead {what} out of its place in {quoted(self.text)}; change the cell"
                )
        return path


def _form(path: str) -> tuple[object, ...]:
    """Where a path starts, how often it climbs, and whether it ends in a name of its own."""
    climbs = path.split("/").count("..")
    last = posixpath.basename(path.rstrip("/"))
    return (path[0] in "/~", "://" in path, climbs, path.endswith("/"), last == ".")
