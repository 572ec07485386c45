"""`plan`, `up` and `down`, against moto."""

import json
import re
import tomllib

import pytest

from batchyard.backends import backend_class
from support import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Tried to parse AWS")]

BUCKET = "batchyard-123456789012-eu-west-1"


def target(project, name="aws"):
    return tomllib.loads(project.read("batchyard.toml"))["targets"][name]


def make_network(cloud):
    """A VPC with a subnet behind a NAT gateway, a public one, and one with no way out."""
    ec2 = cloud.client("ec2")
    vpc = ec2.create_vpc(CidrBlock="10.1.0.0/16")["Vpc"]["VpcId"]
    private, public, closed = (
        ec2.create_subnet(VpcId=vpc, CidrBlock=f"10.1.{n}.0/24")["Subnet"]["SubnetId"]
        for n in range(3)
    )
    ec2.modify_subnet_attribute(SubnetId=public, MapPublicIpOnLaunch={"Value": True})
    gateway = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
    nat = ec2.create_nat_gateway(SubnetId=public)["NatGateway"]["NatGatewayId"]
    ways = {private: {"NatGatewayId": nat}, public: {"GatewayId": gateway}}
    for subnet, way in (ways | {closed: ways[public]}).items():
        table = ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
        ec2.create_route(RouteTableId=table, DestinationCidrBlock="0.0.0.0/0", **way)
        ec2.associate_route_table(RouteTableId=table, SubnetId=subnet)
    return vpc, private, public, closed


@pytest.fixture
def running_job(monkeypatch):
    """moto would need Docker to run one."""
    from moto.batch.responses import BatchResponse

    def jobs(response):
        is_asked = response._get_param("jobStatus") == "RUNNABLE"
        return json.dumps({"jobSummaryList": [{"jobId": "1", "jobName": "a"}] * is_asked})

    monkeypatch.setattr(BatchResponse, "list_jobs", jobs)


def test_up_makes_all_that_its_target_names_and_down_removes_it(infra, cloud, project):
    region = cloud.region = "us-west-2"
    infra("up", "--region", region, "--prefix", "lab", "--max-vcpus", "32")

    written = target(project)
    assert backend_class(written.pop("backend")).parse_settings(written).region == region
    machines = cloud.machines()[written["queue"]]
    assert (machines["minvCpus"], machines["maxvCpus"], len(machines["subnets"])) == (0, 32, 3)
    assert [written["workdir"]] == [f"s3://{name}/work" for name in cloud.buckets()]
    iam = cloud.client("iam")
    for role in ("job_role", "execution_role"):
        assert iam.get_role(RoleName=written[role])["Role"]["RoleName"] == written[role]
    [group] = cloud.client("logs").describe_log_groups()["logGroups"]
    assert group["logGroupName"] == written["log_group"]

    infra("down", answer="y\n")  # The target says which region and prefix.
    assert not (cloud.stacks() or cloud.buckets() or cloud.machines() or iam.list_roles()["Roles"])
    assert "There is no stack" in infra("down").stderr


def test_up_again_changes_only_what_its_flags_say(infra, cloud, project):
    project.write("batchyard.toml", '# Mine.\n[targets.aws]\nqueue_wait = "2h"  # WouldBlock.\n')
    infra("up", "--max-vcpus", "32", "--secret", "token")
    before = project.read("batchyard.toml")
    assert before.startswith('# Mine.\n[targets.aws]\nqueue_wait = "2h"  # WouldBlock.\n')
    assert "up to date" in infra("up").stderr
    assert (cloud.operations, project.read("batchyard.toml")) == (["CREATE"], before)

    lines = infra("plan", "--capacity", "both", "--secret", "").stdout.splitlines()
    assert [line.split()[:2] for line in lines[lines.index("") + 1 :]] == [
        ["add", "SpotMachines"],
        ["add", "SpotQueue"],
        ["change", "ExecutionRole"],
        ["change", "DriverPolicy"],
        ["set", "targets.aws.spot_queue"],
    ]
    assert (cloud.operations, project.read("batchyard.toml")) == (["CREATE"], before)

    workdir = target(project)["workdir"]
    project.edit("batchyard.toml", workdir, f"{workdir}/ada")
    assert "your workdir stays" in infra("up", "--capacity", "both").stderr
    written, machines = target(project), cloud.machines()
    assert written["workdir"] == f"{workdir}/ada"
    assert machines[written["queue"]]["type"] == "EC2"
    assert machines[written["spot_queue"]]["type"] == "SPOT"
    assert machines[written["spot_queue"]]["maxvCpus"] == 32

    infra("up", "--capacity", "on-demand")
    assert "spot_queue" not in target(project)
    assert list(cloud.machines()) == ["batchyard"]


def test_down_asks_first_and_says_that_jobs_would_end(infra, cloud, running_job):
    infra("up")
    assert "ends the unfinished jobs in batchyard" in infra("down", answer="n\n", status=1).stderr
    assert "--yes" in infra("down", status=2).stderr
    assert cloud.stacks() == {"batchyard": "CREATE_COMPLETE"}


def test_up_asks_only_before_a_change_that_may_end_jobs(infra, cloud, running_job):
    infra("up")
    infra("up", "--max-vcpus", "512")
    assert "may end the unfinished jobs" in infra("up", "--instance-type", "c5", status=2).stderr
    assert cloud.operations == ["CREATE", "UPDATE"]
    infra("up", "--instance-type", "c5", "--yes")
    assert cloud.machines()["batchyard"]["instanceTypes"] == ["c5"]


def test_a_bucket_that_holds_data_outlives_down_and_serves_the_next_up(infra, cloud, project):
    infra("up")
    s3, before = cloud.client("s3"), project.read("batchyard.toml")
    s3.put_object(Bucket=BUCKET, Key="results/a", Body=b"dear")
    assert f"s3://{BUCKET} holds data, and is kept" in infra("down", "--yes").stderr
    assert not cloud.stacks()

    assert "kept from an earlier stack" in infra("up").stderr
    assert project.read("batchyard.toml") == before
    infra("down", "--yes")
    assert s3.get_object(Bucket=BUCKET, Key="results/a")["Body"].read() == b"dear"

    s3.delete_object(Bucket=BUCKET, Key="results/a")
    infra("down", "--yes")
    assert not cloud.buckets()


def test_up_makes_the_bucket_again_if_a_kept_one_has_been_removed(infra, cloud):
    infra("up")
    s3 = cloud.client("s3")
    s3.put_object(Bucket=BUCKET, Key="a", Body=b"")
    infra("down", "--yes")
    infra("up")
    s3.delete_object(Bucket=BUCKET, Key="a")
    s3.delete_bucket(Bucket=BUCKET)
    infra("up")
    assert cloud.buckets() == [BUCKET]


def test_what_batchyard_did_not_make_is_left_alone(infra, cloud, project):
    theirs = {"Resources": {"Topic": {"Type": "AWS::SNS::Topic"}}}
    cloud.polls = 0
    cloud.client("cloudformation").create_stack(StackName="theirs", TemplateBody=json.dumps(theirs))
    for command in ("up", "down"):
        told = infra(command, "--prefix", "theirs", "--yes", status=2).stderr
        assert "was not made by batchyard" in told

    place = {"LocationConstraint": cloud.region}
    cloud.client("s3").create_bucket(Bucket=BUCKET, CreateBucketConfiguration=place)
    assert "batchyard did not make it" in infra("up", status=2).stderr
    infra("down", "--yes")

    project.write("batchyard.toml", '[targets.aws]\nbackend = "aws-batch"\nqueue = "main"\n')
    told = infra("up", "--prefix", "lab", status=2).stderr
    assert 'batchyard.toml, line 3: target "aws" has the queue "main"' in told
    project.write(
        "batchyard.toml", '[targets.aws]\nworkdir = "s3://lab-111122223333-eu-west-1/work"'
    )
    assert "is in account 111122223333" in infra("up", "--prefix", "lab", status=2).stderr
    assert (cloud.operations, cloud.buckets()) == (["CREATE"], [BUCKET])


def test_a_given_network_is_checked_and_used(infra, cloud):
    vpc, private, public, closed = make_network(cloud)
    elsewhere = cloud.client("ec2").describe_subnets()["Subnets"][0]["SubnetId"]
    assert "has no" in infra("up", "--subnet", "subnet-00000000", status=2).stderr
    assert "has no subnet" in infra("up", "--vpc", "vpc-00000000", status=2).stderr
    assert "in one VPC" in infra("up", "--subnet", f"{private},{elsewhere}", status=2).stderr
    told = infra("plan", "--subnet", public, "--subnet", closed).stderr
    assert f"no way out of {closed} (" in told

    assert f"Machines in {private} reach S3 through a NAT" in infra("plan", "--vpc", vpc).stderr
    ec2, link = cloud.client("ec2"), {"Name": "association.subnet-id", "Values": [private]}
    [table] = ec2.describe_route_tables(Filters=[link])["RouteTables"]
    service = "com.amazonaws.eu-west-1.s3"
    ec2.create_vpc_endpoint(VpcId=vpc, ServiceName=service, RouteTableIds=[table["RouteTableId"]])
    assert "NAT" not in infra("up", "--vpc", vpc).stderr
    assert cloud.machines()["batchyard"]["subnets"] == [private]
    assert "cannot move to another VPC" in infra("up", "--subnet", elsewhere, status=2).stderr


def test_a_failed_stack_is_explained_by_its_first_cause_and_the_next_up_starts_afresh(
    infra, cloud, project
):
    full = (
        'Resource handler returned message: "The maximum number of VPCs has been reached. (Service: '
        'Ec2, Status Code: 400, Request ID: 1f)" (RequestToken: 9c, HandlerErrorCode: Limit)'
    )
    cloud.fail(
        "ROLLBACK_COMPLETE",
        ("Vpc", "AWS::EC2::VPC", "CREATE_FAILED", full),
        ("JobRole", "AWS::IAM::Role", "CREATE_FAILED", "Resource creation cancelled"),
        ("Logs", "AWS::Logs::LogGroup", "DELETE_COMPLETE", None),
    )
    told = infra("up", "--max-vcpus", "8", status=1).stderr
    assert told.partition("batchyard: ")[2].splitlines() == [
        'the stack "batchyard" could not be made (ROLLBACK_COMPLETE):',
        "  Vpc (AWS::EC2::VPC): The maximum number of VPCs has been reached.",
        "    give an existing VPC with --vpc",
        "What was made is removed again. Mend that, and run `up` again.",
    ]
    assert not (project / "batchyard.toml").exists()
    infra("up")
    assert cloud.operations == ["CREATE", "DELETE", "CREATE"]
    assert cloud.machines()["batchyard"]["maxvCpus"] == 256


def test_a_failed_change_or_removal_is_explained_by_its_own_events(infra, cloud, project):
    infra("up")
    kind = "AWS::Batch::ComputeEnvironment"
    cloud.fail("UPDATE_ROLLBACK_COMPLETE", ("M", kind, "UPDATE_FAILED", "Instance type \x9b2J z9"))
    told = infra("up", "--instance-type", "z9", "--disk", "1TiB", status=1).stderr
    assert "check --instance-type" in told
    assert "\x9b" not in told
    assert target(project)["instance_disk"] == "200GiB"

    held = "resource sg-1 has a dependent object"
    cloud.fail("DELETE_FAILED", ("Firewall", "AWS::EC2::SecurityGroup", "DELETE_FAILED", held))
    told = infra("down", "--yes", status=1).stderr
    assert held in told
    assert "z9" not in told
    assert cloud.buckets() == [BUCKET]
    assert "run `down` first" in infra("up", status=2).stderr
    infra("down", "--yes")
    assert not cloud.stacks()


def test_up_finishes_what_an_interrupted_up_began(infra, cloud, project):
    def interrupt():
        cloud.on_poll = lambda: None
        raise KeyboardInterrupt

    cloud.on_poll = interrupt
    assert "goes on by itself" in infra("up", status=130).stderr
    assert "Waiting for the stack" in infra("up").stderr
    assert (cloud.operations, target(project)["queue"]) == (["CREATE"], "batchyard")


def test_up_says_what_is_missing_to_reach_aws(infra, monkeypatch):
    assert "give --region" in infra("up", status=2).stderr
    assert "nobody" in infra("up", "--region", "eu-west-1", "--profile", "nobody", status=2).stderr
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "no AWS credentials" in infra("up", "--region", "eu-west-1", status=2).stderr


def test_the_commands_in_the_docs_work(infra, cloud):
    page = (REPOSITORY / "docs/targets/aws-setup.md").read_text()
    for line in re.findall(r"(?m)^batchyard infra aws ([^#\n]+)", page):
        infra(*line.split())
    assert cloud.operations == ["CREATE", "UPDATE", "DELETE"]


def test_a_stack_has_the_chosen_names_and_disks_for_the_regions_types(infra, cloud, project):
    infra("up", "--bucket", "lab-data", "--queue", "Main", "--capacity", "both")
    assert (cloud.buckets(), set(cloud.machines())) == (["lab-data"], {"Main", "Main-spot"})
    assert (target(project)["workdir"], target(project)["queue"]) == ("s3://lab-data/work", "Main")
    parts = json.loads(infra("plan", "--json").stdout)["Resources"]
    machines = parts["OnDemandMachines"]["Properties"]["ComputeResources"]
    assert machines["InstanceTypes"] == ["m6i", "c6i", "r6i", "c7i"]
    overrides = machines["LaunchTemplate"]["Overrides"]
    aimed = [name for each in overrides for name in each["TargetInstanceTypes"]]
    assert "c6i.32xlarge" in aimed and not {"c6i.large", "c6i.metal"} & set(aimed)
    assert "cannot be renamed" in infra("up", "--bucket", "other", status=2).stderr
    infra("down", "--yes")
    assert cloud.buckets() == []
