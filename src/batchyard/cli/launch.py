"""What the commands that run a batch share: their flags, their JSON and their exit status."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from batchyard.core.errors import BatchyardError, Interrupted, InvalidInput, last_words

from . import reader_may_leave

if TYPE_CHECKING:
    from batchyard.api.run import Run
    from batchyard.api.session import Session

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _complete_target(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from batchyard.backends import backend_names
    from batchyard.readers.settings import read_settings

    names = backend_names()
    with contextlib.suppress(InvalidInput):
        names += read_settings(os.getcwd(), os.environ).targets
    return sorted({name for name in names if name.startswith(typed)})


on_flag = click.option(
    "--on",
    metavar="TARGET",
    help="Where jobs run: local, slurm, or a target in batchyard.toml.",
    shell_complete=_complete_target,
)
set_flag = click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="Override a setting of the target, such as partition=short.",
)
_FLAGS = [
    on_flag,
    set_flag,
    click.option(
        "-j",
        "--parallel",
        metavar="N",
        type=click.IntRange(1),
        help="Run up to N jobs at once. Locally, also share out N cores, even if there are fewer.",
    ),
    click.option(
        "--workers",
        metavar="N",
        type=click.IntRange(0),
        help="On a cluster or in a cloud, run the jobs in at most N long-lived workers.",
    ),
    click.option(
        "-n", "--dry-run", is_flag=True, help="Say what would run and why; change nothing."
    ),
    click.option(
        "--show-requests", is_flag=True, help="With --dry-run: print what would be submitted."
    ),
    click.option(
        "--force",
        metavar="PATTERN",
        multiple=True,
        help="Run the matching jobs even if they could be reused.",
    ),
    click.option(
        "--only",
        metavar="PATTERN",
        multiple=True,
        help="Run only the matching jobs, and the jobs that they need.",
    ),
    click.option(
        "--locked", is_flag=True, help="Refuse to run if batchyard.lock lacks a job's software."
    ),
    click.option(
        "--accept",
        metavar="PATTERN",
        multiple=True,
        help="Keep the matching jobs' existing outputs as their results, and do not run them.",
    ),
    click.option("--fail-fast", is_flag=True, help="Cancel the other jobs at the first failure."),
    click.option(
        "--detach",
        is_flag=True,
        help="Go on in the background. Repeat the command to follow the run.",
    ),
    click.option("-q", "--quiet", is_flag=True, help="Show no progress."),
    click.option("--json", "as_json", is_flag=True, help="Print the jobs as one JSON document."),
]


def run_flags(command: _Command) -> _Command:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def launch(
    work: Callable[[], object],
    root: str,
    title: str,
    identity: object,
    *,
    detach: bool,
    as_json: bool,
    show_requests: bool,
    **flags: Any,
) -> None:
    """Call `work`, which runs batches, under the flags of `run_flags`; then exit.

    `title` names the command among the detached ones in `root`. One that is called again attaches
    if its `identity` is the same.
    """
    from batchyard.api import session

    from .detached import Detached

    current = session.current = session.Session(**flags, runs=[])
    if show_requests:
        if not current.dry_run:
            raise InvalidInput("--show-requests needs --dry-run")
        current.requests = []
    if current.dry_run and detach:
        raise InvalidInput("--dry-run and --detach do not go together")
    if not current.dry_run:
        choices = (current.on, current.settings, current.workers, current.force, current.only)
        detached = Detached(root, title, (identity, *choices, *current.accept))
        if detached.is_running():
            sys.exit(detached.attach(as_json))
        if detach:
            current.on_start = detached.announce
            sys.exit(detached.start(lambda: carry_out(work, current, title), as_json))
    with _stdout_to_stderr() if as_json else contextlib.nullcontext():
        status, document = carry_out(work, current, title)
    if as_json:
        with reader_may_leave():
            sys.stdout.buffer.write(document())
    elif current.requests:
        from batchyard.ui.requests import describe_requests

        print(describe_requests(current.requests))
    sys.exit(status)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def carry_out(
    work: Callable[[], object], session: "Session", title: str
) -> tuple[int, Callable[[], bytes]]:
    """Returns the exit status, and what makes the JSON document."""
    from batchyard.api.job import NotRun

    runs = session.runs
    assert runs is not None
    status, message = 0, None
    try:
        with contextlib.ExitStack() as session.on_exit:
            work()
        if not runs and "batchyard.api.executor" not in sys.modules:
            raise InvalidInput(f"{title} ran no batch; it must call run() on a Batch")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException as error:  # noqa: BLE001 (the user's script is at work)
        is_partial = bool(runs and (session.dry_run or session.only))
        if is_partial and isinstance(error, NotRun | FileNotFoundError):
            print(f"{title} stops here: {error}", file=sys.stderr)
        else:
            status, message = _report(error), str(error)
    if not status and not all(run.ok for run in runs):
        status = 1
    return status, lambda: _document(runs, message, session.requests)


def _report(error: BaseException) -> int:
    if isinstance(error, BatchyardError | Interrupted):
        sys.stderr.write(last_words(error))
        return error.exit_status
    if isinstance(error, KeyboardInterrupt):
        return Interrupted.exit_status
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames or error.__traceback__)
    return 1


def _document(runs: Sequence["Run"], error: str | None, requests: object) -> bytes:
    import msgspec

    jobs = [
        {"batch": batch.name, **batch._reports[job].as_json()}
        for batch in dict.fromkeys(run._batch for run in runs)
        for job in sorted(batch._reports)
    ]
    text = error and error.encode(errors="replace").decode()
    more = {} if requests is None else {"requests": requests}
    return msgspec.json.encode({"jobs": jobs, "error": text, **more}) + b"\n"
