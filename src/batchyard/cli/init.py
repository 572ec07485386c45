"""`batchyard init`: writes a small batch file that works as it is."""

import os
import shlex
import sys

import click

from batchyard.core.errors import InvalidInput, explained

_STARTER = """\
params:
  greeting: Hello                  # change it with -p greeting=Hi
defaults:
  time: 10m
jobs:
  greet:
    each: {grid: {who: [Ada, Grace, Alan]}}    # or a sheet with a row for each job: people.csv
    outputs: {out: "results/{who}.txt"}
    run: |
      echo "$greeting, $who" > "$out"
  gather:
    inputs: {parts: {all: greet.out}}
    outputs: {out: results/all.txt}
    run: |
      cat "${parts[@]}" > "$out"
"""


@click.command()
@click.argument("file", type=click.Path(), default="batch.yaml")
def init(file: str) -> None:
    """Write a small working batch file to FILE (batch.yaml). It never replaces one."""
    if os.path.isdir(file) or file.endswith("/"):
        file = os.path.join(file, "batch.yaml")
    elif not file.lower().endswith((".yaml", ".yml")):
        raise InvalidInput(f'"{file}" must end in .yaml, or be a folder and end in a slash')
    try:
        os.makedirs(os.path.dirname(file) or ".", exist_ok=True)
        with open(file, "x", encoding="utf-8") as stream:
            stream.write(_STARTER)
    except FileExistsError as error:
        raise InvalidInput(f'"{error.filename}" exists already; name another file') from None
    except OSError as error:
        raise InvalidInput(f"cannot write {explained(error)}") from None
    print(f"Wrote {file}. Run it with: batchyard run {shlex.quote(file)}", file=sys.stderr)
