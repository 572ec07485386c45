"""A batch on powered-down nodes finishes and leaves no instance running, whatever goes wrong."""

import contextlib
import json
import threading

from fleet.elastic import Elastic
from fleet.fake_ec2 import LAUNCHES
from fleet.scenarios import side_by_side
from support import BATCHYARD
from testbeds.slurm import wait_for

scenario = side_by_side(at_once=6)


def run_batch(cluster, scripts):
    """Run each script as a job of two CPUs in the partition "q", and wait until all succeed."""
    folder = cluster.slurm.folder
    jobs = {f"job-{number}": {"run": script, "cpu": 2} for number, script in enumerate(scripts)}
    (folder / "batch.yaml").write_text(json.dumps({"name": "elastic", "jobs": jobs}))
    command = [*BATCHYARD, "run", "batch.yaml", "--on", "slurm", "--set", "partition=q", "--json"]
    document = json.loads(cluster.slurm.run(*command, cwd=folder, timeout=240))
    assert [job["state"] for job in document["jobs"]] == ["succeeded"] * len(scripts)


def finish_batch(cluster, jobs, first=""):
    """Run a batch, see that all instances end, and return the node that ran each job."""
    results = [cluster.slurm.folder / f"result-{number}" for number in range(jobs)]
    run_batch(cluster, [f'{first}\necho "$SLURMD_NODENAME" >{result}' for result in results])
    wait_for(lambda: not cluster.ec2.running(), "the instances to be terminated")
    assert "Traceback" not in cluster.log()
    return [result.read_text().strip() for result in results]


@contextlib.contextmanager
def meanwhile(action):
    thread = threading.Thread(target=action)
    thread.start()
    yield
    thread.join()


@scenario
def test_a_batch_launches_instances_and_ends_with_none_running():
    with Elastic() as cluster:
        nodes = finish_batch(cluster, jobs=4)

        assert sorted(nodes) == ["q-a-1", "q-a-2", "q-a-3", "q-b-1"]
        assert sorted(cluster.ec2.launched().values()) == ["lab-q-a"] * 3 + ["lab-q-b"]


@scenario
def test_a_batch_finishes_after_a_partial_launch():
    with Elastic() as cluster:
        cluster.ec2.capacity["lab-q-a"] = 1

        nodes = finish_batch(cluster, jobs=3)

        assert list(cluster.ec2.launched().values()).count("lab-q-a") == 1
        assert len({node for node in nodes if node.startswith("q-a")}) == 1
        assert "capacity (InsufficientInstanceCapacity)" in cluster.log()


@scenario
def test_a_batch_moves_to_another_resource_after_a_capacity_error():
    with Elastic() as cluster:
        cluster.ec2.capacity["lab-q-a"] = 0

        (node,) = finish_batch(cluster, jobs=1)

        assert node.startswith("q-b")
        assert cluster.ec2.count("CreateFleet") == 1


@scenario
def test_a_batch_finishes_when_instances_are_listed_late():
    with Elastic() as cluster:
        cluster.ec2.unlisted_for = cluster.ec2.addressless_for = 2

        finish_batch(cluster, jobs=2)

        assert len(cluster.ec2.launched()) == 2
        assert cluster.ec2.count("DescribeInstances") >= 5


@scenario
def test_a_batch_finishes_when_a_spot_instance_is_reclaimed():
    with Elastic() as cluster:
        started = cluster.slurm.folder / "started"

        def reclaim():
            wait_for(started.exists, "the job to start", timeout=120)
            cluster.ec2.end(*cluster.ec2.running())
            cluster.reconcile()

        with meanwhile(reclaim):
            finish_batch(cluster, jobs=1, first=f"if mkdir {started}; then sleep 600; fi")

        assert len(cluster.ec2.launched()) == 2
        assert "is gone (Server.SpotInstanceTermination)" in cluster.log()


@scenario
def test_a_batch_finishes_when_resume_is_killed_before_it_hears_from_ec2():
    with Elastic() as cluster:
        killed = cluster.kill_resume_at_its_launch()

        def reconcile():
            killed.wait(60)
            cluster.reconcile()

        with meanwhile(reconcile):
            finish_batch(cluster, jobs=1)

        assert cluster.ec2.count(*LAUNCHES) == 2
        assert len(cluster.ec2.launched()) == 1
