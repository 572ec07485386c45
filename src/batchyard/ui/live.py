"""The table of groups that is redrawn on a terminal."""

import sys

from rich.console import Console
from rich.console import Group as Stack
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from batchyard.core.report import UNSETTLED, Group, Tally
from batchyard.core.states import State
from batchyard.core.text import printable
from batchyard.core.units import format_duration

from . import summaries

_STYLES = {
    State.RUNNING: "cyan",
    State.QUEUED: "dim",
    State.REUSED: "dim",
    State.FAILED: "bold red",
    State.SKIPPED: "yellow",
    State.CANCELLED: "yellow",
}
_BUSY_REDRAW, _IDLE_REDRAW = 0.25, 1.0


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        """It is never hidden: a driver that is killed could not bring it back."""
        return False


def _details(group: Group) -> Text:
    counts = ((state, group.count(state)) for state in _STYLES)
    parts = [Text(f"{count:,} {state}", _STYLES[state]) for state, count in counts if count]
    return Text(", ").join(parts)


class LiveTable:
    def __init__(self, batch: str) -> None:
        self._batch = batch
        console = _Console(file=sys.stderr, markup=False, emoji=False, highlight=False)
        self._live = Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()
        self._drawn = -_IDLE_REDRAW
        self._counts: object = None

    def show(self, tally: Tally, elapsed: float) -> None:
        counts = [dict(group.counts) for group in tally.groups.values()]
        # The clock needs no seconds once it shows hours.
        idle = _IDLE_REDRAW if elapsed < 3600 else 10 * _IDLE_REDRAW
        if elapsed < self._drawn + (idle if counts == self._counts else _BUSY_REDRAW):
            return
        self._drawn, self._counts = elapsed, counts
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True, max_width=28, overflow="ellipsis")
        table.add_column()
        table.add_column(justify="right", no_wrap=True)
        table.add_column(no_wrap=True)
        for name, group in tally.groups.items():
            if total := group.total:
                done = total - group.count(*UNSETTLED)
                colour = "red" if group.count(State.FAILED) else "green"
                bar = ProgressBar(total, done, 20, complete_style=colour, finished_style=colour)
                table.add_row(Text(printable(name)), bar, f"{done:,}/{total:,}", _details(group))
        times = filter(
            None, [format_duration(int(elapsed)), summaries.time_left(tally), tally.transfers]
        )
        title = Text.assemble((printable(self._batch), "bold"), "  ", (", ".join(times), "dim"))
        self._live.update(Stack(title, table), refresh=True)

    def print(self, text: str) -> None:
        self._live.console.print(Text(text), soft_wrap=True)

    def close(self) -> None:
        self._live.stop()
