"""Cleaning a workdir in a bucket."""

import pytest

from batchyard import Batch, Temp
from support import ran

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]


def names(bucket):
    return sorted(key.rpartition("/")[2] for key in bucket.keys("work/"))


def run(bucket, ending="", **options):
    """The workdir is the jobs' own, so no target names it."""
    batch = Batch("far", settings={"workdir": bucket / "work"}, **options)
    script = 'echo said; mkdir "$d/sub"; echo a > "$d/a"; echo b > "$d/sub/b"; echo t > "$t"'
    split = batch.shell(script, name="split", outputs={"d": Temp("d/"), "t": Temp("t")})
    inputs = {"a": split["d"] / "a", "sub": split["d"] / "sub/", "t": split["t"]}
    script = 'cat "$a" "$sub/b" "$t" > "$out"' + ending
    batch.shell(script, name="join", inputs=inputs, outputs={"out": bucket / "work/published"})
    return ran(batch.run(check=False)), [url.name for url in split["d"].files("**/*")]


def test_temps_and_old_logs_go_and_what_is_published_or_another_s_stays(project, bucket):
    bucket.put("work/stranger", "x")
    run(bucket, "; echo old; false")
    run(bucket)
    assert f"Temp outputs of 1 job, in {bucket / 'work'}/far-" in project.cli("clean", "-y").stderr
    assert names(bucket) == ["published", "stdout", "stranger"]
    assert run(bucket) == (set(), ["a", "b"])
    assert run(bucket, "; true") == ({"split", "join"}, ["a", "b"])
    assert bucket.read("work/published") == "a\nb\nt\n"


def test_without_keep_temps_they_go_during_the_run(project, bucket):
    run(bucket, keep_temps=False)
    assert names(bucket) == ["published", "stdout"]
    assert run(bucket, keep_temps=False) == (set(), ["a", "b"])


def test_a_temp_stays_that_was_edited_or_added_to_or_that_another_batch_reads(project, s3):
    batch, jobs = Batch("far", settings={"workdir": s3 / "work"}), {}
    for name in ("edited", "added", "read", "plain"):
        outputs = {"t": Temp(f"sub/{name}"), "d": Temp("d/")}
        jobs[name] = batch.shell('echo a > "$t"', name=name, outputs=outputs)
    batch.run()

    def key(job, output):
        return str(jobs[job][output]).removeprefix(s3 / "").rstrip("/")

    s3.put(key("edited", "t"), "mine")
    s3.put(key("added", "d") + "/new", "mine")
    s3.put(key("plain", "t") + ".beside", "mine")
    other = Batch("other")
    other.shell("false", inputs={"i": str(jobs["read"]["t"])})
    other.run(check=False)
    told = project.cli("clean", "-y").stderr
    assert told.count("they were altered, in s3://") == 2
    assert 'the Temps of "read": another batch reads them' in told
    assert list(filter(None, names(s3))) == ["added", "edited", "new", "plain.beside", "read"]
