"""Knows what URLs hold, from listings. What `Contents` is to local files.

The digest of what we published is its SHA-256, for as long as its stamp vouches for that. Any other
object's digest is made from its stamp, so that nothing is downloaded to find out. A cluster's files
are hashed where they lie.
"""

import threading
from collections import deque
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from batchyard.runtime.base import files
from batchyard.runtime.base.errors import CallFailed, WouldBlock
from batchyard.runtime.filesystems.base import UNVERSIONED, Listing, stamp_of
from batchyard.runtime.protocol import LISTED
from batchyard.runtime.transfer.transfers import Transfers

from .temps import temp_folder_of

if TYPE_CHECKING:
    from .contents import Known, Row, Seen

_NEW = ("", "", "")


class Remote:
    """A location that ends in / is a directory. A URL has no such end, as in a spec."""

    def __init__(
        self,
        transfers: Transfers,
        known: "Known",
        changes: "deque[Row]",
        listings: dict[str, Collection[str]],
    ) -> None:
        self.transfers = transfers
        self.listings = listings
        """Filled with the names in each directory that is looked at."""
        self.enlarged: dict[str, tuple[str, str]] = {}
        """For a directory output that objects were added to: its digest, and that without them."""
        self.sizes: dict[str, int] = {}
        """The bytes at each URL that has been looked at."""
        self._known, self._changes = known, changes
        self._held: dict[str, Seen | CallFailed | None] = {}
        self._wanted: deque[str] = deque()
        self._studying = threading.Lock()

    def look(self, path: str, url: str) -> "Seen | None":
        """Raises `WouldBlock` until `want` and `study` have been called."""
        if url not in self._held:
            raise WouldBlock(path)
        if isinstance(seen := self._held[url], CallFailed):
            raise seen.with_traceback(None)
        return seen

    def want(self, locations: Iterable[str]) -> None:
        for location in locations:
            self._wanted.append(location)
            if not self._known.get(location) and temp_folder_of(location):
                # It may be another batch's, whose `clean` looks for such a row.
                self._known[location] = ("", "", "")
                self._changes.append((location, "", "", "", 0.0))

    def study(self) -> None:
        """Look at all that is wanted by now, so that jobs that come up together share listings."""
        with self._studying:
            wanted = [self._wanted.popleft() for _ in range(len(self._wanted))]
            wanted = [each for each in wanted if each.removesuffix("/") not in self._held]
            found = self.transfers.survey(wanted)
            self.transfers.flow.each(lambda location: self._hash(location, found), list(found))
            unread = []
            for location, listing in found.items():
                if isinstance(listing, CallFailed):
                    self._held[location.removesuffix("/")] = listing
                elif listing and stamp_of(location, listing) == UNVERSIONED:
                    unread.append(listing[""])
                else:
                    self.hold(location, listing)
            for entry in unread:
                try:
                    self._held[entry.location] = (UNVERSIONED, self.transfers.digest(entry))
                except CallFailed as error:
                    self._held[entry.location] = error

    def _hashes(self, location: str) -> bool:
        return self.transfers.filesystems.of(location).hashes_in_place

    def _hash(self, location: str, found: dict[str, Listing | CallFailed]) -> None:
        """Learn a digest where the file system can compute it, unless a stamp vouches for one."""
        listing = found[location]
        if isinstance(listing, CallFailed) or not listing or not self._hashes(location):
            return
        stamp, (was, digest, made) = stamp_of(location, listing), self._known.get(location) or _NEW
        if was == stamp and LISTED not in digest:
            return
        try:
            digest, vouches = self.transfers.digest_in_place(location)
        except CallFailed as error:
            found[location] = error
            return
        # A member of a directory that we published had no digest of its own so far.
        made = digest if self.is_ours(location, stamp) else made
        self._known[location] = (stamp, digest, made)
        self._changes.append((location, stamp if vouches else "", digest, made, 0.0))

    def forget(self, url: str) -> None:
        self._held.pop(url, None)

    def seen(self, location: str, listing: Listing) -> "Seen | None":
        if not listing:
            return None
        stamp, known = stamp_of(location, listing), self._known.get(location)
        if known and known[0] == stamp:
            return stamp, known[1]
        return stamp, files.DIRECTORY * location.endswith("/") + LISTED + stamp

    def hold(self, location: str, listing: Listing) -> None:
        """Take `listing` as what is there, for the rest of the run."""
        url = location.removesuffix("/")
        self.sizes[url] = sum(max(entry.size, 0) for entry in listing.values())
        if url != location:
            for name in self.listings.get(url, ()):
                self._held.pop(location + name, None)
            self.listings[url] = list(listing)
            for name, entry in () if self._hashes(location) else listing.items():
                if not entry.location.endswith("/"):
                    self._held[location + name] = self.seen(location + name, {"": entry})
        self._held[url] = seen = self.seen(location, listing)
        if url != location and seen and (made := self.made_within(location, listing)):
            self.enlarged[url] = (seen[1], made)

    def made_within(self, location: str, listing: Listing) -> str:
        """The digest of the directory that we published, if all of it is among `listing`."""
        stamp, digest, made = self._known.get(location) or _NEW
        if digest != made:  # It was hashed in place since, so the stamp is not the published one.
            return ""
        ours = {name: entry for name, entry in listing.items() if self.was_ours(entry.location)}
        with_folders = ours | {n: entry for n, entry in listing.items() if entry.stamp == "folder"}
        return made if stamp in (stamp_of(location, ours), stamp_of(location, with_folders)) else ""

    def is_ours(self, location: str, stamp: str) -> bool:
        """Whether we published what is there, and nobody has changed it."""
        known = self._known.get(location)
        return known is not None and known[0] == stamp and known[1] == known[2]

    def was_ours(self, location: str) -> bool:
        known = self._known.get(location)
        return known is not None and bool(known[2])

    def published(self, location: str, stamp: str, digest: str = "") -> None:
        digest = digest or LISTED + stamp
        self._known[location] = (stamp, digest, digest)
        # Noted as seen long ago: a restart of this machine casts no doubt on a bucket.
        self._changes.append((location, stamp, digest, digest, 0.0))
