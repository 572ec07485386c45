"""One process in a group of its own, whose output is copied to log files as it comes.

Output goes through pipes, so a quiet job makes no file and `> /dev/stderr` truncates none.
"""

from __future__ import annotations

import os
from _signal import SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGXFSZ  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..base.loop import Loop

LIFELINE = 97
"""Every descendant inherits this end of a pipe, so the other end tells when all are gone."""
_DEFAULT_SIGNALS = (SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGXFSZ)
_HEAD, _TAIL = 1024, 4096
CUT = "\n[...]\n"
"""In the excerpt of a long stderr, between its start and its end."""


def reserve_descriptors(*numbers: int) -> None:
    """Keep the pipes of children off the numbers that a child is given."""
    for number in (LIFELINE, *numbers):
        os.dup2(0, number, inheritable=False)


class Logs:
    """An attempt's stdout and stderr files, each made when it gets its first byte."""

    def __init__(self, folder: str) -> None:
        self._head = self._tail = b""
        self._size = 0
        self.used = False
        self._folder = folder
        self._files: dict[str, int] = {}

    def write(self, stream: str, data: bytes) -> None:
        self.used = True
        if stream == "stderr":
            self._head += data[: _HEAD - len(self._head)]
            self._tail = (self._tail + data[-_TAIL:])[-_TAIL:]
            self._size += len(data)
        try:
            if stream not in self._files:
                os.makedirs(self._folder, exist_ok=True)
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                self._files[stream] = os.open(f"{self._folder}/{stream}", flags, 0o666)
            while data:
                data = data[os.write(self._files[stream], data) :]
        except OSError:
            # A full disk costs the log, not the job, and the excerpt still explains a failure.
            return

    def excerpt(self) -> str:
        """The start and the end of stderr."""
        before = self._size - len(self._tail)
        text = self._head[:before] + CUT.encode() * (before > len(self._head)) + self._tail
        return text.decode(errors="replace")

    def close(self) -> None:
        self.close_files()

    def close_files(self) -> None:
        """A later `write` opens them again."""
        while self._files:
            os.close(self._files.popitem()[1])


def spawn(
    command: list[str], environment: dict[bytes, bytes], cwd: str, descriptors: dict[int, int]
) -> int:
    """Start a program that has our `descriptors` under their keys, and return its id."""
    # posix_spawn cannot change folder. Nothing else here uses a relative path.
    os.chdir(cwd)
    return os.posix_spawn(
        command[0],
        command,
        environment,
        file_actions=[(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in descriptors.items()],
        setpgroup=0,
        setsigdef=_DEFAULT_SIGNALS,
    )


class Child:
    def __init__(
        self,
        loop: Loop,
        start: Callable[[dict[int, int]], int],
        inherits: dict[int, int] | None = None,
    ) -> None:
        """`start` is a `spawn` or a fork. `inherits` maps descriptors of the child to ours."""
        self.logs: Logs | None = None
        self.exited = False
        self.before_copy: Callable[[], None] | None = None
        """Called while output waits in a pipe, to bring `logs` up to date."""
        self._loop = loop
        (stdout, out), (stderr, err), (self._lifeline, life) = os.pipe(), os.pipe(), os.pipe()
        try:
            self.pid = start({1: out, 2: err, LIFELINE: life, **(inherits or {})})
        except BaseException:
            for descriptor in (stdout, stderr, self._lifeline):
                os.close(descriptor)
            raise
        finally:
            for descriptor in (out, err, life):
                os.close(descriptor)
        self._streams = {stdout: "stdout", stderr: "stderr"}
        for descriptor in (stdout, stderr, self._lifeline):
            os.set_blocking(descriptor, False)
        loop.watch(stdout, lambda: self._copy(stdout))
        loop.watch(stderr, lambda: self._copy(stderr))

    def _copy(self, descriptor: int) -> bool:
        if self.before_copy:
            self.before_copy()
        try:
            data = os.read(descriptor, 65536)
        except BlockingIOError:
            return False
        if not data:
            del self._streams[descriptor]
            self._loop.forget(descriptor)
        elif self.logs:
            self.logs.write(self._streams[descriptor], data)
        return bool(data)

    def drain(self) -> None:
        """Copy what the pipes hold now. The bound is for a process that never stops printing."""
        for descriptor in list(self._streams):
            for _ in range(32):
                if not self._copy(descriptor):
                    break

    def is_lifeline_held(self) -> bool:
        try:
            os.read(self._lifeline, 1)
        except BlockingIOError:
            return True
        return False

    def may_have_survivors(self) -> bool:
        """A quick test after its exit, which spares most jobs a search of the process table."""
        try:
            if not self.is_lifeline_held():
                os.killpg(self.pid, 0)
        except ProcessLookupError:
            return bool(self._streams)
        except PermissionError:
            pass
        return True

    def close(self) -> None:
        os.close(self._lifeline)
        while self._streams:
            self._loop.forget(self._streams.popitem()[0])
