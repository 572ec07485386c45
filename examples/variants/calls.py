"""The Python job of variants.yaml."""


def tabulate(vcfs, table):
    """Writes a line for each variant of each sample."""
    lines = ["sample\tchrom\tpos\tref\talt"]
    for vcf in vcfs:
        for record in vcf.read_text().splitlines():
            if not record.startswith("#"):
                chrom, pos, _, ref, alt = record.split("\t")[:5]
                lines.append("\t".join([vcf.stem, chrom, pos, ref, alt]))
    table.write_text("\n".join(lines) + "\n")
