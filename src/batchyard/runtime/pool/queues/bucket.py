"""Takes messages from a prefix in a bucket, which can create an object once but not rename one.

-open            the queue exists. It is listed first
NAME/message     names sort in the order of putting
NAME/lease-K     created once, by the Kth worker to hold the message
NAME/free-K      that worker has released it
"""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from typing import Any

from ...transfer.bucket_workdir import BucketWorkdir
from . import Consumer, PollingConsumer

OPEN, MESSAGE = "-open", "message"


class BucketConsumer(PollingConsumer):
    """Takes the messages that nobody holds, or that another worker has held too long."""

    def __init__(self, folder: BucketWorkdir, lease: float) -> None:
        super().__init__(0.2, 2.0)
        self._folder, self._lease = folder, lease
        self._held_since: dict[str, float] = {}

    def _free_leases(self) -> list[str]:
        """The next lease of each message that can be taken. Clocks need not agree."""
        names, now = dict.fromkeys(self._folder.first_page()), time.monotonic()
        if OPEN not in names:
            raise FileNotFoundError(f'there is no queue at "{self._folder.location}"')
        free, held = [], {}
        for name in (name.partition("/")[0] for name in names if name.endswith(MESSAGE)):
            count = 0
            while f"{name}/lease-{count + 1}" in names:
                count += 1
            if count and f"{name}/free-{count}" not in names:
                lease = f"{name}/lease-{count}"
                held[lease] = self._held_since.get(lease, now)
                if now < held[lease] + self._lease:
                    continue
            free.append(f"{name}/lease-{count + 1}")
        self._held_since = held
        return free

    def _take(self, lease: str) -> tuple[str, str] | None:
        if not self._folder.claim(lease):
            return None
        if (message := self._folder.read(f"{lease.partition('/')[0]}/{MESSAGE}")) is None:
            self.done([lease])  # Another worker was done with it since the listing.
            return None
        return message.decode(errors="replace"), lease

    def _take_first(self, most: int) -> list[tuple[str, str]]:
        free, reach = self._free_leases(), most
        taken: list[tuple[str, str]] = []
        while free and not taken:
            chosen = sorted(random.sample(free[:reach], min(most, len(free))))
            taken += filter(None, self._folder.each(self._take, chosen))
            # Others were quicker. Looking further ahead keeps many workers out of each other's way.
            free, reach = [lease for lease in free if lease not in chosen], 4 * reach
        return taken

    def done(self, receipts: Sequence[str]) -> None:
        self._folder.remove(*(receipt.partition("/")[0] for receipt in receipts))

    def release(self, receipts: Sequence[str]) -> None:
        for receipt in receipts:
            self._folder.write(receipt.replace("/lease-", "/free-"), b"")


def connect(address: dict[str, Any]) -> Consumer:
    return BucketConsumer(
        BucketWorkdir.reached(address["url"], address["bucket"]), address["lease"]
    )
