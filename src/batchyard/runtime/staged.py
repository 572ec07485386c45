"""An attempt that has URLs among its locations: stage in, run, stage out.

The step in the middle is an ordinary execution, which is told only of local paths.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from json import dumps, loads
from typing import TYPE_CHECKING

from . import files
from .checkpoints import Checkpoint
from .downloads import Downloads, Links, Wanted
from .execution import Execution
from .keeper.execution import KeptExecution
from .objects import Objects
from .stores import Stores
from .stores.base import Changed, stamp_of
from .traces import Traces
from .transfers import Transfers

if TYPE_CHECKING:
    from .formats import Attempt, Status
    from .runner import Runner

_INTERVAL = 60.0
_PROGRESS_EVERY = 1.0


@cache
def _stores(settings: str) -> Stores:
    return Stores(loads(settings), of_a_job=True)


def _is_url(location: str) -> bool:
    return location[0] != "/"


class StagedExecution(Execution):
    def __init__(self, runner: Runner, attempt: Attempt) -> None:
        super().__init__(runner, attempt)
        self.told, self._orders = attempt, attempt["staging"]
        # The worker starts without site-packages, where the SDKs are.
        sys.path += [path for path in self._orders.get("libraries", ()) if path not in sys.path]
        self._stores = _stores(dumps(self._orders.get("buckets", {})))
        self._area = runner.folders.fresh()
        """Holds the links to its inputs, and its checkpoint."""
        self._links = Links(f"{self._area}/inputs", self._is_far)
        self._checkpoint: Checkpoint | None = None
        self._sync_now, self._syncs = threading.Event(), Transfers(self._stores)
        self._syncer: threading.Thread | None = None
        self._is_away = self._has_told = False
        self._is_shipped = "sources" in self._orders
        self._traces = Traces(attempt["folder"], self._orders.get("logs", ""))
        self._tracer: threading.Thread | None = None
        self._give_up_at = float("inf")

    def _away(self, work: Callable[[Transfers], object], then: Callable[[], None]) -> None:
        """Move files on threads of their own, as that may take hours, and then go on."""
        transfers, post, errors = Transfers(self._stores), self._runner.loop.post, []

        def move() -> None:
            try:
                work(transfers)
            except Exception as error:  # noqa: BLE001 (it fails this attempt, not the worker)
                errors.append(error)

        def watch() -> None:
            mover = threading.Thread(target=move, daemon=True)
            mover.start()
            flow, told = transfers.flow, time.monotonic()
            while mover.is_alive() and time.monotonic() < self._give_up_at:
                mover.join(0.1)
                if time.monotonic() > told + _PROGRESS_EVERY:
                    told = time.monotonic()
                    post(partial(self._tell_progress, flow.moved, flow.expected))
            if was_cut_short := mover.is_alive():
                flow.stopped.set()
                mover.join(1)
            post(partial(back, was_cut_short, flow.expected))

        def back(was_cut_short: bool, size: int) -> None:
            self._is_away, self._give_up_at = False, float("inf")
            self._tell_progress(size, size)
            if was_cut_short:
                self._fail(*self._stopped_as)
            elif errors and isinstance(errors[0], Changed) and not self._finishing:
                self._fail("void", str(errors[0]))
            elif errors:
                self._fail_by(errors[0])
            then()

        self._is_away, self._has_told = True, False
        threading.Thread(target=watch, daemon=True).start()

    def _tell_progress(self, moved: int, size: int) -> None:
        if self._is_away or self._has_told:
            self._has_told = True
            key = self.attempt["key"]
            self._runner.reports.append(
                {"key": key, "started": self.started, "moved": (moved, size)}
            )

    def stop(self, status: Status, message: str, force: bool = False) -> None:
        self._stopped_as = (status, message)
        # Outputs on their way out are worth a short wait. A checkpoint gets all the time it needs.
        if force or (self._is_away and not self._finishing):
            self._give_up_at = 0
        elif self._finishing and self._outcome["status"] == "ok":
            self._give_up_at = min(self._give_up_at, time.monotonic() + self._grace)
        self._sync_now.set()
        super().stop(status, message, force)

    # Stage in

    def start(self) -> None:
        self.deadline = None
        self._away(self._stage_in, self._run)

    def _stage_in(self, transfers: Transfers) -> None:
        attempt = self.attempt.copy()
        downloads = Downloads(transfers, self._orders.setdefault("cache", f"{self._area}/cache"))
        if reads := [read for read in attempt.get("reads", ()) if self._is_far(read[0])]:
            local = [read for read in attempt["reads"] if not self._is_far(read[0])]
            fetched = downloads.fetch([self._wanted(*read) for read in reads])
            for (location, _, _), (path, stamp, digest) in zip(reads, fetched, strict=True):
                local.append((self._links.make(location, path), stamp, digest))
            attempt["reads"] = local
            attempt["inputs"] = {n: self._links.localised(v) for n, v in attempt["inputs"].items()}
        if remote := [file for file in attempt.get("files", ()) if self._is_far(file[0])]:
            copies = downloads.fetch([self._wanted(url, "", digest) for url, _, digest in remote])
            attempt["files"] = [file for file in attempt["files"] if not self._is_far(file[0])] + [
                (copy[0], *file[1:]) for copy, file in zip(copies, remote, strict=True)
            ]
        if "blobs" in self._orders:
            transfers.flow.each(partial(self._fetch_blob, transfers), files.blobs_read(attempt))
        if _is_url(url := attempt.get("checkpoint", "/")):
            attempt["checkpoint"] = f"{self._area}/checkpoint"
            checkpoint = Checkpoint(url, attempt["checkpoint"])
            checkpoint.restore(transfers)
            self._checkpoint = checkpoint
        self.attempt = attempt

    def _is_far(self, location: str) -> bool:
        return _is_url(location) or (self._is_shipped and not location.startswith("/dev/null/"))

    def _wanted(self, location: str, stamp: str, digest: str) -> Wanted:
        if copy := self._orders.get("sources", {}).get(location):
            return Wanted(copy, "", digest, os.path.basename(location))
        return Wanted(location, stamp, digest)

    def _fetch_blob(self, transfers: Transfers, key: str) -> None:
        path = files.blob_path(self.attempt["call"]["blobs"], key)
        if not os.path.exists(path):
            transfers.download_whole(files.blob_path(self._orders["blobs"], key), path)

    def _run(self) -> None:
        if self._outcome["status"] != "ok":
            self._finish()
            return
        if "time" in self.attempt:
            self.deadline = time.monotonic() + self.attempt["time"]
        if self._checkpoint:
            self._syncer = threading.Thread(target=self._keep_syncing, daemon=True)
            self._syncer.start()
        if self._is_shipped:
            self._tracer = threading.Thread(target=self._keep_tracing, daemon=True)
            self._tracer.start()
        super().start()
        self._runner.announce(self)

    def _keep_tracing(self) -> None:
        """Its machine may vanish, and until then nobody else can read its logs."""
        while not self._syncs.flow.stopped.wait(self._traces.gap):
            self._traces.copy(self._syncs)

    def _keep_syncing(self) -> None:
        assert self._checkpoint
        while True:
            self._sync_now.wait(self._orders.get("interval", _INTERVAL))
            self._sync_now.clear()
            if self._syncs.flow.stopped.is_set():
                return
            try:
                self._checkpoint.sync(self._syncs)
            except OSError as error:
                self._runner.loop.post(partial(self._warn, error))

    def _warn(self, error: OSError) -> None:
        if not self._finishing:
            line = f"batchyard: the checkpoint was not saved: {error}\n"
            self.logs.write("stderr", line.encode(errors="replace"))

    # Stage out

    def _report(self, _: OSError | None) -> None:
        self._syncs.flow.stopped.set()
        self._sync_now.set()
        self._away(self._stage_out, self._conclude)

    def _stage_out(self, transfers: Transfers) -> None:
        has_run_well = self._outcome["status"] == "ok"
        for thread in filter(None, [self._syncer, self._tracer]):
            thread.join()
        try:
            if has_run_well:
                self._upload_outputs(transfers)
                self._upload_result(transfers)
            elif self._checkpoint:
                self._save_checkpoint(self._checkpoint, transfers)
        except OSError as error:
            self._fail("setup", f"its outputs could not be uploaded: {error}")
            self._keep()
        finally:
            if "logs" in self._orders:
                self._traces.copy(transfers)
            if self._is_shipped:
                if self._outcome["status"] not in ("ok", "lost", "cancelled"):
                    self._traces.keep(transfers)
                self._outcome["traces"] = list(self._traces.copies)
                files.remove(self.attempt["folder"])
            files.remove(self._area)

    def _save_checkpoint(self, checkpoint: Checkpoint, transfers: Transfers) -> None:
        try:
            checkpoint.sync(transfers)
        except OSError as error:
            note = f"batchyard: the checkpoint was not saved: {error}\n"
            self._outcome["stderr"] = self._outcome.get("stderr", "") + note

    def _upload_outputs(self, transfers: Transfers) -> None:
        if "outputs" not in self._orders:
            return
        outputs, stamps = self._outcome["outputs"], {}

        def upload(index: int) -> None:
            if (made := outputs[index]) and (url := self._orders["outputs"][index]):
                slash = "/" * made[1].startswith(files.DIRECTORY)
                uploaded = transfers.copy_all(transfers.listing(made[0] + slash), url + slash)
                stamps[url] = stamp_of(url + slash, uploaded)

        transfers.flow.each(upload, range(len(outputs)))
        for index, url in enumerate(self._orders["outputs"]):
            if url and (made := outputs[index]):
                files.remove(made[0])
                outputs[index] = (url, made[1])
        self._outcome["stamps"] = stamps

    def _upload_result(self, transfers: Transfers) -> None:
        result = self._outcome.get("result")
        if result and "data" not in result and "blobs" in self._orders:
            blob = transfers.stat(files.blob_path(self.attempt["call"]["blobs"], result["digest"]))
            assert blob
            Objects(transfers).replace(
                blob, files.blob_path(self._orders["blobs"], result["digest"])
            )

    def _conclude(self) -> None:
        outcome = self._outcome
        if outcome["status"] != "ok":
            outcome.pop("outputs", None)
            outcome.pop("result", None)
            for link, url in self._links.made.items():
                outcome["message"] = outcome.get("message", "").replace(f'"{link}"', f'"{url}"')
        super()._report(None)


class _StagedKeptExecution(StagedExecution, KeptExecution):
    pass


def staged_execution(runner: Runner, attempt: Attempt) -> Execution:
    kind = _StagedKeptExecution if "provisions" in attempt else StagedExecution
    return kind(runner, attempt)
