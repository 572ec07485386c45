"""Finds and ends whole process trees, without mistaking a reused process id for one of ours.

A tree is a process group, every process whose environment has a marker, and their descendants.
"""

from __future__ import annotations

import os
import sys
import time
from _signal import SIGCONT, SIGKILL, SIGTERM  # type: ignore[import-not-found]

_HAS_PROC = sys.platform == "linux"
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_LARGEST_ENVIRONMENT = 6 << 20
_NAPS_FOR_AN_EXEC = 500


def ticks() -> int:
    """Now, on the clock of `Table.began`."""
    if sys.platform == "linux":
        return int(time.clock_gettime(time.CLOCK_BOOTTIME) * _TICKS_PER_SECOND)
    return int(time.time())


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _environment(pid: int) -> bytes:
    """A process shows none in the middle of an exec, so that is waited out."""
    for _ in range(_NAPS_FOR_AN_EXEC):
        try:
            with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                # In one read, as an exec between two would cut it short.
                if text := file.read(_LARGEST_ENVIRONMENT):
                    return text
        except OSError:
            break
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        if len(fields) < 49:
            break
        # An exec sets the address of the code last. A kernel thread or a zombie has no memory.
        memory, code, start, end = (int(fields[at]) for at in (20, 23, 47, 48))
        if not memory or (code and start == end):
            break
        time.sleep(0.001)
    return b""


class Table:
    """The live processes at one moment."""

    def __init__(self) -> None:
        self.began: dict[int, int] = {}
        self.group: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}
        self._environments: dict[int, bytes] = {}
        if _HAS_PROC:
            self._read_proc()
        else:
            self._read_ps()

    def _add(self, pid: int, state: bytes, parent: bytes, group: bytes, began: int) -> None:
        if not state.startswith((b"Z", b"X")):
            self.began[pid], self.group[pid] = began, int(group)
            self._children.setdefault(int(parent), []).append(pid)

    def _read_proc(self) -> None:
        for name in os.listdir("/proc"):
            if name.isdigit() and (fields := _read(f"/proc/{name}/stat").rpartition(b")")[2]):
                state, parent, group, *rest = fields.split()
                self._add(int(name), state, parent, group, int(rest[16]))

    def _read_ps(self) -> None:
        import subprocess

        command = ["/bin/ps", "axeww", "-o", "pid=,stat=,ppid=,pgid=,lstart=,command="]
        listing = subprocess.run(command, capture_output=True, env={"LC_ALL": "C", "TZ": "UTC"})
        import calendar

        for line in listing.stdout.splitlines():
            words = line.split()
            if len(words) > 9 and words[0].isdigit():
                began = calendar.timegm(time.strptime(b" ".join(words[4:9]).decode()))
                self._add(int(words[0]), words[1], words[2], words[3], began)
                self._environments[int(words[0])] = b"\0".join([*words[9:], b""])

    def marked(self, marker: str, since: int = 0) -> set[int]:
        """The processes, begun no earlier than `since`, whose environment has `NAME=value`."""
        entry = marker.encode() + b"\0"
        found = set()
        for pid, began in self.began.items():
            if began >= since:
                if pid not in self._environments:
                    self._environments[pid] = _environment(pid)
                if entry in self._environments[pid]:
                    found.add(pid)
        return found

    def with_descendants(self, pids: set[int]) -> set[int]:
        found, stack = set(pids), list(pids)
        while stack:
            fresh = [pid for pid in self._children.get(stack.pop(), ()) if pid not in found]
            found.update(fresh)
            stack += fresh
        return found


def own_start() -> float:
    """When this process began, on the wall clock."""
    age = ticks() - Table().began.get(os.getpid(), 0)
    return time.time() - age / (_TICKS_PER_SECOND if sys.platform == "linux" else 1)


class Tree:
    """Processes that end together. It remembers those seen, as they may lose their parent."""

    def __init__(self, marker: str, groups: set[int], since: int = 0) -> None:
        self._marker, self._groups, self._since = marker, groups, since
        self._seen: dict[int, int] = {}
        self._kill_at: float | None = None

    @property
    def is_ending(self) -> bool:
        return self._kill_at is not None

    def members(self, table: Table) -> set[int]:
        # A group's id is safe only while the group has members.
        self._groups &= set(table.group.values())
        pids = table.marked(self._marker, self._since)
        pids.update(pid for pid, group in table.group.items() if group in self._groups)
        pids.update(pid for pid, began in self._seen.items() if table.began.get(pid) == began)
        pids = table.with_descendants(pids) - {os.getpid()}
        self._seen = {pid: table.began[pid] for pid in pids}
        return pids

    def end(self, table: Table, grace: float) -> bool:
        """TERM at first, and KILL once `grace` seconds are over. Call it until it returns True."""
        pids, now = self.members(table), time.monotonic()
        if self._kill_at is None:
            self._kill_at = now + grace
            pids = _signalled(_signalled(pids, SIGTERM), SIGCONT)
        if now >= self._kill_at or not grace:
            pids = _signalled(pids, SIGKILL)
        return not pids


def _signalled(pids: set[int], signal: int) -> set[int]:
    """Those of `pids` that we may signal. Another user's process cannot be waited out."""
    ours = set()
    # Parents first, mostly, so that a shell does not go on to its next command.
    for pid in sorted(pids):
        try:
            os.kill(pid, signal)
        except PermissionError:
            continue
        except ProcessLookupError:
            pass
        ours.add(pid)
    return ours


def name_of(pid: int) -> str:
    """The name of its program. Only Linux can tell."""
    return _read(f"/proc/{pid}/comm").decode(errors="replace").strip()


def has_open(pid: int, folder: str) -> bool:
    """Whether the process has a file below `folder` open. Only Linux can tell."""
    prefix = os.path.realpath(folder) + "/"
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    for descriptor in descriptors:
        try:
            if os.readlink(f"/proc/{pid}/fd/{descriptor}").startswith(prefix):
                return True
        except OSError:
            continue
    return False


class MemoryKills:
    """Tells the kernel's out-of-memory kills from other SIGKILLs, by its count of them."""

    def __init__(self) -> None:
        self._explained = self._earlier = self._count()

    @staticmethod
    def _count() -> int:
        return int(_read("/proc/vmstat").partition(b"\noom_kill ")[2].partition(b"\n")[0] or 0)

    def age(self) -> None:
        """Called every few seconds, so that somebody else's old kill is not taken for ours."""
        self._explained, self._earlier = max(self._explained, self._earlier), self._count()

    def claim(self) -> bool:
        if self._count() <= self._explained:
            return False
        self._explained += 1
        return True
