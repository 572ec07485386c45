"""`batchyard clean`: frees the workdirs of old attempts and temporary files."""

import json
import os
import sys
from collections.abc import Callable, Mapping

import click

from batchyard.core.errors import BatchyardError, InvalidInput, explained
from batchyard.core.text import printable
from batchyard.core.units import counted, format_size
from batchyard.maintenance import cleaning
from batchyard.maintenance.cleaning.survey import Kind, Piece, Survey
from batchyard.runtime.protocol import is_url

from .batches import batch_option, find_batches

_MOST_NOTES = 8
_WHAT: dict[Kind, Callable[[int], str]] = {
    Kind.ATTEMPTS: lambda count: f"files of {counted(count, 'old attempt')}",
    Kind.TEMPS: lambda count: f"Temp outputs of {counted(count, 'job')}",
    Kind.OTHER: lambda count: "uploads, downloads and records that no job needs",
}


@click.command()
@batch_option
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("-n", "--dry-run", is_flag=True, help="Only show what would be removed.")
@click.option(
    "--environments",
    is_flag=True,
    help="Instead, remove the conda environments that no batch has used for 30 days.",
)
@click.option("--json", "as_json", is_flag=True, help="Print it as one JSON document.")
def clean(batch: str | None, yes: bool, dry_run: bool, environments: bool, as_json: bool) -> None:
    """Remove old attempts and temporary files of this folder's batches, in buckets too.

    Published outputs, results and the last logs stay. Nothing reruns because of it: a removed Temp
    is made again only when a job that must run needs it.
    """
    if environments:
        if batch:
            raise InvalidInput("batches share environments, so --environments takes no --batch")
        _clean_environments(yes, dry_run, as_json)
        return
    layouts = {run.batch: layout for layout, run in find_batches(batch)}
    try:
        if yes and not dry_run:
            found = {name: cleaning.clean(layout, name) for name, layout in layouts.items()}
            _show(found)
        else:
            found = {name: cleaning.survey(layout) for name, layout in layouts.items()}
            _show(found)
            if not dry_run:
                is_agreed = not _pieces(found) or _ask(f"Remove {_total(found)}? [y/N] ")
                for name, plan in found.items():
                    agreed = {piece.location for piece in plan.pieces}
                    plan.pieces = []
                    if is_agreed:
                        found[name] = cleaning.clean(layouts[name], name, agreed)
    except OSError as error:
        raise BatchyardError(f"cannot clean {explained(error)}") from None
    _say_freed(_total(found) if _pieces(found) else "", dry_run)
    if as_json:
        print(json.dumps({"batches": [_as_json(*entry) for entry in found.items()]}))
    if faults := [fault for each in found.values() for fault in each.faults]:
        raise BatchyardError("\n".join(_first(faults)))


def _clean_environments(yes: bool, dry_run: bool, as_json: bool) -> None:
    from batchyard.api.targets import target_finder
    from batchyard.environments import store
    from batchyard.readers.settings import read_settings

    root = os.getcwd()
    targets = map(
        target_finder(root, None), ["", "local", *read_settings(root, os.environ).targets]
    )
    folders = {store.folder_of(str(t.settings.get("environments", "")), root) for t in targets}
    try:
        sizes = {p: store.size_of(p) for folder in sorted(folders) for p in store.unused(folder)}
        for path, size in sizes.items():
            _say(f"  {format_size(size):>10}  {path}")
        if sizes and not dry_run:
            is_agreed = yes or _ask(f"Remove {format_size(sum(sizes.values()))}? [y/N] ")
            sizes = {path: size for path, size in sizes.items() if is_agreed and store.remove(path)}
    except OSError as error:
        raise BatchyardError(f"cannot clean {explained(error)}") from None
    _say_freed(format_size(sum(sizes.values())) if sizes else "", dry_run)
    if as_json:
        print(json.dumps({"environments": [{"path": p, "bytes": n} for p, n in sizes.items()]}))


def _say_freed(total: str, dry_run: bool) -> None:
    if total:
        _say(f"{'would free' if dry_run else 'freed'} {total}")
    else:
        _say("nothing to remove" if dry_run else "nothing was removed")


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)


def _ask(question: str) -> bool:
    print(question, end="", file=sys.stderr, flush=True)
    answer = sys.stdin.buffer.readline() if sys.stdin else b""
    if not answer or not sys.stdin.isatty():
        print(file=sys.stderr)
    if not answer:
        raise InvalidInput("there was no answer, so nothing was removed; give --yes")
    return answer.strip().lower() in (b"y", b"yes")


def _pieces(found: Mapping[str, Survey]) -> list[Piece]:
    return [piece for each in found.values() for piece in each.pieces]


def _total(found: Mapping[str, Survey]) -> str:
    return format_size(sum(piece.size for piece in _pieces(found)))


def _rows(survey: Survey) -> list[tuple[str, Kind, int, int]]:
    """For each workdir and kind: how many pieces, and how many bytes."""
    sizes: dict[tuple[str, Kind], list[int]] = {}
    for piece in survey.pieces:
        sizes.setdefault((piece.view.location, piece.kind), []).append(piece.size)
    return sorted((*key, len(each), sum(each)) for key, each in sizes.items())


def _first(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_NOTES
    return lines if rest < 2 else [*lines[:_MOST_NOTES], f"and {rest:,} more like that"]


def _show(found: Mapping[str, Survey]) -> None:
    for name, survey in found.items():
        if survey.pieces or survey.kept:
            _say(f"{name}:")
        for workdir, kind, count, size in _rows(survey):
            where = "" if not is_url(workdir) else f", in {workdir}"
            _say(f"  {format_size(size):>10}  {_WHAT[kind](count)}{where}")
        for note in _first(survey.kept):
            _say(f"  {'kept':>10}  {note}")
        if survey.unfinished and any(piece.kind is Kind.TEMPS for piece in survey.pieces):
            jobs = counted(survey.unfinished, "job")
            _say(f"  {'note':>10}  {jobs} did not succeed; a run makes the Temps they need again")


def _as_json(name: str, survey: Survey) -> dict[str, object]:
    fields = ("workdir", "kind", "count", "bytes")
    removed = [dict(zip(fields, row, strict=True)) for row in _rows(survey)]
    return {"name": name, "removed": removed, "kept": survey.kept}
