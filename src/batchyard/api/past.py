"""`load`: what a batch's runs have left, read without its script."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from batchyard.core.errors import BatchyardError, InvalidInput, nearest
from batchyard.core.report import UNPUBLISHED, UNSETTLED
from batchyard.core.states import DONE
from batchyard.inspecting.results import Entry, entries_of, log_of, matching, table_of
from batchyard.journal.layout import Layout, folder_name, layouts_in
from batchyard.journal.reader import JournalReader
from batchyard.runtime.protocol import is_url

from .exits import no_tracebacks, without_traceback
from .files import PathLike, Url
from .job import NoSuchOutput, NotRun, error_of, result_of


class NoSuchJob(InvalidInput, KeyError):
    pass


class PastJob:
    """A job as it stood when it was looked up.

    >>> job = batchyard.load("sweep")["train/3"]  # doctest: +SKIP
    >>> job.state, job.arguments, job.result()  # doctest: +SKIP
    ('succeeded', 'train(lr=0.1)', 0.93)
    """

    __iter__ = None

    def __init__(self, layout: Layout, entry: Entry) -> None:
        self._layout, self._entry, self._report = layout, entry, entry.report

    def __repr__(self) -> str:
        return f'<job "{self.name}": {self.state}>'

    @property
    def name(self) -> str:
        return self._report.name

    @property
    def state(self) -> str:
        return self._report.state.value

    @property
    def arguments(self) -> str:
        return str(self._entry.shown or "")

    def _require_done(self) -> None:
        if self._report.state in UNSETTLED:
            cause = (
                f'job "{self.name}" has not finished: it is {self.state}; look it up again later'
            )
            raise without_traceback(NotRun(cause))
        if self._report.state not in DONE:
            raise without_traceback(error_of(self._report))

    def result(self) -> Any:
        """A Python job's return value, or None for a shell job. It is loaded from a pickle."""
        self._require_done()
        return result_of(self._layout, self._report, bool(self._entry.shown))

    def log(self, stream: Literal["stdout", "stderr"] = "stdout") -> str:
        """What its last attempt printed."""
        return log_of(self._layout, self._report, stream)

    @property
    def outputs(self) -> dict[str, Any]:
        """By name: a path or a URL, or a list or dict of them if it was declared so."""
        self._require_done()
        record = self._entry.record
        if self._report.why == UNPUBLISHED:
            cause = f'job "{self.name}" finished after its driver had gone; {UNPUBLISHED}'
            raise without_traceback(NotRun(cause))
        if record and record.outputs and record.declared is None:
            cause = f'job "{self.name}" last ran with batchyard 0.1, which kept no names of outputs'
            raise without_traceback(
                BatchyardError(f"{cause}; run its batch once more, which reuses it")
            )
        if not (record and record.declared):
            return {}
        self._layout.place_temps(self.name, record.temps)
        return {name: self._located(paths) for name, paths in record.declared.items()}

    def _located(self, paths: Any) -> object:
        if isinstance(paths, dict):
            return dict(zip(paths["keys"], map(self._located, paths["items"]), strict=True))
        if isinstance(paths, list):
            return list(map(self._located, paths))
        where = self._layout.absolute(paths)
        return Url(where) if is_url(where) else Path(where)

    def __getitem__(self, name: str) -> Any:
        if name not in (outputs := self.outputs):
            hint = nearest(str(name), outputs) or f"; it has {', '.join(outputs) or 'none'}"
            raise without_traceback(NoSuchOutput(f'job "{self.name}" has no output "{name}"{hint}'))
        return outputs[name]


class PastBatch:
    """A batch's jobs by name. Each look-up gives them as they are at that moment.

    >>> past = batchyard.load("sweep")  # doctest: +SKIP
    >>> best = max(past.jobs("train"), key=lambda job: job.result())  # doctest: +SKIP
    """

    def __init__(self, name: str, layout: Layout) -> None:
        self._name, self._layout = name, layout
        self._by_name: dict[str, Entry] = {}
        self._run: str | None = None
        """The token of the last run when `_by_name` was read. A job settles once in a run."""

    def __repr__(self) -> str:
        return f'<past batch "{self._name}" in "{self._layout.root}">'

    def _read(self, pattern: str | None = None, earlier: bool = False) -> list[Entry]:
        with no_tracebacks():
            entries = entries_of(self._layout)
            self._by_name = {entry.report.name: entry for entry in entries}
            entries = [entry for entry in entries if earlier or entry.is_current]
            return matching(entries, [] if pattern is None else [pattern])

    def __contains__(self, name: str) -> bool:
        with no_tracebacks(), JournalReader(self._layout) as journal:
            run = last.token if (last := journal.last_run()) else None
        known = self._by_name.get(name) if run == self._run else None
        if not known or known.report.state in UNSETTLED:
            self._read()
            self._run = run
        return name in self._by_name

    def __getitem__(self, name: str) -> PastJob:
        """The job of this name in any run, or the only one that this pattern matches."""
        if name in self:
            return PastJob(self._layout, self._by_name[name])
        try:
            job, *others = self.jobs(name)
        except InvalidInput as error:
            raise without_traceback(NoSuchJob(f'batch "{self._name}": {error}')) from None
        if others:
            cause = f'"{name}" matches {len(others) + 1:,} jobs, such as "{job.name}"'
            raise without_traceback(NoSuchJob(f'{cause}; name one, or call jobs("{name}")'))
        return job

    def __iter__(self) -> Iterator[PastJob]:
        return iter(self.jobs())

    def jobs(self, pattern: str | None = None, *, earlier: bool = False) -> list[PastJob]:
        """Those of the last run that match. `earlier` adds the jobs that it no longer had."""
        return [PastJob(self._layout, entry) for entry in self._read(pattern, earlier)]

    def table(self, pattern: str | None = None, *, earlier: bool = False) -> list[dict[str, Any]]:
        """A row for each of `jobs`: name, state, arguments, result, time and `arguments.NAME`."""
        return table_of(self._read(pattern, earlier), partial(result_of, self._layout))


def load(name: str, folder: PathLike = ".") -> PastBatch:
    """The batch of this name that has run in `folder`. It only reads, also beside a live driver.

    >>> pandas.DataFrame(batchyard.load("sweep").table("train"))  # doctest: +SKIP
    """
    root, names = os.path.realpath(folder), []
    with no_tracebacks():
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise InvalidInput(f"a batch's name must be a line of text: {name!r}")
        layouts = layouts_in(root)
        named = [each for each in layouts if each.folder.endswith(f"/{folder_name(name)}")]
        for layout in named or layouts:
            with JournalReader(layout) as journal:
                names += [run.batch] if (run := journal.last_run()) else []
        if name not in names:
            hint = nearest(name, names) or (f"; it has {', '.join(names)}" if names else "")
            raise InvalidInput(f'no batch "{name}" has run in "{root}"{hint}')
    return PastBatch(name, named[0])
