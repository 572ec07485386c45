"""The steps of an attempt that has URLs among its locations: stage in, stage out, upload the logs.

The steps between them are told only of local paths.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from functools import cache, partial
from json import dumps, loads
from typing import TYPE_CHECKING

from ..base import files
from ..base.errors import FailAttempt
from ..filesystems import FileSystems
from ..filesystems.base import Changed, stamp_of
from ..protocol import is_url
from ..transfer.checkpoints import Checkpoint
from ..transfer.downloads import Downloads, Links, Wanted
from ..transfer.log_uploads import LogUploads
from ..transfer.transfers import Transfers
from .execution import Execution, Step

if TYPE_CHECKING:
    from ..protocol.records import Status

_INTERVAL = 60.0
_PROGRESS_EVERY = 1.0
_NEVER = float("inf")


@cache
def _filesystems(settings: str) -> FileSystems:
    return FileSystems(loads(settings), of_a_job=True)


class Transfer:
    """What an attempt's transfer steps share, and the uploads that go on while its job runs."""

    def __init__(self, execution: Execution) -> None:
        self.execution, self.orders = execution, execution.attempt["staging"]
        # The worker starts without site-packages, where the SDKs are.
        sys.path += [path for path in self.orders.get("libraries", ()) if path not in sys.path]
        self.filesystems = _filesystems(dumps(self.orders.get("buckets", {})))
        self.is_shipped = "sources" in self.orders
        """Whether this machine sees none of the driver's files."""
        self.checkpoint: Checkpoint | None = None
        self.links: dict[str, str] = {}
        """For each link to a download, the location that it stands for."""
        self.log_uploads = LogUploads(execution.attempt["folder"], self.orders.get("logs", ""))
        self.sync_now = threading.Event()
        self._syncs = Transfers(self.filesystems)
        self._threads: list[threading.Thread] = []

    def start_syncing(self) -> None:
        works = [self._keep_syncing] * bool(self.checkpoint) + [
            self._keep_uploading_logs
        ] * self.is_shipped
        for work in works:
            (thread := threading.Thread(target=work, daemon=True)).start()
            self._threads.append(thread)

    def stop_syncing(self) -> None:
        self._syncs.flow.stopped.set()
        self.sync_now.set()
        for thread in self._threads:
            thread.join()

    def _keep_uploading_logs(self) -> None:
        """Its machine may vanish, and until then nobody else can read its logs."""
        began = time.monotonic()
        while not self._syncs.flow.stopped.wait(self.log_uploads.gap):
            self.log_uploads.refresh(self._syncs, time.monotonic() - began)

    def _keep_syncing(self) -> None:
        while True:
            self.sync_now.wait(self.orders.get("interval", _INTERVAL))
            self.sync_now.clear()
            if self._syncs.flow.stopped.is_set():
                return
            self.save_checkpoint(self._syncs)

    def save_checkpoint(self, transfers: Transfers) -> None:
        try:
            if self.checkpoint:
                self.checkpoint.sync(transfers)
        except OSError as error:
            if not transfers.flow.stopped.is_set():
                line = f"batchyard: the checkpoint was not saved: {error}\n"
                self.execution.runner.loop.post(partial(self._log, line))

    def _log(self, line: str) -> None:
        self.execution.logs.write("stderr", line.encode(errors="replace"))
        self.execution.logs.close_files()


class _TransferStep(Step):
    """Moves files on threads of its own, as that may take hours, and reports its progress."""

    def __init__(self, transfer: Transfer) -> None:
        super().__init__(transfer.execution)
        self._transfer, self._orders = transfer, transfer.orders
        self._give_up_at = _NEVER
        self._stopped_as: tuple[Status, str] = ("lost", "")
        self._has_reported = False

    def _move(self, transfers: Transfers) -> None:
        raise NotImplementedError

    def _cut_short(self) -> None:
        self.execution.fail(*self._stopped_as)

    def _patience(self) -> float:
        """Seconds that it may go on for, once the attempt is being stopped."""
        return 0.0

    def note_stop(self, status: Status, message: str, force: bool) -> None:
        self._stopped_as = (status, message)
        patience = 0.0 if force else self._patience()
        self._give_up_at = min(self._give_up_at, time.monotonic() + patience)

    def start(self) -> None:
        try:
            threading.Thread(target=self._watch, daemon=True).start()
        except RuntimeError:  # There is no thread to be had.
            self._watch()

    def _watch(self) -> None:
        transfers, post = Transfers(self._transfer.filesystems), self.execution.runner.loop.post
        errors: list[Exception] = []

        def move() -> None:
            try:
                self._move(transfers)
            except Exception as error:  # noqa: BLE001 (it fails this attempt, not the worker)
                errors.append(error)

        mover, flow, reported = (
            threading.Thread(target=move, daemon=True),
            transfers.flow,
            time.monotonic(),
        )
        try:
            mover.start()
        except RuntimeError:
            move()
        while mover.is_alive() and time.monotonic() < self._give_up_at:
            mover.join(0.1)
            if time.monotonic() > reported + _PROGRESS_EVERY:
                reported, self._has_reported = time.monotonic(), True
                post(partial(self._tell_progress, flow.moved, flow.expected))
        if was_cut_short := mover.is_alive():
            flow.stopped.set()
            mover.join(1)
        post(partial(self._done, was_cut_short, errors, flow.expected))

    def _done(self, was_cut_short: bool, errors: list[Exception], size: int) -> None:
        if self._has_reported:
            self._tell_progress(size, size)
        if was_cut_short:
            self._cut_short()
        elif errors:
            self.execution.fail_by(errors[0])
        self.execution.proceed()

    def _tell_progress(self, moved: int, size: int) -> None:
        key, started = self.execution.outcome["key"], self.execution.outcome["started"]
        self.execution.runner.reports.append(
            {"key": key, "started": started, "moved": (moved, size)}
        )


class StageIn(_TransferStep):
    """Downloads the inputs, the project's files, the call and the checkpoint."""

    def _move(self, transfers: Transfers) -> None:
        try:
            self._download(transfers)
        except Changed as error:
            raise FailAttempt("void", str(error)) from None
        self._transfer.start_syncing()

    def _download(self, transfers: Transfers) -> None:
        attempt, slot = self.execution.attempt.copy(), self.execution.slot
        downloads = Downloads(transfers, self._orders.setdefault("cache", f"{slot}/cache"))
        if reads := [read for read in attempt.get("reads", ()) if self._is_far(read[0])]:
            links = Links(f"{slot}/fetched", self._is_far)
            local = [read for read in attempt["reads"] if not self._is_far(read[0])]
            fetched = downloads.fetch([self._wanted(*read) for read in reads])
            for (location, _, _), (path, stamp, digest) in zip(reads, fetched, strict=True):
                local.append((links.make(location, path), stamp, digest))
            attempt["reads"], self._transfer.links = local, links.made
            attempt["inputs"] = {n: links.localised(v) for n, v in attempt["inputs"].items()}
        if remote := [file for file in attempt.get("files", ()) if self._is_far(file[0])]:
            copies = downloads.fetch([self._wanted(url, "", digest) for url, _, digest in remote])
            attempt["files"] = [file for file in attempt["files"] if not self._is_far(file[0])] + [
                (copy[0], *file[1:]) for copy, file in zip(copies, remote, strict=True)
            ]
        if (conda := attempt.get("provisions", {}).get("conda")) and "archive" in conda:
            from ..setup.archives import fetch
            from ..transfer.bucket_workdir import BucketWorkdir

            url = self._orders["sources"][conda["archive"]]
            fetch(conda, url, transfers, BucketWorkdir(url.rpartition("/")[0], transfers))
        if "blobs" in self._orders:
            transfers.flow.each(partial(self._fetch_blob, transfers), files.blobs_read(attempt))
        if is_url(url := attempt.get("checkpoint", "/")):
            attempt["checkpoint"] = f"{slot}/checkpoint"
            checkpoint = Checkpoint(url, attempt["checkpoint"])
            checkpoint.restore(transfers)
            self._transfer.checkpoint = checkpoint
        self.execution.attempt = attempt

    def _is_far(self, location: str) -> bool:
        is_shipped = self._transfer.is_shipped
        return is_url(location) or (is_shipped and not location.startswith("/dev/null/"))

    def _wanted(self, location: str, stamp: str, digest: str) -> Wanted:
        if copy := self._orders.get("sources", {}).get(location):
            return Wanted(copy, "", digest, os.path.basename(location))
        return Wanted(location, stamp, digest)

    def _fetch_blob(self, transfers: Transfers, key: str) -> None:
        path = files.blob_path(self.execution.attempt["call"]["blobs"], key)
        if not os.path.exists(path):
            transfers.download_whole(files.blob_path(self._orders["blobs"], key), path)


class StageOut(_TransferStep):
    """Uploads the outputs and the result or, after a failure, the checkpoint."""

    runs_after_failure = True

    def _patience(self) -> float:
        # Outputs on their way out are worth a short wait. A checkpoint gets all the time it needs.
        return self.execution.grace if self.execution.is_ok else _NEVER

    def note_stop(self, status: Status, message: str, force: bool) -> None:
        self._transfer.sync_now.set()
        super().note_stop(status, message, force)

    def _move(self, transfers: Transfers) -> None:
        self._transfer.stop_syncing()
        outcome = self.execution.outcome
        for link, url in self._transfer.links.items():
            if "message" in outcome:
                outcome["message"] = outcome["message"].replace(f'"{link}"', f'"{url}"')
        if not self.execution.is_ok:
            self._transfer.save_checkpoint(transfers)
            return
        try:
            self._upload_outputs(transfers)
            self._upload_result(transfers)
        except OSError as error:
            raise FailAttempt("setup", f"its outputs could not be uploaded: {error}") from None

    def _upload_outputs(self, transfers: Transfers) -> None:
        if "outputs" not in self._orders:
            return
        outputs, stamps = self.execution.outcome["outputs"], {}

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
        self.execution.outcome["stamps"] = stamps

    def _upload_result(self, transfers: Transfers) -> None:
        result = self.execution.outcome.get("result")
        if result and "data" not in result and "blobs" in self._orders:
            blobs = self.execution.attempt["call"]["blobs"]
            blob = transfers.stat(files.blob_path(blobs, result["digest"]))
            assert blob
            url = files.blob_path(self._orders["blobs"], result["digest"])
            transfers.replace(blob, url)


class UploadLogs(_TransferStep):
    """Copies the logs to the workdir and, from a machine that is about to go, a failure's files."""

    runs_after_failure = True

    def _patience(self) -> float:
        return self.execution.grace if self.execution.is_ok else _NEVER

    def _cut_short(self) -> None:
        """That costs the logs, and not the job."""

    def _move(self, transfers: Transfers) -> None:
        uploads, outcome = self._transfer.log_uploads, self.execution.outcome
        uploads.copy(transfers)
        if self._transfer.is_shipped:
            if outcome["status"] not in ("ok", "lost", "cancelled"):
                uploads.keep(transfers)
            outcome["traces"] = list(uploads.copies)
            files.remove(self.execution.attempt["folder"])
