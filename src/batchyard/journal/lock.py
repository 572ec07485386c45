"""Says that a process is alive and owns something. No lock outlives its owner.

On one machine, and where locks span machines, a file lock decides. Elsewhere the owner holds a
lease by touching the file, and stops when it finds that another has taken over.
"""

import contextlib
import errno
import fcntl
import os
import sys
import threading
import time
from functools import cache

import msgspec
from msgspec import Struct

from batchyard.core.errors import BatchBusy, BatchyardError

from .filesystem import Sharing, sharing_of

LEASE = 30.0
"""Seconds of silence after which an owner on another machine counts as dead."""
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)


@cache
def boot_id() -> str:
    """Names this run of this kernel."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
        return os.uname().nodename
    import subprocess

    command = ["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def _process_space() -> str:
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


class Owner(Struct, frozen=True):
    host: str
    boot: str
    space: str
    pid: int
    token: str
    locked: bool
    """Whether it got a file lock at all."""
    spans: bool
    """Whether every machine that can reach the file sees that lock."""
    inode: int = 0
    """Of the file. A copy of it has no owner."""

    @property
    def shares_our_process_ids(self) -> bool:
        return self.boot == boot_id() and self.space == _process_space()

    def is_shown_by_lock(self, sharing: Sharing) -> bool:
        if not self.locked:
            return False
        if self.boot == boot_id() or self.host == os.uname().nodename:
            return True
        return self.spans and sharing is not Sharing.LOCKS_DO_NOT_SPAN


def read_owner(path: str) -> Owner | None:
    """Who last took the lock and has not given it back, alive or not."""
    try:
        with open(path, "rb") as file:
            owner = msgspec.json.decode(file.read(), type=Owner)
            return owner if owner.inode in (0, os.fstat(file.fileno()).st_ino) else None
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _try_lock(descriptor: int, kind: int) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return None
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise
        return False
    return True


def _touched(path: str) -> float:
    # Opening the file makes an NFS client ask the server.
    with open(path, "rb") as file:
        return os.fstat(file.fileno()).st_mtime


def live_owner(path: str) -> Owner | None:
    try:
        with open(path, "rb") as file:
            is_free = _try_lock(file.fileno(), fcntl.LOCK_SH)
        owner = read_owner(path)
        if owner is None or is_free is False:
            return owner
        if is_free and owner.is_shown_by_lock(sharing_of(path)):
            return None
        return owner if time.time() - _touched(path) < LEASE else None
    except FileNotFoundError:
        return None


class Lock:
    """Taking it raises `BatchBusy` while a live process has it. `what` begins that message."""

    def __init__(self, path: str, what: str, token: str, may_be_unnamed: bool = False) -> None:
        self._may_be_unnamed, self._is_unnamed = may_be_unnamed, False
        self.sharing = sharing_of(os.path.dirname(path))
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._path, self._what = path, what
        self._renewed = time.time()
        self._released = threading.Event()
        try:
            self._owner = self._take(token)
        except BaseException:
            os.close(self.descriptor)
            raise
        _held.add(self)
        if not (self._owner.spans and self._owner.locked):
            threading.Thread(target=self._keep_renewing, daemon=True).start()

    def _busy(self) -> BatchBusy:
        owner = read_owner(self._path)
        who = f"process {owner.pid} on {owner.host}" if owner else "another process"
        return BatchBusy(
            f"{self._what} is already being run by {who}; "
            "wait for it, or stop it with `batchyard cancel`"
        )

    def _take(self, token: str) -> Owner:
        # Somebody who only looks holds the lock for an instant.
        for _ in range(25):
            if (locked := _try_lock(self.descriptor, fcntl.LOCK_EX)) is not False:
                break
            time.sleep(0.01)
        else:
            raise self._busy()
        earlier = read_owner(self._path)
        if earlier and not (locked and earlier.is_shown_by_lock(self.sharing)):
            self._wait_out_lease()
        spans = self.sharing is not Sharing.LOCKS_DO_NOT_SPAN
        where = (os.uname().nodename, boot_id(), _process_space(), os.getpid())
        # Not every shared file system gives a file the same number on each machine.
        inode = os.fstat(self.descriptor).st_ino if spans else 0
        owner = Owner(*where, token, bool(locked), spans, inode)
        if spans and locked:
            # The file lock alone keeps others out, so that `clean` can work on a full disk.
            self._is_unnamed = not self._try_write(owner)
        else:
            self._write_alone(owner, earlier)
        return owner

    def _try_write(self, owner: Owner) -> bool:
        try:
            self._write(owner)
        except OSError as error:
            if not (self._may_be_unnamed and error.errno in (errno.ENOSPC, errno.EDQUOT)):
                raise
            return False
        return True

    def _write(self, owner: Owner) -> None:
        text = msgspec.json.encode(owner)
        os.pwrite(self.descriptor, text, 0)
        os.ftruncate(self.descriptor, len(text))

    def _write_alone(self, owner: Owner, earlier: Owner | None) -> None:
        """Of two machines that find the lease free at once, only one can create the gate."""
        gate = f"{self._path}.gate"
        with contextlib.suppress(FileNotFoundError):
            if time.time() - _touched(gate) > LEASE:
                os.unlink(gate)
        try:
            os.close(os.open(gate, os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            raise self._busy() from None
        try:
            if read_owner(self._path) != earlier:
                raise self._busy()
            self._write(owner)
            os.fsync(self.descriptor)
        finally:
            os.unlink(gate)

    def _wait_out_lease(self) -> None:
        """Watch for a heartbeat, as the other machine's clock may differ from ours."""
        touched = _touched(self._path)
        if time.time() - touched > 10 * LEASE:
            return
        deadline = time.monotonic() + LEASE
        while time.monotonic() < deadline:
            time.sleep(LEASE / 60)
            if read_owner(self._path) is None:
                return
            if _touched(self._path) != touched:
                raise self._busy()

    def _renew(self) -> bool:
        if read_owner(self._path) != self._owner:
            return False
        os.utime(self._path)
        self._renewed = time.time()
        return True

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE / 10):
            with contextlib.suppress(OSError):
                self._renew()

    def check(self) -> None:
        """Call before a write. An owner that was stopped for long may have been replaced."""
        if self._is_unnamed:
            return
        if time.time() - self._renewed > LEASE / 3 and not self._renew():
            raise BatchyardError(f"{self._what} was taken over by another driver; this one stops")

    def leave_to_child(self) -> None:
        """Stop being the owner, where a child has inherited `descriptor` and goes on with it."""
        if self in _held:
            _held.discard(self)
            self._released.set()
            os.close(self.descriptor)

    def release(self) -> None:
        with contextlib.suppress(OSError):
            if self in _held and read_owner(self._path) == self._owner:
                os.ftruncate(self.descriptor, 0)
        self.leave_to_child()


_held: set[Lock] = set()


def _drop_in_child() -> None:
    # A fork of the user's program would keep the lock alive after the driver has died.
    while _held:
        os.close(_held.pop().descriptor)


os.register_at_fork(after_in_child=_drop_in_child)
