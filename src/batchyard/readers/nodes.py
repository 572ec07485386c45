"""Values that know their lines, and the faults found among them. It needs no parser."""

from msgspec import Struct

from batchyard.core.errors import InvalidInput
from batchyard.readers.text import MIB

MOST_VALUES = 1_000_000
"""With each alias and each included file counted as all that it stands for."""
MOST_TEXT = 32 * MIB
"""Characters, counted in the same way."""


class Node(Struct, gc=False):
    """A value and its line, which in a mapping is the line of its key. None is no value at all."""

    value: "str | list[Node] | dict[str, Node] | None"
    line: int = 0


class Null(str):
    """`null` or `~` without quotes. It stays text wherever text is wanted."""


class Faults:
    """Gathers what is wrong with one file, to report all of it at once and in order."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._found: dict[str, tuple[int, int]] = {}
        self._files = {label: 0}

    def of(self, label: str) -> "Faults":
        """Those of another file, which are reported together with these."""
        other = Faults(label)
        other._found, other._files = self._found, self._files
        self._files.setdefault(label, len(self._files))
        return other

    def __len__(self) -> int:
        return len(self._found)

    def place(self, line: int) -> str:
        return f"{self.label}, line {line}" if line else self.label

    def add(self, line: int, cause: str) -> None:
        message = f"{self.place(line)}: {cause}" if self.label else cause
        self._found.setdefault(message, (self._files[self.label], line))

    def take(self) -> list[str]:
        """The messages so far, which are then forgotten."""
        found = sorted(self._found, key=self._found.__getitem__)
        self._found.clear()
        return found

    def fatal(self, line: int, cause: str) -> InvalidInput:
        """The error to raise for a fault after which nothing more can be checked."""
        self.add(line, cause)
        return InvalidInput(*self.take())


class Sizes:
    """Counts what has been read against the limits. Files that include each other share one."""

    def __init__(self) -> None:
        self.bytes = self.values = self.characters = 0

    def add(self, values: int, characters: int, faults: Faults, line: int) -> None:
        self.values += values
        self.characters += characters
        if self.values > MOST_VALUES or self.characters > MOST_TEXT:
            raise faults.fatal(
                line,
                "with aliases and included files written out it has more than the limit of "
                f"{MOST_VALUES:,} values or {MOST_TEXT // MIB} MiB of text; "
                "move long lists to a sheet",
            )
