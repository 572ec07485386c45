"""Says where in its scratch folder a job finds what it reads.

A job never gets the original's own path: Hail's jobs move, delete and index their inputs.
`stage_in` gives it directories of its own, and its script gives those the names that Hail would.
"""

from pathlib import PurePosixPath
from typing import NamedTuple

from .job import Job
from .resource import PythonResult, Resource, ResourceFile, ResourceGroup

INPUTS = ".inputs"
STAMP = ".attempt"
"""Each attempt writes its key there, so that what `depends_on` the job runs again after it."""


class Placed(NamedTuple):
    path: str
    file: ResourceFile
    is_optional: bool


class Placing:
    def __init__(self, job: Job) -> None:
        self.files: list[Placed] = []
        self.aliases: dict[str, str] = {}
        """Second names, each with the path that it leads to."""
        self._paths: dict[int, str] = {}
        self._is_lenient = bool(job._options.get("always_run"))
        folders: dict[int, str] = {}
        for read in job._reads.values():
            if isinstance(read, PythonResult):
                continue
            folder = folders.setdefault(id(read._job or read), f"{INPUTS}/{len(folders) + 1}")
            if isinstance(read, ResourceFile):
                self._place(read, folder)
            elif isinstance(read, ResourceGroup) and read._job:
                self._place_group(read, folder)
            elif isinstance(read, ResourceGroup):
                self._place_input_group(read, folder)
        # One link serves two names for a file, and what lies inside a directory.
        by_path = {placed.path: placed for placed in self.files}
        self.files = [
            placed
            for path, placed in by_path.items()
            if not any(str(above) in by_path for above in PurePosixPath(path).parents)
        ]

    def path_of(self, resource: Resource) -> str:
        return self._paths[id(resource)]

    def _place(self, file: ResourceFile, folder: str) -> None:
        path = self._paths[id(file)] = f"{folder}/{file._name}"
        # A tool need not make every member that a group declares.
        is_optional = file._job is not None and (self._is_lenient or file._group is not None)
        self.files.append(Placed(path, file, is_optional))

    def _place_group(self, group: ResourceGroup, folder: str) -> None:
        self._paths[id(group)] = f"{folder}/{group._name}"
        for member in group._members.values():
            self._place(member, folder)

    def _place_input_group(self, group: ResourceGroup, folder: str) -> None:
        self._paths[id(group)] = folder
        names = set()
        for key, member in group._members.items():
            self._place(member, f"{folder}-{key}" if member._name in names else folder)
            names.add(member._name)
            self.aliases[f"{folder}.{key}"] = self.path_of(member)
