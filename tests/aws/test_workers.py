"""Workers on AWS Batch, which pull their jobs from SQS."""

import json
import re
from collections import Counter

import pytest

from batchyard import Batch
from batchyard.backends.abilities import DEFAULT_IMAGE
from support import REPOSITORY, Project, ran, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("aws")]

HOST_GONE = "Host EC2 (instance i-0123) terminated."
NOTED = 'echo "$index" >> "$LEDGER"'


@pytest.fixture(autouse=True)
def with_python(aws, sqs):
    # No renewal of a lease comes between the end of a run and that of its workers.
    aws.configure(image=DEFAULT_IMAGE, worker_lease="1h")


def alive(aws):
    return aws.batch.with_status("RUNNABLE", "STARTING", "RUNNING")


def pools(aws):
    return [key for key in aws.bucket.keys() if "/pools/" in key]  # noqa: SIM118


def test_few_workers_run_many_jobs_once_each_whatever_sqs_does(aws, sqs, project):
    def build():
        batch = Batch("many")
        script = f'{NOTED}; echo "said $index"; echo "$index" > "$out"'
        for n in range(12):
            batch.shell(script, name=f"j/{n}", params={"index": n}, outputs={"out": f"o/{n}"})
        return batch, [batch.python(pow, n, 2) for n in range(4)]

    sqs.duplicates, sqs.empty_replies = True, 1
    sqs.fail_entries("SendMessageBatch", every=2, times=2)
    sqs.fail_entries("DeleteMessageBatch", every=1, times=2)
    batch, squares = build()
    batch.run(workers=2)
    assert project.counts() == dict.fromkeys(map(str, range(12)), 1)
    assert [project.read(f"o/{n}") for n in range(12)] == [f"{n}\n" for n in range(12)]
    assert [job.result() for job in squares] == [n * n for n in range(4)]
    assert project.cli("logs", "j/7").stdout == "said 7\n"
    assert (
        sum(body.get("arrayProperties", {"size": 1})["size"] for body in aws.sent("SubmitJob")) == 2
    )
    wait_for(lambda: not alive(aws))
    assert not (sqs.queues() or pools(aws))
    used = {f"sqs:{operation.removesuffix('Batch')}" for operation, _ in sqs.calls}
    assert used <= set(re.findall(r"sqs:\w+", (REPOSITORY / "docs/targets/aws.md").read_text()))
    assert not ran(build()[0].run(workers=2))
    assert len(sqs.sent("CreateQueue")) == 1


def test_killing_half_of_the_workers_and_the_driver_loses_nothing_and_publishes_nothing_twice(
    aws, sqs, project
):
    script = (
        f'{NOTED}; if [ "$index" -ge 6 ]; then {Project.WAIT}; fi; '
        'echo "$index $RANDOM$RANDOM" | tee "$out" >> "$GATES/made"'
    )
    output = f"out={aws.bucket / 'results'}/{{index}}"
    command = ["map", script, "--count", "24", "--output", output, "--workers", "4", "--json"]
    first = project.start(*command)
    wait_for(lambda: sum(int(index) >= 6 for index in project.ledger()) == 4, 200)
    first.kill()
    first.wait()
    workers = [job for job in aws.batch.with_status("RUNNING") if job.task]
    assert len(workers) == 4
    for job in workers[:2]:
        job.task.stop(HOST_GONE, abruptly=True)
    wait_for(lambda: {job.status for job in workers[:2]} == {"FAILED"})
    project.open_gate()

    jobs = json.loads(project.cli(*command).stdout)["jobs"]
    assert {job["state"] for job in jobs} <= {"succeeded", "reused"}
    made = (project.gates / "made").read_text().splitlines()
    published = [aws.bucket.get(f"results/{n}").decode().strip() for n in range(24)]
    assert [line.split()[0] for line in published] == [str(n) for n in range(24)]
    assert set(published) <= set(made)
    # Only what the two lost workers were running began twice.
    assert Counter(project.counts()[str(n)] for n in range(6, 24)) == {1: 16, 2: 2}
    copies = [r.path for r in aws.bucket.relay.requests if r.kind == "copy"]
    assert len(copies) == len(set(copies)) == 24
    assert len({body["QueueName"] for body in sqs.sent("CreateQueue")}) == 1
    wait_for(lambda: not alive(aws))
    assert not (sqs.queues() or pools(aws))


def test_cancel_ends_workers_whose_submission_was_never_answered_and_clean_removes_the_queue(
    aws, sqs, project
):
    def kill_driver(serve):
        serve()
        driver.kill()

    aws.batch.is_paused = True
    aws.on("SubmitJob", kill_driver)
    driver = project.start("map", "true", "--count", "5", "--workers", "2")
    driver.wait()
    assert len(alive(aws)) == 2
    project.cli("clean", "--yes")
    assert sqs.queues()  # Its jobs may still run.
    sqs.denied = {"sqs:DeleteQueue"}
    project.cli("cancel")
    assert not alive(aws)
    assert sqs.queues()
    sqs.denied = set()
    project.cli("clean", "--yes")
    assert not (sqs.queues() or pools(aws))


def test_an_image_without_python_fails_all_its_jobs_after_one_submission(aws, sqs, project):
    aws.configure(image="busybox")
    done = project.cli("map", "true", "--count", "20", "--workers", "1", status=1)
    assert "python3 to stage or to be a worker" in done.stderr
    assert aws.count("SubmitJob") == 1
    assert not sqs.queues()


def test_doctor_probes_a_worker_and_also_jobs_that_go_out_directly(aws, project):
    aws.configure(workers=1, image=DEFAULT_IMAGE)
    assert "a probe job ran" in project.cli("doctor").stdout
    sizes = [each.get("arrayProperties", {}).get("size", 1) for each in aws.sent("SubmitJob")]
    assert sorted(sizes) == [1, 4]
