"""Places a job differently for the rest of a run, once the first choice has failed it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from batchyard.backends.abilities import DEFAULT_IMAGE
from batchyard.backends.base import Submission

from .layer import Layer, Wrapper


class FallbackBackend(Wrapper):
    """Moves a job off Spot after repeated preemptions, and a function off an image without Python."""

    def __init__(self, inner: Layer) -> None:
        super().__init__(inner)
        self._jobs: dict[str, str] = {}
        """The job of each open attempt that asked for Spot, by key."""
        self._preemptions: Counter[str] = Counter()
        self._images: dict[str, str] = {}
        """The image of each open attempt of a function that uses its target's image, by key."""
        self._without_python: set[str] = set()

    def submit(self, submissions: Sequence[Submission]) -> None:
        self.inner.submit([self._with_machine(self._with_image(each)) for each in submissions])

    def _with_machine(self, submission: Submission) -> Submission:
        """A provider with no `spot_attempts` has no Spot machines."""
        if submission.options.spot and (most := getattr(submission.settings, "spot_attempts", 0)):
            job = submission.attempt["job"]
            if self._preemptions[job] >= most:
                self.callers.tell(f'job "{job}" keeps being preempted, so it leaves Spot', "spot")
                return structs.replace(
                    submission, options=structs.replace(submission.options, spot=False)
                )
            self._jobs[submission.attempt["key"]] = job
        return submission

    def _with_image(self, submission: Submission) -> Submission:
        """The target's image is tried first: it may have Python, and the function's packages."""
        attempt, image = submission.attempt, getattr(submission.settings, "image", "")
        if "call" not in attempt or submission.options.image or image in ("", DEFAULT_IMAGE):
            return submission
        if image not in self._without_python:
            self._images[attempt["key"]] = image
            return submission
        attempt = attempt.copy()
        attempt["provisions"] = attempt["provisions"] | {"image": DEFAULT_IMAGE}
        return structs.replace(submission, attempt=attempt)

    def poll(self) -> Sequence[Any]:
        """An attempt that found no Python is reported as lost, so that its job gets another."""
        reports: Sequence[Any] = self.inner.poll()
        for report in reports if self._jobs or self._images else ():
            if "status" not in report:
                continue
            job, image = self._jobs.pop(report["key"], ""), self._images.pop(report["key"], "")
            if job and report["status"] == "preempted":
                self._preemptions[job] += 1
            if image and report.get("lacks_program"):
                self._without_python.add(image)
                report["status"] = "lost"
                self.callers.tell(
                    f'the image "{image}" seems to have no python3, so functions that name none '
                    f'run in "{DEFAULT_IMAGE}"; give them an image to spare the first try',
                    image,
                )
        return reports
