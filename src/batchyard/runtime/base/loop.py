"""A small event loop, as asyncio is slow to import: descriptors, and slow work on threads."""

from __future__ import annotations

import os
import select
from _thread import RLock
from collections import deque

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class ThreadPool:
    """A number of threads, and the work that waits for one."""

    def __init__(self, threads: int) -> None:
        self.idle = threads
        self.work: deque[Callable[[], None]] = deque()

    def start_threads(self, urgent: bool = False) -> None:
        # Daemon threads, as hashing a terabyte must not hold up Ctrl-C.
        from threading import Thread

        while self.work and (urgent or self.idle > 0):
            urgent = False
            self.idle -= 1
            task = self.work.popleft()
            try:
                Thread(target=task, daemon=True).start()
            except RuntimeError:  # The interpreter is shutting down, or is out of threads.
                task()


class Loop:
    def __init__(self, threads: int = 8) -> None:
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._woken, self.waker = os.pipe()
        os.set_blocking(self.waker, False)
        self._closing = RLock()
        """Keeps a late thread from writing to the waker's number when another file has it."""
        self.watch(self._woken, self._run_posted)
        self._posted: deque[Callable[[], object]] = deque()
        self._threads = ThreadPool(threads)
        self.busy = 0
        """How much slow work has not yet been handed back."""

    def watch(self, descriptor: int, handler: Callable[[], object], write: bool = False) -> None:
        """Call `handler` when there is something to read or, with `write`, room to write."""
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, select.POLLIN | select.POLLOUT if write else select.POLLIN)

    def forget(self, descriptor: int) -> None:
        """Stop watching a descriptor, and close it."""
        del self._handlers[descriptor]
        self._poll.unregister(descriptor)
        os.close(descriptor)

    def post(self, callback: Callable[[], object] | None = None) -> None:
        """Wake the loop, and have it call `callback`. For other threads and signal handlers."""
        if callback:
            self._posted.append(callback)
        try:
            with self._closing:
                if self.waker >= 0:
                    os.write(self.waker, b"\0")
        except BlockingIOError:
            return

    def offload(
        self,
        work: Callable[[], Any],
        done: Callable[[Any], object],
        urgent: bool = False,
        threads: ThreadPool | None = None,
    ) -> None:
        """Do `work` on a thread, then call `done` on the loop with its value.

        An OSError is handed to `done` as the value. Any other exception is raised in the loop.
        Urgent work does not wait for a free thread. Work that may take hours brings its `threads`.
        """
        pool = threads or self._threads

        def task() -> None:
            try:
                value, failure = work(), None
            except OSError as error:
                value, failure = error, None
            except BaseException as error:  # noqa: BLE001 (raised again below)
                value, failure = None, error
            self.post(lambda: self._finish(pool, done, value, failure))

        self.busy += 1
        (pool.work.appendleft if urgent else pool.work.append)(task)
        pool.start_threads(urgent)

    def _finish(
        self,
        threads: ThreadPool,
        done: Callable[[Any], object],
        value: Any,
        error: BaseException | None,
    ) -> None:
        self.busy -= 1
        threads.idle += 1
        threads.start_threads()
        if error:
            raise error
        done(value)

    def _run_posted(self) -> None:
        os.read(self._woken, 65536)
        while self._posted:
            self._posted.popleft()()

    def turn(self, timeout: float) -> None:
        """Wait at most `timeout` seconds, and call the handlers that have something to do."""
        handlers = self._handlers
        ready = [(fd, handlers[fd]) for fd, _ in self._poll.poll(max(timeout, 0) * 1000)]
        for descriptor, handler in ready:
            # An earlier handler may have closed it, and its number may be in use again.
            if handlers.get(descriptor) is handler:
                handler()

    def close(self) -> None:
        with self._closing:
            waker, self.waker = self.waker, -1
        os.close(waker)
        os.close(self._woken)


class Channel:
    """Both directions of a socket, neither of which ever blocks the loop."""

    def __init__(
        self,
        loop: Loop,
        descriptor: int,
        on_data: Callable[[bytearray], None],
        on_close: Callable[[], None],
    ) -> None:
        """`on_data` removes what it uses from the front of the buffer."""
        os.set_blocking(descriptor, False)
        self._loop, self._descriptor = loop, descriptor
        self._on_data, self._on_close = on_data, on_close
        self._received, self._unsent = bytearray(), bytearray()
        self._backed_up = False
        self.is_open = True
        loop.watch(descriptor, self.pump)

    def send(self, data: bytes) -> None:
        if self.is_open:
            self._unsent += data
            self._write()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._descriptor, self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()
        if self._backed_up != bool(self._unsent):
            self._backed_up = not self._backed_up
            self._loop.watch(self._descriptor, self.pump, write=self._backed_up)

    def pump(self) -> bool:
        """Move what can be moved. Returns whether anything was read."""
        if self._unsent:
            self._write()
        try:
            data = os.read(self._descriptor, 65536)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if data:
            self._received += data
            self._on_data(self._received)
        else:
            self.close()
            self._on_close()
        return bool(data)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.forget(self._descriptor)


def take_lines(buffer: bytearray) -> list[bytearray]:
    """Remove the whole lines from the front of `buffer`."""
    end = buffer.rfind(b"\n", -65536) + 1
    lines = buffer[:end].split(b"\n")[:-1]
    del buffer[:end]
    return lines
