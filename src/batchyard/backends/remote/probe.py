"""Runs small jobs at a provider, for `doctor`."""

import time
from collections.abc import Callable, Sequence

from msgspec import structs

from batchyard.backends.base import Backend, Context, Submission
from batchyard.backends.lone import cause_of, run_alone
from batchyard.core.options import Options
from batchyard.core.units import format_duration
from batchyard.runtime.protocol.records import Attempt


def probe(
    make: Callable[[Context], Backend],
    context: Context,
    patience: float,
    images: Sequence[str | None],
) -> list[tuple[bool, str]]:
    """Run a job in each of `images`, and return the findings."""
    settings, began, left = make(context).settings, time.monotonic(), enumerate(images)

    def submission(attempt: Attempt) -> Submission:
        number, image = next(left)
        if image is not None:
            attempt["provisions"] = {"image": image}
        given = context.defaults
        attempt["cpu"] = given.cpu
        if given.memory_bytes:
            attempt["memory"] = given.memory_bytes
        own = {name: v for name, v in given.settings if name in settings.__struct_fields__}
        if number and settings.workers:
            own["workers"] = 0
        options = Options(
            cpu=given.cpu,
            gpus=given.gpus,
            memory=given.memory_bytes,
            disk=given.disk,
            time=given.time or patience,
            spot=given.spot,
        )
        return Submission(attempt, structs.replace(settings, **own), options)

    outcome = run_alone(make, context, submission, patience, len(images))
    if isinstance(outcome, str):
        return [(False, outcome)]
    if outcome["status"] == "unstarted" and "message" in outcome:
        return [(True, f"a probe job was accepted, but no machine was tried: {cause_of(outcome)}")]
    if outcome["status"] != "ok":
        return [(False, f"a probe job failed: {cause_of(outcome)}")]
    place = getattr(settings, "workdir", "") or context.layout.state
    return [
        (True, f"a probe job ran, and was back after {format_duration(time.monotonic() - began)}"),
        (True, f'its machine could read and write the workdir in "{place}"'),
    ]
