"""Conda environments on this machine, from channels that the tests build."""

import contextlib
import json
import os
import shutil
import signal
import time

import pytest

from batchyard import Batch, InvalidInput
from batchyard.driver.software import software
from support import wait_for
from terminal import Terminal
from testbeds.conda import HERE, OTHER, PLACEHOLDER

pytestmark = pytest.mark.slow

TWO = """
jobs:
  old: {conda: [tool=1.0], outputs: {out: old.txt}, run: tool > "$out"}
  new: {conda: environment.yml, outputs: {out: new.txt}, run: tool > "$out"}
  plain: {run: "true"}
"""
GATED = {
    "bin/.tool-post-link.sh": 'echo built >> "$LEDGER"; '
    + 'until [ -e "$GATES/open" ]; do sleep 0.02; done'
}


def one_job(project, conda="[tool]", script="tool", name="b.yaml"):
    job = {"outputs": {"out": f"{name}.txt"}, "run": f'({script}) > "$out"'}
    project.write(name, f"defaults: {{conda: {conda}}}\njobs: {{job: {json.dumps(job)}}}")


def locked(project):
    entries = json.loads(project.read("batchyard.lock"))["conda"]
    return {
        (name, platform): [file.rpartition("/")[2][:-10] for file in solution["packages"]]
        for name, entry in entries.items()
        for platform, solution in entry["platforms"].items()
    }


def test_a_clone_gets_the_locked_versions_and_an_update_reruns_only_its_jobs(project, channels):
    channels.add("tool", "1.0")
    channels.add("tool", "1.20")
    project.write("b.yaml", TWO)
    project.write("environment.yml", "dependencies: [tool]")
    said = project.cli("run", "b.yaml", "-n").stderr
    assert f'would solve and build the environment "tool=1.0" for {HERE}' in said
    assert not channels.asked and not (project / "batchyard.lock").exists()
    assert "lacks the environment" in project.cli("run", "b.yaml", "--locked", status=2).stderr
    assert 'building the environment "tool=1.0"' in project.cli("run", "b.yaml").stderr
    assert (project.read("old.txt"), project.read("new.txt")) == ("tool 1.0\n", "tool 1.20\n")
    assert "127.0.0.1" not in project.read("batchyard.lock")
    assert not any("bioconda" in path for path in channels.asked)

    # Another machine, with another mirror, after the channel has gained a version.
    channels.add("tool", "1.21")
    clone = project.folder.with_name("clone")
    shutil.copytree(project.folder, clone, ignore=shutil.ignore_patterns(".batchyard", "*.txt"))
    elsewhere = {
        "XDG_CACHE_HOME": str(clone / "cache"),
        "CONDA_CHANNEL_ALIAS": str(channels.folder),
    }
    said = project.cli("run", str(clone / "b.yaml"), "-n", env=elsewhere).stderr
    assert 'would build the environment "environment.yml"' in said
    assert not (clone / "cache").exists()
    project.cli("run", str(clone / "b.yaml"), "--locked", env=elsewhere)
    assert (clone / "new.txt").read_text() == "tool 1.20\n"

    assert "tool 1.20 -> 1.21" in project.cli("lock", "b.yaml", "--update").stderr
    assert project.states("run", "b.yaml") == {
        "old": "reused",
        "new": "succeeded",
        "plain": "reused",
    }
    assert project.read("new.txt") == "tool 1.21\n"
    assert "tool 1.20 -> 1.21" in project.cli("why", "new").stdout


def test_an_update_by_name_and_an_edit_leave_the_other_packages(project, channels):
    for name in "abc":
        channels.add(name, "1")
    project.write("env.yml", "dependencies: [a, b]")
    one_job(project, "env.yml")
    project.cli("lock", "b.yaml")
    for name in "ab":
        channels.add(name, "2")
    project.edit("env.yml", "b]", "b, c]")
    project.cli("lock", "b.yaml")
    project.cli("lock", "b.yaml", "--update", "b")
    assert sorted(locked(project)["env.yml", HERE]) == ["a-1", "b-2", "c-1"]
    assert (
        'mean "env.yml"' in project.cli("lock", "b.yaml", "--update", "env.yaml", status=2).stderr
    )
    project.cli("lock", "b.yaml", "--update", "env.yml")
    assert sorted(locked(project)["env.yml", HERE]) == ["a-2", "b-2", "c-1"]
    assert not channels.downloads()


def test_lock_covers_jobs_that_come_up_later_and_needs_no_inputs(project, channels):
    channels.add("tool", "1")
    project.write(
        "b.yaml",
        """
        jobs:
          split: {inputs: {x: data}, outputs: {out: rows.csv}, run: cp "$x" "$out"}
          each: {each: rows.csv, conda: tool, outputs: {out: "{n}.txt"}, run: tool > "$out"}
        """,
    )
    project.write("data", "n\n7\n")
    project.cli("run", "b.yaml")
    assert project.read("7.txt") == "tool 1\n"
    lock = project.read("batchyard.lock")
    for name in ("batchyard.lock", "data", "rows.csv"):
        (project / name).unlink()
    project.cli("lock", "b.yaml")
    assert project.read("batchyard.lock") == lock


def test_the_second_channel_is_asked_only_for_what_the_first_lacks(project, channels):
    channels.add("lib", "1")
    channels.add("lib", "9", channel="bioconda")
    channels.add("bwa", "1", channel="bioconda", depends=["lib"])
    channels.add("own", "1", channel="lab")
    batch = Batch("b")
    batch.shell('(bwa; lib) > "$out"', outputs={"out": "a"}, conda="bwa")
    batch.shell('lib > "$out"', outputs={"out": "b"}, conda="bioconda::lib")
    batch.shell('own > "$out"', outputs={"out": "c"}, conda=f"{channels.url}/lab::own")
    batch.run()
    assert list(map(project.read, "abc")) == ["bwa 1\nlib 1\n", "lib 9\n", "own 1\n"]
    assert "127.0.0.1" not in project.read("batchyard.lock")


def test_the_users_channels_and_proxy_are_used_and_no_credential_is_kept(project, channels):
    channels.add("tool", "3", channel="lab")
    channels.configure(
        channels=["http://me:hunter2@proxied.invalid/lab"], proxy_servers={"http": channels.url}
    )
    one_job(project)
    project.cli("run", "b.yaml")
    assert project.read("b.yaml.txt") == "tool 3\n"
    kept = [project / "batchyard.lock", *channels.envs.glob("*/conda-meta/*")]
    assert not any("hunter2" in path.read_text() for path in kept)


def test_activation_runs_and_leaves_the_jobs_values_alone(project, channels):
    files = {
        "etc/conda/activate.d/tool.sh": 'false; out=lost; export DATA="$CONDA_PREFIX/share"',
        "etc/conda/env_vars.d/tool.json": '{"MODE": "it\'s $on"}',
        "bin/.tool-post-link.sh": 'echo "$PKG_VERSION" > "$PREFIX/share/linked"',
        "share/where": PLACEHOLDER,
    }
    channels.add("tool", "1", files=files)
    project.write("env.yml", "dependencies: [tool]\nvariables: {LEVEL: 07}")
    one_job(
        project,
        "env.yml",
        'echo $MODE $LEVEL; cat "$DATA/linked" "$DATA/where"; ! [ -e "$GATES/open" ]',
    )
    project.cli("run", "b.yaml")
    assert project.read("b.yaml.txt") == f"it's $on 07\n1\n{channels.built()[0]}"
    project.edit("env.yml", "07", "08")
    project.open_gate()
    assert project.states("run", "b.yaml", status=1) == {"job": "failed"}
    with Terminal("debug", "job") as terminal:
        terminal.expect("(debug) $ ")
        assert terminal.ask("tool; echo $LEVEL") == "tool 1\n08\n"
        assert terminal.finish("exit") == 0


def test_builders_may_race_or_be_killed_while_other_jobs_run(project, channels):
    channels.add("tool", "1", files=GATED)
    for name in ("a.yaml", "b.yaml"):
        one_job(project, name=name)
    project.write(
        "c.yaml",
        TWO.replace("tool=1.0", "tool")
        .replace("environment.yml", "tool")
        .replace('"true"', 'echo plain >> "$LEDGER"'),
    )
    first = project.start("run", "c.yaml")
    project.wait_for_ledger(2)
    wait_for(lambda: "its software to be built" in project.cli("why", "old").stdout)
    first.send_signal(signal.SIGINT)
    project.finish(first, 130)
    assert not channels.built() and not project.processes()

    second = project.start("run", "a.yaml")
    project.wait_for_ledger(3)
    for pid in sorted(project.processes()):
        with contextlib.suppress(ProcessLookupError):  # It may have ended with its parent.
            os.kill(pid, signal.SIGKILL)
    project.finish(second, None)
    assert channels.built()
    racers = [project.start("run", name) for name in ("a.yaml", "b.yaml")]
    project.wait_for_ledger(4)
    project.open_gate()
    for racer in racers:
        project.finish(racer)
    assert project.counts() == {"built": 3, "plain": 1}
    assert project.read("a.yaml.txt") == project.read("b.yaml.txt") == "tool 1\n"


@pytest.mark.parametrize(
    ("conda", "words"),
    [
        ("tool=9", "No candidates were found for tool 9"),
        ("nowhere::tool", 'there is no channel "nowhere"'),
        ("tool>>1", '"tool>>1" is no spec'),
    ],
)
def test_what_cannot_be_solved_stops_the_run_before_any_job(project, channels, conda, words):
    channels.add("tool", "1")
    batch = Batch("b")
    batch.shell('echo ran >> "$LEDGER"')
    for _ in range(2):
        batch.shell("tool", conda=conda)
    with pytest.raises(InvalidInput) as caught:
        batch.run()
    assert len(caught.value.faults) == 1 and words in caught.value.faults[0]
    assert not project.ledger() and not (project / "batchyard.lock").exists()


def test_a_missing_extra_is_named(project, channels, monkeypatch):
    monkeypatch.setattr("batchyard.environments.tasks.find_spec", lambda name: None)
    batch = Batch("b", conda="tool")
    batch.shell("tool")
    with pytest.raises(InvalidInput, match=r"batchyard\[conda\]"):
        batch.run()


@pytest.mark.parametrize("fault", ["hash", "hash in a folder", "gone", "script", "network"])
def test_a_build_that_fails_says_why_once_and_leaves_nothing(project, channels, fault):
    broken = {"bin/.tool-post-link.sh": "echo no data >&2; exit 1"} if fault == "script" else {}
    package = channels.add("tool", "1", files=broken)
    project.write("b.yaml", TWO.replace("tool=1.0", "tool").replace("environment.yml", "tool"))
    project.cli("lock", "b.yaml")
    if fault.startswith("hash"):
        channels.add("tool", "1", files={"bin/other": ""})
    if fault == "hash in a folder":
        channels.configure(channel_alias=str(channels.folder))
    elif fault == "gone":
        package.unlink()
    elif fault == "network":
        channels.close()
    said = project.cli("run", "b.yaml", status=1).stderr
    words = {"gone": "no longer has", "script": "failed: no data", "network": "check the network"}
    assert said.count(words.get(fault, "does not have the hash")) == 1, said
    assert project.states("status") == {"old": "failed", "new": "failed", "plain": "succeeded"}
    assert not channels.built()
    assert bool(list(channels.envs.glob("packages-*/*/bin"))) == (fault == "script")


def test_platforms_get_the_same_versions_and_a_result_follows_its_own(project, channels):
    channels.add("lib", "1", subdirs=[HERE, OTHER])
    channels.add("tool", "1", subdirs=[HERE, OTHER], depends=["lib"])
    one_job(project)
    project.cli("run", "b.yaml")
    channels.add("tool", "2", subdirs=[OTHER])
    channels.add("lib", "2", subdirs=[OTHER])
    other = ("--set", f"platform={OTHER}")
    assert project.states("run", "b.yaml", *other) == {"job": "reused"}
    assert locked(project) == {
        ("tool", HERE): ["lib-1", "tool-1"],
        ("tool", OTHER): ["lib-2", "tool-1"],
    }
    channels.add("tool", "2", subdirs=[HERE, "osx-arm64"])
    channels.add("tool", "3", subdirs=[HERE])
    refusal = project.cli("lock", "b.yaml", "--set", "platform=osx-arm64", status=2).stderr
    assert "at the versions that other platforms have" in refusal
    project.cli("lock", "b.yaml", "--update")
    assert locked(project) == {("tool", HERE): ["tool-2"], ("tool", OTHER): ["tool-2"]}
    job = project.jobs("run", "b.yaml", *other, status=1)["job"]
    assert f'platform = "{HERE}"' in json.dumps(job).replace("\\", "")


def test_one_job_finishes_the_build_for_a_driver_of_another_platform(
    project, channels, monkeypatch
):
    channels.add(
        "tool", "1", files={"bin/.tool-post-link.sh": 'echo "$BATCHYARD_WORKER" >> "$LEDGER"'}
    )
    monkeypatch.setattr(software, "this_platform", lambda *_: OTHER)
    batch = Batch("b", conda="tool", settings={"platform": HERE})
    for _ in range(3):
        batch.shell("tool")
    batch.run()
    (worker,) = project.ledger()
    assert worker


def test_a_lock_file_that_cannot_be_written_fails_nothing(project, channels):
    channels.add("tool", "1")
    one_job(project)
    (project / "batchyard.lock").mkdir()
    assert "warning: cannot write batchyard.lock" in project.cli("run", "b.yaml").stderr
    channels.add("tool", "2")
    assert project.states("run", "b.yaml") == {"job": "reused"}
    project.cli("run", "b.yaml", "--locked", status=2)
    assert "cannot write" in project.cli("lock", "b.yaml", "--update", status=1).stderr


def test_pixi_files_give_their_environments(project, channels):
    old = channels.add("tool", "1")
    channels.add("tool", "2")
    channels.add("extra", "1")
    project.write(
        "pixi.toml",
        f"""
        [workspace]
        channels = ["conda-forge"]
        platforms = ["{HERE}"]
        [dependencies]
        tool = "*"
        [feature.more.dependencies]
        extra = {{ version = ">=1" }}
        [environments]
        more = ["more"]
        """,
    )
    url = f"{channels.url}/conda-forge/{HERE}/{old.name}"
    sha256 = json.loads(old.with_name("repodata.json").read_text())["packages"][old.name]["sha256"]
    environment = {
        "channels": [{"url": f"{channels.url}/conda-forge/"}],
        "packages": {HERE: [{"conda": url}]},
    }
    pixi_lock = {"version": 6, "environments": {"default": environment}}
    project.write(
        "pixi.lock", json.dumps(pixi_lock | {"packages": [{"conda": url, "sha256": sha256}]})
    )
    batch = Batch("b")
    batch.shell('tool > "$out"', outputs={"out": "a"}, conda="pixi.lock")
    batch.shell('tool > "$out"', outputs={"out": "b"}, conda="pixi.toml")
    batch.shell('(tool; extra) > "$out"', outputs={"out": "c"}, conda="pixi.toml#more")
    batch.run()
    assert list(map(project.read, "abc")) == ["tool 1\n", "tool 1\n", "tool 2\nextra 1\n"]
    assert "127.0.0.1" not in project.read("batchyard.lock")


def test_clean_removes_the_environments_that_no_batch_has_used_lately(project, channels):
    for name in "ab":
        channels.add(name, "1")
        one_job(project, name, name, f"{name}.yaml")
        project.cli("run", f"{name}.yaml")
    (channels.envs / "notes").write_text("the user's")
    for lock in channels.envs.glob("*.lock"):
        os.utime(lock, (0, time.time() - 31 * 86400))
    project.cli("run", "a.yaml")
    assert "would free" in project.cli("clean", "--environments", "-n").stderr
    assert len(channels.built()) == 2
    project.cli("clean", "--environments", "-y")
    (kept,) = channels.built()
    assert (kept / "bin/a").exists() and (channels.envs / "notes").exists()
    assert project.states("run", "b.yaml") == {"job": "reused"}
    assert project.states("run", "b.yaml", "--force", "job") == {"job": "succeeded"}


def test_a_package_that_was_rebuilt_under_its_name_is_not_taken_from_the_cache(project, channels):
    channels.configure(channel_alias=str(channels.folder))
    one_job(project)
    for words in ("first", "second"):
        channels.add("tool", "1", files={"bin/tool": f"#!/bin/sh\necho {words}"})
        project.cli("lock", "b.yaml", "--update")
        project.cli("run", "b.yaml")
        assert project.read("b.yaml.txt") == f"{words}\n"
    assert len({(env / "bin/tool").read_text() for env in channels.built()}) == 2


def test_whoever_may_use_the_folder_may_use_what_is_built_in_it(project, channels):
    channels.add("tool", "1")
    one_job(project)
    (shared := project / "shared").mkdir()
    shared.chmod(0o775)
    project.cli("run", "b.yaml", "--set", "environments=shared", umask=0o077)
    (lock,) = shared.glob("?" * 16 + ".lock")
    made = [lock.with_suffix(""), *lock.with_suffix("").rglob("*")]
    assert lock.stat().st_mode & 0o060 == 0o060
    assert [path for path in made if not path.stat().st_mode & 0o004] == []
