"""`batchyard store`: lists, verifies and prunes the store of results."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import click

from batchyard.core.errors import BatchyardError, InvalidInput, explained
from batchyard.core.spec import STATE_FOLDER
from batchyard.core.units import counted, format_size, parse_duration, parse_size
from batchyard.inspecting.lineage import moment
from batchyard.runtime.protocol import is_url
from batchyard.store import upkeep
from batchyard.store.store import Store
from batchyard.store.upkeep import Stored

from .output import json_option, print_json, print_lines, tell

_Number = TypeVar("_Number")


@click.group()
def store() -> None:
    """Look after the store that batchyard.toml names, or else the project's own."""


@contextmanager
def _opened() -> Iterator[Store]:
    root = folder = os.getcwd()
    while folder != "/" and not os.path.isdir(f"{folder}/{STATE_FOLDER}"):
        folder = os.path.dirname(folder)
    found = Store(root if folder == "/" else folder)
    if not (is_url(found.location) or os.path.isdir(found.location)):
        raise InvalidInput(f'there is no store at "{found.location}" yet')
    try:
        yield found
    except OSError as error:
        raise BatchyardError(f"cannot use the store: {explained(error)}") from None


def _as_json(stored: Stored) -> dict[str, object]:
    facts = {"key": stored.key, "bytes": sum(stored.blobs.values()), "fault": stored.fault or None}
    if not (entry := stored.entry):
        return facts
    place = dict(zip(("project", "batch", "job"), entry.made_in, strict=True))
    return facts | place | {"user": entry.origin.user, "made": entry.created, "used": stored.used}


def _line(stored: Stored) -> str:
    words = [stored.key[:12]]
    if entry := stored.entry:
        project, batch, job = entry.made_in
        words += [f"{format_size(sum(stored.blobs.values())):>10}", f"used {moment(stored.used)}"]
        words.append(f"{job} of {batch}, by {entry.origin.user} in {project}")
    return "  ".join(words + [f"DAMAGED: {stored.fault}"] * bool(stored.fault))


def _show(found: Store, entries: list[Stored], summary: str, as_json: bool) -> None:
    if as_json:
        print_json({"store": found.location, "entries": list(map(_as_json, entries))})
    else:
        print_lines([*map(_line, entries), f"{found.location}: {summary}"])


def _count(entries: list[Stored]) -> str:
    return counted(len(entries), "result")


@store.command("list")
@json_option
def listing(as_json: bool) -> None:
    """List its results, the least recently used first."""
    with _opened() as found:
        entries = upkeep.survey(found)
    _show(found, entries, f"{_count(entries)}, {format_size(upkeep.size_of(entries))}", as_json)


@store.command()
@json_option
def verify(as_json: bool) -> None:
    """Read all of it, and list the damaged results. With any, the exit status is 1."""
    with _opened() as found:
        entries = upkeep.verify(found)
    damaged = [stored for stored in entries if stored.fault]
    _show(found, damaged, f"{_count(entries)}, {len(damaged):,} damaged", as_json)
    if damaged:
        raise BatchyardError("a damaged result is never restored; its job runs, and replaces it")


def _parsed(flag: str, text: str | None, parse: Callable[[str], _Number]) -> _Number | None:
    try:
        return None if text is None else parse(text)
    except (ValueError, OverflowError) as error:
        raise InvalidInput(f"{flag}: {error}") from None


@store.command()
@click.option(
    "--older-than", metavar="TIME", help="Remove results unused for this long, such as 30d."
)
@click.option("--max-size", metavar="SIZE", help="Shrink the store to this size, such as 2TB.")
@click.option("-n", "--dry-run", is_flag=True, help="Say what would go; remove nothing.")
@json_option
def prune(older_than: str | None, max_size: str | None, dry_run: bool, as_json: bool) -> None:
    """Remove results. Those that a running batch needs stay."""
    if older_than is None and max_size is None:
        raise InvalidInput("say what to remove, with --older-than, --max-size or both")
    age = _parsed("--older-than", older_than, parse_duration)
    size = _parsed("--max-size", max_size, parse_size)
    with _opened() as found:
        gone, freed, spared = upkeep.prune(found, age, size, dry_run)
    if spared:
        tell(f"kept {counted(spared, 'result')} that running batches need")
    verb = "would remove" if dry_run else "removed"
    _show(found, gone, f"{verb} {_count(gone)}, {format_size(freed)}", as_json)
