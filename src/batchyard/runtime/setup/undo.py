"""Notes what an attempt sets up outside its folders, so that whoever survives can take it down.

A note is written before the thing is made, and every step can be repeated.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress

from ..base import files

_PATIENCE = 60.0


class Undo:
    def __init__(self, base: str, key: str) -> None:
        """`base` is the runner's folder."""
        self._path = f"{base}/undo/{key}"

    def note(self, verb: str, *words: str) -> int:
        """Note "run" and a command, or "remove" or "rmdir" and a path. Returns its place."""
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        with open(self._path, "ab") as file:
            place = file.tell()
            file.write(json.dumps([verb, *words]).encode() + b"\n")
        return place

    def forget(self, place: int) -> None:
        """Drop the last note."""
        os.truncate(self._path, place)

    def carry_out(self) -> None:
        with suppress(OSError):
            with open(self._path, "rb") as file:
                notes = file.read().split(b"\n")[:-1]
            for note in reversed(notes):
                with suppress(OSError, ValueError):
                    _carry_out(*json.loads(note))
            os.unlink(self._path)


def _carry_out(verb: str, *words: str) -> None:
    if verb == "remove":
        files.remove(words[0])
    elif verb == "rmdir":
        os.rmdir(words[0])
    else:
        from subprocess import DEVNULL, TimeoutExpired, run

        with suppress(TimeoutExpired):
            run(words, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, cwd="/", timeout=_PATIENCE)


def undo_all(base: str) -> None:
    """For a runner that died."""
    with suppress(FileNotFoundError):
        for key in os.listdir(f"{base}/undo"):
            Undo(base, key).carry_out()
