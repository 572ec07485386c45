"""Finds the store of a location. An SDK is imported only when one of its URLs comes up."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from .base import LocalStore, Store, split

_KINDS = {
    "s3": ("s3", "S3Store"),
    "gs": ("gcs", "GcsStore"),
    "https": ("web", "WebStore"),
    "http": ("web", "WebStore"),
}
_WITHOUT_SDK = ("gcs_rest", "GcsRestStore")
_CLIENTS: dict[Any, Any] = {}


class Stores:
    def __init__(self, settings: Mapping[str, Mapping[str, Any]], of_a_job: bool = False) -> None:
        """`settings` are by bucket, as in "s3://name", or for all of a kind, as in "s3://".

        A process beside a job never changes its credentials, so its stores share their clients.
        """
        self.settings = settings
        self._local = LocalStore("", {}, {})
        self._made: dict[str, Store] = {}
        self._clients = _CLIENTS if of_a_job else {}
        self._making = threading.Lock()

    def settings_of(self, root: str) -> dict[str, Any]:
        scheme = root.partition(":")[0]
        return {**self.settings.get(f"{scheme}://", {}), **self.settings.get(root, {})}

    def of(self, location: str) -> Store:
        if location[0] == "/":
            return self._local
        root = split(location)[0]
        with self._making:
            if root not in self._made:
                scheme = root.partition(":")[0]
                settings = self.settings_of(root)
                is_rest = scheme == "gs" and settings.get("rest")
                module, name = _WITHOUT_SDK if is_rest else _KINDS[scheme]
                kind = getattr(import_module(f".{module}", __name__), name)
                self._made[root] = kind(root, settings, self._clients)
            return self._made[root]
