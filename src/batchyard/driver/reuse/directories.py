"""Checks the directory inputs of attempts that have ended, with one walk for many attempts.

It also finds the raw directories that a job may have consumed, whose readers must not be retried.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct

from batchyard.core.errors import explained
from batchyard.core.spec import JobSpec, files_of
from batchyard.journal.rows import Directory
from batchyard.runtime.attempt.inputs import CHANGED, TOUCHED
from batchyard.runtime.base import files
from batchyard.runtime.base.loop import Loop, ThreadPool
from batchyard.runtime.base.walks import Walk, change_times, keeps_files
from batchyard.runtime.protocol import is_url, is_web

from ..plan.plan import Plan
from ..state import Check, LiveAttempt, RunState
from .alterations import Alterations
from .late import WORTH_A_JOB

_PAUSE_FACTOR = 30
"""While other attempts have a directory, the pause after a walk is this many times as long."""
_LONGEST_PAUSE = 10.0
_SLACK_NS = 20_000_000
_NEVER = float("inf")


class _Ended(Struct, eq=False):
    """An attempt that waits for walks."""

    live: LiveAttempt
    then: Callable[[str], None]
    left: int
    fault: str = ""


class _Watched(Struct):
    """A directory that attempts have, or have just had."""

    holders: dict[int, LiveAttempt] = {}
    """By id, the attempts that do not yet wait for a walk."""
    ended: list[_Ended] = []
    due: float = 0.0
    is_walking: bool = False


class _Findings(Struct):
    faults: dict[int, str] = {}
    """By attempt: why its result cannot be kept."""
    losses: dict[Directory, set[int] | None] = {}
    """The directory as attempts were given it, if it has not kept all those files, with the times
    of its changes where they are known."""


def _could_have_changed(live: LiveAttempt, times: set[int] | None) -> bool:
    if not live.outcome:
        return bool(live.check)  # An inherited one may have ended long ago, and has its turn.
    if "since" not in live.outcome:
        return not live.inherited and live.outcome["status"] in ("lost", "preempted", "timeout")
    since, lead = live.outcome["since"]
    until = since + (live.outcome.get("seconds", _NEVER) - lead) * 1e9 + _SLACK_NS
    return times is None or any(since <= when <= until for when in times)


class Directories:
    """A walk counts only for attempts that had ended before it began."""

    def __init__(self, state: RunState, plan: Plan, alterations: Alterations, loop: Loop) -> None:
        self._graph, self._contents, self._layout = plan.graph, plan.contents, state.layout
        self._alterations, self._loop = alterations, loop
        self._threads = ThreadPool(8)
        """Of its own, as the loop's may all be hashing for hours."""
        self._watched: dict[str, _Watched] = {}
        self._waiting: set[str] = set()
        """The directories with attempts for their next walk."""
        self._failed: dict[int, list[Callable[[], None]]] = {}
        """The jobs whose failed attempts wait for a walk, with what to call afterwards."""

    def of(self, spec: JobSpec, check: Check) -> dict[str, Directory]:
        """The local directories among a job's inputs."""
        return {
            path: Directory(*found, self._contents.outlines.get((path, found[0]), "0:"))
            for _, _, path in files_of(spec.inputs)
            if (found := check.seen.get(path)) and found[1].startswith(files.DIRECTORY)
            if not is_url(self._layout.absolute(path))
        }

    def hold(self, live: LiveAttempt) -> None:
        for path in live.request.directories:
            self._watched.setdefault(path, _Watched()).holders[live.id] = live

    def look_again(self, jobs: Iterable[int]) -> None:
        """For jobs that join a run: the user may have changed a raw input since it was looked at.

        A directory that attempts have is left to the walk that follows them. A file on a web
        server is left too, as looking at it may mean downloading it.
        """
        specs = self._graph.jobs
        for spec in (specs[job] for job in jobs if specs.may_have_parents(job)):
            for path in (*(path for _, _, path in files_of(spec.inputs)), *spec.options.files):
                watched = self._watched.get(path)
                if watched and (watched.holders or watched.ended or watched.is_walking):
                    continue
                if path in self._graph.sources and not is_web(path):
                    self._watched.pop(path, None)
                    self._contents.forget(path)

    def check(self, live: LiveAttempt, then: Callable[[str], None]) -> None:
        """Call `then` with the reason why an attempt's result cannot be kept, or with ""."""
        ended = _Ended(live, then, len(live.request.directories))
        for path in live.request.directories:
            watched = self._watched[path]
            watched.holders.pop(live.id, None)
            watched.ended.append(ended)
            self._waiting.add(path)

    def close(self, live: LiveAttempt, has_run: bool) -> None:
        """For an attempt that is not published. It may have consumed a directory all the same."""
        watched = filter(None, map(self._watched.get, live.request.directories))
        held = [each.holders.pop(live.id) for each in watched if live.id in each.holders]
        if held and has_run:
            self._failed.setdefault(live.job, [])
            self.check(live, lambda _: self._cleared(live.job))

    def _cleared(self, job: int) -> None:
        for retry in self._failed.pop(job, ()):
            retry()

    def postpones(self, job: int, retry: Callable[[int], None]) -> bool:
        """Before a job's check. True if its last attempt waits for a walk, and `retry` follows."""
        if job in self._failed:
            self._failed[job].append(partial(retry, job))
        return job in self._failed

    def is_in_doubt(self, job: int, check: Check) -> bool:
        """Whether a job that is about to be submitted must be checked again."""
        return job in self._failed or not self._alterations.consumed.keys().isdisjoint(check.seen)

    def start_walks(self, hurry: bool) -> float:
        """Begin those that are due. Returns the seconds until the next one is."""
        now, next_due = time.monotonic(), _NEVER
        for path in list(self._waiting):
            watched = self._watched[path]
            if watched.is_walking:
                continue
            if watched.holders and now < watched.due and not hurry:
                next_due = min(next_due, watched.due)
                continue
            self._waiting.remove(path)
            ended, watched.ended, watched.is_walking = watched.ended, [], True
            work = partial(self._walk, path, [each.live for each in ended])
            self._loop.offload(work, partial(self._walked, path, ended, now), threads=self._threads)
        return next_due - now

    def _walk(self, path: str, attempts: list[LiveAttempt]) -> _Findings:
        where = self._layout.absolute(path)
        walk = Walk(where)
        findings = _Findings({live.id: self._fault(path, walk, live) for live in attempts})
        given = {live.request.directories[path] for live in attempts}
        for each in given if path in self._graph.sources else ():
            if each.stamp != walk.stamp and not keeps_files(where, each.outline):
                findings.losses[each] = change_times(where, each.outline)
        return findings

    def _fault(self, path: str, walk: Walk, live: LiveAttempt) -> str:
        outcome, given = live.outcome, live.request.directories[path]
        if not (outcome and outcome["status"] == "ok" and "unchecked" in outcome and live.check):
            return ""
        if walk.was_touched(given.stamp, outcome["since"][0]):
            return TOUCHED
        # An adopted attempt's check may have found the same contents under another stamp.
        stamp, digest = live.check.seen[path] or (given.stamp, given.digest)
        if walk.stamp == stamp:
            return ""
        if path in live.request.late:
            return TOUCHED
        most = _NEVER if live.destination.backend.abilities.is_here else WORTH_A_JOB
        now = self._contents.digest_directory(path, walk, most)
        return "" if now == digest else CHANGED if now else TOUCHED

    def _walked(
        self, path: str, ended: list[_Ended], began: float, findings: _Findings | OSError
    ) -> None:
        watched, now = self._watched[path], time.monotonic()
        watched.is_walking = False
        watched.due = now + min(_PAUSE_FACTOR * (now - began), _LONGEST_PAUSE)
        if isinstance(findings, OSError):
            cause = f"could not be checked: {explained(findings)}"
            findings = _Findings({each.live.id: cause for each in ended})
            if path in self._graph.sources:  # A member may have vanished under the walk.
                findings.losses = {each.live.request.directories[path]: None for each in ended}
        for given, times in findings.losses.items():
            had_it = [*(each.live for each in (*ended, *watched.ended)), *watched.holders.values()]
            had_it = [live for live in had_it if live.request.directories[path] == given]
            if suspects := [live.job for live in had_it if _could_have_changed(live, times)]:
                self._alterations.suspect(path, self._digest_of(path, given), suspects)
        digest, suspicion = self._alterations.consumed.get(path, ("", ""))
        if path not in self._graph.sources and not (watched.holders or watched.ended):
            del self._watched[path]
        for each in ended:
            cause, given = findings.faults[each.live.id], each.live.request.directories[path]
            if suspicion and (cause or self._digest_of(path, given) != digest):
                each.fault = suspicion
            elif cause and not each.fault:
                each.fault = f'its input "{self._layout.absolute(path)}" {cause}'
            each.left -= 1
            if not each.left:
                each.then(each.fault)

    def _digest_of(self, path: str, given: Directory) -> str:
        return self._contents.known(path, given.stamp) or given.digest
