"""resume, suspend, reconcile and status under a real Slurm, whose instances mostly never boot."""

import json
import re
import signal
import threading

from fleet.elastic import Elastic
from fleet.fake_ec2 import LAUNCHES, Refusal
from fleet.scenarios import side_by_side
from testbeds.slurm import wait_for

scenario = side_by_side(at_once=6)


@scenario
def test_a_job_gets_all_its_nodes_or_none_and_the_resource_that_lacked_them_rests():
    with Elastic(boots=False) as cluster:
        cluster.ec2.capacity["lab-q-b"] = 1
        job = cluster.submit("-w", "q-a-[1-2],q-b-[1-2]")

        cluster.await_node("q-a-1", "down", "powered_down")
        wait_for(lambda: not cluster.ec2.running(), "the two of q/a to be given back")
        assert list(cluster.ec2.launched().values()) == ["lab-q-a"] * 2
        assert cluster.job_state(job) == "PENDING"
        assert "capacity (InsufficientInstanceCapacity)" in cluster.node("q-b-1")[2]
        assert f"job={job} request=req-1 got 0 of 2" in cluster.log()

        cluster.slurm.run("scancel", job)
        cluster.reconcile()
        down = cluster.slurm.run("sinfo", "-h", "-t", "down", "-o", "%N")
        assert down == "q-b-[1-3]"
        assert "q/b rests until" in cluster.fleet("status").stdout


@scenario
def test_jobs_that_share_a_node_fail_together_but_leave_other_jobs_alone():
    with Elastic(boots=False) as cluster:
        cluster.ec2.capacity["lab-q-a"] = 0
        needs = {1: "q-a-1,q-b-1", 2: "q-b-[1-2]", 3: "q-b-3"}
        jobs = [{"job_id": job, "nodes": nodes} for job, nodes in needs.items()]
        (cluster.folder / "jobs.json").write_text(json.dumps({"jobs": jobs}))

        file = str(cluster.folder / "jobs.json")
        done = cluster.fleet("resume", "q-a-1,q-b-[1-3]", status=1, SLURM_RESUME_FILE=file)

        assert len(cluster.ec2.launched()) == 1 and "job=3 q-b-3 is i-" in done.stderr
        assert "another node of the job got no instance" in cluster.node("q-b-2")[2]


@scenario
def test_a_resource_rests_even_where_slurm_makes_suspended_nodes_idle():
    with Elastic(boots=False, parameters=["idle_on_node_suspend"]) as cluster:
        cluster.ec2.capacity["lab-q-a"] = 0
        cluster.submit("-w", "q-a-1")

        cluster.await_log("down: q-a-1")
        cluster.await_node("q-a-1", "down", "powered_down")
        assert cluster.ec2.count(*LAUNCHES) == 1

        cluster.slurm.run("scontrol", "update", "nodename=q-a-2", "state=resume")
        assert "down: q-a-2: capacity" in cluster.fleet("resume", "q-a-2", status=1).stderr
        assert cluster.ec2.count(*LAUNCHES) == 1


@scenario
def test_a_node_that_fails_to_boot_beside_one_that_boots_stops_nothing():
    with Elastic("--boot-failures=1", "--idle-time=600", boots=False) as cluster:
        cluster.fleet("resume", "q-b-[1-2]")
        cluster.await_node("q-b-2", "powering_up")
        cluster.boot(cluster.node("q-b-2")[1])
        wait_for(lambda: cluster.node("q-b-2")[0] == {"idle", "cloud"}, "the node to boot")
        rows = json.loads(cluster.fleet("status", "--json").stdout)["nodes"]
        (dud,) = (row["instance"] for row in rows if row["node"] == "q-b-1")

        cluster.ec2.end(dud, "Client.InstanceInitiatedShutdown")
        cluster.reconcile()

        assert "Client.InstanceInitiatedShutdown" in cluster.node("q-b-1")[2]
        assert "stopped" not in cluster.log() and len(cluster.ec2.running()) == 1


@scenario
def test_an_instance_that_ec2_takes_back_for_lack_of_capacity_is_no_failure_to_boot():
    with Elastic("--boot-failures=1", boots=False) as cluster:
        cluster.fleet("resume", "q-a-1")
        cluster.await_node("q-a-1", "powering_up")

        cluster.ec2.end(*cluster.ec2.running(), "Server.InsufficientInstanceCapacity")
        cluster.reconcile()

        assert "is gone (Server.InsufficientInstanceCapacity)" in cluster.log()
        assert "stopped" not in cluster.log()


@scenario
def test_a_rested_resource_is_tried_again():
    with Elastic("--rest-time=1", boots=False) as cluster:
        cluster.ec2.capacity["lab-q-a"] = 0
        cluster.submit("-w", "q-a-1")
        cluster.await_node("q-a-1", "down", "powered_down")

        cluster.ec2.capacity.clear()
        cluster.reconcile()

        assert cluster.await_instance("q-a-1") in cluster.ec2.running()


@scenario
def test_resume_twice_launches_one_instance_whether_the_first_is_under_way_or_done():
    with Elastic(boots=False) as cluster:
        go = threading.Event()
        cluster.ec2.after = lambda action, _: action in LAUNCHES and go.wait(60)
        cluster.submit("-w", "q-b-1")
        wait_for(cluster.ec2.running, "the launch")

        cluster.fleet("resume", "q-b-1")
        cluster.reconcile()
        go.set()
        instance = cluster.await_instance("q-b-1")
        cluster.fleet("resume", "q-b-[1]")

        assert cluster.ec2.count(*LAUNCHES) == 1 and cluster.ec2.running() == {instance}
        rows = json.loads(cluster.fleet("status", "--json").stdout)["nodes"]
        (row,) = (row for row in rows if row["instance"])
        assert (row["node"], row["instance"]) == ("q-b-1", instance)
        assert row["private_ip"] == cluster.node("q-b-1")[1]

        cluster.fleet("suspend", "q-b-1")
        assert not cluster.ec2.running()


@scenario
def test_a_launch_is_taken_over_though_the_config_was_edited_since_its_resume_died():
    with Elastic(boots=False) as cluster:
        killed = cluster.kill_resume_at_its_launch()

        def is_taken_over():
            cluster.reconcile()
            return "taking over" in cluster.log()

        cluster.submit("-w", "q-a-1")
        wait_for(killed.is_set, "the launch")
        config = json.loads(cluster.config.read_text())
        config["q"]["a"]["MaxPrice"] = 0.5
        cluster.config.write_text(json.dumps(config))
        wait_for(is_taken_over, "the take-over")

        assert "rests" not in cluster.log()
        assert [cluster.await_instance("q-a-1")] == list(cluster.ec2.launched())
        assert cluster.ec2.running()


@scenario
def test_a_node_suspended_during_its_launch_keeps_no_instance():
    with Elastic(boots=False) as cluster:
        cluster.ec2.after = lambda action, _: (
            action in LAUNCHES and cluster.fleet("suspend", "q-b-1")
        )
        cluster.fleet("resume", "q-b-1")
        assert cluster.ec2.launched() and not cluster.ec2.running()


@scenario
def test_resume_by_hand_reads_a_newer_slurms_jobs_and_refuses_strange_nodes():
    with Elastic(boots=False) as cluster:
        jobs = cluster.folder / "jobs.json"
        job = {"job_id": 7, "nodes_alloc": "q-b-[1-3]", "nodes_resume": "q-b-[1-2]"}
        jobs.write_text(json.dumps({"all_nodes_resume": "q-b-[1-2]", "jobs": [job]}))

        done = cluster.fleet("resume", "q-b-[1-2],other-1", status=2, SLURM_RESUME_FILE=str(jobs))

        assert "job=7" in done.stderr and "other-1" in done.stderr
        (sent,) = (params for action, params in cluster.ec2.calls if action in LAUNCHES)
        assert sent["MinCount"] == "2"
        cluster.reconcile()
        assert len(cluster.ec2.running()) == 2
        assert "not a host list" in cluster.fleet("resume", "q-b-[1", status=2).stderr


@scenario
def test_a_config_that_broke_takes_nodes_down_with_the_fault_but_does_not_stop_suspend():
    with Elastic(boots=False) as cluster:
        cluster.fleet("resume", "q-a-1")
        cluster.config.write_text(cluster.config.read_text().replace("run-instances", "run"))
        cluster.fleet("resume", "q-b-1", status=1)
        assert "resource  b :  Api  is  run" in cluster.node("q-b-1")[2]

        cluster.config.unlink()
        cluster.fleet("suspend", "q-a-1")
        assert cluster.ec2.launched() and not cluster.ec2.running()


@scenario
def test_reconcile_terminates_only_our_instances_that_back_no_node():
    with Elastic(boots=False) as cluster:
        ec2 = cluster.ec2
        others = {ec2.start_other({}), ec2.start_other({"batchyard:cluster": "lab2"})}
        stray = ec2.start_other({"batchyard:cluster": "lab"})
        cluster.submit("-w", "q-a-1")
        backing = cluster.await_instance("q-a-1")
        cluster.slurm.run("scontrol", "update", "nodename=q-b-3", "state=down", "reason=mine")
        assert re.search(rf"{stray} .* backs no node", cluster.fleet("status").stdout)

        cluster.reconcile()
        assert ec2.running() == others | {backing}
        assert cluster.node("q-b-3")[2] == "mine"

        (cluster.folder / "state.json").unlink()
        cluster.reconcile()
        assert ec2.running() == others | {backing}

        ec2.unlisted_for = 100
        cluster.reconcile()
        assert "down" not in cluster.node("q-a-1")[0]


@scenario
def test_reconcile_makes_up_for_a_failed_suspend_but_does_nothing_without_slurm():
    with Elastic(boots=False) as cluster:

        def refuse(action, _):
            if action == "TerminateInstances":
                raise Refusal("OperationNotPermitted")

        cluster.ec2.before = refuse
        cluster.fleet("resume", "q-b-1")
        assert "may still be running" in cluster.fleet("suspend", "q-b-1", status=1).stderr
        cluster.ec2.before = lambda *_: None

        cluster.await_node("q-b-1", "powered_down")
        cluster.slurm.stop_daemon("slurmctld", signal.SIGTERM)
        assert "scontrol" in cluster.fleet("reconcile", status=1).stderr
        assert cluster.ec2.running()

        cluster.slurm.start_daemon("slurmctld")
        cluster.reconcile()
        assert not cluster.ec2.running()


@scenario
def test_a_resource_whose_nodes_never_boot_is_stopped_until_it_is_released():
    with Elastic("--boot-time=10", "--boot-failures=2", boots=False) as cluster:
        job = cluster.submit("-w", "q-a-1")

        cluster.await_log("q/a stopped after 2 nodes in a row failed to boot")
        wait_for(lambda: not cluster.ec2.running(), "the instances to be terminated")
        cluster.reconcile()
        assert len(cluster.ec2.launched()) == 2
        assert "fleet release q/a" in cluster.node("q-a-3")[2]

        cluster.slurm.run("scancel", job)
        cluster.fleet("release", "q/a")
        assert not cluster.slurm.run("sinfo", "-h", "-t", "down", "-o", "%N")
