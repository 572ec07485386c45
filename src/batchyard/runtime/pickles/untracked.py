"""Notes the user's files that a job runs although its fingerprint does not cover them.

They are modules with computed names, code run by its path or read for `exec`, whatever a child
process runs, and the files that such a module reads as it is imported. The job is reused only while
they stay the same.
"""

import os
import site
import sys
from contextlib import suppress
from functools import cache
from types import CodeType
from typing import Any

from . import startup

_STARTUP = startup.__path__[0]
_LOG = ".batchyard-imports"
"""In the job's scratch folder. Each entry is a time of modification, a space, a path and a NUL."""
_CODE_ENDINGS = (".py", ".pyc")
_current: list["Untracked"] = []


@cache
def _installed_folders() -> tuple[str, ...]:
    ours = sys.modules[__name__.partition(".")[0]].__path__[0]
    folders = [os.path.dirname(os.__file__), ours]
    # On Windows and in some old virtual environments this list holds the bare prefix too.
    folders += [folder for folder in site.getsitepackages() if folder != sys.prefix]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


@cache
def is_user_file(path: str) -> bool:
    """Whether `path` lies outside the standard library, installed packages and batchyard.

    >>> is_user_file(os.__file__)
    False
    """
    if path.startswith("<frozen "):
        return False
    if {"site-packages", "dist-packages", "lib-dynload"} & set(path.split(os.sep)):
        return False
    return not (os.path.realpath(path) + os.sep).startswith(_installed_folders())


def _is_watched() -> bool:
    return _STARTUP in os.environ.get("PYTHONPATH", "").split(os.pathsep)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "exec":
        _current[0].executed(args[0])
    elif event == "open":
        _current[0].last_opened = args[0]
        if _current[0].reading:
            _current[0].opened(args[0], args[2])
    elif event == "compile" and args[1] == "<string>":
        _current[0].compiled(args[0])


class Untracked:
    """The untracked files of the present call, each with its SHA-256."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._files: dict[str, str] = {}
        self._extensions: dict[str, str] = {}
        self._owner = 0 if _is_watched() else os.getpid()
        """The job's own process. Any other reports through the log."""
        self.served: CodeType | None = None
        """The code that the importer is about to run, which it has accounted for."""
        self.reading = ""
        """While a module is imported whose constants the driver has not seen: its folder."""
        self.last_opened: object = None

    def watch(self) -> None:
        """Hear of all code that this process and its Python children execute from now on."""
        if not _current:
            sys.addaudithook(_audit)
        _current[:] = [self]
        if not _is_watched():
            paths = filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])
            os.environ["PYTHONPATH"] = os.pathsep.join(paths)

    def note(self, path: str, *, is_extension: bool = False) -> bytes:
        """Count a file, and return what it holds."""
        import hashlib

        reading, self.reading = self.reading, ""
        try:
            with open(path, "rb") as file:
                changed, data = os.fstat(file.fileno()).st_mtime_ns, file.read()
            noted = self._extensions if is_extension else self._files
            noted[path] = hashlib.sha256(data).hexdigest()
            if os.getpid() != self._owner and os.path.isdir(_scratch()):
                with open(f"{_scratch()}/{_LOG}", "ab") as log:
                    log.write(os.fsencode(f"{changed} {path}\0"))
        finally:
            self.reading = reading
        return data

    def executed(self, code: object) -> None:
        path = getattr(code, "co_filename", "<")
        if code is not self.served and not path.startswith("<") and _lasts(path):
            self.note(os.path.abspath(path))

    def compiled(self, source: object) -> None:
        """`exec(file.read())` does not name its file, which is the one that was opened last."""
        opened, self.last_opened = self.last_opened, None
        if not (isinstance(opened, str | os.PathLike) and isinstance(source, bytes)):
            return
        with suppress(OSError):
            path = os.path.abspath(os.fsdecode(opened))
            # A staged input counts as an input, and may be gone by the next run.
            if path.startswith(self._root + os.sep) and "/.batchyard/" not in path and _lasts(path):
                with open(path, "rb") as file:  # The text may have lost its carriage returns.
                    if file.read(2 * len(source) + 1).split() == source.split():
                        self.note(path)

    def opened(self, path: object, flags: int) -> None:
        if isinstance(path, int) or flags & os.O_ACCMODE != os.O_RDONLY:
            return
        path = os.path.abspath(os.fsdecode(path))  # type: ignore[arg-type]
        is_near = path.startswith((self._root + os.sep, self.reading + os.sep))
        if is_near and not path.endswith(_CODE_ENDINGS) and _lasts(path):
            self.note(path)

    def take(self) -> tuple[dict[str, str], bool]:
        """Those since the last call, and whether any of them can be loaded anew."""
        if (scratch := _scratch()) and os.access(log := f"{scratch}/{_LOG}", os.F_OK):
            with open(log, "rb") as file:
                entries = set(os.fsdecode(file.read()).split("\0")[:-1])
            for changed, _, path in (entry.partition(" ") for entry in entries):
                if _lasts(path) and self._files.get(path) != "":
                    self.note(path)
                    if str(os.stat(path).st_mtime_ns) != changed:
                        self._files[path] = ""  # It was edited since, so nothing may match.
            os.remove(log)
        files, self._files = self._files, {}
        # An extension cannot be unloaded, so any later call may be using it.
        lasting = {path: digest for path, digest in files.items() if _lasts(path)}
        return lasting | self._extensions, bool(files)


def _scratch() -> str:
    return os.environ.get("BATCHYARD_SCRATCH", "")


def _lasts(path: str) -> bool:
    """Whether this is a file of the user's, and not one that the job made for the moment."""
    path = os.path.abspath(path)
    if not (is_user_file(path) and os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    return not (_scratch() and path.startswith(_scratch() + os.sep))
