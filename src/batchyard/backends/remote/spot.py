"""Takes a job off Spot machines once it has been preempted often enough in this run."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import structs

from batchyard.backends.base import Submission


class Fallback:
    def __init__(self, tell: Callable[[str, str], None]) -> None:
        self._tell = tell
        self._jobs: dict[str, str] = {}
        """By key, of the open attempts that asked for Spot."""
        self._preemptions: Counter[str] = Counter()

    def placed(self, submission: Submission) -> Submission:
        """As the provider is to see it. One with no `spot_attempts` has no Spot machines."""
        if submission.options.spot and (most := getattr(submission.settings, "spot_attempts", 0)):
            job = submission.attempt["job"]
            if self._preemptions[job] >= most:
                self._tell(f'job "{job}" keeps being preempted, so it leaves Spot', "spot")
                return structs.replace(
                    submission, options=structs.replace(submission.options, spot=False)
                )
            self._jobs[submission.attempt["key"]] = job
        return submission

    def hear(self, reports: Iterable[Any]) -> None:
        for report in reports if self._jobs else ():
            if "status" in report and (job := self._jobs.pop(report["key"], None)):
                if report["status"] == "preempted":
                    self._preemptions[job] += 1
