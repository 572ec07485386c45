"""A target: a back end with settings, under a name."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct


class Target(Struct, frozen=True):
    """A target as it was configured, before its back end has checked it."""

    name: str
    backend: str
    settings: Mapping[str, Any] = {}
    """The settings as written. The back end's `Settings` type checks them."""
    defaults: Mapping[str, Any] = {}
    """Job options, as written, for jobs that do not set them."""
    jobs: Sequence[tuple[str, Mapping[str, Any]]] = ()
    """Patterns of names, each with options that replace those jobs' own. Later ones win."""
