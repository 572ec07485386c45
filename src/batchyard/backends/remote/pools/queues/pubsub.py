"""Topics and subscriptions in Google's Pub/Sub, through the SDK. No call retries or sleeps."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from batchyard.backends.remote.call_log import logged
from batchyard.backends.remote.provider import Queue
from batchyard.core.errors import BatchyardError, InvalidInput

_HOST = "pubsub.googleapis.com"
_MOST_PUBLISHED = 1000
_PATIENCE = 60.0
_KEPT = 30 * 86400
"""A message may wait for a worker this long. An unused subscription goes a day later."""


class PubSub:
    """A client for one project's Pub/Sub. It connects at its first call, and heeds PUBSUB_EMULATOR_HOST.

    A call raises `BatchyardError` for what the user must put right, and else OSError. Messages
    keep their order only within one region, so ordered ones need a `region`.
    """

    def __init__(self, project: str, credentials: Callable[[], Any], region: str = "") -> None:
        """`credentials` returns google-auth's, with a token that is valid."""
        self.project, self._credentials = project, credentials
        self.emulator = os.environ.get("PUBSUB_EMULATOR_HOST", "")
        self._host = f"{region}-{_HOST}" if region else _HOST

    def topic(self, name: str) -> str:
        return f"projects/{self.project}/topics/{name}"

    def subscription(self, name: str) -> str:
        return f"projects/{self.project}/subscriptions/{name}"

    @cached_property
    def _clients(self) -> list[Any]:
        """The SDK's clients for topics, and for subscriptions."""
        try:
            import grpc

            # Not the layer above these, whose threads would gather and repeat messages unasked.
            from google.pubsub_v1 import PublisherClient, SubscriberClient
        except ImportError:
            raise InvalidInput(
                'Pub/Sub needs the "google" extra, which is not installed; '
                "install batchyard again as batchyard[google]"
            ) from None
        if self.emulator:
            way = {"channel": grpc.insecure_channel(self.emulator, [("grpc.enable_http_proxy", 0)])}
        else:
            way = {"host": self._host, "credentials": self._credentials()}
        kinds: list[Any] = [PublisherClient, SubscriberClient]
        return [kind(transport=kind.get_transport_class("grpc")(**way)) for kind in kinds]

    def _call(self, method: str, request: Mapping[str, Any], expected: str = "") -> bool:
        """Make one call. Returns False for the `expected` error."""
        client = self._clients["subscription" in method]
        from google.api_core.exceptions import GoogleAPICallError

        if not self.emulator:
            self._credentials()  # Inside gRPC, an expired login looks like a service that is down.
        try:
            send = partial(getattr(client, method), request, retry=None, timeout=_PATIENCE)
            logged(f"pubsub.{method}", request, ("name", "topic", "subscription"), send)
        except GoogleAPICallError as error:
            code = getattr(error.grpc_status_code, "name", "UNKNOWN")
            if code == expected:
                return False
            raise self._translated(method, code, str(error.message).strip().rstrip(".")) from None
        return True

    def _translated(self, method: str, code: str, words: str) -> Exception:
        cause = f'cannot {method.replace("_", " ")} in the Pub/Sub of "{self.project}" ({words})'
        if code == "PERMISSION_DENIED" and ("has not been used" in words or "is disabled" in words):
            step = f"run `gcloud services enable {_HOST} --project {self.project}`"
        elif code == "PERMISSION_DENIED":
            step = "you need the role roles/pubsub.editor in that project"
        elif code == "UNAUTHENTICATED":
            step = "run `gcloud auth application-default login`"
        elif code == "NOT_FOUND" and method == "create_topic":
            step = "check the project's id"
        elif code in ("INVALID_ARGUMENT", "FAILED_PRECONDITION"):
            step = "check the names, and the organisation's policies for Pub/Sub"
        else:
            return OSError(cause)
        return BatchyardError(f"{cause}; {step}")

    def create(self, topic: str, subscription: str, **settings: Any) -> None:
        """Create a topic and its subscription, unless they exist. It gets only later messages."""
        self._call("create_topic", {"name": self.topic(topic)}, "ALREADY_EXISTS")
        names = {"name": self.subscription(subscription), "topic": self.topic(topic)}
        self._call("create_subscription", names | settings, "ALREADY_EXISTS")

    def publish(self, topic: str, texts: Sequence[str], ordering_key: str = "") -> None:
        for first in range(0, len(texts), _MOST_PUBLISHED):
            messages = [
                {"data": text.encode(), "ordering_key": ordering_key}
                for text in texts[first : first + _MOST_PUBLISHED]
            ]
            self._call("publish", {"topic": self.topic(topic), "messages": messages})

    def has_subscription(self, name: str) -> bool:
        request = {"subscription": self.subscription(name)}
        return self._call("get_subscription", request, "NOT_FOUND")

    def remove(self, topic: str, subscription: str) -> None:
        """Remove both, if they exist. The topic goes first, as alone it would lose messages."""
        self._call("delete_topic", {"topic": self.topic(topic)}, "NOT_FOUND")
        request = {"subscription": self.subscription(subscription)}
        self._call("delete_subscription", request, "NOT_FOUND")


class PubSubQueue(Queue):
    """A topic and a subscription of one name. An ordering key would let one worker pull at a time."""

    def __init__(self, service: PubSub, name: str) -> None:
        self._service, self._name = service, name

    def create(self, lease: int) -> dict[str, Any]:
        service = self._service
        service.create(
            self._name,
            self._name,
            ack_deadline_seconds=lease,
            message_retention_duration={"seconds": _KEPT},
        )
        return {
            "kind": "pubsub",
            "subscription": service.subscription(self._name),
            "endpoint": f"http://{service.emulator}" if service.emulator else f"https://{_HOST}",
            "anonymous": bool(service.emulator),
        }

    def put(self, messages: Sequence[str]) -> None:
        self._service.publish(self._name, messages)

    def remove(self) -> None:
        self._service.remove(self._name, self._name)
