"""The worker's end of its fork servers: which there are, what they load, and who is forked."""

from __future__ import annotations

import contextlib
import errno
import marshal
import os
import select
import sys
import time
from _signal import SIGKILL  # type: ignore[import-not-found]
from _socket import AF_UNIX, MSG_DONTWAIT, SCM_RIGHTS, SOCK_SEQPACKET, SOL_SOCKET, socketpair
from functools import partial
from resource import struct_rusage

from ..process import script
from ..process.child import Child, spawn
from .interpreter import CHANNEL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..base.loop import Loop
    from ..protocol.records import Attempt

    _OnExit = Callable[[int, int | None, struct_rusage], None]
    """Takes a fork's id, its wait status (None if its server died first) and its usage."""

KEY_ROOM = 64
"""The length of a server's own BATCHYARD_ATTEMPT, which a fork overwrites."""
LARGEST_MESSAGE = 128 << 10
_MOST_SERVERS, _MOST_KINDS = 8, 64
_IDLE_AFTER = 30.0
"""Seconds without a fork after which a server may give way. Sooner, many kinds would take turns."""
_PATIENCE = 20.0
"""Seconds to wait for a server, after which jobs do without it."""


def _kind(attempt: Attempt) -> tuple[object, ...]:
    """Equal for attempts that can share a server."""
    devices, env = attempt.get("devices", ()), attempt.get("env", {})
    return (attempt["call"]["python"], attempt["cpu"], attempt.get("ranks"), *devices, *env.items())


class Server:
    def __init__(
        self, loop: Loop, attempt: Attempt, environment: dict[bytes, bytes], on_exit: _OnExit
    ) -> None:
        self.forks: set[int] = set()
        self.unsafe = ""
        """The package that has made it unfit to fork."""
        self.is_open = True
        self.busy_since: float | None = time.monotonic()
        self.used = time.monotonic()
        self.loaded: set[str] = set()
        self._loop, self._on_exit = loop, on_exit
        command = script.python_command(attempt, "", "fork_server")
        environment = environment | {b"BATCHYARD_ATTEMPT": b"-" * KEY_ROOM}
        environment.pop(b"BATCHYARD_MEMORY_MIB", None)
        self._socket, theirs = socketpair(AF_UNIX, SOCK_SEQPACKET)
        try:
            self.child = Child(
                loop, partial(spawn, command, environment, "/"), {CHANNEL: theirs.fileno()}
            )
        except BaseException:
            self._socket.close()
            raise
        finally:
            theirs.close()
        loop.watch(self._socket.fileno(), self._listen)

    def load(self, path: list[str], modules: list[str]) -> None:
        while len(message := marshal.dumps(("load", path, modules))) > LARGEST_MESSAGE:
            modules = modules[: len(modules) // 2]
        self.loaded.update(modules)
        self.busy_since = time.monotonic()
        with contextlib.suppress(ConnectionError):
            self._socket.send(message)

    def fork(self, key: str, descriptors: dict[int, int]) -> int:
        """Start an interpreter that has our `descriptors` under their keys, and return its id."""
        rights = b"".join([each.to_bytes(4, sys.byteorder) for each in descriptors.values()])
        message = marshal.dumps(("fork", key, list(descriptors)))
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        with contextlib.suppress(ConnectionError):
            self._socket.sendmsg([message], [(SOL_SOCKET, SCM_RIGHTS, rights)])
            while poll.poll(1000 * _PATIENCE) and (data := self._socket.recv(4096)):
                kind, *fields = marshal.loads(data)
                if kind == "forked":
                    self.forks.add(fields[0])
                    self.used = time.monotonic()
                    return int(fields[0])
                if kind == "refused":
                    raise OSError(fields[0], os.strerror(fields[0]))
                self._loop.post(partial(self._hear, kind, *fields))
        self.close()
        raise ChildProcessError(errno.ECHILD, "its fork server has ended")

    def _listen(self) -> None:
        try:
            data = self._socket.recv(4096, MSG_DONTWAIT)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if data:
            self._hear(*marshal.loads(data))
        else:
            self.close()

    def _hear(self, kind: str, *fields: Any) -> None:
        if kind == "exited":
            self.forks.discard(fields[0])
            self._on_exit(fields[0], fields[1], struct_rusage(fields[2]))
        else:
            self.busy_since = None
            self.unsafe = fields[0] if kind == "unsafe" else ""

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.forget(self._socket.detach())
            if not self.child.exited:
                os.kill(self.child.pid, SIGKILL)
            self.child.close()
            self._loop.post(self._abandon_forks)

    def _abandon_forks(self) -> None:
        while self.forks:
            self._on_exit(self.forks.pop(), None, struct_rusage((0,) * 16))


class _Kind:
    """The isolated calls that have one `env`, `cpu` and set of GPUs."""

    def __init__(self) -> None:
        self.server: Server | None = None
        self.has_failed = False
        self.path: list[str] = []
        self.modules: dict[str, None] = {}
        """What their calls have imported that is safe to fork, in order."""
        self.has_news = False


class ForkServers:
    """Only on Linux: the system libraries of macOS cannot be used after a fork."""

    def __init__(self, loop: Loop, on_exit: _OnExit) -> None:
        self.processes: dict[int, Server] = {}
        """The servers that have not been waited for."""
        self._loop, self._on_exit = loop, on_exit
        self._kinds: dict[tuple[object, ...], _Kind] = {}
        self._unsafe: set[str] = set()
        self._unforkable: set[str] = set()

    def _kind_of(self, attempt: Attempt) -> _Kind | None:
        """None for a call that is not forked, as the first of each kind: it may be the only one."""
        if attempt["call"]["function"] in self._unforkable or "setup" in attempt:
            return None
        return self._kinds.get(_kind(attempt))

    def prepare(self, attempt: Attempt, environment: dict[bytes, bytes]) -> bool:
        """Have a server start, or load what it lacks. Returns whether the call need not wait."""
        if not (kind := self._kind_of(attempt)) or kind.has_failed:
            return True
        server = kind.server
        if server and server.unsafe:
            self._unsafe.add(server.unsafe)
            server = None
        elif server and not server.is_open:
            # One that died as it imported would do so again.
            kind.has_failed, server = server.busy_since is not None, None
        if not server:
            kind.server, kind.has_news = None, True
            try:
                if kind.has_failed or not self._make_room():
                    return True
                server = kind.server = Server(self._loop, attempt, environment, self._on_exit)
            except OSError:
                return True
            self.processes[server.child.pid] = server
        if server.busy_since is None and kind.has_news:
            kind.has_news = False
            wanted = (name for name in kind.modules if name not in server.loaded)
            if modules := [name for name in wanted if name.split(".")[0] not in self._unsafe]:
                server.load(kind.path, modules)
        return server.busy_since is None or time.monotonic() > server.busy_since + _PATIENCE

    def _make_room(self) -> bool:
        servers = [server for server in self.processes.values() if server.is_open]
        for server in servers:
            is_spare = (
                len(servers) >= _MOST_SERVERS and time.monotonic() > server.used + _IDLE_AFTER
            )
            if not server.forks and (server.unsafe or is_spare):
                server.busy_since = None
                server.close()
                return True
        return len(servers) < _MOST_SERVERS

    def server_for(self, attempt: Attempt) -> Server | None:
        """The one that can fork the call's process now, if any."""
        if not (kind := self._kind_of(attempt)):
            if sys.platform == "linux" and "setup" not in attempt:
                if len(self._kinds) > _MOST_KINDS:  # Each job may have an `env` of its own.
                    served = self._kinds.items()
                    self._kinds = {k: v for k, v in served if v.server and v.server.is_open}
                self._kinds.setdefault(_kind(attempt), _Kind())
            return None
        server = kind.server
        is_ready = server and server.is_open and server.busy_since is None and not server.unsafe
        return server if is_ready else None

    def learn(self, attempt: Attempt, path: list[str], modules: list[str]) -> None:
        """A call has imported `modules` from `path`, so later ones may too."""
        if (kind := self._kind_of(attempt)) and not kind.modules.keys() >= set(modules):
            kind.path, kind.has_news = path, True
            kind.modules |= dict.fromkeys(modules)

    def rule_out(self, attempt: Attempt) -> None:
        """Give new interpreters to all calls of its function."""
        self._unforkable.add(attempt["call"]["function"])

    def close(self) -> None:
        for pid, server in self.processes.items():
            server.close()
            os.waitpid(pid, 0)
