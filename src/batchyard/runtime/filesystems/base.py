"""The interface of a file system, and the one for local files. It knows nothing of jobs."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from hashlib import md5, sha256
from typing import TYPE_CHECKING, Any, NamedTuple

from ..base import files
from ..base.errors import AskForAccess, CallFailed, RetryLater
from ..protocol import STAGING_PREFIX

if TYPE_CHECKING:
    from .flow import Flow

CHUNK = 1 << 20
PAGE = 1000
EXECUTABLE = "batchyard-executable"
"""The metadata that stands for a file's x bit."""
UNVERSIONED = "unversioned"
"""The stamp of what can change without a sign."""


class Changed(CallFailed):
    """An object is no longer the one that was seen."""


class Stopped(CallFailed):
    """The transfer was cancelled."""


class FileInfo(NamedTuple):
    """One file or object, as it was seen. One whose location ends in / stands for a folder."""

    location: str
    size: int
    """Negative if it is not known."""
    stamp: str
    """Changes when the contents do. It is a checksum where the file system lists one."""
    version: str = ""
    """What the file system takes in a precondition."""
    checksum: str = ""
    executable: bool = False


Listing = dict[str, FileInfo]
"""What is at a location, by what follows the location: "" for a file. Empty if nothing is."""


def stamp_of(location: str, listing: Listing) -> str:
    if not location.endswith("/"):
        return listing[""].stamp
    stamps = (f"{name}\0{listing[name].stamp}\0" for name in sorted(listing))
    return sha256(os.fsencode("".join(stamps))).hexdigest()[:32]


def object_stamp(url: str, size: int, mark: str) -> str:
    return "folder" if url.endswith("/") and not size else f"{size}:{mark}"


def split(url: str) -> tuple[str, str]:
    """
    >>> split("s3://bucket/a/b.txt")
    ('s3://bucket', 'a/b.txt')
    """
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key


def staging_variable(name: str) -> str | None:
    """A variable that is set for transfers only."""
    return os.environ.get(STAGING_PREFIX + name) or None


def missing_extra(url: str, extra: str) -> CallFailed:
    return CallFailed(
        f'"{url}" needs the "{extra}" extra, which is not installed; '
        f"install batchyard again as batchyard[{extra}]"
    )


def broken(url: str, endpoint: str, error: BaseException) -> RetryLater:
    """The libraries wrap a cause in layers, of which only the innermost says anything."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    words = getattr(error, "strerror", None) or error
    return RetryLater(f'"{url}": the connection to {endpoint} failed ({words})')


def damaged(url: str) -> RetryLater:
    return RetryLater(f'"{url}" does not match its checksum after the transfer')


def chunks_of(path: str, start: int = 0, size: int | None = None) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        left = os.fstat(file.fileno()).st_size if size is None else size
        while left and (chunk := file.read(min(left, CHUNK))):
            left -= len(chunk)
            yield chunk


def md5_of(path: str, start: int = 0, size: int | None = None) -> bytes:
    digest = md5(usedforsecurity=False)
    for chunk in chunks_of(path, start, size):
        digest.update(chunk)
    return digest.digest()


class FileSystem(ABC):
    """One bucket, web server or file system. Its methods block, and any thread may call them.

    Each is one try, which `Flow.tried` repeats, except those that are given the flow.
    `over` is what a write replaces. If anything else is there by then, it raises `Changed`.
    """

    hashes_in_place = False
    """Whether it has `digest`. Its stamps are then no checksums, and only vouch for a digest."""

    def __init__(self, root: str, settings: Mapping[str, Any], clients: dict[Any, Any]) -> None:
        """`clients` is shared with other file systems, as a client is slow to make."""
        self.root = root
        self.settings = settings
        self._clients = clients

    def _shared(self, connect: Callable[..., Any], *arguments: object) -> Any:
        if (connect, arguments) not in self._clients:
            self._clients[connect, arguments] = connect(*arguments)
        return self._clients[connect, arguments]

    @abstractmethod
    def stat(self, location: str) -> FileInfo | None:
        """The file at `location`."""

    def page(self, prefix: str, start: str) -> tuple[list[FileInfo], bool]:
        """The next entries that begin with `prefix`, in order from `start`; whether more follow."""
        raise AskForAccess(f'"{prefix}" cannot be listed')

    def listings(self, urls: list[str]) -> dict[str, Listing] | None:
        """What is at those of `urls` that it can say in bulk. None: pages must do."""
        return None

    def digest(self, location: str) -> tuple[str, bool]:
        """The digest of a file or directory, and whether its present stamp vouches for that."""
        raise NotImplementedError

    @abstractmethod
    def read(
        self, entry: FileInfo, start: int, end: int, write: Callable[[bytes], object]
    ) -> FileInfo:
        """Stream the bytes from `start` to before `end`. Returns what more was learnt of it."""

    def has_ranges(self, entry: FileInfo) -> bool:
        return True

    def verify(self, entry: FileInfo, path: str, flow: Flow) -> None:  # noqa: B027
        """Check a downloaded file against the file system's checksum, if there is one."""

    def write(self, source: FileInfo, url: str, over: FileInfo | None, flow: Flow) -> FileInfo:
        """Upload a local file. Others see it whole or not at all."""
        raise CallFailed(f'"{url}" cannot be written to')

    def copy(self, source: FileInfo, url: str, over: FileInfo | None, flow: Flow) -> FileInfo:
        """Have the service copy one of its objects."""
        raise CallFailed(f'"{url}" cannot be written to')

    def delete(self, entry: FileInfo) -> None:
        raise CallFailed(f'"{entry.location}" cannot be deleted')

    def discard(self, entries: list[FileInfo]) -> list[FileInfo]:
        """Delete at most a page of objects in one request, whatever they hold. Returns the rest."""
        return entries

    def _denied(
        self, url: str, action: str, words: str, anonymous: bool, login: str
    ) -> AskForAccess:
        if anonymous:
            return AskForAccess(
                f'"{url}": no credentials were found, and it is not public; {login}'
            )
        if (identity := self.settings.get("identity")) and not self.settings.get("anonymous"):
            who, how = identity
            return AskForAccess(f'"{url}": {who} may not {action} it ({words}); {how}')
        hint = ""
        if self.settings.get("anonymous"):
            hint = "; its bucket is set to be anonymous"
        elif not self.settings.get("requester_pays"):
            hint = f'; if the requester pays, set requester_pays under [buckets."{self.root}"]'
        return AskForAccess(f'"{url}": no permission to {action} it ({words}){hint}')


class LocalFiles(FileSystem):
    """The files of this machine. `storage.publishing` is what writes to users' paths."""

    def stat(self, location: str) -> FileInfo | None:
        try:
            return self._entry(location, os.stat(location))
        except (FileNotFoundError, NotADirectoryError):
            return None

    @staticmethod
    def _entry(path: str, status: os.stat_result) -> FileInfo:
        import stat

        if not stat.S_ISREG(status.st_mode):
            raise CallFailed(f'"{path}" is not a plain file, so a bucket cannot hold it')
        executable = bool(status.st_mode & stat.S_IXUSR)
        return FileInfo(path, status.st_size, files.stamp_of(status), executable=executable)

    def page(self, prefix: str, start: str) -> tuple[list[FileInfo], bool]:
        if not os.path.isdir(prefix):
            return [], False
        entries, folders, parents = [], [prefix], set()
        for name, status in files.walk(prefix):
            path = prefix + name
            parents.add(path[: path.rfind("/") + 1])
            if os.path.isdir(path):
                folders.append(path + "/")
            else:
                entries.append(self._entry(path, status))
        entries += [FileInfo(folder, 0, "folder") for folder in folders if folder not in parents]
        return sorted(entries), False

    def read(
        self, entry: FileInfo, start: int, end: int, write: Callable[[bytes], object]
    ) -> FileInfo:
        for chunk in chunks_of(entry.location, start, end - start):
            write(chunk)
        return entry

    def delete(self, entry: FileInfo) -> None:
        files.remove(entry.location)
