"""`batchyard run`: runs a batch file, or a script with the flags as defaults for its `run()`."""

import os
import re
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from batchyard.core.errors import InvalidInput, explained
from batchyard.core.text import printable

from .launch import launch, run_flags

_YAML_MARK = rb"(?m)^((?:jobs|include):\s*$|job_prefix:)"
_MOST_COMPARED = 1 << 23
"""Bytes. A batch file's reader enforces its size limit; this only tells versions apart."""


params_flags = [
    click.option(
        "-p",
        "--param",
        "params",
        metavar="NAME=VALUE",
        multiple=True,
        help="Set a batch file's param.",
    ),
    click.option(
        "--params",
        "params_files",
        metavar="FILE",
        type=click.Path(),
        multiple=True,
        help="Set params from a YAML or JSON file. -p wins over it.",
    ),
]


class _RunCommand(click.Command):
    """Its help lists the params of the batch file that is named with it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            ctx.meta["file"] = self.make_parser(ctx).parse_args(list(args))[0].get("file")
        return super().parse_args(ctx, args)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if isinstance(file := ctx.meta.get("file"), str) and kind_of(file)[0] == "batch":
            from batchyard.batch_file.params import describe_params
            from batchyard.readers.batch_file import read_batch_file
            from batchyard.readers.nodes import Faults

            rows = describe_params(read_batch_file(file, Faults(file)))
            with formatter.section(f"Params of {printable(file)}"):
                formatter.write_dl(
                    [(printable(a), printable(b)) for a, b in rows] or [("none", "")]
                )


@click.command(cls=_RunCommand)
@click.argument("file", type=click.Path())
@click.argument("arguments", nargs=-1)
@params_flags[0]
@params_flags[1]
@click.option("--hail", is_flag=True, help="Run a Hail Batch script without changing its imports.")
@run_flags
def run(
    file: str,
    arguments: tuple[str, ...],
    params: tuple[str, ...],
    params_files: tuple[str, ...],
    hail: bool,
    **flags: Any,
) -> None:
    """Run FILE: a batch file, a python-batch config, or a script as `python FILE` would.

    ARGUMENTS, after --, go to the script. With a batch file, --help lists its params.
    """
    kind, source = kind_of(file)
    work = work_of(kind, file, source, arguments, params, params_files)
    if hail:
        if kind != "script":
            raise InvalidInput("--hail is for Python scripts")
        from batchyard.hail import hailtop

        hailtop.install()
    root = os.getcwd() if kind == "script" else os.path.dirname(os.path.abspath(file))
    # A pipe can be read only once, and that is left to the batch file's reader.
    given = [
        _source(path, _MOST_COMPARED) if os.path.isfile(path) else b"" for path in params_files
    ]
    launch(work, root, file, (source, arguments, params, *given), **flags)


def _source(file: str, most: int) -> bytes:
    try:
        with open(file, "rb") as stream:
            return stream.read(most)
    except OSError as error:
        raise InvalidInput(f"cannot read {explained(error)}") from None


def kind_of(file: str) -> tuple[str, bytes]:
    """Whether it is a "batch" file, a "config" of python-batch's or a "script", and its contents."""
    named_as_batch = file.lower().endswith((".yaml", ".yml", ".json"))
    source = _source(file, _MOST_COMPARED if named_as_batch else -1)
    if named_as_batch or (not file.endswith(".py") and re.search(_YAML_MARK, source)):
        return "config" if _is_config(source) else "batch", source
    if file.lower().endswith((".csv", ".tsv", ".xlsx", ".jsonl")):
        raise InvalidInput(f'"{file}" is a sheet; name it in a batch file, or use `map --each`')
    return "script", source


def work_of(
    kind: str,
    file: str,
    source: bytes,
    arguments: tuple[str, ...],
    params: tuple[str, ...],
    params_files: tuple[str, ...],
) -> Callable[[], None]:
    """What runs the file. Raises InvalidInput for flags that its kind does not take."""
    if kind == "script":
        if params or params_files:
            flag = "-p" if params else "--params"
            raise InvalidInput(f"{flag} is for batch files; a script's own arguments go after --")
        return partial(_run_script, file, source, arguments)
    if arguments:
        raise InvalidInput(f'a batch file takes no "{arguments[0]}"; use -p NAME=VALUE')
    if kind == "batch":
        return partial(_run_batch_file, file, params, params_files)
    if params_files:
        raise InvalidInput("--params is for batch files; for a python-batch config, use -p")
    return partial(_run_config, file, params)


def _is_config(source: bytes) -> bool:
    """Whether a YAML or JSON file is one of python-batch's, which have no `jobs`."""
    key = r"""(?m)(?:^'?|")({})['"]?\s*:"""
    # The keys are ASCII, which this finds in any encoding. The reader judges the rest.
    text = source.decode("ascii", "ignore").replace("\0", "").replace("\r", "\n")
    is_like_one = re.search(key.format("job_prefix|script_text|machine_type|template_link"), text)
    return bool(is_like_one) and not re.search(key.format("jobs|include"), text)


def _run_config(file: str, params: tuple[str, ...]) -> None:
    from batchyard.gbatch.batch import load_batch

    load_batch(file, params).run()


def _run_batch_file(file: str, params: tuple[str, ...], params_files: tuple[str, ...]) -> None:
    from batchyard.batch_file import load_batch

    load_batch(file, params, params_files).run()


def _run_script(file: str, source: bytes, arguments: tuple[str, ...]) -> None:
    path = os.path.abspath(file)
    try:
        code = compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[union-attr]
        raise InvalidInput(f"{file}{line}: {getattr(error, 'msg', error)}") from None
    module = types.ModuleType("__main__")
    module.__file__ = path
    sys.argv = [file, *arguments]
    sys.path[:1] = [os.path.dirname(os.path.realpath(path)), *sys.path[: sys.flags.safe_path]]
    # The command's own module is kept, or its globals would be cleared while it runs.
    sys.modules["__batchyard_main__"], sys.modules["__main__"] = sys.modules["__main__"], module
    exec(code, module.__dict__)
