"""A target: a back end with settings, under a name."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct


class Target(Struct, frozen=True):
    name: str
    backend: str
    settings: Mapping[str, Any] = {}
    """As written. The back end's `Settings` type checks them."""
    defaults: Mapping[str, Any] = {}
    """Job options, as written, for jobs that do not set them."""
