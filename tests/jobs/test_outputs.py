"""The way of an output from its job to its place: paths, equal bytes, links and leftover work."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from batchyard import Batch, File, InvalidInput
from batchyard.runtime.base.errors import FailAttempt
from batchyard.runtime.process import leftovers
from support import Project, ran, wait_for

PATHS = f"""
jobs:
  a:
    inputs: {{i: [x]}}
    outputs: {{o: o}}
    stage_in: link
    run: |
      echo "$o $PWD $i_file ${{i[0]}} $(ls -A . "${{o%/*}}" | wc -l)" >> "$LEDGER"
      touch junk "$o.part"; {Project.WAIT}; [ ! -e "$GATES/fail" ]; touch "$o"
"""


def identity(path):
    return os.stat(path).st_ino, os.stat(path).st_mtime_ns


def one_job(script, outputs, **options):
    batch = Batch("one")
    job = batch.shell(script, name="job", outputs=outputs, **options)
    batch.run(check=False, force="job")
    return job


@pytest.mark.slow
def test_a_job_has_the_same_paths_until_an_attempt_is_lost(project):
    project.write("x", "")
    project.write("b.yaml", PATHS)
    project.open_gate()
    project.cli("run", "b.yaml")
    project.open_gate("fail")
    project.cli("run", "b.yaml", "--force", "a", status=1)
    for gate in ("fail", "open"):
        (project.gates / gate).unlink()
    driver = project.start("run", "b.yaml", "--force", "a")
    project.wait_for_ledger(3)
    os.kill(*project.workers(), signal.SIGKILL)
    project.wait_for_ledger(4)
    project.open_gate()
    project.finish(driver)
    project.cli("clean", "--yes")
    project.cli("run", "b.yaml", "--force", "a")
    first, second, lost, retried, last = project.ledger()
    assert first == second == lost and retried == last
    assert set(lost.split()) & set(retried.split()) == {lost.split()[-1]}
    assert not [p for p in (project / ".batchyard/b/work/jobs").rglob("*") if p.is_file()]


def test_no_job_gets_the_scratch_folder_of_another(project):
    batch = Batch("scratch")
    for n in range(4):
        batch.shell('echo "$PWD $(stat -c %a .)" >> "$LEDGER"; chmod 711 .', params={"n": n})
    batch.run(parallel=1)
    folders, modes = zip(*map(str.split, project.ledger()), strict=True)
    assert (len(set(folders)), len(set(modes))) == (4, 1)


@pytest.mark.parametrize(("output", "file"), [("o", "$o"), ("d/", "$o/x")])
def test_the_same_bytes_stay_in_place_but_take_a_new_mode(project, output, file):
    published = file.replace("$o", output)
    one_job(f'echo same > "{file}"', {"o": output})
    before = identity(published)
    one_job(f'echo same > "{file}"; chmod 750 "{file}"', {"o": output})
    assert identity(published) == before
    assert os.stat(published).st_mode & 0o777 == 0o750


def test_a_group_stays_only_as_a_whole(project):
    def run(text):
        script = f'echo {text} > "$g.db"; echo same > "$g.keys"; echo same > "$other"'
        one_job(script, {"g": File("g", suffixes=[".db", ".keys"]), "other": "other"})
        return list(map(identity, ("g.db", "g.keys", "other")))

    first = run("a")
    assert run("a") == first
    assert [new == old for new, old in zip(run("b"), first, strict=True)] == [False, False, True]


@pytest.mark.parametrize(("data", "index"), [("g.fa", "g.fa.fai"), ("s.bam", "s.bai")])
def test_an_index_with_the_same_bytes_does_not_stay_older_than_new_data(project, data, index):
    for text in "AC":
        batch = Batch("index")
        batch.shell(f'sleep 0.02; echo {text} > "$o"', name="data", outputs={"o": data})
        batch.shell('wc -c < "$i" > "$o"', inputs={"i": data}, outputs={"o": index})
        batch.run()
        assert os.path.getmtime(index) >= os.path.getmtime(data)


@pytest.mark.parametrize("text", ["same", "other"])
def test_two_batches_that_publish_one_path_get_a_warning(project, capsys, text):
    for name, word in (("first", "same"), ("second", text)):
        batch = Batch(name)
        batch.shell(f'echo {word} > "$o"', outputs={"o": "o"})
        batch.run(quiet=True)
    assert 'warning: batch "first" has published "o" too' in capsys.readouterr().err


@pytest.mark.parametrize("output", ["elsewhere", "results/a"])
@pytest.mark.parametrize("folder", ["results/", "link/"])
def test_a_log_in_a_directory_that_a_job_reads_is_refused(project, output, folder):
    (project / "results").mkdir()
    (project / "link").symlink_to("results")
    batch = Batch("b")
    first = batch.shell('touch "$o"', outputs={"o": output}, log="results/logs/a.log")
    batch.shell('ls "$d"/logs', inputs={"d": folder}, after=[first], name="qc")
    with pytest.raises(InvalidInput, match='lies in a directory that job "qc" reads'):
        batch.run()


@pytest.mark.slow
def test_a_quiet_job_that_is_reused_loses_the_log_of_a_later_failure(project):
    for script, log in (("true", ""), ("echo oh; false", "oh\n"), ("true", "")):
        batch = Batch("b")
        batch.shell(script, name="a", log="a.log")
        run = batch.run(check=False)
        assert project.read("a.log") == log
    assert not ran(run)


def test_a_log_that_two_batches_share_is_not_said_to_rerun_them(project, capsys):
    for name in ("first", "second"):
        batch = Batch(name)
        batch.shell(f"echo {name}", log="shared.log")
        batch.run()
    assert project.read("shared.log") == "second\n"
    assert "has published" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "member"),
    [
        ('mkdir "$d/s"; ln -s .. "$d/s/top"', "s/top/x"),
        ('ln -s "$d" "$d/top"', "top/top/x"),
        ('ln -s .. "$d/up"', "up/d/x"),
        ('ln -s "${d%/*}" "$d/up"', "up/d/x"),
        (
            'ln -s / "$d/root"; ln -s loop "$d/loop"; ln -s gone "$d/dangling"; mkfifo "$d/pipe"',
            "x",
        ),
        ('mkdir t; cp "$d/x" t; ln -s "$d" t/back; ln -s . t/self; ln -s "$PWD" "$d/w"', "w/t/x"),
    ],
)
def test_links_of_any_shape_publish_and_are_reused(project, script, member):
    def build():
        batch = Batch("links")
        batch.shell(f'echo text > "$d/x"; {script}', name="job", outputs={"d": "out/d/"})
        return ran(batch.run())

    assert build() == {"job"}
    project.write("out/neighbour", "")
    assert (build(), project.read(f"out/d/{member}")) == (set(), "text\n")


@pytest.mark.slow
def test_folders_too_deep_to_remove_cost_no_job(project):
    try:
        job = one_job('mkdir -p "$(printf "a/%.0s" $(seq 1200))"; touch "$o"', {"o": "o"})
        assert (job.state, job.attempts) == ("succeeded", 1)
        one_job('cd "$d"; mkdir -p "$(printf "a/%.0s" $(seq 1200))"; false', {"d": "d/"})
        assert "Traceback" not in project.cli("clean", "--yes", status=None).stderr
    finally:
        project.cli("-rf", ".batchyard", command=["rm"])


def test_a_link_to_its_own_destination_destroys_nothing(project):
    project.write("data/s.fq", "mine")
    one_job(f'ln -s "{project.folder}/data/s.fq" "$o"', {"o": "data/s.fq"})
    one_job('echo ours > "$d/x"', {"d": "d/"})
    one_job(f'ln -s "{project.folder}/d/x" "$d/y"', {"d": "d/"})
    assert (project.read("data/s.fq"), project.read("d/y")) == ("mine", "ours\n")


def test_a_directory_of_links_is_still_ours_when_their_targets_have_changed(project):
    for text in ("a", "bb"):
        project.write("x", text)
        one_job('ln -s "$i" "$d/x"; wc -c < "$i" > "$d/n"', {"d": "d/"}, inputs={"i": "x"})
    assert (project.read("d/n"), list(Path().glob("*.kept-*"))) == ("2\n", [])


def test_the_users_link_to_another_disk_outlasts_an_optional_directory(project):
    (project / "big").mkdir()
    (project / "d").symlink_to("big")
    for script, names in (('touch "$d/x"', ["x"]), ("true", []), ('touch "$d/y"', ["y"])):
        one_job(script, {"d": File("d/", optional=True)})
        assert ([path.name for path in Path().glob("big/*")], os.readlink("d")) == (names, "big")


def test_a_link_in_place_of_the_private_folder_reaches_nothing_of_the_users(project):
    project.write("mine/o", "mine")
    project.write("mine/other", "mine")
    job = one_job(f'rmdir "${{o%/*}}"; ln -s "{project.folder}/mine" "${{o%/*}}"', {"o": "o"})
    assert job.reason == "missing-output"
    assert sorted(os.listdir("mine")) == ["o", "other"]


@pytest.mark.parametrize("written", ["qc", "results/qc", "$BATCHYARD_JOB/deep/qc"])
@pytest.mark.parametrize("optional", [False, True])
def test_a_directory_that_was_written_in_scratch_is_not_lost(project, written, optional):
    output = File("results/qc/", optional=optional)
    job = one_job(f"mkdir -p {written}; touch {written}/report", {"d": output})
    assert job._report.failure.message.endswith('in its scratch folder; write to "$d"')
    assert list(Path(".batchyard").rglob("qc/report")) and not Path("results/qc").exists()
    assert one_job("mkdir qc", {"d": output}).reason is None


@pytest.mark.slow
def test_background_work_is_waited_for(project):
    one_job('for n in 0 2; do (sleep $n; touch "$d/$n") & done', {"d": "parts/"})
    assert sorted(os.listdir("parts")) == ["0", "2"]


@pytest.mark.slow
def test_a_process_that_writes_for_over_a_minute_fails_its_job(project):
    job = one_job('while :; do date >> "$o"; sleep 3; done &', {"o": "o"})
    assert "an output open or changing; end the script with `wait`" in job._report.failure.message
    assert not Path("o").exists() and not project.processes()


@pytest.mark.parametrize("sign", ["none", "open", "changed"])
def test_leftovers_get_ten_seconds_and_writers_a_minute(tmp_path, monkeypatch, sign):
    now = 0
    monkeypatch.setattr(leftovers.time, "monotonic", lambda: now)
    policy = leftovers.Leftovers(str(tmp_path))
    assert policy.decide(["server"], has_output_open=sign == "open") is None
    if sign == "changed":
        (tmp_path / "part").touch()
    now = 9.9
    assert policy.decide(["server"], False) is None
    now = 10
    if sign == "none":
        assert "it left server running" in policy.decide(["server"], False)
        return
    assert policy.decide(["server"], False) is None
    now = 60
    with pytest.raises(FailAttempt):
        policy.decide(["server"], False)


@pytest.mark.slow
def test_a_failure_with_no_driver_is_run_again(project):
    script = f'echo start >> "$LEDGER"; {Project.WAIT}; [ -e "$GATES/mended" ]'
    driver = project.start("map", script, "--count", "1")
    project.wait_for_ledger(1)
    driver.kill()
    project.open_gate()
    wait_for(lambda: not project.workers())
    project.open_gate("mended")
    project.cli("map", script, "--count", "1")
    assert project.ledger() == ["start", "start"]


DIES_WHILE_COPYING = """
import os, shutil, sys
from batchyard import Batch
if sys.argv[1] == "first":
    shutil.copyfile = lambda *paths: os._exit(9)
batch = Batch("copy")
batch.shell('touch "$d/x"', name=sys.argv[1], outputs={"d": f"out/{sys.argv[1]}/"})
batch.run()
"""


@pytest.mark.slow
@pytest.mark.parametrize("then", ["run", "clean"])
def test_no_hidden_copy_outlives_the_next_run(project, then):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other_disk:
        (project / "out").symlink_to(other_disk)
        project.python("-c", DIES_WHILE_COPYING, "first", status=9)
        assert os.listdir(other_disk) == [".first.batchyard-partial"]
        if then == "run":
            project.python("-c", DIES_WHILE_COPYING, "second")
        else:
            project.cli("clean", "--yes")
        assert os.listdir(other_disk) == ["second"] * (then == "run")


@pytest.mark.parametrize(
    ("script", "hint"),
    [
        ("cat $i", 'the path in $i has a space, at which the shell splits it; write "$i"'),
        ('mkdir "$d"', 'refuses one that exists; put rmdir "$d" before it'),
        ('/bin/true "${many[@]}"', 'the file "$many_file" has one item a line'),
        (
            "conda() { . <(echo 'echo $JAVA_NONESUCH'); }; conda activate bio",
            "move `conda activate` to the option setup",
        ),
        (
            "echo 'bad flag --x' >&2; seq 5000 >&2; exit 2",
            "| bad flag --x\n  | 1\n  | 2\n  | [...]",
        ),
    ],
)
def test_a_failure_names_its_likely_cause(project, capsys, script, hint):
    project.write("my reads.txt", "")
    params = {"many": ["x" * 200_000] * ("many" in script)}
    one_job(script, {"d": "d/"}, inputs={"i": "my reads.txt"}, params=params)
    assert hint in capsys.readouterr().err
