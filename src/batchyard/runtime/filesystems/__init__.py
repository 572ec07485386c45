"""Finds the file system of a location. An SDK is imported only when one of its URLs comes up."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from ..protocol import is_url, scheme_of
from .base import FileSystem, LocalFiles, split

_KINDS = {
    "s3": ("s3", "S3"),
    "gs": ("gcs", "GcsSdk"),
    "ssh": ("ssh", "Ssh"),
    "https": ("web", "Web"),
    "http": ("web", "Web"),
}
_WITHOUT_SDK = ("gcs_rest", "GcsRest")
_CLIENTS: dict[Any, Any] = {}


class FileSystems:
    """The file system of each location, made at first use with its bucket's settings."""

    def __init__(self, settings: Mapping[str, Mapping[str, Any]], of_a_job: bool = False) -> None:
        """`settings` are by bucket, as in "s3://name", or for all of a kind, as in "s3://".

        A process beside a job never changes its credentials, so its file systems share clients.
        """
        self.settings = settings
        self._local = LocalFiles("", {}, {})
        self._made: dict[str, FileSystem] = {}
        self._clients = _CLIENTS if of_a_job else {}
        self._making = threading.Lock()

    def settings_of(self, root: str) -> dict[str, Any]:
        scheme = scheme_of(root)
        return {**self.settings.get(f"{scheme}://", {}), **self.settings.get(root, {})}

    def of(self, location: str) -> FileSystem:
        if not is_url(location):
            return self._local
        root = split(location)[0]
        with self._making:
            if root not in self._made:
                scheme = scheme_of(root)
                settings = self.settings_of(root)
                is_rest = scheme == "gs" and settings.get("rest")
                module, name = _WITHOUT_SDK if is_rest else _KINDS[scheme]
                kind = getattr(import_module(f".{module}", __name__), name)
                self._made[root] = kind(root, settings, self._clients)
            return self._made[root]
