"""What public pipelines and their libraries do beyond Hail's documented interface."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest

import batchyard.hail as hb
import batchyard.hail.fs as hfs
from batchyard.core.options import parse_options
from batchyard.core.retries import Budget
from batchyard.hail.backend import paid_by
from batchyard.readers.buckets import read_buckets

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.slow
def test_a_pipeline_and_its_library_run_with_hails_imports(project):
    project.write("library.py", "from hailtop.batch.job import BashJob\nfrom hailtop import fs")
    project.write(
        "x.py",
        """
        import hailtop.batch as hb
        import library
        b = hb.Batch(backend=hb.ServiceBackend())
        j = b.new_job("a b")
        assert isinstance(j, hb.batch.job.Job) and isinstance(j, library.BashJob)
        j.command(f'echo {j._token} >> "$LEDGER"; : {j.o}; echo x > $BATCH_TMPDIR/{j._dirname}/o')
        b.write_output(j.o, "out")
        print(b.run().wait(disable_progress_bar=True)["state"], library.fs.open("out").read())
        """,
    )
    for _ in range(2):
        assert project.cli("run", "--hail", "x.py").stdout == "success x\n\n"
    assert len(project.ledger()) == 1


@pytest.mark.slow
def test_a_python_job_and_its_library_import_hailtop(project):
    project.write("library.py", "import hailtop.fs as hfs\ndef size(p): return hfs.stat(p).size")
    project.write(
        "x.py",
        """
        import hailtop.batch as hb
        import library
        def text(path):
            from hailtop.fs import open
            return open(path).read()
        b = hb.Batch()
        for function in (library.size, text):
            result = b.new_python_job().call(function, b.read_input("given"))
            b.write_output(result.as_str(), function.__name__)
        b.run()
        """,
    )
    project.write("given", "abc")
    project.cli("run", "--hail", "x.py")
    assert (project.read("size"), project.read("text")) == ("3\n", "abc\n")
    assert "4 reused" in project.cli("run", "--hail", "x.py").stderr


def test_private_attributes_are_those_of_the_methods():
    b = hb.Batch(default_memory="highmem")
    j, k = b.new_job("same").cpu(2), b.new_job("same")
    assert (j._cpu, j._memory, j._preemptible, j._machine_type) == ("2", "highmem", None, None)
    j._cpu, j._memory, j._preemptible = "250m", "1Gi", False
    assert (j._cpu, j._memory, j._preemptible) == ("250m", "1Gi", False)
    assert [j._options[name] for name in ("cpu", "memory", "spot")] == [0.25, 1 << 30, False]
    assert j._token != k._token and j._dirname == f"same-{j._token}"
    asyncio.run(hb.LocalBackend().async_close())


@pytest.mark.slow
def test_google_batch_is_asked_for_the_machine_type_and_io(project):
    target = 'backend = "google-batch", project = "p", region = "us-east1", workdir = "gs://b/w"'
    project.write("batchyard.toml", f"targets.gcp = {{ {target} }}")
    project.write(
        "x.py",
        """
        import hailtop.batch as hb
        b = hb.Batch(backend=hb.ServiceBackend(remote_tmpdir="gs://another/tmp"))
        b.new_job().image("ubuntu").command("true")._machine_type = "n1-highmem-32"
        b.run()
        """,
    )
    env = {"STORAGE_EMULATOR_HOST": "http://127.0.0.1:9"}
    flags = ["--on=gcp", "-n", "--show-requests", "--json"]
    said = project.cli("run", "--hail", "x.py", *flags, env=env).stdout
    assert '"machineType":"n1-highmem-32"' in said and "--volume=/io" in said


def test_n_max_attempts_counts_the_first():
    job, budget = hb.Batch().new_job().n_max_attempts(2), Budget()
    options = parse_options(job._options)[0]
    assert [budget.spend("preempted", options) for _ in range(2)] == [0.0, None]


@pytest.mark.slow
def test_a_batch_is_cancelled_at_the_nth_failure(project, monkeypatch):
    monkeypatch.setenv("BATCHYARD_LOCAL_CPU", "1")
    b = hb.Batch(cancel_after_n_failures=3)
    for number in range(6):
        b.new_job().command(f'echo {number} >> "$LEDGER"; false')
    with pytest.raises(subprocess.CalledProcessError):
        b.run()
    assert len(project.ledger()) == 3


@pytest.mark.slow
def test_a_failed_jobs_files_are_copied_and_its_failure_stands(project):
    def run():
        b = hb.Batch()
        j = b.new_job("j").always_copy_output()
        j.command(f'echo half > {j.o}; [ -e "{project / "mended"}" ] || (exit 7); echo all > {j.o}')
        b.write_output(j.o, "out")
        b.new_job().command(f'cat {j.o} >> "$LEDGER"')
        b.new_job().always_run().command(f'echo "saw $(cat {j.o})" >> "$LEDGER"')
        b.run()

    with pytest.raises(subprocess.CalledProcessError) as failure:
        run()
    assert (failure.value.returncode, project.read("out")) == (7, "half\n")
    assert project.ledger() == ["saw half"]
    project.write("mended", "")
    run()
    assert (project.read("out"), sorted(project.ledger()[1:])) == ("all\n", ["all", "saw all"])


@pytest.mark.slow
def test_a_failed_python_jobs_files_are_copied_and_its_failure_stands(project):
    def run(divisor):
        b = hb.Batch()
        j = b.new_python_job("j").always_copy_output()
        j.call(lambda path: Path(path).write_text(f"by {divisor}"), j.o)
        b.write_output(j.o, "out")
        share = j.call(lambda: 6 // divisor)
        b.write_output(b.new_python_job("next").call(str, share).as_str(), "share")
        b.run()

    with pytest.raises(subprocess.CalledProcessError):
        run(0)
    assert (project.read("out"), (project / "share").exists()) == ("by 0", False)
    assert "ZeroDivisionError" in project.cli("logs", "j", "--stderr").stdout
    run(2)
    assert (project.read("out"), project.read("share")) == ("by 2", "3\n")


def test_who_pays_holds_for_the_named_buckets_and_only_meanwhile(project):
    backend = hb.ServiceBackend(gcs_requester_pays_configuration=("lab", ["a"]))
    with paid_by(backend._payer):
        paying = read_buckets(os.getcwd(), os.environ)
    assert paying == {"gs://a": {"requester_pays": True, "project": "lab"}}
    assert read_buckets(os.getcwd(), os.environ) == {}


@pytest.mark.slow
@pytest.mark.xdist_group("buckets")
def test_a_batch_and_the_file_functions_pay_for_a_bucket(project, gcs):
    def run(**options):
        b = hb.Batch(**options)
        b.write_output(b.read_input(gcs / "a"), "copy")
        b.run()

    gcs.put("a", "text")
    gcs.make_requester_pay()
    with pytest.raises(hb.BatchException, match="no permission"):
        run()
    run(requester_pays_project="payer")
    assert project.read("copy") == "text"
    assert hfs.stat(gcs / "a", requester_pays_config="payer").size == 4


def use_files(top):
    with hfs.open(f"{top}/d/a.txt", "w") as file:
        file.write("é\n")
    hfs.copy(f"{top}/d/a.txt", f"{top}/d/e/")
    hfs.copy(f"{top}/d", "down")
    hfs.copy("down/e/a.txt", f"{top}/d/a.txt")
    with hfs.open(f"{top}/d/e/a.txt", "rb") as file:
        assert file.read() == "é\n".encode()
    listed = [(each.path, each.size, each.is_dir()) for each in hfs.ls(f"{top}/d")]
    assert listed == [(f"{top}/d/a.txt", 3, False), (f"{top}/d/e", 0, True)]
    assert hfs.ls(f"{top}/*/*/a.*") == [hfs.stat(f"{top}/d/e/a.txt")]
    assert (hfs.is_dir(f"{top}/d"), hfs.is_file(f"{top}/d")) == (True, False)
    assert not hfs.exists(f"{top}/d/a")
    with pytest.raises(FileExistsError):
        hfs.open(f"{top}/d/a.txt", "x")
    hfs.remove(f"{top}/d/a.txt")
    for use in (hfs.open, hfs.stat, hfs.ls, hfs.remove):
        with pytest.raises(FileNotFoundError):
            use(f"{top}/d/a.txt")
    hfs.copy("down/a.txt", f"{top}/dd")
    hfs.rmtree(f"{top}/d")
    assert [each.path for each in hfs.ls(top)] == [f"{top}/dd"]


def test_the_file_functions_work_on_a_folder(project):
    use_files(str(project / "top"))


@pytest.mark.slow
@pytest.mark.xdist_group("buckets")
def test_the_file_functions_work_on_a_bucket(gcs):
    use_files(gcs / "top")
