"""For `--accept`: writes records for outputs that are there, and for the unmade Temps above them."""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Raw

from batchyard.core.fingerprint import digest
from batchyard.core.report import Via
from batchyard.core.spec import files_of, is_temp
from batchyard.journal.layout import Layout
from batchyard.journal.rows import Record
from batchyard.storage.contents import Seen

from ..plan.plan import Plan
from ..state import Check
from ..temps.removed import UNMADE


class Accepting:
    """Decides which jobs that would run are accepted instead."""

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        look: Callable[[Iterable[str]], Mapping[str, Seen | None]],
    ) -> None:
        self._plan, self._graph, self._layout, self._look = plan, plan.graph, layout, look
        self._results_read: set[int] = set()
        self._split: set[int] = set()
        self._above: set[int] = set()
        """The jobs that lead to an acceptable one, by way of Temps alone."""
        self._indexed = 0

    def _index(self) -> None:
        graph = self._graph
        new = range(self._indexed, len(graph.jobs))
        self._indexed = new.stop
        for job in new:
            self._results_read.update(parent for parent, _ in graph.jobs[job].results_needed())
            if graph.jobs[job].expand:
                self._split.update(graph.parents[job])
        stack = [job for job in new if self._plan.is_acceptable(graph.jobs[job])]
        while stack:
            for parent in graph.feeders(stack.pop()) - self._above:
                if self._makes_only_temps(parent):
                    self._above.add(parent)
                    stack.append(parent)

    def _makes_only_temps(self, job: int) -> bool:
        paths = [path for _, _, path in files_of(self._graph.jobs[job].outputs)]
        return bool(paths) and all(map(is_temp, paths))

    def shortfall(self, job: int, has_result: bool) -> str:
        """Why accepting the job's published outputs is not enough for the batch, or ""."""
        self._index()
        if job in self._results_read and not has_result:
            return "its return value is needed, and only its files were accepted"
        outputs = files_of(self._graph.jobs[job].outputs)
        if job in self._split and any(f.directory and is_temp(path) for _, f, path in outputs):
            return "jobs are planned from its Temp directory, which was never made"
        return ""

    def accept(self, job: int, check: Check) -> tuple[Record, Via] | None:
        """A record for a job that would run. `check` has its last one. May raise `WouldBlock`."""
        self._index()
        spec, last = self._graph.jobs[job], check.record
        is_same = bool(last and bytes(last.fingerprint) == check.fingerprint)
        is_named = bool(self._plan.is_to_accept(spec.name))
        via = Via.ACCEPTED if self._plan.is_acceptable(spec) else Via.ASSUMED
        if via is Via.ASSUMED:
            # A job that makes only Temps runs if it has changed, unless it is named itself.
            is_above = job in self._above and (not last or is_same or last.accepted)
            if not (is_above or (is_named and last and self._makes_only_temps(job))):
                return None
        outputs = files_of(spec.outputs)
        seen = self._look(path for _, _, path in outputs if not is_temp(path))
        if not all(file.optional or seen.get(path, True) for _, file, path in outputs):
            return None
        # Readers that are not accepted stay reusable, if they read what the job made before.
        before = _counted(last) if last and (is_same or is_named) else []
        if len(before) != len(outputs):
            before = [None] * len(outputs)
        folder = self._layout.temp(spec.name) + "/"
        record = Record(Raw(check.fingerprint), "", last.seconds if last else 0.0, accepted=True)
        stand_ins: list[str | None] = []
        removed = {}
        for (_, file, path), earlier in zip(outputs, before, strict=True):
            if is_temp(path):
                record.outputs.append(unmade := UNMADE + digest((check.digest, path)))
                stand_ins.append(earlier or unmade)
                removed[path[len(folder) :] + "/" * file.directory] = ""
            else:
                record.outputs.append(found[1] if (found := seen[path]) else None)
                stand_ins.append(None)
        if removed:
            record.stand_ins, record.removed = stand_ins, removed
        elif last and last.outputs == record.outputs:
            record.result = last.result
        return None if self.shortfall(job, bool(record.result)) else (record, via)


def _counted(record: Record) -> list[str | None]:
    """The digests of a record's outputs, as they are in their readers' fingerprints."""
    stand_ins = record.stand_ins or record.outputs
    return [one or other for one, other in zip(stand_ins, record.outputs, strict=True)]
