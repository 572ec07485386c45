"""Uploads what an attempt needs from the driver's machine or another cloud, once. Calls block.

Under the batch's prefix in the workdir:

    inputs/KEY/data      a file or a directory
    inputs/KEY/whole     written last, and only if the original did not change meanwhile
    blobs/               as in the local workdir
    runtime/             the archives from `bundle`
"""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from typing import Any

from batchyard.journal.layout import Layout
from batchyard.runtime.base import files
from batchyard.runtime.base.errors import FailAttempt
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.filesystems.base import Changed, stamp_of
from batchyard.runtime.protocol import is_url
from batchyard.runtime.protocol.records import Attempt, Staging
from batchyard.runtime.transfer.downloads import local_stamp
from batchyard.runtime.transfer.objects import Objects
from batchyard.runtime.transfer.transfers import Transfers

from . import bundle

_OF_THIS_MACHINE = ("profile", "credentials_file")


def for_jobs(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A bucket's settings, for a machine that has an identity of its own."""
    return {name: value for name, value in settings.items() if name not in _OF_THIS_MACHINE}


class Shipper:
    def __init__(self, objects: Objects, layout: Layout, prefix: str) -> None:
        self._objects, self._transfers = objects, objects.transfers
        self._layout, self._prefix = layout, prefix
        self._scheme = prefix.partition(":")[0]
        self._far = ("/", *{"s3://", "gs://"} - {f"{self._scheme}://"})
        """How the locations begin that a job's machine has no means to read."""
        self._relays: dict[str, Transfers] = {}
        self._done: dict[object, str] = {}
        self._locks: defaultdict[object, threading.Lock] = defaultdict(threading.Lock)
        self._looking_up = threading.Lock()

    @property
    def runtime(self) -> str:
        return f"{self._prefix}/runtime/{bundle.name_of(self._scheme)}"

    def _once(self, key: object, work: Callable[[], str]) -> str:
        with self._looking_up:
            lock = self._locks[key]
        with lock:
            if key not in self._done:
                self._done[key] = work()
            return self._done[key]

    def _far_files(self, attempt: Attempt) -> list[tuple[str, str, str]]:
        copied = [(path, "", digest) for path, _, digest in attempt.get("files", ())]
        return [f for f in (*attempt.get("reads", ()), *copied) if f[0].startswith(self._far)]

    def weight(self, attempt: Attempt) -> float:
        """About how many bytes it needs uploaded. A directory may hold any number."""
        return sum(
            float("inf") if digest.startswith(files.DIRECTORY) else int(stamp.partition(":")[0])
            for path, stamp, digest in attempt.get("reads", ())
            if path.startswith(self._far) and (path, stamp, digest) not in self._done
            if digest.startswith(files.DIRECTORY) or stamp.partition(":")[0].isdecimal()
        )

    def ship(self, attempt: Attempt) -> Attempt:
        """Raises `FailAttempt` if a file is no longer what the driver saw."""
        each, attempt = self._transfers.flow.each, attempt.copy()
        self._once("runtime", self._upload_runtime)
        far, given = self._far_files(attempt), attempt.get("staging", {})

        def upload(location: str, stamp: str, digest: str) -> str:
            if not is_url(location):
                return self._upload_input(location, stamp, digest)
            return self._relay(self._relay_for(given.get("buckets", {})), location, stamp, digest)

        urls = each(lambda file: self._once(file, partial(upload, *file)), far)
        private = self._layout.in_workdir(attempt["folder"], self._prefix)
        staging: Staging = {
            "sources": {file[0]: url for file, url in zip(far, urls, strict=True)},
            "buckets": {name: for_jobs(b) for name, b in given.get("buckets", {}).items()},
            "logs": private,
        }
        if "interval" in given:
            staging["interval"] = given["interval"]
        if "makes" in attempt:
            staging["outputs"] = [f"{private}/outputs/{made[0]}" for made in attempt["makes"]]
        if blobs := files.blobs_read(attempt):
            staging["blobs"] = f"{self._prefix}/blobs"
            each(lambda key: self._once(key, partial(self._upload_blob, key)), blobs)
        attempt["staging"] = staging
        return attempt

    def _upload_runtime(self) -> str:
        if not self._transfers.stat(self.runtime):
            self._objects.write(self.runtime, bundle.packed(self._scheme))
        return self.runtime

    def _upload_blob(self, key: str) -> str:
        url = files.blob_path(f"{self._prefix}/blobs", key)
        if not self._transfers.stat(url):
            path = files.blob_path(self._layout.blobs, key)
            if not (blob := self._transfers.stat(path)):
                raise FailAttempt("setup", f'"{path}" is missing from the workdir')
            self._objects.replace(blob, url)
        return url

    def _upload_input(self, path: str, stamp: str, digest: str) -> str:
        if digest == "special":
            raise FailAttempt(
                "setup", f'its input "{path}" is a device or a pipe, so it cannot be sent'
            )
        transfers, slash = self._transfers, "/" * digest.startswith(files.DIRECTORY)
        changed = FailAttempt("void", f'its input "{path}" changed after it was looked at')
        if not os.path.exists(path):
            raise changed
        before, listing = local_stamp(path), transfers.listing(path + slash)
        # A digest leaves out the x bits, and a copy must have them.
        programs = sorted(name for name, entry in listing.items() if entry.executable)

        def copy(target: str) -> None:
            if before != stamp and files.digest_path(path) != digest:
                raise changed
            transfers.copy_all(listing, target + slash)
            if not os.path.exists(path) or local_stamp(path) != before:
                raise changed

        return self._store([digest, *programs], copy)

    def _relay_for(self, buckets: Mapping[str, Mapping[str, Any]]) -> Transfers:
        """With an attempt's settings, among which are the other cloud's credentials."""
        with self._looking_up:
            if (key := repr(buckets)) not in self._relays:
                self._relays[key] = Transfers(FileSystems(buckets), self._layout.workdir)
                self._relays[key].flow = self._transfers.flow
            return self._relays[key]

    def _relay(self, transfers: Transfers, url: str, stamp: str, digest: str) -> str:
        """It passes through this machine's disk, file by file."""
        slash = "/" * digest.startswith(files.DIRECTORY)

        def copy(target: str) -> None:
            listing = transfers.listing(url + slash)
            with contextlib.suppress(Changed):
                if listing and stamp in ("", stamp_of(url + slash, listing)):
                    transfers.copy_all(listing, target + slash)
                    return
            raise FailAttempt("void", f'its input "{url}" changed after it was looked at')

        # A listing does not show the x bits, so equal contents elsewhere are not the same.
        return self._store([digest, url], copy)

    def _store(self, identity: list[str], copy: Callable[[str], None]) -> str:
        """The URL of an input. Unless it is whole there, `copy` is given that to fill."""
        key = sha256(os.fsencode("\0".join(identity))).hexdigest()[:40]
        transfers, folder = self._transfers, f"{self._prefix}/inputs/{key}"

        def store() -> str:
            there = transfers.listing(f"{folder}/")
            if "whole" not in there:
                transfers.flow.each(transfers.delete, there.values())
                copy(f"{folder}/data")
                self._objects.write(f"{folder}/whole", b"")
            return f"{folder}/data"

        return self._once(folder, store)
