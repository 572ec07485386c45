"""Restores jobs from the store and leaves their results in it, on threads. Neither fails a job."""

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from hashlib import sha256

from msgspec import Struct, structs

from batchyard.backends.logs import STREAMS
from batchyard.core.nodes import Decision
from batchyard.core.report import Via
from batchyard.core.spec import JobSpec, files_of, is_temp
from batchyard.runtime import protocol
from batchyard.runtime.base import files
from batchyard.runtime.protocol import is_url, machine
from batchyard.runtime.transfer.transfers import Transfers
from batchyard.storage.publishing import Move, Publisher
from batchyard.storage.remote_publishing import Delivery, RemotePublisher
from batchyard.store.entries import Damaged, Entry, Output
from batchyard.store.store import NotStorable, name_of

from ..plan.plan import Plan
from ..reuse.checker import ReuseChecker
from ..state import Check, LiveAttempt, RunState
from ..temps.removed import RemovedTemps
from .lookup import Lookup, Task, record_of


class _Restoring(Struct):
    check: Check
    entry: Entry
    read: list[int]
    """The origins of its parents. If one is made again meanwhile, the check no longer holds."""
    is_over: bool = False
    is_restored: bool = False
    is_linked: bool = False


class Exchange:
    """Connects the store to a real run."""

    def __init__(
        self,
        state: RunState,
        plan: Plan,
        checker: ReuseChecker,
        removed: RemovedTemps,
        publisher: Publisher,
        tell: Callable[[str, str], None],
    ) -> None:
        """`tell` takes a message and its kind, on any thread."""
        self._state, self._plan, self._checker, self._removed = state, plan, checker, removed
        self._publisher, self._tell, self._layout = publisher, tell, state.layout
        lookup = Lookup(
            plan, state.journal, checker, lambda text: tell(f"warning: {text}", "warning")
        )
        lookup.on_number = lambda key, job, n: state.journal.put_replicate(key, state.ids[job], n)
        self._lookup, self._store = lookup, lookup.store
        self._restoring: dict[int, _Restoring] = {}
        self._leases: set[str] = set()
        # The next run of this batch then gives back the leases of a driver that died.
        self._owner = sha256(os.fsencode(self._layout.folder)).hexdigest()[:16]

    def is_restoring(self, job: int) -> bool:
        return job in self._restoring and not self._restoring[job].is_over

    def _read_by(self, job: int) -> list[int]:
        return [self._state.reports[parent].origin for parent in self._plan.graph.parents[job]]

    def restored(self, job: int) -> Check | None:
        """The check of a job whose outputs have just been put in place."""
        done = self._restoring.pop(job, None)
        if not (done and done.is_restored and done.read == self._read_by(job)):
            return None
        check, entry = done.check, done.entry
        record = record_of(entry, check)
        record.key, record.linked = self._key_of_logs(job), entry.key * done.is_linked
        check.origin = structs.replace(entry.origin, how="restored", made_in=entry.made_in)
        spec, outcome = self._state.specs[job], protocol.outcome(record.key)
        outcome["installed"] = self._lookup.packages_of(spec) or {}
        self._state.note_software(spec, outcome, record, check.origin)
        self._state.inherit_stand_ins(check, record)
        self._checker.reuse(job, check, record, Via.RESTORED)
        self._state.release_after_commit(self._layout.restoring(spec.name))
        return check

    def _key_of_logs(self, job: int) -> str:
        """It has no attempt, but its logs lie where an attempt's would."""
        return f"restored-{self._state.ids[job]}"

    def task_for(self, job: int, check: Check) -> Task | None:
        """What must be done on a thread before the job is checked again. May raise `WouldBlock`."""
        record = check.record
        if check.decision is Decision.REUSE and record and record.linked:
            if record.linked not in self._leases:
                self._leases.add(record.linked)
                if not check.via:  # A rename is decided only once, so it cannot be checked again.
                    return partial(self._keep, record.linked)
        found = self._lookup.find(job, check)
        if not isinstance(found, Entry):
            return found
        is_remade = job in self._removed.reopened and record and not record.accepted
        if is_remade and record and bytes(record.fingerprint) == check.fingerprint:
            # Jobs may have been planned from its files, and only publishing compares those.
            if record.outputs != record_of(found, check).outputs:
                return None
        self._restoring[job] = _Restoring(check, found, self._read_by(job))
        return partial(self._restore, job, self._restoring[job])

    def _keep(self, key: str) -> bool:
        """Keep `prune` from an entry until the run ends. False if the store is read-only."""
        self._leases.add(key)
        try:
            self._store.lease(key, self._owner)
        except OSError:
            return False
        self._store.note_use(key)
        return True

    def _restore(self, job: int, restoring: _Restoring) -> None:
        spec, entry = self._state.specs[job], restoring.entry
        private = self._layout.restoring(spec.name)
        try:
            files.remove(private)
            restoring.is_linked = self._keep(entry.key) and not is_url(self._store.location)
            if self._store.entry(entry.key) != entry:
                raise OSError("it was pruned or replaced just now")
            self._take(job, restoring, private)
            restoring.is_restored = True
        except OSError as error:
            self._lookup.miss(spec.name, entry.key, error)
            with contextlib.suppress(OSError):
                files.remove(private)
        finally:
            restoring.is_over = True

    def _take(self, job: int, restoring: _Restoring, private: str) -> None:
        """Nothing is put in place until all has matched its digest."""
        spec, entry, layout = self._state.specs[job], restoring.entry, self._layout
        deliveries, stamps = [], {}
        outputs = zip(files_of(spec.outputs), entry.outputs, strict=True)
        for number, ((_, file, path), output) in enumerate(outputs):
            location = f"{private}/{number}"
            if output and is_url(path) and is_url(self._store.location) and not file.directory:
                location, stamp = self._whole_object(output)
                stamps[location] = stamp
            elif output:
                self._store.take(output, location, restoring.is_linked and is_temp(path))
            elif not file.optional:
                raise Damaged("it lacks an output")
            where = layout.in_workdir(path, "") + "/" * file.directory
            made = (location, output.digest) if output else None
            deliveries.append(Delivery(path, where, made, file.stem))
        others = {f"{private}/logs/{s}": entry.logs[s] for s in STREAMS if s in entry.logs}
        if blob := entry.result_blob:
            others[f"{private}/result"] = blob
        for location, each in others.items():
            self._store.take(Output(each.digest, {"": each}), location)
        self._state.journal.lock.check()
        if blob:
            self._publisher.mover.move(
                f"{private}/result", files.blob_path(layout.blobs, blob.digest)
            )
        files.remove(logs := layout.attempt(self._key_of_logs(job)))
        if os.path.isdir(f"{private}/logs"):
            self._publisher.mover.move(f"{private}/logs", logs)
        layout.place_temps(spec.name, "")
        self._removed.clear_remains(spec, restoring.check.record)
        self._publish(deliveries, stamps)

    def _whole_object(self, output: Output) -> tuple[str, str]:
        """The URL and the stamp of a file's blob, for the service to copy."""
        blob = output.members.get("")
        if not blob or blob.digest != output.digest:
            raise Damaged("an output is not a file")
        place = self._store.place
        found = place.transfers.stat(place.at(name_of("blobs", blob.digest)))
        self._store.require_whole(blob)
        if not found:
            raise Damaged("a blob is missing")
        return found.location, found.stamp

    def _publish(self, deliveries: list[Delivery], stamps: dict[str, str]) -> None:
        if not (buckets := self._plan.buckets):
            moves = [Move(each.path, each.made, each.group) for each in deliveries]
            self._publisher.publish(moves, verify=False)
            return
        transfers = Transfers(buckets.filesystems, self._layout.workdir)
        publisher = RemotePublisher(
            buckets.remote, transfers, self._publisher, lambda text: self._tell(text, "moved aside")
        )
        publisher.publish(deliveries, stamps, verify=False)

    def deposit(self, live: LiveAttempt) -> Task | None:
        """The task that leaves a published attempt's result in the store, if it belongs there."""
        check, outcome = live.check, live.outcome
        assert check and outcome
        key, check.store_key = check.store_key, ""
        if not key or self._lookup.is_down:
            return None
        origin = self._state.origin_of(live)
        origin.packages = outcome.get("packages", {})
        entry = Entry(key, time.time(), self._lookup.made_in(live.job), origin)
        return partial(self._deposit, self._state.specs[live.job], live, entry)

    def _deposit(self, spec: JobSpec, live: LiveAttempt, entry: Entry) -> None:
        outcome, layout = live.outcome, self._layout
        assert outcome
        try:
            if untracked := next(iter(outcome.get("strays", ())), ""):
                raise NotStorable(f'it read "{untracked}", which is not among its inputs')
            if (platform := entry.origin.platform) != machine()[1]:
                raise NotStorable(f"it ran on {platform}, and its key is for {machine()[1]}")
            with self._store.writing(entry) as writer:
                outputs = zip(files_of(spec.outputs), outcome.get("outputs", ()), strict=True)
                for (_, _, path), made in outputs:
                    entry.outputs.append(
                        writer.output(layout.absolute(path), made[1]) if made else None
                    )
                for stream in STREAMS:
                    if os.path.exists(log := f"{layout.attempt(outcome['key'])}/{stream}"):
                        entry.logs[stream] = writer.file(log)
                if result := outcome.get("result"):
                    entry.result = dict(result)
                    if "data" not in result:
                        entry.result_blob = writer.file(
                            files.blob_path(layout.blobs, result["digest"])
                        )
            self._lookup.entries.pop(entry.key, None)
        except OSError as error:
            self._lookup.complain(f'the result of "{spec.name}" was not left in the store', error)

    def close(self) -> None:
        """Give back the leases. No attempt may be open."""
        for key in () if self._lookup.is_down else self._leases.copy():
            self._store.release(key, self._owner)
