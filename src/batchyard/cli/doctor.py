"""`batchyard doctor`: shows a target's settings with their origins, and checks the target."""

import contextlib
import json
import os
import sys
from typing import Any

import click
import msgspec

from batchyard.api.targets import Traced, trace_target
from batchyard.backends import backend_class
from batchyard.backends.base import Context
from batchyard.core.errors import BatchyardError
from batchyard.core.options import parse_options
from batchyard.core.text import printable
from batchyard.journal.layout import Layout
from batchyard.readers.settings import read_settings
from batchyard.runtime.base.loop import Loop

from .launch import on_flag, set_flag


@click.command()
@on_flag
@set_flag
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def doctor(on: str | None, settings: tuple[str, ...], as_json: bool) -> None:
    """Show each setting of a target with where it came from, and check the target.

    Exits with 2 if a setting is wrong, and with 1 if a check fails.
    """
    root = os.getcwd()
    found = read_settings(root, os.environ)
    chosen = found.choose(on, os.environ)
    traced = trace_target(chosen, found, settings)
    rows = [("target", chosen.value, chosen.origin), *_rows(traced)]
    checks = _checks(traced, root)
    if as_json:
        document = {
            "files": found.files,
            "targets": list(found.targets),
            "settings": [dict(zip(("name", "value", "origin"), row, strict=True)) for row in rows],
            "checks": [{"ok": ok, "message": message} for ok, message in checks],
        }
        print(json.dumps(document, default=str))
    else:
        lines = [f"Settings files: {', '.join(found.files) or 'none'}"]
        lines += [f"Targets in them: {', '.join(found.targets)}"] if found.targets else []
        texts = [(name, _shown(value), origin) for name, value, origin in rows]
        first, second = (min(40, max(len(row[at]) for row in texts)) for at in (0, 1))
        lines += ["", *(f"{a:{first}}  {b:{second}}  {origin}" for a, b, origin in texts), ""]
        lines += [f"{'ok' if ok else 'FAILED':6}  {message}" for ok, message in checks]
        print(printable("\n".join(lines).rstrip()))
    sys.exit(0 if all(ok for ok, _ in checks) else 1)


def _rows(traced: Traced) -> list[tuple[str, Any, str]]:
    """The back end, each of its settings whether given or not, and the jobs' defaults."""
    target, origins = traced
    parsed = backend_class(target.backend).parse_settings(target.settings)
    unset = {"backend": target.backend} | msgspec.structs.asdict(parsed)
    rows: list[tuple[str, Any, str]] = []
    for name in (*unset, "defaults", "jobs"):
        given = [(".".join(key), s.value, s.origin) for key, s in origins.items() if key[0] == name]
        if not given and name in unset:
            given = [(name, msgspec.to_builtins(unset[name], enc_hook=str), "default")]
        rows += given
    return rows


def _checks(traced: Traced, root: str) -> list[tuple[bool, str]]:
    kind = backend_class(traced.target.backend)
    defaults = parse_options(traced.target.defaults)[0]
    with contextlib.closing(Loop()) as loop:
        layout, name = Layout(root, "doctor"), traced.target.name
        context = Context(layout, loop, read_only=True, target=name, defaults=defaults)
        try:
            return kind(kind.parse_settings(traced.target.settings), context).check()
        except (BatchyardError, OSError) as error:
            return [(False, str(error))]


def _shown(value: object) -> str:
    if value is None:
        return "-"
    plain = isinstance(value, str) and value and "\n" not in value
    return str(value) if plain else json.dumps(value, ensure_ascii=False, default=str)
