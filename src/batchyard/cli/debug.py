"""`batchyard debug`: a failed attempt, rebuilt on this machine, with a prompt in it."""

import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from batchyard.api.targets import target_finder
from batchyard.backends import backend_class
from batchyard.backends.abilities import ContainerSettings
from batchyard.core.errors import BatchyardError, explained
from batchyard.core.units import counted
from batchyard.inspecting import debugging, prompt
from batchyard.inspecting.reasons import line_of
from batchyard.inspecting.rebuilding import Rebuilding, failed_attempt
from batchyard.inspecting.story import story_of
from batchyard.runtime.base.errors import FailAttempt
from batchyard.runtime.process import script

from .batches import attempt_option, batch_option, find_job
from .output import as_lines, tell

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Attempt

_MOST_SHOWN = 12
_WIDTH = 200


@click.command()
@click.argument("job")
@batch_option
@attempt_option
def debug(job: str, batch: str | None, attempt: int | None) -> None:
    """Rebuild JOB's last failed attempt on this machine, and open a shell or pdb in it.

    It has the attempt's inputs, variables and image, wherever that ran. Nothing is published.
    """
    story = story_of(*find_job(job, batch))
    layout, row = story.layout, failed_attempt(story, attempt)
    left, warnings = layout.attempt(row.key), []

    def warn(message: str) -> None:
        warnings.append(message)
        if len(warnings) <= _MOST_SHOWN:
            tell(as_lines([f"warning: {message}"]))

    def settings_here() -> ContainerSettings:
        target = target_finder(layout.root, "local")("")
        written = backend_class(target.backend).parse_settings(target.settings)
        return ContainerSettings.within(written)

    def greet() -> None:
        if len(warnings) > _MOST_SHOWN:
            tell(f"and {counted(len(warnings) - _MOST_SHOWN, 'more warning')}")
        tell(as_lines(_greeting(rebuilt, left)))

    tell(as_lines([f"{story.report.name}: {line_of(story, row)}"]))
    try:
        with debugging.own_folder(layout) as folder:
            rebuilt = Rebuilding(story, row, folder, warn).attempt(settings_here)
            code = debugging.attend(rebuilt, left, warn, greet)
    except FailAttempt as refusal:
        raise BatchyardError(f"cannot rebuild it here: {refusal.message}") from None
    except OSError as error:
        raise BatchyardError(f"cannot rebuild it here: {explained(error)}") from None
    sys.exit(1 if code else 0)


def _greeting(attempt: "Attempt", left: str) -> Iterator[str]:
    if image := attempt["provisions"].get("image"):
        yield f"  in the image {image}"
    if os.path.isdir(left):
        yield f"  its logs and what it left: {left}"
    if "call" in attempt:
        yield "pdb stops at its first line, and after `continue` where it raises; `quit` leaves."
    else:
        values = script.file_values(attempt, f"{attempt['folder']}/outputs")
        values.update(attempt.get("params", {}))
        for name, value in list(values.items())[:_MOST_SHOWN]:
            if isinstance(value, dict):
                value = value["items"]
            if isinstance(value, list):
                yield f"  ${{{name}[@]}}: {counted(len(value), 'item')}"
            else:
                text = value or ""
                yield f"  ${name}: {text[:_WIDTH]}{'...' * (len(text) > _WIDTH)}"
        yield f'`job` runs its script; "${prompt.SCRIPT}" is the copy to edit; `exit` leaves.'
    yield "Its scratch folder and outputs are then removed, and nothing is published."
