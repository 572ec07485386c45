"""`batchyard logs`: what a job's last attempt printed."""

import codecs
import shutil
import sys

import click

from batchyard.core.errors import InvalidInput, nearest
from batchyard.core.spec import matcher
from batchyard.core.text import printable
from batchyard.journal.layout import Layout
from batchyard.journal.reader import JournalReader

from .batches import batch_option, find_batches


@click.command()
@click.argument("job")
@batch_option
@click.option("--stdout", "only_stdout", is_flag=True, help="Only its standard output.")
@click.option("--stderr", "only_stderr", is_flag=True, help="Only its standard error.")
def logs(job: str, batch: str | None, only_stdout: bool, only_stderr: bool) -> None:
    """Print the standard output, then the standard error, of JOB's last attempt.

    JOB is a name, or a pattern that matches one job. Into a file or a pipe the bytes go as they
    are; a terminal is shown control characters, not driven by them.
    """
    layout, number, name = _find_job(job, batch)
    with JournalReader(layout) as journal:
        key = journal.last_attempt(number)
    if key is None:
        print(printable(f'job "{name}" has not run'), file=sys.stderr)
        return
    streams = [s for s, skip in (("stdout", only_stderr), ("stderr", only_stdout)) if not skip]
    printed = [print_log(f"{layout.attempt(key)}/{s}", s) for s in streams or ("stdout", "stderr")]
    if not any(printed):
        print(printable(f'job "{name}" printed nothing'), file=sys.stderr)


def _find_job(job: str, batch: str | None) -> tuple[Layout, int, str]:
    known = []
    for layout, _ in reversed(find_batches(batch)):
        with JournalReader(layout) as journal:
            names = journal.names()
        if job in names:
            return layout, names[job], job
        known += [(layout, number, name) for name, number in names.items()]
    is_match = matcher([job])
    matches = [entry for entry in known if is_match(entry[2])]
    if len(matches) == 1:
        return matches[0]
    if matches:
        some = ", ".join(f'"{name}"' for _, _, name in matches[:5])
        raise InvalidInput(f'"{job}" matches {len(matches):,} jobs, such as {some}; name one')
    raise InvalidInput(
        f'there is no job "{job}"{nearest(job, [entry[2] for entry in known[:5000]])}'
    )


def print_log(path: str, stream: str = "") -> bool:
    """Whether there is such a log. On a terminal, `stream` is its heading."""
    try:
        with open(path, "rb") as log:
            if not sys.stdout.isatty():
                shutil.copyfileobj(log, sys.stdout.buffer)
                return True
            if stream:
                print(f"--- {stream} ---", file=sys.stderr, flush=True)
            chunks = iter(lambda: log.readline(65536), b"")
            for text in codecs.iterdecode(chunks, "utf-8", "replace"):
                sys.stdout.write(printable(text.replace("\r\n", "\n").replace("\r", "\n")))
            sys.stdout.flush()
            return True
    except FileNotFoundError:
        return False
