"""Containers together with buckets and Slurm, and the examples in the docs."""

import re

import pytest

from batchyard import Batch, Temp
from support import REPOSITORY, ran
from testbeds.slurm import Slurm

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]


def test_a_batch_goes_from_s3_through_bare_images_to_gcs_and_is_reused(bed, project, s3, gcs):
    s3.put("texts/a.txt", "pear\napple\n")
    s3.put("texts/more/b.txt", "fig\n")

    def build():
        batch = Batch("across", settings=bed.settings("podman"))
        ordered = batch.shell(
            'sort "$first" "$more"/* > "$out"; if echo >> "$first"; then exit 1; fi',
            name="sort",
            inputs={"first": s3 / "texts/a.txt", "more": s3 / "texts/more/"},
            outputs={"out": Temp("sorted.txt")},
            image=bed.image("busybox"),
        )
        batch.python(
            lambda words, out: out.write_text(words.read_text().upper()),
            name="shout",
            inputs={"words": ordered["out"]},
            outputs={"out": gcs / "results/words.txt"},
            image=bed.image("python"),
        )
        return batch

    assert ran(build().run()) == {"sort", "shout"}
    assert gcs.contents("results/") == {"results/words.txt": "APPLE\nFIG\nPEAR\n"}
    assert s3.relay.count("download") == 2
    for bucket in (s3, gcs):
        bucket.relay.reset()
    assert build().run().counts == {"reused": 2}
    for bucket in (s3, gcs):
        assert bucket.relay.requests and not bucket.relay.count("download")
    s3.put("texts/more/b.txt", "date\n")
    assert ran(build().run()) == {"sort", "shout"}
    assert gcs.read("results/words.txt") == "APPLE\nDATE\nPEAR\n"


def test_a_secret_stays_out_of_a_bucket_workdir(batch_in, project, s3):
    project.write("batchyard.toml", f'[targets.local]\nworkdir = "{s3 / "work"}"\n')
    project.write("token", "correct-horse")
    batch = batch_in("podman", secrets={"T": "file:token"}, checkpoint=True, retries=1)
    job = batch.shell(
        'echo "said $T"; cd "$BATCHYARD_CHECKPOINT"; [ -e n ] || { echo > n; exit 1; }'
    )
    batch.run()
    stored = "".join(s3.contents().values())
    assert "said ***" in stored and "correct-horse" not in stored
    assert job.attempts == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_on_slurm_an_image_runs_in_apptainer_within_the_clusters_limits(
    bed, project, monkeypatch, workers
):
    project.write("token", "correct-horse")
    project.write("refs/genome", "ACGT")
    settings = {"image_cache": bed.settings("apptainer")["image_cache"]}
    batch = Batch("cluster", image=bed.image("busybox"), settings=settings)
    batch.shell(
        'echo "$APPTAINER_COMMAND ${#T} $(cat /ref/genome)" > "$out"; echo "said $T"',
        name="job",
        outputs={"out": "out"},
        mounts="refs:/ref:ro",
        secrets={"T": "file:token"},
    )
    hog = batch.shell("dd if=/dev/zero of=/dev/null bs=600M count=9", memory="200MiB")
    with Slurm(nodes=1, cgroups=True) as slurm:
        monkeypatch.setenv("SLURM_CONF", str(slurm.conf))
        batch.run(on="slurm", workers=workers, check=False)
        stored = [*slurm.folder.rglob("*"), *(project / ".batchyard").rglob("*")]
        assert not [path for path in stored if path.is_file() and b"-horse" in path.read_bytes()]
    assert (project.read("out"), hog.reason) == ("exec 13 ACGT\n", "memory")
    assert project.cli("logs", "job").stdout == "said ***\n"


@pytest.mark.parametrize(
    ("page", "name", "expected"),
    [
        ("containers.md", "printed", "first: a\n"),
        ("mounts-and-secrets.md", "seen.txt", "ACGT\n13 characters\n"),
    ],
)
def test_a_pages_example_runs(bed, project, page, name, expected):
    project.write("batchyard.toml", '[targets.local]\nengine = "podman"\n')
    (code,) = re.findall(
        r"(?s)```python\n(.*?)```", (REPOSITORY / "docs/guides" / page).read_text()
    )
    project.write("printed", project.python("-c", code).stdout)
    assert project.read(name) == expected


def test_a_container_reads_a_temp_that_lies_in_the_store(project, batch_in):
    for note in ("", "# changed", ""):
        batch = batch_in("podman", shell="sh")
        script = f'echo "text{note}" > "$o" {note}'
        made = batch.shell(script, name="made", outputs={"o": Temp("t")}, image="", store=True)
        batch.shell('cat "$i" > "$o"', inputs={"i": made["o"]}, outputs={"o": "out"})
        batch.run()
    assert (made.state, project.read("out")) == ("reused", "text\n")
    assert "image digest " in project.cli("why", "out").stdout


@pytest.mark.parametrize("engine", ["podman", "apptainer"])
def test_containers_pass_temps_through_a_workdir_outside_the_project(batch_in, project, engine):
    batch = batch_in(engine)
    first = batch.shell('echo kept > "$out"', outputs={"out": Temp("t")})
    batch.shell('cat "$t" > "$out"', inputs={"t": first["out"]}, outputs={"out": "out"})
    (project / ".batchyard/boxed").mkdir(parents=True)
    (project.folder.parent / "scratch").mkdir()
    (project / ".batchyard/boxed/work").symlink_to(project.folder.parent / "scratch")
    batch.run()
    assert project.read("out") == "kept\n"
