"""`batchyard run`: runs a script with the flags as defaults for its `run()` calls."""

import os
import sys
import types
from functools import partial
from typing import Any

import click

from batchyard.core.errors import InvalidInput, explained

from .launch import launch, run_flags


@click.command()
@click.argument("file", type=click.Path())
@click.argument("arguments", nargs=-1)
@run_flags
def run(file: str, arguments: tuple[str, ...], **flags: Any) -> None:
    """Run the Python script FILE, as `python FILE` would. ARGUMENTS, after --, go to the script."""
    try:
        with open(file, "rb") as stream:
            source = stream.read()
    except OSError as error:
        raise InvalidInput(f"cannot read {explained(error)}") from None
    work = partial(_run_script, file, source, arguments)
    launch(work, os.getcwd(), file, (source, arguments), **flags)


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
