"""`--workers` on the fake Google Batch, with the fake Pub/Sub as their queue."""

import json

import pytest

from support import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gcp")]

BATCH = """
    from batchyard import Batch
    batch = Batch("many")
    for n in range({count}):
        batch.shell({script!r}, name=f"job/{{n}}", params={{"n": n}}, outputs={{"out": f"out/{{n}}"}})
    batch.run()
"""
SCRIPT = """
echo "$n" >> "$LEDGER"
if [ "$(wc -l < "$LEDGER")" -gt {free} ]; then touch "$GATES/held-$n"; {wait}; fi
echo "$BATCHYARD_ATTEMPT" > "$out"
"""


@pytest.fixture
def write(project, pubsub, gcp):
    """Writes x.py, whose jobs wait for the gate once `free` have started."""

    def write(count, free, **settings):
        project.write("batchyard.toml", f'default = "gcp"\n[targets.gcp]\n{gcp.target(**settings)}')
        script = SCRIPT.format(free=free, wait=project.WAIT)
        project.write("x.py", BATCH.format(count=count, script=script))

    pubsub.pull_wait = 20
    return write


def tasks(gcp):
    return [task for job in gcp.jobs.values() for task in job.tasks]


def published(project):
    files = (project / "out").glob("[0-9]*")
    return {path.name: (path.read_text(), path.stat().st_ino) for path in files}


def kill(project, driver):
    driver.kill()
    project.finish(driver, status=None)


def test_an_unreliable_queue_runs_each_job_once_and_clean_removes_it(project, write, gcp, pubsub):
    write(count=8, free=8)
    pubsub.empty_pulls = 3
    pubsub.fail("Publish", late=True)
    pubsub.fail("Acknowledge", times=2)
    pubsub.fail("DeleteTopic", times=100)
    result = project.cli("run", "x.py", "--workers", "2")
    assert project.counts() == {str(n): 1 for n in range(8)}
    assert len(tasks(gcp)) == 2
    assert "is left, for `batchyard clean`" in result.stderr
    assert pubsub.topics and pubsub.subscriptions
    pubsub.mend()
    project.cli("clean", "--yes")
    assert not (pubsub.topics or pubsub.subscriptions)
    for job in gcp.jobs.values():
        job.wait()


def test_killing_half_of_the_workers_and_the_driver_loses_no_job_and_publishes_none_twice(
    project, write, gcp, pubsub
):
    write(count=16, free=4, workers=4)
    driver = project.start("run", "x.py")
    wait_for(lambda: len(list(project.gates.glob("held-*"))) == 4 and published(project), 240)
    kill(project, driver)
    before, victims = published(project), tasks(gcp)[::2]
    assert len(victims) == 2
    for task in victims:
        task.halt = 50001
    wait_for(lambda: all(task.retries or task.state == "FAILED" for task in victims))
    project.open_gate()

    states = project.states("run", "x.py")
    assert len(states) == 16 and set(states.values()) <= {"reused", "succeeded"}
    after = published(project)
    assert len(after) == 16 and before.items() <= after.items()
    assert sorted(project.counts().values()) == [1] * 14 + [2] * 2
    assert len({topic for topic, _ in pubsub.published}) == 1
    assert not (pubsub.topics or pubsub.subscriptions)
    assert set(project.states("run", "x.py").values()) == {"reused"}


def test_cancel_reaches_the_jobs_of_a_dead_driver_and_removes_the_queue(
    project, write, gcp, pubsub
):
    write(count=3, free=0, workers=1)
    driver = project.start("run", "x.py")
    wait_for(project.ledger, 240)
    kill(project, driver)
    project.cli("cancel")
    assert not (pubsub.topics or pubsub.subscriptions)
    for job in gcp.jobs.values():
        job.wait()
    assert len(project.ledger()) == 1


def test_without_the_right_to_make_a_topic_no_machine_starts(project, write, gcp, pubsub):
    write(count=2, free=2, workers=1)
    pubsub.fail("CreateTopic", "PERMISSION_DENIED", times=100)
    assert "roles/pubsub.editor" in project.cli("run", "x.py", status=1).stderr
    assert not gcp.jobs
    gcp.lacking.add("pubsub.topics.create")
    assert "for workers you lack pubsub.topics.create" in project.cli("doctor", status=1).stdout


def test_a_machine_that_may_not_pull_fails_the_jobs_and_names_the_role(project, write, pubsub):
    write(count=2, free=2, workers=1)
    pubsub.fail("Pull", "PERMISSION_DENIED", times=1000)
    assert "roles/pubsub.subscriber" in project.cli("run", "x.py", status=1).stderr
    assert not (project.ledger() or pubsub.topics)


def test_a_dry_run_shows_the_workers_and_makes_no_queue(project, write, pubsub):
    write(count=50, free=50)
    result = project.cli("run", "x.py", "--workers", "3", "-n", "--show-requests", "--json")
    [request] = json.loads(result.stdout)["requests"]
    assert request["body"]["job"]["taskGroups"][0]["taskCount"] == 3
    assert not pubsub.calls
