"""The variants batch file, and the examples on the pages about batch files, work as written."""

import os
import re
import shutil
import sys

import pytest

from support import REPOSITORY, needs

pytestmark = pytest.mark.slow

BY_HAND = """
    cp /usr/share/doc/samtools/examples/ex1.{fa,sam.gz} .
    samtools faidx ex1.fa; bwa index ex1.fa
    samtools view -bt ex1.fa.fai ex1.sam.gz | samtools collate -Ou - | samtools fastq - > e.fq
    bwa mem -p ex1.fa e.fq | samtools sort -o e.bam
    bcftools mpileup -f ex1.fa e.bam | bcftools call -mv | grep -v '^#' | cut -f 1,2,4,5
"""


@needs("bwa", "samtools", "bcftools")
@pytest.mark.skipif(
    not os.path.exists("/usr/share/doc/samtools/examples/ex1.sam.gz"),
    reason="not installed: the examples of Debian's samtools",
)
def test_the_variants_batch_file_makes_the_calls_that_are_made_by_hand(project):
    for name in ("variants.yaml", "samples.csv", "calls.py"):
        shutil.copy(REPOSITORY / "examples/variants" / name, project / name)
    project.cli("run", "variants.yaml")
    calls = [line.partition("\t")[2] for line in project.read("results/calls.tsv").splitlines()[1:]]
    assert len(calls) == 7
    assert calls == project.cli("-ec", BY_HAND, command=["bash"]).stdout.splitlines()
    assert set(project.states("run", "variants.yaml").values()) == {"reused"}


PAGES = {
    "batch-files": {"results/total.txt": "5\n", "joint/chr1.txt": "chr1 b 1", "best.txt": "100"},
    "sheets": {"notes/b.txt": "2\n"},
    "map": {"printed": "0\n1\n4\n9\n02134 Boston\n"},
    "settings": {"printed": "batchyard.toml, line 5"},
}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run(project, page):
    text = (REPOSITORY / f"docs/{page}.md").read_text()
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    printed = ""
    for name, language, code in re.findall(
        r"(?s)(?:<!-- file: (\S+) -->\n)?```(\w+)\n(.*?)```", text
    ):
        if name:
            project.write(name, code)
        elif language == "sh":
            printed += project.cli("-ec", code, command=["bash"], env=path).stdout
        elif language == "python":
            printed += project.python("-c", code).stdout
    project.write("printed", printed)
    for name, expected in PAGES[page].items():
        assert expected in project.read(name)
