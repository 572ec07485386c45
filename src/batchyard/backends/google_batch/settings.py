"""The settings of a Google Batch target."""

import re
import shlex
from typing import Any, ClassVar

from batchyard.backends.remote.cloud import CloudSettings
from batchyard.core import units
from batchyard.core.text import checked

from . import names, raw
from .client import address_of

_MOST = {"parallelism": 5000, "tasks_per_node": 20}
_MOST_LABELS = 57
"""A VM can have 64 labels. Three are the service's, and four ours."""
_SMALLEST_DISK = 30 * 10**9
_NAME = r"[a-z]([-a-z0-9]*[a-z0-9])?"
_PATH = r"(/[^/:\s]+)+/?"
_FORMS = {
    "project": (r"[a-z0-9][-a-z0-9.:]*", 'a project\'s id, such as "my-project"'),
    "region": (r"[a-z]+(-[a-z]+)+\d+", 'a region, such as "us-central1"'),
    "service_account": (r"[\w.-]+@[\w.-]+", "an address: NAME@PROJECT.iam.gserviceaccount.com"),
    "network": (rf"(\S*global/networks/)?{_NAME}", "a name, or projects/P/global/networks/NAME"),
    "subnetwork": (
        rf"(\S*regions/[\w-]+/subnetworks/)?{_NAME}",
        "a name, or projects/P/regions/R/subnetworks/NAME",
    ),
    "machine_type": (_NAME, 'a machine type, such as "n2-standard-4"'),
    "accelerator": (_NAME, 'a type of GPU, such as "nvidia-l4"'),
    "boot_disk_type": (_NAME, 'a type of disk, such as "pd-ssd"'),
    "logs": (rf"cloud-logging|none|{_PATH}", '"cloud-logging", "none" or an absolute path'),
    "workdir_mount": (_PATH, 'an absolute path, such as "/mnt/disks/work"'),
}
_IN_TEMPLATE = (
    "machine_type accelerator boot_disk boot_disk_type boot_image network subnetwork "
    "no_external_ip_address"
)


class GoogleSettings(CloudSettings, frozen=True):
    """The settings of a Google Batch target. docs/targets/google.md describes each."""

    project: str = ""
    region: str = ""
    allowed_locations: str | tuple[str, ...] = ()
    """Zones of the region, with or without "zones/"."""
    service_account: str = ""
    network: str = ""
    subnetwork: str = ""
    no_external_ip_address: bool = False
    machine_type: str = ""
    instance_template: str = ""
    accelerator: str = ""
    """The type of GPU, for jobs that ask for `gpus`."""
    install_gpu_drivers: bool = True
    boot_disk: str | int = ""
    """The size of the boot disk."""
    boot_disk_type: str = ""
    boot_image: str = ""
    parallelism: int = 0
    tasks_per_node: int = 0
    labels: dict[str, str | int] = {}  # noqa: RUF012 (msgspec copies it)
    logs: str = "cloud-logging"
    job_prefix: str = ""
    """By default, the batch's name."""
    workdir_mount: str = ""
    entrypoint: str = ""
    commands: str | tuple[str, ...] = ()
    """Text is split as a shell would. `{lang}` and `{script}` are filled in."""
    container: str | dict[str, Any] = ""
    """More fields of the job's own container, in the API's form. Text is JSON."""
    runnables: str | tuple[dict[str, Any], ...] = ()
    """In the API's form, each with an `order`. Text is JSON."""
    job_json: str | dict[str, Any] = ""
    """Merged into each Batch job last. Text is JSON."""
    endpoint: str = ""
    start_wait: str | float = "5m"
    """Shorter than elsewhere, as the job's image has been pulled by then."""

    OF_THE_TARGET: ClassVar[tuple[str, ...]] = (
        *CloudSettings.OF_THE_TARGET,
        *("project", "region", "job_prefix", "endpoint"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(project="my-project", region="us-central1", workdir="gs://bucket/work")

    def _check(self, name: str, value: Any) -> None:
        for text in value if isinstance(value, tuple) else (value,):
            checked(str(text))
        if name in _FORMS and not re.fullmatch(_FORMS[name][0], value[:1000], re.ASCII):
            raise ValueError(f"{value!r:.80} is not {_FORMS[name][1]}")
        if name in _MOST and not 0 < value <= _MOST[name]:
            raise ValueError(f"must be from 1 to {_MOST[name]:,}")
        if self.instance_template and name in _IN_TEMPLATE.split():
            raise ValueError("the instance template decides that; keep one of the two settings")
        match name:
            case "workdir" if not re.match(r"gs://[^/]", value):
                raise ValueError(
                    'must be like "gs://my-bucket/work", or relative to a bucket in defaults.cwd'
                )
            case "allowed_locations":
                self.locations()
            case "subnetwork" if "/" in value and f"regions/{self.region}/" not in value:
                raise ValueError(f'it is not in the region "{self.region}"')
            case "boot_disk" if units.parse_size(value) < _SMALLEST_DISK:
                raise ValueError("must be at least 30 GB")
            case "labels":
                if len(value) > _MOST_LABELS:
                    raise ValueError(f"there can be {_MOST_LABELS}")
                for key, text in value.items():
                    names.check_label(key, str(text))
            case "commands":
                self.words()
            case "container":
                raw.container(value)
            case "runnables":
                raw.runnables(value)
            case "job_json":
                instances = raw.job_patch(value).get("allocationPolicy", {}).get("instances", ())
                if self.instance_template and any("policy" in each for each in instances):
                    raise ValueError("instances[0].policy cannot go with an instance_template")
            case "endpoint":
                address_of(value)

    def words(self) -> list[str]:
        return shlex.split(self.commands) if isinstance(self.commands, str) else list(self.commands)

    def locations(self) -> list[str]:
        """The allowed locations, as the API spells them."""
        written, found = self.allowed_locations, []
        for place in written.replace(",", " ").split() if isinstance(written, str) else written:
            if place.removeprefix("regions/") == self.region:
                found.append(f"regions/{self.region}")
            elif re.fullmatch(rf"(zones/)?{re.escape(self.region)}-\w+", place):
                found.append(f"zones/{place.removeprefix('zones/')}")
            else:
                raise ValueError(
                    f'{place!r:.80} is not a zone of the region "{self.region}", '
                    f'such as "{self.region}-b"'
                )
        return found
