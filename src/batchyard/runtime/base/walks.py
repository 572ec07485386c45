"""What one walk of a directory tells about it, without reading a file."""

from __future__ import annotations

import os
import stat
from hashlib import sha256

from . import files


def _outline_part(name: str, status: os.stat_result) -> bytes:
    return os.fsencode(f"{name}\0{status.st_size}:{status.st_mtime_ns}\0")


class Walk:
    """Times are in nanoseconds, by the file system's clock."""

    def __init__(self, top: str) -> None:
        self.large: dict[str, str] = {}
        """By path, the stamps of the members that are over `files.SMALL`."""
        self.small_bytes = 0
        """The size of the others together."""
        own, stamp, outline = os.stat(top), sha256(), sha256()
        changed, file_written = own.st_ctime_ns, 0
        written = min(own.st_mtime_ns, changed)
        for name, status in files.walk(top):
            changed = max(changed, status.st_ctime_ns)
            when = min(status.st_mtime_ns, status.st_ctime_ns)
            if stat.S_ISDIR(status.st_mode):
                stamp.update(os.fsencode(f"{name}\0/\0"))
                written = max(written, when)
                continue
            stamp.update(os.fsencode(f"{name}\0{files.stamp_of(status)}\0"))
            outline.update(_outline_part(name, status))
            file_written = max(file_written, when)
            if status.st_size > files.SMALL:
                self.large[f"{top}/{name}"] = files.stamp_of(status)
            else:
                self.small_bytes += status.st_size
        self.stamp = stamp.hexdigest()[:32]
        """Of all that is in it."""
        self.changed = changed
        """The latest change time."""
        self.outline = f"{changed}:{outline.hexdigest()[:32]}"
        """The names, sizes and modification times of its files, for `keeps_files`."""
        self._written, self._file_written = max(written, file_written), file_written

    def was_touched(self, stamp: str, since: int) -> bool:
        """Whether a modification time has moved after `since`. Until then it had `stamp`."""
        # A folder's time shows a file that came and went. A file's may be of the very first tick.
        return self._written > since or (self._file_written == since and self.stamp != stamp)


def local_stamp(path: str) -> str:
    return Walk(path).stamp if os.path.isdir(path) else files.stamp_of(os.stat(path))


def keeps_files(top: str, outline: str) -> bool:
    """Whether a directory still has all the files of an earlier `outline`, whatever was added."""
    taken, _, expected = outline.partition(":")
    # A file that was moved in has an old modification time, and one that was linked a new change time.
    unchanged, unwritten = sha256(), sha256()
    for name, status in files.walk(top):
        if not stat.S_ISDIR(status.st_mode):
            if status.st_ctime_ns <= int(taken):
                unchanged.update(_outline_part(name, status))
            if min(status.st_mtime_ns, status.st_ctime_ns) <= int(taken):
                unwritten.update(_outline_part(name, status))
    return expected in (unchanged.hexdigest()[:32], unwritten.hexdigest()[:32])


def change_times(top: str, outline: str) -> set[int]:
    """When a directory and its members last changed, if that was not before `outline` was taken."""
    taken = int(outline.partition(":")[0])
    times = {status.st_ctime_ns for _, status in files.walk(top) if status.st_ctime_ns >= taken}
    return times | {os.stat(top).st_ctime_ns}


def names_changed(top: str, since: int) -> bool:
    """Whether a name may have come or gone since then, by a look at the folders alone."""
    folders = [top]
    while folders:
        if os.stat(folder := folders.pop()).st_mtime_ns >= since:
            return True
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir() and entry.name not in files.IGNORED:
                    if entry.is_symlink():
                        return True
                    folders.append(entry.path)
    return False
