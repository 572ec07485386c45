"""Late digests: which inputs a job may start without having read, and what becomes of them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import json

from batchyard.core.fingerprint import Fingerprint, input_part, input_parts
from batchyard.core.options import Options
from batchyard.core.spec import JobSpec, files_of
from batchyard.journal.layout import Layout
from batchyard.journal.rows import Record, Request
from batchyard.runtime.base import files
from batchyard.runtime.base.errors import WouldBlock
from batchyard.runtime.protocol import is_url
from batchyard.storage.contents import Seen

from ..plan.destinations import Destination
from ..plan.plan import Plan
from ..state import Check, encode_fingerprint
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


def late_paths(seen: Mapping[str, Seen | None]) -> list[str]:
    return [path for path, found in seen.items() if found and files.is_late(found[1])]


def _is_cluster(destination: Destination) -> bool:
    return destination.backend.abilities.shares_files and not destination.backend.abilities.is_here


class LateDigests:
    """A check has a stand-in for each late digest, made of its stamp, until the attempt has ended."""

    def __init__(self, plan: Plan, layout: Layout, removed: RemovedTemps) -> None:
        self._plan, self._contents, self._layout = plan, plan.contents, layout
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
        if others := [path for path in paths if path not in self._unread]:
            raise WouldBlock(*others)
        late: Collection[str] = ()
        if inherited and not set(inherited.late).issuperset(paths):
            late = set(inherited.late)  # Only the other digests can tell whether to adopt it.
        elif inherited or self._size(paths) >= files.LARGE:
            late = self._may_be_late(spec, paths)
        if early := [path for path in paths if path not in late]:
            raise WouldBlock(*early)
        return {path: self._unread[path].seen for path in paths}

    def _may_be_late(self, spec: JobSpec, paths: Collection[str]) -> set[str]:
        options, destination = spec.options, self._plan.placements[spec.options][0]
        inputs = {path for _, _, path in files_of(spec.inputs)}
        if (
            options.store
            or options.checkpoint
            or not destination.backend.abilities.shares_files
            or (options.image and len(inputs) > _MOST_IN_A_CONTAINER)
            # Asking for a longer allocation could exceed the partition's limit.
            or (_is_cluster(destination) and options.time and not self.time_for(options, paths))
        ):
            return set()
        return inputs.difference(options.files, self._unsteady)

    def _size(self, paths: Iterable[str]) -> int:
        return sum(self._unread[path].size for path in paths if path in self._unread)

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
        return far if _is_cluster(self._plan.placements[spec.options][0]) else []

    def carry(self, job: int, paths: Sequence[str], retry: Callable[[], None]) -> dict[str, Seen]:
        """What an attempt of `job` is to hash. If others do it all, nothing, and `retry` follows."""
        self.release(job)
        if all(path in self._waiters for path in paths):
            self._waiters[paths[0]].append(retry)
            return {}
        # A check that gets past its inputs looks at its outputs, which would be a second wait.
        paths = [*paths, *self._unread_outputs(self._plan.graph.jobs[job])]
        own = {path: self._unread[path].seen for path in paths if path not in self._waiters}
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
        wanted = {p: seen for p, seen in check.seen.items() if seen and files.is_late(seen[1])}
        if spec.outputs and check.fingerprint and _is_cluster(destination):
            # Publishing must know whether what it replaces is the user's.
            outputs = self.for_target(spec, self._unread_outputs(spec))
            wanted |= {path: self._unread[path].seen for path in outputs}
        return wanted

    def orders(self, wanted: Mapping[str, Seen]) -> "Late":
        return {
            "folder": self._contents.share(wanted),
            "paths": {self._layout.absolute(path): seen for path, seen in wanted.items()},
        }

    def learn(self, request: Request, outcome: "Outcome", is_inherited: bool) -> None:
        """Take an attempt's digests. If it only hashed, its job then counts as not started."""
        paths = {self._layout.absolute(path): path for path in request.late}
        digests = outcome.get("digests", {})
        for location, (stamp, digest) in digests.items():
            top = location
            while top and top not in paths:
                top = top.rpartition("/")[0]
            if top:
                self._contents.learn(paths[top] + location[len(top) :], (stamp, digest))
        if not request.fingerprint and outcome["status"] not in _INTERRUPTED:
            outcome["status"] = "unstarted"
            for location in () if is_inherited else paths.keys() - digests.keys():
                self._read_here.add(paths[location])

    def distrust(self, paths: Iterable[str]) -> None:
        """An attempt with these late digests was of no use, so their readers now wait for them."""
        self._unsteady.update(paths)

    def resolve(self, spec: JobSpec, check: Check, outcome: "Outcome") -> list[str]:
        """Put the digests that are known in place of their stand-ins. Returns the other paths."""
        seen, digests, names = dict(check.seen), outcome.get("digests", {}), set()
        for path in late_paths(seen):
            stamp = (seen[path] or ("", ""))[0]
            its_stamp, digest = digests.get(self._layout.absolute(path), ("", ""))
            if digest := digest if its_stamp == stamp else self._contents.known(path, stamp):
                seen[path] = (stamp, digest)
                names.add(input_part(path))
        if names:
            parts = input_parts(spec, self._removed.counter(seen))
            known = json.decode(check.fingerprint) | {name: parts[name] for name in names}
            check.seen, check.fingerprint = seen, encode_fingerprint(known)
        return late_paths(seen)
