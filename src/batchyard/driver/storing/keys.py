"""A job's key in the store: its fingerprint, without what only says where its project keeps files."""

import os
import sys
from collections.abc import Callable, Sequence
from hashlib import sha256

from msgspec import json

from batchyard.core.spec import JobSpec, Variable
from batchyard.runtime.containers.engines import is_file_image
from batchyard.runtime.protocol import machine
from batchyard.storage.contents import Contents

from ..state import Check
from ..temps.removed import REMOVED, UNMADE

_BY_PATH = ('input "', 'file "', "list of ")


def unpinned_image(spec: JobSpec) -> str:
    """Why the job's image has no digest that is known before it runs, or ""."""
    image = spec.options.image
    if not image or "@sha256:" in image or is_file_image(image):
        return ""
    return f'its image "{image}" is a tag, which can move; pin it as NAME@sha256:DIGEST'


def _without_folders(variables: Sequence[Variable], content: Callable[[str], object]) -> object:
    return [
        (
            variable.name,
            variable.shape,
            variable.keys,
            [
                (
                    os.path.basename(f.path),
                    f.suffixes,
                    f.directory,
                    f.optional,
                    [*map(content, f.members)],
                )
                for f in variable.items
            ],
        )
        for variable in variables
    ]


def key_of(spec: JobSpec, check: Check, contents: Contents, packages: object) -> str:
    """The same for a job's replicates. "" if an input's bytes are unknown. May raise `WouldBlock`."""
    digests = {path: seen[1] for path, seen in check.seen.items() if seen}
    if any(each in ("special", REMOVED) or each.startswith(UNMADE) for each in digests.values()):
        return ""
    fingerprint, options = json.decode(check.fingerprint), spec.options
    parts = {name: part for name, part in fingerprint.items() if not name.startswith(_BY_PATH)}
    parts["inputs"] = _without_folders(spec.inputs, digests.get)
    parts["outputs"] = _without_folders(spec.outputs, lambda path: None)
    parts["files"] = [(path, options.files_folder, digests.get(path)) for path in options.files]
    parts["packages"] = packages
    parts["platform"] = (machine()[1], sys.version_info[:2] if spec.call else None)
    if options.image and is_file_image(options.image):
        if not (image := contents.look(os.path.normpath(os.path.expanduser(options.image)))):
            return ""
        parts["option image"] = image[1]
    return sha256(json.encode(parts, order="sorted")).hexdigest()


def numbered(key: str, number: int) -> str:
    """The key of one replicate."""
    return sha256(f"{key} {number}".encode()).hexdigest()
