"""Where a batch keeps things, under `.batchyard/` in its project's folder."""

import os
from hashlib import sha256

from batchyard.core.spec import STATE_FOLDER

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
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if not os.path.exists(f"{folder}/.gitignore"):
        with open(f"{folder}/.gitignore", "w") as file:
            file.write("*\n")


class Layout:
    def __init__(self, root: str, folder: str, state: str = "") -> None:
        """`folder` is the batch's own, from `folder_name`. `state` replaces `.batchyard/`."""
        self.root = root
        self._prefix = root.rstrip("/") + "/"
        self._state = state or self._prefix + STATE_FOLDER
        self._relative_work = f"{state or STATE_FOLDER}/{folder}/work"
        self.folder = f"{self._state}/{folder}"
        self.journal = f"{self.folder}/journal.sqlite"
        self.lock = f"{self.folder}/lock"
        self.cancel_request = f"{self.folder}/cancel"
        self.workdir = f"{self.folder}/work"
        self.blobs = f"{self.workdir}/blobs"

    def make(self) -> None:
        make_state_folder(self._state)
        os.makedirs(self.workdir, exist_ok=True)

    def absolute(self, path: str) -> str:
        if path[0] == "/":
            return path
        if path[0] == "." and path[:2] in (".", ".."):
            return os.path.normpath(self._prefix + path)
        return self._prefix + path

    def relative(self, path: str) -> str:
        return path.removeprefix(self._prefix)

    def temp(self, job: str) -> str:
        """The folder of a job's `Temp` outputs, relative to the project."""
        digest = sha256(job.encode()).hexdigest()
        return f"{self._relative_work}/temp/{digest[:2]}/{digest[2:18]}"

    def attempt(self, key: str) -> str:
        token, _, number = key.rpartition("-")
        return f"{self.workdir}/attempts/{token}/{int(number) // _ATTEMPTS_PER_FOLDER}/{number}"

    def checkpoints(self, job: str) -> str:
        """The folder that holds a job's checkpoint, under its fingerprint."""
        digest = sha256(job.encode()).hexdigest()
        return f"{self.workdir}/checkpoints/{digest[:2]}/{digest[2:18]}"


def layouts_in(root: str) -> list[Layout]:
    """The batches that have run in a project's folder."""
    try:
        names = sorted(os.listdir(os.path.join(root, STATE_FOLDER)))
    except (FileNotFoundError, NotADirectoryError):
        return []
    layouts = (Layout(root, name) for name in names)
    return [layout for layout in layouts if os.path.exists(layout.journal)]
