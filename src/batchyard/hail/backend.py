"""Hail's two back ends, each of which comes down to a choice of target and some job options."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, Self

from .exceptions import refusal, warn_of_unused

_IN_SETTINGS = "the target's settings in batchyard.toml say that"
HAIL_NAMES = {
    "workdir": "remote_tmpdir",
    "engine_args": "extra_docker_run_flags",
    "machine_type": "_machine_type",
}
"""What Hail calls the settings that its back ends give."""
_KEY_FOLDER = "/gsa-key"
PAYER_VARIABLE = "BATCHYARD_REQUESTER_PAYS"

Payer = str | tuple[str, Sequence[str]] | None
"""The project that pays for requests: to all buckets, or to those listed."""


class Backend:
    """The base of `LocalBackend` and `ServiceBackend`. It holds nothing that must be closed.

    >>> with LocalBackend() as backend:
    ...     isinstance(backend, Backend)
    True
    """

    _default_target: str | None = None
    _workdir: str | None = None
    _payer = ""

    def _options(self, has_image: bool) -> dict[str, Any]:
        """What it adds to a job's options."""
        return {"settings": {"workdir": self._workdir}} if self._workdir else {}

    def close(self) -> None:
        """Does nothing."""

    async def async_close(self) -> None:
        """Does nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LocalBackend(Backend):
    """This machine's cores, unless `--on` or `BATCHYARD_ON` names another target.

    >>> backend = LocalBackend(extra_docker_run_flags="--network none")
    """

    _default_target = "local"

    def __init__(
        self,
        tmp_dir: str = "/tmp/",
        gsa_key_file: str | None = None,
        extra_docker_run_flags: str | None = None,
    ) -> None:
        if os.path.normpath(tmp_dir) != "/tmp":
            warn_of_unused("files between jobs are kept in .batchyard/, for reuse", tmp_dir=tmp_dir)
        self._key_file = gsa_key_file or os.environ.get("HAIL_BATCH_GSA_KEY_FILE")
        self._flags = extra_docker_run_flags or os.environ.get("HAIL_BATCH_EXTRA_DOCKER_RUN_FLAGS")

    def _options(self, has_image: bool) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if has_image and self._key_file:
            is_folder = os.path.isdir(os.path.expanduser(self._key_file))
            place = _KEY_FOLDER if is_folder else f"{_KEY_FOLDER}/key.json"
            options["secrets"] = {place: f"file:{self._key_file}"}
        if has_image and self._flags:
            options["settings"] = {"engine_args": self._flags}
        return options


class ServiceBackend(Backend):
    """The default target, with `remote_tmpdir` as its workdir. Hail's service is never called.

    >>> backend = ServiceBackend(remote_tmpdir="gs://my-bucket/work")
    """

    ANY_REGION = ("any_region",)

    def __init__(
        self,
        billing_project: str | None = None,
        bucket: str | None = None,
        *,
        remote_tmpdir: str | None = None,
        google_project: str | None = None,
        token: str | None = None,
        regions: list[str] | None = None,
        gcs_requester_pays_configuration: str | tuple[str, list[str]] | None = None,
        gcs_bucket_allow_list: list[str] | None = None,
    ) -> None:
        warn_of_unused(_IN_SETTINGS, billing_project=billing_project, token=token)
        warn_of_regions(regions=regions)
        self._payer = payer_of(gcs_requester_pays_configuration or google_project)
        warn_of_unused("no storage class is refused", gcs_bucket_allow_list=gcs_bucket_allow_list)
        self.remote_tmpdir = self._workdir = remote_tmpdir or (bucket and f"gs://{bucket}/batch")
        if remote_tmpdir and "://" not in os.fspath(remote_tmpdir):
            self._workdir = None
            warn_of_unused("it is no bucket, so .batchyard/ is used", remote_tmpdir=remote_tmpdir)

    def _options(self, has_image: bool) -> dict[str, Any]:
        settings = super()._options(has_image).get("settings", {})
        return {"settings": settings | {"scratch_mount": "/io"}}


def warn_of_regions(**options: Sequence[str] | None) -> None:
    anywhere = list(ServiceBackend.ANY_REGION)
    limits = {name: given for name, given in options.items() if given and list(given) != anywhere}
    warn_of_unused(_IN_SETTINGS, **limits)


def payer_of(given: Payer) -> str:
    """As `PAYER_VARIABLE` spells it.

    >>> payer_of("lab"), payer_of(("lab", ["a", "b"])), payer_of(("lab", []))
    ('lab', 'lab,a,b', '')
    """
    match given:
        case None | str():
            return given or ""
        case (str() as project, [*buckets]):
            names = [str(name).removeprefix("gs://").rstrip("/") for name in buckets]
            return ",".join([project, *names]) if names else ""
    raise refusal(f"who pays is a project, or a project and a list of buckets, not {given!r:.60}")


@contextlib.contextmanager
def paid_by(payer: str) -> Iterator[None]:
    before = os.environ.get(PAYER_VARIABLE)
    if payer:
        os.environ[PAYER_VARIABLE] = payer
    try:
        yield
    finally:
        os.environ.pop(PAYER_VARIABLE, None)
        if before is not None:
            os.environ[PAYER_VARIABLE] = before
