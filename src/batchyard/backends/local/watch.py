"""Follows workers that no driver is connected to, through the files in their folders."""

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from batchyard.core.errors import InvalidInput
from batchyard.journal.lock import live_owner, read_owner
from batchyard.runtime import protocol
from batchyard.runtime.process.trees import Table, Tree

if TYPE_CHECKING:
    from threading import Thread

    from batchyard.runtime.protocol.records import Outcome, Start


def worker_name(folder: str) -> str:
    return "-".join(folder.split("/")[-2:])


class _WatchedWorker:
    """One worker's folder: the reports in it, and the processes that the worker left if it died."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.is_alive = True
        self.is_orphaned = False
        self.starts: dict[str, Any] = {}
        self._read = 0
        self._leftovers: Tree | None = None
        self._undoing: Thread | None = None

    def read(self, keys: Collection[str]) -> list[Any]:
        # Life is checked before the read, so that a dead worker's last reports are not missed.
        self.is_alive = self.is_alive and live_owner(f"{self.folder}/alive") is not None
        reports = []
        try:
            with open(f"{self.folder}/reports", "rb") as file:
                file.seek(self._read)
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    self._read += len(line)
                    if (report := self._parse(line)).get("key") in keys:
                        reports.append(report)
        except (FileNotFoundError, NotADirectoryError):
            pass
        for report in reports:
            if "status" in report:
                self.starts.pop(report["key"], None)
            else:
                self.starts.setdefault(report["key"], {}).update(report)
        return reports

    def _parse(self, line: bytes) -> dict[str, Any]:
        try:
            report: dict[str, Any] = protocol.parsed(line, self.folder, msgspec.json.decode)
        except protocol.NewerFormat as error:
            raise InvalidInput(str(error)) from None
        except ValueError:
            return {}  # Torn by a power loss. Silence is never success.
        self.is_orphaned |= "orphaned" in report
        return report

    def end_leftovers(self, grace: float) -> bool:
        """End the jobs of a dead worker. Call it until it returns True."""
        table = Table()
        if self._leftovers is None:
            owner = read_owner(f"{self.folder}/alive")
            if owner is None and os.path.exists(f"{self.folder}/alive"):
                return True  # The project was copied, and the processes are the original's.
            groups = set()
            if owner and owner.shares_our_process_ids:
                groups = {
                    start["pid"]
                    for start in self.starts.values()
                    if "pid" in start and table.began.get(start["pid"], 1 << 62) <= start["ticks"]
                }
            self._leftovers = Tree(f"BATCHYARD_WORKER={worker_name(self.folder)}", groups)
        return self._leftovers.end(table, grace) and self._undo()

    def _undo(self) -> bool:
        """Take down the containers, mounts and secret files that its supervisors have noted."""
        if self._undoing is None and os.path.isdir(f"{self.folder}/work/undo"):
            from threading import Thread

            from batchyard.runtime.setup.undo import undo_all

            self._undoing = Thread(target=undo_all, args=[f"{self.folder}/work"], daemon=True)
            self._undoing.start()
        return not (self._undoing and self._undoing.is_alive())

    def last_words(self) -> str:
        try:
            with open(f"{self.folder}/errors", errors="replace") as file:
                return file.read().strip().rpartition("\n")[2]
        except OSError:
            return ""


class Watch:
    """Finds the outcomes of `keys`, each of which went to one of the workers in `folders`, or none."""

    def __init__(
        self, folders: Sequence[str], keys: Collection[str], grace: float, read_only: bool
    ) -> None:
        self.keys = set(keys)
        self._workers = [_WatchedWorker(folder) for folder in folders]
        self._grace = grace
        self._read_only = read_only

    def cancel(self, keys: Collection[str], force: bool) -> None:
        if ours := [key for key in keys if key in self.keys]:
            if force:
                self._grace = 0
            request = msgspec.json.encode({"cancel": ours, "force": force}) + b"\n"
            for worker in self._workers:
                if worker.is_alive and os.path.isdir(worker.folder):
                    with open(f"{worker.folder}/cancel", "ab") as file:
                        file.write(request)

    def poll(self) -> "list[Start | Outcome]":
        reports = [report for worker in self._workers for report in worker.read(self.keys)]
        self.keys.difference_update(report["key"] for report in reports if "status" in report)
        dead = [worker for worker in self._workers if not worker.is_alive]
        # A worker that has not yet noticed its driver's death may still start what it was sent.
        if any(worker.is_alive and not worker.is_orphaned for worker in self._workers):
            return reports
        running = {key for worker in self._workers if worker.is_alive for key in worker.starts}
        silent = self.keys - running
        if silent and not self._read_only:
            if not all([worker.end_leftovers(self._grace) for worker in dead]):  # noqa: C419
                return reports
        self.keys -= silent
        return reports + [self._explain(key, dead) for key in sorted(silent)]

    def _explain(self, key: str, dead: list[_WatchedWorker]) -> "Outcome":
        for worker in dead:
            if key in worker.starts or not worker.is_orphaned:
                words = worker.last_words()
                message = "the worker that ran it died" + (f" ({words})" if words else "")
                return protocol.outcome(key, "lost", message)
        if not self._workers:
            message = "its worker's files are gone from the workdir"
            return protocol.outcome(key, "lost", message)
        return protocol.outcome(key, "unstarted")
