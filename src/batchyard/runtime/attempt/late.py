"""The steps that hash an attempt's large inputs while its job runs."""

from __future__ import annotations

from threading import Thread

from ..base import files
from ..base.errors import FailAttempt, WouldBlock
from ..base.hashing import Hasher, on_all_cores
from .execution import Execution, FileStep, Step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Status


class AwaitDigests(Step):
    """Waits for the hashing to end, unless the attempt has failed or is being stopped."""

    runs_after_failure = True

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self._hasher = Hasher(execution.attempt["late"]["folder"])
        self._is_over = False

    def hash(self) -> None:
        """On a thread, from before the job starts."""
        try:
            on_all_cores(self._hash, self.execution.spec["late"]["paths"])
        finally:
            self.execution.runner.loop.post(self._end)

    def _hash(self, path: str) -> None:
        stamp, digest = self.execution.spec["late"]["paths"][path]
        try:
            if digest.startswith(files.DIRECTORY):
                self._hasher.directory(path, stamp)
            else:
                self._hasher.file(path, stamp)
        except OSError:
            if not self._is_over:
                self.execution.unhashed.add(path)

    def start(self) -> None:
        self.execution.is_only_hashing = True
        if self._is_over or not self.execution.is_ok:
            self._end()

    def note_stop(self, status: Status, message: str, force: bool) -> None:
        # A job that has ended well stays so, and the driver gets the digests in another way.
        self.execution.runner.loop.post(self._end)

    def _end(self) -> None:
        self._is_over = True
        self._hasher.stop()
        if self.execution.is_only_hashing:
            self.execution.is_only_hashing = False
            found = self._hasher.found.copy()
            self.execution.outcome["digests"] = {p: found[p] for p in filter(files.is_text, found)}
            self.execution.proceed()


class StartDigests(FileStep):
    """Checks that the inputs have the stamps that the driver saw, and starts to hash them."""

    def __init__(self, awaiting: AwaitDigests) -> None:
        super().__init__(awaiting.execution)
        self._hash = awaiting.hash

    def work(self, may_block: bool) -> None:
        if not may_block:
            raise WouldBlock
        for path, stamp, digest in self.execution.attempt.get("reads", ()):
            if digest.startswith(files.LATE):
                if files.stamp_of(status := files.fresh_status(path)) != stamp:
                    raise FailAttempt("void", f'its input "{path}" changed before it started')
                files.await_tick(status.st_ctime_ns)
        try:
            Thread(target=self._hash, daemon=True).start()
        except RuntimeError:  # There is no thread to be had.
            self._hash()
