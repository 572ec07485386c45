"""`Task`, and the types of the options, which only type checkers read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    ParamSpec,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from batchyard.core.annotations import signature_of

from .files import PathLike
from .job import Job

if TYPE_CHECKING:
    from inspect import Signature

    from .batch import Batch

_P = ParamSpec("_P")
_T = TypeVar("_T", covariant=True)
_OF_ONE_JOB = ("name", "inputs", "outputs", "after", "log")
_Duration = float | str | timedelta


class CallOptions(TypedDict, total=False):
    """All but `on`, which an `Executor` takes as a parameter of its own."""

    cpu: float | str | None
    nodes: int | None
    ranks: int | None
    gpus: float | str | None
    memory: float | str | Sequence[float | str] | None
    disk: float | str | None
    time: _Duration | Sequence[_Duration] | None
    files: PathLike | Sequence[PathLike] | None
    setup: str | Sequence[str] | None
    image: PathLike | None
    conda: PathLike | Sequence[str] | None
    requirements: PathLike | Sequence[str] | None
    env: Mapping[str, PathLike | float] | None
    secrets: Mapping[str, str] | None
    mounts: PathLike | Sequence[PathLike] | None
    cwd: PathLike | None
    shell: str | None
    strict: bool | None
    stage_in: Literal["link", "copy"] | None
    isolate: bool | None
    track: str | Sequence[str] | None
    retries: int | None
    retry_on: int | str | Sequence[int | str] | None
    machine_retries: int | None
    spot: bool | None
    checkpoint: bool | None
    allow_failure: bool | None
    always_run: bool | None
    cache: bool | None
    store: bool | None
    keep_temps: bool | None
    limit: Mapping[str, int] | None
    settings: Mapping[str, object] | None


class JobOptions(CallOptions, total=False):
    """The options of a job, for a dict that is given as `**options`. None means not given.

    >>> large: JobOptions = {"cpu": 8, "memory": "32GiB"}
    """

    on: str | None


class Task(Generic[_P, _T]):
    """A function with the options of its jobs. Calling it adds a job to the batch.

    >>> from batchyard import Batch
    >>> power = Batch("example").task(pow, cpu=2)
    >>> power.options(name="eight")(2, exp=3)
    <job "eight": waiting>
    """

    def __init__(
        self, batch: "Batch", function: Callable[..., object], options: Mapping[str, Any]
    ) -> None:
        self._batch, self._function, self._given = batch, function, options
        self._options = dict(options)
        self._own = [self._options.pop(name, None) for name in _OF_ONE_JOB]
        self.__doc__ = getattr(function, "__doc__", None)

    def __repr__(self) -> str:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        return f'<task {name} of batch "{self._batch.name}">'

    @property
    def __signature__(self) -> "Signature":
        return signature_of(self._function)

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Job[_T]:
        batch = self._batch
        return batch._python(
            self._function, args, kwargs, self._own, self._options, batch._here(), is_task=True
        )

    @overload
    def options(
        self,
        *,
        name: str | None = None,
        after: Iterable[Job[object]] = (),
        log: PathLike | None = None,
        **options: Unpack[JobOptions],
    ) -> "Task[_P, _T]": ...

    @overload
    def options(
        self,
        *,
        name: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        after: Iterable[Job[object]] = (),
        log: PathLike | None = None,
        **options: Unpack[JobOptions],
    ) -> "Task[..., _T]": ...

    def options(self, **options: Any) -> "Task[..., _T]":
        """A variant with these options in place of its own.

        `inputs` and `outputs` fill some of the function's parameters, so a type checker no longer
        checks the arguments of such a variant.
        """
        if isinstance(after := options.get("after"), Iterable):
            options["after"] = list(after)  # A generator would serve only the first call.
        return Task(self._batch, self._function, {**self._given, **options})
