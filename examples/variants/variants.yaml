# Calls variants in the human reads that come with samtools. Needs bwa, samtools and bcftools.
#
#   batchyard run variants.yaml [-p data=FOLDER]
name: variants
params:
  data: /usr/share/doc/samtools/examples
defaults: {memory: 500MiB, time: 10m}
jobs:
  index:
    inputs: {fasta: "{data}/ex1.fa"}
    outputs:
      ref: {temp: ref.fa, suffixes: ["", .fai, .amb, .ann, .bwt, .pac, .sa]}
    run: |
      cp "$fasta" "$ref"
      samtools faidx "$ref"
      bwa index "$ref"
  fastq:
    each: samples.csv
    name: "fastq/{sample}"
    inputs: {ref: {from: index.ref}, sam: "{data}/{reads}"}
    outputs: {fastq: {temp: reads.fq}}
    run: |
      samtools view -bt "$ref.fai" "$sam" | samtools collate -Ou - | samtools fastq - > "$fastq"
  align:
    each: samples.csv
    inputs: {ref: {from: index.ref}, reads: {from: fastq.fastq}}
    outputs:
      bam: {path: "results/{sample}.bam", suffixes: ["", .bai]}
    run: |
      bwa mem -t "$BATCHYARD_CPUS" -R "@RG\tID:$sample\tSM:$sample" -p "$ref" "$reads" |
          samtools sort -o "$bam"
      samtools index "$bam"
  call:
    each: [samples.csv, {grid: {region: [seq1, seq2]}}]
    inputs: {ref: {from: index.ref}, bam: {from: align.bam}}
    outputs: {vcf: {temp: calls.vcf}}
    run: |
      bcftools mpileup -f "$ref" -r "$region" "$bam" | bcftools call -mv -o "$vcf"
  gather:
    each: samples.csv
    inputs: {parts: {all: call.vcf}}
    outputs: {vcf: "results/{sample}.vcf"}
    run: |
      bcftools concat -o "$vcf" "${parts[@]}"
  summary:
    inputs: {vcfs: {all: gather.vcf}}
    outputs: {table: results/calls.tsv}
    python: calls:tabulate
