"""Batches on the fake AWS Batch, whose containers are real."""

import json
import re

import pytest

from batchyard import Batch, InvalidInput, Temp
from support import REPOSITORY, Project, wait_for
from testbeds.buckets import KEY, SECRET

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("aws")]


def documented_actions():
    [policy] = re.findall(
        r"(?s)```json\n(.*?)```", (REPOSITORY / "docs/targets/aws.md").read_text()
    )
    return {action for each in json.loads(policy)["Statement"] for action in each["Action"]}


def test_a_job_gets_all_that_it_asks_for_under_the_documented_policy(aws, project, tmp_path):
    aws.allowed = documented_actions()
    aws.batch.partition, aws.batch.region = "aws-us-gov", "us-gov-west-1"
    aws.batch.add_queue("fair")
    aws.batch.queues["fair"]["schedulingPolicyArn"] = aws.batch.arn("scheduling-policy/p")
    aws.batch.streams["/lab"] = {}
    aws.batch.secrets[aws.batch.arn("secret:lab/token", "secretsmanager")] = "correct-horse"
    aws.batch.file_systems["fs-01"] = project.write("../efs/hg38/genome", "ACGT\n").parent.parent
    aws.configure(queue="fair", share_identifier="lab", log_group="/lab", **{"tags.grant": 17})
    batch = Batch("provided")
    batch.shell(
        'echo "it is $TOKEN"; ! touch /ref/x; echo "${#TOKEN} $(id -u)" | cat - /ref/genome > "$out"',
        outputs={"out": "seen"},
        image="busybox:user",
        secrets={"TOKEN": "aws:lab/token"},
        mounts=["nfs://fs-01/hg38:/ref:ro"],
    )
    batch.run()
    assert project.read("seen") == "13 4242\nACGT\n"
    assert "it is ***" in str(aws.batch.streams["/lab"])
    assert "correct-horse" not in str([aws.batch.streams, aws.calls])
    [task] = aws.sent("RegisterJobDefinition")[0]["ecsProperties"]["taskProperties"]
    assert task["taskRoleArn"] == "arn:aws-us-gov:iam::111122223333:role/job"
    assert aws.sent("SubmitJob")[0]["tags"] == {"grant": "17"}


def test_a_batch_mixes_ec2_fargate_and_this_machine(aws, project):
    batch = Batch("mixed")
    here = batch.shell('echo local > "$out"', outputs={"out": Temp("a")}, on="local")
    there = batch.shell(
        'echo "fargate $WRAPPED" | cat "$a" - > "$out"',
        inputs={"a": here["out"]},
        outputs={"out": Temp("b")},
        image="busybox:wrapped",
        settings={"queue": "fargate", "fargate": True},
    )
    read = batch.python(
        lambda b: b.read_text(),
        inputs={"b": there["out"]},
        settings={"image": "", "job_role": "", "execution_role": ""},
    )
    batch.run()
    assert read.result() == "local\nfargate yes\n"
    assert [each["jobQueue"] for each in aws.sent("SubmitJob")] == ["fargate", "main"]
    assert "containerProperties" in aws.sent("RegisterJobDefinition")[1]


def test_a_definition_serves_later_runs_until_it_is_deregistered(aws):
    def run(name, **options):
        batch = Batch(name)
        batch.shell(f"echo {name}", **options)
        batch.run(check=False)

    def deregister(job):
        aws.batch.definitions[0]["status"] = "INACTIVE"
        return (
            "Host EC2 (instance i-01) terminated." if len(aws.batch.jobs) == 3 else "Access denied"
        )

    aws.batch.fate = lambda job: "Access denied"
    run("first")
    run("second", time="1h", env={"A": "b"})
    assert aws.count("RegisterJobDefinition") == 1
    aws.batch.fate = deregister
    run("third")
    assert [job.definition["revision"] for job in aws.batch.jobs.values()] == [1, 1, 1, 2]


def test_logs_follow_cloudwatch_while_the_job_runs(aws, project):
    script = f"seq 7; echo aside >&2; {Project.WAIT}; echo last"
    project.write("x.yaml", f"jobs: {{talk: {{run: {json.dumps(script)}}}}}")
    driver = project.start("run", "x.yaml")
    wait_for(lambda: aws.batch.with_status("RUNNING"))
    follower = project.start("logs", "-f", "talk")
    lines = [follower.stdout.readline().strip() for _ in range(8)]
    assert sorted(lines) == [*"1234567", "aside"]
    assert aws.count("GetLogEvents") >= 5
    project.open_gate()
    project.finish(driver)
    assert project.finish(follower).stdout == "last\n"


def checks(project, status):
    found = json.loads(project.cli("doctor", "--json", status=status).stdout)["checks"]
    return [check["message"] for check in found if check["ok"] == (status == 0)]


def test_doctor_examines_the_target_and_leaves_nothing(aws, project):
    project.write("keys", f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    aws.configure(profile="lab", credentials_file="keys")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "not the one to use")
        said = "\n".join(checks(project, status=0))
    for words in ("user/ada", 'queue "main" takes', "can be listed", "trusts ECS", "probe job ran"):
        assert words in said
    assert not aws.bucket.keys()
    probes = {
        ("ecsPropertiesOverride" in s, s["arrayProperties"]["size"]) for s in aws.sent("SubmitJob")
    }
    assert probes == {(True, 2), (False, 2)}


def test_doctor_names_each_fault(aws, project):
    aws.roles["job"] = "ec2.amazonaws.com"
    aws.configure(queue="mian", spot_queue="fargate", workdir="s3://absent/w", execution_role="x")
    faults = checks(project, status=1)
    expected = ['mean "main"', "fargate = true", "no bucket", "must trust", '"x" does not exist']
    assert [words in fault for words, fault in zip(expected, faults, strict=True)] == [True] * 5
    assert not aws.batch.jobs


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"region": None}, "no AWS region is set"),
        ({"profile": "absent"}, r"profile \(absent\) could not be found"),
        ({"credentials_file": "absent"}, 'absent" does not exist'),
        ({"queue": "mian"}, 'no queue "mian" in us-east-1; did you mean "main"'),
        ({"queue": "fargate"}, "set fargate = true"),
    ],
)
def test_a_target_that_cannot_work_stops_the_run_before_any_job(aws, monkeypatch, settings, cause):
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)
    aws.configure(**settings)
    batch = Batch("stopped")
    batch.shell("true")
    with pytest.raises(InvalidInput, match=cause):
        batch.run()
    assert not aws.count("SubmitJob")
