#!/bin/bash
# make-reads.sh SAM FAI FOLDER: makes lanes of the one person's reads that come with samtools.
# The "normal" lacks the reads that differ from seq1, so the variants there look somatic.
set -euo pipefail
sam=$1 fai=$2 folder=$3

lane() {
    samtools view -ht "$fai" "$sam" | awk "/^@/ || ($2)" | samtools sort -n -u |
        samtools fastq -1 "$folder/$1_1.fq" -2 "$folder/$1_2.fq" -0 /dev/null -s /dev/null
}

lane odd '$1 ~ /[13579]$/'
lane even '$1 ~ /[02468]$/'
lane normal '$3 == "seq2" || ($6 ~ /^[0-9]+M$/ && /NM:i:0/)'
