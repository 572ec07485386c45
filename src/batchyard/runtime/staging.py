"""The files of an attempt on this machine: its folders before, its outputs after."""

from __future__ import annotations

import os
import stat
from collections import deque

from . import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .formats import Attempt, Status

TOLD = "attempt.json"
"""In a failed attempt's folder: what it was told, from which `debug` rebuilds it."""


class Refusal(Exception):
    """The attempt fails, for a reason that its process does not show."""

    def __init__(self, status: Status, message: str) -> None:
        self.status, self.message = status, message


class Slow(Exception):
    """The work is too much for the event loop. Nothing has been changed."""


class Folders:
    """Hands out empty folders, and uses them again: a new one costs a fifth of a short job."""

    def __init__(self, base: str) -> None:
        self.base = base
        self._made = 0
        self._slots: list[str] = []
        self._privates: deque[str] = deque()

    def fresh(self) -> str:
        """A path that nothing has used."""
        self._made += 1
        return f"{self.base}/{self._made // 1000}/{self._made}"

    def take_slot(self) -> str:
        """A folder with an empty `scratch` in it."""
        if self._slots:
            return self._slots.pop()
        slot = self.fresh()
        os.makedirs(f"{slot}/scratch")
        return slot

    def take_private(self) -> str:
        """A folder for outputs. An earlier one is free once the driver has moved them out."""
        if self._privates:
            folder = self._privates.popleft()
            try:
                if not os.listdir(folder):
                    return folder
                self._privates.append(folder)
            except OSError:
                pass
        folder = self.fresh()
        os.makedirs(folder)
        return folder

    def give_back(self, slot: str, private: str) -> None:
        if slot:
            self._slots.append(slot)
        if private:
            self._privates.append(private)


def make_folders(attempt: Attempt, private: str) -> None:
    for relative, is_directory, _ in attempt.get("makes", ()):
        if is_directory or "/" in relative:
            path = f"{private}/{relative}"
            os.makedirs(path if is_directory else os.path.dirname(path), exist_ok=True)
    if "checkpoint" in attempt:
        os.makedirs(attempt["checkpoint"], exist_ok=True)
    if "cwd" in attempt and not os.path.isdir(attempt["cwd"]):
        raise Refusal("setup", f'its cwd "{attempt["cwd"]}" is not a folder')


def copy_project_file(source: str, copy: str) -> None:
    """A copy, not a link: a job runs what was fingerprinted, and cannot reach what lies beside."""
    import shutil

    copy = os.path.normpath(copy)
    if os.path.isdir(source):
        os.makedirs(copy, exist_ok=True)
        for name, status in files.walk(source):
            if stat.S_ISDIR(status.st_mode):
                os.makedirs(f"{copy}/{name}", exist_ok=True)
            elif stat.S_ISREG(status.st_mode):
                shutil.copy2(f"{source}/{name}", f"{copy}/{name}")
    elif not os.path.exists(copy):
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        shutil.copy2(source, copy)


def copy_project_files(attempt: Attempt, scratch: str) -> None:
    for source, relative, digest in attempt["files"]:
        copy_project_file(source, f"{scratch}/{relative}")
        if files.digest_path(source) != digest:
            raise Refusal("void", f'"{source}" changed as the job started')


def _check_inputs(attempt: Attempt, patient: bool) -> None:
    for path, stamp, digest in attempt["reads"]:
        try:
            status = os.stat(path)
            if files.stamp_of(status) == stamp or digest == "special":
                continue
            if not patient:
                raise Slow
            if stat.S_ISDIR(status.st_mode) and files.stamp_tree(path)[0] == stamp:
                continue
            if files.digest_path(path) == digest:
                continue
        except FileNotFoundError:
            message = (
                f'its input "{path}" was moved or deleted while it ran; '
                "if the job moved it, it is among the attempt's files"
            )
            raise Refusal("setup", message) from None
        raise Refusal(
            "void", f'its input "{path}" changed while it ran; a job must not write to its inputs'
        )


def _detach_link(path: str, output: str, doomed: tuple[str, ...]) -> None:
    """Make a link that an output holds survive publishing: its own folders are about to go."""
    import shutil

    target = os.path.realpath(path)
    inside = target.startswith(output + "/")
    if not os.path.exists(target):
        return
    os.unlink(path)
    if inside:
        os.symlink(os.path.relpath(target, os.path.dirname(path)), path)
    elif target.startswith(doomed):
        if os.path.isdir(target):
            shutil.copytree(target, path)
        else:
            shutil.copy2(target, path)
    elif path == output and os.path.isdir(target):
        # A link in a directory output's place is the user's, and a rerun replaces what it leads to.
        os.mkdir(path)
        for name in set(os.listdir(target)) - files.IGNORED:
            os.symlink(os.path.realpath(f"{target}/{name}"), f"{path}/{name}")
    else:
        os.symlink(target, path)


def _digest_with_care(attempt: Attempt, path: str, slot: str, private: str) -> str:
    downloads = [attempt["staging"]["cache"]] if "staging" in attempt else []
    doomed = tuple([os.path.realpath(folder) + "/" for folder in (slot, private, *downloads)])
    if "checkpoint" in attempt:
        doomed += (os.path.realpath(attempt["checkpoint"]),)
    real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    if os.path.islink(real):
        _detach_link(real, real, doomed)
    elif os.path.isdir(real):
        for folder, folders, names in os.walk(real):
            for name in folders + names:
                if os.path.islink(f"{folder}/{name}"):
                    _detach_link(f"{folder}/{name}", real, doomed)
    return files.digest_path(path)


def _digest_outputs(
    attempt: Attempt, slot: str, private: str, patient: bool
) -> list[tuple[str, str] | None]:
    outputs: list[tuple[str, str] | None] = []
    for relative, is_directory, optional in attempt["makes"]:
        path = f"{private}/{relative}"
        if not patient:
            try:
                status = os.lstat(path)
            except OSError:
                raise Slow from None
            if is_directory or not stat.S_ISREG(status.st_mode) or status.st_size > files.SMALL:
                raise Slow
            outputs.append((path, files.digest_file(path, status)))
        elif optional and (not os.path.exists(path) or (is_directory and not os.listdir(path))):
            outputs.append(None)
        elif not os.path.exists(path):
            raise Refusal("missing-output", _describe_missing(attempt, relative, slot))
        elif is_directory not in (None, os.path.isdir(path)):
            cause = "is not a directory" if is_directory else "is a directory; end its path in /"
            raise Refusal("missing-output", f'its output "{relative}" {cause}')
        else:
            outputs.append((path, _digest_with_care(attempt, path, slot, private)))
    return outputs


def _describe_missing(attempt: Attempt, relative: str, slot: str) -> str:
    message = f'it ended well, but did not write its output "{os.path.basename(relative)}"'
    if os.path.exists(f"{slot}/scratch/{os.path.basename(relative)}"):
        message += ", only a file of that name in its scratch folder"
    for name, value in attempt["outputs"].items():
        if value == relative:
            variable = f'"${name}"' if "script" in attempt else f"its argument {name}"
            return f"{message}; write to {variable}"
    return message


def collect(
    attempt: Attempt, slot: str, private: str, patient: bool
) -> list[tuple[str, str] | None]:
    """After a process has ended well: check its inputs, digest its outputs, empty its folders."""
    if "reads" in attempt:
        if not patient and len(attempt["reads"]) > 200:
            raise Slow
        _check_inputs(attempt, patient)
    outputs = _digest_outputs(attempt, slot, private, patient) if private else []
    scratch = f"{slot}/scratch"
    if not patient:
        try:
            if os.listdir(scratch) or (private and len(os.listdir(private)) != len(outputs)):
                raise Slow
        except OSError:
            raise Slow from None
        return outputs
    files.remove(scratch)
    os.makedirs(scratch)
    if private:
        made = [output[0][len(private) + 1 :] for output in outputs if output]
        for name in set(os.listdir(private)) - {path.partition("/")[0] for path in made}:
            files.remove(f"{private}/{name}")
    return outputs


def keep(attempt: Attempt, slot: str, private: str) -> None:
    """After a failure: move all that the attempt had to its folder, for inspection."""
    import shutil

    folder = attempt["folder"]
    os.makedirs(folder, exist_ok=True)
    if private and os.path.isdir(private):
        shutil.move(private, f"{folder}/outputs")
    scratch = f"{slot}/scratch"
    if os.path.isdir(scratch) and os.listdir(scratch):
        shutil.move(scratch, f"{folder}/scratch")
    files.remove(slot)
    if "script" in attempt:
        files.write_whole(f"{folder}/script", attempt["script"].encode())
    keep_told(attempt)


def keep_told(attempt: Attempt) -> None:
    import json

    files.write_whole(f"{attempt['folder']}/{TOLD}", json.dumps(attempt).encode())
