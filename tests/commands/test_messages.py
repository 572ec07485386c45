"""Messages suggest only what is plausible, and survive an ASCII locale."""

import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from batchyard import Batch, InvalidInput, cli
from batchyard.core.errors import nearest
from batchyard.core.options import OPTIONS
from batchyard.core.report import Failure, Report
from batchyard.ui.hints import hint_for

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.mark.parametrize(
    ("word", "known", "meant"),
    [
        ("memroy", OPTIONS, "memory"),
        ("Retrys", OPTIONS, "retries"),
        ("uot", ["out", "log"], "out"),
        ("aling/s1", ["align/s1", "align/s2"], "align/s1"),
        ("mode", OPTIONS, None),
        ("priority", OPTIONS, None),
        ("script", ["sort", "split"], None),
        ("fastq3", ["fastq1", "sample"], None),
        ("align/s3", ["align/s1"], None),
        ("align/c", ["align/a"], None),
        ("align/liver", ["align/lung"], None),
        ("bat", ["bam", "bai"], None),
    ],
)
def test_a_name_is_suggested_only_if_a_slip_explains_the_difference(word, known, meant):
    assert nearest(word, known) == (f'; did you mean "{meant}"?' if meant else "")


@pytest.mark.parametrize(
    ("missing", "present", "is_suggested"),
    [
        ("s1.fq", "s1.fastq.gz", True),
        ("sample_a.bam", "Sample-a.bam", True),
        ("sample3.fq", "sample1.fq", False),
        ("s1_R2.fq", "s1_R1.fq", False),
        ("patient_anna.bam", "patient_anne.bam", False),
        ("reads.b.fq", "reads.a.fq", False),
        ("1_11.fq", "11_1.fq", False),
        ("s1.bam", "s1.bam.bai", False),
    ],
)
def test_a_missing_input_is_never_taken_for_another_samples(
    project, missing, present, is_suggested
):
    project.write(present, "")
    batch = Batch("b")
    batch.shell("true", inputs={"reads": missing})
    with pytest.raises(InvalidInput, match="does not exist") as caught:
        batch.run()
    assert (present in str(caught.value)) == is_suggested


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("statsu", 'did you mean "status"?'),
        ("b.yaml", "use `batchyard run FILE`"),
        ("submit", "No such command 'submit'."),
        ("run b.yaml --froce x", "Did you mean '--force'?"),
        ("run b.yaml --cores 2", "No such option '--cores'."),
    ],
)
def test_a_command_or_a_flag_is_suggested_only_for_a_slip(project, line, ending):
    project.write("b.yaml", "")
    result = CliRunner().invoke(cli.main, line.split())
    assert result.exit_code == 2 and result.output.strip().endswith(ending)


@pytest.mark.slow
def test_every_command_takes_any_name_path_and_log_under_an_ascii_locale(project):
    project.write("café.txt", "thé\n")
    project.write("größen.csv", "probe\nÅsa\n")
    project.write("code.py", "def copy(text, out):\n    print('né'); out.write_text(text.name)\n")
    project.write(
        "bücher.yaml",
        """
        params: {wort: {default: süß, help: Größe}}
        jobs:
          zählen:
            each: größen.csv
            inputs: {text: café.txt}
            outputs: {out: "résumé/{probe}.txt"}
            log: "journal/{probe}.log"
            store: true
            run: echo "né $wort"; cat "$text" > "$out"
          py: {python: "code.py:copy", inputs: {text: café.txt}, outputs: {out: ñ.txt}}
          échec: {run: 'echo "raté" >&2; false'}
        """,
    )

    def said(*arguments, status=0, **options):
        result = project.cli(*arguments, status=status, env=ASCII, **options)
        assert "Traceback" not in result.stderr
        return result.stdout + result.stderr

    assert "raté" in said("run", "bücher.yaml", status=1)
    assert (project.read("résumé/Åsa.txt"), project.read("ñ.txt")) == ("thé\n", "café.txt")
    assert project.read("journal/Åsa.log") == "né süß\n"
    installed = [Path(sys.executable).with_name("batchyard")]
    assert "né süß" in said("logs", "zählen/Åsa", command=installed)
    assert "échec" in {job["name"] for job in json.loads(said("status", "--json"))["jobs"]}
    for arguments, expected in {
        "run bücher.yaml -n -p wort=öl": "would run zählen/Åsa",
        "run bücher.yaml --help": "Größe",
        "graph bücher.yaml --format dot -o -": "zählen",
        "lock bücher.yaml": "",
        "list": "bücher",
        "why résumé/Åsa.txt --lineage": "café.txt",
        "results": "zählen/Åsa",
        "debug échec": "échec",
        "report -o bericht-ü.html": "",
        "store list": "zählen/Åsa",
        "cancel -b bücher": "nothing is running",
        "clean --yes -b bücher": "nothing was removed",
        "doctor --set defaults.env.A=é": "é",
        "init neu-ä.yaml": "neu-ä.yaml",
    }.items():
        assert expected in said(*arguments.split()), arguments
    assert "é café\n" in said("map", 'echo "é $stem"', "--files", "caf*.txt", "--print")
    assert "fehlt-ö.yaml" in said("run", "fehlt-ö.yaml", status=2)


SCRIPT = """
from pathlib import Path
from batchyard import Batch, Temp
batch = Batch({batch!r})
shell = batch.shell('echo "né $w"', name="zählen", params={{"w": "süß"}}, {more})
call = batch.python(lambda w: w, "öl", name="größe")
batch.run()
assert (shell.log(), call.result()) == ("né süß\\n", "öl")
"""


@pytest.mark.slow
def test_a_script_that_python_runs_under_an_ascii_locale_takes_any_job_name_and_value(project):
    project.write("s.py", SCRIPT.format(batch="bücher", more=""))
    project.python("s.py", env=ASCII)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        'inputs={"i": "é"}',
        'outputs={"o": Temp("é")}',
        'log="é"',
        'inputs={"i": [*Path().glob("*.txt")]}',
    ],
)
def test_a_path_that_the_scripts_python_cannot_name_is_refused_with_the_way_out(project, more):
    project.write("é.txt", "")
    project.write("s.py", SCRIPT.format(batch="b", more=more))
    told = project.python("s.py", env=ASCII, status=2).stderr
    assert "set PYTHONUTF8=1" in told and "Traceback" not in told


@pytest.mark.slow
def test_so_is_a_project_in_such_a_folder(project):
    project.write("é/s.py", SCRIPT.format(batch="b", more=""))
    in_there = ["sh", "-c", 'cd é && exec "$@"', "sh", sys.executable]
    assert "set PYTHONUTF8=1" in project.cli("s.py", command=in_there, env=ASCII, status=2).stderr
    project.cli("-m", "batchyard", "run", "s.py", command=in_there, env=ASCII)


@pytest.mark.slow
def test_what_an_executors_call_prints_is_spelt_out_where_the_locale_lacks_it(project):
    call = "lambda: os.write(1, 'né'.encode())"
    project.write("s.py", f"import os, batchyard\nwith batchyard.Executor() as e: e.submit({call})")
    assert project.python("s.py", env=ASCII).stdout == "n\\xe9"


@pytest.mark.parametrize(("memory", "words"), [("1G", "twice"), (["1G", "3G"], "the next size")])
def test_the_hint_after_a_memory_kill_fits_the_option(project, memory, words):
    batch = Batch("b")
    spec = batch.shell("true", memory=memory)._spec
    report = Report(spec.name, failure=Failure("memory", "it ran out of memory"))
    assert words in hint_for(spec, report, batch._layout)
