"""Frees the folders that attempts write their outputs to. `runtime.attempt.folders` takes them."""

import contextlib
import os

from batchyard.journal.layout import Layout
from batchyard.runtime.base import files


def release(private: str) -> None:
    """Free the path for the job's next attempt. The journal must have closed this one."""
    try:
        os.rmdir(private)
    except OSError:
        with contextlib.suppress(OSError):
            files.remove(private)


def empty_retired(layout: Layout) -> None:
    """Remove what lost attempts have written. No attempt may be open.

    Their folders stay, as a process of such an attempt may still be running somewhere.
    """
    for name in os.listdir(layout.homes) if os.path.isdir(layout.homes) else ():
        folder = f"{layout.homes}/{name}"
        with contextlib.suppress(OSError):
            if not os.path.islink(folder):
                files.make_writable(folder)
                for member in os.listdir(folder):
                    files.remove(f"{folder}/{member}")
