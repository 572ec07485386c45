"""`batchyard run CONFIG`: each task is a job, on any target."""

import json

import pytest

from testbeds.containers import Containers

pytestmark = pytest.mark.slow

GREETINGS = ["task 0 of 3", "task 1 of 3", "task 2 of 3"]


def script(text):
    return json.dumps(text)


def test_a_config_runs_here_cut_to_the_machine_and_is_then_reused(project, config):
    config("greeting")
    result = project.cli("run", "c.yaml", "--set", "memory=1GiB", "-j", "2")
    assert sorted(project.ledger()) == GREETINGS
    assert 'line 11: memory_mib is cut from 102400 to 512, as target "local" has 1GiB' in (
        result.stderr
    )
    assert project.states("run", "c.yaml") == {f"task/{n}": "reused" for n in range(3)}


def test_cores_and_gpus_are_cut_too(project, config):
    text = script('echo "$BATCHYARD_CPUS:$CUDA_VISIBLE_DEVICES" >> "$LEDGER"')
    config(script_text=text, cpu_milli=4000, accelerator="{type: t, count: 2}")
    result = project.cli("run", "c.yaml", "--set", "cpu=2", env={"CUDA_VISIBLE_DEVICES": "5"})
    assert project.ledger() == ["2:5"]
    assert "cpu_milli is cut from 4000 to 2000" in result.stderr
    assert "GPUs are cut from 2 to the 1" in result.stderr


def test_a_failing_task_has_three_tries_and_alone_runs_again_under_the_same_id(project, config):
    text = 'echo "$BATCH_TASK_INDEX $JOB_ID $BATCH_JOB_ID" >> "$LEDGER"; false\n'
    config(script_text=script(text + '[ $BATCH_TASK_INDEX = 0 ] || [ -e "$GATES/open" ]'))
    flags = ["run", "c.yaml", "-p", "task_count=2"]
    assert project.states(*flags, status=1) == {"task/0": "succeeded", "task/1": "failed"}
    project.open_gate()
    assert project.states(*flags) == {"task/0": "reused", "task/1": "succeeded"}
    id = project.ledger()[0].split()[1]
    assert id.startswith("try-")
    assert project.counts() == {f"0 {id} {id}": 1, f"1 {id} {id}": 4}


def test_no_more_tasks_run_at_once_than_parallelism_allows(project, config):
    text = 'echo begin >> "$LEDGER"; sleep 0.1; echo end >> "$LEDGER"'
    config(script_text=script(text), task_count=3)
    project.cli("run", "c.yaml", "-j", "3")
    assert project.ledger() == ["begin", "end"] * 3


def test_the_first_line_chooses_the_program(project, config):
    text = "#!/usr/bin/env python3\nimport os\nprint(int(os.environ['BATCH_TASK_COUNT']) + 1)"
    config(script_text=script(text))
    (project / "c.yaml").write_text(project.read("c.yaml"), encoding="utf-16")
    project.cli("run", "c.yaml")
    assert project.cli("logs", "task/0").stdout == "2\n"


def test_a_container_gets_its_arguments_intact_and_a_folder_for_a_bucket(project, config):
    words = ["-c", 'printf "%s|" "$@" > /mnt/disks/w/$BATCH_TASK_INDEX', "-", "it's", "$HOME", ""]
    (project / "out").mkdir()
    with Containers() as bed:
        image = bed.image("busybox")
        config(
            container=json.dumps({"image_uri": image, "entry_point": "sh", "commands": words}),
            script_text=None,
            volumes="[{bucket_name: lab-work, gcs_path: /mnt/disks/w}]",
        )
        flags = ["-p", "volumes=./out:/mnt/disks/w", "--set", "engine=podman"]
        project.cli("run", "c.yaml", *flags, env=bed.env)
        assert project.read("out/0") == "it's|$HOME||"

        config(script_text="ls /mnt/disks/w > /mnt/disks/w/seen")
        project.cli("run", "c.yaml", *flags, "--set", f"defaults.image={image}", env=bed.env)
        assert project.read("out/seen") == "0\nseen\n"


@pytest.mark.parametrize(
    ("keys", "flags", "words"),
    [
        ({}, ["-p", "task_cont=2"], 'did you mean "task_count"?'),
        ({"task_count": 10**9}, [], "line 7: task_count can be 100,000 at most"),
        ({"container": "{image_uri: x, entry_point: '', commands: []}"}, [], "name the program"),
        ({"volumes": "[{bucket_name: <b>, gcs_path: /b}]"}, [], "-p volumes=./FOLDER:/b"),
    ],
)
def test_what_cannot_run_is_refused(project, config, keys, flags, words):
    config(**keys)
    assert words in project.cli("run", "c.yaml", *flags, status=2).stderr
    assert not (project / ".batchyard/c").exists()


def test_the_same_config_runs_on_google_batch_as_one_job(project, config, gcp):
    config("greeting")
    flags = ["--on", "google-batch", "--set", f"workdir={gcp.bucket / 'work'}"]
    result = project.cli("run", "c.yaml", *flags, "--set", "poll_interval=0.3s")
    assert sorted(project.ledger()) == GREETINGS
    assert "memory_mib is cut from 102400 to 4096, as e2-standard-2 has 8GiB" in result.stderr
    [request] = gcp.requests("CreateJob")
    assert request.parent == "projects/lab-project/locations/europe-west4"
    assert request.job_id.startswith("greet-")
    [group] = request.job.task_groups
    assert (group.task_count, group.parallelism, group.task_count_per_node) == (3, 2, 2)


def test_a_google_target_says_where_and_the_config_on_what(project, config, gcp):
    config("render")
    target = gcp.target(region="us-east1", instance_template="theirs")
    project.write("batchyard.toml", f"[targets.gcp]\n{target}")
    result = project.cli("run", "c.yaml", "--on", "gcp", "-n", "--show-requests", "--json")
    [body] = [request["body"] for request in json.loads(result.stdout)["requests"]]
    assert body["parent"] == "projects/my-project/locations/us-east1"
    policy = body["job"]["allocationPolicy"]
    gpus = [{"type": "nvidia-l4", "count": 2}]
    machine = {"machineType": "n1-highmem-16", "accelerators": gpus}
    assert policy["instances"] == [{"policy": machine, "installGpuDrivers": True}]
    assert policy["network"]["networkInterfaces"][0]["subnetwork"].endswith("/subnetworks/east")
    assert policy["location"]["allowedLocations"] == ["zones/us-east1-b", "zones/us-east1-c"]
    assert body["job"]["labels"]["team"] == "film"
    assert len(body["job"]["taskGroups"][0]["taskSpec"]["volumes"]) == 3
