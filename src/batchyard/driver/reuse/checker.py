"""Decides whether a job can be reused, and says why not."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING

from msgspec import Struct, json

from batchyard.core.call import NO_PARTS
from batchyard.core.fingerprint import ABSENT, Fingerprint, digest, fingerprint, shown
from batchyard.core.graph import Graph
from batchyard.core.machine import Verdict
from batchyard.core.report import Failure, Report
from batchyard.core.spec import JobSpec, files_of
from batchyard.core.states import DONE, State
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import Cause, Record
from batchyard.runtime.base.errors import WouldBlock
from batchyard.runtime.base.files import blob_path
from batchyard.runtime.protocol import is_url
from batchyard.storage.contents import Contents, Seen

from ..results import code_in_result, load_result
from .alterations import Alterations
from .causes import Namesakes, changes, traced

if TYPE_CHECKING:
    from ..plan.versions import Versions
    from ..temps.removed import RemovedTemps

NEW = "it has not succeeded before"
_MOST_CAUSES = 3
_OF_RESULTS = ("the code behind ", "the text of the result ")
_encode = json.Encoder(order="sorted").encode


class Plan(Struct, gc=False):
    """A verdict, and what was seen on the way to it."""

    verdict: Verdict
    why: str = ""
    fingerprint: bytes = b""
    seen: Mapping[str, Seen | None] = {}
    dropped: Collection[str] = ()
    """Inputs whose makers did not succeed. What an earlier run left there is not to be used."""
    record: Record | None = None
    failure: Failure | None = None
    causes: Sequence[Cause] = ()

    @property
    def digest(self) -> str:
        return sha256(self.fingerprint).hexdigest()[:32]


class Judge:
    """Its methods raise `WouldBlock` with the paths that `Contents.study` must see first."""

    def __init__(
        self,
        graph: Graph,
        contents: Contents,
        journal: JournalReader,
        reports: Mapping[int, Report],
        is_forced: Callable[[str], object],
        earlier: Mapping[int, Report],
        versions: "Versions",
    ) -> None:
        """`earlier` is what became of jobs in an earlier `run()` of the same `Batch`."""
        self._graph = graph
        self._contents = contents
        self._journal = journal
        self._reports = reports
        self._is_forced = is_forced
        self._earlier = earlier
        self._versions = versions
        self._namesakes = Namesakes(graph, journal)
        self._writable: set[str] = set()
        self.alterations = Alterations(graph, contents, reports, self._look)
        self.removed: RemovedTemps | None = None
        """None until a job with a removed `Temp` comes up."""
        self.wanted: dict[int, str] = {}
        """The jobs that are revived, each with the reason."""
        self.reopened: dict[int, bool] = {}
        """The jobs that are judged again, and whether each has succeeded in this run."""

    def use_removed(self) -> "RemovedTemps":
        if self.removed is None:
            from ..temps.removed import RemovedTemps

            self.removed = RemovedTemps(self._graph, self._journal.layout, self._contents)
        return self.removed

    def judge(self, job: int, stored: bytes | None, troubled: bool, inherited: str = "") -> Plan:
        """`stored` is its record, and `inherited` the fingerprint of an attempt that was left."""
        spec = self._graph.jobs[job]
        seen: dict[str, Seen | None] = {}
        dropped: Collection[str] = ()
        if spec.inputs or spec.options.files:
            dropped = self._dropped(spec) if troubled else ()
            seen = self._look(path for path in _read_by(spec) if path not in dropped)
            if None in seen.values() and (path := _first_missing(spec, seen, dropped)):
                message = f'its input "{shown(path)}" does not exist'
                return Plan(Verdict.FAIL, failure=Failure("setup", message))
            if self._graph.parents[job] and (message := self.alterations.fault(seen)):
                return Plan(Verdict.FAIL, failure=Failure("setup", message))
        parts = self._describe(spec, seen)
        if troubled and spec.options.always_run:
            parts["a parent's failure"] = "yes"
        plan = Plan(Verdict.RUN, NEW, _encode(parts), seen, dropped, self._journal.record(stored))
        earlier = self._earlier.get(job)
        if earlier and earlier.failure and earlier.failure.fingerprint == plan.digest:
            plan.verdict, plan.failure = Verdict.FAIL, earlier.failure
        elif inherited and inherited == plan.digest and not _unstable(spec):
            plan.verdict = Verdict.ADOPT
        else:
            self._weigh(job, spec, plan, parts, troubled)
        return plan

    def _weigh(
        self, job: int, spec: JobSpec, plan: Plan, parts: Fingerprint, troubled: bool
    ) -> None:
        if record := plan.record:
            if bytes(record.fingerprint) != plan.fingerprint:
                self._blame(spec, plan, self._changes(spec, record, parts))
            elif cause := self._never_reused(job, spec, troubled):
                plan.verdict, plan.why = Verdict.REPEAT, cause
            elif causes := self._spoilt(spec, record):
                self._blame(spec, plan, causes)
            elif record.removed and job in self.wanted:
                plan.verdict, plan.why = Verdict.REPEAT, self.wanted[job]
            else:
                plan.verdict, plan.why = Verdict.REUSE, ""
                self.alterations.expect(spec, record.outputs)
                if record.removed:
                    self.use_removed().note(job, record)
                return
        elif spec.call and spec.call.parts is not NO_PARTS:
            plan.why += self._namesakes.difference(spec, parts)
        if spec.outputs and (obstacle := self._obstacle(spec)):
            plan.verdict, plan.failure = Verdict.FAIL, Failure("setup", obstacle)

    def foresee(self, job: int, stored: bytes | None, pending: Collection[int]) -> Plan:
        """For a dry run, where the jobs in `pending` would run first."""
        if not stored:
            return Plan(Verdict.RUN, NEW)
        graph, spec = self._graph, self._graph.jobs[job]
        feeders = []
        if any(parent in pending for parent in graph.parents[job]):
            feeders = sorted(parent for parent in graph.feeders(job) if parent in pending)
        if not feeders:
            return self.judge(job, stored, troubled=False)
        record = self._journal.record(stored)
        assert record
        unknown = {p for p in _read_by(spec) if any(m in pending for m in graph.makers_of(p))}
        parts = self._describe(spec, self._look(p for p in _read_by(spec) if p not in unknown))
        old = json.decode(record.fingerprint)
        unsure = {f'{kind} "{shown(path)}"' for path in unknown for kind in ("input", "file")}
        if any(parent in pending for parent, _ in spec.results_needed()):
            unsure.update(name for name in parts if name.startswith(("result ", "param ")))
            # Whether a result refers to code is not known until it is there.
            parts |= {name: old[name] for name in old if name.startswith(_OF_RESULTS)}
        parts |= {name: old[name] for name in unsure if name in parts and name in old}
        if causes := self._changes(spec, record, parts) or self._spoilt(spec, record):
            return Plan(Verdict.RUN, _summary(causes))
        if cause := self._never_reused(job, spec, troubled=False):
            return Plan(Verdict.REPEAT, cause)
        names = _summary([f'"{graph.jobs[parent].name}"' for parent in feeders])
        return Plan(Verdict.RUN, f"if what it reads from {names} turns out different")

    def _look(self, paths: Iterable[str]) -> dict[str, Seen | None]:
        seen, slow = {}, []
        look = self.removed.look if self.removed else self._contents.look
        for path in paths:
            try:
                seen[path] = look(path)
            except WouldBlock:
                slow.append(path)
        if slow:
            raise WouldBlock(*slow)
        return seen

    def _dropped(self, spec: JobSpec) -> set[str]:
        return {
            path
            for path in _read_by(spec)
            if any(self._reports[job].state not in DONE for job in self._graph.makers_of(path))
        }

    def _describe(self, spec: JobSpec, seen: Mapping[str, Seen | None]) -> Fingerprint:
        def content(path: str) -> str:
            found = seen.get(path)
            return found[1] if found else ABSENT

        parts = fingerprint(spec, content, self._result_digest, self._code_in)
        # A script gets a result as text, which the code of the result's class makes.
        for job, _ in spec.results_needed() if spec.params else ():
            if (result := self._reports[job].result) and self._code_in(job) is not None:
                name = f'the text of the result of "{self._graph.jobs[job].name}"'
                with suppress(Exception):  # Writing the attempt fails then, and says why.
                    parts[name] = digest(str(load_result(self._journal.layout, result)))
        return parts | self._versions.tracked(spec.options) if spec.options.track else parts

    def _code_in(self, job: int) -> int | None:
        result = self._reports[job].result
        return code_in_result(self._journal.layout, result) if result else None

    def _result_digest(self, job: int) -> str:
        result = self._reports[job].result
        return result["digest"] if result else ABSENT

    def _never_reused(self, job: int, spec: JobSpec, troubled: bool) -> str:
        if self.reopened and self.reopened.get(job):
            return ""
        if troubled and spec.options.always_run:
            return "a parent failed, and it has always_run"
        earlier = self._earlier.get(job)
        if earlier and earlier.state is State.SUCCEEDED:
            return ""
        if not spec.options.cache:
            return "it has cache=False"
        if unstable := _unstable(spec):
            return f"it cannot be reused: {unstable}"
        return "it was forced" if self._is_forced(spec.name) else ""

    def _changes(self, spec: JobSpec, record: Record, parts: Fingerprint) -> list[str]:
        return changes(self._graph, self._journal, spec, record, parts)

    def _blame(self, spec: JobSpec, plan: Plan, found: list[str]) -> None:
        plan.why, plan.causes = _summary(found), traced(self._graph, self._reports, spec, found)

    def _spoilt(self, spec: JobSpec, record: Record) -> list[str]:
        """How what the job left, or read unannounced, is no longer as it was."""
        layout = self._journal.layout
        if record.temps:
            layout.place_temps(spec.name, record.temps)
        outputs = dict(zip([p for _, _, p in files_of(spec.outputs)], record.outputs, strict=True))
        if record.removed:
            for path in self.use_removed().among(spec, record):
                del outputs[path]
        expected: dict[str, str | None] = outputs | record.strays if record.strays else outputs
        if record.result and "data" not in record.result:
            blob = layout.relative(blob_path(layout.blobs, record.result["digest"]))
            expected = expected | {blob: record.result["digest"]}
        causes = []
        for path, seen in self._look(expected).items():
            if not self._contents.holds(path, seen[1] if seen else None, expected[path]):
                if path in record.strays:
                    causes += _untracked_change(
                        layout.absolute(path), path, record.strays[path], seen
                    )
                else:
                    what = f'output "{shown(path)}"' if path in outputs else "its stored result"
                    causes.append(f"{what} {'was altered' if seen else 'is missing'}")
        return causes

    def _obstacle(self, spec: JobSpec) -> str:
        """Why its outputs could not be published: better known before the work than after."""
        for _, _, path in files_of(spec.outputs):
            folder = self._journal.layout.absolute(path).rpartition("/")[0] or "/"
            if folder in self._writable or is_url(folder):
                continue
            existing = folder
            while not os.path.lexists(existing):
                existing = os.path.dirname(existing)
            if not os.path.isdir(existing):
                return f'cannot write its output "{path}": "{existing}" is not a folder'
            if not os.access(existing, os.W_OK | os.X_OK):
                return f'cannot write its output "{path}": the folder "{existing}" is read-only'
            self._writable.add(folder)
        return ""


def _untracked_change(place: str, path: str, noted: str, seen: Seen | None) -> list[str]:
    """`noted` is the digest of the file's bytes, with those that `with_syntax` added."""
    from batchyard.snapshot.syntax import with_syntax

    now = with_syntax(place, seen[1], True).split() if seen else []
    content, *meaning = noted.split() or [""]
    if now[:1] == [content] or (meaning and now[1 : 1 + len(meaning)] == meaning):
        return []
    return [f'{"module" if path.endswith((".py", ".so")) else "file"} "{path}" changed']


def _read_by(spec: JobSpec) -> list[str]:
    return [*(path for _, _, path in files_of(spec.inputs)), *spec.options.files]


def _first_missing(spec: JobSpec, seen: Mapping[str, Seen | None], dropped: Collection[str]) -> str:
    required = [path for _, file, path in files_of(spec.inputs) if not file.optional]
    missing = (p for p in (*required, *spec.options.files) if p not in dropped and not seen[p])
    return next(missing, "")


def _unstable(spec: JobSpec) -> str | None:
    return (spec.call.function.unstable or spec.call.unstable) if spec.call else None


def _summary(causes: list[str]) -> str:
    if len(causes) > _MOST_CAUSES + 1:
        causes = [*causes[:_MOST_CAUSES], f"and {len(causes) - _MOST_CAUSES:,} more"]
    return ", ".join(causes)
