"""Says why a job ran, was reused or did not run, from what was recorded when that was decided."""

from collections.abc import Iterator
from typing import Any

from msgspec import json

from batchyard.core.fingerprint import FIELD
from batchyard.core.report import Report
from batchyard.core.states import DONE, State
from batchyard.core.units import counted, format_duration
from batchyard.driver.state import failure_of
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import AttemptRow, Cause
from batchyard.ui.failures import cause_of

from .lineage import moment
from .present import Present, some_of
from .story import Story

_MOST_LINES = 10


class Reasons:
    def __init__(self, story: Story) -> None:
        self._story, self._report = story, story.report
        self._behind = self._attempt_behind()
        self._failures: list[Report] = []
        self._awaited: tuple[str, list[str]] = ("", [])
        self._compared: list[str] = []
        state = self._report.state
        with JournalReader(story.layout) as journal:
            shown = journal.shown_calls(story.run.id, {story.job}).get(story.job)
            if story.record and state in DONE:
                shown = shown or story.record.shown
            self._arguments = str(shown or "")
            if state in (State.SKIPPED, State.WAITING):
                present = Present(journal, story.run, story.run.token * story.has_driver)
                present.load()
                if state is State.SKIPPED:
                    self._failures = present.failures_above(story.job)
                elif story.job in present.jobs:
                    self._awaited = present.awaited(story.job)
            elif state is State.REUSED and story.record:
                parts = json.decode(story.record.fingerprint)
                inner = journal.function_parts(parts["function"]) if "function" in parts else {}
                finer = {"function": inner, "arguments": story.record.arguments}
                names = (name for part in parts for name in finer.get(part) or [part])
                self._compared = [name for name in names if FIELD not in name]

    def _attempt_behind(self) -> AttemptRow | None:
        """The one whose causes count: that which is reused, or else the first of its run."""
        story, report = self._story, self._report
        if report.state is not State.REUSED and report.attempts:
            return next(iter(story.attempts[-report.attempts :]), None)
        return next((each for each in story.attempts if each.key == report.key), None)

    def _causes(self) -> list[Cause]:
        if not self._behind:
            return []
        return list(self._behind.request.causes) or [Cause(self._behind.request.why, [])]

    def as_json(self) -> dict[str, Any]:
        story = self._story
        return {
            "batch": story.run.batch,
            **self._report.as_json(),
            "arguments": self._arguments or None,
            "run": story.run.id,
            "ran_in": self._behind and self._behind.run,
            "causes": [{"cause": each.text, "made_by": each.makers} for each in self._causes()],
            "unchanged": self._compared,
            "packages": (story.record and story.record.packages) or {},
            "skipped_for": [report.name for report in self._failures],
            "waits_for": self._awaited[1],
            "history": [self._entry(n, each) for n, each in enumerate(story.attempts, 1)],
        } | ({"message": self._awaited[0]} if self._awaited[0] else {})

    def _entry(self, number: int, attempt: AttemptRow) -> dict[str, Any]:
        told, ending = _as_report(self._story, attempt).as_json(), attempt.ending
        return {
            "attempt": number,
            "run": attempt.run,
            "target": _target_of(attempt),
            "provider_id": attempt.request.provider_id or None,
            **{name: told[name] for name in ("state", "reason", "exit_code", "message")},
            "why": attempt.request.why,
            "submitted": attempt.submitted,
            "started": ending and ending.started,
            "seconds": ending and ending.seconds,
            "folder": self._story.layout.attempt(attempt.key),
        }

    def lines(self) -> Iterator[str]:
        report, run = self._report, self._story.run
        yield f"{report.name}: {report.state} in run {run.id} of {run.batch}, {moment(run.started)}"
        if self._arguments:
            yield f"  it is {self._arguments}"
        yield from (f"  {line}" for line in (*self._verdict(), *self._origin(), *self._history()))

    def _verdict(self) -> Iterator[str]:
        report = self._report
        if report.state is State.REUSED:
            is_cleaned = self._story.record and self._story.record.removed
            but = " (but for Temps that were cleaned away)" if is_cleaned else ""
            outputs = f"its outputs are as it left them{but}"
            if self._story.record and self._story.record.accepted:
                outputs = "it stands accepted"
            yield f"{outputs}, and none of these changed:"
            yield from _listed(self._compared)
            if report.why:
                yield f"installed packages count only under the option track, and {report.why}"
        elif report.state is State.SKIPPED:
            failures = [
                f'"{each.name}" {f"failed: {cause_of(each)}" if each.failure else "was cancelled"}'
                for each in self._failures
            ]
            if len(failures) == 1 and failures[0].startswith(report.why):
                yield f"it did not run, because {failures[0]}"
            else:
                yield f"it did not run, because {report.why}"
                yield from _listed(failures)
        elif report.state is State.WAITING:
            yield f"it {self._awaited[0]}"
        elif report.state is State.QUEUED and report.waits:
            yield f"its target says: {report.waits}"
        elif report.state is State.CANCELLED:
            has_failed = self._story.run.tally.count(State.FAILED)
            yield "it or the run was cancelled" + ", or fail_fast ended it" * bool(has_failed)
        elif report.state is State.FAILED and report.failure:
            yield f"it {'failed' if report.key else 'could not start'}: {cause_of(report)}"

    def _origin(self) -> Iterator[str]:
        if not self._behind:
            return
        when = f" in run {self._behind.run}" * (self._behind.run != self._story.run.id)
        verb = "runs" if self._story.is_under_way else "ran"
        causes = [
            each.text + (f" (from {some_of(each.makers)})" if _adds_news(each) else "")
            for each in self._causes()
        ]
        if len(causes) == 1:
            yield f"it {verb}{when} because {causes[0]}"
        else:
            yield f"it {verb}{when} because:"
            yield from _listed(causes)

    def _history(self) -> Iterator[str]:
        attempts = self._story.attempts
        if earlier := attempts[:-_MOST_LINES]:
            yield f"--json has the first {counted(len(earlier), 'attempt')} too"
        yield from (line_of(self._story, attempt) for attempt in attempts[-_MOST_LINES:])


def _as_report(story: Story, attempt: AttemptRow) -> Report:
    """An attempt, as if it were all of its job."""
    report, status, ending = Report(story.report.name), attempt.status, attempt.ending
    if status is None:
        report.state = State.RUNNING if story.report.state is State.RUNNING else State.QUEUED
    elif status == "ok":
        report.state, report.exit_code = State.SUCCEEDED, 0
    elif status == "cancelled":
        report.state = State.CANCELLED
    else:
        assert ending
        report.state, report.exit_code = State.FAILED, ending.exit_code
        outcome: Any = {"status": status, "message": ending.message, "exit_code": ending.exit_code}
        report.failure = failure_of(outcome, "")
    return report


def line_of(story: Story, attempt: AttemptRow) -> str:
    report, ending = _as_report(story, attempt), attempt.ending
    line = f"attempt {story.number_of(attempt)}, in run {attempt.run}"
    line += f' on "{_target_of(attempt)}"'
    if attempt.request.provider_id:
        line += f" as job {attempt.request.provider_id}"
    line += f", {report.state}"
    if ending and ending.seconds is not None:
        line += f" after {format_duration(ending.seconds)}"
    return f"{line}: {cause_of(report)}" if report.failure else line


def _target_of(attempt: AttemptRow) -> str:
    """Without the marks that tell a target from itself with other settings."""
    return attempt.request.target.rstrip("'")


def _adds_news(cause: Cause) -> bool:
    return bool(cause.makers) and not cause.text.startswith("the result of")


def _listed(items: list[str]) -> list[str]:
    if len(items) > 2 * _MOST_LINES:
        items = [*items[: 2 * _MOST_LINES - 1], "and more, which --json lists"]
    return [f"  {item}" for item in items]
