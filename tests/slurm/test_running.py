"""Batches on a real Slurm that behaves."""

import json
import os
import shutil
import signal
import sys

import pytest

from batchyard import Batch
from batchyard.backends.slurm.backend import SlurmProvider
from batchyard.cli.doctor import doctor
from support import BATCHYARD, REPOSITORY, Project, needs, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm-running")]


def test_options_and_settings_become_the_allocation(site, project):
    scratch = project.folder.parent / "node disk"
    site.configure('setup = ["false"]', 'scratch = "$NODE_DISK"')
    batch = Batch("allocated")
    script = """{
        squeue -hj "$SLURM_JOB_ID" -o "%P %c %m %l %k"; echo "$SITE $PWD"; srun echo step
    } > "$out" """
    setup = [f"export NODE_DISK='{scratch}' SITE=$UNSET-own"]
    settings = {"partition": "brief", "sbatch": "--comment 'a; $(b)'", "setup": setup}
    batch.shell(script, outputs={"out": "o"}, cpu=1.5, memory="1GiB", time="90s", settings=settings)
    lost = batch.shell("true", settings={"scratch": "$NO_SUCH/x", "setup": ""})
    batch.run(check=False)
    granted, surroundings, step = project.read("o").splitlines()
    assert (granted, step) == ("brief 2 1G 2:00 a; $(b)", "step")
    assert surroundings.startswith(f"-own {scratch}/")
    assert not list(scratch.iterdir())
    assert lost.reason == "setup"


def test_a_job_sees_the_gpus_that_slurm_gave_it(site, project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    batch = Batch("gpus")
    script = 'echo "[${CUDA_VISIBLE_DEVICES-unset}]" > "$out"'
    batch.shell(script, outputs={"out": "whole"}, settings={"sbatch": "--exclusive -w n2"})
    batch.shell(script, outputs={"out": "none"})
    batch.shell(script, outputs={"out": "typed"}, gpus=0.5, settings={"gpu_type": "big"})
    batch.shell(script, outputs={"out": "raw"}, settings={"sbatch": "--gres=gpu:small:1"})
    batch.run()
    assert [project.read(name) for name in ("none", "typed", "raw")] == ["[]\n", "[1]\n", "[0]\n"]
    assert project.read("whole") == "[unset]\n"


def test_like_jobs_are_one_array_and_a_failed_element_is_retried_alone(site, project):
    batch = Batch("array")
    script = 'echo "$n" >> "$LEDGER"; [ "$n" != 3 ] || ! mkdir "$GATES/once"'
    for n in range(6):
        batch.shell(script, params={"n": n}, retries=1)
    batch.run()
    assert project.counts() == {"0": 1, "1": 1, "2": 1, "3": 2, "4": 1, "5": 1}
    assert ["--array=0-5" in call for call in site.calls("sbatch")] == [True, False]
    assert not list((project / ".batchyard/array/work/slurm").iterdir())


def test_arrays_are_split_at_the_clusters_limit_and_cancelled_in_one_call(site, project):
    site.configure('partition = "closed"')
    driver = project.start("map", "true", "--count", "1000")
    wait_for(lambda: len(site.calls("sbatch")) == 3 and len(site.queue()) == 1000)
    wait_for(lambda: all(j["message"] == "PartitionDown" for j in project.jobs("status").values()))
    assert "PartitionDown" in project.cli("status", "--all").stdout
    driver.send_signal(signal.SIGINT)
    project.finish(driver, status=130)
    assert not site.queue()
    sizes = [call.partition("--array=")[2].split()[0] for call in site.calls("sbatch")]
    assert sizes == ["0-400", "0-400", "0-197"]
    assert len(site.calls("scancel")) == 1


def test_the_cap_on_queued_jobs_makes_the_others_wait(site, project):
    site.configure("max_queued = 2", 'gather = "0s"')
    script = f'echo "$index" >> "$LEDGER"; {Project.WAIT}'
    driver = project.start("map", script, "--count", "3")
    project.wait_for_ledger(2)
    assert len(site.queue()) == 2
    project.open_gate()
    project.finish(driver)
    assert len(project.ledger()) == 3


def test_a_job_that_can_never_start_fails_and_others_go_on(site):
    batch = Batch("hopeless")
    long = batch.shell("true", time="1h", settings={"partition": "brief"})
    huge = batch.shell("true", memory="1TiB")
    astray = batch.shell("true", settings={"partition": "nowhere"})
    unready = batch.shell("true", settings={"setup": "echo no such module >&2; false; true"})
    fine = batch.shell("true")
    with pytest.raises(Exception, match="4 failed") as caught:
        batch.run()
    assert [job.reason for job in (long, huge, astray, unready, fine)] == ["setup"] * 4 + [None]
    for cause in ("PartitionTimeLimit", "Memory spec", "invalid partition", "no such module"):
        assert cause in str(caught.value)
    assert not site.queue()


def test_targets_mix(site, project):
    batch = Batch("mixed")
    script = 'echo "${SLURM_JOB_ID:+slurm}" | cat "$before" - > "$out"'
    project.write("0", "")
    for n, on in enumerate([None, "local", None]):
        batch.shell(script, inputs={"before": f"{n}"}, outputs={"out": f"{n + 1}"}, on=on)
    batch.run()
    assert project.read("3") == "slurm\n\nslurm\n"


def test_the_driver_may_be_a_slurm_job(site, project):
    script = 'srun printenv SLURM_CPUS_PER_TASK SLURM_MEM_PER_NODE > "$out"'
    command = [*BATCHYARD, "map", script, "--count", "1", "--output", "out=o", "--memory", "300MiB"]
    project.write("driver.sh", '#!/bin/sh\nexport SBATCH_ARRAY_INX=0-5 SQUEUE_STATES=F\nexec "$@"')
    flags = ["--array=7", "--cpus-per-task=3", "--mem-per-cpu=200", "--output=driver.log"]
    project.cli(*flags, "driver.sh", *command, command=["sbatch"])
    wait_for(lambda: not site.queue())
    assert "1 succeeded" in project.read("driver.log")
    assert project.read("o") == "1\n300\n"


def test_jobs_with_the_users_own_name_are_adopted_without_the_id(site, project):
    site.configure('sbatch = ["--job-name=mine", "--comment=mine"]')
    arguments = ["map", f'echo "$index" >> "$LEDGER"; {Project.WAIT}', "--count", "2"]
    first = project.start(*arguments)
    project.wait_for_ledger(2)
    [id_file] = wait_for(lambda: list(project.folder.glob(".batchyard/*/work/slurm/*/*/id")))
    first.kill()
    first.wait()
    id_file.unlink()
    assert site.queue("%j") == ["mine", "mine"]
    second = project.start(*arguments)
    wait_for(id_file.exists)
    project.open_gate()
    project.finish(second)
    assert project.counts() == {"0": 1, "1": 1}
    assert len(site.calls("sbatch")) == 1


def test_what_a_dry_run_shows_is_what_is_submitted(site, project):
    site.wrap("sbatch", f'tee {site.bin}/script | "$real" "$@"')
    arguments = ["map", "true", "--count", "2", "--cpu", "2"]
    shown = project.cli(*arguments, "-n", "--show-requests", "--json", env={"PATH": "/nonexistent"})
    [request] = json.loads(shown.stdout)["requests"]
    assert not (project / ".batchyard").exists()
    project.cli(*arguments)
    [call] = site.calls("sbatch")
    foreseen, real = (text.rpartition("=")[2] for text in (request["body"]["arguments"][-1], call))
    assert " ".join(request["body"]["arguments"]).replace(foreseen, real) == call
    assert request["body"]["script"].replace(foreseen, real) == (site.bin / "script").read_text()


def test_doctor_runs_a_probe_job_and_knows_the_partitions(site, project):
    assert "a probe job ran" in project.cli("doctor").stdout
    assert os.listdir(project / ".batchyard") == [".gitignore"]
    found = project.cli("doctor", "--set", "partition=breif", status=1).stdout
    assert 'does not exist; did you mean "brief"?' in found
    assert sum("probe" in call for call in site.calls("sbatch")) == 1


def test_a_project_folder_may_have_any_name(site, project, monkeypatch):
    folder = project / 'it\'s 100%j "$(id)"\nor, so'
    folder.mkdir()
    monkeypatch.chdir(folder)
    batch = Batch("odd")
    job = batch.shell('scancel "$SLURM_JOB_ID"; sleep 600', cpu=2)
    batch.shell('echo fine > "$out"', outputs={"out": "o"})
    with pytest.raises(Exception, match="cancelled from outside"):
        batch.run(on="slurm")
    assert (job.attempts, (folder / "o").read_text()) == (1, "fine\n")


def test_inputs_and_outputs_may_be_in_a_bucket(site, s3):
    s3.put("in.txt", "b\na\n")
    batch = Batch("staged")
    batch.shell('sort "$x" > "$out"', inputs={"x": s3 / "in.txt"}, outputs={"out": s3 / "out/o"})
    batch.run()
    assert s3.contents("out/") == {"out/o": "a\nb\n"}


@needs("bwa", "samtools", "bcftools")
def test_the_variants_example_makes_the_same_calls_as_locally(site, project):
    calls = []
    for target in ("local", "slurm"):
        shutil.copytree(REPOSITORY / "examples/variants", project / target)
        project.cli("run", f"{target}/variants.yaml", "--on", target)
        calls.append(project.read(f"{target}/results/calls.tsv"))
    assert calls[0] == calls[1]
    assert len(calls[1].splitlines()) == 8
    again = project.states("run", "slurm/variants.yaml", "--on", "local")
    assert set(again.values()) == {"reused"}


def test_a_local_batch_loads_nothing_of_this(project):
    code = "import sys, batchyard; b = batchyard.Batch('b'); b.shell('true'); b.run(); "
    loaded = project.cli("-c", code + "print(*sys.modules)", command=[sys.executable]).stdout
    assert "backends.local" in loaded
    assert not [word for word in ("remote", "slurm", "arrays", "runtime.node") if word in loaded]


def test_doctors_probe_has_the_targets_defaults_and_may_stay_queued(site, monkeypatch, capsys):
    site.configure('partition = "closed"', 'defaults = { memory = "64MiB", time = "7m" }')
    monkeypatch.setattr(SlurmProvider, "probe_patience", 4.0)
    with pytest.raises(SystemExit, match="0"):
        doctor([])
    assert "still queued after 4" in capsys.readouterr().out
    assert "--mem=64M --time=7" in site.calls("sbatch")[-1]


def test_setup_lines_that_drop_our_pythons_libraries_do_so_only_for_scripts(site, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/module/python/lib")
    site.configure('setup = "export LD_LIBRARY_PATH=/module/bwa/lib"')
    batch = Batch("purged")
    script = batch.shell('[ "$LD_LIBRARY_PATH" = /module/bwa/lib ]')
    call = batch.python(os.getenv, "LD_LIBRARY_PATH")
    batch.run()
    assert (script.state, call.result()) == ("succeeded", "/module/bwa/lib:/module/python/lib")


def test_jobs_that_join_a_started_batch_go_in_arrays_and_one_is_cancelled_alone(site):
    batch = Batch("started")
    with batch.start() as run:
        held = batch.shell('echo held >> "$LEDGER"; sleep 600', time="20m")
        site.project.wait_for_ledger(1)
        for n in range(12):
            batch.shell(f"echo {n}")
        held.cancel()
    assert run.counts == {"succeeded": 12, "cancelled": 1}
    assert len(site.calls("sbatch")) <= 4


def test_a_setup_that_unsets_slurms_variables_breaks_nothing(site, project):
    site.configure('setup = "unset ${!SLURM_@}"')
    [job] = project.jobs("map", "true", "--count", "1").values()
    assert (job["state"], job["attempts"]) == ("succeeded", 1)
