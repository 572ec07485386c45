"""The driver's part in what has to do with URLs. A batch that has none never imports this."""

import contextlib
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from batchyard.core.errors import nearest
from batchyard.core.graph import Graph
from batchyard.core.report import UNSETTLED, Report
from batchyard.core.spec import COPY, FileSpec, JobSpec, files_of
from batchyard.core.units import format_size, parse_duration
from batchyard.journal.layout import Layout
from batchyard.readers.buckets import read_buckets, with_defaults
from batchyard.runtime import protocol
from batchyard.runtime.base import files
from batchyard.runtime.base.errors import CallFailed
from batchyard.runtime.base.loop import ThreadPool
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.filesystems.base import split
from batchyard.runtime.protocol import is_url, scheme_of
from batchyard.runtime.transfer.downloads import folder_of
from batchyard.runtime.transfer.transfers import Transfers
from batchyard.storage.contents import Contents
from batchyard.storage.publishing import NotWhole, Publisher
from batchyard.storage.remote import Remote
from batchyard.storage.remote_publishing import Delivery, RemotePublisher

from .destinations import Destination

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Attempt, Outcome, Staging, Start

    from ..reuse.checker import Plan
    from ..state import Live

_MOST_SUGGESTIONS = 5
_MOVERS = 16


class Buckets:
    def __init__(
        self, layout: Layout, graph: Graph, contents: Contents, destinations: Iterable[Destination]
    ) -> None:
        self._layout, self._graph, self._contents = layout, graph, contents
        settings = read_buckets(layout.root, os.environ)
        for destination in destinations:
            settings = with_defaults(settings, destination.backend.bucket_settings())
        self._filesystems = FileSystems(settings)
        self._remote = Remote(Transfers(self._filesystems), *contents.records, layout.listings)
        contents.remote = self._remote
        self.movers = ThreadPool(_MOVERS)
        self._moving: set[Transfers] = set()
        self._libraries = [path for path in sys.path if path.endswith("-packages")]
        self._readers: dict[str, list[int]] = {}
        self._indexed = 0
        self._progress: dict[str, tuple[int, int]] = {}

    # Before the run

    def faults(self, workdirs: Iterable[str], unfinished: Collection[str]) -> Iterator[str]:
        """Look at all URLs in the graph at once, and say what is wrong."""
        jobs, remote = self._graph.jobs, self._remote
        for workdir in workdirs:
            try:
                remote.transfers.page(workdir.rstrip("/") + "/")
            except CallFailed as error:
                yield f"workdir {error}"
        inputs = [
            (jobs[j], f, path) for path, (j, f) in self._graph.sources.items() if is_url(path)
        ]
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
                # What is wrong with a whole bucket is said once.
                kind = (split(path)[0], str(error).partition('": ')[2] or str(error))
                if kind not in errors:
                    errors.add(kind)
                    yield spec.fault(f"{what} {error}")
                continue
            if what == "input" and not seen and not file.optional:
                missing += 1
                hint = self._hint(path, file) if missing <= _MOST_SUGGESTIONS else ""
                yield spec.fault(f'input "{path}" does not exist, and no job makes it{hint}')
            elif what == "output" and file.directory and spec.name not in unfinished:
                names = [f"{path}/{name}" for name in remote.listings.get(path, ())]
                is_full = any(url[-1] != "/" and not remote.was_ours(url) for url in names)
                if is_full and not remote.was_ours(path + "/"):
                    yield spec.fault(
                        f'directory output "{path}/" would replace objects that this batch did '
                        "not make; move them away, or choose another place"
                    )

    def _hint(self, url: str, file: FileSpec) -> str:
        folder, _, name = url.rpartition("/")
        try:
            if not file.directory and self._remote.transfers.page(url + "/")[0]:
                return "; there is a directory of that name, so end it in /"
            entries = self._remote.transfers.page(folder + "/")[0] if split(url)[1] else []
        except CallFailed:
            return ""
        names = {entry.location[len(folder) + 1 :].partition("/")[0] for entry in entries}
        return "; it is a file, so drop the /" if name in names else nearest(name, names)

    # Judging

    def study(self, spec: JobSpec, paths: Iterable[str]) -> Callable[[], None]:
        """The work that lets `Contents.look` answer for `paths`, which are a job's URLs."""
        directories = {p for _, f, p in files_of(spec.inputs + spec.outputs) if f.directory}
        self._remote.want(self._layout.absolute(p) + "/" * (p in directories) for p in paths)
        return self._remote.study

    # Attempts

    def workdir_of(self, spec: JobSpec, destination: Destination) -> str:
        """The batch's own prefix in the job's workdir, or "" if that is not in a bucket."""
        workdir = destination.bucket_workdir(spec.options)
        return workdir and self._layout.prefix_in(workdir)

    def _destinations(self, spec: JobSpec, workdir: str) -> list[tuple[str, str]]:
        """For each output, its path and where this attempt's would go."""
        layout = self._layout
        return [
            (path, layout.in_workdir(path, workdir) + "/" * file.directory)
            for _, file, path in files_of(spec.outputs)
        ]

    def copied(self, spec: JobSpec, plan: "Plan", key: str) -> "Outcome | None":
        """The outcome of a `save` within one service, which needs no process: publishing copies."""
        if not spec.inputs[0].items[0].path:
            return None
        paths = [path for _, _, path in files_of(spec.inputs)]
        urls = list(map(self._layout.absolute, paths))
        scheme = scheme_of(spec.outputs[0].items[0].path)
        seen = [plan.seen.get(path) for path in paths]
        if not scheme or scheme_of(urls[0]) != scheme or not all(seen):
            return None
        found = [(url, each) for url, each in zip(urls, seen, strict=True) if each]
        is_directory = found[0][1][1].startswith(files.DIRECTORY)
        if is_directory != spec.outputs[0].items[0].directory:
            return None
        outcome = protocol.outcome(key)
        outcome["outputs"] = [(url, digest) for url, (_, digest) in found]
        outcome["stamps"] = {url: stamp for url, (stamp, _) in found}
        return outcome

    def stage(self, attempt: "Attempt", spec: JobSpec, destination: Destination) -> None:
        """Tell an attempt what it must move before and after it runs, if anything."""
        layout, workdir = self._layout, self.workdir_of(spec, destination)
        urls = [read[0] for read in attempt.get("reads", ()) if is_url(read[0])]
        if not urls and not workdir:
            return
        orders: Staging = {"libraries": self._libraries, "cache": layout.downloads}
        if workdir:
            urls.append(workdir)
            orders["logs"] = private = layout.in_workdir(attempt["folder"], workdir)
            uploads = [
                None if not is_url(where) else f"{private}/outputs/{relative}"
                for (_, where), (relative, _, _) in zip(
                    self._destinations(spec, workdir), attempt.get("makes", ()), strict=True
                )
            ]
            if any(uploads):
                orders["outputs"] = uploads
            if "checkpoint" in attempt:
                attempt["checkpoint"] = layout.in_workdir(attempt["checkpoint"], workdir)
                settings = destination.settings_for(spec.options)
                if interval := getattr(settings, "checkpoint_interval", None):
                    orders["interval"] = parse_duration(interval)
        roots = {split(url)[0] for url in urls}
        if buckets := {
            name: dict(settings)
            for name, settings in self._filesystems.settings.items()
            if name in roots or name.endswith("://")
        }:
            orders["buckets"] = buckets
        attempt["staging"] = orders

    # Publishing

    def publication(
        self, spec: JobSpec, live: "Live", publisher: Publisher, tell: Callable[[str], None]
    ) -> tuple[Callable[[], None], Callable[[], Any]] | None:
        """Two pieces of work: to publish, and once the journal has that, to clear up after.

        None where no URL is involved.
        """
        layout, workdir, outcome = (
            self._layout,
            self.workdir_of(spec, live.destination),
            live.outcome,
        )
        assert outcome
        made = outcome.get("outputs", ())
        deliveries = [
            Delivery(*place, each, file.stem)
            for place, each, (_, file, _) in zip(
                self._destinations(spec, workdir), made, files_of(spec.outputs), strict=True
            )
        ]
        if temps := [d.path for d in deliveries if d.path.startswith(layout.temp(spec.name))]:
            for path in temps:
                self._contents.forget(path)
            folder = layout.in_workdir(layout.temp(spec.name), workdir)
            layout.place_temps(spec.name, folder if workdir else "")
        remote = [d for d in deliveries if is_url(d.destination) or (d.made and is_url(d.source))]
        spent = [d.source for d in remote if d.made]
        if spec.script is COPY:
            ours = f"{workdir}/attempts/" if workdir else "/"
            spent = [source for source in spent if source.startswith(("/", ours))]
        if workdir and spec.options.checkpoint:
            spent.append(layout.in_workdir(layout.checkpoints(spec.name), workdir) + "/")
        if not remote and not spent:
            return None
        transfers, stamps = Transfers(self._filesystems, layout.workdir), outcome.get("stamps", {})
        self._moving.add(transfers)

        def publish() -> None:
            try:
                publishing = RemotePublisher(self._remote, transfers, publisher, tell)
                publishing.publish(deliveries, stamps, verify=live.inherited)
            except NotWhole:
                for _, _, path in files_of(spec.inputs):
                    self._contents.forget(path)  # It may be the source of a `save` that changed.
                raise
            finally:
                self._moving.discard(transfers)

        return publish, partial(transfers.flow.each, transfers.remove, spent)

    def stop(self) -> None:
        """Give up what is being moved. The next run publishes it."""
        for transfers in (*self._moving.copy(), self._remote.transfers):
            transfers.flow.stopped.set()

    def close(self, open_keys: list[str] | None) -> None:
        """As a back end's. Downloads stay while an attempt is left that could be reading one."""
        self.stop()
        if open_keys == []:
            with contextlib.suppress(OSError):
                files.remove(self._layout.downloads)

    # Downloads

    def dropping(self, job: int, reports: Mapping[int, Report]) -> Callable[[], object] | None:
        """The work that removes the downloads that `job`, now settled, was the last to read."""
        jobs, readers = self._graph.jobs, self._readers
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
        return (lambda: list(map(files.remove, folders))) if folders else None

    # Progress

    def heard(self, news: "Start") -> None:
        moved, size = self._progress[news["key"]] = news["moved"]
        if moved >= size:
            del self._progress[news["key"]]

    def progress(self, live: Mapping[str, Any]) -> str:
        """How far the transfers that are under way have come, or ""."""
        parts = [part for key, part in self._progress.items() if key in live]
        parts += [(each.flow.moved, each.flow.expected) for each in self._moving.copy()]
        moved, size = sum(part[0] for part in parts), sum(part[1] for part in parts)
        return f"moved {format_size(moved)} of {format_size(size)}" if size > moved else ""
