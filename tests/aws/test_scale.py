"""Many like jobs take few requests. No container runs: the test moves them through the states."""

import signal
from itertools import pairwise

import pytest

from support import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("aws")]

COUNT = 10_000


def rounds(aws):
    """The number of requests in each whole round of polling. Each begins with the parents."""
    calls = list(aws.calls)
    starts = [n for n, (_, body) in enumerate(calls) if ":" not in body.get("jobs", [":"])[0]]
    return [last - first for first, last in pairwise(starts)]


def test_ten_thousand_like_jobs_take_few_requests(aws, project):
    aws.batch.is_paused = True
    aws.configure(gather=None)
    driver = project.start("map", "true", "--count", str(COUNT))
    wait_for(lambda: len(aws.batch.jobs) > COUNT, 240)
    jobs = aws.batch.with_status("RUNNABLE")
    assert len(jobs) == COUNT
    assert aws.count("SubmitJob") <= 5
    assert len(aws.batch.definitions) == aws.count("RegisterJobDefinition") == 1

    states = ["RUNNABLE", "STARTING", "RUNNING", "FAILED"]
    with aws.batch.lock:
        aws.calls.clear()
        for number, job in enumerate(jobs):
            job.status = states[number % len(states)]
            job.said["statusReason"] = "no image" if job.status == "FAILED" else ""
    wait_for(lambda: len(rounds(aws)) >= 3, 240)
    assert 5 < max(rounds(aws)) <= 30

    with aws.batch.lock:
        for job in jobs:
            job.status = job.status if job.status == "FAILED" else "RUNNABLE"
    driver.send_signal(signal.SIGINT)
    project.finish(driver, status=130)
    assert not aws.batch.with_status("RUNNABLE")
    assert aws.count("TerminateJob") + aws.count("TerminateJobs") <= 5
