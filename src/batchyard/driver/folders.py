"""Clears a job's folders in the workdir: its private output folders, and its checkpoints."""

import contextlib
import os
from functools import partial

from batchyard.journal.layout import Layout
from batchyard.runtime.base import files
from batchyard.runtime.base.loop import Loop


def release(private: str) -> None:
    """Remove a closed attempt's output folder, so that the job's next attempt can take its path."""
    try:
        os.rmdir(private)
    except OSError:
        with contextlib.suppress(OSError):
            files.remove(private)


def keep_outputs(layout: Layout, key: str, private: str) -> None:
    """Put unpublished outputs among the attempt's files, as the job may have moved an input there."""
    with contextlib.suppress(OSError):
        os.makedirs(folder := layout.attempt(key), exist_ok=True)
        os.rename(layout.rebased(private), f"{folder}/outputs")


def drop_checkpoints(layout: Layout, loop: Loop, job: str, keep: str = "") -> None:
    """Remove a job's checkpoints in the background, except that of the fingerprint `keep`."""
    folder = layout.checkpoints(job)
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        if name != keep:
            loop.offload(partial(files.remove, f"{folder}/{name}"), lambda _: None)


def empty_lost(layout: Layout, has_writer: bool) -> list[str]:
    """Remove what lost attempts have written, and the notes of shared hashing. No attempt may be open.

    Their folders stay, as a process of such an attempt may still be running somewhere. Returns a
    note for each that keeps its files too. `has_writer` says that the journal is open for writing.
    """
    with contextlib.suppress(OSError):
        files.remove(layout.digests)
    members = {}
    for name in os.listdir(layout.job_folders) if os.path.isdir(layout.job_folders) else ():
        folder = f"{layout.job_folders}/{name}"
        with contextlib.suppress(OSError):
            if not os.path.islink(folder):
                files.make_writable(folder)
                if names := os.listdir(folder):
                    members[folder] = names
    if not members:
        return []
    from .moved import holding_inputs

    kept = holding_inputs(layout, list(members), is_locked=not has_writer)
    for folder in members.keys() - kept.keys():
        with contextlib.suppress(OSError):
            for member in members[folder]:
                files.remove(f"{folder}/{member}")
    return [
        f'{layout.relative(folder)}: job "{job}" may have moved an input there'
        for folder, job in kept.items()
    ]
