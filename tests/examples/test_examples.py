"""The examples, the code in the docs, and the installed package work as written."""

import os
import re
import shutil
import sys

import pytest

from batchyard import Batch, backends
from support import REPOSITORY, needs

pytestmark = pytest.mark.slow

BY_HAND = """
    cp /usr/share/doc/samtools/examples/ex1.{fa,sam.gz} .
    samtools faidx ex1.fa; bwa index ex1.fa
    samtools view -bt ex1.fa.fai ex1.sam.gz | samtools collate -Ou - | samtools fastq - > e.fq
    bwa mem -p ex1.fa e.fq | samtools sort -o e.bam
    bcftools mpileup -f ex1.fa e.bam | bcftools call -mv | grep -v '^#' | cut -f 1,2,4,5
"""


def copy_example(project, name):
    leftovers = shutil.ignore_patterns(".batchyard", "results", "__pycache__")
    shutil.copytree(
        REPOSITORY / "examples" / name, project.folder, ignore=leftovers, dirs_exist_ok=True
    )


@needs("bwa", "samtools", "bcftools")
@pytest.mark.skipif(
    not os.path.exists("/usr/share/doc/samtools/examples/ex1.sam.gz"),
    reason="not installed: the examples of Debian's samtools",
)
@pytest.mark.parametrize("file", ["variants.py", "variants.yaml"])
def test_the_variants_example_makes_the_calls_that_are_made_by_hand(project, file):
    copy_example(project, "variants")
    project.cli("run", file)
    calls = [line.partition("\t")[2] for line in project.read("results/calls.tsv").splitlines()[1:]]
    assert len(calls) == 7
    assert calls == project.cli("-ec", BY_HAND, command=["bash"]).stdout.splitlines()
    for either in ("variants.py", "variants.yaml"):
        assert set(project.states("run", either).values()) == {"reused"}


PAGES = {
    "README.md": {"printed": "3 words\n", "told": 'would run words/b: input "texts/b.txt" changed'},
    "docs/reference/api.md": {"printed": "True succeeded 1024\n"},
    "docs/guides/python-batches.md": {"sizes.txt": "4 4 2\n", "results/shout.txt": "HELLO\nWORLD"},
    "docs/guides/snakemake-nextflow.md": {"counts.txt": "2 pear\n"},
    "docs/guides/executor.md": {"printed": "[0, 1, 4, 9, 16]"},
    "docs/guides/experiments.md": {
        "printed": "train(lr=0.25, depth=1) 1.0\n",
        "told": "10 succeeded",
    },
    "docs/guides/python-jobs.md": {"printed": "2 runs\n[0, 1, 4, 9]", "total.txt": "23\n"},
    "docs/guides/batch-files.md": {
        "results/total.txt": "5\n",
        "joint/chr1.txt": "chr1 b 1",
        "best.txt": "100",
    },
    "docs/guides/pipelines.md": {
        "calls/t1.txt": "tumour t1.2 marked\nnormal n1.1 marked\n",
        "qc/t1.txt": "2\n",
        "pairs.svg": "qc/lines",
    },
    "docs/guides/hail.md": {"greetings.txt": "Hello, Ada\nHello, Grace\n", "told": "4 reused"},
    "docs/guides/gbatch.md": {"job.json": '"taskCount": "4"', "printed": "task 1 of 2\n"},
    "docs/targets/google.md": {"printed": '"taskCount": 1000'},
    "docs/guides/clean.md": {
        "told": 'would run numbers: its Temp "n.txt" was removed, and "sum" needs it'
    },
    "docs/guides/inspecting.md": {
        "printed": '"find/dog" failed: exit code 1',
        "told": "+ grep dog",
    },
    "docs/guides/sheets.md": {"notes/b.txt": "2\n"},
    "docs/guides/map.md": {"printed": "0\n1\n4\n9\n02134 Boston\n"},
    "docs/reference/settings.md": {"printed": "batchyard.toml, line 5"},
}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run(project, page):
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    blocks = r"(?s)(?:<!-- file: (\S+) -->\n)?```(\w+)\n(.*?)```"
    results = []
    for name, language, code in re.findall(blocks, (REPOSITORY / page).read_text()):
        if name:
            project.write(name, code)
        elif language == "sh":
            results.append(project.cli("-ec", code, command=["bash"], env=path))
        elif language == "python":
            results.append(project.python("-c", code))
    project.write("printed", "".join(result.stdout for result in results))
    project.write("told", "".join(result.stderr for result in results))
    for name, expected in PAGES[page].items():
        assert expected in project.read(name)


@needs("git")
def test_installed_from_a_git_url_it_runs_the_demo_outside_the_checkout(project, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        REPOSITORY / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    commit = "git init -q; git add .; git -c user.name=t -c user.email=t@example.org commit -qm all"
    project.cli("-ec", f'cd "$0"; {commit}', source, command=["sh"])
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    project.python("-m", "pip", "wheel", *offline, "-w", tmp_path, f"git+file://{source}")
    project.python("-m", "pip", "install", *offline, "--target", site, *tmp_path.glob("*.whl"))
    assert (site / "batchyard/py.typed").exists()
    copy_example(project, "demo")
    environment = {"PYTHONPATH": str(site)}
    assert (
        str(site)
        in project.python("-c", "import batchyard; print(batchyard)", env=environment).stdout
    )
    result = project.cli("run", "demo.py", command=[site / "bin/batchyard"], env=environment)
    assert "5 succeeded" in result.stderr


def test_the_toy_back_end_of_the_contributing_page_runs_jobs(project, monkeypatch):
    page = (REPOSITORY / "CONTRIBUTING.md").read_text()
    project.write(
        "toy_backend.py", re.search(r"(?s)toy_backend.py -->\n```python\n(.*?)```", page)[1]
    )
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.setitem(backends._BUILT_IN, "toy", "toy_backend:ToyBackend")
    batch = Batch("toy")
    batch.shell('nice > "$o"', outputs={"o": "o"}, settings={"nice": 3})
    late = batch.shell("sleep 600", time=0.2)
    batch.run(on="toy", check=False)
    assert (int(project.read("o")), late.reason) == (min(os.nice(0) + 3, 19), "timeout")
