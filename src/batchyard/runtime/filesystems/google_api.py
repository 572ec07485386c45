"""Google's REST interfaces with a VM's own identity, where the SDKs cannot be installed.

They hold compiled code, so unlike botocore they cannot be brought along from the driver.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Mapping
from http import client
from typing import Any
from urllib import request
from urllib.parse import urlencode, urlsplit

from ..base.errors import RetryLater
from .base import CHUNK, broken

_TIMEOUT = 90
_TOKEN_MARGIN = 60


class ApiError(Exception):
    """An error status from the service, with its message."""

    def __init__(self, status: int, body: bytes) -> None:
        try:
            words = str(json.loads(body)["error"]["message"])
        except (ValueError, KeyError, TypeError):
            words = body[:500].decode(errors="replace")
        super().__init__(words)
        self.status = status


class Api:
    """A client for one service. Any thread may call it, and each call is one try."""

    def __init__(self, endpoint: str, anonymous: bool = False) -> None:
        self._endpoint, self._anonymous = endpoint.rstrip("/"), anonymous
        self._idle: list[client.HTTPConnection] = []
        self._token, self._expires = "", 0.0
        self._renewing = threading.Lock()

    def _authorization(self) -> dict[str, str]:
        if self._anonymous:
            return {}
        with self._renewing:
            if time.monotonic() > self._expires:
                host = os.environ.get("GCE_METADATA_HOST", "169.254.169.254")
                url = f"http://{host}/computeMetadata/v1/instance/service-accounts/default/token"
                asked = request.Request(url, None, {"Metadata-Flavor": "Google"})
                try:
                    opener = request.build_opener(request.ProxyHandler({}))
                    with opener.open(asked, timeout=10) as answer:
                        found = json.load(answer)
                except (OSError, ValueError, client.HTTPException) as error:
                    raise broken(self._endpoint, "the source of its credentials", error) from None
                self._token = found["access_token"]
                self._expires = time.monotonic() + found["expires_in"] - _TOKEN_MARGIN
            return {"Authorization": f"Bearer {self._token}"}

    def _connection(self) -> client.HTTPConnection:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        url = urlsplit(self._endpoint)
        if url.scheme == "http":
            return client.HTTPConnection(url.netloc, timeout=_TIMEOUT)
        if not (proxy := request.getproxies().get("https")) or request.proxy_bypass(url.netloc):
            return client.HTTPSConnection(url.netloc, timeout=_TIMEOUT)
        connection = client.HTTPSConnection(urlsplit(proxy).netloc or proxy, timeout=_TIMEOUT)
        connection.set_tunnel(url.netloc)
        return connection

    def send(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        write: Callable[[bytes], object] | None = None,
    ) -> tuple[client.HTTPResponse, bytes]:
        """The answer and its body, unless `write` takes that. Raises `ApiError` or `RetryLater`."""
        target = urlsplit(self._endpoint).path + path + (f"?{urlencode(query)}" if query else "")
        headers = self._authorization() | dict(headers or {})
        connection, data = self._connection(), b""
        try:
            connection.request(method, target, body, headers)
            answer = connection.getresponse()
            if write and answer.status < 300:
                while chunk := answer.read(CHUNK):
                    write(chunk)
                if answer.length:
                    raise RetryLater(f'"{self._endpoint}": the connection ended early')
            else:
                data = answer.read()
        except BaseException as error:
            connection.close()
            self._idle.clear()  # They have been idle for longer still.
            if _is_of_the_network(error):
                raise broken(self._endpoint, self._endpoint, error) from None
            raise
        self._idle.append(connection)
        if answer.status == 401 and not self._anonymous:
            self._expires = 0.0  # The machine has a new token for the next try.
            raise RetryLater(f'"{self._endpoint}": {ApiError(answer.status, data)}')
        if answer.status >= 400:
            raise ApiError(answer.status, data)
        return answer, data

    def call(
        self, method: str, path: str, query: Mapping[str, object] | None = None, body: Any = None
    ) -> Any:
        """JSON in, JSON out."""
        sent = None if body is None else json.dumps(body).encode()
        data = self.send(method, path, query, sent, {"Content-Type": "application/json"})[1]
        return json.loads(data) if data.strip() else {}


def _is_of_the_network(error: BaseException) -> bool:
    """Whether an error comes from the network, and not from the disk that is being written to."""
    import errno
    import socket
    import ssl

    kinds = (client.HTTPException, ConnectionError, TimeoutError, socket.gaierror, ssl.SSLError)
    unreachable = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN)
    return isinstance(error, kinds) or getattr(error, "errno", None) in unreachable
