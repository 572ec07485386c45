"""Gathers like attempts into arrays, and says when one should go out. It reads no clock."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import Generic, TypeVar

from .pool import UNLIMITED

_T = TypeVar("_T")
_QUIET = 0.05
"""When no job is running, an array goes out after this many seconds without a new attempt."""
_LONGEST_HOLD = 30.0
_CEILING_HOLDS = 30.0


def chunks(items: Sequence[str], size: int) -> list[list[str]]:
    """`items` in lists of at most `size`, for a call that takes only so many ids."""
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


class _Line(Generic[_T]):
    def __init__(self, now: float) -> None:
        self.items: dict[str, _T] = {}
        self.first = self.last = now
        self.is_rest = False
        """Whether these attempts are left over from a full array."""


class Gathering(Generic[_T]):
    """Attempts that are not yet submitted, in a line for each shape.

    >>> gathering = Gathering(wait=1.0)
    >>> for key in "abc":
    ...     gathering.add("small", key, key.upper(), now=0.0)
    >>> gathering.take(0.0, most=9, queued={}), gathering.take(1.0, most=2, queued={})
    (None, ('small', ['A', 'B']))
    """

    def __init__(self, wait: float) -> None:
        self._wait = wait
        self._lines: dict[Hashable, _Line[_T]] = {}
        self._shapes: dict[str, Hashable] = {}

    def __len__(self) -> int:
        return len(self._shapes)

    def add(self, shape: Hashable, key: str, item: _T, now: float) -> None:
        line = self._lines.get(shape) or self._lines.setdefault(shape, _Line(now))
        line.items[key], line.last = item, max(line.last, now)
        line.first = min(line.first, now)
        self._shapes[key] = shape

    def remove(self, key: str) -> bool:
        if key not in self._shapes:
            return False
        shape = self._shapes.pop(key)
        del self._lines[shape].items[key]
        if not self._lines[shape].items:
            del self._lines[shape]
        return True

    def take(
        self, now: float, most: int, queued: Mapping[Hashable, int], room: int = UNLIMITED
    ) -> tuple[Hashable, list[_T]] | None:
        """The next array that is due, of at most `most`, and of at most `room` for now.

        `queued` has each shape that is at the provider, with how many of it have yet to start.
        """
        for shape, line in self._lines.items():
            size = min(len(line.items), most, room)
            if size == most or line.is_rest:
                due = now
            elif queued.get(shape, 0) > size:
                # These could not start before the others anyway, so one later call loses nothing.
                due = line.first + _LONGEST_HOLD
            elif queued:
                due = line.first + self._wait
            else:
                due = min(line.first + self._wait, line.last + _QUIET)
            if size and due <= now:
                line.first, line.is_rest = now, size == most
                taken = list(islice(line.items.items(), size))
                for key, _ in taken:
                    self.remove(key)
                return shape, [item for _, item in taken]
        return None


class Ceiling:
    """Learns from refusals how many attempts a provider will hold at once.

    >>> ceiling = Ceiling()
    >>> ceiling.refused(held=10, size=100, now=0.0)
    >>> ceiling.room(held=10, now=1.0), ceiling.room(held=10, now=31.0)
    (50, 110)
    """

    def __init__(self) -> None:
        self._most = UNLIMITED
        self._since = 0.0

    def refused(self, held: int, size: int, now: float) -> None:
        self._most, self._since = max(held + size // 2, 1), now

    def room(self, held: int, now: float) -> int:
        # The user's other jobs count against the same limit, and they end.
        if self._most < UNLIMITED and now >= self._since + _CEILING_HOLDS:
            self._most, self._since = 2 * self._most, now
        return max(self._most - held, 0)
