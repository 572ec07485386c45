"""One batch file as it is used: the one that is run, or one inclusion of another."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchyard.batch_file.names.patterns import Params, Pattern
from batchyard.readers import batch_file as written
from batchyard.readers.nodes import Faults, Node
from batchyard.readers.text import quoted
from batchyard.readers.typed import Text


class Reference(NamedTuple):
    """`JOB.OUTPUT`, with the job's full name, and where it was written."""

    job: str
    output: str
    line: int
    module: "Module"


class Member(NamedTuple):
    """An entry under its full name, such as `qc/stats`."""

    name: str
    entry: written.Entry
    module: "Module"

    @property
    def subject(self) -> str:
        """How a message about it starts. One that was made of flags has no name to give."""
        return f"job {quoted(self.name)}: " if self.entry.line else ""

    @property
    def each(self) -> list[written.Source]:
        """With a sheet's bare path spelt out."""
        each: list[written.Source] = written.as_list(self.entry.each)
        return [written.EachRow(s, line=s.line) if isinstance(s, Text) else s for s in each]


class Given(NamedTuple):
    """An input's files and references, each with the module in which it was written."""

    items: list[tuple["Module", Any]]
    is_list: bool


@dataclass(eq=False)
class Module:
    file: written.BatchFile
    faults: Faults
    params: Params
    root: str
    """The folder of the file that is run."""
    folder: str = ""
    """Its own, starting at `root`."""
    prefix: str = ""
    caller: "Module | None" = None
    include: written.Include | None = None
    inputs: Mapping[str, Given] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)
    """Those of the whole batch."""

    @property
    def defaults(self) -> dict[str, Node]:
        return self.file.defaults.options if self.file.defaults else {}

    def outwards(self) -> Iterator["Module"]:
        """This one, its caller, and so on."""
        yield self
        if self.caller:
            yield from self.caller.outwards()

    def reference(self, text: Text) -> Reference:
        """An entry's name may hold dots too."""
        name, output = self.prefix + text, ""
        if name not in self.members and "." in text:
            name, _, output = name.rpartition(".")
        return Reference(name, output, text.line, self)

    def given(self, value: object) -> Given:
        """An input as it was written, with what the caller gave in place of each `{input: NAME}`."""
        items: list[tuple[Module, Any]] = []
        is_list = isinstance(value, list)
        for item in written.as_list(value):
            if not isinstance(item, written.ModuleInput):
                items.append((self, item))
            elif given := self.inputs.get(item.name):
                items += given.items
                is_list |= given.is_list
        return Given(items, is_list)

    def with_params(self, text: str, other: str | None = None) -> str:
        """A first look at a text, before its row is known. Any other name becomes `other`."""

        def resolve(name: str) -> str | None:
            # A value that is longer than any path could only fill the memory.
            return value[:4096] if isinstance(value := self.params.get(name), str) else other

        return Pattern(text[:4096], resolve, self.params).fill(())

    def beside(self, path: str) -> str:
        """A path of an included file's own, such as a script's, as seen from the batch's folder."""
        if not self.folder or path[:1] in "/~" or "://" in path:
            return path
        return os.path.join(self.folder, path)
