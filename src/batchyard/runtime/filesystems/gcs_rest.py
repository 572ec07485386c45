"""Google Cloud Storage through its JSON interface, for a job's machine, which has no SDK."""

from __future__ import annotations

import contextlib
import json
import os
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from ..base.errors import CallFailed, RetryLater
from . import base
from .base import Changed, FileInfo
from .flow import Flow
from .gcs import CHUNK, FIELDS, MOST_AT_ONCE, Gcs, long_uploads
from .google_api import Api, ApiError


class GcsRest(Gcs):
    """One GCS bucket, without the SDK. It checks by MD5, as the standard library has no CRC32C."""

    def __init__(self, root: str, settings: Mapping[str, Any], clients: dict[Any, Any]) -> None:
        super().__init__(root, settings, clients)
        emulator = os.environ.get("STORAGE_EMULATOR_HOST")
        endpoint = settings.get("endpoint") or emulator or "https://storage.googleapis.com"
        self._api: Api = self._shared(Api, endpoint, bool(emulator or settings.get("anonymous")))
        self._objects = f"/storage/v1/b/{root.removeprefix('gs://')}/o"
        self._common = {"userProject": self._payer(None)} if settings.get("requester_pays") else {}

    @contextlib.contextmanager
    def _explaining(self, url: str, action: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            raise self._refusal(url, action, error.status, str(error)) from None
        except RetryLater as error:
            raise RetryLater(f'"{url}": {str(error).partition(": ")[2]}') from None

    def _path(self, url: str) -> str:
        return f"{self._objects}/{quote(base.split(url)[1], '')}"

    def _listed(self, item: Mapping[str, Any]) -> FileInfo:
        md5, facts = item.get("md5Hash"), (item["generation"], item.get("metadata"))
        mark = None if "kmsKeyName" in item else md5
        return self._entry_of(item["name"], int(item["size"]), mark, md5, *facts)

    def stat(self, location: str) -> FileInfo | None:
        with contextlib.suppress(Changed), self._explaining(location, "read"):
            return self._listed(self._api.call("GET", self._path(location), self._common))
        return None

    def page(self, prefix: str, start: str) -> tuple[list[FileInfo], bool]:
        query = {"prefix": base.split(prefix)[1], "maxResults": base.PAGE, "fields": FIELDS}
        if start > prefix:
            query["startOffset"] = base.split(start)[1].rstrip("\x01")
        while True:
            with self._explaining(prefix, "list"):
                answer = self._api.call("GET", self._objects, query | self._common)
            listed = map(self._listed, answer.get("items", ()))
            entries = sorted(entry for entry in listed if entry.location >= start)
            if entries or "nextPageToken" not in answer:
                return entries, "nextPageToken" in answer
            query["pageToken"] = answer["nextPageToken"]

    def read(
        self, entry: FileInfo, start: int, end: int, write: Callable[[bytes], object]
    ) -> FileInfo:
        # Without this, an object that is stored with Content-Encoding arrives unpacked.
        headers = {"Accept-Encoding": "gzip"}
        if (start, end) != (0, entry.size):
            headers["Range"] = f"bytes={start}-{end - 1}"
        query = {"alt": "media", "ifGenerationMatch": entry.version} | self._common
        with self._explaining(entry.location, "read"):
            path = "/download" + self._path(entry.location)
            self._api.send("GET", path, query, None, headers, write)
        return entry

    def verify(self, entry: FileInfo, path: str, flow: Flow) -> None:
        if entry.checksum and b64encode(base.md5_of(path)).decode() != entry.checksum:
            raise base.damaged(entry.location)

    def write(self, source: FileInfo, url: str, over: FileInfo | None, flow: Flow) -> FileInfo:
        path = os.devnull if url.endswith("/") else source.location
        # Given the checksum beforehand, the service refuses a damaged upload.
        checksum = b64encode(base.md5_of(path, 0, source.size)).decode()
        facts: dict[str, Any] = {"name": base.split(url)[1], "md5Hash": checksum}
        if source.executable:
            facts["metadata"] = {base.EXECUTABLE: "yes"}
        query = {"ifGenerationMatch": over.version if over else "0"} | self._common
        if source.size > MOST_AT_ONCE:
            with flow.holding(long_uploads):
                return self._restarting(
                    partial(self._write_in_chunks, source, url, facts, query, flow)
                )

        def upload() -> FileInfo:
            border = os.urandom(16).hex()
            head = f"--{border}\r\nContent-Type: application/json\r\n\r\n{json.dumps(facts)}\r\n"
            head += f"--{border}\r\nContent-Type: application/octet-stream\r\n\r\n"
            tail = f"\r\n--{border}--"
            body = b"".join([head.encode(), *base.chunks_of(path, 0, source.size), tail.encode()])
            headers = {"Content-Type": f'multipart/related; boundary="{border}"'}
            with self._explaining(url, "write"):
                how = query | {"uploadType": "multipart"}
                data = self._api.send("POST", f"/upload{self._objects}", how, body, headers)[1]
            return self._listed(json.loads(data))

        entry = flow.tried(self, upload)
        flow.advance(source.size)
        return entry

    def _write_in_chunks(
        self, source: FileInfo, url: str, facts: object, query: dict[str, str], flow: Flow
    ) -> FileInfo:
        def begin() -> str:
            headers = {"Content-Type": "application/json"}
            headers["X-Upload-Content-Type"] = "application/octet-stream"
            how, body = query | {"uploadType": "resumable"}, json.dumps(facts).encode()
            with self._explaining(url, "write"):
                answer = self._api.send("POST", f"/upload{self._objects}", how, body, headers)[0]
            return answer.headers["Location"]

        session = urlsplit(flow.tried(self, begin))
        path = session.path[session.path.index("/upload/") :]

        def send(start: int) -> FileInfo | int:
            """The service ignores what it has already, and says how much that is."""
            size = min(CHUNK, source.size - start)
            if len(body := b"".join(base.chunks_of(source.location, start, size))) < size:
                raise CallFailed(f'"{source.location}" shrank while it was being uploaded')
            headers = {"Content-Range": f"bytes {start}-{start + size - 1}/{source.size}"}
            with self._explaining(url, "write"):
                how = dict(parse_qsl(session.query))
                answer, data = self._api.send("PUT", path, how, body, headers)
            if answer.status != 308:
                return self._listed(json.loads(data))
            last = answer.headers.get("Range", "").rpartition("-")[2]
            if not last or int(last) < start:
                raise RetryLater(f'"{url}": the service kept nothing of a part')
            return int(last) + 1

        stored = 0
        while isinstance(step := flow.tried(self, partial(send, stored)), int):
            flow.advance(step - stored)
            stored = step
        flow.advance(source.size - stored)
        return step

    def delete(self, entry: FileInfo) -> None:
        try:
            with self._explaining(entry.location, "delete"):
                query = {"ifGenerationMatch": entry.version} | self._common
                self._api.send("DELETE", self._path(entry.location), query)
        except Changed:
            if self.stat(entry.location):
                raise
