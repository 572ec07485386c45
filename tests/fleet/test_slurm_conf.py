"""What `fleet slurm-conf` writes, and what it refuses."""

import json
import os
import signal
import subprocess

import pytest

from batchyard.core.errors import InvalidInput
from fleet.elastic import create_fleet, run_instances
from testbeds.slurm import Slurm, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def write(ec2, command, tmp_path):
    def write(config, *flags):
        (tmp_path / "c.json").write_text(json.dumps(config))
        where = ["--config", tmp_path / "c.json", "--dir", tmp_path / "fleet"]
        return command("slurm-conf", "--cluster=lab", *where, *flags)

    return write


def test_slurm_takes_nodes_as_large_as_their_smallest_instance_type(write, tmp_path):
    cpu = {"mixed": create_fleet(["s-1"], ["c5.2xlarge", "r5.xlarge"]), "small": run_instances()}
    config = {"cpu": cpu, "gpu": {"t4": run_instances("g4dn.12xlarge")}}

    include = write(config, "--nodes=4", "--nodes=gpu/t4=2")

    lines = (tmp_path / "fleet/nodes.conf").read_text().splitlines()
    assert [line for line in lines if line.startswith(("Node", "Partition"))] == [
        "NodeName=cpu-mixed-[1-4] State=CLOUD CPUs=4 ThreadsPerCore=2 RealMemory=14745 "
        "Weight=1 Features=mixed",
        "NodeName=cpu-small-[1-4] State=CLOUD CPUs=2 ThreadsPerCore=2 RealMemory=3686 "
        "Weight=2 Features=small",
        "PartitionName=cpu Nodes=cpu-mixed-[1-4],cpu-small-[1-4] SuspendTime=300",
        "NodeName=gpu-t4-[1-2] State=CLOUD CPUs=48 ThreadsPerCore=2 RealMemory=176947 "
        "Weight=1 Features=t4 Gres=gpu:4",
        "PartitionName=gpu Nodes=gpu-t4-[1-2] SuspendTime=300",
    ]
    assert (
        "gpu-t4-[1-2] Name=gpu File=/dev/nvidia[0-3]" in (tmp_path / "fleet/gres.conf").read_text()
    )
    with Slurm(nodes=0, lines=[include]) as slurm:
        assert slurm.run("sinfo", "-hp", "gpu", "-o", "%D %c %G %T") == "2 48 gpu:4 idle~"


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({}, [], "has no resources"),
        ({"q": {"a": {}, "b": {}}}, [], "2 faults"),
        ({"q": {"r": run_instances("c5.huge")}}, [], 'resource "r": "Instances" has c5.huge'),
        ({"a-b": {"c": run_instances()}, "a": {"b-c": run_instances()}}, [], "rename one"),
        ({"default": {"r": run_instances()}}, [], "rename the queue"),
        ({"q": {"big": run_instances()}}, ["--nodes=q/bug=1"], 'did you mean "q/big"'),
        ({"q": {"r": run_instances()}}, ["--nodes=0"], "is not between 1 and"),
        ({"q": {"r": run_instances()}}, ["--nodes=many"], "give a number"),
        ({"q": {"r": run_instances()}}, ["--dir=a b"], "cannot name this folder"),
    ],
)
def test_nothing_is_written_for_wrong_input(write, tmp_path, config, flags, message):
    with pytest.raises(InvalidInput) as refusal:
        write(config, *flags)
    assert message in str(refusal.value)
    assert not (tmp_path / "fleet").exists()


def test_the_administrators_own_files_are_left_alone(write, tmp_path):
    config = {"q": {"r": run_instances()}}
    write(config)
    assert "testing" not in (tmp_path / "fleet/environment").read_text()

    (tmp_path / "fleet/environment").write_text("AWS_PROFILE=mine")
    write(config)
    assert (tmp_path / "fleet/environment").read_text() == "AWS_PROFILE=mine"

    (tmp_path / "fleet/resume").write_text("mine")
    with pytest.raises(InvalidInput, match="resume: is not ours to overwrite"):
        write(config)


def test_a_folder_from_a_newer_version_or_none_is_refused(write, command, tmp_path):
    with pytest.raises(InvalidInput, match="give the --dir"):
        command("status", "--dir", tmp_path)
    (tmp_path / "cluster.json").write_text('{"version": 2}')
    with pytest.raises(InvalidInput, match="newer batchyard"):
        command("status", "--dir", tmp_path)


def test_a_program_works_and_can_be_stopped_with_no_environment_streams_or_signals(
    write, ec2, tmp_path
):
    write({"q": {"r": run_instances()}})
    with open(tmp_path / "fleet/environment", "a") as file:
        file.write("AWS_ACCESS_KEY_ID=testing\nAWS_SECRET_ACCESS_KEY=testing\n")

    def as_slurm_would():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.closerange(0, 3)

    def stop(*_):
        program.terminate()
        wait_for(lambda: program.returncode is not None, "the program to end")

    ec2.before = stop
    program = subprocess.Popen([tmp_path / "fleet/reconcile"], env={}, preexec_fn=as_slurm_would)

    assert program.wait(60) in (-signal.SIGTERM, 130)
    assert ec2.count("DescribeInstances") == 1


def test_a_resource_without_instance_types_is_named_and_nothing_is_written(write, tmp_path):
    with pytest.raises(InvalidInput, match='resource "r": "Instances" is missing, and Slurm must'):
        write({"q": {"r": {"Api": "run-instances"}}}, "--nodes=1")
    assert not (tmp_path / "fleet/nodes.conf").exists()
