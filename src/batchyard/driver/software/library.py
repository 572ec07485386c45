"""Lets an environment's Python import our runtime, and none of the driver's other packages."""

import contextlib
import os

import cloudpickle

from batchyard import runtime
from batchyard.core.fingerprint import digest
from batchyard.runtime.containers import stand_in


def link_library(parent: str) -> str:
    """Make a folder of links under `parent`, and return it."""
    links = {
        "batchyard/__init__.py": stand_in.__file__,
        "batchyard/runtime": runtime.__path__[0],
        "cloudpickle": cloudpickle.__path__[0],
    }
    # Code in a folder of this name is not taken for the user's own.
    library = f"{parent}/{digest(links)[:24]}/site-packages"
    os.makedirs(f"{library}/batchyard", exist_ok=True)
    for name, target in links.items():
        with contextlib.suppress(FileExistsError):
            os.symlink(target, f"{library}/{name}")
    return library
