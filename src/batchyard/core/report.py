"""What became of each job in a run, and the running totals by group."""

from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from msgspec import Struct, msgpack

from .states import State

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Result

_MOST_GROUPS = 12
_WAITING = State.WAITING
_UNSEEN, _PRESENT, _DELETED = range(3)
OTHER_GROUPS = "(others)"
NEW = "it has not succeeded before"
UNPUBLISHED = "the next run publishes its outputs"
"""The `why` of a job that succeeded with no driver."""


class Via(StrEnum):
    """How a job that would have had to run came to be reused."""

    ACCEPTED = "accepted"
    ASSUMED = "assumed"
    """It makes only Temps, for jobs that were accepted."""
    RENAMED = "renamed"
    EARLIER = "earlier"
    """It went back to arguments or code that it had before."""
    RESTORED = "restored"


class Failure(Struct, gc=False):
    """Why a job failed. `reason` is one of `REASONS`."""

    reason: str
    message: str
    stderr: str = ""
    exception: str = ""
    """A Python job's exception, pickled and in base64."""
    traceback: str = ""
    fingerprint: str = ""
    """The failed job's fingerprint, by which a later `run()` tells whether it has changed."""

    def __post_init__(self) -> None:
        # It may name a file whose name is not UTF-8, which neither SQLite nor JSON can hold.
        self.message = self.message.encode(errors="backslashreplace").decode()


class Report(Struct, gc=False):
    """What has become of one job in a run, as users see it."""

    name: str
    state: State = State.WAITING
    attempts: int = 0
    why: str = ""
    """Why it ran, would run or was skipped. If it was reused: which packages have changed."""
    exit_code: int | None = None
    key: str = ""
    """The key of its last attempt."""
    failure: Failure | None = None
    tolerated: bool = False
    _result: bytes = b""
    """Encoded, which takes a third of the memory."""
    seconds: float | None = None
    """How long the attempt behind its success ran."""
    logged: bool = False
    waits: str = ""
    """While it is queued, the reason that its target gives."""
    provider_id: str = ""
    """The id of its last attempt at Slurm or a cloud."""
    origin: int = 0
    """Once it is done: the journal's id for what made its result."""
    via: str = ""
    """If it was reused by other than its own last record: a `Via`."""
    is_accepted: bool = False
    """Whether its outputs were accepted, in this run or before, and not made by an attempt."""
    may_be_reused: bool = False
    """In a dry run: whether it runs only if what it reads turns out different."""

    @property
    def result(self) -> "Result | None":
        return msgpack.decode(self._result) if self._result else None

    @result.setter
    def result(self, result: "Result | None") -> None:
        self._result = msgpack.encode(result) if result else b""

    @property
    def message(self) -> str | None:
        if self.state is State.QUEUED and self.waits:
            return self.waits
        return self.failure.message if self.failure else None

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "state": self.state,
            "reason": self.failure.reason if self.failure else None,
            "exit_code": self.exit_code,
            "attempts": self.attempts,
            "why": self.why or None,
            "message": self.message,
            "provider_id": self.provider_id or None,
        }


class ForeseenReports(MutableMapping[int, Report]):
    """The reports of a dry run, by job. A new job has none of its own: it reads as one that waits."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._own: dict[int, Report] = {}
        self._order: list[int] = []
        self._standing = bytearray()
        """By job: `_UNSEEN`, `_PRESENT` or `_DELETED`."""

    def add_new(self, jobs: Sequence[int]) -> None:
        standing = self._standing
        standing += bytes(max(max(jobs, default=0) + 1 - len(standing), 0))
        for job in jobs:
            if standing[job] == _UNSEEN:
                self._order.append(job)
            standing[job] = _PRESENT

    def copy(self) -> "ForeseenReports":
        other = ForeseenReports(self._names)
        other._own, other._order = self._own.copy(), self._order.copy()
        other._standing = self._standing.copy()
        return other

    def own(self) -> Iterable[Report]:
        """Those of the jobs that are not simply new."""
        return self._own.values()

    def __getitem__(self, job: int) -> Report:
        if job >= len(self._standing) or self._standing[job] != _PRESENT:
            raise KeyError(job)
        return self._own.get(job) or Report(self._names[job], _WAITING, 0, NEW)

    def __setitem__(self, job: int, report: Report) -> None:
        self.add_new([job])
        self._own[job] = report

    def __delitem__(self, job: int) -> None:
        if job not in self:
            raise KeyError(job)
        self._own.pop(job, None)
        self._standing[job] = _DELETED

    def __iter__(self) -> Iterator[int]:
        return (job for job in self._order if self._standing[job] == _PRESENT)

    def __len__(self) -> int:
        return self._standing.count(_PRESENT)

    def __bool__(self) -> bool:
        return _PRESENT in self._standing


Reports = dict[int, Report] | ForeseenReports


class Group(Struct):
    """The totals of one group of jobs."""

    counts: dict[State, int] = {}
    seconds: float = 0.0
    timed: int = 0
    """How many attempts, of this run or an earlier one, `seconds` adds up."""

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def count(self, *states: State) -> int:
        return sum(self.counts.get(state, 0) for state in states)


UNSETTLED = (State.WAITING, State.QUEUED, State.RUNNING)


class Tally(Struct):
    """Counts by group and state. It stays small however many jobs there are."""

    groups: dict[str, Group] = {}
    transfers: str = ""
    """The progress of the running transfers, as a phrase."""
    reading: list[int] = []
    """The journal's ids of the first jobs that wait for their files to be read."""
    building: list[int] = []
    """And of the first that wait for their software."""

    def group(self, name: str) -> Group:
        if name not in self.groups and len(self.groups) >= _MOST_GROUPS:
            name = OTHER_GROUPS
        return self.groups.get(name) or self.groups.setdefault(name, Group())

    def move(self, group: str, old: State | None, new: State | None) -> None:
        counts = (self.groups.get(group) or self.group(group)).counts
        if old:
            counts[old] -= 1
        if new:
            counts[new] = counts.get(new, 0) + 1

    def time(self, group: str, seconds: float) -> None:
        totals = self.groups.get(group) or self.group(group)
        totals.seconds += seconds
        totals.timed += 1

    def count(self, *states: State) -> int:
        return sum(group.count(*states) for group in self.groups.values())

    def seconds_left(self) -> float | None:
        """A guess, from each group's mean time and the number of jobs that run now."""
        timed = sum(group.timed for group in self.groups.values())
        if not timed:
            return None
        usual = sum(group.seconds for group in self.groups.values()) / timed
        work = sum(
            (group.count(*UNSETTLED) - group.count(State.RUNNING) / 2)
            * (group.seconds / group.timed if group.timed else usual)
            for group in self.groups.values()
        )
        return work / max(self.count(State.RUNNING), 1)
