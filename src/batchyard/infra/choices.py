"""What a user chooses about a stack: checked, and stored in the stack for the next `up`."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from batchyard.core.errors import InvalidInput
from batchyard.core.units import GIB, parse_size
from batchyard.readers.text import quoted

FORMAT = 2
DEFAULT_PREFIX = "batchyard"
MOST_SUBNETS = 16
MOST_VCPUS = 1_000_000
LEAST_DISK, MOST_DISK = 30, 16_384
"""In GiB: the size of ECS's machine image, and of the largest gp3 volume in every region."""
LEAST_THROUGHPUT, MOST_THROUGHPUT = 125, 1000
"""In MiB/s, of a gp3 volume in every region."""

_PREFIX = re.compile(r"(?=.{2,24}\Z)[a-z][a-z0-9]*(-[a-z0-9]+)*")
_BUCKET = (
    # No "$" or "?": CloudFormation and IAM would read them as a variable and a wildcard.
    r"s3://[a-z0-9*][a-z0-9.*-]{0,62}(/[^$?\x00-\x1f\x7f\ud800-\udfff]{0,200})?",
    "s3://BUCKET or s3://BUCKET/FOLDER, with no $ or ?",
)
_ARN = r"arn:aws[a-z-]*:"
_NAME = r"[\w/+=.@*!-]{1,512}"
_NAMES = {
    "bucket": (
        r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]",
        "3 to 63 lowercase letters, digits and hyphens, without s3://",
    ),
    "queue": (r"[A-Za-z0-9][\w-]{1,122}", "2 to 123 letters, digits, - and _"),
}

# For each list: its flag, its greatest length, the form of an entry, and that in words.
_LISTS = {
    "instance_types": (
        "--instance-type",
        100,
        r"[a-z][a-z0-9_-]{1,30}(\.[a-z0-9-]{1,20})?",
        "a type such as c7i.4xlarge, a family such as c7i, or default_x86_64",
    ),
    "subnets": (
        "--subnet",
        MOST_SUBNETS,
        r"subnet-[0-9a-f]{8,17}",
        "an id such as subnet-0a1b2c3d",
    ),
    "read_buckets": ("--read-bucket", 20, *_BUCKET),
    "write_buckets": ("--write-bucket", 20, *_BUCKET),
    "secrets": (
        "--secret",
        40,
        rf"{_NAME}|{_ARN}(secretsmanager:[a-z0-9-]+:\d{{12}}:secret:"
        rf"|ssm:[a-z0-9-]+:\d{{12}}:parameter/){_NAME}",
        "a secret's name, or the ARN of a secret or a parameter",
    ),
    "job_policies": (
        "--job-policy",
        10,
        rf"{_ARN}iam::(aws|\d{{12}}):policy/[\w/+=,.@-]{{1,512}}",
        "the ARN of a managed policy",
    ),
}


class Choices(msgspec.Struct, frozen=True, kw_only=True):
    prefix: str = DEFAULT_PREFIX
    capacity: Literal["on-demand", "spot", "both"] = "on-demand"
    instance_types: tuple[str, ...] = ("default_x86_64",)
    min_vcpus: int = 0
    max_vcpus: int = 256
    disk: int = 200
    """In GiB: the least that a machine has."""
    disk_per_vcpu: int = 12
    disk_throughput: int = 0
    """In MiB/s. With 0 it follows the machine's size."""
    machines: dict[str, int] = {}
    """The vCPUs of each type that `instance_types` stands for in the region, as last looked up."""
    bucket: str = ""
    queue: str = ""
    """With `bucket`: empty where the name follows from the prefix."""
    vpc: str = ""
    """Empty where the stack makes its own network."""
    subnets: tuple[str, ...] = ()
    read_buckets: tuple[str, ...] = ()
    write_buckets: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    job_policies: tuple[str, ...] = ()
    zones: tuple[str, ...] = ()
    """The letters of the zones of a new network. They are looked up once, and never change."""
    bucket_exists: bool = False
    """An earlier stack of this name left its bucket, which this one uses and does not make."""

    def bucket_name(
        self, account: str = "${AWS::AccountId}", region: str = "${AWS::Region}"
    ) -> str:
        return self.bucket or f"{self.prefix}-{account}-{region}"


def check_prefix(prefix: str) -> None:
    if not _PREFIX.fullmatch(prefix):
        raise InvalidInput(
            f"--prefix {quoted(prefix)}: it starts the name of a bucket, so it needs 2 to 24 "
            "lowercase letters, digits and single hyphens, with a letter first"
        )


def from_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The choices that were given. An empty text in place of a list's entries empties the list.

    >>> from_flags({"disk": "1TiB", "secrets": ("",), "instance_types": ("c7i, m7i",), "vpc": None})
    {'disk': 1024, 'secrets': (), 'instance_types': ('c7i', 'm7i')}
    """
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    faults = []
    for name in [name for name in _LISTS if name in given]:
        flag, most, form, words = _LISTS[name]
        entries = given[name]
        if name in ("instance_types", "subnets"):
            entries = ",".join(entries).split(",")
        if name == "secrets":
            entries = [entry.removeprefix("aws:") for entry in entries]  # As a job spells it.
        given[name] = tuple(dict.fromkeys(filter(None, map(str.strip, entries))))
        faults += [
            f"{flag} {quoted(entry)}: write {words}"
            for entry in given[name]
            if not re.fullmatch(form, entry, re.ASCII)
        ]
        if len(given[name]) > most:
            faults.append(f"{flag}: there may be {most} of these, not {len(given[name]):,}")
    if given.get("instance_types") == ():
        given["instance_types"] = Choices().instance_types
    if given.get("vpc") and not re.fullmatch(r"vpc-[0-9a-f]{8,17}", given["vpc"]):
        faults.append(f"--vpc {quoted(given['vpc'])}: write an id such as vpc-0a1b2c3d")
    for name, (form, words) in _NAMES.items():
        if given.get(name) and not re.fullmatch(form, given[name], re.ASCII):
            faults.append(f"--{name} {quoted(given[name])}: write {words}")
    for name, least in (("disk", LEAST_DISK), ("disk_per_vcpu", 0)):
        try:
            if name in given:
                given[name] = _gibibytes(given[name], least)
        except (ValueError, OverflowError) as error:
            faults.append(f"--{name.replace('_', '-')}: {error}")
    if 0 < given.get("disk_throughput", 0) < LEAST_THROUGHPUT:
        faults.append(f"--disk-throughput: gp3 starts at {LEAST_THROUGHPUT}")
    if faults:
        raise InvalidInput(*faults)
    return given


def _gibibytes(text: str, least: int) -> int:
    size = math.ceil(parse_size(f"{text}GiB" if text.isdigit() else text) / GIB)
    if not least <= size <= MOST_DISK:
        raise ValueError(f"a machine takes from {least}GiB to {MOST_DISK // 1024}TiB")
    return size


def changed(before: Choices, given: Mapping[str, Any]) -> Choices:
    choices = msgspec.structs.replace(before, **given)
    if choices.min_vcpus > choices.max_vcpus:
        raise InvalidInput(
            f"--min-vcpus is {choices.min_vcpus:,}, above --max-vcpus, {choices.max_vcpus:,}"
        )
    return choices


def stored(choices: Choices) -> dict[str, Any]:
    # As one text: CloudFormation reads metadata as YAML would, and may turn a number into a string.
    return {"batchyard": {"format": FORMAT, "choices": msgspec.json.encode(choices).decode()}}


def restored(template: Mapping[str, Any], stack: str) -> Choices:
    """The choices in a deployed template."""
    try:
        record = template["Metadata"]["batchyard"]
        is_newer = int(record["format"]) > FORMAT
        choices = None if is_newer else msgspec.json.decode(record["choices"], type=Choices)
    except (LookupError, TypeError, ValueError):
        raise InvalidInput(
            f"the stack {quoted(stack)} was not made by batchyard, so it is left alone; "
            "choose another --prefix"
        ) from None
    if choices is None:
        raise InvalidInput(
            f"the stack {quoted(stack)} was made by a newer batchyard; upgrade this one"
        )
    return choices
