"""Late digests: which inputs a job may start without having read, and what becomes of them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import json

from batchyard.core.fingerprint import Fingerprint, input_part, input_parts
from batchyard.core.options import Options
from batchyard.core.spec import JobSpec, files_of
from batchyard.journal.lock import boot_id
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import Record, Request
from batchyard.runtime.base import files
from batchyard.runtime.base.errors import WouldBlock
from batchyard.runtime.protocol import is_url
from batchyard.storage.contents import Seen

from ..plan.destinations import Destination
from ..plan.plan import Plan
from ..state import Check, LiveAttempt, encode_fingerprint
from ..temps.removed import RemovedTemps

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Late, Outcome

WORTH_A_JOB = 64 * 1024 * 1024
"""The driver reads fewer bytes than this itself, as that beats any wait in a cluster's queue."""
_MOST_IN_A_CONTAINER = 200
"""More inputs are given to a container as hard links, and making those changes their stamps."""
_HASHED_IN_A_SECOND = 100e6
"""Bytes, on a busy shared file system."""
_INTERRUPTED = ("unstarted", "withdrawn", "cancelled", "killed", "lost", "preempted")


def _late_among(seen: Mapping[str, Seen | None]) -> dict[str, Seen]:
    return {path: found for path, found in seen.items() if found and files.is_late(found[1])}


def _has_nodes(destination: Destination) -> bool:
    """Whether its jobs see the driver's files, from other machines."""
    return destination.backend.abilities.shares_files and not destination.backend.abilities.is_here


class LateDigests:
    """A check has a stand-in for each late digest, made of its stamp, until the attempt has ended."""

    def __init__(self, plan: Plan, journal: JournalReader, removed: RemovedTemps) -> None:
        self._plan, self._contents, self._layout = plan, plan.contents, journal.layout
        self._has_restarted = journal.doubtful_since(boot_id()) < float("inf")
        self._removed, self._unread = removed, plan.contents.unread
        self._unsteady: set[str] = set()
        self._read_here: set[str] = set()
        """Paths that an attempt has failed to hash, so that the driver must."""
        self._carried: dict[int, Collection[str]] = {}
        """By job: the paths that its next attempt is only to hash."""
        self._waiters: dict[str, list[Callable[[], None]]] = {}

    # For the reuse check

    def stand_ins(
        self, spec: JobSpec, paths: Sequence[str], inherited: Request | None
    ) -> dict[str, Seen]:
        """For inputs that would block. Raises `WouldBlock` with those that cannot be late."""
        stand_ins = self._stand_ins(paths)
        if others := [path for path in paths if path not in stand_ins]:
            raise WouldBlock(*others)
        late: Collection[str] = ()
        if inherited and not set(inherited.late).issuperset(paths):
            late = set(inherited.late)  # Only the other digests can tell whether to adopt it.
        elif inherited or self._size(paths) >= files.LARGE:
            late = self._may_be_late(spec, paths)
        if early := [path for path in paths if path not in late]:
            raise WouldBlock(*early)
        return stand_ins

    def _stand_ins(self, paths: Iterable[str]) -> dict[str, Seen]:
        """Of those that are unread. A thread may change that at any moment."""
        return {path: unread.seen for path in paths if (unread := self._unread.get(path))}

    def _may_be_late(self, spec: JobSpec, paths: Collection[str]) -> set[str]:
        options, destination = spec.options, self._plan.placements[spec.options][0]
        inputs = {path for _, _, path in files_of(spec.inputs)}
        if (
            options.store
            or options.checkpoint
            or not destination.backend.abilities.shares_files
            or (options.image and len(inputs) > _MOST_IN_A_CONTAINER)
            # Asking for a longer allocation could exceed the partition's limit.
            or (_has_nodes(destination) and options.time and not self.time_for(options, paths))
        ):
            return set()
        return inputs.difference(options.files, self._unsteady)

    def _size(self, paths: Iterable[str]) -> int:
        return sum(unread.size for unread in map(self._unread.get, paths) if unread)

    def time_for(self, options: Options, paths: Iterable[str]) -> float:
        """The job's time limit if hashing `paths` should fit in that, and otherwise none."""
        return options.time if self._size(paths) <= options.time * _HASHED_IN_A_SECOND else 0

    def unsure_parts(self, late: Collection[str], record: Record) -> Fingerprint:
        """The parts of a record's fingerprint that the `late` digests may turn out to match."""
        unsure, old = {}, json.decode(record.fingerprint)
        for path in late:
            name = input_part(path)
            if name in old and not self._contents.differs_in_size(path, old[name]):
                unsure[name] = old[name]
        return unsure

    # For a digest that a check needs, on a cluster

    def for_target(self, spec: JobSpec, paths: Sequence[str]) -> list[str]:
        """Those of `paths` that are to be hashed on the job's target, and not by the driver."""
        far = [path for path in paths if path in self._unread and path not in self._read_here]
        if self._size(far) < WORTH_A_JOB:
            return []
        return far if _has_nodes(self._plan.placements[spec.options][0]) else []

    def carry(self, job: int, paths: Sequence[str], retry: Callable[[], None]) -> dict[str, Seen]:
        """What an attempt of `job` is to hash. If others do it all, nothing, and `retry` follows."""
        self.release(job)
        if all(path in self._waiters for path in paths):
            self._waiters[paths[0]].append(retry)
            return {}
        # A check that gets past its inputs looks at its outputs, which would be a second wait.
        paths = [*paths, *self._unread_outputs(self._plan.graph.jobs[job])]
        own = self._stand_ins(path for path in paths if path not in self._waiters)
        if not own:
            retry()
            return {}
        self._carried[job] = own
        self._waiters |= {path: [] for path in own}
        return own

    def _unread_outputs(self, spec: JobSpec) -> list[str]:
        paths = (p for _, _, p in files_of(spec.outputs) if not is_url(self._layout.absolute(p)))
        return [path for path in paths if self._contents.is_unread(path)]

    def release(self, job: int | None = None) -> None:
        """Nothing more will come from the attempt that hashes for `job`, or from any."""
        jobs = list(self._carried) if job is None else [job]
        paths = [path for each in jobs for path in self._carried.pop(each, ())]
        for retry in [retry for path in paths for retry in self._waiters.pop(path)]:
            retry()

    # For attempts

    def wanted(self, spec: JobSpec, check: Check, destination: Destination) -> dict[str, Seen]:
        """What the job's attempt is to hash."""
        wanted = _late_among(check.seen)
        if spec.outputs and check.fingerprint and _has_nodes(destination):
            # Publishing must know whether what it replaces is the user's.
            outputs = self.for_target(spec, self._unread_outputs(spec))
            wanted |= self._stand_ins(outputs)
        return wanted

    def orders(self, wanted: Mapping[str, Seen]) -> "Late":
        return {
            "folder": self._contents.share(wanted),
            "paths": {self._layout.absolute(path): seen for path, seen in wanted.items()},
        }

    def _is_doubted(self, live: LiveAttempt) -> bool:
        """Whether a restart may have lost bytes that the attempt hashed, and kept their stamp."""
        return live.inherited and self._has_restarted and live.destination.backend.abilities.is_here

    def learn(self, live: LiveAttempt, outcome: "Outcome") -> None:
        """Take an attempt's digests. If it only hashed, its job then counts as not started."""
        request = live.request
        paths = {self._layout.absolute(path): path for path in request.late}
        digests = {} if self._is_doubted(live) else outcome.get("digests", {})
        for location, (stamp, digest) in digests.items():
            top = location
            while top and top not in paths:
                top = top.rpartition("/")[0]
            if top:
                self._contents.learn(paths[top] + location[len(top) :], (stamp, digest))
        if not request.fingerprint and outcome["status"] not in _INTERRUPTED:
            outcome["status"] = "unstarted"
            for location in () if live.inherited else paths.keys() - digests.keys():
                self._read_here.add(paths[location])

    def distrust(self, paths: Iterable[str]) -> None:
        """An attempt with these inputs was of no use, so their readers now wait for their digests."""
        self._unsteady.update(paths)

    def resolve(self, live: LiveAttempt) -> list[str]:
        """Put the digests that are known in place of their stand-ins. Returns the other paths."""
        check, spec = live.check, self._plan.graph.jobs[live.job]
        assert check and live.outcome
        seen, digests, names = dict(check.seen), live.outcome.get("digests", {}), set()
        for path, (stamp, _) in _late_among(seen).items():
            its_stamp, reported = digests.get(self._layout.absolute(path), ("", ""))
            known = self._contents.known(path, stamp)
            digest = reported if its_stamp == stamp else known
            if digest and not (self._is_doubted(live) and known != reported):
                seen[path] = (stamp, digest)
                names.add(input_part(path))
        if names:
            parts = input_parts(spec, self._removed.counter(seen))
            whole = json.decode(check.fingerprint) | {name: parts[name] for name in names}
            check.seen, check.fingerprint = seen, encode_fingerprint(whole)
        return list(_late_among(seen))
