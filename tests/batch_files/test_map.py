"""`batchyard map`, as a user types it."""

import gzip

import pytest

from batchyard.cli.map import map as map_command
from batchyard.core.options import OPTIONS
from support import BATCHYARD

pytestmark = pytest.mark.slow

ZIP = ("map", 'gzip -nc "$file" > "$out"', "--files", "data/*.txt", "--output", "out=z/{stem}.gz")


def test_files_are_mapped_and_only_new_or_changed_ones_again(project):
    names = ["a;b", 'it\'s "q"', "-n", "$(id)", "größe 2", "{stem}"]
    for name in names:
        project.write(f"data/{name}.txt", name)
    project.cli(*ZIP)
    for name in names:
        assert gzip.decompress((project / f"z/{name}.gz").read_bytes()).decode() == name
    project.write("data/-n.txt", "changed")
    project.write("data/new.txt", "new")
    done = {name for name, state in project.states(*ZIP).items() if state != "reused"}
    assert done == {"map/-n", "map/new"}


def test_output_is_printed_in_order_also_when_reused_or_failed(project):
    # The first job can end only after the last.
    script = f"""echo $index >> "$LEDGER"; [ $index != 0 ] || {project.WAIT}
        echo "out $index"; [ $index != 2 ] || {{ touch "$GATES/open"; exit 3; }}"""
    for _ in range(2):
        done = project.cli("map", script, "--count", "3", "-j", "3", "--print", status=1)
        assert done.stdout == "out 0\nout 1\nout 2\n"
    assert project.counts() == {"0": 1, "1": 1, "2": 2}


def test_one_liners_do_not_forget_each_other(project):
    for word in "aba":
        project.cli("map", f'echo {word}$index >> "$LEDGER"', "--count", "1")
    assert project.ledger() == ["a0", "b0"]


def test_options_params_and_columns_come_as_typed(project):
    project.write("s.csv", "Sample ID;Tool\n007;x\n")
    project.write(
        "tools/x.sh", 'echo "$sample_id $rate $MODE $BATCHYARD_CPUS $(cat "$ref")"; false'
    )
    project.write("x.txt", "ref")
    flags = "--each s.csv --uses sample_id -p rate=1.10 --env MODE=no --cpu 2 -j 2 --no-strict -k"
    more = "--project-files tools --input ref={tool}.txt --time 01:30:00"
    done = project.cli("map", "sh tools/x.sh; true", *flags.split(), *more.split())
    assert done.stdout == "007 1.10 no 2 ref\n"


def test_a_script_that_ignores_its_file_gets_a_warning(project):
    project.write("a.txt", "a")
    assert "gets no argument" in project.cli("map", "wc -c", "--files", "*.txt").stderr


def test_a_sheet_can_come_through_a_pipe(project):
    line = 'printf "x\\n1\\n2\\n" | "$@" map \'echo $x\' --each - --print'
    assert project.cli("-c", line, "sh", *BATCHYARD, command=["sh"]).stdout == "1\n2\n"


def test_every_option_has_a_flag():
    names = {param.name for param in map_command.params}
    assert {name for name in OPTIONS if f"option_{name}" not in names} == {"on", "settings"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["true"], "--each SHEET, --count N or --files GLOB"),
        (["gzip {}", "--files", "*"], 'write "$file"'),
        (["true", "--files", "a.txt", "b.txt"], "put the script and globs in quotes"),
        (["true", "--count", "2", "--output", "x.txt"], "write it as NAME=VALUE"),
        (["true", "--count", "2", "--output", "o=x.txt"], "put {index} in it"),
        (["true", "--count", "2", "--output", "o={stem}"], 'no variable or param "stem"'),
        (["true", "--count", "2", "--memory", "lots"], "memory: "),
        (["true", "--count", "9" * 5000], "above the limit"),
    ],
)
def test_a_slip_is_explained(project, arguments, message):
    assert message in project.cli("map", *arguments, status=2).stderr


def test_a_sheet_without_a_header_is_named_by_flags_or_keys(project):
    project.write("r.bed", "chr1\t0\t9\nchr2\t5\t7\n")
    flags = ("--each", "r.bed", "--columns", "chrom,start,end", "--no-header", "--print")
    assert project.cli("map", 'echo "$chrom:$end"', *flags).stdout == "chr1:9\nchr2:7\n"
    each = "{sheet: r.bed, columns: [chrom, start, end], header: false}"
    project.write("b.yaml", f"jobs: {{a: {{each: {each}, run: echo $chrom}}}}")
    assert list(project.states("run", "b.yaml")) == ["a/chr1", "a/chr2"]
