"""Makes a shipped attempt true of this machine, and its outcome true of the driver's."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from ..filesystems import FileSystems
from ..filesystems.base import split
from ..process import script
from ..transfer.objects import Objects
from ..transfer.transfers import Transfers

if TYPE_CHECKING:
    from ..protocol.records import Attempt, Orders, Outcome

_RETRIES = 14
"""About three minutes' worth. A job's work goes with its machine if it cannot be stored."""


class Site:
    def __init__(self, orders: Orders, folder: str) -> None:
        """`folder` is on this machine's disk. Attempts share the downloads in it."""
        self._folder = folder
        self._library = os.path.normpath(f"{script.package_home()}/../sdk")
        # Before the image's own packages, whose versions may not go together with these.
        sys.path.insert(0, self._library)
        self._root = split(orders["runtime"])[0]
        self._bucket = {"retries": _RETRIES} | orders["bucket"]
        filesystems = FileSystems(
            {"gs://": {"rest": True}, self._root: self._bucket}, of_a_job=True
        )
        self.objects = Objects(Transfers(filesystems))

    def localise(self, attempt: Attempt, sidecar: str = "") -> Attempt:
        """The job runs in this container, or in the one that attends the folder `sidecar`."""
        attempt = attempt.copy()
        attempt["folder"] = f"{self._folder}/attempts/{attempt['key']}"
        name = os.path.basename(attempt.get("home", attempt["key"]))
        attempt["home"] = f"{os.path.dirname(self._folder)}/batchyard-{name}"
        provisions = attempt["provisions"] = attempt.get("provisions", {}).copy()
        provisions.setdefault("image", "")
        provisions["placed"] = sidecar
        provisions["packages"] = f"{self._folder}/packages"
        staging = attempt["staging"] = attempt["staging"].copy()
        staging["cache"] = f"{self._folder}/downloads"
        buckets = staging["buckets"] = dict(staging.get("buckets", {}))
        buckets["gs://"] = buckets.get("gs://", {}) | {"rest": True}
        buckets[self._root] = self._bucket
        if self._root.startswith("s3:") and "region" in self._bucket:
            buckets["s3://"] = {"region": self._bucket["region"]} | buckets.get("s3://", {})
        if "call" in attempt:
            here = {"blobs": f"{self._folder}/blobs", "python": sys.executable}
            attempt["call"] = attempt["call"] | here  # type: ignore[typeddict-item]
        return attempt

    @staticmethod
    def finished(outcome: Outcome) -> Outcome:
        # The image's own modules count by the image, and the driver could never find them again.
        outcome.pop("strays", None)
        if outcome.get("message", "").startswith("raised ModuleNotFoundError"):
            outcome["message"] += " in its image; add the package to requirements"
        return outcome
