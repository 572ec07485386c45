"""Batch files run for real, and rerun only what a change touches."""

import cProfile
import json
import pstats
import sys
import textwrap

import jsonschema
import pytest
from ruamel.yaml import YAML

from batchyard import Batch, BatchFailed, InvalidInput, Temp, read_sheet
from batchyard.batch_file import load_batch
from batchyard.readers.batch_file import schema
from support import ran

pytestmark = pytest.mark.slow

TYPED = ["007", "1_000", "1e3", "1.10", "no", "2024-01-05"]
LANES = "sample,lane,note\na,1,x\na,2,y\nb,1,z\n"
PIPELINE = """
    params: {tag: v1, unused: 0}
    jobs:
      joint:
        each: &intervals {grid: {interval: [chr1, chr2]}}
        inputs: {vcfs: {all: call.vcf}}
        outputs: {out: "joint/{interval}.txt"}
        run: (echo "$tag"; cat "${vcfs[@]}") > "$out"
      align:
        each: lanes.csv
        outputs: {bam: {temp: lane.txt}}
        run: echo "$sample$lane" > "$bam"
      stats:
        each: lanes.csv
        inputs: {bam: {from: align.bam}}
        run: cat "$bam"
      merge:
        each: &samples {sheet: lanes.csv, distinct: [sample]}
        inputs: {lanes: {all: align.bam}}
        outputs: {bam: "merged/{sample}.txt"}
        run: cat "${lanes[@]}" > "$bam"
      call:
        each: [*samples, *intervals]
        inputs: {bam: {from: merge.bam}}
        outputs: {vcf: {temp: calls.txt}}
        run: sed "s/^/$interval:/" "$bam" > "$vcf"
"""
SPLIT = """
    params: {n: 5}
    jobs:
      split:
        outputs: {dir: {temp: parts/}}
        run: seq "$n" | split -l 2 - "$dir/p"
      sum:
        each: {files: {from: split.dir}}
        outputs: {out: {temp: sum.txt}}
        run: echo "$stem=$(paste -sd+ "$file")" > "$out"
      join:
        inputs: {parts: {all: sum.out}}
        outputs: {out: all.txt}
        run: cat "${parts[@]}" > "$out"
"""


@pytest.fixture
def run(project, monkeypatch):
    """Runs b.yaml, after writing it if it is given. Whatever runs must also fit the schema."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(text=None, *flags, **how):
        if text:
            project.write("b.yaml", text)
            document = YAML(typ="base").load(textwrap.dedent(text))
            jsonschema.Draft7Validator(schema()).validate(document)
        return load_batch("b.yaml", flags).run(quiet=True, **how)

    return run


def test_lanes_merge_by_sample_and_samples_cross_intervals(project, run):
    project.write("lanes.csv", LANES)
    assert {"align/a/2", "stats/a/2", "merge/a", "call/b/chr2", "joint/chr1"} < ran(run(PIPELINE))
    assert project.read("joint/chr2.txt").split() == ["v1", "chr2:a1", "chr2:a2", "chr2:b1"]
    assert not ran(run())


def test_a_change_to_the_sheet_or_a_param_reruns_only_who_uses_it(project, run):
    project.write("lanes.csv", LANES)
    run(PIPELINE)
    project.write("lanes.csv", "new,Lane,note,SAMPLE\n9,1,edited,a\n9,2,y,a\n9,1,z,b\n")
    assert not ran(run(None, "unused=1"))
    project.write("lanes.csv", "sample,lane\nb,1\na,1\na,2\n")
    assert ran(run()) == {"joint/chr1", "joint/chr2"}
    assert ran(run(None, "tag=v2")) == {"joint/chr1", "joint/chr2"}
    project.write("lanes.csv", "sample,lane\nb,0\nb,1\na,1\na,2\n")
    own = {"align/b/0", "stats/b/0", "merge/b", "call/b/chr1", "call/b/chr2"}
    assert ran(run()) == own | {"joint/chr1", "joint/chr2"}


def test_replicates_stay_apart_and_keep_their_rows(project, run):
    project.write("s.csv", "sample,replicate\na,1\na,2\n")
    text = """
        jobs:
          sim: {each: s.csv, outputs: {o: {temp: o}}, run: echo $sample $BATCHYARD_ATTEMPT > $o}
          keep:
            each: s.csv
            inputs: {i: {from: sim.o}}
            outputs: {o: "{replicate}.txt"}
            run: cp $i $o
    """
    assert ran(run(text)) == {"sim/a", "sim/a#2", "keep/1", "keep/2"}
    assert project.read("1.txt") != project.read("2.txt")
    project.write("s.csv", "sample,replicate\na,10\na,2\na,1\n")
    assert ran(run()) == {"sim/a#3", "keep/10"}


def test_the_same_job_from_python_is_reused(project, run):
    project.write("s.csv", "Sample ID,n\na,1\n")
    run("""
        name: both
        defaults: {env: {A: 1}}
        jobs:
          one: {each: s.csv, outputs: {o: {temp: o}}, run: echo $sample_id > $o}
          two: {inputs: {i: {all: one.o}}, outputs: {o: o.txt}, params: {k: 2}, run: ': > $o'}
    """)
    batch = Batch("both", env={"A": 1})
    (row,) = read_sheet("s.csv", columns=["sample_id"])
    one = batch.shell("echo $sample_id > $o", name="one/a", params=row, outputs={"o": Temp("o")})
    batch.shell(
        ": > $o", name="two", inputs={"i": [one["o"]]}, outputs={"o": "o.txt"}, params={"k": 2}
    )
    assert batch.run(quiet=True).counts == {"reused": 2}


def test_text_reaches_a_script_as_typed(project, run):
    project.write("s.csv", "cell\n" + "\n".join(TYPED))
    listed = ", ".join(TYPED)
    done = run(
        f"""
        params: {{flag: [], top: [{listed}]}}
        jobs:
          cells: {{each: s.csv, run: echo cell $cell >> $LEDGER}}
          grid: {{each: {{grid: {{v: [{listed}]}}}}, run: echo grid $v >> $LEDGER}}
          lists:
            time: 01:30:00
            params: {{own: [{listed}]}}
            run: printf '%s\\n' "${{own[@]/#/own }}" "${{top[@]/#/top }}" "${{flag[@]/#/flag }}" >> $LEDGER
        """,
        *(f"flag={value}" for value in TYPED),
    )
    ways = ("cell", "grid", "own", "top", "flag")
    assert sorted(project.ledger()) == sorted(f"{way} {v}" for way in ways for v in TYPED)
    assert done.jobs[-1]._spec.options.time == 5400


def test_a_job_gets_the_columns_that_it_names_or_uses(project, run):
    project.write("s.csv", "a,b,c,R1,path,n\n1,2,3,4,5,6\n")
    run("""
        jobs:
          j:
            each: s.csv
            uses: b
            setup: d=$R1
            run: |
              echo $a $(printenv b) $(printenv c || echo none) $d $((n + 1)) {a} >> $LEDGER
              test "$PATH" != 5
    """)
    assert project.ledger() == ["1 2 none 4 7 {a}"]


def test_a_variable_may_come_from_the_targets_defaults(project, run):
    project.write("batchyard.toml", "[targets.local.defaults.env]\nsite = 'here'")
    run("jobs: {j: {each: {count: 1}, run: echo $site >> $LEDGER}}")
    assert project.ledger() == ["here"]


def test_a_glob_does_not_feed_on_its_own_outputs(project, run):
    project.write("a.txt", "a")
    text = """
        jobs:
          sort: {each: &all {files: "./*.txt"}, outputs: {o: "{stem}.sorted.txt"}, run: ': > $o'}
          show: {each: *all, inputs: {i: {from: sort.o}}, run: cat $i}
    """
    assert run(text).counts == {"succeeded": 2}
    assert run().counts == {"reused": 2}


def test_a_join_takes_work_in_line_with_its_rows(project):
    def calls(rows):
        project.write("lanes.csv", "sample,lane\n" + "".join(f"s{n},1\n" for n in range(rows)))
        with cProfile.Profile() as profile:
            assert len(load_batch("b.yaml").run(dry_run=True, quiet=True).jobs) == 5 * rows + 2
        return pstats.Stats(profile).total_calls

    project.write("b.yaml", PIPELINE)
    calls(1)
    small, middle, large = calls(100), calls(400), calls(700)
    assert large - middle < 1.05 * (middle - small)


def test_options_are_filled_in_by_row(project, run):
    project.write("s.csv", "s,mem\na,10M\nb,\n")
    done = run("""
        defaults: {memory: 20M, env: {S: "{s}", KEPT: "{{s}} ${s} {print}"}}
        jobs:
          j: {each: s.csv, name: "job-{s}", memory: "{mem}", env: {T: t}, run: echo $S$T $KEPT >> $LEDGER}
    """)
    assert sorted(project.ledger()) == ["at {s} ${s} {print}", "bt {s} ${s} {print}"]
    small, large = (job._spec.options.memory for job in done.jobs)
    assert (large, ran(done)) == (2 * small, {"job-a", "job-b"})


def test_files_counts_groups_and_optional_inputs(project, run):
    for name in ("in/x/r.txt", "in/y/r.txt", "in/dir.txt/keep", "r2.fq"):
        project.write(name, name)
    project.write("s.csv", "s,r2\na,r2.fq\nb,\n")
    done = run("""
        jobs:
          index: {outputs: {ref: {temp: ref, suffixes: [.a, .b]}}, run: echo | tee $ref.a $ref.b}
          read:
            each: [{files: "in/**/*.txt"}, {count: 2, as: n}]
            inputs: {ref: {from: index.ref}}
            run: test -f $ref.b; echo $n $stem $(cat $file) >> $LEDGER
          pair:
            each: s.csv
            after: read
            inputs: {r2: {path: "{r2}", optional: true}}
            run: echo "$s ${r2##*/}." >> $LEDGER
    """)
    assert {"read/x/r.txt/0", "read/y/r.txt/1"} < ran(done)
    reads = [f"{n} r in/{folder}/r.txt" for n in "01" for folder in "xy"]
    assert (sorted(project.ledger()[:4]), sorted(project.ledger()[4:])) == (
        reads,
        ["a r2.fq.", "b ."],
    )


def test_by_joins_two_sheets_also_across_column_names(project, run):
    project.write("s.csv", "sample\nn1\nt1\n")
    project.write("pairs.csv", "tumour,sample\nt1,n1\n")
    run("""
        jobs:
          make: {each: s.csv, outputs: {o: {temp: o}}, run: echo $sample > $o}
          pair:
            each: pairs.csv
            inputs: {t: {from: make.o, by: {sample: tumour}}, n: {from: make.o, by: [sample]}}
            run: cat $t $n >> $LEDGER
    """)
    assert project.ledger() == ["t1", "n1"]


def test_a_split_is_expanded_when_it_has_run(project, run):
    assert len(run(SPLIT, dry_run=True).jobs) == 3
    assert ran(run()) == {"split", "sum/paa", "sum/pab", "sum/pac", "join"}
    assert project.read("all.txt").split() == ["paa=1+2", "pab=3+4", "pac=5"]
    assert run(dry_run=True).counts == {"reused": 5}
    assert ran(run(None, "n=7")) == {"split", "sum/pac", "sum/pad", "join"}


def test_only_reaches_a_job_behind_a_split(run):
    assert ran(run(SPLIT, only="sum/pab")) == {"split", "sum/pab"}
    assert ran(run(only="join")) == {"sum/paa", "sum/pac", "join"}


def test_a_split_that_fails_or_is_empty_is_no_success(project, run):
    with pytest.raises(BatchFailed) as failure:
        run(SPLIT, "n=many")
    assert failure.value.run.counts == {"failed": 1, "skipped": 2}
    with pytest.raises(BatchFailed, match=r'no file in .* matches "\*"'):
        run(None, "n=0")
    assert not (project / "all.txt").exists()


def test_each_sample_is_split_and_split_again(project, run):
    project.write("s.csv", "s,n\na,3\nb,1\n")
    run("""
        jobs:
          split: {each: s.csv, outputs: {d: {temp: d/}}, run: seq $n | split -l 2 - $d/}
          again:
            each: [s.csv, &chunks {files: {from: split.d}, as: chunk}]
            outputs: {d: {temp: d/}}
            run: split -l 1 $chunk $d/
          line:
            each: [s.csv, *chunks, {files: {from: again.d}}]
            outputs: {o: {temp: o}}
            run: echo $chunk_stem/$stem=$(cat $file) > $o
          join:
            each: s.csv
            inputs: {i: {all: line.o}}
            outputs: {o: "{s}.txt"}
            run: cat "${i[@]}" > $o
    """)
    assert project.read("a.txt").split() == ["aa/aa=1", "aa/ab=2", "ab/aa=3"]
    assert project.read("b.txt").split() == ["aa/aa=1"]


def test_functions_get_what_their_signatures_name(project):
    project.write("pipe/s.csv", "id,k,extra\n007,2,x\n008,3,y\n")
    project.write(
        "pipe/steps.py",
        """
        def score(id, k: int, scale: float = 1):
            return id, k * scale
        def report(scores, out):
            out.write_text(repr(scores))
        """,
    )
    project.write(
        "pipe/b.yaml",
        """
        params: {scale: 1}
        jobs:
          score: {each: s.csv, python: "steps:score"}
          report: {params: {scores: {all: score}}, outputs: {out: out.txt}, python: "steps.py:report"}
        """,
    )
    project.cli("run", "pipe/b.yaml", "-p", "scale=0.5")
    assert project.read("pipe/out.txt") == "[('007', 1.0), ('008', 1.5)]"
    project.edit("pipe/s.csv", ",x", ",z")
    assert set(project.states("run", "pipe/b.yaml", "-p", "scale=0.5").values()) == {"reused"}
    refusal = project.cli("run", "pipe/b.yaml", "-p", "scale=big", status=2).stderr
    assert 'takes "scale" as float, which "big" is not' in refusal


def test_init_writes_a_file_that_runs_and_replaces_none(project):
    project.cli("init")
    project.cli("run", "batch.yaml", "-p", "greeting=Hi")
    assert project.read("results/all.txt").splitlines()[0] == "Hi, Ada"
    validator = jsonschema.Draft7Validator(json.loads(project.cli("schema").stdout))
    validator.validate(YAML(typ="safe").load(project.read("batch.yaml")))
    project.write("batch.yaml", "mine")
    assert "exists already" in project.cli("init", status=2).stderr
    assert project.read("batch.yaml") == "mine"


@pytest.mark.parametrize(
    "entry", [{"memroy": "1G"}, {"each": {"cont": 3}}, {"inputs": {"a": {"temp": "x"}}}, {"env": 1}]
)
def test_the_schema_refuses_what_the_reader_refuses(entry):
    jsonschema.Draft7Validator.check_schema(schema())
    validator = jsonschema.Draft7Validator(schema())
    assert validator.is_valid({"jobs": {"a": {"run": "x", "cpu": 2, "cache": False}}})
    assert not validator.is_valid({"jobs": {"a": {"run": "x", **entry}}})


SAMPLE_SPLITS = """
    jobs:
      split:
        each: s.csv
        allow_failure: ALLOWED
        outputs: {dir: {temp: d/}}
        run: test $s != bad; echo $s > $dir/part
      work:
        each: [s.csv, {files: {from: split.dir}}]
        outputs: {out: "out/{s}/{stem}"}
        run: cat $file > $out
      join:
        inputs: {parts: {all: work.out}}
        outputs: {out: joined}
        run: cat "${parts[@]}" > $out
"""


def test_a_failed_split_holds_up_only_what_needs_it(project, run):
    project.write("s.csv", "s\ngood\nbad\n")
    with pytest.raises(BatchFailed):
        run(SAMPLE_SPLITS.replace("ALLOWED", "false"))
    assert project.read("out/good/part") == "good\n"
    assert not (project / "joined").exists()
    assert run(SAMPLE_SPLITS.replace("ALLOWED", "true")).ok
    assert project.read("joined") == "good\n"


def test_reading_the_folder_of_jobs_behind_a_split_is_a_fault(project, run):
    project.write("s.csv", "s\ngood\n")
    project.write("out/older", "")
    text = SAMPLE_SPLITS.replace("ALLOWED", "false").replace("{all: work.out}", "[out/older, out/]")
    with pytest.raises(InvalidInput, match='it reads "out", where "work/good/part" writes'):
        run(text.replace('cat "', 'ls "'))
