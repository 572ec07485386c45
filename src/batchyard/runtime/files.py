"""Digests and stamps of local files and directories, the same for the driver and beside a job.

A digest says what a file holds. A stamp (size, times, inode) only vouches for a known digest.
"""

from __future__ import annotations

import os
import stat
from hashlib import sha256

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .formats import Attempt

SMALL = 256 * 1024
"""Bytes that an event loop may read without handing the work to a thread."""
IGNORED = frozenset({"__pycache__", ".batchyard"})
"""Never part of a directory's contents."""
DIRECTORY = "dir:"
"""How a directory's digest begins."""


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def digest_file(path: str, status: os.stat_result) -> str:
    """The SHA-256 of a file. A device or a pipe is not read."""
    if not stat.S_ISREG(status.st_mode):
        return "special"
    descriptor = os.open(path, os.O_RDONLY)
    try:
        digest = sha256()
        size = min(status.st_size + 1024, 1 << 20)
        while chunk := os.read(descriptor, size):
            digest.update(chunk)
        return digest.hexdigest()
    finally:
        os.close(descriptor)


def walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """All below `top`, by relative path in a fixed order. Links are followed if they can be."""
    root = os.stat(top)
    stack = [("", frozenset({(root.st_dev, root.st_ino)}))]
    while stack:
        folder, above = stack.pop()
        for name in sorted(os.listdir(f"{top}/{folder}")):
            if name in IGNORED:
                continue
            path = f"{top}/{folder}{name}"
            try:
                status = os.stat(path)
            except OSError:
                status = os.lstat(path)
            yield folder + name, status
            if stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in above:
                stack.append((f"{folder}{name}/", above | {(status.st_dev, status.st_ino)}))


def digest_tree(top: str, file_digest: Callable[[str, os.stat_result], str] = digest_file) -> str:
    digest = sha256()
    for name, status in walk(top):
        part = "/" if stat.S_ISDIR(status.st_mode) else file_digest(f"{top}/{name}", status)
        digest.update(os.fsencode(f"{name}\0{part}\0"))
    return DIRECTORY + digest.hexdigest()


def stamp_tree(top: str) -> tuple[str, int]:
    """A stamp of all that is in a directory, and the time of its latest change in nanoseconds."""
    digest, latest = sha256(), 0
    for name, status in walk(top):
        part = "/" if stat.S_ISDIR(status.st_mode) else stamp_of(status)
        digest.update(os.fsencode(f"{name}\0{part}\0"))
        latest = max(latest, status.st_ctime_ns)
    return digest.hexdigest()[:32], latest


def digest_path(path: str) -> str:
    status = os.stat(path)
    return digest_tree(path) if stat.S_ISDIR(status.st_mode) else digest_file(path, status)


def remove(path: str) -> None:
    """Remove a file or a whole folder, read-only parts too. It need not exist."""
    try:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
    except FileNotFoundError:
        return
    import shutil

    shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        os.chmod(path, 0o700)
        for folder, names, _ in os.walk(path):
            for name in names:
                if not os.path.islink(f"{folder}/{name}"):
                    os.chmod(f"{folder}/{name}", 0o700)
        shutil.rmtree(path)


def write_whole(path: str, data: bytes) -> None:
    """Write a file that others see whole or not at all."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(partial, "wb") as file:
            file.write(data)
        os.replace(partial, path)
    except OSError:
        remove(partial)
        raise


def blob_path(blobs: str, key: str) -> str:
    return f"{blobs}/{key[:2]}/{key}"


def blobs_read(attempt: Attempt) -> set[str]:
    """The keys of those that its call reads. Without an image, shared values are not among them."""
    if not (call := attempt.get("call")):
        return set()
    results = [r["digest"] for r in call.get("results", ()) if r and "data" not in r]
    return {call["function"], *attempt.get("provisions", {}).get("blobs", ()), *results}
