"""`debug` on this machine, through a real terminal."""

import os
import shutil
import subprocess

import pytest

from batchyard import Batch, File, Temp
from inspecting.commands import printed
from support import BATCHYARD, wait_for
from terminal import Terminal

pytestmark = pytest.mark.slow

SHELL, PDB = "(debug) $ ", "(Pdb) "
ODD = ["a;b", 'it\'s "q".txt', "$(id)", "größe 2"]


def failed(script="false", **options):
    batch = Batch("b")
    batch.shell(script, name="job", **options)
    assert not batch.run(check=False, quiet=True).ok


def piped(lines, *arguments, status=0):
    command = [*BATCHYARD, "debug", *(arguments or ["job"])]
    done = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def leftovers(project):
    return list((project / ".batchyard").glob("*/work/debug/*"))


def test_a_shell_has_the_attempts_variables_files_and_setup(project):
    project.write("in.txt", "text\n")
    project.write("scripts/tool.sh", "echo from the tool")
    failed(
        'echo half > "$out"; greet; grep absent "$text" | cat; echo not reached',
        inputs={"text": "in.txt", "extra": File("nowhere", optional=True)},
        outputs={"out": "results/out.txt"},
        params={"odd": ODD, "table": {"k": "v"}, "n": 7},
        files=["scripts/"],
        env={"COLOUR": "blue"},
        setup="greet() { echo hello; }",
        cpu=2,
    )
    with Terminal("debug", "job") as terminal:
        greeting = terminal.expect(SHELL)
        assert 'attempt 1, in run 1 on "local", failed' in greeting
        assert "${odd[@]}: 4 items" in greeting
        assert terminal.ask('printf "%s\\n" "${odd[@]}"').splitlines() == ODD
        asked = 'echo "$n ${table_keys[0]} $COLOUR $BATCHYARD_CPUS $BATCHYARD_JOB [$extra]"'
        assert terminal.ask(asked) == "7 k blue 2 job []\n"
        assert terminal.ask('cat "$text"; sh scripts/tool.sh') == "text\nfrom the tool\n"
        assert terminal.ask('job; echo "ended $?"') == "hello\nended 1\n"
        terminal.ask('sed -i.old s/absent/text/ "$BATCHYARD_SCRIPT"')
        assert "not reached" in terminal.ask("job")
        assert "+ greet" in terminal.ask("job -x")
        assert terminal.finish("exit") == 0
    assert not (project / "results/out.txt").exists()
    assert not leftovers(project)
    assert not project.processes()


def test_ctrl_c_ends_the_script_and_not_the_shell(project):
    # One long process: bash forgets an interrupt that comes just as a short one ends well.
    waiter = "import time; print('begun', flush=True); time.sleep(600)"
    failed('[ -e "$GATES/again" ]; python3 -c "$waiter"', params={"waiter": waiter})
    project.open_gate("again")
    with Terminal("debug", "job") as terminal:
        terminal.expect(SHELL)
        terminal.type("job\n")
        terminal.expect("begun")
        terminal.type("\x03")
        terminal.expect(SHELL)
        assert terminal.ask("echo $BATCHYARD_JOB") == "job\n"
        assert terminal.finish("exit 3") == 1


def test_a_closed_terminal_leaves_nothing_and_a_kill_nothing_after_the_next_time(project):
    failed()
    with Terminal("debug", "job") as terminal:
        terminal.expect(SHELL)
        terminal.ask("nohup sleep 600 >/dev/null 2>&1 &")
    assert not leftovers(project)
    assert not project.processes()
    with Terminal("debug", "job") as terminal:
        terminal.expect(SHELL)
        terminal.ask("nohup sleep 600 >/dev/null 2>&1 &")
        terminal.process.kill()
    assert leftovers(project)
    piped("")
    assert not leftovers(project)
    wait_for(lambda: not project.processes())


def test_pdb_stops_at_the_first_line_and_where_the_code_that_ran_raises(project):
    project.write("in.txt", "4")
    project.write("helpers.py", "def ratio(top, bottom):\n    return top / bottom\n")
    project.write(
        "x.py",
        """
        from batchyard import Batch
        import helpers
        def work(zero, source):
            number = int(source.read_text())
            return helpers.ratio(number, zero)
        batch = Batch("b")
        batch.python(work, batch.python(int, "0"), inputs={"source": "in.txt"}, name="job")
        batch.run()
        """,
    )
    project.cli("run", "x.py", status=1)
    project.write("helpers.py", "ratio = max\n")
    with Terminal("debug", "job") as terminal:
        assert "-> number = int(source.read_text())" in terminal.expect(PDB)
        assert terminal.ask("p zero, source.name", PDB) == "(0, 'in.txt')\n"
        stopped = terminal.ask("continue", PDB)
        assert "ZeroDivisionError" in stopped
        assert "-> return top / bottom" in stopped
        assert "bdb.py" not in stopped
        assert terminal.ask("p top", PDB) == "4\n"
        assert terminal.finish("quit") == 1


def test_pdb_steps_into_a_coroutine_and_shows_a_result(project):
    async def work(n):
        assert n > 1
        return n * 21

    batch = Batch("b")
    batch.python(work, 1, name="job", setup="export FROM_SETUP=yes")
    batch.run(check=False, quiet=True)
    done = piped("import os; os.environ['FROM_SETUP']\n!n = 2\ncontinue\n")
    assert "'yes'" in done.stdout
    assert "it returned 42" in done.stderr
    assert "it returned" not in piped("quit\n").stderr


@pytest.mark.parametrize(
    ("shell", "script"),
    [
        ("python3", "import os; print(os.environ['n']); raise SystemExit(3)"),
        ("sh", 'echo "$n"; false; echo on'),
        ("bash -x", 'echo "${all[0]}"; false; echo on'),
    ],
)
def test_job_runs_a_script_under_its_own_shell(project, shell, script):
    failed(script, shell=shell, params={"n": 7, "all": [7]})
    assert piped("job\n", status=1).stdout == "7\n"


def test_what_has_changed_or_gone_since_is_said(project):
    for name in ("same", "changed", "gone", "tool"):
        project.write(name, "old")
    os.environ["DEBUG_TOKEN"] = "hunter2"
    try:
        inputs = {name: name for name in ("same", "changed", "gone")}
        failed(inputs=inputs, files=["tool"], secrets={"TOKEN": "env:DEBUG_TOKEN"})
        assert piped('echo "$TOKEN"\n').stdout == "hunter2\n"
    finally:
        del os.environ["DEBUG_TOKEN"]
    project.write("same", "old")
    project.write("changed", "new")
    project.write("tool", "new")
    (project / "gone").unlink()
    done = piped('cat "$changed" tool\n')
    assert done.stdout == "newnew"
    warnings = [line for line in done.stderr.splitlines() if line.startswith("warning: ")]
    assert warnings[:3] == [
        'warning: "changed" has changed since it ran',
        'warning: "gone" is no longer there',
        'warning: "tool" has changed since it ran',
    ]
    assert 'its secret "TOKEN"' in warnings[3]


def test_inputs_in_a_bucket_are_fetched_and_the_checkpoint_is_a_copy(project, s3):
    s3.put("ref.fa", "ref\n")
    s3.put("ref.fa.fai", "index\n")
    batch = Batch("b", settings={"workdir": s3 / "work"})
    made = batch.shell('echo made > "$t"', outputs={"t": Temp("t")})
    inputs = {"ref": File(s3 / "ref.fa", suffixes=["", ".fai"]), "t": made["t"]}
    script = 'echo saved > "$BATCHYARD_CHECKPOINT/c"; false'
    batch.shell(script, name="job", inputs=inputs, checkpoint=True)
    batch.run(check=False, quiet=True)
    s3.put("ref.fa", "other\n")
    before = s3.contents("work/")
    done = piped('cat "$ref" "$ref.fai" "$t"; cd "$BATCHYARD_CHECKPOINT"; cat c; rm c\n')
    assert done.stdout == "other\nindex\nmade\nsaved\n"
    assert done.stderr.count("has changed since it ran") == 1
    assert s3.contents("work/") == before


def test_a_temp_outlasts_clean_while_its_reader_stands_failed_and_then_its_maker_is_named(project):
    def run(script, **choices):
        batch = Batch("b")
        made = batch.shell('echo made > "$d/a"', name="the maker", outputs={"d": Temp("d/")})
        batch.shell(script, name="job", inputs={"a": made["d"] / "a"})
        batch.run(check=False, quiet=True, **choices)

    run("false")
    printed("clean", "--yes")
    assert piped('cat "$a"\n').stdout == "made\n"
    run("false", only="the maker")
    printed("clean", "--yes")
    assert "run the batch with --force 'the maker'" in piped("").stderr
    run("true", force="the maker")
    assert piped('cat "$a"\n').stdout == "made\n"
    printed("clean", "--yes")
    assert "the job has succeeded since" in piped("", status=1).stderr


def test_an_earlier_attempt_can_be_chosen_in_a_project_that_has_moved(project, monkeypatch):
    project.write("in.txt", "text\n")
    for n in (1, 2):
        failed(params={"n": n}, inputs={"x": "in.txt"})
    shutil.move(project.folder, moved := project.folder.with_name("moved"))
    monkeypatch.chdir(moved)
    assert piped('echo $n; cat "$x"\n').stdout == "2\ntext\n"
    assert piped("echo $n\n", "job", "--attempt", "1").stdout == "1\n"


def test_with_nothing_to_rebuild_it_says_why(project):
    batch = Batch("b")
    batch.shell("true", name="fine")
    batch.shell("false", name="job")
    batch.run(check=False, quiet=True)
    assert "has no failed attempt" in piped("", "fine", status=2).stderr
    assert "succeeded; name one" in piped("", "fine", "--attempt", "1", status=2).stderr
    assert "there is no attempt 2" in piped("", "job", "--attempt", "2", status=2).stderr
    [told] = (project / ".batchyard").glob("**/attempt.json")
    for text, words, status in [("[", "is damaged", 1), ('{"format": 99}', "newer", 2)]:
        told.write_text(text)
        assert words in piped("", status=status).stderr
    told.unlink()
    assert "removed by `clean`" in piped("", status=1).stderr
    assert not leftovers(project)


def test_piped_commands_print_only_their_own_output(project, monkeypatch):
    monkeypatch.delenv("BASH_ENV", raising=False)
    failed(params={"odd": ODD})
    done = piped('job\necho "${#odd[@]} ${BASH_ENV-unset}"\n')
    assert done.stdout == "4 unset\n"
    assert done.stderr.endswith("nothing is published.\n")
