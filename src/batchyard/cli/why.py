"""`batchyard why`: why a job ran, was reused or did not run."""

import click

from batchyard.inspecting.reasons import Reasons
from batchyard.inspecting.story import story_of

from .batches import batch_option, find_job
from .output import json_option, print_json, print_lines


@click.command()
@click.argument("job")
@batch_option
@json_option
def why(job: str, batch: str | None, as_json: bool) -> None:
    """Say why JOB ran, was reused or was skipped in its last run, and list its attempts.

    For what the next run would do, there is `batchyard run --dry-run`.
    """
    reasons = Reasons(story_of(*find_job(job, batch)))
    if as_json:
        print_json(reasons.as_json())
    else:
        print_lines(reasons.lines())
