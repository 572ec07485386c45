"""The plan of a run: its graph, and the jobs chosen from it. A dry run has one too."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec import json, structs

from batchyard.backends.base import Context
from batchyard.core.errors import InvalidInput, explained
from batchyard.core.fingerprint import ABSENT
from batchyard.core.graph import Graph
from batchyard.core.pool import Demand
from batchyard.core.report import ForeseenReports, Report
from batchyard.core.spec import FileSpec, JobSpec, files_of, is_temp, matcher
from batchyard.core.specs import Specs
from batchyard.journal import workdir
from batchyard.journal.known_files import KnownFiles
from batchyard.journal.lock import boot_id
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import Record
from batchyard.runtime.base.errors import CallFailed, WouldBlock
from batchyard.runtime.protocol import is_url
from batchyard.storage.contents import Contents
from batchyard.storage.listings import Listings
from batchyard.storage.paths import Locator
from batchyard.storage.remembered import Remembered

from ..observer import RunSettings
from .destinations import Destination, Destinations
from .paths import missing_inputs, occupied_outputs
from .placements import Placements
from .stored import StoredJobs
from .versions import Versions

if TYPE_CHECKING:
    from ..software.software import Software
    from .buckets import Buckets


class Plan:
    """Accepts or refuses jobs, and holds what is known of them before they run."""

    def __init__(self, journal: JournalReader, settings: RunSettings, context: Context) -> None:
        layout = journal.layout
        self.reports = settings.reports
        self.known_files = KnownFiles(journal, boot := boot_id())
        listings = Listings(layout.made_names, context.read_only)
        # After a restart, a stamp may vouch for bytes that were lost.
        shared = "" if context.read_only else f"{layout.digests}/{boot}"
        self.contents = Contents(
            layout.absolute, self.known_files, listings, Remembered(boot), shared
        )
        self.destinations = Destinations(settings.find_target, context)
        self._locator = Locator(layout.absolute, layout.relative)
        self.graph = Graph(self._locator.locate, self._locator.follow)
        self.stored = StoredJobs(journal, self.graph)
        self.versions = Versions()
        self.placements = Placements(self.destinations, self.versions)
        self.buckets: Buckets | None = None
        """None until a URL comes up, so that a plain run never imports the transfer code."""
        self.software: Software | None = None
        """None until a job has provisions."""
        self._settings, self._context = settings, context
        left = {attempt.job: attempt for attempt in journal.open_attempts()}
        self.left = {name: left[job] for job, name in journal.names_of(sorted(left)).items()}
        """By job name, the attempts that earlier drivers left and this one has not taken over."""
        self._layout, self._is_dry = layout, context.read_only
        self._tell = context.tell
        self._only, self._left_out = settings.only, settings.left_out
        self._is_wanted, self.is_to_accept = matcher(settings.only), matcher(settings.accept)
        self.gone: dict[str, str] = {}
        """The required raw inputs that an earlier run read and that are gone, with their digests."""
        self._journal, self._has_begun = journal, False

    def admit(self, specs: Sequence[JobSpec], faults: Sequence[str] = ()) -> range:
        """Add jobs to the graph, and return their indexes. Raises `faults` and all others found."""
        graph, layout, placements = self.graph, self._layout, self.placements
        first, sources = len(graph.jobs), len(graph.sources)
        specs = placements.place(Specs.of(specs))
        found = [*faults, *graph.extend(specs)]
        if not self._has_begun:
            self.stored.match()
        needs_inputs = self._settings.to_lock is None
        found += missing_inputs(graph, layout, sources, self._may_be_gone) if needs_inputs else ()
        found += placements.clashes(specs)
        if self._locator.has_met_url or placements.bucket_workdirs or layout.elsewhere:
            from .clusters import reach_targets, strangers

            buckets = self._open_buckets()
            found += strangers(specs, placements, buckets.filesystems)
            if not (first or self._is_dry or found) and needs_inputs:
                reach_targets(specs, placements)
            # Jobs added later are not checked here, as the running loop must not block.
            if not first and needs_inputs:
                # A dry run needs no credentials for a workdir.
                workdirs = () if self._is_dry else placements.bucket_workdirs
                found += buckets.faults(graph, workdirs, self._may_be_gone, self._may_occupy)
        found += placements.refusals(specs)
        if any(destination.provisioners for destination in self.destinations):
            found += self._open_software().read(specs)
        found += occupied_outputs(graph, layout, self.contents, first, self._may_occupy)
        for job in range(first, len(graph.jobs)) if first and self._left_out else ():
            if any(parent in self._left_out for parent in graph.parents[job]):
                found.append(graph.jobs[job].fault("it needs a job that was refused"))
        if found:
            raise InvalidInput(*found)
        self._has_begun = True
        for warning in placements.warnings(specs):
            self._tell(warning)
        if not first:
            self._place_workdir()
        if self.buckets and placements.bucket_workdirs and not first:
            from .disks import disk_warnings

            remote = self.buckets.remote
            for warning in disk_warnings(specs, graph.sources, placements, layout.absolute, remote):
                self._tell(warning)
        return range(first, len(graph.jobs))

    def _may_be_gone(self, path: str) -> bool:
        """Whether an earlier run has read a missing input. If so, it is noted in `gone`."""
        held = self.contents.last_seen(path)
        if is_url(path):  # Only fingerprints have the digests of other people's objects.
            reader = self.graph.jobs[self.graph.sources[path][0]]
            record = self._journal.record(self.record_of(reader.name))
            held = json.decode(record.fingerprint).get(f'input "{path}"', "") if record else ""
        if held not in ("", ABSENT):
            self.gone[path] = held
        return path in self.gone

    def _may_occupy(self, spec: JobSpec) -> bool:
        """Whether the job's folders are or will be accepted, or were being published in a crash."""
        if spec.options.store and os.path.isdir(self._layout.restoring(spec.name)):
            return True
        record = self._journal.record(self.record_of(spec.name))
        return (
            spec.name in self.left or bool(record and record.accepted) or self.is_acceptable(spec)
        )

    def is_acceptable(self, spec: JobSpec) -> bool:
        """Whether `--accept` names the job, and its published outputs are there."""
        if not self.is_to_accept(spec.name):
            return False
        published = [(file, path) for _, file, path in files_of(spec.outputs) if not is_temp(path)]
        there = [self._is_there(file, path) for file, path in published]
        return any(there) and all(
            found or file.optional for found, (file, _) in zip(there, published, strict=True)
        )

    def _is_there(self, file: FileSpec, path: str) -> bool:
        if is_url(where := self._layout.absolute(path)):
            try:
                return bool(self.contents.look(path))
            except CallFailed:
                return False
            except WouldBlock:
                return True  # The job came up during the run. Its check will look.
        if os.path.isdir(where):
            return (file.directory or file.either) and bool(os.listdir(where))
        return not file.directory and os.path.exists(where)

    def _place_workdir(self) -> None:
        parents = sorted({each.backend.workdir_parent() for each in self.destinations} - {""})
        if len(parents) > 1:
            named = " and ".join(f'"{parent}"' for parent in parents)
            raise InvalidInput(f"a batch has one workdir, but its targets name {named}")
        if not parents or self._is_dry or workdir.is_in(self._layout, parents[0]):
            return
        if self.left:
            self._tell(f'the workdir moves to "{parents[0]}" once no attempt is unfinished')
            return
        try:
            workdir.move(self._layout, parents[0])
        except OSError as error:
            raise InvalidInput(
                f'cannot use the workdir "{parents[0]}": {explained(error)}'
            ) from None

    def _open_buckets(self) -> "Buckets":
        if self.buckets is None:
            from .buckets import Buckets

            self.buckets = Buckets(self._layout, self.contents, self.destinations)
        return self.buckets

    def _open_software(self) -> "Software":
        if self.software is None:
            from ..software.software import Software

            self.software = Software(self.placements, self._context, self._settings.locked)
            if self._settings.to_lock is not None:
                self._settings.to_lock.append(self.software)
        return self.software

    def take(self, specs: Sequence[JobSpec], faults: Sequence[str] = ()) -> list[int]:
        """Admit jobs. Returns those that join the run, parents first, each with a report."""
        graph = self.graph
        new = self.admit(specs, faults)
        if self._only:
            wanted = (job for job in new if self._may_be_wanted(graph.jobs[job]))
            jobs = graph.with_ancestors(wanted, but=self.reports)
        else:
            jobs = graph.order[new.start :]
        if self._left_out:
            jobs = [job for job in jobs if job not in self._left_out]
        if self.software:
            may_block = self._is_dry or not new.start
            self.software.settle(map(graph.jobs.__getitem__, jobs), may_block)
        if isinstance(self.reports, ForeseenReports):
            self.reports.add_new(jobs)
        else:
            names = map(graph.jobs.names.__getitem__, jobs)
            self.reports.update(zip(jobs, map(Report, names), strict=True))
        # Forget an earlier `run()`'s listings of removed Temps, which may be remade by now.
        for job in jobs if self._layout.listings else ():
            for _, file, path in files_of(graph.jobs[job].outputs):
                if file.directory and not is_url(where := self._layout.absolute(path)):
                    self._layout.listings.pop(where, None)
        return jobs

    def _may_be_wanted(self, spec: JobSpec) -> object:
        stem = spec.name.rstrip("./") + "/"
        if spec.expand and any(pattern.startswith(stem) for pattern in self._only):
            return True
        return self._is_wanted(spec.name)

    def studies(self, job: int, paths: Sequence[str]) -> dict[str, Callable[[], object]]:
        """The hashing and listing tasks, by name, after which `contents` knows more of `paths`."""
        contents = self.contents
        urls = {path for path in paths if is_url(self._layout.absolute(path))}
        work: dict[str, Callable[[], object]] = {
            path: partial(contents.study if path in contents.unread else contents.survey, path)
            for path in paths
            if path not in urls
        }
        if urls:
            work[f"urls://{job}"] = self._open_buckets().study(self.graph.jobs[job], urls)
        return work

    def place(self, spec: JobSpec, record: Record | None) -> tuple[Destination, Demand]:
        """Where a job runs and what it asks for: more memory, if it needed that last time."""
        destination, demand = self.placements[spec.options]
        is_doubled = not spec.options.later_memory
        if is_doubled and record and record.memory and record.memory[0] == demand.memory:
            capacity = destination.capacity
            worked = min(record.memory[1], capacity.memory, capacity.most_memory)
            demand = structs.replace(demand, memory=max(worked, demand.memory))
        return destination, demand

    def record_of(self, name: str) -> bytes | None:
        return self.stored.record(name)
