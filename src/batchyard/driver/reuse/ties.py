"""Finds what ties a job's result to its name or its project, beyond its fingerprint."""

import contextlib
import os
import re
import stat

from batchyard.core.spec import JobSpec
from batchyard.journal.layout import Layout
from batchyard.runtime.base import files

_NAME = b"BATCHYARD_JOB"
_ABSOLUTE = re.compile(r"(?<![\w}$/:.\"')])[\"']?(/[\w.+/-]+)")
_OUTSIDE = re.compile(r"(?<![\w./])(?:~|\.\.|\$HOME\"?|\$\{HOME\}\"?)/[\w.+/-]+")
_SYSTEM = ("/dev/", "/proc/", "/sys/", "/usr/", "/bin/", "/sbin/", "/lib/", "/etc/")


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


def tie_to_project(spec: JobSpec, layout: Layout) -> str:
    """What the job's result may depend on that a key in the store cannot hold, or ""."""
    options = spec.options
    if options.cwd or options.mounts:
        return f"it has the option {'cwd' if options.cwd else 'mounts'}"
    if uses_its_name(spec, layout):
        return "it uses BATCHYARD_JOB"
    values = [item for param in spec.params for item in param.items if type(item) is str]
    values += (value for _, value in options.env)
    paths = [value for value in values if os.path.isabs(value) and _is_data(value)]
    for text in (spec.script, *values):
        paths += _OUTSIDE.findall(text)
    if call := spec.call:
        paths += map(os.fspath, call.paths)
        cells = spec.shown.whole_arguments.values() if spec.shown else ()
        paths += (c for c in cells if type(c) is str and os.path.isabs(c) and _is_data(c))
    root = layout.root + "/"
    if root in spec.script + options.setup or (call and os.fsencode(root) in call.arguments):
        paths.append(layout.root)
    paths += filter(_is_data, _ABSOLUTE.findall(spec.script))
    return f'it names the path "{paths[0]}", which is not among its inputs' if paths else ""


def _is_data(path: str) -> bool:
    """Whether an absolute path names something that is neither the system's nor a program."""
    if not path.strip("/") or (path + "/").startswith(_SYSTEM) or path.rstrip("/") == "/tmp":
        return False
    return os.path.isdir(path) or (os.path.exists(path) and not os.access(path, os.X_OK))
