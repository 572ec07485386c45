"""What `doctor` asks of Google before it sends a probe job."""

import os
from collections.abc import Iterator

from batchyard.core.errors import BatchyardError, explained
from batchyard.runtime.base.errors import CallFailed
from batchyard.runtime.base.workdir import Workdir

from .client import Client
from .settings import GoogleSettings

_MANAGER_VARIABLE = "CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDRESOURCEMANAGER"
_NEEDED = ("batch.jobs.create", "batch.jobs.get", "batch.jobs.delete", "batch.tasks.list")
_FOR_WORKERS = tuple(
    f"pubsub.{permission}"
    for permission in (
        *("topics.create", "topics.attachSubscription", "topics.publish", "topics.delete"),
        *("subscriptions.create", "subscriptions.delete"),
    )
)
_PATIENCE = 30


def _lacking(client: Client, needed: tuple[str, ...]) -> list[str] | None:
    """The permissions that the user lacks. None if Resource Manager does not say."""
    from google.auth.credentials import AnonymousCredentials
    from google.auth.exceptions import GoogleAuthError
    from google.auth.transport.requests import AuthorizedSession

    usual = "https://cloudresourcemanager.googleapis.com" if client.is_secure else ""
    if not (endpoint := os.environ.get(_MANAGER_VARIABLE) or usual):
        return None
    credentials = client.credentials if endpoint.startswith("https:") else None
    url = f"{endpoint.rstrip('/')}/v1/projects/{client.project}:testIamPermissions"
    try:
        with AuthorizedSession(credentials or AnonymousCredentials()) as session:
            answer = session.post(url, json={"permissions": needed}, timeout=_PATIENCE)
            answer.raise_for_status()
            held = answer.json().get("permissions", ())
    except (OSError, ValueError, GoogleAuthError):
        return None
    return [permission for permission in needed if permission not in held]


def of_service(client: Client, settings: GoogleSettings) -> Iterator[tuple[bool, str]]:
    try:
        next(client.jobs(page_size=1), None)
    except (CallFailed, BatchyardError) as error:
        is_whole = isinstance(error, BatchyardError)
        yield False, str(error) if is_whole else f"Google Batch cannot be asked: {error}"
        return
    yield True, f'the Batch API answers for project "{settings.project}" in {settings.region}'
    if lacking := _lacking(client, _NEEDED):
        yield False, f"you lack {', '.join(lacking)}; ask for the role roles/batch.jobsEditor"
    elif lacking is not None:
        yield True, "you may create, watch and cancel Batch jobs"
    if settings.workers and (lacking := _lacking(client, _FOR_WORKERS)):
        yield False, f"for workers you lack {', '.join(lacking)}; ask for roles/pubsub.editor"


def of_bucket(bucket: Workdir, settings: GoogleSettings) -> tuple[bool, str]:
    folder = f"check-{os.urandom(8).hex()}"
    try:
        bucket.names(folder)
        bucket.write(f"{folder}/check", b"")
        bucket.discard(folder)
        if bucket.names(folder):
            return False, f'you cannot delete in "{settings.workdir}"; ask for storage.objectAdmin'
    except OSError as error:
        return False, f"the workdir cannot be used: {explained(error)}"
    return True, f'you can list, write and delete in "{settings.workdir}"'
