"""Makes the SDK's client, and turns its errors into ours. No call here retries or sleeps."""

import contextlib
import os
import threading
import uuid
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from batchyard.backends.remote.call_log import logged
from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.runtime.base.errors import CheckIfArrived, DoNotRetry, RetryLater

ENDPOINT_VARIABLE = "CLOUDSDK_API_ENDPOINT_OVERRIDES_BATCH"
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_LOGIN = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
_PATIENCE = 60.0
_PAGE = 500
_LOGGED = (
    *("parent", "job_id", "name", "uid", "jobs", "tasks", "unreachable", "status", "state"),
    *("task_groups", "group0", "counts", "status_events", "description"),
)
"""The fields of requests and answers that the log shows. None of them can hold a secret."""
_NEVER_ACCEPTED = ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE")


def sdk() -> Any:
    """The module `google.cloud.batch_v1`, which takes half a second to import."""
    try:
        from google.cloud import batch_v1
    except ImportError:
        raise InvalidInput(
            'Google Batch needs the "google" extra, which is not installed; '
            "install batchyard again as batchyard[google]"
        ) from None
    return batch_v1


def address_of(endpoint: str) -> tuple[str, bool]:
    """The host and port, and whether to speak TLS. Raises ValueError with a finished cause.

    >>> address_of("https://batch.googleapis.com/"), address_of("http://127.0.0.1:8085")
    (('batch.googleapis.com:443', True), ('127.0.0.1:8085', False))
    """
    with contextlib.suppress(ValueError):
        parts = urlsplit(endpoint if "://" in endpoint else f"https://{endpoint}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.path in ("", "/"):
            is_secure = parts.scheme == "https"
            port = "" if parts.port else ":443" if is_secure else ":80"
            return parts.netloc + port, is_secure
    raise ValueError(f'{endpoint!r:.80} is not like "https://HOST" or "http://HOST:PORT"')


class Client:
    """The Batch jobs of one project and region. It connects at its first call.

    A call raises `CallFailed` for what concerns only that call, and `BatchyardError` for what the
    user must mend first: credentials, permissions, the project. A job is named by its id, or by
    its full name. Answers are the SDK's messages. An `http://` endpoint gets no credentials.
    """

    def __init__(
        self, project: str, region: str, endpoint: str = "", credentials_file: str = ""
    ) -> None:
        self.project = project
        self.parent = f"projects/{project}/locations/{region}"
        endpoint = endpoint or os.environ.get(ENDPOINT_VARIABLE) or "batch.googleapis.com"
        try:
            self._address, self.is_secure = address_of(endpoint)
        except ValueError as error:
            raise InvalidInput(f"the endpoint of Google Batch: {error}") from None
        self._credentials_file = credentials_file
        self._lock = threading.Lock()
        self._client: Any = None
        self.credentials: Any = None

    def name_of(self, job: str) -> str:
        return job if "/" in job else f"{self.parent}/jobs/{job}"

    def _find_credentials(self) -> Any:
        import google.auth
        from google.auth.exceptions import GoogleAuthError

        try:
            if self._credentials_file:
                return google.auth.load_credentials_from_file(self._credentials_file, _SCOPES)[0]
            return google.auth.default(_SCOPES)[0]
        except (GoogleAuthError, OSError, ValueError) as error:
            is_named = self._credentials_file or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
            cause = f"cannot be used ({error.args[0]})" if is_named else "were not found"
            raise InvalidInput(f"credentials for Google Cloud {cause}; {_LOGIN}") from None

    def connect(self) -> Any:
        """The SDK's client. It raises `InvalidInput` if there is no SDK, or no credentials."""
        with self._lock:
            if self._client is None:
                kind = sdk().BatchServiceClient
                transport = kind.get_transport_class("grpc")
                if self.is_secure:
                    self.credentials = self._find_credentials()
                    made = transport(host=self._address, credentials=self.credentials)
                else:
                    import grpc

                    options = [
                        ("grpc.max_receive_message_length", -1),
                        ("grpc.enable_http_proxy", 0),
                    ]
                    made = transport(channel=grpc.insecure_channel(self._address, options))
                self._client = kind(transport=made)
            return self._client

    def valid_credentials(self) -> Any:
        """Fresh credentials, for Google's other services. May raise `RetryLater`."""
        self.connect()
        if not self.is_secure:
            raise InvalidInput(
                "an http:// endpoint has no credentials; set PUBSUB_EMULATOR_HOST too"
            )
        self._refresh()
        return self.credentials

    def _refresh(self) -> None:
        # Inside gRPC, a login that has expired would look like a service that is down.
        from google.auth.exceptions import GoogleAuthError, TransportError
        from google.auth.transport.requests import Request

        try:
            with self._lock:
                if not self.credentials.valid:
                    self.credentials.refresh(Request())
        except GoogleAuthError as error:
            if isinstance(error, TransportError) or error.retryable:
                raise RetryLater(f"no token was to be had: {error.args[0]}") from None
            raise BatchyardError(
                f"the credentials for Google Cloud are of no use ({error.args[0]}); {_LOGIN}"
            ) from None

    def _call(self, method: str, request: Mapping[str, Any], expected: str = "") -> Any:
        """The SDK's answer, or None for the `expected` error."""
        client = self.connect()
        from google.api_core.exceptions import GoogleAPICallError

        if self.credentials:
            self._refresh()
        try:
            send = partial(getattr(client, method), request, retry=None, timeout=_PATIENCE)
            return logged(f"batch.{method}", request, _LOGGED, send)
        except GoogleAPICallError as error:
            code = getattr(error.grpc_status_code, "name", "UNKNOWN")
            if code == expected:
                return None
            raise self._translated(method, code, str(error.message).strip().rstrip(".")) from None

    def _translated(self, method: str, code: str, words: str) -> Exception:
        if code == "UNAUTHENTICATED":
            return BatchyardError(
                f"Google Batch did not accept the credentials ({words}); {_LOGIN}"
            )
        if code == "PERMISSION_DENIED":
            step = "check the project's id, and that you have the role roles/batch.jobsEditor in it"
            if "has not been used" in words or "is disabled" in words:
                step = f"run `gcloud services enable batch.googleapis.com --project {self.project}`"
            elif "act as" in words or "actAs" in words:
                step = "you need the role roles/iam.serviceAccountUser on the service account"
            return BatchyardError(
                f'Google Batch denies access to "{self.parent}" ({words}); {step}'
            )
        if code == "NOT_FOUND" and method in ("create_job", "list_jobs"):
            return BatchyardError(
                f'Google Batch does not know "{self.parent}" ({words}); check project and region'
            )
        if code in _NEVER_ACCEPTED:
            return DoNotRetry(words)
        may_have_arrived = method == "create_job" and code != "RESOURCE_EXHAUSTED"
        return (CheckIfArrived if may_have_arrived else RetryLater)(words or code)

    def create(self, id: str, job: Mapping[str, Any]) -> str:
        """Takes the job in the API's JSON form, and returns its full name.

        To repeat the call makes no second job, so `id` must not be that of another one.
        """
        from google.protobuf.json_format import ParseDict

        message = sdk().Job()
        ParseDict(dict(job), sdk().Job.pb(message))
        request = {"parent": self.parent, "job_id": id, "request_id": self.request_id(id)}
        self._call("create_job", request | {"job": message}, expected="ALREADY_EXISTS")
        return self.name_of(id)

    def request_id(self, id: str) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_URL, self.name_of(id)))

    def get(self, job: str) -> Any:
        """The job, or None if the service says that there is no such job."""
        return self._call("get_job", {"name": self.name_of(job)}, expected="NOT_FOUND")

    def _pages(self, method: str, request: dict[str, Any]) -> Iterator[Any]:
        token = ""
        while True:
            # A job that never had a VM may have no group of tasks.
            expected = "NOT_FOUND" if method == "list_tasks" and not token else ""
            if (page := self._call(method, request | {"page_token": token}, expected)) is None:
                return
            if page.unreachable:
                raise RetryLater(f"{', '.join(page.unreachable)} cannot be reached")
            yield page
            if not (token := page.next_page_token):
                return

    def jobs(self, filter: str = "", page_size: int = _PAGE) -> Iterator[Any]:
        request = {"parent": self.parent, "filter": filter, "page_size": page_size}
        for page in self._pages("list_jobs", request):
            yield from page.jobs

    def tasks(self, job: str) -> Iterator[Any]:
        request = {"parent": f"{self.name_of(job)}/taskGroups/group0", "page_size": _PAGE}
        for page in self._pages("list_tasks", request):
            yield from page.tasks

    def cancel(self, job: str) -> bool:
        """Begin to stop a job, and keep its history. Returns whether there is such a job."""
        return self._call("cancel_job", {"name": self.name_of(job)}, "NOT_FOUND") is not None

    def delete(self, job: str) -> bool:
        """Begin to stop a job and to erase it. Returns whether there is such a job."""
        return self._call("delete_job", {"name": self.name_of(job)}, "NOT_FOUND") is not None
