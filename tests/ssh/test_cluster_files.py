"""What crosses the link, what stays on the cluster, and the jobs that use it."""

import json
import os
import random
import shutil

import pytest

from batchyard import Batch, InvalidInput, Temp
from support import ran
from testbeds.containers import Containers

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ssh")]

SIZE = 24 << 20


def test_an_input_goes_up_once_a_temp_stays_and_broken_transfers_resume(laptop):
    data = random.Random(0).randbytes(SIZE)
    for name in ("in", "twin"):
        (laptop / name).write_bytes(data)

    def run(ending=""):
        batch = Batch("b")
        inputs = {"a": "in", "b": "twin"}
        both = batch.shell('cat "$a" "$b" > "$t"' + ending, inputs=inputs, outputs={"t": Temp("t")})
        last = f'tail -c {SIZE} "$t" > "$o"'
        batch.shell(last, name="last", inputs={"t": both["t"]}, outputs={"o": "out"})
        before = dict(laptop.relay.moved)
        assert {job.attempts for job in batch.run().jobs} <= {0, 1}
        return [(laptop.relay.moved[way] - before[way]) / SIZE for way in ("up", "down")]

    laptop.relay.cut_at = {way: count + 0.8 * SIZE for way, count in laptop.relay.moved.items()}
    up, down = run()
    assert not laptop.relay.cut_at and (laptop / "out").read_bytes() == data
    assert 1 < up < 1.5 and 1 < down < 1.5
    assert max(run("; true")) < 0.1


def test_a_clusters_file_is_used_in_place_and_hashed_there(laptop):
    data = laptop.folder.parent / "it's there"
    (data / "ref/empty").mkdir(parents=True)
    (data / "ref/g.fa").write_text("ACGT\n")
    (data / "a.bam").write_bytes(bytes(SIZE))
    url = f"ssh://cluster{data}"
    jobs = {
        "make": {
            "each": {"files": f"{url}/*.bam"},
            "inputs": {"bam": f"{url}/a.bam", "ref": f"{url}/ref/"},
            "outputs": {"d": f"{url}/made/"},
            "run": 'mkdir "$d/$(cat "$ref/g.fa")"; cd "$d"/[AT]*; echo "$bam" > path',
        },
        "use": {
            "inputs": {"d": f"{url}/made/"},
            "outputs": {"o": "o"},
            "run": 'cat "$d"/*/* >"$o"',
        },
    }
    laptop.write("b.yaml", json.dumps({"jobs": jobs}))
    before = sum(laptop.relay.moved.values())
    laptop.cli("run", "b.yaml")
    assert laptop.read("o") == f"{data}/a.bam\n"
    os.utime(data / "a.bam")
    assert set(laptop.states("run", "b.yaml").values()) == {"reused"}
    was = (data / "ref/g.fa").stat()
    (data / "ref/g.fa").write_text("TTTT\n")
    os.utime(data / "ref/g.fa", ns=(was.st_atime_ns, was.st_mtime_ns))
    assert set(laptop.states("run", "b.yaml").values()) == {"succeeded"}
    assert os.listdir(data / "made") == ["TTTT"]
    assert sum(laptop.relay.moved.values()) - before < SIZE / 4
    refusal = laptop.cli("run", "b.yaml", "--on", "local", status=2).stderr
    assert 'lies on the cluster of target "cluster", and the job runs on "local"' in refusal


def test_an_edited_directory_is_made_again_and_what_a_job_moved_is_kept(laptop):
    data = laptop.folder.parent / "data"
    (data / "reads").mkdir(parents=True)
    for name in ("single", "reads/a", "reads/b"):
        (data / name).write_text("only copy\n")
    url = f"ssh://cluster{data}"

    def run(*moves):
        batch = Batch("b", allow_failure=True)
        batch.shell('echo made > "$d/f"', name="make", outputs={"d": f"{url}/made/"})
        for name, script in moves:
            inputs, outputs = {"i": f"{url}/{name}"}, {"o": name.strip("/")}
            batch.shell(script, name=name.strip("/"), inputs=inputs, outputs=outputs)
        return ran(batch.run())

    run(("single", 'mv "$i" x; false'), ("reads/", 'mv "$i/a" x || true; ls "$i" > "$o"'))
    (data / "made/f").write_text("edited\n")
    assert run() == {"make"} and (data / "made/f").read_text() == "made\n"
    assert not (laptop / "reads").exists(), "a retry has passed on what was left"
    laptop.cli("clean", "--yes")
    assert len(list(laptop.cluster.workdir.rglob("x"))) == 2


def test_workers_and_local_jobs_pass_files_and_values(laptop):
    laptop.configure(workers=2)
    laptop.write("in", "a\n")
    batch = Batch("mixed")
    script, last = 'cat "$i" > "$d/f"; echo "${FROM_PROFILE-no}" >> "$d/f"', "in"
    for on in ("local", "cluster", "local", "cluster"):
        last = batch.shell(script, inputs={"i": last}, outputs={"d": Temp("d/")}, on=on)["d"] / "f"
    texts = [
        batch.python(lambda n, f: f.read_text() * n, n, inputs={"f": last}) for n in (1, 10**5)
    ]
    batch.run()
    assert [job.result() for job in texts] == ["a\nno\nyes\nno\nyes\n" * n for n in (1, 10**5)]
    laptop.cluster.wait_until_idle()


def test_links_purges_and_writes_to_an_input_cost_nothing(laptop):
    (precious := laptop.folder.parent / "precious").mkdir()
    (precious / "f").write_text("mine\n")
    laptop.write("in", "a\n")

    def run(first):
        batch = Batch("b", allow_failure=True)
        link = f'ln -s {precious} "$d/link"; '
        batch.shell(link + first, name="bad", inputs={"i": "in"}, outputs={"d": "bad/"})
        made = batch.shell(link, name="make", outputs={"d": Temp("d/")})
        inputs = {"d": made["d"]}
        batch.shell('cat "$d/link/f" > "$o"', name="use", inputs=inputs, outputs={"o": "o"})
        return ran(batch.run())

    run('echo b >> "$i"; touch left; false')
    assert [file.name for file in laptop.folder.glob(".batchyard/b/work/attempts/**/left")] == [
        "left"
    ]
    assert run('cp "$i" "$d/copy"') == {"bad"}
    assert (laptop.read("bad/copy"), laptop.read("o")) == ("a\n", "mine\n")
    assert list(laptop.cluster.workdir.rglob("link"))
    laptop.cli("clean", "--yes")
    assert not list(laptop.cluster.workdir.rglob("link"))
    assert (precious / "f").read_text() == "mine\n"
    shutil.rmtree(laptop.cluster.workdir)
    (laptop / "o").unlink()
    assert run('cp "$i" "$d/copy"') == {"make", "use"}


def test_two_targets_share_a_cluster_and_a_renamed_ones_temps_are_made_again(laptop):
    there = laptop.folder.parent / "there"

    def run(maker):
        batch = Batch("b", keep_temps=True)
        made = batch.shell('echo a > "$t"', name="make", outputs={"t": Temp("t")}, on=maker)
        inputs, outputs = {"t": made["t"]}, {"o": f"ssh://{maker}{there}"}
        batch.shell('cp "$t" "$o"; echo "$t" >> "$LEDGER"', inputs=inputs, outputs=outputs)
        return ran(batch.run())

    other = laptop.cluster.target(laptop.variables, workdir=f"{there}.work")
    laptop.write("batchyard.toml", f"{laptop.read('batchyard.toml')}[targets.old]\n{other}")
    run("old")
    assert there.read_text() == "a\n" and laptop.ledger()[0].startswith(f"{there}.work/")
    laptop.edit("batchyard.toml", "targets.old", "targets.new")
    assert "make" in run("new")


def test_an_environment_travels_and_an_image_runs_there(laptop, channels):
    channels.add("tool", "1")
    with Containers(["podman"]) as bed:
        variables = [f"export {name}='{text}'" for name, text in bed.env.items()]
        laptop.configure(
            setup=variables, workdir=str(laptop.cluster.home), **bed.settings("podman")
        )
        laptop.write("in", "given\n")
        batch = Batch("b")
        batch.shell('tool > "$o"', conda="tool", outputs={"o": "a"})
        script = '(echo $IMAGE; cat "$i") > "$o"'
        batch.shell(script, image=bed.image("busybox"), inputs={"i": "in"}, outputs={"o": "b"})
        batch.run()
    assert (laptop.read("a"), laptop.read("b")) == ("tool 1\n", "busybox\ngiven\n")


def test_a_place_that_is_the_laptops_is_refused(laptop):
    batch = Batch("b")
    batch.shell("true", cwd="scripts")
    batch.shell("true", name="lost", inputs={"i": "ssh://clutser/a"})
    with pytest.raises(InvalidInput) as caught:
        batch.run()
    assert 'its cwd "scripts" must be an absolute path on login' in str(caught.value)
    assert 'batchyard.toml has no target "clutser" with a host' in str(caught.value)
