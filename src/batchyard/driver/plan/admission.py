"""Takes jobs into the graph, and finds every reason to refuse them before any starts."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from msgspec import structs

from batchyard.core.errors import InvalidInput, explained, nearest
from batchyard.core.graph import Graph
from batchyard.core.options import Options
from batchyard.core.pool import Demand
from batchyard.core.spec import COPY, STATE_FOLDER, FileSpec, JobSpec, files_of
from batchyard.journal.layout import Layout
from batchyard.runtime.protocol import is_url
from batchyard.storage.contents import Contents
from batchyard.storage.paths import Locator

from .destinations import Destination, Destinations
from .versions import Versions

if TYPE_CHECKING:
    from .buckets import Buckets

_MOST_SUGGESTIONS = 40


class NoBuckets:
    """Stands in for `Buckets` until a URL comes up, so that a plain run never imports that."""

    def copied(self, spec: JobSpec, plan: object, key: str) -> None: ...
    def stage(self, attempt: object, spec: JobSpec, destination: Destination) -> None: ...
    def publication(self, spec: JobSpec, live: object, publisher: object, tell: object) -> None: ...
    def dropping(self, job: int, reports: object) -> None: ...
    def heard(self, news: object) -> None: ...
    def stop(self) -> None: ...
    def close(self, open_keys: object) -> None: ...

    def progress(self, live: object) -> str:
        return ""


class Admission:
    def __init__(self, layout: Layout, destinations: Destinations, contents: Contents) -> None:
        locator = self._locator = Locator(layout.absolute, layout.relative)
        self.graph = Graph(locator.locate, locator.follow)
        self._layout = layout
        self._destinations = destinations
        self._contents = contents
        self.placements: dict[Options, tuple[Destination, Demand]] = {}
        self._refusals: dict[Options, str] = {}
        self._defaulted: dict[Options, Options] = {}
        self._workdirs: dict[str, bool] = {}
        """Those in buckets, and whether to try each. A dry run needs no credentials for one."""
        self.versions = Versions()
        self.drops_temps = False
        """Whether any job has `keep_temps=False`."""
        self.buckets: Buckets | NoBuckets = NoBuckets()

    def use_buckets(self) -> "Buckets":
        if isinstance(self.buckets, NoBuckets):
            from .buckets import Buckets

            self.buckets = Buckets(self._layout, self.graph, self._contents, self._destinations)
        return self.buckets

    def admit(
        self,
        specs: Sequence[JobSpec],
        faults: Sequence[str] = (),
        unfinished: Collection[str] = (),
    ) -> range:
        """Returns the jobs' indexes, or raises all faults, after those already found.

        `unfinished` names the jobs that an earlier driver may have been publishing.
        """
        graph = self.graph
        first, sources = len(graph.jobs), len(graph.sources)
        specs = self._with_defaults(self._with_overrides(specs))
        found = [*faults, *graph.extend(specs), *self._missing_inputs(sources)]
        for destination in self._destinations:
            for spec in specs if destination.provisioners else ():
                if provisioner := destination.provisioners.get(spec.options):
                    found += provisioner.clashes(spec)
        if self._locator.has_met_url or self._workdirs or self._layout.elsewhere:
            buckets = self.use_buckets()
            # Later the loop is running, and must not wait. A job then fails when its turn comes.
            if not first:
                found += buckets.faults(filter(self._workdirs.get, self._workdirs), unfinished)
        made, absolute = self._contents.made, self._layout.absolute
        for spec in specs if self._refusals else ():
            if spec.options in self._refusals and not spec.expand:
                found.append(spec.fault(self._refusals[spec.options]))
        # Nothing can be in the way in a folder that does not exist yet.
        writers = {
            job
            for folder, jobs in graph.output_folders.items()
            if jobs[-1] >= first and os.access(folder + "/", os.F_OK)
            for job in jobs
            if job >= first
        }
        for spec in map(graph.jobs.__getitem__, sorted(writers)):
            for _, file, path in files_of(spec.outputs):
                is_folder = not made(path) and os.access(absolute(path) + "/", os.F_OK)
                if is_folder and spec.name not in unfinished:
                    found += self._occupied(spec, file, path)
        if found:
            raise InvalidInput(*found)
        return range(first, len(graph.jobs))

    def _with_overrides(self, specs: Sequence[JobSpec]) -> Sequence[JobSpec]:
        tuned: dict[str, Destination] = {}
        for on in {spec.options.on for spec in specs}:
            with contextlib.suppress(InvalidInput):  # `_place` reports it.
                if (destination := self._destinations.named(on)).overrides:
                    tuned[on] = destination
        if not tuned:
            return specs
        return [
            structs.replace(
                spec, options=tuned[spec.options.on].overridden(spec.name, spec.options)
            )
            if spec.options.on in tuned and not spec.expand
            else spec
            for spec in specs
        ]

    def _with_defaults(self, specs: Sequence[JobSpec]) -> Sequence[JobSpec]:
        defaulted, changes = self._defaulted, False
        for written in {spec.options for spec in specs}:
            if written not in defaulted:
                defaulted[written] = self._place(written)
            changes |= defaulted[written] != written
        if any(destination.backend.abilities.images for destination in self._destinations):
            return list(map(self._with_copies_here, specs))
        if not changes:
            return specs
        return [structs.replace(spec, options=defaulted[spec.options]) for spec in specs]

    def _with_copies_here(self, spec: JobSpec) -> JobSpec:
        """A `save` is not worth a machine in a cloud, and the driver publishes it anyway."""
        options = spec.options
        if spec.script is COPY:
            options = structs.replace(options, on="local")
            if options not in self._defaulted:
                self._defaulted[options] = self._place(options)
        return structs.replace(spec, options=self._defaulted[options])

    def _place(self, written: Options) -> Options:
        try:
            destination = self._destinations.named(written.on)
        except InvalidInput as error:
            if not written.on:
                raise
            self._refusals[written] = "; ".join(error.faults)
            return written
        options = written.over(destination.defaults)
        demand = Demand(options.cpu, options.memory_bytes, options.gpus, options.limit)
        destination.needs_gpus |= bool(options.gpus)
        self.drops_temps |= not options.keep_temps
        self.placements[options] = (destination, demand)
        try:
            settings = destination.settings_for(options)
            if workdir := destination.bucket_workdir(options):
                self._workdirs[workdir] = not destination.backend.context.read_only
        except ValueError as error:
            self._refusals[options] = f"settings: {error}"
            return options
        try:
            self.placements[options] = (destination, destination.grant(options, settings))
            tries = map(options.for_retry, range(options.steps + 1))
            refusals = (destination.backend.refusal(each, settings) for each in tries)
            refusal = next(filter(None, refusals), None) or destination.capacity.refusal(demand)
            refusal = refusal or self.versions.refusal(options, destination.backend.abilities)
        except ValueError as error:
            refusal = str(error)
        if refusal:
            self._refusals[options] = f'on target "{destination.target.name}", {refusal}'
        return options

    def _missing_inputs(self, first: int) -> Iterator[str]:
        missing = 0
        for path, (job, file) in islice(self.graph.sources.items(), first, None):
            where = self._layout.absolute(path)
            if is_url(where) or os.access(where + "/" * file.directory, os.R_OK):
                continue
            spec = self.graph.jobs[job]
            what = "file" if path in spec.options.files else "input"
            try:
                os.stat(where)
                cause = "is not a directory" if os.access(where, os.R_OK) else "cannot be read"
            except (FileNotFoundError, NotADirectoryError):
                if file.optional:
                    continue
                missing += 1
                cause = "does not exist, and no job makes it"
                if os.path.islink(where):
                    cause = f'is a link to "{os.readlink(where)}", which does not exist'
                elif missing <= _MOST_SUGGESTIONS:
                    cause += _similar(where)
            except OSError as error:
                cause = f"cannot be read ({explained(error).rpartition(': ')[2]})"
            yield spec.fault(f'{what} "{path}" {cause}')

    def _occupied(self, spec: JobSpec, file: FileSpec, path: str) -> Iterator[str]:
        """There is a folder that we did not make at the place of an output."""
        if is_url(path):
            return
        if not file.directory:
            yield spec.fault(
                f'output "{path}" is a folder; name a file, or end it in / for a directory'
            )
        elif not path.startswith(STATE_FOLDER + "/") and _has_entries(self._layout.absolute(path)):
            yield spec.fault(
                f'directory output "{path}/" would replace a folder whose contents this batch '
                "did not make; move that away, or choose another place"
            )


def _has_entries(folder: str) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except OSError:
        return True


def _similar(where: str) -> str:
    folder, name = os.path.split(where)
    if "*" in where:
        return "; a pattern is not expanded here, so list the files or name their directory"
    try:
        with os.scandir(folder) as entries:
            return nearest(name, [entry.name for entry in islice(entries, 500)])
    except OSError:
        return ""
