"""Tells which `Temp` outputs must stay, because remaking them would not make up for their loss."""

import contextlib
import json
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cache

from batchyard.core.fingerprint import inputs_in
from batchyard.core.report import Report
from batchyard.core.spec import STATE_FOLDER, is_temp
from batchyard.journal.history import History
from batchyard.journal.layout import Layout, layouts_in
from batchyard.journal.rows import Record
from batchyard.runtime.protocol import SPEC, is_url
from batchyard.storage.temps import link_targets, temp_folder_of


def needed_elsewhere(
    layout: Layout, workdir: str, known: Iterable[str], failed: Iterable[Report]
) -> dict[str, str]:
    """By the name of a `Temp` folder in `workdir`, why it stays. `known` is the batch's files."""
    top = f"{workdir}/temp"
    reasons = {
        name: f'"{report.name}" failed, and `debug` needs them'
        for report in failed
        for name in _read_by(layout, report.key, workdir)
    }
    reasons |= dict.fromkeys(_borrowed(layout, layout.relative(top)), "another batch reads them")
    if is_url(top):
        return reasons
    places = [layout.absolute(path) for path in known if not path.startswith(STATE_FOLDER + "/")]
    places += (f"{workdir}/{name}" for name in reasons)
    linked = _linked(top, [place for place in places if not is_url(place)])
    return dict.fromkeys(linked, "an output or an input links to them") | reasons


def _folders(top: str, paths: Iterable[str]) -> set[str]:
    """The names of the `Temp` folders in `top` that hold any of `paths`."""
    inside = (path[len(top) :] for path in paths if path.startswith(top + "/"))
    return {"temp" + "/".join(path.split("/")[:3]) for path in inside}


def _read_by(layout: Layout, key: str, workdir: str) -> Iterator[str]:
    """The `Temp` folders in `workdir` that a failed attempt read, if it can be rebuilt at all."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        with open(f"{layout.attempt(key)}/{SPEC}", "rb") as file:
            reads = json.load(file)["reads"]
        for location in (layout.rebased(read[0]) for read in reads):
            if location.startswith(workdir + "/") and (name := temp_folder_of(location)):
                yield name


def _borrowed(layout: Layout, top: str) -> set[str]:
    paths = []
    for other in layouts_in(layout.root):
        if other.folder != layout.folder:
            with History(other) as history:
                paths += history.files_in(top)
    return _folders(top, paths)


def _linked(location: str, places: list[str]) -> set[str]:
    """The `Temp` folders that `places` lead into, be it by way of another."""
    top = os.path.realpath(location)
    above = map(os.path.realpath, set(map(os.path.dirname, places)))
    more = _folders(top, [*above, *link_targets(places)])
    linked: set[str] = set()
    while more:
        linked |= more
        more = _folders(top, link_targets(top + name.removeprefix("temp") for name in more))
        more -= linked
    return linked


def irreplaceable(
    history: History, known: Container[str], exists: Callable[[str], bool]
) -> dict[int, str]:
    """By job id, for those with Temps that may be unable to run again: an input that is gone.

    A published input counts too. Its maker may have left the batch, or lost an input of its own.
    """
    records = {job.id: job.record for job in history.every_job() if job.record}
    exists = cache(exists)
    gone: dict[int, str] = {}
    readers: dict[int, list[int]] = {}
    for job, inputs, parents in _temp_makers(history, records, known):
        if path := next((path for path in inputs if not is_temp(path) and not exists(path)), ""):
            gone[job] = path
        for parent in parents:
            readers.setdefault(parent, []).append(job)
    # Where such a job's Temps were removed before, their readers cannot run again either.
    stack = list(gone)
    while stack:
        job = stack.pop()
        for reader in readers.get(job, ()) if records[job].removed else ():
            if reader not in gone:
                gone[reader] = gone[job]
                stack.append(reader)
    return gone


def _temp_makers(
    history: History, records: Mapping[int, Record], known: Container[str]
) -> Iterator[tuple[int, list[str], list[int]]]:
    """Each job that may have Temps, with its inputs and its parents."""
    origins, run = history.origins(), history.last_run()
    is_old = any(not record.origin for record in records.values())
    parents = history.parents(run.id) if run and is_old else {}
    for job, record in records.items():
        if record.origin:
            origin = origins[record.origin][1]
            if any(is_temp(path) for path, _ in origin.outputs):
                inputs = [path for path, _, _ in origin.inputs]
                yield job, inputs, [origins[parent][0] for parent in origin.parents]
        elif record.outputs:
            # A record of version 1 has only its fingerprint, which names a Temp without its folder.
            named = inputs_in(json.loads(bytes(record.fingerprint)))
            yield job, [p for p in named if p in known or is_url(p)], parents.get(job, [])
