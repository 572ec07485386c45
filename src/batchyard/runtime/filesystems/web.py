"""Files on a web server, which can only be read."""

from __future__ import annotations

import contextlib
import ssl
from collections.abc import Callable, Iterator, Mapping
from http.client import HTTPException, HTTPResponse, InvalidURL
from typing import Any
from urllib import request
from urllib.error import HTTPError, URLError
from urllib.parse import quote

from ..base.errors import AskForAccess, CallFailed, RetryLater
from . import base
from .base import Changed, FileInfo, FileSystem

_TIMEOUT = 60


class _Redirects(request.HTTPRedirectHandler):
    def redirect_request(self, req: request.Request, *rest: Any) -> request.Request | None:
        new = super().redirect_request(req, *rest)
        if new:
            if new.type not in ("https", req.type):
                raise CallFailed(f'"{req.full_url}" redirects to an address that is not HTTPS')
            new.method = req.get_method()
        return new


class Web(FileSystem):
    """One web server, as a read-only file system."""

    def __init__(self, root: str, settings: Mapping[str, Any], clients: dict[Any, Any]) -> None:
        super().__init__(root, settings, clients)
        secure = request.HTTPSHandler(context=ssl.create_default_context())
        self._opener = request.build_opener(_Redirects, secure)

    @contextlib.contextmanager
    def _open(self, url: str, method: str, **headers: str) -> Iterator[HTTPResponse]:
        address = self.root + quote(url.removeprefix(self.root), safe="%/:=&?~#+!$,;'@()*[]")
        asked = request.Request(address, None, {"User-Agent": "batchyard"} | headers, method=method)
        try:
            with self._opener.open(asked, timeout=_TIMEOUT) as answer:
                yield answer
        except HTTPError as error:
            error.close()
            words = f"{error.code} {error.reason}"
            if error.code in (404, 410):
                raise Changed(f'"{url}" was deleted meanwhile') from None
            if error.code in (401, 403):
                raise AskForAccess(f'"{url}": no permission to read it ({words})') from None
            is_passing = error.code in (408, 429, 500, 502, 503, 504)
            kind = RetryLater if is_passing else CallFailed
            raise kind(f'"{url}": the server answered {words}') from None
        except (InvalidURL, ValueError) as error:
            raise CallFailed(f'"{url}": {error}') from None
        except (URLError, HTTPException, ConnectionError, TimeoutError, ssl.SSLError) as error:
            cause = error.reason if isinstance(error, URLError) else error
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise CallFailed(
                    f'"{url}": its certificate is not trusted ({cause.verify_message}); '
                    "SSL_CERT_FILE names the authorities to trust"
                ) from None
            raise base.broken(url, self.root, error) from None

    @staticmethod
    def _entry(url: str, answer: HTTPResponse) -> FileInfo:
        headers = answer.headers
        whole = headers.get("Content-Range", "").rpartition("/")[2]
        length = whole if answer.status == 206 else headers.get("Content-Length", "")
        size = int(length) if length.isdecimal() else -1
        mark = headers.get("ETag") or headers.get("Last-Modified")
        if not mark:
            return FileInfo(url, -1, base.UNVERSIONED)
        has_ranges = size > 0 and (answer.status == 206 or headers.get("Accept-Ranges") == "bytes")
        return FileInfo(url, size, f"{size}:{mark}", mark if has_ranges else "")

    def stat(self, location: str) -> FileInfo | None:
        try:
            with self._open(location, "HEAD") as answer:
                return self._entry(location, answer)
        except RetryLater:
            raise
        except CallFailed:
            # A signed URL is signed for GET alone, and some servers know nothing else.
            with contextlib.suppress(Changed), self._open(location, "GET") as answer:
                return self._entry(location, answer)
        return None

    def has_ranges(self, entry: FileInfo) -> bool:
        return bool(entry.version)

    def read(
        self, entry: FileInfo, start: int, end: int, write: Callable[[bytes], object]
    ) -> FileInfo:
        is_whole = (start, end) == (0, entry.size)
        part = {} if is_whole else {"Range": f"bytes={start}-{end - 1}"}
        with self._open(entry.location, "GET", **part) as answer:
            now = self._entry(entry.location, answer)
            marks = {each.stamp.partition(":")[2] for each in (entry, now)}
            if len(marks - {""}) > 1:
                raise Changed(f'"{entry.location}" was changed meanwhile')
            # A server may ignore a range, and send all.
            skip = start if answer.status != 206 else 0
            left = None if is_whole else end - start
            while left != 0 and (chunk := answer.read(min(skip or left or base.CHUNK, base.CHUNK))):
                if skip:
                    skip -= len(chunk)
                    continue
                write(chunk)
                left = left and left - len(chunk)
            if left or (is_whole and answer.length):
                raise RetryLater(f'"{entry.location}": the connection ended early')
        return entry
