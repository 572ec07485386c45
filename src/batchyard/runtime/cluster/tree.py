"""A cluster's files, listed, stamped and changed as the objects of a bucket are."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time

from ..base import files
from ..base.walks import Walk
from ..protocol.frames import CHANGED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    Entry = tuple[str, int, str, bool]
    """A path, its size, its stamp, and whether it is executable. An empty folder's ends in /."""

_UNIT = r"(temp/\w\w/\w{16}|checkpoints/\w\w/\w{16}|attempts/[^/]+/\d+/\d+|(inputs|runtime)/\w+)/"
_PARTIAL = ".batchyard-part-"


def changed(path: str) -> OSError:
    return OSError(CHANGED, "was changed or deleted meanwhile", path)


def _is_folder(entry: os.DirEntry[str], follow: bool) -> bool:
    return (
        os.path.isdir(entry)
        if follow and entry.is_symlink()
        else entry.is_dir(follow_symlinks=False)
    )


def _our_stamp(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"


class Tree:
    """The files of this machine. Those in a batch's part of the workdir are ours, and differ:

    Their stamps leave out the time of the last status change, so that they can be published by a
    hard link. Symbolic links among them are never followed, so that `clean` stays inside.
    """

    def __init__(self, workdir: str) -> None:
        batch = re.escape(workdir.rstrip("/")) + r"/[^/]+-[0-9a-f]{12}/"
        self._is_ours = re.compile(batch).match
        self._unit_of = re.compile(batch + _UNIT).match
        """A folder of ours that goes with its last file. Nodes may be about to use those above."""

    def _status(self, path: str) -> os.stat_result | None:
        try:
            return os.stat(path, follow_symlinks=not self._is_ours(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _entry(self, path: str, status: os.stat_result) -> Entry:
        stamp = _our_stamp(status) if self._is_ours(path) else files.stamp_of(status)
        return path, status.st_size, stamp, bool(status.st_mode & stat.S_IXUSR)

    def stat(self, path: str) -> Entry | None:
        if not (status := self._status(path)):
            return None
        if stat.S_ISDIR(status.st_mode):
            return (path, 0, "folder", False) if path[-1] == "/" and not os.listdir(path) else None
        return self._entry(path, status)

    def entries(self, prefix: str, start: str = "") -> Iterator[Entry]:
        """All that begins with `prefix`, in order from `start`. Folders are read as they come."""
        folder, _, beginning = prefix.rpartition("/")
        return self._below(folder + "/", beginning, start, frozenset())

    def _below(
        self, folder: str, beginning: str, start: str, above: frozenset[str]
    ) -> Iterator[Entry]:
        is_ours, unit = self._is_ours(folder), self._unit_of(folder)
        # `clean` must see an abandoned upload, but it is no part of an output.
        hides_partials = not is_ours or (unit and unit[1].startswith("temp/"))
        try:
            with os.scandir(folder) as found:
                names = sorted(
                    each.name + "/" * _is_folder(each, follow=not is_ours)
                    for each in found
                    if each.name.startswith(beginning)
                    and not (hides_partials and each.name.startswith(_PARTIAL))
                    and (is_ours or each.name not in files.IGNORED)
                )
        except (FileNotFoundError, NotADirectoryError):
            return
        real = os.path.realpath(folder)
        if real in above or any(each.startswith(real.rstrip("/") + "/") for each in above):
            names = []  # A link has led back up.
        is_shown = folder != unit[0] if unit else not is_ours
        if not names and not beginning and is_shown and folder >= start:
            yield folder, 0, "folder", False
        for path in (folder + name for name in names):
            if path[-1] == "/":
                if start < path[:-1] + "0":
                    yield from self._below(path, "", start, above | {real})
            elif path >= start and (status := self._status(path)):
                yield self._entry(path, status)

    def listing(self, path: str) -> list[Entry]:
        """What is at `path`, which for a directory ends in a slash."""
        if path[-1] == "/":
            return list(self.entries(path))
        return [entry] if (entry := self.stat(path)) else []

    def _require(self, path: str, stamp: str | None) -> None:
        if (entry := self.stat(path)) and entry[2] != stamp and (status := self._status(path)):
            # A target with another workdir may have seen it, and stamped it the other way.
            is_there = stamp in (_our_stamp(status), files.stamp_of(status))
        else:
            is_there = (entry and entry[2]) == stamp
        if not is_there:
            raise changed(path)

    def read(self, path: str, stamp: str, start: int, size: int) -> bytes:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            raise changed(path) from None
        try:
            data, status = os.pread(descriptor, size, start), os.fstat(descriptor)
        finally:
            os.close(descriptor)
        # A job's log may grow while it is read.
        unit = self._unit_of(path)
        is_log = unit and path[unit.end() :] in ("stdout", "stderr") and "attempts/" in unit[1]
        if not is_log and self._entry(path, status)[2] != stamp:
            raise changed(path)
        return data

    def digest(self, path: str) -> tuple[str, bool]:
        """And whether its stamp vouches for that: a file may change twice within a clock's tick."""
        began, digest = time.time(), files.digest_path(path)
        latest = Walk(path).changed if path[-1] == "/" else os.stat(path).st_ctime_ns
        return digest, bool(self._is_ours(path)) or not (
            latest / 1e9 > began or files.is_racy(latest, began)
        )

    def partial(self, path: str, mark: str) -> str:
        return f"{os.path.dirname(path)}/{_PARTIAL}{mark}"

    def begin(self, path: str, over: str | None, mark: str) -> int:
        """How many bytes of the upload with this mark are here already."""
        self._require(path, over)
        status = self._status(self.partial(path, mark))
        return status.st_size if status else 0

    def append(self, path: str, mark: str, at: int, data: bytes) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(self.partial(path, mark), os.O_WRONLY | os.O_CREAT, 0o666)
        with open(descriptor, "wb") as file:
            # The parts before it may have been lost with a connection. A gap would count as sent.
            if at <= os.fstat(descriptor).st_size:
                file.seek(at)
                file.write(data)

    def finish(
        self, path: str, over: str | None, mark: str, digest: str, executable: bool
    ) -> Entry | None:
        """Put an upload in place. If it is damaged, drop it and return None."""
        partial = self.partial(path, mark)
        if not os.path.exists(partial) or files.digest_path(partial) != digest:
            files.remove(partial)
            return None
        if executable:
            mode = os.stat(partial).st_mode
            os.chmod(partial, mode | (mode & 0o444) >> 2)
        return self._place(partial, path, over)

    def _place(self, partial: str, path: str, over: str | None) -> Entry:
        try:
            self._require(path, over)
            os.replace(partial, path)
        finally:
            files.remove(partial)
        return self._entry(path, os.stat(path))

    def make_folder(self, path: str) -> Entry:
        os.makedirs(path, exist_ok=True)
        return path, 0, "folder", False

    def copy(self, source: str, stamp: str, path: str, over: str | None) -> Entry:
        """Among our own files, this is a hard link if the file system has those."""
        import shutil

        self._require(path, over)
        self._require(source, stamp)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        partial = self.partial(path, os.urandom(8).hex())
        try:
            if self._is_ours(source) and self._is_ours(path) and os.stat(source).st_nlink == 1:
                with contextlib.suppress(OSError):
                    os.link(source, partial)
            if not os.path.exists(partial):
                shutil.copy(source, partial)
                self._require(source, stamp)
        except OSError:
            files.remove(partial)
            raise
        return self._place(partial, path, over)

    def delete(self, path: str, stamp: str | None, top: str) -> None:
        """Also the folders that this empties below `top`, which it was listed from."""
        if stamp and self.stat(path):
            self._require(path, stamp)
        if unit := self._unit_of(path):
            top = os.path.dirname(unit[0][:-1]) + "/"
        elif self._is_ours(path) or not top:
            top = os.path.dirname(path) + "/"
        folder, parents = os.path.dirname(path), []
        while folder.startswith(top):
            parents.append(folder)
            folder = os.path.dirname(folder)
        # What a link inside a directory leads to is not part of that directory.
        if link := next(filter(os.path.islink, reversed(parents)), None):
            path, parents = link, parents[parents.index(link) + 1 :]
        if path[-1] != "/":
            with contextlib.suppress(FileNotFoundError):
                if self._is_ours(path):
                    files.make_writable(os.path.dirname(path))
                os.unlink(path)
        with contextlib.suppress(OSError):
            for folder in parents:
                os.rmdir(folder)
