"""A run in a notebook: the table of groups that is redrawn, and the table of a `Run`'s jobs."""

from collections.abc import Collection
from heapq import nsmallest
from typing import Any

from batchyard.core.report import UNSETTLED, Report, Tally
from batchyard.core.states import DONE, State
from batchyard.core.units import format_duration

from . import summaries
from .markup import COLOURS, Markup, tag

_REDRAW = 0.5
_MOST_JOBS = 20


def _row(*cells: object, kind: str = "td") -> Markup:
    """Notebooks align tables to the right. Some read text between dollar signs as a formula."""
    style = "text-align: left; white-space: pre-wrap"
    plain = "tex2jax_ignore mathjax_ignore"
    return tag("tr", [tag(kind, cell, style=style, class_=plain) for cell in cells])


def _bar(counts: dict[State, int]) -> Markup:
    """Not `state_bar`: a notebook that is opened again may have its SVG taken out."""
    total = sum(counts.values())
    style = "display: inline-block; height: 10px; width: {:.1f}px; background-color: {}"
    shares = ((160 * counts.get(state, 0) / total, colour) for state, colour in COLOURS.items())
    parts = [tag("span", style=style.format(max(share, 2), c)) for share, c in shares if share]
    return tag("span", parts, style="white-space: nowrap")


class NotebookTable:
    """One output of the cell, which is replaced as the run goes on, and stays when it is over."""

    def __init__(self, batch: str) -> None:
        self._batch = batch
        self._handle: Any = None
        self._drawn = -_REDRAW

    def show(self, tally: Tally, elapsed: float, is_last: bool = False) -> None:
        from IPython.display import display

        if elapsed < self._drawn + _REDRAW and not is_last:
            return
        self._drawn = elapsed
        heading = summaries.of_run(self._batch, tally, elapsed)
        if tally.count(*UNSETTLED):
            so_far = format_duration(int(elapsed))
            heading = f"{summaries.of_progress(self._batch, tally)} ({so_far})"
        rows = [
            _row(
                name,
                _bar(group.counts),
                f"{group.total - group.count(*UNSETTLED):,}/{group.total:,}",
                summaries.of_counts(group),
            )
            for name, group in tally.groups.items()
            if group.total
        ]
        html = tag("div", tag("b", heading), tag("table", tag("tbody", rows)))
        bundle = {"text/html": str(html), "text/plain": heading}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display(bundle, raw=True, display_id=True)  # type: ignore[no-untyped-call]


def table_of_jobs(reports: Collection[Report]) -> str:
    """The first few, and those that did not succeed before the others."""
    shown = nsmallest(_MOST_JOBS, reports, lambda r: (r.state is not State.FAILED, r.state in DONE))
    rows = [
        _row(
            report.name,
            [tag("span", "● ", style=f"color: {COLOURS[report.state]}"), report.state],
            report.attempts,
            (report.message or report.why)[:300],
        )
        for report in shown
    ]
    if rest := len(reports) - len(shown):
        rows.append(_row(f"and {rest:,} more", "", "", ""))
    head = _row("job", "state", "attempts", "why", kind="th")
    return str(tag("table", tag("thead", head), tag("tbody", rows)))
