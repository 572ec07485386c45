"""The lowest layer of a remote back end: it submits, polls and cancels a provider's arrays."""

import contextlib
import time
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

from batchyard.backends.base import Request, Submission
from batchyard.backends.logs import Printed
from batchyard.core import units
from batchyard.core.errors import BatchyardError
from batchyard.core.options import Options
from batchyard.core.pool import UNLIMITED, Capacity
from batchyard.runtime.base.errors import CallFailed
from batchyard.runtime.protocol import token_of
from batchyard.runtime.protocol.records import Outcome, Start, Wait

from ..calls import LONGEST_READ_GAP, Callers, grown
from ..layer import Layer
from ..provider import Provider, ProviderStatus, SentArray
from .records import ArrayRecords, Found, StoredArray, Wanted
from .sender import Sender
from .tracker import Element, Tracker

_TELL_OF_WAIT_AFTER = 10.0
_PATIENCE_TO_ABANDON = 10.0
_STRAGGLER = 2.0
"""Seconds that a submission with no answer gets to arrive. One that comes later runs nothing."""

_Answer = tuple[Mapping[str, str], Mapping[str, Mapping[int, ProviderStatus]]]


class ArrayBackend(Layer):
    """Runs each attempt as an element of one of the provider's arrays.

    Submitting, polling, cancelling and reading the workdir each have their own caller, so that a
    provider that hangs does not keep finished work from being collected.
    """

    def __init__(self, provider: Provider, callers: Callers) -> None:
        super().__init__(provider, callers)
        self._longest_gap = units.parse_duration(self.settings.poll_interval)
        self._records = ArrayRecords(provider)
        file_wait = 0.0 if self.context.read_only else units.parse_duration(self.settings.file_wait)
        self._tracker = Tracker(
            provider.title, file_wait, provider.limits.start_lag, provider.element_id
        )
        self._reading = callers.new("the workdir cannot be read")
        self._asking, self._cancelling, sending = (
            callers.new(f"{provider.title} cannot be reached") for _ in range(3)
        )
        self._sender = Sender(provider, self._records, self._tracker, sending, callers.tell)
        self._to_find: dict[str, bool] = {}
        """The inherited keys whose arrays are not yet known, and whether to cancel each."""
        self._elements: dict[str, SentArray] = {}
        """The element of each attempt whose log is being read."""
        self._to_withdraw: set[str] = set()
        self._eager_since = self._news_since = time.monotonic()
        self._must_read = False

    def _most_at_once(self) -> int:
        most: int = min(self.settings.max_queued, self.context.parallel or UNLIMITED)
        return most

    def capacity(self, needs_gpus: bool) -> Capacity:
        ceiling = self.settings.max_memory
        most_memory = units.parse_size(ceiling) if ceiling else UNLIMITED
        return Capacity(jobs=self._most_at_once(), most_memory=most_memory)

    def refusal(self, options: Options, settings: Any) -> str | None:
        for name in settings.OF_THE_TARGET:
            if getattr(settings, name) != getattr(self.settings, name):
                return f'the setting "{name}" holds for all jobs, so one job cannot override it'
        if settings.workers not in (0, self.settings.workers):
            return 'the setting "workers" holds for all jobs; one job can only have 0, to use none'
        return self.provider.refusal(options, settings)

    def requests(self, submissions: Sequence[Submission]) -> list[Request]:
        arrays = self._sender.plan(submissions, self._most_at_once())
        return [request for array in arrays for request in self.provider.requests(array)]

    def submit(self, submissions: Sequence[Submission]) -> None:
        now = time.monotonic()
        self._sender.add(submissions, now)
        self._sender.step(now)

    def cancel(self, keys: Collection[str], force: bool = False) -> None:
        for key in keys:
            if self._sender.gathering.remove(key):
                self._sender.give_back(key, "unstarted")
            elif key in self._to_find:
                self._to_find[key] = True
            elif key in self._tracker.places:
                self._tracker.mark_for_cancellation(key, "cancelled", "it was stopped")
        self._step()

    def withdraw(self, keys: Collection[str]) -> None:
        for key in keys:
            if self._sender.gathering.remove(key):
                self._sender.give_back(key, "unstarted")
            else:
                self._to_withdraw.add(key)
        self._step()

    def _claim_withdrawn(self, now: float) -> None:
        """Claim them through the reading caller, so that no read mistakes our claim for a start."""
        places = self._tracker.places
        self._to_withdraw &= places.keys()
        keys = [key for key in self._to_withdraw if not places[key][0].is_sending]
        if keys and self._reading.is_free(now):
            elements = [(places[key][0].name, places[key][1]) for key in keys]
            self._reading.call(partial(self._records.claim, elements), partial(self._claimed, keys))

    def _claimed(self, keys: list[str], won: list[bool], began: float) -> None:
        self._to_withdraw.difference_update(keys)
        self._must_read |= not all(won)
        for key in compress(keys, won):
            # The element can never run now, so the driver need not wait for the provider to drop it.
            self._sender.give_back(key, "unstarted")
            if key in self._tracker.places:
                self._tracker.mark_for_cancellation(key, "unstarted", "")

    def abandon(self, keys: Collection[str]) -> None:
        tracker, deadline = self._tracker, time.monotonic() + _PATIENCE_TO_ABANDON
        for key in keys:
            self._sender.gathering.remove(key)
        # An array that is being submitted, or is not yet looked up, has no id to cancel it by.
        while True:
            arrays = {tracker.places[key][0].name for key in keys if key in tracker.places}
            is_known = self._to_find.keys().isdisjoint(keys) and not tracker.is_sending(arrays)
            if is_known or time.monotonic() > deadline:
                break
            with contextlib.suppress(BatchyardError):
                self._find_inherited(time.monotonic())
                self.context.loop.turn(0.05)
        if unanswered := [name for name in arrays if tracker.arrays[name].id is None]:
            with contextlib.suppress(BatchyardError, OSError):
                for name, id in self.provider.find(unanswered).items():
                    tracker.identify(name, id, time.monotonic())
        if unended := [array for array in tracker.to_poll() if array.name in arrays]:
            with contextlib.suppress(CallFailed):
                self.provider.cancel(unended)

    def find(self, keys: Collection[str]) -> None:
        self._to_find.update(dict.fromkeys(keys, False))
        self._step()

    def poll(self) -> list[Start | Wait | Outcome]:
        self._step()
        reports, self._tracker.reports = self._tracker.reports, []
        return reports

    def _find_inherited(self, now: float) -> None:
        if self._to_find and self._reading.is_free(now):
            keys = list(self._to_find)
            tokens = {token_of(key) for key in keys}
            self._reading.call(
                lambda: list(self._records.stored(tokens)), partial(self._inherit, keys)
            )

    def _step(self) -> None:
        now, tracker = time.monotonic(), self._tracker
        self._find_inherited(now)
        if self.context.read_only:
            self._poll_once(now)
            return
        self._sender.step(now)
        if tracker.settled and self._cancelling.is_free(now):
            ids = tracker.settled.copy()
            done = partial(self._released, ids)
            self._cancelling.call(partial(self.provider.release, ids), done)
        if not tracker.arrays:
            return
        if self._to_withdraw:
            self._claim_withdrawn(now)
        if tracker.may_have_cancellations and self._cancelling.is_free(now):
            if to_cancel := tracker.take_cancellations(now):
                self._cancelling.call(partial(self.provider.cancel, to_cancel), self._cancelled)
        if tracker.should_poll_soon:
            tracker.should_poll_soon, self._eager_since = False, now
        least = self.provider.limits.poll_gap
        if self._asking.is_free(now, grown(now - self._eager_since, least, self._longest_gap)):
            self._ask(now)
        quiet = now - max(self._news_since, self._sender.sent)
        gap = grown(quiet / 2, self.provider.workdir.gap, LONGEST_READ_GAP)
        # On a slow file system, reads take at most a quarter of the time.
        if self._reading.is_free(now, 0 if self._must_read else max(gap, 3 * self._reading.took)):
            self._read()

    def _poll_once(self, now: float) -> None:
        """For `status`: ask the provider once, then read the workdir once."""
        if self._tracker.arrays and not (self._reading.is_busy or self._asking.is_busy):
            if not self._asking.calls:
                self._must_read = True
                self._ask(now)
            if self._must_read and not self._asking.is_busy:
                self._read()

    def _inherit(self, keys: list[str], stored: list[StoredArray], began: float) -> None:
        sought = {key: self._to_find.pop(key) for key in keys}
        for array in stored:
            elements = {
                index: Element(key, is_ours=False)
                for index, key in enumerate(array.keys)
                if key in sought
            }
            if elements:
                self._tracker.inherit(array, elements, began)
        for key, must_cancel in sought.items():
            if key not in self._tracker.places:
                self._sender.give_back(key, "unstarted")
            elif must_cancel:
                self._tracker.mark_for_cancellation(key, "cancelled", "it was stopped")
        self._must_read = True

    def _released(self, ids: set[str], nothing: None, began: float) -> None:
        self._tracker.settled -= ids

    def _cancelled(self, nothing: None, began: float) -> None:
        self._tracker.should_poll_soon = self._must_read = True

    def _ask(self, now: float) -> None:
        tracker = self._tracker
        known = tracker.to_poll()
        unsure = [a for a in tracker.arrays.values() if a.id is None and not a.is_sending]
        deadline = now - _STRAGGLER - self.provider.limits.lag
        overdue = {
            array.name: {index: element.key for index, element in array.elements.items()}
            for array in unsure
            if array.since <= deadline and not self.context.read_only
        }

        def work() -> _Answer:
            ids = self.provider.find([array.name for array in unsure]) if unsure else {}
            for name, id in {} if self.context.read_only else ids.items():
                self._records.write_id(name, id)
            for name in overdue.keys() - ids.keys():
                self._records.withdraw(name, overdue[name])
            statuses = self.provider.poll(known) if known else {}
            return dict.fromkeys(overdue, "") | dict(ids), statuses

        if known or unsure:
            self._asking.call(work, partial(self._answered, known))

    def _answered(self, asked: list[SentArray], answer: _Answer, began: float) -> None:
        (ids, statuses), tracker, now = answer, self._tracker, time.monotonic()
        for name, id in ids.items():
            tracker.identify(name, id, now)
            self._must_read = True
        lag = self.provider.limits.lag
        for sent in asked:
            self._must_read |= tracker.polled(sent, statuses.get(sent.name, {}), lag, began, now)
        for reason, count in tracker.waiting(now - _TELL_OF_WAIT_AFTER).items():
            if reason:
                jobs = units.counted(count, "job")
                self.callers.tell(f"{self.provider.title} has {jobs} waiting: {reason}", reason)

    def _read(self) -> None:
        self._must_read = False
        if wanted := self._tracker.to_read():
            self._reading.call(lambda: self._records.read(wanted), self._found)

    def _found(self, news: list[tuple[Wanted, Found]], began: float) -> None:
        now, before = time.monotonic(), len(self._tracker.reports)
        self._tracker.found(news, began, now)
        if len(self._tracker.reports) > before:
            self._news_since = now

    def close(self, open_keys: Collection[str] | None) -> None:
        if not self.context.durable:
            self.abandon(list(self._tracker.places))
        # The next run removes what is left.
        with contextlib.suppress(OSError, BatchyardError):
            self.provider.release(self._tracker.settled)
            if open_keys is not None:
                self._records.sweep({token_of(key) for key in open_keys}, self.provider.sweep)

    def read_log(self, key: str, position: Any) -> Printed:
        if position is None and key not in self._elements:
            for array in self._records.stored([token_of(key)]):
                if array.id and key in array.keys:
                    size, indexes = len(array.keys), [array.keys.index(key)]
                    self._elements[key] = SentArray(array.name, array.id, size, indexes, size == 1)
                    break
        if key not in self._elements:
            # A worker has it, or it is not submitted yet. Its first output settles where to read.
            printed = super().read_log(key, position)
            return printed if printed.pieces else Printed([], position)
        try:
            found = self.provider.read_log(self._elements[key], position)
        except CallFailed as error:
            raise OSError(f"{self.provider.title} cannot be reached ({error})") from None
        return found or super().read_log(key, position)
