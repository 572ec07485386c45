"""Hands out an attempt's folders: at the same paths each time, and never to two attempts at once.

Tools write their command line into their output, so only equal paths give equal bytes. A path is
taken by creating its folder, and is free again once that is gone. The folder of an attempt that was
lost stays, so later attempts take the next path and cannot be reached by it.
"""

from __future__ import annotations

import os

from ..base import files
from ..base.errors import WouldBlock
from ..protocol import SPEC

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt


def take(path: str, mode: int = 0o777) -> str:
    """Create the first of `path`, `path.1`, `path.2` and so on that is not there."""
    folder, number = path, 0
    while True:
        try:
            os.mkdir(folder, mode)
            return folder
        except FileExistsError:
            number += 1
            folder = f"{path}.{number}"
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)


def take_private(attempt: Attempt) -> str:
    """A folder for outputs, which the driver can reach. It is the driver that removes it."""
    return take(f"{attempt.get('home') or attempt['folder']}-outputs")


class Folders:
    """The scratch folders of one runner."""

    def __init__(self, base: str, disk: str = "") -> None:
        """`base` is the runner's own folder. `disk` takes the place of the workdir, if given."""
        self.base, self._disk = base, disk
        self._made = 0
        self._spare: list[str] = []

    def take_slot(self, attempt: Attempt) -> str:
        """A folder with an empty `scratch` in it."""
        if "home" not in attempt:
            if self._spare and "call" in attempt:
                return self._spare.pop()
            self._made += 1
            slot = take(f"{self.base}/{self._made // 1000}/{self._made}")
        elif self._disk:
            slot = take(f"{self._disk}/batchyard-{os.path.basename(attempt['home'])}", 0o700)
        else:
            slot = take(attempt["home"])
        os.mkdir(f"{slot}/scratch")
        return slot

    def give_back(self, attempt: Attempt, slot: str, may_block: bool) -> None:
        if may_block:
            try:
                files.remove(slot)
            except OSError:
                return  # What cannot be removed costs the job its usual path, and not its result.
        elif "home" not in attempt and "call" in attempt:
            # Calls that share an interpreter share a folder too, as a new one costs more than they.
            if os.listdir(f"{slot}/scratch"):
                raise WouldBlock
            self._spare.append(slot)
        else:
            os.rmdir(f"{slot}/scratch")
            os.rmdir(slot)


def _move(folder: str, to: str) -> None:
    import shutil

    if os.path.isdir(folder) and not os.path.islink(folder):
        files.make_writable(folder)
        shutil.move(folder, to)


def keep(attempt: Attempt, slot: str, private: str, retire: bool) -> None:
    """Move a failed attempt's files beside its logs. With `retire`, its path is not used again."""
    folder, scratch = attempt["folder"], f"{slot}/scratch"
    keep_spec(attempt)
    if "script" in attempt:
        files.write_whole(f"{folder}/script", attempt["script"].encode())
    if private:
        _move(private, f"{folder}/outputs")
        if retire:
            os.makedirs(private, exist_ok=True)
    if os.path.isdir(scratch) and os.listdir(scratch):
        _move(scratch, f"{folder}/scratch")
    files.remove(slot)


def keep_spec(attempt: Attempt) -> None:
    import json

    files.write_whole(f"{attempt['folder']}/{SPEC}", json.dumps(attempt).encode())
