"""Blocking tasks that jobs wait for."""

from collections.abc import Callable, Mapping
from functools import partial

from batchyard.runtime.base.loop import Loop, ThreadPool

_Tasks = Mapping[str, Callable[[], object]]


class SingleFlight:
    """Runs each named task on a thread, once for all the jobs that wait for it at the time."""

    def __init__(
        self,
        loop: Loop,
        resume: Callable[[int, OSError | None], None],
        threads: ThreadPool | None = None,
    ) -> None:
        """`resume` is called for a job when its tasks are done, or with the first error.

        Tasks that may take long bring their own `threads`.
        """
        self._loop, self._threads = loop, threads
        self._resume = resume
        self._waiters: dict[str, list[int]] = {}
        self._left: dict[int, int] = {}
        self.waiting = self._left.keys()

    def start(self, tasks: _Tasks) -> None:
        """Start those that are not under way."""
        for name, work in tasks.items():
            if name not in self._waiters:
                self._waiters[name] = []
                self._loop.offload(work, partial(self._done, name), threads=self._threads)

    def wait_for(self, job: int, tasks: _Tasks) -> None:
        self._left[job] = len(tasks)
        self.start(tasks)
        for name in tasks:
            self._waiters[name].append(job)

    def _done(self, name: str, value: object) -> None:
        error = value if isinstance(value, OSError) else None
        for job in self._waiters.pop(name):
            if job in self._left:
                self._left[job] -= 1
                if error or not self._left[job]:
                    del self._left[job]
                    self._resume(job, error)
