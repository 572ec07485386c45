"""Gives each path one absolute spelling, so that two routes to a file are seen to meet."""

import os
import stat
from collections.abc import Callable

from batchyard.runtime.protocol import is_url

_LONGEST_KEY = 1024


def normal_url(text: str) -> str:
    """An object's name is free text, so only the slash that marks a directory is dropped.

    >>> normal_url("S3://bucket/a//b/")
    's3://bucket/a//b'
    """
    scheme, _, rest = text.partition("://")
    scheme, (place, _, name) = scheme.lower(), rest.partition("/")
    if scheme in ("https", "http"):
        if "@" in place:
            raise ValueError("a URL must not hold a user or a password, as it is recorded")
        from urllib.parse import urlsplit

        try:
            _ = urlsplit(text).port
        except ValueError as error:
            raise ValueError(f'"{text}" is not a valid URL: {error}') from None
        if not place or not name or text[-1] == "/":
            raise ValueError(f'"{text}" names no file, and a web server cannot list a directory')
    elif scheme == "ssh":
        if "@" in place or ":" in place or not place:
            raise ValueError(f'"{text}" must begin with the name of a target, not with a host')
        if not {"", ".", ".."}.isdisjoint(name.removesuffix("/").split("/")):
            raise ValueError(f'"{text}" needs a plain absolute path after its target\'s name')
    elif scheme not in ("s3", "gs"):
        hint = {"gcs": "; write gs://", "s3a": "; write s3://", "file": "; write file:///"}
        raise ValueError(
            f'"{text}" is not an s3://, gs://, ssh:// or https:// URL{hint.get(scheme, "")}'
        )
    elif not (
        place.isascii() and place.replace("-", "").replace(".", "").replace("_", "").isalnum()
    ):
        raise ValueError(f'"{text}" does not begin with the name of a bucket')
    elif rest == place:
        raise ValueError(f'"{text}" is a whole bucket; add a name, or a / for all that it holds')
    elif not {".", ".."}.isdisjoint(name.split("/")):
        raise ValueError(f'"{text}" has . or .. in it, which mean nothing in a bucket')
    elif len(name.encode()) > _LONGEST_KEY:
        raise ValueError(
            f'"{text:.80}..." is longer than the {_LONGEST_KEY:,} bytes of an object\'s name'
        )
    return f"{scheme}://{rest}".rstrip("/")


class Locator:
    def __init__(self, absolute: Callable[[str], str], relative: Callable[[str], str]) -> None:
        self.has_met_url = False
        self._absolute, self._relative = absolute, relative
        self._folders = {"": ""}
        self._missing: set[str] = set()

    def locate(self, path: str) -> str:
        """The path with the links among its folders resolved."""
        where = self._absolute(path)
        folder, _, name = where.rpartition("/")
        real = self._folders.get(folder)
        if real is None:
            if is_url(where):
                return self._locate_url(where)
            real = self._resolve(folder)
        return where if real == folder else f"{real}/{name}"

    def _locate_url(self, url: str) -> str:
        """A `Temp` keeps one spelling, wherever it is kept."""
        self.has_met_url = True
        path = self._relative(url)
        return url if path == url else self.locate(f"{self._absolute('.')}/{path}")

    def follow(self, path: str) -> str:
        """The same, and if the path is itself a link, where that leads."""
        where = self.locate(path)
        return os.path.realpath(where) if not is_url(where) and os.path.islink(where) else where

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
