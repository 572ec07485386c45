"""What a driver and the workers of one pool tell each other, in the pool's folder of the workdir.

    orders               the driver's `Orders`, replaced whole
    sent/TOKEN-LOW-HIGH  attempts with keys in that range; a line is the list of one ticket's
    claims/FILE/LINE     created once, by the only worker that may run that ticket's attempts
    WORKER/K/N           a worker's `Report` with number N; each one renews its lease

A message in the queue is a `Ticket`. It only points here, so delivering it twice does no harm.
"""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict

if TYPE_CHECKING:
    from .records import Outcome, Start

POOLS = "pools"
ORDERS = "orders"
SENT = "sent"
CLAIMS = "claims"
_WITHDRAWN = b"withdrawn"
IDLE = "it was idle"
"""The message of a worker that found no work. In 0.1.0 it stood for the field `was_idle`."""
REPORTS_PER_FOLDER = 100
TIME_LEFT = "BATCHYARD_TIME_LEFT"
"""The variable in which a provider can give a worker's true time limit, as [D-][H:]M:S."""
USABLE = 0.9
"""The part of a worker's time that one job may ask for. The rest is for starting and staging."""


class Dismissed(Exception):
    """A worker's pool was removed. Nobody will read its outcome, so it leaves none behind."""


class Ticket(NamedTuple):
    """A message in the queue. It stands for one attempt, or several short ones with equal needs."""

    name: str
    """FILE/LINE."""
    size: int
    cpu: int
    memory: int
    time: float

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, message: str) -> Ticket:
        """Raises ValueError or TypeError for any other message."""
        return cls(*json.loads(message))


class Claim(NamedTuple):
    """Who has claimed a ticket."""

    worker: str
    """The worker's key. Empty if a driver has withdrawn the ticket."""
    report: int = 0
    """The number of the worker's first report that can mention the ticket."""

    def encode(self) -> bytes:
        """A worker's claim ends in a nonce, so that it can tell this claim from any other."""
        mark = f"{self.worker} {self.report} {os.urandom(4).hex()}"
        return mark.encode() if self.worker else _WITHDRAWN

    @classmethod
    def decode(cls, data: bytes) -> Claim | None:
        """None for a file that is not completely written.

        >>> Claim.decode(Claim("a1-07", 3).encode()), Claim.decode(b"a1-07")
        (Claim(worker='a1-07', report=3), None)
        """
        words = data.decode(errors="replace").split()
        if len(words) == 3 and words[1].isdecimal():
            return cls(words[0], int(words[1]))
        return cls("") if data == _WITHDRAWN else None


class Orders(TypedDict):
    """What a driver tells the workers of a pool."""

    format: int
    likeness: str
    """Equal for pools whose workers are alike."""
    size: tuple[int, int]
    """A worker's cpu and memory."""
    workers: list[str]
    """The keys of the workers that may be alive. Each is listed before it is submitted."""
    leave: list[str]
    """The workers that are to take nothing more."""
    cancel: dict[str, bool]
    """The attempts to end, and whether at once."""
    is_closed: bool
    """Nothing more will come, and the queue may be gone."""


class Report(TypedDict):
    """What a worker has claimed, started and finished since its last report."""

    format: int
    took: list[str]
    """The names of tickets that it has claimed since the last one."""
    news: list[Start | Outcome]
    life: NotRequired[float]
    """The seconds that the worker had left when it began."""
    is_leaving: NotRequired[bool]
    """Like `life`, it is repeated, as a later driver may read only the last report."""


def mark_idle(outcome: Outcome) -> None:
    """Record in a worker's outcome that it left because the queue had nothing for it."""
    outcome["was_idle"] = True


def was_idle(outcome: Outcome) -> bool:
    """
    >>> was_idle({"was_idle": True}), was_idle({"message": "it was idle"}), was_idle({})
    (True, True, False)
    """
    return outcome.get("was_idle", outcome.get("message") == IDLE)


def claim_name(ticket: str) -> str:
    return f"{CLAIMS}/{ticket}"


def reports_folder(worker: str, number: int) -> str:
    return f"{worker}/{number // REPORTS_PER_FOLDER}"


def seconds_in(text: str) -> float:
    """A time as Slurm prints it, or 0 for none.

    >>> seconds_in("1-02:00:05"), seconds_in("4:59"), seconds_in("UNLIMITED")
    (93605, 299, 0)
    """
    parts = text.replace("-", ":").split(":")[::-1]
    if not all(map(str.isdecimal, parts)):
        return 0
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
