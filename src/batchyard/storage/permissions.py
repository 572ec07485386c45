"""Gives a moved output the group, ACL and mode that it would have if it were created in its place.

A rename keeps what a file inherited from the folder that it was created in.
"""

import contextlib
import os
import stat
import struct
import sys
from typing import NamedTuple

_ACCESS, _DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
_OWNER, _GROUP, _MASK, _OTHER = 0x01, 0x04, 0x10, 0x20


class Inheritance(NamedTuple):
    """What a folder passes on to the files that are created in it."""

    group: int | None
    """Its group, if it is setgid."""
    acl: bytes
    """Its default POSIX ACL, if any, as Linux filesystems that."""

    def mode_for(self, requested: int, umask: int) -> int:
        """The mode of a new file for which a program asks `requested`. An ACL replaces the umask."""
        if not self.acl:
            return requested & ~umask
        rights = {tag: bits for tag, bits, _ in struct.iter_unpack("<HHI", self.acl[4:])}
        group = rights.get(_MASK, rights[_GROUP])
        return int(requested & (rights[_OWNER] << 6 | group << 3 | rights[_OTHER]))


def inheritance_of(folder: str) -> Inheritance:
    """If `folder` is not there yet, it will have that of the nearest folder above it."""
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    status, acl = os.stat(folder), b""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            acl = os.getxattr(folder, _DEFAULT)
    # On macOS every folder passes its group on.
    passes_group = status.st_mode & stat.S_ISGID or sys.platform == "darwin"
    return Inheritance(status.st_gid if passes_group else None, acl)


class Relocation(NamedTuple):
    """The way of a file from the folder where it was created to the one where it belongs."""

    old: Inheritance
    new: Inheritance
    umask: int

    def mode_of(self, status: os.stat_result) -> int:
        """A mode that the job did not choose itself follows the new folder."""
        mode = stat.S_IMODE(status.st_mode)
        for requested in (0o666, 0o777):
            if mode & 0o777 == self.old.mode_for(requested, self.umask):
                mode = mode & ~0o777 | self.new.mode_for(requested, self.umask)
                break
        if stat.S_ISDIR(status.st_mode) and sys.platform == "linux":
            mode &= ~stat.S_ISGID if self.old.group is not None else mode
            mode |= stat.S_ISGID * (self.new.group is not None)
        return mode

    def apply(self, top: str) -> None:
        """Raises PermissionError where only a copy can have what the new folder passes on."""
        if self.old == self.new:
            return
        usual = os.stat(os.path.dirname(top)).st_gid
        group = os.getegid() if self.new.group is None else self.new.group
        for path in below(top):
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                continue  # It may be an input under a second name, which `ln` leaves as it is.
            if status.st_gid == usual != group:
                os.lchown(path, -1, group)
            if not stat.S_ISLNK(status.st_mode):
                if self.old.acl != self.new.acl:
                    self._replace_acl(path, stat.S_ISDIR(status.st_mode))
                os.chmod(path, self.mode_of(status))

    def _replace_acl(self, path: str, is_directory: bool) -> None:
        assert sys.platform == "linux"
        for name in (_ACCESS, _DEFAULT) if is_directory else (_ACCESS,):
            if self.new.acl:
                os.setxattr(path, name, self.new.acl)
            elif name in os.listxattr(path):
                os.removexattr(path, name)


def below(top: str) -> list[str]:
    """`top` and all that lies in it, each folder before its contents. No link is followed."""
    paths = [top]
    for path in paths:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            paths += [f"{path}/{name}" for name in sorted(os.listdir(path))]
    return paths
