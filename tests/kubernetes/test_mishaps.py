"""What goes wrong on a real Kubernetes node is told apart, and repeats nothing."""

import json
import random
import time

import pytest

from batchyard import Batch
from batchyard.backends.abilities import DEFAULT_IMAGE
from support import Project, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]

NOTED = 'echo "$index" >> "$LEDGER"'
INDEX = "batch.kubernetes.io/job-completion-index"


def gated(project, count, *flags):
    return project.start("map", f"{NOTED}; {Project.WAIT}", "--count", str(count), "--json", *flags)


def attempts(project, driver):
    return [job["attempts"] for job in json.loads(project.finish(driver).stdout)["jobs"]]


def told(driver, words):
    assert any(words in line for line in driver.stderr), f"it never said: {words}"


def test_a_job_killed_for_memory_succeeds_on_its_larger_retry(kube):
    batch = Batch("memory", memory="40MiB")
    retried = batch.shell("dd if=/dev/zero of=/dev/null bs=60M count=1", retries=1)
    function = batch.python(lambda: len(b"x" * 2**30), image=DEFAULT_IMAGE)
    # As with cgroup v2, where the kernel ends the whole container.
    whole = batch.shell(
        'echo on >> "$LEDGER"; echo 1000 > /proc/1/oom_score_adj; '
        "exec dd if=/dev/zero of=/dev/shm/full bs=64k count=900"
    )
    batch.run(check=False)
    assert (retried.state, retried.attempts) == ("succeeded", 2)
    assert (function.reason, whole.reason) == ("memory", "memory")
    assert kube.project.ledger() == ["on"]


def test_a_pod_that_cannot_start_says_why_and_harms_no_other(kube):
    hasty = {"start_wait": "1s"}
    cases = {
        "absent:1: not found": {"image": "absent:1"},
        "MountVolume.SetUp failed": {"secrets": {"A": "k8s:none/a"}, "settings": hasty},
        'claim "none" not found': {"mounts": ["pvc://none:/data"], "settings": hasty},
        "Insufficient cpu": {"cpu": 9999, "settings": hasty},
        'serviceaccount "none" not found': {"settings": {"service_account": "none"}},
        "the job's identity cannot read s3://": {"settings": {"bucket_secret": "wrong"}},
        '"python3": executable file not found': {"settings": {"self_staging": True}},
    }
    keys = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
    kube.create("Secret", "wrong", stringData=keys | {"AWS_ENDPOINT_URL": kube.bucket.relay.url})
    batch = Batch("unfit")
    jobs = {words: batch.shell("true", **options) for words, options in cases.items()}
    fine = batch.shell("true")
    run = batch.run(check=False)
    for words, job in jobs.items():
        assert words in run._reports[job._index].failure.message
        assert (job.reason, job.attempts) == ("setup", 1)
    assert fine.state == "succeeded"
    wait_for(lambda: not kube.items("jobs") and not kube.items("pods"))


def test_an_evicted_pod_repeats_only_its_own_job_and_a_second_start_does_nothing(kube, project):
    driver = gated(project, 2)
    project.wait_for_ledger(2)
    first, second = sorted(kube.items("pods"), key=lambda pod: pod["metadata"]["labels"][INDEX])
    index = {INDEX: second["metadata"]["labels"][INDEX]}
    twin = {"name": "twin", "labels": index, "annotations": index}
    kube.call("POST", "pods", {"metadata": twin, "spec": second["spec"]})
    name = first["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    kube.call("POST", f"pods/{name}/eviction", eviction)
    project.wait_for_ledger(3)
    wait_for(lambda: kube.call("GET", "pods/twin")["status"]["phase"] == "Failed")
    [stager] = kube.call("GET", "pods/twin")["status"]["containerStatuses"]
    assert stager["state"]["terminated"]["exitCode"] == 81
    project.open_gate()
    assert sorted(attempts(project, driver)) == [1, 2]
    assert sorted(project.counts().values()) == [1, 2]


def test_a_quota_an_outage_and_an_expired_token_cost_no_job(kube, project):
    token = project.write("token", kube.token())
    answer = """printf '{"status": {"token": "%s"}}' "$(cat token)" """
    plugin = {"command": "sh", "args": ["-c", f'[ "$KUBERNETES_EXEC_INFO" ] && {answer}']}
    kube.log_in({"exec": plugin | {"apiVersion": "client.authentication.k8s.io/v1"}})
    kube.create("ResourceQuota", "few", spec={"hard": {"pods": "1"}})
    wait_for(lambda: kube.call("GET", "resourcequotas/few")["status"].get("used"))
    driver = gated(project, 2)
    told(driver, "exceeded quota: few")
    kube.bridge.is_down = True
    told(driver, "Kubernetes cannot be reached")
    kube.call("DELETE", "serviceaccounts/driver")
    kube.create("ServiceAccount", "driver")
    expired = {"Authorization": f"Bearer {token.read_text()}"}
    wait_for(lambda: kube.node.admin.get("/api", headers=expired).is_error or time.sleep(0.5))
    token.write_text(kube.token())
    kube.bridge.is_down = False
    project.open_gate()
    assert attempts(project, driver) == [1, 1]
    wait_for(lambda: not kube.items("jobs"))


def test_a_driver_that_is_killed_again_and_again_runs_each_job_once(kube, project):
    script = f'{NOTED}; echo "$index" > "$out"'
    command = ["map", script, "--count", "6", "--output", "out=out/{index}", "--parallel", "3"]
    moments = [
        lambda: kube.bucket.keys("work/"),
        lambda: kube.items("jobs"),
        lambda: project.ledger(),
        lambda: list(project.folder.glob("out/*")),
        lambda: len(project.ledger()) > 3,
    ]
    delays = random.Random(0)
    for has_come in moments:
        driver = project.start(*command)
        wait_for(lambda: has_come() or time.sleep(0.05))  # noqa: B023
        time.sleep(delays.uniform(0, 1))
        driver.kill()
        driver.wait()
    project.cli(*command)
    assert project.counts() == dict.fromkeys("012345", 1)
    assert [project.read(f"out/{n}") for n in range(6)] == [f"{n}\n" for n in range(6)]
    wait_for(lambda: not kube.items("jobs") and not kube.items("pods"))


def test_workers_share_a_queue_in_the_workdir_and_outlive_a_deleted_pod(kube, project):
    kube.configure(image=DEFAULT_IMAGE)
    driver = gated(project, 20, "--workers", "2")
    project.wait_for_ledger(2)
    victim, _ = kube.items("pods")
    kube.call("DELETE", f"pods/{victim['metadata']['name']}")
    project.wait_for_ledger(3)
    project.open_gate()
    assert sorted(attempts(project, driver)) == [1] * 19 + [2]
    assert len(project.counts()) == 20
    wait_for(lambda: not kube.items("jobs") and not kube.items("pods"))
