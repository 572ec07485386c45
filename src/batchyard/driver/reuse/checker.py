"""Decides whether a job can be reused, by comparing it with its record, and says why not."""

import os
from collections.abc import Collection, Container, Iterable, Mapping
from contextlib import suppress
from functools import partial

from msgspec import json

from batchyard.core.call import NO_PARTS, Need
from batchyard.core.fingerprint import (
    ABSENT,
    Fingerprint,
    but_for_inputs,
    digest,
    fingerprint,
    shown,
)
from batchyard.core.nodes import Decision
from batchyard.core.report import NEW, Failure, Via
from batchyard.core.spec import JobSpec, ResultOf, files_of, matcher
from batchyard.core.states import DONE, State
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import Record, Request
from batchyard.runtime.base.errors import WouldBlock
from batchyard.runtime.base.files import DIRECTORY, blob_path, late_digest
from batchyard.runtime.protocol import is_url
from batchyard.storage.contents import Seen

from ..observer import RunSettings
from ..plan.plan import Plan
from ..results import PartDigests, code_in_result, load_result
from ..state import Check, encode_fingerprint
from ..temps.removed import RemovedTemps
from .accepting import Accepting
from .alterations import Alterations
from .causes import EarlierCalls, changes, traced
from .late import LateDigests
from .renames import Renames, under_name

GONE = "gone"
"""The stamp of a raw input that is no longer there, with the digest that it had."""
_MOST_CAUSES = 3
_OF_RESULTS = ("the code behind ", "the text of the result ")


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
        self._accepting = Accepting(plan, journal.layout, self._look)
        self._renames, self._accepts = Renames(plan, journal), bool(settings.accept)
        self._gone, self._stored = plan.gone, plan.stored
        self._writable: set[str] = set()
        self.alterations = Alterations(plan.graph, plan.contents, plan.reports, self._look)
        self.late = LateDigests(plan, journal, removed)

    def check(
        self, job: int, stored: bytes | None, parent_failed: bool, inherited: Request | None = None
    ) -> Check:
        """Check a job against its record, `stored`, and against an `inherited` attempt."""
        spec = self._graph.jobs[job]
        seen: dict[str, Seen | None] = {}
        dropped: Collection[str] = ()
        late: Mapping[str, Seen] = {}
        if spec.inputs or spec.options.files:
            dropped = self._dropped(spec) if parent_failed else ()
            paths = [path for path in _read_by(spec) if path not in dropped]
            try:
                seen = self._look(paths)
            except WouldBlock as blocked:
                late = self.late.stand_ins(spec, blocked.args, inherited)
                seen = self._look(path for path in paths if path not in late)
                seen = {path: late.get(path) or seen[path] for path in paths}
            if self._gone:
                self._stand_in_for_gone(spec, seen)
            if None in seen.values() and (path := _first_missing(spec, seen, dropped)):
                message = f'its input "{shown(path)}" does not exist'
                return Check(Decision.FAIL, failure=Failure("setup", message))
            if self._graph.parents[job] and (message := self.alterations.fault(seen)):
                return Check(Decision.FAIL, failure=Failure("setup", message))
            if self.alterations.consumed and (message := self.alterations.consumed_among(seen)):
                return Check(Decision.FAIL, failure=Failure("setup", message))
        parts = self._describe(spec, seen, parent_failed)
        check = Check(
            Decision.RUN,
            NEW,
            encode_fingerprint(parts),
            seen,
            dropped,
            self._journal.record(stored),
        )
        if (last := check.record) and (last.stand_ins or (spec.call and not spec.outputs)):
            # A job is forced because it may make other bytes, which accepted readers must notice.
            if not (last.accepted and self._is_forced(spec.name)):
                check.previous = last
        earlier = self._earlier.get(job)
        if earlier and earlier.failure and earlier.failure.fingerprint == check.digest:
            check.decision, check.failure = Decision.FAIL, earlier.failure
        elif inherited and self._is_adoptable(spec, check, inherited, parent_failed):
            check.decision = Decision.ADOPT
        else:
            self._compare(job, spec, check, parts, parent_failed, late)
        return check

    def _is_adoptable(
        self, spec: JobSpec, check: Check, request: Request, parent_failed: bool
    ) -> bool:
        """An attempt with late digests is compared by the stamps that it was given."""
        if request.late:
            stamped = {
                path: (seen[0], late_digest(seen[0], seen[1].startswith(DIRECTORY)))
                for path in request.late
                if (seen := check.seen.get(path))
            }
            parts = self._describe(spec, {**check.seen, **stamped}, parent_failed)
            check = Check(Decision.ADOPT, fingerprint=encode_fingerprint(parts))
        return request.fingerprint == check.digest and not _unstable(spec)

    def _compare(
        self,
        job: int,
        spec: JobSpec,
        check: Check,
        parts: Fingerprint,
        parent_failed: bool,
        late: Collection[str],
    ) -> None:
        """The `late` digests are taken to be the record's, and waited for if that spares the job."""
        if record := check.record:
            comparable, news = self._as_made(spec, record, parts)
            if late:
                comparable = comparable | self.late.unsure_parts(late, record)
            encoded = check.fingerprint if comparable is parts else encode_fingerprint(comparable)
            if news or bytes(record.fingerprint) != encoded:
                news += changes(self._graph, self._journal, spec, record, comparable)
                self._explain(spec, check, news)
            elif cause := self._never_reused(job, spec, parent_failed):
                check.decision, check.why = Decision.REPEAT, cause
            elif causes := self._stale_files(spec, record) or self._unaccepted(job, record):
                self._explain(spec, check, causes)
            elif record.removed and job in self._removed.to_remake:
                check.decision, check.why = Decision.REPEAT, self._removed.to_remake[job]
            elif late:
                raise WouldBlock(*late)
            else:
                self.reuse(job, check, record)
                return
        elif spec.call and spec.call.parts is not NO_PARTS:
            check.why += self._earlier_calls.difference(spec, parts)
        if (record or self.may_substitute) and self.may_skip(job, parent_failed):
            if job not in self._removed.to_remake:
                if late and self._might_substitute(job, spec, check):
                    raise WouldBlock(*late)
                if not late and self._substitute(job, spec, check):
                    return
        if spec.outputs and (obstacle := self._obstacle(spec)):
            check.decision, check.failure = Decision.FAIL, Failure("setup", obstacle)

    @property
    def may_substitute(self) -> bool:
        """Whether a job with no record of its own might be reused."""
        return self._accepts or self._renames.are_possible

    def may_skip(self, job: int, parent_failed: bool) -> bool:
        """Whether anything but running will do for the job."""
        spec = self._graph.jobs[job]
        return not (parent_failed or self._never_reused(job, spec, False) or _unstable(spec))

    def reuse(self, job: int, check: Check, record: Record, via: str = "") -> None:
        """Decide for `record`, and let the job's readers count on it."""
        spec = self._graph.jobs[job]
        check.decision, check.why, check.record, check.via = Decision.REUSE, "", record, via
        self.alterations.expect(spec, record.outputs)
        if record.removed:
            self._removed.note(job, record)
        if record.stand_ins:
            self._removed.note_stand_ins(spec, record)
        if self._gone and (self.gone_inputs(check) or self._reads_irreplaceable(job, check)):
            self._removed.irreplaceable.add(job)

    def _reads_irreplaceable(self, job: int, check: Check) -> bool:
        return not self._removed.irreplaceable.isdisjoint(self._removed.makers_for(job, check.seen))

    def _might_substitute(self, job: int, spec: JobSpec, check: Check) -> bool:
        """Whether `_substitute` could reuse the job, whatever its inputs hold."""
        if self._accepts and self._accepting.accept(job, check):
            return True
        if not check.record:
            return self._renames.may_inherit(check.fingerprint)
        if not spec.call or spec.outputs:
            return False
        records = self._journal.earlier_results(self._stored.id_of(spec.name))
        earlier = (but_for_inputs(bytes(record.fingerprint)) for record in records)
        return but_for_inputs(check.fingerprint) in earlier

    def _substitute(self, job: int, spec: JobSpec, check: Check) -> bool:
        """Reuse a job that would run, if it was renamed, has gone back, or is to be accepted."""
        if not check.record:
            if found := self._renames.inherit(
                job, check.fingerprint, partial(self._is_intact, job)
            ):
                check.old_name, record = found
                self.reuse(job, check, record, Via.RENAMED)
                return True
        elif (
            spec.call and not spec.outputs and bytes(check.record.fingerprint) != check.fingerprint
        ):
            earlier = self._journal.earlier_result(self._stored.id_of(spec.name), check.digest)
            if earlier and self._still_holds(job, spec, earlier):
                self.reuse(job, check, earlier, Via.EARLIER)
                return True
        if self._accepts and (accepted := self._accepting.accept(job, check)):
            check.previous = None
            self.reuse(job, check, *accepted)
            return True
        return False

    def _is_intact(self, job: int, old_name: str, record: Record) -> bool:
        """Whether an absent job's record would hold for `job`."""
        spec = self._graph.jobs[job]
        # Temps stay where they are in a bucket. After a crash, local ones may have been moved.
        before = spec if record.temps else under_name(spec, old_name, self._journal.layout)
        return any(self._still_holds(job, owner, record) for owner in (before, spec))

    def _still_holds(self, job: int, owner: JobSpec, record: Record) -> bool:
        """Whether a record with the job's fingerprint has its software, and `owner`'s files."""
        _, news = self._as_made(self._graph.jobs[job], record, json.decode(record.fingerprint))
        return not (news or self._stale_files(owner, record) or self._unaccepted(job, record))

    def _unaccepted(self, job: int, record: Record) -> list[str]:
        cause = record.accepted and self._accepting.shortfall(job, bool(record.result))
        return [cause] if cause else []

    def _stand_in_for_gone(self, spec: JobSpec, seen: dict[str, Seen | None]) -> None:
        for _, file, path in files_of(spec.inputs):
            if path in self._gone and not file.optional and not seen[path]:
                seen[path] = (GONE, self._gone[path])

    def gone_inputs(self, check: Check) -> list[str]:
        looked = check.seen.items() if self._gone else ()
        return [path for path, seen in looked if seen and seen[0] == GONE]

    def require_inputs(self, check: Check) -> None:
        """Fail a job that must run, if one of its inputs is gone."""
        if check.decision in (Decision.RUN, Decision.REPEAT) and (gone := self.gone_inputs(check)):
            message = f'its input "{gone[0]}" does not exist, and it must run: {check.why}'
            check.decision, check.failure = Decision.FAIL, Failure("setup", message)

    def predict(self, job: int, stored: bytes | None, pending: Container[int]) -> Check:
        """The check of a dry run, in which the jobs in `pending` would have run first."""
        graph, spec = self._graph, self._graph.jobs[job]
        feeders = []
        if any(parent in pending for parent in graph.parents[job]):
            feeders = sorted(parent for parent in graph.feeders(job) if parent in pending)
        if not feeders:
            return self.check(job, stored, parent_failed=False)
        record = self._journal.record(stored)
        if self._accepts and self.may_skip(job, False):
            check = Check(Decision.RUN, record=record)
            if accepted := self._accepting.accept(job, check):
                self.reuse(job, check, *accepted)
                return check
        if not record:
            return Check(Decision.RUN, NEW)
        unknown = {p for p in _read_by(spec) if any(m in pending for m in graph.makers_of(p))}
        seen = dict.fromkeys(unknown) | self._look(p for p in _read_by(spec) if p not in unknown)
        self._stand_in_for_gone(spec, seen)
        parts = self._describe(spec, seen)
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
        why = f"if what it reads from {names} turns out different"
        return Check(Decision.RUN, why, may_be_reused=True)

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
        seen = {}
        unread: list[str] = []
        for path in paths:
            try:
                seen[path] = self._removed.look(path)
            except WouldBlock as blocked:
                unread += blocked.args
        if unread:
            raise WouldBlock(*unread)
        return seen

    def _dropped(self, spec: JobSpec) -> set[str]:
        return {
            path
            for path in _read_by(spec)
            if any(self._reports[job].state not in DONE for job in self._graph.makers_of(path))
        }

    def _describe(
        self, spec: JobSpec, seen: Mapping[str, Seen | None], parent_failed: bool = False
    ) -> Fingerprint:
        parts = fingerprint(spec, self._removed.counter(seen), self._result_digest, self._code_in)
        if parent_failed and spec.options.always_run:
            parts["a parent's failure"] = "yes"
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
        self._removed.add_purged(spec, record)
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
