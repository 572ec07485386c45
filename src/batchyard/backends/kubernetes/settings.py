"""The settings of a Kubernetes target."""

import re
from typing import Any

import msgspec

from batchyard.backends.remote.cloud import CloudSettings
from batchyard.core import units

NAME = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_NAMES = ("namespace", "service_account", "priority_class", "bucket_secret", "queue")


class KubernetesSettings(CloudSettings, frozen=True):
    """The settings of a Kubernetes target. docs/targets/kubernetes.md describes each."""

    context: str = ""
    namespace: str = ""
    bucket_secret: str = ""
    service_account: str = ""
    node_selector: dict[str, str | int | bool] = {}  # noqa: RUF012 (msgspec copies it)
    tolerations: str | tuple[dict[str, Any], ...] = ()  # Text is JSON.
    priority_class: str = ""
    image_pull_secrets: str | tuple[str, ...] = ()
    labels: dict[str, str | int | bool] = {}  # noqa: RUF012
    annotations: dict[str, str | int | bool] = {}  # noqa: RUF012
    queue: str = ""
    pod: dict[str, Any] = {}  # noqa: RUF012
    spot_pod: dict[str, Any] = {}  # noqa: RUF012
    lifetime: str | float = "14d"
    max_queued: int = 5000

    OF_THE_TARGET = (*CloudSettings.OF_THE_TARGET, "context", "namespace")

    def __post_init__(self) -> None:
        pod_part({})  # Says so if the extra is missing.
        super().__post_init__()
        self.require(workdir="s3://my-bucket/work", lifetime="14d")

    def _check(self, name: str, value: Any) -> None:
        if name in _NAMES and not re.fullmatch(NAME, value):
            raise ValueError(f"{value!r:.80} is not a name of lower-case letters, digits and -")
        match name:
            case "workdir" if not re.match(r"(s3|gs)://[^/]", value):
                raise ValueError('must be like "s3://my-bucket/work" or "gs://my-bucket/work"')
            case "bucket_secret" if self.workdir.startswith("gs:"):
                raise ValueError("gs:// needs workload identity; HMAC keys work with s3://")
            case "lifetime" if not units.parse_duration(value):
                raise ValueError("must be above 0")
            case "labels" | "node_selector" | "annotations":
                for key, text in as_text(value).items():
                    if not re.fullmatch(f"({NAME}/)?{_WORD}", key, re.ASCII):
                        raise ValueError(f'{key!r:.80} is no key; write it like "example.org/team"')
                    if name != "annotations" and not re.fullmatch(f"({_WORD})?", text, re.ASCII):
                        raise ValueError(f"{text!r:.80} must be up to 63 letters, digits or -_.")
            case "tolerations":
                pod_part({"tolerations": value})
            case "pod" | "spot_pod" if "restartPolicy" in pod_part(value):
                raise ValueError("restartPolicy cannot be given, as batchyard retries jobs")


def as_text(table: dict[str, str | int | bool]) -> dict[str, str]:
    return {key: str(v).lower() if isinstance(v, bool) else str(v) for key, v in table.items()}


def pod_part(written: dict[str, Any]) -> dict[str, Any]:
    """A part of a pod's spec in the API's types, as a flag gives only text. Raises ValueError."""
    try:
        from lightkube.models.core_v1 import PodSpec
    except ImportError:
        raise ValueError(
            'it needs lightkube: install batchyard with its extra "kubernetes"'
        ) from None

    def compare(given: Any, kept: Any, place: str) -> None:
        for key in given if isinstance(given, dict) else ():
            if key not in kept:
                raise ValueError(f'a pod\'s spec has no "{place}{key}"')
            compare(given[key], kept[key], f"{place}{key}.")
        for number, item in enumerate(given if isinstance(given, list | tuple) else ()):
            compare(item, kept[number], place)

    if isinstance(text := written.get("tolerations"), str):
        written = written | {"tolerations": msgspec.json.decode(text)}
    spec = msgspec.convert({"containers": []} | written, PodSpec, strict=False)
    typed: dict[str, Any] = msgspec.to_builtins(spec)
    compare(written, typed, "")
    return typed
