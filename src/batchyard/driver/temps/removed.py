"""Stands in for removed `Temp` outputs, so that the jobs that read them can still be reused."""

import os
import stat
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from batchyard.core.fingerprint import ABSENT, digest, shown
from batchyard.core.graph import Graph
from batchyard.core.spec import STAMP, STATE_FOLDER, JobSpec, files_of, is_temp
from batchyard.journal.layout import Layout
from batchyard.journal.rows import Record
from batchyard.runtime.base import files
from batchyard.storage.contents import Contents, Seen

REMOVED = "removed"
"""The stamp of a removed file. It is also its digest, if no job ever read it."""
UNMADE = "unmade:"
"""How the digest of a Temp begins that was never made, as its readers were accepted."""


def _around(path: str, temps: Container[str]) -> str:
    """The one of `temps` that `path` is or lies in, or ""."""
    while path.startswith(STATE_FOLDER) and path not in temps:
        path = path.rpartition("/")[0]
    return path if path in temps else ""


def _has_broken_link(where: str) -> bool:
    if os.path.isdir(where):
        return any(stat.S_ISLNK(status.st_mode) for _, status in files.walk(where))
    return os.path.islink(where) and not os.path.exists(where)


class RemovedTemps:
    """The recorded digests of removed Temps, and the jobs that are to make them again."""

    def __init__(self, graph: Graph, layout: Layout, contents: Contents) -> None:
        self._graph, self._layout, self._contents = graph, layout, contents
        self._digests: dict[str, tuple[int, str]] = {}
        """By path: its maker, and what it held."""
        self._paths: dict[int, list[str]] = {}
        self._directories: dict[int, list[str]] = {}
        """By job: where its removed directory outputs were."""
        self._stand_ins: dict[str, str] = {}
        """By Temp: what counts as its digest in fingerprints, from `Record.stand_ins`."""
        self.foreseen: dict[str, str] = {}
        """In a dry run: the digests of the files that a real run would restore."""
        self.unmoved: dict[str, str] = {}
        """In a dry run: for a renamed job's `Temp` folder, the one that a real run would move."""
        self.irreplaceable: set[int] = set()
        """The jobs that could not run again, as an input is gone."""
        self.removing: dict[int, list[Callable[[], None]]] = {}
        """The jobs whose Temps are being deleted right now, with what to call afterwards."""
        self.to_remake: dict[int, str] = {}
        """The jobs that must make their Temps again, each with the reason."""
        self.reopened: dict[int, bool] = {}
        """The jobs that are checked again, and whether each has succeeded in this run."""

    def among(self, spec: JobSpec, record: Record) -> list[str]:
        """Those of a job's outputs that were removed."""
        folder, removed = self._layout.temp(spec.name) + "/", record.removed or ()
        names = [p[len(folder) :] for _, _, p in files_of(spec.outputs) if p.startswith(folder)]
        return [folder + name for name in names if name in removed or name + "/" in removed]

    def clear_remains(self, spec: JobSpec, record: Record | None) -> None:
        """Remove what cleaning or pruning left of a job's Temps, before they are made again.

        Publishing would take it for a user's edit, and move it aside.
        """
        if record and record.removed:
            for path in self.among(spec, record):
                files.remove(self._layout.in_workdir(path, ""))
        for _, _, path in files_of(spec.outputs) if record and record.linked else ():
            if is_temp(path) and _has_broken_link(where := self._layout.in_workdir(path, "")):
                files.remove(where)

    def note_stand_ins(self, spec: JobSpec, record: Record) -> None:
        for (_, _, path), stand_in in zip(files_of(spec.outputs), record.stand_ins, strict=False):
            if stand_in:
                self._stand_ins[path] = stand_in

    def counter(self, seen: Mapping[str, Seen | None]) -> Callable[[str], str]:
        """Gives what a fingerprint has for each of the inputs that were `seen`."""

        def counted(path: str) -> str:
            if not (found := seen.get(path)):
                return ABSENT
            if self._stand_ins and (temp := _around(path, self._stand_ins)):
                stand_in = self._stand_ins[temp]
                return stand_in if temp == path else digest((stand_in, shown(path)))
            return found[1]

        return counted

    def _entry(self, path: str) -> tuple[int, str] | None:
        """The names in a directory that was never made are not known, so it may hold any."""
        if path in self._digests or not self._stand_ins:
            return self._digests.get(path)
        entry = self._digests.get(_around(path, self._digests))
        return entry if entry and entry[1].startswith(UNMADE) else None

    def add_purged(self, spec: JobSpec, record: Record) -> None:
        """List as removed the Temps that a site has purged from a workdir on its scratch disk."""
        layout = self._layout
        if not record.outputs or record.temps or not os.path.islink(layout.workdir):
            return
        folder, gone = layout.temp(spec.name) + "/", set(self.among(spec, record))
        for (_, _, path), made in zip(files_of(spec.outputs), record.outputs, strict=True):
            if not made or not path.startswith(folder) or path in gone:
                continue
            name, where = path[len(folder) :], layout.absolute(path)
            if not made.startswith(files.DIRECTORY):
                purged = {} if os.path.lexists(where) else {name: ""}
            elif (members := self._contents.listings.read(path, made)) is None:
                continue
            else:
                # A purge goes file by file, and may leave some.
                if all(os.path.lexists(f"{where}/{member}") for member in ("", *members)):
                    continue
                known = self._contents.known_members(path, made)
                purged = {f"{name}/{member}": known.get(member, "") for member in ("", *members)}
            if purged:
                record.removed = (record.removed or {}) | purged

    def note(self, job: int, record: Record) -> None:
        """Stand in for the outputs that a done job's record lists as removed."""
        spec, layout = self._graph.jobs[job], self._layout
        folder, removed = layout.temp(spec.name), record.removed or {}
        digests = {f"{folder}/{name}".rstrip("/"): held for name, held in removed.items()}
        paths = (path for _, _, path in files_of(spec.outputs))
        for path, made in zip(paths, record.outputs, strict=True):
            if made and path in digests:
                digests[path] = made
                if made.startswith(files.DIRECTORY):
                    stem = path[len(folder) + 1 :] + "/"
                    inside = [n[len(stem) :] for n in removed if n.startswith(stem) and n != stem]
                    layout.listings[where := layout.absolute(path)] = inside
                    self._directories.setdefault(job, []).append(where)
        self._paths[job] = list(digests)
        self._digests |= {path: (job, held or REMOVED) for path, held in digests.items()}

    def withdraw(self, job: int) -> None:
        """Stop standing in for the outputs of a job that was reopened."""
        for path in self._paths.pop(job, ()):
            del self._digests[path]
        for _, _, path in files_of(self._graph.jobs[job].outputs) if self._stand_ins else ():
            self._stand_ins.pop(path, None)
        for where in self._directories.pop(job, ()):
            self._layout.listings.pop(where, None)

    def look(self, path: str) -> Seen | None:
        """`Contents.look`, with recorded digests for removed files."""
        if path in self.foreseen:
            return "", self.foreseen[path]
        if not (entry := self._entry(path)):
            if self.unmoved and (folder := _around(path, self.unmoved)):
                path = self.unmoved[folder] + path[len(folder) :]
            return self._contents.look(path)
        spared = self._contents.look(path) if path.endswith("/" + STAMP) else None
        return spared or (REMOVED, entry[1])

    def makers_for(self, job: int, paths: Iterable[str]) -> dict[int, str]:
        """The jobs that must run before `job` can read `paths`, each with the reason."""
        name = self._graph.jobs[job].name
        return {
            entry[0]: f'its Temp "{shown(path)}" was removed, and "{name}" needs it'
            for path in paths
            if (entry := self._entry(path))
        }

    def remade_for(
        self, jobs: Iterable[int], is_stored: Callable[[int], bool] | None
    ) -> Iterator[tuple[int, str]]:
        """For a dry run: the jobs that would remake Temps if `jobs` ran, each with the reason."""
        stack, found = sorted(jobs if self._digests else (), reverse=True), set()
        while stack:
            job = stack.pop()
            paths = (path for _, _, path in files_of(self._graph.jobs[job].inputs))
            needed = (path for path in paths if not path.endswith("/" + STAMP))
            for maker, why in self.makers_for(job, needed).items():
                if maker not in found and not (is_stored and is_stored(maker)):
                    found.add(maker)
                    stack.append(maker)
                    yield maker, why
