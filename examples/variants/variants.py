"""Calls variants in the human reads that come with samtools. Needs bwa, samtools and bcftools.

batchyard run variants.py [FOLDER WITH ex1.fa AND ex1.sam.gz]
"""

import sys
from pathlib import Path

from calls import tabulate

from batchyard import Batch, File, Temp

data = Path(sys.argv[1] if sys.argv[1:] else "/usr/share/doc/samtools/examples")
batch = Batch("variants", memory="500MiB", time="10m")

index = batch.shell(
    'cp "$fasta" "$ref"\nsamtools faidx "$ref"\nbwa index "$ref"\n',
    name="index",
    inputs={"fasta": data / "ex1.fa"},
    outputs={"ref": Temp("ref.fa", suffixes=["", ".fai", ".amb", ".ann", ".bwt", ".pac", ".sa"])},
)
fastq = batch.shell(
    'samtools view -bt "$ref.fai" "$sam" | samtools collate -Ou - | samtools fastq - > "$fastq"\n',
    name="fastq/ex1",
    inputs={"ref": index["ref"], "sam": data / "ex1.sam.gz"},
    outputs={"fastq": Temp("reads.fq")},
)
align = batch.shell(
    'bwa mem -t "$BATCHYARD_CPUS" -R "@RG\\tID:$sample\\tSM:$sample" -p "$ref" "$reads" |\n'
    '    samtools sort -o "$bam"\n'
    'samtools index "$bam"\n',
    name="align/ex1",
    inputs={"ref": index["ref"], "reads": fastq["fastq"]},
    params={"sample": "ex1"},
    outputs={"bam": File("results/ex1.bam", suffixes=["", ".bai"])},
)
parts = [
    batch.shell(
        'bcftools mpileup -f "$ref" -r "$region" "$bam" | bcftools call -mv -o "$vcf"\n',
        name=f"call/ex1/{region}",
        inputs={"ref": index["ref"], "bam": align["bam"]},
        params={"region": region},
        outputs={"vcf": Temp("calls.vcf")},
    )
    for region in ("seq1", "seq2")
]
gather = batch.shell(
    'bcftools concat -o "$vcf" "${parts[@]}"\n',
    name="gather/ex1",
    inputs={"parts": [part["vcf"] for part in parts]},
    outputs={"vcf": "results/ex1.vcf"},
)
summary = batch.python(
    tabulate,
    name="summary",
    inputs={"vcfs": [gather["vcf"]]},
    outputs={"table": "results/calls.tsv"},
)

batch.run()
print(Path(summary["table"]).read_text(), end="")
