"""What a job is given, and what becomes of its files."""

import os
import threading
from pathlib import Path

import pytest

from batchyard import Batch, BatchFailed, File, InvalidInput, JobFailed, Temp
from support import is_alive, needs, ran

pytestmark = pytest.mark.usefixtures("project")


def output_of(script, **options):
    batch = Batch("one")
    batch.shell(f'{{ {script}\n}} > "$out"', outputs={"out": "out"}, **options)
    batch.run()
    return Path("out").read_text()


def test_a_job_starts_in_an_empty_folder_whatever_the_last_one_left():
    batch = Batch("scratch")
    messy = batch.shell("mkdir -p a/b; touch a/b/c .hidden; chmod 500 a/b a")
    batch.shell('ls -A > "$out"', outputs={"out": "listing"}, after=[messy])
    batch.run(parallel=1)
    assert Path("listing").read_text() == ""


def test_outputs_keep_their_base_names_and_are_private_until_the_end(project):
    batch = Batch("private")
    batch.shell(
        'echo "${a##*/} ${b##*/}" > "$a"; echo b > "$b"; [ ! -e "$root/x/same.txt" ]',
        params={"root": project.folder},
        outputs={"a": "x/same.txt", "b": "y/same.txt"},
    )
    batch.run()
    assert (project.read("x/same.txt"), project.read("y/same.txt")) == (
        "same.txt same.txt\n",
        "b\n",
    )


def test_an_index_written_beside_its_file_is_found(project):
    batch = Batch("beside")
    batch.shell('touch "$bam" "$bam.bai" "$bam.tmp"', outputs={"bam": "a.bam", "bai": "a.bam.bai"})
    batch.run()
    assert sorted(path.name for path in project.folder.glob("a.*")) == ["a.bam", "a.bam.bai"]


def test_a_path_is_a_dependency_however_it_is_spelt(project):
    (project / "real").mkdir()
    os.symlink("real", project / "alias")
    os.symlink("real/made", project / "link")
    batch = Batch("spellings")
    spellings = ["./real//made", str(project / "real/made"), "alias/made", "link", "dir/inner"]
    batch.shell('cat "${all[@]}" > "$out"', inputs={"all": spellings}, outputs={"out": "out"})
    batch.shell('ls "$real" > "$out"', inputs={"real": "real/"}, outputs={"out": "listing"})
    batch.shell('echo 1 > "$out"', outputs={"out": "real/made"})
    batch.shell('echo 2 > "$out/inner"', outputs={"out": "dir/"})
    batch.run()
    assert (project.read("out"), project.read("listing")) == ("1\n1\n1\n1\n2\n", "made\n")


def test_a_group_gathers_members_from_several_makers(project):
    project.write("ref.fa", "ref\n")
    batch = Batch("group")
    batch.shell(
        'cat "$ref" "$ref.fai" > "$out"',
        inputs={"ref": File("ref.fa", suffixes=["", ".fai"])},
        outputs={"out": "out"},
    )
    batch.shell('echo index > "$fai"', outputs={"fai": "ref.fa.fai"})
    batch.run()
    assert project.read("out") == "ref\nindex\n"


def test_lists_and_dicts_are_arrays_and_files():
    script = 'echo "${#none[@]}" "${d_keys[@]}" "${d[@]}"; cat "$xs_file" "$d_keys_file"'
    params = {"none": [], "xs": ["a b", 2], "d": {"k": "v", 7: "w"}}
    assert output_of(script, params=params) == "0 k 7 v w\na b\n2\nk\n7\n"


def test_a_function_gets_paths_in_the_declared_shapes(project):
    project.write("a", "")

    def shapes(one, many, named, absent, outs):
        for name, path in outs.items():
            path.write_text(name)
        return one.name, [p.name for p in many], {k: p.name for k, p in named.items()}, absent

    batch = Batch("shapes")
    job = batch.python(
        shapes,
        inputs={"one": "a", "many": ["a"], "named": {1: "a"}, "absent": File("", optional=True)},
        outputs={"outs": {"x": "o/x", "y": "o/y"}},
    )
    batch.run()
    assert job.result() == ("a", ["a"], {1: "a"}, None)
    assert Path(job["outs"]["y"]).read_text() == "y"


def test_an_optional_output_that_is_no_longer_made_goes_away(project):
    def run(make):
        batch = Batch("optional")
        maybe = batch.shell(
            '[ "$make" = no ] || echo here > "$out"',
            params={"make": make},
            outputs={"out": File("maybe", optional=True)},
        )
        batch.shell('echo "[${x##*/}]" > "$out"', inputs={"x": maybe["out"]}, outputs={"out": "o"})
        return batch.run()

    run("yes")
    assert project.read("o") == "[maybe]\n"
    run("no")
    assert project.read("o") == "[]\n"
    assert not (project / "maybe").exists()
    assert not ran(run("no"))


def test_save_copies_files_groups_and_directories(project):
    project.write("config.yml", "c")
    batch = Batch("save")
    job = batch.shell(
        'echo 1 > "$g.a"; echo 2 > "$g.b"; mkdir "$d/sub"; echo 3 > "$d/sub/f"',
        outputs={"g": Temp("g", suffixes=[".a", ".b"]), "d": Temp("d/")},
    )
    batch.save(job["g"], "kept/group")
    batch.save(job["d"], "kept/tree/")
    batch.save("config.yml", "kept/")
    batch.run()
    names = ["group.a", "group.b", "tree/sub/f", "config.yml"]
    assert [project.read(f"kept/{name}") for name in names] == ["1\n", "2\n", "3\n", "c"]


def test_a_path_inside_a_directory_output_is_saved_as_whatever_it_turns_out_to_be(project):
    def run():
        batch = Batch("inside")
        job = batch.shell('cd "$d"; mkdir s; echo 1 > s/f; echo 2 > f', outputs={"d": Temp("d/")})
        batch.save(job["d"] / "s", "tree")
        batch.save(job["d"] / "f", "file")
        with pytest.raises(InvalidInput, match="not a path inside"):
            job["d"] / "../x"
        return batch.run()

    run()
    assert (project.read("tree/f"), project.read("file")) == ("1\n", "2\n")
    assert run().counts == {"reused": 3}


def test_a_jobs_log_is_there_even_when_it_is_reused():
    for state in ("succeeded", "reused"):
        batch = Batch("logs")
        job, silent = batch.shell("echo out; echo err >&2"), batch.shell("true")
        assert job.log() == ""
        batch.run()
        assert (job.state, job.log(), job.log("stderr")) == (state, "out\n", "err\n")
        assert silent.log() == ""


def test_a_link_as_output_survives_publishing(project):
    project.write("source", "s")
    batch = Batch("links")
    batch.shell(
        'ln -s "$x" "$a"; echo local > f; ln -s "$PWD/f" "$b"; echo in > "$d/f"; ln -s "$d/f" "$d/l"',
        inputs={"x": "source"},
        outputs={"a": "a", "b": "b", "d": "d/"},
    )
    script = 'cd "$BATCHYARD_CHECKPOINT"; echo last > f; ln -s "$PWD/f" "$c"'
    batch.shell(script, outputs={"c": "c"}, checkpoint=True)
    batch.run()
    assert [project.read(name) for name in ("a", "b", "d/l")] == ["s", "local\n", "in\n"]
    assert (project.read("c"), os.path.islink("c")) == ("last\n", False)
    assert batch.run().counts == {"reused": 2}


def test_a_rerun_spares_what_a_directory_output_was_a_link_to(project):
    project.write("data/x", "mine")
    for script in ('rmdir "$d"; ln -s "$i" "$d"', 'cp "$i/x" "$d/y"'):
        batch = Batch("links")
        batch.shell(script, inputs={"i": "data/"}, outputs={"d": "d/"})
        batch.run()
        assert [path.read_text() for path in (project / "d").iterdir()] == ["mine"]
    assert (os.listdir("data"), os.listdir("d")) == (["x"], ["y"])


def test_a_graph_grows_from_results_and_old_failures_are_not_retried(project):
    batch = Batch("growing")
    split = batch.shell('cd "$d"; touch b.txt a.txt c.log', outputs={"d": Temp("parts/")})
    bad = batch.shell('echo bad >> "$LEDGER"; false')
    fresh = batch.shell('echo fresh >> "$LEDGER"', cache=False)
    with pytest.raises(BatchFailed):
        batch.run()
    names = [batch.python(lambda f: f.name, inputs={"f": f}) for f in split["d"].files("*.txt")]
    assert batch.run().ok
    assert [job.result() for job in names] == ["a.txt", "b.txt"]
    assert project.counts() == {"bad": 1, "fresh": 1}
    assert (bad.state, bad.exit_code, fresh.state) == ("failed", 1, "succeeded")
    late = batch.shell("true", after=[bad])
    with pytest.raises(BatchFailed):
        batch.run()
    assert late.state == "skipped"


def test_results_stand_in_for_jobs_at_any_depth():
    batch = Batch("results")
    two, three = batch.python(lambda: 2), batch.python(lambda: 3)
    product = batch.python(lambda d, k: d["x"][0] * k, {"x": [two]}, params={"k": three})
    batch.shell(
        'echo "$p ${ns[*]}" > "$o"', params={"p": product, "ns": [two, 9]}, outputs={"o": "o"}
    )
    batch.run()
    assert Path("o").read_text() == "6 2 9\n"


def test_an_allowed_failure_is_left_out_of_lists_and_skips_those_that_need_it(project):
    batch = Batch("allowed")
    firsts = [
        batch.shell(
            'echo "$n" > "$o"; [ "$n" != 1 ]',
            params={"n": n},
            outputs={"o": Temp("o")},
            allow_failure=True,
        )
        for n in range(3)
    ]
    seconds = [batch.python(lambda x: x.read_text(), inputs={"x": job["o"]}) for job in firsts]
    by_number = dict(enumerate(job["o"] for job in firsts))
    batch.shell(
        '{ echo "${d_keys[@]}"; cat "${d[@]}"; } > "$o"',
        inputs={"d": by_number},
        outputs={"o": "o"},
    )
    joined = batch.python("".join, seconds)
    ordered = batch.shell("true", after=[firsts[1]])
    assert batch.run().ok
    assert (firsts[1].state, seconds[1].state, ordered.state) == ("failed", "skipped", "succeeded")
    assert (project.read("o"), joined.result()) == ("0 2\n0\n2\n", "0\n2\n")
    with pytest.raises(JobFailed, match="skipped"):
        seconds[1].result()


def test_always_run_never_gets_the_older_output_of_a_failed_parent(project):
    def run(code):
        batch = Batch("always")
        parent = batch.shell('echo old > "$o"; exit "$c"', params={"c": code}, outputs={"o": "p"})
        batch.shell(
            'if [ -e "${x:?}" ]; then echo "[there]"; else echo "[]"; fi > "$o"',
            inputs={"x": parent["o"]},
            outputs={"o": "o"},
            always_run=True,
        )
        return batch.run(check=False)

    run(0)
    assert project.read("o") == "[there]\n"
    assert not run(1).ok
    assert (project.read("o"), project.read("p")) == ("[]\n", "old\n")
    assert ran(run(1)) == {"p", "o"}


def test_fail_fast_cancels_the_rest_but_lets_always_run_jobs_clean_up(project):
    batch = Batch("fast")
    long = batch.shell('echo $$ >> "$LEDGER"; sleep 600')
    batch.shell('until [ -s "$LEDGER" ]; do sleep 0.01; done; false')
    later = batch.shell("echo later", after=[long])
    cleanup = batch.shell("echo cleanup", after=[long], always_run=True)
    assert not batch.run(parallel=2, fail_fast=True, check=False).ok
    assert (long.state, later.attempts, cleanup.state) == ("cancelled", 0, "succeeded")
    assert not is_alive(int(project.ledger()[0]))


def test_the_environment_is_inherited_and_thread_counts_follow_cpu(monkeypatch):
    monkeypatch.setenv("MINE", "kept")
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    script = 'echo "$MINE $MKL_NUM_THREADS $OPENBLAS_NUM_THREADS $BATCHYARD_CPUS [$CUDA_VISIBLE_DEVICES]"'
    assert output_of(script, cpu=0.5) == "kept 7 1 1 []\n"


def test_jobs_that_run_together_get_different_gpus(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    batch = Batch("gpus", gpus=1)
    for _ in range(2):
        batch.shell(
            'echo "$CUDA_VISIBLE_DEVICES" >> "$LEDGER"; '
            'until [ "$(wc -l < "$LEDGER")" -ge 2 ]; do sleep 0.01; done'
        )
    batch.run(parallel=2)
    assert sorted(project.ledger()) == ["3", "5"]


@pytest.mark.parametrize(
    ("options", "parallel", "most"),
    [({}, 3, 3), ({"limit": {"ncbi": 2}}, 8, 2), ({"cpu": 100}, 200, 2)],
)
def test_no_more_run_at_once_than_is_allowed(project, options, parallel, most):
    batch = Batch("crowd", **options)
    for _ in range(40):
        batch.shell('echo + >> "$LEDGER"; sleep 0.005; echo - >> "$LEDGER"')
    batch.run(parallel=parallel)
    ledger = project.ledger()
    levels = [ledger[: n + 1].count("+") - ledger[: n + 1].count("-") for n in range(len(ledger))]
    assert 1 < max(levels) <= most


def test_cwd_shell_and_strict(project):
    project.write("sub/here", "")
    assert output_of("ls", cwd="sub") == "here\n"
    assert output_of('false; echo "[$unset]"', strict=False) == "[]\n"
    assert output_of('cat "$xs_file"', shell="sh", params={"xs": [1, 2]}) == "1\n2\n"


@needs("zsh", "perl")
def test_other_interpreters_get_the_same_variables():
    assert output_of('echo "${xs[@]}"', shell="zsh", params={"xs": ["a", "b"]}) == "a b\n"
    batch = Batch("perl")
    batch.shell(
        'open F, ">", $ENV{out}; print F $ENV{v}',
        shell="perl",
        params={"v": "x"},
        outputs={"out": "p"},
    )
    batch.run()
    assert Path("p").read_text() == "x"


def test_errors_give_the_scripts_own_line_numbers(capsys):
    batch = Batch("lines")
    batch.shell("true\n\nnonesuch", params={"xs": [1]}, setup="true\ntrue")
    batch.run(check=False)
    assert "line 3: nonesuch: command not found" in capsys.readouterr().err


def test_a_slow_reader_in_a_process_substitution_is_waited_for():
    batch = Batch("tee")
    batch.shell('echo whole | tee >( (sleep 0.2; cat) > "$out") >/dev/null', outputs={"out": "o"})
    batch.run()
    assert Path("o").read_text() == "whole\n"


@pytest.mark.slow
@needs("setsid")
def test_what_a_job_leaves_running_ends_with_it(project):
    batch = Batch("daemon")
    batch.shell('setsid sleep 600 >/dev/null 2>&1 & echo $! >> "$LEDGER"')
    batch.run()
    assert not is_alive(int(project.ledger()[0]))


def test_a_failed_jobs_directory_is_kept_for_inspection_and_not_published(project):
    batch = Batch("kept")
    batch.shell('echo why > "$d/log"; echo s > note; false', outputs={"d": "results/d/"})
    batch.run(check=False)
    assert not (project / "results/d").exists()
    [log] = project.folder.glob(".batchyard/kept/work/attempts/*/*/*/outputs/d/log")
    assert log.read_text() == "why\n"
    assert (log.parents[2] / "scratch/note").exists()


def test_a_run_works_off_the_main_thread():
    batch = Batch("threaded")
    job = batch.python(lambda: 1)
    thread = threading.Thread(target=batch.run)
    thread.start()
    thread.join()
    assert job.result() == 1


def test_jobs_can_come_up_while_the_batch_runs(project):
    batch = Batch("later")
    split = batch.shell('cd "$d"; echo 1 > a; echo 2 > b', outputs={"d": Temp("d/")})

    def expand():
        for file in split["d"].files():
            batch.save(file, "copies/")

    batch._later("copy", [split], expand)
    assert batch.run().counts == {"succeeded": 3}
    assert project.read("copies/b") == "2\n"


def test_faults_of_jobs_that_come_up_late_are_raised_after_the_rest_has_run():
    batch = Batch("later")
    first = batch.shell("true")
    batch._later("bad", [first], lambda: batch.shell("true", inputs={"x": "nowhere"}))
    other = batch.shell("echo other", after=[first])
    with pytest.raises(InvalidInput, match="nowhere"):
        batch.run()
    assert other.state == "succeeded"


@pytest.mark.slow
def test_a_job_with_100_000_inputs_starts(project):
    project.write("one", "")
    inputs = {"xs": ["one"] * 100_000}
    assert (
        output_of('echo "${#xs[@]}"; wc -l < "$xs_file"', inputs=inputs).split() == ["100000"] * 2
    )


def after_quick_jobs(batch, script, **options):
    """Add a job that follows quick ones, after which bash is forked for what cannot tell."""
    last = []
    for _ in range(4):
        last = [batch.shell("true", after=last)]
    return batch.shell(script, after=last, **options)


@pytest.mark.parametrize(
    "script",
    [
        'echo "$0 $# $- $v $LINENO ${REPLY:-}"; [ "$PWD" = "$(pwd)" ]; ls -A; sh -c \'echo "$v"\'',
        'echo "$SHLVL $BASH_SUBSHELL"; [ "$$" = "$BASHPID" ]',
        "cat; ls /dev/fd/ | wc -l; echo warned >&2",
        "trap 'echo left' EXIT; exit 3",
        "cat <<END\n$v\nEND\nnonesuch",
        "echo ${leak:-none}; leak=1; export leak; umask; umask 077; cd /",
        "false; echo went on",
        "echo $((08 + 1))\necho went on",
        "echo ${v:1:-99}\necho went on",
        "set +e; echo ${a b}\necho went on",
        "setsid false",
        "set -x\necho hi",
        "echo continued \\\n",
    ],
)
def test_a_script_ends_the_same_way_after_quick_jobs(script):
    batch = Batch("late", allow_failure=True)
    jobs = [batch.shell(script, params={"v": "it's $x"}, shell="bash", env={"FRESH": "1"})]
    jobs += [after_quick_jobs(batch, script, params={"v": "it's $x"}) for _ in range(3)]
    batch.run(parallel=1)
    seen = set()
    for job in jobs:
        logs = sorted(Path(batch._layout.attempt(job._report.key)).glob("std*"))
        seen.add((job.exit_code, *(log.read_text() for log in logs)))
    assert len(seen) == 1


@pytest.mark.slow
@needs("setsid")
def test_a_time_limit_ends_a_daemon_too(project):
    daemon = 'setsid sleep 600 >/dev/null 2>&1 & echo $! >> "$LEDGER"'
    batch = Batch("late")
    job = after_quick_jobs(batch, daemon + "; wait", time=0.5)
    batch.run(check=False)
    assert job.reason == "timeout"
    assert not is_alive(int(project.ledger()[-1]))
