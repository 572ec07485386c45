"""The folder of built environments, which projects and users may share.

KEY/  KEY.tar.gz    an environment at its final path; one that is packed for other machines
KEY.lock            held by its builder. Its time is that of the last use
packages-UID/       a user's downloads, which environments link to
"""

import contextlib
import fcntl
import os
import re
import time

from batchyard.runtime.base import files
from batchyard.runtime.protocol.records import Conda
from batchyard.runtime.setup.conda import is_whole
from batchyard.runtime.setup.prefixes import is_linked, locked

UNUSED_DAYS = 30
_AT_ONCE = fcntl.LOCK_EX | fcntl.LOCK_NB
_PACKING_LENGTH = 79
"""Old packages have room for 80 characters, and any machine's path must fit in the room used."""


def folder_of(setting: str, root: str) -> str:
    """The folder that the setting `environments` means."""
    from platformdirs import user_cache_dir

    folder = os.path.expanduser(setting) or f"{user_cache_dir('batchyard')}/envs"
    return os.path.normpath(os.path.join(root, folder))


def archive_of(prefix: str) -> str:
    return f"{prefix}.tar.gz"


def packing_place(prefix: str) -> str:
    """Where an environment is built that is only to be packed."""
    return f"{prefix}.packing".ljust(_PACKING_LENGTH, "_")


def downloads_in(folder: str) -> str:
    return f"{folder}/packages-{os.getuid()}"


def is_built(prefix: str, travels: bool) -> bool:
    """Whether the driver's part is done. A job may still have to finish it."""
    return os.path.exists(archive_of(prefix)) if travels else is_linked(prefix) or is_whole(prefix)


def note_use(prefix: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(f"{prefix}.lock")


def unpack_here(conda: Conda) -> None:
    """For `debug`: an environment that was packed for another machine, at its place in the folder."""
    prefix = conda["prefix"] = conda["archive"].removesuffix(".tar.gz")
    if os.path.exists(conda["archive"]):
        with locked(prefix):
            if not is_built(prefix, travels=False):
                from batchyard.runtime.setup.archives import unpack

                unpack(conda["archive"], prefix)


def _pieces(prefix: str) -> list[str]:
    archive = archive_of(prefix)
    every = (prefix, packing_place(prefix), archive, f"{archive}.partial")
    return [path for path in every if os.path.lexists(path)]


def _is_idle(prefix: str) -> bool:
    is_old = os.path.getmtime(f"{prefix}.lock") < time.time() - UNUSED_DAYS * 86400
    is_left_over = not (is_built(prefix, False) or is_built(prefix, True))
    return is_old or (is_left_over and prefix != downloads_in(os.path.dirname(prefix)))


def unused(folder: str) -> list[str]:
    """What no batch has used lately, and what killed builders have left."""
    found = []
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        prefix = f"{folder}/{name.removesuffix('.lock')}"
        is_ours = re.fullmatch(rf"([0-9a-f]{{16}}|packages-{os.getuid()})\.lock", name)
        if is_ours and _pieces(prefix) and os.access(f"{folder}/{name}", os.W_OK):
            with contextlib.suppress(BlockingIOError), locked(prefix, _AT_ONCE):
                found += [prefix] * _is_idle(prefix)
    return found


def size_of(prefix: str) -> int:
    paths = [
        f"{folder}/{name}"
        for piece in _pieces(prefix)
        for folder, _, names in os.walk(piece)
        for name in names
    ]
    return sum(os.lstat(path).st_size for path in (*paths, *_pieces(prefix)))


def remove(prefix: str) -> bool:
    """Unless it has been taken into use meanwhile."""
    with contextlib.suppress(BlockingIOError), locked(prefix, _AT_ONCE):
        if _is_idle(prefix):
            # The marks go first, so that nothing half removed passes for whole.
            for path in (f"{prefix}/conda-meta", *_pieces(prefix)):
                files.remove(path)
            return True
    return False
