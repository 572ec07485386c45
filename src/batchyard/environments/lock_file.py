"""`batchyard.lock`: each environment's exact packages for each platform, with no host in it."""

import contextlib
import fcntl
import os
from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from batchyard.core.errors import InvalidInput, explained
from batchyard.core.fingerprint import digest
from batchyard.core.spec import STATE_FOLDER
from batchyard.readers.text import MIB, decode, read_bytes
from batchyard.runtime.base import files

NAME = "batchyard.lock"
VERSION = 1
_File = Annotated[str, Meta(pattern=r"^(\w[^/]*/){2,}[^/]+-[^/-]+-[^/-]+\.(conda|tar\.bz2)$")]
_Hash = Annotated[str, Meta(pattern=r"^(sha256:[0-9a-f]{64}|md5:[0-9a-f]{32})$")]
_Word = Annotated[str, Meta(pattern=r"^\w[\w.!+-]*$")]


def parts_of(file: str) -> tuple[str, str, str]:
    """A package's name, version and build.

    >>> parts_of("conda-forge/linux-64/r-base-4.4.1-h1_0.tar.bz2")
    ('r-base', '4.4.1', 'h1_0')
    """
    stem = file.rpartition("/")[2].removesuffix(".conda").removesuffix(".tar.bz2")
    name, version, build = stem.rsplit("-", 2)
    return name, version, build


class Wheel(Struct, omit_defaults=True):
    version: _Word
    hashes: list[_Hash] = []


class Solution(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What an environment holds on one platform."""

    packages: dict[_File, _Hash]
    """By CHANNEL/SUBDIR/FILE, each after those that it needs."""
    pip: dict[_Word, Wheel] = {}
    unlocked: str = ""
    """A digest of the paths and URLs in its pip part, if it has any."""

    @property
    def versions(self) -> dict[str, str]:
        return {name: version for name, version, _ in map(parts_of, self.packages)}

    @property
    def listing(self) -> dict[str, str]:
        """By name: the version, and then what else tells two packages apart."""
        parts = ((*parts_of(file), checksum) for file, checksum in self.packages.items())
        found = {name: f"{version} {build} {sum[-8:]}" for name, version, build, sum in parts}
        return found | {f"{name} (pip)": wheel.version for name, wheel in self.pip.items()}

    @property
    def digest(self) -> str:
        return digest((sorted(self.packages.values()), sorted(self.listing.items()), self.unlocked))


class CondaEntry(Struct, forbid_unknown_fields=True):
    asked: str
    """The digest of the recipe that was solved."""
    platforms: dict[str, Solution]


class PipEntry(Struct, omit_defaults=True, forbid_unknown_fields=True):
    asked: str
    platforms: dict[str, dict[_Word, _Word]]
    """The version of each package, for each platform and Python or image."""
    update: str = ""
    """A digest that `lock --update` sets when it changes a version. It counts in fingerprints."""


class Entries(Struct, forbid_unknown_fields=True):
    version: int
    conda: dict[str, CondaEntry] = {}
    requirements: dict[str, PipEntry] = {}


_Entry = TypeVar("_Entry", CondaEntry, PipEntry)


class _Head(Struct):
    version: int


def _read(path: str, label: str) -> Entries:
    if not os.path.isfile(path):
        return Entries(VERSION)
    text = decode(read_bytes(path, label, 256 * MIB), label)
    if "\n<<<<<<< " in text:
        line = text[: text.index("\n<<<<<<< ")].count("\n") + 2
        raise InvalidInput(f"{label}, line {line}: a merge conflict is left in it; keep one side")
    try:
        if not text.strip():
            return Entries(VERSION)
        if msgspec.json.decode(text, type=_Head).version > VERSION:
            raise InvalidInput(f"{label} was written by a newer batchyard; upgrade this one")
        return msgspec.json.decode(text, type=Entries)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(
            f"{label} is damaged: {error}; restore it, or delete it to solve anew"
        ) from None


class LockFile:
    """Several runs may change it at once. Raises `InvalidInput` for one that cannot be read."""

    def __init__(self, root: str, use_spare: bool = True) -> None:
        """The spare, in the state folder, holds what could not be written to the lock file."""
        self._root, self._use_spare = root, use_spare
        self._spare = f"{root}/{STATE_FOLDER}/{NAME}"
        self.entries = self._load()
        self.fault = ""
        """Why the last change could not be written."""

    def reload(self) -> None:
        self.entries = self._load()

    def _load(self) -> Entries:
        entries = _read(path := f"{self._root}/{NAME}", NAME)
        spare = _read(self._spare, self._spare) if self._use_spare else Entries(VERSION)
        if os.path.exists(self._spare) and _modified(self._spare) < _modified(path):
            return entries  # Whoever could write it has had the last word.
        for name, conda in spare.conda.items():
            entries.conda[name] = _merged(entries.conda.get(name), conda)
        for name, pip in spare.requirements.items():
            entries.requirements[name] = _merged(entries.requirements.get(name), pip)
        return entries

    def take_in_spare(self) -> None:
        if os.path.exists(self._spare):
            self.change(lambda entries: None)

    def change(self, edit: Callable[[Entries], None]) -> str:
        """Apply `edit` to what the file holds now. Returns why it cannot be written, if so."""
        folder = os.open(self._root, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_EX)
            entries = self._load()
            entries.conda = self.entries.conda | entries.conda
            entries.requirements = self.entries.requirements | entries.requirements
            edit(entries)
            entries.conda = dict(sorted(entries.conda.items()))
            entries.requirements = dict(sorted(entries.requirements.items()))
            self.entries = entries
            self.fault = self._write(msgspec.json.format(msgspec.json.encode(entries)) + b"\n")
            return self.fault
        finally:
            os.close(folder)

    def _write(self, data: bytes) -> str:
        path = os.path.realpath(f"{self._root}/{NAME}")
        try:
            if os.path.exists(path):
                open(path, "ab").close()  # A rename would replace a read-only file.
            files.write_whole(path, data)
        except OSError as error:
            if self._use_spare and os.path.isdir(os.path.dirname(self._spare)):
                with contextlib.suppress(OSError):
                    files.write_whole(self._spare, data)
            return f"cannot write {NAME}: {explained(OSError(error.errno, error.strerror))}"
        with contextlib.suppress(OSError):
            os.unlink(self._spare)
        return ""


def _modified(path: str) -> float:
    return os.path.getmtime(path) if os.path.exists(path) else 0.0


def _merged(kept: _Entry | None, spare: _Entry) -> _Entry:
    if kept is None or kept.asked != spare.asked:
        return spare
    kept.platforms = spare.platforms | kept.platforms
    return kept


def changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """How two listings differ, with the changes of version first.

    >>> changes({"a": "1 x", "b": "1.20 x", "c": "1"}, {"a": "1 y", "b": "1.21 x", "d": "2"})
    ['b 1.20 -> 1.21', 'd 2 was added', 'c 1 was removed', 'a 1 x -> 1 y']
    """
    was, now = ({n: text.split()[0] for n, text in each.items()} for each in (old, new))
    both = sorted(name for name in old.keys() & new.keys() if old[name] != new[name])
    return [
        *(f"{name} {was[name]} -> {now[name]}" for name in both if was[name] != now[name]),
        *(f"{name} {now[name]} was added" for name in sorted(new.keys() - old.keys())),
        *(f"{name} {was[name]} was removed" for name in sorted(old.keys() - new.keys())),
        *(f"{name} {old[name]} -> {new[name]}" for name in both if was[name] == now[name]),
    ]
