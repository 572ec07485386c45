"""Hail's executor, on `batchyard.Executor`."""

import concurrent.futures
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import batchyard

from . import amounts
from .backend import Backend
from .exceptions import refusal, warn, warn_of_unused
from .translation import options_of

_THREAD_COUNTS = ("OMP", "OPENBLAS", "MKL", "NUMEXPR")


class BatchPoolFuture:
    """The result of one call, once it is there.

    >>> executor.submit(pow, 2, 3).result()  # doctest: +SKIP
    8
    """

    def __init__(self, future: concurrent.futures.Future[Any]) -> None:
        self._future = future
        self.result, self.exception = future.result, future.exception
        self.cancel, self.cancelled = future.cancel, future.cancelled
        self.done, self.running = future.done, future.running

    def add_done_callback(self, fn: Callable[["BatchPoolFuture"], object]) -> None:
        self._future.add_done_callback(lambda _: fn(self))

    async def async_result(self, timeout: float | None = None) -> Any:
        import asyncio

        # The shield keeps a time-out from cancelling the call.
        return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(self._future)), timeout)

    async def async_cancel(self) -> bool:
        return self.cancel()


def _chunk_caller() -> Callable[..., list[object]]:
    # A local function travels by value, so batchyard need not be installed where it runs.
    def chunk(fn: Callable[..., object], calls: Sequence[Sequence[object]]) -> list[object]:
        return [fn(*args) for args in calls]

    return chunk


class BatchPoolExecutor:
    """Runs calls as jobs on the back end's target. None is ever reused.

    >>> with BatchPoolExecutor() as executor:
    ...     list(executor.map(pow, [2, 3], [2, 2]))
    [4, 9]
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        backend: Backend | None = None,
        image: str | None = None,
        cpus_per_job: float | str | None = None,
        wait_on_exit: bool = True,
        cleanup_bucket: bool = True,
        project: str | None = None,
    ) -> None:
        warn_of_unused("an executor reads no bucket of another", project=project)
        if not cleanup_bucket:
            warn("cleanup_bucket=False has no effect here: an executor keeps no files")
        self.name = name
        self.backend = backend or Backend()
        self.wait_on_exit = wait_on_exit
        target = batchyard.Batch("executor").target(default=self.backend._default_target)
        asked = {"image": image, "cpu": amounts.cores(cpus_per_job)}
        options = options_of(asked, self.backend, target)
        threads = math.ceil(options.get("cpu", 1))
        env = {f"{library}_NUM_THREADS": threads for library in _THREAD_COUNTS}
        self._executor = batchyard.Executor(on=target.name, env=env, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self.wait_on_exit or exception[0] is KeyboardInterrupt:
            self._executor.__exit__(*exception)
        else:
            self.shutdown(wait=False)

    def shutdown(self, wait: bool = True) -> None:
        """Take no more calls. Those already submitted still run."""
        self._executor.shutdown(wait)

    def submit(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> BatchPoolFuture:
        """Start `fn(*args, **kwargs)`."""
        return BatchPoolFuture(self._executor.submit(fn, *args, **kwargs))

    async def async_submit(
        self, fn: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> BatchPoolFuture:
        """As `submit`."""
        return self.submit(fn, *args, **kwargs)

    def _chunks(
        self, fn: Callable[..., object], iterables: Sequence[Iterable[object]], size: int
    ) -> list[BatchPoolFuture]:
        if not isinstance(size, int) or size < 1:
            raise refusal(f"chunksize must be a whole number from 1, not {size!r}")
        calls, caller = zip(*iterables, strict=False), _chunk_caller()
        chunks = iter(lambda: list(itertools.islice(calls, size)), [])
        return [self.submit(caller, fn, chunk) for chunk in chunks]

    def map(
        self,
        fn: Callable[..., object],
        *iterables: Iterable[object],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[Any]:
        """The results in order. A job makes `chunksize` calls, and `timeout` is for all of them."""
        futures, left = self._chunks(fn, iterables, chunksize), _countdown(timeout)

        def results() -> Iterator[Any]:
            try:
                for future in futures:
                    yield from future.result(left())
            finally:
                for future in futures:
                    future.cancel()

        return results()

    async def async_map(
        self,
        fn: Callable[..., object],
        iterables: Iterable[Iterable[object]],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> AsyncIterator[Any]:
        """As `map`, with the iterables in one argument, for `async for`."""
        futures, left = self._chunks(fn, list(iterables), chunksize), _countdown(timeout)

        async def results() -> AsyncIterator[Any]:
            try:
                for future in futures:
                    for result in await future.async_result(left()):
                        yield result
            finally:
                for future in futures:
                    future.cancel()

        return results()


def _countdown(seconds: float | None) -> Callable[[], float | None]:
    began = time.monotonic()
    return lambda: None if seconds is None else max(began + seconds - time.monotonic(), 0)
