"""Rewrites attempts for a cloud machine, and their outcomes for the driver."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import Counter
from typing import TYPE_CHECKING

from ..base import files
from ..filesystems import FileSystems
from ..filesystems.base import split
from ..pool.host import Host
from ..process import script
from ..protocol import scheme_of
from ..transfer.bucket_workdir import BucketWorkdir
from ..transfer.downloads import folder_of
from ..transfer.transfers import Transfers

if TYPE_CHECKING:
    from ..protocol.records import Attempt, Orders, Outcome

_RETRIES = 14
"""About three minutes' worth, as a job's work is lost with its machine if it is not uploaded."""
_MOST_SPARE_BYTES, _MOST_SPARE_FILES = 1 << 30, 1000
"""Limits on the downloads that are kept for later jobs. The last job's are always kept."""


def _downloads_of(attempt: Attempt) -> set[str]:
    staging = attempt["staging"]
    places = [file[0] for file in (*attempt.get("reads", ()), *attempt.get("files", ()))]
    return {folder_of(staging["cache"], staging["sources"].get(p, p)) for p in places}


def _size_of(folder: str) -> int:
    with contextlib.suppress(OSError):
        return sum(status.st_size for _, status in files.walk(folder))
    return 0


class CloudHost(Host):
    """A machine that shares only a bucket with the driver.

    As a worker's host, it also deletes old downloads, so that its disk does not fill.
    """

    def __init__(self, orders: Orders, folder: str) -> None:
        """`folder` is on this machine's disk. Attempts share the downloads in it."""
        super().__init__()
        self._folder = folder
        library = os.path.normpath(f"{script.package_home()}/../sdk")
        # Our SDK goes before the image's packages, whose versions may not work with it.
        sys.path.insert(0, library)
        self._root = split(orders["runtime"])[0]
        self._identity = {"identity": orders["identity"]} if "identity" in orders else {}
        self._bucket = {"retries": _RETRIES} | orders["bucket"] | self._identity
        filesystems = FileSystems(
            {"gs://": {"rest": True}, self._root: self._bucket}, of_a_job=True
        )
        self._transfers = Transfers(filesystems)
        self._readers: Counter[str] = Counter()
        self._spare: dict[str, int] = {}
        """The sizes of the downloads that no attempt here reads, the oldest first."""
        self._lock = threading.Lock()

    def workdir(self, location: str) -> BucketWorkdir:
        return BucketWorkdir(location, self._transfers)

    def localise(self, attempt: Attempt, sidecar: str = "") -> Attempt:
        """The attempt with this machine's paths. With `sidecar`, another container runs the job."""
        attempt = attempt.copy()
        attempt["folder"] = f"{self._folder}/attempts/{attempt['key']}"
        name = os.path.basename(attempt.get("home", attempt["key"]))
        attempt["home"] = f"{os.path.dirname(self._folder)}/batchyard-{name}"
        provisions = attempt["provisions"] = attempt.get("provisions", {}).copy()
        provisions.setdefault("image", "")
        provisions["placed"] = sidecar
        provisions["packages"] = f"{self._folder}/packages"
        if conda := provisions.get("conda"):
            # Beside the tasks' folders, so that the machine's later tasks find it.
            folder = f"{os.path.dirname(self._folder)}/batchyard-envs-{os.getuid()}"
            provisions["conda"] = conda | {
                "prefix": f"{folder}/{os.path.basename(conda['prefix'])}"
            }
        staging = attempt["staging"] = attempt["staging"].copy()
        staging["cache"] = f"{self._folder}/downloads"
        buckets = staging["buckets"] = dict(staging.get("buckets", {}))
        buckets["gs://"] = buckets.get("gs://", {}) | {"rest": True}
        buckets[self._root] = self._bucket
        kind = f"{scheme_of(self._root)}://"
        buckets[kind] = buckets.get(kind, {}) | self._identity
        if scheme_of(self._root) == "s3" and "region" in self._bucket:
            buckets["s3://"] = {"region": self._bucket["region"]} | buckets.get("s3://", {})
        if "call" in attempt:
            here = {"blobs": f"{self._folder}/blobs", "python": sys.executable}
            attempt["call"] = attempt["call"] | here  # type: ignore[typeddict-item]
        return attempt

    @staticmethod
    def finished(outcome: Outcome) -> Outcome:
        # Untracked imports are files of the image, which the driver cannot check.
        outcome.pop("strays", None)
        if outcome.get("message", "").startswith("raised ModuleNotFoundError"):
            outcome["message"] += " in its image; add the package to requirements"
        return outcome

    def prepare(self, attempt: Attempt) -> Attempt:
        attempt = self.localise(attempt)
        with self._lock:
            for folder in _downloads_of(attempt):
                self._readers[folder] += 1
                self._spare.pop(folder, None)
        return attempt

    def conclude(self, attempt: Attempt, outcome: Outcome) -> None:
        self.finished(outcome)
        latest, spare = _downloads_of(attempt), self._spare
        with self._lock:
            self._readers -= Counter(latest)
            spare |= {folder: _size_of(folder) for folder in latest - self._readers.keys()}
            size = sum(spare.values())
            for folder in [folder for folder in spare if folder not in latest]:
                if size <= _MOST_SPARE_BYTES and len(spare) <= _MOST_SPARE_FILES:
                    break
                size -= spare.pop(folder)
                with contextlib.suppress(OSError):
                    files.remove(folder)
