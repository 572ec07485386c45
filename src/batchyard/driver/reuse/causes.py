"""Names what differs between a job's record and its present fingerprint."""

from collections import Counter
from collections.abc import Mapping

from msgspec import json

from batchyard.core.fingerprint import Fingerprint, differences, shown
from batchyard.core.graph import Graph
from batchyard.core.report import Report
from batchyard.core.spec import JobSpec, ResultOf, files_of
from batchyard.core.states import State
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import Cause, Record

_MOST_KEPT = 200
_MOST_MAKERS = 5
_MOST_COMPARED = 50


def changes(
    graph: Graph, journal: JournalReader, spec: JobSpec, record: Record, parts: Fingerprint
) -> list[str]:
    old = json.decode(record.fingerprint)
    found = differences(old, parts)
    if not (call := spec.call):
        return found
    finer = {
        f"result {number} changed": [_result_changed(graph, need.job)]
        for number, need in enumerate(call.needs, 1)
    }
    for number, need in enumerate(call.needs, 1):
        behind = f'the code behind the result of "{graph.jobs[need.job].name}"'
        for change in ("changed", "is new", "was removed"):
            finer[f"the code behind result {number} {change}"] = [f"{behind} {change}"]
    if "function changed" in found and (before := journal.function_parts(old["function"])):
        finer["function changed"] = differences(before, call.function.parts)
    if "arguments changed" in found and record.arguments:
        from batchyard.snapshot.arguments import parts_of

        if now := parts_of(call, journal.layout.root):
            finer["arguments changed"] = differences(record.arguments, now)
    return [cause for change in found for cause in finer.get(change) or [change]]


class EarlierCalls:
    """Compares a new job with the earlier calls of its function that are no longer in the batch.

    A job with no name is named by its arguments, so one that differs in every run is always new.
    """

    def __init__(self, graph: Graph, journal: JournalReader) -> None:
        self._graph = graph
        self._journal = journal
        self._gone: dict[str, list[Record]] = {}
        self._asked: Counter[str] = Counter()

    def difference(self, spec: JobSpec, parts: Fingerprint) -> str:
        """The end of a sentence that names the arguments in which the nearest one differs."""
        self._asked[spec.group] += 1
        if spec.call is None or self._asked[spec.group] > _MOST_COMPARED:
            return ""
        if spec.group not in self._gone:
            records = self._journal.latest_records(spec.group, _MOST_KEPT)
            self._gone[spec.group] = [
                record
                for name, record in records.items()
                if record.arguments and not self._graph.has(name)
            ]
        alike = [
            record.arguments
            for record in self._gone[spec.group]
            if json.decode(record.fingerprint).get("function") == parts["function"]
        ]
        if not alike:
            return ""
        from batchyard.snapshot.arguments import parts_of

        now = parts_of(spec.call, self._journal.layout.root)
        nearest = min((differences(before or {}, now) for before in alike), key=len)
        return f" (since an earlier call, {nearest[0]})" if len(nearest) == 1 else ""


def _result_changed(graph: Graph, job: int) -> str:
    return f'the result of "{graph.jobs[job].name}" changed'


def traced(
    graph: Graph, reports: Mapping[int, Report], spec: JobSpec, found: list[str]
) -> list[Cause]:
    """The causes that `changes` found, each with the jobs that made the changed input."""
    kept = found[:_MOST_KEPT]
    makers: dict[str, list[int]] = {cause: [] for cause in kept}
    read = [("input", path) for _, _, path in files_of(spec.inputs)]
    for kind, path in [*read, *(("file", path) for path in spec.options.files)]:
        if (cause := f'{kind} "{shown(path)}" changed') in makers:
            makers[cause] += graph.makers_of(path)
    for need in spec.call.needs if spec.call else ():
        makers.get(_result_changed(graph, need.job), []).append(need.job)
    for param in spec.params:
        jobs = [item.job for item in param.items if type(item) is ResultOf]
        makers.get(f'param "{param.name}" changed', []).extend(jobs)
    causes = []
    for cause, jobs in makers.items():
        # Temps of one name count as one input. Of their makers, those that ran are the likely ones.
        ran = [job for job in jobs if job in reports and reports[job].state is State.SUCCEEDED]
        named = list(dict.fromkeys(ran or jobs))[:_MOST_MAKERS]
        causes.append(Cause(cause, [graph.jobs[job].name for job in named]))
    if len(found) > len(kept):
        causes.append(Cause(f"and {len(found) - len(kept):,} more", []))
    return causes
