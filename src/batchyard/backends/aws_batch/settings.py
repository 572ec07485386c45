"""The settings of an AWS Batch target."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import field

from batchyard.backends.remote.cloud import CloudSettings
from batchyard.core import units

from . import overrides, sizes

_ARN = r"arn:aws[a-z-]*:"
_QUEUE = (
    rf"({_ARN}batch:[a-z0-9-]+:\d{{12}}:job-queue/)?[\w-]{{1,128}}",
    "a job queue's name or ARN",
)
_ROLE = (rf"({_ARN}iam::\d{{12}}:role/)?[\w+=,.@/-]{{1,576}}", "a role's name or ARN")
_FORMS = {
    "workdir": (r"s3://[^/].*", 'like "s3://my-bucket/work"'),
    "queue": _QUEUE,
    "spot_queue": _QUEUE,
    "job_role": _ROLE,
    "execution_role": _ROLE,
    "region": (r"[a-z]{2,}(-[a-z]+)+-\d+", 'a region, such as "eu-west-1"'),
    "log_group": (r"[\w./#-]{1,512}", "a log group's name"),
    "share_identifier": (r"[A-Za-z0-9]{1,255}\*?", "a share identifier, of letters and digits"),
    "profile": (r"[^\x00-\x1f]+", "a profile's name"),
    "credentials_file": (r"[^\x00-\x1f]+", "a path"),
}
_LEAST_FOR_A_STAGER = 128
_MOST_TAGS = 45
"""AWS allows 50 tags, and Batch adds its own to a task."""


class AwsBatchSettings(CloudSettings, frozen=True):
    """The settings of an AWS Batch target. docs/targets/aws.md describes each."""

    profile: str = ""
    region: str = ""
    queue: str = ""
    spot_queue: str = ""
    """The queue for jobs with `spot`."""
    queue_wait: str | float = "4h"
    """How long a job may be RUNNABLE while none of the run's jobs runs in its queue."""
    job_role: str = ""
    execution_role: str = ""
    log_group: str = ""
    tags: dict[str, str | int] = field(default_factory=dict)
    share_identifier: str = ""
    fargate: bool = False
    public_ip: bool = False
    """Fargate needs a public address to pull images, in a subnet without a NAT gateway."""
    instance_disk: str | int = "30GiB"
    """The disk of the queue's EC2 machines. Batch has no way to ask for disk there."""
    stager_memory: str | int = f"{sizes.STAGER_MEBIBYTES}MiB"
    overrides: dict[str, Any] = field(default_factory=dict)

    OF_THE_TARGET: ClassVar[tuple[str, ...]] = (
        *CloudSettings.OF_THE_TARGET,
        "profile",
        "region",
        "queue_wait",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, (form, what) in _FORMS.items():
            if (text := getattr(self, name)) and not re.fullmatch(form, text, re.ASCII):
                raise ValueError(f"{name}: {text!r:.80} is not {what}")
        checks = {
            "queue_wait": units.parse_duration,
            "instance_disk": units.parse_size,
            "stager_memory": _mebibytes,
            "tags": _check_tags,
            "overrides": overrides.checked,
        }
        for name, check in checks.items():
            try:
                check(getattr(self, name))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        advice = "; `batchyard infra aws up` makes a queue and a bucket"
        self.require(advice, queue="my-queue", workdir="s3://my-bucket/work")

    @property
    def stager_mebibytes(self) -> int:
        return _mebibytes(self.stager_memory)


def _mebibytes(size: object) -> int:
    if (mebibytes := units.parse_size(size) >> 20) < _LEAST_FOR_A_STAGER:
        raise ValueError(f"must be at least {_LEAST_FOR_A_STAGER}MiB")
    return mebibytes


def _check_tags(tags: Mapping[str, str | int]) -> None:
    if len(tags) > _MOST_TAGS:
        raise ValueError(f"a job can have {_MOST_TAGS}")
    for key, value in tags.items():
        if key.lower().startswith("aws:"):
            raise ValueError(f"{key!r:.80} begins with aws:, which is kept for AWS")
        for text, least, most in ((key, 1, 128), (str(value), 0, 256)):
            if not re.fullmatch(rf"[\w .:/=+@-]{{{least},{most}}}", text):
                raise ValueError(
                    f"{text!r:.80} must be {least} to {most} letters, digits, spaces or _.:/=+@-"
                )
