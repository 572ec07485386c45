# Counts the reads in each sample's BAM. Any pipeline can include it.
params:
  samples: {help: A sheet with the column sample.}
  outdir: qc
inputs:
  bam: The alignments of each sample.
jobs:
  flagstat:
    each: "{samples}"
    inputs: {bam: {input: bam}}
    outputs: {counts: "{outdir}/{sample}.flagstat"}
    run: samtools flagstat "$bam" > "$counts"
  summary:
    inputs: {counts: {all: flagstat.counts}, script: summary.awk}
    outputs: {table: "{outdir}/summary.tsv"}
    run: awk -f "$script" "${counts[@]}" > "$table"
