"""Decides what became of each submitted attempt, from its records and the provider's word.

The attempt's own outcome decides; the provider only explains a missing one. It does no I/O.
"""

import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping

from msgspec import Struct

from batchyard.runtime import protocol
from batchyard.runtime.protocol.records import Outcome, Start, Status, Wait

from ..provider import ProviderStatus, SentArray
from .records import Found, StoredArray, Wanted

_CANCEL_AGAIN_AFTER = 10.0
_NEVER = float("inf")


def _is_provisional(record: Outcome) -> bool:
    """A node that is told to stop cannot know why. It says "lost", and the provider says more."""
    return record["status"] == "lost" or "provisional" in record


class Element(Struct, gc=False):
    """What the driver knows of one submitted attempt."""

    key: str
    is_ours: bool
    """Whether this driver submitted it, or has seen it alive."""
    started: float = _NEVER
    """When we learnt that it was claimed. Like all times here, it is on the driver's clock."""
    record: Outcome | None = None
    recorded: float = _NEVER
    last_status: ProviderStatus | None = None
    status_since: float = _NEVER
    """When the provider first gave `last_status`."""
    cancel_cause: tuple[Status, str] | None = None
    """Set when it is to be cancelled: what to report once it is gone."""
    cancelled: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.last_status is not None and self.last_status.phase == "ended"


class TrackedArray(Struct):
    """An array with elements that are not settled."""

    name: str
    size: int
    elements: dict[int, Element]
    since: float
    shape: Hashable = None
    """None for an inherited one."""
    id: str | None = None
    """None while it is not known whether it arrived. Empty if the provider does not know it."""
    is_sending: bool = False
    is_inherited: bool = False
    """True until an inherited array is first read: its outputs may be published already."""
    is_confirmed: bool = True
    """Whether its id is known to be still its own. A provider may hand out ids again."""

    def sent(self, indexes: list[int]) -> SentArray:
        assert self.id
        # An inherited array may hold attempts of jobs that are not in this run.
        whole = self.size if self.shape is None else len(self.elements)
        whole -= sum(element.has_ended for element in self.elements.values())
        return SentArray(self.name, self.id, self.size, indexes, len(indexes) == whole)


class Tracker:
    """The unsettled arrays of one back end, and the reports that the driver has yet to get."""

    def __init__(self, title: str, file_wait: float, start_lag: float, element_id: str) -> None:
        self.arrays: dict[str, TrackedArray] = {}
        self.reports: list[Start | Wait | Outcome] = []
        self.places: dict[str, tuple[TrackedArray, int]] = {}
        self.queued: Counter[Hashable] = Counter()
        """For each shape, how many of its elements have not started."""
        self.settled: set[str] = set()
        """The ids of this driver's arrays that the provider may now forget."""
        self.should_poll_soon = False
        """Set when there is a new reason to ask the provider soon."""
        self.may_have_cancellations = False
        self._title, self._element_id = title, element_id
        self._file_wait = file_wait
        self._start_lag = start_lag

    def add(self, array: TrackedArray) -> None:
        self.arrays[array.name] = array
        self.queued[array.shape] += len(array.elements)
        for index, element in array.elements.items():
            self.places[element.key] = (array, index)

    def inherit(self, stored: StoredArray, elements: dict[int, Element], now: float) -> None:
        # An earlier `find` may have taken over other elements of the same array.
        array = self.arrays.get(stored.name) or TrackedArray(stored.name, len(stored.keys), {}, now)
        array.elements |= elements
        array.id = array.id or stored.id or None
        array.is_inherited, array.is_confirmed, self.should_poll_soon = True, False, True
        self.add(array)

    def drop(self, array: TrackedArray) -> None:
        for element in array.elements.values():
            del self.places[element.key]
        del self.arrays[array.name]
        self._count()

    def _count(self) -> None:
        self.queued.clear()
        for array in self.arrays.values():
            self.queued[array.shape] += sum(e.started == _NEVER for e in array.elements.values())

    def mark_for_cancellation(self, key: str, status: Status, message: str) -> None:
        array, index = self.places[key]
        element = array.elements[index]
        element.cancel_cause = element.cancel_cause or (status, message)
        self.may_have_cancellations = True

    def take_cancellations(self, now: float) -> list[SentArray]:
        """What is to be cancelled now."""
        self.may_have_cancellations, to_cancel = False, []
        for array in self.arrays.values():
            if array.id and array.is_confirmed:
                indexes = [
                    index
                    for index, e in array.elements.items()
                    if e.cancel_cause and e.cancelled is None and not e.has_ended
                ]
                for index in indexes:
                    array.elements[index].cancelled = now
                to_cancel += [array.sent(indexes)] if indexes else []
        return to_cancel

    def is_sending(self, names: Iterable[str]) -> bool:
        return any(self.arrays[name].is_sending for name in names if name in self.arrays)

    def to_poll(self) -> list[SentArray]:
        unended = (
            (array, [index for index, e in array.elements.items() if not e.has_ended])
            for array in self.arrays.values()
        )
        return [array.sent(indexes) for array, indexes in unended if array.id and indexes]

    def to_read(self) -> list[Wanted]:
        return [
            Wanted(
                a.name, list(a.elements), {i: e.key for i, e in a.elements.items() if e.has_ended}
            )
            for a in self.arrays.values()
            if not a.is_sending
        ]

    def waiting(self, since: float) -> Counter[str]:
        """The reasons that have been holding attempts up at least since then."""
        return Counter(
            e.last_status.message
            for array in self.arrays.values()
            for e in array.elements.values()
            if e.last_status
            and e.last_status.phase == "queued"
            and e.status_since <= since < e.started
        )

    def _open(self, name: str, indexes: Iterable[int]) -> Iterator[tuple[int, Element]]:
        elements = self.arrays[name].elements if name in self.arrays else {}
        return ((index, elements[index]) for index in indexes if index in elements)

    def identify(self, name: str, id: str, now: float) -> None:
        """Record the id of an array that was looked up by name: empty if it never arrived."""
        if array := self.arrays.get(name):
            array.id, array.is_confirmed, self.may_have_cancellations = id, True, True
            for element in () if id else array.elements.values():
                element.last_status, element.status_since = ProviderStatus("ended"), now

    def polled(
        self,
        asked: SentArray,
        statuses: Mapping[int, ProviderStatus],
        lag: float,
        began: float,
        now: float,
    ) -> bool:
        """Record the answer to a poll that began at `began`. Returns whether an element ended."""
        any_ended = False
        for index, element in self._open(asked.name, asked.indexes):
            array = self.arrays[asked.name]
            array.is_confirmed = True
            if index not in statuses and began < array.since + lag:
                continue
            seen = statuses.get(index) or ProviderStatus("ended")
            if seen.phase == "queued":
                self._polled_queued(element, seen, lag, began)
            if seen != element.last_status:
                element.last_status, element.status_since = seen, now
            any_ended |= element.has_ended
            if seen.phase in ("queued", "running"):
                element.is_ours = True
                if (
                    element.cancelled is not None
                    and began > element.cancelled + _CANCEL_AGAIN_AFTER
                ):
                    element.cancelled = None
            self.may_have_cancellations |= bool(element.cancel_cause and element.cancelled is None)
        return any_ended

    def _polled_queued(
        self, element: Element, seen: ProviderStatus, lag: float, began: float
    ) -> None:
        if element.started + lag + self._start_lag < began:
            # It has been claimed already, so it would wait in the queue only to do nothing.
            status: Status = "preempted" if element.record else "lost"
            self.mark_for_cancellation(
                element.key, status, f"{self._title} stopped it and requeued it"
            )
        elif element.started != _NEVER:
            return
        elif seen.status:
            self.mark_for_cancellation(element.key, seen.status, seen.message)
        elif seen != element.last_status:
            if seen.message or element.last_status:
                self._report(Wait(key=element.key, reason=seen.message))
            self.should_poll_soon |= seen.patience is not None
        elif seen.patience is not None and began >= element.status_since + seen.patience:
            cancel_cause = "it can never start" if seen.patience else "it did not start in time"
            self.mark_for_cancellation(element.key, "setup", f"{cancel_cause}: {seen.message}")

    def found(self, news: Iterable[tuple[Wanted, Found]], began: float, now: float) -> None:
        """Record what a read of the workdir found. The read began at `began`."""
        for wanted, found in news:
            for _, element in self._open(wanted.name, found.started):
                self._note_start(element, now)
            for index, element in self._open(wanted.name, wanted.indexes):
                array = self.arrays[wanted.name]
                if record := found.outcomes.get(index):
                    if element.record is None and _is_provisional(record):
                        self._note_start(element, now)
                        self.should_poll_soon = True
                    element.record, element.recorded = record, min(element.recorded, now)
                is_hidden = index in found.hidden and not array.is_inherited
                if outcome := self._conclude(element, is_hidden, began):
                    if log := found.logs.get(index):
                        outcome["stderr"] = log
                    self.settle(element.key, outcome)
            if wanted.name in self.arrays:
                self.arrays[wanted.name].is_inherited = False
        self._count()

    def _note_start(self, element: Element, now: float) -> None:
        if element.started == _NEVER:
            element.started = now
            self._report(Start(key=element.key, started=time.time()))

    def _report(self, news: Start | Wait | Outcome) -> None:
        array, index = self.places[news["key"]]
        if array.id:
            element = self._element_id.format(id=array.id, index=index)
            news["provider_id"] = element if array.size > 1 else array.id
        self.reports.append(news)

    def settle(self, key: str, outcome: Outcome) -> None:
        self._report(outcome)
        array, index = self.places.pop(key)
        del array.elements[index]
        if not array.elements:
            del self.arrays[array.name]
            if array.id and array.shape is not None:
                self.settled.add(array.id)

    def _conclude(self, element: Element, is_hidden: bool, began: float) -> Outcome | None:
        record, seen = element.record, element.last_status
        if record and not _is_provisional(record):
            return None if is_hidden and began < element.recorded + self._file_wait else record
        if not (seen and element.has_ended and element.status_since <= began):
            return None
        status: Status
        if element.cancel_cause:
            status, message = element.cancel_cause
        elif seen.status:
            status, message = seen.status, seen.message
            if status == "killed" and not element.is_ours:
                status = "cancelled"  # It was cancelled before this run began, so it runs again.
        elif record:
            return record
        elif seen.unclaimed and element.started == _NEVER:
            status, message = "setup" if seen.is_lasting else "lost", seen.unclaimed
        elif began >= element.status_since + self._file_wait:
            cause = seen.message or f"{self._title} no longer knows it"
            status, message = "lost", f"{cause}, and it left no outcome"
        else:
            return None
        outcome = protocol.outcome(element.key, status)
        outcome.update(record or outcome)
        outcome["status"], outcome["message"] = status, message
        if status == "setup" and seen.lacks_program and element.started == _NEVER:
            outcome["lacks_program"] = True
        if status == "memory" and seen.memory:
            outcome["peak_memory"] = seen.memory
        return outcome
