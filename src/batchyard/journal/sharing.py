"""Says who may use a project's `.batchyard/`: its owner, or the Unix group that the settings name."""

import contextlib
import os
import stat
import threading
from collections.abc import Iterator, Sequence

from batchyard.core.errors import InvalidInput

_MARK = "group"
"""A file in a state folder that is shared. Its group is the project's."""


def user_name(uid: int) -> str:
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def require_access(state: str) -> None:
    """Raises `InvalidInput` if the state folder is there, and closed to this user."""
    if os.path.isdir(state) and not os.access(state, os.R_OK | os.X_OK):
        status = os.stat(state)
        owner = user_name(status.st_uid)
        advice = f'{owner} can share it by group = "NAME" at the top of batchyard.toml, and one run'
        if status.st_mode & stat.S_IRGRP:
            advice = "you are not in its group"
        raise InvalidInput(f'"{state}" belongs to {owner}, and is closed to you; {advice}')


def group_of(state: str) -> int | None:
    """The id of the group that shares the state folder, if one does."""
    try:
        return os.stat(f"{state}/{_MARK}").st_gid
    except (FileNotFoundError, NotADirectoryError):
        return None


def share(state: str, group: int | None, workdirs: Sequence[str]) -> None:
    """Open a state folder to `group`, or close it again for None. Only its owner can.

    `workdirs` are those of its batches that lie on other disks.
    """
    if os.geteuid() not in (0, owner := os.stat(state).st_uid):
        raise InvalidInput(
            f'the setting group has changed, and only {user_name(owner)} can apply that to "{state}"'
        )
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{state}/{_MARK}")
    if group is None:
        os.chmod(state, 0o700)
        for workdir in workdirs:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                os.chmod(workdir, 0o700)
        return
    for folder, _, names in (found for top in (state, *workdirs) for found in os.walk(top)):
        for path in (folder, *(f"{folder}/{name}" for name in names)):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                _open_to(path, group)
    os.close(os.open(f"{state}/{_MARK}", os.O_CREAT, 0o660))


def _open_to(path: str, group: int) -> None:
    status = os.lstat(path)
    is_folder = stat.S_ISDIR(status.st_mode)
    # A file with a second name may be one of the user's own.
    if is_folder or (stat.S_ISREG(status.st_mode) and status.st_nlink == 1):
        mode = stat.S_IMODE(status.st_mode)
        os.chown(path, -1, group)
        os.chmod(path, mode | (mode & 0o700) >> 3 | stat.S_ISGID * is_folder)


class _Umask:
    """The process has one, and may run several batches at once."""

    lock, users, before = threading.Lock(), 0, 0


@contextlib.contextmanager
def creating_for_group(state: str) -> Iterator[None]:
    """If the state folder is shared, new files are open to the group, those of jobs too."""
    if group_of(state) is None:
        yield
        return
    with _Umask.lock:
        if not _Umask.users:
            _Umask.before = os.umask(0o007)
            os.umask(_Umask.before & ~0o070)
        _Umask.users += 1
    try:
        yield
    finally:
        with _Umask.lock:
            _Umask.users -= 1
            if not _Umask.users:
                os.umask(_Umask.before)
