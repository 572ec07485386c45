"""The handles that users hold: a job, and its outputs."""

import contextlib
import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

from batchyard.core.errors import BatchyardError, InvalidInput, nearest
from batchyard.core.fingerprint import shown
from batchyard.core.report import Failure, Report
from batchyard.core.spec import FileSpec, JobSpec, Variable
from batchyard.core.states import DONE, State
from batchyard.journal.layout import Layout
from batchyard.runtime.protocol import is_url

from .exits import without_traceback
from .files import Url
from .value import Value

if TYPE_CHECKING:
    from pathlib import Path

    import typing_extensions

    from .batch import Batch

    _T = typing_extensions.TypeVar("_T", covariant=True, default=Any)
else:
    _T = TypeVar("_T", covariant=True)


class JobFailed(BatchyardError):
    """A job has no result: it failed without an exception of its own, or did not get to run.

    >>> try:  # doctest: +SKIP
    ...     job.result()
    ... except JobFailed as error:
    ...     print(error.reason, error.exit_code)
    exit 139
    """

    def __init__(
        self, message: str, reason: str | None = None, exit_code: int | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.exit_code = exit_code


class NotRun(BatchyardError):
    """A result was asked for before its job was run."""


class NoSuchOutput(InvalidInput, KeyError):
    pass


class RemoteTraceback(Exception):
    """Shown as the cause of a Python job's exception."""

    def __str__(self) -> str:
        return f'\n"""\n{self.args[0]}"""'


def _original(failure: Failure) -> BaseException | None:
    from binascii import a2b_base64

    from batchyard.runtime.pickles.loading import load_value

    try:
        error = load_value(a2b_base64(failure.exception)) if failure.exception else None
    except (Exception, SystemExit):  # noqa: BLE001 (its class may not be importable here)
        return None
    return error if isinstance(error, BaseException) else None


def error_of(report: Report) -> BaseException:
    """What to raise for a job that did not succeed: its own exception, if it had one."""
    failure = report.failure
    if failure is None:
        why = f" because {report.why}" if report.state is State.SKIPPED else ""
        return JobFailed(f'job "{report.name}" was {report.state}{why}')
    from batchyard.ui.failures import cause_of

    error = _original(failure) or JobFailed(
        f'job "{report.name}" failed: {cause_of(report)}', failure.reason, report.exit_code
    )
    if remote := failure.traceback or failure.stderr:
        error.__cause__ = RemoteTraceback(remote)
    return error


def result_of(layout: Layout, report: Report, is_call: bool = True) -> object:
    """The return value of a job that is done."""
    from batchyard.driver.results import load_result, unloadable

    if report.is_accepted and is_call and not report.result:
        cause = "was accepted, so it has no return value; --force runs it"
        raise without_traceback(BatchyardError(f'job "{report.name}" {cause}'))
    try:
        return load_result(layout, report.result) if report.result else None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise without_traceback(BatchyardError(unloadable(report, cause))) from error


class Job(Generic[_T]):
    """One shell script or Python call in a batch. Its type names that of its result: `Job[float]`.

    >>> from batchyard import Batch
    >>> job = Batch("example").shell('date > "$out"', name="now", outputs={"out": "now.txt"})
    >>> job.name, job.state, job["out"]
    ('now', 'waiting', <output "now.txt" of job "now">)
    """

    __slots__ = ("_batch", "_index")
    __iter__ = None

    def __init__(self, batch: "Batch", index: int) -> None:
        self._batch = batch
        self._index = index

    def __repr__(self) -> str:
        return f'<job "{self.name}": {self.state}>'

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and (other._batch, other._index) == (self._batch, self._index)

    def __hash__(self) -> int:
        return self._index

    @property
    def _spec(self) -> JobSpec:
        return self._batch._drafter.specs[self._index]

    @property
    def _report(self) -> Report:
        batch, index = self._batch, self._index
        return batch._running.get(index) or batch._reports.get(index) or Report(self.name)

    @property
    def name(self) -> str:
        return self._batch._drafter.specs.names[self._index]

    @property
    def arguments(self) -> str:
        """A Python job's call, shortened, as in `train(lr=0.9, depth=3)`. A script has none."""
        return str(self._spec.shown or "")

    @property
    def value(self) -> _T:
        """Stands for the result among another job's arguments, as `job.value["a"]` does for a part.

        To a type checker it is the result. Any other use of it raises an error.
        """
        return cast(_T, Value(self))

    @property
    def state(self) -> str:
        """`waiting`, `queued`, `running`, `succeeded`, `reused`, `failed`, `skipped` or `cancelled`."""
        return self._report.state.value

    @property
    def reason(self) -> str | None:
        """Of a failure: exit, timeout, memory, preempted, lost, missing-output or setup."""
        failure = self._report.failure
        return failure.reason if failure else None

    @property
    def exit_code(self) -> int | None:
        return self._report.exit_code

    @property
    def attempts(self) -> int:
        """How often it was executed in its run."""
        return self._report.attempts

    @property
    def why(self) -> str:
        """Why it ran, would run or was skipped, in words that may change between releases."""
        return self._report.why

    def __getitem__(self, name: str) -> Any:
        """An `Output`, or a list or dict of them if it was declared so."""
        found = self._batch._drafter.specs.output(self._index, name)
        if isinstance(found, FileSpec):
            return Output(self, found)
        if found:
            return self._collection(found).copy()
        from batchyard.readers.text import listed

        names = [variable.name for variable in self._spec.outputs]
        hint = nearest(str(name), names) or f"; it has {listed(names) or 'none'}"
        fault = self._spec.fault(f'it has no output "{name}"{hint}')
        raise without_traceback(NoSuchOutput(*self._batch._drafter.faults, fault))

    def _collection(self, variable: Variable) -> "list[Output] | dict[str | int, Output]":
        """The last one is kept, as `job["parts"][n]` is often asked for in a loop."""
        batch = self._batch
        if batch._last_collection is None or batch._last_collection[0] is not variable:
            files = [Output(self, file) for file in variable.items]
            named = dict(zip(variable.keys, files, strict=False))
            batch._last_collection = (variable, named if variable.shape == "dict" else files)
        return batch._last_collection[1]

    def _require_done(self, timeout: float | None = None) -> Report:
        if started := self._batch._started:
            started._wait_for(self._index, timeout)
        report = self._report
        if report.state in DONE:
            return report
        if self._batch._drafter.revisions.is_left_out(self._index):
            cause = f'job "{self.name}" was left out, as it or a job that it needs was refused'
            raise without_traceback(NotRun(cause))
        if report.state is State.WAITING:
            cause = f'job "{self.name}" has not run, so its results are not there yet'
            step = "" if self._batch._reports or started else "; call run() first"
            raise without_traceback(NotRun(cause + step))
        raise error_of(report)

    def log(self, stream: Literal["stdout", "stderr"] = "stdout") -> str:
        """What its last attempt printed. For a reused job, that is the attempt that was reused."""
        from batchyard.inspecting.results import log_of

        return log_of(self._batch._layout, self._report, stream)

    def result(self, timeout: float | None = None) -> _T:
        """A Python job's return value, or None for a shell job.

        For a job that failed, this raises its own exception, or else `JobFailed`. In a started
        batch it waits for the job, and raises `TimeoutError` after `timeout` seconds.
        """
        report = self._require_done(timeout)
        is_call = bool(self._batch._drafter.specs.kinds[self._index].call)
        return cast(_T, result_of(self._batch._layout, report, is_call))

    def cancel(self) -> bool:
        """End this job of a started batch, and skip what needs it. False if it had ended.

        It does not wait for the job's processes to go. One that finishes first has succeeded.
        """
        if started := self._batch._started:
            return started._cancel_job(self._index)
        if self._report.state is State.WAITING:
            cause = f'job "{self.name}" cannot be cancelled, as its batch is not started'
            raise without_traceback(NotRun(cause))
        return False

    def __await__(self) -> Generator[Any, None, _T]:
        """`await job` is `job.result()`, and lets the event loop go on meanwhile."""
        import asyncio

        if started := self._batch._started:
            loop, is_over = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(is_over.set)

            started._background.when_over(self._index, wake)
            yield from is_over.wait().__await__()
        return self.result()


class Output:
    """One output of a job, to be given to others as an input. It is also a path, where it ends up.

    >>> Path(job["out"]).read_text()  # doctest: +SKIP
    """

    __slots__ = ("_file", "_job")

    def __init__(self, job: Job, file: FileSpec) -> None:
        self._job = job
        self._file = file

    def __fspath__(self) -> str:
        return self._job._batch._layout.absolute(self._file.path)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f'<output "{shown(self._file.path)}" of job "{self._job.name}">'

    def __truediv__(self, name: str) -> "Output":
        """A path inside a directory output, as in `job["dir"] / "summary.txt"`."""
        parts = name.removesuffix("/").split("/")
        if not (self._file.directory or self._file.either) or {"", ".", ".."} & set(parts):
            raise without_traceback(InvalidInput(f'"{name}" is not a path inside {self!r}'))
        path, is_directory = "/".join([self._file.path, *parts]), name.endswith("/")
        return Output(self._job, FileSpec(path, is_directory, either=not is_directory))

    def files(self, glob: str = "*") -> "list[Path] | list[Url]":
        """After a run: a directory output's matching files, sorted, as inputs for more jobs.

        Those in a bucket are URLs, as text that has a `name`, a `stem` and a `suffix`.
        """
        from pathlib import Path

        if not self._file.directory:
            raise without_traceback(
                InvalidInput(f"{self!r} is not a directory, so it has no files()")
            )
        if not glob or os.path.isabs(glob) or ".." in glob.split("/"):
            raise without_traceback(
                InvalidInput(f'"{glob}" is not a pattern for files inside {self!r}')
            )
        self._job._require_done()
        where = os.fspath(self)
        is_known = is_url(where) or where in self._job._batch._layout.listings
        if not (is_known or self._file.optional or os.path.exists(where)):
            raise without_traceback(NotRun(f"{self!r} was removed after the run; call run() again"))
        names = self._names(glob)
        globbed = self._job._batch._globbed.setdefault(self._job._index, {})
        globbed[self._file, glob] = hash(names)
        if is_url(where):
            return [Url(f"{where}/{name}") for name in names]
        return [Path(where, name) for name in names]

    def _names(self, glob: str) -> tuple[str, ...]:
        from pathlib import Path

        where, listings = os.fspath(self), self._job._batch._layout.listings
        if where in listings or is_url(where):
            from batchyard.storage.globs import matching

            # The run has listed it, to publish it or to reuse it.
            names = matching(listings.get(where, ()), glob.removeprefix("./"), hidden=True)
        else:
            # As in a listing, ** at the end takes in files, and the directory is not in itself.
            found = Path(where).glob(glob + "/*" * (glob.rpartition("/")[2] == "**"))
            slash = "/" * glob.endswith("/")
            inside = (str(path)[len(where) + 1 :] for path in found if slash or path.is_file())
            names = [name + slash for name in inside if name]
        return tuple(sorted(names, key=lambda name: name.split("/")))


def has_other_files(batch: "Batch", job: int) -> bool:
    """Whether `files()` of one of the job's outputs would no longer answer as it did."""
    globbed = batch._globbed.pop(job, {}).items()
    return any(hash(Output(Job(batch, job), file)._names(g)) != old for (file, g), old in globbed)
