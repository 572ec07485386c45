"""Knows what files hold, and reads one only when its stamp no longer vouches for its digest."""

import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Protocol

from batchyard.runtime.base import files
from batchyard.runtime.base.errors import WouldBlock
from batchyard.runtime.protocol import is_url

from .listings import Listings

if TYPE_CHECKING:
    from .remote import Remote

Row = tuple[str, str, str, str, float]
"""For the journal: a path, its stamp, its digest, the digest that we published, and the time."""
Seen = tuple[str, str]
"""A stamp, and the digest that it stands for."""


def _is_racy(changed_ns: int, now: float) -> bool:
    """Whether a file could change again without getting a later time."""
    tick = 0.02 if changed_ns % 1_000_000_000 else 2.0
    return abs(now - changed_ns / 1e9) < tick


class Known(Protocol):
    """The journal's files by path: a stamp, its digest, and the digest that we published there."""

    def get(self, path: str, /) -> tuple[str, str, str] | None: ...
    def __setitem__(self, path: str, entry: tuple[str, str, str], /) -> None: ...


class Contents:
    """What files hold, by the paths of specs."""

    def __init__(
        self,
        absolute: Callable[[str], str],
        known: Known,
        listings: Listings | None = None,
    ) -> None:
        self.listings = listings or Listings()
        self._enlarged: dict[str, tuple[str, str]] = {}
        """For a directory output that files were added to: its digest, and that without them."""
        self._absolute = absolute
        self._known = known
        self._held: dict[str, Seen | None] = {}
        self._changes: deque[Row] = deque()
        self.remote: Remote | None = None
        """What answers for URLs, once there are any."""
        self.records = (known, self._changes)
        """For `remote` to share."""

    def look(self, path: str) -> Seen | None:
        """What is at `path`, or None. Raises `WouldBlock` where that needs `study` on a thread first."""
        if path in self._held:
            return self._held[path]
        where = self._absolute(path)
        if is_url(where):
            if self.remote is None:
                raise WouldBlock(path)
            return self.remote.look(path, where)
        try:
            status = os.stat(where)
        except (FileNotFoundError, NotADirectoryError):
            return None
        stamp = files.stamp_of(status)
        known = self._known.get(path)
        if known and known[0] == stamp:
            return stamp, known[1]
        if status.st_size > files.SMALL or stat.S_ISDIR(status.st_mode):
            raise WouldBlock(path)
        return stamp, self._digest_file(path, status)

    def study(self, path: str) -> Seen | None:
        """Find out what is at `path`, however long it takes. `look` says so until `forget`."""
        where = self._absolute(path)
        seen = None
        if os.path.isdir(where):
            try:
                seen = self._study_directory(path)
                self._compare_with_made(path, seen[1])
            except PermissionError:
                # A colleague may have added a private file to an output, which harms no maker.
                seen = ("", files.DIRECTORY + "unreadable")
                self._compare_with_made(path, seen[1])
                if not self.holds(path, seen[1], self.made(path)):
                    raise
        elif os.path.exists(where):
            status = os.stat(where)
            seen = files.stamp_of(status), self._digest_file(path, status)
        self._held[path] = seen
        return seen

    def _study_directory(self, path: str) -> Seen:
        where, now, known = self._absolute(path), time.time(), self._known.get(path)
        stamp, changed = files.stamp_tree(where)
        if known and known[0] == stamp:
            return stamp, known[1]
        seen = stamp, files.digest_tree(where, self._member_digester(path))
        self._note(path, seen, not _is_racy(changed, now), now)
        return seen

    def _compare_with_made(self, path: str, digest: str) -> None:
        where, made = self._absolute(path), self.made(path)
        if digest == made:
            self._enlarged.pop(path, None)
            if self.listings.lacks(path):
                self.listings.write(path, made, where)
        elif made and self._enlarged.get(path) != (digest, made):
            names = self.listings.read(path, made)
            if (
                names is not None
                and files.digest_tree(where, self._member_digester(path), names) == made
            ):
                self._enlarged[path] = (digest, made)

    def holds(self, path: str, digest: str | None, made: str | None) -> bool:
        """Whether `digest`, as seen at `path`, is the output `made`, or that with files added."""
        if digest == made or self._enlarged.get(path) == (digest, made):
            return True
        return bool(
            self.remote and self.remote.enlarged.get(self._absolute(path)) == (digest, made)
        )

    def has_changed(self, path: str, seen: Seen | None) -> bool:
        """A quick test, which takes a directory or a URL on trust."""
        if self.remote and is_url(self._absolute(path)):
            return False
        if seen and (seen[1].startswith(files.DIRECTORY) or seen[1] == "special"):
            return False
        try:
            return not seen or files.stamp_of(os.stat(self._absolute(path))) != seen[0]
        except OSError:
            return seen is not None

    def forget(self, path: str) -> None:
        self._held.pop(path, None)
        if self.remote:
            self.remote.forget(self._absolute(path))

    def _member_digester(self, directory: str) -> Callable[[str, os.stat_result], str]:
        skip = len(self._absolute(directory))

        def digest(where: str, status: os.stat_result) -> str:
            # A large member has a stamp of its own, so a change to its neighbour does not read it.
            if status.st_size > files.SMALL:
                return self._digest_file(directory + where[skip:], status)
            return files.digest_file(where, status)

        return digest

    def _digest_file(self, path: str, status: os.stat_result) -> str:
        stamp, known = files.stamp_of(status), self._known.get(path)
        if known and known[0] == stamp:
            return known[1]
        now = time.time()
        digest = files.digest_file(self._absolute(path), status)
        self._note(path, (stamp, digest), not _is_racy(status.st_ctime_ns, now), now)
        return digest

    def _note(self, path: str, seen: Seen, vouches: bool, now: float, made: str = "") -> None:
        made = made or self.made(path)
        self._known[path] = (seen[0], seen[1], made)
        self._changes.append((path, seen[0] if vouches else "", seen[1], made, now))

    def made(self, path: str) -> str:
        """The digest of what we last published at `path`, if anything."""
        known = self._known.get(path)
        return known[2] if known else ""

    def kept(self, path: str, digest: str) -> None:
        """An output was made again, and what `study` has just found at its place stays."""
        if self.last_seen(path) == digest and path not in self._enlarged:
            self.published(path, digest)

    def published(self, path: str, digest: str) -> None:
        where = self._absolute(path)
        if digest.startswith(files.DIRECTORY):
            self._enlarged.pop(path, None)
            self.listings.write(path, digest, where)
            stamp, vouches = files.stamp_tree(where)[0], True
            self._held[path] = (stamp, digest)
        else:
            status = os.stat(where)
            # It has only just changed. A small one is cheap to read once more, in the next run.
            stamp, vouches = files.stamp_of(status), status.st_size > files.SMALL
            self._held.pop(path, None)
        self._note(path, (stamp, digest), vouches, time.time(), digest)

    def last_seen(self, path: str) -> str:
        """The digest of what was at `path` when a run last looked, if one has."""
        known = self._known.get(path)
        return known[1] if known else ""

    def known_members(self, path: str, digest: str) -> dict[str, str]:
        """By name, the digests of those members of the output `digest` that a run has looked at."""
        return {
            name: known[1]
            for name, stamp in self.listings.stamps(path, digest).items()
            if (known := self._known.get(f"{path}/{name}")) and known[0] == stamp
        }

    def moved(self, old: str, new: str, names: Iterable[str]) -> None:
        """The folder `old`, with the outputs of these `names` in it, is now `new`."""
        for name in names:
            self._held.pop(f"{old}/{name}", None)
            self._held.pop(f"{new}/{name}", None)
            if known := self._known.get(f"{old}/{name}"):
                self._note(f"{new}/{name}", known[:2], bool(known[0]), time.time(), known[2])

    def take_changes(self) -> list[Row]:
        """Rows for the journal. Other threads may add more meanwhile."""
        changes = self._changes
        return [changes.popleft() for _ in range(len(changes))]
