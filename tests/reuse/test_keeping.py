"""Results are kept through a move from another tool, a rename, and an input that went to tape."""

import contextlib
import json
import shutil
import sqlite3
import subprocess

import pytest

from batchyard import Batch, BatchyardError, InvalidInput, Temp
from batchyard.batch_file import load_batch
from batchyard.journal.rows import ADDED_IN_2, VERSION
from batchyard.maintenance import cleaning
from support import REPOSITORY, needs, ran

pytestmark = pytest.mark.slow


def pipeline(samples="a", *, index="index", align="align", note="", **options):
    """A Temp index that differs each time, a Temp for each sample, and a published file."""
    batch = Batch("b", **options)
    ref = batch.shell(f'echo $RANDOM$RANDOM > "$o" {note}', name=index, outputs={"o": Temp("ref")})
    for sample in samples:
        bam = batch.shell(
            'cat "$ref" "$fq" > "$o"',
            name=align and f"{align}/{sample}",
            inputs={"ref": ref["o"], "fq": f"{sample}.fq"},
            outputs={"o": Temp("bam")},
        )
        batch.shell(
            'cat "$bam" > "$o"',
            name=f"call/{sample}",
            inputs={"bam": bam["o"]},
            outputs={"o": f"res/{sample}"},
        )
    return batch


@pytest.fixture
def lab(project):
    for sample in "abc":
        project.write(f"{sample}.fq", sample)
    return project


def test_accepted_outputs_stay_until_something_above_them_changes(lab, capsys):
    lab.write("res/a", "by hand")
    pipeline().run(dry_run=True)
    told = capsys.readouterr().err
    assert 'would move aside "res/a"' in told
    assert "--accept" in told
    assert pipeline().run(dry_run=True, accept="call").counts == {"reused": 3}
    assert pipeline().run(accept="call").counts == {"reused": 3}
    assert ran(pipeline("ab").run(accept="*")) == {"index", "align/b", "call/b"}
    assert ran(pipeline("abc").run()) == {"align/c", "call/c"}
    assert "accepted by " in lab.cli("why", "res/a").stdout
    assert "call/a" in ran(pipeline(note="# edited").run())
    assert lab.read("res/a.kept-1") == "by hand"


def test_forcing_a_job_that_never_ran_reruns_the_accepted_jobs_below(lab):
    lab.write("res/a", "by hand")
    pipeline().run(accept="*")
    assert ran(pipeline().run(force="index")) == {"index", "align/a", "call/a"}


def test_a_harmless_edit_and_a_lost_journal_are_accepted(lab):
    pipeline().run()
    assert not ran(pipeline(note="# edited").run(accept="index"))
    assert not ran(pipeline(note="# edited").run())
    shutil.rmtree(lab / ".batchyard")
    assert not ran(pipeline().run(accept="*"))


def test_a_directory_is_refused_until_it_is_accepted_and_is_then_still_the_users(project):
    def run(text, **flags):
        batch = Batch("b")
        batch.shell(f'echo {text} > "$o/f"', name="job", outputs={"o": "out/"})
        return batch.run(**flags)

    project.write("out/f", "mine")
    with pytest.raises(InvalidInput, match="--accept"):
        run("one")
    assert not ran(run("one", accept="job")) | ran(run("one"))
    run("two")
    assert (project.read("out/f"), project.read("out.kept-1/f")) == ("two\n", "mine")


def count(out):
    out.write_text("made")
    return 7


def test_an_accepted_job_runs_when_its_return_value_is_needed(project):
    project.write("out", "mine")
    batch = Batch("b")
    job = batch.python(count, outputs={"out": "out"})
    assert not ran(batch.run(accept="*"))
    with pytest.raises(BatchyardError, match="was accepted"):
        job.result()
    reader = batch.python(str, job)
    batch.run(accept="*")
    assert reader.result() == "7"


@needs("bwa", "samtools", "bcftools")
def test_the_variants_example_made_by_hand_is_accepted_and_a_new_sample_runs_alone(project):
    shutil.copytree(REPOSITORY / "examples/variants", project.folder, dirs_exist_ok=True)
    sample, reads = project.read("samples.csv").split()[1].split(",")
    by_hand = f"""
        data=/usr/share/doc/samtools/examples; mkdir -p results scratch; cd scratch
        cp $data/ex1.fa ref.fa; samtools faidx ref.fa; bwa index ref.fa
        samtools view -bt ref.fa.fai $data/{reads} | samtools collate -Ou - | samtools fastq - > r.fq
        bwa mem -p ref.fa r.fq | samtools sort -o ../results/{sample}.bam
        cd ../results; samtools index {sample}.bam
        bcftools mpileup -f ../scratch/ref.fa {sample}.bam | bcftools call -mv -o {sample}.vcf
        grep -vc '^#' {sample}.vcf > calls.tsv; rm -r ../scratch
    """
    subprocess.run(["bash", "-ec", by_hand], check=True, capture_output=True)
    assert set(project.states("run", "variants.yaml", "--accept", "*").values()) == {"reused"}
    project.write("samples.csv", f"{project.read('samples.csv')}new,{reads}\n")
    states = project.states("run", "variants.yaml")
    others = {name for name, state in states.items() if state != "reused" and "new" not in name}
    assert others == {"index", "summary"}
    assert [path.name for path in project.folder.glob("results/*kept*")] == ["calls.tsv.kept-1"]


def test_renamed_jobs_keep_their_results_their_temps_and_their_readers(lab):
    pipeline(align=None).run()
    assert pipeline(index="ref", align=None).run(dry_run=True).counts == {"reused": 3}
    assert not ran(pipeline(index="ref", align=None).run())
    assert not ran(pipeline(index="genome", align="map").run())
    assert ran(pipeline("ab", index="genome", align="map").run()) == {"map/b", "call/b"}
    assert lab.read("res/a")[:-1] == lab.read("res/b")[:-1]
    assert "attempt 1, in run 1" in lab.cli("why", "genome").stdout


@pytest.mark.parametrize(
    ("script", "reader", "runs"),
    [("", "sum", False), ("", "other", True), ("", "", True), ("$BATCHYARD_JOB", "sum", True)],
)
def test_a_replicate_does_not_pass_for_a_renamed_job(project, script, reader, runs):
    def run(name, reader):
        batch = Batch("b")
        sim = batch.shell(f'echo {script} > "$o"', name=name, outputs={"o": Temp("t")})
        if reader:
            batch.shell('cp "$i" "$o"', inputs={"i": sim["o"]}, outputs={"o": reader})
        return ran(batch.run())

    run("sim/1", reader and "sum")
    assert ("sim/2" in run("sim/2", reader)) == runs


def test_an_input_that_is_gone_stops_only_the_jobs_that_must_run(lab, capsys):
    pipeline().run()
    (lab / "a.fq").unlink()
    assert ran(pipeline("ab").run()) == {"align/b", "call/b"}
    assert capsys.readouterr().err.count('"a.fq"') == 1
    survey = cleaning.clean(pipeline()._layout, "b")
    assert survey.kept == [
        'the Temps of "align/a": they could not be made again, as "a.fq" is gone'
    ]
    assert ran(pipeline().run(force="res/a")) == {"call/a"}
    run = pipeline("ab", note="# edited").run(check=False)
    assert [job.name for job in run.failed] == ["align/a"]
    assert "call/b" in ran(run)
    with pytest.raises(InvalidInput, match=r'"x\.fq" does not exist'):
        pipeline("x").run()


@pytest.mark.parametrize("was_cleaned", [False, True])
def test_clean_spares_such_temps_in_a_journal_of_version_1_too(lab, was_cleaned):
    batch = Batch("b")
    first = batch.shell('cp "$i" "$o"', inputs={"i": "a.fq"}, outputs={"o": Temp("x")}, name="x")
    batch.shell('cp "$i" "$o"', inputs={"i": first["o"]}, outputs={"o": Temp("y")}, name="y")
    batch.run()
    layout = batch._layout
    if was_cleaned:
        (lab / layout.temp("y") / "y").write_text("edited, so it stays")
        cleaning.clean(layout, "b")
    with contextlib.closing(sqlite3.connect(layout.journal)) as journal, journal:
        for job, record in journal.execute("SELECT id, record FROM jobs").fetchall():
            old = json.dumps(json.loads(record)[:10], separators=(",", ":")).encode()
            journal.execute("UPDATE jobs SET record = ? WHERE id = ?", (old, job))
    (lab / "a.fq").unlink()
    assert cleaning.survey(layout).kept == [
        f'the Temps of "{"xy"[was_cleaned]}": they could not be made again, as "a.fq" is gone'
    ]


def test_clean_spares_a_temp_whose_published_input_is_gone(lab):
    batch = Batch("b")
    batch.shell('cp "$i" "$o"', inputs={"i": "a.fq"}, outputs={"o": "mid"})
    batch.shell('cp "$i" "$o"', inputs={"i": "mid"}, outputs={"o": Temp("t")}, name="t")
    batch.run()
    (lab / "a.fq").unlink()
    (lab / "mid").unlink()
    cleaning.clean(batch._layout, "b")
    assert (lab / batch._layout.temp("t") / "t").read_text() == "a"


def test_a_glob_that_has_lost_files_says_so(lab, capsys):
    lab.write("b.yaml", 'jobs:\n  j:\n    each: {files: "*.fq"}\n    run: cat "$file"\n')
    load_batch("b.yaml").run()
    (lab / "b.fq").unlink()
    load_batch("b.yaml").run(quiet=True)
    assert '"*.fq" no longer matches "b.fq"' in capsys.readouterr().err


def draw(size):
    import os

    return os.urandom(size)


def test_a_call_that_goes_back_gets_its_earlier_result(project):
    def result(size, force=None, **options):
        batch = Batch("b")
        job = batch.python(draw, size, name="draw", **options)
        batch.run(force=force)
        return job.result()

    first, second = result(8), result(9)
    assert (result(8), result(9)) == (first, second)
    forced = result(8, force="draw")
    assert first != forced
    assert (result(9), result(8)) == (second, forced)
    cleaning.clean(Batch("b")._layout, "b")
    assert result(9) != second
    result(9, cache=False)
    assert result(8) != forced


def test_a_dry_run_counts_what_may_run_apart_and_by_group(lab, capsys):
    samples = [f"s{number}" for number in range(11)]
    for sample in samples:
        lab.write(f"{sample}.fq", sample)
    pipeline(samples).run()
    pipeline(samples, note="# edited").run(dry_run=True)
    told = capsys.readouterr().err
    assert "  align: 0 jobs would run, 11 more may\n" in told
    assert "b: 1 job would run, 22 more may, 0 would be reused" in told


def test_a_file_is_traced_after_clean_and_after_its_batch_has_changed(lab, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    pipeline(env={"MODE": "fast"}, secrets={"KEY": "env:TOKEN"}).run()
    cleaning.clean(pipeline()._layout, "b")
    pipeline(note="; false").run(check=False)
    told = lab.cli("why", "res/a", "--lineage").stdout
    assert told.startswith('"res/a" is still what was made\ncall/a: made by ')
    assert "        from index: made by " in told
    assert 'option env = {"MODE": "fast"}' in told
    assert not {"false", "hunter2", "TOKEN"} & set(told.replace(":", " ").replace('"', " ").split())
    lab.write("res/a", "edited")
    document = json.loads(lab.cli("why", "res/a", "--lineage", "--json").stdout)
    assert document["files"] == {"res/a": "changed"}
    call, align, index = document["jobs"]
    assert (call["parents"], align["parents"]) == ([align["id"]], [index["id"]])
    assert align["inputs"][1]["digest"].startswith("ca978112ca1bbdca")  # The SHA-256 of "a".
    assert "no job is known to have made" in lab.cli("logs", "a.fq", status=2).stderr


def test_a_journal_of_version_1_is_read_as_it_is_and_migrated_by_a_run(project):
    shutil.copytree(REPOSITORY / "tests/reuse/version_1", project.folder, dirs_exist_ok=True)
    journal = project / ".batchyard/b/journal.sqlite"
    journal.parent.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(journal)) as database:
        database.executescript(project.read("journal.sql"))
    before = journal.read_bytes()
    assert json.loads(project.cli("why", "copy", "--json").stdout)["result"] is None
    assert project.states("run", "b.yaml", "-n") == {"copy": "reused"}
    assert journal.read_bytes() == before
    assert project.states("run", "b.yaml") == {"copy": "reused"}
    assert 'cp "$i" "$o"' in project.cli("why", "out.txt", "--lineage").stdout
    with contextlib.closing(sqlite3.connect(journal)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (VERSION,)
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    assert tables >= {table.split()[0] for table in ADDED_IN_2}


def test_a_long_chain_of_renamed_calls_is_reused(project):
    def run(name):
        batch = Batch("b", isolate=False)
        job = 0
        for number in range(1100):
            job = batch.python(abs, job, name=f"{name}/{number}")
        batch.shell('echo "$n" > "$o"', params={"n": job}, outputs={"o": "out"})
        return batch.run().counts

    assert (run("old"), run("new")) == ({"succeeded": 1101}, {"reused": 1101})


def test_urls_are_accepted_and_may_be_gone_and_temps_in_a_bucket_survive_a_rename(project, s3):
    def run(name, *others, **flags):
        batch = Batch("b")
        first = batch.shell(
            'cp "$i" "$o/f"', name=name, inputs={"i": s3 / "raw"}, outputs={"o": Temp("d/")}
        )
        for folder in ("out", *others):
            outputs = {"o": s3 / f"{folder}/"}
            batch.shell('cp "$i/f" "$o"', name=folder, inputs={"i": first["o"]}, outputs=outputs)
        return ran(batch.run(**flags))

    project.write("batchyard.toml", f'[targets.local]\nworkdir = "{s3 / "work"}"')
    s3.put("raw", b"text")
    s3.put("out/f", b"by hand")
    assert run("old", accept="out") == set()
    assert run("old", "two") == {"old", "two"}
    assert run("new", "two") == set()
    s3.delete("raw")
    assert run("new", "two", "three") == {"three"}
    assert (s3.read("out/f"), s3.read("three/f")) == ("by hand", "text")
