"""Calls the API server with kubectl's credentials, and sorts its errors by what to do next."""

import os
import threading
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

from msgspec import json, structs

from batchyard.backends.remote.call_log import logged
from batchyard.core.errors import BatchyardError, InvalidInput, nearest
from batchyard.runtime.base.errors import CheckIfArrived, DoNotRetry, RetryLater, SubmitFewer

_PATHS = {
    "jobs": "/apis/batch/v1/namespaces/{}/jobs",
    "pods": "/api/v1/namespaces/{}/pods",
    "events": "/api/v1/namespaces/{}/events",
    "reviews": "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
    "version": "/version",
}
_FILES = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_LOGGED = ("labelSelector", "fieldSelector", "items", "metadata", "name")


def _configuration(context: str) -> Any:
    """Unlike lightkube, kubectl merges several files, and prefers them to the pod's identity."""
    import yaml
    from lightkube import KubeConfig
    from lightkube.config.models import NameValue

    paths = (os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")).split(os.pathsep)
    whole: dict[str, Any] = {"clusters": [], "contexts": [], "users": []}
    if not (found := list(filter(os.path.isfile, paths))):
        if context or not os.environ.get("KUBERNETES_SERVICE_HOST"):
            raise ValueError(f'there is no kubeconfig at "{paths[0]}"; set KUBECONFIG')
        own: Any = KubeConfig.from_service_account().get()
        return own._replace(context_name="")
    for path in reversed(found):
        with open(path, "rb") as file:
            written = yaml.safe_load(file) or {}
        whole["current-context"] = written.get("current-context") or whole.get("current-context")
        for kind in ("cluster", "context", "user"):
            for entry in written.get(f"{kind}s") or ():
                whole[f"{kind}s"].append(entry)
                for key in filter(entry[kind].get, _FILES):
                    entry[kind][key] = os.path.abspath(os.path.join(path, "..", entry[kind][key]))
    config = KubeConfig.from_dict(whole)
    if context and context not in config.contexts:
        raise ValueError(f'there is no context "{context}"{nearest(context, config.contexts)}')
    chosen: Any = config.get(context or None)
    if plugin := chosen.user and chosen.user.exec:
        # lightkube refuses v1, which has the same answers as v1beta1, and tells a plugin nothing.
        info = {"kind": "ExecCredential", "apiVersion": plugin.apiVersion}
        told = json.encode(info | {"spec": {"interactive": False}}).decode()
        env = [*(plugin.env or ()), NameValue("KUBERNETES_EXEC_INFO", told)]
        version = "client.authentication.k8s.io/v1beta1"
        chosen.user.exec = structs.replace(plugin, apiVersion=version, env=env)
    return chosen


class Client:
    """One namespace of one cluster. Making it reads nothing."""

    def __init__(self, context: str, namespace: str) -> None:
        self.context, self.namespace = context, namespace
        self.now = 0.0
        """The server's time at its latest answer."""
        self._http: Any = None
        self._connecting = threading.Lock()
        self._allowed: set[tuple[str, str]] = set()

    def connect(self) -> Any:
        """Reads the kubeconfig. The first context stays, whatever kubectl is switched to later."""
        from lightkube.config import client_adapter

        with self._connecting:
            if not self._http:
                try:
                    chosen = _configuration(self.context)
                    self._http = client_adapter.Client(chosen, client_adapter.ConnectionParams())
                except Exception as error:  # noqa: BLE001 (YAML, TLS and lightkube have their own)
                    # YAML's errors quote the file, which holds credentials.
                    cause = getattr(error, "problem", None) or error
                    raise InvalidInput(f"cannot use the kubeconfig: {cause}") from None
                self.namespace = self.namespace or chosen.namespace
                self.context = chosen.context_name
            return self._http

    def call(self, method: str, kind: str, name: str = "", body: Any = None, **query: Any) -> Any:
        """The answer, or None for an object that does not exist or exists already."""
        send = partial(self._send, method, kind, name, body, query)
        return logged(f"Kubernetes: {method} {kind} {name}", query, _LOGGED, send)

    def _send(self, method: str, kind: str, name: str, body: Any, query: Any) -> Any:
        http = self.connect()
        import httpx2
        from lightkube import ConfigError

        path = f"{_PATHS[kind].format(self.namespace)}/{name}".rstrip("/")
        unanswered = CheckIfArrived if method == "POST" else RetryLater
        stop = RetryLater if self._allowed else InvalidInput  # What has worked may work again.
        try:
            answer = http.request(method, path, json=body, params=query, timeout=60)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            failure = stop if "CERTIFICATE" in str(error) else RetryLater
            raise failure(f"{http.base_url}: {error}") from None
        except httpx2.HTTPError as error:
            raise unanswered(f"{http.base_url}: {error}") from None
        except (ConfigError, OSError, ValueError, KeyError) as error:
            raise stop(f"the kubeconfig's credential plugin gave no token: {error}") from None
        try:
            found = json.decode(answer.content)
        except ValueError:  # A proxy's page.
            raise unanswered(f"{http.base_url} answered with status {answer.status_code}") from None
        status, words = answer.status_code, found.get("message", "")
        if status < 300 or found.get("reason") == "AlreadyExists" or (name and status == 404):
            self._allowed.add((method, kind))
            self.now = parsedate_to_datetime(answer.headers["date"]).timestamp()
            return found if status < 300 else None
        if status == 401:
            self._http = None  # The kubeconfig may have a new token by the next call.
            raise stop("the cluster does not accept the kubeconfig's credentials; log in again")
        if status == 403 and " cannot " in words and " resource " in words:
            # A server that has just started may not have read its roles yet.
            if (method, kind) in self._allowed:
                raise RetryLater(words)
            raise BatchyardError(f"{words}; `batchyard doctor` checks each permission")
        if status == 403 and "exceeded quota" in words:
            raise SubmitFewer(words)
        if status in (409, 410, 429) or "status unknown for quota" in words:
            raise RetryLater(words)
        raise (unanswered if status >= 500 else DoNotRetry)(words)

    def delete(self, kind: str, name: str = "", **query: str) -> None:
        self.call("DELETE", kind, name, propagationPolicy="Background", **query)

    def each(self, kind: str, labels: str = "", fields: str = "") -> Iterator[Any]:
        query: Any = {"labelSelector": labels, "fieldSelector": fields, "continue": ""}
        while query["continue"] is not None:
            page = self.call("GET", kind, limit=1000, **query)
            yield from page["items"]
            query["continue"] = page["metadata"].get("continue") or None

    def warnings(self) -> dict[str, str]:
        """The latest for each object, by its uid."""
        events = list(self.each("events", fields="type=Warning,reason!=FailedScheduling"))
        events.sort(key=lambda event: event.get("lastTimestamp") or "")
        return {e["involvedObject"].get("uid"): e.get("message", "") for e in events}
