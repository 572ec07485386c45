"""Knows what files hold, and reads one only when its stamp no longer vouches for its digest."""

import contextlib
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from batchyard.core.spec import is_temp
from batchyard.runtime.base import files
from batchyard.runtime.base.errors import Unvouched, WouldBlock
from batchyard.runtime.base.walks import Walk
from batchyard.runtime.protocol import is_url

from .listings import Listings
from .remembered import Remembered

if TYPE_CHECKING:
    from batchyard.runtime.base.hashing import Hasher

    from .remote import Remote

Row = tuple[str, str, str, str, float]
"""For the journal: a path, its stamp, its digest, the digest that we published, and the time."""
Seen = tuple[str, str]
"""A stamp, and the digest that it stands for."""


class Unread(NamedTuple):
    """A file or directory that is too large to be read in passing, and has no known digest."""

    seen: Seen
    """Its stamp, and what stands for a late digest."""
    size: int
    """The bytes that would have to be read."""
    walk: Walk | None = None


def _size_in(stamp: str) -> int:
    return int(stamp.partition(":")[0])


def _size_of(walk: Walk) -> int:
    return walk.small_bytes + sum(map(_size_in, walk.large.values()))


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
        remembered: Remembered | None = None,
        shared: str = "",
    ) -> None:
        """`shared` is the folder in which it shares the hashing of large files with attempts."""
        self._remembered, self._shared = remembered, shared
        self.unread: dict[str, Unread] = {}
        """What `look` or `survey` has last found at a path and not read. It counts if `look` blocks."""
        self.outlines: dict[tuple[str, str], str] = {}
        """By a directory's path and stamp, the outline that its walk gave."""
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
        if stat.S_ISDIR(status.st_mode):
            raise WouldBlock(path)
        if status.st_size <= files.SMALL:
            return stamp, self._digest_file(path, status)
        seen = stamp, files.late_digest(stamp, False)
        if path not in self.unread or self.unread[path].seen != seen:
            if digest := self._recall(path, stamp, status.st_size):
                return stamp, digest
            self.unread[path] = Unread(seen, status.st_size)
        raise WouldBlock(path)

    def is_unread(self, path: str) -> bool:
        """Look at `path`, and say whether it is among `unread`."""
        try:
            self.look(path)
        except WouldBlock:
            return path in self.unread
        except OSError:
            return False  # Whoever needs the file says why it cannot be had.
        return False

    def survey(self, path: str) -> None:
        """Like `study`, but a directory with much to read is only walked, and put among `unread`."""
        self.study(path, files.LARGE)

    def study(self, path: str, most: float = float("inf")) -> Seen | None:
        """Find out what is at `path`, however long it takes. `look` says so until `forget`."""
        where = self._absolute(path)
        seen = None
        if os.path.isdir(where):
            try:
                walk = Walk(where)
                if not self.made(path):
                    self.outlines[path, walk.stamp] = walk.outline
                if not (digest := self.digest_directory(path, walk, most)):
                    files.await_tick(walk.changed)
                    seen = walk.stamp, files.late_digest(walk.stamp, True)
                    self.unread[path] = Unread(seen, self._unread_bytes(path, walk), walk)
                    return None
                seen = walk.stamp, digest
                self._compare_with_made(path, digest)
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

    def digest_directory(self, path: str, walk: Walk, most: float) -> str:
        """Its digest, or "" if that would take reading `most` bytes or more."""
        where, now = self._absolute(path), time.time()
        if digest := self._recall(path, walk.stamp, _size_of(walk)):
            return digest
        if (size := self._unread_bytes(path, walk)) >= most:
            return ""
        if size >= files.LARGE:
            hasher = self._hasher()
            with contextlib.suppress(Unvouched):
                digest = hasher.directory(where, walk.stamp, self._known_members(path, walk))
            for location, seen in hasher.found.items():
                self.learn(path + location[len(where) :], seen)
        if not digest:
            digest = files.digest_tree(where, self._member_digester(path))
            stamp = "" if size >= files.LARGE else walk.stamp  # The hasher saw it change.
            self._note(path, (stamp, digest), not files.is_racy(walk.changed, now), now)
        return digest

    def _known_members(self, path: str, walk: Walk) -> dict[str, Seen]:
        skip = len(self._absolute(path))
        return {
            where: (stamp, digest)
            for where, stamp in walk.large.items()
            if (digest := self.known(path + where[skip:], stamp))
        }

    def _unread_bytes(self, path: str, walk: Walk) -> int:
        skip = len(self._absolute(path))
        return walk.small_bytes + sum(
            _size_in(stamp)
            for where, stamp in walk.large.items()
            if not self._recall(path + where[skip:], stamp, _size_in(stamp))
        )

    def known(self, path: str, stamp: str) -> str:
        """The digest that goes with a stamp, or ""."""
        known = self._known.get(path)
        return known[1] if known and known[0] == stamp else ""

    def _recall(self, path: str, stamp: str, size: int) -> str:
        """The same, but for a large file the user's other runs are asked too."""
        if not (digest := self.known(path, stamp)) and size >= files.LARGE and self._remembered:
            if digest := self._remembered.recall(self._absolute(path), stamp):
                self._note(path, (stamp, digest), True, time.time())
        return digest

    def differs_in_size(self, path: str, digest: str) -> bool:
        """Whether an unread file cannot hold `digest`, as it was of another size when it did."""
        stamp, held, _ = self._known.get(path) or ("", "", "")
        if held != digest or ":" not in stamp or not (unread := self.unread.get(path)):
            return False
        return unread.seen[1].startswith(files.DIRECTORY) or _size_in(stamp) != unread.size

    def _hasher(self) -> "Hasher":
        from batchyard.runtime.base.hashing import Hasher

        return Hasher(self._shared)

    def share(self, paths: Iterable[str]) -> str:
        """Prepare for attempts to hash `paths`. Returns the folder in which they share that."""
        for path in paths:
            if (unread := self.unread.get(path)) and (walk := unread.walk):
                self.unread[path] = unread._replace(walk=None)
                known = self._known_members(path, walk)
                self._hasher().offer_members(self._absolute(path), walk.stamp, known)
        return self._shared

    def learn(self, path: str, seen: Seen) -> None:
        """Note a digest from a `Hasher`, which has made sure that it belongs to the stamp."""
        stamp, digest = seen
        is_directory, unread = digest.startswith(files.DIRECTORY), self.unread.get(path)
        if self.known(path, stamp) != digest:
            self._note(path, seen, True, time.time())
            if is_directory:
                changed = self.outlines.get((path, stamp), "").partition(":")[0]
                self._remember(path, seen, int(changed or time.time_ns()))
            elif _size_in(stamp) >= files.LARGE:
                self._remember(path, seen, int(stamp.split(":")[2]))
        if unread and unread.seen[0] == stamp and is_directory:
            if self.made(path):
                self.unread.pop(path, None)  # Only `study` compares it with what was made.
            else:
                self._held[path] = seen

    def _remember(self, path: str, seen: Seen, changed_ns: int) -> None:
        if self._remembered and not is_temp(path):
            self._remembered.keep(self._absolute(path), *seen, changed_ns)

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
        self.unread.pop(path, None)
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
        stamp, now = files.stamp_of(status), time.time()
        if digest := self._recall(path, stamp, status.st_size):
            return digest
        if status.st_size >= files.LARGE:
            with contextlib.suppress(Unvouched):
                self.learn(
                    path, (stamp, digest := self._hasher().file(self._absolute(path), stamp))
                )
                return digest
        digest = files.digest_file(where := self._absolute(path), status)
        if status.st_size > files.SMALL and files.stamp_of(os.stat(where)) != stamp:
            stamp = ""  # It changed under the read, and a late digest is looked up by its stamp.
        self._note(path, (stamp, digest), not files.is_racy(status.st_ctime_ns, now), now)
        return digest

    def _note(self, path: str, seen: Seen, vouches: bool, now: float, made: str = "") -> None:
        made = made or self.made(path)
        self._known[path] = (seen[0], seen[1], made)
        if path.isascii() or files.is_text(path):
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
            walk = Walk(where)
            stamp, size, vouches = walk.stamp, _size_of(walk), True
            self._held[path] = (stamp, digest)
        else:
            status = os.stat(where)
            # It has only just changed. A small one is cheap to read once more, in the next run.
            stamp, size = files.stamp_of(status), status.st_size
            vouches = size > files.SMALL
            self._held.pop(path, None)
        self._note(path, (stamp, digest), vouches, time.time(), digest)
        if size >= files.LARGE:
            self._remember(path, (stamp, digest), time.time_ns())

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
