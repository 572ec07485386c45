"""What a driver and the workers of one pool tell each other, in the pool's folder of the workdir.

    orders               the driver's `Orders`, replaced whole
    sent/TOKEN-LOW-HIGH  attempts with keys in that range; a line is the list of one ticket's
    claims/FILE/LINE     created once, by the only worker that may run that ticket's attempts
    WORKER/K/N           a worker's `Report` with number N; each one renews its lease

A message in the queue is a `Ticket`. It only points here, so delivering it twice does no harm.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict

if TYPE_CHECKING:
    from .records import Outcome, Start

POOLS = "pools"
ORDERS = "orders"
SENT = "sent"
CLAIMS = "claims"
WITHDRAWN = b"withdrawn"
"""The claim of a driver. A worker's is its key, the number of its next report, and a nonce."""
IDLE = "it was idle"
"""The message in the outcome of a worker that found nothing in the queue."""
REPORTS_PER_FOLDER = 100
TIME_LEFT = "BATCHYARD_TIME_LEFT"
"""A provider that knows the worker's time limit better than its driver sets it: [D-][H:]M:S."""
USABLE = 0.9
"""The part of a worker's time that one job may ask for. The rest is for starting and staging."""


class Dismissed(Exception):
    """A worker's pool was removed. Nobody will read its outcome, so it leaves none behind."""


class Ticket(NamedTuple):
    """One attempt, or several short ones that are alike in all this."""

    name: str
    """FILE/LINE."""
    size: int
    cpu: int
    memory: int
    time: float

    def encode(self) -> str:
        return json.dumps(self)


class Orders(TypedDict):
    format: int
    likeness: str
    """Equal for pools whose workers are alike."""
    size: tuple[int, int]
    """A worker's cpu and memory."""
    workers: list[str]
    """The keys of those that may be alive. They are here before they are submitted."""
    leave: list[str]
    """Those that are to take nothing more."""
    cancel: dict[str, bool]
    """The attempts to end, and whether at once."""
    is_closed: bool
    """Nothing more will come, and the queue may be gone."""


class Report(TypedDict):
    format: int
    took: list[str]
    """The names of tickets that it has claimed since the last one."""
    news: list[Start | Outcome]
    life: NotRequired[float]
    """How many seconds it had when it began."""
    is_leaving: NotRequired[bool]
    """Like `life`, it is repeated, as a later driver may read only the last report."""


def claim_name(ticket: str) -> str:
    return f"{CLAIMS}/{ticket}"


def reports_folder(worker: str, number: int) -> str:
    return f"{worker}/{number // REPORTS_PER_FOLDER}"
