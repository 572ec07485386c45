"""Lays out what a job reads before it starts, and checks afterwards that none of it has changed."""

from __future__ import annotations

import os
import stat
import time

from ..base import files
from ..base.errors import FailAttempt, WouldBlock
from ..base.walks import Walk, names_changed
from ..process.script import items_of, mapped
from ..protocol import SIDE_BY_SIDE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from ..protocol.records import Attempt
    from .execution import Execution

CHANGED = "changed while it ran; a job must not write to its inputs"
TOUCHED = "was written to or touched while it ran"
MOVED = "was moved or deleted while it ran; if the job moved it, it is among the attempt's files"
_MOST_CHECKED_QUICKLY = 200
_CLOCK_SLACK = 2_000_000_000
"""Nanoseconds by which a file's times may be behind this machine's clock."""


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
    read = {path for path, _, _ in attempt["reads"]}
    groups = dict.fromkeys(
        p for p in given if p and p not in read and not p.startswith("/dev/null/")
    )
    places = places_side_by_side(paths, groups)
    places = {path: f"{slot}/{SIDE_BY_SIDE}/{place}" for path, place in places.items()}
    for path in paths:
        files.mirror(
            path, places[path], os.symlink if attempt["stage_in"] == "link" else _copy_writable
        )
    values = attempt["inputs"].items()
    return attempt | {"inputs": {n: mapped(v, lambda p: places.get(p, p)) for n, v in values}}


def now_for(attempt: Attempt, slot: str) -> int:
    """The time from which `check` counts. A directory needs it by its file system's own clock."""
    if not any(digest.startswith(files.DIRECTORY) for _, _, digest in attempt.get("reads", ())):
        return time.time_ns()
    os.utime(slot)
    return os.stat(slot).st_mtime_ns


def _leaves_files(attempt: Attempt, slot: str, private: str) -> bool:
    """Whether the job has left anything beside its outputs, which a success would remove."""
    outputs = {relative for relative, _, _ in attempt.get("makes", ())}
    try:
        return bool(
            os.listdir(f"{slot}/scratch") or (private and set(os.listdir(private)) - outputs)
        )
    except OSError:
        return True


def check(execution: Execution, may_block: bool) -> list[str]:
    """Raises `FailAttempt` if an input has changed since the attempt began. Returns warnings."""
    attempt, since = execution.attempt, execution.inputs_ready
    reads, walked, touched = attempt.get("reads", ()), set(attempt.get("walked", ())), []
    if not may_block and (len(reads) > _MOST_CHECKED_QUICKLY or "late" in attempt):
        raise WouldBlock
    # What it leaves may be an input that it has moved. That must be known before it is removed.
    leaves_files = bool(walked) and _leaves_files(attempt, execution.slot, execution.private)
    for path, stamp, digest in reads:
        try:
            status = files.fresh_status(path) if digest.startswith(files.LATE) else os.stat(path)
            is_unhashed = path in execution.unhashed and files.is_late(digest)
            if (files.stamp_of(status) == stamp or digest == "special") and not is_unhashed:
                continue
            is_left_to_driver = path in walked and not is_unhashed
            if is_left_to_driver and not leaves_files:
                continue
            if not may_block:
                raise WouldBlock
            if is_left_to_driver and not names_changed(path, since):
                continue
            if is_unhashed or _was_touched(path, status, (stamp, digest), since):
                if files.is_late(digest):
                    raise FailAttempt("void", f'its input "{path}" {TOUCHED}')
                touched.append(f'its input "{path}" {TOUCHED}')
        except FileNotFoundError:
            raise FailAttempt("setup", f'its input "{path}" {MOVED}') from None
    # It may have held other bytes meanwhile. If that happens twice, it is most likely a `touch`.
    if touched and "after_void" not in attempt:
        raise FailAttempt("void", touched[0])
    return [
        f"{each}; it holds the same bytes as before, so the result is kept" for each in touched[:1]
    ]


def _was_touched(path: str, status: os.stat_result, seen: tuple[str, str], since: int) -> bool:
    """Whether a modification time has moved since then. Raises `FailAttempt` for other contents."""
    stamp, digest = seen
    walk = Walk(path) if stat.S_ISDIR(status.st_mode) else None
    if not (walk and walk.stamp == stamp):
        if files.is_late(digest):
            return True
        if files.digest_path(path) != digest:
            raise FailAttempt("void", f'its input "{path}" {CHANGED}')
    if walk:
        return walk.was_touched(stamp, since)
    is_recent = status.st_ctime_ns >= since - _CLOCK_SLACK
    return is_recent and stamp.split(":")[1:2] != [str(status.st_mtime_ns)]
