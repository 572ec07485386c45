"""Makes a job's call under pdb, for `batchyard debug`. Its result is shown, and not stored."""

from __future__ import annotations

import pdb
import reprlib
import sys
import traceback
from bdb import BdbQuit

from .interpreter import Caller, first_folders, refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any


def _call(debugger: pdb.Pdb, request: dict[str, Any]) -> object:
    caller = Caller(request["call"], first_folders(request))
    function, args, keywords = caller.open(request["call"], request["paths"])
    returned = debugger.runcall(function, *args, **keywords)
    if hasattr(type(returned), "__await__"):
        import asyncio

        async def stepped() -> object:
            debugger.reset()
            sys.settrace(debugger.trace_dispatch)
            try:
                return await returned  # type: ignore[misc]
            finally:
                sys.settrace(None)

        return asyncio.run(stepped())
    return returned


class _Debugger(pdb.Pdb):
    has_quit = False

    def set_quit(self) -> None:
        self.has_quit = True
        super().set_quit()


def _users_frames(frames: TracebackType | None) -> TracebackType | None:
    ours = (__name__, "bdb", Caller.__module__)
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__") in ours:
        frames = frames.tb_next
    return frames


def debug(request: dict[str, Any]) -> int:
    """Stops at the function's first line, and again where it raises. Returns an exit code."""
    del sys.argv[1:]
    if refused := refusal(request["call"]):
        print(refused["message"], file=sys.stderr)
        return 1
    debugger = _Debugger()
    try:
        value = _call(debugger, request)
    except BaseException as error:  # noqa: BLE001 (it is what the user came for)
        if isinstance(error, BdbQuit) or debugger.has_quit:
            return 0
        frames = _users_frames(error.__traceback__)
        traceback.print_exception(type(error), error, frames)
        debugger.reset()
        debugger.interaction(None, frames)
        return 1
    if not debugger.has_quit:
        print(f"it returned {reprlib.repr(value)}", file=sys.stderr)
    return 0
