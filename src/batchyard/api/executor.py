"""`Executor`: the standard library's interface to the driver, for calls that are never reused."""

import atexit
import concurrent.futures
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any, NamedTuple, ParamSpec, TypeVar, Unpack

from msgspec import structs

from batchyard.core.call import Call
from batchyard.core.errors import InvalidInput
from batchyard.core.spec import JobSpec
from batchyard.driver.observer import RunSettings
from batchyard.runtime.python.interpreter import call_each
from batchyard.snapshot.identity import label_of
from batchyard.snapshot.serializer import Serializer

from . import session
from .batch import Batch
from .drafting.variables import function_faults
from .exits import no_tracebacks, without_traceback
from .futures import CallFuture, Calls
from .targets import target_finder
from .task import CallOptions

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Chunked(NamedTuple):
    """Stands for a function in `submit`, whose one argument is then a list of calls' arguments."""

    function: Callable[..., object]


def _count_faults(**counts: object) -> list[str]:
    return [
        f"{name} must be a whole number from 1, not {count!r}"
        for name, count in counts.items()
        if count is not None and (not isinstance(count, int) or count < 1)
    ]


def _refuse(faults: list[str]) -> None:
    if faults:
        raise without_traceback(InvalidInput(*(f"Executor: {fault}" for fault in faults)))


class Executor(concurrent.futures.Executor):
    """Runs calls as jobs on a target. The options apply to every call, and none is ever reused.

    `max_workers` is another name for `parallel`. `initializer(*initargs)` is called once in each
    process, before its first call. What a call prints is copied to this process's output.

    >>> with Executor(max_workers=2) as executor:
    ...     list(executor.map(lambda x: x * x, range(4)))
    [0, 1, 4, 9]
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        on: str | None = None,
        parallel: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        **options: Unpack[CallOptions],
    ) -> None:
        root = os.getcwd()
        drafter = Batch("executor")._drafter
        parsed, faults = drafter.standalone_options({"isolate": False, **options})
        if max_workers and parallel and max_workers != parallel:
            faults.append("max_workers is another name for parallel; give only one of them")
        if max_workers is None and parallel is None:
            parallel = session.current.parallel
        self._serializer = Serializer(root, lambda handle: None, (), hashing=False)
        try:
            self._initializer = self._serialized_initializer(initializer, initargs)
        except ValueError as error:
            faults.append(f"initializer: {error}")
        _refuse(faults + _count_faults(max_workers=max_workers, parallel=parallel))
        self._template = JobSpec("each call", "calls", parsed)
        self._lock = threading.Lock()
        self._submitted = 0
        self._uses: Counter[str] = Counter()
        """By the key of a blob, how many unfinished calls are stored in it."""
        self._is_shut = False
        find_target = target_finder(root, on or session.current.on)
        settings = RunSettings(find_target, max_workers or parallel, locked=session.current.locked)
        with no_tracebacks():
            self._calls = Calls(root, settings, self._template, self._release)
        self._max_workers = self._calls.width
        """Dask reads this to know how many tasks to submit at once."""
        atexit.register(self._at_exit)

    def _serialized_initializer(self, function: object, args: object) -> Call | None:
        if function is None:
            return None
        if not callable(function):
            raise ValueError(f"{function!r:.60} is not a function")
        if not isinstance(args, Iterable):
            raise ValueError(f"initargs must be a tuple of its arguments, not {args!r:.60}")
        args = tuple(args)
        if faults := function_faults(function, len(args), ()):
            raise ValueError(faults[0].partition(";")[0] + "; its arguments go in initargs")
        return self._serializer.serialize(function, args, {})

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Start `fn(*args, **kwargs)`. What cannot be sent becomes the future's exception."""
        if not isinstance(fn, _Chunked):
            return self._submit(CallFuture(self._calls), self._template, fn, args, kwargs)
        chunk: Any = args[0]
        options = self._template.options
        template = structs.replace(
            self._template,
            group=label_of(fn.function),
            options=structs.replace(options, time=options.time * len(chunk)),
        )
        future = CallFuture(self._calls, options.time)
        return self._submit(future, template, call_each, (fn.function, chunk, options.time), {})

    def _submit(
        self,
        future: CallFuture,
        template: JobSpec,
        fn: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> Future[Any]:
        with self._lock:
            if self._is_shut:
                raise RuntimeError("cannot schedule new futures after shutdown")
            try:
                call = self._serializer.serialize(fn, args, kwargs)
            except ValueError as error:
                refused: Future[Any] = Future()
                refused.set_exception(InvalidInput(str(error)))
                return refused
            if first := self._initializer:
                shared = (*call.shared, first.function.blob, *first.function.shared, *first.shared)
                call = structs.replace(call, initializer=first, shared=shared)
            for blob in (call.function.blob, *call.shared):
                self._uses[blob.key] += 1
            self._submitted += 1
            label = template.group if fn is call_each else call.function.label
            name = f"{label}/{self._submitted}"
            self._calls.hand_over(
                structs.replace(template, name=name, group=label, call=call), future
            )
        return future

    def _release(self, spec: JobSpec) -> None:
        """The serializer remembers a callable, to be quick about it, while a call of it is under way."""
        assert spec.call
        with self._lock:
            unused = set()
            for blob in (spec.call.function.blob, *spec.call.shared):
                self._uses[blob.key] -= 1
                if not self._uses[blob.key]:
                    del self._uses[blob.key]
                    unused.add(blob.key)
            if unused:
                self._serializer.forget(unused)

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[_T]:
        """The results in order. One job makes `chunksize` calls, and `time` holds for each call.

        From Python 3.14 it takes `buffersize`, which counts chunks.
        """
        _refuse(_count_faults(chunksize=chunksize))
        if chunksize in (1, None):
            return super().map(fn, *iterables, timeout=timeout, **options)
        calls = zip(*iterables, strict=False)
        chunks = iter(lambda: list(islice(calls, chunksize)), [])
        chunked: Any = _Chunked(fn)
        results = super().map(chunked, chunks, timeout=timeout, **options)
        return (result for chunk in results for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` cancels those that have not started."""
        self._stop(wait, cancel_futures, kill=False)

    def _stop(self, wait: bool, cancel_futures: bool, kill: bool) -> None:
        with self._lock:
            self._is_shut = True
        if cancel_futures:
            self._calls.cancel(self._calls.pending())
        self._calls.wind_down(kill)
        if wait:
            try:
                has_ended = self._calls.wait()
            except KeyboardInterrupt:
                self._calls.wind_down(cancel=True)
                self._calls.wait()
                raise
            if has_ended:
                atexit.unregister(self._at_exit)

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self._stop(wait=True, cancel_futures=False, kill=kind is KeyboardInterrupt)

    def _at_exit(self) -> None:
        self.__exit__(getattr(sys, "last_type", None))
