"""Has slow work done by a worker process, which can be ended at once, as a thread cannot."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from importlib.util import find_spec
from typing import Any

import msgspec
from msgspec import Struct

from batchyard.runtime.process.script import package_home
from batchyard.runtime.setup.order import last_words, text_of

from .lock_file import Solution
from .recipes import Recipe

_PATIENCE = 10.0
_BOOT = f"import sys; sys.path.append(sys.argv[1]); from {__package__}.worker import main; main()"


class Solve(Struct, tag=True):
    """Its result is a `Solution` for each of `platforms`."""

    root: str
    recipe: Recipe
    platforms: list[str]
    indexes: dict[str, str]
    """Variables for the installer of its `pip` part."""
    matched: Solution | None = None
    """Another platform's, whose versions of the named packages these must have."""
    preferred: dict[str, Solution] = {}
    """By platform, what to keep where it still fits."""
    freed: str = ""
    """A package that is not to be kept."""


class Build(Struct, tag=True):
    root: str
    recipe: Recipe
    platform: str
    indexes: dict[str, str]
    solution: Solution
    prefix: str
    is_native: bool
    """Whether this machine can run the environment's programs."""
    travels: bool


class Pull(Struct, tag=True):
    """Of an image for Apptainer."""

    image: str
    folder: str


class TaskFailed(OSError):
    """Its message is finished."""


class Tasks:
    """Any thread may call `run`."""

    def __init__(self) -> None:
        self._running: dict[subprocess.Popen[bytes], str] = {}
        self._guard, self._is_closed = threading.Lock(), False

    @property
    def progress(self) -> str:
        return ", ".join(filter(None, list(self._running.values())))

    def run(self, task: Solve | Build | Pull, doing: str) -> Any:
        """Blocks. `doing` is for progress, and for the message of a `TaskFailed`."""
        if not (isinstance(task, Pull) or find_spec("rattler")):
            raise TaskFailed(f"{doing} needs the extra conda: pip install 'batchyard[conda]'")
        news: dict[str, Any] = {}
        with tempfile.TemporaryFile() as order, tempfile.TemporaryFile() as errors:
            order.write(msgspec.json.encode(task))
            order.seek(0)
            with self._guard:
                if self._is_closed:
                    raise TaskFailed(f"{doing} was cancelled")
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, package_home()],
                    stdin=order,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    start_new_session=True,
                )
                self._running[process] = doing
            try:
                for line in process.stdout or ():
                    news = msgspec.json.decode(line)
                    self._running[process] = f"{doing}: {news.get('progress', 'done')}"
            finally:
                _end(process, at_once="result" not in news and "error" not in news)
                del self._running[process]
                if process.stdout:
                    process.stdout.close()
            if "result" in news:
                return news["result"]
            cause = news.get("error") or last_words(text_of(errors)) or "its process was killed"
        raise TaskFailed(f"{doing} failed: {without_credentials(cause)}")

    def close(self) -> None:
        """End what still runs. It clears away what it has half made."""
        with self._guard:
            self._is_closed = True
        for process in list(self._running):
            _end(process)


def _end(process: "subprocess.Popen[bytes]", at_once: bool = True) -> None:
    for number in (signal.SIGTERM if at_once else 0, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if process.poll() is None:
                os.killpg(process.pid, number)
            process.wait(_PATIENCE)


def without_credentials(text: str) -> str:
    """
    >>> without_credentials("https://me:pw@example.org/t/secret/lab")
    'https://example.org/lab'
    """
    return re.sub(r"(://)(?:[^/\s]*@)?([^/\s]*)(?:/t/[^/\s]+)?", r"\1\2", text)
