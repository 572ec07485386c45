"""Notices that a file which one job made was altered before another could read it.

It also fails the readers of a raw directory that has lost files while a job had it.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from batchyard.core.fingerprint import shown
from batchyard.core.graph import Graph
from batchyard.core.report import Report
from batchyard.core.spec import JobSpec, files_of
from batchyard.runtime.base.files import DIRECTORY
from batchyard.runtime.protocol import is_url
from batchyard.storage.contents import Contents, Seen

_MOST_NAMED = 5


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMED + 1:
        names = [*names[:_MOST_NAMED], f"and {len(names) - _MOST_NAMED:,} more"]
    return ", ".join(names)


class Alterations:
    """Compares a job's inputs with the digests that their makers ended with in this run."""

    def __init__(
        self,
        graph: Graph,
        contents: Contents,
        reports: Mapping[int, Report],
        look: Callable[[Iterable[str]], Mapping[str, Seen | None]],
    ) -> None:
        self._graph, self._contents, self._reports, self._look = graph, contents, reports, look
        self._digests: dict[str, str | None] = {}
        self._checked: dict[str, int] = {}
        """By directory output: the time up to which changes in it have been checked."""
        self._passed: dict[str, Seen] = {}
        """Inputs that lie in an output or hold one, as they were when they last passed."""
        self._messages: dict[str, str] = {}
        self.consumed: dict[str, tuple[str, str]] = {}
        """By raw directory that a job may have consumed: the digest that it had, and the message."""

    def suspect(self, directory: str, digest: str, jobs: Iterable[int]) -> None:
        """Its readers fail from now on, unless it turns out still to have that digest.

        Nothing tells a job's writes from other people's, and a retry would pass on what is left.
        """
        names = _listed([f'"{self._graph.jobs[job].name}"' for job in dict.fromkeys(jobs)])
        message = (
            f'files in its input "{directory}" were changed or deleted during the run; the jobs '
            f"that had it: {names}. If a job did that, restore the files; if not, run again"
        )
        self.consumed.setdefault(directory, (digest, message))
        self._contents.forget(directory)

    def suspect_on_clusters(self, job: int, seen: Mapping[str, Seen | None]) -> None:
        """After a void attempt. Jobs use a cluster's directories in place, and no walk checks those."""
        for path, found in seen.items():
            if path.startswith("ssh://") and path in self._graph.sources:
                if found and found[1].startswith(DIRECTORY):
                    self.suspect(path, found[1], [job])

    def consumed_among(self, seen: Mapping[str, Seen | None]) -> str:
        """Like `fault`, for the raw directories."""
        for directory, (digest, message) in list(self.consumed.items()):
            local = (path for path in seen if not is_url(path))
            if directory in seen or any(self._graph.overlap(path, directory) for path in local):
                if not (now := self._look([directory])[directory]) or now[1] != digest:
                    return message
                del self.consumed[directory]
        return ""

    def expect(self, spec: JobSpec, digests: Iterable[str | None]) -> None:
        """Note the digests of a done job's outputs."""
        for (_, file, path), digest in zip(files_of(spec.outputs), digests, strict=True):
            self._digests[path] = digest
            if file.directory:
                self._checked[path] = time.time_ns()

    def outputs_at(self, path: str) -> Iterator[str]:
        """The outputs that `path` is, lies in or holds."""
        if path in self._digests:
            yield path
        elif path not in self._graph.sources:
            for maker in self._graph.makers_of(path):
                for _, _, output in files_of(self._graph.jobs[maker].outputs):
                    if output in self._digests and self._graph.overlap(path, output):
                        yield output

    def fault(self, seen: Mapping[str, Seen | None]) -> str:
        """Why a job cannot be given these inputs, or "". May raise `WouldBlock`."""
        for path, found in seen.items():
            if not found or self._digests.get(path) == found[1] or self._passed.get(path) == found:
                continue
            outputs = list(self.outputs_at(path))
            for output in outputs:
                if output != path and output in self._checked:
                    self._look_again_if_newer(output, found[0])
            for output, now in self._look(outputs).items():
                if now and not self._contents.holds(output, now[1], self._digests[output]):
                    return self._message(output)
            if outputs:
                self._passed[path] = found
        return ""

    def _look_again_if_newer(self, directory: str, stamp: str) -> None:
        """Drop a directory's cached digest if the `stamp` of a member shows a later change."""
        parts = stamp.split(":")
        if len(parts) == 4 and parts[2].isdigit() and int(parts[2]) > self._checked[directory]:
            self._checked[directory] = max(int(parts[2]), time.time_ns())
            self._contents.forget(directory)

    def _message(self, output: str) -> str:
        if output not in self._messages:
            graph = self._graph
            maker = graph.makers_of(output)[0]
            had_it = [
                f'"{graph.jobs[job].name}"'
                for job in graph.children(maker)
                if job in self._reports and self._reports[job].attempts
                if any(graph.overlap(p, output) for _, _, p in files_of(graph.jobs[job].inputs))
            ]
            who = f"the jobs that had it: {_listed(had_it)}" if had_it else "no job had read it yet"
            self._messages[output] = (
                f'its input "{shown(output)}" was altered after job "{graph.jobs[maker].name}" '
                f"made it; {who}"
            )
        return self._messages[output]
