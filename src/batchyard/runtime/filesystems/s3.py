"""S3, and what speaks its protocol, through botocore."""

from __future__ import annotations

import contextlib
import io
import os
import re
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from hashlib import md5
from typing import Any

from ..base.errors import AskForAccess, CallFailed, RetryLater
from . import base
from .base import Changed, FileInfo, FileSystem
from .flow import REQUESTS, Flow, parts_of

_PART = 32 << 20
_COPIED_PART = 512 << 20
_MOST_COPIED_WHOLE = 5 * 10**9
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 8
_ROLE_PATIENCE = _ROLE_TRIES = 10
_READS = ("head_object", "get_object", "list_objects_v2")
_MD5_ETAG = re.compile(r'"?([0-9a-f]{32})(?:-(\d+))?"?')
_LOGIN = "set AWS_PROFILE or the access key variables, or run `aws configure`"
_PASSING = {"RequestTimeout", "SlowDown", "BadDigest", "IncompleteBody", "OperationAborted"}
_PASSING |= {"ConditionalRequestConflict", "XAmzContentSHA256Mismatch"}
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_KEPT_BY_A_COPY = ("Metadata", "ContentType", "ContentEncoding", "CacheControl")


def _connect(
    endpoint: str | None,
    region: str | None,
    profile: str | None,
    credentials_file: str | None,
    anonymous: bool,
    is_in_cloud: bool = False,
) -> tuple[Any, bool]:
    """A client, and whether it lacks credentials. A machine in the cloud must have some."""
    import botocore.session
    from botocore.config import Config

    core = botocore.session.Session()
    if credentials_file:
        core.set_config_variable("credentials_file", credentials_file)
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    key, secret, token = (None if profile else base.staging_variable(name) for name in names)
    profile = profile or base.staging_variable("AWS_PROFILE")
    if credentials_file and not key:
        profile = profile or "default"  # Naming one puts it before the environment's keys.
    if profile:
        core.set_config_variable("profile", profile)
    if key and secret:
        core.set_credentials(key, secret, token)
    if is_in_cloud:
        # Many jobs that start together swamp the service that has the role's credentials.
        core.set_config_variable("metadata_service_timeout", _ROLE_PATIENCE)
        core.set_config_variable("metadata_service_num_attempts", _ROLE_TRIES)
    is_lacking = not anonymous and core.get_credentials() is None
    if is_lacking and is_in_cloud:
        raise RetryLater("the machine's role gave no credentials")
    config = Config(
        signature_version=botocore.UNSIGNED if anonymous or is_lacking else None,
        max_pool_connections=REQUESTS,
        retries={"total_max_attempts": 1},
        connect_timeout=15,
        # Every upload carries an MD5, which more services understand than the SDK's own trailers.
        request_checksum_calculation="when_required",
    )
    return core.create_client("s3", region, endpoint_url=endpoint, config=config), is_lacking


class _Slice(io.RawIOBase):
    """A part of a file as a request's body, so that no part is ever held in memory."""

    def __init__(self, path: str, start: int, end: int, flow: Flow) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._start, self._size, self._at, self._flow = start, end - start, 0, flow

    def __len__(self) -> int:
        return self._size

    def read(self, size: int = -1) -> bytes:
        # A part that is wholly sent awaits its answer, or it could outlast the upload's abort.
        if left := self._size - self._at:
            self._flow.check()
        wanted = left if size < 0 else min(size, left)
        data = os.pread(self._file.fileno(), wanted, self._start + self._at)
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()


class S3(FileSystem):
    """One bucket in S3, or in a service that speaks its protocol."""

    def __init__(self, root: str, settings: Mapping[str, Any], clients: dict[Any, Any]) -> None:
        super().__init__(root, settings, clients)
        try:
            import botocore  # noqa: F401
        except ImportError:
            raise base.missing_extra(root, "aws") from None
        if root.endswith("--x-s3"):
            raise CallFailed(
                f'"{root}" is a directory bucket, which cannot list in order; use another'
            )
        self._is_lacking, self._endpoint = False, "the source of its credentials"
        self._unconditional: set[str] = set()
        with self._explaining(root, "reach"):
            self._client, self._is_lacking = self._shared(
                _connect,
                *map(settings.get, ("endpoint", "region", "profile", "credentials_file")),
                settings.get("anonymous", False),
                "identity" in settings,
            )
        self._endpoint = self._client.meta.endpoint_url
        self._common = {"Bucket": root.removeprefix("s3://")}
        if settings.get("requester_pays"):
            self._common["RequestPayer"] = "requester"

    @contextlib.contextmanager
    def _explaining(self, url: str, action: str) -> Iterator[None]:
        from botocore import exceptions as sdk
        from urllib3.exceptions import HTTPError

        try:
            yield
        except sdk.ClientError as error:
            raise self._refusal(url, action, error.response) from None
        except sdk.SSLError as error:
            kind = CallFailed if "CERTIFICATE" in str(error) else RetryLater
            raise kind(f'"{url}": {error}') from None
        except sdk.FlexibleChecksumError:
            raise base.damaged(url) from None
        except (sdk.ConnectionError, sdk.HTTPClientError, sdk.IncompleteReadError, HTTPError) as e:
            raise base.broken(url, self._endpoint, e) from None
        # Credentials that are stale even after a refresh are a RuntimeError.
        except (sdk.BotoCoreError, ValueError, RuntimeError) as error:
            raise CallFailed(f'"{url}": {" ".join(str(error).split())}') from None

    def _refusal(self, url: str, action: str, response: Mapping[str, Any]) -> CallFailed:
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        code = response.get("Error", {}).get("Code", "")
        words = f"{code}: {response.get('Error', {}).get('Message')}"
        if code == "NoSuchBucket":
            return CallFailed(f'"{url}": there is no bucket "{self.root}"')
        if code in _BAD_CREDENTIALS:
            return CallFailed(f'"{url}": the credentials were not accepted ({words}); {_LOGIN}')
        if status in (404, 412):
            return Changed(f'"{url}" was changed or deleted meanwhile')
        if status in (401, 403) and code != "InvalidObjectState":
            return self._denied(url, action, words, self._is_lacking, _LOGIN)
        if status == 501:
            return _Unsupported(f'"{url}": the service cannot {action} it in this way ({words})')
        is_passing = status in (408, 429) or status >= 500 or code in _PASSING
        return (RetryLater if is_passing else CallFailed)(f'"{url}": cannot {action} it ({words})')

    def _call(self, operation: str, url: str, action: str, **arguments: Any) -> Any:
        return self._send(operation, url, action, Key=base.split(url)[1], **arguments)

    def _send(self, operation: str, url: str, action: str, **arguments: Any) -> Any:
        try:
            with self._explaining(url, action):
                return getattr(self._client, operation)(**self._common, **arguments)
        except AskForAccess:
            # A role needs a policy of its own to read even a public bucket, unless it does not sign.
            if operation in _READS and self.settings.get("may_be_public"):
                with contextlib.suppress(AskForAccess), self._explaining(url, action):
                    place = map(self.settings.get, ("endpoint", "region"))
                    unsigned = self._shared(_connect, *place, None, None, True)[0]
                    return getattr(unsigned, operation)(**self._common, **arguments)
            raise

    def _call_if(self, over: FileInfo | None, operation: str, url: str, **arguments: Any) -> Any:
        """Write or delete on condition, where both the SDK and the service know how."""
        name, value = ("IfMatch", over.version) if over else ("IfNoneMatch", "*")
        meta = self._client.meta
        model = meta.service_model.operation_model(meta.method_to_api_mapping[operation])
        action = "delete" if operation == "delete_object" else "write"
        if operation not in self._unconditional and name in model.input_shape.members:
            try:
                return self._call(operation, url, action, **arguments, **{name: value})
            except _Unsupported:
                self._unconditional.add(operation)
                if "Body" in arguments:
                    arguments["Body"].seek(0)
        return self._call(operation, url, action, **arguments)

    @staticmethod
    def _entry(url: str, size: int, etag: str) -> FileInfo:
        mark = etag.strip('"')
        return FileInfo(url, size, base.object_stamp(url, size, mark), f'"{mark}"')

    def stat(self, location: str) -> FileInfo | None:
        try:
            head = self._call("head_object", location, "read")
        except Changed:
            return None
        except RetryLater:
            raise
        except CallFailed:
            # The answer to HEAD has no body. That to GET says what is wrong.
            with contextlib.suppress(Changed):
                self._call("get_object", location, "read", Range="bytes=0-0")["Body"].close()
            raise
        return self._entry(location, head["ContentLength"], head["ETag"])

    def page(self, prefix: str, start: str) -> tuple[list[FileInfo], bool]:
        arguments = {"Prefix": base.split(prefix)[1], "MaxKeys": base.PAGE}
        if start > prefix:
            # S3 starts after a key, not at one.
            key, last = base.split(start)[1][:-1], ord(start[-1])
            before = 0xD7FF if last == 0xE000 else last - 1
            arguments["StartAfter"] = key + (chr(before) + "\U0010ffff" if last > 1 else "")
        while True:
            answer = self._send("list_objects_v2", prefix, "list", **arguments)
            if "Contents" in answer or not answer["IsTruncated"]:
                break
            arguments["ContinuationToken"] = answer["NextContinuationToken"]
        entries = [
            self._entry(f"{self.root}/{item['Key']}", item["Size"], item.get("ETag", ""))
            for item in answer.get("Contents", ())
        ]
        return entries, answer["IsTruncated"]

    def read(
        self, entry: FileInfo, start: int, end: int, write: Callable[[bytes], object]
    ) -> FileInfo:
        part = {} if (start, end) == (0, entry.size) else {"Range": f"bytes={start}-{end - 1}"}
        answer = self._call("get_object", entry.location, "read", IfMatch=entry.version, **part)
        with self._explaining(entry.location, "read"), contextlib.closing(answer["Body"]) as body:
            while chunk := body.read(base.CHUNK):
                write(chunk)
        # Under these kinds of encryption an ETag looks like an MD5, and is none.
        is_opaque = "kms" in answer.get("ServerSideEncryption", "")
        return entry._replace(
            checksum="" if is_opaque else entry.version,
            executable=base.EXECUTABLE in map(str.lower, answer.get("Metadata", ())),
        )

    def verify(self, entry: FileInfo, path: str, flow: Flow) -> None:
        match = _MD5_ETAG.fullmatch(entry.checksum)
        if not match:
            return
        if not match[2]:
            if base.md5_of(path).hex() != match[1]:
                raise base.damaged(entry.location)
            return

        def size_of(number: int) -> int:
            head = partial(self._call, "head_object", entry.location, "read", PartNumber=number)
            return int(flow.tried(self, head)["ContentLength"])

        def is_right(parts: list[tuple[int, int]]) -> bool:
            sums = flow.each(lambda part: base.md5_of(path, part[0], part[1] - part[0]), parts, 4)
            return md5(b"".join(sums), usedforsecurity=False).hexdigest() == match[1]

        # Such an ETag is the MD5 of the parts' MD5s. Nearly always the parts are of one size.
        count, first = int(match[2]), size_of(1)
        if count > 1 and first >= entry.size:
            return  # The service does not tell its parts apart.
        if is_right(parts_of(entry.size, first or 1)):
            return
        parts, start = [], 0
        for size in flow.each(size_of, range(1, count + 1)):
            parts.append((start, start := start + size))
        if not is_right(parts):
            raise base.damaged(entry.location)

    def write(self, source: FileInfo, url: str, over: FileInfo | None, flow: Flow) -> FileInfo:
        path = os.devnull if url.endswith("/") else source.location
        metadata = {"Metadata": {base.EXECUTABLE: "yes"}} if source.executable else {}

        def send(call: Callable[..., Any], start: int, end: int) -> str:
            checksum = b64encode(base.md5_of(path, start, end - start)).decode()
            with _Slice(path, start, end, flow) as body:
                etag: str = call(Body=body, ContentMD5=checksum)["ETag"]
            return etag

        if source.size > _PART:

            def send_part(start: int, end: int, **part: Any) -> str:
                return send(partial(self._call, "upload_part", url, "write", **part), start, end)

            return self._in_parts(source.size, _PART, url, over, metadata, send_part, flow)
        put = partial(self._call_if, over, "put_object", url, **metadata)
        etag = flow.tried(self, partial(send, put, 0, source.size))
        flow.advance(source.size)
        return self._entry(url, source.size, etag)

    def copy(self, source: FileInfo, url: str, over: FileInfo | None, flow: Flow) -> FileInfo:
        root, key = base.split(source.location)
        origin = {
            "CopySource": {"Bucket": root.removeprefix("s3://"), "Key": key},
            "CopySourceIfMatch": source.version,
        }
        if source.size <= _MOST_COPIED_WHOLE:
            answer = flow.tried(self, partial(self._call_if, over, "copy_object", url, **origin))
            flow.advance(source.size)
            return self._entry(url, source.size, answer["CopyObjectResult"]["ETag"])

        def look() -> Any:
            with self._explaining(source.location, "read"):
                return self._client.head_object(**self._common | origin["CopySource"])  # type: ignore[operator]

        def copy_part(start: int, end: int, **part: Any) -> str:
            part["CopySourceRange"] = f"bytes={start}-{end - 1}"
            answer = self._call("upload_part_copy", url, "write", **origin, **part)
            return str(answer["CopyPartResult"]["ETag"])

        head = flow.tried(self, look)
        kept = {name: head[name] for name in _KEPT_BY_A_COPY if name in head}
        return self._in_parts(source.size, _COPIED_PART, url, over, kept, copy_part, flow)

    def _in_parts(
        self,
        size: int,
        part_size: int,
        url: str,
        over: FileInfo | None,
        metadata: Mapping[str, Any],
        send: Callable[..., str],
        flow: Flow,
    ) -> FileInfo:
        begin = partial(self._call, "create_multipart_upload", url, "write", **metadata)
        upload = {"UploadId": flow.tried(self, begin)["UploadId"]}

        def one(numbered: tuple[int, tuple[int, int]]) -> dict[str, Any]:
            number, (start, end) = numbered
            etag = flow.tried(self, partial(send, start, end, PartNumber=number, **upload))
            flow.advance(end - start)
            return {"PartNumber": number, "ETag": etag}

        try:
            ranges = parts_of(size, max(part_size, -(-size // _MOST_PARTS)))
            parts = {"Parts": flow.each(one, enumerate(ranges, 1), _PARTS_AT_ONCE)}
            finish = partial(self._call_if, over, "complete_multipart_upload", url, **upload)
            answer = flow.tried(self, partial(finish, MultipartUpload=parts))
        except BaseException:
            # Parts that are left behind are billed, and no listing shows them.
            with contextlib.suppress(CallFailed):
                self._call("abort_multipart_upload", url, "write", **upload)
            raise
        return self._entry(url, size, answer["ETag"])

    def delete(self, entry: FileInfo) -> None:
        try:
            self._call_if(entry, "delete_object", entry.location)
        except Changed:
            if self.stat(entry.location):
                raise

    def discard(self, entries: list[FileInfo]) -> list[FileInfo]:
        keys = {base.split(entry.location)[1]: entry for entry in entries}
        listed = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        try:
            with self._explaining(self.root, "delete in"):
                answer = self._client.delete_objects(**self._common, Delete=listed)
        except RetryLater:
            raise
        except CallFailed:
            return entries  # Some servers do not know the checksum that the SDK must send.
        return [keys[error["Key"]] for error in answer.get("Errors", ())]


class _Unsupported(AskForAccess):
    pass
