"""A Python job's arguments as people read them. They are never part of a fingerprint."""

from msgspec import Struct

Cell = bool | int | float | str | tuple[str] | None
"""A plain value as it is, or a description of any other value, alone in a tuple."""
_LONGEST_VALUE, _LONGEST_CALL = 60, 200


def shortened(text: str, most: int) -> str:
    """
    >>> shortened("data/samples/a.txt", 13)
    'data/...a.txt'
    """
    half = (most - 3) // 2
    return text if len(text) <= most else f"{text[:half]}...{text[-half:]}"


class ShownCall(Struct, array_like=True, frozen=True, gc=False):
    """A function's name and its arguments. One that has no name is keyed by its position, from 1.

    >>> print(ShownCall("train", {"1": "a", "lr": 0.9, "data": ("<ndarray 9x2>",)}))
    train('a', lr=0.9, data=<ndarray 9x2>)
    """

    function: str
    arguments: dict[str, Cell]
    """After a config object come its fields, under names such as `config.lr`."""

    @property
    def whole_arguments(self) -> dict[str, Cell]:
        """Without the fields."""
        cells = self.arguments
        return {
            name: cell
            for name, cell in cells.items()
            if "." not in name or type(cells.get(name.partition(".")[0])) is not tuple
        }

    def __str__(self) -> str:
        words, room = [], _LONGEST_CALL
        for name, cell in self.whole_arguments.items():
            text = shortened(cell[0] if isinstance(cell, tuple) else repr(cell), _LONGEST_VALUE)
            words.append(text if name.isdecimal() else f"{name}={text}")
            if (room := room - len(words[-1])) < 0:
                words[-1] = "..."
                break
        return f"{self.function}({', '.join(words)})"
