"""A Python process that makes one job's call, or stays warm and makes one after another.

It knows nothing of limits or outcomes. Requests and replies are marshalled over one socket.
"""

from __future__ import annotations

import marshal
import os
import resource
import sys
import time
from binascii import a2b_base64, b2a_base64
from functools import cache
from hashlib import sha256

from ..base import files
from . import packages
from .call_batch import REPLIES, TICKETS, frame, go_on

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence, Set
    from typing import Any, BinaryIO

    from ..protocol.records import Call, Result, Value

CHANNEL = 96
"""The descriptor of the socket."""
RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_MOST_INLINE = 16 * 1024
_MOST_GROWTH = 256 << 20
"""After a call that took more, the process leaves, to give the memory back."""
_ENVIRON: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]


def _export(variables: dict[bytes, bytes]) -> None:
    for name, text in variables.items():
        if _ENVIRON.get(name) != text:
            os.putenv(name, text)
            _ENVIRON[name] = text


def _paths(value: Value) -> object:
    from pathlib import Path

    if isinstance(value, list):
        return [Path(item) if item else None for item in value]
    if isinstance(value, dict):
        paths = (Path(item) if item else None for item in value["items"])
        return dict(zip(value["keys"], paths))  # noqa: B905 (any Python may get this far)
    return Path(value) if value else None


@cache
def _c_flusher() -> Callable[[None], object]:
    try:
        import ctypes

        return ctypes.CDLL(None).fflush
    except (ImportError, OSError):
        return lambda stream: None


class Caller:
    def __init__(self, call: Call, first: Sequence[str] = (), new_blobs: str = "") -> None:
        from ..pickles import loading
        from . import process_pools

        self._loading, self._share = loading, process_pools.share
        self._first = first
        self._blobs = call["blobs"]
        self._new_blobs = new_blobs or self._blobs
        self._initializer = call.get("initializer")
        """None once it has returned."""
        kind: type[loading.CallLoader] = loading.CallLoader
        if self._initializer:
            from ..pickles.initialized import InitializedLoader

            kind = InitializedLoader
        self._loader: Any = kind(self._open_blob, call["root"], first, "own_packages" in call)
        self._loader.watch()
        self._flush_c = _c_flusher()
        self._pid = os.getpid()
        self._streams = sys.stdin, sys.stdout, sys.stderr
        self._usage = resource.getrusage(resource.RUSAGE_SELF)
        self._first_peak = self._usage.ru_maxrss

    def _open_blob(self, key: str) -> BinaryIO:
        return open(files.blob_path(self._blobs, key), "rb")

    def _read_result(self, result: Result | None) -> bytes | None:
        if result is None:
            return None
        if "data" in result:
            return a2b_base64(result["data"])
        with self._open_blob(result["digest"]) as file:
            return file.read()

    def _store_result(self, value: object) -> Result:
        data = self._loading.dump_result(value)
        digest = sha256(data).hexdigest()
        if len(data) <= _MOST_INLINE:
            return {"digest": digest[:32], "data": b2a_base64(data, newline=False).decode()}
        files.write_whole(files.blob_path(self._new_blobs, digest), data)
        return {"digest": digest}

    def open(self, call: Call, paths: dict[str, Value]) -> tuple[Any, Any, dict[str, Any]]:
        """The function and its arguments."""
        results = [self._read_result(result) for result in call.get("results", ())]
        named: dict[str, Any] = {name: _paths(value) for name, value in paths.items()}
        nested = named.pop(self._loading.NESTED_FILES, None)
        function, args, keywords = self._loader.open(
            call["function"], a2b_base64(call["arguments"]), results, nested
        )
        keywords |= named
        self._share(call, self._first, (function, args, keywords), self._loader.once_imported)
        return function, args, keywords

    def _initialize(self, function: str, arguments: str) -> None:
        self._loader.initialize(function, a2b_base64(arguments))
        self._initializer = None
        # What it has loaded is meant to stay.
        self._first_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def _unloadable(self, call: Call, error: Exception) -> dict[str, int]:
        """Names the other job's result that raises `error` when it is loaded, if there is one."""
        for index, result in enumerate(call.get("results", ())):
            try:
                if data := self._read_result(result):
                    self._loading.load_value(data)
            except Exception as again:  # noqa: BLE001 (the user's own classes are at work)
                if repr(again) == repr(error):
                    return {"unloadable": index}
        return {}

    def _call(self, call: Call, paths: dict[str, Value]) -> dict[str, Any]:
        try:
            function, args, keywords = self.open(call, paths)
        except Exception as error:  # noqa: BLE001 (it becomes the job's outcome)
            return self._failure(error) | self._unloadable(call, error)
        main = vars(sys.modules["__main__"])
        try:
            returned = _finished(function(*args, **keywords))
        finally:
            del main["__getattr__"]
        return {"status": "ok", "result": self._store_result(returned)}

    def _failure(self, error: BaseException) -> dict[str, Any]:
        import traceback

        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        text = text.encode(errors="replace").decode()
        self._flush()
        os.write(2, text.encode())
        alone = traceback.TracebackException(type(error), error, None)
        vars(alone)["__notes__"] = None  # Otherwise the last note would be taken for the error.
        *_, summary = alone.format_exception_only()
        # Messages show the first line, and scikit-learn's errors start with an empty one.
        kind, colon, cause = summary.strip().partition(": ")
        summary = kind + colon + cause.lstrip()
        reply = {
            "status": "exit",
            "exit_code": 1,
            "message": f"raised {summary.encode(errors='replace').decode()}"[:2000],
            "traceback": text[-100_000:],
        }
        if isinstance(error, SystemExit):
            reply["message"] = f"called sys.exit({error.code!r}) instead of returning"
            reply["exit_code"] = error.code if isinstance(error.code, int) and error.code else 1
        elif isinstance(error, Exception) and (data := self._loading.dump_exception(error)):
            reply["exception"] = b2a_base64(data, newline=False).decode()
        return reply

    def _flush(self) -> None:
        sys.stdin, sys.stdout, sys.stderr = self._streams
        if not (sys.stdout.closed or sys.stderr.closed):
            sys.stdout.flush()
            sys.stderr.flush()
        self._flush_c(None)

    def _is_spent(self, private: str) -> bool:
        """Whether the call left something behind that only the end of the process settles."""
        if sys.stdout.closed or sys.stderr.closed:
            return True
        if (self._usage.ru_maxrss - self._first_peak) * RSS_UNIT > _MOST_GROWTH:
            return True
        threading = sys.modules.get("threading")
        if threading and threading.active_count() > 1:
            if sum(not thread.daemon for thread in threading.enumerate()) > 1:
                return True
        if private:
            from ..process.trees import has_open

            if sys.platform != "linux" or has_open(self._pid, private):
                import gc

                gc.collect()
                if has_open(self._pid, private):
                    return True
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        return True

    def serve_all(self, request: dict[str, Any]) -> dict[str, Any]:
        """Make a call and those of its call batch. Returns the reply to the last one made."""
        began = time.monotonic()
        _export(request["variables"])
        scratch = _ENVIRON.get(b"BATCHYARD_SCRATCH", b"")
        # A follower finds the same, as it begins only if the call before it has left nothing.
        given = _names_in(scratch)
        reply = self._serve(request, request["call"], scratch, given)
        for variables, call in request["followers"]:
            now = time.monotonic()
            reply["seconds"], began = round(now - began, 4), now
            if not go_on(reply):
                break
            _export(variables)
            reply = self._serve(request, call, scratch, given)
        return reply

    def _serve(
        self, request: dict[str, Any], call: Call, scratch: bytes, given: set[bytes]
    ) -> dict[str, Any]:
        before = _ENVIRON.copy()
        reply: dict[str, Any]
        try:
            if request["cwd"]:
                os.chdir(request["cwd"])
            if self._initializer:
                self._initialize(*self._initializer)
                before = _ENVIRON.copy()
            reply = self._call(call, request["paths"])
        except BaseException as error:  # noqa: BLE001 (it becomes the job's outcome)
            reply = self._failure(error)
        self._flush()
        if os.getpid() != self._pid:
            os._exit(reply.get("exit_code", 0))
        if untracked_files := self._loader.untracked_files():
            reply["strays"] = untracked_files
        if left := _names_in(scratch) - given:
            reply["left"] = min(left).decode(errors="replace")
        if versions := packages.imported(len(sys.modules)):
            reply["packages"] = versions
        if before != _ENVIRON:
            os.environb.clear()
            os.environb.update(before)
        earlier, self._usage = self._usage, resource.getrusage(resource.RUSAGE_SELF)
        usage = self._usage
        reply["cpu_seconds"] = round(usage[0] + usage[1] - earlier[0] - earlier[1], 3)
        reply["peak_memory"] = self._usage.ru_maxrss * RSS_UNIT
        if request["last"] or self._initializer or self._is_spent(request["private"]):
            reply["leaving"] = True
        return reply


def _finished(returned: Any) -> object:
    if not hasattr(type(returned), "__await__"):
        return returned
    import asyncio

    async def awaited() -> object:
        return await returned

    return asyncio.run(awaited())


def call_each(function: Any, chunk: list[tuple[object, ...]], seconds: float) -> list[object]:
    """The job for a chunk of `Executor.map`. SIGALRM ends it if a call takes over `seconds`."""
    import signal

    results = []
    try:
        for args in chunk:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            results.append(_finished(function(*args)))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return results


def _names_in(folder: bytes) -> set[bytes]:
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def refusal(call: Call) -> dict[str, Any] | None:
    version = "{}.{}".format(*sys.version_info)
    if version == call["version"]:
        return None
    message = (
        f"{sys.executable} is Python {version}, and cannot run a function "
        f"pickled by Python {call['version']}"
    )
    return {"status": "setup", "message": message, "leaving": True}


def settle_in() -> None:
    import faulthandler

    faulthandler.enable()
    _c_flusher()
    del sys.argv[1:]
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def first_folders(request: dict[str, Any]) -> list[str]:
    # An image may have folders at the paths of the driver's Python, with something else in them.
    return list(sys.path) if request["image"] else [*filter(None, [request["packages"]])]


def call_once(request: dict[str, Any]) -> dict[str, Any]:
    """Make the one call of a process that a supervisor started, and return the reply."""
    settle_in()
    first = first_folders(request)
    alone = {"variables": {}, "cwd": "", "last": True, "followers": ()}
    reply = refusal(request["call"])
    reply = reply or Caller(request["call"], first, request["new_blobs"]).serve_all(request | alone)
    del reply["leaving"]
    return reply


def main() -> None:
    settle_in()
    serve()


def serve(preloaded: Set[str] = frozenset()) -> None:
    """Answer requests. The last reply names the modules that a fork server could have imported."""
    caller, at_first = None, len(sys.modules)
    with open(CHANNEL, "rb", closefd=False) as channel:
        while len(header := channel.read(8)) == 8:
            request = marshal.loads(channel.read(int.from_bytes(header, "big")))
            reply = None
            if not caller:
                for descriptor in (CHANNEL,) if request["last"] else (CHANNEL, TICKETS, REPLIES):
                    os.set_inheritable(descriptor, False)
                reply = refusal(request["call"])
            if reply is None:
                caller = caller or Caller(request["call"])
                reply = caller.serve_all(request)
            has_imported = request["isolate"] and len(sys.modules) != at_first
            if has_imported and not sys.modules.keys() <= preloaded:
                from .preloading import safe_among

                modules = safe_among([name for name in list(sys.modules) if name not in preloaded])
                reply["imported"] = ([*map(str, sys.path)], modules)
            data = frame(reply)
            while data:
                data = data[os.write(CHANNEL, data) :]
            if "leaving" in reply:
                return
    # Idle, and dismissed: nothing of a job's is left to finish.
    os._exit(0)
