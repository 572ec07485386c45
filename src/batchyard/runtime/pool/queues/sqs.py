"""Takes messages from Amazon's SQS, with the job's role and the botocore that came with it."""

from __future__ import annotations

import math

from . import Consumer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_LONGEST_WAIT = 20
_NEEDS = "the job role needs sqs:ReceiveMessage, sqs:DeleteMessage and sqs:ChangeMessageVisibility"


class SqsConsumer(Consumer):
    """Takes messages from an SQS queue, by long polling."""

    def __init__(self, url: str, region: str, lease: int) -> None:
        import botocore.session
        from botocore.config import Config

        config = Config(retries={"mode": "standard"}, connect_timeout=15, max_pool_connections=32)
        self._client: Any = botocore.session.Session().create_client("sqs", region, config=config)
        self._url, self._lease = url, lease

    def _call(self, method: str, **body: Any) -> Any:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        try:
            return getattr(self._client, method)(QueueUrl=self._url, **body)
        # Credentials that could not be renewed are a RuntimeError.
        except (BotoCoreError, ClientError, ResponseParserError, RuntimeError) as error:
            words = " ".join(str(error).split())
            step = f"; {_NEEDS}" if "AccessDenied" in words else ""
            raise OSError(f'"{self._url}": {words}{step}') from None

    def take(self, most: int, wait: float) -> list[tuple[str, str]]:
        answer = self._call(
            "receive_message",
            MaxNumberOfMessages=most,
            WaitTimeSeconds=min(math.ceil(wait), _LONGEST_WAIT),
            VisibilityTimeout=self._lease,
        )
        return [(each["Body"], each["ReceiptHandle"]) for each in answer.get("Messages", ())]

    def _for_each(self, method: str, receipts: Sequence[str], **more: Any) -> None:
        entries = [{"Id": str(at), "ReceiptHandle": r, **more} for at, r in enumerate(receipts)]
        failed = self._call(method, Entries=entries).get("Failed", ()) if entries else ()
        # The sender's only possible fault is a receipt whose lease is over.
        if codes := [each["Code"] for each in failed if not each["SenderFault"]]:
            raise OSError(f'"{self._url}": {method} failed for some messages ({codes[0]})')

    def done(self, receipts: Sequence[str]) -> None:
        self._for_each("delete_message_batch", receipts)

    def release(self, receipts: Sequence[str]) -> None:
        self._for_each("change_message_visibility_batch", receipts, VisibilityTimeout=0)


def connect(address: dict[str, Any]) -> Consumer:
    return SqsConsumer(address["url"], address["region"], address["lease"])
