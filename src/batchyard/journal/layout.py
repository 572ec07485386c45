"""Where a batch keeps things, under `.batchyard/` in its project's folder."""

import os
from collections.abc import Collection
from hashlib import sha256

from batchyard.core.spec import STATE_FOLDER
from batchyard.runtime.protocol import is_url, token_of

from .sharing import group_of, require_access

_SAFE = frozenset("abcdefghijklmnopqrstuvwxyz0123456789-_.")
_ATTEMPTS_PER_FOLDER = 1000


def folder_name(name: str) -> str:
    """`name` if every file system keeps it apart from others; else something like it that is."""
    if _SAFE.issuperset(name) and name[0].isalnum() and len(name) <= 60:
        return name
    plain = "".join(c if c in _SAFE else "_" for c in name.lower()[:40]).lstrip("._-")
    return f"{plain}+{sha256(name.encode()).hexdigest()[:10]}"


def make_state_folder(folder: str) -> None:
    """Make `.batchyard/`, private and out of git. One that exists keeps its permissions."""
    require_access(folder)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if not os.path.exists(f"{folder}/.gitignore"):
        with open(f"{folder}/.gitignore", "w") as file:
            file.write("*\n")


def _read_id(folder: str) -> tuple[str, str]:
    """A batch's mark, and the folder in which it was last used."""
    try:
        with open(f"{folder}/id", "rb") as file:
            mark, _, home = os.fsdecode(file.read()).partition("\n")
    except (FileNotFoundError, NotADirectoryError):
        return "", ""
    return mark, home


def _is_copy(folder: str, original: str, mark: str) -> bool:
    """Otherwise it was moved, or is the same folder by another route."""
    try:
        return _read_id(original)[0] == mark and not os.path.samefile(original, folder)
    except PermissionError:
        return True


class Layout:
    def __init__(self, root: str, folder: str, state: str = "") -> None:
        """`folder` is the batch's own, from `folder_name`. `state` replaces `.batchyard/`."""
        self.root = root
        self._prefix = root.rstrip("/") + "/"
        self.state = state or self._prefix + STATE_FOLDER
        self._relative_work = f"{state or STATE_FOLDER}/{folder}/work"
        self.folder = f"{self.state}/{folder}"
        self.journal = f"{self.folder}/journal.sqlite"
        self.lock = f"{self.folder}/lock"
        self.cancel_request = f"{self.folder}/cancel"
        self.workdir = f"{self.folder}/work"
        self.blobs = f"{self.workdir}/blobs"
        self.job_folders = f"{self.workdir}/jobs"
        """Holds the scratch and output folders of attempts that run, or that were lost."""
        self.partials = f"{self.workdir}/partials"
        self.digests = f"{self.workdir}/digests"
        """Where the driver and the attempts share the hashing of large files."""
        self.made_names = f"{self.folder}/listings"
        self.owners = f"{self.folder}/owners"
        """In a shared project: a file for each run, named by its token and owned by its user."""
        self.downloads = f"{self.workdir}/downloads"
        self.elsewhere: dict[str, str] = {}
        """For each folder from `temp` whose files are in a bucket, its URL."""
        self.listings: dict[str, Collection[str]] = {}
        """The names in the bucket directories that a run has looked at, and in removed `Temp`
        directories, by location."""
        self._temp_end = len(self.temp(""))
        self._name = folder
        self._own_mark = ""
        self._prefixes: set[str] = set()

    def absolute(self, path: str) -> str:
        """Where a spec's path is: at an absolute path, or at a URL."""
        if path[0] == "/" or is_url(path):
            return path
        if path[0] == ".":
            if path[:2] in (".", ".."):
                return os.path.normpath(self._prefix + path)
            if self.elsewhere and (url := self.elsewhere.get(path[: self._temp_end])):
                return url + path[self._temp_end :]
        return self._prefix + path

    def relative(self, path: str) -> str:
        """The inverse of `absolute`."""
        if self.elsewhere and is_url(path):
            import re

            for found in re.finditer(r"/temp/\w{2}/\w{16}", path):
                folder = self._relative_work + found[0]
                if self.elsewhere.get(folder) == path[: found.end()]:
                    return folder + path[found.end() :]
        return path.removeprefix(self._prefix)

    def _mark(self, create: bool) -> str:
        """What tells this project's prefixes from all others, a copy's too. "" if there is none."""
        mark, home = _read_id(self.folder)
        if home != self.folder:
            if home and _is_copy(self.folder, home, mark):
                mark = ""  # It is the original's, whose files a copy must not replace or clean.
            if create:
                from batchyard.runtime.base.files import write_whole

                mark = mark or os.urandom(6).hex()
                write_whole(f"{self.folder}/id", os.fsencode(f"{mark}\n{self.folder}"))
        return mark

    def own_name(self, create: bool = True) -> str:
        """The name of this batch's own part of a workdir that other projects may share."""
        mark = self._own_mark or self._mark(create)
        if create:
            self._own_mark = mark
        return f"{self._name}-{mark or 'new'}"

    def prefix_in(self, workdir: str, create: bool = True) -> str:
        """This batch's own part of a bucket workdir, which other projects may share."""
        prefix = f"{workdir.rstrip('/')}/{self.own_name(create)}"
        if create and prefix not in self._prefixes:
            if prefix not in self.prefixes():
                with open(f"{self.folder}/workdirs", "a") as file:
                    file.write(prefix + "\n")
            self._prefixes.add(prefix)
        return prefix

    def prefixes(self) -> list[str]:
        """All that `prefix_in` has ever given, for `clean`: a job may have a workdir of its own."""
        ending = f"/{self._name}-{self._mark(create=False)}"
        try:
            with open(f"{self.folder}/workdirs") as file:
                return sorted({line for line in file.read().split("\n") if line.endswith(ending)})
        except FileNotFoundError:
            return []

    def in_workdir(self, path: str, prefix: str) -> str:
        """Like `absolute`, if the workdir were at a `prefix` from `prefix_in`, or here for ""."""
        where = self._prefix + path if path.startswith(STATE_FOLDER + "/") else self.absolute(path)
        if prefix and where.startswith(self.workdir + "/"):
            return prefix + where[len(self.workdir) :]
        return where

    def place_temps(self, job: str, url: str) -> None:
        """Say where a job's `Temp` outputs are. They stay where they were made; "" is here."""
        if url:
            self.elsewhere[self.temp(job)] = url
        elif self.elsewhere:
            self.elsewhere.pop(self.temp(job), None)

    def rebased(self, location: str) -> str:
        """A place in the workdir as it is now, though the project was moved or copied since."""
        _, found, inside = location.rpartition(f"/{self._relative_work}/")
        return f"{self.workdir}/{inside}" if found and location[0] == "/" else location

    def temp(self, job: str) -> str:
        """The folder of a job's `Temp` outputs, relative to the project."""
        digest = sha256(job.encode()).hexdigest()
        return f"{self._relative_work}/temp/{digest[:2]}/{digest[2:18]}"

    def attempt(self, key: str) -> str:
        token, _, number = key.rpartition("-")  # As written: a worker's begins with a zero.
        return f"{self.workdir}/attempts/{token}/{int(number) // _ATTEMPTS_PER_FOLDER}/{number}"

    def home(self, job: str) -> str:
        """How the paths of a job's scratch and output folders begin."""
        # The name alone stands on a node's own disk, where other projects' jobs have theirs.
        name = sha256(os.fsencode(self.folder) + b"\0" + job.encode()).hexdigest()[:16]
        return f"{self.job_folders}/{name}"

    def restoring(self, job: str) -> str:
        """The folder that holds a job's outputs on their way from the store, until it has a record."""
        return f"{self.folder}/restoring/{sha256(job.encode()).hexdigest()[:16]}"

    def owner_of(self, key: str) -> int:
        """The id of the user whose run an attempt, or a token, belongs to."""
        if group_of(self.state) is None:
            return os.geteuid()
        mark = f"{self.owners}/{token_of(key) or key}"
        return os.stat(mark if os.path.exists(mark) else self.state).st_uid

    def owners_of_runs(self) -> set[int]:
        """The ids of all users who may have attempts open."""
        return {os.geteuid(), *map(self.owner_of, ["none", *self._owned_runs()])}

    def _owned_runs(self) -> list[str]:
        return os.listdir(self.owners) if os.path.isdir(self.owners) else []

    def forget_owners(self, but: Collection[str]) -> None:
        """Keep only the owners of the attempts with these keys."""
        for token in set(self._owned_runs()).difference(map(token_of, but)):
            os.unlink(f"{self.owners}/{token}")

    def may_cancel(self, key: str) -> bool:
        return os.geteuid() in (0, self.owner_of(key))

    def checkpoints(self, job: str) -> str:
        """The folder that holds a job's checkpoint, under its fingerprint."""
        digest = sha256(job.encode()).hexdigest()
        return f"{self.workdir}/checkpoints/{digest[:2]}/{digest[2:18]}"


def layouts_in(root: str) -> list[Layout]:
    """The batches that have run in a project's folder."""
    require_access(os.path.join(root, STATE_FOLDER))
    try:
        names = sorted(os.listdir(os.path.join(root, STATE_FOLDER)))
    except (FileNotFoundError, NotADirectoryError):
        return []
    layouts = (Layout(root, name) for name in names)
    return [layout for layout in layouts if os.path.exists(layout.journal)]
