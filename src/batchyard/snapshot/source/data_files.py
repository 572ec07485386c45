"""Finds the data files in the user's packages, which travel with the modules and may count."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath

from batchyard.snapshot.source.bytecode import FINDS_FILES, Uses
from batchyard.snapshot.source.modules import Module

_MOST_BYTES = 64 << 20
_MOST_FILES = 2000
_CODE_ENDINGS = (".py", ".pyc", ".pyi", ".pyx", ".so", ".ipynb", "py.typed")
_MENTIONS_FILES = re.compile("|".join(FINDS_FILES).encode())


@dataclass(frozen=True)
class DataFile:
    path: str
    label: str
    """Its path from the folder that holds the package."""
    stamp: tuple[int, int]
    """Its size and time of modification."""
    content: bytes | None
    """None if it is too large to travel."""

    @property
    def digest(self) -> str:
        data = repr(self.stamp).encode() if self.content is None else self.content
        return hashlib.sha256(data).hexdigest()[:32]


def _paths(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
        paths = (os.path.join(parent, n) for n in names if n[0] != ".")
        yield from (p for p in paths if not p.endswith(_CODE_ENDINGS) and os.path.isfile(p))


class DataFiles:
    """The data files of each package. A file is read again only when its stamp has changed."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._known: dict[str, DataFile] = {}

    def of(self, modules: Iterable[Module]) -> list[DataFile]:
        """Those of the packages among `modules`, if any of the modules looks for files."""
        modules = list(modules)
        if not any(_MENTIONS_FILES.search(module.source or b"") for module in modules):
            return []
        packages = [each for each in modules if "." not in each.name and each.source is not None]
        return [
            file
            for package in packages
            for folder in package.folders or ()
            # A project that is itself a package holds its inputs and results too.
            if not (self._root + os.sep).startswith(folder + os.sep)
            for file in self._in(folder)
        ]

    def _in(self, folder: str) -> Iterator[DataFile]:
        stamps = {p: ((s := os.stat(p)).st_size, s.st_mtime_ns) for p in _paths(folder)}
        room = _MOST_BYTES
        for count, path in enumerate(sorted(stamps, key=lambda path: (stamps[path][0], path))):
            room -= stamps[path][0]
            if path not in self._known or self._known[path].stamp != stamps[path]:
                content = None
                if room >= 0 and count < _MOST_FILES and os.access(path, os.R_OK):
                    with open(path, "rb") as file:
                        content = file.read()
                label = os.path.relpath(path, os.path.dirname(folder))
                self._known[path] = DataFile(path, label, stamps[path], content)
            yield self._known[path]


def may_be_read(files: list[DataFile], code: list[Uses], values: list[object]) -> list[DataFile]:
    """The files that this `code`, with constants of these `values`, may read when it is called."""
    names = {os.path.basename(text) for uses in code for text in uses.texts}
    places = [os.fspath(value) for value in values if isinstance(value, PurePath | str)]
    named = [file for file in files if os.path.basename(file.path) in names]
    is_vague = any(
        uses.finds_files and not any(os.path.basename(f.path) in uses.base_names for f in named)
        for uses in code
    )
    in_reach = [
        file
        for file in files
        if is_vague
        or any(
            (file.path + os.sep).startswith(os.path.join(place, ""))
            and len(place) > len(file.path) - len(file.label)
            for place in places
        )
    ]
    return list(dict.fromkeys([*named, *in_reach]))
