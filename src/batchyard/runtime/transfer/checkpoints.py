"""Keeps a checkpoint folder in a bucket, such that a sync that is cut short spoils nothing.

Files are stored under their digests. An index, which is written last, says which belong together.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat

from .. import protocol
from ..base import files
from ..base.errors import CallFailed
from ..filesystems.base import Changed, FileInfo, Listing
from .transfers import Transfers, require_safe_name

_INDEX = "index.json"


class Checkpoint:
    """One job's checkpoint: a local folder, and its copy in a bucket."""

    def __init__(self, url: str, folder: str) -> None:
        self._url, self._folder, self._spare = url + "/", folder, f"{folder}.sync"
        self._stored: Listing = {}
        self._index: dict[str, str] = {}
        """By relative path: the name of its object, or "" for a folder."""
        self._stamps: dict[str, str] = {}

    def restore(self, transfers: Transfers) -> None:
        os.makedirs(self._folder, exist_ok=True)
        self._stored = transfers.listing(self._url)
        if _INDEX not in self._stored:
            return
        transfers.copy_all({"": self._stored[_INDEX]}, path := f"{self._spare}/{_INDEX}")
        try:
            with open(path, "rb") as file:
                index = protocol.parsed(file.read(), self._url)["files"]
        except protocol.NewerFormat as error:
            raise CallFailed(str(error)) from None
        except (ValueError, KeyError, TypeError):
            raise CallFailed(f'"{self._url}{_INDEX}" is damaged; delete it to start anew') from None
        if not all(name in self._stored for name in index.values() if name):
            return  # A part of it was deleted, and none is safer than some.
        for relative, name in index.items():
            require_safe_name(relative, self._url + _INDEX)
            if not name:
                os.makedirs(f"{self._folder}/{relative}", exist_ok=True)
        wanted = {relative: self._stored[name] for relative, name in index.items() if name}
        transfers.copy_all(wanted, self._folder + "/")
        self._index = index
        self._stamps = {name: files.stamp_of(status) for name, status in files.walk(self._folder)}

    def sync(self, transfers: Transfers) -> None:
        """Upload what has changed. The job may be writing meanwhile."""
        try:
            self._sync(transfers)
        except Changed:
            # A sync was cut short, so the bucket holds more than was known.
            self._stored = transfers.listing(self._url)
            self._sync(transfers)

    def _sync(self, transfers: Transfers) -> None:
        index, stamps, changed = self._snapshot()
        new = {name: entry for name, entry in changed.items() if name not in self._stored}
        self._stored |= transfers.copy_all(new, self._url)
        if index != self._index:
            data = json.dumps(protocol.versioned(files=index)).encode()
            files.write_whole(path := f"{self._spare}/{_INDEX}", data)
            transfers.flow.expect(len(data))
            self._stored[_INDEX] = transfers.copy(
                FileInfo(path, len(data), ""), self._url + _INDEX, self._stored.get(_INDEX)
            )
        self._index, self._stamps = index, stamps
        unused = self._stored.keys() - {_INDEX, *index.values()}
        transfers.flow.each(transfers.delete, [self._stored.pop(name) for name in unused])
        files.remove(self._spare)

    def _snapshot(self) -> tuple[dict[str, str], dict[str, str], Listing]:
        """Copy what has changed, as an upload is too slow to read a file that is in use."""
        for tries_left in (2, 1, 0):
            index, stamps, changed = {}, {}, {}
            files.remove(self._spare)
            os.makedirs(self._spare)
            with contextlib.suppress(FileNotFoundError):
                for relative, status in files.walk(self._folder):
                    if stat.S_ISDIR(status.st_mode):
                        index[relative] = ""
                    elif stat.S_ISREG(status.st_mode):
                        stamps[relative] = files.stamp_of(status)
                        if stamps[relative] == self._stamps.get(relative):
                            index[relative] = self._index[relative]
                        else:
                            index[relative], entry = self._copy(relative, status)
                            changed[index[relative]] = entry
                # A job that never stops writing gets what a crash would have left.
                if not tries_left or all(
                    files.stamp_of(os.stat(f"{self._folder}/{relative}")) == stamp
                    for relative, stamp in stamps.items()
                ):
                    return index, stamps, changed
        raise CallFailed("its files kept vanishing while they were read")

    def _copy(self, relative: str, status: os.stat_result) -> tuple[str, FileInfo]:
        copy, executable = f"{self._spare}/copy", bool(status.st_mode & stat.S_IXUSR)
        shutil.copyfile(f"{self._folder}/{relative}", copy)
        name = files.digest_path(copy) + ".x" * executable
        os.rename(copy, path := f"{self._spare}/{name}")
        return name, FileInfo(path, os.path.getsize(path), "", executable=executable)
