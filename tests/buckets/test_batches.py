"""Batches whose inputs and outputs are URLs."""

import os
import sys

import pytest

from batchyard import Batch, File, InvalidInput
from support import Project, ran, wait_for
from testbeds.buckets import SECRET

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]


def one_job(script, inputs=None, outputs=None, **options):
    batch = Batch("one")
    batch.shell(script, name="job", inputs=inputs, outputs=outputs, **options)
    return batch


def faults(batch):
    with pytest.raises(InvalidInput) as caught:
        batch.run()
    return str(caught.value)


def moves(*servers):
    kinds = ("download", "upload", "copy", "delete")
    return sum(server.relay.count(kind) for server in servers for kind in kinds)


def test_a_batch_across_all_stores_is_reused_without_moving_anything(project, s3, gcs, web):
    s3.put("ref.fa", "ref\n")
    s3.put("ref.fa.fai", "index\n")
    s3.put("reads/a 1", "a\n")
    s3.put("reads/deep/b", "b\n")
    web.put("notes.txt", "notes\n")

    def build():
        batch = Batch("across")
        first = batch.shell(
            """cat "$ref" "$ref.fai" "$reads"/a* "$reads/deep/b" "$notes" > "$all.txt"
            echo "$(basename "$notes") [$absent]" > "$all.n"
            mkdir "$parts/empty"; split -l 3 "$all.txt" "$parts/x"
            """,
            name="first",
            inputs={
                "ref": File(s3 / "ref.fa", suffixes=["", ".fai"]),
                "reads": s3 / "reads/",
                "notes": web / "notes.txt?signed=a/b",
                "absent": File(s3 / "absent", optional=True),
            },
            outputs={"all": File(gcs / "all", suffixes=[".txt", ".n"]), "parts": gcs / "parts/"},
        )
        last = batch.python(
            lambda files, out: out.write_text(files["x"].read_text() + files["y"].read_text()),
            name="last",
            inputs={"files": {"x": gcs / "parts/xab", "y": gcs / "all.n"}},
            outputs={"out": "last.txt"},
        )
        return batch, first, last

    assert ran(build()[0].run()) == {"first", "last"}
    assert gcs.read("all.txt") == "ref\nindex\na\nb\nnotes\n"
    assert project.read("last.txt") == "b\nnotes\nnotes.txt []\n"
    assert not (project / ".batchyard/across/work/downloads").exists()
    for server in (s3, gcs, web):
        server.relay.reset()
    batch, first, _ = build()
    assert batch.run().counts == {"reused": 2}
    assert build()[0].run(dry_run=True).counts == {"reused": 2}
    assert moves(s3, gcs, web) == 0
    assert [(url, url.stem) for url in first["parts"].files("*b")] == [(gcs / "parts/xab", "xab")]
    s3.put("ref.fa", "ref\n")
    assert not ran(build()[0].run())
    s3.put("reads/a 1", "A\n")
    assert ran(build()[0].run()) == {"first"}
    web.put("notes.txt", "other\n")
    assert ran(build()[0].run()) == {"first", "last"}
    gcs.delete("parts/xaa")
    assert ran(build()[0].run()) == {"first"}
    assert not [key for key in gcs.keys() if "kept" in key]  # noqa: SIM118


def test_a_shared_input_is_moved_once_and_many_are_listed_in_bulk(project, s3):
    s3.put("shared", "shared\n")
    for n in range(20):
        s3.put(f"in/{n}/x", f"{n}\n")

    def build():
        batch = Batch("many")
        for n in range(20):
            inputs = {"a": s3 / "shared", "b": s3 / f"in/{n}/x"}
            batch.shell('cat "$a" "$b" > "$o"', inputs=inputs, outputs={"o": s3 / f"out/{n}"})
        return batch

    build().run(parallel=4)
    assert s3.read("out/7") == "shared\n7\n"
    assert s3.relay.count("download", "shared") == 1
    s3.relay.reset()
    assert build().run().counts == {"reused": 20}
    assert [request.kind for request in s3.relay.requests] == ["list"]


def test_a_download_goes_when_its_last_reader_has_finished(project, s3):
    s3.put("a", "a")
    batch = Batch("tidy")
    first = batch.shell('readlink "$a" > "$o"', inputs={"a": s3 / "a"}, outputs={"o": "where"})
    batch.shell(
        'while [ -e "$(cat "$where")" ]; do sleep 0.02; done',
        inputs={"where": first["o"]},
        time="1m",
    )
    batch.run()
    assert "downloads" in project.read("where")


def test_save_within_a_service_is_a_copy_by_the_service(project, bucket):
    bucket.put("in/a.txt", "a")
    bucket.put("in/a.txt.i", "i")
    project.write("here.txt", "here")
    other = bucket.another()

    def build():
        batch = Batch("saves")
        batch.save(File(bucket / "in/a.txt", suffixes=["", ".i"]), other / "group/")
        batch.save(bucket / "in/", other / "whole/")
        batch.save("here.txt", other / "")
        return batch

    build().run()
    assert not bucket.relay.count("download")
    assert other.contents() == {
        **{f"{folder}/a.txt": "a" for folder in ("group", "whole")},
        **{f"{folder}/a.txt.i": "i" for folder in ("group", "whole")},
        "here.txt": "here",
    }
    assert bucket.keys() == ["in/a.txt", "in/a.txt.i"]
    assert not ran(build().run())
    bucket.put("in/a.txt", "b")
    batch = build()
    batch.save(bucket / "in/", "down/")
    assert len(ran(batch.run())) == 3
    assert (other.read("whole/a.txt"), project.read("down/a.txt")) == ("b", "b")


def test_what_we_did_not_write_is_moved_aside(project, bucket, capsys):
    def run(word, names):
        script = f'echo {word} > "$out"; for n in {names}; do echo {word} > "$folder/$n"; done'
        outputs = {"out": bucket / "out", "folder": bucket / "d/"}
        one_job(script, outputs=outputs | {"maybe": File(bucket / "m", optional=True)}).run()

    bucket.put("out", "theirs")
    bucket.put("m", "theirs too")
    run("one", "a b c")
    bucket.put("out", "edited")
    bucket.put("d/a", "edited")
    bucket.put("d/added", "added")
    run("two", "a b")
    assert bucket.contents() == {
        **dict.fromkeys(["out", "d/a", "d/b"], "two\n"),
        "out.kept-1": "theirs",
        "out.kept-2": "edited",
        "m.kept-1": "theirs too",
        "d.kept-1/a": "edited",
        "d.kept-1/added": "added",
    }
    said = capsys.readouterr().err
    assert f'"{bucket / "out"}" was not made here, so it was moved aside to' in said
    assert (
        f'was edited since it was made, so it was moved aside to "{bucket / "d.kept-1/a"}"' in said
    )


def test_an_object_that_appears_during_publishing_is_kept(project, bucket):
    relay = bucket.relay
    relay.on("upload", lambda request: bucket.put("out", "raced") or relay.serve(request), times=1)
    one_job('echo ours > "$out"', outputs={"out": bucket / "out"}).run()
    assert bucket.contents() == {"out": "ours\n", "out.kept-1": "raced"}


def test_a_failed_job_publishes_nothing(project, s3):
    one_job('echo one > "$out"', outputs={"out": s3 / "out"}).run()
    assert not one_job('echo two > "$out"; false', outputs={"out": s3 / "out"}).run(check=False).ok
    assert s3.contents() == {"out": "one\n"}


def test_an_output_that_could_not_be_written_is_published_by_the_next_run(project, s3, capsys):
    def build():
        return one_job('echo ran >> "$LEDGER"; echo x > "$out"', outputs={"out": s3 / "out"})

    s3.relay.on("upload", s3.denial, times=1)
    assert not build().run(check=False).ok
    assert f'"{s3 / "out"}": no permission to write it' in capsys.readouterr().err
    build().run()
    assert (s3.read("out"), project.ledger()) == ("x\n", ["ran"])


def test_an_input_that_changes_before_it_is_fetched_is_judged_again(project, s3):
    s3.put("a", "old")
    relay = s3.relay
    relay.on("download", lambda request: s3.put("a", "new") or relay.serve(request), times=1)

    def build():
        return one_job('cp "$a" "$out"', {"a": s3 / "a"}, {"out": "out"})

    build().run()
    assert project.read("out") == "new"
    assert not ran(build().run())


def test_a_job_that_writes_to_its_input_spoils_no_other(project, s3):
    s3.put("a", "pure")
    batch = Batch("spoilt")
    bad = batch.shell('echo dirt >> "$a"', inputs={"a": s3 / "a"}, allow_failure=True)
    batch.shell('ln -s "$a" "$out"', inputs={"a": s3 / "a"}, outputs={"out": "out"}, after=[bad])
    batch.run()
    assert f'its input "{s3 / "a"}" changed while it ran' in bad._report.failure.message
    assert project.read("out") == "pure"


def test_a_web_file_without_a_version_is_read_to_judge_it(project, web):
    web.validators = False
    web.put("a", "one")

    def run():
        return ran(one_job('cp "$a" "$out"', {"a": web / "a"}, {"out": "out"}).run())

    assert run() and not run()
    web.put("a", "two")
    assert run() and project.read("out") == "two"


def test_each_fault_has_its_own_message_before_anything_starts(project, bucket):
    bucket.put("data/reads.fq", "x")
    locked = bucket.another()
    bucket.relay.on("any", bucket.denial, locked.name)
    absent = f"{bucket.SCHEME}://no-such-bucket"
    inputs = {
        "typo": bucket / "data/reads.fastq",
        "folder": bucket / "data",
        "locked": locked / "a",
        "nowhere": f"{absent}/a",
    }
    batch = one_job('echo ran >> "$LEDGER"', inputs)
    bucket.put("full/theirs", "x")
    batch.shell("true", outputs={"o": bucket / "full/"})
    said = faults(batch)
    assert 'reads.fastq" does not exist, and no job makes it; did you mean "reads.fq"?' in said
    assert "there is a directory of that name, so end it in /" in said
    assert f'"{locked / "a"}": no permission to read it' in said
    assert f'there is no bucket "{absent}"' in said
    assert 'full/" would replace objects that this batch did not make' in said
    assert not project.ledger()


def test_staging_credentials_are_hidden_from_jobs(project, s3, monkeypatch):
    s3.put("a", "text\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"BATCHYARD_STAGING_{name}", os.environ[name])
        monkeypatch.delenv(name)
    one_job('env | cat "$a" - > "$out"', {"a": s3 / "a"}, {"out": s3 / "out"}).run()
    assert s3.read("out").startswith("text\n")
    stored = [path.read_bytes() for path in project.folder.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in data for data in [s3.get("out"), *stored])


def test_a_buckets_settings_reach_the_driver_and_the_job(project, s3, monkeypatch):
    s3.put("a", "text")
    s3.make_requester_pay()
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9")
    project.write(
        "batchyard.toml",
        f'[buckets."s3://"]\nendpoint = "{s3.relay.url}"\n[buckets."{s3.url}"]\nrequester_pays = true',
    )
    one_job('cp "$a" "$out"', {"a": s3 / "a"}, {"out": s3 / "out"}).run()
    assert s3.read("out") == "text"


SCRIPT = """
from batchyard import Batch
batch = Batch("gated")
batch.shell(
    '''echo ran >> "$LEDGER"; {wait}; cp "$a" "$out"; cp "$a" "$folder/x"; cp "$a" "$folder/y"''',
    name="job", inputs={{"a": "{url}/a"}}, outputs={{"out": "{url}/out", "folder": "{url}/d/"}},
)
batch.run()
"""
PUBLISHED = dict.fromkeys(["a", "out", "d/x", "d/y"], "text")


def test_a_job_outlives_its_driver_and_only_the_next_one_publishes(project, s3):
    s3.put("a", "text")
    project.write("x.py", SCRIPT.format(url=s3.url, wait=Project.WAIT))
    first = project.start("run", "x.py")
    project.wait_for_ledger(1)
    first.kill()
    first.wait()
    project.open_gate()
    wait_for(lambda: not project.workers())
    assert s3.keys() == ["a"]
    project.cli("run", "x.py")
    assert (s3.contents(), project.ledger()) == (PUBLISHED, ["ran"])


@pytest.mark.parametrize("answered", [False, True])
def test_a_driver_killed_while_it_publishes_repeats_nothing(project, s3, answered):
    s3.put("a", "text")
    project.write("x.py", SCRIPT.format(url=s3.url, wait="true"))
    arrived, released = s3.relay.hold("upload", answered, naming="d/y", times=1)
    first = project.start("run", "x.py")
    assert arrived.wait(60)
    first.kill()
    first.wait()
    released.set()
    project.cli("run", "x.py")
    assert (s3.contents(), project.ledger()) == (PUBLISHED, ["ran"])


@pytest.mark.parametrize("kind", ["download", "upload"])
def test_a_transfer_shows_its_progress_and_does_not_hold_up_a_cancel(project, s3, kind):
    s3.put("a", "text")
    project.write("batchyard.toml", '[buckets."s3://"]\nretries = 100')
    shown = "import batchyard.ui.display as d; d._FIRST_LINE_AFTER = d._LONGEST_SILENCE = 0.1"
    project.write("x.py", shown + SCRIPT.format(url=s3.url, wait="true"))
    s3.relay.fail(kind)
    driver = project.start("run", "x.py")
    assert any("; moved 0" in line for line in driver.stderr)
    driver.terminate()
    project.finish(driver, status=130)
    assert project.states("status") == {"job": "cancelled"}
    wait_for(lambda: not project.processes())
    s3.relay.reset()
    project.cli("run", "x.py")
    assert (s3.contents(), project.ledger()) == (PUBLISHED, ["ran"])


def test_a_batch_without_urls_imports_nothing_for_them(project):
    project.write("a", "a")
    program = """
        import sys
        from batchyard import Batch
        batch = Batch("plain")
        batch.save("a", "b")
        batch.run()
        print([m for m in sys.modules if m.endswith(("stores", "buckets", "remote", "boto3"))])
    """
    assert project.cli(project.write("x.py", program), command=[sys.executable]).stdout == "[]\n"


def test_a_name_that_no_object_can_have_fails_its_job_alone(project, s3, capsys):
    batch = Batch("names")
    odd = batch.shell("touch $out/$'a\\xff'", outputs={"out": f"{s3.url}/d/"})
    other = batch.shell('touch "$out"', outputs={"out": "other"})
    batch.run(check=False)
    assert (odd.reason, other.state) == ("setup", "succeeded")
    assert "is not UTF-8" in capsys.readouterr().err


def test_an_object_added_to_a_directory_output_stays_and_reruns_nothing(project, s3):
    def run(**options):
        return ran(one_job('echo a > "$d/x"', outputs={"d": s3 / "made/"}).run(**options))

    run()
    s3.put("made/x.idx", "added")
    assert (run(), run(force="job"), run()) == (set(), {"job"}, set())
    assert s3.read("made/x.idx") == "added"


def test_a_job_that_joins_a_run_sees_its_object_as_it_is_then(project, s3):
    def run(text):
        s3.put("in", "one")
        with (batch := Batch("joined")).start():
            batch.shell('cp "$i" "$o"', inputs={"i": s3 / "in"}, outputs={"o": "first"}).result()
            s3.put("in", text)
            batch.shell('cp "$i" "$o"', inputs={"i": s3 / "in"}, outputs={"o": "second"})
        return project.read("second")

    assert (run("one"), run("two")) == ("one", "two")
