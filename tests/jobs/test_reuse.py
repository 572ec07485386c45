"""A job reruns when it must, and only then."""

import os
import shutil

import pytest

from batchyard import Batch, Temp
from batchyard.runtime.base import files
from support import ran

PIPELINE = """
from batchyard import Batch, Temp
import helpers

SCALE = 2

def unrelated():
    return "unrelated"

def measure(text, labels):
    return helpers.size(text) * SCALE, sorted(labels)

batch = Batch("pipeline")
first = batch.shell('head -n "$n" "$x" > "$o"', name="first", params={"n": 1},
                    inputs={"x": "in.txt"}, outputs={"o": Temp("first.txt")})
batch.shell('sh scripts/up.sh < "$x" > "$o"', name="upper", files=["scripts/"],
            inputs={"x": first["o"]}, outputs={"o": "out/upper.txt"})
size = batch.python(measure, name="size", inputs={"text": first["o"]}, params={"labels": {"a", "b", "c"}})
batch.python(unrelated)
batch.shell('echo "$size" > "$d/size"', name="note", params={"size": size}, outputs={"d": "out/note/"})
batch.run()
"""


@pytest.fixture
def pipeline(project):
    project.write("x.py", PIPELINE)
    project.write(
        "helpers.py",
        "def size(path):\n    return len(path.read_text())\n\ndef other():\n    return 1\n",
    )
    project.write("in.txt", "one\ntwo\n")
    project.write("scripts/up.sh", "tr a-z A-Z\n")
    assert len(rerun(project)) == 5
    return project


def rerun(project, *flags, **options):
    jobs = project.jobs("run", "x.py", *flags, **options)
    return {name: job["why"] for name, job in jobs.items() if job["state"] != "reused"}


@pytest.mark.slow
def test_what_does_not_matter_reruns_nothing(pipeline):
    for path in ("in.txt", "scripts/up.sh", "out/upper.txt", "out/note/size"):
        os.utime(pipeline / path, (1, 1))
    pipeline.write("scripts/__pycache__/x.pyc", "")
    pipeline.edit(
        "x.py", 'Batch("pipeline")', 'Batch("pipeline", cpu=0.5, memory="10M", retries=1)'
    )
    pipeline.edit("x.py", "batch.python(unrelated)\n", "")
    pipeline.edit("x.py", "first = ", "# A comment.\nbatch.python(unrelated)\nfirst = ")
    pipeline.edit("helpers.py", "return 1", "return 2")
    assert rerun(pipeline, env={"PYTHONHASHSEED": "77", "INHERITED": "new"}) == {}
    moved = pipeline.folder.with_name("moved elsewhere")
    shutil.copytree(pipeline.folder, moved)
    shutil.rmtree(pipeline.folder)
    pipeline.folder = moved
    assert rerun(pipeline) == {}


@pytest.mark.slow
def test_each_edit_reruns_just_what_it_must_and_says_why(pipeline):
    pipeline.edit("in.txt", "two", "2")
    assert rerun(pipeline) == {"first": 'input "in.txt" changed'}
    pipeline.edit("scripts/up.sh", "A-Z", "B-ZA")
    assert rerun(pipeline) == {"upper": 'file "scripts" changed'}
    pipeline.edit("x.py", "SCALE = 2", "SCALE = 3")
    assert rerun(pipeline) == {"size": "constant SCALE changed", "note": 'param "size" changed'}
    pipeline.edit("helpers.py", "path.read_text()", "path.read_bytes()")
    assert rerun(pipeline) == {"size": "helper helpers.size changed"}
    pipeline.edit("x.py", "head -n", "head  -n")
    assert rerun(pipeline) == {"first": "script changed"}
    (pipeline / "out/upper.txt").unlink()
    pipeline.write("out/note/size", "edited")
    assert rerun(pipeline) == {
        "upper": 'output "out/upper.txt" is missing',
        "note": 'output "out/note" was altered',
    }
    assert pipeline.read("out/note.kept-1/size") == "edited"
    pipeline.edit("x.py", '{"n": 1}', '{"n": 2}')
    assert set(rerun(pipeline)) == {"first", "upper", "size", "note"}


def everything(folder):
    return {
        path: files.stamp_of(path.lstat())
        for path in folder.rglob("*")
        if "pycache" not in str(path)
    }


@pytest.mark.slow
def test_a_dry_run_changes_nothing_and_says_why(pipeline):
    pipeline.edit("in.txt", "one", "uno")
    pipeline.edit("scripts/up.sh", "A-Z", "B-ZA")
    before = everything(pipeline.folder)
    assert rerun(pipeline, "--dry-run") == {
        "first": 'input "in.txt" changed',
        "upper": 'file "scripts" changed',
        "size": 'if what it reads from "first" turns out different',
        "note": 'if what it reads from "size" turns out different',
    }
    assert everything(pipeline.folder) == before


def test_a_first_dry_run_leaves_no_trace(project, capsys):
    batch = Batch("dry")
    batch.shell('date > "$o"', outputs={"o": "out/o"})
    batch.run(dry_run=True)
    assert "would run out/o: it has not succeeded before" in capsys.readouterr().err
    assert os.listdir() == []


def copy_batch(**options):
    batch = Batch("copy")
    batch.shell('cp -R "$x" "$o"', inputs={"x": "in"}, outputs={"o": "out"}, **options)
    return batch


def test_an_edit_that_keeps_size_and_time_is_noticed(project):
    path = project.write("in", "aaa")
    copy_batch().run()
    status = path.stat()
    path.write_text("bbb")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    copy_batch().run()
    assert project.read("out") == "bbb"


@pytest.mark.parametrize(
    "change",
    [
        {"env": {"A": "1"}},
        {"setup": "true"},
        {"shell": "sh"},
        {"strict": False},
        {"cwd": "."},
        {"cache": False},
    ],
)
def test_options_that_shape_a_job_rerun_it(project, change):
    project.write("in", "x")
    copy_batch().run()
    assert ran(copy_batch(**change).run()) == {"out"}


def test_a_large_input_is_read_once_however_many_jobs_and_runs_use_it(project, monkeypatch):
    project.write("data/large", "x" * 2 * files.SMALL)
    project.write("data/small", "1")
    reads, digest_file = [], files.digest_file
    monkeypatch.setattr(
        files, "digest_file", lambda path, status: reads.append(path) or digest_file(path, status)
    )
    monkeypatch.setattr("batchyard.runtime.base.files.is_racy", lambda changed, now: False)

    def run():
        batch = Batch("large")
        for n in range(3):
            batch.shell("true", name=f"j{n}", inputs={"data": "data/"})
        return ran(batch.run())

    assert len(run()) == 3
    assert not run()
    project.write("data/small", "2")
    assert len(run()) == 3
    assert reads.count(str(project / "data/large")) == 1


def test_identical_jobs_are_replicates(project):
    def run(count):
        batch = Batch("replicates")
        jobs = [batch.python(os.urandom, 8) for _ in range(count)]
        batch.run()
        return [job.result() for job in jobs]

    first = run(2)
    assert first[0] != first[1]
    assert run(3)[:2] == first


def test_a_job_that_is_absent_from_one_run_is_not_forgotten(project):
    def run(*names):
        batch = Batch("subset")
        for name in names:
            batch.shell('echo > "$o"', name=name, outputs={"o": Temp("o")})
        return ran(batch.run())

    assert [run("a", "b"), run("b"), run("c", "a", "b")] == [{"a", "b"}, set(), {"c"}]


def test_undoing_an_edit_that_failed_reruns_nothing(project):
    project.write("in", "x")
    copy_batch().run()
    assert not copy_batch(setup="false").run(check=False).ok
    assert not ran(copy_batch().run())


def test_an_input_that_changes_under_a_job_voids_the_attempt(project):
    project.write("in", "old")
    batch = Batch("void")
    job = batch.shell('cp "$x" "$o"; printf new > "$x"', inputs={"x": "in"}, outputs={"o": "out"})
    batch.run()
    assert (job.attempts, project.read("out")) == (2, "new")


def test_a_job_that_keeps_writing_to_its_input_fails(project, capsys):
    project.write("in", "")
    batch = Batch("void")
    job = batch.shell('echo x >> "$x"; touch "$o"', inputs={"x": "in"}, outputs={"o": "out"})
    batch.run(check=False)
    assert job.state == "failed"
    assert not (project / "out").exists()
    assert "must not write to its inputs" in capsys.readouterr().err


@pytest.mark.slow
def test_a_module_imported_by_a_computed_name_counts_too(project):
    project.write("plugin_a.py", "VALUE = 1\n")
    project.write(
        "x.py",
        """
        import importlib
        from batchyard import Batch
        batch = Batch("dynamic")
        job = batch.python(lambda kind: importlib.import_module("plugin_" + kind).VALUE, "a")
        batch.run()
        print(job.state, job.result())
    """,
    )
    printed = [project.python("x.py").stdout for _ in range(2)]
    project.write("plugin_a.py", "VALUE = 22\n")
    assert [*printed, project.python("x.py").stdout] == [
        "succeeded 1\n",
        "reused 1\n",
        "succeeded 22\n",
    ]


def test_a_file_that_we_did_not_write_is_moved_aside_and_named(project, capsys):
    project.write("in", "ours")
    project.write("out", "theirs")
    copy_batch().run()
    project.write("out", "edited")
    copy_batch().run()
    assert [project.read(name) for name in ("out", "out.kept-1", "out.kept-2")] == [
        "ours",
        "theirs",
        "edited",
    ]
    assert 'moved aside to "out.kept-2"' in capsys.readouterr().err
    project.write("in", "newer")
    copy_batch().run()
    assert not (project / "out.kept-3").exists()


def test_a_directory_output_is_replaced_whole(project):
    for name in ("first", "second"):
        batch = Batch("whole")
        batch.shell('touch "$d/$name"', params={"name": name}, outputs={"d": "d/"})
        batch.run()
    assert sorted(os.listdir()) == [".batchyard", "d"]
    assert os.listdir("d") == ["second"]


def test_an_output_that_links_to_a_changed_input_is_not_taken_for_edited(project):
    for text in ("first", "second"):
        project.write("in", text)
        batch = Batch("link")
        batch.shell(
            'ln -s "$x" "$o"; ln -s "$x" "$d/l"', inputs={"x": "in"}, outputs={"o": "o", "d": "d/"}
        )
        batch.run()
    assert sorted(os.listdir()) == [".batchyard", "d", "in", "o"]


def test_a_job_that_moves_its_input_says_where_it_is(project, capsys):
    project.write("in", "the only copy")
    batch = Batch("moves")
    batch.shell('mv "$x" "$o"', inputs={"x": "in"}, outputs={"o": "out"})
    batch.run(check=False)
    folder = capsys.readouterr().err.partition("logs and files: ")[2].splitlines()[0]
    assert project.read(f"{folder}/outputs/out") == "the only copy"
