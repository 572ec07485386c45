"""Shows a run as it goes: live on a terminal or in a notebook, and as a few plain lines elsewhere."""

import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Self

from batchyard.core.report import Report, Tally
from batchyard.core.spec import JobSpec
from batchyard.core.states import State
from batchyard.core.text import printable
from batchyard.core.units import counted
from batchyard.driver.observer import Observer

from . import summaries

if TYPE_CHECKING:
    from .live import LiveTable
    from .notebook import NotebookTable

_LIVE_AFTER = 0.3
"""Seconds. A shorter run is over before a table could be read, and is spared loading one."""
_FIRST_LINE_AFTER, _LONGEST_SILENCE = 10.0, 900.0
_FAILURE_NOTICE_AFTER = 2.0
_LINES_AT_ONCE = 1000
_MOST_OF_A_KIND = {"moved aside": 20, "warning": 5}
_EVEN_IF_QUIET = ("moved aside", "warning")
_REST_OF_A_KIND = {
    "moved aside": "and {:,} more were moved aside, each to its own name with .kept-N added",
    "warning": "and {:,} more warnings",
    "retried": "and {:,} more attempts were retried",
}


class Display(Observer):
    def __init__(self, batch: str, quiet: bool = False) -> None:
        self.old_failures: Collection[str] = ()
        """Jobs whose failure an earlier `run()` has reported."""
        self.specs: Sequence[JobSpec] = ()
        """The run's jobs, once it has a driver."""
        self._batch = batch
        self._quiet = quiet
        self.is_terminal = _is_terminal()
        self._live: LiveTable | None = None
        self._notebook: NotebookTable | None = None
        self._tally = Tally()
        self._began = time.monotonic()
        self._silence = _FIRST_LINE_AFTER
        self._next_line = self._began + self._silence
        self._told: Counter[str] = Counter()
        self._unannounced: tuple[float, str, Report] | None = None
        self._has_failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.say([])

    def _write(self, text: str) -> None:
        # A terminal that has gone away must not take the batch with it.
        with contextlib.suppress(OSError, ValueError):
            if self._live:
                self._live.print(printable(text))
            else:
                sys.stderr.write(printable(text) + "\n")
                sys.stderr.flush()

    def say(self, lines: Iterable[str]) -> None:
        """The last words of a run."""
        if self._live:
            with contextlib.suppress(OSError):
                self._live.close()
            self._live = None
        if self._notebook:
            self._notebook.show(self._tally, time.monotonic() - self._began, is_last=True)
            # The table's heading is the summary.
            self._notebook, lines = None, list(lines)[:-1]
        for kind, count in self._told.items():
            if (rest := count - _MOST_OF_A_KIND.get(kind, 3)) > 0:
                self._write(_REST_OF_A_KIND.get(kind, "and {:,} more like that").format(rest))
        self._told.clear()
        lines = iter(lines)  # A dry run has one for each job.
        while not self._quiet and (some := list(islice(lines, _LINES_AT_ONCE))):
            self._write("\n".join(some))

    def tell(self, message: str, kind: str = "") -> None:
        if self._quiet and kind not in _EVEN_IF_QUIET:
            return
        if kind:
            self._told[kind] += 1
        if not kind or self._told[kind] <= _MOST_OF_A_KIND.get(kind, 3):
            self._write(message)

    def began(self, tally: Tally) -> None:
        if not self._quiet and _is_notebook():
            from .notebook import NotebookTable

            self._notebook, self._tally = NotebookTable(self._batch), tally
            self.progress(tally)
        elif not self.is_terminal and tally.groups:
            self.tell(f"{self._batch}: {counted(tally.count(*State), 'job')}")

    def settled(self, job: int, report: Report) -> None:
        if report.failure and not self._has_failed and report.name not in self.old_failures:
            self._has_failed = True
            call = summaries.as_call(self.specs[job]) if self.specs else ""
            self._unannounced = (time.monotonic() + _FAILURE_NOTICE_AFTER, call, report)

    def progress(self, tally: Tally) -> None:
        if self._quiet:
            return
        now = time.monotonic()
        if self._unannounced and now >= self._unannounced[0]:
            from .failures import cause_of

            (_, call, report), self._unannounced = self._unannounced, None
            self._write(f'job "{report.name}"{call} failed: {cause_of(report)}; other jobs go on')
        if self._notebook:
            self._notebook.show(tally, now - self._began)
        elif not self.is_terminal:
            if now >= self._next_line:
                self._silence = min(self._silence * 3, _LONGEST_SILENCE)
                self._next_line = now + self._silence
                self._write(summaries.of_progress(self._batch, tally))
        elif now >= self._began + _LIVE_AFTER:
            from .live import LiveTable

            with contextlib.suppress(OSError):
                self._live = self._live or LiveTable(self._batch)
                self._live.show(tally, now - self._began)


def _is_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False
