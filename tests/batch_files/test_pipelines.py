"""What a production pipeline needs of a batch file: choices, joins, made sheets, params, modules."""

import json
import re
import sys
import textwrap
from xml.etree import ElementTree

import jsonschema
import pytest
from ruamel.yaml import YAML

from batchyard import InvalidInput
from batchyard.batch_file import load_batch
from batchyard.readers.batch_file import schema
from batchyard.readers.text import warn
from support import ran

pytestmark = pytest.mark.slow

SAMPLES = "sample,patient,status,use\nt1,p1,tumour,Yes\nn1,p1,normal,1\nt2,p2,tumour,\n"
UNITS = "sample,lane\nt1,1\nt1,2\nn1,1\nt2,1\n"


@pytest.fixture
def write(project):
    """Whatever is written must also fit the schema."""

    def write(name, text):
        project.write(name, text)
        jsonschema.Draft7Validator(schema()).validate(YAML(typ="safe").load(textwrap.dedent(text)))

    return write


@pytest.fixture
def run(project, write, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    project.write("samples.csv", SAMPLES)
    project.write("units.csv", UNITS)

    def run(text=None, *flags, files=(), **how):
        warn.cache_clear()
        if text:
            write("b.yaml", text)
        return load_batch("b.yaml", flags, files).run(quiet=True, **how)

    return run


@pytest.fixture
def refusal(project, run):
    def refusal(text, *flags, **how):
        project.write("b.yaml", text)
        with pytest.raises(InvalidInput) as refusal:
            run(None, *flags, dry_run=True, **how)
        return str(refusal.value)

    return refusal


def names(run):
    return sorted(job.name for job in run.jobs)


# Choosing


@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        ("when: '{use}'", "n1 t1"),
        ("unless: '{use}'", "t2"),
        ("when: {status: tumour}", "t1 t2"),
        ("when: {status: [tumour, normal], patient: p1}", "n1 t1"),
        ("unless: {status: tumour, patient: p1}", "n1 t2"),
        ("unless: {use: ''}", "n1 t1"),
        ("when: {sample: '{chosen}', mode: fast}", "n1 t2"),
        ("when: {status: tumour}, unless: {patient: p2}", "t1"),
        ("when: {chosen: n1}", "n1 t1 t2"),
        ("when: {mode: slow}", ""),
        ("when: {use: true}", "n1 t1"),
        ("when: OFF", ""),
    ],
)
def test_when_and_unless_are_judged_for_each_row(run, capsys, keys, kept):
    text = f"""
        params: {{mode: fast, chosen: [n1, t2]}}
        jobs: {{a: {{each: samples.csv, {keys}, run: echo $sample}}}}"""
    assert names(run(text, dry_run=True)) == [f"a/{sample}" for sample in kept.split()]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("value", "jobs"), [("True", ["a"]), ("yes", ["a"]), ("FALSE", ["b"])])
def test_true_and_false_match_a_param_however_it_is_spelt(run, value, jobs):
    text = """
        params: {dedup: false}
        jobs: {a: {when: {dedup: true}, run: ls}, b: {when: {dedup: false}, run: ls}}"""
    assert names(run(text, f"dedup={value}", dry_run=True)) == jobs


@pytest.mark.parametrize(
    ("glob", "output", "is_missed"),
    [
        ("data/*.txt", "data/new.txt", True),
        ("data/**/*.txt", "./data/deep/new.txt", True),
        ("data/*.txt", "data/", True),
        ("data/*/", "data/new/a.txt", True),
        ("data/*.txt", "data/old.txt", False),
        ("data/*.txt", "data/new.csv", False),
        ("data/*.txt", "results/new.txt", False),
    ],
)
def test_a_glob_that_misses_what_a_job_goes_on_to_write_is_warned_of(
    project, write, capsys, glob, output, is_missed
):
    project.write("data/old.txt", "")
    project.write("data/deep/old.txt", "")
    text = f"""
        jobs:
          count: {{each: {{files: "{glob}"}}, run: wc $file}}
          fetch: {{outputs: {{out: "{output}"}}, run: ls > $out}}"""
    write("b.yaml", text)
    warn.cache_clear()
    load_batch("b.yaml")
    assert ('misses what job "fetch" goes on to write' in capsys.readouterr().err) is is_missed


def test_a_job_that_is_switched_off_needs_none_of_its_files(run):
    text = """
        params: {extra: "off", sheet: ""}
        jobs:
          extra: {when: "{extra}", each: "{sheet}", inputs: {i: absent}, run: cat $i $column}
          last: {after: extra, run: "true"}"""
    assert ran(run(text)) == {"last"}


def test_a_value_that_no_row_or_choice_has_is_warned_of(run, capsys):
    text = """
        params: {caller: {default: a, choices: [a, b]}}
        jobs:
          a: {each: samples.csv, when: {status: tumor}, run: ls}
          b: {each: {sheet: samples.csv, where: {patient: p3}}, run: ls}
          c: {when: {caller: c}, run: ls}
          d: {each: samples.csv, outputs: {o: {temp: o}}, run: ls}
          e: {inputs: {i: {from: d.o, by: {status: {is: Normal}}, optional: true}}, run: ls}"""
    run(text, dry_run=True)
    told = capsys.readouterr().err
    assert 'line 4: job "a": when: no row has status "tumor"; did you mean "tumour"?' in told
    assert 'where: no row has patient "p3"' in told
    assert 'the param caller has no choice "c"' in told
    assert 'by: no row of "d" has status "Normal"' in told


PAIRS = """
    params: {dedup: no}
    jobs:
      align:
        each: {sheet: units.csv, join: samples.csv}
        outputs: {bam: {temp: a}}
        run: echo $patient$sample.$lane > $bam
      merge:
        each: samples.csv
        inputs: {lanes: {all: align.bam}}
        outputs: {bam: {temp: m}}
        run: cat "${lanes[@]}" | xargs > $bam
      dedup:
        each: samples.csv
        when: "{dedup}"
        unless: {status: normal}
        inputs: {merged: {from: merge.bam}}
        outputs: {bam: {temp: d}}
        run: echo "dedup($(cat $merged))" > $bam
      call:
        each: {sheet: samples.csv, where: {status: tumour}, distinct: [patient, sample]}
        inputs:
          tumour: {from: [dedup.bam, merge.bam]}
          normal:
            from: [dedup.bam, merge.bam]
            by: {patient: patient, status: {is: normal}}
            optional: true
        outputs: {vcf: "{sample}.vcf"}
        run: cat $tumour ${normal:-/dev/null} > $vcf
"""


def test_tumours_find_their_normals_through_an_optional_step(project, run):
    run(PAIRS)
    assert project.read("t1.vcf") == "p1t1.1 p1t1.2\np1n1.1\n"
    assert project.read("t2.vcf") == "p2t2.1\n"
    assert ran(run(None, "dedup=TRUE")) == {"dedup/p1/t1", "dedup/p2/t2", "call/t1", "call/t2"}
    assert project.read("t1.vcf") == "dedup(p1t1.1 p1t1.2)\np1n1.1\n"


GATHER = """
    params: {mark: "yes"}
    jobs:
      merge: {each: samples.csv, outputs: {bam: {temp: m}}, run: echo $sample > $bam}
      dedup: {each: %s, when: %s, outputs: {bam: {temp: d}}, run: echo $sample+ > $bam}
      joint:
        inputs: {bams: {all: [dedup.bam, merge.bam]}}
        outputs: {out: joint.txt}
        run: cat "${bams[@]}" > $out
"""


@pytest.mark.parametrize(
    ("when", "flag", "gathered"),
    [
        ("'{mark}'", "mark=yes", "t1+ n1+ t2+"),
        ("'{mark}'", "mark=no", "t1 n1 t2"),
        ("{status: tumour}", "mark=yes", "t1+ n1 t2+"),
    ],
)
def test_all_takes_each_row_from_the_first_entry_that_has_it(project, run, when, flag, gathered):
    run(GATHER % ("samples.csv", when), flag)
    assert project.read("joint.txt").split() == gathered.split()


@pytest.mark.parametrize(("when", "warns"), [("{}", True), ("'{mark}'", False)])
def test_all_warns_of_an_entry_that_it_can_never_take(run, capsys, when, warns):
    run(GATHER % ("samples.csv", when))
    assert ('takes nothing from "merge.bam"' in capsys.readouterr().err) == warns


def test_all_refuses_alternatives_whose_rows_cannot_be_paired(refusal):
    said = refusal(GATHER % ("units.csv", "{lane: 2}"))
    assert 'all cannot tell which jobs of "dedup" replace which of "merge"' in said


SCATTER = """
    jobs:
      list: {outputs: {out: regions.txt}, run: seq 2 > $out}
      call:
        each: {sheet: {from: list.out}, columns: [region], header: false}
        outputs: {out: {temp: c}}
        run: echo %s > $out
      gather:
        inputs: {parts: {all: call.out}}
        outputs: {out: all.txt}
        run: cat "${parts[@]}" > $out
      label:
        each: samples.csv
        inputs: {calls: ./all.txt}
        outputs: {out: "by/{sample}.txt"}
        run: sed "s/^/$sample:/" $calls > $out
      turn:
        each: samples.csv
        inputs: {calls: {path: "by/{sample}.txt", optional: true}}
        outputs: {out: "turned/{sample}.txt"}
        run: sort -r $calls > $out
"""


def test_an_output_behind_a_made_sheet_can_be_named_by_its_path(project, run):
    run(SCATTER % "$region")
    assert project.read("turned/n1.txt").split() == ["n1:2", "n1:1"]
    run(SCATTER % "r$region")
    assert project.read("turned/n1.txt").split() == ["n1:r2", "n1:r1"]


def test_braces_in_a_script_are_refused_before_its_sheet_is_made(refusal):
    assert 'job "call": {region} is not filled in in a script' in refusal(SCATTER % "{region}")


def test_a_join_takes_by_and_warns_of_rows_that_it_leaves_out(project, run, capsys):
    project.write("people.csv", "ID,sample,age\np1,x,40\np2,y,50\np3,z,60\n")
    each = "{sheet: samples.csv, join: people.csv, by: {id: patient}}"
    assert names(run(f"jobs: {{a: {{each: {each}, name: '{{status}}{{age}}', run: ls}}}}")) == [
        "normal40",
        "tumour40",
        "tumour50",
    ]
    assert 'people.csv, row 4: no row of samples.csv has id "p3"' in capsys.readouterr().err


CHOOSING_FAULTS = {
    "each: samples.csv, when: '{status}'": 'samples.csv, row 2: when: "tumour" is neither true',
    "when: maybe": 'when: "maybe" is neither true',
    "when: {dedup}": 'YAML needs quotes around braces: write "{dedup}"',
    "each: samples.csv, unless: {state: x}": 'no column "state"; did you mean "status"?',
    "each: {sheet: units.csv, join: few.csv}": 'units.csv, row 4: no row of few.csv has sample "n1"',
    "each: {sheet: samples.csv, join: units.csv}": "row 2: rows 2 and 3 of units.csv both have",
    "each: {sheet: samples.csv, join: other.csv}": "have no column in common",
    "each: {sheet: samples.csv, join: clash.csv, by: sample}, uses: status": (
        'have other values in column "status"'
    ),
    "inputs: {i: {from: off.o}}": 'no job of "off", which has none; add optional: true',
    "inputs: {i: {path: x, optional: perhaps}}": 'must be true or false or "empty"',
    "each: {sheet: {from: on.d}}": "a sheet must be an output that is one file",
    "each: samples.csv, outputs: {o: '{sample}.csv', s: '{use}.tsv'}": 'column "use" is empty',
    "each: other.csv, outputs: {o: other.csv}": 'it writes "other.csv", the sheet of "a"',
    "resources: {mem_mb: 1}": "write cpu, memory, time, disk and gpus as keys",
    "where: {a: b}": "on a job it is called when",
    "container: x": 'did you mean "image"?',
    "shell: 'sort {input} > {output}'": "write the script under run",
}


@pytest.mark.parametrize("keys", CHOOSING_FAULTS)
def test_a_slip_is_refused_with_its_cause(project, refusal, keys):
    project.write("few.csv", "sample,x\nt1,1\nt2,1\n")
    project.write("other.csv", "x\n1\n")
    project.write("clash.csv", "sample,status\nt1,a\nn1,b\nt2,c\n")
    message = refusal(f"""\
        jobs:
          a: {{{keys}, run: ls}}
          off: {{when: no, outputs: {{o: o}}, run: ls}}
          on: {{outputs: {{d: d/}}, run: ls}}""")
    assert "b.yaml, line 2" in message
    assert CHOOSING_FAULTS[keys] in message


def test_snakemakes_config_file_is_answered(refusal):
    assert "pass the file as --params FILE" in refusal("configfile: c.yaml\njobs: {a: {run: ls}}")


MADE = """
    params: {last: 2}
    jobs:
      gather:
        inputs: {parts: {all: call.o}}
        outputs: {o: all.txt}
        run: cat "${parts[@]}" > $o
      call: {each: SHEET, outputs: {o: {temp: o}}, run: echo $n > $o}
      list: {outputs: {o: OUTPUT}, run: (echo n; seq $last) > $o}
"""


@pytest.mark.parametrize(
    ("sheet", "output"),
    [("{sheet: {from: list.o}}", "{temp: n.csv}"), ("./made/n.csv", "made/n.csv")],
)
def test_a_sheet_is_read_after_the_job_that_makes_it(project, run, sheet, output):
    text = MADE.replace("SHEET", sheet).replace("OUTPUT", output)
    assert names(run(text, dry_run=True)) == ["call/...", "gather/...", "list"]
    run()
    assert ran(run(None, "last=3")) == {"list", "call/3", "gather"}
    assert project.read("all.txt") == "1\n2\n3\n"
    assert run(None, "last=3", dry_run=True).counts == {"reused": 5}
    assert run(None, "last=x", check=False).counts == {"failed": 1, "skipped": 2}


def test_a_sheet_that_was_cleaned_away_is_made_again(project, run):
    run(MADE.replace("SHEET", "{sheet: {from: list.o}}").replace("OUTPUT", "{temp: n.csv}"))
    project.cli("clean", "--yes")
    assert "was removed" in next(j.why for j in run(dry_run=True).jobs if j.name == "list")
    assert ran(run()) == {"list"}


def test_each_sample_may_make_its_own_sheet_and_an_empty_one_stops_no_other(project, run):
    text = """
        jobs:
          list:
            each: samples.csv
            outputs: {o: {temp: n.csv}}
            run: (echo n; case $sample in t1) seq 2;; t2) echo 2;; esac) > $o
          call:
            each: [samples.csv, {sheet: {from: list.o}}]
            outputs: {o: {temp: o}}
            run: echo $sample$n > $o
          gather:
            each: samples.csv
            inputs: {parts: {all: call.o}}
            outputs: {o: "out/{sample}"}
            run: cat /dev/null "${parts[@]}" > $o"""
    assert [job.name for job in run(text, check=False).failed] == ["gather/n1"]
    assert (project.read("out/t1"), project.read("out/t2")) == ("t11\nt12\n", "t22\n")


@pytest.mark.parametrize("maker", ["run: touch $o", "run: echo n > $o", "when: no, run: ls"])
def test_a_sheet_that_is_empty_or_not_made_gives_no_jobs(project, run, maker):
    text = f"""
        jobs:
          list: {{outputs: {{o: n.csv}}, {maker}}}
          call:
            each: {{sheet: {{from: list.o, optional: true}}}}
            outputs: {{o: {{temp: o}}}}
            run: echo $n > $o
          gather:
            inputs: {{parts: {{all: call.o, optional: true}}}}
            run: echo ${{#parts[@]}} >> $LEDGER"""
    run(text)
    assert project.ledger() == ["0"]


EMPTY = """
    jobs:
      split:
        each: &n {grid: {n: [0, 10]}}
        outputs: {d: {temp: d/}}
        run: for i in $(seq $n); do echo $i > $d/p$i; done
      one:
        each: [*n, {files: {from: split.d, optional: ON_SPLIT}}]
        outputs: {o: {temp: o}}
        run: cp $file $o
      join:
        each: *n
        inputs: {parts: {all: one.o, optional: ON_GATHER}}
        outputs: {o: "joined/{n}"}
        run: echo ${#parts[@]} > $o
"""


@pytest.mark.parametrize("optional", ["ON_SPLIT", "ON_GATHER", "nowhere"])
def test_an_empty_split_stops_no_other_sample(project, run, capsys, optional):
    text = re.sub("ON_[A-Z]+", "false", EMPTY.replace(optional, "true"))
    assert run(text, check=False).ok == (optional != "nowhere")
    assert project.read("joined/10") == "10\n"
    made = project / "joined/0"
    assert not made.exists() if optional == "nowhere" else made.read_text() == "0\n"
    assert '"p10" comes before "p2"' in capsys.readouterr().err


READS = """
    jobs:
      a:
        each: reads.csv
        inputs: {r2: {path: "{fq2}", optional: OPTIONAL}}
        run: echo "$s:${r2##*/}" >> $LEDGER
"""


def test_optional_empty_allows_an_empty_cell_but_no_mistyped_path(project, run, refusal, capsys):
    project.write("a.fq", "")
    project.write("reads.csv", "s,fq2\na,a.fq\nb,\n")
    run(READS.replace("OPTIONAL", "empty"))
    run(READS.replace("OPTIONAL", "true"), dry_run=True)
    assert (sorted(project.ledger()), capsys.readouterr().err) == (["a:a.fq", "b:"], "")
    project.write("reads.csv", "s,fq2\na,a.fastq\nb,\n")
    run(dry_run=True)
    assert 'reads.csv, row 2: "a.fastq" does not exist' in capsys.readouterr().err
    assert '"a.fastq" does not exist' in refusal(READS.replace("OPTIONAL", "empty"))


def test_a_path_in_a_cell_that_is_no_input_is_warned_of(project, run, capsys):
    project.write("data/a.fq", "")
    project.write("reads.csv", "s,fq,dose\na,data/a.fq,1.5\n")
    run("jobs: {a: {each: reads.csv, inputs: {i: '{fq}'}, run: echo $fq $dose $s}}", dry_run=True)
    assert not capsys.readouterr().err
    run("jobs: {a: {each: reads.csv, run: cat $fq}}", dry_run=True)
    assert 'column "fq" names a file, "data/a.fq", but is not an input' in capsys.readouterr().err


# Params

PARAMS = """
    params:
      depth: {default: 10, type: int, help: The least depth.}
      caller: {choices: [fast, slow]}
      dedup: {default: false, type: bool}
      tags: [a]
      filter: {default: {min_qual: 1.10, strand: {bias: 007}}}
    jobs:
      a:
        params: {line: "{filter.min_qual} {filter.strand.bias} {other.name} {{filter.min_qual}}"}
        outputs: {o: out}
        run: echo $depth $caller $dedup "${tags[@]}" $line > $o
"""


def test_a_params_file_lies_between_the_defaults_and_the_flags(project, run):
    project.write("p.yaml", "depth: 20\ncaller: slow\ntags: [x, y]\nfilter: {min_qual: 2.50}\n")
    project.write("p.json", json.dumps({"dedup": "YES", "tags": None, "caller": "fast"}))
    run(PARAMS, "depth=30", files=["p.yaml"])
    assert project.read("out") == "30 slow false x y 2.50 007 {other.name} {filter.min_qual}\n"
    run(None, "filter.strand.bias=1", files=["p.yaml", "p.json"])
    assert project.read("out").startswith("20 fast true 2.50 1 ")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("dpeth: 1", 'p.yaml, line 2: "dpeth" is not among the params of b.yaml; did you mean'),
        ("depth: 1.5", 'p.yaml, line 2: param "depth" must be a whole number, not "1.5"'),
        ("depth: [1]", "must be one value, but is a list"),
        ("dedup: maybe", "must be true or false"),
        ("filter: 3", 'it has nested values, so set those, such as "filter.min_qual"'),
        ("filter: {min_qaul: 3}", 'did you mean "filter.min_qual"?'),
    ],
)
def test_a_wrong_param_is_refused_where_it_was_given(project, refusal, given, cause):
    project.write("p.yaml", f"caller: fast\n{given}\n")
    assert cause in refusal(PARAMS, files=["p.yaml"])


def test_a_repeated_flag_for_one_value_is_warned_of(project, run, capsys):
    run(PARAMS, "caller=slow", "caller=fast", "tags=x", "tags=y")
    warnings = capsys.readouterr().err
    assert '-p caller is repeated, and only "fast" counts' in warnings and "-p tags" not in warnings


def test_a_param_must_be_declared_rightly_and_be_among_its_choices(refusal):
    assert 'must be one of "fast", "slow", not "fats"' in refusal(PARAMS, "caller=fats")
    braced = PARAMS.replace("$line", "{filter.min_qual}")
    assert 'write params: {min_qual: "{filter.min_qual}"}' in refusal(braced, "caller=fast")
    assert "nested values go under default" in refusal("params: {f: {q: 1}}\njobs: {a: {run: ls}}")


def test_a_function_gets_nested_params_as_a_dict_and_knows_its_try(project, run):
    function = (
        "import os\ndef f(cut):\n    assert os.environ['BATCHYARD_TRY'] == '2'\n    return cut"
    )
    project.write("nested_params.py", function)
    text = """
        params: {cut: {default: {low: 1, sides: [l, r]}}}
        jobs: {a: {python: "nested_params:f", time: [1m, 2m]}}"""
    (job,) = run(text, "cut.low=2").jobs
    assert job.result() == {"low": "2", "sides": ["l", "r"]}


def test_help_lists_a_files_params(project):
    project.write("b.yaml", PARAMS)
    shown = " ".join(project.cli("run", "b.yaml", "--help").stdout.split())
    assert "-p depth=INT The least depth. [default: 10]" in shown
    assert "-p caller=fast|slow [required]" in shown
    assert "-p filter.strand.bias=TEXT [default: 007]" in shown
    assert "Params of" not in project.cli("run", "--help").stdout


# Modules

QC = """
    params: {sheet: , label: plain, opts: {default: {a: 1, b: 2}}}
    inputs: {data: What to look at., extra: {optional: true}}
    defaults: {env: {INNER: module}}
    jobs:
      stats:
        each: "{sheet}"
        inputs: {data: {input: data}, extra: {input: extra}, note: note.txt}
        files: [scripts/]
        outputs: {o: "qc/{label}/{sample}"}
        run: sh scripts/say.sh $(cat $data $note) $INNER $OUTER $VERSION "[$extra]" > $o
      sum:
        inputs: {parts: {all: stats.o}}
        params: {a: "{opts.a}", b: "{opts.b}"}
        outputs: {o: "qc/{label}.txt"}
        python: qc_functions:count
"""
MAIN = """
    params: {version: v1, second: yes}
    defaults: {env: {OUTER: "{version}", INNER: top}, setup: VERSION=$version}
    include:
      raw:
        file: steps/qc.yaml
        params: {sheet: samples.csv, label: "raw-{version}", opts: {b: 5}}
        inputs: {data: {from: make.o}}
      again:
        file: steps/qc.yaml
        when: "{second}"
        params: {sheet: samples.csv}
        inputs: {data: "data/{patient}"}
    jobs:
      make: {each: samples.csv, outputs: {o: {temp: o}}, run: echo $sample > $o}
      last: {inputs: {i: {from: raw/sum.o}}, outputs: {o: last}, run: cp $i $o}
"""


@pytest.fixture
def modules(project, write):
    write("steps/qc.yaml", QC)
    project.write("steps/scripts/say.sh", 'echo "$@"')
    project.write("steps/note.txt", "beside")
    function = "def count(parts, a, b, o):\n    o.write_text(f'{len(parts)} {a} {b}')"
    project.write("steps/qc_functions.py", function)
    project.write("data/p1", "one ")
    project.write("data/p2", "two ")
    yield
    sys.modules.pop("qc_functions", None)


def test_a_module_is_included_twice_with_its_own_params_inputs_and_scripts(project, run, modules):
    assert {"raw/stats/t1", "again/stats/n1", "raw/sum", "again/sum"} < ran(run(MAIN))
    assert project.read("qc/raw-v1/t2") == "t2 beside module v1 v1 []\n"
    assert project.read("qc/plain/t2") == "two beside module v1 v1 []\n"
    assert project.read("last") == "3 1 5"
    project.write("steps/scripts/say.sh", 'echo "$@" ')
    assert ran(run(None, "second=no")) == {"raw/stats/t1", "raw/stats/n1", "raw/stats/t2"}


def test_inputs_and_sheets_pass_through_a_module_to_the_one_that_it_includes(project, run, write):
    write(
        "a/outer.yaml",
        "inputs: [rows, parts]\ninclude: {in: {file: b/inner.yaml, "
        "inputs: {sheet: {input: rows}, all: [{input: parts}, units.csv]}}}",
    )
    write(
        "a/b/inner.yaml",
        """
        inputs: [sheet, all]
        jobs:
          j:
            each: {sheet: {input: sheet}}
            inputs: {files: {input: all}}
            run: echo $n ${#files[@]} >> $LEDGER""",
    )
    text = """
        include: {out: {file: a/outer.yaml, inputs: {rows: {from: list.o}, parts: {all: list.o}}}}
        jobs: {list: {outputs: {o: {temp: o}}, run: printf 'n\\n7\\n' > $o}}"""
    assert ran(run(text)) == {"list", "out/in/j/7"}
    assert project.ledger() == ["7 2"]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("b.yaml", "from: make.o", "from: mkae.o", 'b.yaml, line 8: job "raw/stats": there is no'),
        ("b.yaml", "{patient}", "{patent}", 'b.yaml, line 13: job "again/stats": samples.csv has'),
        ("b.yaml", "label:", "lable:", 'b.yaml, line 7: include "raw": "lable" is not among the'),
        ("b.yaml", "{data: {from", "{dta: {from", 'takes no input "dta"; did you mean "data"?'),
        ("b.yaml", "steps/qc", "step/qc", 'line 6: include "raw": there is no file "step/qc.yaml"'),
        ("b.yaml", "{sheet: samples.csv}", "{}", 'under the params of include "again" in b.yaml'),
        ("b.yaml", "last: {inp", "raw/sum: {inp", 'another job is already called "raw/sum"'),
        ("steps/qc.yaml", "/{sample}", "/{sampel}", 'steps/qc.yaml, line 10: job "raw/stats": '),
        ("steps/qc.yaml", "all: stats.o", "all: make.o", "the including file through inputs"),
        ("steps/qc.yaml", "input: extra", "input: more", 'line 8: this file has no input "more"'),
        (
            "steps/qc.yaml",
            "jobs:",
            "include: {up: ../b.yaml}\njobs:",
            "b.yaml -> steps/qc.yaml -> b",
        ),
    ],
)
def test_a_fault_names_the_file_that_has_it(project, run, modules, file, old, new, cause):
    project.write("b.yaml", MAIN)
    project.edit(file, old, new)
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        run(dry_run=True)


def test_a_modules_image_file_starts_at_its_folder(project, write):
    write("steps/m.yaml", "defaults: {image: envs/a.sif}\njobs: {a: {run: ls}}")
    write("b.yaml", "include: {m: steps/m.yaml}")
    assert load_batch("b.yaml")._drafter.specs[0].options.image == "steps/envs/a.sif"


def test_the_limits_hold_across_included_files(project, refusal):
    def includes(file, count):
        return "include:\n" + "".join(f"  i{n}: {file}\n" for n in range(count))

    project.write("many.yaml", "jobs: {a: {each: {count: 900000}, run: ls}}")
    assert "limit of 2,000,000 jobs" in refusal(includes("many.yaml", 3))
    project.write("long.yaml", f"jobs: {{a: {{run: {'x' * 100_000}}}}}")
    assert "32 MiB of text" in refusal(includes("long.yaml", 400))
    project.write("0.yaml", "jobs: {a: {run: ls}}")
    for level in range(1, 6):
        project.write(f"{level}.yaml", includes(f"{level - 1}.yaml", 10))
    assert "limit of 10,000 includes" in refusal(includes("5.yaml", 10))


# The graph


def test_the_graph_is_drawn_by_groups_before_anything_has_run(project, modules):
    project.write("samples.csv", SAMPLES)
    project.write("b.yaml", MAIN)
    dot = project.cli("graph", "b.yaml", "--format", "dot", "-p", "second=no").stdout
    assert re.findall(r'"(\S+)" -> "(\S+)"', dot) == [
        ("make", "raw/stats"),
        ("raw/stats", "raw/sum"),
        ("raw/sum", "last"),
    ]
    assert r'"make\n3 jobs"' in dot
    assert "again" not in dot
    project.cli("graph", "b.yaml", "-o", "g.svg")
    assert "again/stats" in "".join(ElementTree.fromstring(project.read("g.svg")).itertext())
    assert not (project / ".batchyard").exists()


def test_the_graph_has_the_jobs_behind_a_made_sheet_and_those_of_a_script(project):
    project.write("b.yaml", MADE.replace("SHEET", "n.csv").replace("OUTPUT", "n.csv"))
    assert project.cli("graph", "b.yaml", "--format", "mermaid").stdout == textwrap.dedent("""\
        flowchart LR
          g0["list<br>1 job"]
          g1["call<br>known later"]
          g2["gather<br>known later"]
          g0 --> g1
          g1 --> g2
        """)
    project.write(
        "b.py",
        """
        from batchyard import Batch
        batch = Batch("b")
        parts = [batch.shell("ls", name=f"part/{n}", outputs={"o": f"p{n}"})["o"] for n in range(2)]
        batch.shell("ls", name='a "b"', inputs={"parts": parts})
        print("noise")
        batch.run()
        open("p0")""",
    )
    dot = project.cli("graph", "b.py", "--format", "dot").stdout
    assert dot.startswith("digraph")
    assert r'"part" -> "a \"b\""' in dot
