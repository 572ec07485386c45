"""What is said to Slurm, and what is made of its answers. No cluster is needed."""

import logging

import pytest

from batchyard import Batch, InvalidInput
from batchyard.backends.base import Submission
from batchyard.backends.remote.provider import Array
from batchyard.backends.slurm import answers, commands, requests
from batchyard.backends.slurm.backend import SlurmBackend
from batchyard.core.errors import BatchyardError
from batchyard.core.options import parse_options
from batchyard.runtime.base.errors import CheckIfArrived, DoNotRetry, RetryLater, SubmitFewer

SITE = requests.Site("/home/me/it's", "/opt/env/bin/python", "/opt/env/lib")

SCRIPT = r"""#!/bin/bash
batchyard_folder=/shared/run-1
batchyard_index=${SLURM_ARRAY_TASK_ID:-0}
until [ -d "$batchyard_folder" ]; do
    [ -d '/home/me/it'"'"'s' ] && ((SECONDS < 60)) || exit 82
    sleep 1; ls "${batchyard_folder%/*/*}" "${batchyard_folder%/*}"
done
exec >>"$batchyard_folder/log-$batchyard_index" 2>&1
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
export BATCHYARD_NODE_SQUEUE=$(command -v squeue) BATCHYARD_NODE_SPOOL=${0%/*/*}
export BATCHYARD_NODE_JOB=$SLURM_JOB_ID
batchyard_libraries=${LD_LIBRARY_PATH-}
trap 'exit 83' EXIT; set -e
eval 'module load bwa'
set +eu; trap - EXIT
[[ -z $batchyard_libraries || :$LD_LIBRARY_PATH: = *":$batchyard_libraries:"* ]] ||
    export BATCHYARD_NODE_LIBRARIES="$LD_LIBRARY_PATH" LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$batchyard_libraries"
[ -x /opt/env/bin/python ] && [ -d /opt/env/lib/batchyard ] || exit 84
exec /opt/env/bin/python -I -S -c 'import sys; sys.path.append(sys.argv.pop()); import batchyard.runtime.node as n; n.main()' \
    "$batchyard_folder" "$batchyard_index" '{"grace": 5.0, "file_wait": 60.0, "gpus": 2, "unmasked": true, "scratch": "$TMPDIR"}' /opt/env/lib
"""  # noqa: E501


def array_of(jobs, settings, **written):
    options, _ = parse_options(written)
    attempt = {"cpu": options.cpu * options.all_ranks, "memory": options.memory_bytes}
    settings = SlurmBackend.parse_settings(settings)
    submissions = [Submission(attempt | {"job": job}, settings, options) for job in jobs]
    return Array("run-1", "/shared/run-1", requests.shape_of(submissions[0]), submissions)


def test_a_request_with_everything_is_the_reviewed_one():
    settings = {
        "partition": "gpu",
        "account": 12345,
        "qos": "long",
        "constraint": "avx2&ib",
        "gpu_type": "a100",
        "sbatch": "--mail-type FAIL",
        "setup": ["module load bwa"],
        "scratch": "$TMPDIR",
        "cluster": "west",
    }
    options = {"cpu": 2.5, "memory": "4G", "gpus": 2, "time": "61s", "disk": "10GiB"}
    array = array_of(["align/a", "align/b", "$(id) %j"], settings, **options)
    assert " ".join(requests.arguments(array)) == (
        "--parsable --job-name=align+_id_j --nodes=1 --ntasks=1 --cpus-per-task=3 --mem=3815M "
        "--gres=gpu:a100:2 --time=2 --tmp=10240M --partition=gpu --account=12345 --qos=long "
        "--constraint=avx2&ib --clusters=west --export=ALL --output=/dev/null --mail-type FAIL "
        "--array=0-2 --chdir=/shared/run-1"
    )
    assert requests.script(array, SITE) == SCRIPT


def test_what_is_not_asked_for_is_left_to_the_site():
    assert " ".join(requests.arguments(array_of(["one"], {}, disk="1G"))) == (
        "--parsable --job-name=one --nodes=1 --ntasks=1 --cpus-per-task=1 --export=ALL "
        "--output=/dev/null --chdir=/shared/run-1"
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sbatch": "--array=1-9"}, "--array cannot be given"),
        ({"sbatch": "--test"}, "--test-only cannot be given"),
        ({"sbatch": ["-W"]}, "--wait cannot be given"),
        ({"sbatch": "--qos=a job.sh"}, '"job.sh" is no option'),
        ({"sbatch": "--comment 'open"}, "sbatch: No closing quotation"),
        ({"scratch": "tmp"}, "scratch: must be an absolute path"),
        ({"poll_interval": "soon"}, "poll_interval: cannot read"),
        ({"max_queued": 0}, "max_queued: must be above 0"),
        ({"cluster": "west"}, "one job cannot override it"),
        ({"partiton": "x"}, 'did you mean "partition"'),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_starts(project, settings, cause):
    batch = Batch("b")
    batch.shell("true", settings=settings)
    with pytest.raises(InvalidInput, match=cause):
        batch.run(on="slurm", dry_run=True)


def test_a_thousand_like_jobs_and_a_gather_are_two_requests(project):
    project.write(
        "b.py",
        """
        from batchyard import Batch
        batch = Batch("b")
        batch.shell("true", after=[batch.shell("true") for _ in range(1000)])
        batch.run()
        """,
    )
    shown = project.cli("run", "b.py", "--on", "slurm", "-n", "--show-requests").stdout
    calls = [line for line in shown.splitlines() if line.startswith("sbatch ")]
    assert ["--array=0-999" in call for call in calls] == [True, False]


@pytest.mark.parametrize(
    ("stderr", "kind"),
    [
        (
            "error: QOSMaxSubmitJobPerUserLimit\nerror: Job violates accounting/QOS policy",
            SubmitFewer,
        ),
        ("error: Slurm temporarily unable to accept job, sleeping and retrying", SubmitFewer),
        ("error: Socket timed out on send/recv operation", CheckIfArrived),
        ("error: Unable to contact slurm controller (connect failure)", RetryLater),
        ("error: QOSMaxCpuPerJobLimit\nerror: Job violates accounting/QOS policy", DoNotRetry),
        ("If your login timed out, try again\nerror: Invalid partition name specified", DoNotRetry),
    ],
)
def test_each_way_that_sbatch_fails_is_told_apart(stderr, kind):
    assert type(answers.error_of(stderr)) is kind


def test_an_sbatch_that_would_go_on_retrying_is_stopped():
    script = "echo 'error: queue full, sleeping and retrying' >&2; exec sleep 600"
    code, _, stderr = commands.run("sh", "-c", script, stop_at=b"retrying")
    assert (code, type(answers.error_of(stderr))) == (1, SubmitFewer)


def printed(*rows):
    return "".join("".join(field + answers.SEPARATOR for field in row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("state", "exit", "phase", "status", "words"),
    [
        ("OUT_OF_MEMORY", "0:0", "ended", "memory", "lack of memory"),
        ("CANCELLED by 1234", "0:0", "ended", "killed", "by user 1234 (Slurm job 7 on n1)"),
        ("TIMEOUT", "0:0", "ended", "timeout", "time limit"),
        ("PREEMPTED", "0", "ended", "preempted", "preempted"),
        ("NODE_FAIL", "0", "ended", "lost", "node failed"),
        ("COMPLETED", "0", "ended", None, "has ended"),
        ("FAILED", "80:0", "ended", None, "has ended"),
        ("FAILED", str(84 << 8), "ended", "setup", 'cannot see "/opt/env/bin/python"'),
        ("FAILED", "0:9", "ended", "lost", "signal 9"),
        ("COMPLETING", "0", "unclear", None, ""),
        ("TELEPORTING", "0", "unclear", None, ""),
    ],
)
def test_a_state_has_its_meaning(state, exit, phase, status, words):
    [row] = answers.rows(
        "CLUSTER: west\n" + printed(("7_3", state, "None", exit, "", "n1", "p", "/a"))
    )
    provider_status = answers.status_of(row, SITE)
    assert (row.indexes, provider_status.phase, provider_status.status) == ([3], phase, status)
    assert words in provider_status.message


def test_a_memory_kill_may_show_only_on_a_step():
    text = printed(
        ("7_1", "FAILED", "", "1:0", "cpu=1,mem=1.50G", "n1", "p", "/a"),
        ("7_1.batch", "OUT_OF_MEMORY", "", "0:125", "", "n1", "", ""),
        ("7_2", "FAILED", "", "0:9", "", "n1", "p", "/a"),
    )
    seen = [answers.status_of(row, SITE) for row in answers.with_steps([*answers.rows(text)])]
    assert [(each.status, each.memory) for each in seen] == [("memory", 3 << 29), ("lost", 0)]


def test_a_sites_advice_to_try_again_is_a_refusal():
    stderr = (
        "sbatch: error: You must give a time limit. Add --time and try again.\n"
        "sbatch: error: Batch job submission failed: Time limit specification required\n"
    )
    assert type(answers.error_of(stderr)) is DoNotRetry


def test_a_failed_command_is_logged_without_the_values_that_it_assigns(caplog):
    caplog.set_level(logging.DEBUG, "batchyard.provider")
    with pytest.raises(BatchyardError, match="cannot run"):
        commands.run("/absent/sbatch", "--mem=4G", "--export=ALL,TOKEN=hunter 2", "KEY=hunter2")
    [line] = caplog.messages
    assert line.startswith("/absent/sbatch --mem=4G --export=ALL,TOKEN=... KEY=... failed in ")
    assert "BatchyardError: cannot run" in line


@pytest.mark.parametrize(
    ("options", "sbatch", "ours"),
    [
        ({"nodes": 2, "ranks": 5}, "", "--nodes=2 --ntasks=5 --ntasks-per-node=3"),
        ({"nodes": 2}, "", "--nodes=2 --ntasks=2 --ntasks-per-node=1"),
        ({"ranks": 4}, "", "--nodes=1 --ntasks=4"),
        ({}, "--ntasks-per-node=4", ""),
        ({"ranks": 4}, "--ntasks-per-core=1", "--nodes=1 --ntasks=4"),
        ({}, "-N 2", ""),
        ({}, "--nodelist=a,b", ""),
        ({"nodes": 2}, "-n8", "--nodes=2"),
        ({"ranks": 8}, "--nodes=2-4", "--ntasks=8"),
    ],
)
def test_the_users_counts_of_tasks_and_nodes_replace_ours(options, sbatch, ours):
    words = requests.arguments(array_of(["a"], {"sbatch": sbatch}, cpu=2, **options))
    assert " ".join(words[2 : words.index("--cpus-per-task=2")]) == ours


@pytest.mark.parametrize(
    "sbatch",
    ["--gres gpu:1", "--gres=tmp:1,gpu:a100:1", "--gres=tmp:1", "--tres-per-task=gres/gpu:1"],
)
def test_gpus_that_the_setting_sbatch_asks_for_are_not_hidden(sbatch):
    script = requests.script(array_of(["a"], {"sbatch": sbatch}), SITE)
    assert ("unmasked" in script) == ("gpu" in sbatch)


def test_each_step_has_arrays_of_its_own_but_unrelated_names_share_one():
    names = ["align/a", "align/b", "call-1", "call-2", "index", "plot"]
    shapes = [array_of([name], {}).shape for name in names]
    assert [shapes.index(shape) for shape in shapes] == [0, 0, 2, 2, 4, 4]


@pytest.mark.parametrize(
    ("reason", "partition", "words", "is_hopeless"),
    [
        ("JobHeldUser", "a", "you can release it with `scontrol release 7`", False),
        ("JobHeldAdmin", "a", "only an administrator", False),
        ("PartitionTimeLimit", "a", "over the partition's limit", True),
        ("PartitionTimeLimit", "a,b", "in one of a,b", False),
        ("DependencyNeverSatisfied", "a,b", "Dependency", True),
    ],
)
def test_a_reason_for_waiting_has_its_meaning(reason, partition, words, is_hopeless):
    [row] = answers.rows(printed(("7", "PENDING", reason, "0", "", "", partition, "/a")))
    seen = answers.status_of(row, SITE)
    assert (words in seen.message, seen.patience is not None) == (True, is_hopeless)
