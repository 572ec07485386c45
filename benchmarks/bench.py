"""Measures batchyard against the floor and the peers that are installed, and prints ratios."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import growth
from chart import chart
from harness import fuse_folder, plain_folder, race
from races import RACES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "parts",
    nargs="*",
    help=f"{', '.join(RACES)}, packing, rest, array, plan, million or scale",
)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--no-peers", action="store_true", help="only those that a ratio is to")
parser.add_argument("--graph", help="for packing: a table of job, seconds and parents")
parser.add_argument("--jobs", type=int, help="for dry, plan and million: how many")
parser.add_argument("--work", choices=["calls", "echo"], default="calls", help="for million")
parser.add_argument("--chart", type=Path, help="write an SVG chart here")
arguments = parser.parse_args()

OTHERS = {
    "packing": partial(growth.packing, table=arguments.graph),
    "rest": growth.rest,
    "array": growth.array,
    "plan": partial(growth.plan, jobs=arguments.jobs or 1_000_000),
    "million": partial(growth.million, jobs=arguments.jobs or 1_000_000, work=arguments.work),
    "scale": growth.scale,
}
if unknown := set(arguments.parts) - {*RACES, *OTHERS}:
    parser.error(f"no such part: {', '.join(unknown)}")
ratios = {}
for part in arguments.parts or [*RACES, *OTHERS]:
    if part in OTHERS:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            OTHERS[part](Path(folder))
        continue
    title, entrants = RACES[part]
    if part == "dry" and arguments.jobs:
        title, entrants = f"a dry run of {arguments.jobs:,} jobs", partial(entrants, arguments.jobs)
    with (fuse_folder if part == "fuse" else plain_folder)() as top:
        found = top and race(title, entrants(), arguments.rounds, not arguments.no_peers, top)
    if part in ("echo", "chain", "calls", "dry"):
        ratios[title] = found
    if arguments.chart:
        arguments.chart.write_text(chart(ratios))
