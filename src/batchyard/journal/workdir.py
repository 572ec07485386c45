"""Puts a batch's workdir on another disk. `work` is then a link, so no path or fingerprint changes."""

import os
import re

from batchyard.runtime.base import files

from .layout import Layout, layouts_in
from .sharing import group_of


def _linked(layout: Layout) -> str:
    """Where a link that we made leads, or "". The user may have made one too."""
    target = os.readlink(layout.workdir) if os.path.islink(layout.workdir) else ""
    return target if re.search(r"-[0-9a-f]{12}$", target) else ""


def on_other_disks(root: str) -> list[str]:
    """The workdirs that a project's batches link to. Those of a copy's original are left out."""
    links = ((layout, _linked(layout)) for layout in layouts_in(root))
    return [to for layout, to in links if os.path.basename(to) == layout.own_name(create=False)]


def _make(layout: Layout, folder: str) -> None:
    """Like `.batchyard/`, it is private unless the project is shared with a group."""
    if not os.path.isdir(folder):
        os.makedirs(folder, mode=0o700)
        if (group := group_of(layout.state)) is not None:
            os.chown(folder, -1, group)
            os.chmod(folder, 0o2770)


def disown(layout: Layout) -> None:
    """In a copy of a project, drop the link to the original's workdir."""
    if (target := _linked(layout)) and os.path.basename(target) != layout.own_name(create=False):
        os.unlink(layout.workdir)


def make(layout: Layout) -> None:
    """Make the workdir if it is not there, as after a purge."""
    if os.path.islink(layout.workdir):
        disown(layout)
    if target := _linked(layout):
        if os.path.isdir(os.path.dirname(target)):
            _make(layout, target)
        else:
            os.unlink(layout.workdir)  # This machine may lack that disk. `move` links it again.
    os.makedirs(layout.workdir, exist_ok=True)


def is_in(layout: Layout, parent: str) -> bool:
    return os.path.dirname(_linked(layout)) == parent


def move(layout: Layout, parent: str) -> None:
    """Move the workdir, with all it holds, into `parent`. No attempt may be open."""
    import shutil

    old, new = os.path.realpath(layout.workdir), f"{parent}/{layout.own_name()}"
    _make(layout, new)
    if os.path.samefile(old, new):
        return
    for name in os.listdir(old):
        source, copy = f"{old}/{name}", f"{new}/{name}"
        files.remove(copy)
        if os.path.isdir(source):
            shutil.copytree(source, copy, symlinks=True)
        else:
            shutil.copy2(source, copy)
    remove(layout)
    os.symlink(new, layout.workdir)


def remove(layout: Layout) -> None:
    if target := _linked(layout):
        files.remove(target)
    files.remove(layout.workdir)
