"""Puts a file or a directory in another's place in one step, also from another file system."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator
from hashlib import sha256

from batchyard.runtime.base import files

from .permissions import Relocation, below, inheritance_of

_LONGEST_NAME = 200


class Partials:
    """Hidden copies beside outputs. Each is noted first, so that none outlives the next run."""

    def __init__(self, notes: str) -> None:
        """`notes` is a folder of the batch's own."""
        self._notes = notes

    @contextlib.contextmanager
    def beside(self, where: str, purpose: str) -> Iterator[str]:
        """A free path in the folder of `where`. Whatever is left there is removed."""
        folder, name = os.path.split(where)
        digest = sha256(os.fsencode(where + purpose)).hexdigest()[:32]
        name = name if len(os.fsencode(name)) <= _LONGEST_NAME else digest
        hidden, note = f"{folder}/.{name}.batchyard-{purpose}", f"{self._notes}/{digest}"
        files.write_whole(note, os.fsencode(hidden))
        try:
            files.remove(hidden)
            yield hidden
        finally:
            files.remove(hidden)
            files.remove(note)

    def remove_left(self) -> None:
        """Remove those of a driver that died. The caller holds the batch's lock."""
        for name in os.listdir(self._notes) if os.path.isdir(self._notes) else ():
            with contextlib.suppress(OSError), open(f"{self._notes}/{name}", "rb") as note:
                if ".batchyard-" in os.path.basename(hidden := os.fsdecode(note.read())):
                    files.remove(hidden)
                os.unlink(note.name)


class Mover:
    """Moves outputs so that they end up as if they had been written where they go."""

    def __init__(self, partials: Partials, group: int | None = None) -> None:
        """`group` is the project's, for folders that pass on none."""
        self.partials = partials
        self._group, self._umask = group, files.umask()

    def relocation(self, old_folder: str, new_folder: str) -> Relocation:
        new = inheritance_of(new_folder)
        new = new._replace(group=self._group) if new.group is None else new
        return Relocation(inheritance_of(old_folder), new, self._umask)

    def make_folder(self, folder: str) -> None:
        if not os.path.isdir(folder):
            self.make_folder(os.path.dirname(folder))
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
                if self._group is not None and inheritance_of(folder).group is None:
                    os.chown(folder, -1, self._group)
                    os.chmod(folder, os.stat(folder).st_mode | stat.S_ISGID)

    def move(self, source: str, where: str) -> None:
        """What is at `where` is ours to delete."""
        self.make_folder(folder := os.path.dirname(where))
        relocation = self.relocation(os.path.dirname(source), folder)
        try:
            if os.lstat(source).st_dev == os.stat(folder).st_dev:
                relocation.apply(source)
                self._swap_in(source, where)
                return
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EPERM):
                raise
        with self.partials.beside(where, "partial") as partial:
            try:
                _copy(source, partial, relocation)
                self._swap_in(partial, where)
            except OSError as error:
                raise OSError(error.errno, error.strerror or str(error), where) from None
        with contextlib.suppress(PermissionError):
            files.remove(source)

    def _swap_in(self, source: str, where: str) -> None:
        is_directory, has_directory = map(_is_directory, (source, where))
        if not (is_directory or has_directory):
            os.rename(source, where)
            return
        # A directory can only go to another folder while it is writable.
        mode = files.make_writable(source)
        if not os.path.lexists(where):
            os.rename(source, where)
        elif _exchange(source, where):
            with contextlib.suppress(PermissionError):
                files.remove(source)
        else:
            # Without an exchange the place is empty for an instant, but never half full.
            with self.partials.beside(where, "old") as old:
                os.rename(where, old)
                os.rename(source, where)
        if not os.path.islink(where) and stat.S_IMODE(os.stat(where).st_mode) != mode:
            os.chmod(where, mode)


def _is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _exchange(one: str, other: str) -> bool:
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    first, second, swap, here = os.fsencode(one), os.fsencode(other), 2, -100
    if sys.platform == "darwin":
        failed = libc.renamex_np(first, second, swap)
    else:
        failed = not hasattr(libc, "renameat2") or libc.renameat2(here, first, here, second, swap)
    if failed and ctypes.get_errno() == errno.EXDEV:
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
    return not failed


def _copy(source: str, target: str, relocation: Relocation) -> None:
    """Each part is created anew, so it inherits its group and ACL from the kernel."""
    import shutil

    members = [(path, target + path[len(source) :], os.lstat(path)) for path in below(source)]
    for path, copy, status in members:
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(copy)
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(path), copy)
        elif stat.S_ISREG(status.st_mode):
            shutil.copyfile(path, copy)
        else:
            os.mknod(copy, status.st_mode, status.st_rdev)
    for _, copy, status in reversed(members):
        if not stat.S_ISLNK(status.st_mode):
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
            # Not needlessly: a chmod by somebody outside a folder's group takes its setgid away.
            if stat.S_IMODE(os.stat(copy).st_mode) != (mode := relocation.mode_of(status)):
                os.chmod(copy, mode)
