"""Checks and digests what a job has written to its private folder, and makes it fit to publish."""

from __future__ import annotations

import os
import stat

from ..base import files
from ..base.errors import FailAttempt, WouldBlock
from ..base.walks import local_stamp
from ..base.workdir import files_below

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt

    _Made = list[tuple[str, str] | None]


def make_folders(attempt: Attempt, private: str) -> None:
    for relative, is_directory, _ in attempt.get("makes", ()):
        if is_directory or "/" in relative:
            path = f"{private}/{relative}"
            os.makedirs(path if is_directory else os.path.dirname(path), exist_ok=True)


def _lies_in(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


class Outputs:
    """The outputs of a job that has ended well."""

    def __init__(self, attempt: Attempt, slot: str, private: str) -> None:
        self.warnings: list[str] = []
        self.stamps: dict[str, str] = {}
        self._attempt, self._slot, self._private = attempt, slot, private

    def collect_quickly(self) -> _Made:
        """For small plain files with nothing beside them. Raises `WouldBlock` or OSError otherwise."""
        made: _Made = []
        for relative, is_directory, _ in self._attempt["makes"]:
            status = os.lstat(path := f"{self._private}/{relative}")
            if is_directory or not stat.S_ISREG(status.st_mode) or status.st_size > files.SMALL:
                raise WouldBlock
            made.append((path, files.digest_file(path, status)))
        mode = os.lstat(self._private).st_mode
        is_usual = stat.S_ISDIR(mode) and mode & stat.S_IWUSR
        if not is_usual or set(os.listdir(self._private)) != {m[0] for m in self._attempt["makes"]}:
            raise WouldBlock
        return made

    def collect(self) -> _Made:
        """The location and digest of each. Whatever else lies in the private folder is removed."""
        private, makes = self._private, self._attempt["makes"]
        for folder in {private, *(os.path.dirname(f"{private}/{each[0]}") for each in makes)}:
            if os.path.islink(folder):
                raise FailAttempt("missing-output", "it put a link in place of its outputs' folder")
            os.makedirs(folder, exist_ok=True)
            files.make_writable(folder)
        from ..base.hashing import digest_paths

        paths = [self._collect(*each) for each in makes]
        digests = digest_paths(filter(None, paths))
        self.stamps = {p: local_stamp(p) for p, (_, size) in digests.items() if size >= files.LARGE}
        made = [(path, digests[path][0]) if path else None for path in paths]
        wanted = {each[0][len(private) + 1 :].partition("/")[0] for each in made if each}
        for name in set(os.listdir(private)) - wanted:
            files.remove(f"{private}/{name}")
        return made

    def _collect(self, relative: str, is_directory: bool | None, optional: bool) -> str | None:
        path, name = f"{self._private}/{relative}", os.path.basename(relative)
        exists = os.path.exists(path)
        if exists and is_directory not in (None, os.path.isdir(path)):
            cause = "is not a directory" if is_directory else "is a directory; end its path in /"
            raise FailAttempt("missing-output", f'its output "{relative}" {cause}')
        if not exists or (is_directory and not os.listdir(path)):
            message = f'it ended well, but did not write its output "{name}"'
            if is_misplaced := self._is_in_scratch(name, bool(is_directory)):
                kind = "directory" if is_directory else "file"
                message += f", only a {kind} of that name in its scratch folder"
            message += self._way_to(relative)
            if (is_misplaced and is_directory) or not (exists or optional):
                raise FailAttempt("missing-output", message)
            self.warnings += [message] * is_misplaced
            if optional:
                return None
        self._detach_links(path)
        return path

    def _is_in_scratch(self, name: str, is_directory: bool) -> bool:
        """Whether the job wrote something of that name there, at any depth."""
        scratch = f"{self._slot}/scratch"
        copied = tuple(relative + "/" for _, relative, _ in self._attempt.get("files", ()))
        for path, _ in files_below(scratch):
            *folders, file = (inner := path[len(scratch) + 1 :]).split("/")
            if (name in folders if is_directory else name == file) and not (inner + "/").startswith(
                copied
            ):
                return True
        return False

    def _way_to(self, relative: str) -> str:
        for name, value in self._attempt["outputs"].items():
            if value == relative:
                variable = f'"${name}"' if "script" in self._attempt else f"its argument {name}"
                return f"; write to {variable}"
        return ""

    def _detach_links(self, path: str) -> None:
        """Make the links in an output survive publishing: the attempt's folders are about to go."""
        attempt = self._attempt
        places = [self._slot, self._private, attempt.get("checkpoint")]
        places.append(attempt["staging"].get("cache") if "staging" in attempt else None)
        passing = [os.path.realpath(place) for place in places if place]
        output = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        links = [output] * os.path.islink(output)
        for folder, folders, names in () if links else os.walk(output):
            links += filter(os.path.islink, (f"{folder}/{name}" for name in folders + names))
        # All are resolved first, as one may lead through another.
        for link, target in [(link, os.path.realpath(link)) for link in links]:
            if os.path.exists(target):
                with files.Writable(os.path.dirname(link)):
                    _detach(link, target, output, passing)


def _detach(link: str, target: str, output: str, passing: list[str]) -> None:
    import shutil

    is_passing = any(_lies_in(target, folder) for folder in passing)
    is_above = _lies_in(output, target)
    if is_above and not is_passing and link != output:
        return  # It is never followed, and only its author knows where it is meant to lead.
    if is_passing and not is_above and not _lies_in(target, output):
        files.mirror(target, copy := f"{link}.{os.urandom(4).hex()}", shutil.copy2)
        os.unlink(link)
        os.rename(copy, link)
        return
    os.unlink(link)
    if link == output and is_above:
        raise FailAttempt(
            "missing-output",
            f'its output "{os.path.basename(link)}" is a link to a folder around it',
        )
    if is_passing:
        os.symlink(os.path.relpath(target, os.path.dirname(link)), link)
    elif link == output and os.path.isdir(target):
        # A link in a directory output's place is the user's, and a rerun replaces what it leads to.
        os.mkdir(link)
        for name in set(os.listdir(target)) - files.IGNORED:
            os.symlink(os.path.realpath(f"{target}/{name}"), f"{link}/{name}")
    else:
        os.symlink(target, link)
