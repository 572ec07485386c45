"""What a back end for a scheduler or a cloud service supplies: a `Provider`, and its parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct

from batchyard.backends.abilities import ContainerSettings
from batchyard.backends.base import Context, Request, Submission
from batchyard.backends.logs import Printed
from batchyard.core import units
from batchyard.core.options import Options
from batchyard.journal.layout import Layout
from batchyard.runtime.base import files, shared_folder
from batchyard.runtime.base.workdir import Workdir
from batchyard.runtime.protocol import is_url
from batchyard.runtime.protocol.records import Attempt, Outcome, Status

_AMOUNTS: dict[str, tuple[Callable[[object], float], object]] = {
    "max_memory": (units.parse_size, 0),
    **dict.fromkeys(("gather", "poll_interval", "file_wait", "grace"), (units.parse_duration, 0)),
    "worker_cpu": (units.parse_thousandths, 0.1),
    "worker_memory": (units.parse_size, "64MiB"),
    "worker_time": (units.parse_duration, "10s"),
    "worker_idle": (units.parse_duration, "1s"),
    "worker_lease": (units.parse_duration, "5s"),
}
"""For each setting that is an amount: its parser, and its least value."""


class RemoteSettings(ContainerSettings, frozen=True):
    """The settings that every provider has. A provider's own type adds to them."""

    max_queued: int = 1000
    """How many attempts may be at the provider at once, running or not."""
    max_memory: str | int | None = None
    """The ceiling for doubling a job's memory after a memory kill."""
    gather: str | float = "1s"
    """How long a ready job waits for like ones, while others are under way."""
    poll_interval: str | float = "30s"
    """The time between two status calls grows to this."""
    file_wait: str | float = "60s"
    """How late the workdir may show what another machine wrote."""
    grace: str | float = "5s"
    """The time between TERM and KILL."""
    workers: int = 0
    """Run jobs in at most so many workers, which pull them from a queue. A job may say 0."""
    worker_cpu: str | float | None = None
    """By default a worker has the size of one job."""
    worker_memory: str | int | None = None
    worker_time: str | float | None = None
    worker_idle: str | float = "60s"
    """How long a worker waits for work before it leaves."""
    worker_lease: str | float = "2m"
    """How long a worker may be silent before its jobs go to another."""

    OF_THE_TARGET: ClassVar[tuple[str, ...]] = (
        "max_queued",
        "max_memory",
        "gather",
        "poll_interval",
        "file_wait",
        "worker_idle",
        "worker_lease",
    )
    """The settings that one job cannot override."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_queued < 1:
            raise ValueError("max_queued: must be above 0")
        if self.workers < 0:
            raise ValueError("workers: must be 0 or more")
        for name, (parse, least) in _AMOUNTS.items():
            try:
                if (value := getattr(self, name)) is not None and parse(value) < parse(least):
                    raise ValueError(f"must be at least {least}")
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None


class Limits(Struct, frozen=True):
    """How much a provider takes at once, how often it may be called, and how late it answers."""

    array_size: int
    submit_gap: float = 0.1
    """The least time between two submissions, in seconds."""
    poll_gap: float = 1.0
    """The least time between two status calls."""
    lag: float = 0.0
    """How long after a submission the provider may still deny all knowledge of it, and
    after a start still call it queued."""
    start_lag: float = 0.0
    """How much longer than `lag` the provider may call a started element queued."""


class Array(Struct, frozen=True):
    """Like attempts that go out in one call. There may be just one."""

    name: str
    """Unique, of lower-case letters, digits and hyphens, and at most 40 of them."""
    location: str
    """The array's folder in the workdir, where each element finds its attempt by its index."""
    shape: Any
    submissions: Sequence[Submission]

    @property
    def attempt_keys(self) -> list[str]:
        return [submission.attempt["key"] for submission in self.submissions]


class SentArray(Struct, frozen=True):
    """An array that the provider has, and the elements that a call is about."""

    name: str
    id: str
    size: int
    indexes: Collection[int]
    is_all: bool = True
    """Whether all elements outside `indexes` are over."""


class ProviderStatus(Struct, frozen=True, gc=False):
    """What the provider says of one element."""

    phase: Literal["queued", "running", "unclear", "ended"]
    """A state that is on the way to another, or that we have never heard of, is unclear."""
    message: str = ""
    """Why it waits, or how it ended."""
    status: Status | None = None
    """The cause of its end. None if nothing should have kept it from writing its outcome.
    A queued element with a status will never leave the queue, and is cancelled for that cause."""
    memory: int = 0
    """The memory that it was granted."""
    patience: float | None = None
    """For how many seconds it may wait for this reason, before it counts as unable to start.
    0 says that it might still start, but has used up the time that the user allows."""
    unclaimed: str = ""
    """Why it could not be set up, should it turn out to have ended without claiming its attempt."""
    is_lasting: bool = True
    """Whether `unclaimed` would hold for another attempt too. If not, this one was lost."""
    lacks_program: bool = False
    """Whether its container's command seems to be missing from the image."""


class Queue(ABC):
    """The driver's side of a queue that workers pull from. It delivers each message at least once,
    in about the order of putting. A claim in the workdir decides who runs what.

    Making one needs no credentials and no network. It is known by a name alone, which is
    `batchyard-` and at most 40 lower-case letters, digits and hyphens, and is never used again.

    Calls block, and may be repeated. They raise `BatchyardError` for what the user must put right,
    such as a missing permission, and OSError for what may work later.
    """

    @abstractmethod
    def create(self, lease: int) -> dict[str, Any]:
        """Returns the address for `runtime.pool.queues.connect`: JSON, with no credential in it.

        A message that was taken is hidden for `lease` seconds, which is from 10 to 600.
        """

    @abstractmethod
    def put(self, messages: Sequence[str]) -> None:
        """Any number of them, each of under 1,000 printable ASCII characters.

        After an error, some may have arrived. It may be called without `create`, on a queue that
        an earlier driver made.
        """

    @abstractmethod
    def remove(self) -> None:
        """With its messages, and all else that `create` made. It need not exist."""


class Shipper:
    """Moves an attempt's files to its machine, and its logs and its result back.

    This base class is for machines that see the driver's files, so it moves nothing. All methods
    but `weight` may block, and raise OSError.
    """

    def __init__(self, layout: Layout, url: str = "") -> None:
        self.layout = layout
        self.url = url
        """The workdir that it moves them to."""

    def weight(self, attempt: Attempt) -> float | None:
        """About how many bytes `ship` would move, or None if the attempt needs no shipping."""
        return None

    def ship(self, attempt: Attempt) -> Attempt:
        """Upload an attempt's files, and return it with their locations. May raise `FailAttempt`."""
        return attempt

    def receive(self, outcome: Outcome) -> None:
        """Bring an attempt's logs and result to where they would be, had it run here."""

    def has_arrived(self, outcome: Outcome) -> bool:
        """Whether the outputs and the result that another machine wrote can be seen from here."""
        paths = [output[0] for output in outcome.get("outputs", ()) if output]
        if (result := outcome.get("result")) and "data" not in result:
            paths.append(files.blob_path(self.layout.blobs, result["digest"]))
        return all(is_url(path) or shared_folder.shows(path) for path in paths)

    def close(self, erase: bool) -> None:
        """Stop all transfers. With `erase`, also remove all that the batch has on the far side."""


class Provider(ABC):
    """The translation between a back end's verbs and one scheduler or cloud service.

    Calls may block, and come from several threads at once. None retries or sleeps.

    Besides `CallFailed` they may raise `BatchyardError`, say for expired credentials. That stops the
    driver, and leaves the attempts for the next one.
    """

    title: ClassVar[str]
    """Its name in messages."""
    element_id: ClassVar[str] = "{id}:{index}"
    """How the provider's own tools name an element of an array of several."""
    probe_patience: float = 120.0
    """How many seconds `doctor` waits for a job."""
    limits: Limits
    """Its limits, as far as they are known without a call."""

    def __init__(self, settings: Any, context: Context) -> None:
        """Needs no credentials and no network, nor do `refusal`, `shape` and `requests`."""
        self.settings = settings
        self.context = context
        self.shipper = Shipper(context.layout)

    @property
    @abstractmethod
    def workdir(self) -> Workdir:
        """The folder for the records of its arrays and pools. It is asked for only when needed."""

    def refusal(self, options: Options, settings: Any) -> str | None:
        """Why a job with these options cannot run here, if so."""
        return None

    def shared_disk(self, options: Options, settings: Any) -> tuple[int, int] | None:
        """See `Backend.shared_disk`."""
        return None

    def bucket_settings(self) -> Mapping[str, Mapping[str, Any]]:
        """Defaults for the `[buckets]` tables, by their names: `{"s3://": {"profile": ...}}`."""
        return {}

    @abstractmethod
    def shape(self, submission: Submission) -> Hashable:
        """Equal for attempts that can share an array."""

    @abstractmethod
    def requests(self, array: Array) -> list[Request]:
        """What `submit` would send."""

    def verify(self) -> None:  # noqa: B027
        """Raise `InvalidInput` if this machine cannot submit at all. It must be quick."""

    def learn_limits(self) -> Limits:
        """Called before the first submission."""
        return self.limits

    @abstractmethod
    def submit(self, array: Array) -> str:
        """Returns the provider's id for the array."""

    @abstractmethod
    def find(self, names: Collection[str]) -> Mapping[str, str]:
        """The ids of those arrays that arrived, by name."""

    @abstractmethod
    def poll(self, arrays: Sequence[SentArray]) -> Mapping[str, Mapping[int, ProviderStatus]]:
        """By name and index. Leave out only what the provider is sure not to know."""

    @abstractmethod
    def cancel(self, arrays: Sequence[SentArray]) -> None:
        """Ask for their end. `poll` confirms it."""

    def release(self, ids: Collection[str]) -> None:  # noqa: B027
        """Delete what the engine keeps of these arrays, all of whose attempts are settled."""

    def sweep(self, tokens: Collection[str]) -> None:  # noqa: B027
        """The same for all arrays of the runs with these tokens, whichever driver sent them."""

    def queue(self, name: str) -> Queue | None:
        """The queue that a pool's workers pull from. With None, it is a folder in the workdir."""
        return None

    def read_log(self, element: SentArray, position: Any) -> Printed | None:
        """What an attempt has printed since `position`, which is None at first.

        `element` has one index, whose attempt may not have started yet, or may just have ended.
        A provider without a log service returns None, and the log is read from the workdir.
        """
        return None

    def probe_images(self) -> list[str | None]:
        """The image of each job that `doctor` runs, or None for one without.

        With workers, the first job runs in one, and the others go out directly.
        """
        # A worker runs in its jobs' image, which must therefore have Python.
        return [(self.settings.workers and getattr(self.settings, "image", "")) or None]

    def check(self) -> list[tuple[bool, str]]:
        """For `doctor`. If all is in order, a probe job follows."""
        return []
