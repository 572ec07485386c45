"""Claims and looks in a folder that other machines write to, whose caches may be behind."""

from __future__ import annotations

import contextlib
import os
import time


def claim(path: str, data: bytes = b"") -> bool:
    # Not `makedirs`: an array whose folder was discarded must not come back to life.
    with contextlib.suppress(FileExistsError):
        os.mkdir(os.path.dirname(path))
    try:
        if not (data and _create_whole(path, data)):
            with open(path, "xb", buffering=0) as file:
                file.write(data)
    except FileExistsError:
        return False
    return True


def _create_whole(path: str, data: bytes) -> bool:
    """So that a kill leaves no claim without a name. False where there are no hard links."""
    partial = f"{path}.{os.urandom(4).hex()}"
    with open(partial, "wb", buffering=0) as file:
        file.write(data)
    try:
        os.link(partial, path)
    except FileExistsError:
        raise
    except OSError:
        return False
    finally:
        os.unlink(partial)
    return True


def shows(path: str) -> bool:
    """Whether the file is there. Listing a folder makes NFS forget that it lacked a name."""
    if os.path.lexists(path):
        return True
    folder = os.path.dirname(path)
    try:
        is_listed = shows(folder) and os.path.basename(path) in os.listdir(folder)
        # Other caches list a name while they still deny it to `open`.
        return is_listed and os.path.lexists(path)
    except OSError:
        return False


def wait_for(paths: list[str], seconds: float) -> str | None:
    """Returns a path that did not come."""
    deadline = time.monotonic() + seconds
    for path in paths:
        while not shows(path):
            if time.monotonic() > deadline:
                return path
            time.sleep(0.25)
    return None
