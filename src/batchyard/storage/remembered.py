"""The digests of large files that the user's runs have seen, in any batch or project."""

import contextlib
import os
import time
from functools import cached_property
from hashlib import sha256

from msgspec import DecodeError, Struct, json

from batchyard.runtime.base import files

AT_RISK = 600.0
"""Seconds for which a file may be in memory only, after it was written."""


class _Entry(Struct):
    stamp: str
    digest: str
    boot: str
    """If the file was new: a restart may have lost its bytes and kept its stamp."""


class Remembered:
    """A small file in the user's cache for each real path. A cache that fails is an empty one."""

    def __init__(self, boot: str) -> None:
        self._boot = boot

    @cached_property
    def _folder(self) -> str:
        from platformdirs import user_cache_dir

        return f"{user_cache_dir('batchyard')}/digests"

    def _file(self, where: str) -> str:
        # A device's number may be another after a restart, but not every file system has an id.
        system = os.statvfs(where).f_fsid or os.stat(where).st_dev
        name = sha256(os.fsencode(f"{system} {os.path.realpath(where)}")).hexdigest()
        return f"{self._folder}/v1/{name[:2]}/{name[2:32]}"

    def _is_private(self) -> bool:
        """Whoever could write there could have stale results reused."""
        status = os.stat(self._folder)
        return status.st_uid == os.geteuid() and not status.st_mode & 0o022

    def recall(self, where: str, stamp: str) -> str:
        """The digest, or ""."""
        with contextlib.suppress(OSError, ValueError, DecodeError), open(self._file(where)) as file:
            entry = json.decode(file.read(), type=_Entry)
            if entry.stamp == stamp and entry.boot in ("", self._boot) and self._is_private():
                return entry.digest
        return ""

    def keep(self, where: str, stamp: str, digest: str, changed_ns: int) -> None:
        boot = self._boot if time.time() < changed_ns / 1e9 + AT_RISK else ""
        with contextlib.suppress(OSError):
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            if self._is_private():
                files.write_whole(self._file(where), json.encode(_Entry(stamp, digest, boot)))
