# Calls variants for tumour/normal pairs and for tumours alone. Needs bwa, samtools and bcftools.
#
#   batchyard run somatic.yaml --params params.yaml [--on slurm]
name: somatic
params:
  data:
    default: /usr/share/doc/samtools/examples
    help: The folder with ex1.fa and ex1.sam.gz.
  dedup: {default: false, type: bool, help: Mark duplicates.}
  window: {default: 1000, type: int, help: The bases in one interval.}
  filter:
    default: {min_qual: 20}
    type: float
    help: Calls of a lower quality are dropped.
defaults: {memory: 500MiB, time: 10m}

x-tumours: &tumours {sheet: samples.tsv, where: {status: tumour}}

include:
  qc:
    file: steps/qc.yaml
    params: {samples: samples.tsv, outdir: results/qc}
    inputs: {bam: {from: [dedup.bam, merge.bam]}}

jobs:
  index:
    inputs: {fasta: "{data}/ex1.fa"}
    outputs:
      ref: {temp: ref.fa, suffixes: ["", .fai, .amb, .ann, .bwt, .pac, .sa]}
    run: |
      cp "$fasta" "$ref"
      samtools faidx "$ref"
      bwa index "$ref"

  # Stands in for a sequencer: it makes the files that units.tsv names.
  reads:
    inputs: {sam: "{data}/ex1.sam.gz", ref: {from: index.ref}, script: scripts/make-reads.sh}
    outputs: {folder: reads/}
    run: bash "$script" "$sam" "$ref.fai" "$folder"

  align:
    each: {sheet: units.tsv, join: samples.tsv}
    name: "align/{sample}/{lane}"
    inputs:
      ref: {from: index.ref}
      r1: "{fq1}"
      r2: {path: "{fq2}", optional: empty}
    outputs: {bam: {temp: lane.bam}}
    log: "logs/align/{sample}.{lane}.log"
    memory: [500MiB, 1GiB]
    retry_on: [memory]
    run: |
      group="@RG\tID:$sample.$lane\tSM:$sample\tLB:$patient.$status"
      bwa mem -t "$BATCHYARD_CPUS" -R "$group" "$ref" "$r1" ${r2:+"$r2"} |
          samtools fixmate -mu - - | samtools sort -o "$bam"

  merge:
    each: samples.tsv
    name: "merge/{sample}"
    inputs: {lanes: {all: align.bam}}
    outputs: {bam: {temp: merged.bam, suffixes: ["", .bai]}}
    run: |
      samtools merge "$bam" "${lanes[@]}"
      samtools index "$bam"

  dedup:
    each: samples.tsv
    when: "{dedup}"
    inputs: {merged: {from: merge.bam}}
    outputs: {bam: {temp: marked.bam, suffixes: ["", .bai]}}
    run: |
      samtools markdup "$merged" "$bam"
      samtools index "$bam"

  intervals:
    inputs: {ref: {from: index.ref}}
    outputs: {sheet: {temp: intervals.tsv}}
    run: |
      awk -v size="$window" 'BEGIN { print "region" } {
          for (start = 1; start <= $2; start += size) print $1 ":" start "-" start + size - 1
      }' "$ref.fai" > "$sheet"

  call:
    each: [*tumours, {sheet: {from: intervals.sheet}}]
    inputs:
      ref: {from: index.ref}
      tumour: {from: [dedup.bam, merge.bam]}
      normal:
        from: [dedup.bam, merge.bam]
        by: {patient: patient, status: {is: normal}}
        optional: true
    params: {min_qual: "{filter.min_qual}"}
    name: "call/{sample}/{region}"
    outputs: {vcf: {temp: calls.vcf}}
    run: |
      keep="QUAL >= $min_qual"
      if [ -n "$normal" ]; then keep+=' && GT[0] = "alt" && GT[1] = "RR"'; fi
      bcftools mpileup -f "$ref" -r "$region" "$tumour" ${normal:+"$normal"} |
          bcftools call -mv | bcftools view -i "$keep" -o "$vcf"

  gather:
    each: *tumours
    inputs: {parts: {all: call.vcf}}
    outputs: {vcf: "results/{sample}.vcf"}
    run: bcftools concat -o "$vcf" "${parts[@]}"
