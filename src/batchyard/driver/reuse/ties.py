"""Finds what ties a job's result to its name or its project, beyond its fingerprint."""

import contextlib
import os
import stat

from batchyard.core.spec import JobSpec
from batchyard.journal.layout import Layout
from batchyard.runtime.base import files

_NAME = b"BATCHYARD_JOB"


def _holds_name(path: str, status: os.stat_result) -> bool:
    if not stat.S_ISREG(status.st_mode) or status.st_size > files.SMALL:
        return False
    with open(path, "rb") as file:
        return _NAME in file.read()


def uses_its_name(spec: JobSpec, layout: Layout) -> bool:
    """Whether its script, its code or a small one of its `files` mentions `BATCHYARD_JOB`."""
    if _NAME.decode() in spec.script + spec.options.setup:
        return True
    if call := spec.call:
        blobs = (call.function.blob, *call.function.shared, *call.shared)
        if _NAME in call.arguments or any(_NAME in blob.data for blob in blobs):
            return True
    for where in map(layout.absolute, spec.options.files):
        with contextlib.suppress(OSError):
            inside = files.walk(where) if os.path.isdir(where) else ()
            members = [(where, os.stat(where)), *((f"{where}/{n}", s) for n, s in inside)]
            if any(_holds_name(*member) for member in members):
                return True
    return False
