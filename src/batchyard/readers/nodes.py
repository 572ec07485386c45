"""Values that know their lines, and the faults found among them. It needs no parser."""

from msgspec import Struct

from batchyard.core.errors import InvalidInput


class Node(Struct, gc=False):
    """A value and its line, which in a mapping is the line of its key. None is no value at all."""

    value: "str | list[Node] | dict[str, Node] | None"
    line: int = 0


class Faults:
    """Gathers what is wrong with one file, to report all of it at once and in order."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._found: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._found)

    def place(self, line: int) -> str:
        return f"{self.label}, line {line}" if line else self.label

    def add(self, line: int, cause: str) -> None:
        self._found.setdefault(f"{self.place(line)}: {cause}" if self.label else cause, line)

    def take(self) -> list[str]:
        """The messages so far, which are then forgotten."""
        found, self._found = self._found, {}
        return sorted(found, key=found.__getitem__)

    def fatal(self, line: int, cause: str) -> InvalidInput:
        """The error to raise for a fault after which nothing more can be checked."""
        self.add(line, cause)
        return InvalidInput(*self.take())
