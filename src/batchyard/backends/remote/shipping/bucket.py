"""Uploads what attempts need from this machine or another cloud, once, and fetches their logs.

Under the batch's prefix in the workdir:

    inputs/KEY/data      a file or a directory
    inputs/KEY/whole     written last, and only if the original did not change meanwhile
    blobs/               as in the local workdir
    runtime/             the archives from `bundle`
"""

import contextlib
import io
import os
import threading
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from hashlib import sha256
from typing import Any

from batchyard.backends.base import Context
from batchyard.readers.buckets import read_buckets, with_defaults
from batchyard.runtime.base import files
from batchyard.runtime.base.errors import FailAttempt
from batchyard.runtime.base.walks import local_stamp
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.filesystems.base import Changed, split, stamp_of
from batchyard.runtime.protocol import LOGS, is_url, is_web, scheme_of
from batchyard.runtime.protocol.records import Attempt, Outcome, Staging
from batchyard.runtime.transfer import log_uploads
from batchyard.runtime.transfer.bucket_workdir import WHOLE, BucketWorkdir
from batchyard.runtime.transfer.transfers import Transfers

from ..provider import Shipper
from . import bundle

_OF_THIS_MACHINE = ("profile", "credentials_file", "host", "ssh", "folder")


def _for_jobs(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A bucket's settings, for a machine that has an identity of its own."""
    return {name: value for name, value in settings.items() if name not in _OF_THIS_MACHINE}


def _archive_of(attempt: Attempt) -> str:
    conda = attempt.get("provisions", {}).get("conda")
    return conda.get("archive", "") if conda else ""


class BucketShipper(Shipper):
    """Ships attempts through a workdir in a bucket. Making one reaches nothing and writes nothing."""

    def __init__(
        self, workdir: str, defaults: Mapping[str, Mapping[str, Any]], context: Context
    ) -> None:
        """`defaults` are the provider's `bucket_settings`."""
        super().__init__(context.layout, workdir)
        self._defaults, self._read_only = defaults, context.read_only
        self._scheme = scheme_of(workdir)
        self._relays: dict[str, Transfers] = {}
        self._done: dict[object, str] = {}
        self._locks: defaultdict[object, threading.Lock] = defaultdict(threading.Lock)
        self._looking_up = threading.Lock()

    @cached_property
    def transfers(self) -> Transfers:
        written = read_buckets(self.layout.root, os.environ)
        return Transfers(FileSystems(with_defaults(written, self._defaults)))

    @cached_property
    def prefix(self) -> str:
        """The URL of this batch's own part of the workdir."""
        return self.layout.prefix_in(self.url, create=not self._read_only)

    @property
    def runtime(self) -> str:
        """The URL of the runtime's archive, which is there once anything has been shipped."""
        return f"{self.prefix}/runtime/{bundle.name_of(self._scheme)}"

    @property
    def settings_for_jobs(self) -> dict[str, Any]:
        return _for_jobs(self.transfers.filesystems.settings_of(split(self.url)[0]))

    def _once(self, key: object, work: Callable[[], str]) -> str:
        with self._looking_up:
            lock = self._locks[key]
        with lock:
            if (done := self._done.get(key)) is None:
                done = self._done[key] = work()
            return done

    def _is_far(self, location: str) -> bool:
        """Whether a job's machine cannot read it."""
        return scheme_of(location) != self._scheme and not is_web(location)

    def _far_files(self, attempt: Attempt) -> list[tuple[str, str, str]]:
        copied = [(path, "", digest) for path, _, digest in attempt.get("files", ())]
        return [f for f in (*attempt.get("reads", ()), *copied) if self._is_far(f[0])]

    def weight(self, attempt: Attempt) -> float:
        """About how many bytes it needs uploaded. A directory may hold any number."""
        if (archive := _archive_of(attempt)) and archive not in self._done:
            return float("inf")
        return sum(
            float("inf") if digest.startswith(files.DIRECTORY) else int(stamp.partition(":")[0])
            for path, stamp, digest in attempt.get("reads", ())
            if self._is_far(path) and (path, stamp, digest) not in self._done
            if digest.startswith(files.DIRECTORY) or stamp.partition(":")[0].isdecimal()
        )

    def ship(self, attempt: Attempt) -> Attempt:
        """Raises `FailAttempt` if a file is no longer what the driver saw."""
        each, attempt = self.transfers.flow.each, attempt.copy()
        self._once("runtime", self._upload_runtime)
        far, given = self._far_files(attempt), attempt.get("staging", {})

        def upload(location: str, stamp: str, digest: str) -> str:
            if not is_url(location):
                return self._upload_input(location, stamp, digest)
            return self._relay(self._relay_for(given.get("buckets", {})), location, stamp, digest)

        urls = each(lambda file: self._once(file, partial(upload, *file)), far)
        private = self.layout.in_workdir(attempt["folder"], self.prefix)
        staging: Staging = {
            "sources": {file[0]: url for file, url in zip(far, urls, strict=True)},
            "buckets": {name: _for_jobs(b) for name, b in given.get("buckets", {}).items()},
            "logs": private,
        }
        if archive := _archive_of(attempt):
            staging["sources"][archive] = self._once(
                archive, partial(self._upload_archive, archive)
            )
        if "interval" in given:
            staging["interval"] = given["interval"]
        if "makes" in attempt:
            staging["outputs"] = [f"{private}/outputs/{made[0]}" for made in attempt["makes"]]
        if blobs := files.blobs_read(attempt):
            staging["blobs"] = f"{self.prefix}/blobs"
            each(lambda key: self._once(key, partial(self._upload_blob, key)), blobs)
        attempt["staging"] = staging
        return attempt

    def receive(self, outcome: Outcome) -> None:
        if self._read_only or outcome["status"] == "unstarted":
            return
        layout, transfers = self.layout, self.transfers
        folder = layout.attempt(outcome["key"])
        url = layout.in_workdir(folder, self.prefix)
        for name in outcome.pop("traces", LOGS):
            with contextlib.suppress(Changed, zipfile.BadZipFile):
                if name == log_uploads.KEPT:
                    data = transfers.read(f"{url}/{name}") or b""
                    zipfile.ZipFile(io.BytesIO(data)).extractall(folder)
                elif name in LOGS:
                    transfers.download_whole(f"{url}/{name}", f"{folder}/{name}")
                    outcome["logged"] = True
        if (result := outcome.get("result")) and "data" not in result:
            path = files.blob_path(layout.blobs, result["digest"])
            try:
                if not os.path.exists(path):
                    blob = files.blob_path(f"{self.prefix}/blobs", result["digest"])
                    transfers.download_whole(blob, path)
            except Changed as error:
                del outcome["result"]
                outcome["status"], outcome["message"] = "lost", f"its result {error}"

    def has_arrived(self, outcome: Outcome) -> bool:
        return True

    def close(self, erase: bool) -> None:
        if "transfers" in self.__dict__:
            self.transfers.flow.stopped.set()
        if erase:
            with contextlib.suppress(OSError):
                BucketWorkdir(self.prefix, Transfers(self.transfers.filesystems)).remove("")

    def _upload_runtime(self) -> str:
        if not self.transfers.stat(self.runtime):
            folder, _, name = self.runtime.rpartition("/")
            BucketWorkdir(folder, self.transfers).write(name, bundle.packed(self._scheme))
        return self.runtime

    def _upload_archive(self, path: str) -> str:
        """Its name says what it holds."""
        if not (listing := self.transfers.listing(path)):
            raise FailAttempt("setup", f'its environment "{path}" was removed; run the batch again')
        return self._upload_once(
            [os.path.basename(path)], partial(self.transfers.copy_all, listing)
        )

    def _upload_blob(self, key: str) -> str:
        url = files.blob_path(f"{self.prefix}/blobs", key)
        if not self.transfers.stat(url):
            path = files.blob_path(self.layout.blobs, key)
            if not (blob := self.transfers.stat(path)):
                raise FailAttempt("setup", f'"{path}" is missing from the workdir')
            self.transfers.replace(blob, url)
        return url

    def _upload_input(self, path: str, stamp: str, digest: str) -> str:
        if digest == "special":
            raise FailAttempt(
                "setup", f'its input "{path}" is a device or a pipe, so it cannot be sent'
            )
        transfers, slash = self.transfers, "/" * digest.startswith(files.DIRECTORY)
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

        return self._upload_once([digest, *programs], copy, digest)

    def _relay_for(self, buckets: Mapping[str, Mapping[str, Any]]) -> Transfers:
        """Transfers with an attempt's bucket settings, which name the other cloud's credentials."""
        with self._looking_up:
            if (key := repr(buckets)) not in self._relays:
                self._relays[key] = Transfers(FileSystems(buckets), self.layout.workdir)
                self._relays[key].flow = self.transfers.flow
            return self._relays[key]

    def _relay(self, transfers: Transfers, url: str, stamp: str, digest: str) -> str:
        """Copy an input from another cloud, through this machine's disk, file by file."""
        slash = "/" * digest.startswith(files.DIRECTORY)

        def copy(target: str) -> None:
            listing = transfers.listing(url + slash)
            with contextlib.suppress(Changed):
                if listing and stamp in ("", stamp_of(url + slash, listing)):
                    transfers.copy_all(listing, target + slash)
                    return
            raise FailAttempt("void", f'its input "{url}" changed after it was looked at')

        # A listing does not show the x bits, so equal contents elsewhere are not the same.
        return self._upload_once([digest, url], copy)

    def _upload_once(
        self, identity: list[str], copy: Callable[[str], object], digest: str = ""
    ) -> str:
        """The URL of an input's copy. `copy` is called to fill it, unless it is whole already."""
        key = sha256(os.fsencode("\0".join(identity))).hexdigest()[:40]
        folder = f"{self.prefix}/inputs/{key}"

        def upload() -> str:
            self._fill(folder, digest, copy)
            return f"{folder}/data"

        return self._once(folder, upload)

    def _fill(self, folder: str, digest: str, copy: Callable[[str], object]) -> None:
        """`digest` is what the copy must come to, if that is known."""
        transfers = self.transfers
        there = transfers.listing(f"{folder}/")
        if WHOLE not in there:
            transfers.flow.each(transfers.delete, there.values())
            copy(f"{folder}/data")
            BucketWorkdir(folder, transfers).write(WHOLE, b"")
