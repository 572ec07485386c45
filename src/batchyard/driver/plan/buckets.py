"""A run's access to buckets and other URLs. A batch that has none never imports this."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator

from batchyard.core.errors import nearest_file
from batchyard.core.graph import Graph
from batchyard.core.spec import FileSpec, JobSpec, files_of
from batchyard.core.units import format_size
from batchyard.journal.layout import Layout
from batchyard.readers.buckets import read_buckets, with_defaults
from batchyard.runtime.base.errors import CallFailed
from batchyard.runtime.base.loop import ThreadPool
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.filesystems.base import split
from batchyard.runtime.protocol import is_url
from batchyard.runtime.transfer.transfers import Transfers
from batchyard.storage.contents import Contents
from batchyard.storage.remote import Remote

from .destinations import Destination

_MOST_SUGGESTIONS = 5
_THREADS = 16


class Buckets:
    """The file systems behind a run's URLs, and what has been listed of them."""

    def __init__(
        self, layout: Layout, contents: Contents, destinations: Iterable[Destination]
    ) -> None:
        self._layout = layout
        settings = read_buckets(layout.root, os.environ)
        for destination in destinations:
            settings = with_defaults(settings, destination.backend.bucket_settings())
        self.filesystems = FileSystems(settings)
        self.remote = Remote(Transfers(self.filesystems), *contents.records, layout.listings)
        contents.remote = self.remote
        self.threads = ThreadPool(_THREADS)
        self.active: set[Transfers] = set()
        """The transfers that the driver itself is making."""
        self.libraries = [path for path in sys.path if path.endswith("-packages")]
        """Where an attempt can import the clouds' SDKs from."""

    def faults(
        self,
        graph: Graph,
        workdirs: Iterable[str],
        may_be_gone: Callable[[str], bool],
        may_occupy: Callable[[JobSpec], bool],
    ) -> Iterator[str]:
        """List all URLs of the graph in bulk, and yield a fault for each that cannot be used."""
        jobs, remote = graph.jobs, self.remote
        for workdir in workdirs:
            try:
                remote.transfers.page(workdir.rstrip("/") + "/")
            except CallFailed as error:
                yield f"workdir {error}"
        inputs = [(jobs[j], f, path) for path, (j, f) in graph.sources.items() if is_url(path)]
        outputs = [
            (spec, file, path)
            for spec in jobs
            for _, file, path in files_of(spec.outputs)
            if is_url(path)
        ]
        remote.want(path + "/" * file.directory for _, file, path in inputs + outputs)
        remote.study()
        errors: set[tuple[str, str]] = set()
        missing = 0
        for index, (spec, file, path) in enumerate(inputs + outputs):
            what = "input" if index < len(inputs) else "output"
            try:
                seen = remote.look(path, path)
            except CallFailed as error:
                # An error that concerns a whole bucket is reported once.
                kind = (split(path)[0], str(error).partition('": ')[2] or str(error))
                if kind not in errors:
                    errors.add(kind)
                    yield spec.fault(f"{what} {error}")
                continue
            if what == "input" and not seen and not file.optional and not may_be_gone(path):
                missing += 1
                hint = self._hint(path, file) if missing <= _MOST_SUGGESTIONS else ""
                yield spec.fault(f'input "{path}" does not exist, and no job makes it{hint}')
            elif what == "output" and file.directory and not may_occupy(spec):
                names = [f"{path}/{name}" for name in remote.listings.get(path, ())]
                is_full = any(url[-1] != "/" and not remote.was_ours(url) for url in names)
                if is_full and not remote.was_ours(path + "/"):
                    yield spec.fault(
                        f'directory output "{path}/" would replace objects that this batch did '
                        "not make; move them away, choose another place, or keep them as the "
                        "job's result with --accept"
                    )

    def _hint(self, url: str, file: FileSpec) -> str:
        folder, _, name = url.rpartition("/")
        try:
            if not file.directory and self.remote.transfers.page(url + "/")[0]:
                return "; there is a directory of that name, so end it in /"
            entries = self.remote.transfers.page(folder + "/")[0] if split(url)[1] else []
        except CallFailed:
            return ""
        names = {entry.location[len(folder) + 1 :].partition("/")[0] for entry in entries}
        return "; it is a file, so drop the /" if name in names else nearest_file(name, names)

    def study(self, spec: JobSpec, paths: Iterable[str]) -> Callable[[], None]:
        """The task that lets `Contents.look` answer for `paths`, which are a job's URLs."""
        directories = {p for _, f, p in files_of(spec.inputs + spec.outputs) if f.directory}
        self.remote.want(self._layout.absolute(p) + "/" * (p in directories) for p in paths)
        return self.remote.study

    def stop(self) -> None:
        """Abandon the driver's own transfers. The next run publishes those outputs."""
        for transfers in (*self.active.copy(), self.remote.transfers):
            transfers.flow.stopped.set()

    def progress(self, of_attempts: Iterable[tuple[int, int]]) -> str:
        """How far the driver's and the attempts' transfers have come, or "" if none is running."""
        own = [(each.flow.moved, each.flow.expected) for each in self.active.copy()]
        parts = [*of_attempts, *own]
        moved, size = sum(part[0] for part in parts), sum(part[1] for part in parts)
        return f"moved {format_size(moved)} of {format_size(size)}" if size > moved else ""
