"""What a Hail pipeline gains here, and what is refused or warned of."""

import asyncio
import concurrent.futures
import os
import subprocess
import warnings
from collections import deque
from pathlib import Path

import pytest

import batchyard.hail as hb
from support import Project

pytestmark = pytest.mark.usefixtures("project")


def noted(job, word):
    return job.command(f'echo {word} >> "$LEDGER"')


@pytest.mark.slow
def test_jobs_run_at_once(project):
    project.write(
        "x.py",
        """
        import batchyard.hail as hb
        b = hb.Batch(backend=hb.LocalBackend())
        for mine, other in ("ab", "ba"):
            wait = f'until [ -e "$GATES/{other}" ]; do sleep 0.01; done'
            b.new_job().timeout(60).command(f'touch "$GATES/{mine}"; {wait}')
        b.run()
        """,
    )
    assert set(project.states("run", "x.py", "-j", "2").values()) == {"succeeded"}


@pytest.mark.slow
def test_a_job_that_moves_or_deletes_inside_a_directory_leaves_the_original_alone(project):
    for name in ("one/a", "two/a", "file"):
        project.write(name, name)
    b = hb.Batch()
    mover, remover = b.new_job(), b.new_job()
    mover.command(f"mv {b.read_input('one')}/a {mover.o}; [ -L {b.read_input('file')} ]")
    remover.command(f"cd {b.read_input('two/.')}; rm a")
    b.write_output(mover.o, "moved")
    b.run()
    assert [(project / n).read_text() for n in ("one/a", "two/a", "moved")] == [
        "one/a",
        "two/a",
        "one/a",
    ]


def logged(sample):
    with open(os.environ["LEDGER"], "a") as ledger:
        print(sample, file=ledger)


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "same"])
def test_a_new_sample_reruns_no_other_however_jobs_are_named(project, name):
    def run(samples):
        b = hb.Batch()
        for sample in samples:
            j = b.new_job(name)
            j.command(f'tee -a "$LEDGER" < {b.read_input(project.write(sample, sample))} > {j.o}')
            b.new_job(name).command(f'echo " $(cat {j.o})" >> "$LEDGER"')
            b.new_python_job(name).call(logged, sample)
        b.run()
        return project.ledger_file.read_text()

    assert run("bc").count("b") == 3
    assert [run("abc").count(sample) for sample in "abc"] == [3, 3, 3]


@pytest.mark.slow
def test_a_job_that_makes_the_same_file_again_reruns_only_what_depends_on_it(project):
    def run(edit):
        b = hb.Batch()
        maker = b.new_job("maker")
        maker.command(f"echo same > {maker.same}; echo {edit} > {maker.other}")
        noted(b.new_job("reader").command(f"cat {maker.same}"), "reader")
        noted(b.new_job("follower").depends_on(maker), "follower")
        b.run()

    run(1), run(1), run(2)
    assert project.counts() == {"reader": 1, "follower": 2}


@pytest.mark.slow
def test_an_edited_function_runs_again(project):
    script = "import batchyard.hail as hb\ndef f(): print('one')\n"
    project.write("x.py", script + "b = hb.Batch(); b.new_python_job('j').call(f); b.run()")
    assert project.python("x.py").stdout == "one\n"
    project.edit("x.py", "one", "two")
    assert project.python("x.py").stdout == "two\n"


@pytest.mark.slow
def test_a_job_cannot_harm_what_it_reads(project):
    project.write("data/in", "mine\n")

    def run():
        b = hb.Batch()
        maker = b.new_job()
        noted(maker, "made").command(f"echo made > {maker.o}")
        for file in (b.read_input("data/in"), maker.o):
            b.new_job().command(f"touch {file}.index; rm {file}")
            b.new_job().command(f"echo more >> {file}")
        b.run()

    run(), run()
    assert (os.listdir("data"), project.read("data/in")) == (["in"], "mine\n")
    assert project.ledger() == ["made"]


@pytest.mark.slow
def test_a_second_run_may_use_the_files_and_results_of_the_first(project):
    b = hb.Batch()
    first, broken = b.new_job("a"), noted(b.new_job(), "broken").command("false")
    noted(first, "first").command(f"echo 1 > {first.o}")
    first.o.add_extension(".late")
    two = b.new_python_job().call(int, "2")
    with pytest.raises(subprocess.CalledProcessError):
        b.run()
    with pytest.raises(hb.BatchException, match="has been run"):
        broken.command("true")
    second = b.new_job("a")
    second.command(
        f"(basename {first.o}; cat {b.new_python_job().call(abs, two).as_str()}) > {second.o}"
    )
    b.write_output(first.o, "one")
    b.write_output(second.o, "two")
    b.run()
    assert (project.read("one"), project.read("two")) == ("1\n", "o.late\n2\n")
    assert project.counts() == {"first": 1, "broken": 1}


def test_a_batch_can_be_mended_after_a_dry_run_or_a_refusal(project, capsys):
    b = hb.Batch()
    j = noted(b.new_job("named"), "ran")
    b.run(dry_run=True, verbose=True)
    printed = capsys.readouterr()
    assert "echo ran" in printed.out and "would run named" in printed.err
    j.command(f"cat {b.read_input('late')}")
    with pytest.raises(hb.BatchException, match=r'test_behaviour.py, line \d+: job "named": input'):
        b.run()
    assert project.ledger() == []
    project.write("late", "printed\n")
    b.run()
    assert (project.ledger(), capsys.readouterr().out) == (["ran"], "printed\n")


def test_a_command_that_fails_ends_its_job(project):
    b = hb.Batch()
    noted(b.new_job().command("echo why >&2; (exit 7)"), "went on")
    with pytest.raises(subprocess.CalledProcessError) as raised:
        b.run()
    assert (raised.value.returncode, raised.value.stderr, project.ledger()) == (7, "why\n", [])


@pytest.mark.slow
def test_a_time_limit_holds_locally_and_the_first_failure_can_cancel_the_rest(project):
    b = hb.Batch(cancel_after_n_failures=1, default_cpu="250m")
    b.new_job().timeout(0.1).command(Project.WAIT)
    b.new_job().command(Project.WAIT)
    with pytest.raises(subprocess.CalledProcessError, match="1 failed, 1 cancelled") as raised:
        b.run()
    assert [job.reason for job in raised.value.run.failed] == ["timeout"]


def test_a_variable_stays_text(capsys):
    b = hb.Batch()
    b.new_job().command('echo "$TEXT"').env("TEXT", "a  $(b); 'c")
    b.run()
    assert capsys.readouterr().out == "a  $(b); 'c\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("j.command('exit 3')", 1, 'job "j" failed: exit code 3'),
        ("j.cpu('many')", 2, "x.py, line 3: cannot read 'many' as cpu"),
        ("j.timeout('soon')", 2, 'x.py, line 2: job "j": time:'),
        ("j.depends_on(j)", 2, "x.py, line 2: cycle detected"),
    ],
)
def test_an_error_that_nobody_catches_is_told_once_without_a_traceback(
    project, line, status, message
):
    start = "import batchyard.hail as hb\nb = hb.Batch(); j = b.new_job('j')\n"
    project.write("x.py", f"{start}{line}\nb.run()")
    stderr = project.python("x.py", status=status).stderr
    assert stderr.count(message) == 1 and "Traceback" not in stderr


@pytest.mark.slow
def test_local_means_local_unless_the_user_names_a_target(project, monkeypatch, capsys):
    far = '[targets.far]\nbackend = "local"\ndefaults.env.WHERE = "far"'
    project.write("batchyard.toml", f'default = "far"\n{far}')

    def where(backend):
        b = hb.Batch(backend=backend)
        j = b.new_job()
        b.write_output(j.command(f"printf %s ${{WHERE:-here}} > {j.o}").o, "where")
        return b.run(), project.read("where")

    assert where(hb.LocalBackend()) == (None, "here")
    assert where(None) == (None, "far")
    finished, place = where(hb.ServiceBackend())
    assert (finished.wait()["state"], finished.status()["n_jobs"], place) == ("success", 1, "far")
    monkeypatch.setenv("BATCHYARD_ON", "far")
    assert where(hb.LocalBackend()) == (None, "far")


def run_with(setter, value):
    b = hb.Batch()
    getattr(b.new_job(), setter)(value)
    b.run()


WARNED = {
    "tmp_dir": lambda: hb.LocalBackend(tmp_dir="scratch"),
    "billing_project": lambda: hb.ServiceBackend("lab"),
    "token": lambda: hb.ServiceBackend(token="t"),
    "gcs_bucket_allow_list": lambda: hb.ServiceBackend(gcs_bucket_allow_list=["b"]),
    "remote_tmpdir": lambda: hb.ServiceBackend(remote_tmpdir="/scratch"),
    "default_regions": lambda: hb.Batch(default_regions=["us-central1"]),
    "regions": lambda: hb.Batch().new_job().regions(["us-central1"]),
    "_secrets": lambda: setattr(hb.Batch().new_job(), "_secrets", []),
    "cpu": lambda: run_with("cpu", 4096),
    "memory": lambda: run_with("memory", "1Pi"),
    "wait": lambda: hb.Batch().run(wait=False),
    "open": lambda: hb.Batch().run(open=True),
    "callback": lambda: hb.Batch().run(callback="https://example.org/"),
    "delete_scratch_on_exit": lambda: hb.Batch().run(delete_scratch_on_exit=True),
    "cleanup_bucket": lambda: hb.BatchPoolExecutor(cleanup_bucket=False).shutdown(),
}


@pytest.mark.parametrize("name", WARNED)
def test_what_cannot_be_honoured_is_warned_of_by_name_at_the_users_line(name):
    with pytest.warns(hb.NotHonoured, match=f"^{name}") as caught:
        WARNED[name]()
    assert [warning.filename for warning in caught] == [__file__]


def test_what_asks_for_nothing_is_not_warned_of():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        b = hb.Batch(backend=hb.ServiceBackend(regions=hb.ServiceBackend.ANY_REGION))
        b.new_job().regions(None).always_copy_output(False).cpu(None).memory(None).storage("0Gi")
        b.run(wait=True, open=False, disable_progress_bar=True, delete_scratch_on_exit=False)


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("from_batch_id", lambda b: hb.Batch.from_batch_id(1)),
        ("build_python_image", lambda b: hb.build_python_image("name")),
        ("no option wiat", lambda b: b.run(wiat=False)),
        ("as memory", lambda b: b.new_job().memory("4 gigs")),
        ("inside text", lambda b: b.new_python_job().call(print, f"{b.read_input('a')}.bai")),
        ("cannot hold a resource", lambda b: b.new_job().env("A", b.read_input("a"))),
        ("inside text", lambda b: b.new_python_job().call(print, Path(b.read_input("a")))),
        ("must be an argument", lambda b: b.new_python_job().call(len, {b.read_input("a")})),
        ("must be an argument", lambda b: b.new_python_job().call(len, {b.read_input("a"): 1})),
        (
            "must be an argument",
            lambda b: (b.new_python_job().call(len, deque([b.read_input("a")])), b.run()),
        ),
        ("same batch", lambda b: b.new_job().depends_on([b.new_job()])),
        ("branching_factor", lambda b: hb.concatenate(b, [b.read_input("a")], None, 1)),
        ('lacks "fam"', lambda b: hb.plink_merge(b, [b.read_input_group(bed="a", bim="b")])),
        ("must be like", lambda b: b.new_job().declare_resource_group(g={"a": "../{root}"})),
    ],
)
def test_what_cannot_work_is_refused_by_name(message, mistake):
    with pytest.raises(hb.BatchException, match=rf"test_behaviour.py, line \d+: .*{message}"):
        mistake(hb.Batch())


@pytest.mark.slow
def test_the_executor_maps_in_order_and_passes_on_exceptions(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    with hb.BatchPoolExecutor(
        name="pool", backend=hb.ServiceBackend(), cpus_per_job="500m"
    ) as pool:
        assert list(pool.map(pow, range(5), [2] * 9, chunksize=2)) == [0, 1, 4, 9, 16]
        assert pool.submit(os.getenv, "OMP_NUM_THREADS").result() == "1"
        failing = pool.submit(int, "x", base=10)
        assert isinstance(failing.exception(), ValueError) and failing.done()
    with pytest.raises(RuntimeError, match="shutdown"):
        pool.submit(int)


def test_the_executor_times_out_cancels_and_serves_coroutines(project):
    project.write("batchyard.toml", '[targets.local]\nbackend = "local"\ncpu = 1')

    async def use(pool):
        held = await pool.async_submit(os.system, Project.WAIT)
        with pytest.raises(concurrent.futures.TimeoutError):
            await held.async_result(timeout=0.01)
        with pytest.raises(concurrent.futures.TimeoutError):
            next(pool.map(logged, ["timed out"], timeout=0.01))
        waiting = pool.submit(logged, "cancelled")
        assert await waiting.async_cancel() and waiting.cancelled()
        project.open_gate()
        assert await held.async_result() == 0
        return [result async for result in await pool.async_map(pow, [[2, 3], [2, 2]])]

    with hb.BatchPoolExecutor() as pool:
        assert asyncio.run(use(pool)) == [4, 9]
    assert project.ledger() == []
