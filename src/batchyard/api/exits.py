"""How a script ends when batchyard stops it: with a message and a status, and after its jobs."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import TypeVar

from batchyard.core.errors import BatchyardError, last_words
from batchyard.core.text import printable

_Error = TypeVar("_Error", bound=BaseException)
_earlier_hook: Callable[..., object] | None = None


def _hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if not hasattr(error, "_render_traceback_") or not hasattr(error, "exit_status"):
        assert _earlier_hook
        _earlier_hook(kind, error, trace)
        return
    sys.stderr.write(last_words(error))
    if not (hasattr(sys, "ps1") or sys.flags.inspect):
        sys.exit(error.exit_status)


def without_traceback(error: _Error) -> _Error:
    """Arrange that `error`, if nobody catches it, shows as its message alone.

    >>> raise without_traceback(InvalidInput("a.csv, row 7: it is empty"))  # doctest: +SKIP
    """
    return briefly(error, was_shown=False)


@contextlib.contextmanager
def no_tracebacks() -> Iterator[None]:
    """`without_traceback` for each of our errors that passes through, unless that is arranged."""
    try:
        yield
    except BatchyardError as error:
        if not hasattr(error, "_was_shown"):
            without_traceback(error)
        raise


def briefly(error: _Error, was_shown: bool) -> _Error:
    """A message that the progress display has shown is not shown again."""
    global _earlier_hook
    if _earlier_hook is None:
        _earlier_hook, sys.excepthook = sys.excepthook, _hook
    lines = f"{type(error).__name__}: {printable(str(error))}".splitlines()
    # IPython asks for this in place of a traceback.
    error._render_traceback_ = (lines[:1] if was_shown else lines).copy  # type: ignore[attr-defined]
    error._was_shown = was_shown  # type: ignore[attr-defined]
    return error


@contextlib.contextmanager
def on_interrupt(callback: Callable[[], None]) -> Iterator[None]:
    """Call back on Ctrl-C and SIGTERM. Off the main thread, signals are left to the program."""
    earlier = {}
    with contextlib.suppress(ValueError):
        for number in (signal.SIGINT, signal.SIGTERM):
            earlier[number] = signal.signal(number, lambda number, frame: callback())
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
