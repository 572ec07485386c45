# One row for each file that samtools flagstat wrote.
BEGIN { OFS = "\t"; print "sample", "reads", "duplicates", "mapped" }
$4 == "in" { reads = $1 }
$4 == "duplicates" { duplicates = $1 }
$4 == "mapped" {
    sample = FILENAME; sub(/.*\//, "", sample); sub(/\.flagstat$/, "", sample)
    print sample, reads, duplicates, $1
}
