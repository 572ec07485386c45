"""Tells the user's code from installed code, and serves a snapshot of it to `import`."""

import os
import site
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

Snapshot = dict[str, tuple[str, bytes | None, list[str] | None]]
"""For each module: its path, its source (none in a namespace package), a package's folders."""

_SNAPSHOTS_KEPT = 8


@cache
def _installed_folders() -> tuple[str, ...]:
    ours = sys.modules[__name__.partition(".")[0]].__path__[0]
    folders = [os.path.dirname(os.__file__), ours]
    # On Windows and in some old virtual environments this list holds the bare prefix too.
    folders += [folder for folder in site.getsitepackages() if folder != sys.prefix]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


@cache
def is_user_file(path: str) -> bool:
    """Whether `path` lies outside the standard library, installed packages and batchyard.

    >>> is_user_file(os.__file__)
    False
    """
    if path.startswith("<frozen "):
        return False
    if {"site-packages", "dist-packages", "lib-dynload"} & set(path.split(os.sep)):
        return False
    return not (os.path.realpath(path) + os.sep).startswith(_installed_folders())


def show_lines(path: str, lines: list[str]) -> None:
    """Make tracebacks quote `lines`, whatever the file at `path` holds by now."""
    import linecache

    # An entry with no time stamp is never checked against the disk.
    linecache.cache[path] = (0, None, lines, path)


class _Loader(SourceFileLoader):
    """Runs given bytes as the file at `path`, and neither reads nor writes cached bytecode."""

    def __init__(self, name: str, path: str, source: bytes, root: str) -> None:
        super().__init__(name, path)
        self._source = source
        self._root = root

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)

    def show(self) -> None:
        """Make tracebacks quote these bytes."""
        text = self.get_source(self.name) or ""
        show_lines(self.path, [line + "\n" for line in text.split("\n")])

    def exec_module(self, module: ModuleType) -> None:
        self.show()
        before = os.getcwd()
        # On another machine the project's folder may not exist.
        if os.path.isdir(self._root):
            os.chdir(self._root)
        try:
            super().exec_module(module)
        finally:
            os.chdir(before)


class Importer:
    """A meta path finder for one snapshot at a time. It notes the user files read from disk."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._key: object = None
        self.snapshot: Snapshot = {}
        self._served: set[str] = set()
        self._parked: dict[object, dict[str, ModuleType]] = {}
        self._strays: dict[str, str] = {}
        self._extensions: dict[str, str] = {}

    def switch(self, key: object, snapshot: Snapshot) -> None:
        """Serve `snapshot` from now on. The last one's modules wait aside for their next turn."""
        if key == self._key:
            return
        self._parked[self._key] = self._unload()
        self._key, self.snapshot = key, snapshot
        for name, module in self._parked.pop(key, {}).items():
            sys.modules[name] = module
            self._served.add(name)
            if isinstance(loader := getattr(module, "__loader__", None), _Loader):
                loader.show()
        if len(self._parked) > _SNAPSHOTS_KEPT:
            del self._parked[next(iter(self._parked))]

    def take_strays(self) -> dict[str, str]:
        """The user files imported from disk since the last call, with their SHA-256."""
        strays, self._strays = self._strays, {}
        if strays:
            # Any user module may hold on to a stray, and would hide it from the next call.
            self._unload()
        # An extension cannot be unloaded, so any later call may be using it.
        return strays | self._extensions

    def _unload(self) -> dict[str, ModuleType]:
        served, self._served = self._served, set()
        return {name: sys.modules.pop(name) for name in served if name in sys.modules}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self.snapshot:
            return self._serve(name, *self.snapshot[name])
        for finder in sys.meta_path:
            if isinstance(finder, Importer) or not hasattr(finder, "find_spec"):
                continue
            if spec := finder.find_spec(name, path, target):
                return self._from_disk(spec)
        return None

    def _from_disk(self, spec: ModuleSpec) -> ModuleSpec:
        folders = spec.submodule_search_locations
        if not spec.origin and folders and all(map(is_user_file, folders)):
            self._served.add(spec.name)
        if not (spec.has_location and spec.origin and os.path.isfile(spec.origin)):
            return spec
        if not is_user_file(spec.origin):
            return spec
        import hashlib

        with open(spec.origin, "rb") as file:
            source = file.read()
        is_source = isinstance(spec.loader, SourceFileLoader)
        noted = self._strays if is_source else self._extensions
        noted[spec.origin] = hashlib.sha256(source).hexdigest()
        return self._serve(spec.name, spec.origin, source, folders) if is_source else spec

    def _serve(
        self, name: str, path: str, source: bytes | None, folders: list[str] | None
    ) -> ModuleSpec:
        self._served.add(name)
        if source is None:
            spec = ModuleSpec(name, None)
        else:
            spec = ModuleSpec(name, _Loader(name, path, source, self._root), origin=path)
            spec.has_location = True
        spec.submodule_search_locations = None if folders is None else list(folders)
        return spec
