"""Uploads what an attempt needs from the driver's machine, once and by content. Calls block.

Under the batch's prefix in the workdir:

    inputs/KEY/data      a file or a directory
    inputs/KEY/whole     written last, and only if the original did not change meanwhile
    blobs/               as in the local workdir
    runtime/             the archives from `bundle`
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from typing import Any

from batchyard.journal.layout import Layout
from batchyard.runtime import files
from batchyard.runtime.downloads import local_stamp
from batchyard.runtime.formats import Attempt, Staging
from batchyard.runtime.objects import Objects
from batchyard.runtime.staging import Refusal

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

    @staticmethod
    def _local_files(attempt: Attempt) -> list[tuple[str, str, str]]:
        copied = [(path, "", digest) for path, _, digest in attempt.get("files", ())]
        return [file for file in (*attempt.get("reads", ()), *copied) if file[0][0] == "/"]

    def weight(self, attempt: Attempt) -> float:
        """About how many bytes it needs uploaded. A directory may hold any number."""
        return sum(
            float("inf") if digest.startswith(files.DIRECTORY) else int(stamp.partition(":")[0])
            for path, stamp, digest in attempt.get("reads", ())
            if path[0] == "/" and (path, stamp, digest) not in self._done
            if digest.startswith(files.DIRECTORY) or stamp.partition(":")[0].isdecimal()
        )

    def ship(self, attempt: Attempt) -> Attempt:
        """Raises `Refusal` if a file is no longer what the driver saw."""
        each, attempt = self._transfers.flow.each, attempt.copy()
        self._once("runtime", self._upload_runtime)
        local = self._local_files(attempt)
        urls = each(lambda file: self._once(file, partial(self._upload_input, *file)), local)
        private = self._layout.in_workdir(attempt["folder"], self._prefix)
        given = attempt.get("staging", {})
        staging: Staging = {
            "sources": {file[0]: url for file, url in zip(local, urls, strict=True)},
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
                raise Refusal("setup", f'"{path}" is missing from the workdir')
            self._objects.replace(blob, url)
        return url

    def _upload_input(self, path: str, stamp: str, digest: str) -> str:
        if digest == "special":
            raise Refusal(
                "setup", f'its input "{path}" is a device or a pipe, so it cannot be sent'
            )
        transfers, slash = self._transfers, "/" * digest.startswith(files.DIRECTORY)
        changed = Refusal("void", f'its input "{path}" changed after it was looked at')
        if not os.path.exists(path):
            raise changed
        before, listing = local_stamp(path), transfers.listing(path + slash)
        # A digest leaves out the x bits, and a copy must have them.
        programs = sorted(name for name, entry in listing.items() if entry.executable)
        key = sha256(os.fsencode("\0".join([digest, *programs]))).hexdigest()[:40]
        folder = f"{self._prefix}/inputs/{key}"

        def upload() -> str:
            there = transfers.listing(f"{folder}/")
            if "whole" not in there:
                if before != stamp and files.digest_path(path) != digest:
                    raise changed
                transfers.flow.each(transfers.delete, there.values())
                transfers.copy_all(listing, f"{folder}/data{slash}")
                if not os.path.exists(path) or local_stamp(path) != before:
                    raise changed
                self._objects.write(f"{folder}/whole", b"")
            return f"{folder}/data"

        return self._once(folder, upload)
