"""`batchyard why`: why a job ran, was reused or did not run, and what made its result."""

import click

from batchyard.core.errors import InvalidInput
from batchyard.inspecting.lineage import Lineage, fact_lines, standing_lines, tree_lines
from batchyard.inspecting.reasons import Reasons
from batchyard.inspecting.story import story_of
from batchyard.journal.reader import JournalReader

from .batches import batch_option, find_subject
from .output import json_option, print_json, print_lines


@click.command()
@click.argument("job", metavar="JOB|FILE")
@batch_option
@click.option("--lineage", is_flag=True, help="Show every job and file that went into the result.")
@json_option
def why(job: str, batch: str | None, lineage: bool, as_json: bool) -> None:
    """Say why JOB ran, was reused or was skipped in its last run, and what made its result.

    FILE is the path of an output. For what the next run would do, there is
    `batchyard run --dry-run`.
    """
    layout, number, output = find_subject(job, batch)
    story = story_of(layout, number)
    origin, path = output or (story.record.origin if story.record else 0, "")
    with JournalReader(layout) as journal:
        origins = Lineage(journal)
        if lineage and not origin:
            raise InvalidInput(
                f'job "{story.report.name}" has no lineage yet; it gets one when it next '
                "succeeds or is reused"
            )
        if lineage:
            tree, files = origins.above(origin), origins.standings(journal.origin(origin)[1], path)
            if as_json:
                print_json({"batch": story.run.batch, "files": files, "jobs": list(tree.values())})
            else:
                print_lines([*standing_lines(files), *tree_lines(tree)])
            return
        facts = origins.facts(origin) if origin else None
    reasons = Reasons(story)
    if as_json:
        print_json(reasons.as_json() | {"result": facts})
    else:
        made = list(fact_lines(facts)) if facts else []
        if made and not story.stands_on(origin):
            made[0] = f"an earlier result was {made[0]}"
        print_lines([*reasons.lines(), *(f"  {line}" for line in made)])
