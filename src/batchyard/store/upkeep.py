"""Lists, verifies and prunes a store, while batches may be using it."""

import contextlib
import os
import re
import time
from collections import Counter
from functools import cache

from msgspec import DecodeError, Struct, json

from .entries import Damaged, Entry, Lease
from .places import PARTIAL, Bucket
from .store import Store, name_of

_LEASE = 14 * 86400.0
"""Seconds after which a lease that was not given back counts as a dead driver's."""
_PARTIAL = 86400.0
_DIGEST = re.compile(r"\w+/[0-9a-f]{2}/([0-9a-f]{64})")


class Stored(Struct):
    """One key of a store."""

    key: str
    entry: Entry | None = None
    used: float = 0.0
    blobs: dict[str, int] = {}
    """Their sizes, by digest."""
    fault: str = ""


def _digests(store: Store, kind: str) -> dict[str, int]:
    """The size of each of our files in a folder of the store. Others' files are left out."""
    listed = store.place.sizes(kind).items()
    return {found[1]: size for name, size in listed if (found := _DIGEST.fullmatch(name))}


def survey(store: Store) -> list[Stored]:
    """Every entry, the least recently used first."""
    found = []
    for key in _digests(store, "entries"):
        try:
            if entry := store.entry(key):
                used = entry.created
                with contextlib.suppress(DecodeError, PermissionError):
                    mark = store.place.read(name_of("used", key)) or b"0"
                    used = max(used, json.decode(mark, type=float))
                found.append(Stored(key, entry, used, {b.digest: b.size for b in entry.blobs()}))
        except Damaged as error:
            found.append(Stored(key, fault=str(error)))
    return sorted(found, key=lambda stored: stored.used)


def size_of(entries: list[Stored]) -> int:
    """Like bytes count once."""
    return sum({digest: size for each in entries for digest, size in each.blobs.items()}.values())


def verify(store: Store) -> list[Stored]:
    """`survey`, after reading every blob. It changes nothing."""
    is_whole = cache(lambda digest: store.place.digest(name_of("blobs", digest)) == digest)
    found = survey(store)
    for stored in found:
        if bad := next((digest for digest in stored.blobs if not is_whole(digest)), ""):
            stored.fault = f"the blob {bad[:12]} is missing, or does not match its digest"
    return found


def _leased(store: Store, may_expire: bool) -> set[str]:
    """The keys and the blobs that running batches need."""
    needed: set[str] = set()
    for name in store.place.sizes("leases"):
        with contextlib.suppress(DecodeError):
            lease = json.decode(store.place.read(name) or b"", type=Lease)
            if lease.taken > time.time() - _LEASE:
                needed.update(lease.blobs, [os.path.basename(name).partition(".")[0]])
            elif may_expire:
                store.place.delete(name)
    return needed


def prune(
    store: Store, older_than: float | None, max_size: int | None, is_dry: bool
) -> tuple[list[Stored], int, int]:
    """Returns the entries that went, the bytes freed, and how many were spared as in use."""
    # A writer leases, writes blobs, writes its entry and releases. Read in this order, each
    # blob that is needed is named by a lease or by an entry.
    blobs = _digests(store, "blobs")
    leased = _leased(store, not is_dry)
    entries = survey(store)
    users = Counter(digest for stored in entries for digest in stored.blobs)
    size, gone, spared = size_of(entries), [], 0
    for stored in entries:
        is_old = older_than is not None and stored.used <= time.time() - older_than
        if stored.fault or is_old or (max_size is not None and size > max_size):
            if stored.key in leased:
                spared += 1
                continue
            gone.append(stored)
            users.subtract(stored.blobs.keys())
            size -= sum(each for digest, each in stored.blobs.items() if not users[digest])
    if not is_dry:
        for stored in gone:
            store.place.delete(name_of("entries", stored.key))
            store.place.delete(name_of("used", stored.key))
        # A reader leases before it reads the entry, so none can begin now. Some may have since
        # the first look, and a writer may have found its bytes here already.
        leased |= _leased(store, False)
        for stored in (*(each for each in gone if each.key in leased), *survey(store)):
            leased.update(stored.blobs)
        _remove_partials(store)
    spare = [digest for digest in blobs if not users[digest] and digest not in leased]
    for digest in () if is_dry else spare:
        store.place.delete(name_of("blobs", digest))
    return gone, sum(map(blobs.__getitem__, spare)), spared


def _remove_partials(store: Store) -> None:
    """Those of writers that were killed."""
    for name in () if isinstance(store.place, Bucket) else store.place.sizes(PARTIAL):
        with contextlib.suppress(FileNotFoundError):
            if os.path.getmtime(store.place.at(name)) < time.time() - _PARTIAL:
                store.place.delete(name)
