"""Places a job differently for the rest of a run, once the first choice has failed it."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import structs

from batchyard.backends.abilities import DEFAULT_IMAGE
from batchyard.backends.base import Submission


class Fallback:
    """A job leaves Spot when it keeps being preempted, and a function an image without Python."""

    def __init__(self, tell: Callable[[str, str], None]) -> None:
        self._tell = tell
        self._jobs: dict[str, str] = {}
        """By key, of the open attempts that asked for Spot."""
        self._preemptions: Counter[str] = Counter()
        self._images: dict[str, str] = {}
        """By key, of the open attempts of functions whose image is only their target's."""
        self._without_python: set[str] = set()

    def placed(self, submission: Submission) -> Submission:
        """As the provider is to see it."""
        return self._with_machine(self._with_image(submission))

    def _with_machine(self, submission: Submission) -> Submission:
        """A provider with no `spot_attempts` has no Spot machines."""
        if submission.options.spot and (most := getattr(submission.settings, "spot_attempts", 0)):
            job = submission.attempt["job"]
            if self._preemptions[job] >= most:
                self._tell(f'job "{job}" keeps being preempted, so it leaves Spot', "spot")
                return structs.replace(
                    submission, options=structs.replace(submission.options, spot=False)
                )
            self._jobs[submission.attempt["key"]] = job
        return submission

    def _with_image(self, submission: Submission) -> Submission:
        """Only a try shows whether an image has Python. It may have been chosen for its packages."""
        attempt, image = submission.attempt, getattr(submission.settings, "image", "")
        if "call" not in attempt or submission.options.image or image in ("", DEFAULT_IMAGE):
            return submission
        if image not in self._without_python:
            self._images[attempt["key"]] = image
            return submission
        attempt = attempt.copy()
        attempt["provisions"] = attempt["provisions"] | {"image": DEFAULT_IMAGE}
        return structs.replace(submission, attempt=attempt)

    def hear(self, reports: Iterable[Any]) -> None:
        """An attempt that found no Python becomes one that was lost, so that there is another."""
        for report in reports if self._jobs or self._images else ():
            if "status" not in report:
                continue
            job, image = self._jobs.pop(report["key"], ""), self._images.pop(report["key"], "")
            if job and report["status"] == "preempted":
                self._preemptions[job] += 1
            if image and report.get("lacks_program"):
                self._without_python.add(image)
                report["status"] = "lost"
                self._tell(
                    f'the image "{image}" seems to have no python3, so functions that name none '
                    f'run in "{DEFAULT_IMAGE}"; give them an image to spare the first try',
                    image,
                )
