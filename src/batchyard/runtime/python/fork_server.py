"""A process that has imported what jobs need, and forks an interpreter for each. It runs no job.

Messages are marshalled tuples, one to a packet:

    ("load", sys.path, modules)     answered by ("ready",), or by ("unsafe", package)
    ("fork", key, numbers)          with a descriptor for each number; answered by ("forked", pid)
                                    or ("refused", errno), and later ("exited", pid, status, usage)
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import contextlib
import ctypes
import gc
import marshal
import os
import select
import socket
import sys
from importlib import import_module

from ..pickles.untracked import is_user_file
from . import interpreter, packages
from .call_batch import frame
from .forks import KEY_ROOM, LARGEST_MESSAGE
from .interpreter import CHANNEL
from .preloading import Preloaded, Unsafe

_ALWAYS_NEEDED = (
    "batchyard.runtime.pickles.loading",
    f"{__package__}.process_pools",
    "pathlib",
    "faulthandler",
)


class _Server:
    def __init__(self) -> None:
        self.modules: set[str] = set()
        """The names of those that it has, or was asked to import."""
        self.descriptors = 0
        """How many a fork has open as it begins: ours, less the two ends of the waker."""
        self._pid = os.getpid()
        self._socket = socket.socket(fileno=CHANNEL)
        self._children: set[int] = set()
        self._preloaded = Preloaded(self._give_up)
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        self._key_address = getenv(b"BATCHYARD_ATTEMPT")
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        # In a handler, so that a job's end is reported also during a long import.
        _signal.signal(_signal.SIGCHLD, self._reap)
        _signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)

    def _send(self, *message: object) -> None:
        self._socket.send(marshal.dumps(message))  # type: ignore[arg-type]

    def _reap(self, *signal: object) -> None:
        for pid in list(self._children):
            # This may be called again while it runs.
            with contextlib.suppress(ChildProcessError):
                ended, status, usage = os.wait4(pid, os.WNOHANG)
                if ended:
                    self._children.discard(pid)
                    self._send("exited", pid, status, tuple(usage))

    def _give_up(self, cause: str) -> None:
        """End a job to which a preloaded package would be wrong. Its next attempt is not forked."""
        if os.getpid() == self._pid:
            raise RuntimeError(cause)
        os.write(CHANNEL, frame({"unforkable": f"{cause}, so it needs a new interpreter"}))
        os._exit(1)

    def serve(self) -> None:
        """Returns only in a fork."""
        self._load(sys.path, [])
        while True:
            readable = select.select([CHANNEL, self._woken], [], [])[0]
            if self._woken in readable:
                os.read(self._woken, 4096)
            if CHANNEL in readable:
                data, descriptors, _, _ = socket.recv_fds(self._socket, LARGEST_MESSAGE, 16)
                if not data:
                    os._exit(0)
                kind, *fields = marshal.loads(data)
                if kind == "load":
                    self._load(*fields)
                elif self._fork(fields[0], dict(zip(fields[1], descriptors, strict=True))):
                    return

    def _load(self, path: list[str], modules: list[str]) -> None:
        own_path, sys.path[:] = list(sys.path), path
        try:
            self._preloaded.load(modules)
        except Unsafe as unsafe:
            # It stays for the forks that are running, and is not asked for another.
            self._send("unsafe", *unsafe.args)
            return
        finally:
            sys.path[:] = own_path
        hidden = self._preloaded.modules()
        self.modules.update(sys.modules, hidden, modules)
        # So that each fork finds these answers in their caches.
        packages.versions(hidden)
        packages.imported(len(sys.modules))
        for file in self._preloaded.files():
            is_user_file(file)
        sys.stdout.flush()
        gc.freeze()  # A collection in a fork would copy every page.
        self.descriptors = len(os.listdir("/proc/self/fd")) - 2
        self._send("ready")

    def _fork(self, key: str, descriptors: dict[int, int]) -> bool:
        """Returns whether this is the new process."""
        try:
            pid = os.fork()
        except OSError as error:
            self._send("refused", error.errno)
        else:
            if not pid:
                self._become_job(key, descriptors)
                return True
            # On both sides, so that the group is there whichever goes on first.
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            self._send("forked", pid)
            self._children.add(pid)
            self._reap()
        for descriptor in descriptors.values():
            os.close(descriptor)
        return False

    def _become_job(self, key: str, descriptors: dict[int, int]) -> None:
        os.setpgid(0, 0)
        _signal.set_wakeup_fd(-1)
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        self._socket.detach()
        self._preloaded.reseed()
        for number, descriptor in descriptors.items():
            os.dup2(descriptor, number)
        for descriptor in (*descriptors.values(), self._woken, self._waker):
            os.close(descriptor)
        # A job's processes are found by the environment that they started with, which is here.
        marker = key.encode()[:KEY_ROOM].ljust(KEY_ROOM, b"\0")
        ctypes.memmove(self._key_address, marker, KEY_ROOM)


def _leave(descriptors: int) -> None:
    """End as Python does, but without taking every module apart unless a file is still open."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    if len(os.listdir("/proc/self/fd")) <= descriptors:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(0)


def main() -> None:
    for name in _ALWAYS_NEEDED:
        import_module(name)
    interpreter.settle_in()
    server = _Server()
    server.serve()
    interpreter.serve(server.modules)
    _leave(server.descriptors)
