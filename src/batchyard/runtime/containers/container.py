"""Looks after one running container, and leaves nothing of it behind."""

from __future__ import annotations

import os
import select
import signal
import socket
import subprocess
import time
from contextlib import suppress

from ..base.errors import FailAttempt
from ..process.leftovers import Leftovers
from ..process.trees import Table, Tree
from ..python.interpreter import CHANNEL
from . import limits
from .entry import read_leftovers, read_status

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

    from ..setup.order import Order
    from .binds import Binds
    from .engines import Engine
    from .entry import Entrypoint

_INTERVAL = 0.25
_CLIENT_PATIENCE = 10.0
"""Seconds that an engine gets to notice that its container has ended."""


class Container:
    def __init__(self, order: Order, engine: Engine, image: str, box: str) -> None:
        self._order, self._engine, self._image, self._box = order, engine, image, box
        self._tree = Tree(f"BATCHYARD_ATTEMPT={order.attempt['key']}", set())
        self._failure: FailAttempt | None = None
        self._kill_at = float("inf")
        self._leftovers: Leftovers | None = None
        self._is_stopped = self._is_orphaned = False
        self.memory = 0
        """A limit for us to enforce."""

    def run(self, binds: Binds, entry: Entrypoint, output: IO[bytes] | None = None) -> int:
        """Returns the job's exit code. Its output goes to ours, unless to `output`."""
        order, engine = self._order, self._engine
        name = f"batchyard-{order.attempt['key']}-{os.urandom(3).hex()}"
        command = engine.command(order.attempt, self._image, name, self._box, binds, entry.command)
        removal = engine.removal(name)
        note = order.undo.note("run", *removal) if removal else None
        woken, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno())
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, lambda number, frame: None)
        order.tell(contained=True)
        self._stdin, theirs = socket.socketpair()
        with theirs:
            client = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                cwd=order.slot,
                process_group=0,
            )
        with woken, waker, self._stdin:
            self._attend(client, woken, entry.greeting)
            signal.set_wakeup_fd(-1)
        code = read_status(self._box)
        if note is not None and code is not None and client.returncode == code:
            order.undo.forget(note)
        if self._is_orphaned:
            order.undo.carry_out()
        if self._is_stopped or self._is_orphaned:
            os._exit(128 + signal.SIGTERM)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._failure:
            raise self._failure
        if code is None:
            # Docker's client can say 0 of a container that failed. Silence is never success.
            return client.returncode if client.returncode > 0 else 128 + signal.SIGKILL
        return code

    def _attend(self, client: subprocess.Popen[bytes], woken: socket.socket, unsent: bytes) -> None:
        self._stdin.setblocking(False)
        while client.poll() is None:
            listening = [woken.fileno(), *[CHANNEL] * (not self._is_orphaned)]
            writing = [self._stdin] if unsent and self._stdin.fileno() >= 0 else []
            wait = min(_INTERVAL, max(self._kill_at - time.monotonic(), 0.01))
            readable, writable, _ = select.select(listening, writing, [], wait)
            if writable:
                try:
                    unsent = unsent[self._stdin.send(unsent) :]
                except ConnectionError:
                    unsent = b""
            now = time.monotonic()
            if CHANNEL in readable:
                self._is_orphaned, self._kill_at = True, min(self._kill_at, now)
            if woken.fileno() in readable and signal.SIGTERM in woken.recv(256):
                if not self._is_stopped:
                    self._is_stopped, unsent = True, unsent + b"\n"
                    self._kill_at = min(self._kill_at, now + self._order.grace)
            if self._kill_at == float("inf") and not readable:
                self._inspect(now)
            if now >= self._kill_at:
                self._stdin.close()
            if now >= self._kill_at + _CLIENT_PATIENCE:
                with suppress(ProcessLookupError):
                    os.killpg(client.pid, signal.SIGKILL)

    def _inspect(self, now: float) -> None:
        if self.memory and limits.exceeds(self._tree.members(Table()), self.memory):
            self._failure, self._kill_at = over_memory(self.memory), now
        elif (code := read_status(self._box)) is not None:
            if code or os.path.exists(f"{self._box}/alone") or not self._awaits_leftovers():
                self._kill_at = now

    def _awaits_leftovers(self) -> bool:
        self._leftovers = self._leftovers or Leftovers(self._order.private)
        try:
            if not (warning := self._leftovers.decide(*read_leftovers(self._box))):
                return True
            self._order.tell(warning=warning)
        except FailAttempt as refusal:
            self._failure = refusal
        return False


def over_memory(memory: int) -> FailAttempt:
    if not memory:
        return FailAttempt("memory", "the kernel killed it for lack of memory")
    return FailAttempt(
        "memory", f"it was killed for using more than its {memory >> 20:,} MiB of memory"
    )
