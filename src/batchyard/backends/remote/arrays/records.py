"""The driver's side of an array's folder, whose layout `runtime.protocol.arrays` describes. Calls block."""

from collections.abc import Callable, Collection, Iterator, Sequence

from msgspec import Struct, json

from batchyard.runtime import protocol
from batchyard.runtime.protocol import arrays
from batchyard.runtime.protocol.arrays import folder_of
from batchyard.runtime.protocol.pools import POOLS
from batchyard.runtime.protocol.records import Attempt, Outcome

from ..records import Records

_LOG_TAIL = 4096


class StoredArray(Struct):
    """An array that an earlier driver wrote out."""

    name: str
    keys: list[str]
    id: str
    """Empty if that driver never heard the provider's answer."""


class Wanted(Struct):
    """What to look for in one array."""

    name: str
    indexes: list[int]
    silent: dict[int, str]
    """The keys of the elements that have ended. Their logs are read if they have no outcome."""


class Found(Struct):
    """What one read of an array's folder showed, by index."""

    started: list[int] = []
    outcomes: dict[int, Outcome] = {}
    hidden: set[int] = set()
    """The elements with an outcome whose files cannot be seen yet."""
    logs: dict[int, str] = {}


class ArrayRecords(Records):
    """Writes the attempts of arrays, and reads the claims and outcomes of their elements."""

    def write(self, name: str, attempts: Sequence[Attempt]) -> None:
        folder, encode = folder_of(name), json.Encoder().encode_lines

        def write(first: int) -> None:
            lines = encode(attempts[first : first + arrays.PER_FILE])
            self._workdir.write(f"{folder}/{arrays.attempts_name(first)}", lines)

        self._workdir.each(write, range(0, len(attempts), arrays.PER_FILE))
        keys = [attempt["key"] for attempt in attempts]
        self._workdir.write(f"{folder}/{arrays.KEYS}", json.encode(protocol.versioned(keys=keys)))

    def write_id(self, name: str, id: str) -> None:
        self._workdir.write(f"{folder_of(name)}/{arrays.ID}", id.encode())

    def discard(self, name: str) -> None:
        self._workdir.discard(folder_of(name))

    def sweep(self, keep: Collection[str], first: Callable[[Collection[str]], None]) -> None:
        """Remove the arrays of all runs but those with these tokens. `first` gets the others."""
        if tokens := set(self._workdir.names("")).difference(keep, [POOLS]):
            first(tokens)
        for token in tokens:
            self._workdir.discard(token)

    def stored(self, tokens: Collection[str]) -> Iterator[StoredArray]:
        for token in tokens:
            for name in self._workdir.names(token):
                if record := self._parse(f"{token}/{name}/{arrays.KEYS}"):
                    id = self._workdir.read(f"{token}/{name}/{arrays.ID}") or b""
                    yield StoredArray(name, record["keys"], id.decode())

    def withdraw(self, name: str, keys: dict[int, str]) -> None:
        """Claim the elements that nobody has, so that they do nothing if they turn up after all."""
        folder = folder_of(name)

        def withdraw(index: int) -> None:
            if self._workdir.claim(f"{folder}/{arrays.claim_name(index)}"):
                outcome = protocol.outcome(keys[index], "unstarted")
                self._workdir.write(f"{folder}/{arrays.outcome_name(index)}", json.encode(outcome))

        self._workdir.each(withdraw, keys)

    def claim(self, places: Sequence[tuple[str, int]]) -> list[bool]:
        """For each array's name and index: whether we got the element before a machine did."""
        names = [f"{folder_of(name)}/{arrays.claim_name(index)}" for name, index in places]
        return self._workdir.each(self._workdir.claim, names)

    def mark_cancelled(self, name: str, indexes: Collection[int]) -> None:
        marker = f"{folder_of(name)}/{arrays.CANCELLED}"
        before = json.decode(self._workdir.read(marker) or b"[]", type=set[int])
        self._workdir.write(marker, json.encode(sorted(before.union(indexes))))
        if record := self._parse(f"{folder_of(name)}/{arrays.KEYS}"):
            self.withdraw(name, {index: record["keys"][index] for index in indexes})

    def read(self, all_wanted: Sequence[Wanted]) -> list[tuple[Wanted, Found]]:
        """In a bucket, one page of a listing serves many arrays."""
        news = self._workdir.names_in([f"{folder_of(w.name)}/{arrays.NEWS}" for w in all_wanted])
        return [(w, self._read(w, names)) for w, names in zip(all_wanted, news, strict=True)]

    def _read(self, wanted: Wanted, news: list[str]) -> Found:
        workdir, folder, found = self._workdir, folder_of(wanted.name), Found()
        there = {f"{arrays.NEWS}/{name}" for name in news}
        indexes = wanted.indexes if there else []

        def collect(index: int) -> None:
            if outcome := self._parse(f"{folder}/{arrays.outcome_name(index)}"):
                self._shipper.receive(outcome)
                found.outcomes[index] = outcome
                if not self._shipper.has_arrived(outcome):
                    found.hidden.add(index)

        def salvage(index: int) -> None:
            if arrays.log_name(index) in logs:
                log = workdir.read(f"{folder}/{arrays.log_name(index)}") or b""
                found.logs[index] = log[-_LOG_TAIL:].decode(errors="replace")
            if arrays.claim_name(index) in there:
                self._shipper.receive(protocol.outcome(wanted.silent[index], "lost"))

        workdir.each(collect, [index for index in indexes if arrays.outcome_name(index) in there])
        found.started += [
            index
            for index in indexes
            if index not in found.outcomes and arrays.claim_name(index) in there
        ]
        if silent := wanted.silent.keys() - found.outcomes.keys():
            # One listing, as thousands that were cancelled in the queue have no log to ask for.
            logs = set(workdir.names(folder))
            workdir.each(salvage, silent)
        return found
