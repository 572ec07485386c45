"""Loads the calls of an `Executor` with an initializer, so that each finds what that has set up.

A `CallLoader` gives every call fresh globals, and the script's values of a module's names. This one
makes an exception for the names that the initializer has set or could have changed in place.
"""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, BinaryIO

from .loading import CallLoader, CodeBlob, Links
from .results import SCALARS, Unpickler
from .settings import Merger, Place, Undo
from .sources import Snapshot

_ABSENT = object()


class _State:
    """What the initializer owns."""

    def __init__(self) -> None:
        self.is_complete = False
        self.names: set[tuple[str, object]] = set()
        """In the user's modules: each a module and a name."""
        self.script: dict[str, object] = {}
        self.libraries: set[str] = set()
        """Those that were loaded when it returned, whose settings it may have changed."""


class _Merger(Merger):
    def __init__(self, undo: list[Undo], state: _State) -> None:
        super().__init__(undo)
        self._state = state

    def apply(self, place: Place, sent: object) -> None:
        module, steps = place
        if not self._state.is_complete:
            self._state.names.add((module, steps[0]))
        elif (module, steps[0]) in self._state.names:
            with suppress(AttributeError, LookupError, TypeError):
                value: Any = sys.modules[module]
                for step in steps:
                    value = getattr(value, step) if isinstance(step, str) else value[step[0]]
                self._merged[id(sent)] = sent, value
            return
        super().apply(place, sent)


class _Links(Links):
    state: _State
    readers: list[Unpickler]

    def reader(self, data: bytes | BinaryIO) -> Unpickler:
        self.readers.append(super().reader(data))
        return self.readers[-1]

    def merger(self) -> Merger:
        return _Merger(self._undo, self.state)


class InitializedLoader(CallLoader):
    """Call `initialize` once, before any call is opened."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._state = _State()
        self._readers: list[Unpickler] = []
        self._sources: Snapshot = {}

    def initialize(self, function_key: str, arguments: bytes) -> None:
        state = self._state
        function, args, _ = super().open(function_key, arguments, [])
        namespaces = [(each, dict(each)) for each in self._take_script_namespaces()]
        before, path = dict(self._module_values()), list(sys.path)
        function(*args)
        for namespace, old in namespaces:
            # Several functions may have a copy of one name. That which was assigned to counts.
            state.script = namespace | state.script
            state.script |= {n: v for n, v in namespace.items() if old.get(n, _ABSENT) is not v}
        values = self._module_values()
        state.names.update(name for name in values if before.get(name, _ABSENT) is not values[name])
        owned = {
            id(v) for name, v in values.items() if name in state.names and type(v) not in SCALARS
        }
        state.names.update(name for name, value in values.items() if id(value) in owned)
        state.libraries, state.is_complete = set(sys.modules), True
        self._first = [*(folder for folder in sys.path if folder not in path), *self._first]
        self._path = None
        self._undo.clear()

    def _module_values(self) -> dict[tuple[str, object], object]:
        loaded = (name for name in self._sources if name in sys.modules)
        return {(m, name): value for m in loaded for name, value in vars(sys.modules[m]).items()}

    def _take_script_namespaces(self) -> list[dict[str, object]]:
        """The globals of the script's functions that were just loaded."""
        loaded: list[Any] = [
            value for reader in self._readers for value in reader.memo.copy().values()
        ]
        self._readers.clear()
        return [v for v in loaded if type(v) is dict and v.get("__name__") == "__main__"]

    def open(self, *call: Any, **named: Any) -> Any:
        # The initializer's objects must stay instances of the script's classes.
        self._had_classes = False
        opened = super().open(*call, **named)
        for namespace in self._take_script_namespaces():
            namespace.update(self._state.script)
        return opened

    def untracked_files(self) -> dict[str, str]:
        """The same, but no module is unloaded, as it may hold the initializer's work."""
        return self._importer.untracked.take()[0]

    def _make_links(
        self,
        code_blobs: dict[str, CodeBlob],
        results: list[bytes | None],
        files: Mapping[int, object],
    ) -> Links:
        links = _Links(code_blobs, results, files, self._undo)
        links.state, links.readers = self._state, self._readers
        return links

    def _gather(self, keys: tuple[str, ...]) -> dict[str, CodeBlob]:
        code_blobs = super()._gather(keys)
        for code_blob in code_blobs.values():
            code_blob.is_simple = False  # Only a reader shows what it has loaded.
            for library in code_blob.libraries.keys() & self._state.libraries:
                del code_blob.libraries[library]
        return code_blobs

    def _serve(self, key: object, snapshot: Snapshot) -> None:
        """All calls share one copy of each module."""
        self._sources.update(snapshot)
        super()._serve("initialized", self._sources)
