"""What providers share whose machines see none of the driver's files, only a bucket.

A job runs in one of two ways. If its image has Python, our runtime starts in that container, stages
in, runs it and stages out. Otherwise a stager on a stock Python image does the staging, and the
job's own container starts at the same time, with `sh`; the two meet on a volume that they share.
"""

import os
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from msgspec import Struct, json

from batchyard.backends.abilities import DEFAULT_IMAGE
from batchyard.backends.base import Context, Submission
from batchyard.core import units
from batchyard.core.options import Options
from batchyard.core.provisions import parse_image
from batchyard.runtime import cloud
from batchyard.runtime.base.workdir import Workdir
from batchyard.runtime.containers.sidecar_folder import waiting_command
from batchyard.runtime.protocol import scheme_of
from batchyard.runtime.protocol.pools import POOLS
from batchyard.runtime.protocol.records import Orders
from batchyard.runtime.setup.secrets import secret_variable
from batchyard.runtime.transfer.bucket_workdir import BucketWorkdir

from .arrays.records import ArrayRecords
from .pools.queues.bucket import BucketQueue
from .provider import Array, Provider, Queue, RemoteSettings, SentArray
from .shipping import bundle
from .shipping.bucket import BucketShipper

RUNTIME_BYTES = 128 << 20
"""The memory that our runtime needs beside the job, in an image that stages for itself."""
_IDENTIFYING = ("name", "type", "containerPath")
_CANCEL_GAP = 10.0
_DOCKER = "docker://"
_TIME_TO_BLAME = 1200.0
"""Seconds. Google Batch names a silent VM after 1,080, and AWS a lack of machines after 600."""


def given(members: dict[str, Any]) -> dict[str, Any]:
    """A part of a request, without its empty members."""
    return {name: value for name, value in members.items() if value}


def merged(ours: Any, theirs: Any) -> Any:
    """Tables merge by key. A list grows, and an entry replaces the one of the same name or type.

    >>> merged({"a": [{"name": "x", "v": 1}, {"name": "y"}]}, {"a": [{"name": "x", "v": 2}]})
    {'a': [{'name': 'y'}, {'name': 'x', 'v': 2}]}
    """
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {name: merged(ours.get(name), value) for name, value in theirs.items()}
    if isinstance(ours, list) and isinstance(theirs, list):
        replaced = list(map(_identity, theirs))
        return [item for item in ours if _identity(item) not in replaced] + theirs
    return theirs


def _identity(item: Any) -> Any:
    names = _IDENTIFYING if isinstance(item, dict) else ()
    return next((item[name] for name in names if name in item), item)


class CloudSettings(RemoteSettings, frozen=True):
    """The settings that all clouds have."""

    workdir: str = ""
    """A prefix in a bucket."""
    credentials_file: str = ""
    image: str = ""
    """For jobs that name none."""
    stager_image: str = DEFAULT_IMAGE
    self_staging: bool = False
    """Whether the images of scripts have Python, so that they need no stager."""
    start_wait: str | float = "20m"
    """How long a stager waits to hear from its job's container."""
    checkpoint_interval: str | float = "60s"
    spot_attempts: int = 2
    """After so many preemptions, a job with `spot` gets an ordinary machine."""
    max_queued: int = 100_000
    file_wait: str | float = "0s"

    OF_THE_TARGET: ClassVar[tuple[str, ...]] = (
        *RemoteSettings.OF_THE_TARGET,
        *("workdir", "credentials_file"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spot_attempts < 1:
            raise ValueError("spot_attempts: must be above 0")
        for name in self.__struct_fields__:
            try:
                value = getattr(self, name)
                if name in ("image", "stager_image", "start_wait", "checkpoint_interval"):
                    (parse_image if name.endswith("image") else units.parse_duration)(value)
                if value:
                    self._check(name, value)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None

    def _check(self, name: str, value: Any) -> None:
        """Raises ValueError for a bad value of a setting. It is not asked about empty ones."""

    def require(self, advice: str = "", **examples: str) -> None:
        """Raises ValueError unless the settings of these names are given."""
        lacking = [f'{name} = "{examples[name]}"' for name in examples if not getattr(self, name)]
        if lines := ", ".join(lacking):
            raise ValueError(
                f"it needs more settings, in batchyard.toml or by --set: {lines}{advice}"
            )


class Mounted(Struct, frozen=True):
    """A mount that the provider makes in the job's container."""

    source: str
    path: str
    """Where the job sees it."""
    read_only: bool


class Launch(Struct, frozen=True):
    """What to start for an attempt. The commands are the same for all arrays."""

    image: str
    """The job's. Empty for a script on the machine itself, where `Abilities.bare` allows that."""
    stager_image: str
    """Where `stager` runs. That is `image`, if the job stages for itself."""
    stager: tuple[str, ...]
    job: tuple[str, ...]
    """Runs in `image` at the same time as `stager`. Empty if the job stages for itself."""
    secrets: tuple[tuple[str, str], ...]
    """For `stager` alone: each variable to set, and the job's reference without its `aws:`."""
    mounts: tuple[Mounted, ...]
    """For the container that the job runs in."""


class CloudProvider(Provider):
    """A provider that runs containers, with its workdir in a bucket.

    Its settings derive from `CloudSettings`. It must give the stager all of `variables`, and the
    job's container at least `cloud.ARRAY`.
    """

    index_variable: ClassVar[str]
    """The variable that holds an element's index. It may be unset in an array of one."""
    volume: ClassVar[str]
    """Where `stager` and `job` both see one folder on the machine's own disk. A job that stages
    for itself works there too if it can, else in its container's temporary folder."""
    fails_together: ClassVar[bool] = False
    """Whether the provider can only cancel a whole array, and may end one for a failed element.
    Then an element exits 0 once its outcome is stored, and watches for `cancel_by_marker`."""
    foreign_settings: ClassVar[tuple[str, ...]] = ("engine", "engine_args", "ports", "image_cache")
    has_own_volume: ClassVar[bool] = False
    """Whether each element has `volume` to itself. Then the job's container needs no index."""
    restarts_job: ClassVar[bool] = False
    """Whether it starts the job's container again, should that end before the stager."""
    runs_bare: ClassVar[bool] = False
    """As in its back end's `Abilities.bare`."""
    shipper: BucketShipper

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__(settings, context)
        file = os.path.expanduser(settings.credentials_file)
        self.credentials_file = file and os.path.join(context.layout.root, file)
        self.shipper = BucketShipper(settings.workdir, self.bucket_settings(), context)
        self.probe_patience = _TIME_TO_BLAME + units.parse_duration(settings.start_wait)

    @cached_property
    def workdir(self) -> Workdir:
        return BucketWorkdir(f"{self.shipper.prefix}/arrays", self.shipper.transfers)

    def bucket_settings(self) -> Mapping[str, Mapping[str, Any]]:
        kind = f"{scheme_of(self.settings.workdir)}://"
        return {kind: given({"credentials_file": self.credentials_file})}

    def refusal(self, options: Options, settings: Any) -> str | None:
        if (file := self.credentials_file) and not os.path.isfile(file):
            return f'the credentials_file "{file}" does not exist'
        if any(f"{mount.path}/".startswith(f"{self.volume}/") for mount in options.mounts):
            return f"{self.volume} is where its files are staged; choose another path for the mount"
        # Only the target's settings are refused: a job's own may be meant for other targets.
        for name in self.foreign_settings:
            if getattr(self.settings, name) != getattr(CloudSettings(), name):
                return f'the setting "{name}" has no meaning, as {self.title} runs the containers'
        return None

    def probe_images(self) -> list[str | None]:
        """An array of two in the target's image with a stager, and one that stages for itself."""
        settings = self.settings
        # Spelt with the prefix, the stager's own image is not taken for one that has Python.
        usual = "" if self.runs_bare else _DOCKER + settings.stager_image.removeprefix(_DOCKER)
        direct = [settings.image or usual] * 2 + [settings.stager_image] * 2
        return [*(super().probe_images() if settings.workers else ()), *direct]

    def identity(self, settings: Any) -> tuple[str, str] | None:
        """Who a job acts as, and how that is given access to a bucket."""
        return None

    def launch(self, submission: Submission) -> Launch:
        attempt, settings = submission.attempt, submission.settings
        provisions = attempt.get("provisions", {})
        image = provisions.get("image", DEFAULT_IMAGE)
        has_python = image in (DEFAULT_IMAGE, settings.stager_image) or settings.self_staging
        is_alone = bool(image) and bool(
            has_python or "packages" in provisions or "script" not in attempt
        )
        index = "" if self.has_own_volume else self.index_variable
        waiter = waiting_command(self.volume, cloud.ARRAY, index, self.restarts_job)
        references = provisions.get("secrets", {}).values()
        boot = bundle.boot_program(scheme_of(self.settings.workdir))
        return Launch(
            image.removeprefix(_DOCKER),
            (image if is_alone else settings.stager_image).removeprefix(_DOCKER),
            ("python3", "-c", boot, "job" if is_alone else "stager"),
            () if is_alone else tuple(waiter),
            tuple((secret_variable(r), r.partition(":")[2]) for r in dict.fromkeys(references)),
            tuple(
                Mounted(mount["source"], mount["path"], "read_only" in mount)
                for mount in provisions.get("mounts", ())
            ),
        )

    def shape(self, submission: Submission) -> Hashable:
        """All that a request may depend on. A provider that uses less can make larger arrays."""
        attempt, options = submission.attempt, submission.options
        sizes = (attempt["cpu"], attempt.get("memory", 0), options.gpus, options.disk, options.time)
        own = (options.spot, options.secrets, json.encode(submission.settings))
        return self.launch(submission), sizes, own

    def variables(self, array: Array) -> Mapping[str, str]:
        """The stager's variables, about 800 bytes. Elements share `launch`, settings and GPUs."""
        first = array.submissions[0]
        orders: Orders = {
            "array": array.location,
            "runtime": self.shipper.runtime,
            "bucket": self.shipper.settings_for_jobs,
            "index": self.index_variable,
            "volume": self.volume,
            "grace": units.parse_duration(first.settings.grace),
            "start_wait": units.parse_duration(first.settings.start_wait),
        }
        if identity := self.identity(first.settings):
            orders["identity"] = identity
        if self.has_own_volume:
            orders["own_volume"] = True
        if first.options.gpus:
            orders["gpus"] = -(-first.options.gpus // 1000)
        if self.fails_together:
            gap = min(_CANCEL_GAP, units.parse_duration(self.settings.poll_interval))
            orders["exit_zero"], orders["cancel_gap"] = True, max(gap, 0.2)
        return {cloud.ARRAY: array.name, cloud.ORDERS: json.encode(orders).decode()}

    def queue(self, name: str) -> Queue:
        return BucketQueue(self.workdir, f"{POOLS}/{name}/queue", self.shipper.settings_for_jobs)

    def cancel_by_marker(self, arrays: Sequence[SentArray]) -> None:
        """Cancel through the workdir. Running elements stop at their next check, others at once."""
        records = ArrayRecords(self)
        for array in arrays:
            records.mark_cancelled(array.name, array.indexes)
