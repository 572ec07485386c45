"""`Batch`: the Python way to write jobs and run them."""

import os
import sys
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, overload

from batchyard.core.annotations import signature_of
from batchyard.core.errors import InvalidInput
from batchyard.core.options import Options
from batchyard.core.report import Reports
from batchyard.core.spec import COPY, FileSpec
from batchyard.core.text import checked_path
from batchyard.journal.layout import Layout, folder_name

from . import session
from .drafting.drafts import Drafter
from .drafting.hints import warn_of_shadowing
from .drafting.revisions import cell_of
from .exits import no_tracebacks, without_traceback
from .files import File, PathLike, base_name
from .job import Job, Output
from .task import JobOptions, Task

if TYPE_CHECKING:
    from .run import Run, TargetInfo
    from .started import StartedRun

_P = ParamSpec("_P")
_T = TypeVar("_T")
_COPY_OPTIONS = Options(cpu=250, given=frozenset({"cpu"}))


def _with_parameters_of(
    model: Callable[_P, object],
) -> Callable[[Callable[..., _T]], Callable[_P, _T]]:
    def decorate(function: Any) -> Any:
        function.__wrapped__ = model  # For `help` and `inspect.signature`.
        return function

    return decorate


class Batch:
    """A named graph of jobs. The options are defaults for its jobs.

    Relative paths start at the folder that is current now.

    >>> batch = Batch("example", memory="1GiB")
    >>> count = batch.shell('wc -l < "$a" > "$n"', inputs={"a": "a.txt"}, outputs={"n": "n.txt"})
    >>> batch.run()  # doctest: +SKIP
    """

    def __init__(self, name: str, **options: Unpack[JobOptions]) -> None:
        self._open(name, os.getcwd(), options)

    @classmethod
    def _at(cls, root: str, name: str, options: Mapping[str, object]) -> "Batch":
        """A batch whose relative paths start at `root`."""
        batch = cls.__new__(cls)
        batch._open(name, os.path.realpath(root), options)
        return batch

    def _open(self, name: str, root: str, options: Mapping[str, object]) -> None:
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise without_traceback(
                InvalidInput(f"a batch's name must be a line of text: {name!r}")
            )
        try:
            checked_path(root)
        except ValueError as error:
            raise without_traceback(InvalidInput(f"the project's folder {error}")) from None
        self._name = name
        self._layout = Layout(root, folder_name(name))
        self._drafter = Drafter(self, self._layout, options)
        self._reports: Reports = {}
        self._running: Reports = {}
        """The reports of the run that is under way."""
        self._started: StartedRun | None = None
        self._adding = threading.RLock()
        self._last_collection: tuple[object, list[Output] | dict[str | int, Output]] | None = None
        self._globbed: dict[int, dict[tuple[FileSpec, str], int]] = {}
        """By job: a hash of each answer that `files()` gave, from which jobs may be planned."""
        self._matches: Mapping[str, Sequence[tuple[str, ...]]] = {}
        """For each glob of a batch file, the rows that it gave. Each begins with a path."""
        self._place: str | None = None
        """Where the next jobs were written, if not at the line of Python that adds them."""
        self._places: dict[tuple[int, int], tuple[str, CodeType]] = {}
        """The code is kept so that its id is not used again."""

    def __repr__(self) -> str:
        return f'<batch "{self._name}">'

    @property
    def name(self) -> str:
        return self._name

    def _forget(self, job: int) -> None:
        """Another job has taken this one's place."""
        self._reports.pop(job, None)
        self._globbed.pop(job, None)

    def _here(self) -> str:
        if self._place is not None:
            return self._place
        frame = sys._getframe(2)
        key = (id(frame.f_code), frame.f_lasti)
        if key not in self._places:
            file = frame.f_code.co_filename
            file = cell_of(file) or self._layout.relative(file)
            self._places[key] = (f"{file}, line {frame.f_lineno}", frame.f_code)
        return self._places[key][0]

    def shell(
        self,
        script: str,
        *,
        name: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        after: Iterable[Job] = (),
        log: PathLike | None = None,
        place: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Job[None]:
        """Add a script, which gets `inputs`, `outputs` and `params` as variables.

        `log` is a file for what it prints, which is published also when it fails.
        `place` is what messages name in place of the calling line, for code that generates jobs.

        >>> job = Batch("example").shell('echo "$word"', params={"word": "it's text"}, time="1m")
        """
        drafter = self._drafter
        with self._adding:
            parsed = drafter.options(options)
            place = place or self._here()
            job = drafter.shell(script, name, inputs, outputs, params, after, parsed, place)
            return self._added(job, log)

    def _added(self, job: int, log: PathLike | None = None) -> Job:
        if log is not None:
            self._drafter.add_log(job, log)
        if self._started:
            with no_tracebacks():
                self._started._join(job)
        return Job(self, job)

    @overload
    def python(
        self,
        fn: Callable[..., Coroutine[Any, Any, _T]],
        /,
        *args: Any,
        name: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        after: Iterable[Job] = (),
        log: PathLike | None = None,
        place: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Job[_T]: ...

    @overload
    def python(
        self,
        fn: Callable[..., _T],
        /,
        *args: Any,
        name: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        after: Iterable[Job] = (),
        log: PathLike | None = None,
        place: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Job[_T]: ...

    def python(
        self,
        fn: Callable[..., object],
        /,
        *args: Any,
        name: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        after: Iterable[Job] = (),
        log: PathLike | None = None,
        place: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Job:
        """Add a call, which gets `inputs`, `outputs` (as paths) and `params` as keyword arguments.

        A Python job among `args` or `params` stands for its return value.

        >>> batch = Batch("example")
        >>> total = batch.python(sum, [batch.python(pow, 2, n) for n in range(3)])
        """
        if options:
            warn_of_shadowing(fn, options, len(args), inputs, outputs, params)
        own = (name, inputs, outputs, after, log)
        return self._python(fn, args, params, own, options, place or self._here())

    def _python(
        self,
        fn: Callable[..., object],
        args: tuple[object, ...],
        params: object,
        own: Sequence[Any],
        options: Mapping[str, object],
        place: str,
        is_task: bool = False,
    ) -> Job:
        drafter, (name, inputs, outputs, after, log) = self._drafter, own
        with self._adding:
            parsed = drafter.options(options)
            job = drafter.python(
                fn, args, name, inputs, outputs, params, after, parsed, place, is_task
            )
            return self._added(job, log)

    @overload
    def task(
        self, fn: Callable[_P, Coroutine[Any, Any, _T]], /, **options: Unpack[JobOptions]
    ) -> Task[_P, _T]: ...

    @overload
    def task(self, fn: Callable[_P, _T], /, **options: Unpack[JobOptions]) -> Task[_P, _T]: ...

    def task(self, fn: Callable[..., object], /, **options: Any) -> Task[..., Any]:
        """`fn` with these options: a callable that takes its arguments, and adds a job.

        >>> power = Batch("example").task(pow, time="1m")
        >>> power(power(2, 3).value, exp=2).arguments  # doctest: +ELLIPSIS
        'pow(base=<result of "pow/...">, exp=2)'
        """
        return Task(self, fn, options)

    def save(
        self, file: Output | File | PathLike, destination: PathLike, *, place: str | None = None
    ) -> Job[None]:
        """Copy an output or an input to one more place. A destination that ends in / is its folder.

        >>> Batch("example").save("config.yml", "results/").name
        'save/results/config.yml'
        """
        drafter = self._drafter
        source = drafter.describe(file)
        target = os.fspath(destination) if isinstance(destination, os.PathLike) else destination
        if isinstance(target, str) and target:
            if source.directory or (
                source.path
                and not source.either
                and os.path.isdir(self._layout.absolute(source.path))
            ):
                target = target.rstrip("/") + "/"
            elif target.endswith("/"):
                target += base_name(source.path)
        copy = File(target, suffixes=source.suffixes, optional=source.optional)
        copy._either = source.either
        name = f"save/{drafter.describe(copy).path}"
        params = {"suffixes": source.suffixes or [""]}
        inputs, outputs = {"source": file}, {"copy": copy}
        place = place or self._here()
        with self._adding:
            job = drafter.shell(COPY, name, inputs, outputs, params, (), _COPY_OPTIONS, place)
            return self._added(job)

    def target(self, default: str | None = None) -> "TargetInfo":
        """The target that `run()` would use. `default` replaces the one in the settings files.

        >>> Batch("example").target(default="local").backend
        'local'
        """
        from .targets import target_info

        with no_tracebacks():
            return target_info(self._layout, default)

    def _later(
        self, name: str, after: Iterable[Job], expand: Callable[[], None], always: bool = False
    ) -> Job:
        """When the jobs in `after` have succeeded, `expand` adds more to the running batch.

        It may call `files()` and `result()` of finished jobs, and `_later` again. With `always`
        it is called also when some of `after` failed.
        """
        options = Options(always_run=always, given=frozenset({"always_run"}))
        return Job(self, self._drafter.placeholder(name, after, expand, options, self._here()))

    def run(
        self,
        *,
        on: str | None = None,
        parallel: int | None = None,
        workers: int | None = None,
        dry_run: bool = False,
        fail_fast: int | None = None,
        check: bool = True,
        force: str | Sequence[str] | None = None,
        only: str | Sequence[str] | None = None,
        accept: str | Sequence[str] | None = None,
        quiet: bool | None = None,
        locked: bool | None = None,
    ) -> "Run":
        """Run the jobs that cannot be reused. Add jobs and call it again to grow the graph.

        Raises `InvalidInput` before any job starts, and `BatchFailed` at the end unless
        `check=False`. What is not given here comes from the flags of `batchyard run`.

        >>> batch.run(parallel=4, force="align/*")  # doctest: +SKIP
        """
        from .running import run_batch

        given = {
            "on": on,
            "parallel": parallel,
            "workers": workers,
            "dry_run": dry_run,
            "fail_fast": fail_fast,
            "force": force,
            "only": only,
            "accept": accept,
            "quiet": quiet,
            "locked": locked,
        }
        with no_tracebacks():
            return run_batch(self, session.with_choices(given), check)

    @_with_parameters_of(run)
    def start(self, **given: Any) -> "StartedRun":
        """Like `run`, but the driver goes on beside this code, and takes jobs as they are added.

        >>> with batch.start(parallel=4) as run:  # doctest: +SKIP
        ...     print(batch.task(pow)(2, 3).result())
        8
        """
        from .started import start_batch

        signature_of(self.run).bind(**given)
        check = given.pop("check", True)
        with no_tracebacks():
            return start_batch(self, session.with_choices(given), check)
