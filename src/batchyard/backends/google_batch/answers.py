"""Says what the states, events and exit codes of a Batch job mean for its attempts. No I/O.

Jobs and tasks are the SDK's messages.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec import structs

from batchyard.backends.remote.provider import ProviderStatus
from batchyard.runtime.protocol.records import Status

from .starts import is_lasting, why_not_started

MACHINE_FAULTS: Mapping[int, tuple[Status, str]] = {
    50001: ("preempted", "its Spot VM was preempted"),
    50002: ("lost", "its VM stopped reporting to Google Batch, perhaps for lack of memory"),
    50003: ("lost", "its VM was rebooted"),
    50004: ("lost", "its VM and its task stopped responding"),
    50006: ("lost", "its VM was recreated"),
}
_EXITS: Mapping[int, tuple[Status, str]] = {
    **MACHINE_FAULTS,
    50000: ("lost", "Google Batch ended its task, and gave no cause"),
    50005: ("timeout", "its task ran past maxRunDuration, or a runnable past its timeout"),
    137: ("memory", "its task was killed, most likely for lack of memory"),
    143: ("lost", "its VM told it to stop"),
}
_ADVICE = {
    "agent reporting": "the service account needs roles/batch.agentReporter, and the VMs a route "
    "to Google's APIs",
    "vmExternalIpAccess": "set no_external_ip_address",
    "trustedImageProjects": "set boot_image to one that is allowed",
    "CODE_SERVICE_ACCOUNT_MISMATCH": "set service_account to the instance template's",
}
_LASTING = re.compile(
    r"CODE_\w*(?:BAD_REQUEST|PERMISSION_DENIED|NOT_FOUND|INVALID|UNSUPPORTED|MISMATCH)"
    r"|does not exist|[Pp]ermission denied|access denied|" + "|".join(_ADVICE)
)
"""Words of a job that failed without a VM, which another would meet too. Any other may pass."""
_QUOTA = re.compile(
    r"Quota:? '?(\w+)'?(?: exceeded\.\s+Limit|, limit): (\d+(?:\.\d+)?)"
    r"(?:, usage: [\d.]+, wanted: (\d+(?:\.\d+)?))?"
)
_RUNNABLE_END = re.compile(r"with display name \[(.*)\] finished with exit code (\d+)")
_DRAGGED = "its Batch job ended, as another of its tasks had failed"
_PATIENCE_WITHOUT_QUOTA = 600.0
_LONGEST_MESSAGE = 600
BEFORE_TASKS = ("QUEUED", "SCHEDULED")
STOPPING = ("CANCELLATION_IN_PROGRESS", "DELETION_IN_PROGRESS")
DELETED = ProviderStatus("ended", "somebody deleted its Batch job", "killed")


class Task(NamedTuple):
    """The state of one task, and what its events say of its latest failure."""

    state: str
    code: int = 0
    """The exit code of its latest failure, though it may have been started again since."""
    ends: tuple[tuple[str, int], ...] = ()
    """If it failed, the display names and exit codes of the runnables that ended."""

    @property
    def is_over(self) -> bool:
        return self.state in ("SUCCEEDED", "FAILED")

    @property
    def is_requeued(self) -> bool:
        return bool(self.code) and self.state in ("PENDING", "ASSIGNED")


def state_of(message: Any) -> str:
    """The name of a state. One that this SDK does not know is a bare number."""
    return str(getattr(message.status.state, "name", "STATE_UNSPECIFIED"))


def _events(message: Any) -> list[Any]:
    """Oldest first, which the service does not promise. The plain message is read far faster."""
    events = type(message).pb(message).status.status_events
    return sorted(events, key=lambda event: (event.event_time.seconds, event.event_time.nanos))


def tasks_of(messages: Iterable[Any]) -> dict[int, Task]:
    found = {}
    for task in messages:
        code, ends = 0, {}
        for event in _events(task):
            if end := _RUNNABLE_END.search(event.description):
                ends[end[1]] = int(end[2])
                continue
            said = re.search(r"with exit code (\d+)", event.description)
            code = event.task_execution.exit_code or (int(said[1]) if said else code)
        index = int(task.name.rpartition("/")[2])
        found[index] = Task(state_of(task), code, tuple(ends.items()) if code else ())
    return found


def _notes(job: Any) -> list[str]:
    """What its events say beside changes of state, oldest first."""
    change = r"^Job state is set from \w+ to \w+ for job \S+?\.(?=[A-Z ]|$) ?"
    texts = (" ".join(event.description.split()) for event in _events(job))
    return [re.sub(change, "", text).rstrip(".")[:_LONGEST_MESSAGE] for text in texts]


def _beyond_quota(note: str) -> str:
    """What no wait will give, if the note names such a thing."""
    for name, limit, wanted in _QUOTA.findall(note):
        if not float(limit):
            return f"the project has no quota of {name} there; ask Google for some"
        if float(wanted or 0) > float(limit):
            return (
                f"it needs {float(wanted):g} of the quota {name}, which is {float(limit):g} in all; "
                "ask for less, or ask Google for more"
            )
    return ""


def _waiting(job: Any) -> ProviderStatus:
    """Why a job waits. The service repeats a reason with new counts, so only its gist is kept."""
    note = "".join(_notes(job)[-1:])
    if state_of(job) in BEFORE_TASKS and (beyond := _beyond_quota(note)):
        return ProviderStatus("queued", beyond, patience=_PATIENCE_WITHOUT_QUOTA)
    if quota := _QUOTA.search(note):
        limit = quota[2].removesuffix(".0")
        return ProviderStatus("queued", f"the quota {quota[1]} of {limit} is used up")
    if "RESOURCE_POOL_EXHAUSTED" in note:
        return ProviderStatus("queued", "the allowed zones have no such machines free")
    code = re.search(r"code - (CODE_\w+)", note)
    return ProviderStatus("queued", f"its VMs cannot be made ({code[1]})" if code else "")


class Meaning:
    """The status of each element, from one answer about a job and a later one about its tasks."""

    def __init__(self, job: Any, tasks: Mapping[int, Task]) -> None:
        self._job, self._state, self._tasks = job, state_of(job), tasks
        self._known: dict[Task, ProviderStatus] = {}
        self._logs = ""
        if job.logs_policy.destination == job.logs_policy.Destination.CLOUD_LOGGING:
            self._logs = f'; in Cloud Logging, see labels.job_uid="{job.uid}"'

    def of(self, index: int) -> ProviderStatus:
        task = self._tasks.get(index) or Task("PENDING")
        if task not in self._known:
            self._known[task] = self._status(task)
        return self._known[task]

    def _exit(self, task: Task) -> ProviderStatus:
        code = task.code or 50000
        if code < 50000 and code not in _EXITS:
            runnables = [r for group in self._job.task_groups for r in group.task_spec.runnables]
            cause = why_not_started(code, runnables, dict(task.ends))
            unclaimed = f"its task could not start (exit code {code}): {cause}{self._logs}"
            message = f"its task ended with exit code {code}"
            lasts = is_lasting(code, runnables, dict(task.ends))
            return ProviderStatus(
                "ended", message, unclaimed=unclaimed, is_lasting=lasts, lacks_program=code == 127
            )
        status, message = _EXITS.get(code) or ("lost", f"its task ended with the code {code}")
        is_clear = code in MACHINE_FAULTS or status == "memory"
        return ProviderStatus("ended", message + ("" if is_clear else self._logs), status)

    def _status(self, task: Task) -> ProviderStatus:
        state = self._state
        if task.state == "SUCCEEDED" and not task.code:
            return ProviderStatus("ended", "its task ended")
        if state == "CANCELLED":
            return ProviderStatus("ended", "somebody cancelled its Batch job", "killed")
        if state in STOPPING:
            return ProviderStatus("unclear")
        if task.is_over or task.is_requeued:
            return self._exit(task)
        if state == "FAILED":
            return self._dragged_along(task)
        if state == "SUCCEEDED":
            return ProviderStatus("ended", "its Batch job ended")
        if task.state == "PENDING" and state != "STATE_UNSPECIFIED":
            return _waiting(self._job)
        return ProviderStatus("running" if task.state == "RUNNING" else "unclear")

    def _dragged_along(self, task: Task) -> ProviderStatus:
        """The status of a task that was not at fault, in a job that has failed."""
        tasks = self._tasks.values()
        can_start = any(other.state in ("RUNNING", "SUCCEEDED") for other in tasks)
        if culprit := next((other for other in tasks if other.state == "FAILED"), None):
            cause = self._exit(culprit)
            # What kept the first from starting would keep each of the others, a VM at a time.
            if cause.unclaimed and not can_start:
                return structs.replace(cause, message=_DRAGGED)
            return ProviderStatus("ended", _DRAGGED, "lost")
        notes = list(filter(None, _notes(self._job)))
        message = f"its Batch job failed: {notes[-1] if notes else 'no cause was given'}"
        message += "".join(f"; {step}" for sign, step in _ADVICE.items() if sign in message)
        if beyond := _beyond_quota(message):
            message += f"; {beyond}"
        lasts = not can_start and (beyond or _LASTING.search(message))
        return ProviderStatus("ended", message, "setup" if lasts else "lost")
