"""Tells which `Temp` outputs must stay, because remaking them would not make up for their loss."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator

from batchyard.core.report import Report
from batchyard.core.spec import STATE_FOLDER
from batchyard.journal.history import History
from batchyard.journal.layout import Layout, layouts_in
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
