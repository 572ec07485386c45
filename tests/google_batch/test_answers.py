"""What is made of Google Batch's states, events and exit codes."""

import pytest
from google.cloud import batch_v1 as api

from batchyard.backends.google_batch import answers
from testbeds.google_batch.service import DELAY, QUOTA

FAILED = "Job state is set from SCHEDULED to FAILED for job projects/1/locations/l/jobs/j."


def reported(job_state, *tasks, events=()):
    """Of the first task. A task is its state, and the exit codes of its failures."""
    status = {"state": job_state, "status_events": [{"description": text} for text in events]}
    job = api.Job(uid="j-1", status=status, logs_policy={"destination": "CLOUD_LOGGING"})
    messages = [
        api.Task(
            name=f"projects/1/locations/l/jobs/j/taskGroups/group0/tasks/{index}",
            status={
                "state": state,
                "status_events": [*({"task_execution": {"exit_code": c}} for c in codes), {}],
            },
        )
        for index, (state, *codes) in enumerate(tasks)
    ]
    return answers.Meaning(job, answers.tasks_of(messages)).of(0)


@pytest.mark.parametrize(
    ("job", "task", "phase", "status"),
    [
        ("QUEUED", None, "queued", None),
        ("SCHEDULED", "PENDING", "queued", None),
        ("SCHEDULED", "ASSIGNED", "unclear", None),
        ("RUNNING", "PENDING", "queued", None),
        ("RUNNING", "RUNNING", "running", None),
        ("RUNNING", "SUCCEEDED", "ended", None),
        ("RUNNING", "FAILED", "ended", "lost"),
        ("RUNNING", "STATE_UNSPECIFIED", "unclear", None),
        ("SUCCEEDED", None, "ended", None),
        ("FAILED", None, "ended", "lost"),
        ("FAILED", "UNEXECUTED", "ended", "lost"),
        ("FAILED", "RUNNING", "ended", "lost"),
        ("CANCELLATION_IN_PROGRESS", "RUNNING", "unclear", None),
        ("CANCELLED", "RUNNING", "ended", "killed"),
        ("CANCELLED", "FAILED", "ended", "killed"),
        ("CANCELLED", "SUCCEEDED", "ended", None),
        ("DELETION_IN_PROGRESS", "PENDING", "unclear", None),
        ("STATE_UNSPECIFIED", "PENDING", "unclear", None),
        (99, "PENDING", "unclear", None),
        ("RUNNING", 99, "unclear", None),
    ],
)
@pytest.mark.filterwarnings("ignore:Unrecognized State enum value")
def test_every_state_has_its_meaning(job, task, phase, status):
    seen = reported(job, *([(task,)] if task else []))
    assert (seen.phase, seen.status) == (phase, status)


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        (50000, "lost", 'labels.job_uid="j-1"'),
        (50001, "preempted", "Spot VM"),
        (50002, "lost", "stopped reporting"),
        (50003, "lost", "rebooted"),
        (50004, "lost", "stopped responding"),
        (50005, "timeout", "maxRunDuration"),
        (50006, "lost", "recreated"),
        (50007, "lost", "50007"),
        (137, "memory", "memory"),
        (82, None, "roles/storage.objectAdmin"),
        (127, None, "lacks sh"),
        (1, None, "could not be pulled"),
    ],
)
def test_every_exit_code_has_its_meaning(code, status, words):
    seen = reported("RUNNING", ("FAILED", 50001, code))
    assert (seen.phase, seen.status) == ("ended", status)
    assert words in (seen.unclaimed or seen.message)


@pytest.mark.parametrize(
    ("state", "phase"), [("PENDING", "ended"), ("RUNNING", "running"), ("SUCCEEDED", "ended")]
)
def test_a_task_that_the_service_repeats_keeps_its_cause(state, phase):
    seen = reported("RUNNING", (state, 50001))
    assert (seen.phase, seen.status) == (phase, "preempted" if phase == "ended" else None)


def test_an_exit_code_is_also_read_from_an_event_s_words():
    event = {"description": "Task state is updated due to Spot Preemption with exit code 50001."}
    task = api.Task(name="tasks/7", status={"state": "PENDING", "status_events": [event]})
    assert answers.tasks_of([task]) == {7: answers.Task("PENDING", 50001)}


RUNNABLES = [
    {"display_name": "mine", "script": {"text": "true"}},
    {"display_name": "pull", "container": {"image_uri": "tool:1"}},
    {"display_name": "job", "container": {"image_uri": "tool:1"}, "ignore_exit_status": True},
    {
        "display_name": "stager",
        "container": {"image_uri": "python"},
        "environment": {"secret_variables": {"A": "projects/p/secrets/a/versions/1"}},
    },
]


def after(state, *ends, runnables=RUNNABLES):
    """Each of `ends` is the task's exit code, or a runnable's name and its code."""
    finished = "container at index #1 with display name [{}] finished with exit code {}."
    events = [
        {"task_execution": {"exit_code": end}}
        if isinstance(end, int)
        else {"type_": "RUNNABLE_EVENT", "description": finished.format(*end)}
        for end in ends
    ]
    task = api.Task(name="tasks/0", status={"state": state, "status_events": events})
    groups = [{"task_spec": {"runnables": runnables}}]
    job = api.Job(status={"state": "RUNNING"}, task_groups=groups)
    return answers.Meaning(job, answers.tasks_of([task])).of(0)


def test_a_runnable_s_exit_code_is_not_its_task_s():
    assert after("SUCCEEDED", ("stager", 0), ("job", 137)).status is None
    assert after("SUCCEEDED", 50001, ("pull", 0), ("stager", 0)).status == "preempted"


@pytest.mark.parametrize(
    ("ends", "named", "cleared"),
    [
        ([("mine", 127), 127], 'its runnable "mine" failed', "image"),
        ([("mine", 0), ("pull", 125), 125], 'the image "tool:1" could not be pulled', "secret"),
        ([("pull", 127), 127], 'the image "tool:1" lacks sh or sleep', "python"),
        ([("job", 1), ("stager", 1), 1], "projects/p/secrets/a/versions/1", "tool"),
        ([("stager", 82), 82], "roles/storage.objectAdmin", "pulled"),
        ([("mine", 0), ("pull", 0), 1], 'the image "python" could not be pulled', "tool"),
        ([1], '"tool:1" or "python" could not be pulled', "objectAdmin"),
    ],
)
def test_a_task_that_could_not_start_names_what_its_events_leave_in_doubt(ends, named, cleared):
    said = after("FAILED", *ends).unclaimed
    assert named in said and cleared not in said


def test_a_sibling_is_tried_again_unless_nothing_could_start():
    assert reported("FAILED", ("UNEXECUTED",), ("FAILED", 50005)).status == "lost"
    assert reported("FAILED", ("UNEXECUTED",), ("FAILED", 1), ("SUCCEEDED",)).status == "lost"
    assert reported("FAILED", ("UNEXECUTED",), ("FAILED", 127), ("RUNNING",)).status == "lost"
    assert "could not be pulled" in reported("FAILED", ("UNEXECUTED",), ("FAILED", 1)).unclaimed


@pytest.mark.parametrize(
    ("event", "message", "is_hopeless"),
    [
        (QUOTA, "the quota CPUS of 24 is used up", False),
        (DELAY, "the quota SSD_TOTAL_GB of 500 is used up", False),
        (DELAY.replace("30.", "600."), "needs 600 of the quota SSD_TOTAL_GB, which is 500", True),
        (QUOTA.replace("24.0", "0.0"), "the project has no quota of CPUS there", True),
        (
            "code - CODE_GCE_ZONE_RESOURCE_POOL_EXHAUSTED, error count is 3",
            "no such machines",
            False,
        ),
        ("Batch Error: code - CODE_GCE_OTHER, error count is 3", "(CODE_GCE_OTHER)", False),
    ],
)
def test_a_wait_has_its_reason_until_the_job_moves_on(event, message, is_hopeless):
    seen = reported("SCHEDULED", events=[event])
    assert message in seen.message
    assert (seen.patience is not None) == is_hopeless
    assert reported("RUNNING", events=[event, FAILED.replace("FAILED", "RUNNING")]).message == ""


def test_a_job_that_never_had_a_vm_says_why_and_what_to_do():
    cause = "No VM has agent reporting correctly within time window 1080 seconds."
    for events in ([cause, FAILED], [FAILED + cause], [f"{FAILED} {cause}"]):
        assert reported("FAILED", events=events).message == (
            f"its Batch job failed: {cause[:-1]}; the service account needs "
            "roles/batch.agentReporter, and the VMs a route to Google's APIs"
        )


@pytest.mark.parametrize(
    ("event", "status"),
    [
        (QUOTA, "lost"),
        ("Batch Error: code - CODE_GCE_ZONE_RESOURCE_POOL_EXHAUSTED", "lost"),
        ("Something new", "lost"),
        (QUOTA.replace("24.0", "0.0"), "setup"),
        ("Batch Error: code - CODE_GCE_RESOURCE_NOT_FOUND", "setup"),
        ("No VM has agent reporting correctly", "setup"),
    ],
)
def test_a_job_that_never_had_a_vm_is_tried_again_unless_its_cause_lasts(event, status):
    assert reported("FAILED", events=[event, FAILED]).status == status


@pytest.mark.parametrize(
    ("name", "code", "lasts"),
    [("pull", 125, False), ("stager", 1, False), ("pull", 127, True), ("mine", 1, True)],
)
def test_a_failed_pull_may_pass_and_a_missing_program_does_not(name, code, lasts):
    assert after("FAILED", (name, code), code).is_lasting == lasts


def test_events_count_in_the_order_of_their_times():
    events = [
        {"task_execution": {"exit_code": code}, "event_time": {"seconds": time}}
        for code, time in ((50005, 20), (50001, 10))
    ]
    task = api.Task(name="tasks/0", status={"state": "FAILED", "status_events": events})
    assert answers.tasks_of([task])[0].code == 50005
