"""Runs one small job at a provider, for `doctor`."""

import time
from collections.abc import Callable

from batchyard.backends.base import Backend, Context, Submission
from batchyard.backends.lone import cause_of, run_alone
from batchyard.core.options import Options
from batchyard.core.units import format_duration
from batchyard.runtime.protocol.records import Attempt


def probe(
    make: Callable[[Context], Backend], context: Context, patience: float
) -> list[tuple[bool, str]]:
    settings, began = make(context).settings, time.monotonic()

    def submission(attempt: Attempt) -> Submission:
        # A worker runs in its jobs' image, which must therefore have Python.
        if settings.workers and (image := getattr(settings, "image", "")):
            attempt["provisions"] = {"image": image}
        return Submission(attempt, settings, Options(time=patience))

    outcome = run_alone(make, context, submission, patience)
    if isinstance(outcome, str):
        return [(False, outcome)]
    if outcome["status"] != "ok":
        return [(False, f"a probe job failed: {cause_of(outcome)}")]
    place = getattr(settings, "workdir", "") or context.layout.state
    return [
        (True, f"a probe job ran, and was back after {format_duration(time.monotonic() - began)}"),
        (True, f'its machine could read and write the workdir in "{place}"'),
    ]
