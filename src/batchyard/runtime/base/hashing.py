"""Hashes large files and directories: side by side, and once for all processes that share a folder."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import time
from hashlib import sha256

from . import files, shared_folder
from .errors import Unvouched
from .walks import Walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Mapping
    from typing import TypeVar

    _V = TypeVar("_V")

_MOST_THREADS = 8
_HEARTBEAT = 2.0
_SILENCE = 90.0
"""Seconds after which a claim with no heartbeat is taken over. NFS may hide one for 60."""


def on_all_cores(work: Callable[[str], _V], paths: Collection[str]) -> dict[str, _V]:
    """The value of `work` for each path."""
    from .threads import in_parallel

    at_once = min(_MOST_THREADS, max(os.cpu_count() or 0, 2))
    return dict(zip(paths, in_parallel(work, paths, at_once), strict=True))


def digest_paths(paths: Iterable[str]) -> dict[str, tuple[str, int]]:
    """The digests and sizes of files and directories. Large files go side by side, members too."""
    large: dict[str, os.stat_result] = {}
    parts: dict[str, list[tuple[str, str]]] = {}
    sizes: dict[str, int] = {}

    def part(top: str, path: str, status: os.stat_result) -> str:
        """As `files.digest_parts` takes it, or "" if it is left for later."""
        if stat.S_ISDIR(status.st_mode):
            return "/"
        sizes[top] += status.st_size
        if status.st_size <= files.SMALL:
            return files.digest_file(path, status)
        large[path] = status
        return ""

    own = {}
    for top in paths:
        sizes[top] = 0
        own[top] = part(top, top, os.stat(top))
        if own[top] == "/":
            parts[top] = [(name, part(top, f"{top}/{name}", s)) for name, s in files.walk(top)]
    later = on_all_cores(lambda path: files.digest_file(path, large[path]), large) if large else {}
    for top, members in parts.items():
        own[top] = files.digest_parts((n, known or later[f"{top}/{n}"]) for n, known in members)
    return {top: (known or later[top], sizes[top]) for top, known in own.items()}


def _is_dead(holder: str) -> bool:
    host, _, pid = holder.rpartition(" ")
    try:
        if host == os.uname().nodename:
            os.kill(int(pid), 0)
    except (OSError, ValueError) as error:
        return isinstance(error, ProcessLookupError)
    return False


class Hasher:
    """Gives the digest that belongs to a stamp, or raises `Unvouched`.

    In `folder`, each path and stamp has an entry with the files `claim`, `digest` and, for a
    directory, `members`. They only save work: if they cannot be written, each process reads.
    """

    def __init__(self, folder: str) -> None:
        self.found: dict[str, tuple[str, str]] = {}
        """By path: the stamp and digest of all that it has given, and of large members."""
        self._folder = folder
        self._claims: set[str] = set()
        self._is_stopped = False

    def stop(self) -> None:
        """Leave what is unfinished to others."""
        self._is_stopped = True
        for claim in self._claims.copy():
            self._release(claim)

    def _entry(self, path: str, stamp: str) -> str:
        return f"{self._folder}/{sha256(os.fsencode(f'{path} {stamp}')).hexdigest()[:32]}"

    def offer_members(self, path: str, stamp: str, known: Mapping[str, tuple[str, str]]) -> None:
        """Spare whoever hashes a directory those members whose stamps and digests are known."""
        with contextlib.suppress(OSError):
            if self._folder and known:
                files.write_whole(f"{self._entry(path, stamp)}/members", json.dumps(known).encode())

    def file(self, path: str, stamp: str) -> str:
        def check() -> os.stat_result:
            if files.stamp_of(status := files.fresh_status(path)) != stamp:
                raise Unvouched(f'"{path}" has changed')
            return status

        def read() -> str:
            files.await_tick((status := check()).st_ctime_ns)
            digest = files.digest_file(path, status, self._pulse(check))
            check()
            return digest

        return self._once(path, stamp, read)

    def directory(
        self, path: str, stamp: str, known: Mapping[str, tuple[str, str]] | None = None
    ) -> str:
        def check() -> Walk:
            if (walk := Walk(path)).stamp != stamp:
                raise Unvouched(f'"{path}" has changed')
            return walk

        def read() -> str:
            walk, pulse, members = check(), self._pulse(lambda: None), dict(known or {})
            files.await_tick(walk.changed)
            with contextlib.suppress(OSError, ValueError):
                if self._folder:
                    members |= json.loads(_read(f"{self._entry(path, stamp)}/members"))

            def large(member: str) -> str:
                its_stamp, digest = members.get(member, ("", ""))
                if its_stamp == walk.large[member]:
                    return digest
                return self.file(member, walk.large[member])

            def any_member(member: str, status: os.stat_result) -> str:
                pulse()
                return digests.get(member) or files.digest_file(member, status)

            digests = on_all_cores(large, walk.large)
            digest = files.digest_tree(path, any_member)
            check()
            return digest

        return self._once(path, stamp, read)

    def _pulse(self, check: Callable[[], object]) -> Callable[[], None]:
        """To be called often during a read. It keeps the claims alive, and ends a useless read."""
        due = time.monotonic() + _HEARTBEAT

        def pulse() -> None:
            nonlocal due
            if self._is_stopped:
                raise Unvouched("the hashing was stopped")
            if time.monotonic() > due:
                due = time.monotonic() + _HEARTBEAT
                check()
                for claim in self._claims.copy():
                    with contextlib.suppress(OSError):
                        os.utime(claim)

        return pulse

    def _once(self, path: str, stamp: str, read: Callable[[], str]) -> str:
        entry = self._entry(path, stamp)
        if not (digest := self._await_or_claim(entry) if self._folder else ""):
            try:
                digest = read()
                with contextlib.suppress(OSError):
                    if self._folder:
                        files.write_whole(f"{entry}/digest", digest.encode(), make_folder=False)
            finally:
                self._release(f"{entry}/claim")
        self.found[path] = (stamp, digest)
        return digest

    def _await_or_claim(self, entry: str) -> str:
        """The digest that another has computed, or "" if it is for this one to read."""
        claim, me = f"{entry}/claim", f"{os.uname().nodename} {os.getpid()}"
        pulse, pause, heard = self._pulse(lambda: None), 0.005, (0, 0.0)
        while True:
            pulse()
            try:
                os.makedirs(entry, exist_ok=True)
                # Listing a folder makes NFS forget that it lacked a name.
                names = os.listdir(entry)
                if "digest" in names:
                    return _read(f"{entry}/digest")
                if "claim" not in names and shared_folder.claim(claim, me.encode()):
                    self._claims.add(claim)
                    if "digest" not in os.listdir(entry):
                        return ""
                    self._release(claim)
                    continue
                if (beat := files.fresh_status(claim).st_mtime_ns) != heard[0]:
                    heard = (beat, time.monotonic())
                if _is_dead(_read(claim)) or time.monotonic() > heard[1] + _SILENCE:
                    os.unlink(claim)
            except FileNotFoundError:
                if not os.path.isdir(entry):
                    return ""
            except OSError:
                return ""
            time.sleep(pause := min(1.2 * pause, 0.5))

    def _release(self, claim: str) -> None:
        with contextlib.suppress(KeyError, OSError):
            self._claims.remove(claim)
            os.unlink(claim)


def _read(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read()
