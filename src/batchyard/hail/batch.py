"""`Batch`: gathers jobs and their files, and hands them to batchyard when it is run."""

import os
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import batchyard

from . import amounts
from . import job as job  # Pipelines write `hb.batch.job.Job`.
from .backend import Backend, ServiceBackend, paid_by, payer_of, warn_of_regions
from .exceptions import BatchException, JobsFailed, here, refusal, warn, warn_of_unused
from .job import BashJob, Job, PythonJob
from .resource import TOKEN, InputResourceFile, PythonResult, Resource, ResourceFile, ResourceGroup
from .translation import STATUS_JOBS, Round, Translation, Write, one_line

PathLike = str | os.PathLike[str]


class Batch:
    """A pipeline. Its name, or else its script's, is what reuse goes by.

    >>> batch = Batch("example", default_memory="1Gi")
    >>> job = batch.new_job("count")
    >>> job = job.command(f"wc -l < {batch.read_input('a.txt')} > {job.ofile}")
    >>> batch.write_output(job.ofile, "count.txt")
    >>> batch.run()  # doctest: +SKIP
    """

    def __init__(
        self,
        name: str | None = None,
        backend: Backend | None = None,
        attributes: Mapping[str, str] | None = None,
        requester_pays_project: str | None = None,
        default_image: str | None = None,
        default_memory: int | str | None = None,
        default_cpu: float | str | None = None,
        default_storage: int | str | None = None,
        default_regions: list[str] | None = None,
        default_timeout: float | None = None,
        default_shell: str | None = None,
        default_python_image: str | None = None,
        default_spot: bool | None = None,
        project: str | None = None,
        cancel_after_n_failures: int | None = None,
    ) -> None:
        if not isinstance(backend, Backend | None):
            raise refusal(f"backend must be a LocalBackend or ServiceBackend, not {backend!r:.60}")
        warn_of_regions(default_regions=default_regions)
        if cancel_after_n_failures is not None:
            amounts.count(cancel_after_n_failures, "cancel_after_n_failures")
        self.name = name
        self.attributes = dict(attributes or {})
        self.requester_pays_project = requester_pays_project or project
        self._backend = backend or Backend()
        self._fail_fast = cancel_after_n_failures
        common = {
            "memory": amounts.memory(default_memory),
            "cpu": amounts.cores(default_cpu),
            "disk": amounts.size(default_storage, "storage"),
            "time": default_timeout,
            "spot": default_spot,
        }
        self._bash_defaults = common | {"image": default_image, "shell": default_shell}
        self._python_defaults = common | {"image": default_python_image}
        self._written_defaults = {"cpu": default_cpu, "memory": default_memory}
        self._like_jobs: Counter[str] = Counter()
        """How many jobs have had each name and attributes."""
        self._resources: dict[str, Resource] = {}
        self._jobs: list[Job] = []
        self._writes: list[Write] = []
        """Those that no run has submitted."""
        self._rounds: list[Round] = []
        self._translation: Translation | None = None

    def __str__(self) -> str:
        return "__BATCHYARD_BATCH__"

    @staticmethod
    def from_batch_id(batch_id: int, *args: object, **kwargs: object) -> NoReturn:
        """Refused."""
        raise refusal(
            "from_batch_id needs Hail's service; run the pipeline again with the new jobs added, "
            "and its finished ones are reused"
        )

    def new_bash_job(
        self,
        name: str | None = None,
        attributes: Mapping[str, str] | None = None,
        shell: str | None = None,
    ) -> BashJob:
        """Add a job that runs commands."""
        options = self._bash_defaults | ({"shell": shell} if shell else {})
        self._jobs.append(added := BashJob(self, name, attributes, options))
        return added

    new_job = new_bash_job

    def new_python_job(
        self, name: str | None = None, attributes: Mapping[str, str] | None = None
    ) -> PythonJob:
        """Add a job that calls functions."""
        self._jobs.append(added := PythonJob(self, name, attributes, self._python_defaults))
        return added

    def select_jobs(self, pattern: str) -> list[Job]:
        """The jobs whose names begin with a match of this regular expression."""
        return [job for job in self._jobs if job.name is not None and re.match(pattern, job.name)]

    def read_input(self, path: PathLike) -> InputResourceFile:
        """A file or directory from outside the pipeline. Jobs get it under its base name."""
        where = _located(path, "read_input")
        name = where.partition("?")[0] if where.startswith("http") else where
        name = name if "://" in name else os.path.normpath(name)
        file = InputResourceFile._new(self, None, name.rstrip("/").rpartition("/")[2] or "input")
        file._path, file._written = where, os.fspath(path)
        return file

    def read_input_group(self, /, **paths: PathLike) -> ResourceGroup:
        """Inputs that jobs get side by side, and also as `<root>.<key>`."""
        if awkward := [key for key in paths if "/" in key]:
            raise refusal(f'"{awkward[0]}" cannot be the key of an input, as it has a slash')
        members = {key: self.read_input(path) for key, path in paths.items()}
        name = next((member._name for member in members.values()), "group")
        return ResourceGroup._new(self, None, name)._adopt(members)

    def write_output(self, resource: Resource, dest: PathLike) -> None:
        """Copy a resource to a lasting place. A group's members go to `<dest>.<key>`."""
        if not isinstance(resource, Resource):
            raise refusal(f"write_output takes a resource, such as job.ofile, not {resource!r:.60}")
        resource._require_usable(self)
        where = _located(dest, "write_output")
        if "://" not in where:
            where = where.rstrip("/") or "/"
        files: dict[str, ResourceFile]
        if isinstance(resource, ResourceGroup):
            files = {f"{where}.{key}": file for key, file in resource._members.items()}
        elif isinstance(resource, PythonResult):
            files = {where: resource._as("pickle", "")}
        else:
            assert isinstance(resource, ResourceFile)
            files = {where: resource}
        self._writes += [Write(file, path, here()) for path, file in files.items()]

    def run(
        self,
        dry_run: bool = False,
        verbose: bool = False,
        delete_scratch_on_exit: bool | None = None,
        **backend_kwargs: Any,
    ) -> "Finished | None":
        """Run the jobs that no earlier call submitted, reusing those that have not changed.

        Raises `BatchException` before any job starts, and `subprocess.CalledProcessError` at the
        end if one failed. Only with a `ServiceBackend` does it return something.
        """
        quiet = _quietness(backend_kwargs)
        if delete_scratch_on_exit:
            warn(
                "delete_scratch_on_exit deletes each job's scratch folder, but the files between "
                "jobs stay in the workdir, as reuse needs them"
            )
        news = Round([job for job in self._jobs if not job._is_submitted], list(self._writes))
        failure = None
        try:
            # A batchyard batch cannot take jobs back, so after a dry run or a refusal it is dropped.
            translation = (not dry_run and self._translation) or self._replayed()
            self._translation = self._translation if dry_run else None
            handles = translation.add(news)
            for each in handles if verbose else ():
                print(f"# {each.name}", translation.scripts.get(each.name, ""), sep="\n")
            on = translation.target.name
            with paid_by(payer_of(self.requester_pays_project) or self._backend._payer):
                translation.batch.run(
                    on=on, dry_run=dry_run, fail_fast=self._fail_fast, quiet=quiet
                )
        except batchyard.InvalidInput as error:
            raise batchyard.without_traceback(BatchException(*error.faults)) from None
        except batchyard.BatchFailed as error:
            failure = error
        if dry_run:
            return None
        self._translation, self._writes = translation, []
        self._rounds.append(news)
        for submitted in news.jobs:
            submitted._is_submitted = True
        is_service = isinstance(self._backend, ServiceBackend)
        if not is_service:
            _print_logs(handles)
        if failure:
            raise _as_process_error(failure, handles, translation.scripts) from failure.__cause__
        return Finished(translation.batch.name, handles) if is_service else None

    def _replayed(self) -> Translation:
        script = os.path.basename(getattr(sys.modules.get("__main__"), "__file__", None) or "")
        name = one_line(self.name or "") or one_line(script.removesuffix(".py")) or "hail"
        translation = Translation(name, self._backend)
        for earlier in self._rounds:
            translation.add(earlier)
        return translation


class Finished:
    """What `run` returns with a `ServiceBackend`, by when every job has ended.

    >>> batch.run().wait()["state"]  # doctest: +SKIP
    'success'
    """

    def __init__(self, name: str, jobs: Sequence[batchyard.Job]) -> None:
        self.id = name
        self._states = [
            job.state for job in jobs if not job.name.startswith(("save/", STATUS_JOBS))
        ]

    def status(self) -> dict[str, object]:
        """A failure would have been raised. Under `--dry-run` or `--only`, jobs may be left."""
        done = sum(state in ("succeeded", "reused") for state in self._states)
        is_complete = done == len(self._states)
        return {
            "id": self.id,
            "state": "success" if is_complete else "open",
            "complete": is_complete,
            "n_jobs": len(self._states),
            "n_completed": done,
            "n_succeeded": done,
            "n_failed": 0,
            "n_cancelled": 0,
        }

    def wait(
        self,
        disable_progress_bar: bool = False,
        description: str = "",
        progress: object = None,
        starting_job: int = 1,
    ) -> dict[str, object]:
        """The status. The arguments are about showing progress, and there is none left."""
        return self.status()


def _located(path: PathLike, verb: str) -> str:
    """A URL, or an absolute path: the pipeline may change folders before it runs."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text:
        raise refusal(f"{verb} takes a path or a URL, not {path!r:.60}")
    if TOKEN.search(text):
        raise refusal(f"the path for {verb} holds a resource; name a place outside the pipeline")
    return text if "://" in text else os.path.join(os.getcwd(), os.path.expanduser(text))


def _quietness(options: dict[str, Any]) -> bool | None:
    """Takes the options that Hail's service adds to `run`."""
    if not options.pop("wait", True):
        warn("wait=False has no effect here: `batchyard run --detach` returns at once")
    warn_of_unused(
        "`batchyard status` follows a batch",
        **{name: options.pop(name, None) or None for name in ("open", "callback", "token")},
    )
    quiet = options.pop("disable_progress_bar", False)
    if options:
        raise refusal(f"run() has no option {', '.join(options)}")
    return True if quiet else None


def _print_logs(jobs: Sequence[batchyard.Job]) -> None:
    for each in jobs:
        if text := each.log("stdout"):
            print(text, end="", flush=True)
        # The report of a failure has shown the end of its standard error.
        if each.state != "failed" and (text := each.log("stderr")):
            print(text, end="", file=sys.stderr, flush=True)


def _as_process_error(
    failure: batchyard.BatchFailed, jobs: Sequence[batchyard.Job], scripts: Mapping[str, str]
) -> JobsFailed:
    failed = [job for job in jobs if job.state == "failed"] or failure.run.failed or jobs
    first = failed[0]
    command = scripts.get(first.name, first.name)
    error = JobsFailed(first.exit_code or 1, command, first.log("stdout"), first.log("stderr"))
    error.args = failure.args
    vars(error).update(vars(failure))
    return error
