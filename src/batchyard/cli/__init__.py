"""The `batchyard` command. Each subcommand is a module, imported only when it is called."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

import batchyard

_COMMANDS = {
    "run": "Run a Python script or a batch file.",
    "map": "Run one script for each row, number or file.",
    "lock": "Lock or update a batch's software, without running it.",
    "graph": "Draw which groups of jobs need which, without running them.",
    "list": "Show batches and their runs.",
    "status": "Show the state of the last run's jobs.",
    "logs": "Print what a job printed.",
    "why": "Say why a job ran, was reused or was skipped.",
    "results": "Print jobs' arguments and results as a table.",
    "debug": "Open a shell or pdb in a failed job.",
    "cancel": "Stop a batch's running jobs.",
    "report": "Write an HTML page about the last run.",
    "clean": "Remove old attempts and temporary files.",
    "store": "List, verify or prune the store of results.",
    "doctor": "Show a target's settings, and check it.",
    "init": "Write a small working batch file.",
    "schema": "Print the JSON Schema of batch files.",
    "infra": "Set up AWS Batch.",
    "fleet": "Run an elastic Slurm cluster on EC2.",
    "gbatch": "Print or create the Google Batch job of a python-batch config.",
}


@contextmanager
def reader_may_leave() -> Iterator[None]:
    """A reader such as `head` may close our output when it has enough. That is no failure."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _turn_log_on(context: click.Context, parameter: click.Parameter, is_on: bool) -> None:
    if is_on:
        from batchyard.core import log

        log.turn_on()


_VERBOSE = click.Option(
    ["--verbose"],
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_turn_log_on,
    help="Log each step to standard error.",
)


def _with_verbose(command: click.Command) -> click.Command:
    if _VERBOSE not in command.params:
        command.params.append(_VERBOSE)
    for inner in command.commands.values() if isinstance(command, click.Group) else ():
        _with_verbose(inner)
    return command


def _leave_ascii() -> None:
    """Starts the command again in Python's UTF-8 mode, if Python could name only ASCII files.

    Batch files and the journal are UTF-8, and Python fixes its encoding for paths as it starts.
    The variable carries the mode on to Python jobs, which are given those paths.
    """
    is_command = os.path.basename(sys.argv[0]) == "batchyard"
    is_command |= sys.modules["__main__"].__package__ == "batchyard"
    if is_command and sys.getfilesystemencoding() == "ascii":
        command = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONUTF8": "1"})


class _Commands(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _leave_ascii()
        return super().__call__(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        # A module called `list` would hide the built-in from this one.
        name = "listing" if cmd_name == "list" else cmd_name
        command: click.Command = getattr(import_module(f"{__name__}.{name}"), name)
        return _with_verbose(command)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            from batchyard.core.errors import nearest

            hint = "; to run a file, use `batchyard run FILE`" * os.path.isfile(args[0])
            ctx.fail(f"No such command {args[0]!r}{hint or nearest(args[0], _COMMANDS) or '.'}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> object:
        from batchyard.core.errors import BatchyardError, Interrupted, explained, last_words

        try:
            with reader_may_leave():
                return super().invoke(ctx)
        except click.NoSuchOption as error:
            from batchyard.core.spelling import meant_word

            # click's own guesses are loose: it offers --force for --cores.
            flags = {flag.lstrip("-"): flag for flag in error.possibilities or ()}
            meant = meant_word(error.option_name.lstrip("-"), flags)
            likely = [flags[meant]] if meant else None
            raise click.NoSuchOption(error.option_name, None, likely, error.ctx) from None
        except (BatchyardError, Interrupted) as error:
            sys.stderr.write(last_words(error))
            sys.exit(error.exit_status)
        except PermissionError as error:
            sys.stderr.write(last_words(BatchyardError(f"cannot use {explained(error)}")))
            sys.exit(BatchyardError.exit_status)
        except KeyboardInterrupt:
            sys.exit(Interrupted.exit_status)
        return None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(batchyard.__version__, prog_name="batchyard")
def main() -> None:
    """Run batches of shell and Python jobs, and reuse finished work.

    Exit status: 0 done, 1 a job or a service failed, 2 wrong input or settings, 130 interrupted.
    """


_with_verbose(main)
