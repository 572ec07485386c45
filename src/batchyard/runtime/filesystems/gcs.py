"""Google Cloud Storage, through google-cloud-storage."""

from __future__ import annotations

import contextlib
import os
import threading
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from ..base.errors import CallFailed, RetryLater
from . import base
from .base import Changed, FileInfo, FileSystem
from .flow import REQUESTS, Flow

_RESTARTS = 3
MOST_AT_ONCE = 8 << 20
"""Up to this size the SDK sends an object in one request."""
CHUNK = 32 << 20
"""What a longer upload holds in memory, which is why only a few are under way."""
long_uploads = threading.BoundedSemaphore(4)
FIELDS = "items(name,size,generation,md5Hash,crc32c,kmsKeyName,metadata),nextPageToken"
_LOGIN = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"


def _connect(
    endpoint: str | None, credentials_file: str | None, anonymous: bool
) -> tuple[Any, str | None, bool]:
    """A client, the credentials' project, and whether there are no credentials."""
    import google.auth
    from google.auth.credentials import AnonymousCredentials
    from google.auth.exceptions import DefaultCredentialsError
    from google.cloud.storage import Client
    from requests.adapters import HTTPAdapter

    credentials: Any = AnonymousCredentials()
    project, is_lacking = None, False
    if credentials_file and not anonymous:
        credentials, project = google.auth.load_credentials_from_file(
            credentials_file, Client.SCOPE
        )
    elif not anonymous and not os.environ.get("STORAGE_EMULATOR_HOST"):
        try:
            credentials, project = google.auth.default(Client.SCOPE)
        except DefaultCredentialsError:
            if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                raise
            is_lacking = True
    options = {"api_endpoint": endpoint} if endpoint else None
    client = Client(project or "none", credentials, client_options=options)
    if not getattr(client._http, "is_mtls", False):
        for scheme in ("https://", "http://"):
            client._http.mount(scheme, HTTPAdapter(pool_maxsize=REQUESTS))
    return client, project, is_lacking


def _crc32c(path: str) -> str:
    import google_crc32c

    checksum = google_crc32c.Checksum()
    for chunk in base.chunks_of(path):
        checksum.update(chunk)
    return b64encode(checksum.digest()).decode()


class UploadExpired(CallFailed):
    """The service has dropped a resumable upload, which must start again."""


class Gcs(FileSystem):
    """The part of a GCS bucket that reads the service's answers, with the SDK or without."""

    _is_lacking = False

    def _restarting(self, upload: Callable[[], FileInfo]) -> FileInfo:
        for _ in range(_RESTARTS):
            with contextlib.suppress(UploadExpired):
                return upload()
        return upload()

    def _payer(self, otherwise: str | None) -> str:
        payer = self.settings.get("project") or os.environ.get("GOOGLE_CLOUD_PROJECT") or otherwise
        if not payer:
            table = f'[buckets."{self.root}"]'
            raise CallFailed(f'"{self.root}": set the project that pays, under {table}')
        return payer

    def _refusal(self, url: str, action: str, status: int, words: str) -> CallFailed:
        if status == 404 and action == "list":
            return CallFailed(f'"{url}": there is no bucket "{self.root}"')
        if status in (404, 412):
            return Changed(f'"{url}" was changed or deleted meanwhile')
        if status == 401 and not (self._is_lacking or self.settings.get("anonymous")):
            return CallFailed(f'"{url}": the credentials were not accepted ({words}); {_LOGIN}')
        if status in (401, 403) or "requester pays" in words.lower():
            return self._denied(url, action, words, self._is_lacking, _LOGIN)
        if status == 410 and action == "write":
            return UploadExpired(f'"{url}": its upload expired ({words})')
        is_passing = status in (408, 429) or status >= 500 or "match calculated" in words
        return (RetryLater if is_passing else CallFailed)(f'"{url}": cannot {action} it ({words})')

    def _entry_of(
        self, name: str, size: int, md5: Any, checksum: Any, generation: object, metadata: Any
    ) -> FileInfo:
        url, version = f"{self.root}/{name}", str(generation)
        # A composite object has no MD5, and 32 bits of CRC are too few to vouch for contents.
        # Under a customer's key only a listing lacks it, so for those `md5` must not be given.
        stamp = base.object_stamp(url, size, b64decode(md5).hex() if md5 else version)
        return FileInfo(
            url, size, stamp, version, checksum or "", base.EXECUTABLE in (metadata or ())
        )


class GcsSdk(Gcs):
    """One bucket in Google Cloud Storage, through the SDK."""

    def __init__(self, root: str, settings: Mapping[str, Any], clients: dict[Any, Any]) -> None:
        super().__init__(root, settings, clients)
        try:
            import google.cloud.storage  # noqa: F401
        except ImportError:
            raise base.missing_extra(root, "google") from None
        with self._explaining(root, "reach"):
            self._client, project, self._is_lacking = self._shared(
                _connect,
                settings.get("endpoint"),
                settings.get("credentials_file")
                or base.staging_variable("GOOGLE_APPLICATION_CREDENTIALS"),
                settings.get("anonymous", False),
            )
        payer = self._payer(project) if settings.get("requester_pays") else None
        with self._explaining(root, "reach"):
            self._bucket = self._client.bucket(root.removeprefix("gs://"), user_project=payer)

    @contextlib.contextmanager
    def _explaining(self, url: str, action: str) -> Iterator[None]:
        from http.client import HTTPException

        from google.api_core.exceptions import GoogleAPICallError, RetryError
        from google.auth.exceptions import GoogleAuthError, TransportError
        from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
        from requests import RequestException
        from urllib3.exceptions import HTTPError

        try:
            yield
        except GoogleAPICallError as error:
            words = error.errors[0].get("message") if error.errors else error.message
            raise self._refusal(url, action, error.code or 500, str(words)) from None
        except InvalidResponse as error:
            raise self._refusal(url, action, error.response.status_code, str(error)) from None
        except DataCorruption:
            raise base.damaged(url) from None
        except TransportError as error:
            raise base.broken(url, "the source of its credentials", error) from None
        except (RequestException, HTTPError, HTTPException, RetryError, ConnectionError) as error:
            raise base.broken(url, self._client.api_endpoint, error) from None
        except GoogleAuthError as error:
            raise CallFailed(
                f'"{url}": the credentials are of no use ({error}); {_LOGIN}'
            ) from None
        except ValueError as error:
            raise CallFailed(f'"{url}": {error}') from None

    def _entry(self, blob: Any) -> FileInfo:
        md5 = None if blob.kms_key_name else blob.md5_hash
        return self._entry_of(
            blob.name, blob.size, md5, blob.crc32c, blob.generation, blob.metadata
        )

    def _blob(self, url: str) -> Any:
        return self._bucket.blob(base.split(url)[1])

    def stat(self, location: str) -> FileInfo | None:
        with self._explaining(location, "read"):
            blob = self._bucket.get_blob(base.split(location)[1], retry=None)
        return self._entry(blob) if blob else None

    def page(self, prefix: str, start: str) -> tuple[list[FileInfo], bool]:
        with self._explaining(prefix, "list"):
            found = self._client.list_blobs(
                self._bucket,
                prefix=base.split(prefix)[1],
                start_offset=base.split(start)[1].rstrip("\x01") if start > prefix else None,
                page_size=base.PAGE,
                fields=FIELDS,
                retry=None,
            )
            for page in found.pages:
                if entries := sorted(e for e in map(self._entry, page) if e.location >= start):
                    return entries, bool(found.next_page_token)
        return [], False

    def read(
        self, entry: FileInfo, start: int, end: int, write: Callable[[bytes], object]
    ) -> FileInfo:
        part = {} if (start, end) == (0, entry.size) else {"start": start, "end": end - 1}
        with self._explaining(entry.location, "read"):
            self._blob(entry.location).download_to_file(
                SimpleNamespace(write=write),
                raw_download=True,
                if_generation_match=int(entry.version),
                checksum=None,
                retry=None,
                **part,
            )
        return entry

    def verify(self, entry: FileInfo, path: str, flow: Flow) -> None:
        if entry.checksum and _crc32c(path) != entry.checksum:
            raise base.damaged(entry.location)

    def write(self, source: FileInfo, url: str, over: FileInfo | None, flow: Flow) -> FileInfo:
        from google.cloud.storage.retry import DEFAULT_RETRY

        path = os.devnull if url.endswith("/") else source.location
        checksum, counted, is_long = _crc32c(path), 0, source.size > MOST_AT_ONCE

        def count(upto: int) -> None:
            nonlocal counted
            step, counted = max(upto - counted, 0), max(upto, counted)
            flow.advance(step)

        def upload() -> FileInfo:
            blob = self._blob(url)
            # Given the checksum beforehand, the service refuses a damaged upload.
            blob.crc32c, blob.chunk_size = checksum, CHUNK
            blob.metadata = {base.EXECUTABLE: "yes"} if source.executable else None
            with open(path, "rb") as file, self._explaining(url, "write"):

                def read(size: int = -1) -> bytes:
                    count(file.tell())
                    return file.read(size)

                blob.upload_from_file(
                    SimpleNamespace(read=read, tell=file.tell, seek=file.seek),
                    size=source.size,
                    if_generation_match=int(over.version) if over else 0,
                    checksum=None,
                    # The SDK takes up a long upload where it broke off.
                    retry=DEFAULT_RETRY if is_long else None,
                )
            return self._entry(blob)

        with flow.holding(long_uploads) if is_long else contextlib.nullcontext():
            entry = self._restarting(partial(flow.tried, self, upload))
        count(source.size)
        return entry

    def copy(self, source: FileInfo, url: str, over: FileInfo | None, flow: Flow) -> FileInfo:
        root, key = base.split(source.location)
        origin, blob = self._client.bucket(root.removeprefix("gs://")).blob(key), self._blob(url)

        def step(token: str | None) -> Any:
            with self._explaining(url, "write"):
                return blob.rewrite(
                    origin,
                    token=token,
                    if_generation_match=int(over.version) if over else 0,
                    if_source_generation_match=int(source.version),
                    retry=None,
                )

        token, counted = None, 0
        while True:
            token, done, _ = flow.tried(self, partial(step, token))
            flow.advance(done - counted)
            counted = done
            if token is None:
                return self._entry(blob)

    def delete(self, entry: FileInfo) -> None:
        try:
            with self._explaining(entry.location, "delete"):
                version = int(entry.version)
                self._blob(entry.location).delete(if_generation_match=version, retry=None)
        except Changed:
            if self.stat(entry.location):
                raise
