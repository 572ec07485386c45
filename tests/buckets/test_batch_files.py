"""URLs in batch files, sheets, globs and settings."""

import pytest

from batchyard import Batch, File, InvalidInput, Temp, read_sheet
from batchyard.readers import sheets


def with_servers(test):
    return pytest.mark.slow(pytest.mark.xdist_group("buckets")(test))


@with_servers
def test_a_glob_in_a_bucket_gives_a_job_for_each_match(project, bucket):
    for key in ("a.txt", "deep/b c.txt", ".hidden.txt", "other.csv"):
        bucket.put(f"in/{key}", key)
    arguments = ["map", 'cp "$file" "$out"', "--files", bucket / "in/**/*.txt"]
    arguments += ["--output", f"out={bucket / 'in/{stem}.copy.txt'}"]
    assert list(project.states(*arguments).values()) == ["succeeded"] * 2
    assert bucket.read("in/b c.copy.txt") == "deep/b c.txt"
    assert list(project.states(*arguments).values()) == ["reused"] * 2


@with_servers
def test_a_sheet_and_a_split_may_be_in_a_bucket(project, s3):
    s3.put("samples.csv", f"sample,reads\none,{s3 / 'one.txt'}\n")
    s3.put("one.txt", "a\nb\n")
    project.write("batchyard.toml", f'[targets.local]\nworkdir = "{s3 / "work"}"')
    project.write(
        "b.yaml",
        f"""
        jobs:
          split:
            each: {s3 / "samples.csv"}
            inputs: {{it: "{{reads}}"}}
            outputs: {{dir: {{temp: parts/}}}}
            run: split -l 1 "$it" "$dir/"
          shout:
            each: [{s3 / "samples.csv"}, {{files: {{from: split.dir}}}}]
            outputs: {{out: "{s3.url}/out/{{sample}}-{{stem}}"}}
            run: tr a-z A-Z < "$file" > "$out"
        """,
    )
    project.cli("run", "b.yaml")
    assert s3.contents("out/") == {"out/one-aa": "A\n", "out/one-ab": "B\n"}
    assert set(project.states("run", "b.yaml").values()) == {"reused"}


@with_servers
def test_a_sheet_is_read_from_the_web_within_its_limit(project, web, monkeypatch):
    web.put("s.csv", "a,b\n1,2\n")
    web.put("large.csv", b"a\n" * (2 << 20))
    assert read_sheet(web / "s.csv") == [{"a": "1", "b": "2"}]
    with pytest.raises(InvalidInput, match=r"absent\.csv: no such file"):
        read_sheet(web / "absent.csv")
    monkeypatch.setattr(sheets, "MOST_BYTES", 1 << 20)
    for web.validators in (True, False):
        with pytest.raises(InvalidInput, match="larger than the limit of 1 MiB"):
            read_sheet(web / "large.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": {"a": "ftp://127.0.0.1/a"}}, "is not an s3://, gs://, ssh:// or https:// URL"),
        ({"inputs": {"a": "gcs://b/a"}}, "write gs://"),
        ({"inputs": {"a": "s3:///a"}}, "does not begin with the name of a bucket"),
        ({"inputs": {"a": "http://[::1/x"}}, "is not a valid URL"),
        ({"inputs": {"a": "s3://b"}}, "is a whole bucket"),
        ({"inputs": {"a": "s3://b/../a"}}, "has . or .. in it"),
        ({"inputs": {"a": "s3://b/" + "a" * 1025}}, "longer than the 1,024 bytes"),
        ({"inputs": {"a": "https://127.0.0.1/a/"}}, "a web server cannot list a directory"),
        ({"inputs": {"a": File("https://me:hunter2@127.0.0.1/a")}}, "must not hold a user"),
        ({"outputs": {"a": "https://127.0.0.1/a"}}, "can only be read"),
        ({"outputs": {"a": "s3://b/"}}, "is a whole bucket"),
        ({"outputs": {"a": Temp("s3://b/a")}}, "a Temp takes a plain name"),
        ({"files": ["s3://b/a"]}, "make it an input"),
        ({"settings": {"workdir": "/scratch"}}, "is not a place in a bucket"),
    ],
)
def test_a_url_that_cannot_work_is_refused(project, arguments, message):
    batch = Batch("refused")
    batch.shell("true", **arguments)
    with pytest.raises(InvalidInput) as caught:
        batch.run()
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[buckets."s3://b"]\nanonymus = true', 'line 2: bucket "s3://b": there is no setting'),
        ('[buckets."s3://b"]\nanonymous = "yes"', "anonymous must be true or false"),
        ('[buckets."s3://b"]\nendpoint = "127.0.0.1"', "must begin with https://"),
        ('[buckets."s3://b"]\ncredentials_file = "absent"', "does not exist"),
        ('[buckets."s3://b/a"]\nanonymous = true', "is named for a whole bucket"),
        ("buckets = 1", "is named for a whole bucket"),
    ],
)
def test_wrong_settings_for_a_bucket_are_refused(project, monkeypatch, text, message):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9")
    project.write("batchyard.toml", text)
    batch = Batch("refused")
    batch.shell("true", inputs={"a": "s3://b/a"})
    with pytest.raises(InvalidInput) as caught:
        batch.run()
    assert message in str(caught.value)


@with_servers
def test_a_mistyped_url_in_an_optional_input_is_warned_of(project, bucket):
    bucket.put("a.fq", "a")
    project.write("s.csv", f"s,fq\na,{bucket / 'a.fq'}\nb,{bucket / 'b.fq'}\n")
    inputs = "{i: {path: '{fq}', optional: true}}"
    project.write("b.yaml", f"jobs: {{j: {{each: s.csv, inputs: {inputs}, run: ls}}}}")
    told = project.cli("run", "b.yaml", "-n").stderr
    assert f'row 3: "{bucket / "b.fq"}" does not exist' in told
    assert told.count("warning") == 1
