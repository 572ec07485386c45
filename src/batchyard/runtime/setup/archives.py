"""Carries a conda environment to a machine with no shared disk, and rewrites it for its path there.

An archive's first member says where the environment was, and which files name that path.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import tarfile
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..base import files
from ..base.errors import FailAttempt
from ..protocol import ACTIVATION
from . import prefixes
from .conda import LINKED, check_platform, is_whole

if TYPE_CHECKING:
    from ..base.workdir import Workdir
    from ..protocol.records import Conda
    from ..transfer.transfers import Transfers

_MANIFEST = "batchyard-manifest.json"
_MARKS = (LINKED, ACTIVATION)
_FINISHING_PATIENCE = 600.0
"""Seconds after which a machine no longer waits for another, and finishes the build itself."""


def _members(prefix: str) -> Iterator[str]:
    for folder, folders, names in os.walk(prefix):
        yield from (os.path.relpath(f"{folder}/{name}", prefix) for name in folders + names)


def _mentions(path: str, prefix: bytes) -> bool:
    # Bytecode counts the length of its strings, and Python corrects the path in it by itself.
    if os.path.islink(path) or not os.path.isfile(path) or path.endswith(".pyc"):
        return False
    with open(path, "rb") as file:
        tail = b""
        while chunk := file.read(1 << 22):
            if prefix in tail + chunk:
                return True
            tail = chunk[-len(prefix) :]
    return False


def _for_anybody(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """A job's user is its image's, whoever that may be."""
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def pack(prefix: str, archive: str) -> None:
    """Others see the archive whole or not at all. Hold the lock."""
    names = sorted(_members(prefix))
    mentioning = [name for name in names if _mentions(f"{prefix}/{name}", os.fsencode(prefix))]
    manifest = json.dumps({"prefix": prefix, "mentions": mentioning}).encode()
    partial = f"{archive}.partial"
    try:
        with tarfile.open(partial, "w:gz", compresslevel=1) as tar:
            head = tarfile.TarInfo(_MANIFEST)
            head.size = len(manifest)
            tar.addfile(head, io.BytesIO(manifest))
            for name in names:
                # A mark gets its name back when all else is in place.
                stored = name + ".packed" * (name in _MARKS)
                tar.add(f"{prefix}/{name}", stored, recursive=False, filter=_for_anybody)
        os.replace(partial, archive)
    finally:
        files.remove(partial)


def relocated(data: bytes, old: bytes, new: bytes) -> bytes:
    r"""In a binary file each C string keeps its length, so `new` must not be the longer.

    >>> relocated(b"#!/long/bin/sh", b"/long", b"/a")
    b'#!/a/bin/sh'
    >>> relocated(b"/long/x:/long/y\0rest", b"/long", b"/abc")
    b'/abc/x:/abc/y\x00\x00\x00rest'
    """
    if b"\0" not in data:
        return data.replace(old, new)
    if len(new) > len(old):
        raise FailAttempt("setup", f'the path "{os.fsdecode(new)}" is too long for an environment')
    return re.sub(
        re.escape(old) + rb"[^\0]*",
        lambda found: found[0].replace(old, new).ljust(len(found[0]), b"\0"),
        data,
    )


def unpack(archive: str, prefix: str) -> None:
    """Hold the lock. The environment is then whole, or else linked."""
    with prefixes.making(prefix):
        with tarfile.open(archive, "r|gz") as tar:
            # It is our own, and may hold links to absolute paths.
            tar.extraction_filter = lambda member, path: member
            tar.extractall(prefix)
        os.chmod(prefix, 0o755)
        with open(f"{prefix}/{_MANIFEST}", "rb") as file:
            manifest = json.load(file)
        os.unlink(f"{prefix}/{_MANIFEST}")
        old = manifest["prefix"]
        for name in manifest["mentions"]:
            with open(f"{prefix}/{name}{'.packed' * (name in _MARKS)}", "r+b") as file:
                data = relocated(file.read(), os.fsencode(old), os.fsencode(prefix))
                file.seek(0)
                file.write(data)
                file.truncate()
        for path in [f"{prefix}/{name}" for name in _members(prefix)]:
            if os.path.islink(path) and (target := os.readlink(path)).startswith(old):
                os.unlink(path)
                os.symlink(prefix + target[len(old) :], path)
        for mark in _MARKS:
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{prefix}/{mark}.packed", f"{prefix}/{mark}")


def fetch(conda: Conda, url: str, transfers: Transfers, folder: Workdir) -> None:
    """Make the environment whole on this machine, unless an earlier job has.

    `folder` holds the archive at `url`. One machine claims an unfinished build there, for all.
    """
    prefix = conda["prefix"]
    check_platform(conda["platform"])
    if is_whole(prefix):
        return
    finished, copy = f"{folder.location}/finished", f"{prefix}.download"

    def take(source: str) -> None:
        transfers.download_whole(source, copy)
        unpack(copy, prefix)

    with prefixes.locked(prefix) as lock:
        try:
            if not is_whole(prefix):
                take(finished if transfers.stat(finished) else url)
            if is_whole(prefix):
                return
            deadline = time.monotonic() + _FINISHING_PATIENCE
            while not (transfers.stat(finished) or folder.claim("claim")):
                if time.monotonic() > deadline:
                    break
                transfers.flow.stopped.wait(1)
                transfers.flow.check()
            if transfers.stat(finished):
                take(finished)
                return
            try:
                prefixes.finish(prefix, conda["platform"], lock)
            except FailAttempt:
                files.remove(prefix)
                transfers.remove(f"{folder.location}/claim")
                raise
            pack(prefix, copy)
            packed = transfers.stat(copy)
            assert packed
            transfers.replace(packed, finished)
        finally:
            files.remove(copy)
