"""Adds a pipeline's jobs to a `batchyard.Batch`. Each job's files are one temporary directory."""

import graphlib
from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import batchyard

from . import amounts
from .backend import HAIL_NAMES, Backend
from .calls import PERFORM, PERFORM_LENIENTLY, Arguments, sketch
from .exceptions import BatchException, warn
from .job import BashJob, Job, PythonJob
from .placing import STAMP, Placed, Placing
from .resource import InputResourceFile, Resource, ResourceFile
from .scripts import OUTPUT, REPORT_STATUS, STATUS, input_variable, script_of

_LONGEST_NAME = 200
STATUS_JOBS = "exit-code/"


class Write(NamedTuple):
    file: ResourceFile
    destination: str
    place: str


class Round(NamedTuple):
    """What one `run()` submits."""

    jobs: Sequence[Job]
    writes: Sequence[Write]


def one_line(text: object) -> str:
    return "".join(c if c.isprintable() else " " for c in str(text)).strip()[:_LONGEST_NAME]


class Translation:
    def __init__(self, name: str, backend: Backend) -> None:
        self.batch = batchyard.Batch(name)
        self.target = self.batch.target(default=backend._default_target)
        self.handles: dict[Job, batchyard.Job] = {}
        self.scripts: dict[str, str] = {}
        """By the job's name."""
        self._backend = backend
        self._folders: dict[Job, batchyard.Output] = {}
        self._saves: dict[Job | None, list[batchyard.Job]] = {}
        self._statuses: dict[Job, batchyard.Job] = {}
        """For each job with `always_copy_output`, the job that fails in its place."""
        self._written: set[tuple[int, str]] = set()
        self._names: Counter[str] = Counter()

    def add(self, news: Round) -> list[batchyard.Job]:
        """Returns the new jobs: the pipeline's in their order, and then the copies."""
        writes: dict[Job | None, list[Write]] = {}
        for write in news.writes:
            writes.setdefault(write.file._job, []).append(write)
        claims = Counter(name for job in news.jobs for name in set(_wished_names(job)))
        saves = []
        for job in self._parents_first(news.jobs):
            self._add(job, claims)
            saves += self._save(job, writes.pop(job, []))
        for maker, rest in writes.items():
            saves += self._save(maker, rest)
        statuses = [self._statuses[job] for job in news.jobs if job in self._statuses]
        return [self.handles[job] for job in news.jobs] + statuses + saves

    def _parents_first(self, jobs: Sequence[Job]) -> list[Job]:
        try:
            order = graphlib.TopologicalSorter({job: job._parents() for job in jobs}).static_order()
            return [job for job in order if job not in self.handles]
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
        names = " -> ".join(job._label() for job in cycle[:12]) + " -> ..." * (len(cycle) > 12)
        raise BatchException(f"{cycle[0]._place}: cycle detected, each needing the next: {names}")

    def _add(self, job: Job, claims: Mapping[str, int]) -> None:
        placing = Placing(job)
        sources = {placed.path: self._input(placed) for placed in placing.files}
        parents = list(dict.fromkeys(job._after))
        inputs: dict[str, object] = {}
        if parents:
            inputs["hb_parents"] = [self._folders[parent] / STAMP for parent in parents]
        statuses = [self._statuses[p] for p in dict.fromkeys(job._parents()) if p in self._statuses]
        asked = job._options | {"cache": False} if job._copies_always else job._options
        if job._machine_type:
            asked = asked | {"settings": {"machine_type": job._machine_type}}
        common = {
            # A job may read by path what the one before it gave to write_output.
            "after": [save for parent in parents for save in self._saves[parent]] + statuses,
            "place": job._place,
            "outputs": {OUTPUT: batchyard.Temp("files/")},
            **options_of(asked, self._backend, self.target),
        }
        if placing.files:
            common["stage_in"] = "link"
        reads = [self._identity(read) for read in job._reads.values()]
        reads += [self.handles[parent].name for parent in parents]
        if isinstance(job, BashJob):
            script = script_of(job, placing)
            inputs |= {input_variable(n): source for n, source in enumerate(sources.values())}
            name = self._name(job, claims, "job", (script, reads))
            handle: batchyard.Job = self.batch.shell(
                script, name=name, inputs=inputs, strict=False, **common
            )
            self.scripts[name] = script
        else:
            assert isinstance(job, PythonJob)
            calls = [sketch(call[:3], self._identity) for call in job._calls]
            label = getattr(job._calls[0].function, "__name__", "job") if job._calls else "job"
            name = self._name(job, claims, label.strip("<>"), (calls, reads))
            args = Arguments(job, placing, self.handles.__getitem__).args
            inputs["sources"] = sources
            perform = PERFORM_LENIENTLY if job._copies_always else PERFORM
            handle = self.batch.python(perform, *args, name=name, inputs=inputs, **common)
        self.handles[job], self._folders[job] = handle, handle[OUTPUT]
        if job._copies_always:
            self._statuses[job] = self.batch.shell(
                REPORT_STATUS,
                name=STATUS_JOBS + name,
                inputs={"status": self._folders[job] / STATUS},
                params={"job": name},
                place=job._place,
                on="local",
            )

    def _name(self, job: Job, claims: Mapping[str, int], label: str, content: object) -> str:
        """Hail's names may repeat or be absent. Ours never comes from a job's position."""
        wishes = _wished_names(job)
        name = next((n for n in wishes if claims[n] == 1 and not self._names[n]), None)
        if name is None:
            what = repr((content, job._options.get("env"), wishes)).encode()
            name = f"{wishes[0] if wishes else label}/{sha256(what).hexdigest()[:12]}"
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"

    def _identity(self, resource: Resource) -> str:
        if resource._job is None:
            members = getattr(resource, "_members", {"": resource})
            return repr([(key, file._written) for key, file in members.items()])
        maker = self.handles.get(resource._job)
        return f"{maker.name if maker else ''}:{resource._name}"

    def _source(self, file: ResourceFile) -> "batchyard.Output | str":
        if isinstance(file, InputResourceFile):
            return file._path
        assert file._job
        return self._folders[file._job] / (file._name + "/" * file._is_directory)

    def _input(self, placed: Placed) -> batchyard.File:
        return batchyard.File(self._source(placed.file), optional=placed.is_optional)

    def _save(self, maker: Job | None, writes: Sequence[Write]) -> list[batchyard.Job]:
        saves = []
        for file, destination, place in writes:
            if (id(file), destination) not in self._written:
                self._written.add((id(file), destination))
                saves.append(self.batch.save(self._source(file), destination, place=place))
        self._saves.setdefault(maker, []).extend(saves)
        return saves


def _wished_names(job: Job) -> list[str]:
    name = one_line(job.name or "")
    attributes = one_line(",".join(f"{key}={value}" for key, value in job.attributes.items()))
    return [name] * bool(name) + [f"{name or 'job'}/{attributes}"] * bool(attributes)


def options_of(
    asked: Mapping[str, Any], backend: Backend, target: "batchyard.TargetInfo"
) -> dict[str, Any]:
    """A job's options for batchyard, cut down to what the target has."""
    options = {**asked, **backend._options(has_image=bool(asked.get("image")))}
    options["cpu"], options["memory"] = amounts.fitted(
        asked.get("cpu"), asked.get("memory"), target
    )
    settings = {**asked.get("settings", {}), **options.get("settings", {})}
    if target.backend != "local" and "workdir" in target.settings and settings.pop("workdir", None):
        warn(f'remote_tmpdir has no effect here: target "{target.name}" has a workdir of its own')
    for setting in (settings.keys() & HAIL_NAMES.keys()) - set(target.settings):
        warn(f'{HAIL_NAMES[setting]} has no effect here: target "{target.name}" has no {setting}')
    options["settings"] = {n: v for n, v in settings.items() if n in target.settings} or None
    if options.get("disk"):
        options["disk"] = f"{options['disk']}B"
    return {name: value for name, value in options.items() if value is not None}
