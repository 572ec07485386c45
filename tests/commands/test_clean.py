"""`batchyard clean`, the revival of removed Temps, and `keep_temps=False`."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner

import batchyard.hail as hb
from batchyard import Batch, BatchFailed, BatchyardError, Temp
from batchyard.cli import main
from batchyard.journal.layout import Layout
from support import Project, ran, wait_for

pytestmark = pytest.mark.slow


def clean(*flags, answer=None, status=0):
    result = CliRunner().invoke(main, ["clean", *(flags or ["--yes"] * (answer is None))], answer)
    assert result.exit_code == status, (result.stderr, result.exception)
    return result


def stored(part):
    found = Path(".batchyard").glob(f"*/work/{part}/**/*")
    return sorted(path.name for path in found if path.is_file())


def chain(first='echo a > "$t"', ending="", other="", **options):
    """a -> b -> c through Temps, and `other`, which reads the Temp of a too."""
    batch = Batch("chain", **options)
    a = batch.shell(first, name="a", outputs={"t": Temp("a.txt")})
    copy = 'cat "$i" > "$t"'
    b = batch.shell(copy, name="b", inputs={"i": a["t"]}, outputs={"t": Temp("b.txt")})
    batch.shell(copy + ending, name="c", inputs={"i": b["t"]}, outputs={"t": "c.txt"})
    batch.shell(copy + other, name="other", inputs={"i": a["t"]}, outputs={"t": "other.txt"})
    return batch


def test_it_shows_what_would_go_and_removes_it_only_after_a_yes(project):
    chain().run()
    assert "4B  Temp outputs of 2 jobs" in clean("--dry-run").stderr
    assert "nothing was removed" in clean(answer="n\n").stderr
    assert "give --yes" in clean(answer="", status=2).stderr
    assert stored("temp") == ["a.txt", "b.txt"]
    [batch] = json.loads(clean("--json", answer="y\n").stdout)["batches"]
    assert [(row["kind"], row["count"], row["bytes"]) for row in batch["removed"]] == [
        ("temps", 2, 4)
    ]
    assert (stored("temp"), project.read("c.txt")) == ([], "a\n")
    assert "nothing to remove" in clean("-n").stderr


def test_cleaning_reruns_nothing_until_a_job_that_must_run_needs_a_chain_of_temps(project):
    chain().run()
    clean()
    assert chain().run(dry_run=True).counts == chain().run().counts == {"reused": 4}
    assert "but for Temps that were cleaned" in CliRunner().invoke(main, ["why", "a"]).stdout
    foreseen = {job.name: job.why for job in chain(ending=" # new").run(dry_run=True).jobs}
    assert foreseen == {
        "a": 'its Temp "a.txt" was removed, and "b" needs it',
        "b": 'its Temp "b.txt" was removed, and "c" needs it',
        "c": "script changed",
        "other": "",
    }
    run = chain(ending=" # new").run()
    assert {job.name: job.why for job in run.jobs} == foreseen
    assert run.counts == {"succeeded": 3, "reused": 1}
    assert project.states("status") == {job.name: job.state for job in run.jobs}
    assert not ran(chain(ending=" # new").run())


def test_a_revived_job_that_makes_other_bytes_reruns_all_that_read_them(project):
    first = 'echo a >> "$LEDGER"; wc -l < "$LEDGER" > "$t"'
    chain(first).run()
    clean()
    assert ran(chain(first, " # new").run()) == {"a", "b", "c", "other"}
    assert int(project.read("c.txt")) == int(project.read("other.txt")) == 2
    assert not ran(chain(first, " # new").run())


def test_a_revival_that_fails_skips_what_needs_it_and_keeps_published_outputs(project):
    first = 'test ! -e "$GATES/open"; echo a > "$t"'
    chain(first).run()
    clean()
    project.open_gate()
    assert chain(first, " # new").run(check=False).counts == {"failed": 1, "skipped": 3}
    assert chain(first).run().counts == {"reused": 4}


def test_a_revived_job_leaves_a_published_output_alone_that_it_makes_the_same(project):
    def batch(script):
        batch = Batch("both")
        both = batch.shell('echo | tee "$t" > "$p"', outputs={"t": Temp("t"), "p": "p"})
        batch.shell(script, name="reader", inputs={"t": both["t"]})
        return batch

    batch("true").run()
    before = os.stat("p").st_ino
    clean()
    assert len(ran(batch(":").run())) == 2
    assert os.stat("p").st_ino == before


def scattered(split, script='cat "$i" > "$o"'):
    batch = Batch("scatter")
    parts = batch.shell(split, name="split", outputs={"d": Temp("parts/")})["d"]
    batch.run()
    for part in parts.files("**/*.txt"):
        batch.shell(script, name=part.name, inputs={"i": part}, outputs={"o": f"out/{part.name}"})
    return batch


def test_a_removed_directory_still_lists_its_files_and_vouches_for_them(project):
    split = 'mkdir "$d/sub"; echo a > "$d/a.txt"; seq 99999 > "$d/sub/b.txt"; touch "$d/c"'
    scattered(split).run()
    clean()
    assert stored("temp") == []
    assert scattered(split).run().counts == {"reused": 3}
    assert scattered(split, 'cp "$i" "$o"').run().counts == {"succeeded": 3}


def test_one_program_is_never_given_an_outdated_list_of_a_cleaned_directory(project):
    project.write("name", "a")
    batch = Batch("listed")
    script, outputs = 'mkdir "$d/sub"; touch "$d/$(cat "$n")"', {"d": Temp("d/")}
    made = batch.shell(script, inputs={"n": "name"}, outputs=outputs)["d"]

    def listed():
        batch.run()
        return [path.name for glob in ("**", "**/") for path in made.files(glob)]

    assert listed() == ["a", "sub"]
    clean()
    with pytest.raises(BatchyardError, match="was removed after the run"):
        made.files()
    assert listed() == ["a", "sub"]
    project.write("name", "b")
    assert listed() == ["b", "sub"]


@pytest.mark.parametrize("reader", ["first", "second"])
def test_a_temp_stays_that_another_batch_reads_or_that_is_read_through_a_link(project, reader):
    batches = {"first": Batch("first"), "second": Batch("second")}
    shell = batches["first"].shell
    a = shell('echo a > "$t"', name="a", outputs={"t": Temp("a")})
    b = shell('ln -s "$i" "$t"', name="b", inputs={"i": a["t"]}, outputs={"t": Temp("b")})
    shell('echo c > "$t"', name="c", outputs={"t": Temp("c")})
    batches["first"].run()
    os.symlink(b["t"], "alias")
    batches[reader].shell('cat "$i"', inputs={"i": "alias" if reader == "first" else str(b["t"])})
    batches[reader].run()
    assert 'the Temps of "a": an output or an input links' in clean().stderr
    assert stored("temp") == ["a", "b"]


def test_jobs_planned_from_files_that_a_revived_job_no_longer_makes_are_not_trusted(project):
    split = 'echo >> "$LEDGER"; for n in $(seq $(wc -l < "$LEDGER")); do touch "$d/$n.txt"; done'
    scattered(split).run()
    clean()
    with pytest.raises(BatchFailed, match="made other files than those that jobs were planned"):
        scattered(split, 'cp "$i" "$o"').run()
    assert ran(scattered(split, 'cp "$i" "$o"').run()) == {"1.txt", "2.txt"}


def test_a_hail_job_that_only_depends_on_another_does_not_revive_it(project):
    def pipeline(second, third):
        batch = hb.Batch(name="hail")
        one = batch.new_job("one").command('echo one >> "$LEDGER"')
        one.command(f"echo data > {one.out}")
        batch.new_job("two").depends_on(one).command(f'echo {second} >> "$LEDGER"')
        batch.new_job("three").command(f'cat {one.out}; echo {third} >> "$LEDGER"')
        batch.run()

    pipeline("two", "three")
    clean()
    assert stored("temp") == [".attempt"] * 3
    pipeline("TWO", "three")
    assert project.ledger()[3:] == ["TWO"]
    pipeline("TWO", "THREE")
    assert sorted(project.ledger()[4:]) == ["THREE", "TWO", "one"]
    assert not list(project.folder.rglob("*.kept-*"))


def test_results_and_the_last_logs_stay_and_older_attempts_go(project):
    def batch(script):
        batch = Batch("logs")
        batch.shell(script, name="talk")
        return batch, batch.python(bytes, 3_000_000, name="large")

    batch("echo first; echo > junk; exit 1")[0].run(check=False)
    batch("echo second; echo > junk; exit 1")[0].run(check=False)
    clean()
    assert "junk" not in stored("attempts") and stored("attempts").count("stdout") == 1
    assert project.cli("logs", "talk").stdout == "second\n"
    batch("echo third")[0].run()
    clean()
    again, large = batch("echo third")
    run = again.run()
    assert (ran(run), run.jobs[0].log(), len(large.result())) == (set(), "third\n", 3_000_000)
    assert (stored("attempts"), len(stored("blobs"))) == (["stdout"], 1)


@pytest.mark.parametrize(
    "script",
    ['mv "$i/x" .', 'mv "$i/x" other; exit 1', 'mv "$x" .; echo more >> x; gzip x; exit 1'],
)
def test_a_failed_attempt_that_holds_a_moved_input_is_spared(project, script):
    project.write("data/x", "the only copy")
    batch = Batch("mover")
    batch.shell(script, name="mover", inputs={"i": "data/", "x": "data/x"})
    batch.shell("echo > junk; exit 1", name="litter")
    batch.run(check=False)
    assert 'job "mover" may have moved an input there' in clean().stderr
    assert {"x", "other", "x.gz"} & set(stored("attempts")) and "junk" not in stored("attempts")


def test_an_input_that_a_lost_attempt_has_moved_outlasts_the_run_and_clean(project, capsys):
    project.write("x", "the only copy")
    batch = Batch("mover", machine_retries=0)
    mover = batch.shell('mv "$x" .; kill -9 $PPID', name="mover", inputs={"x": "x"})
    batch.shell("echo > junk; kill -9 $PPID", after=[mover], always_run=True)
    batch.run(check=False)
    assert 'job "mover" may have moved an input there' in capsys.readouterr().err
    assert 'job "mover" may have moved an input there' in clean().stderr
    assert "x" in stored("jobs") and "junk" not in stored("jobs")


@pytest.mark.parametrize(("ending", "folder"), [("false", "attempts"), ("kill -9 $PPID", "jobs")])
def test_a_large_input_that_was_moved_before_it_was_hashed_is_spared(project, ending, folder):
    project.write("x", "the only copy")
    os.truncate("x", 1 << 30)
    os.utime("x", (0, 0))
    batch = Batch("mover", machine_retries=0)
    batch.shell(f'mv "$x" .; {ending}', inputs={"x": "x"})
    batch.run(check=False)
    clean()
    assert "x" in stored(folder)
    shutil.rmtree(".batchyard")


def test_a_file_moved_out_of_a_directory_is_spared_though_a_retry_saw_it_gone(project):
    project.write("data/x", "the only copy")
    os.utime("data/x", (0, 0))
    batch = Batch("mover")
    batch.shell('mv "$i/x" .', inputs={"i": "data/"})
    batch.run(check=False)
    clean()
    assert "x" in stored("attempts")


@pytest.mark.parametrize("keep_temps", [True, False])
def test_a_temp_that_a_published_output_links_to_stays(project, keep_temps):
    os.makedirs(".batchyard/links/work")
    os.mkdir("other-disk")
    os.symlink(project / "other-disk", ".batchyard/links/work/temp")
    batch = Batch("links", keep_temps=keep_temps)
    made = batch.shell('echo a > "$t"', name="made", outputs={"t": Temp("t")})
    batch.shell('ln -s "$t" "$o/link"', inputs={"t": made["t"]}, outputs={"o": "out/"})
    batch.run()
    assert "an output or an input links to them" in clean().stderr
    assert project.read("out/link") == "a\n"


def test_no_link_is_followed_out_of_the_workdir(project):
    project.write("data/x", "mine")
    batch = Batch("links")
    script = 'ln -s "$i" "$t"; ln -s "$i" "$d/link"'
    job = batch.shell(script, inputs={"i": "data/"}, outputs={"t": Temp("t/x/"), "d": Temp("d/")})
    batch.shell('ln -s "$i" link; exit 1', inputs={"i": "data/"})
    batch.run(check=False)
    (beside := Path(job["d"]).with_name("beside")).symlink_to(project / "data")
    clean()
    assert project.read("data/x") == "mine"
    assert [path for path in (project / ".batchyard").rglob("*") if path.is_symlink()] == [beside]


def test_an_edit_moved_aside_or_not_and_an_unfinished_checkpoint_stay(project):
    def batch():
        batch = Batch("mine")
        job = batch.shell('echo a > "$t"', outputs={"t": Temp("sub/t")})
        batch.shell('echo 5 > "$BATCHYARD_CHECKPOINT/step"; exit 1', name="long", checkpoint=True)
        batch.run(check=False)
        return job

    Path(batch()["t"]).write_text("edited")
    assert "they were altered" in clean().stderr
    batch()
    assert 'the checkpoint of "long"' in clean().stderr
    assert (stored("temp"), stored("checkpoints")) == (["t.kept-1"], ["step"])


def test_a_copied_project_has_no_claim_on_the_original_s_prefix_and_a_moved_one_has(tmp_path):
    def layout(folder):
        return Layout(str(tmp_path / folder), "batch")

    prefix = layout("original").prefix_in("s3://work")
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    assert layout("copy").prefixes() == []
    assert [layout("copy").prefix_in("s3://work")] == layout("copy").prefixes() != [prefix]
    (tmp_path / "original").rename(tmp_path / "moved")
    (tmp_path / "alias").symlink_to("moved")
    assert [layout(each).prefix_in("s3://work") for each in ("moved", "alias")] == [prefix] * 2


SLOW = f"""
jobs:
  make: {{outputs: {{t: {{temp: t}}}}, run: 'echo a > "$t"'}}
  use:
    inputs: {{t: {{from: make.t}}}}
    outputs: {{o: out}}
    run: |
      echo > junk; test -e "$GATES/second"
      echo use >> "$LEDGER"; {Project.WAIT}; cat junk "$t" > "$o"
"""


@pytest.mark.parametrize("has_driver", [True, False])
def test_a_running_job_keeps_its_files_and_its_inputs(project, has_driver):
    project.write("slow.yaml", SLOW)
    project.cli("run", "slow.yaml", status=1)
    project.open_gate("second")
    driver = project.start("run", "slow.yaml")
    project.wait_for_ledger(1)
    if not has_driver:
        driver.send_signal(signal.SIGKILL)
        driver.wait()
    assert "kept  temporary files" in clean().stderr
    assert (stored("temp"), stored("attempts")) == (["t"], [])
    if has_driver:
        project.open_gate()
        project.finish(driver)
    else:
        part = Batch("slow", keep_temps=False)
        made = part.shell('echo a > "$t"', name="make", outputs={"t": Temp("t")})
        part.shell(":", inputs={"t": made["t"]})
        assert part.run().counts == {"reused": 1, "succeeded": 1}
        assert stored("temp") == ["t"]
        project.open_gate()
        # Work that is done but not published holds nothing up.
        wait_for(lambda: clean() and not stored("temp"), seconds=20)
        project.cli("run", "slow.yaml")
    assert (project.read("out"), project.ledger()) == ("\na\n", ["use"])


def test_without_keep_temps_a_temp_goes_when_its_last_reader_has_succeeded(project):
    is_gone = '; until [ -z "$(find "$ROOT" -name b.txt)" ]; do sleep 0.02; done; test -e "$i"'
    options = {"keep_temps": False, "env": {"ROOT": str(project / ".batchyard/chain/work/temp")}}
    other = '; until [ -e "$ROOT/../../../../c.txt" ]; do sleep 0.02; done' + is_gone
    chain(other=other, time="1m", **options).run(parallel=2)
    assert stored("temp") == []
    assert not ran(chain(other=other, **options).run())
    assert ran(chain(ending=" # new", other=other, **options).run()) == {"a", "b", "c"}
    assert stored("temp") == []


def test_without_keep_temps_a_temp_stays_for_a_reader_that_failed_or_is_left_out(project):
    chain(keep_temps=False).run(only="c")
    assert stored("temp") == ["a.txt"]
    chain(other="; false", keep_temps=False).run(check=False)
    assert stored("temp") == ["a.txt"]


def test_the_temps_that_a_failed_job_reads_stay_until_it_succeeds_or_is_left_out(project):
    for way_out in ({}, {"only": "other"}):
        chain(ending="; false").run(check=False)
        told = clean().stderr
        assert 'the Temps of "b": "c" failed, and `debug` needs them' in told
        assert stored("temp") == ["b.txt"]
        assert "1 job did not succeed; a run makes the Temps" in told
        chain().run(**way_out)
        clean()
        assert stored("temp") == []


def test_without_keep_temps_readers_that_come_up_during_the_run_still_find_it(project):
    text = """
    defaults: {keep_temps: false}
    jobs:
      index: {outputs: {t: {temp: t}}, run: 'echo index | tee -a "$LEDGER" > "$t"'}
      split:
        inputs: {t: {from: index.t}}
        outputs: {d: {temp: parts/}}
        run: echo split >> "$LEDGER"; cp "$t" "$d/a"; cp "$t" "$d/b"
      work:
        each: {files: {from: split.d}}
        inputs: {t: {from: index.t}}
        outputs: {o: "out/{stem}"}
        run: cat "$file" "$t" > "$o"
    """
    project.write("late.yaml", text)
    project.cli("run", "late.yaml")
    assert (project.ledger(), stored("temp")) == (["index", "split"], [])
    assert set(project.states("run", "late.yaml").values()) == {"reused"}
    os.unlink("out/b")
    assert project.states("run", "late.yaml")["work/a"] == "reused"
    assert (project.read("out/b"), len(project.ledger())) == ("index\nindex\n", 4)


def test_a_driver_that_dies_during_a_revival_is_followed_by_one_that_adopts_it(project):
    text = f"""
    jobs:
      make:
        outputs: {{t: {{temp: t}}}}
        run: echo make >> "$LEDGER"; {Project.WAIT}; echo a > "$t"
      use: {{inputs: {{t: {{from: make.t}}}}, outputs: {{o: out}}, run: 'cp "$t" "$o"'}}
    """
    project.write("b.yaml", text)
    project.open_gate()
    project.cli("run", "b.yaml")
    clean()
    os.unlink("out")
    os.unlink(project.gates / "open")
    driver = project.start("run", "b.yaml")
    wait_for(lambda: len(project.ledger()) == 2)
    driver.kill()
    driver.wait()
    project.open_gate()
    project.cli("run", "b.yaml")
    assert (project.read("out"), project.ledger()) == ("a\n", ["make", "make"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("BATCHYARD_TEST_SEEDS", "3"))))
def test_whatever_is_cleaned_and_edited_all_outputs_agree_and_the_next_run_is_idle(project, seed):
    chance = random.Random(seed)
    reads = [chance.sample(range(job), min(job, chance.randint(1, 2))) for job in range(9)]
    edits = [0] * len(reads)

    def run():
        """Each job passes on its parents' lines, and adds one. Every other one's is random."""
        batch, jobs = Batch("random", keep_temps=seed % 2 == 0), []
        for job, parents in enumerate(reads):
            script = f"""# {edits[job]}
            {{ cat /dev/null "${{i[@]}}"; echo {job} {"$RANDOM$RANDOM" * (job % 2)}; }} > "$p"
            cp "$p" "$t/member"
            """
            routes = [[jobs[p]["t"] / "member", jobs[p]["p"]][(job + p) % 3 == 0] for p in parents]
            outputs = {"t": Temp("t/"), "p": f"out/{job}"}
            jobs.append(batch.shell(script, name=f"j{job}", inputs={"i": routes}, outputs=outputs))
        return batch.run(parallel=3, quiet=True)

    for _ in range(4):
        assert set(run().counts) <= {"succeeded", "reused"}
        lines = {
            line for path in (project / "out").iterdir() for line in path.read_text().split("\n")
        }
        assert len(lines - {""}) == len(reads)
        clean()
        assert not ran(run())
        for job in chance.sample(range(2, len(reads)), 3):
            edits[job] += 1
