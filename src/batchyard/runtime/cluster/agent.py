"""Serves one driver on a login node, over the standard streams of its SSH session.

`filesystems.ssh_link` sends this code at each connection. It is never stored, and ends with the session.
"""

from __future__ import annotations

import errno
import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import IO, Any

from ..base import files, shared_folder
from ..base.walks import local_stamp
from ..base.workdir import FolderWorkdir
from ..pool.queues import folder as queues
from ..process import commands
from ..protocol import frames
from .tree import Tree

_THREADS = 64
_PAGE = 1000


def _page(workdir: str, prefix: str, start: str) -> tuple[object, bool]:
    entries = list(islice(Tree(workdir).entries(prefix, start), _PAGE + 1))
    return entries[:_PAGE], len(entries) > _PAGE


def _listings(workdir: str, paths: list[str]) -> list[object]:
    """None stands for an error, which the driver asks about by itself."""
    tree = Tree(workdir)
    found: list[object] = []
    for path in paths:
        try:
            found.append(tree.listing(path))
        except OSError:
            found.append(None)
    return found


def _discard(workdir: str, entries: list[tuple[str, str]]) -> None:
    tree = Tree(workdir)
    for path, top in entries:
        tree.delete(path, None, top)


def _unpack(archive: str, folder: str) -> None:
    """Only what is missing, as a site may purge single files."""
    import zipfile

    with zipfile.ZipFile(archive) as members:
        for name in members.namelist():
            if not os.path.exists(f"{folder}/{name}"):
                files.write_whole(f"{folder}/{name}", members.read(name))


def _seal(data: str, note: str, digest: str | None) -> bool:
    """Whether an uploaded input is whole. With `digest`, it is read, and the note is written."""
    if not os.path.exists(data):
        return False
    stamp = local_stamp(data).encode()
    if digest is None:
        return FolderWorkdir("").read(note) == stamp
    if is_whole := digest in ("", files.digest_path(data)):
        files.write_whole(note, stamp)
    return is_whole


def _run(
    command: list[str], stdin: str, stop_at: str, unset: list[str], added: dict[str, str]
) -> object:
    variables = {name: text for name, text in os.environ.items() if name not in unset} | added
    return commands.run(command, stdin, stop_at.encode(), variables)


_OPERATIONS: dict[str, Any] = {
    "hello": lambda: {"python": sys.executable, "variables": dict(os.environ)},
    "ping": lambda: None,
    "missing": lambda programs: [name for name in programs if not shutil.which(name)],
    "run": _run,
    "tree": lambda workdir, method, *rest: getattr(Tree(workdir), method)(*rest),
    "page": _page,
    "listings": _listings,
    "discard": _discard,
    "workdir": lambda folder, method, *rest: getattr(FolderWorkdir(folder), method)(*rest),
    "make private": lambda folder: os.makedirs(folder, 0o700, exist_ok=True),
    "shows": lambda paths: all(map(shared_folder.shows, paths)),
    "unpack": _unpack,
    "seal": _seal,
    **queues.OPERATIONS,
}


class _Agent:
    def __init__(self, answers: IO[bytes]) -> None:
        self._answers, self._writing = answers, threading.Lock()
        self._heard = time.monotonic()

    def _answer(self, number: int, operation: str, arguments: list[Any]) -> None:
        value: object = None
        data, error = b"", None
        try:
            value = _OPERATIONS[operation](*arguments)
        except OSError as failure:
            code = errno.ETIMEDOUT if isinstance(failure, TimeoutError) else failure.errno
            error = [code, failure.strerror or str(failure), failure.filename]
        except Exception as failure:  # noqa: BLE001 (the driver must not wait for ever)
            error = [0, f"{type(failure).__name__}: {failure}", None]
        if isinstance(value, bytes):
            data = value
        with self._writing:
            self._answers.write(
                frames.packed([number, frames.BYTES if value is data else value, error], data)
            )
            self._answers.flush()

    def _leave_in_silence(self) -> None:
        while time.monotonic() < self._heard + frames.SILENCE:
            time.sleep(frames.SILENCE / 10)
        os._exit(0)

    def serve(self, requests: IO[bytes]) -> None:
        threading.Thread(target=self._leave_in_silence, daemon=True).start()
        threads = ThreadPoolExecutor(_THREADS)
        while request := frames.read(requests):
            (number, operation, *arguments), data = request
            self._heard = time.monotonic()
            if arguments[-1:] == [frames.BYTES]:
                arguments[-1] = data
            # An upload resumes from its file's size, so its parts are written in their order.
            if operation == "tree" and arguments[1] == "append":
                self._answer(number, operation, arguments)
            else:
                threads.submit(self._answer, number, operation, arguments)


def main() -> None:
    try:
        _Agent(sys.stdout.buffer).serve(sys.stdin.buffer)
    finally:
        os._exit(0)
