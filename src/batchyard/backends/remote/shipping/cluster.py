"""Ships attempts to a cluster over SSH. Its workdir is laid out as one in a bucket.

The cluster's nodes see that workdir as a folder, so they download nothing: `runtime.cluster.host`.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from batchyard.backends.base import Context
from batchyard.runtime.base import files
from batchyard.runtime.base.errors import FailAttempt
from batchyard.runtime.base.workdir import FolderWorkdir, Workdir
from batchyard.runtime.filesystems.base import Changed, split
from batchyard.runtime.filesystems.flow import Flow
from batchyard.runtime.filesystems.ssh_link import Link, link_to
from batchyard.runtime.protocol import is_web, scheme_of
from batchyard.runtime.protocol.records import Attempt, Outcome
from batchyard.runtime.transfer.bucket_workdir import WHOLE

from .bucket import BucketShipper

_T = TypeVar("_T")
_R = TypeVar("_R")


def path_of(url: str) -> str:
    return "/" + split(url)[1]


class LinkWorkdir(Workdir):
    """A `FolderWorkdir` on the cluster. No call is repeated: a lost link is `RetryLater`."""

    gap = FolderWorkdir.gap

    def __init__(self, location: str, link: Link) -> None:
        self.location = location
        self._call = partial(link.call, "workdir", location)

    def each(self, work: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        return Flow().each(work, items)

    def read(self, name: str) -> bytes | None:
        data: bytes | None = self._call("read", name)
        return data

    def write(self, name: str, data: bytes) -> None:
        self._call("write", name, data)

    def claim(self, name: str, data: bytes = b"") -> bool:
        return bool(self._call("claim", name, data))

    def names(self, folder: str) -> list[str]:
        return list(self._call("names", folder))

    def names_in(self, folders: list[str]) -> list[list[str]]:
        return list(self._call("names_in", folders))

    def sizes(self, folder: str, depth: int) -> dict[str, int]:
        return dict(self._call("sizes", folder, depth))

    def remove(self, *names: str) -> None:
        self._call("remove", *names)


class ClusterShipper(BucketShipper):
    """Making one reaches nothing and writes nothing."""

    def __init__(
        self, workdir: str, defaults: Mapping[str, Mapping[str, Any]], context: Context
    ) -> None:
        super().__init__(workdir, defaults, context)
        self._settings = defaults[split(workdir)[0]]
        self.link = link_to(self._settings)
        self._arrived: set[str] = set()
        """The keys of the outcomes that `receive` has dealt with, until `has_arrived` is asked."""

    @property
    def packages(self) -> str:
        """The folder on the cluster from which its nodes import our runtime."""
        return f"{path_of(self.runtime).removesuffix('.zip')}/site-packages"

    def _is_far(self, location: str) -> bool:
        """The cluster has no cloud's SDK, so objects pass through this machine."""
        if scheme_of(location) != "ssh":
            return not is_web(location)
        named = self.transfers.filesystems.settings_of(split(location)[0])
        return bool(named.get("host") != self._settings["host"])

    def _patiently(self, operation: str, *arguments: object) -> Any:
        request = partial(self.link.call, operation, *arguments)
        return self.transfers.flow.tried(self.transfers.filesystems.of(self.url), request)

    def version_fault(self, version: str) -> str | None:
        """Why the cluster's Python cannot load a function that was pickled by `version`."""
        about = self.link.about()
        if about["version"] == version:
            return None
        return (
            f'"{about["python"]}" on {self._settings["host"]} is Python {about["version"]}, and a '
            f"function needs the driver's {version}; name that in the target's setting python"
        )

    def ship(self, attempt: Attempt) -> Attempt:
        self.link.holders.add(self)
        own = {"image", "conda"} & attempt.get("provisions", {}).keys() or "setup" in attempt
        if "call" in attempt and not own:
            if fault := self.version_fault(attempt["call"]["version"]):
                raise FailAttempt("setup", fault)
        attempt = super().ship(attempt)
        staging = attempt["staging"]
        staging["buckets"] = {name: b for name, b in staging["buckets"].items() if is_web(name)}
        return attempt

    def _upload_runtime(self) -> str:
        self._patiently("make private", path_of(self.prefix))
        archive = path_of(super()._upload_runtime())
        self._patiently("unpack", archive, os.path.dirname(self.packages))
        return self.runtime

    def _fill(self, folder: str, digest: str, copy: Callable[[str], object]) -> None:
        """A job can write to an input here, and a site can purge it, so its note has its stamp."""
        seal = partial(
            self._patiently, "seal", f"{path_of(folder)}/data", f"{path_of(folder)}/{WHOLE}"
        )
        if seal(None):
            return
        # What a broken upload has left is gone on with. Only if that goes wrong is it removed.
        with contextlib.suppress(Changed):
            copy(f"{folder}/data")
            if seal(digest):
                return
        self._patiently("workdir", path_of(folder), "remove", "")
        copy(f"{folder}/data")
        if not seal(digest):
            raise FailAttempt("void", "one of its inputs changed while it was uploaded")

    def receive(self, outcome: Outcome) -> None:
        if outcome["status"] == "void":
            self._done.clear()  # It may have written to a copy, which must then be sent again.
        if self._fetch_if_shown(outcome):
            self._arrived.add(outcome["key"])

    def has_arrived(self, outcome: Outcome) -> bool:
        if outcome["key"] not in self._arrived:
            return self._fetch_if_shown(outcome)
        self._arrived.discard(outcome["key"])
        return True

    def _fetch_if_shown(self, outcome: Outcome) -> bool:
        """The login node may see a node's files late."""
        prefix = path_of(self.prefix)
        folder = self.layout.in_workdir(self.layout.attempt(outcome["key"]), prefix)
        paths = [path_of(made[0]) for made in outcome.get("outputs", ()) if made]
        paths += [f"{folder}/{name}" for name in outcome.get("traces", ())]
        if (result := outcome.get("result")) and "data" not in result:
            paths.append(files.blob_path(f"{prefix}/blobs", result["digest"]))
        if paths and not self.link.call("shows", paths):
            return False
        super().receive(outcome)
        outcome["traces"] = []
        return True

    def close(self, erase: bool) -> None:
        super().close(erase=False)
        self.link.holders.discard(self)
        if erase and self.link.was_reached:
            LinkWorkdir(path_of(self.prefix), self.link).discard("")
