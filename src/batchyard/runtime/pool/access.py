"""How a worker reaches its pool's folder, and what an attempt needs there before and after."""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod

from ..attempt import on_node
from ..base import shared_folder
from ..base.errors import FailAttempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt, Outcome


class Access(ABC):
    """Names are relative to the pool's folder. Calls block, on any thread, and raise OSError."""

    gap: float
    """The least time between two reports, in seconds. The worker paces all else by it too."""

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Others see it whole or not at all."""

    @abstractmethod
    def claim(self, name: str, data: bytes) -> bool:
        """Create it. False if it was there."""

    @abstractmethod
    def prepare(self, attempt: Attempt) -> Attempt:
        """The attempt as the runner is to get it. May raise `FailAttempt`."""

    def conclude(self, attempt: Attempt, outcome: Outcome) -> None:  # noqa: B027
        """Make the outcome of a prepared attempt fit to be reported."""


class FolderAccess(Access):
    gap = 0.1

    def __init__(self, file_wait: float, own: Attempt) -> None:
        self._pool, self._file_wait = own["pull"]["pool"], file_wait

    def read(self, name: str) -> bytes | None:
        path = f"{self._pool}/{name}"
        # Opening a folder makes NFS look again whether its files were replaced.
        with contextlib.suppress(FileNotFoundError):
            os.close(os.open(os.path.dirname(path), os.O_RDONLY))
        for _ in range(2):
            with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
                return file.read()
            if not shared_folder.shows(path):
                break
        return None

    def write(self, name: str, data: bytes) -> None:
        path = f"{self._pool}/{name}"
        if not os.path.isdir(os.path.dirname(path)):
            # Not `makedirs`: a pool that was removed must not come back to life.
            parts = name.split("/")
            for depth in range(1, len(parts)):
                with contextlib.suppress(FileExistsError):
                    os.mkdir("/".join([self._pool, *parts[:depth]]))
        with open(f"{path}.part", "wb") as file:
            file.write(data)
        os.rename(f"{path}.part", path)

    def claim(self, name: str, data: bytes) -> bool:
        return shared_folder.claim(f"{self._pool}/{name}", data)

    def prepare(self, attempt: Attempt) -> Attempt:
        if problem := on_node.unseen(attempt, self._file_wait):
            raise FailAttempt("setup", f"on node {os.uname().nodename}, {problem}")
        return attempt
