"""Decides whether a job can be reused, by comparing it with its record, and says why not."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from msgspec import json

from batchyard.core.call import NO_PARTS, Need
from batchyard.core.fingerprint import ABSENT, Fingerprint, digest, fingerprint, shown
from batchyard.core.machine import Decision
from batchyard.core.report import Failure
from batchyard.core.spec import JobSpec, ResultOf, files_of, matcher
from batchyard.core.states import DONE, State
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import Record
from batchyard.runtime.base.errors import WouldBlock
from batchyard.runtime.base.files import blob_path
from batchyard.runtime.protocol import is_url
from batchyard.storage.contents import Seen

from ..observer import RunSettings
from ..plan.plan import Plan
from ..results import PartDigests, code_in_result, load_result
from ..state import Check
from ..temps.removed import RemovedTemps
from .alterations import Alterations
from .causes import EarlierCalls, changes, traced

NEW = "it has not succeeded before"
_MOST_CAUSES = 3
_OF_RESULTS = ("the code behind ", "the text of the result ")
_encode = json.Encoder(order="sorted").encode


class ReuseChecker:
    """The reuse check, for real runs and dry runs. It neither blocks nor talks to the machine.

    Its methods raise `WouldBlock` with the paths that `Plan.studies` must hash or list first.
    """

    def __init__(
        self, plan: Plan, journal: JournalReader, settings: RunSettings, removed: RemovedTemps
    ) -> None:
        self._graph, self._contents, self._reports = plan.graph, plan.contents, plan.reports
        self._versions, self._journal, self._removed = plan.versions, journal, removed
        self._is_forced, self._earlier = matcher(settings.force), settings.earlier
        self._earlier_calls = EarlierCalls(plan.graph, journal)
        self._plan = plan
        self._parts = PartDigests(journal.layout)
        self._writable: set[str] = set()
        self.alterations = Alterations(plan.graph, plan.contents, plan.reports, self._look)

    def check(
        self, job: int, stored: bytes | None, parent_failed: bool, inherited: str = ""
    ) -> Check:
        """Check a job against its record, `stored`, and an `inherited` attempt's fingerprint."""
        spec = self._graph.jobs[job]
        seen: dict[str, Seen | None] = {}
        dropped: Collection[str] = ()
        if spec.inputs or spec.options.files:
            dropped = self._dropped(spec) if parent_failed else ()
            seen = self._look(path for path in _read_by(spec) if path not in dropped)
            if None in seen.values() and (path := _first_missing(spec, seen, dropped)):
                message = f'its input "{shown(path)}" does not exist'
                return Check(Decision.FAIL, failure=Failure("setup", message))
            if self._graph.parents[job] and (message := self.alterations.fault(seen)):
                return Check(Decision.FAIL, failure=Failure("setup", message))
        parts = self._describe(spec, seen)
        if parent_failed and spec.options.always_run:
            parts["a parent's failure"] = "yes"
        check = Check(
            Decision.RUN, NEW, _encode(parts), seen, dropped, self._journal.record(stored)
        )
        earlier = self._earlier.get(job)
        if earlier and earlier.failure and earlier.failure.fingerprint == check.digest:
            check.decision, check.failure = Decision.FAIL, earlier.failure
        elif inherited and inherited == check.digest and not _unstable(spec):
            check.decision = Decision.ADOPT
        else:
            self._compare(job, spec, check, parts, parent_failed)
        return check

    def _compare(
        self, job: int, spec: JobSpec, check: Check, parts: Fingerprint, parent_failed: bool
    ) -> None:
        if record := check.record:
            comparable, news = self._as_made(spec, record, parts)
            encoded = check.fingerprint if comparable is parts else _encode(comparable)
            if news or bytes(record.fingerprint) != encoded:
                news += changes(self._graph, self._journal, spec, record, comparable)
                self._explain(spec, check, news)
            elif cause := self._never_reused(job, spec, parent_failed):
                check.decision, check.why = Decision.REPEAT, cause
            elif causes := self._stale_files(spec, record):
                self._explain(spec, check, causes)
            elif record.removed and job in self._removed.to_remake:
                check.decision, check.why = Decision.REPEAT, self._removed.to_remake[job]
            else:
                check.decision, check.why = Decision.REUSE, ""
                self.alterations.expect(spec, record.outputs)
                if record.removed:
                    self._removed.note(job, record)
                return
        elif spec.call and spec.call.parts is not NO_PARTS:
            check.why += self._earlier_calls.difference(spec, parts)
        if spec.outputs and (obstacle := self._obstacle(spec)):
            check.decision, check.failure = Decision.FAIL, Failure("setup", obstacle)

    def predict(self, job: int, stored: bytes | None, pending: Collection[int]) -> Check:
        """The check of a dry run, in which the jobs in `pending` would have run first."""
        if not stored:
            return Check(Decision.RUN, NEW)
        graph, spec = self._graph, self._graph.jobs[job]
        feeders = []
        if any(parent in pending for parent in graph.parents[job]):
            feeders = sorted(parent for parent in graph.feeders(job) if parent in pending)
        if not feeders:
            return self.check(job, stored, parent_failed=False)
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
        parts, causes = self._as_made(spec, record, parts)
        causes += changes(self._graph, self._journal, spec, record, parts)
        if causes := causes or self._stale_files(spec, record):
            return Check(Decision.RUN, _summary(causes))
        if cause := self._never_reused(job, spec, parent_failed=False):
            return Check(Decision.REPEAT, cause)
        names = _summary([f'"{graph.jobs[parent].name}"' for parent in feeders])
        return Check(Decision.RUN, f"if what it reads from {names} turns out different")

    def _as_made(
        self, spec: JobSpec, record: Record, parts: Fingerprint
    ) -> tuple[Fingerprint, list[str]]:
        """`parts` with the record's own for software, and how that software has changed since."""
        if not (need := self._plan.software and self._plan.software.need_of(spec)):
            return parts, []
        old = json.decode(record.fingerprint).get(need.PART)
        others = {name: part for name, part in parts.items() if name != need.PART}
        news = need.changes(old, record, self._journal.function_parts)
        return others if old is None else others | {need.PART: old}, news

    def _look(self, paths: Iterable[str]) -> dict[str, Seen | None]:
        seen, unread = {}, []
        for path in paths:
            try:
                seen[path] = self._removed.look(path)
            except WouldBlock:
                unread.append(path)
        if unread:
            raise WouldBlock(*unread)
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
        if self._plan.software and (need := self._plan.software.need_of(spec)):
            parts |= need.parts()
        return parts | self._versions.tracked(spec.options) if spec.options.track else parts

    def _code_in(self, job: int) -> int | None:
        result = self._reports[job].result
        return code_in_result(self._journal.layout, result) if result else None

    def _result_digest(self, taken: Need | ResultOf) -> str:
        result = self._reports[taken.job].result
        if result and taken.keys:
            return self._parts.digest(result, taken.keys)
        return result["digest"] if result else ABSENT

    def _never_reused(self, job: int, spec: JobSpec, parent_failed: bool) -> str:
        if self._removed.reopened.get(job):
            return ""
        if parent_failed and spec.options.always_run:
            return "a parent failed, and it has always_run"
        earlier = self._earlier.get(job)
        if earlier and earlier.state is State.SUCCEEDED:
            return ""
        if not spec.options.cache:
            return "it has cache=False"
        if unstable := _unstable(spec):
            return f"it cannot be reused: {unstable}"
        return "it was forced" if self._is_forced(spec.name) else ""

    def _explain(self, spec: JobSpec, check: Check, found: list[str]) -> None:
        check.why, check.causes = _summary(found), traced(self._graph, self._reports, spec, found)

    def _stale_files(self, spec: JobSpec, record: Record) -> list[str]:
        """A cause for each output, stored result or untracked import that has changed or gone."""
        layout = self._journal.layout
        if record.temps:
            layout.place_temps(spec.name, record.temps)
        outputs = dict(zip([p for _, _, p in files_of(spec.outputs)], record.outputs, strict=True))
        if record.removed:
            for path in self._removed.among(spec, record):
                del outputs[path]
        untracked = record.untracked_imports
        expected: dict[str, str | None] = outputs | untracked if untracked else outputs
        if record.result and "data" not in record.result:
            blob = layout.relative(blob_path(layout.blobs, record.result["digest"]))
            expected = expected | {blob: record.result["digest"]}
        causes = []
        for path, seen in self._look(expected).items():
            if not self._contents.holds(path, seen[1] if seen else None, expected[path]):
                if path in untracked:
                    causes += _untracked_change(layout.absolute(path), path, untracked[path], seen)
                else:
                    what = f'output "{shown(path)}"' if path in outputs else "its stored result"
                    causes.append(f"{what} {'was altered' if seen else 'is missing'}")
        return causes

    def _obstacle(self, spec: JobSpec) -> str:
        """Why the job's outputs could not be published, or "". It is found before the job runs."""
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
    """The cause, if an untracked file's meaning has changed. `noted` is from `with_syntax`."""
    from batchyard.snapshot.source.syntax import with_syntax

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
