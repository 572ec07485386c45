"""The somatic example makes the calls that the plain commands make, locally and on Slurm."""

import os
import shutil

import pytest

from support import REPOSITORY, needs

DATA = "/usr/share/doc/samtools/examples"
pytestmark = [
    pytest.mark.slow,
    needs("bwa", "samtools", "bcftools"),
    pytest.mark.skipif(
        not os.path.exists(f"{DATA}/ex1.sam.gz"),
        reason="not installed: the examples of Debian's samtools",
    ),
]

BY_HAND = rf"""
    mkdir hand; cd hand; cp {DATA}/ex1.fa .; samtools faidx ex1.fa; bwa index ex1.fa
    bash ../scripts/make-reads.sh {DATA}/ex1.sam.gz ex1.fa.fai .
    lane() {{
        bwa mem -R "@RG\tID:$1.$2\tSM:$1" ex1.fa "${{@:3}}" | samtools fixmate -m - - |
            samtools sort -o $1.$2.bam
    }}
    lane t1 1 odd_?.fq; lane t1 2 even_?.fq; lane n1 1 normal_?.fq
    lane t2 1 odd_?.fq; lane t2 2 even_1.fq
    for s in t1 n1 t2; do samtools merge $s.merged $s.?.bam; samtools markdup $s.merged $s.bam; done
    call() {{ bcftools mpileup -f ex1.fa "${{@:2}}" | bcftools call -mv | bcftools view -Hi "$1"; }}
    call 'QUAL >= 30 && GT[0] = "alt" && GT[1] = "RR"' t1.bam n1.bam > t1.vcf
    call 'QUAL >= 30' t2.bam > t2.vcf
"""


def calls(text):
    """Each variant with its quality, and the genotypes with their likelihoods."""
    records = (line.split("\t") for line in text.splitlines() if not line.startswith("#"))
    return [[*record[:6], *record[9:]] for record in records]


@pytest.mark.parametrize(
    "site",
    ["local_target", pytest.param("slurm_target", marks=pytest.mark.xdist_group("slurm"))],
    indirect=True,
)
def test_the_somatic_example_makes_the_calls_that_are_made_by_hand(site):
    leftovers = shutil.ignore_patterns(".batchyard", "results", "reads", "logs")
    example = REPOSITORY / "examples/somatic"
    shutil.copytree(example, site.folder, ignore=leftovers, dirs_exist_ok=True)
    command = ("run", "somatic.yaml", "--params", "params.yaml")
    assert {"dedup/n1", "call/t2/seq2:1501-2000", "qc/summary"} < site.states(*command).keys()
    site.cli("-eo", "pipefail", "-c", BY_HAND, command=["bash"])
    for sample, count in {"t1": 3, "t2": 6}.items():
        found = calls(site.read(f"results/{sample}.vcf"))
        assert len(found) == count
        assert found == calls(site.read(f"hand/{sample}.vcf"))
    assert len(site.read("results/qc/summary.tsv").splitlines()) == 4
    assert "bwa mem" in site.read("logs/align/t2.2.log")
    assert set(site.states(*command).values()) == {"reused"}
