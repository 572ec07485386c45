"""Stands in for removed `Temp` outputs, so that the jobs that read them can still be reused."""

from collections.abc import Callable, Iterable, Iterator

from batchyard.core.fingerprint import shown
from batchyard.core.graph import Graph
from batchyard.core.spec import STAMP, JobSpec, files_of
from batchyard.journal.layout import Layout
from batchyard.journal.rows import Record
from batchyard.runtime.base import files
from batchyard.storage.contents import Contents, Seen

REMOVED = "removed"
"""The stamp of a removed file. It is also its digest, if no job ever read it."""


class RemovedTemps:
    """The recorded digests of removed Temps, and the jobs that are to make them again."""

    def __init__(self, graph: Graph, layout: Layout, contents: Contents) -> None:
        self._graph, self._layout, self._contents = graph, layout, contents
        self._digests: dict[str, tuple[int, str]] = {}
        """By path: its maker, and what it held."""
        self._paths: dict[int, list[str]] = {}
        self._directories: dict[int, list[str]] = {}
        """By job: where its removed directory outputs were."""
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

    def note(self, job: int, record: Record) -> None:
        """Stand in for the outputs that a done job's record lists as removed."""
        spec, layout = self._graph.jobs[job], self._layout
        folder, removed = layout.temp(spec.name), record.removed or {}
        digests = {f"{folder}/{name}".rstrip("/"): digest for name, digest in removed.items()}
        paths = (path for _, _, path in files_of(spec.outputs))
        for path, digest in zip(paths, record.outputs, strict=True):
            if digest and path in digests:
                digests[path] = digest
                if digest.startswith(files.DIRECTORY):
                    stem = path[len(folder) + 1 :] + "/"
                    inside = [n[len(stem) :] for n in removed if n.startswith(stem) and n != stem]
                    layout.listings[where := layout.absolute(path)] = inside
                    self._directories.setdefault(job, []).append(where)
        self._paths[job] = list(digests)
        self._digests |= {path: (job, digest or REMOVED) for path, digest in digests.items()}

    def withdraw(self, job: int) -> None:
        """Stop standing in for the outputs of a job that was reopened."""
        for path in self._paths.pop(job, ()):
            del self._digests[path]
        for where in self._directories.pop(job, ()):
            self._layout.listings.pop(where, None)

    def look(self, path: str) -> Seen | None:
        """`Contents.look`, with recorded digests for removed files."""
        if path not in self._digests:
            return self._contents.look(path)
        spared = self._contents.look(path) if path.endswith("/" + STAMP) else None
        return spared or (REMOVED, self._digests[path][1])

    def makers_for(self, job: int, paths: Iterable[str]) -> dict[int, str]:
        """The jobs that must run before `job` can read `paths`, each with the reason."""
        name = self._graph.jobs[job].name
        return {
            self._digests[path][0]: f'its Temp "{shown(path)}" was removed, and "{name}" needs it'
            for path in paths
            if path in self._digests
        }

    def remade_for(self, jobs: Iterable[int]) -> Iterator[tuple[int, str]]:
        """For a dry run: the jobs that would remake Temps if `jobs` ran, each with the reason."""
        stack, found = sorted(jobs, reverse=True), set()
        while stack:
            job = stack.pop()
            paths = (path for _, _, path in files_of(self._graph.jobs[job].inputs))
            needed = (path for path in paths if not path.endswith("/" + STAMP))
            for maker, why in self.makers_for(job, needed).items():
                if maker not in found:
                    found.add(maker)
                    stack.append(maker)
                    yield maker, why
