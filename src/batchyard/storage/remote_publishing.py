"""Publishes outputs that come from a bucket or go to one, object by object.

Like `publishing`, it destroys nothing that we did not write, and can be repeated after a crash. An
output stays in its private place until the journal knows of the published one.
"""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from batchyard.runtime.base import files
from batchyard.runtime.filesystems.base import Changed, FileInfo, Listing, stamp_of
from batchyard.runtime.protocol import is_url
from batchyard.runtime.transfer.transfers import Transfers

from .publishing import Move, NotWhole, Publisher
from .remote import Remote

_TRIES = 3
"""For a destination that another writer changes between our look and our write."""


class Delivery(NamedTuple):
    path: str
    destination: str
    """Absolute, and for a directory with a slash at its end."""
    made: tuple[str, str] | None
    """The private location and digest of what goes there. None: it was not made."""
    group: str = ""

    @property
    def source(self) -> str:
        assert self.made
        return self.made[0] + "/" * self.destination.endswith("/")


class RemotePublisher:
    def __init__(
        self, remote: Remote, transfers: Transfers, local: Publisher, tell: Callable[[str], None]
    ) -> None:
        self._remote, self._transfers, self._local, self._tell = remote, transfers, local, tell

    def publish(
        self, deliveries: Sequence[Delivery], stamps: Mapping[str, str], verify: bool
    ) -> None:
        """`stamps` vouch for the sources that are URLs. `verify` reads the others again."""
        each = self._transfers.flow.each
        inward = [d for d in deliveries if not is_url(d.destination)]
        outward = [d for d in deliveries if is_url(d.destination)]
        # Nothing is replaced until all is known to be whole.
        plans = each(partial(self._plan, stamps, verify), outward)
        with contextlib.ExitStack() as landings:
            self._local.publish(
                each(partial(self._bring, stamps, verify, landings), inward), verify
            )
        each(lambda plan: self._deliver(*plan), [plan for plan in plans if plan])

    def _source(self, delivery: Delivery, stamps: Mapping[str, str], verify: bool) -> Listing:
        assert delivery.made
        location, digest = delivery.made
        listing = self._transfers.listing(delivery.source)
        if not is_url(location):
            is_whole = listing and (not verify or files.digest_path(location) == digest)
        else:
            is_whole = listing and stamp_of(delivery.source, listing) == stamps.get(location)
        if not is_whole:
            raise NotWhole(
                f'its output "{delivery.path}" was deleted or changed before it was published'
            )
        return listing

    def _bring(
        self,
        stamps: Mapping[str, str],
        is_repeat: bool,
        landings: contextlib.ExitStack,
        delivery: Delivery,
    ) -> Move:
        """Download an output to beside its local destination."""
        made, where = delivery.made, os.path.normpath(delivery.destination)
        if made is None or not is_url(made[0]):
            return Move(delivery.path, made, delivery.group)
        self._local.mover.make_folder(os.path.dirname(where))
        landing = landings.enter_context(self._local.mover.partials.beside(where, "download"))
        if not (is_repeat and self._local.is_in_place(delivery.path, made[1])):
            listing = self._source(delivery, stamps, verify=False)
            self._transfers.copy_all(listing, landing + delivery.source[len(made[0]) :])
            if files.digest_path(landing) != made[1]:
                raise NotWhole(f'its output "{delivery.path}" was changed before it was published')
        return Move(delivery.path, (landing, made[1]), delivery.group)

    def _plan(
        self, stamps: Mapping[str, str], verify: bool, delivery: Delivery
    ) -> tuple[Delivery, Listing, Listing] | None:
        """What is to go there, and what is there. None if that is the same."""
        there = self._transfers.listing(delivery.destination)
        seen = self._remote.seen(delivery.destination, there)
        if seen and not self._remote.is_ours(delivery.destination, seen[0]):
            self._local.on_foreign(delivery.destination)
        if seen and delivery.made and seen[1] == delivery.made[1]:
            self._note(delivery, there)
            return None
        is_directory = delivery.destination.endswith("/")
        if is_directory and delivery.made and there:
            if self._remote.made_within(delivery.destination, there) == delivery.made[1]:
                self._remote.hold(delivery.destination, there)
                return None
        return delivery, self._source(delivery, stamps, verify) if delivery.made else {}, there

    def _deliver(self, delivery: Delivery, source: Listing, there: Listing) -> None:
        destination, flow = delivery.destination, self._transfers.flow
        self._remote.forget(destination.removesuffix("/"))
        aside = _Aside(self._transfers, destination)
        flow.expect(sum(entry.size for entry in source.values()))

        def place(name: str) -> FileInfo | None:
            return self._place(source.get(name), destination + name, there.get(name), aside)

        try:
            placed = flow.each(place, source)
            flow.each(place, there.keys() - source.keys())
        finally:
            self._tell_of(aside, destination)
        self._note(delivery, {n: entry for n, entry in zip(source, placed, strict=True) if entry})

    def _note(self, delivery: Delivery, there: Listing) -> None:
        destination = delivery.destination
        if delivery.made:
            if destination.endswith("/"):
                for entry in there.values():
                    if not self._is_ours(entry):
                        self._remote.published(entry.location, entry.stamp)
            self._remote.published(destination, stamp_of(destination, there), delivery.made[1])
        self._remote.hold(destination, there)

    def _is_ours(self, entry: FileInfo) -> bool:
        return entry.stamp == "folder" or self._remote.is_ours(entry.location, entry.stamp)

    def _place(
        self, new: FileInfo | None, url: str, old: FileInfo | None, aside: "_Aside"
    ) -> FileInfo | None:
        """Have one object be `new`, or be gone."""
        transfers, tries_left = self._transfers, _TRIES
        while True:
            try:
                if old and not self._is_ours(old):
                    # It may be our own, from a driver that died before it could say so.
                    if new and transfers.are_alike(new, old):
                        transfers.flow.advance(new.size)
                        return old
                    aside.keep(old, self._remote.was_ours(url))
                if new:
                    placed = transfers.copy(new, url, old)
                    if placed.stamp != "folder":
                        self._remote.published(url, placed.stamp)
                    return placed
                if old:
                    transfers.delete(old)
                return None
            except Changed as error:
                tries_left -= 1
                now = transfers.stat(url)
                if not tries_left:
                    raise NotWhole(str(error)) from None
                old = now

    def _tell_of(self, aside: "_Aside", destination: str) -> None:
        for url, kept, was_ours in aside.moves:
            cause = "was edited since it was made" if was_ours else "was not made here"
            self._tell(f'"{url}" {cause}, so it was moved aside to "{kept}"')


class _Aside:
    """Keeps what is in the way of one output: beside it, and never inside a directory output."""

    def __init__(self, transfers: Transfers, destination: str) -> None:
        self.moves: list[tuple[str, str, bool]] = []
        self._transfers = transfers
        self._stem = destination.removesuffix("/")

    def keep(self, entry: FileInfo, was_ours: bool) -> None:
        number, rest = 1, entry.location[len(self._stem) :]
        while found := self._transfers.stat(kept := f"{self._stem}.kept-{number}{rest}"):
            if found.stamp == entry.stamp:
                break
            number += 1
        else:
            self._transfers.flow.expect(entry.size)
            self._transfers.copy(entry, kept)
        self.moves.append((entry.location, kept, was_ours))
