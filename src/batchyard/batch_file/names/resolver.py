"""Resolves the names in one entry's text, noting which variables it uses and what is wrong."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from batchyard.batch_file.names.patterns import Pattern
from batchyard.batch_file.names.scope import NameFault, Scope
from batchyard.core.errors import InvalidInput
from batchyard.readers.nodes import Faults
from batchyard.readers.text import MIB
from batchyard.readers.typed import Text

MOST_FILLED = 256 * MIB
"""Characters in all of a batch's texts once they are filled in, beyond `FILLED_PER_JOB`."""
FILLED_PER_JOB = 2048
_MOST_IN_ONE_JOB = 64 * MIB


class Resolver:
    """`subject` starts its messages. `fixed` are the entry's own params, which hide other names."""

    def __init__(
        self, subject: str, scope: Scope, faults: Faults, fixed: Mapping[str, str] | None = None
    ) -> None:
        self.scope = scope
        self.failures = 0
        self.patterns: list[Pattern] = []
        self._characters = 0
        self.used: list[int] = []
        """The places of the variables in patterns that make one row's job differ from another's."""
        self.subject, self._faults, self._fixed = subject, faults, fixed or {}

    def fault(self, line: int, cause: str) -> None:
        self._faults.add(line, self.subject + cause)
        self.failures += 1

    def too_much_text(self, line: int, most: int) -> InvalidInput:
        return self._faults.fatal(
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
            if name in self._fixed:
                return self._fixed[name]
            with self.checking(text.line):
                if (place := self.scope.find(name)) is not None:
                    return place
                if isinstance(value := self.scope.params.get(name), str):
                    return value
                if value is not None:
                    raise NameFault(f"{{{name}}} is a list, where one value is needed")
                if not free:
                    raise NameFault(self.scope.missing(name))
                if self.scope.suggestion(name):
                    raise NameFault(f"{self.scope.missing(name)} To keep the braces, double them")
            return None

        pattern = Pattern(text, resolve)
        self.patterns.append(pattern)
        self._characters += pattern.size(lambda place: 0, 1)
        if self._characters > _MOST_IN_ONE_JOB:
            raise self.too_much_text(text.line, _MOST_IN_ONE_JOB)
        if counts:
            self.used += pattern.names
        return pattern
