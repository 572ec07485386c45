"""Tells whether other machines may share a folder, and whether its file locks reach them."""

import os
import sys
from collections.abc import Iterator
from enum import Enum

_LOCAL_KINDS = frozenset({
    "apfs", "bcachefs", "btrfs", "ecryptfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "jfs",
    "overlay", "ramfs", "reiserfs", "tmpfs", "xfs", "zfs",
})  # fmt: skip


class Sharing(Enum):
    LOCAL = "local"
    LOCKS_SPAN = "network"
    LOCKS_DO_NOT_SPAN = "network-without-locks"


def _mounts() -> Iterator[tuple[str, str, list[str]]]:
    if sys.platform == "linux":
        with open("/proc/self/mounts", "rb") as file:
            for line in file:
                _, point, kind, options, *_ = os.fsdecode(line).split(" ")
                yield point.replace("\\040", " "), kind, options.split(",")
    else:
        import subprocess

        listing = subprocess.run(["/sbin/mount"], capture_output=True, text=True).stdout
        for entry in listing.splitlines():
            point, _, facts = entry.partition(" on ")[2].rpartition(" (")
            kind, *flags = facts.rstrip(")").split(", ")
            yield point, kind, flags


def classify(kind: str, options: list[str]) -> Sharing:
    """A file system that we do not know counts as shared, with locks that cannot be trusted.

    >>> classify("lustre", ["rw", "localflock"]).name, classify("nfs4", ["rw"]).name
    ('LOCKS_DO_NOT_SPAN', 'LOCKS_SPAN')
    """
    if kind in _LOCAL_KINDS:
        return Sharing.LOCAL
    local_locks = {"nolock", "nolocks", "locallocks", "local_lock=all", "local_lock=flock"}
    if kind in ("nfs", "nfs4", "ceph") and local_locks.isdisjoint(options):
        return Sharing.LOCKS_SPAN
    if kind == "lustre" and "flock" in options:
        return Sharing.LOCKS_SPAN
    return Sharing.LOCKS_DO_NOT_SPAN


def sharing_of(folder: str) -> Sharing:
    # A disk that this machine exports looks local from here, and only the user can say otherwise.
    if os.environ.get("BATCHYARD_SHARED_FOLDER", "0") not in ("", "0"):
        return Sharing.LOCKS_DO_NOT_SPAN
    where = os.path.realpath(folder) + "/"
    nearest, sharing = -1, Sharing.LOCKS_DO_NOT_SPAN
    try:
        for point, kind, options in _mounts():
            if len(point) >= nearest and where.startswith(point.rstrip("/") + "/"):
                nearest, sharing = len(point), classify(kind, options)
    except OSError:
        return Sharing.LOCKS_DO_NOT_SPAN
    return sharing
