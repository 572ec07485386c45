"""Makes `hailtop.batch` and `hailtop.fs` ours, for `batchyard run --hail` and its Python jobs."""

import importlib
import os
import sys
from importlib.util import find_spec
from types import ModuleType

from . import fs

_SUBMODULES = ("backend", "batch", "batch_pool_executor", "exceptions", "job", "resource", "utils")
_STAND_IN = os.path.join(os.path.dirname(__file__), "stand_in")
"""Holds a `hailtop` that calls `install`. A Python job finds it, as it gets our `sys.path`."""


def install() -> None:
    """Where Hail is installed, its other modules stay its own."""
    sys.path[:] = [folder for folder in sys.path if folder != _STAND_IN]
    if find_spec("hailtop"):
        top = importlib.import_module("hailtop")
    else:
        top = sys.modules["hailtop"] = ModuleType("hailtop")
        top.__path__ = []
    # Hail's query library imports the modules below hailtop.fs.
    vars(fs)["__path__"] = [f"{folder}/fs" for folder in top.__path__]
    for name, module in (("batch", sys.modules[__package__]), ("fs", fs)):
        sys.modules[f"hailtop.{name}"] = vars(top)[name] = module
    for name in _SUBMODULES:
        sys.modules[f"hailtop.batch.{name}"] = sys.modules[f"{__package__}.{name}"]
    sys.path.insert(1, _STAND_IN)
