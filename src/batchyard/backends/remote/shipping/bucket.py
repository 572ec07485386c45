"""A workdir in a bucket, for machines that see none of the driver's files."""

import contextlib
import io
import os
import zipfile
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

from batchyard.backends.base import Context
from batchyard.readers.buckets import read_buckets, with_defaults
from batchyard.runtime.base import files
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.filesystems.base import Changed, FileInfo, split
from batchyard.runtime.protocol.records import Attempt, Outcome
from batchyard.runtime.transfer import log_uploads
from batchyard.runtime.transfer.objects import Objects
from batchyard.runtime.transfer.transfers import Transfers

from .uploads import Shipper, for_jobs

_T = TypeVar("_T")
_R = TypeVar("_R")


class Bucket:
    """See `Workdir`. Making one reaches nothing and writes nothing."""

    look_gap = 0.5

    def __init__(
        self, workdir: str, defaults: Mapping[str, Mapping[str, Any]], context: Context
    ) -> None:
        self._workdir, self._defaults, self._context = workdir, defaults, context
        self._listed: dict[str, FileInfo] = {}

    @cached_property
    def _filesystems(self) -> FileSystems:
        written = read_buckets(self._context.layout.root, os.environ)
        return FileSystems(with_defaults(written, self._defaults))

    @cached_property
    def objects(self) -> Objects:
        return Objects(Transfers(self._filesystems))

    @cached_property
    def prefix(self) -> str:
        """The batch's own."""
        return self._context.layout.prefix_in(self._workdir, create=not self._context.read_only)

    @cached_property
    def _shipper(self) -> Shipper:
        return Shipper(self.objects, self._context.layout, self.prefix)

    @property
    def location(self) -> str:
        return f"{self.prefix}/arrays"

    @property
    def runtime(self) -> str:
        """The URL of the archive, which is there once anything has been shipped."""
        return self._shipper.runtime

    @property
    def settings_for_jobs(self) -> dict[str, Any]:
        return for_jobs(self._filesystems.settings_of(split(self._workdir)[0]))

    def _url(self, name: str) -> str:
        return f"{self.location}/{name}".rstrip("/")

    def each(self, work: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        return self.objects.transfers.flow.each(work, items)

    def read(self, name: str) -> bytes | None:
        url = self._url(name)
        return self.objects.read(url, self._listed.pop(url, None))

    def write(self, name: str, data: bytes) -> None:
        self.objects.write(self._url(name), data)

    def claim(self, name: str, data: bytes = b"") -> bool:
        return self.objects.claim(self._url(name), data)

    def names(self, folder: str) -> list[str]:
        transfers, prefix = self.objects.transfers, self._url(folder) + "/"
        names: dict[str, None] = {}
        listed, start, has_more = {}, "", True
        while has_more:
            entries, has_more = transfers.page(prefix, start)
            for entry in entries:
                name, slash, _ = entry.location[len(prefix) :].partition("/")
                names[name], listed[entry.location] = None, entry
                # The next page begins after all that lies under this name.
                start = prefix + name + ("0" if slash else "\x01")
        self._listed = listed
        return list(names)

    def remove(self, folder: str) -> None:
        with contextlib.suppress(OSError):  # The next run removes what is left.
            self.objects.transfers.discard(self._url(folder) + "/")

    def shows(self, location: str) -> bool:
        return True

    def weight(self, attempt: Attempt) -> float | None:
        return self._shipper.weight(attempt)

    def ship(self, attempt: Attempt) -> Attempt:
        return self._shipper.ship(attempt)

    def receive(self, outcome: Outcome) -> None:
        if self._context.read_only or outcome["status"] == "unstarted":
            return
        layout, transfers = self._context.layout, self.objects.transfers
        folder = layout.attempt(outcome["key"])
        url = layout.in_workdir(folder, self.prefix)
        for name in outcome.pop("traces", log_uploads.LOGS):
            with contextlib.suppress(Changed, zipfile.BadZipFile):
                if name == log_uploads.KEPT:
                    data = self.objects.read(f"{url}/{name}") or b""
                    zipfile.ZipFile(io.BytesIO(data)).extractall(folder)
                elif name in log_uploads.LOGS:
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

    def stop(self) -> None:
        if "objects" in self.__dict__:
            self.objects.transfers.flow.stopped.set()

    def erase(self) -> None:
        with contextlib.suppress(OSError):
            Transfers(self._filesystems).discard(self.prefix + "/")
