"""Reads what AWS Batch says of a job, and tells the ways to fail apart. Pure functions."""

import re

from batchyard.backends.remote.provider import ProviderStatus
from batchyard.runtime.cloud import EXIT_UNFIT
from batchyard.runtime.protocol import arrays
from batchyard.runtime.protocol.records import Status

from .client import Json

OUR_REASON = "Cancelled by batchyard"
ENDED = ("SUCCEEDED", "FAILED")
_BY_REASON: dict[str, tuple[Status, str]] = {
    "Job attempt duration exceeded timeout": ("timeout", "AWS Batch ended it at its timeout"),
    "Host EC2": ("preempted", "its machine was taken away: {}"),
    "Your Spot Task was interrupted": ("preempted", "its Fargate Spot task was interrupted"),
    "Canceled by JobStateTimeLimit": ("setup", "its queue gave up waiting for a machine: {}"),
    OUR_REASON: ("cancelled", "it was stopped"),
}
_EXITED = "Essential container in task exited"
_CANNOT_START = {
    "CannotPull": "its image cannot be pulled",
    "CannotStart": "its container cannot start",
    "CannotCreate": "its container cannot be made",
    "DockerTimeoutError": "its machine failed to start it",
    "CannotInspect": "its machine failed to start it",
    "CgroupError": "its machine failed to start it",
    "ResourceInitializationError": "its secrets, mounts or logs cannot be set up",
}
_NOT_FOUND = "executable file not found"
_LASTING = re.compile(
    r"not found|manifest unknown|name unknown|does not exist|invalid reference"
    r"|no match for platform|no matching manifest"
    r"|denied|unauthorized|not authorized|forbidden|no basic auth|authentication required"
    r"|exec format error|exec: .*no such file|unable to find user|unable to assume"
    r'|ResourceNotFound|invalid ssm|Failed to resolve "fs-|must be at most',
    re.IGNORECASE,
)
"""Words of a failed start that another attempt would meet too. Any other may pass."""
_PASSING = re.compile(r"CgroupError|Too ?Many ?Requests|context canceled", re.IGNORECASE)
"""Causes that may be wrapped in the words above."""
_UNFIT = re.compile(r"Error 40[34]|3\.11 or later|may not|not accepted|no bucket|newer")
"""The last words of a runtime that would never get to its workdir."""
_ADVICE = {
    "no space left": "the machine's disk is full",
    "toomanyrequests": "the registry limits pulls, so use a copy in ECR",
    "i/o timeout": "it has no route there, so give its subnet a NAT gateway, or set public_ip",
    _NOT_FOUND: "the image needs sh, and python3 to stage or to be a worker",
    "log group does not exist": "create the group that log_group names, or allow logs:CreateLogGroup",
}


def containers_of(job: Json) -> list[Json]:
    """The containers of a job from DescribeJobs, with what its last attempt says of each."""

    def within(record: Json, tasks: list[Json]) -> list[Json]:
        many = [container for task in tasks for container in task.get("containers", ())]
        return many or [record.get("container", {})]

    attempt = (job.get("attempts") or [{}])[-1]
    last = {each.get("name"): each for each in within(attempt, attempt.get("taskProperties", []))}
    now = within(job, job.get("ecsProperties", {}).get("taskProperties", []))
    return [last.get(each.get("name"), {}) | each for each in now]


def staging_container(job: Json) -> Json:
    """The container that our runtime runs in."""
    containers = containers_of(job)
    return next((each for each in containers if each.get("name") == "stager"), containers[0])


def unfit_code(job: Json) -> int | None:
    """The exit code of the staging container, if neither our runtime nor a signal gave it."""
    code = staging_container(job).get("exitCode", 0)
    return None if code in (0, arrays.EXIT_RECORDED, arrays.EXIT_CLAIMED) or code > 128 else code


def asked(container: Json, kind: str) -> float:
    needs = container.get("resourceRequirements", ())
    return sum(float(need["value"]) for need in needs if need["type"] == kind)


def plain_end(job: Json) -> ProviderStatus | None:
    """How a job ended, if a line of ListJobs is enough to tell."""
    reason = job.get("statusReason", "")
    for start, (status, message) in _BY_REASON.items():
        if reason.startswith(start):
            return ProviderStatus("ended", message.format(reason), status)
    if job["status"] == "FAILED" and (job.get("isCancelled") or job.get("isTerminated")):
        return _killed(reason)
    return None


def _killed(reason: str) -> ProviderStatus:
    return ProviderStatus("ended", f"somebody cancelled it at AWS Batch: {reason}", "killed")


def end_of(job: Json, parent: Json, last_words: str = "") -> ProviderStatus:
    """How a job ended, from DescribeJobs. A job in no array is its own parent."""
    if found := plain_end(job):
        return found
    reason, containers = job.get("statusReason", ""), containers_of(job)
    for container in containers:
        if container.get("reason", "").startswith("OutOfMemory"):
            return _out_of_memory(container)
    causes = [(each.get("reason", ""), each) for each in containers if "exitCode" not in each]
    for cause, container in [*causes, (reason, {})]:
        if found := _unable(cause, container):
            return found
    is_stopped = parent.get("isCancelled") or parent.get("isTerminated")
    if is_stopped and job["status"] == "FAILED" and reason != _EXITED:
        return _killed(reason)
    codes = [each["exitCode"] for each in containers if "exitCode" in each]
    if job["status"] == "FAILED" and not codes and "startedAt" not in job:
        said = "; ".join(dict.fromkeys(filter(None, [reason, *(cause for cause, _ in causes)])))
        return ProviderStatus("ended", f"AWS Batch could not start it: {said}", _start_status(said))
    if reason not in ("", _EXITED):
        return ProviderStatus("ended", f"AWS Batch says: {reason}")
    exits = [
        f"{_called(each)} ended with exit code {each['exitCode']}"
        for each in containers
        if "exitCode" in each
    ]
    message = " and ".join(exits) or "its task ended"
    staging = staging_container(job)
    unclaimed, is_absent = _unclaimed(staging, last_words), staging.get("exitCode") == 127
    is_lasting = staging.get("exitCode") != EXIT_UNFIT or bool(_UNFIT.search(last_words))
    return ProviderStatus(
        "ended", message, unclaimed=unclaimed, is_lasting=is_lasting, lacks_program=is_absent
    )


def _start_status(words: str) -> Status:
    return "setup" if _LASTING.search(words) and not _PASSING.search(words) else "lost"


def _unclaimed(container: Json, last_words: str) -> str:
    """Why a container ended, in case our runtime never claimed the attempt."""
    if (code := container.get("exitCode")) is None or code > 128:
        return ""
    if code == EXIT_UNFIT:
        cause = last_words.removeprefix("batchyard: ") or "see its stream in CloudWatch Logs"
        return f"{_called(container)} cannot stage: {cause}"
    said = f' and the words "{last_words}"' if last_words else ""
    return (
        f'the image "{container.get("image")}" ended with exit code {code}{said}, without running '
        'the job; it needs python3, and an entrypoint, if any, that ends in exec "$@", as AWS '
        "Batch cannot override it"
    )


def _called(container: Json) -> str:
    return "its stager" if container.get("name") == "stager" else "its container"


def _out_of_memory(container: Json) -> ProviderStatus:
    mebibytes = int(asked(container, "MEMORY"))
    message = f"{_called(container)} was killed for using over {mebibytes:,} MiB"
    if container.get("name") == "stager":
        return ProviderStatus("ended", message, "lost")  # More for the job would not help.
    return ProviderStatus("ended", message, "memory", mebibytes << 20)


def _unable(cause: str, container: Json) -> ProviderStatus | None:
    for start, meaning in _CANNOT_START.items():
        if cause.startswith(start):
            if container.get("name") == "stager":
                meaning = meaning.replace("its ", "its stager's ")
            advice = "".join(f"; {text}" for words, text in _ADVICE.items() if words in cause)
            image = f' ("{container["image"]}")' if "image" in container else ""
            message = f"{meaning}{image}: {cause}{advice}"
            return ProviderStatus(
                "ended", message, _start_status(cause), lacks_program=_NOT_FOUND in cause
            )
    return None
