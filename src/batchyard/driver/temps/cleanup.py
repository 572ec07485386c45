"""For `keep_temps=False`: removes a `Temp` as soon as all jobs that read it are done."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial

from batchyard.core.errors import explained
from batchyard.core.nodes import Phase
from batchyard.core.spec import files_of
from batchyard.core.states import DONE
from batchyard.runtime.base.loop import Loop
from batchyard.runtime.protocol import is_url
from batchyard.storage.temps import Stock, bucket_stock, link_targets, local_stock

from ..inherited import finished_work
from ..observer import Observer
from ..plan.plan import Plan
from ..state import RunState
from .removed import RemovedTemps

Made = tuple[str, str]
"""An output's location, and the key of the attempt that made it."""
Taken = tuple[Stock, dict[str, str]] | None


class TempCleanup:
    """Tracks the readers of each `Temp`, and removes it at most once, so remaking cannot loop."""

    def __init__(
        self, state: RunState, plan: Plan, removed: RemovedTemps, loop: Loop, observer: Observer
    ) -> None:
        self._state, self._removed, self._loop, self._observer = state, removed, loop, observer
        self._journal, self._layout, self._machine = state.journal, state.layout, state.machine
        self._specs, self._reports = state.specs, state.reports
        self._graph, self._contents, self._left = plan.graph, plan.contents, plan.left
        self._makers: dict[str, int] = {}
        """The maker of each Temp that is still to be removed."""
        self._readers: dict[str, list[int]] = {}
        self._done_readers: Counter[str] = Counter()
        """By Temp: how many of its first readers were seen done."""
        self._indexed = 0
        self._placeholders: set[int] = set()
        """Unexpanded placeholders. Nothing is removed until they expand, as they may add readers."""
        self._due: dict[int, set[str]] = {}
        """By maker, Temps whose readers were all done."""
        self._busy: set[int] = set()
        # A job that gathers a thousand Temps has its outputs searched once.
        self._links = lru_cache(maxsize=1000)(lambda made: set(link_targets([made[0]])))

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def add(self, jobs: Sequence[int]) -> None:
        """Index the graph's new Temps and readers, also readers that `only` leaves out."""
        self._placeholders.update(job for job in jobs if self._specs[job].expand)
        new = range(self._indexed, len(self._specs))
        self._indexed = new.stop
        for job in new:
            if not (spec := self._specs[job]).options.keep_temps:
                folder = self._layout.temp(spec.name) + "/"
                paths = (path for _, _, path in files_of(spec.outputs))
                self._makers |= {path: job for path in paths if path.startswith(folder)}
        for job in new:
            for temp in self._read_by(job):
                self._readers.setdefault(temp, []).append(job)

    def _read_by(self, job: int) -> set[str]:
        temps = set()
        for _, _, path in files_of(self._specs[job].inputs):
            while "/temp/" in path and path not in self._makers:
                path = path.rpartition("/")[0]
            if path in self._makers:
                temps.add(path)
        return temps

    def _is_done(self, job: int) -> bool:
        node = self._machine.nodes.get(job)
        return node is not None and node.phase is Phase.SETTLED and node.state in DONE

    def settled(self, job: int) -> None:
        makers = set()
        for temp in self._read_by(job):
            readers, done = self._readers[temp], self._done_readers
            while done[temp] < len(readers) and self._is_done(readers[done[temp]]):
                done[temp] += 1
            if done[temp] == len(readers):
                self._due.setdefault(self._makers[temp], set()).add(temp)
                makers.add(self._makers[temp])
        if job in self._placeholders:
            self._placeholders.remove(job)
            makers.update(self._due)
        for maker in makers:
            self._begin(maker)

    def _are_spent(self, maker: int, temps: Sequence[str]) -> bool:
        readers = (reader for temp in temps for reader in self._readers[temp])
        return self._is_done(maker) and all(map(self._is_done, readers))

    @cached_property
    def _has_unknown_readers(self) -> bool:
        """Whether an earlier driver left jobs running that are not in this run."""
        left = list(self._left.values())
        return len(finished_work(self._journal, left)) < len(left)

    def _begin(self, maker: int) -> None:
        if self._placeholders or maker in self._busy or self._machine.cancelled:
            return
        temps = [
            temp
            for temp in self._due.pop(maker, ())
            if temp in self._makers
            and maker not in self._removed.irreplaceable
            and not self._removed.makers_for(maker, [temp])
            and self._are_spent(maker, [temp])
        ]
        if temps and not self._has_unknown_readers:
            self._busy.add(maker)
            work = partial(self._take_stock, maker, temps, self._outputs_below(temps))
            self._loop.offload(work, partial(self._remove, maker, temps, self._reports[maker].key))

    def _outputs_below(self, temps: Sequence[str]) -> list[Made]:
        """The local outputs that may be links to `temps`, also by way of a removed one."""
        stack = [reader for temp in temps for reader in self._readers[temp]]
        seen = set(stack)
        found: list[Made] = []
        while stack:
            job = stack.pop()
            paths = [path for _, _, path in files_of(self._specs[job].outputs)]
            key = self._reports[job].key if job in self._reports else ""
            found += ((self._layout.absolute(path), key) for path in paths)
            if self._removed.makers_for(job, paths):
                stack += (more := set(self._graph.children(job)) - seen)
                seen |= more
        return [made for made in found if not is_url(made[0])]

    def _take_stock(self, maker: int, temps: Sequence[str], outputs: Sequence[Made]) -> Taken:
        folder = self._layout.temp(self._specs[maker].name)
        location, contents = self._layout.absolute(folder), self._contents
        if is_url(location):
            if location.rpartition("/temp/")[0] not in self._layout.prefixes():
                return None  # It belongs to the project of which this is a copy.
            assert contents.remote
            objects = contents.remote.transfers.listing(location + "/")
            stock = bucket_stock(folder, location, objects, contents)
        else:
            real = os.path.realpath(location) + "/"
            if any(target.startswith(real) for made in outputs for target in self._links(made)):
                return None
            stock = local_stock(folder, location, contents)
        stock = stock.only({temp[len(folder) + 1 :] for temp in temps})
        return (stock, stock.manifest(contents)) if stock.sizes else None

    def _remove(self, maker: int, temps: Sequence[str], key: str, taken: Taken | OSError) -> None:
        """Commit to the maker's record what the Temps hold, and only then remove them."""
        is_same = key == self._reports[maker].key and self._are_spent(maker, temps)
        if not isinstance(taken, tuple) or not is_same:
            self._end(maker, taken)
            return
        number = self._state.ids[maker]
        self._state.commit()
        record = self._journal.record(self._journal.stored_record(number))
        assert record
        record.removed = taken[1] | (record.removed or {})
        self._journal.replace_record(number, record)
        self._state.commit()
        self._removed.note(maker, record)
        self._removed.to_remake.pop(maker, None)
        for temp in temps:
            del self._makers[temp]
        self._removed.removing[maker] = []
        self._loop.offload(partial(taken[0].remove, self._contents), partial(self._end, maker))

    def _end(self, maker: int, result: object) -> None:
        if isinstance(result, OSError):
            message = f'cannot remove a Temp of "{self._specs[maker].name}": {explained(result)}'
            self._observer.tell(message, "not removed")
        self._busy.remove(maker)
        for waiter in self._removed.removing.pop(maker, ()):
            waiter()
        self._begin(maker)
