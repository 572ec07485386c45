"""Takes messages from a subscription in Google's Pub/Sub, over REST and with the VM's identity."""

from __future__ import annotations

import json
import time
from binascii import a2b_base64

from ...filesystems.google_api import Api, ApiError
from . import Consumer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_PAUSE = 0.1
_NOTHING_CAME = (408, 504)
# The service must end an idle pull before our connection gives up, which would be an error.
_HEADERS = {"Content-Type": "application/json", "X-Server-Timeout": "30"}


class PubSubConsumer(Consumer):
    """Takes messages from a Pub/Sub subscription, by pulling."""

    def __init__(self, api: Api, subscription: str) -> None:
        self._api, self._subscription = api, subscription

    def _call(self, verb: str, **body: Any) -> Any:
        try:
            path, data = f"/v1/{self._subscription}:{verb}", json.dumps(body).encode()
            return json.loads(self._api.send("POST", path, None, data, _HEADERS)[1] or b"{}")
        except ApiError as error:
            if verb == "pull" and error.status in _NOTHING_CAME:
                return {}
            step = "; the machine's service account needs the role roles/pubsub.subscriber"
            cause = f'"{self._subscription}": cannot {verb} ({error})'
            raise OSError(cause + step * (error.status == 403)) from None

    def take(self, most: int, wait: float) -> list[tuple[str, str]]:
        """The service chooses how long an idle pull lasts, which may be more than `wait`."""
        deadline = time.monotonic() + wait
        while True:
            answer = self._call("pull", maxMessages=most, returnImmediately=not wait)
            received = answer.get("receivedMessages", ())
            if received or time.monotonic() >= deadline:
                return [(_text(each["message"]), each["ackId"]) for each in received]
            time.sleep(_PAUSE)

    def done(self, receipts: Sequence[str]) -> None:
        if receipts:
            self._call("acknowledge", ackIds=list(receipts))

    def release(self, receipts: Sequence[str]) -> None:
        if receipts:
            self._call("modifyAckDeadline", ackIds=list(receipts), ackDeadlineSeconds=0)


def _text(message: dict[str, Any]) -> str:
    return a2b_base64(message.get("data", "")).decode(errors="replace")


def connect(address: dict[str, Any]) -> Consumer:
    return PubSubConsumer(Api(address["endpoint"], address["anonymous"]), address["subscription"])
