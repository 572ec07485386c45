"""What a driver does with a queue. It need not be exact: a claim in the workdir decides who runs.

Each message is delivered at least once, in about the order in which it was put.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


class Queue(ABC):
    """Making one needs no credentials and no network. It is known by a name alone, which is
    `batchyard-` and at most 40 lower-case letters, digits and hyphens, and is never used again.

    Calls block, and may be repeated. They raise `BatchyardError` for what the user must put right,
    such as a missing permission, and OSError for what may work later.
    """

    @abstractmethod
    def create(self, lease: int) -> dict[str, Any]:
        """Returns the address for `runtime.pool.queues.connect`: JSON, with no credential in it.

        A message that was taken is hidden for `lease` seconds, which is from 10 to 600.
        """

    @abstractmethod
    def put(self, messages: Sequence[str]) -> None:
        """Any number of them, each of under 1,000 printable ASCII characters.

        After an error, some may have arrived. It may be called without `create`, on a queue that
        an earlier driver made.
        """

    @abstractmethod
    def remove(self) -> None:
        """With its messages, and all else that `create` made. It need not exist."""
