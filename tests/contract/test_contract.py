"""What holds on every back end."""

import os
import signal
import time

import psutil
import pytest

from batchyard import Batch, Executor, File, Temp
from support import Project, is_alive, ran, wait_for

pytestmark = pytest.mark.slow

ODD = ["a;b", 'it\'s "q".txt', "x (1).mat", "-n", "$(id)", "größe 2"]

GATED = f"""
from batchyard import Batch
batch = Batch("gated")
parts = [
    batch.shell(
        '''echo "start $n" >> "$LEDGER"; {Project.WAIT}; echo "$n" > "$out"''',
        name=f"part/{{n}}", params={{"n": n}}, outputs={{"out": f"parts/{{n}}"}},
    )
    for n in range(2)
]
batch.shell(
    'echo gather >> "$LEDGER"; xargs cat < "$parts_file" > "$out"',
    name="gather", inputs={{"parts": [part["out"] for part in parts]}}, outputs={{"out": "all"}},
)
batch.run(parallel=2)
"""


def sleepers(site):
    listing = psutil.process_iter(["cmdline"])
    return {p.pid for p in listing if p.info["cmdline"] == ["sleep", "600"]} & site.processes()


def test_a_graph_runs_and_is_then_reused(site):
    site.write("words.txt", "b\na\n")

    def build():
        batch = Batch("graph")
        ordered = batch.shell(
            'sort "$words" > "$stem.txt"; wc -l < "$words" > "$stem.n"; cp "$words" "$folder/w"',
            inputs={"words": "words.txt", "extra": File("absent", optional=True)},
            outputs={"stem": Temp("sorted", suffixes=[".txt", ".n"]), "folder": "results/copy/"},
        )
        count = batch.python(
            lambda stem: int(stem.with_suffix(".n").read_text()),
            inputs={"stem": ordered["stem"]},
            **site.equipped,
        )
        batch.shell(
            'echo "$count" | cat - "$stem.txt" > "$out"',
            inputs={"stem": ordered["stem"]},
            params={"count": count},
            outputs={"out": "results/out.txt"},
        )
        return batch, count

    assert len(ran(build()[0].run())) == 3
    assert site.read("results/out.txt") == "2\na\nb\n"
    assert site.read("results/copy/w") == "b\na\n"
    batch, count = build()
    assert batch.run().counts == {"reused": 3}
    assert count.result() == 2


def test_odd_names_and_values_arrive_intact(site):
    for name in ODD:
        site.write(f"in/{name}", name + "\n")
    batch = Batch("odd")
    for name in ODD:
        batch.shell(
            'printf "%s\\n" "$value" | cat - "$file" > "$out"',
            name=name,
            inputs={"file": f"in/{name}"},
            params={"value": name},
            outputs={"out": f"out/{name}"},
        )
    batch.shell(
        '{ printf "%s\\n" "${#files[@]}" "${values[@]}"; cat "${files[@]}"; } > "$out"',
        inputs={"files": [f"in/{name}" for name in ODD]},
        params={"values": ODD},
        outputs={"out": "lists"},
        **site.equipped,
    )
    batch.run()
    assert [site.read(f"out/{name}") for name in ODD] == [f"{name}\n{name}\n" for name in ODD]
    assert site.read("lists").splitlines() == ["6", *ODD, *ODD]


def test_each_failure_has_its_reason_and_stays_small(site):
    def explode():
        raise KeyError("no such sample")

    batch = Batch("failures")
    piped = batch.shell(
        'echo why >&2; (exit 3) | gzip > "$out"', name="piped", outputs={"out": "piped.gz"}
    )
    below = batch.shell('cat "$x"', inputs={"x": piped["out"]})
    silent = batch.shell("true", outputs={"out": "never"})
    slow = batch.shell("sleep 600", time="1s")
    unprepared = batch.shell("true", setup="false")
    raised = batch.python(explode, **site.equipped)
    crashed = batch.python(lambda: os.kill(os.getpid(), signal.SIGSEGV), **site.equipped)
    fine = batch.python(lambda: "fine", **site.equipped)
    assert not batch.run(check=False).ok
    assert (piped.state, piped.reason, piped.exit_code) == ("failed", "exit", 3)
    assert not (site / "piped.gz").exists()
    assert below.state == "skipped"
    assert [silent.reason, slow.reason, unprepared.reason] == ["missing-output", "timeout", "setup"]
    assert (crashed.reason, crashed.exit_code) == ("exit", 139)
    with pytest.raises(KeyError, match="no such sample") as caught:
        raised.result()
    assert "in explode" in str(caught.value.__cause__)
    assert fine.result() == "fine"
    assert site.cli("logs", "piped").stdout == "why\n"


def test_a_retry_finds_its_checkpoint(site):
    batch = Batch("retried")
    job = batch.shell(
        'cd "$BATCHYARD_CHECKPOINT"; echo x >> n; [ "$(wc -l < n)" -eq 2 ]; cp n "$out"',
        outputs={"out": "n"},
        retries=1,
        checkpoint=True,
    )
    batch.run()
    assert (job.attempts, site.read("n")) == (2, "x\nx\n")


def test_a_job_gets_its_surroundings(site):
    site.write("scripts/say.sh", 'echo "$GREETING $PREPARED $BATCHYARD_CPUS $OMP_NUM_THREADS"')
    batch = Batch("surroundings")
    batch.shell(
        'sh scripts/say.sh > "$out"; ls >> "$out"',
        outputs={"out": "said"},
        files=["scripts/"],
        env={"GREETING": "hello"},
        setup="export PREPARED=$UNSET-yes",
        cpu=2,
    )
    batch.run(parallel=2)
    assert site.read("said") == "hello -yes 2 2\nscripts\n"


def test_a_huge_script_starts(site):
    batch = Batch("huge")
    batch.shell(
        "# padding\n" * 300_000 + 'echo "$v" > "$out"',
        params={"v": "v" * 300_000},
        outputs={"out": "o"},
    )
    batch.run()
    assert site.read("o") == "v" * 300_000 + "\n"


def test_an_executor_returns_values_output_and_tracebacks(site, capsys):
    def prepare(table):
        os.environ["SIZE"] = str(len(table))

    with Executor(initializer=prepare, initargs=[bytes(300_000)], **site.equipped) as executor:
        printed = executor.submit(lambda x: print("at work") or x + 1, 1)
        failed = executor.submit(lambda: 1 / 0)
        chunked = executor.map(lambda n: int(os.environ["SIZE"]) + n, range(2), chunksize=2)
    assert printed.result() == 2
    assert list(chunked) == [300_000, 300_001]
    assert isinstance(failed.exception(), ZeroDivisionError)
    assert "1 / 0" in str(failed.exception().__cause__)
    assert "at work" in capsys.readouterr().out


def test_a_python_job_gets_settings_nested_files_and_package_data(site):
    site.write("given.txt", "given")
    site.write("lab/word.txt", "packaged")
    module = """
        import pkgutil
        class CFG:
            rate = 1
        class Model:
            def describe(self): return CFG.rate, pkgutil.get_data("lab", "word.txt").decode()
    """
    site.write("lab/__init__.py", module)
    source = f"""
        import lab
        from batchyard import Batch, File

        def use(config):
            return *config["model"].describe(), config["file"].read_text()

        lab.CFG.rate = 22
        batch = Batch("settings", **{site.equipped!r})
        job = batch.python(use, {{"model": batch.python(lab.Model), "file": File("given.txt")}})
        batch.run()
        print(*job.result())
    """
    site.write("x.py", source)
    assert site.python("x.py").stdout == "22 packaged given\n"


def test_python_jobs_are_isolated_and_can_spawn_pools(site):
    site.write("lab.py", "import random\nrandom.seed(0)\ndef draw(): return random.random()")
    source = f"""
        import multiprocessing, random
        import lab
        from batchyard import Batch

        def draw(n):
            return lab.draw()

        def work():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return lab.draw(), *pool.map(draw, [0])

        batch = Batch("isolated", time="2m", **{site.equipped!r})
        jobs = [batch.python(work) for _ in range(3)]
        batch.run()
        print({{number for job in jobs for number in job.result()}} == {{random.Random(0).random()}})
    """
    site.write("x.py", source)
    assert site.python("x.py").stdout == "True\n"


def test_an_executors_call_can_be_cancelled_until_it_starts(site):
    def work(n):
        with open(os.environ["LEDGER"], "a") as ledger:
            print(n, file=ledger)
        while not os.path.exists(os.environ["GATES"] + "/open"):
            time.sleep(0.02)

    with Executor(**site.equipped) as executor:
        futures = [executor.submit(work, n) for n in range(40)]
        try:
            site.wait_for_ledger(1)
            kept = [n for n in reversed(range(40)) if not futures[n].cancel()]
        finally:
            site.open_gate()
    assert 0 < len(kept) < 40
    assert sorted(map(int, site.ledger())) == sorted(kept)
    assert [futures[n].result() for n in kept] == [None] * len(kept)


def test_jobs_outlive_their_driver_and_run_once(site):
    site.write("x.py", GATED)
    first = site.start("run", "x.py")
    site.wait_for_ledger(2)
    first.kill()
    first.wait()
    second = site.start("run", "x.py")
    wait_for(lambda: f"process {second.pid}" in site.cli("status").stdout)
    site.open_gate()
    site.finish(second)
    assert site.counts() == {"start 0": 1, "start 1": 1, "gather": 1}
    assert site.read("all") == "0\n1\n"


def test_jobs_that_finished_without_a_driver_are_collected(site):
    site.write("x.py", GATED)
    first = site.start("run", "x.py")
    site.wait_for_ledger(2)
    first.kill()
    first.wait()
    site.open_gate()
    wait_for(lambda: list(site.states("status").values()).count("succeeded") == 2)
    assert not (site / "parts/0").exists()
    assert set(site.states("run", "x.py").values()) == {"succeeded"}
    assert site.counts() == {"start 0": 1, "start 1": 1, "gather": 1}


def test_the_old_attempt_of_an_edited_job_is_cancelled(site):
    site.write("x.py", GATED)
    first = site.start("run", "x.py")
    site.wait_for_ledger(2)
    first.kill()
    first.wait()
    site.edit("x.py", Project.WAIT + '; echo "$n"', 'echo "new $n"')
    site.cli("run", "x.py")
    assert site.read("all") == "new 0\nnew 1\n"
    wait_for(lambda: not site.processes())


@pytest.mark.parametrize("how", ["ctrl-c", "sigterm", "cancel", "cancel without a driver"])
def test_cancelled_means_gone(site, how):
    site.write("all", "the earlier file")
    site.write("x.py", GATED.replace('echo "start $n" >>', "sleep 600 & echo $! >>"))
    driver = site.start("run", "x.py")
    site.wait_for_ledger(2)
    # The ids in the ledger may be a container's own.
    wait_for(lambda: len(sleepers(site)) == 2)
    children = sleepers(site)
    if how == "cancel without a driver":
        driver.kill()
        driver.wait()
    if how.startswith("cancel"):
        site.cli("cancel")
    else:
        driver.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGTERM)
    site.finish(driver, status=-9 if how == "cancel without a driver" else 130)
    assert not any(map(is_alive, children))
    assert set(site.states("status").values()) == {"cancelled"}
    assert site.read("all") == "the earlier file"


def test_each_retry_gets_the_next_memory_and_time(site):
    batch = Batch("growing")
    job = batch.shell(
        """case $BATCHYARD_TRY in 1) sleep 600;; 2) exit 104;; esac
        sleep 2.5; echo "$BATCHYARD_TRY $BATCHYARD_MEMORY_MIB" > "$out" """,
        outputs={"out": "out"},
        memory=["100MiB", "150MiB", "200MiB"],
        time=["2s", "2m"],
        retry_on=[104, "timeout"],
    )
    other = batch.shell("exit 3", retries=2, retry_on=[104, "timeout"], allow_failure=True)
    batch.run()
    assert site.read("out") == "3 200\n"
    assert (job.attempts, other.attempts) == (3, 1)


def test_a_log_is_published_whatever_the_outcome_and_reruns_nothing(site):
    def run(folder):
        batch = Batch("logged")
        batch.shell("echo out; echo err >&2", name="good", log=f"{folder}/good")
        batch.shell("echo try $BATCHYARD_TRY; false", name="bad", retries=1, log=f"{folder}/bad")
        batch.shell("true", name="quiet", log=f"{folder}/quiet")
        return ran(batch.run(check=False))

    site.write("logs/good", "mine")
    run("logs")
    logs = [site.read(f"logs/{name}") for name in ("good", "bad", "quiet", "good.kept-1")]
    assert logs == ["out\nerr\n", "try 2\n", "", "mine"]
    assert run("moved") == {"bad"}
    assert site.read("moved/good") == "out\nerr\n"


def test_a_module_brings_its_scripts_to_the_rows_of_a_sheet_that_a_job_makes(site):
    site.write("steps/scripts/double.sh", "echo $(($1 * 2))")
    site.write(
        "steps/m.yaml",
        """
        inputs: [numbers]
        jobs:
          double:
            each: {sheet: {input: numbers}}
            files: [scripts/]
            outputs: {o: "out/{n}"}
            run: sh scripts/double.sh "$n" > "$o"
        """,
    )
    site.write(
        "b.yaml",
        """
        include: {m: {file: steps/m.yaml, inputs: {numbers: {from: list.o}}}}
        jobs: {list: {outputs: {o: {temp: n.csv}}, run: (echo n; echo 21) > "$o"}}
        """,
    )
    site.cli("run", "b.yaml")
    assert site.read("out/21") == "42\n"
    assert set(site.states("run", "b.yaml").values()) == {"reused"}
