"""What a job gets on a real Kubernetes node, and what the driver asks of its API server."""

import base64
import json
from urllib.parse import parse_qs

import pytest

from batchyard import Batch
from batchyard.backends.abilities import DEFAULT_IMAGE
from support import wait_for
from testbeds.buckets import KEY, SECRET, Answer, Relay

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]


def test_a_job_gets_its_claim_secrets_and_environment_and_may_be_root(kube, project, channels):
    channels.add("tool", "1")
    project.write("disk/genomes/hg38", "ACGT\n")
    size = {"accessModes": ["ReadWriteMany"], "storageClassName": kube.name}
    volume = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(project / "disk")}}
    kube.create("PersistentVolume", kube.name, spec=size | volume)
    request = {"resources": {"requests": {"storage": "1Gi"}}}
    kube.create("PersistentVolumeClaim", "data", spec=size | request)
    values = {"token": b"hunter2 $(A)", "key": b"\0\xff"}
    kube.create("Secret", "mine", data={k: base64.b64encode(v).decode() for k, v in values.items()})
    secrets = {"TOKEN": "k8s:mine/token", "/etc/a.key": "k8s:mine/key", "b.key": "k8s:mine/key"}
    batch = Batch("given", mounts=["REF=pvc://data/genomes:/ref:ro"], secrets=secrets, conda="tool")
    script = """
        echo "$TOKEN"; if touch /ref/new; then exit 1; fi
        { id -u; tool; echo "$TOKEN"; cat "$REF/hg38" /etc/a.key b.key; } > "$out"
    """
    batch.shell(script, name="beside", outputs={"out": "beside"})
    root = {"pod": {"hostNetwork": True, "securityContext": {"runAsUser": 0}}}
    batch.shell(script, outputs={"out": "alone"}, image=DEFAULT_IMAGE, settings=root)
    batch.run()
    for name, user in {"beside": b"1000", "alone": b"0"}.items():
        assert (project / name).read_bytes() == user + b"\ntool 1\nhunter2 $(A)\nACGT\n\0\xff\0\xff"
    assert "hunter2" not in project.cli("logs", "beside").stdout


def test_a_pod_reaches_its_bucket_by_web_identity(kube, project):
    import boto3

    sts = boto3.Session(KEY, SECRET, region_name="us-east-1").client(
        "sts", endpoint_url=kube.bucket.relay.url
    )
    role = "arn:aws:iam::111122223333:role/jobs"
    keys = sts.assume_role(RoleArn=role, RoleSessionName="test")["Credentials"]
    keys["Expiration"] = keys["Expiration"].isoformat()
    project.write("../gates/token", "signed by the cluster")

    def exchange(request):
        form = parse_qs(request.body.decode())
        if (form["WebIdentityToken"], form["RoleArn"]) != (["signed by the cluster"], [role]):
            return Answer(403)
        text = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        for tag in ("Credentials", *(form["Action"][0] + end for end in ("Result", "Response"))):
            text = f"<{tag}>{text}</{tag}>"
        return Answer(200, {}, text.encode())

    with Relay(exchange) as service:
        kube.node.expose(service.server_port)
        kube.env |= {
            "AWS_ROLE_ARN": role,
            "AWS_WEB_IDENTITY_TOKEN_FILE": str(project.gates / "token"),
            "AWS_ENDPOINT_URL_STS": service.url,
            "AWS_ENDPOINT_URL_S3": kube.bucket.relay.url,
        }
        kube.configure(bucket_secret="", image=DEFAULT_IMAGE)
        project.cli("map", 'echo made > "$out"', "--count", "1", "--output", "out=out")
    assert project.read("out") == "made\n"


def test_workers_run_with_a_workdir_in_google_storage(kube, gcs, project):
    kube.node.expose(gcs.relay.server_port)
    kube.env["STORAGE_EMULATOR_HOST"] = gcs.relay.url
    kube.configure(workdir=gcs / "work", bucket_secret="", image=DEFAULT_IMAGE, workers=1)
    project.cli("map", 'echo $index > "$out"', "--count", "2", "--output", "out={index}")
    assert (project.read("0"), project.read("1")) == ("0\n", "1\n")


def test_pods_pass_the_restricted_profile_and_hold_no_credentials(kube, project):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    kube.call("PATCH", f"namespaces/{kube.name}", {"metadata": {"labels": labels}})
    kube.configure(pod={}, scratch_mount="/io")
    options = "mounts: ['pvc://a:/a'], secrets: {A: 'k8s:a/a'}, disk: 1GiB, gpus: 1"
    project.write("b.yaml", f"jobs: {{a: {{run: 'true', {options}}}}}")
    shown = project.cli("run", "b.yaml", "--dry-run", "--show-requests", "--json").stdout
    assert SECRET not in shown
    [request] = json.loads(shown)["requests"]
    pod = {"metadata": {"name": "tried"}, "spec": request["body"]["spec"]["template"]["spec"]}
    kube.call("POST", "pods", pod, dryRun="All", fieldValidation="Strict")
    pod["spec"]["hostNetwork"] = True
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        kube.call("POST", "pods", pod, dryRun="All")


def test_a_thousand_jobs_take_few_calls_and_wait_for_kueue_until_they_are_cancelled(kube, project):
    """No Kueue runs here, so the Jobs stay suspended and have no pods."""
    kube.configure(queue="team", gather="5s")
    driver, log = project.start("map", "true", "--count", "1000", "--verbose"), ""
    while 'Kueue has not admitted it to "team"' not in log:
        log += (line := driver.stderr.readline())
        assert line, log
    calls = ("Kubernetes: poll", "GET jobs", "GET pods")
    assert {log.count(call) for call in calls} <= {log.count(calls[0]), log.count(calls[0]) + 1}
    while sum(job["spec"]["completions"] for job in kube.items("jobs")) < 1000:
        assert driver.stderr.readline()
    assert len(kube.items("jobs")) <= 3
    driver.kill()
    driver.wait()
    project.cli("cancel")
    assert not kube.items("jobs")


def test_doctor_names_a_missing_permission_and_then_runs_its_probe(kube, project):
    rules = kube.call("GET", "roles/batchyard")["rules"]
    kube.call("PATCH", "roles/batchyard", {"rules": rules[:-1]})
    assert f'you may not list events in "{kube.name}"' in project.cli("doctor", status=1).stdout
    kube.call("PATCH", "roles/batchyard", {"rules": rules})
    assert "a probe job ran" in project.cli("doctor").stdout
    wait_for(lambda: not kube.items("jobs") and not kube.items("pods"))
