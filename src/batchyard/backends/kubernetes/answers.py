"""Reads what became of each index from its pod, its Job and their events. Pure functions."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from batchyard.backends.remote.provider import ProviderStatus
from batchyard.runtime.cloud import EXIT_UNFIT

Warnings = Callable[[], dict[str, str]]
_TIME_TO_VANISH = 60
"""Seconds past a deleted pod's grace period, after which its node is taken to be gone."""
_TIME_TO_APPEAR = 30.0
"""Seconds for a Secret or a claim that is being created as the pod is."""
_NO_IMAGE = re.compile(r"not found|denied|unauthorized|forbidden|InvalidImageName|NeverPull", re.I)
_OVER_DISK = re.compile("storage usage exceeds|exceeded its local|Usage of EmptyDir")
_ABSENT = re.compile(r'(secret|claim|configmap) "[^"]*" not found|non-existent secret key')
_NO_NODE_WILL_DO = re.compile(r"preemption: 0/(\d+) nodes are available: \1 Preemption is not help")


def _seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def _condition(thing: Any, kind: str, status: str = "True") -> Any:
    conditions = thing["status"].get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), {})


def _words(state: Any) -> str:
    return " ".join(f"{state.get('reason', '')}: {state.get('message', '')}".split()).strip(": ")


def _containers(pod: Any) -> list[Any]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def _end_of(container: Any) -> list[Any]:
    states = (container.get(which, {}) for which in ("lastState", "state"))
    return [state["terminated"] for state in states if "terminated" in state]


def _is_over(pod: Any, now: float) -> bool:
    if pod["status"]["phase"] in ("Failed", "Succeeded"):
        return True
    due, node = pod["metadata"].get("deletionTimestamp"), pod["spec"].get("nodeName")
    return bool(due) and (not node or now > _seconds(due) + _TIME_TO_VANISH)


def _ended(pod: Any) -> ProviderStatus:
    status, spec = pod["status"], pod["spec"]
    if status.get("reason") == "Evicted" and _OVER_DISK.search(status.get("message", "")):
        return ProviderStatus("ended", f"it used more than its disk: {_words(status)}", "setup")
    cause = _condition(pod, "DisruptionTarget") or (status.get("reason") == "Evicted" and status)
    if cause or "deletionTimestamp" in pod["metadata"]:
        return ProviderStatus("ended", _words(cause or {}) or "its pod was deleted", "preempted")
    ends = {each["name"]: _end_of(each) for each in _containers(pod)}
    killed = [name for name in ends if any(e.get("reason") == "OOMKilled" for e in ends[name])]
    if "job" in killed:
        from lightkube.utils.quantity import parse_quantity

        [job] = (
            c for c in spec.get("initContainers", []) + spec["containers"] if c["name"] == "job"
        )
        memory = parse_quantity(job["resources"].get("limits", {}).get("memory"))
        return ProviderStatus("ended", "its container was OOMKilled", "memory", int(memory or 0))
    if killed:
        cause = f'the container "{killed[0]}" was OOMKilled; give it more in the setting "pod"'
        return ProviderStatus("ended", cause, "setup")
    end = (ends.get("stager") or ends.get("job") or [{}])[-1]
    words = _words(status) or f"its pod ended with exit code {end.get('exitCode')} ({_words(end)})"
    lacks = '"python3": executable file not found' in words
    lasts = lacks or end.get("exitCode") in (1, EXIT_UNFIT)
    return ProviderStatus("ended", words, unclaimed=words, is_lasting=lasts, lacks_program=lacks)


def _pending(pod: Any, now: float, patience: float, warnings: Warnings) -> ProviderStatus:
    if words := _condition(pod, "PodScheduled", "False").get("message"):
        # An autoscaler may add a node that will do. Where nodes are only busy, there is no limit.
        limit = patience if _NO_NODE_WILL_DO.search(words) else None
        limit = min(patience, _TIME_TO_APPEAR) if _ABSENT.search(words) else limit
        return ProviderStatus("queued", words, patience=limit)
    age = now - _seconds(pod["status"]["startTime"]) if "startTime" in pod["status"] else 0
    words = ""
    for container in _containers(pod):
        waiting = container["state"].get("waiting", {})
        if (ends := _end_of(container)) and '"sh": executable' in _words(ends[0]):
            return ProviderStatus("queued", f"its image needs sh: {_words(ends[0])}", "setup")
        if waiting.get("reason") not in (None, "ContainerCreating", "PodInitializing"):
            words = words or _words(waiting)
    words = words or (warnings().get(pod["metadata"]["uid"], "") if age > 3 else "")
    if "Image" in words.partition(":")[0] and _NO_IMAGE.search(words):
        patience = -1
    elif _ABSENT.search(words):
        patience = min(patience, _TIME_TO_APPEAR)
    return ProviderStatus("queued", words, "setup" if words and age > patience else None)


def of_pods(pods: Sequence[Any], now: float, patience: float, warnings: Warnings) -> ProviderStatus:
    """An index may have several pods. It is over when all are, and the oldest then explains it."""
    pod = min(pods, key=lambda pod: (_is_over(pod, now), pod["metadata"]["creationTimestamp"]))
    if _is_over(pod, now):
        return _ended(pod)
    if "deletionTimestamp" in pod["metadata"]:
        return ProviderStatus("unclear")
    if pod["status"]["phase"] == "Pending":
        return _pending(pod, now, patience, warnings)
    return ProviderStatus("running")


def _indexes(job: Any, which: str) -> set[int]:
    """Reads a list such as "1,3-5"."""
    ranges = (part.split("-") for part in job["status"].get(which, "").split(",") if part)
    return {index for ends in ranges for index in range(int(ends[0]), int(ends[-1]) + 1)}


def without_pods(job: Any, indexes: Sequence[int], warnings: Warnings) -> dict[int, ProviderStatus]:
    """Pods that have succeeded are not listed. Others are gone, or not yet created."""
    gone = ProviderStatus("ended", "its pod was evicted or deleted, or its node was", "preempted")
    known = dict.fromkeys(_indexes(job, "failedIndexes"), gone)
    known |= dict.fromkeys(_indexes(job, "completedIndexes"), ProviderStatus("ended"))
    if (failed := _condition(job, "Failed")).get("reason") == "DeadlineExceeded":
        rest = ProviderStatus("ended", 'its Job was older than the setting "lifetime"', "lost")
        known = {}
    elif failed or known.keys() >= set(indexes):
        rest = ProviderStatus("ended", _words(failed))
    elif job["spec"].get("suspend"):
        queue = job["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")
        words = f'Kueue has not admitted it to "{queue}"' if queue else "its Job is suspended"
        rest = ProviderStatus("queued", words)
    elif words := warnings().get(job["metadata"]["uid"], ""):
        words = re.sub(r'^.*?[Pp]ods? "[^"]*" is ', "its pod is ", words)
        is_lasting = words.startswith("its pod is ") and not re.search("ed quota|for quota", words)
        rest = ProviderStatus("queued", words, "setup" if is_lasting else None)
    else:
        rest = ProviderStatus("unclear")
    return {index: known.get(index, rest) for index in indexes}
