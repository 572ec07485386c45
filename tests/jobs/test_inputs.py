"""Inputs that change, that jobs write to or beside, and the option `stage_in`."""

import os
import sys
from pathlib import Path

import pytest

from batchyard import Batch, File, Temp
from support import needs, ran


def message(job):
    return job._report.failure.message


@pytest.mark.parametrize(
    ("made", "read", "file"),
    [
        ("calls.txt", "calls.txt", "$i"),
        ("d/", "d/", "$i/calls.txt"),
        ("d/", "d/calls.txt", "$i"),
        ("d/calls.txt", "d/", "$i/calls.txt"),
    ],
)
def test_readers_of_a_file_that_a_job_has_altered_fail(project, capsys, made, read, file):
    batch = Batch("altered", retries=2)
    target = '"$o/calls.txt"' if made.endswith("/") else '"$o"'
    batch.shell(f"echo chr1 > {target}", name="make", outputs={"o": made})
    edit = f'echo x >> "$LEDGER"; sed -i s/chr// "{file}"'
    strip = batch.shell(edit, name="strip", inputs={"i": read}, allow_failure=True)
    copy = batch.shell(f'cp "{file}" "$o"', inputs={"i": read}, outputs={"o": "o"}, after=[strip])
    batch.run(check=False)
    altered = f'its input "{made.rstrip("/")}" was altered after job "make" made it'
    assert message(strip) == message(copy) == f'{altered}; the jobs that had it: "strip"'
    assert project.ledger() == ["x"] and not Path("o").exists()
    told = capsys.readouterr().err
    assert 'stage_in="copy"' in told and "trying" not in told


def test_a_member_of_a_directory_output_that_nobody_declared_is_found_altered(project):
    batch = Batch("altered")
    make = batch.shell('echo 1 > "$o/x"', name="make", outputs={"o": "d/"})
    rogue = batch.shell("sleep 0.05; echo 2 > d/x", cwd=".", after=[make])
    copy = batch.shell('cp "$i" "$o"', inputs={"i": "d/x"}, outputs={"o": "o"}, after=[rogue])
    batch.run(check=False)
    assert message(copy).endswith('after job "make" made it; no job had read it yet')


@pytest.mark.parametrize("read", ["in/x", "in/"])
def test_an_input_that_changes_and_changes_back_voids_the_attempt(project, read):
    project.write("in/x", "good\n")
    batch = Batch("back")
    script = """
        [ -e "$LEDGER" ] || echo bad > in/x
        cp in/x "$o"
        [ -e "$LEDGER" ] || echo good > in/x
        echo x >> "$LEDGER"
    """
    batch.shell(script, cwd=".", inputs={"i": read}, outputs={"o": "o"})
    batch.run()
    assert (project.read("o"), len(project.ledger())) == ("good\n", 2)


def test_a_file_that_comes_and_goes_in_a_directory_input_voids_the_attempt(project):
    project.write("in/x", "good\n")
    batch = Batch("back")
    script = """
        sleep 0.02; [ -e "$LEDGER" ] || echo stray > in/y
        cat in/* > "$o"; rm -f in/y; echo x >> "$LEDGER"
    """
    batch.shell(script, cwd=".", inputs={"i": "in/"}, outputs={"o": "o"})
    batch.run()
    assert project.read("o") == "good\n"


def test_an_input_that_is_touched_twice_is_accepted_with_a_warning(project, capsys):
    project.write("x", "")
    os.utime("x", (1e9, 1e9))
    batch = Batch("touch")
    job = batch.shell('sleep 0.02; touch "$i"', inputs={"i": "x"})
    linked = batch.shell('ln "$i" second; chmod 600 "$i"', inputs={"i": project.write("y", "")})
    batch.run()
    assert (job._report.attempts, linked._report.attempts) == (2, 1)
    assert "it holds the same bytes as before" in capsys.readouterr().err


def test_a_file_added_to_a_directory_output_stays_and_reruns_no_maker(project, capsys):
    def build(text="ACGT", **options):
        batch = Batch("added")
        batch.shell(f'mkdir "$d/s"; echo {text} > "$d/s/g.fa"', name="ref", outputs={"d": "ref/"})
        index = '[ -e "$r/s/g.fai" ] || cp "$r/s/g.fa" "$r/s/g.fai"; cp "$r/s/g.fai" "$o"'
        batch.shell(index, name="use", inputs={"r": "ref/"}, outputs={"o": "o"})
        return ran(batch.run(**options))

    assert (build(), build()) == ({"ref", "use"}, set())
    project.write("ref/.DS_Store", "")
    assert (build(), build(), build(force="ref")) == ({"use"}, set(), {"ref"})
    assert Path("ref/.DS_Store").exists() and not list(Path().glob("*.kept-*"))
    assert (build("TTTT"), build("TTTT"), project.read("o")) == ({"ref", "use"}, set(), "TTTT\n")
    kept = {str(path) for path in Path("ref.kept-1").rglob("*") if path.is_file()}
    assert kept == {"ref.kept-1/.DS_Store", "ref.kept-1/s/g.fai"}
    assert "what was added to it was moved aside" in capsys.readouterr().err
    project.write("ref/s/g.fa", "edited")
    assert "ref" in build("TTTT") and project.read("ref.kept-2/s/g.fa") == "edited"


@needs("samtools")
def test_a_bam_and_its_index_from_two_jobs_meet(project, capsys):
    project.write("a.sam", "@SQ\tSN:c\tLN:9\nr\t0\tc\t1\t9\t1M\t*\t0\t0\tA\tI\n")

    def build(**options):
        batch = Batch("bam")
        bam = batch.shell(
            'samtools sort -o "$o" "$i"', inputs={"i": "a.sam"}, outputs={"o": Temp("a.bam")}
        )["o"]
        index = batch.shell(
            'samtools index "$i" "$o"', inputs={"i": bam}, outputs={"o": Temp("a.bam.bai")}
        )["o"]
        batch.shell(
            'samtools view -c "$bam" c > "$o"',
            inputs={"bam": bam, "bai": index},
            outputs={"o": "n"},
            **options,
        )
        return batch.run(check=False)

    assert not build().ok
    assert 'stage_in="link" puts them side by side' in capsys.readouterr().err
    assert build(stage_in="link").ok and project.read("n") == "1\n"


@pytest.mark.parametrize("how", ["link", "copy"])
def test_inputs_with_one_name_stay_apart_each_with_its_own_index(project, how):
    for name in ("t/a.bam", "t/a.bai", "n/a.bam", "n/a.bai", "t/g.fa", "t/g_x", "n/g.fa", "n/g_x"):
        project.write(name, name + "\n")
    batch = Batch("apart", stage_in=how)
    batch.shell(
        'for b in "${bams[@]}"; do cat "$b" "${b%bam}bai"; done > "$o"; '
        'cat "$t.fa" "${t}_x" "$n.fa" "${n}_x" >> "$o"; echo "[$none]" >> "$o"',
        inputs={
            "bams": ["t/a.bam", "n/a.bam"],
            "indexes": {"n": "n/a.bai", "t": "t/a.bai"},
            "t": File("t/g", suffixes=[".fa", "_x"]),
            "n": File("n/g", suffixes=[".fa", "_x"]),
            "none": File("absent", optional=True),
        },
        outputs={"o": "o"},
    )
    batch.run()
    expected = "t/a.bam t/a.bai n/a.bam n/a.bai t/g.fa t/g_x n/g.fa n/g_x []"
    assert project.read("o").split() == expected.split()


def test_stage_in_leaves_a_named_pipe_where_it_is(project):
    os.mkfifo(project / "pipe")
    batch = Batch("b", stage_in="link")
    batch.shell('[ -p "$i" ]', inputs={"i": "pipe"})
    assert batch.run().ok


def test_a_function_may_edit_a_copy(project):
    def strip(file):
        file.write_text(file.read_text().upper())
        return file.name, file.read_text()

    project.write("x.txt", "abc").chmod(0o444)
    batch = Batch("copy")
    job = batch.python(strip, inputs={"file": "x.txt"}, stage_in="copy")
    batch.run()
    assert (job.result(), project.read("x.txt")) == (("x.txt", "ABC"), "abc")


@pytest.mark.slow
def test_debug_lays_the_inputs_out_as_the_job_had_them(project):
    project.write("a/x", "1")
    project.write("b.yaml", "jobs: {j: {stage_in: copy, inputs: {i: a/x}, run: 'false'}}")
    project.cli("run", "b.yaml", status=1)
    script = 'echo \'echo 2 > "$i"; echo "got $(cat "$i")"\' | "$0" -m batchyard debug j'
    assert "got 2" in project.cli("-c", script, sys.executable, command=["sh"]).stdout
    assert project.read("a/x") == "1"
