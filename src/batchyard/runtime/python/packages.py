"""Finds the installed distribution behind each imported module, and its version.

`importlib.metadata` takes longer to do that than many a job takes to run.
"""

from __future__ import annotations

import os
import sys
from functools import cache, lru_cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

_IGNORED = sys.stdlib_module_names | {"batchyard", "cloudpickle"}
"""With the standard library, what every job imports whatever its function is."""


def canonical(name: str) -> str:
    """
    >>> canonical("Scikit_Learn")
    'scikit-learn'
    """
    return name.lower().replace("_", "-").replace(".", "-")


@lru_cache(maxsize=1)
def imported(count: int) -> dict[str, str]:
    """The `versions` of this process's `count` modules. In a fork, a pass over them copies pages."""
    return versions(sys.modules)


def versions(modules: Mapping[str, object]) -> dict[str, str]:
    """The version of each distribution that one of `modules` comes from, by its name."""
    found = {}
    # A private module is part of another, or a hook that Python loads as it starts.
    names = [n for n in list(modules) if "." not in n and n[:1] != "_" and n not in _IGNORED]
    for name in names:
        try:
            # Not `getattr`, which would load a lazy module.
            attributes = object.__getattribute__(modules.get(name), "__dict__")
        except AttributeError:
            continue
        if isinstance(file := attributes.get("__file__"), str):
            if owner := _owner(name, file):
                found[owner[0]] = owner[1]
        elif "__path__" in attributes:  # Several distributions may share a namespace package.
            names += [inner for inner in list(modules) if inner.rpartition(".")[0] == name]
    return found


def installed(path: Sequence[str]) -> dict[str, str]:
    """The version of each distribution that an import along `path` would find now."""
    found = (_distributions.__wrapped__(folder or ".") for folder in reversed(path))
    return {name: version for each in found for name, version, _ in each}


@cache
def _distributions(folder: str) -> list[tuple[str, str, str]]:
    """The name, version and metadata folder of each that is installed there."""
    try:
        entries = sorted(os.listdir(folder))
    except OSError:
        return []
    found = []
    for entry in entries:
        stem, _, ending = entry.rpartition(".")
        if ending in ("dist-info", "egg-info") and "-" in stem:
            name, version = stem.split("-")[:2]
            found.append((canonical(name), version, f"{folder}/{entry}"))
    return found


def _lines(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return b"\n" + file.read() + b"\n"
    except OSError:
        return None


@cache
def _owner(module: str, file: str) -> tuple[str, str] | None:
    depth = 1 + module.count(".") + os.path.basename(file).startswith("__init__.")
    folder = file.rsplit("/", depth)[0]
    entry, guess = os.fsencode(f"\n{file[len(folder) + 1 :]},"), canonical(module)
    # The likeliest first, as each costs a read: sklearn is scikit-learn, and yaml is pyyaml.
    likeliest = sorted(
        _distributions(folder), key=lambda d: (d[0] != guess, guess[-4:] not in d[0])
    )
    for name, version, metadata in likeliest:
        if (record := _lines(f"{metadata}/RECORD")) is not None:
            if entry in record:
                return name, version
        elif name == guess or f"\n{module}\n".encode() in (
            _lines(f"{metadata}/top_level.txt") or b""
        ):
            return name, version
    return None
