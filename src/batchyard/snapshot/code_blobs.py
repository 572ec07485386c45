"""Packs a function, a class or a large value into a blob, with the user modules that it needs."""

import hashlib
import linecache
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from batchyard.core.call import Blob, Roots
from batchyard.runtime.pickles.loading import FORMAT, SETTING
from batchyard.runtime.pickles.pickling import home_of
from batchyard.runtime.pickles.settings import place_name
from batchyard.runtime.pickles.untracked import is_user_file
from batchyard.snapshot.objects.guards import Guards
from batchyard.snapshot.objects.libraries import library_settings, settings_that_count
from batchyard.snapshot.objects.sizes import Scale, is_immutable
from batchyard.snapshot.objects.survey import Survey
from batchyard.snapshot.objects.values import token
from batchyard.snapshot.reach import Library, Reach
from batchyard.snapshot.source.bytecode import Uses, digest_of
from batchyard.snapshot.source.data_files import DataFile
from batchyard.snapshot.source.modules import Module
from batchyard.snapshot.spool import Digesting, Spool, Spooled
from batchyard.snapshot.writers import HandleMet, LinkingWriter, Writer

_NOTEBOOK_NAME = re.compile(r"__.*__|_+|_i+|_i?\d+|_[iod]h|In|Out|get_ipython|exit|quit|open")
_KEPT_WITHOUT_HASHING = 16
_BYTES_RECHECKED = 64 << 20


@dataclass
class CodeBlob:
    """A value as it was at one moment."""

    blob: Blob
    shared: tuple[Blob, ...]
    """The blobs that `blob` refers to."""
    digest: str
    parts: dict[str, str]
    unstable: str | None
    guards: Guards
    traits: Uses
    """What all the code that it reaches does, taken together."""
    roots: Roots
    classes: Roots
    """The classes among `roots`."""
    docs: str
    """A digest of the docstrings of all that it reaches."""
    large: list["Shared"] = field(default_factory=list)
    libraries: dict[str, str] = field(default_factory=dict)
    """The digests of the libraries' settings, as parts of a fingerprint."""
    objects: dict[int, int] = field(default_factory=dict)
    """The number of each small mutable object in it, by id. `kept` keeps the ids in use."""
    kept: list[object] = field(default_factory=list)
    repeats: list[tuple[int, int]] = field(default_factory=list)
    reusable: bool = True
    """False if it has large parts that may change unnoticed."""

    @cached_property
    def stands_alone(self) -> bool:
        """Whether a call of this function with scalars has nothing for the `Linker` to add."""
        return not (self.large or self.libraries or self.repeats or self.traits.reads_docs)


@dataclass
class Shared:
    """A large value, which is stored once for all the jobs that use it."""

    value: object
    place: str
    code_blob: CodeBlob
    pickled: Blob
    link: tuple[str, int]
    """Its key, and a number that keeps two equal values from becoming one object in the job."""
    immutable: bool
    uses: int = 0
    has_changed: bool = False


def _blob(data: bytes) -> Blob:
    return Blob(hashlib.sha256(data).hexdigest(), data)


class Packer:
    """Makes code blobs, and keeps those of large values by identity."""

    def __init__(self, root: str, handles: tuple[type, ...], hashing: bool) -> None:
        self.handles = handles
        self.library = Library(root, hashing, handles)
        self._hashing = hashing
        self.checks_every_use = self.has_seen_change = False
        self._shared: dict[int, Shared] = {}
        self._blobs: dict[str, Blob] = {}
        self._spool = Spool()
        self._snapshots: dict[tuple[Module, ...], Blob] = {}
        self._data: dict[tuple[DataFile, ...], Blob] = {}
        self._by_roots: dict[Roots, CodeBlob] = {}
        self._listings: dict[frozenset[str], Blob | None] = {}
        self._portable: dict[int, list[str]] = {}
        self._count = 0
        self._path: tuple[list[str], list[str]] = ([], [])

    def survey(self, known: dict[int, int]) -> Survey:
        """A survey that leaves out the large values shared so far."""
        return Survey(self._shared, self.handles, known)

    def scale(self) -> Scale:
        """A scale that knows the values shared so far without weighing them again."""
        return Scale(self._shared, self.handles)

    def pack(self, value: object, roots: Iterable[tuple[str, tuple[str, ...]]] = ()) -> CodeBlob:
        """The code blob of a function or a class. Its large parts get code blobs of their own."""
        large: dict[int, Shared] = {}

        def share(part: object, place: str) -> bytes | None:
            shared = self.share(part, place)
            if shared is None:
                return None
            large[id(part)] = shared
            return token("large", shared.code_blob.digest)

        self._portable.clear()
        self.library.modules.drop_changed()
        scale = self.scale()
        reach = self._reach(scale, share)
        for root in sorted(roots):
            reach.imported.follow(*root)
        digest = reach.walk([value])
        for place, setting in reach.settings.values.items():
            for part in scale.large_in(setting):
                share(part, place_name(place))
        for warning in reach.settings.warnings:
            self.library.warn(warning)
        writer = LinkingWriter(self.library, self.class_name, self.portable)
        writer.links = {key: each.link for key, each in large.items()}
        more, kept, repeats = self._write(writer, value, reach)
        libraries = library_settings()
        reach.guards.answer(library_settings, libraries)
        code_blob = self._wrap(
            writer, reach, digest, list(large.values()), more | {"libraries": libraries}
        )
        reach.guards.seal(scale.large)
        code_blob.libraries = {
            f"a setting of {name}": digest_of(ascii(settings).encode())
            for name, settings in settings_that_count(libraries).items()
        }
        code_blob.objects = {id(each): number for number, each in enumerate(kept)}
        code_blob.kept, code_blob.repeats = kept, repeats
        code_blob.reusable = self._hashing or all(each.immutable for each in large.values())
        return code_blob

    def _write(
        self, writer: LinkingWriter, value: object, reach: Reach
    ) -> tuple[dict[str, object], list[object], list[tuple[int, int]]]:
        """Pickle the settings, their objects, `value`, and then all mutable objects.

        Each refers to those before it, so an object that the script has once is one in the job.
        Returns the code blob's fields for this, the objects, and which of them were met twice.
        """
        order = {name: number for number, name in enumerate(list(sys.modules))}
        settings = sorted(
            reach.settings.values.items(), key=lambda item: (order[item[0][0]], place_name(item[0]))
        )
        survey = self.survey({})
        survey.walk(*(each for place, each in sorted(settings, key=lambda s: place_name(s[0]))))
        held = [each for _, each in survey.objects.values()]
        survey.repeats.clear()
        survey.walk(value, *(each for _, each in sorted(reach.variables.items())))
        if not (reach.settings.modules or survey.objects):
            writer.dump(value)
            return {}, [], []
        writer.dump(settings)
        writer.dump(held := writer.written(held))
        writer.links = {**writer.links, **{id(each): (SETTING, n) for n, each in enumerate(held)}}
        writer.code.clear()
        writer.dump(value)
        # The function's own module comes first, as modules that import each other may need.
        homes = (getattr(home_of(code), "__name__", None) for code in writer.code)
        imports = [name for name in homes if name in reach.settings.modules]
        imports += sorted(reach.settings.modules, key=order.__getitem__)
        writer.dump(kept := writer.written(each for _, each in survey.objects.values()))
        return {"linked": True, "imports": list(dict.fromkeys(imports))}, kept, survey.repeats

    def pack_roots(self, roots: Roots) -> CodeBlob:
        """A code blob with no value, but with the modules and settings that these names reach."""
        code_blob = self._by_roots.get(roots)
        if code_blob is None or not (code_blob.reusable and code_blob.guards.hold()):
            code_blob = self._by_roots[roots] = self.pack(None, roots)
        return code_blob

    def share(self, value: object, place: str) -> Shared | None:
        """A large value's code blob; or None if it holds a handle, and so belongs to one call."""
        if id(value) not in self._shared:
            writer = self._writer(spooled := Spooled(self._spool))
            try:
                writer.dump(value)
            except HandleMet:
                return None
            reach = self._reach()
            digest = reach.walk([value] if self._hashing else writer.code)
            pickled = spooled.blob()
            pickled = self._blobs.setdefault(pickled.key, pickled)
            code_blob = self._wrap(writer, reach, digest, [], {"payload": pickled.key})
            code_blob.shared += (pickled,)
            self._count += 1
            link = code_blob.blob.key, self._count
            code_blob.large = [Shared(value, place, code_blob, pickled, link, is_immutable(value))]
            self._shared[id(value)] = code_blob.large[0]
        return self._shared[id(value)]

    def recheck(self, large: Iterable[Shared]) -> None:
        """Note a change in the large values that one more job gets, as it may be undone later.

        Each is compared for every job up to a number of bytes, and then ever more rarely.
        """
        for each in {id(each): each for each in large}.values():
            each.uses += 1
            is_due = each.uses * len(each.pickled.data) < _BYTES_RECHECKED
            is_due |= self.checks_every_use
            if self._hashing and each.uses > 1 and (is_due or each.uses.bit_count() == 1):
                each.has_changed = self._has_changed(each)
                self.has_seen_change |= each.has_changed

    def digest_of(self, value: object) -> str:
        """The digest that `value` would have if it were packed, which it need not allow."""
        return self._reach().walk([value])

    def digest_if_shared(self, value: object) -> str | None:
        """The digest of a large value that has been packed already."""
        shared = self._shared.get(id(value))
        return shared.code_blob.digest if shared else None

    def release(self) -> None:
        """With no run to check them at, keep only a few large values, and only immutable ones."""
        if self._blobs:
            kept = [item for item in self._shared.items() if item[1].immutable]
            self._shared = dict(kept[-_KEPT_WITHOUT_HASHING:])
            self._blobs = dict(list(self._blobs.items())[-_KEPT_WITHOUT_HASHING:])

    def changed(self) -> list[tuple[str, object]]:
        """The large values that are no longer as they were packed, each with its place."""
        self._portable.clear()
        return [
            (each.place, each.value) for each in self._shared.values() if self._has_changed(each)
        ]

    def _has_changed(self, shared: Shared) -> bool:
        if shared.immutable or shared.has_changed:
            return shared.has_changed
        try:
            self._writer(again := Digesting()).dump(shared.value)
        except Exception:  # noqa: BLE001 - it could be pickled before
            return True
        if again.digest.hexdigest() == shared.pickled.key:
            return False
        # Equal values may pickle differently.
        return self.digest_of(shared.value) != shared.code_blob.digest

    def _writer(self, to: Digesting) -> Writer:
        return Writer(self.library, self.class_name, self.portable, to)

    def _reach(
        self,
        scale: Scale | None = None,
        large: Callable[[object, str], bytes | None] = lambda value, place: None,
    ) -> Reach:
        return Reach(self.library, scale or self.scale(), large, self.portable)

    def _wrap(
        self, writer: Writer, reach: Reach, digest: str, large: list[Shared], more: dict[str, Any]
    ) -> CodeBlob:
        shared = {b.key: b for each in large for b in (each.code_blob.blob, *each.code_blob.shared)}
        sources = None
        if modules := tuple(module for _, module in sorted(reach.imported.run.items())):
            if modules not in self._snapshots:
                snapshot = {each.name: (each.path, each.source, each.folders) for each in modules}
                self._snapshots[modules] = _blob(pickle.dumps(snapshot, 5))
            sources = self._snapshots[modules].key
            shared[sources] = self._snapshots[modules]
            more["seen"] = [each.name for each in modules if each.namespace is not None]
        if files := tuple(file for file in reach.data_files if file.content is not None):
            if files not in self._data:
                self._data[files] = _blob(pickle.dumps({f.path: f.content for f in files}, 5))
            shared[self._data[files].key] = self._data[files]
            more["data"] = self._data[files].key, {file.path: file.stamp for file in files}
        if listing := self._listing(frozenset(writer.files)):
            shared[listing.key] = listing
        if self._path[0] != sys.path:
            self._path = list(sys.path), [os.path.abspath(entry) for entry in sys.path]
        fields = (
            FORMAT,
            sys.version_info[:2] if writer.files else None,
            self._path[1],
            sources,
            listing and listing.key,
            None,
            tuple(each.code_blob.blob.key for each in large),
            more,
            writer.file.getvalue(),
        )
        causes = (reach.unstable, *(each.code_blob.unstable for each in large))
        return CodeBlob(
            _blob(pickle.dumps(fields, 5)),
            tuple(shared.values()),
            digest,
            reach.parts,
            next(filter(None, causes), None),
            reach.guards,
            reach.traits,
            reach.imported.roots,
            frozenset(reach.imported.classes),
            digest_of(ascii(sorted(reach.docs)).encode()),
            large,
        )

    def _listing(self, files: frozenset[str]) -> Blob | None:
        """The lines of scripts and cells, for the job's tracebacks."""
        if files not in self._listings:
            lines = {path: linecache.getlines(path) for path in sorted(files) if is_user_file(path)}
            self._listings[files] = _blob(pickle.dumps(lines, 5)) if any(lines.values()) else None
        return self._listings[files]

    def portable(self, namespace: dict[str, Any]) -> list[str]:
        """The globals to send along with a function that may look up any of them."""
        if id(namespace) not in self._portable:
            self._portable[id(namespace)] = [
                name
                for name, value in list(namespace.items())
                if not _NOTEBOOK_NAME.fullmatch(name) and self._can_travel(value)
            ]
        return self._portable[id(namespace)]

    def _can_travel(self, value: object) -> bool:
        try:
            if id(value) not in self._shared:
                self.trial(value)
        except Exception:  # noqa: BLE001 - it stays behind, and a job that wants it gets KeyError
            return False
        return True

    def trial(self, value: object) -> None:
        """Pickle `value` only to see whether that can be done."""
        Writer(self.library, self.class_name, None, Digesting()).dump(value)

    def class_name(self, cls: type) -> str:
        """A name for a class that travels by value: the same in any process, where we hash."""
        reach = Reach(self.library, self.scale(), lambda *_: None, lambda _: [])
        mark = reach.sent.value(cls)[1:] if self._hashing else os.urandom(16)
        return f"{cls.__module__}.{cls.__qualname__}:{mark.hex()}"
