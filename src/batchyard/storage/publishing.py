"""Moves finished outputs to their destinations, each atomically, and destroys nothing else.

It can be repeated after a crash at any point: what is already in place is left there.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from batchyard.runtime.base import files
from batchyard.runtime.base.errors import WouldBlock
from batchyard.runtime.base.walks import local_stamp

from .contents import Contents
from .moving import Mover
from .permissions import below

_MOST_PUBLISHED_QUICKLY = 64
_INDEXES = (".bai", ".crai", ".csi", ".tbi", ".fai", ".gzi", ".idx")
"""Tools distrust such a file if it is older than the file that it indexes."""


class Move(NamedTuple):
    path: str
    """The destination, as the job's spec spells it."""
    made: tuple[str, str] | None
    """The private location and digest of what goes there. None: it was not made."""
    group: str = ""
    """The stem of its group, if it is in one."""
    stamp: str = ""
    """If given, it vouches for the digest in `made`."""


class NotWhole(OSError):
    """An output is not as its outcome record describes it."""


class Publisher:
    """Publishes outputs whose destinations are on this machine's file systems."""

    def __init__(
        self,
        absolute: Callable[[str], str],
        contents: Contents,
        mover: Mover,
        tell: Callable[[str], None],
        on_foreign: Callable[[str], None] = lambda path: None,
    ) -> None:
        """`on_foreign` is told of each destination that held something which we did not put there."""
        self.mover, self.on_foreign = mover, on_foreign
        self._absolute, self._contents, self._tell = absolute, contents, tell
        self._is_plain: dict[str, bool] = {}
        """By folder: whether it passes on to new files what the workdir does."""

    def publish_quickly(self, moves: Sequence[Move]) -> None:
        """Plain files onto nothing, or onto other bytes of our own. Raises `WouldBlock` otherwise."""
        if len(moves) > _MOST_PUBLISHED_QUICKLY:
            raise WouldBlock
        for path, made, _, _ in moves:
            if made is None or made[1].startswith(files.DIRECTORY):
                raise WouldBlock
            where = self._absolute(path)
            folder = os.path.dirname(where)
            try:
                if folder not in self._is_plain:
                    self.mover.make_folder(folder)
                    way = self.mover.relocation(os.path.dirname(made[0]), folder)
                    self._is_plain[folder] = way.old == way.new
                if not self._is_plain[folder]:
                    raise WouldBlock
                if os.path.lexists(where):
                    self._contents.forget(path)
                    seen = self._contents.look(path)
                    is_ours = seen and seen[1] == self._contents.made(path) != made[1]
                    if not is_ours or os.path.islink(where):
                        raise WouldBlock
                os.rename(made[0], where)
            except OSError:
                raise WouldBlock from None
            self._contents.published(path, made[1])

    def publish(self, moves: Sequence[Move], verify: bool) -> None:
        """With `verify`, the outputs are read again: the machine may have lost power meanwhile."""
        there = {move.path: self._digest_at(move.path) for move in moves}
        # A member that is already in place may have been put there just before a crash.
        changed_groups, todo = set(), []
        for move in moves:
            path, made, group, stamp = move
            if made and not _is_whole(*made, verify, stamp):
                if not self._contents.holds(path, there[path], made[1]):
                    cause = "was deleted or cut short before it was published"
                    raise NotWhole(f'its output "{path}" {cause}')
                self._contents.kept(path, made[1])
                changed_groups.add(group)
            else:
                todo.append(move)
                if there[path] != (made and made[1]):
                    changed_groups.add(group)
        for path, made, group, _ in sorted(todo, key=lambda move: move.path.endswith(_INDEXES)):
            is_ours = self._contents.holds(path, there[path], self._contents.made(path))
            if there[path] and not is_ours:
                self.on_foreign(path)
            may_stay = not (group and group in changed_groups)
            if made and may_stay and self._stays(path, made, there[path]):
                self._contents.kept(path, made[1])
                with contextlib.suppress(PermissionError):
                    files.remove(made[0])
            else:
                self._replace(path, made, there[path], is_ours)

    def is_in_place(self, path: str, digest: str) -> bool:
        return self._contents.holds(path, self._digest_at(path), digest)

    def _digest_at(self, path: str) -> str | None:
        seen = self._contents.study(path)
        self._contents.forget(path)
        return seen[1] if seen else None

    def _stays(self, path: str, made: tuple[str, str], there: str | None) -> bool:
        """Whether the same bytes are there already. If so, they are given the new modes."""
        if not self._contents.holds(path, there, made[1]) or made[1] == "special":
            return False
        source, where = made[0], self._absolute(path)
        if made[1].startswith(files.DIRECTORY):
            where = os.path.realpath(where)
        elif where.endswith(_INDEXES) and _is_older_than_its_data(where):
            return False
        relocation, modes = self.mover.relocation(*map(os.path.dirname, (source, where))), {}
        try:
            for new in below(source):
                old = where + new[len(source) :]
                if _link_text(old) != _link_text(new):
                    return False
                status, mode = os.lstat(old), relocation.mode_of(os.lstat(new))
                if not stat.S_ISLNK(status.st_mode) and stat.S_IMODE(status.st_mode) != mode:
                    if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                        return False
                    modes[old] = mode
            for old, mode in reversed(modes.items()):
                os.chmod(old, mode)
        except (FileNotFoundError, PermissionError):
            return False
        return True

    def _replace(
        self, path: str, made: tuple[str, str] | None, there: str | None, is_ours: bool
    ) -> None:
        where, contents = self._absolute(path), self._contents
        is_enlarged = is_ours and there != contents.made(path)
        was_directory = contents.made(path).startswith(files.DIRECTORY)
        is_directory = made[1].startswith(files.DIRECTORY) if made else was_directory
        if is_directory and (os.path.isdir(where) or (was_directory and not os.path.exists(where))):
            # A link to a folder on another disk says where the user wants the output.
            where = os.path.realpath(where)
            is_ours |= bool(made and there == made[1] and contents.made(path))
            if os.path.isdir(where):
                is_ours = is_ours or contents.listings.is_untouched(path, where)
                is_ours = (is_ours and not _holds_strangers(where)) or not os.listdir(where)
        elif made and there == made[1] and _link_text(where) in (None, _link_text(made[0])):
            is_ours = True  # Nothing would be lost.
        if made and os.path.exists(where):
            _copy_links_into(where, made[0])
        if is_enlarged:
            ours = contents.listings.read(path, contents.made(path)) or ()
            self._move_additions_aside(path, where, ours)
        elif not is_ours and os.path.lexists(where):
            cause = "was edited since it was made" if contents.made(path) else "was not made here"
            shown = self._shown(path, where, _move_aside(where))
            self._tell(f'"{path}" {cause}, so it was moved aside to "{shown}"')
        if made is None:
            files.remove(where)
            return
        self.mover.move(made[0], where)
        contents.published(path, made[1])

    def _shown(self, path: str, where: str, aside: str) -> str:
        return path + aside[len(where) :] if where == self._absolute(path) else aside

    def _move_additions_aside(self, path: str, where: str, ours: Collection[str]) -> None:
        """They do not go into the new directory: an index of the old data would mislead."""
        aside = _move_aside(where)
        folders = {aside: None}
        # Only real folders are entered, so nothing behind a link is touched.
        for member in (f"{aside}/{name}" for name in sorted(ours)):
            if os.path.dirname(member) in folders and os.path.lexists(member):
                if stat.S_ISDIR(os.lstat(member).st_mode):
                    folders[member] = None
                else:
                    with contextlib.suppress(OSError):
                        os.unlink(member)
        for folder in reversed(folders):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        if os.path.lexists(aside):
            shown = self._shown(path, where, aside)
            self._tell(
                f'"{path}" is made anew, so what was added to it was moved aside to "{shown}"'
            )


def _is_whole(location: str, digest: str, verify: bool, stamp: str) -> bool:
    if not os.path.exists(location):
        return False
    if not verify or (stamp and local_stamp(location) == stamp):
        return True
    return files.digest_path(location) == digest


def _move_aside(where: str) -> str:
    number = 1
    while os.path.lexists(aside := f"{where}.kept-{number}"):
        number += 1
    os.rename(where, aside)
    return aside


def _is_older_than_its_data(index: str) -> bool:
    stem = index.rpartition(".")[0]
    data = filter(os.path.exists, (stem, f"{stem}.bam", f"{stem}.cram"))
    return any(os.path.getmtime(each) > os.path.getmtime(index) for each in data)


def _copy_links_into(where: str, source: str) -> None:
    """Turn the links in `source` that lead to what it is about to replace into copies."""
    import shutil

    place = os.path.join(os.path.realpath(os.path.dirname(where)), os.path.basename(where), "")
    for link in filter(os.path.islink, below(source)):
        if os.path.exists(link) and (os.path.realpath(link) + "/").startswith(place):
            with files.Writable(os.path.dirname(link)):
                files.mirror(link, copy := f"{link}.{os.urandom(4).hex()}", shutil.copy2)
                os.unlink(link)
                os.rename(copy, link)


def _link_text(path: str) -> str | None:
    return os.readlink(path) if os.path.islink(path) else None


def _holds_strangers(directory: str) -> bool:
    """Whether somebody ran a batch in it, which its digest would not show."""
    return any(".batchyard" in folders for _, folders, _ in os.walk(directory))
