"""Opens serialized Python calls, one after another in a warm interpreter.

A *code blob* is the blob of a function, a class or a large value: a pickle of `FORMAT` and the fields
of `CodeBlob`. A call's arguments are a pickle of `(args, params, bound)`; or, where they name code blobs,
files or other jobs' results, `LINKED` and a pickle of `(keys of code blobs, payload, behind)`. For each
result, `behind` has the keys of the code blobs to add if it refers to classes, and to any code.

None of these pickles names a module of ours.
"""

import io
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, BinaryIO

from .results import (
    Unpickler,
    code_in,
    dump_exception,
    dump_result,
    forget_classes,
    load_value,
    needs_unpickler,
    part_of,
)
from .settings import Merger, Undo, configure
from .sources import Importer, Snapshot, relocated, show_lines, stamp_of

__all__ = ["CallLoader", "dump_exception", "dump_result", "load_value"]

FORMAT = 2
LINKED = b"+"
NESTED_FILES = "files among the arguments"
"""The name of the input that holds them, by their numbers."""
FILE, OBJECT, SETTING = "file", "object", "setting"
"""With a number, links to a nested file, to an object of the function's, and to a setting."""
PART = "part"
"""With the number of a result and some keys, a link to a part of that result."""
_BYTES_KEPT = 64 << 20
_CODE_BLOBS_KEPT = 256


class CodeBlob:
    def __init__(self, key: str, open_blob: Callable[[str], BinaryIO]) -> None:
        with open_blob(key) as file:
            version, *fields = pickle.load(file)
        if version not in (1, FORMAT):
            raise RuntimeError(
                f"this call is stored in format {version}, and this batchyard reads {FORMAT}; "
                "use the same version of batchyard on both sides"
            )
        self.python: tuple[int, int] | None = fields[0]
        self.path: list[str] = fields[1]
        self.sources: str | None = fields[2]
        self.listing: str | None = fields[3]
        self.constants: bytes | None = fields[4]
        """What format 1 has in place of settings."""
        self.inner: tuple[str, ...] = fields[5]
        self.payload: bytes = fields[-1]
        more: dict[str, Any] = fields[6] if version > 1 else {}
        self.open_payload = partial(open_blob, more["payload"]) if "payload" in more else None
        """A large value's is a blob of its own, which is loaded straight from its file."""
        self.is_linked: bool = more.get("linked", False)
        """Whether the payload is four pickles: settings, their objects, the value, and all objects."""
        self.imports: Sequence[str] = more.get("imports", ())
        """The modules that the settings are for, in the order in which to import them."""
        self.seen: Sequence[str] = more.get("seen", ())
        self.libraries: dict[str, Any] = more.get("libraries", {})
        self.data: tuple[str, dict[str, tuple[int, int]]] | None = more.get("data")
        """The key of packages' data files, and the size and time that each has on disk."""
        self.is_simple = not (self.inner or self.is_linked or needs_unpickler(self.payload))
        if self.python not in (None, sys.version_info[:2]):
            raise RuntimeError(
                "the function was compiled by Python {}.{}, and the job has {}.{}; ".format(
                    *fields[0], *sys.version_info
                )
                + "use the same version on both sides, or move the function to a module"
            )


class Links:
    """Resolves the references in one call's pickles: each value is loaded once for the call."""

    def __init__(
        self,
        code_blobs: dict[str, CodeBlob],
        results: list[bytes | None],
        files: Mapping[int, object],
        undo: list[Undo],
    ) -> None:
        self._code_blobs = code_blobs
        self._results = results
        self._files = files
        self._undo = undo
        self._values: dict[object, object] = {}
        self.classes: dict[tuple[str, str], type] = {}

    def reader(self, data: bytes | BinaryIO) -> Unpickler:
        reader = Unpickler(data, self.classes, by_name=False)
        reader.persistent_load = self.load  # type: ignore[method-assign]
        return reader

    def merger(self) -> Merger:
        return Merger(self._undo)

    def load(self, link: int | tuple[Any, ...]) -> Any:
        if link not in self._values:
            if isinstance(link, tuple) and link[0] == FILE:
                value = self._files.get(link[1])
            elif isinstance(link, tuple) and link[0] == PART:
                value = self._results[link[1]] and part_of(self.load(link[1]), link[2])
            elif isinstance(link, tuple):
                value = self._open(self._code_blobs[link[0]], is_function=link[1] == 0)
            elif (data := self._results[link]) is None:
                value = None
            else:
                value = Unpickler(data, self.classes, by_name=True).load()
            self._values[link] = value
        return self._values[link]

    def _open(self, code_blob: CodeBlob, is_function: bool) -> object:
        if code_blob.open_payload:
            with code_blob.open_payload() as file:
                return self.reader(file).load()
        if code_blob.is_simple:
            return pickle.loads(code_blob.payload)
        reader = self.reader(code_blob.payload)
        if not code_blob.is_linked:
            return reader.load()
        for module in code_blob.imports:
            import_module(module)
        merger = self.merger()
        for place, sent in reader.load():
            merger.apply(place, sent)
        self._values.update(
            ((SETTING, n), merger.own(each)) for n, each in enumerate(reader.load())
        )
        value = reader.load()
        if is_function:
            self._values.update(((OBJECT, n), each) for n, each in enumerate(reader.load()))
        return value

    def set_constants(self, data: bytes) -> None:
        merger = self.merger()
        for module, constants in pickle.loads(data).items():
            import_module(module)
            for name, value in constants.items():
                merger.apply((module, (name,)), value)


def _is_installed(folder: str) -> bool:
    """Whether an entry of `sys.path` holds a standard library or installed packages."""
    import re

    return bool(re.search(r"/(site|dist)-packages(/|$)|/lib(64)?/python\d[\d.t]*(zip|/|$)", folder))


class CallLoader:
    """Turns stored calls back into functions and arguments. Make one for each interpreter."""

    def __init__(
        self,
        open_blob: Callable[[str], BinaryIO],
        root: str,
        first: Sequence[str] = (),
        own_packages: bool = False,
    ) -> None:
        """Modules are looked for in the folders `first` before those of the driver.

        With `own_packages`, those of the driver's Python and its installed packages are left out.
        """
        self._open_blob = open_blob
        self._first, self._own_packages = first, own_packages
        self._importer = Importer(root)
        self.once_imported = self._importer.once_imported
        """Does something now or when the present call imports an installed module."""
        self._code_blobs: dict[str, CodeBlob] = {}
        self._snapshots: dict[tuple[str, ...], Snapshot] = {}
        self._switched_to: list[CodeBlob] | None = None
        self._own_path = list(sys.path)
        self._path: list[str] | None = None
        self._full_path: list[str] = []
        self._listings: list[str] = []
        self._undo: list[Undo] = []
        self._had_classes = False
        self._main = sys.modules["__main__"]
        sys.meta_path.insert(0, self._importer)

    def watch(self) -> None:
        """Let `untracked_files` also report code that is run by its path or by a child. This is for good."""
        self._importer.untracked.watch()

    def open(
        self,
        function_key: str,
        arguments: bytes,
        results: list[bytes | None],
        files: Mapping[int, object] | None = None,
    ) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        """A fresh copy of a call. `results` has each need's return value, or None if it failed."""
        linked = arguments.startswith(LINKED)
        keys: tuple[str, ...] = ()
        if linked:
            keys, arguments, *behind = pickle.loads(memoryview(arguments)[1:])
            for choices, result in zip(behind[0] if behind else (), results, strict=False):
                if choices and result and (kind := code_in(io.BytesIO(result))) is not None:
                    keys += (choices[kind],) if choices[kind] not in (None, *keys) else ()
        code_blobs = self._gather((function_key, *keys))
        self._prepare(code_blobs, code_blobs[function_key])
        if self._had_classes:
            forget_classes()
        links = self._make_links(code_blobs, results, files or {})
        try:
            function = links.load((function_key, 0))
            for key, code_blob in code_blobs.items():
                if code_blob.constants:
                    links.set_constants(code_blob.constants)
                elif code_blob.imports and key != function_key:
                    links.load((key, -1))
            if linked:
                reader = links.reader(arguments)
                args, params, bound = reader.load()
                if None in results:
                    _leave_out(reader.load(), results)
            else:
                args, params, bound = pickle.loads(arguments)
        finally:
            self._had_classes = bool(links.classes)
        if bound:
            _bind(function, bound)
        # Only now, as a script makes its imports before it turns warnings into errors.
        if filters := code_blobs[function_key].libraries.get("warnings"):
            import_module("warnings")
            configure("warnings", filters, self._undo)
        return function, args, params

    def untracked_files(self) -> dict[str, str]:
        """The user's files that the last call ran untracked, with the SHA-256 of each."""
        return self._importer.take_untracked()

    def _make_links(
        self,
        code_blobs: dict[str, CodeBlob],
        results: list[bytes | None],
        files: Mapping[int, object],
    ) -> Links:
        return Links(code_blobs, results, files, self._undo)

    def _gather(self, keys: tuple[str, ...]) -> dict[str, CodeBlob]:
        code_blobs: dict[str, CodeBlob] = {}
        waiting = list(keys)
        missed = False
        for key in waiting:
            if key not in code_blobs:
                code_blob = self._code_blobs.get(key)
                if code_blob is None:
                    code_blob = self._code_blobs[key] = CodeBlob(key, self._open_blob)
                    missed = True
                code_blobs[key] = code_blob
                waiting += code_blob.inner
        if missed and (
            len(self._code_blobs) > _CODE_BLOBS_KEPT
            or sum(len(code_blob.payload) for code_blob in self._code_blobs.values()) > _BYTES_KEPT
        ):
            self._code_blobs = dict(code_blobs)
            self._snapshots.clear()
        return code_blobs

    def _prepare(self, code_blobs: dict[str, CodeBlob], function: CodeBlob) -> None:
        """Make `import` give the user's modules and the libraries as the driver had them."""
        while self._undo:
            self._undo.pop()()
        if function.path != self._path:
            self._path = function.path
            drivers = [p for p in self._path if not (self._own_packages and _is_installed(p))]
            self._full_path = list(dict.fromkeys([*self._first, *drivers, *self._own_path]))
        sys.path[:] = self._full_path
        sys.modules["__main__"] = self._main
        self._switch_sources([code_blob for code_blob in code_blobs.values() if code_blob.sources])
        self._importer.on_import.clear()
        for library, settings in function.libraries.items():
            if library == "warnings":
                continue
            self.once_imported(library, partial(configure, library, settings, self._undo))
        listings = [code_blob.listing for code_blob in code_blobs.values() if code_blob.listing]
        if listings and listings != self._listings:
            self._listings = listings
            for key in listings:
                for file, lines in self._load_blob(key).items():
                    show_lines(file, lines)

    def _switch_sources(self, code_blobs: list[CodeBlob]) -> None:
        if code_blobs == self._switched_to:
            return
        sources = [code_blob.sources for code_blob in code_blobs if code_blob.sources]
        data = [code_blob.data for code_blob in code_blobs if code_blob.data]
        is_here = all(
            stamp_of(path) == stamp for _, stamps in data for path, stamp in stamps.items()
        )
        keys = (*sources, *(key for key, _ in data), str(is_here))
        if keys not in self._snapshots:
            snapshot = self._merged(sources)
            if not is_here:
                snapshot = relocated(snapshot, self._merged([key for key, _ in data]))
            self._snapshots[keys] = snapshot
        self._serve(keys, self._snapshots[keys])
        self._importer.seen = {name for code_blob in code_blobs for name in code_blob.seen}
        self._switched_to = None if data else code_blobs  # Data files are looked at for each call.

    def _serve(self, key: object, snapshot: Snapshot) -> None:
        self._importer.switch(key, snapshot)

    def _merged(self, keys: list[str]) -> dict[str, Any]:
        return {name: each for key in keys for name, each in self._load_blob(key).items()}

    def _load_blob(self, key: str) -> Any:
        with self._open_blob(key) as file:
            return pickle.load(file)


def _leave_out(
    holders: list[tuple[Any, list[tuple[Any, int]]]], results: list[bytes | None]
) -> None:
    for container, places in holders:
        for place, need in reversed(places):
            if results[need] is None:
                del container[place]


def _bind(function: Any, bound: dict[int, object]) -> None:
    """Fill in the scalars of a closure: cells count up from 0, and defaults down from -1."""
    defaults = list(function.__defaults__ or ())
    for place, value in bound.items():
        if place < 0:
            defaults[place] = value
        else:
            function.__closure__[place].cell_contents = value
    function.__defaults__ = tuple(defaults) or None
