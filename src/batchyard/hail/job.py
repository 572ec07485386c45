"""Jobs as a pipeline builds them up. They stay open to change until their batch is run."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from . import amounts
from .backend import warn_of_regions
from .exceptions import here, refusal, warn
from .resource import MISPLACED, TOKEN, JobResourceFile, PythonResult, Resource, ResourceGroup

if TYPE_CHECKING:
    from .batch import Batch

_MKDIR = re.compile(r"""\bmkdir(?: +[-\w"'/.]+)* +["']?\Z""")
_PRIVATE_SETTERS = {
    "_cpu": "cpu",
    "_memory": "memory",
    "_storage": "storage",
    "_image": "image",
    "_timeout": "timeout",
    "_preemptible": "spot",
    "_always_run": "always_run",
}
"""Private attributes of Hail's that pipelines set, and the method that does the same."""
_PRIVATE_OPTIONS = {
    "_image": "image",
    "_timeout": "time",
    "_preemptible": "spot",
    "_always_run": "always_run",
}
_PRIVATE_VALUES = ("_machine_type", "_token", "_dirname")


class Job:
    """What bash and Python jobs share. Any other attribute or item is one of the job's files.

    >>> from batchyard.hail import Batch
    >>> job = Batch().new_job().cpu(2).memory("4Gi").timeout(600)
    >>> job.ofile is job["ofile"]
    True
    """

    __iter__ = None

    def __init__(
        self,
        batch: "Batch",
        name: str | None,
        attributes: Mapping[str, str] | None,
        options: Mapping[str, Any],
    ) -> None:
        self.name = name
        self.attributes = dict(attributes or {})
        self._written: dict[str, object] = {"storage": None, **batch._written_defaults}
        """Amounts as the pipeline gave them."""
        self._machine_type: str | None = None
        self._copies_always = False
        # Hail's token is random, which would rerun every job whose commands hold it.
        identity = repr((batch.name, name, self.attributes))
        batch._like_jobs[identity] += 1
        self._token = sha256(f"{identity}{batch._like_jobs[identity]}".encode()).hexdigest()[:10]
        self._dirname = re.sub(r"[^\w-]", "_", f"{name}"[:200] + "-") * bool(name) + self._token
        self._batch = batch
        self._place = here()
        self._options = dict(options)
        """Under batchyard's names."""
        self._own: dict[str, Resource] = {}
        self._reads: dict[int, Resource] = {}
        """The inputs and other jobs' resources that it uses, by id, in order of appearance."""
        self._after: list[Job] = []
        self._is_submitted = False

    def __str__(self) -> str:
        return "__BATCHYARD_JOB__"

    def __repr__(self) -> str:
        return f"<{self._label()}>"

    def _label(self) -> str:
        return f'job "{self.name}"' if self.name else f"the job from {self._place}"

    def __getitem__(self, name: str) -> Any:
        if name not in self._own:
            # Whatever the key, the file is one entry of the job's folder.
            plain = re.sub(r"[%/\0]|\A\.", lambda m: f"%{ord(m[0]):02X}", str(name)) or "%"
            self._own[name] = JobResourceFile._new(self._batch, self, plain)
        return self._own[name]

    def __getattr__(self, name: str) -> Any:
        if name in _PRIVATE_OPTIONS:
            return self._options.get(_PRIVATE_OPTIONS[name])
        if name in _PRIVATE_SETTERS:
            written = self._written[name[1:]]
            return None if written is None else str(written)
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: object) -> None:
        if name in _PRIVATE_SETTERS:
            getattr(self, _PRIVATE_SETTERS[name])(value)
            return
        is_ours = sys._getframe(1).f_globals.get("__package__") == __package__
        if name.startswith("_") and not is_ours and name not in _PRIVATE_VALUES:
            warn(f"{name} has no effect here: it is private to Hail's jobs")
            if name in vars(self):
                return
        super().__setattr__(name, value)

    def _require_unsubmitted(self) -> None:
        if self._is_submitted:
            raise refusal(f"{self._label()} has been run and cannot change; add a new job")

    def _set(self, option: str, value: object) -> Self:
        self._require_unsubmitted()
        self._options[option] = value
        return self

    def _use(self, resource: Resource) -> None:
        if resource._job is self:
            resource._whole._is_mentioned = True
        else:
            resource._require_usable(self._batch)
            self._reads[id(resource._whole)] = resource._whole

    def _parents(self) -> list["Job"]:
        return [*self._after, *(read._job for read in self._reads.values() if read._job)]

    def depends_on(self, *jobs: "Job") -> Self:
        """Start only when `jobs` have succeeded, and run again whenever one of them does."""
        self._require_unsubmitted()
        for job in jobs:
            if not isinstance(job, Job) or job._batch is not self._batch:
                raise refusal(f"depends_on takes jobs of the same batch, not {job!r:.60}")
        self._after += jobs
        return self

    def always_run(self, always_run: bool = True) -> Self:
        """Run even if a parent failed. That parent's files are then absent."""
        return self._set("always_run", bool(always_run))

    def cpu(self, cores: str | float | None) -> Self:
        """A number of cores, or thousandths as in "250m"."""
        self._written["cpu"] = cores
        return self._set("cpu", amounts.cores(cores))

    def memory(self, memory: str | int | None) -> Self:
        """Bytes, a size such as "4Gi", or "lowmem", "standard" or "highmem"."""
        self._written["memory"] = memory
        return self._set("memory", amounts.memory(memory))

    def storage(self, storage: str | int | None) -> Self:
        """Scratch space, where the target allots it."""
        self._written["storage"] = storage
        return self._set("disk", amounts.size(storage, "storage"))

    def image(self, image: str | None) -> Self:
        """The container image to run in."""
        return self._set("image", image)

    def timeout(self, timeout: float | None) -> Self:
        """A limit in seconds, on every target."""
        return self._set("time", timeout)

    def spot(self, is_spot: bool) -> Self:
        """Whether to use machines that may be taken away, where the target has any."""
        return self._set("spot", bool(is_spot))

    def env(self, variable: str, value: str) -> None:
        """Set a variable to exactly this text."""
        if TOKEN.search(str(value)):
            raise refusal(f'env "{variable}" cannot hold a resource; export it in a command')
        self._set("env", {**self._options.get("env", {}), variable: str(value)})

    def cloudfuse(self, bucket: str, mount_point: str, *, read_only: bool = True) -> Self:
        """Mount a bucket. A target that cannot refuses the batch."""
        source = bucket if "://" in bucket else f"gs://{bucket}"
        mount = f"{source}:{mount_point}{':ro' * bool(read_only)}"
        return self._set("mounts", [*self._options.get("mounts", ()), mount])

    def gcsfuse(self, bucket: str, mount_point: str, read_only: bool = True) -> Self:
        """The older name of `cloudfuse`."""
        return self.cloudfuse(bucket, mount_point, read_only=read_only)

    def regions(self, regions: list[str] | None) -> Self:
        """Not honoured."""
        warn_of_regions(regions=regions)
        return self

    def n_max_attempts(self, n_max_attempts: int) -> Self:
        """How often to start it at most, where its machines are taken away."""
        return self._set("machine_retries", amounts.count(n_max_attempts, "n_max_attempts") - 1)

    def always_copy_output(self, always_copy_output: bool = True) -> Self:
        """Pass on and write out the job's files even if it fails. It is never reused."""
        self._require_unsubmitted()
        self._copies_always = bool(always_copy_output)
        return self


class BashJob(Job):
    """A script, built from commands.

    >>> job.command(f"date > {job.ofile}")  # doctest: +SKIP
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._parts: list[str | Resource] = []

    def declare_resource_group(self, **mappings: Mapping[str, str]) -> Self:
        """Declare files that share a root, as in `out={"bam": "{root}.bam"}`."""
        self._require_unsubmitted()
        for name, templates in mappings.items():
            if name in self._own:
                raise refusal(f'{self._label()} already has a resource "{name}"')
            if not isinstance(templates, Mapping):
                raise refusal(f'the group "{name}" must be a dict such as {{"a": "{{root}}.a"}}')
            root, members = self[name]._name, {}
            for key, template in templates.items():
                path = str(template).replace("{root}", root)
                if {"", ".", ".."} & set(path.removesuffix("/").split("/")):
                    raise refusal(f'"{key}" of the group "{name}" must be like "{{root}}.txt"')
                members[key] = JobResourceFile._new(self._batch, self, path.removesuffix("/"))
                members[key]._is_directory = path.endswith("/")
            group = self._own[name] = ResourceGroup._new(self._batch, self, root)._adopt(members)
            # A tool may write the members without being told each, or even the root.
            group._is_mentioned = True
        return self

    def command(self, command: str) -> Self:
        """Append to the script. A resource in it stands for its path, and is a dependency."""
        self._require_unsubmitted()
        if not isinstance(command, str) or "\0" in command:
            raise refusal(f"a command must be text, not {command!r:.60}")
        if not command.strip():
            warn(f"a blank command of {self._label()} is left out", UserWarning)
            return self
        pieces = TOKEN.split(command.strip() + "\n")
        parts: list[str | Resource] = list(pieces)
        for index in range(1, len(pieces), 2):
            resource = parts[index] = self._resource_of(pieces[index])
            self._use(resource)
            is_made = _MKDIR.search(pieces[index - 1]) and pieces[index + 1][:1] in " \"';&\n"
            if resource._job and (is_made or re.match("[\"']?/", pieces[index + 1])):
                resource._is_directory |= not resource._job._is_submitted
        self._parts += parts
        return self

    def _resource_of(self, token: str) -> Resource:
        resource = self._batch._resources.get(token)
        if isinstance(resource, PythonResult):
            raise refusal(
                "a command cannot take a PythonResult; use its as_str(), as_repr() or as_json()"
            )
        if resource is None:
            what = token.split("_")[3].lower()
            if what == "resource":
                raise refusal("a command holds a resource of another batch; pass it through a file")
            raise refusal(f"a command holds a {what}; name a file of a job, as in job.ofile")
        return resource


class Call(NamedTuple):
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    result: PythonResult


class PythonJob(Job):
    """Calls that are made in order, in one process.

    >>> total = job.call(sum, [job.call(abs, -1), 2])  # doctest: +SKIP
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._calls: list[Call] = []

    def call(self, unapplied: Callable[..., object], /, *args: Any, **kwargs: Any) -> PythonResult:
        """Add a call. Files arrive as paths, groups as dicts of paths, and results as values."""
        self._require_unsubmitted()
        if not callable(unapplied):
            raise refusal(f"{unapplied!r:.60} is not a function")
        try:
            inspect.signature(unapplied, follow_wrapped=False).bind(*args, **kwargs)
        except NameError:
            pass  # A lazy annotation names what was never imported. The call itself will tell.
        except TypeError as error:
            name = getattr(unapplied, "__name__", "the function")
            raise refusal(f"cannot call {name} with these arguments: {error}") from None
        except ValueError:
            pass  # Some built-in functions do not tell their signature.
        self._use_all([args, kwargs])
        result = PythonResult._new(self._batch, self, f"result{len(self._calls) + 1}")
        result._number, result._files, result._is_mentioned = len(self._calls), {}, True
        self._calls.append(Call(unapplied, args, kwargs, result))
        return result

    def _use_all(self, waiting: list[object]) -> None:
        seen = set()
        for value in waiting:
            if isinstance(value, Resource):
                self._use(value)
            elif isinstance(value, Job):
                raise refusal(f"{value._label()} cannot be an argument; pass its file or result")
            elif isinstance(value, str | PurePath) and TOKEN.search(str(value)):
                raise refusal("a resource inside text is no path in a call; pass the resource")
            elif isinstance(value, set | frozenset | dict) and _has_resource(value):
                raise refusal(f"{MISPLACED}, and not in a set or as a key")
            elif isinstance(value, list | tuple | dict) and id(value) not in seen:
                seen.add(id(value))
                waiting += value.values() if isinstance(value, dict) else value


def _has_resource(values: Iterable[object]) -> bool:
    return any(isinstance(value, Resource) for value in values)
