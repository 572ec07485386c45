"""A set of paths that says quickly whether another path touches any of them."""

from collections.abc import Iterator


def upward(path: str) -> Iterator[str]:
    """
    >>> list(upward("/a/b/c"))
    ['/a/b/c', '/a/b', '/a']
    """
    while path:
        yield path
        path = path[: max(path.rfind("/"), 0)]


class Footprint:
    """
    >>> paths = Footprint()
    >>> paths.add("/a/b")
    >>> [paths.overlaps(path) for path in ("/a", "/a/b", "/a/b/c", "/a/c")]
    [True, True, True, False]
    """

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._with_folders: set[str] = set()

    def add(self, path: str) -> None:
        self._paths.add(path)
        for each in upward(path):
            if each in self._with_folders:
                break
            self._with_folders.add(each)

    def overlaps(self, path: str) -> bool:
        """Whether `path` is one of the paths, holds one, or lies in one."""
        return path in self._with_folders or not self._paths.isdisjoint(upward(path))
