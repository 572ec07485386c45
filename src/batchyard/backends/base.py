"""The interface of a back end: four verbs in bulk, and its limits as data. It never sees the graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
from msgspec import Struct

from batchyard.core.errors import nearest
from batchyard.core.options import Options
from batchyard.core.pool import Capacity
from batchyard.journal.layout import Layout
from batchyard.runtime.base.loop import Loop
from batchyard.runtime.protocol import is_url

from .abilities import Abilities

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Attempt, Outcome, Start, Wait

    from .logs import Printed


class Context(Struct, frozen=True):
    """What a back end is made with. Making one starts nothing and writes nothing."""

    layout: Layout
    loop: Loop
    token: str = ""
    """The prefix of the key of every attempt of this run."""
    parallel: int | None = None
    durable: bool = True
    """Whether attempts should go on when the driver dies."""
    read_only: bool = False
    """For `status`: polling must then change nothing."""
    tell: Callable[[str], None] = lambda message: None
    """Shows a message to the user. It must be called on the loop."""
    target: str = ""
    """The name of the target."""
    defaults: Options = Options()
    """For `doctor`: the target's default options, which its probe job is to have."""


class Submission(Struct, gc=False):
    """An attempt as the driver hands it to a back end."""

    attempt: "Attempt"
    settings: Any
    """The target's settings, with the job's overrides."""
    options: Options
    """The job's options. A retry may have more memory, so take that from the attempt."""
    priority: float = 0.0
    """For a back end that holds attempts back: the higher, the sooner."""
    is_shipped: bool = False
    """Whether its files have been uploaded for a machine that does not see the driver's."""


class Request(Struct):
    """One call to a provider, in the provider's own names."""

    operation: str
    body: Any


class Backend(ABC):
    """Runs attempts on one engine, for one target.

    No method may block: slow work goes to `context.loop`, and wakes it when there is news.
    """

    Settings: ClassVar[type[Struct]]
    """A frozen struct. Every field can be given as text."""
    abilities: ClassVar[Abilities] = Abilities()
    usual_variables: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Settings, each with the variable by which its provider's own tools know it."""

    def __init__(self, settings: Any, context: Context) -> None:
        self.settings = settings
        self.context = context

    @classmethod
    def parse_settings(cls, written: Mapping[str, object]) -> Any:
        """The `Settings` for what the user wrote. Raises ValueError with a finished message."""
        known = cls.Settings.__struct_fields__
        for name in written:
            if name not in known:
                raise ValueError(f'there is no setting "{name}"{nearest(name, known)}')
        if not written and len(cls.Settings.__struct_defaults__) == len(known):
            return cls.Settings()
        try:
            return msgspec.convert(dict(written), cls.Settings, strict=False)
        except msgspec.ValidationError as error:
            cause, _, place = str(error).partition(" - at `$.")
            raise ValueError(f"{place.rstrip('`')}: {cause}" if place else cause) from None

    @abstractmethod
    def capacity(self, needs_gpus: bool) -> Capacity:
        """What the driver may have at this target at once."""

    def refusal(self, options: Options, settings: Any) -> str | None:
        """Why a job with these options, and the settings that they give, cannot run here."""
        return None

    def shared_disk(self, options: Options, settings: Any) -> tuple[int, int] | None:
        """Where inputs are copied to a machine: its disk's bytes, and how many such jobs it takes."""
        return None

    def bucket_settings(self) -> Mapping[str, Mapping[str, Any]]:
        """Defaults for the `[buckets]` tables that follow from its settings, such as a profile."""
        return {}

    def workdir_url(self, settings: Any) -> str:
        """Where a job with these settings has its workdir, unless that is a folder of this machine."""
        workdir = getattr(settings, "workdir", None) or ""
        return workdir if is_url(workdir) else ""

    def reach(self, has_calls: bool) -> None:  # noqa: B027
        """Before a run: log in, which may block. Raises `InvalidInput` if no job could run.

        `has_calls` says whether functions are to run in the target's own Python.
        """

    def workdir_parent(self) -> str:
        """The folder outside the project in which batches are to have their workdirs, if any."""
        return ""

    def requests(self, submissions: Sequence[Submission]) -> list[Request]:
        """What `submit` would send to a provider. It needs no credentials and no network."""
        return []

    @abstractmethod
    def submit(self, submissions: Sequence[Submission]) -> None:
        """Start attempts, whose keys are in the journal. Each gets one outcome from `poll`."""

    @abstractmethod
    def poll(self) -> "Sequence[Start | Wait | Outcome]":
        """What has happened since the last call. An outcome means that the attempt is gone."""

    @abstractmethod
    def cancel(self, keys: Collection[str], force: bool = False) -> None:
        """End attempts: after a grace period, or with `force` at once."""

    @abstractmethod
    def find(self, keys: Collection[str]) -> None:
        """Take over an earlier driver's attempts. One that never arrived is "unstarted"."""

    def withdraw(self, keys: Collection[str]) -> None:  # noqa: B027
        """End as "unstarted" those attempts that have not started. The others go on."""

    def warm_up(self) -> None:  # noqa: B027
        """Prepare for attempts, which are about to come."""

    def close(self, open_keys: Collection[str] | None) -> None:  # noqa: B027
        """Disconnect, and remove all records but those of `open_keys`. With None, remove none."""

    def read_log(self, key: str, position: Any) -> "Printed":
        """For `logs`: what an open attempt has printed since `position`, at first None.

        This method blocks, and may raise OSError or `BatchyardError`.
        """
        from .logs import read_files

        workdir = self.workdir_url(self.settings)
        return read_files(self.context.layout, workdir, key, position, self.bucket_settings())

    def check(self) -> list[tuple[bool, str]]:
        """For `doctor`: what was examined, and whether it is in order."""
        return []
