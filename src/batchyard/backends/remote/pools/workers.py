"""What the driver knows of one pool's workers: who is alive, and why the others ended. No I/O."""

from msgspec import Struct

from batchyard.runtime.protocol.pools import Report
from batchyard.runtime.protocol.records import Outcome, Status

NEVER = float("inf")
_MOST_FALSE_STARTS = 3


class WorkerState(Struct):
    """What the driver knows of one worker."""

    key: str
    round: int = 0
    """How many false starts in a row came before it."""
    next: int = 0
    """The number of its first report that is unread."""
    old: float = -1
    """The number of its last report that an earlier driver may have acted on."""
    heard: float = NEVER
    """When it last showed life. Like all times here, it is on the driver's clock."""
    waits: str = ""
    """Why it has not started, in its provider's words."""
    provider_id: str = ""
    has_worked: bool = False
    is_leaving: bool = False
    ended: float = NEVER
    """When it was found gone, or lost its lease."""
    is_gone: bool = False
    """Whether its provider is done with it."""


class WorkerSet:
    """The workers of one pool. It counts false starts: workers that failed before any work."""

    def __init__(self) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.life = NEVER
        """A worker's time limit in seconds, as the latest report gave it."""
        self._ends: dict[str, tuple[Status, str]] = {}
        self._false_starts = 0
        self._has_worked = False
        self._last_failure: Outcome | None = None

    @property
    def alive(self) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if worker.ended == NEVER]

    @property
    def staying(self) -> list[WorkerState]:
        return [worker for worker in self.alive if not worker.is_leaving]

    @property
    def may_grow(self) -> bool:
        return self._false_starts < _MOST_FALSE_STARTS

    @property
    def failure(self) -> Outcome | None:
        """How the last worker ended, if there are none and more would fare no better."""
        return None if self.may_grow or self.workers else self._last_failure

    @property
    def waits(self) -> str:
        """Why no worker has started, in the provider's words."""
        alive = self.alive
        if any(worker.heard != NEVER for worker in alive):
            return ""
        return next((worker.waits for worker in alive if worker.waits), "")

    def add(self, key: str) -> WorkerState:
        return self.workers.setdefault(key, WorkerState(key, self._false_starts))

    def reported(self, worker: WorkerState, report: Report, now: float) -> None:
        worker.heard = now
        worker.is_leaving |= "is_leaving" in report
        self.life = report.get("life", self.life)
        if report["took"]:
            self.worked(worker)

    def worked(self, worker: WorkerState) -> None:
        if not worker.has_worked:
            worker.has_worked = self._has_worked = True
            self._false_starts = 0

    def end(self, worker: WorkerState, status: Status, message: str, now: float) -> None:
        """Mark a worker as ended. Only its first cause is kept."""
        self._ends.setdefault(worker.key, (status, message))
        worker.ended = now

    def gone(self, worker: WorkerState, outcome: Outcome, now: float) -> None:
        status, worker.is_gone = outcome["status"], True
        self.end(worker, status, outcome.get("message", ""), now)
        if status == "cancelled":
            # A worker that we cancelled for silence counts as lost, so that it is a false start.
            status, message = self._ends[worker.key]
            outcome = outcome | {"status": status, "message": message}
        if status == "ok" and worker.has_worked:
            self._false_starts = 0
        elif status not in ("ok", "cancelled", "unstarted", "preempted") and not worker.has_worked:
            # A bad setting fails every time. Where others have worked, it is more likely the node.
            is_hopeless = status == "setup" and not self._has_worked
            starts = _MOST_FALSE_STARTS if is_hopeless else worker.round + 1
            self._false_starts, self._last_failure = max(self._false_starts, starts), outcome

    def end_of(self, key: str) -> tuple[Status, str]:
        return self._ends.get(key, ("lost", ""))
