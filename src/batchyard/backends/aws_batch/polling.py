"""Asks AWS Batch about many jobs in few requests, and says why those that wait do so."""

import contextlib
import math
import time
from collections.abc import Iterable, Sequence

from batchyard.backends.remote.provider import ProviderStatus, SentArray
from batchyard.core.arrays import chunks
from batchyard.core.units import format_duration
from batchyard.runtime.base.errors import CallFailed, DoNotRetry

from . import answers, diagnosis
from .client import Client, Json, StopAndAskForAccess
from .diagnosis import Need, Queue
from .logs import Stream

_DESCRIBED, _LISTED = 100, 1000
"""How many jobs one request covers."""
_REQUESTS_A_ROUND = 24
"""The requests in one poll. Ended jobs beyond that are described in the next."""
_WORTH_LISTING = ("RUNNABLE", "RUNNING", "SUCCEEDED", "FAILED")
"""States in the order of a job's life, so that a job that moves on meanwhile is still listed."""
_HOPELESS_WAIT = 120.0
"""Time to enable a compute environment, or for one that is being updated to come back."""
_UNCLEAR, _RUNNING, _IN_LINE = (
    ProviderStatus("unclear"),
    ProviderStatus("running"),
    ProviderStatus("queued"),
)
_PHASES = {"SUBMITTED": _IN_LINE, "PENDING": _IN_LINE, "STARTING": _RUNNING, "RUNNING": _RUNNING}
"""A stager may be at work while its task is STARTING, as that lasts until all images are there."""


def job_id(array: SentArray, index: int) -> str:
    return f"{array.id}:{index}" if array.size > 1 else array.id


def describe_queues(client: Client, names: Iterable[str]) -> list[Queue]:
    """The queues of these names that exist."""
    details = client.call("batch", "DescribeJobQueues", jobQueues=list(names))["jobQueues"]
    orders = [[e["computeEnvironment"] for e in d["computeEnvironmentOrder"]] for d in details]
    known: dict[str, Json] = {}
    for arns in chunks(sorted({arn for order in orders for arn in order}), _DESCRIBED):
        answer = client.call("batch", "DescribeComputeEnvironments", computeEnvironments=arns)
        known |= {each["computeEnvironmentArn"]: each for each in answer["computeEnvironments"]}
    return [
        Queue(detail, [known[arn] for arn in order if arn in known])
        for detail, order in zip(details, orders, strict=True)
    ]


class Poller:
    """Polls arrays, and remembers their queues between rounds. Only one thread may use it."""

    def __init__(self, client: Client, queue_wait: float, queues_age: float) -> None:
        """A queue's description is reused for `queues_age` seconds."""
        self._client, self._queue_wait, self._queues_age = client, queue_wait, queues_age
        self._queues: dict[str, Queue | None] = {}
        self._queues_since = 0.0
        self._stalled: dict[str, float] = {}
        """Since when each array has had jobs waiting, with none of ours running in its queue."""
        self._words: dict[tuple[str, int], str] = {}
        self._requests = 0

    def poll(self, arrays: Sequence[SentArray]) -> dict[str, dict[int, ProviderStatus]]:
        self._requests = 0
        parents = self._describe([array.id for array in arrays])
        arrays = [array for array in arrays if array.id in parents]
        jobs = self._children(arrays, parents)
        waits = self._waits(arrays, parents, jobs)
        return {
            array.name: {
                index: self._status(jobs.get(job_id(array, index)), parents[array.id], wait)
                for index in array.indexes
            }
            for array, wait in zip(arrays, waits, strict=True)
        }

    def _status(self, job: Json | None, parent: Json, wait: ProviderStatus) -> ProviderStatus:
        """An element's status. A missing child of a known parent is between two states."""
        if job is None or _needs_details(job):
            return _UNCLEAR
        if job["status"] in answers.ENDED:
            return answers.end_of(job, parent, self._last_words(job, parent))
        return wait if job["status"] == "RUNNABLE" else _PHASES.get(job["status"], _UNCLEAR)

    def _last_words(self, job: Json, parent: Json) -> str:
        """The last log lines of a container that left no outcome, fetched once for each array."""
        if (code := answers.unfit_code(job)) is None or not (stream := Stream.of(job)):
            return ""
        if (key := (parent["jobId"], code)) not in self._words:
            self._words[key] = ""
            with contextlib.suppress(CallFailed, StopAndAskForAccess):
                self._words[key] = stream.last_words(self._client)
        return self._words[key]

    def _describe(self, ids: Sequence[str]) -> dict[str, Json]:
        found: dict[str, Json] = {}
        for some in chunks(ids, _DESCRIBED):
            self._requests += 1
            jobs = self._client.call("batch", "DescribeJobs", jobs=some)["jobs"]
            found |= {job["jobId"]: job for job in jobs}
        return found

    def _children(self, arrays: Sequence[SentArray], parents: dict[str, Json]) -> dict[str, Json]:
        """The arrays' jobs by id: from ListJobs where that is cheaper and enough, else described."""
        jobs, few, ended = dict(parents), [], []
        ended_parents: dict[str, Json] = {}
        """For each child of a parent that has ended, that parent."""
        for array in (array for array in arrays if array.size > 1):
            ids = [job_id(array, index) for index in array.indexes]
            if parents[array.id]["status"] in answers.ENDED:
                ended_parents |= dict.fromkeys(ids, parents[array.id])
            counts = parents[array.id].get("arrayProperties", {}).get("statusSummary", {})
            pages = {state: math.ceil(counts.get(state, 0) / _LISTED) for state in _WORTH_LISTING}
            if len(ids) <= _DESCRIBED * max(sum(pages.values()), 1):
                few += ids
                continue
            listed = self._list(array.id, [state for state, count in pages.items() if count])
            jobs |= listed
            ended += [listed[id] for id in ids if id in listed and _needs_details(listed[id])]
            ended += [
                {"jobId": id, "status": ""}
                for id in ids
                if id in ended_parents and id not in listed
            ]
        jobs |= self._describe(few)
        # Most that succeeded have an outcome, which is about to be read.
        ended.sort(key=lambda job: job["status"] != "FAILED")
        room = _DESCRIBED * max(_REQUESTS_A_ROUND - self._requests, 1)
        asked = [job["jobId"] for job in ended[:room]]
        jobs |= self._describe(asked)
        # A parent that ends early may never get children.
        return {id: ended_parents[id] for id in (*few, *asked) if id in ended_parents} | jobs

    def _list(self, id: str, states: list[str]) -> dict[str, Json]:
        found: dict[str, Json] = {}
        for state in states:
            asked = {"arrayJobId": id, "jobStatus": state, "maxResults": _LISTED}
            for page in self._client.pages("batch", "ListJobs", "jobSummaryList", **asked):
                self._requests += 1
                found |= {job["jobId"]: {"status": state} | job for job in page}
        return found

    def _waits(
        self, arrays: Sequence[SentArray], parents: dict[str, Json], jobs: dict[str, Json]
    ) -> list[ProviderStatus]:
        """For each array, what holds for those of its jobs that are RUNNABLE."""
        reasons: dict[str, str] = {}
        busy = set()
        for array in arrays:
            parent = parents[array.id]
            counts = parent.get("arrayProperties", {}).get("statusSummary") or {parent["status"]: 1}
            if counts.get("RUNNING") or counts.get("STARTING"):
                busy.add(parent["jobQueue"])
            own = (jobs.get(job_id(array, index), {}) for index in array.indexes)
            if waiting := [job for job in own if job.get("status") == "RUNNABLE"]:
                # Only the job at the head of the queue is given a reason.
                said = (job.get("statusReason") for job in (*waiting, parent))
                reasons[array.id] = next(filter(None, said), "")
        self._learn_queues({parents[id]["jobQueue"] for id in reasons})
        now = time.monotonic()
        # The clock is ours, so that it runs on while the diagnosis changes.
        self._stalled = {
            id: self._stalled.get(id, now) for id in reasons if parents[id]["jobQueue"] not in busy
        }
        return [
            self._wait(parents[array.id], reasons[array.id], now)
            if array.id in reasons
            else _IN_LINE
            for array in arrays
        ]

    def _wait(self, parent: Json, reason: str, now: float) -> ProviderStatus:
        found = diagnosis.diagnose(self._queues[parent["jobQueue"]], Need.of(parent), reason)
        if found.is_hopeless:
            return ProviderStatus(
                "queued", found.message, patience=min(_HOPELESS_WAIT, self._queue_wait)
            )
        if (since := self._stalled.get(parent["jobId"])) is None:
            return _IN_LINE
        if now < since + self._queue_wait:
            return ProviderStatus("queued", found.message)
        limit = f"queue_wait ({format_duration(self._queue_wait)}) is over"
        return ProviderStatus("queued", f"{limit}, and {found.message}", patience=0)

    def _learn_queues(self, arns: set[str]) -> None:
        now = time.monotonic()
        if arns and (now > self._queues_since + self._queues_age or arns - self._queues.keys()):
            try:
                found = describe_queues(self._client, sorted(arns))
            except (StopAndAskForAccess, DoNotRetry):
                found = []  # A diagnosis is not worth stopping for.
            self._queues = dict.fromkeys(arns) | {q.detail["jobQueueArn"]: q for q in found}
            self._queues_since = now


def _needs_details(job: Json) -> bool:
    is_line = "jobQueue" not in job
    return is_line and job["status"] in answers.ENDED and not answers.plain_end(job)
