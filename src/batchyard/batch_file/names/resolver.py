"""Resolves the names in one entry's text, noting which variables it uses and what is wrong."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from batchyard.batch_file.names.module import Member, Module
from batchyard.batch_file.names.patterns import Pattern, placeholders
from batchyard.batch_file.names.scope import NameFault, Scope, Source
from batchyard.core.errors import InvalidInput
from batchyard.readers.text import MIB, quoted, warn
from batchyard.readers.typed import Text

MOST_FILLED = 256 * MIB
"""Characters in all of a batch's texts once they are filled in, beyond `FILLED_PER_JOB`."""
FILLED_PER_JOB = 2048
_MOST_IN_ONE_JOB = 64 * MIB


class Resolver:
    """`subject` starts its messages."""

    def __init__(self, subject: str, module: Module, sources: Sequence[Source] = ()) -> None:
        self.subject, self.module = subject, module
        self.scope = Scope(sources, module.params)
        self.fixed: dict[str, str] = {}
        """The entry's own params, which hide other names."""
        self.failures: list[str] = []
        self.patterns: list[Pattern] = []
        self.used: list[int] = []
        """The places of the variables in patterns that make one row's job differ from another's."""
        self._characters = [0]

    @classmethod
    def of(cls, member: Member, sources: Sequence[Source] = ()) -> "Resolver":
        resolver = cls(member.subject, member.module, sources)
        resolver.fixed = {
            str(key): str(value)
            for key, value in member.entry.params.items()
            if isinstance(value, Text) and not placeholders(value, member.module.params)
        }
        return resolver

    def within(self, module: Module) -> "Resolver":
        """For what a caller wrote for this entry: the same rows and notes, but the caller's params."""
        if module is self.module:
            return self
        other = copy.copy(self)
        other.module, other.scope, other.fixed = (
            module,
            Scope(self.scope.sources, module.params),
            {},
        )
        return other

    def fault(self, line: int, cause: str) -> None:
        self.module.faults.add(line, self.subject + cause)
        self.failures.append(cause)

    def warn(self, line: int, cause: str) -> None:
        warn(f"{self.module.faults.place(line)}: {self.subject}{cause}".removeprefix(": "))

    def too_much_text(self, line: int, most: int) -> InvalidInput:
        return self.module.faults.fatal(
            line,
            f"{self.subject}with its params and columns filled in, this is more than the limit of "
            f"{most // MIB} MiB of text; put long values in a file, and make that an input",
        )

    @contextmanager
    def checking(self, line: int) -> Iterator[None]:
        try:
            yield
        except NameFault as fault:
            self.fault(line, str(fault))

    def pattern(self, text: Text, *, free: bool = False, counts: bool = True) -> Pattern:
        """In `free` text, braces around a name that is like no known one are left alone."""

        def resolve(name: str) -> int | str | None:
            if name in self.fixed:
                return self.fixed[name]
            with self.checking(text.line):
                if (place := self.scope.find(name)) is not None:
                    return place
                if isinstance(value := self.scope.params.get(name), str):
                    return value
                if value is not None:
                    kind = "a list" if isinstance(value, list) else "a mapping"
                    raise NameFault(f"{{{name}}} is {kind}, where one value is needed")
                if not free or "." in name:
                    raise NameFault(self.scope.missing(name))
                if self.scope.has_one_like(name):
                    cause = self.scope.missing(name)
                    stop = "" if cause.endswith("?") else "."
                    raise NameFault(f"{cause}{stop} To keep the braces, double them")
            return None

        pattern = Pattern(text, resolve, self.scope.params)
        pattern.faults = self.module.faults
        self.patterns.append(pattern)
        self._characters[0] += pattern.size(lambda place: 0, 1)
        if self._characters[0] > _MOST_IN_ONE_JOB:
            raise self.too_much_text(text.line, _MOST_IN_ONE_JOB)
        if counts:
            self.used += pattern.names
        return pattern

    def whole(self, text: str) -> object:
        """The list or mapping that a text such as `{ks}` stands for, if it does."""
        value = self.scope.params.get(text[1:-1]) if text[:1] + text[-1:] == "{}" else None
        return None if isinstance(value, str) else value

    def texts(self, text: Text) -> list[str]:
        """A text that has only params, filled in. Raises an empty InvalidInput after a fault."""
        if isinstance(whole := self.whole(text), list):
            return whole
        before, filled = len(self.failures), self.pattern(text).fill(())
        if len(self.failures) > before:
            raise InvalidInput
        return [filled]

    def text(self, text: Text) -> str:
        if len(filled := self.texts(text)) != 1:
            raise InvalidInput(f"{quoted(text)} is a list, where one value is needed")
        return filled[0]
