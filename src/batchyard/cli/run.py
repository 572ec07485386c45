"""`batchyard run`: runs a batch file, or a script with the flags as defaults for its `run()`."""

import os
import re
import sys
import types
from functools import partial
from typing import Any

import click

from batchyard.core.errors import InvalidInput, explained

from .launch import launch, run_flags

_YAML_MARK = rb"(?m)^(jobs:\s*$|job_prefix:)"


@click.command()
@click.argument("file", type=click.Path())
@click.argument("arguments", nargs=-1)
@click.option(
    "-p", "--param", "params", metavar="NAME=VALUE", multiple=True, help="Set a batch file's param."
)
@run_flags
def run(file: str, arguments: tuple[str, ...], params: tuple[str, ...], **flags: Any) -> None:
    """Run FILE: a batch file, a python-batch config, or a script as `python FILE` would.

    ARGUMENTS, after --, go to the script.
    """
    named_as_batch = file.lower().endswith((".yaml", ".yml", ".json"))
    try:
        with open(file, "rb") as stream:
            # A batch file's reader enforces its size limit; this only tells versions apart.
            source = stream.read(1 << 23 if named_as_batch else -1)
    except OSError as error:
        raise InvalidInput(f"cannot read {explained(error)}") from None
    if named_as_batch or (not file.endswith(".py") and re.search(_YAML_MARK, source)):
        if arguments:
            raise InvalidInput(f'a batch file takes no "{arguments[0]}"; use -p NAME=VALUE')
        work = partial(_run_config if _is_config(source) else _run_batch_file, file, params)
        root = os.path.dirname(os.path.abspath(file))
    elif file.lower().endswith((".csv", ".tsv", ".xlsx", ".jsonl")):
        raise InvalidInput(f'"{file}" is a sheet; name it in a batch file, or use `map --each`')
    elif params:
        raise InvalidInput("-p is for batch files; a script's own arguments go after --")
    else:
        work, root = partial(_run_script, file, source, arguments), os.getcwd()
    launch(work, root, file, (source, arguments, params), **flags)


def _is_config(source: bytes) -> bool:
    """Whether a YAML or JSON file is one of python-batch's, which have no `jobs`."""
    key = r"""(?m)(?:^'?|")({})['"]?\s*:"""
    # The keys are ASCII, which this finds in any encoding. The reader judges the rest.
    text = source.decode("ascii", "ignore").replace("\0", "").replace("\r", "\n")
    is_like_one = re.search(key.format("job_prefix|script_text|machine_type|template_link"), text)
    return bool(is_like_one) and not re.search(key.format("jobs"), text)


def _run_config(file: str, params: tuple[str, ...]) -> None:
    from batchyard.gbatch.batch import load_batch

    load_batch(file, params).run()


def _run_batch_file(file: str, params: tuple[str, ...]) -> None:
    from batchyard.batch_file import load_batch

    load_batch(file, params).run()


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
