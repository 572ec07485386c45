"""Says what a target's name stands for."""

from collections.abc import Callable

from batchyard.core.targets import Target


def target_finder(root: str, on: str | None) -> Callable[[str], Target]:
    """The finder takes a name, or "" for the run's own target: `on`, or else the default."""

    def find(name: str) -> Target:
        name = name or on or "local"
        return Target(name, name)

    return find
