"""Serves a snapshot of the user's modules to `import`."""

import linecache
import os
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

from .untracked import Untracked, is_user_file

Snapshot = dict[str, tuple[str, bytes | None, list[str] | None]]
"""For each module: its path, its source (none in a namespace package), a package's folders."""

_SNAPSHOTS_KEPT = 8
_relocations: list[tuple[str, str]] = []
"""For each package that was placed elsewhere: the prefix of its paths there, and its folder."""


def stamp_of(path: str) -> tuple[int, int] | None:
    """The size of a file and its time of modification, if it exists."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def relocated(snapshot: Snapshot, data: dict[str, bytes]) -> Snapshot:
    """Write packages' data files to a temporary folder, and place those packages there."""
    import atexit
    import shutil
    import tempfile

    top = tempfile.mkdtemp(prefix="batchyard-packages-")
    atexit.register(shutil.rmtree, top, ignore_errors=True)
    for path, content in data.items():
        os.makedirs(os.path.dirname(top + path), exist_ok=True)
        with open(top + path, "wb") as file:
            file.write(content)
    packages = {
        name.partition(".")[0]
        for name, (_, _, folders) in snapshot.items()
        if any(os.path.isdir(top + folder) for folder in folders or ())
    }
    _relocations.extend((top, f) for name in packages for f in snapshot[name][2] or ())
    return snapshot | {
        name: (path and top + path, source, folders and [*(top + f for f in folders), *folders])
        for name, (path, source, folders) in snapshot.items()
        if name.partition(".")[0] in packages
    }


def is_relocated(here: object, original: object) -> bool:
    """Whether `here` is the job's path for what the script knows as `original`."""
    return any(
        str(here) == f"{top}{original}" and f"{original}/".startswith(folder + os.sep)
        for top, folder in _relocations
        if isinstance(original, str | os.PathLike)
    )


def show_lines(path: str, lines: list[str]) -> None:
    """Make tracebacks quote `lines`, whatever the file at `path` holds by now."""
    # An entry with no time stamp is never checked against the disk.
    linecache.cache[path] = (0, None, lines, path)


class _Loader(SourceFileLoader):
    """Runs given bytes as the file at `path`, and neither reads nor writes cached bytecode."""

    def __init__(self, name: str, path: str, source: bytes, importer: "Importer") -> None:
        super().__init__(name, path)
        self._source = source
        self._importer = importer

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def get_code(self, fullname: str | None) -> CodeType:
        code = compile(self._source, self.path, "exec", dont_inherit=True)
        self._importer.untracked.served = code
        return code

    def show(self) -> None:
        """Make tracebacks quote these bytes."""
        text = self.get_source(self.name) or ""
        show_lines(self.path, [line + "\n" for line in text.split("\n")])

    def exec_module(self, module: ModuleType) -> None:
        self.show()
        importer, untracked = self._importer, self._importer.untracked
        before = os.getcwd(), untracked.reading
        # On another machine the project's folder may not exist.
        if os.path.isdir(importer.root):
            os.chdir(importer.root)
        untracked.reading = "" if self.name in importer.seen else os.path.dirname(self.path)
        try:
            super().exec_module(module)
        finally:
            untracked.reading = before[1]
            os.chdir(before[0])


class Importer:
    """A meta path finder for one snapshot at a time. It notes the user files read from disk."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.untracked = Untracked(root)
        self.snapshot: Snapshot = {}
        self.seen: Collection[str] = ()
        """The modules that the driver had imported, so that it knew their constants."""
        self.on_import: dict[str, Callable[[], None]] = {}
        """What to do once an installed module has been imported."""
        self._key: object = None
        self._served: set[str] = set()
        self._parked: dict[object, dict[str, ModuleType]] = {}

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

    def take_untracked(self) -> dict[str, str]:
        """The user's untracked files since the last call, with their SHA-256."""
        untracked_files, are_loaded = self.untracked.take()
        if are_loaded:
            # Any user module may hold on to one, and would hide it from the next call.
            self._unload()
        return untracked_files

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
                if name in self.on_import and isinstance(spec.loader, SourceFileLoader):
                    self._follow_up(spec.loader, self.on_import[name])
                return self._from_disk(spec)
        return None

    def note_imported(self, names: Collection[str]) -> None:
        """For packages that have come into `sys.modules` without being executed."""
        for name, then in list(self.on_import.items()):
            if name.partition(".")[0] in names and name in sys.modules:
                then()

    def once_imported(self, name: str, then: Callable[[], None]) -> None:
        if name in sys.modules:
            then()
        else:
            self.on_import[name] = then

    @staticmethod
    def _follow_up(loader: SourceFileLoader, then: Callable[[], None]) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            then()

        loader.exec_module = exec_module  # type: ignore[method-assign]

    def _from_disk(self, spec: ModuleSpec) -> ModuleSpec:
        folders = spec.submodule_search_locations
        if not spec.origin and folders and all(map(is_user_file, folders)):
            self._served.add(spec.name)
        if not (spec.has_location and spec.origin and os.path.isfile(spec.origin)):
            return spec
        if not is_user_file(spec.origin):
            return spec
        is_source = isinstance(spec.loader, SourceFileLoader)
        source = self.untracked.note(spec.origin, is_extension=not is_source)
        return self._serve(spec.name, spec.origin, source, folders) if is_source else spec

    def _serve(
        self, name: str, path: str, source: bytes | None, folders: list[str] | None
    ) -> ModuleSpec:
        self._served.add(name)
        if source is None:
            spec = ModuleSpec(name, None)
        else:
            spec = ModuleSpec(name, _Loader(name, path, source, self), origin=path)
            spec.has_location = True
        spec.submodule_search_locations = None if folders is None else list(folders)
        return spec
