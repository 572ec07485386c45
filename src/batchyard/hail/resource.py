"""Files, groups of files and Python results. In a command each stands as a token for its path."""

import itertools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

from .exceptions import refusal

if TYPE_CHECKING:
    from .batch import Batch
    from .job import Job

TOKEN = re.compile(r"(__BATCHYARD_(?:RESOURCE_\d+|JOB|BATCH)__)")
"""What a resource, a job or a batch is as text. No token reaches a script or a fingerprint."""
MISPLACED = "a resource must be an argument, alone or in a list, tuple or dict"
_numbers = itertools.count(1)


class Resource:
    """Something that a job makes or reads.

    >>> from batchyard.hail import Batch
    >>> job = Batch().new_job()
    >>> job.ofile.source() is job
    True
    """

    _batch: "Batch"
    _job: "Job | None"
    _name: str
    """Its path inside its folder: that of the job which makes it, or an input's own."""
    _token: str
    _group: "ResourceGroup | None" = None
    _is_mentioned = False
    """By the job that makes it."""
    _is_directory = False
    """As far as the pipeline's text tells."""

    @classmethod
    def _new(cls, batch: "Batch", job: "Job | None", name: str) -> Self:
        token = f"__BATCHYARD_RESOURCE_{next(_numbers)}__"
        self: Any = str.__new__(cls, token) if issubclass(cls, str) else object.__new__(cls)
        self._batch, self._job, self._name, self._token = batch, job, name, token
        batch._resources[token] = self
        return self  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return self._token

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(MISPLACED)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def source(self) -> "Job | None":
        """The job that makes it, or None for an input."""
        return self._job

    @property
    def _whole(self) -> "Resource":
        """What travels when this is used."""
        return self._group or self

    def _label(self) -> str:
        return f'"{self._name}" of {self._job._label()}' if self._job else f'input "{self._name}"'

    def _require_usable(self, batch: "Batch") -> None:
        if self._batch is not batch:
            raise refusal(f"{self._label()} belongs to another batch; pass it through a file")
        if self._job and not self._whole._is_mentioned:
            raise refusal(
                f"undefined resource {self._label()}; that job must first mention it, "
                "in the command or call that writes it"
            )


class ResourceFile(Resource, str):
    """One file or directory. It is text, so it can be joined and added to.

    >>> isinstance(batch.read_input("a.txt"), ResourceFile)  # doctest: +SKIP
    True
    """


class InputResourceFile(ResourceFile):
    """What `Batch.read_input` returns.

    >>> job.command(f"cat {batch.read_input('a.txt')}")  # doctest: +SKIP
    """

    _path: str
    _written: str
    """The path as the pipeline gave it, which stays the same when the project moves."""


class JobResourceFile(ResourceFile):
    """What `job.anything` is.

    >>> job.command(f"date > {job.ofile}")  # doctest: +SKIP
    """

    _has_extension = False

    def add_extension(self, extension: str) -> Self:
        """Lengthen the file's name, once, in earlier commands too."""
        assert self._job
        self._job._require_unsubmitted()
        if self._has_extension:
            raise refusal(f"{self._label()} already has an extension")
        if not isinstance(extension, str) or "/" in extension:
            raise refusal(f'an extension is text such as ".txt", not {extension!r}')
        self._name += extension
        self._has_extension = True
        return self


class ResourceGroup(Resource):
    """Files that travel together. In a command it is their common root.

    It is not text, as `index` and `count` must be free to name members.

    >>> job.command(f"plink --bfile {group}; wc -l {group.bim}")  # doctest: +SKIP
    """

    _members: Mapping[str, ResourceFile]

    def _adopt(self, members: Mapping[str, ResourceFile]) -> Self:
        self._members = members
        for member in members.values():
            member._group = self
        return self

    def __getitem__(self, key: str) -> ResourceFile:
        if key not in self._members:
            known = ", ".join(self._members) or "none"
            raise refusal(f'the group {self._label()} has no member "{key}"; it has {known}')
        return self._members[key]

    def __getattr__(self, key: str) -> ResourceFile:
        if key.startswith("_"):
            raise AttributeError(key)
        return self[key]

    def __add__(self, text: str) -> str:
        return self._token + text

    def __radd__(self, text: str) -> str:
        return text + self._token


class PythonResult(Resource, str):
    """The value that a call returns. A later call takes it as it is, a command as a file.

    >>> batch.write_output(job.call(sum, [1, 2]).as_str(), "three.txt")  # doctest: +SKIP
    """

    _number: int
    _files: dict[str, JobResourceFile]
    """By the form in which each holds the value."""

    def _as(self, form: str, extension: str) -> JobResourceFile:
        assert self._job
        if form not in self._files:
            self._job._require_unsubmitted()
            file = JobResourceFile._new(self._batch, self._job, f"{self._name}-{form}{extension}")
            file._is_mentioned = file._has_extension = True
            self._files[form] = file
        return self._files[form]

    def as_str(self) -> JobResourceFile:
        """A file with `str(value)` and a newline."""
        return self._as("str", ".txt")

    def as_repr(self) -> JobResourceFile:
        """A file with `repr(value)` and a newline."""
        return self._as("repr", ".txt")

    def as_json(self) -> JobResourceFile:
        """A file with `json.dumps(value)` and a newline."""
        return self._as("json", ".json")
