"""A wrong batch file is refused before any job starts, with the file, the line and the cause."""

import json

import pytest

from batchyard import InvalidInput
from batchyard.batch_file import load_batch, plan_file, planner

SHEET = "sample,lane,fastq\na,1,a1.fq\na,2,\nb,1,b1.fq\n"
MAKE = 'make: {each: s.csv, outputs: {out: {temp: x}}, run: echo $sample $lane > "$out"}'


@pytest.fixture
def faults(project):
    def faults(text, *flags, sheet=SHEET):
        project.write("s.csv", sheet)
        project.write("b.yaml", text)
        with pytest.raises(InvalidInput) as refusal:
            load_batch("b.yaml", flags).run(dry_run=True, quiet=True)
        return list(refusal.value.faults)

    return faults


def jobs(*entries):
    return "jobs:\n" + "".join(f"  {entry}\n" for entry in entries)


def test_all_faults_come_at_once_with_their_lines(faults):
    found = faults(
        """\
        jobs:
          align:
            each: s.csv
            memroy: 1G
            outputs: {bam: "{smaple}.bam"}
            run: "true"
            run: "false"
          stats:
            time: soon
            inputs: {bam: {from: aling.bam}}
            run: "true"
          lone:
            input: {ref: absent.fa}
            run: "true"
        """
    )
    assert found[:5] == [
        'b.yaml, line 4: "align" has an unknown key "memroy"; did you mean "memory"?',
        'b.yaml, line 5: job "align": s.csv has no column "smaple"; did you mean "sample"?',
        'b.yaml, line 7: "run" is repeated from line 6; keep one',
        found[3],
        'b.yaml, line 10: job "stats": there is no job "aling"; did you mean "align"?',
    ]
    assert found[3].startswith('b.yaml, line 9: job "stats": time: ')
    assert 'line 13: "lone" has an unknown key "input"; did you mean "inputs"?' in found[5]
    assert found[6].startswith('b.yaml, line 12: job "lone"')
    assert "absent.fa" in found[6]
    assert len(found) == 7


ONE_FAULT = {
    "a: {command: x}": 'unknown key "command"; did you mean "run"?',
    "a: {run: x, each: s.csv, env: {A: '{lane2}'}}": ". To keep the braces, double them",
    "a: {run: x, threads: 2}": 'did you mean "cpu"?',
    "a: echo hi": 'must be a mapping, but is text; write indented lines such as "run: ..."',
    "a: {run: x, each: [b]}": "values are written {grid: {x: [a, b]}}",
    "a: {cpu: 1}": "it needs run (a script) or python",
    "a: {run: [x]}": "run must be text, but is a list",
    "a: {run: x, inputs: {i: {fastq}}}": 'YAML needs quotes around braces: write "{fastq}"',
    "a: {run: x, cpu: {n}}": 'YAML needs quotes around braces: write "{n}"',
    "a: {run: x, outputs: {o: {tmp: y}}}": 'path, temp; did you mean "temp"?',
    "a: {run: x, outputs: {o: {path: y, optional: maybe}}}": "optional must be true or false",
    "a: {run: x, each: {count: 2, sheet: s.csv}}": "has both sheet and count",
    "a: {run: x, each: {count: 1.5}}": 'count must be a whole number from 1, not "1.5"',
    "a: {run: x, each: {count: 1000000000000}}": "above the limit of 2,000,000 jobs",
    "a: {run: x, each: [{count: 2000}, {count: 2000, as: j}]}": "limit of 2,000,000 jobs",
    "a: {run: x, each: {grid: {k: []}}}": 'the grid has no values for "k"',
    "a: {run: x, each: {files: '*.fq'}}": 'no file matches "*.fq"',
    "a: {run: x, each: '*.fq'}": 'a glob is written {files: "*.fq"}',
    "a: {run: x, each: absent.csv}": "absent.csv: no such file",
    "a: {run: x, each: {sheet: s.csv, distinct: [lanes]}}": 'no column "lanes"; did you mean',
    "a: {run: echo $lane, each: {sheet: s.csv, distinct: sample}}": "not among the distinct",
    "a: {run: cat $fastqs, each: s.csv}": 'script reads "fastqs", but s.csv has no column',
    "a: {run: 'echo {sample}.bam', each: s.csv}": 'write "$sample", or put the braces in single',
    """a: {run: 'x > "{o}"', outputs: {o: o.txt}}""": "{o} is not filled in in a script",
    "a: {run: x, each: s.csv, uses: [lame]}": 'no column "lame"; did you mean "lane"?',
    "a: {run: echo $index, each: [{count: 2}, {count: 3}]}": "comes from two parts of each",
    "a: {run: x, each: s.csv, env: {A: '{smaple}'}}": "To keep the braces, double them",
    "a: {run: x, each: s.csv, outputs: {o: '{fastq}.md5'}}": 'row 3: column "fastq" is empty',
    "a: {run: x, each: s.csv, outputs: {o: '{sample}.txt'}}": (
        's.csv, row 3: s.csv, row 2 also has the output "a.txt"; put {lane} in it, or use distinct'
    ),
    "a: {run: x, each: s.csv, name: '{lane}'}": 'also has the name "1"',
    "a: {run: cat $parts, each: s.csv, params: {parts: [x]}}": '"parts" is a list',
    "a: {run: x, after: a}": 'wait for each other: "a" -> "a"',
    "a: {python: 'absent:f'}": 'there is no module "absent"',
    "a: {python: 'json:dump_s'}": 'has no "dump_s"; did you mean "dumps"?',
    "a: {python: 'json:dumps', each: s.csv}": 'function takes "obj", but s.csv has no column',
    "a: {run: x, inputs: {i: {from: make.uot}}}": 'has no output "uot"; did you mean "out"?',
    "a: {run: x, inputs: {i: {from: make}}}": 'an input names an output, as in "make.out"',
    "a: {run: x, params: {i: {from: make.out}}}": "a file goes under inputs",
    "a: {run: x, inputs: {i: {from: make.out}}}": 'from matches 3 jobs of "make", among them',
    "a: {run: x, each: {count: 2}, inputs: {i: {all: make.out}}}": "all needs by: [COLUMNS]",
    "a: {run: x, each: {grid: {sample: [b, c]}}, inputs: {i: {from: make.out, by: sample}}}": (
        'from matches no job of "make" with sample "c"'
    ),
    "a: {run: x, each: {count: 1}, inputs: {i: {all: make.out, by: index}}}": (
        'by, in job "make": s.csv has no column "index"'
    ),
    "a: {run: x, each: {files: {from: make.out}}}": "must be a directory output",
}


@pytest.mark.parametrize("entry", ONE_FAULT)
def test_one_slip_gives_one_fault(faults, entry):
    (fault,) = faults(jobs(MAKE, entry))
    assert fault.startswith("b.yaml, line 3")
    assert ONE_FAULT[entry] in fault


@pytest.mark.parametrize(
    ("pattern", "cell"),
    [
        ("out/{s}.txt", "../x"),
        ("out/{s}/x.txt", ".."),
        ("out/.{s}/x.txt", "."),
        ("out/{s}/", "."),
        ("out/{s}", "a/"),
        ("out/{s}.txt", "a/../../b"),
        ("{s}.txt", "/tmp/x"),
        ("{s}/x.txt", "~"),
        ("/data/{s}/x.txt", "../etc"),
    ],
)
def test_a_cell_cannot_lead_an_output_out_of_its_folder(faults, pattern, cell):
    entry = f"a: {{run: x, each: s.csv, outputs: {{o: '{pattern}'}}}}"
    (fault,) = faults(jobs(entry), sheet=f"s,n\n{cell},1\n")
    assert f's.csv, row 2: column "s" holds "{cell}", which would lead output "o" out' in fault


@pytest.mark.parametrize(
    "script",
    [
        "tool -o '{sample}.fq'",
        "tool -o {other}.fq {{lane}} # {sample}",
        'sed "s/{sample}/$sample/"',
        """python -c "for lane in 1, 2: print(f'{lane}')" """,
        "cat <<END\n{sample}\nEND",
    ],
)
def test_braces_that_are_meant_for_a_program_stay_in_a_script(project, script):
    project.write("s.csv", SHEET)
    project.write("b.yaml", jobs(f"a: {{each: s.csv, run: {json.dumps(script)}}}"))
    assert len(load_batch("b.yaml", ()).run(dry_run=True, quiet=True).jobs) == 3


def test_a_value_is_never_code_in_setup(faults):
    (fault,) = faults("params: {v: }\n" + jobs("a: {run: x, setup: 'echo {v}'}"), "v=a; b")
    assert 'write "$v" in place of {v}' in fault
    entry = "a: {run: x, each: s.csv, setup: 'echo {s}'}"
    (fault,) = faults(jobs(entry), sheet="s\n$(touch x)\n")
    assert 'write "$s" in place of {s}' in fault


def test_a_bad_cell_in_an_option_names_its_row(faults):
    (fault,) = faults(jobs("a: {run: x, each: s.csv, memory: '{m}'}"), sheet="m\n1G\nlots\n")
    assert "(s.csv, row 3)" in fault


def test_a_fault_in_every_row_is_cut_short(faults):
    sheet = "s,fq\n" + "".join(f"s{n},\n" for n in range(500))
    found = faults(jobs("a: {run: x, each: s.csv, inputs: {i: '{fq}'}}"), sheet=sheet)
    assert len(found) == 21


def test_wrong_keys_that_aliases_repeat_are_cut_short(faults):
    keys = ", ".join(f"zz{n}: 1" for n in range(30))
    assert len(faults(f"x-a: &a {{{keys}}}\n" + jobs(*(f"j{n}: *a" for n in range(30))))) == 501


def test_params_must_be_declared_and_given(faults):
    text = "params: {depth: 1, genome: }\n" + jobs("a: {run: x}")
    assert faults(text, "dpeth=2") == [
        'b.yaml: -p "dpeth" is not among its params; did you mean "depth"?',
        'b.yaml, line 1: param "genome" has no value; give -p genome=VALUE',
    ]


def test_a_param_and_a_column_cannot_share_a_name(faults):
    (fault,) = faults("params: {lane: 1}\n" + jobs(MAKE))
    assert '"lane" is both a param and a variable of each' in fault


def test_a_newer_version_is_refused(faults):
    assert "upgrade it" in faults("version: 2\nwork: {}\n")[0]


def test_lists_that_would_grow_with_the_square_are_refused(faults, monkeypatch):
    monkeypatch.setattr(planner, "MOST_LISTED", 8)
    (fault,) = faults(jobs(MAKE, "a: {run: x, each: s.csv, inputs: {i: {all: make.out, by: []}}}"))
    assert "more than the limit of 8 files" in fault


def test_a_flawed_column_is_a_fault_only_of_the_job_that_uses_it(faults):
    text = jobs("a: {each: s.csv, run: echo $s}", "b: {each: s.csv, run: 'echo ${note:-}'}")
    assert faults(text, sheet="s,note,note\n1,x,y\n") == [
        'b.yaml, line 3: job "b": s.csv, row 1: more than one column is called "note"; rename one'
    ]


@pytest.mark.parametrize(
    "text",
    [
        f"x-s: &s {'a' * 20_000}\nx-l: &l [{'*s,' * 100}]\nx-m: [{'*l,' * 100}]",
        f"params: {{p: {'a' * 20_000}}}\n"
        + jobs(f"a: {{params: {{q: '{'{p}' * 5000}'}}, run: ls}}"),
        f"params: {{p: {'a' * 20_000}}}\n"
        + jobs(f"a: {{each: {{count: 200}}, params: {{q: '{'{p}' * 100}'}}, run: ls}}"),
        jobs(f"a: {{each: s.csv, params: {{q: '{'{p}' * 3000}'}}, run: ls}}"),
    ],
    ids=["aliases", "a param", "many jobs", "a cell"],
)
def test_a_small_file_cannot_stand_for_too_much_text(faults, text):
    assert "MiB of text" in faults(text, sheet="p\n" + "a" * 100_000)[0]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("each: {count: 2}, log: one.log", '"one.log" is also the log of job "a/0"'),
        ("inputs: {i: s.csv}, log: s.csv", "is an input, or is or overlaps an output"),
        ("outputs: {o: d/}, log: d/x.log", "is an input, or is or overlaps an output"),
        ("log: logs/", "is not the path of a file on this machine"),
        ("memory: []", "a list must have from 1 to 100 values"),
        ("retry_on: [time]", 'nor a reason; did you mean "timeout"'),
    ],
)
def test_a_wrong_log_or_retry_is_refused(faults, keys, cause):
    (fault,) = faults(jobs(f"a: {{{keys}, run: ls}}"))
    assert cause in fault


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("inputs: {i: {from: make.out}}", 'from needs by: [COLUMNS], since "make" has a different'),
        ("inputs: {i: {from: make.out, by: smaple}}", 'by, in job "make": s.csv has no column'),
        ("inputs: {i: {from: list}}", 'an input names an output, as in "list.out"'),
        ("params: {i: {from: list.out}}", "a file goes under inputs"),
    ],
)
def test_a_wrong_from_is_refused_before_its_jobs_sheet_is_made(faults, keys, cause):
    maker = "list: {outputs: {out: made.csv}, run: ls}"
    (fault,) = faults(
        jobs(MAKE, maker, f"a: {{each: {{sheet: {{from: list.out}}}}, {keys}, run: ls}}")
    )
    assert fault.startswith('b.yaml, line 4: job "a": ') and cause in fault


def test_a_made_sheet_is_one_source_by_its_path_and_with_from(project):
    project.write(
        "b.yaml",
        jobs(
            "list: {outputs: {out: made.csv}, run: ls}",
            "a: {each: made.csv, outputs: {out: {temp: x}}, run: ls}",
            "b: {each: {sheet: {from: list.out}}, inputs: {i: {from: a.out}}, run: ls}",
        ),
    )
    assert load_batch("b.yaml").run(dry_run=True, quiet=True).counts == {"waiting": 3}


@pytest.mark.parametrize("flags", [(), ("filter.depth=5",)])
def test_a_nested_param_without_default_is_one_fault(faults, flags):
    text = "params:\n  filter: {quality: 1, depth: 2}\n" + jobs(
        "a: {name: '{filter.depth}', run: ls}"
    )
    (fault,) = faults(text, *flags)
    assert fault.startswith("b.yaml, line 2: ") and "nested values go under default" in fault


@pytest.mark.parametrize(
    ("keys", "count"), [("", 1), (", retries: 1", 0), (", retries: 0", 0), (", time: [1m, 2m]", 0)]
)
def test_retry_on_without_retries_is_warned_of_once(project, capsys, keys, count):
    project.write("b.yaml", jobs(f"a: {{each: {{count: 2}}, retry_on: [3]{keys}, run: ls}}"))
    load_batch("b.yaml").run(dry_run=True)
    assert capsys.readouterr().err.count('job "a/0" has retry_on but no retries') == count


def test_a_glob_is_compared_with_an_entrys_outputs_once(project, monkeypatch):
    compared = []
    monkeypatch.setattr("batchyard.batch_file.slips._missed", lambda *a: compared.append(a[1]))
    project.write("in/a.txt", "")
    text = jobs(
        "list: {outputs: {out: made.csv}, run: ls}",
        "a: {each: {files: in/*.txt}, run: ls}",
        "b: {each: {files: in/*.txt}, run: ls}",
        "late: {each: made.csv, run: echo $x}",
    )
    project.write("b.yaml", text)
    planned = plan_file("b.yaml", (), ())
    project.write("made.csv", "x\n1\n")
    planned.advance(frozenset(planned._promised["late"][0]))
    assert planned.made["late"].jobs and compared == ["in/*.txt"]
