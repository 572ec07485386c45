"""Reads and writes a store's files, in a folder or a bucket. It knows nothing of entries."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator

from batchyard.runtime.filesystems.base import Changed
from batchyard.runtime.protocol import is_url
from batchyard.runtime.transfer.transfers import Transfers

_FICLONE = 0x40049409
PARTIAL = "partial"


def copy_file(source: str, target: str) -> None:
    """By a reflink, where the file system has them."""
    with open(source, "rb") as old, open(target, "wb") as new, contextlib.suppress(OSError):
        fcntl.ioctl(new, _FICLONE, old.fileno())
        return
    shutil.copyfile(source, target)


class Folder:
    """Others see each file whole or not at all. All methods block."""

    def __init__(self, top: str, version: str, transfers: Transfers) -> None:
        self.root, self.transfers, self._top = f"{top}/{version}", transfers, top

    def at(self, name: str) -> str:
        return f"{self.root}/{name}"

    def size(self, name: str) -> int | None:
        found = self.transfers.stat(self.at(name))
        return found.size if found else None

    def sizes(self, folder: str) -> dict[str, int]:
        """Of all files below `folder`, by name. Others may be deleting them meanwhile."""
        found = {}
        for path in self._below(self.at(folder)):
            with contextlib.suppress(FileNotFoundError):
                found[path[len(self.root) + 1 :]] = os.lstat(path).st_size
        return found

    def _below(self, folder: str) -> Iterator[str]:
        def refuse(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        for parent, _, names in os.walk(folder, onerror=refuse):
            yield from (f"{parent}/{name}" for name in names)

    def read(self, name: str) -> bytes | None:
        try:
            with open(self.at(name), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def digest(self, name: str) -> str | None:
        found = self.transfers.stat(self.at(name))
        return self.transfers.digest(found) if found else None

    def fetch(self, name: str, path: str) -> None:
        copy_file(self.at(name), path)

    def write(self, name: str, data: bytes) -> None:
        def fill(path: str) -> None:
            with open(path, "wb") as file:
                file.write(data)

        self.put(name, fill)

    def put(self, name: str, fill: Callable[[str], None]) -> None:
        """`fill` writes the file at the path that it is given, or raises."""
        partial = self.at(f"{PARTIAL}/{os.urandom(8).hex()}")
        try:
            for path in (partial, self.at(name)):
                self._make_folder(os.path.dirname(path))
            fill(partial)
            self._adopt(partial, stat.S_IMODE(os.stat(partial).st_mode) & 0o444)
            os.rename(partial, self.at(name))
        finally:
            with contextlib.suppress(OSError):
                os.unlink(partial)

    def _make_folder(self, folder: str) -> None:
        """With the mode of the store's own, so that whoever may write there may write in it."""
        if folder == self._top:
            os.makedirs(folder, exist_ok=True)
        elif not os.path.isdir(folder):
            self._make_folder(os.path.dirname(folder))
            os.mkdir(new := f"{folder}.{os.urandom(4).hex()}")
            self._adopt(new, stat.S_IMODE(os.stat(self._top).st_mode))
            try:
                os.rename(new, folder)
            except OSError:
                os.rmdir(new)
                if not os.path.isdir(folder):
                    raise

    def _adopt(self, path: str, mode: int) -> None:
        with contextlib.suppress(PermissionError):
            os.chown(path, -1, os.stat(self._top).st_gid)
        os.chmod(path, mode)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.at(name))


class Bucket(Folder):
    """The same under a bucket's prefix."""

    def sizes(self, folder: str) -> dict[str, int]:
        listed = self.transfers.entries(self.at(folder) + "/")
        return {each.location[len(self.root) + 1 :]: each.size for each in listed}

    def read(self, name: str) -> bytes | None:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(FileNotFoundError):
            self.fetch(name, path := f"{folder}/file")
            with open(path, "rb") as file:
                return file.read()
        return None

    def fetch(self, name: str, path: str) -> None:
        if not (found := self.transfers.stat(self.at(name))):
            raise FileNotFoundError(2, "No such object", self.at(name))
        self.transfers.copy(found._replace(executable=False), path)

    def put(self, name: str, fill: Callable[[str], None]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            fill(path := f"{folder}/file")
            self.upload(name, path)

    def upload(self, name: str, location: str) -> None:
        """Within one service the bytes do not pass through this machine."""
        if not (source := self.transfers.stat(location)):
            raise FileNotFoundError(2, "No such file", location)
        # Of two writers at once, either may win.
        with contextlib.suppress(Changed):
            self.transfers.copy(source, self.at(name), self.transfers.stat(self.at(name)))

    def delete(self, name: str) -> None:
        self.transfers.remove(self.at(name))


def place_at(location: str, version: str, transfers: Transfers) -> Folder:
    return (Bucket if is_url(location) else Folder)(location, version, transfers)
