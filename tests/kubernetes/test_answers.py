"""What the states of pods mean that one small node cannot be brought to show."""

import pytest

from batchyard.backends.kubernetes import answers

EPOCH = "1970-01-01T00:00:00Z"
BUSY = "0/3 nodes are available: 3 Insufficient cpu. preemption: 0/3 nodes are available: "
OOM = {"name": "job", "lastState": {"terminated": {"reason": "OOMKilled", "exitCode": 137}}}


def pod(phase, deleted=False, **status):
    job = {"name": "job", "resources": {"limits": {"memory": "2Gi"}}}
    return {
        "metadata": {"uid": "u", "creationTimestamp": EPOCH}
        | ({"deletionTimestamp": EPOCH} if deleted else {}),
        "spec": {"nodeName": "a", "containers": [job]},
        "status": {"phase": phase, "startTime": EPOCH} | status,
    }


def meaning(*pods, now=10):
    return answers.of_pods(pods, now, 600, dict)


def disrupted(reason):
    return [{"type": "DisruptionTarget", "status": "True", "reason": reason}]


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        ({"conditions": disrupted("PreemptionByScheduler")}, "preempted"),
        ({"conditions": disrupted("DeletionByPodGC")}, "preempted"),
        ({"reason": "Evicted", "message": "The node was low on resource: memory."}, "preempted"),
        (
            {
                "reason": "Evicted",
                "message": "Container job was using 2Gi, which exceeds its request",
            },
            "preempted",
        ),
        (
            {"reason": "Evicted", "message": "Pod ephemeral local storage usage exceeds the total"},
            "setup",
        ),
        ({"initContainerStatuses": [OOM]}, "memory"),
        ({"containerStatuses": [OOM | {"name": "stager"}]}, "setup"),
    ],
)
def test_each_end_has_its_cause(status, cause):
    found = meaning(pod("Failed", **status))
    assert (found.phase, found.status) == ("ended", cause)
    assert found.memory == (2 << 30 if cause == "memory" else 0)


def test_a_pod_that_its_node_turns_away_is_tried_again():
    found = meaning(pod("Failed", reason="OutOfcpu", message="Node didn't have enough"))
    assert (found.status, found.is_lasting) == (None, False)
    assert found.unclaimed.startswith("OutOfcpu")


def test_a_deleted_pod_is_waited_for_unless_its_node_never_answers():
    assert meaning(pod("Running", deleted=True)).phase == "unclear"
    assert meaning(pod("Running", deleted=True), now=100).status == "preempted"


def test_an_index_lives_while_any_of_its_pods_does():
    assert meaning(pod("Failed"), pod("Running")).phase == "running"


@pytest.mark.parametrize(
    ("words", "patience"),
    [
        ("1 No preemption victims found, 2 Preemption is not helpful for scheduling.", None),
        ("3 Preemption is not helpful for scheduling.", 600),
    ],
)
def test_only_a_pod_that_no_node_could_hold_has_a_limit_to_its_wait(words, patience):
    condition = {"type": "PodScheduled", "status": "False", "message": BUSY + words}
    assert meaning(pod("Pending", conditions=[condition])).patience == patience


def test_a_registry_that_is_away_is_waited_for():
    waiting = {"reason": "ErrImagePull", "message": "429 Too Many Requests"}
    pulling = pod("Pending", containerStatuses=[{"name": "job", "state": {"waiting": waiting}}])
    assert (meaning(pulling).status, meaning(pulling, now=700).status) == (None, "setup")
