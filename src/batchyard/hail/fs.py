"""`hailtop.fs`: files and objects by their paths or URLs, with the project's bucket settings.

>>> import batchyard.hail.fs as hfs
>>> hfs.exists("no/such/file")
False
"""

import builtins
import enum
import errno
import glob
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from typing import IO, Any, NamedTuple

from batchyard.readers.buckets import read_buckets
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.filesystems.base import FileInfo
from batchyard.runtime.protocol import is_url, is_web
from batchyard.runtime.transfer.transfers import Transfers, require_safe_name
from batchyard.storage import globs

from .backend import PAYER_VARIABLE, Payer, payer_of

__all__ = ["copy", "exists", "is_dir", "is_file", "ls", "mkdir", "open", "remove", "rmtree", "stat"]

Path = str | os.PathLike[str]


class FileType(enum.Enum):
    DIRECTORY = enum.auto()
    FILE = enum.auto()


class FileListEntry(NamedTuple):
    """What `stat` and `ls` return. Only a local file has a `modification_time`."""

    path: str
    size: int
    typ: FileType
    modification_time: float | None = None
    owner: str | None = None

    def is_dir(self) -> bool:
        return self.typ is FileType.DIRECTORY


def _transfers(payer: Payer) -> Transfers:
    return _connected(os.getcwd(), payer_of(payer) or os.environ.get(PAYER_VARIABLE, ""))


@cache
def _connected(root: str, payer: str) -> Transfers:
    return Transfers(FileSystems(read_buckets(root, {**os.environ, PAYER_VARIABLE: payer})))


def _located(path: Path) -> str:
    text = os.fspath(path).removeprefix("file://")
    if "://" in text and not is_url(text):
        raise ValueError(f'"{text}" is no path, and no gs://, s3:// or https:// address')
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def _missing(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _file(path: str, payer: Payer) -> FileInfo | None:
    is_folder = path.endswith("/") or (is_url(path) and path.count("/") < 3)
    return None if is_folder else _transfers(payer).stat(path)


def is_file(path: Path, *, requester_pays_config: Payer = None) -> bool:
    """Whether a file or an object is there."""
    where = _located(path)
    return bool(_file(where, requester_pays_config)) if is_url(where) else os.path.isfile(where)


def is_dir(path: Path, *, requester_pays_config: Payer = None) -> bool:
    """Whether a directory is there: in a bucket, any object below that name."""
    if not is_url(where := _located(path)):
        return os.path.isdir(where)
    transfers = _transfers(requester_pays_config)
    return not is_web(where) and bool(transfers.page(where.rstrip("/") + "/")[0])


def exists(path: Path, *, requester_pays_config: Payer = None) -> bool:
    """Whether a file or a directory is there."""
    return any(ask(path, requester_pays_config=requester_pays_config) for ask in (is_file, is_dir))


def stat(path: Path, *, requester_pays_config: Payer = None) -> FileListEntry:
    """Raises FileNotFoundError if nothing is there."""
    if not is_url(where := _located(path)):
        status = os.stat(where)
        if os.path.isdir(where):
            return FileListEntry(where, 0, FileType.DIRECTORY)
        return FileListEntry(where, status.st_size, FileType.FILE, status.st_mtime)
    if found := _file(where, requester_pays_config):
        return FileListEntry(where, found.size, FileType.FILE)
    if is_dir(where, requester_pays_config=requester_pays_config):
        return FileListEntry(where.rstrip("/"), 0, FileType.DIRECTORY)
    raise _missing(where)


def ls(path: Path, *, requester_pays_config: Payer = None) -> list[FileListEntry]:
    """A directory's entries, a file alone, or what matches a pattern."""
    where = _located(path)
    is_pattern = glob.has_magic(os.fspath(path)) and not is_web(where)
    if not is_pattern:
        if not (own := stat(where, requester_pays_config=requester_pays_config)).is_dir():
            return [own]
    if not is_url(where):
        pattern = where if is_pattern else glob.escape(where) + "/*"
        paths = glob.glob(pattern, include_hidden=True)
        return [stat(each) for each in sorted(paths) if os.path.exists(each)]
    where = where.rstrip("/")
    prefix = where[: min(where.find(c) for c in "*?[" if c in where)] if is_pattern else where + "/"
    folder = prefix[: prefix.rfind("/") + 1]
    pattern = where[len(folder) :] if is_pattern else "*"
    entries = _transfers(requester_pays_config).entries(prefix)
    sizes = {entry.location[len(folder) :]: entry.size for entry in entries}
    files, folders = (globs.matching(sizes, pattern + end, hidden=True) for end in ("", "/"))
    found = [FileListEntry(folder + name, sizes[name], FileType.FILE) for name in files]
    found += [FileListEntry(folder + name[:-1], 0, FileType.DIRECTORY) for name in folders]
    return sorted(found, key=lambda entry: entry.path)


def copy(src: Path, dest: Path, *, requester_pays_config: Payer = None) -> None:
    """Copy a file or a directory to that name, or into `dest` if it ends in a slash."""
    source, target, transfers = _located(src), _located(dest), _transfers(requester_pays_config)
    is_whole = stat(source, requester_pays_config=requester_pays_config).is_dir()
    source, target = source.rstrip("/"), target.rstrip("/")
    if os.fspath(dest).endswith("/") or (not is_whole and os.path.isdir(target)):
        target += "/" + source.rpartition("/")[2]
    for name, entry in transfers.listing(source + "/" * is_whole).items():
        if not is_url(target):
            require_safe_name(name, entry.location)
        place = f"{target}/{name}" if is_whole else target
        if is_url(place):
            transfers.replace(entry, place)
        elif place.endswith("/"):
            os.makedirs(place, exist_ok=True)
        else:
            transfers.download_whole(entry.location, place)


def remove(path: Path, *, requester_pays_config: Payer = None) -> None:
    """Delete a file. Raises FileNotFoundError if there is none."""
    if not is_url(where := _located(path)):
        os.remove(where)
    elif found := _file(where, requester_pays_config):
        _transfers(requester_pays_config).delete(found)
    else:
        raise _missing(where)


def rmtree(path: Path, *, requester_pays_config: Payer = None) -> None:
    """Delete a directory with all that is in it. It need not exist."""
    if not os.fspath(path):
        raise ValueError("rmtree needs a path, and this one is empty")
    if is_url(where := _located(path)):
        _transfers(requester_pays_config).remove(where.rstrip("/") + "/")
    elif os.path.lexists(where):
        shutil.rmtree(where)


def mkdir(path: Path, *, requester_pays_config: Payer = None) -> None:
    """Make a local directory. A bucket needs none."""
    if not is_url(where := _located(path)):
        os.makedirs(where, exist_ok=True)


class _Draft(io.FileIO):
    """A temporary file that is uploaded when it is closed."""

    def __init__(self, upload: Callable[[str], object]) -> None:
        descriptor, self._path = tempfile.mkstemp(prefix="batchyard-")
        super().__init__(descriptor, "w")
        self._upload = upload

    def close(self) -> None:
        if not self.closed:
            super().close()
            try:
                self._upload(self._path)
            finally:
                os.unlink(self._path)


def open(
    path: Path, mode: str = "r", buffer_size: int = 8192, *, requester_pays_config: Payer = None
) -> IO[Any]:
    """An object is downloaded whole before it is read, and uploaded when it is closed."""
    kind, where = mode.replace("b", "").replace("t", ""), _located(path)
    if kind not in ("r", "w", "x"):
        raise ValueError(f'the mode must be "r", "w" or "x", with or without "b", not {mode!r}')
    encoding, payer = None if "b" in mode else "utf-8", requester_pays_config
    if not is_url(where):
        if kind != "r":
            mkdir(os.path.dirname(where))
        return builtins.open(where, mode, encoding=encoding)
    found = _file(where, payer) if kind != "w" else None
    if kind == "r":
        if not found:
            raise _missing(where)
        with tempfile.TemporaryDirectory(prefix="batchyard-") as folder:
            _transfers(payer).copy(found, f"{folder}/file")
            return builtins.open(f"{folder}/file", mode, encoding=encoding)
    if found:
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), where)
    draft = io.BufferedWriter(_Draft(lambda file: copy(file, where, requester_pays_config=payer)))
    return io.TextIOWrapper(draft, encoding) if encoding else draft
