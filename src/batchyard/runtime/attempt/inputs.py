"""Lays out what a job reads before it starts, and checks afterwards that none of it has changed."""

from __future__ import annotations

import os
import stat
import time

from ..base import files
from ..base.errors import FailAttempt, WouldBlock
from ..process.script import items_of, mapped
from ..protocol import SIDE_BY_SIDE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from ..protocol.records import Attempt

_MOST_CHECKED_QUICKLY = 200
_CLOCK_SLACK = 2.0
"""Seconds by which a file's times may be behind this machine's clock."""


def prepare_places(attempt: Attempt) -> None:
    if "checkpoint" in attempt:
        os.makedirs(attempt["checkpoint"], exist_ok=True)
    if "cwd" in attempt and not os.path.isdir(attempt["cwd"]):
        raise FailAttempt("setup", f'its cwd "{attempt["cwd"]}" is not a folder')


def copy_project_file(source: str, copy: str) -> None:
    """A copy, not a link: a job runs what was fingerprinted, and cannot reach what lies beside."""
    import shutil

    files.mirror(source, os.path.normpath(copy), shutil.copy2)


def copy_project_files(attempt: Attempt, scratch: str) -> None:
    for source, relative, digest in attempt.get("files", ()):
        copy_project_file(source, f"{scratch}/{relative}")
        if files.digest_path(source) != digest:
            raise FailAttempt("void", f'"{source}" changed as the job started')


def _copy_writable(source: str, copy: str) -> None:
    import shutil

    files.make_writable(shutil.copy2(source, copy))


def places_side_by_side(paths: Collection[str], groups: Collection[str]) -> dict[str, str]:
    """For each of `paths`, and each stem of a group among them, its place in one folder.

    Files that would get the same name go to a numbered folder each, and take along their group and
    the neighbours whose names begin alike, so that no file lies beside another's index.

    >>> list(places_side_by_side(["/t/a.bam", "/t/a.bai", "/n/a.bam", "/t/ref.fa"], []).values())
    ['.1/a.bam', '.1/a.bai', '.2/a.bam', 'ref.fa']
    """

    def family(path: str) -> tuple[str, str]:
        folder, _, name = path.rpartition("/")
        stems = (name[:end] for end in range(1, len(name)) if f"{folder}/{name[:end]}" in groups)
        return folder, next(stems, name).partition(".")[0]

    holders: dict[str, str] = {}
    apart = set()
    for path in paths:
        if (other := holders.setdefault(os.path.basename(path).casefold(), path)) != path:
            apart |= {family(path), family(other)}
    numbers: dict[tuple[str, str], int] = {}
    places = {}
    for path in (*paths, *groups):
        places[path] = os.path.basename(path)
        if (key := family(path)) in apart:
            places[path] = f".{numbers.setdefault(key, len(numbers) + 1)}/{places[path]}"
    return places


def side_by_side(attempt: Attempt, slot: str) -> Attempt:
    """Carry out the option `stage_in`. Returns the attempt with its inputs' new paths."""
    if "stage_in" not in attempt or "inputs" not in attempt:
        return attempt
    paths = {path: digest for path, _, digest in attempt["reads"] if digest != "special"}
    given = (path for value in attempt["inputs"].values() for path in items_of(value))
    # What is given and not read is the stem of a group.
    groups = dict.fromkeys(p for p in given if p and p not in paths and not p.startswith("/dev/"))
    places = places_side_by_side(paths, groups)
    places = {path: f"{slot}/{SIDE_BY_SIDE}/{place}" for path, place in places.items()}
    for path in paths:
        files.mirror(
            path, places[path], os.symlink if attempt["stage_in"] == "link" else _copy_writable
        )
    values = attempt["inputs"].items()
    return attempt | {"inputs": {n: mapped(v, lambda p: places.get(p, p)) for n, v in values}}


def now_for(attempt: Attempt, slot: str) -> float:
    """The time from which `check` counts. A directory needs it by its file system's own clock."""
    if not any(digest.startswith(files.DIRECTORY) for _, _, digest in attempt.get("reads", ())):
        return time.time()
    os.utime(slot)
    return os.stat(slot).st_mtime


def _was_touched(path: str, stamp: str, status: os.stat_result, since: float) -> bool:
    """Whether a modification time has moved since the attempt began."""
    if stat.S_ISDIR(status.st_mode):
        # A folder's time shows a file that came and went. A file's may be of the very first tick.
        has_changed = files.stamp_tree(path)[0] != stamp
        for each in (status, *(member for _, member in files.walk(path))):
            changed = min(each.st_mtime, each.st_ctime)
            if changed > since or (changed == since and has_changed and stat.S_ISREG(each.st_mode)):
                return True
        return False
    is_recent = status.st_ctime >= since - _CLOCK_SLACK
    return is_recent and stamp.split(":")[1:2] != [str(status.st_mtime_ns)]


def check(attempt: Attempt, since: float, may_block: bool) -> list[str]:
    """Raises `FailAttempt` if an input has changed since the attempt began. Returns warnings."""
    reads, touched = attempt.get("reads", ()), []
    if not may_block and len(reads) > _MOST_CHECKED_QUICKLY:
        raise WouldBlock
    for path, stamp, digest in reads:
        try:
            status = os.stat(path)
            if files.stamp_of(status) == stamp or digest == "special":
                continue
            if not may_block:
                raise WouldBlock
            is_same = False
            if stat.S_ISDIR(status.st_mode):
                now, latest = files.stamp_tree(path)
                is_same = now == stamp
                if is_same and max(latest / 1e9, status.st_ctime) < since:
                    continue
            if not is_same and files.digest_path(path) != digest:
                cause = "changed while it ran; a job must not write to its inputs"
                raise FailAttempt("void", f'its input "{path}" {cause}')
            if _was_touched(path, stamp, status, since):
                touched.append(f'its input "{path}" was written to or touched while it ran')
        except FileNotFoundError:
            message = (
                f'its input "{path}" was moved or deleted while it ran; '
                "if the job moved it, it is among the attempt's files"
            )
            raise FailAttempt("setup", message) from None
    # It may have held other bytes meanwhile. If that happens twice, it is most likely a `touch`.
    if touched and "after_void" not in attempt:
        raise FailAttempt("void", touched[0])
    return [
        f"{each}; it holds the same bytes as before, so the result is kept" for each in touched[:1]
    ]
