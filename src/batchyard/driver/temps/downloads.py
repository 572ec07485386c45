"""Removes downloaded inputs when no job needs them. A batch without URLs never imports this."""

import contextlib

from batchyard.core.report import UNSETTLED
from batchyard.core.spec import files_of
from batchyard.runtime.base import files
from batchyard.runtime.base.loop import Loop
from batchyard.runtime.protocol import is_url
from batchyard.runtime.transfer.downloads import folder_of

from ..state import RunState


class Downloads:
    """Tracks the unsettled readers of each input."""

    def __init__(self, state: RunState, loop: Loop) -> None:
        self._specs, self._reports, self._layout = state.specs, state.reports, state.layout
        self._loop = loop
        self._readers: dict[str, list[int]] = {}
        self._indexed = 0

    def settled(self, job: int) -> None:
        """Remove the downloads that `job` was the last to read."""
        jobs, readers, reports = self._specs, self._readers, self._reports
        for reader in range(self._indexed, len(jobs)):
            for _, _, path in files_of(jobs[reader].inputs):
                readers.setdefault(path, []).append(reader)
        self._indexed = len(jobs)
        folders = []
        for _, _, path in files_of(jobs[job].inputs):
            left = readers.get(path, [])
            while left and (left[-1] not in reports or reports[left[-1]].state not in UNSETTLED):
                left.pop()
            if not left and is_url(url := self._layout.absolute(path)):
                folders.append(folder_of(self._layout.downloads, url))
        if folders:
            self._loop.offload(lambda: list(map(files.remove, folders)), lambda _: None)

    def remove_all(self) -> None:
        with contextlib.suppress(OSError):
            files.remove(self._layout.downloads)
