"""Gives each path one absolute spelling, so that two routes to a file are seen to meet."""

import os
import stat
from collections.abc import Callable


class Locator:
    def __init__(self, absolute: Callable[[str], str], relative: Callable[[str], str]) -> None:
        self.has_met_url = False
        self._absolute, self._relative = absolute, relative
        self._folders = {"": ""}
        self._missing: set[str] = set()

    def locate(self, path: str) -> str:
        """The path with the links among its folders resolved."""
        where = self._absolute(path)
        cut = where.rfind("/")
        folder = where[:cut]
        real = self._folders.get(folder)
        if real is None:
            if where[0] != "/":
                return self._locate_url(where)
            real = self._resolve(folder)
        return where if real == folder else real + where[cut:]

    def _locate_url(self, url: str) -> str:
        """A `Temp` keeps one spelling, wherever it is kept."""
        self.has_met_url = True
        path = self._relative(url)
        return url if path == url else self.locate(f"{self._absolute('.')}/{path}")

    def follow(self, path: str) -> str:
        """The same, and if the path is itself a link, where that leads."""
        where = self.locate(path)
        return os.path.realpath(where) if where[0] == "/" and os.path.islink(where) else where

    def _resolve(self, folder: str) -> str:
        above, _, name = folder.rpartition("/")
        real_above = self._folders[above] if above in self._folders else self._resolve(above)
        real = f"{real_above}/{name}"
        try:
            if real_above in self._missing:
                self._missing.add(real)
            elif stat.S_ISLNK(os.lstat(real).st_mode):
                real = os.path.realpath(real)
        except OSError:
            self._missing.add(real)
        self._folders[folder] = real
        return real
