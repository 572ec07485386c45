"""`batchyard logs`: what an attempt of a job printed, or is printing."""

import os
from contextlib import closing
from tempfile import SpooledTemporaryFile

import click

from batchyard.backends.logs import STREAMS
from batchyard.core.errors import BatchyardError, explained
from batchyard.inspecting import following
from batchyard.inspecting.story import Story, story_of
from batchyard.journal.rows import AttemptRow

from .batches import attempt_option, batch_option, find_job
from .output import LogPrinter, tell


@click.command()
@click.argument("job")
@batch_option
@attempt_option
@click.option("-f", "--follow", is_flag=True, help="Print more as it comes, until the job is over.")
@click.option("--stdout", is_flag=True, help="Only its standard output.")
@click.option("--stderr", is_flag=True, help="Only its standard error.")
def logs(
    job: str, batch: str | None, attempt: int | None, follow: bool, stdout: bool, stderr: bool
) -> None:
    """Print the standard output, then the standard error, of JOB's last attempt.

    JOB is a name, or a pattern that matches one job. A file or a pipe gets the exact bytes.
    On a terminal, control characters are made visible.
    """
    story = story_of(*find_job(job, batch))
    chosen = story.numbered(attempt) if attempt else None
    only = "" if stdout == stderr else "stdout" if stdout else "stderr"
    try:
        if not chosen and (key := following.restored_logs(story)):
            printer = LogPrinter()
            for name in [only] if only else STREAMS:
                printer.copy(f"{story.layout.attempt(key)}/{name}", name)
            tell("this is what the job printed where it was made; its result came from the store")
        elif follow:
            printer = LogPrinter()
            for stream, data in following.follow(story, chosen, bool(only), tell):
                if only in ("", stream):
                    printer.write(data, "" if only or stream == "both" else stream)
            if chosen and not printer.has_printed:
                _tell_of_silence(story, chosen, has_ended=True)
        elif chosen := chosen or following.attempt_to_show(story):
            _print(story, chosen, only)
        else:
            tell(f'job "{story.report.name}" has not run')
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BatchyardError(f"cannot read the logs: {explained(error)}") from None


def _print(story: Story, attempt: AttemptRow, only: str) -> None:
    printer, count = LogPrinter(), len(story.attempts)
    if count > 1:
        tell(f"attempt {story.number_of(attempt)} of {count}; --attempt N shows another")
    if not story.report.attempts and story.report.state != "reused" and attempt.run != story.run.id:
        state = story.report.state
        tell(f"this is from run {attempt.run}; in run {story.run.id} its state is {state}")
    if attempt.key != story.open_key:
        for name in [only] if only else STREAMS:
            printer.copy(f"{story.layout.attempt(attempt.key)}/{name}", name)
    else:
        log = following.Log(story, attempt, apart=bool(only))
        with closing(log), SpooledTemporaryFile(1 << 24) as errors:
            for stream, data in log.news(has_ended=attempt.status is not None):
                if stream == "stderr" and not only:
                    errors.write(data)
                elif only in ("", stream):
                    printer.write(data, "" if stream == "both" else stream)
            errors.seek(0)
            while data := errors.read(1 << 20):
                printer.write(data, "stderr")
    if not printer.has_printed:
        _tell_of_silence(story, attempt, has_ended=attempt.status is not None)


def _tell_of_silence(story: Story, attempt: AttemptRow, has_ended: bool) -> None:
    message = f'job "{story.report.name}" has no output to show{" yet" * (not has_ended)}'
    # A quiet success leaves no folder either, so the two cannot be told apart.
    is_spared = attempt.key in (story.attempts[-1].key, story.record and story.record.key)
    if not is_spared and not os.path.exists(story.layout.attempt(attempt.key)):
        message += ": that attempt printed nothing, or `batchyard clean` removed it"
    tell(message)
