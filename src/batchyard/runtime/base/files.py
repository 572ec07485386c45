"""Digests and stamps of local files and directories, the same for the driver and beside a job.

A digest says what a file holds. A stamp (size, times, inode) only vouches for a known digest.
"""

from __future__ import annotations

import os
import stat
import time
from hashlib import sha256

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Iterator

    from ..protocol.records import Attempt

SMALL = 256 * 1024
"""Bytes that an event loop may read without handing the work to a thread."""
LARGE = 8 * 1024 * 1024
"""Bytes from which a digest is worth computing beside a job, sharing and remembering."""
IGNORED = frozenset({"__pycache__", ".batchyard"})
"""Never part of a directory's contents."""
DIRECTORY = "dir:"
"""How a directory's digest begins."""
LATE = "late:"
"""Begins what stands for a digest that is still to come. For a directory, it follows `DIRECTORY`."""


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def fresh_status(path: str) -> os.stat_result:
    """Like `os.stat`, but opening a file makes NFS ask its server."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def is_text(path: str) -> bool:
    """Whether it can stand in JSON and in the journal. A name that is not UTF-8 cannot."""
    return path.encode(errors="replace").decode() == path


def late_digest(stamp: str, is_directory: bool) -> str:
    return DIRECTORY * is_directory + LATE + stamp


def is_late(digest: str) -> bool:
    return digest.startswith((LATE, DIRECTORY + LATE))


def _tick_of(changed_ns: int) -> float:
    return 0.02 if changed_ns % 1_000_000_000 else 2.0


def is_racy(changed_ns: int, now: float) -> bool:
    """Whether a file could change again without getting a later time."""
    return abs(now - changed_ns / 1e9) < _tick_of(changed_ns)


def await_tick(changed_ns: int) -> None:
    """Wait until any further change of a file would show in its stamp."""
    if is_racy(changed_ns, now := time.time()):
        time.sleep(changed_ns / 1e9 + _tick_of(changed_ns) - now)


def digest_file(path: str, status: os.stat_result, pulse: Callable[[], None] | None = None) -> str:
    """The SHA-256 of a file. A device or a pipe is not read. `pulse` is called for each chunk."""
    if not stat.S_ISREG(status.st_mode):
        return "special"
    descriptor = os.open(path, os.O_RDONLY)
    try:
        digest = sha256()
        size = min(status.st_size + 1024, 1 << 20)
        while chunk := os.read(descriptor, size):
            digest.update(chunk)
            if pulse:
                pulse()
        return digest.hexdigest()
    finally:
        os.close(descriptor)


def walk(top: str, only: Collection[str] | None = None) -> Iterator[tuple[str, os.stat_result]]:
    """All below `top`, by relative path in a fixed order.

    Links are followed if they can be, but not to a folder that they lie in.
    """
    root = os.stat(top)
    stack = [("", frozenset({(root.st_dev, root.st_ino)}))]
    while stack:
        folder, above = stack.pop()
        for name in sorted(os.listdir(f"{top}/{folder}")):
            if name in IGNORED or (only is not None and folder + name not in only):
                continue
            path = f"{top}/{folder}{name}"
            try:
                status = os.stat(path)
            except OSError:
                status = os.lstat(path)
            yield folder + name, status
            if stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in above:
                if not (os.path.islink(path) and _leads_above(path, top)):
                    stack.append((f"{folder}{name}/", above | {(status.st_dev, status.st_ino)}))


def _leads_above(link: str, top: str) -> bool:
    return os.path.realpath(top).startswith(os.path.realpath(link).rstrip("/") + "/")


def mirror(source: str, target: str, place: Callable[[str, str], object]) -> None:
    """Make `target` like `source`, with folders of its own and each file put there by `place`."""
    members = [("", os.stat(source))]
    if os.path.isdir(source):
        members += [("/" + name, status) for name, status in walk(source)]
    os.makedirs(os.path.dirname(target), exist_ok=True)
    for name, status in members:
        if stat.S_ISDIR(status.st_mode):
            os.makedirs(target + name, exist_ok=True)
        elif stat.S_ISREG(status.st_mode) and not os.path.lexists(target + name):
            place(source + name, target + name)


def digest_tree(
    top: str,
    file_digest: Callable[[str, os.stat_result], str] = digest_file,
    only: Collection[str] | None = None,
) -> str:
    """With `only`, as if the directory held no other names."""
    return digest_parts(
        (name, "/" if stat.S_ISDIR(status.st_mode) else file_digest(f"{top}/{name}", status))
        for name, status in walk(top, only)
    )


def digest_parts(parts: Iterable[tuple[str, str]]) -> str:
    """A directory's digest, from each name of its `walk` with a digest, or "/" for a folder."""
    digest = sha256()
    for name, part in parts:
        digest.update(os.fsencode(f"{name}\0{part}\0"))
    return DIRECTORY + digest.hexdigest()


def digest_path(path: str) -> str:
    status = os.stat(path)
    return digest_tree(path) if stat.S_ISDIR(status.st_mode) else digest_file(path, status)


def umask() -> int:
    """This process's umask. For an instant, files that other threads create are private."""
    os.umask(mask := os.umask(0o077))
    return mask


def make_writable(path: str) -> int:
    """Give the owner of a file or folder full use of it. Returns the mode that it had."""
    mode = os.lstat(path).st_mode
    wanted = stat.S_IRWXU if stat.S_ISDIR(mode) else stat.S_IRUSR | stat.S_IWUSR
    if mode & wanted != wanted:
        os.chmod(path, stat.S_IMODE(mode) | wanted)
    return stat.S_IMODE(mode)


class Writable:
    """Within a `with`, a read-only folder can be changed."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __enter__(self) -> None:
        self._mode = make_writable(self._folder)

    def __exit__(self, *exception: object) -> None:
        if self._mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(self._folder, self._mode)


def remove(path: str) -> None:
    """Remove a file or a whole folder, read-only parts too. It need not exist."""
    try:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
    except FileNotFoundError:
        return
    import shutil

    try:
        shutil.rmtree(path, ignore_errors=True)
        if os.path.lexists(path):
            make_writable(path)
            for folder, names, _ in os.walk(path):
                for name in names:
                    make_writable(f"{folder}/{name}")
            shutil.rmtree(path)
    except RecursionError:
        raise OSError(0, "Folders are nested too deeply", path) from None


def write_whole(path: str, data: bytes | Iterable[bytes], make_folder: bool = True) -> None:
    """Write a file that others see whole or not at all."""
    if make_folder:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(partial, "wb") as file:
            file.writelines([data] if isinstance(data, (bytes, bytearray)) else data)
        os.replace(partial, path)
    except OSError:
        remove(partial)
        raise


def blob_path(blobs: str, key: str) -> str:
    return f"{blobs}/{key[:2]}/{key}"


def blobs_read(attempt: Attempt) -> set[str]:
    """The keys of those that its call reads."""
    if not (call := attempt.get("call")):
        return set()
    results = [r["digest"] for r in call.get("results", ()) if r and "data" not in r]
    shared = (*call.get("shared", ()), *attempt.get("provisions", {}).get("blobs", ()))
    return {call["function"], *shared, *results}
