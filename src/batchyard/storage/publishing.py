"""Moves finished outputs to their destinations, each atomically, and destroys nothing else.

It can be repeated after a crash at any point: what is already in place is left there.
"""

import errno
import os
import stat
import sys
from collections.abc import Callable, Sequence

from batchyard.runtime import files
from batchyard.runtime.staging import Slow

from .contents import Contents

Move = tuple[str, tuple[str, str] | None]
"""A destination, and the private location and digest of what goes there. None: it was not made."""


class NotWhole(OSError):
    """An output is not as its outcome record describes it."""


class Publisher:
    def __init__(
        self, absolute: Callable[[str], str], contents: Contents, tell: Callable[[str], None]
    ) -> None:
        self._absolute = absolute
        self._contents = contents
        self._tell = tell

    def publish_quickly(self, moves: Sequence[Move]) -> None:
        """Plain files onto nothing, or onto our own. Raises `Slow` for anything else."""
        if len(moves) > 64:
            raise Slow
        for path, made in moves:
            if made is None or made[1].startswith(files.DIRECTORY):
                raise Slow
            where = self._absolute(path)
            try:
                try:
                    is_link = stat.S_ISLNK(os.lstat(where).st_mode)
                except FileNotFoundError:
                    pass
                else:
                    self._contents.forget(path)
                    seen = self._contents.look(path)
                    if is_link or not seen or seen[1] != self._contents.made(path):
                        raise Slow
                try:
                    os.rename(made[0], where)
                except FileNotFoundError:
                    os.makedirs(os.path.dirname(where), exist_ok=True)
                    os.rename(made[0], where)
            except OSError:
                raise Slow from None
            self._contents.published(path, made[1])

    def publish(self, moves: Sequence[Move], verify: bool) -> None:
        """With `verify`, the outputs are read again: the machine may have lost power meanwhile."""
        todo = []
        for path, made in moves:
            there = self.digest_at(path)
            if made and there == made[1] and (verify or not os.path.lexists(made[0])):
                self._contents.published(path, there)
                continue
            if made and not (
                os.path.exists(made[0]) and (not verify or files.digest_path(made[0]) == made[1])
            ):
                raise NotWhole(
                    f'its output "{path}" was deleted or cut short before it was published'
                )
            todo.append((path, made, there))
        for path, made, there in todo:
            self._replace(path, made, there)

    def digest_at(self, path: str) -> str | None:
        seen = self._contents.study(path)
        self._contents.forget(path)
        return seen[1] if seen else None

    def _replace(self, path: str, made: tuple[str, str] | None, there: str | None) -> None:
        where = self._absolute(path)
        is_ours = there is not None and there == self._contents.made(path)
        if made and made[1].startswith(files.DIRECTORY) and os.path.isdir(where):
            # A link to a folder on another disk says where the user wants the output.
            where = os.path.realpath(where)
            is_ours |= there == made[1] and bool(self._contents.made(path))
            is_ours = (is_ours and not _holds_strangers(where)) or not os.listdir(where)
        elif made and there == made[1] and _link_text(where) in (None, _link_text(made[0])):
            is_ours = True  # Nothing would be lost.
        if not is_ours and os.path.lexists(where):
            self._move_aside(path, where)
        if made is None:
            files.remove(where)
            return
        os.makedirs(os.path.dirname(where), exist_ok=True)
        try:
            _swap_in(made[0], where)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy_in(made[0], where)
        self._contents.published(path, made[1])

    def _move_aside(self, path: str, where: str) -> None:
        number = 1
        while os.path.lexists(aside := f"{where}.kept-{number}"):
            number += 1
        os.rename(where, aside)
        cause = "was edited since it was made" if self._contents.made(path) else "was not made here"
        shown = f"{path}.kept-{number}" if where == self._absolute(path) else aside
        self._tell(f'"{path}" {cause}, so it was moved aside to "{shown}"')


def _link_text(path: str) -> str | None:
    return os.readlink(path) if os.path.islink(path) else None


def _holds_strangers(directory: str) -> bool:
    """Whether somebody ran a batch in it, which its digest would not show."""
    return any(".batchyard" in folders for _, folders, _ in os.walk(directory))


def _swap_in(source: str, where: str) -> None:
    """Put `source` in the place of `where`, which is ours to delete."""
    if not os.path.lexists(where) or not (os.path.isdir(source) or os.path.isdir(where)):
        os.rename(source, where)
    elif _exchange(source, where):
        files.remove(source)
    else:
        # Without an exchange the place is empty for an instant, but never half full.
        if os.lstat(source).st_dev != os.lstat(os.path.dirname(where)).st_dev:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        old = beside(where, "old")
        files.remove(old)
        os.rename(where, old)
        os.rename(source, where)
        files.remove(old)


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


def beside(where: str, purpose: str) -> str:
    """A hidden name that is the same each time, so that a repeat removes what a crash left."""
    folder, name = os.path.split(where)
    if len(os.fsencode(name)) > 200:
        from hashlib import sha256

        name = sha256(os.fsencode(name)).hexdigest()
    return f"{folder}/.{name}.batchyard-{purpose}"


def _copy_in(source: str, where: str) -> None:
    import shutil

    partial = beside(where, "partial")
    files.remove(partial)
    try:
        if os.path.isdir(source) and not os.path.islink(source):
            shutil.copytree(source, partial, symlinks=True)
        else:
            shutil.copy2(source, partial, follow_symlinks=False)
        _swap_in(partial, where)
    except OSError as error:
        files.remove(partial)
        if isinstance(error, shutil.Error):
            raise OSError(error.args[0][0][2]) from None
        raise OSError(error.errno, error.strerror, where) from None
    files.remove(source)
