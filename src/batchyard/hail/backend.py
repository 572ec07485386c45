"""Hail's two back ends, each of which comes down to a choice of target and some job options."""

import os
from collections.abc import Sequence
from typing import Any, Self

from .exceptions import warn_of_unused

_IN_SETTINGS = "the target's settings in batchyard.toml say that"
HAIL_NAMES = {"workdir": "remote_tmpdir", "engine_args": "extra_docker_run_flags"}
"""What Hail calls the settings that its back ends give."""
_KEY_FILE = "/gsa-key/key.json"


class Backend:
    """The base of `LocalBackend` and `ServiceBackend`. It holds nothing that must be closed.

    >>> with LocalBackend() as backend:
    ...     isinstance(backend, Backend)
    True
    """

    _default_target: str | None = None
    _workdir: str | None = None

    def _options(self, has_image: bool) -> dict[str, Any]:
        """What it adds to a job's options."""
        return {"settings": {"workdir": self._workdir}} if self._workdir else {}

    def close(self) -> None:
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
            options["secrets"] = {_KEY_FILE: f"file:{self._key_file}"}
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
        warn_of_requester_pays(
            google_project=google_project,
            gcs_requester_pays_configuration=gcs_requester_pays_configuration,
        )
        warn_of_unused("no storage class is refused", gcs_bucket_allow_list=gcs_bucket_allow_list)
        self.remote_tmpdir = self._workdir = remote_tmpdir or (bucket and f"gs://{bucket}/batch")
        if remote_tmpdir and "://" not in os.fspath(remote_tmpdir):
            self._workdir = None
            warn_of_unused("it is no bucket, so .batchyard/ is used", remote_tmpdir=remote_tmpdir)


def warn_of_regions(**options: Sequence[str] | None) -> None:
    anywhere = list(ServiceBackend.ANY_REGION)
    limits = {name: given for name, given in options.items() if given and list(given) != anywhere}
    warn_of_unused(_IN_SETTINGS, **limits)


def warn_of_requester_pays(**options: object) -> None:
    warn_of_unused('set requester_pays under [buckets."gs://NAME"] in batchyard.toml', **options)
