"""Results are shared through a store: between runs, projects and users."""

import json
import os
import shutil
from pathlib import Path

import pytest

from batchyard import Batch, InvalidInput, Temp
from batchyard.maintenance import cleaning
from batchyard.store import upkeep
from batchyard.store.store import Store
from support import BATCHYARD, Project, ran
from testbeds.slurm import Slurm

pytestmark = pytest.mark.slow


@pytest.fixture
def enter(project, monkeypatch):
    """Goes to a project of that name. All share one store."""

    def enter(name, store=project / "store"):
        project.write(f"{name}/batchyard.toml", f'store = "{store}"')
        project.write(f"{name}/in-{name}/ref.fa", "ACGT\n")
        monkeypatch.chdir(project / name)

    return enter


def cli(project, *arguments, **options):
    """In the project that was entered."""
    command = ["env", "-C", os.getcwd(), *BATCHYARD]
    return project.cli(*arguments, command=command, **options)


def chain(word="x", then="", **options):
    """Its names and folders are the project's own."""
    name = Path.cwd().name
    batch = Batch(name, store=True, **options)
    index = batch.shell(
        'echo indexing; mkdir "$o/empty"; cp "$fa" "$o/fa"; echo $RANDOM$RANDOM > "$o/salt"',
        name=f"index-{name}",
        inputs={"fa": f"in-{name}/ref.fa"},
        outputs={"o": Temp("index/")},
    )
    batch.shell(
        f'{then}\ncat "$index/salt" <(echo "$word") > "$o"; chmod +x "$o"',
        name="use",
        inputs={"index": index["o"]},
        params={"word": word},
        outputs={"o": f"out-{name}/result"},
    )
    return batch


def blobs(project):
    return list(project.folder.glob("store/v1/blobs/*/*"))


def test_another_project_takes_a_whole_chain_that_a_dry_run_foresees(project, enter):
    enter("a")
    chain().run()
    enter("b")
    assert chain().run(dry_run=True).counts == {"reused": 2}
    assert sorted(os.listdir()) == ["batchyard.toml", "in-b"]
    assert chain().run().counts == {"reused": 2}
    result = project / "b/out-b/result"
    assert result.read_text() == project.read("a/out-a/result")
    assert os.access(result, os.X_OK)
    [salt] = project.folder.glob("b/.batchyard/b/work/temp/*/*/index/salt")
    assert salt.resolve() in blobs(project)
    assert f'as job "use" of batch "a" in {project / "a"}' in cli(project, "why", "use").stdout
    assert cli(project, "logs", "index-b").stdout == "indexing\n"
    result.write_text("edited")
    assert not ran(chain().run())
    assert result.read_text() == project.read("a/out-a/result")
    assert project.read("b/out-b/result.kept-1") == "edited"


def test_a_param_that_changes_back_costs_nothing_in_the_projects_own_store(project):
    project.write("in-project/ref.fa", "ACGT")
    assert [len(ran(chain(word).run())) for word in "xyx"] == [2, 1, 0]
    cleaning.clean(chain()._layout, "project")
    assert chain("z").run(dry_run=True).counts == {"waiting": 1, "reused": 1}
    assert ran(chain("z").run()) == {"use"}
    assert ran(chain("z").run(force="use")) == {"use"}
    assert len(ran(chain("x", cache=False).run())) == 2
    assert not list(project.folder.rglob("*.kept-*"))


def noise(size):
    return os.urandom(size)


def test_replicates_stay_apart_also_when_the_journal_is_lost(enter):
    def results(*numbers):
        batch = Batch("b", store=True)
        jobs = [batch.python(noise, 300_000, name=f"sim/{number}") for number in numbers]
        return ran(batch.run()), [job.result() for job in jobs]

    enter("a")
    _, [first] = results(1)
    assert results(2)[0] == {"sim/2"}
    shutil.rmtree(".batchyard")
    names, [third] = results(3)
    assert names == {"sim/3"}
    enter("b")
    names, taken = results(1, 2, 3)
    assert (names, taken[0], taken[2], len(set(taken))) == (set(), first, third, 3)


def test_accepted_results_never_enter_the_store(project, enter):
    enter("a")
    project.write("a/out-a/result", "by hand")
    assert not ran(chain().run(accept="*"))
    assert not (project / "store").exists()


@pytest.mark.parametrize("part", ["blobs", "entries"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(project, enter, capsys, part):
    enter("a")
    chain().run()
    for path in project.folder.glob(f"store/v1/{part}/*/*"):
        path.chmod(0o644)
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert "2 damaged" in cli(project, "store", "verify", status=1).stdout
    enter("b")
    assert len(ran(chain().run())) == 2
    assert "its entry in the store is damaged" in capsys.readouterr().err
    enter("c")
    assert not ran(chain().run())


def test_a_store_that_cannot_be_used_fails_no_job(project, enter, capsys):
    enter("a", project.write("file", "") / "store")
    assert chain().run().counts == {"succeeded": 2}
    assert "was not left in the store" in capsys.readouterr().err
    enter("a", "ftp://host/store")
    with pytest.raises(InvalidInput, match="line 1: store must name a folder"):
        chain().run()


def test_prune_spares_what_a_running_batch_reads_and_a_pruned_temp_comes_back(project, enter):
    enter("a")
    chain().run()
    enter("b")
    with chain(then=f'echo began >> "$LEDGER"; {Project.WAIT}').start():
        project.wait_for_ledger(1)
        told = cli(project, "store", "prune", "--max-size", "0", status=None).stderr
        project.open_gate()
    assert "kept 1 result" in told
    assert (project / "b/out-b/result").exists()
    assert len(json.loads(cli(project, "store", "list", "--json").stdout)["entries"]) == 2
    assert "removed 0 results" in cli(project, "store", "prune", "--older-than", "1h").stdout
    assert "removed 2 results" in cli(project, "store", "prune", "--older-than", "0s").stdout
    assert not blobs(project)
    assert "index-b" in ran(chain().run())
    assert not list(project.folder.rglob("*.kept-*"))


def test_a_store_in_a_bucket_serves_local_outputs_and_urls(project, enter, bucket):
    def run(name):
        enter(name, bucket / "store")
        batch = chain()
        outputs = {"o": bucket / f"{name}/file", "d": bucket / f"{name}/folder/"}
        batch.shell('echo $RANDOM | tee "$o" > "$d/member"', outputs=outputs)
        return ran(batch.run())

    assert (len(run("a")), run("b"), run("b")) == (3, set(), set())
    assert project.read("b/out-b/result") == project.read("a/out-a/result")
    assert bucket.read("b/file") == bucket.read("b/folder/member") == bucket.read("a/file")
    store = Store(os.getcwd())
    assert [each.fault for each in upkeep.verify(store)] == ["", "", ""]
    assert len(upkeep.prune(store, None, 0, is_dry=False)[0]) == 3
    assert not bucket.keys("store/")


INDEX = """
jobs:
  {name}:
    store: true
    inputs: {{fa: ref.fa}}
    outputs: {{index: {{temp: ref.idx}}}}
    run: echo index >> "$LEDGER"; rev "$fa" > "$index"
  align:
    store: true
    inputs: {{index: {{from: {name}.index}}}}
    outputs: {{out: out}}
    run: echo {name} | cat "$index" - > "$out"
"""


@pytest.mark.xdist_group("slurm")
def test_a_second_users_project_gets_its_index_on_slurm(open_project, grace, lab, monkeypatch):
    project = open_project
    (store := project / "store").mkdir()
    os.chown(store, -1, lab)
    store.chmod(0o2770)
    settings = f'store = "{store}"\ndefault = "slurm"\n[targets.slurm]\nfile_wait = "0.1s"'
    for name in ("first", "second", "third"):
        project.write(f"{name}/batchyard.toml", settings)
        project.write(f"{name}/ref.fa", "ACGT\n")
        project.write(f"{name}/b.yaml", INDEX.format(name=name)).parent.chmod(0o777)
    project.edit("second/b.yaml", "  align:\n", "  align:\n    on: local\n")
    with Slurm() as slurm:
        slurm.folder.chmod(0o755)
        slurm.conf.chmod(0o644)
        monkeypatch.setenv("SLURM_CONF", str(slurm.conf))
        project.cli("run", "first/b.yaml")
        # This cluster cannot start a job as her, so her own job runs here.
        told = grace.cli("run", "second/b.yaml").stderr
        project.cli("run", "third/b.yaml")
    assert "1 succeeded, 1 reused" in told
    assert "warning" not in told
    assert (project.ledger(), project.read("second/out")) == (["index"], "TGCA\nsecond\n")
    assert {path.stat().st_gid for path in store.rglob("*")} == {lab}
    assert project.read("third/out") == "TGCA\nthird\n"
    made = json.loads(grace.cli("why", "second", "--json", before="cd second").stdout)["result"]
    assert (made["made_in"]["job"], made["provider_id"]) == ("first", "1")


def test_a_bucket_that_refuses_fails_no_job(enter, s3, capsys):
    enter("a", s3 / "store")
    s3.relay.fail("stat", 403)
    assert chain().run().counts == {"succeeded": 2}
    assert "cannot be taken from the store" in capsys.readouterr().err


def test_a_read_only_store_gives_copies_and_takes_nothing(open_project, grace):
    project = open_project
    for name in ("first", "second"):
        project.write(f"{name}/batchyard.toml", 'store = "../store"')
        project.write(f"{name}/ref.fa", "ACGT\n")
        project.write(f"{name}/b.yaml", INDEX.format(name=name)).parent.chmod(0o777)
    project.cli("run", "first/b.yaml")
    for folder, _, _ in os.walk(project / "store"):
        os.chmod(folder, 0o555)
    told = grace.cli("run", "second/b.yaml").stderr
    assert "1 succeeded, 1 reused" in told
    assert 'the result of "align" was not left in the store' in told
    [index] = project.folder.glob("second/.batchyard/b/work/temp/*/*/ref.idx")
    assert not index.is_symlink()
