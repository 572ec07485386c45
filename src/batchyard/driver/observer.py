"""What a caller gives the driver: the run's settings, and an observer of its progress."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from batchyard.core.report import Report, Reports, Tally
from batchyard.core.targets import Target

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Outcome, Start

    from .software.software import Software


class RunSettings(Struct, frozen=True):
    """The choices that hold for a whole run."""

    find_target: Callable[[str], Target]
    """Looks a target up by its name. "" names the run's own."""
    parallel: int | None = None
    fail_fast: int = 0
    force: Sequence[str] = ()
    only: Sequence[str] = ()
    earlier: Mapping[int, Report] = {}
    """What became of jobs in an earlier `run()` of the same `Batch`."""
    reports: Reports = {}
    """Filled with a report for each job of this run, by its index."""
    has_other_files: Callable[[int], bool] = lambda job: False
    """Whether a job that ran again has made other files than those that jobs were planned from."""
    left_out: Collection[int] = ()
    """Jobs that do not join the run. No job that joins needs one of them."""
    locked: bool = False
    """Refuse software that the lock file lacks, and solve nothing."""
    to_lock: "list[Software] | None" = None
    """For `batchyard lock`: a list collects what a dry run's jobs need. Inputs may be missing."""
    accept: Sequence[str] = ()


class Observer:
    """Receives a run's events, on the driver's thread. This base class ignores them all."""

    def began(self, tally: Tally) -> None:
        """The jobs were accepted."""

    def progress(self, tally: Tally) -> None:
        """Called a few times a second."""

    def tell(self, message: str, kind: str = "") -> None:
        """Show a message. Those of one `kind` may be many, and need not all be shown."""

    def may_submit(self, job: int) -> bool:
        return True

    def heard(self, job: int, news: "Start | Outcome") -> None:
        """An attempt of the job has started or ended."""

    def settled(self, job: int, report: Report) -> None:
        """The job's report is final."""
