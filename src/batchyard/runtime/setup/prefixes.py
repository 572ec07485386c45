"""The last steps in making a conda environment's folder, which need the platform that it is for.

An environment is made at its final path, by whoever holds the lock beside it.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..base import files
from ..process.script import quote
from ..protocol import ACTIVATION
from .conda import LINKED
from .order import output_of

if TYPE_CHECKING:
    from ..protocol.records import Conda

_LOADERS = {
    "linux-64": "/lib64/ld-linux-x86-64.so.2",
    "linux-aarch64": "/lib/ld-linux-aarch64.so.1",
    "linux-ppc64le": "/lib64/ld64.so.2",
}
_NO_GLIBC = (
    "batchyard: conda's programs need glibc, which an image such as Alpine or BusyBox lacks; "
    "use one such as debian:stable-slim"
)


@contextlib.contextmanager
def locked(path: str, how: int = fcntl.LOCK_EX) -> Iterator[int]:
    """Hold `path`.lock. A child that is given the descriptor holds it on, should this process die."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(f"{path}.lock", "a+b") as file:
        try:
            fcntl.flock(file, how)
        except BlockingIOError:
            raise
        except OSError as error:
            cause = f"{error.strerror}; choose another folder with the setting environments"
            raise OSError(error.errno, f"cannot be locked: {cause}", file.name) from None
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


@contextlib.contextmanager
def making(prefix: str) -> Iterator[None]:
    """Clears away what a killed maker has left, and what a failure within leaves. Hold the lock."""
    files.remove(prefix)
    try:
        yield
    except BaseException:
        files.remove(prefix)
        raise


def note_linked(prefix: str, packages: list[tuple[str, str, str]]) -> bool:
    """`packages` are name, version and build number, in order. Returns whether any has a script."""
    scripted = [each for each in packages if os.path.exists(_post_link(prefix, each[0]))]
    files.write_whole(f"{prefix}/{LINKED}", json.dumps(scripted).encode())
    return bool(scripted)


def is_linked(prefix: str) -> bool:
    return os.path.exists(f"{prefix}/{LINKED}")


def _post_link(prefix: str, package: str) -> str:
    return f"{prefix}/bin/.{package}-post-link.sh"


def finish(prefix: str, platform: str, lock: int) -> None:
    """Run the post-link scripts, and declare the environment whole."""
    from shutil import which

    with open(f"{prefix}/{LINKED}", "rb") as file:
        packages = json.load(file)
    # If this process is killed, the scripts must not be run again on what they have half done.
    os.unlink(f"{prefix}/{LINKED}")
    path = f"{prefix}/bin:{os.environ.get('PATH', os.defpath)}"
    for name, version, number in packages:
        variables = {"PKG_NAME": name, "PKG_VERSION": version, "PKG_BUILDNUM": number}
        variables |= {"PREFIX": prefix, "CONDA_PREFIX": prefix, "PATH": path}
        output_of(
            [which("bash") or "sh", _post_link(prefix, name)],
            f'the post-link script of "{name}" failed',
            env=os.environ | variables,
            cwd=prefix,
            pass_fds=[lock],
        )
    files.write_whole(f"{prefix}/{ACTIVATION}", os.fsencode(_activation(prefix, platform)))


def _activation(prefix: str, platform: str) -> str:
    variables = {"CONDA_PREFIX": prefix, "CONDA_DEFAULT_ENV": prefix, "PYTHONNOUSERSITE": "1"}
    settings = f"{glob.escape(prefix)}/etc/conda"
    for path in sorted(glob.glob(f"{settings}/env_vars.d/*.json")):
        with open(path, "rb") as file:
            variables |= json.load(file)
    lines = [f"export {quote(f'{name}={text}')}" for name, text in variables.items()]
    lines += [f'export PATH={quote(f"{prefix}/bin")}:"$PATH"', "unset PYTHONHOME"]
    if platform in _LOADERS and _has_compiled_programs(prefix):
        lines.append(f"[ -e {_LOADERS[platform]} ] || {{ echo {quote(_NO_GLIBC)} >&2; exit 1; }}")
    lines += [f". {quote(path)}" for path in sorted(glob.glob(f"{settings}/activate.d/*.sh"))]
    return "\n".join([*lines, ""])


def _has_compiled_programs(prefix: str) -> bool:
    for path in glob.glob(f"{glob.escape(prefix)}/bin/*"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if file.read(4) == b"\x7fELF":
                return True
    return False


def finish_here(conda: Conda) -> None:
    """For a job on a shared disk, whose driver has another platform. The first to come does it."""
    prefix = conda["prefix"]
    if os.path.isdir(prefix):
        with locked(prefix) as lock:
            if is_linked(prefix):
                finish(prefix, conda["platform"], lock)
