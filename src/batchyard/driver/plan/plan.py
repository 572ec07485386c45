"""What a real run and a dry run share: the graph, the jobs chosen from it, and their judge."""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec import structs

from batchyard.backends.base import Context
from batchyard.core.pool import Demand
from batchyard.core.report import Report
from batchyard.core.spec import JobSpec, files_of, matcher
from batchyard.journal.lock import boot_id
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import Record
from batchyard.runtime.protocol import is_url
from batchyard.storage.contents import Contents
from batchyard.storage.listings import Listings

from ..observer import RunSettings
from ..reuse.checker import Judge
from .admission import Admission
from .destinations import Destination, Destinations


class Planning:
    def __init__(self, journal: JournalReader, settings: RunSettings, context: Context) -> None:
        layout = journal.layout
        self.reports, self.earlier = settings.reports, settings.earlier
        self.has_other_files = settings.has_other_files
        self.stored = journal.jobs()
        listings = Listings(layout.made_names, context.read_only)
        self.contents = Contents(layout.absolute, journal.files(boot_id()), listings)
        self.destinations = Destinations(settings.find_target, context)
        self.admission = Admission(layout, self.destinations, self.contents)
        self.graph = self.admission.graph
        forced = matcher(settings.force)
        self.judge = Judge(
            self.graph,
            self.contents,
            journal,
            self.reports,
            forced,
            settings.earlier,
            self.admission.versions,
        )
        left = {attempt.job: attempt for attempt in journal.open_attempts()}
        self.left = (
            {name: left[number] for name, (number, _) in self.stored.items() if number in left}
            if left
            else {}
        )
        """By job name, the attempts that earlier drivers left and this one has not taken over."""
        self._absolute, self._listings = layout.absolute, layout.listings
        self._only, self._left_out = settings.only, settings.left_out
        self._is_wanted = matcher(settings.only)

    def take(self, specs: Sequence[JobSpec], faults: Sequence[str] = ()) -> list[int]:
        """Admit jobs. Returns those that join the run, parents first, each with a report."""
        graph = self.graph
        new = self.admission.admit(specs, faults, self.left)
        if self._only:
            wanted = (job for job in new if self._may_be_wanted(graph.jobs[job]))
            jobs = [job for job in graph.with_ancestors(wanted) if job not in self.reports]
        else:
            jobs = graph.order[new.start :]
        if self._left_out:
            jobs = [job for job in jobs if job not in self._left_out]
        for job in jobs:
            self.reports[job] = Report(graph.jobs[job].name)
        # What an earlier `run()` listed of a removed Temp may have been made again since.
        for job in jobs if self._listings else ():
            for _, file, path in files_of(graph.jobs[job].outputs):
                if file.directory and not is_url(where := self._absolute(path)):
                    self._listings.pop(where, None)
        return jobs

    def _may_be_wanted(self, spec: JobSpec) -> object:
        stem = spec.name.rstrip("./") + "/"
        if spec.expand and any(pattern.startswith(stem) for pattern in self._only):
            return True
        return self._is_wanted(spec.name)

    def studies(self, job: int, paths: Sequence[str]) -> dict[str, Callable[[], object]]:
        """The slow work, by name, after which the judge can tell what `paths` hold."""
        urls = {path for path in paths if is_url(self._absolute(path))}
        work: dict[str, Callable[[], object]] = {
            path: partial(self.contents.study, path) for path in paths if path not in urls
        }
        if urls:
            work[f"urls://{job}"] = self.admission.use_buckets().study(self.graph.jobs[job], urls)
        return work

    def place(self, spec: JobSpec, record: Record | None) -> tuple[Destination, Demand]:
        """Where a job runs and what it asks for: more memory, if it needed that last time."""
        destination, demand = self.admission.placements[spec.options]
        is_doubled = not spec.options.later_memory
        if is_doubled and record and record.memory and record.memory[0] == demand.memory:
            capacity = destination.capacity
            worked = min(record.memory[1], capacity.memory, capacity.most_memory)
            demand = structs.replace(demand, memory=max(worked, demand.memory))
        return destination, demand

    def record_of(self, name: str) -> bytes | None:
        row = self.stored.get(name)
        return row[1] if row else None
