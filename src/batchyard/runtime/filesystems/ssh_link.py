"""Calls on `cluster.agent` at a login node. Many calls share a session, which is renewed if lost."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
import threading
import time
import zlib
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache
from itertools import count
from typing import Any

from ..base.errors import AskForAccess, CallFailed, RetryLater
from ..protocol import frames
from .ssh_login import Login, last_words

_OLDEST = (3, 11)
_NO_PYTHON = 97
_LAUNCH = (
    'p=$1; shift; case $p in "~/"*) p=$HOME/${p#"~/"};; esac; '
    f'command -v "$p" >/dev/null || exit {_NO_PYTHON}; exec "$p" -E -s -c "$@"'
)
_GREETING = re.compile(rb"batchyard-agent (\d+) (\d+)$")
# One line, for any login shell, and in syntax that an old Python gets far enough in to be named.
_BOOT = (
    'import sys; sys.path.pop(0); print("batchyard-agent %d %d" % sys.version_info[:2]); '
    f"sys.stdout.flush(); sys.version_info < {_OLDEST} and sys.exit(); "
    "import zlib; exec(zlib.decompress(sys.stdin.buffer.read(int(sys.argv[1]))))"
)
_LOADER = """
import json, sys, types
for name, source in json.loads({!r}):
    module = sys.modules[name] = types.ModuleType(name)
    module.__package__, _, last = name.rpartition(".")
    if module.__package__:
        setattr(sys.modules[module.__package__], last, module)
    if source is None or last == "queues":
        module.__package__, module.__path__ = name, []
    exec(compile(source or "", name, "exec"), vars(module))
module.main()
"""
_MODULES = (
    *("protocol/", "protocol/frames", "base/", "base/files", "base/shared_folder", "base/workdir"),
    "base/walks",
    *("process/", "process/commands", "pool/", "pool/queues/__init__", "pool/queues/folder"),
    *("cluster/", "cluster/tree", "cluster/agent"),
)
"""The agent and what it imports, each after what it needs. A name with a slash is left empty."""
_PAUSE_AFTER_REFUSAL = 600.0
"""Seconds. Sites lock an account after a few failed logins, and a run would try without end."""


@cache
def _program() -> bytes:
    runtime = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    modules: list[tuple[str, str | None]] = [("runtime", None)]
    for path in _MODULES:
        source = None
        if path[-1] != "/":
            with open(f"{runtime}/{path}.py", encoding="utf-8") as file:
                source = file.read()
        name = path.removesuffix("__init__").rstrip("/").replace("/", ".")
        modules.append((f"runtime.{name}", source))
    return zlib.compress(_LOADER.format(json.dumps(modules)).encode())


class Dropped(RetryLater):
    """The connection ended while a call was under way, so the call may have been carried out."""


class _Session:
    """One `ssh` process, with the agent at its other end."""

    def __init__(self, login: Login, python: str) -> None:
        self.is_open = True
        self._host, self._numbers = login.host, count()
        self._waiting: dict[int, Future[Any]] = {}
        self._writing, self._noting = threading.Lock(), threading.Lock()
        # A login shell, so that jobs get the environment that they would get by hand.
        command = ["bash", "-l", "-c", _LAUNCH, "batchyard", python, _BOOT, str(len(_program()))]
        with tempfile.TemporaryFile() as words:
            process = self._process = login.start(command, words)
            assert process.stdin and process.stdout
            self._requests, self._answers = process.stdin, process.stdout
            # A login script may print anything first.
            found = next(filter(None, map(_GREETING.search, self._answers)), None)
            self.version = (int(found[1]), int(found[2])) if found else (0, 0)
            if self.version < _OLDEST:
                self._end()
                raise self._failure(login, python, last_words(words))
        with contextlib.suppress(OSError):
            self._requests.write(_program())
        threading.Thread(target=self._listen, daemon=True).start()

    def _failure(self, login: Login, python: str, words: str) -> CallFailed:
        advice = "name one of 3.11 or later in the target's setting python"
        if any(self.version):
            version = "{}.{}".format(*self.version)
            return CallFailed(f'on {login.host}, "{python}" is Python {version}; {advice}')
        if self._process.returncode == _NO_PYTHON:
            return CallFailed(f'{login.host} has no "{python}"; {advice}')
        if self._process.returncode == 255 or self._process.returncode < 0:
            return login.failure(words)
        cause = words or f"exit code {self._process.returncode}"
        return CallFailed(f'on {login.host}, "{python}" does not start ({cause}); {advice}')

    def _end(self) -> None:
        with contextlib.suppress(OSError):
            self._answers.close()
        with self._writing, contextlib.suppress(OSError):
            self._requests.close()
        self._process.wait()

    def _listen(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            while answer := frames.read(self._answers):
                (number, value, error), data = answer
                future = self._waiting.pop(number)
                if error:
                    future.set_exception(OSError(*error))
                else:
                    future.set_result(data if value == frames.BYTES else value)
        with self._noting:
            self.is_open = False
        self._process.kill()
        for future in self._waiting.values():
            future.set_exception(Dropped(f"the connection to {self._host} was lost"))
        self._end()

    def send(self, operation: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        data, number = b"", next(self._numbers)
        head = [number, operation, *arguments]
        if arguments and isinstance(arguments[-1], bytes):
            data, head[-1] = arguments[-1], frames.BYTES
        with self._noting:
            if not self.is_open:
                raise RetryLater(f"the connection to {self._host} was lost")
            self._waiting[number] = future
        # After an error here, the listener finds the end of its stream.
        with self._writing, contextlib.suppress(OSError, ValueError):
            self._requests.write(frames.packed(head, data))
            self._requests.flush()
        return future

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)


class Link:
    """The way to one cluster. Calls block, and come from any thread.

    They raise `RetryLater` once the cluster has been reached, and before that a final `CallFailed`.
    An error over there arrives as an OSError.
    """

    def __init__(self, login: Login, python: str) -> None:
        self.was_reached = False
        self.holders: set[object] = set()
        """While there are any, an idle session stays open, and the login need not be repeated."""
        self._login, self._python = login, python
        self._session: _Session | None = None
        self._hello: Future[Any] = Future()
        self._connecting = threading.Lock()
        self._failure: tuple[float, CallFailed] = (0.0, CallFailed())
        """The last one, and until when it answers for others."""

    def _open(self) -> _Session:
        asked = time.monotonic()
        with self._connecting:
            if self._session and self._session.is_open:
                return self._session
            if asked >= self._failure[0]:
                try:
                    session = _Session(self._login, self._python)
                except CallFailed as error:
                    pause = self.was_reached and isinstance(error, AskForAccess)
                    self._failure = (time.monotonic() + _PAUSE_AFTER_REFUSAL * pause, error)
                else:
                    self._session, self._hello = session, session.send("hello")
                    self.was_reached = True
                    threading.Thread(target=self._keep, args=[session], daemon=True).start()
                    return session
            failure = self._failure[1]
        raise (RetryLater if self.was_reached else type(failure))(str(failure))

    def _keep(self, session: _Session) -> None:
        with contextlib.suppress(RetryLater):
            while session.is_open:
                time.sleep(frames.SILENCE / 5)
                if self.holders or session.is_busy:
                    session.send("ping")

    def send(self, operation: str, *arguments: Any) -> Future[Any]:
        """Only the last argument may be bytes."""
        return self._open().send(operation, *arguments)

    def call(self, operation: str, *arguments: Any) -> Any:
        return self.send(operation, *arguments).result()

    def about(self) -> dict[str, Any]:
        """The cluster's `python`, its `version`, and the `variables` of a login."""
        version = "{}.{}".format(*self._open().version)
        return {**self._hello.result(), "version": version}


_LINKS: dict[object, Link] = {}


def link_to(settings: Mapping[str, Any]) -> Link:
    """The one link of this process for a target's settings. Making it reaches nothing."""
    login = Login(settings["host"], tuple(settings["ssh"]), settings["folder"])
    python = settings["python"]
    link = _LINKS.setdefault((os.getpid(), login, python), Link(login, python))
    link.was_reached |= "was_reached" in settings
    return link
