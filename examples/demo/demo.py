"""Counts the words in some of Python's own source files, in parallel, and ranks them.

Run it twice: the second time nothing starts. Then change TOP, and only the ranking runs again.
"""

import argparse
import difflib
import inspect
import textwrap
from collections import Counter
from pathlib import Path

from batchyard import Batch, Temp

TOP = 5

batch = Batch("demo")
counts = [
    batch.shell(
        'grep -oE "[a-z]{6,}" "$source" | sort | uniq -c > "$counts"',
        name=f"count/{module.__name__}",
        inputs={"source": module.__file__},
        outputs={"counts": Temp("counts.txt")},
    )
    for module in (argparse, difflib, inspect, textwrap)
]


def rank(counts: list[Path], table: Path) -> list[tuple[str, int]]:
    totals: Counter[str] = Counter()
    for file in counts:
        for line in file.read_text().splitlines():
            count, word = line.split()
            totals[word] += int(count)
    table.write_text("".join(f"{word}\t{count}\n" for word, count in totals.most_common()))
    return totals.most_common(TOP)


ranking = batch.python(
    rank,
    name="rank",
    inputs={"counts": [job["counts"] for job in counts]},
    outputs={"table": "results/words.tsv"},
)
batch.run()
for word, count in ranking.result():
    print(f"{count:6}  {word}")
