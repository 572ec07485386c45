"""Decides what of a batch's workdirs can go. It changes nothing."""

import os
from collections.abc import Iterator
from enum import StrEnum
from functools import cached_property

from msgspec import Struct

from batchyard.core.errors import explained
from batchyard.core.states import DONE, State
from batchyard.core.units import counted
from batchyard.driver.inherited import finished_work
from batchyard.driver.moved import MovedInputs, may_hold
from batchyard.journal.history import History, PastAttempt
from batchyard.journal.lock import boot_id
from batchyard.runtime.base.workdir import FolderWorkdir
from batchyard.runtime.protocol import is_url
from batchyard.runtime.transfer import log_uploads
from batchyard.runtime.transfer.transfers import Transfers
from batchyard.storage.contents import Contents
from batchyard.storage.temps import Stock, temp_folder_of

from .spared import irreplaceable, needed_elsewhere
from .targets import transfers_for
from .views import BucketView, WorkdirView

_FILES = ("scratch", "outputs", log_uploads.KEPT)
"""What an attempt's folder holds beside its logs."""
_COPIES = frozenset({"downloads", "inputs", "runtime"})
_NOT_OF_A_BACK_END = _COPIES.union(
    ("attempts", "blobs", "checkpoints", "debug", "images", "jobs", "packages", "partials", "temp")
)


class Kind(StrEnum):
    ATTEMPTS = "attempts"
    TEMPS = "temps"
    OTHER = "other"


class Piece(Struct, gc=False):
    """Files or folders that `clean` can remove, and that it counts as one."""

    kind: Kind
    view: WorkdirView
    names: list[str]
    size: int
    stock: Stock | None = None
    job: int = 0
    """With `stock`: the job whose Temps these are."""

    @property
    def location(self) -> str:
        return f"{self.view.location}/{self.names[0]}"


class Survey:
    """What `clean` can remove from a batch's workdirs, and what it keeps."""

    def __init__(self, history: History, has_driver: bool) -> None:
        self.pieces: list[Piece] = []
        self.records: list[Piece] = []
        """The back ends' records. Only they remove them, as a record may stand for a queue."""
        self.kept: list[str] = []
        """What stays that one might expect to go, and why."""
        self.faults: list[str] = []
        layout = self._layout = history.layout
        run = history.last_run()
        self.jobs = {job.id: job for job in history.every_job()}
        self.unfinished = run.tally.count(*set(State) - DONE) if run else 0
        """How many jobs of the last run did not succeed."""
        reports = (
            history.reports(run.id, most_failed=self.unfinished) if run and self.unfinished else {}
        )
        self._failed = [r for _, r in reports.values() if r.state is State.FAILED and r.key]
        self._targets = history.every_target()
        known = history.files(boot_id())
        self._contents = Contents(layout.absolute, known)
        self._history = history
        self.has_earlier_results = history.has_earlier_results()
        self._moved = MovedInputs(layout, known)
        self._on_clusters = [p for p in known if p.startswith("ssh://") and not known[p][2]]
        self._attempts = {self._name(layout.attempt(a.key)): a for a in history.every_attempt()}
        self._live_run = run.id if run and has_driver else None
        started = (a for a in self._attempts.values() if a.status not in ("unstarted", "withdrawn"))
        self._latest = {*{attempt.job: attempt.key for attempt in started}.values()}
        self._latest.update(job.record.key for job in self.jobs.values() if job.record)
        left = history.open_attempts()
        self._unpublished = {attempt.job for attempt in left}
        finished = [] if has_driver else finished_work(history, left)
        outputs = (made for outcome in finished for made in outcome.get("outputs", ()))
        self._files = [*known, *(layout.rebased(m[0]) for m in outputs if m)]
        running = len(left) - len(finished)
        if has_driver:
            self.kept.append("temporary files and this run's attempts: the batch is running")
        elif running:
            self.kept.append(
                f"temporary files: the last driver left {counted(running, 'attempt')}; run "
                "the batch again to collect them, or `batchyard cancel` it"
            )
        elif left:
            self.kept.append(
                f"what a run needs to collect {counted(len(left), 'finished attempt')}"
            )
        self._may_remove_temps = not (has_driver or running)
        self._may_remove_others = not (has_driver or left)
        self._look_at(WorkdirView(FolderWorkdir(layout.workdir), self._contents))
        for prefix in layout.prefixes():
            try:
                transfers = transfers_for(layout, prefix, self._targets)
                self._look_at(BucketView(prefix, transfers, self._contents))
            except OSError as error:
                self.faults.append(f"cannot clean the workdir {explained(error)}")

    def _look_at(self, view: WorkdirView) -> None:
        if not (folders := set(view.workdir.names(""))):
            return
        self.pieces += self._old_attempts(view)
        if self._may_remove_temps:
            self.pieces += self._temps(view)
        if self._may_remove_others:
            self.pieces += self._others(view)
            for folder in sorted(folders - _NOT_OF_A_BACK_END):
                if size := sum(view.workdir.sizes(folder, 0).values()):
                    self.records.append(Piece(Kind.OTHER, view, [folder], size))

    def _name(self, location: str) -> str:
        return location[len(self._layout.workdir) + 1 :]

    def _old_attempts(self, view: WorkdirView) -> Iterator[Piece]:
        """An attempt that the journal does not know may be anybody's, and stays."""
        parts = view.workdir.sizes("attempts", 4)
        for name, size in view.workdir.sizes("attempts", 3).items():
            attempt = self._attempts.get(name)
            if attempt is None or attempt.status is None or attempt.run == self._live_run:
                continue
            names = [name]
            if attempt.key in self._latest:
                names = [f"{name}/{part}" for part in _FILES if f"{name}/{part}" in parts]
                size = sum(parts[each] for each in names)
            if names and not self._holds_an_input(view, attempt):
                yield Piece(Kind.ATTEMPTS, view, names, size)

    def _holds_an_input(self, view: WorkdirView, attempt: PastAttempt) -> bool:
        folder = self._layout.attempt(attempt.key)
        if is_url(view.location):
            return self._holds_a_clusters_input(view, attempt, self._name(folder))
        if is_held := self._moved.may_be_in(attempt, f"{folder}/scratch", f"{folder}/outputs"):
            self._keep_for_input(self._layout.relative(folder), attempt)
        return is_held

    def _keep_for_input(self, folder: str, attempt: PastAttempt) -> None:
        name = self.jobs[attempt.job].name
        self.kept.append(f'{folder}: job "{name}" may have moved an input there')

    @cached_property
    def _lost_on_clusters(self) -> list[str]:
        """The user's files there that are gone, and all directories, as any may have lost one."""
        raw = (url for url in self._on_clusters if not temp_folder_of(url))
        return [url for url in raw if url.endswith("/") or not self._exists(url)]

    def _holds_a_clusters_input(self, view: WorkdirView, attempt: PastAttempt, name: str) -> bool:
        """Jobs use a cluster's files in place, so they can move them into the workdir there."""
        if attempt.status == "ok" or not self._on_clusters:
            return False
        folder, own = f"{view.location}/{name}", ("scratch/", "outputs/")
        held = {
            url: modified
            for url, modified in view.times(name).items()
            if name.startswith("jobs/") or url[len(folder) + 1 :].startswith(own)
        }
        if is_held := bool(held) and may_hold(attempt, held, self._lost_on_clusters):
            self._keep_for_input(folder, attempt)
        return is_held

    def _temps(self, view: WorkdirView) -> Iterator[Piece]:
        if not (sizes := view.workdir.sizes("temp", 2)):
            return
        layout = self._layout
        needed = needed_elsewhere(layout, view.location, self._files, self._failed)
        for number, path in irreplaceable(self._history, set(self._files), self._exists).items():
            name = self._name(layout.absolute(layout.temp(self.jobs[number].name)))
            needed[name] = f'they could not be made again, as "{path}" is gone'
        for job in self.jobs.values():
            folder = layout.temp(job.name)
            if (name := self._name(layout.absolute(folder))) not in sizes:
                continue
            if job.id in self._unpublished:
                continue  # Some of its Temps may be from the unpublished attempt.
            if name in needed:
                self.kept.append(f'the Temps of "{job.name}": {needed[name]}')
            elif (stock := view.stock(name, folder)).is_spent:
                continue
            elif stock.is_edited(view.contents, (job.record and job.record.removed) or ()):
                where = layout.relative(stock.location)
                self.kept.append(f'the Temps of "{job.name}": they were altered, in {where}')
            else:
                yield Piece(Kind.TEMPS, view, [name], stock.size, stock, job.id)

    @cached_property
    def _transfers(self) -> Transfers:
        return transfers_for(self._layout, "", self._targets)

    def _exists(self, path: str) -> bool:
        if not is_url(path):
            return os.path.exists(self._layout.absolute(path))
        try:
            return bool(self._transfers.stat(path) or self._transfers.page(path + "/")[0])
        except OSError:
            return False

    def _others(self, view: WorkdirView) -> Iterator[Piece]:
        sizes = self._spare_blobs(view) | self._spent_checkpoints(view)
        for folder in sorted(_COPIES):
            sizes |= view.workdir.sizes(folder, 0)
        if is_url(view.location):
            sizes |= self._lost_folders(view)
        return (Piece(Kind.OTHER, view, [name], size) for name, size in sizes.items())

    def _lost_folders(self, view: WorkdirView) -> dict[str, int]:
        """The folders of lost attempts stay, so that their paths stay taken. Here they are emptied."""
        sizes = view.workdir.sizes("jobs", 1)
        for attempt in self._attempts.values() if sizes and self._on_clusters else ():
            home = self._name(self._layout.home(self.jobs[attempt.job].name))
            for name in [name for name in sizes if name.startswith(home)]:
                if self._holds_a_clusters_input(view, attempt, name):
                    del sizes[name]
        return sizes

    def _spare_blobs(self, view: WorkdirView) -> dict[str, int]:
        """The blobs that are no job's result. A call's blobs are written again when it must run."""
        jobs = self.jobs.values()
        if not is_url(view.location) and any(job.state == "failed" for job in jobs):
            return {}  # `debug` needs the call that failed.
        results = {job.record.result["digest"] for job in jobs if job.record and job.record.result}
        blobs = view.workdir.sizes("blobs", 2).items()
        return {name: size for name, size in blobs if name.rpartition("/")[2] not in results}

    def _spent_checkpoints(self, view: WorkdirView) -> dict[str, int]:
        sizes, spent = view.workdir.sizes("checkpoints", 2), {}
        for job in self.jobs.values() if sizes else ():
            name = self._name(self._layout.checkpoints(job.name))
            if name in sizes and job.state in DONE:
                spent[name] = sizes[name]
            elif sizes.get(name):
                self.kept.append(f'the checkpoint of "{job.name}": it has not finished')
        return spent
