"""Packs the runtime for machines that have a stock Python image and no package index."""

import io
import marshal
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, find_spec

from batchyard import runtime
from batchyard.runtime.containers import stand_in

_SDKS = {"s3": ("botocore", "jmespath", "dateutil", "six", "urllib3"), "gs": ()}
"""The SDK's packages, all pure Python. Google's are not, so `runtime.filesystems.gcs_rest` does without."""
_SERVICES = ("s3", "sqs", "sts")
_UNCHECKED = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
"""The head of a .pyc that is used without a look at its source's time."""


@cache
def boot_program(scheme: str) -> str:
    """The text of the program that fetches the runtime's archive, and starts it."""
    parts = []
    for name in (f"boot_{scheme}", "boot"):
        with open(f"{runtime.__path__[0]}/cloud/{name}.py") as file:
            parts.append(file.read().split('"""', 2)[2])
    return re.sub(r"\n\s*\n", "\n", "".join(parts)).strip()


def _is_needed(package: str, folder: str) -> bool:
    top, _, rest = folder.partition("/")
    if package == "botocore" and top == "data":
        return rest.partition("/")[0] in ("", *_SERVICES)
    return "__pycache__" not in folder and top != "zoneinfo"


def _files_of(package: str, place: str) -> Iterator[tuple[str, str]]:
    spec = find_spec(package)
    if not (spec and spec.origin):
        return  # Then nothing can be submitted either, and that error says what to install.
    if not spec.submodule_search_locations:
        yield f"{place}/{package}.py", spec.origin
        return
    top = os.path.dirname(spec.origin)
    for folder, folders, names in os.walk(top):
        inner = folder[len(top) + 1 :]
        folders[:] = sorted(f for f in folders if _is_needed(package, os.path.join(inner, f)))
        for name in sorted(names):
            yield os.path.join(place, package.replace(".", "/"), inner, name), f"{folder}/{name}"


@cache
def _files(scheme: str) -> dict[str, str]:
    """The archive's files. Ours go under site-packages, so as not to count as the user's code."""
    found = dict(_files_of(runtime.__name__, "site-packages"))
    found["site-packages/batchyard/__init__.py"] = stand_in.__file__
    found |= _files_of("cloudpickle", "site-packages")
    for package in _SDKS.get(scheme, ()):
        found |= _files_of(package, "sdk")
    return found


@cache
def name_of(scheme: str) -> str:
    digest = sha256(MAGIC_NUMBER)
    for name, path in _files(scheme).items():
        with open(path, "rb") as file:
            digest.update(name.encode() + sha256(file.read()).digest())
    return f"{digest.hexdigest()[:24]}.zip"


def packed(scheme: str) -> bytes:
    """The archive. It holds bytecode, which a stager with a fraction of a core is slow to make."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(
        buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for name, path in _files(scheme).items():
            archive.write(path, name)
            folder, _, file = name.rpartition("/")
            if file.endswith(".py"):
                code = marshal.dumps(SourceFileLoader(name, path).get_code(name))
                cached = f"{folder}/__pycache__/{file[:-3]}.{sys.implementation.cache_tag}.pyc"
                archive.writestr(cached, _UNCHECKED + code)
    return buffer.getvalue()
